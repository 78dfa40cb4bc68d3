"""Placeholders in passes without gradients, which no watch can follow.

Such code may get them only if everything that it returns is the same with and without them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.overrides import overriding
from ..base.ranks import Ranks
from ..base.rng import GlobalGenerators
from ..base.snapshot import Snapshot
from .checks import difference
from .outputs import leaves_of
from .reasons import Reason, Unsupported, on_all_ranks
from .state import SkipState

_MARGIN = 3  # a head adds its own rounding to the backbone's


def are_close(ours: list[Any], stock: list[Any], tolerance: float) -> bool:
    def close(one: Any, other: Any) -> bool:
        if not isinstance(one, Tensor | np.ndarray | float):
            return bool(type(one) is type(other) and one == other)
        one, other = torch.as_tensor(one), torch.as_tensor(other)
        limit = _MARGIN * tolerance if one.is_floating_point() else 0
        return difference([one.reshape(1, -1)], [other.reshape(1, -1)]) <= limit

    return len(ours) == len(stock) and all(map(close, ours, stock))


class OutputComparison:
    """Runs one piece of code, with placeholders once a batch has shown that they don't matter.

    Args:
        key: Names the code in the history.
        ranks: Those that must all run it again if one does.
        dry: Makes the context in which an extra run leaves no trace, and yields its snapshot.
        is_custom: Whether it is the user's code, which may keep what it reads or read any position.
    """

    def __init__(
        self,
        state: SkipState,
        key: str,
        ranks: Ranks,
        dry: Callable[[], AbstractContextManager[Snapshot]],
        is_custom: bool,
    ) -> None:
        self._state = state
        self._key = key
        self._ranks = ranks
        self._dry = dry
        self._is_custom = is_custom

    def run(
        self, code: Callable[[], Any], again: Callable[[], Any], device: torch.device, inputs: Any
    ) -> Any:
        """The result of `code` on `inputs`. `again` is the same code, for the dry run."""
        state = self._state
        # Code that reads a fixed position meets padding only in a row that is short enough.
        self._covers = state.period, -self._shortest_row(inputs) if self._is_custom else 0
        is_refused, is_due = self._ranks.maximum(
            self._key in state.history.refused, state.history.is_due(self._key, *self._covers)
        )
        if is_refused:
            return code()
        if not is_due:
            with overriding(state, allows_unwatched=True):
                return code()
        generators, was_denied = GlobalGenerators.capture(device), state.was_denied
        state.was_denied = False
        try:
            result = code()
        except torch.OutOfMemoryError:
            if not state.was_denied or self._ranks.size > 1:
                raise
        else:
            is_wanted = self._ranks.any(state.was_denied)
            is_allowed = is_wanted and self._compare(lambda: result, again, generators)
            state.was_denied = was_denied or (is_wanted and not is_allowed)
            return result
        # The padded batch doesn't fit, so compare two runs with different placeholders.
        self._compare(lambda: self._with_placeholders(again, generators), again, generators)
        generators.restore()
        return self.run(code, again, device, inputs)

    def _shortest_row(self, inputs: Any) -> int:
        """The fewest real positions in a row of any tensor that is a mask of zeros and ones."""
        host = self._state.host
        tensors = [one for one in leaves_of(inputs) if _is_integer_table(one)]
        host.fetch(tensors)
        masks = [values for values in map(host.read, tensors) if ((values >> 1) == 0).all()]
        lengths = [values.sum(axis=-1) for values in masks]
        return min((int(own.min()) for own in lengths if own.all()), default=0)

    def _with_placeholders(self, code: Callable[[], Any], generators: GlobalGenerators) -> Any:
        with (
            self._dry() as snapshot,
            overriding(self._state, allows_unwatched=True, in_dry_run=True),
        ):
            generators.restore()
            result = code()
            if self._is_custom and snapshot.has_changed():
                raise Unsupported(Reason.NO_GRADIENT)  # what it keeps may hold placeholders
            return result

    def _compare(
        self, expected: Callable[[], Any], again: Callable[[], Any], generators: GlobalGenerators
    ) -> bool:
        state = self._state

        def attempt() -> None:
            stock = leaves_of(expected())
            # Vectors for each position can't be the same, and a second copy may not fit in memory.
            has_vectors = any(_has_vectors(one, state.denied_shape) for one in stock)
            if self._ranks.any(has_vectors):
                raise Unsupported(Reason.NO_GRADIENT)
            ours = leaves_of(self._with_placeholders(again, generators))
            if not are_close(ours, stock, state.tolerance):
                raise Unsupported(Reason.NO_GRADIENT)

        try:
            on_all_ranks(self._ranks, attempt)
        except Unsupported:
            state.history.refuse(self._key, Unsupported(Reason.NO_GRADIENT))
            return False
        state.history.record(self._key, *self._covers)
        return True


def _is_integer_table(value: Any) -> bool:
    is_table = isinstance(value, Tensor) and value.ndim > 1 and value.numel() > 0
    return is_table and not value.is_floating_point()


def _has_vectors(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == shape
