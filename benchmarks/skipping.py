"""The plain swap beside the stock trainer: time, memory, work and the weights.

    python benchmarks/skipping.py TEXT_FOLDER [job ...] [--steps 20] [--floor] [--work] [--compile]

The folder holds medquad.jsonl.gz and banking77.jsonl.gz, and `jobs.py` has the jobs. Each trainer
runs in a process of its own, on one thread. They take their steps in turn, so that a slow spell
hits all alike. Time is processor time, and memory is the peak above the process's at the start.

`--floor` adds both trainers on as many distinct tokens and labels in rows without padding.
`--work` counts the multiply-adds of the linear layers in place of time, and the passes.
 `--compile` adds both trainers under Inductor.
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from dataclasses import replace

import jobs
import numpy as np
import psutil
import torch
import transformers as tf
from datasets import Dataset
from tables import print_table, processor
from torch.nn.utils import parameters_to_vector
from torch.utils.flop_counter import FlopCounterMode

from hf_samplers import SortishArgumentsMixin, SortishTrainerMixin
from hf_samplers.base.trusted import LIBRARIES

FORK = multiprocessing.get_context("fork")


def distinct_tokens(rows: list[list]) -> int:
    """Each row costs what it doesn't have in common with the one before it in sorted order."""
    rows = sorted(rows)
    common = (
        next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))
        for one, other in zip(rows, rows[1:], strict=False)
    )
    return sum(map(len, rows)) - sum(common)


def without_padding(job: jobs.Job) -> jobs.Job:
    """Rows of one length that share nothing, with the job's distinct tokens and labels a batch."""
    columns, size = job.data.to_dict(), job.batch_size
    ids = columns["input_ids"]
    count = distinct_tokens if job.model.can_generate() else lambda rows: sum(map(len, rows))
    width = round(sum(count(ids[at : at + size]) for at in range(0, len(ids), size)) / len(ids))
    even = {"input_ids": np.random.RandomState(0).randint(2, 1000, (len(ids), width))}
    if "labels" in columns:
        labelled = round(sum(np.not_equal(row, -100).sum() for row in columns["labels"]) / len(ids))
        even["labels"] = np.where(np.arange(width) >= width - labelled, even["input_ids"], -100)
    elif "label" in columns:
        even["label"] = columns["label"]
    return replace(job, data=Dataset.from_dict(even))


class Turns(tf.TrainerCallback):
    """Notes a clock at the end of each step, and then lets the other trainers take theirs."""

    def __init__(self, lock, barrier, clock):
        self.lock, self.barrier, self.clock, self.marks = lock, barrier, clock, []

    def on_step_end(self, *_, **__) -> None:
        self.marks.append(self.clock())
        self.lock.release()
        self.barrier.wait()
        self.lock.acquire()


class Work(FlopCounterMode):
    """Multiply-adds outside generation: and the passes with gradients."""

    def __init__(self, trainer: tf.Trainer):
        super().__init__(display=False)
        LIBRARIES.add(__name__)  # or the hook and the subclass would count as a user's
        self.passes = self.generating = 0
        for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
            model.__class__ = self.leaving_out_generation(type(model))
            for layer in (
                one for one in model.modules() if type(one).__name__ == "LlamaRotaryEmbedding"
            ):
                layer.register_forward_pre_hook(self.note_pass)

    def ran(self) -> float:
        counts = self.get_flop_counts().get("Global", {})
        return (
            sum(
                counts.get(op, 0)
                for op in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)
            )
            / 2
        )

    def leaving_out_generation(self, kind: type) -> type:
        def generate(model, *args, **kwargs):
            before = self.ran()
            output = kind.generate(model, *args, **kwargs)
            self.generating += self.ran() - before
            return output

        return type(kind.__name__, (kind,), {"generate": generate, "__module__": kind.__module__})

    def note_pass(self, *_) -> None:
        self.passes += torch.is_grad_enabled()


def build(job: jobs.Job, is_ours: bool, steps: int, folder: str, **options) -> tf.Trainer:
    kind, config = tf.Trainer, tf.TrainingArguments
    if job.generates:
        kind, config = tf.Seq2SeqTrainer, tf.Seq2SeqTrainingArguments
    if job.trl:
        import trl

        kind, config = getattr(trl, f"{job.trl}Trainer"), getattr(trl, f"{job.trl}Config")
        options |= {"bf16": False, "gradient_checkpointing": False}
    config = type("Config", (SortishArgumentsMixin, config), {})
    kind = type("Ours", (SortishTrainerMixin, kind), {}) if is_ours else kind
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    args = config(
        folder,
        per_device_train_batch_size=job.batch_size,
        max_steps=steps,
        use_cpu=True,
        **quiet,
        **options | job.options,
    )
    trainer = kind(job.model, args=args, train_dataset=job.data, **job.keywords())
    trainer.remove_callback(tf.PrinterCallback)
    return trainer


