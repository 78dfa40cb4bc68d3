"""Real tokens per second, the useful share and the shared share, for the training logs."""

import time
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from transformers import TrainerCallback

from ...batch import IGNORED, tensor_in
from ...data.step import Batch
from ...padding.run.skip_state import Work
from ...planning.metrics import Usage
from ...planning.plan import Batches
from ...planning.settings import Settings


def padded_work(inputs: Any, has_targets: bool = False) -> Work | None:
    """For a batch that ran padded, by its mask. None if that would wait for the device."""
    mask, labels = tensor_in(inputs, "attention_mask"), tensor_in(inputs, "labels")
    if mask is None or not mask.is_cpu or mask.ndim > 3:
        return None
    work = Work(int(mask.count_nonzero()), mask.numel(), mask.numel())
    if has_targets and labels is not None:
        work.add(Work(int((labels != IGNORED).sum()), labels.numel(), labels.numel()))
    return work


def planned_work(batch: Batch, settings: Settings) -> Work:
    """By the rows' lengths, in their unit, where the batch has no mask of tokens."""
    rows = len(batch.lengths)
    plan = Batches.in_order(np.arange(rows), np.array([rows]), 1)
    (real,), (cost,) = Usage.by_batch(plan, batch.lengths, settings)
    if batch.widths is not None:
        cost = rows * sum(batch.widths)
    tokens = tensor_in(batch.inputs, "input_ids")
    if tokens is not None and batch.lengths.shape[1] == 1 and not settings.length_scales:
        cost = max(real, tokens.numel())
    return Work(float(real), float(cost), float(cost))


@dataclass
class _Totals:
    real: float = 0
    paid: float = 0  # ranks × the slowest rank's positions, a shared token counting in each row
    shared: float = 0
    rows: float = 0
    labelled: float = 1  # steps that have labels
    steps: float = 1
    seconds: float = 0


class Meter(TrainerCallback):
    """Counts the time in steps, loading included, and not that of evaluating or saving."""

    def __init__(self) -> None:
        self._totals = np.zeros(len(astuple(_Totals())))
        self._logged = self._totals.copy()
        self.start_step()

    @property
    def rows_per_step(self) -> float | None:
        totals = _Totals(*self._totals)
        return float(totals.rows / totals.steps) if totals.rows else None

    def start_step(self) -> None:
        self._step = _Totals()
        self._started = time.perf_counter()

    def add_rows(self, rows: float, has_labels: bool) -> None:
        self._step.rows = rows
        self._step.labelled = has_labels

    def add_tokens(self, real: float, paid: float, shared: float) -> None:
        self._step.real = real
        self._step.paid = paid
        self._step.shared = shared

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._step.seconds = time.perf_counter() - self._started
        self._totals += astuple(self._step)

    def mean_loss(self, trainers: float) -> float:
        """The run's, from Trainer's own."""
        return self.for_log({"train_loss": trainers}).get("train_loss", trainers)

    def for_log(self, logs: dict[str, float]) -> dict[str, float]:
        """What to add to Trainer's `logs`: figures since the last one, or at the end the run's."""
        if "loss" not in logs:
            return _metrics("train_", self._totals, logs) if "train_loss" in logs else {}
        recent = self._totals - self._logged
        self._logged = self._totals.copy()
        return _metrics("", recent, logs)


def _metrics(prefix: str, amounts: np.ndarray, logs: dict[str, float]) -> dict[str, float]:
    totals, metrics = _Totals(*amounts.tolist()), {}
    # A step without labels has no loss, which Trainer's mean took for 0.
    if totals.labelled < totals.steps:
        factor = totals.steps / totals.labelled if totals.labelled else float("nan")
        metrics["loss"] = logs[f"{prefix}loss"] * factor
    if totals.real:
        metrics["real_tokens_per_second"] = totals.real / totals.seconds
        metrics["useful_share"] = totals.real / totals.paid
        metrics["shared_token_share"] = totals.shared / totals.real
    return {prefix + name: value for name, value in metrics.items()}
