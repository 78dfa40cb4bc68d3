"""A few of the user's rows, to try things on without anyone noticing."""

import copy
import random
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ..base.kinds import is_a
from ..base.rng import fork_rng
from ..batch import batch_rows, select_rows, tensor_in

SAMPLE_ROWS = 16
_COPIED_UP_TO = 100_000  # items; anything larger is data, and no tally
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def scratch_copy(original: Any) -> Any:
    """A copy with lists, dicts, tensors and generators of its own. Its state may then change."""
    if not hasattr(original, "__dict__") or isinstance(original, torch.nn.Module):
        return original
    if is_a(original, "datasets", "Dataset"):
        return original
    twin = copy.copy(original)
    if twin is not original:  # as a function is
        vars(twin).update({name: _copied(value) for name, value in vars(twin).items()})
        if hasattr(twin, "data_collator"):
            twin.data_collator = scratch_copy(twin.data_collator)
    return twin


def _copied(value: Any, depth: int = 3) -> Any:
    if type(value) is torch.Tensor and value.numel() <= _COPIED_UP_TO:
        return value.detach().clone()
    if isinstance(value, _GENERATORS):
        return copy.deepcopy(value)
    if not depth or not isinstance(value, dict | list | set | deque) or len(value) > _COPIED_UP_TO:
        return value
    twin = copy.copy(value)
    if isinstance(twin, dict):
        twin.update({key: _copied(item, depth - 1) for key, item in twin.items()})
    return twin


@dataclass(frozen=True, eq=False)
class Sample:
    """If the data's longest row is known, it is the first of `rows`."""

    rows: list[Any]
    collate: Callable[[list[Any]], Any]

    def collated(self, numbers: Sequence[int]) -> Any:
        with fork_rng(0):
            return scratch_copy(self.collate)(self._copies(numbers))

    def _copies(self, numbers: Sequence[int]) -> list[Any]:
        """Some collators take keys out of the rows that they are given."""
        return [copy.copy(self.rows[row]) for row in numbers]

    def first_collated(self, *choices: Sequence[int]) -> Any:
        """None if the collator joins none of these, as one that doesn't pad."""
        for numbers in choices:
            with suppress(Exception):  # a broken collator still fails on the first real batch
                return self.collated(numbers)
        return None

    def is_even(self) -> bool:
        """Whether a whole sample makes a batch without padding."""
        mask = tensor_in(self.first_collated(range(len(self.rows))), "attention_mask")
        return len(self.rows) >= SAMPLE_ROWS and mask is not None and bool(mask.all())

    def part(self, numbers: Sequence[int]) -> Any:
        """A batch in which each row is as in every other, though the collator masks at random."""
        if self._drawn is None:
            return self.collated(numbers)
        return select_rows(self._drawn, numbers)

    @cached_property
    def _drawn(self) -> Any:
        collate = scratch_copy(self.collate)
        first = second = None
        with fork_rng(0), suppress(Exception):
            first, second = (collate(self._copies(range(len(self.rows)))) for _ in range(2))
        if not isinstance(first, Mapping) or batch_rows(first) != len(self.rows):
            return None
        pairs = zip(tree_leaves(dict(first)), tree_leaves(dict(second or {})), strict=False)
        return None if all(a.equal(b) for a, b in pairs if torch.is_tensor(a)) else first
