"""Fine-tune a classifier and predict with it, under Trainer and under SortishTrainer.

    python benchmarks/classification.py banking77.jsonl.gz

The file has `text`, `label` and `split` (train or test). SortishTrainer gets the arguments that
the report suggests for the same batch size, with its padding left in, so that the budget alone is
measured. Both predict with the same largest batch.
"""

import argparse
import sys
import tempfile
import time

import numpy as np
import torch
from datasets import load_dataset
from tables import mean_and_error, print_table, processor
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback, Trainer

from hf_samplers import SortishTrainer, SortishTrainingArguments, make_report

BATCH_SIZE, EVAL_BATCH_SIZE = 32, 64


def run(kind: type, seed: int, name: str, tokenizer, train, test, epochs: float) -> dict:
    on_gpu = torch.cuda.is_available()
    clock = time.perf_counter if on_gpu else time.process_time
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=train.features["label"].num_classes
    )
    options = {}
    if kind is SortishTrainer:
        lengths = np.array([len(row) for row in test["input_ids"]])
        stock_batches = np.split(lengths, range(EVAL_BATCH_SIZE, len(lengths), EVAL_BATCH_SIZE))
        options = {**make_report(train, batch_size=BATCH_SIZE).arguments, "skip_padding": "off"}
        options["eval_max_tokens_per_batch"] = max(
            len(batch) * int(batch.max()) for batch in stock_batches
        )
    with tempfile.TemporaryDirectory() as folder:
        args = SortishTrainingArguments(
            folder,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=EVAL_BATCH_SIZE,
            num_train_epochs=epochs,
            learning_rate=2e-4,
            warmup_steps=0.1,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=on_gpu,
            **options,
        )
        trainer = kind(model, args, train_dataset=train, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        start = clock()
        steps = trainer.train().global_step
        middle = clock()
        output = trainer.predict(test)
        end = clock()
    peak = max(batch["input_ids"].numel() for batch in trainer.get_test_dataloader(test))
    accuracy = 100 * np.mean(output.predictions.argmax(axis=1) == output.label_ids)
    return {
        "steps": steps,
        "accuracy": accuracy,
        "train": middle - start,
        "predict": end - middle,
        "peak": peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--train-rows", type=int, help="a random subset (default: all)")
    parser.add_argument("--test-rows", type=int, help="a random subset (default: all)")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    data = load_dataset("json", data_files=options.data, split="train").class_encode_column("label")
    data = data.map(lambda rows: tokenizer(rows["text"]), batched=True).shuffle(seed=0)
    train, test = (
        data.filter(lambda row, name=name: row["split"] == name) for name in ("train", "test")
    )
    train, test = (
        train.take(options.train_rows or len(train)),
        test.take(options.test_rows or len(test)),
    )
    results: dict[str, list[dict]] = {}
    for seed in range(options.seeds):
        for kind in (SortishTrainer, Trainer):
            result = run(kind, seed, options.model, tokenizer, train, test, options.epochs)
            results.setdefault(kind.__name__, []).append(result)
            print(f"seed {seed}, {kind.__name__}: {result}", file=sys.stderr)
    device = (
        torch.cuda.get_device_name() if torch.cuda.is_available() else f"{processor()}; one thread"
    )
    print(f"{device}; {len(train):,} training and {len(test):,} test rows; {options.seeds} seeds\n")
    lines = [
        [
            name,
            runs[0]["steps"],
            *(
                mean_and_error([run[key] for run in runs], 1)
                for key in ("accuracy", "train", "predict")
            ),
            runs[0]["peak"],
        ]
        for name, runs in results.items()
    ]
    print_table(
        ["", "steps", "accuracy %", "training s", "predict s", "largest predict batch, tokens"],
        lines,
    )


if __name__ == "__main__":
    main()
