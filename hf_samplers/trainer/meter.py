"""Real tokens per second and the useful share, for the training logs."""

import time

import numpy as np

from ..loading.step import Step
from ..planning.metrics import Usage
from ..planning.plan import Batches
from ..planning.settings import Settings


def batch_usage(step: Step, settings: Settings) -> tuple[float, float]:
    """The real tokens in one rank's batches, and what those batches cost."""
    lengths = np.concatenate([batch.lengths for batch in step.batches])
    sizes = np.array([len(batch.lengths) for batch in step.batches])
    plan = Batches.in_order(np.arange(len(lengths)), sizes, len(sizes))
    tokens, costs = Usage.by_batch(plan, lengths, settings)
    return float(tokens[[not batch.is_filler for batch in step.batches]].sum()), float(costs.sum())


class Meter:
    """Counts the time in steps, loading included, and not that of evaluating or saving."""

    def __init__(self) -> None:
        self._totals = np.zeros(3)  # real tokens, tokens paid for, seconds
        self._logged = np.zeros(3)
        self._step = (0.0, 0.0)
        self._started = time.perf_counter()

    def start_step(self) -> None:
        self._started = time.perf_counter()

    def add(self, real: float, paid: float) -> None:
        self._step = (real, paid)

    def end_step(self) -> None:
        self._totals += (*self._step, time.perf_counter() - self._started)

    def for_log(self, logs: dict[str, float]) -> dict[str, float]:
        """What to add to Trainer's `logs`: figures since the last one, or at the end the run's."""
        if "loss" not in logs:
            return _metrics("train_", self._totals) if "train_loss" in logs else {}
        recent, self._logged = self._totals - self._logged, self._totals.copy()
        return _metrics("", recent)


def _metrics(prefix: str, amounts: np.ndarray) -> dict[str, float]:
    real, paid, seconds = amounts.tolist()
    if not paid:
        return {}
    return {f"{prefix}real_tokens_per_second": real / seconds, f"{prefix}useful_share": real / paid}
