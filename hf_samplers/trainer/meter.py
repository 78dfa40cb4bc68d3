"""Real tokens per second and the useful share, for the training logs."""

import time
from typing import Any

import numpy as np

from ..batch import tensor_in
from ..data.loader import StepLoader
from ..data.step import Step
from ..padding import Skipper
from ..planning.metrics import Usage
from ..planning.plan import Batches


def batch_usage(
    step: Step, loader: StepLoader[Any], skipper: Skipper | None
) -> tuple[float, float]:
    """The real tokens in one rank's batches, and the positions that are computed for them."""
    real, settings = [not batch.is_filler for batch in step.batches], loader.settings
    masks: list[Any] = [tensor_in(batch.inputs, "attention_mask") for batch in step.batches]
    by_mask = skipper is not None or settings.stock_steps
    if by_mask and len(step.columns) < 2 and all(mask is not None for mask in masks):
        sizes = [(mask != 0).flatten(0, -2).sum(dim=-1).numpy() for mask in masks]
        tokens = np.array([own.sum() for own in sizes])
        paid = map(skipper.positions, sizes) if skipper else (mask.numel() for mask in masks)
        return float(tokens[real].sum()), float(sum(paid))
    if not loader.has_lengths:
        return 0, 0
    lengths = np.concatenate([batch.lengths for batch in step.batches])
    rows = np.array([len(batch.lengths) for batch in step.batches])
    plan = Batches.in_order(np.arange(len(lengths)), rows, len(rows))
    tokens, costs = Usage.by_batch(plan, lengths, settings)
    if settings.max_shapes:
        costs = np.array([len(b.lengths) * sum(b.widths or ()) for b in step.batches])
    elif (
        skipper is not None
        and step.columns == ["input_ids", "labels"]
        and not settings.length_scales
    ):
        costs = np.array([sum(map(skipper.positions, batch.lengths.T)) for batch in step.batches])
    return float(tokens[real].sum()), float(costs.sum())


class Meter:
    """Counts the time in steps, loading included, and not that of evaluating or saving."""

    def __init__(self) -> None:
        self._totals = np.zeros(5)  # real and paid tokens, steps with labels, steps, seconds
        self._logged = np.zeros(5)
        self._step = (0.0, 0.0, True)
        self._started = time.perf_counter()
        self._rows = 0.0

    @property
    def rows_per_step(self) -> float | None:
        steps = self._totals[3]
        return float(self._rows / steps) if steps else None

    def start_step(self) -> None:
        self._started = time.perf_counter()

    def add(self, real: float, paid: float, rows: float, has_labels: bool) -> None:
        self._rows += rows
        self._step = (real, paid, has_labels)

    def end_step(self) -> None:
        self._totals += (*self._step, 1, time.perf_counter() - self._started)

    def mean_loss(self, trainers: float) -> float:
        """The run's, from Trainer's own."""
        return self.for_log({"train_loss": trainers}).get("train_loss", trainers)

    def for_log(self, logs: dict[str, float]) -> dict[str, float]:
        """What to add to Trainer's `logs`: figures since the last one, or at the end the run's."""
        if "loss" not in logs:
            return _metrics("train_", self._totals, logs) if "train_loss" in logs else {}
        recent, self._logged = self._totals - self._logged, self._totals.copy()
        return _metrics("", recent, logs)


def _metrics(prefix: str, amounts: np.ndarray, logs: dict[str, float]) -> dict[str, float]:
    real, paid, labelled, steps, seconds = amounts.tolist()
    metrics = {}
    if labelled < steps:  # a step without labels has no loss, which Trainer's mean took for 0
        metrics["loss"] = logs[f"{prefix}loss"] * steps / labelled if labelled else float("nan")
    if paid:
        metrics |= {"real_tokens_per_second": real / seconds, "useful_share": real / paid}
    return {prefix + name: value for name, value in metrics.items()}
