"""One rank's share of an optimizer step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..loss.weights import step_weights
from ..planning.cursor import AnyPosition


@dataclass(frozen=True, eq=False)
class Batch:
    inputs: Any  # as the collator returned them
    ids: np.ndarray  # its rows' numbers; none for a filler
    lengths: np.ndarray  # (rows, K), a filler's rows included
    after: AnyPosition  # where the run stands once this batch is consumed
    widths: tuple[int, ...] | None = None  # that it was padded to, under max_shapes
    count: float = 0  # the terms that its loss averages over
    weight: float = 0  # the factor for that loss

    @property
    def is_filler(self) -> bool:
        return not len(self.ids)


@dataclass(frozen=True, eq=False)
class Step:
    batches: tuple[Batch, ...]
    columns: list[str]  # that the lengths came from

    @property
    def end(self) -> AnyPosition:
        return self.batches[-1].after

    def weighed(self, counts: Sequence[float], total: float, ranks: int, adds_up: bool) -> "Step":
        """With the weights that make the ranks' mean gradient that of one big batch.

        `total` is the step's count over all ranks. Losses that `adds_up` are sums, and no means.
        """
        weights = step_weights(counts, total, ranks)
        if adds_up:
            weights = [ranks * (count > 0) for count in counts]
        batches = zip(self.batches, counts, weights, strict=True)
        return replace(self, batches=tuple(replace(b, count=n, weight=w) for b, n, w in batches))
