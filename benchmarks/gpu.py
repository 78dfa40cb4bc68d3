"""Six ways to train on uneven rows, on one GPU. It needs no network.

    make benchmark-gpu LENGTHS=medquad.csv.gz

A BERT-base and a Llama of 1.2 billion weights are built from configs, and train in bfloat16 on
random tokens with the file's lengths. Without a file the lengths are log-normal. `--small` runs
tiny models, which a CPU can.
"""

import argparse
import copy
import gc
import tempfile
import time
import warnings

import numpy as np
import torch
import transformers as tf
from datasets import Dataset
from length_sets import read_sets
from tables import print_table, processor
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

from hf_samplers import SortishTrainer, SortishTrainingArguments

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
STOCK = ("Trainer", "group_by_length", "DataCollatorWithFlattening")
SAME_STEPS = ("Trainer", "DataCollatorWithFlattening", "default")


def build(name: str, small: bool, attention: str) -> tuple[torch.nn.Module, int, int]:
    """The model, the length that rows are cut to, and the rows in a batch."""
    torch.manual_seed(0)
    sizes = {**SMALL, "vocab_size": 64} if small else {"llama": LLAMA, "bert": {}}[name]
    if name == "llama":
        config, kind = tf.LlamaConfig(**sizes), tf.AutoModelForCausalLM
    else:
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config, kind = tf.BertConfig(**sizes, **no_dropout), tf.AutoModelForTokenClassification
    longest, rows = (96, 4) if small else (2048, 8) if name == "llama" else (512, 32)
    return kind.from_config(config, attn_implementation=attention), longest, rows


def make_rows(lengths: np.ndarray, config: tf.PreTrainedConfig) -> Dataset:
    ids = np.split(
        np.random.RandomState(0).randint(1, config.vocab_size, lengths.sum()), lengths.cumsum()[:-1]
    )
    is_lm = config.model_type == "llama"
    # The flattening collator masks each row's first label, so every method leaves it out.
    labels = [np.concatenate([[-100], row[1:] if is_lm else row[1:] % 2]) for row in ids]
    return Dataset.from_dict({"input_ids": ids, "labels": labels})


def collate(rows: list[dict]) -> dict:
    ids, labels = (
        pad_sequence([torch.tensor(row[name]) for row in rows], True, fill)
        for name, fill in (("input_ids", 0), ("labels", -100))
    )
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": labels}


class SecondEpoch(tf.TrainerCallback):
    """Times the last epoch, by when every shape has been compiled and planned."""

    def now(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_epoch_begin(self, *_, **__) -> None:
        self.start = self.now()

    def on_epoch_end(self, *_, **__) -> None:
        self.seconds = self.now() - self.start


def train(method: str, options: dict, model: torch.nn.Module, data: Dataset, rows: int) -> tuple:
    """The last epoch's seconds, the whole run's, the peak memory in MiB, and the weights."""
    on_gpu, clock = torch.cuda.is_available(), SecondEpoch()
    flattens = method == "DataCollatorWithFlattening"
    collator = tf.DataCollatorWithFlattening(return_flash_attn_kwargs=True) if flattens else collate
    with tempfile.TemporaryDirectory() as folder:
        args = SortishTrainingArguments(
            folder,
            per_device_train_batch_size=rows,
            num_train_epochs=2,
            optim="sgd",
            learning_rate=0.01,
            bf16=on_gpu,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=on_gpu,
            **options,
        )
        kind = tf.Trainer if method in STOCK else SortishTrainer
        trainer = kind(copy.deepcopy(model), args, collator, data, callbacks=[clock])
        trainer.remove_callback(tf.PrinterCallback)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        whole = trainer.train().metrics["train_runtime"]
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None
    return (
        clock.seconds,
        whole,
        peak,
        parameters_to_vector(trainer.model.parameters()).detach().cpu(),
    )


def measure(name: str, lengths: np.ndarray, options: argparse.Namespace) -> list[list]:
    model, longest, rows = build(name, options.small, options.attention)
    lengths = np.clip(lengths[: rows * options.steps], 2, longest).astype(int)
    data, start = (
        make_rows(lengths, model.config),
        parameters_to_vector(model.parameters()).detach(),
    )
    budget = {"max_tokens_per_batch": max(longest, round(rows * lengths.mean()))}
    compiled = {"torch_compile_backend": "eager" if options.small else "inductor"}
    methods = {
        "Trainer": {},
        "group_by_length": {"train_sampling_strategy": "group_by_length"},
        "DataCollatorWithFlattening": {},
        "default": {},
        "token_budget": budget,
        "max_shapes, compiled": {**budget, "max_shapes": 2 if options.small else 8, **compiled},
    }
    lines, stock = [], None
    for method, own in methods.items():
        gc.collect()
        torch.cuda.empty_cache()
        try:
            seconds, whole, peak, weights = train(method, own, model, data, rows)
        except RuntimeError as error:  # such as running out of memory; the others still count
            lines.append([name, method, f"failed: {str(error).splitlines()[0][:60]}", "", "", ""])
            continue
        stock = weights if method == "Trainer" else stock
        difference = "other steps"
        if method in SAME_STEPS and stock is not None:
            difference = f"{(weights - stock).norm() / (stock - start).norm():.0e}"
        memory = "–" if peak is None else f"{peak:,.0f}"
        lines.append(
            [name, method, f"{lengths.sum() / seconds:,.0f}", f"{whole:.1f}", memory, difference]
        )
    return lines


def main(argv: list[str] | None = None) -> list[list]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a CSV file of lengths")
    parser.add_argument("--models", nargs="+", choices=["bert", "llama"], default=["bert", "llama"])
    parser.add_argument("--steps", type=int, default=30, help="in an epoch")
    parser.add_argument("--attention", default="sdpa", help="or flash_attention_2")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args(argv)
    if not (options.small or torch.cuda.is_available()):
        parser.error("there is no GPU; pass --small to try the benchmark on a CPU")
    warnings.filterwarnings("ignore", "Drift is")
    rng = np.random.RandomState(0)
    lengths = rng.lognormal(3 if options.small else 5.3, 1, 100_000)
    if options.data:
        lengths = rng.permutation(next(iter(read_sets(options.data).values()))[0])
    lines = [line for name in options.models for line in measure(name, lengths, options)]
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else processor()
    print(f"{card}; torch {torch.__version__}; lengths: {options.data or 'log-normal'}\n")
    header = ["model", "method", "real tokens/s, second epoch", "whole run, s", "peak MiB"]
    print_table([*header, "weights' difference"], lines)
    return lines


if __name__ == "__main__":
    main()
