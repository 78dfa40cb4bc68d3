"""Speed and held-out loss after one epoch, for our strategies and the stock Trainer's.

    python benchmarks/training.py medquad.jsonl.gz

A two-layer Llama of width 64 trains on 3,200 rows cut to 1,024 tokens, in 200 steps.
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
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer

from hf_samplers import SortishTrainer, SortishTrainingArguments, TokenBudgetBatchSampler

STOCK = ("random", "group_by_length", "batch_rebalance")
OURS = ("token_budget", "sortish", "balanced")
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


def collate(rows: list[dict]) -> dict:
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": labels.ge(0).long(),
        "labels": labels,
    }


def budget_for(lengths: np.ndarray, steps: int, accumulation: int) -> int:
    """The smallest budget that takes no more steps than the others: more would flatter the loss."""
    budget = int(max(lengths.max(), lengths.sum() / (steps * accumulation)))
    while (
        len(TokenBudgetBatchSampler(lengths, budget, accumulation_steps=accumulation))
        > steps * accumulation
    ):
        budget += 1
    return budget


def run(strategy: str, accumulation: int, seed: int, train: Dataset, held_out: list) -> dict:
    lengths = np.array([len(row) for row in train["input_ids"]])
    options = {"train_sampling_strategy" if strategy in STOCK else "batching_strategy": strategy}
    if strategy == "token_budget":
        options["max_tokens_per_batch"] = budget_for(
            lengths, len(train) // ROWS_PER_STEP, accumulation
        )
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=LONGEST,
    )
    model, on_gpu = LlamaForCausalLM(config), torch.cuda.is_available()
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
        kind = Trainer if strategy in STOCK else SortishTrainer
        trainer = kind(model=model, args=args, train_dataset=train, data_collator=collate)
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
    parser.add_argument("--rows", type=int, default=3200)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--small-step-seeds", type=int, default=4, help="at accumulation 2 and 1")
    options = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Drift is")
    train, held_out = tokenised(options.data, options.rows)
    cases = [(4, name, options.seeds) for name in STOCK + OURS]
    # Random steps hold the same rows at any accumulation, so their loss is measured once.
    cases += [(steps, name, options.small_step_seeds) for steps in (2, 1) for name in OURS[:2]]
    results: dict[tuple[int, str], list[dict]] = {}
    for seed in range(options.seeds):  # seeds outermost, so a slow spell hits all strategies alike
        for accumulation, name, seeds in cases:
            if seed < seeds:
                result = run(name, accumulation, seed, train, held_out)
                results.setdefault((accumulation, name), []).append(result)
                print(
                    f"seed {seed}, accumulation {accumulation}, {name}: {result}", file=sys.stderr
                )
    random, lines = results[4, "random"], []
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
                mean_and_error([run["loss"] - base["loss"] for run, base in pairs], 3),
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
