"""Speed and held-out loss after one epoch, for our strategies and the stock Trainer's.

    python benchmarks/training.py medquad.jsonl.gz
    python benchmarks/training.py medquad.jsonl.gz --grouping --rows 3200

A two-layer Llama of width 64 trains on rows cut to 1,024 tokens, 16 a step. The first command has
one batch in a step. The second compares the strategies that group rows, with the padding computed.
"""

import argparse
import os
import sys
import tempfile
import time
import warnings

import numpy as np
import torch
from datasets import Dataset, load_dataset
from tables import mean_and_error, print_table, processor
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    DataCollatorWithFlattening,
    LlamaConfig,
    LlamaForCausalLM,
    PrinterCallback,
    Trainer,
)

from hf_samplers import SortishTrainer, SortishTrainingArguments, TokenBudgetBatchSampler

STOCK = ("random", "group_by_length", "batch_rebalance")
OURS = ("token_budget", "sortish", "balanced")
ONE_BATCH = {
    "random": {},
    "group_by_length": {"train_sampling_strategy": "group_by_length"},
    "DataCollatorWithFlattening": {},
    "default": {},
    "token_budget, sum": {"batching_strategy": "token_budget", "batch_cost": "sum"},
}
ROWS_PER_STEP, HELD_OUT, LONGEST, VOCABULARY = 16, 400, 1024, 1024


def tokenised(path: str, rows: int) -> tuple[Dataset, list[list[int]]]:
    """Lengths are those of a full vocabulary. Rare tokens then share one id, to keep runs short."""
    data = load_dataset("json", data_files=path, split="train").shuffle(seed=0)
    data = data.select(range(rows + HELD_OUT))
    texts = ["\n".join(value for value in row.values() if isinstance(value, str)) for row in data]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:rows], vocab_size=16384, show_progress=False)
    ids = [encoding.ids[:LONGEST] for encoding in tokenizer.encode_batch(texts)]
    counts = np.bincount(np.concatenate(ids[:rows]), minlength=16384)
    new_id = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), VOCABULARY - 1)
    ids = [new_id[row].tolist() for row in ids]
    return Dataset.from_dict({"input_ids": ids[:rows]}), ids[rows:]


def small_llama() -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=LONGEST,
    )
    return LlamaForCausalLM(config)


def collate(rows: list[dict]) -> dict:
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": labels.ge(0).long(),
        "labels": labels,
    }


def budget_for(lengths: np.ndarray, steps: int, accumulation: int, cost: str) -> int:
    """The smallest budget that takes no more steps than the others: more would flatter the loss."""
    budget = int(max(lengths.max(), lengths.sum() / (steps * accumulation)))
    while (
        len(TokenBudgetBatchSampler(lengths, budget, accumulation_steps=accumulation, cost=cost))
        > steps * accumulation
    ):
        budget += 1
    return budget


def grouping_options(name: str) -> dict:
    if name in STOCK:
        return {"train_sampling_strategy": name}
    return {"batching_strategy": name, "skip_padding": "off"}


def run(
    name: str, options: dict, accumulation: int, seed: int, train: Dataset, held_out: list
) -> dict:
    lengths = np.array([len(row) for row in train["input_ids"]])
    if options.get("batching_strategy") == "token_budget":
        steps, cost = len(train) // ROWS_PER_STEP, options.get("batch_cost", "padded")
        options = {
            **options,
            "max_tokens_per_batch": budget_for(lengths, steps, accumulation, cost),
        }
    torch.manual_seed(seed)
    model, on_gpu = small_llama(), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        args = SortishTrainingArguments(
            folder,
            per_device_train_batch_size=ROWS_PER_STEP // accumulation,
            gradient_accumulation_steps=accumulation,
            num_train_epochs=1,
            learning_rate=3e-3,
            warmup_steps=10,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
            log_level="error",
            dataloader_pin_memory=on_gpu,
            **options,
        )
        flattens = name == "DataCollatorWithFlattening"
        kind = Trainer if name in STOCK or flattens else SortishTrainer
        collator = DataCollatorWithFlattening() if flattens else collate
        trainer = kind(model=model, args=args, train_dataset=train, data_collator=collator)
        trainer.remove_callback(PrinterCallback)
        # On one thread, processor time is the wall time that an otherwise idle machine would show.
        clock = time.perf_counter if on_gpu else time.process_time
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = clock()
        steps = trainer.train().global_step
        seconds = clock() - start
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None
    with torch.no_grad():
        rows = [torch.tensor([row], device=model.device) for row in held_out]
        total = sum(model.eval()(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    loss = total / sum(len(row) - 1 for row in held_out)
    return {"steps": steps, "speed": lengths.sum() / seconds, "loss": loss, "peak": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a JSON Lines file; each row's text fields are joined")
    parser.add_argument("--rows", type=int, default=1600)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--stock-seeds", type=int, default=1, help="for the slow padded runs")
    parser.add_argument("--grouping", action="store_true")
    options = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Drift is")
    train, held_out = tokenised(options.data, options.rows)
    if options.grouping:
        # Random steps hold the same rows at any accumulation, so their loss is measured once.
        names = [(4, name) for name in STOCK + OURS] + [
            (n, name) for n in (2, 1) for name in OURS[:2]
        ]
        cases = [(steps, name, grouping_options(name), options.seeds) for steps, name in names]
    else:
        # These two take the default's steps, so further seeds would only repeat its losses.
        slow = ("random", "DataCollatorWithFlattening")
        cases = [
            (1, name, own, options.stock_seeds if name in slow else options.seeds)
            for name, own in ONE_BATCH.items()
        ]
    results: dict[tuple[int, str], list[dict]] = {}
    for seed in range(options.seeds):  # seeds outermost, so a slow spell hits all strategies alike
        for accumulation, name, own, seeds in cases:
            if seed < seeds:
                result = run(name, own, accumulation, seed, train, held_out)
                results.setdefault((accumulation, name), []).append(result)
                print(
                    f"seed {seed}, accumulation {accumulation}, {name}: {result}", file=sys.stderr
                )
    random, lines = results[cases[0][0], "random"], []
    same_steps = results.get((1, "default"), random)
    for (accumulation, name), runs in results.items():
        pairs = list(zip(runs, random, strict=False))
        lines.append(
            [
                f"1 × {accumulation}",
                name,
                len(runs),
                runs[0]["steps"],
                mean_and_error([run["speed"] for run in runs], 0),
                mean_and_error([run["speed"] / base["speed"] for run, base in pairs], 2),
                mean_and_error([run["loss"] for run in runs], 3),
                mean_and_error(
                    [a["loss"] - b["loss"] for a, b in zip(runs, same_steps, strict=False)], 3
                ),
                "–" if runs[0]["peak"] is None else f"{max(run['peak'] for run in runs):.0f}",
            ]
        )
    print(
        torch.cuda.get_device_name() if torch.cuda.is_available() else f"{processor()}; one thread",
        "\n",
    )
    header = ["ranks × accumulation", "strategy", "seeds", "steps", "real tokens/s", "speed-up"]
    print_table([*header, "held-out loss", "above random", "peak MiB"], lines)


if __name__ == "__main__":
    main()
