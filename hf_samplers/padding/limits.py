"""Verify a layout on the spot when a call is larger than any before it.

A limit that a row reaches is also reached by every longer row. So what is remembered here only
saves passes: the answer depends on the call alone, and a resumed run gets the same one.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from .calls import Call
from .experiments import Bench, failure
from .ranks import Ranks
from .verdict import Finding

Size = tuple[int, ...]


class _Known:
    """The sizes that passed one experiment, and those that failed it."""

    def __init__(self) -> None:
        self.passed: Size = (0,)
        self.failed: list[Size] = []

    def holds(self, size: Size, experiment: Callable[[], None], ranks: Ranks) -> bool:
        failed = any(np.less_equal(other, size).all() for other in self.failed)
        stop, new = ranks.most(failed, bool(np.greater(size, self.passed).any()))
        if stop or not new:
            return not stop
        failed = failure(experiment) is not None
        if failed:
            self.failed.append(size)
        else:
            self.passed = tuple(np.maximum(size, self.passed))
        return not ranks.any(failed)

    def covers(self, size: Size) -> bool:
        return bool(np.less_equal(size, self.passed).all())


class Limits:
    """What is known of one trunk, for each layout and kind of call."""

    def __init__(self, finding: Finding) -> None:
        self._lengths: dict[tuple[str, str], _Known] = defaultdict(_Known)
        self._totals: dict[tuple[str, str], _Known] = defaultdict(_Known)
        key = finding.layout, finding.kind
        self._lengths[key].passed = finding.longest, finding.width, finding.source_width
        self._totals[key].passed = (finding.total,)

    def allow(self, layout: str, call: Call, bench: Bench) -> bool:
        packing, key = call.packing, (layout, call.kind)
        longest = int(packing.sizes[0])
        if not self._lengths[key].holds(
            (longest, packing.width, call.source_width),
            lambda: bench.matches_at_length(layout, call, longest, packing.width),
            bench.ranks,
        ):
            return False
        if layout != "flat":
            return True
        totals = self._totals[key]

        def holds(total: int) -> bool:
            return totals.holds((total,), lambda: bench.matches_at_total(call, total), bench.ranks)

        # Look ahead, so that few later batches need a pass of their own.
        ahead = min(packing.total * 3 // 2, packing.rows * packing.width)
        return holds(packing.total if totals.covers((packing.total,)) else ahead) or holds(
            packing.total
        )
