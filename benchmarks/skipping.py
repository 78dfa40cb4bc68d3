"""Training time with and without the padding, and the difference of the weights.

    python benchmarks/skipping.py llama medquad.jsonl.gz
    python benchmarks/skipping.py minilm banking77.jsonl.gz

`llama` trains two layers of width 64 on 480 rows of up to 1,024 tokens, 16 a batch. `minilm`
fine-tunes all-MiniLM-L6-v2 on 1,280 rows, 32 a batch. Both run in float32 without dropout, and our
time includes the trial. The floor is the stock Trainer on as many real tokens with no padding,
in rows that all have the mean length.
"""

import argparse
import copy
import statistics
import tempfile
import time

import torch
from datasets import Dataset, load_dataset
from tables import print_table, processor
from torch.nn.utils import parameters_to_vector
from training import LONGEST, VOCABULARY, collate, tokenised
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    LlamaConfig,
    LlamaForCausalLM,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

from hf_samplers import SortishTrainer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def llama(path: str) -> tuple:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=LONGEST,
    )
    return LlamaForCausalLM(config), tokenised(path, 480)[0], collate, 16


def minilm(path: str) -> tuple:
    data = load_dataset("json", data_files=path, split="train").class_encode_column("label")
    model = AutoModelForSequenceClassification.from_pretrained(
        MINILM,
        num_labels=data.features["label"].num_classes,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    data = data.shuffle(seed=0).take(1280).map(lambda rows: tokenizer(rows["text"]), batched=True)
    data = data.select_columns(["input_ids", "attention_mask", "label"])
    return model, data, DataCollatorWithPadding(tokenizer), 32


def evened(data: Dataset) -> tuple[Dataset, float]:
    """The tokens cut into rows of the mean length, and the share of them that this keeps."""
    columns = data.to_dict()
    total = sum(map(len, columns["input_ids"]))
    size = total // len(data)
    for name in columns.keys() & {"input_ids", "attention_mask"}:
        line = [token for row in columns[name] for token in row]
        columns[name] = [line[row * size : (row + 1) * size] for row in range(len(data))]
    return Dataset.from_dict(columns), size * len(data) / total


def train(kind: type, model, data: Dataset, collator, batch_size: int) -> tuple:
    model, on_gpu = copy.deepcopy(model), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            num_train_epochs=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=on_gpu,
        )
        trainer = kind(model=model, args=args, train_dataset=data, data_collator=collator)
        trainer.remove_callback(PrinterCallback)
        clock = time.perf_counter if on_gpu else time.process_time
        start = clock()
        trainer.train()
        return clock() - start, parameters_to_vector(model.cpu().parameters()).detach().double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["llama", "minilm"])
    parser.add_argument("data")
    parser.add_argument("--repeats", type=int, default=3, help="the median time is given")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, data, *rest = {"llama": llama, "minilm": minilm}[options.model](options.data)
    even, share = evened(data)
    cases = [(Trainer, data), (SortishTrainer, data), (Trainer, even), (SortishTrainer, even)]
    train(SortishTrainer, model, data.take(rest[1]), *rest)  # The first run pays for imports.
    runs = [
        [train(kind, model, rows, *rest) for kind, rows in cases] for _ in range(options.repeats)
    ]
    stock, ours, floor, equal = (
        statistics.median(seconds for seconds, _ in case) for case in zip(*runs, strict=True)
    )
    (_, stock_weights), (_, our_weights) = runs[0][:2]
    update = stock_weights - parameters_to_vector(model.parameters()).detach()
    figures = {
        "stock s": f"{stock:.1f}",
        "ours s": f"{ours:.1f}",
        "speed-up": f"{stock / ours:.2f}×",
        "ours ÷ floor": f"{ours * share / floor:.2f}",
        "equal lengths, ours ÷ stock": f"{equal / floor:.3f}",
        "weights' difference": f"{(our_weights - stock_weights).norm() / update.norm():.0e}",
    }
    on_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else f"{processor()}; one thread", "\n")
    print_table(list(figures), [list(figures.values())])


if __name__ == "__main__":
    main()