def trained_weights(model: torch.nn.Module) -> np.ndarray:
    return parameters_to_vector(w for w in model.parameters() if w.requires_grad).detach().numpy()


def train(case: tuple, options: argparse.Namespace, lock, barrier, pipe) -> None:
    job, is_ours, more = case
    with lock, tempfile.TemporaryDirectory() as folder:
        try:
            for weight in job.model.parameters():
                weight.data = weight.data.clone()  # so that it counts before the start
            trainer, resident = (
                build(job, is_ours, options.steps, folder, **more),
                psutil.Process().memory_info().rss,
            )
            work = Work(trainer) if options.work else None
            turns = Turns(lock, barrier, time.process_time)
            if work:
                turns.clock = lambda: (work.ran() - work.generating, work.passes)
                work.__enter__()
            trainer.add_callback(turns)
            start = turns.clock()
            trainer.train()
        except BaseException:
            barrier.abort()
            raise
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident
    weights = trained_weights(trainer.model)
    pipe.send((np.diff([start, *turns.marks], axis=0), peak / 2**20, weights))


def in_turns(cases: list[tuple], options: argparse.Namespace) -> list[tuple]:
    """For each case: the clock's reading for each step, the peak memory in MiB, and the weights."""
    lock, barrier, pipes = FORK.Lock(), FORK.Barrier(len(cases)), []
    for case in cases:
        ours, theirs = FORK.Pipe()
        FORK.Process(target=train, args=(case, options, lock, barrier, theirs)).start()
        theirs.close()
        pipes.append(ours)
    return [pipe.recv() for pipe in pipes]


def ratio(one: np.ndarray, other: np.ndarray) -> str:
    return f"{np.median(one / other):.2f}×"


def measure(name: str, options: argparse.Namespace) -> dict:
    torch.manual_seed(0)
    job = jobs.ALL[name](options.folder, options.steps)
    cases = [(job, is_ours, {}) for is_ours in (False, True)]
    if options.compile:
        cases += [(job, is_ours, {"torch_compile": True}) for is_ours in (False, True)]
    elif options.floor and not job.trl:
        cases += [(without_padding(job), is_ours, {}) for is_ours in (False, True)]
    (stock, stock_peak, expected), (ours, our_peak, found), *others = in_turns(cases, options)
    if options.work:
        return {
            "less work": ratio(stock[:, 0], ours[:, 0]),
            "passes, stock → ours": f"{np.median(stock[:, 1]):g} → {np.median(ours[:, 1]):g}",
            "whole run": f"{stock[:, 0].sum() / ours[:, 0].sum():.2f}×",
        }
    update = expected - trained_weights(job.model)
    figures = {
        "stock step, s": f"{np.median(stock):.2f}",
        "median step": ratio(stock, ours),
        "whole run": f"{stock.sum() / ours.sum():.2f}×",
        "peak MiB, stock → ours": f"{stock_peak:,.0f} → {our_peak:,.0f}",
        "weights' difference": f"{np.linalg.norm(found - expected) / np.linalg.norm(update):.0e}",
    }
    if options.compile:
        warm = slice(options.steps // 3, None)
        figures["compiled: ours against stock"] = ratio(others[0][0][warm], others[1][0][warm])
        figures["ours: compiled against not"] = ratio(ours[warm], others[1][0][warm])
    elif options.floor:
        floor = others and np.mean(others[1][0][1:])
        figures["ours ÷ no padding"] = f"{np.mean(ours[2:]) / floor:.2f}×" if others else ""
        figures["no padding: ours ÷ stock"] = (
            f"{others[1][0].sum() / others[0][0].sum():.3f}×" if others else ""
        )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("jobs", nargs="*", help=", ".join(jobs.ALL))
    parser.add_argument("--steps", type=int, default=20)
    for flag in ("--floor", "--work", "--compile"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    results = {}
    for name in options.jobs or jobs.SMALL:
        results[name] = measure(name, options)
        print(name, results[name], file=sys.stderr)  # a long run may not reach its table
    print(f"{processor()}; one thread; {options.steps} steps\n")
    header = ["job", *next(iter(results.values()))]
    print_table(header, [[name, *figures.values()] for name, figures in results.items()])


if __name__ == "__main__":
    main()
