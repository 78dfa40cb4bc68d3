"""Tell whether the ranks hold the same rows in the same order, where their lengths can't."""

import zlib
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ..base.rng import fork_rng
from ..loss.sample import scratch_copy

_ROWS = 8


def content_digest(dataset: Any) -> int | None:
    """Of the numbers and the text in a few rows. None if two looks at them differ."""
    rows = np.unique(np.linspace(0, len(dataset) - 1, _ROWS).astype(int)).tolist()
    digests, dataset = set(), scratch_copy(dataset)
    for seed in (0, 1):
        with fork_rng(seed):
            digests.add(tuple(_digest(dataset[row]) for row in rows))
    return zlib.crc32(repr(digests.pop()).encode()) if len(digests) == 1 else None


def _digest(row: Any) -> int:
    digest = 0
    for leaf in tree_leaves(dict(row) if hasattr(row, "keys") else row):
        # A path may differ between machines, and so may the last bits of computed features.
        if isinstance(leaf, int) or (isinstance(leaf, str) and "/" not in leaf):
            digest = zlib.crc32(repr(leaf).encode(), digest)
        elif torch.is_tensor(leaf) and not leaf.is_floating_point():
            digest = zlib.crc32(leaf.cpu().numpy().tobytes(), digest)
        elif isinstance(leaf, np.ndarray | np.integer) and leaf.dtype.kind in "iu":
            digest = zlib.crc32(leaf.tobytes(), digest)
    return digest
