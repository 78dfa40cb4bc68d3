"""Real tokens per second and the useful share, for the training logs."""

import time

import numpy as np

from ..loading.loader import Delivery
from ..planning.metrics import Usage
from ..planning.plan import Batches
from ..planning.settings import Settings


def batch_usage(step: list[Delivery], settings: Settings) -> tuple[float, float]:
    """The real tokens in one rank's batches, and what those batches cost."""
    lengths = np.concatenate([batch.lengths for batch in step])
    sizes = np.array([len(batch.lengths) for batch in step])
    plan = Batches.in_order(np.arange(len(lengths)), sizes, len(step))
    tokens, costs = Usage.by_batch(plan, lengths, settings)
    return float(tokens[[not batch.is_filler for batch in step]].sum()), float(costs.sum())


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

    def since_last_log(self) -> dict[str, float]:
        recent, self._logged = self._totals - self._logged, self._totals.copy()
        return _metrics("", recent)

    def overall(self) -> dict[str, float]:
        return _metrics("train_", self._totals)


def _metrics(prefix: str, amounts: np.ndarray) -> dict[str, float]:
    real, paid, seconds = amounts.tolist()
    if not paid:
        return {}
    return {f"{prefix}real_tokens_per_second": real / seconds, f"{prefix}useful_share": real / paid}
