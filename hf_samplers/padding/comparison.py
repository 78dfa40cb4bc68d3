"""Placeholders in passes without gradients, which no watch can follow.

Such code may get them only if everything that it returns is the same with and without them.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..base.overrides import overriding
from ..base.ranks import Ranks
from ..base.rng import GlobalGenerators
from .checks import difference
from .outputs import CACHES
from .reasons import Reason, Unsupported, on_all_ranks
from .state import SkipState

_MARGIN = 3  # a head adds its own rounding to the backbone's


def tensors_in(result: Any) -> list[Any]:
    """The numbers and tensors in a nest of them, caches aside."""
    if isinstance(result, Mapping):
        result = [value for name, value in result.items() if name not in CACHES]
    leaves = []
    for leaf in tree_leaves(result):
        if isinstance(leaf, Mapping):
            leaves += tensors_in(leaf)
        elif leaf is not None:
            leaves.append(leaf)
    return leaves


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
        dry: Makes the context in which an extra run leaves no trace.
    """

    def __init__(
        self, state: SkipState, key: str, ranks: Ranks, dry: Callable[[], AbstractContextManager]
    ) -> None:
        self._state = state
        self._key = key
        self._ranks = ranks
        self._dry = dry

    def run(self, code: Callable[[], Any], again: Callable[[], Any], device: torch.device) -> Any:
        """The result of `code`. `again` is the same code, for the dry run."""
        state = self._state
        is_refused, is_due = self._ranks.maximum(
            self._key in state.history.refused, state.history.is_due(self._key, state.period)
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
        return self.run(code, again, device)

    def _with_placeholders(self, code: Callable[[], Any], generators: GlobalGenerators) -> Any:
        with self._dry(), overriding(self._state, allows_unwatched=True, in_dry_run=True):
            generators.restore()
            return code()

    def _compare(
        self, expected: Callable[[], Any], again: Callable[[], Any], generators: GlobalGenerators
    ) -> bool:
        state = self._state

        def attempt() -> None:
            stock = tensors_in(expected())
            # Vectors for each position can't be the same, and a second copy may not fit in memory.
            has_vectors = any(_has_vectors(one, state.denied_shape) for one in stock)
            if self._ranks.any(has_vectors):
                raise Unsupported(Reason.NO_GRADIENT)
            ours = tensors_in(self._with_placeholders(again, generators))
            if not are_close(ours, stock, state.tolerance):
                raise Unsupported(Reason.NO_GRADIENT)

        try:
            on_all_ranks(self._ranks, attempt)
        except Unsupported:
            state.history.refuse(self._key, Unsupported(Reason.NO_GRADIENT))
            return False
        state.history.record(self._key, state.period)
        return True


def _has_vectors(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == shape
