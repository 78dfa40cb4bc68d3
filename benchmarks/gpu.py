"""Ways to train on uneven rows, on one GPU. It needs no network.

    make benchmark-gpu LENGTHS=medquad.csv.gz

A BERT-base and a Llama of 1.2 billion weights are built from configs, and train in bfloat16 on
random tokens with the file's lengths. Without a file the lengths are log-normal. The Llama runs
again on rows that start with one prompt. `--small` runs tiny models, which a CPU can.

Compiling takes most of the time, so the compiled methods get four layers and their own stock run.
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
STOCK = (
    "Trainer",
    "Trainer, compiled",
    "group_by_length",
    "DataCollatorWithFlattening",
    "no padding",
)
SAME_STEPS = ("DataCollatorWithFlattening", "default", "default, compiled", "default, not sharing")


def build(name: str, small: bool, attention: str) -> tuple[torch.nn.Module, int, int]:
    """The model, the length that rows are cut to, and the rows in a batch."""
    torch.manual_seed(0)
    is_llama = name != "bert"
    sizes = LLAMA | ({"num_hidden_layers": 4} if name == "compiled" else {}) if is_llama else {}
    sizes = {**SMALL, "vocab_size": 64} if small else sizes
    if is_llama:
        config, kind = tf.LlamaConfig(**sizes), tf.AutoModelForCausalLM
    else:
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config, kind = tf.BertConfig(**sizes, **no_dropout), tf.AutoModelForTokenClassification
    longest, rows = (96, 4) if small else (1024, 8) if is_llama else (512, 32)
    return kind.from_config(config, attn_implementation=attention), longest, rows


def make_rows(lengths: np.ndarray, config: tf.PreTrainedConfig, prompt: int = 0) -> Dataset:
    ids = np.split(
        np.random.RandomState(0).randint(1, config.vocab_size, lengths.sum()), lengths.cumsum()[:-1]
    )
    is_lm = config.model_type == "llama"
    # The flattening collator masks each row's first label, so every method leaves it out.
    labels = [np.concatenate([[-100], row[1:] if is_lm else row[1:] % 2]) for row in ids]
    start = np.arange(prompt) % (config.vocab_size - 1) + 1
    ids = [np.concatenate([start, row]) for row in ids]
    labels = [np.concatenate([np.full(prompt, -100), row]) for row in labels]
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


def methods_for(name: str, budget: int, small: bool) -> dict[str, dict]:
    """The training arguments of each method. The first is the one that others are compared with."""
    compiled = {"torch_compile_backend": "eager" if small else "inductor"}
    if name == "prompt":
        return {"Trainer": {}, "default, not sharing": {"share_prefixes": False}, "default": {}}
    if name == "compiled":
        shapes = {"max_tokens_per_batch": budget, "max_shapes": 2 if small else 3}
        return {
            "Trainer, compiled": compiled,
            "default": {},
            "default, compiled": compiled,
            "max_shapes, compiled": shapes | compiled,
        }
    return {
        "Trainer": {},
        "group_by_length": {"train_sampling_strategy": "group_by_length"},
        "DataCollatorWithFlattening": {},
        "default": {},
        "token_budget": {"max_tokens_per_batch": budget},
        "no padding": {},  # as many tokens in rows of the mean length: the limit
    }


def measure(name: str, lengths: np.ndarray, options: argparse.Namespace) -> list[list]:
    model, longest, rows = build(name, options.small, options.attention)
    prompt = longest // 2 if name == "prompt" else 0
    lengths = np.clip(lengths[: rows * options.steps], 2, longest - prompt).astype(int)
    uneven = make_rows(lengths, model.config, prompt)
    even = make_rows(np.full_like(lengths, lengths.mean()), model.config)
    start = parameters_to_vector(model.parameters()).detach()
    methods = methods_for(name, max(longest, round(rows * lengths.mean())), options.small)
    lines, stock = [], None
    for method, own in methods.items():
        data = even if method == "no padding" else uneven
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        try:
            seconds, whole, peak, weights = train(method, own, model, data, rows)
        except RuntimeError as error:  # such as running out of memory; the others still count
            lines.append([name, method, f"failed: {str(error).splitlines()[0][:60]}", "", "", ""])
            continue
        stock = weights if method.startswith("Trainer") else stock
        difference = "" if method.startswith("Trainer") else "other steps"
        if method in SAME_STEPS and stock is not None:
            difference = f"{(weights - stock).norm() / (stock - start).norm():.0e}"
        memory = "–" if peak is None else f"{peak:,.0f}"
        speed = sum(map(len, data["input_ids"])) / seconds
        lines.append([name, method, f"{speed:,.0f}", f"{whole:.1f}", memory, difference])
    return lines


def recipe(lengths: np.ndarray, options: argparse.Namespace) -> list[list]:
    """SFT under one prompt as most recipes run it: LoRA with dropout, checkpointing, 1 × 8 rows."""
    import peft
    import trl
    from tokenizers import Tokenizer, models

    from hf_samplers import trl as ours

    model, longest, _ = build("llama", options.small, options.attention)
    lengths = np.clip(lengths[: 8 * options.steps], 2, longest // 2).astype(int)
    data, on_gpu = make_rows(lengths, model.config, longest // 2), torch.cuda.is_available()
    words = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<pad>"
    )
    methods = {
        "TRL": {},
        "TRL, padding_free": {"padding_free": True, "max_length": None},
        "TRL, packing": {"packing": True, "max_length": longest},
        "default": {},
        "max_tokens_per_pass": {"max_tokens_per_pass": 8 * longest},
    }
    lines = []
    for method, own in methods.items():
        gc.collect()
        clock, library = SecondEpoch(), trl if method.startswith("TRL") else ours
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": not on_gpu}
        with tempfile.TemporaryDirectory() as folder:
            args = library.SFTConfig(
                folder, num_train_epochs=2, bf16=on_gpu, **sizes, **quiet, **own
            )
            lora = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")
            trainer = library.SFTTrainer(
                copy.deepcopy(model),
                args,
                train_dataset=data,
                processing_class=tokenizer,
                peft_config=lora,
                callbacks=[clock],
            )
            trainer.remove_callback(tf.PrinterCallback)
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            whole = trainer.train().metrics["train_runtime"]
        memory = f"{torch.cuda.max_memory_allocated() / 2**20:,.0f}" if on_gpu else "–"
        speed = sum(map(len, data["input_ids"])) / clock.seconds
        difference = "other steps" if "packing" in own else "other dropout masks"
        lines.append(["recipe", method, f"{speed:,.0f}", f"{whole:.1f}", memory, difference])
    return lines


def main(argv: list[str] | None = None) -> list[list]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a CSV file of lengths")
    names = ["bert", "llama", "prompt", "compiled", "recipe"]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--steps", type=int, default=16, help="in an epoch")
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
    lines = []
    for name in options.models:
        lines += recipe(lengths, options) if name == "recipe" else measure(name, lengths, options)
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else processor()
    print(f"{card}; torch {torch.__version__}; lengths: {options.data or 'log-normal'}\n")
    header = ["model", "method", "real tokens/s, second epoch", "whole run, s", "peak MiB"]
    print_table([*header, "weights' difference"], lines)
    return lines


if __name__ == "__main__":
    main()
