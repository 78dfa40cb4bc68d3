"""Digests of values that are the same in every process. Caches hold them, so they can't change."""

import pickle
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets.fingerprint import Hasher

from .arrays import to_numpy


class _Values(pickle.Pickler):
    """Writes equal values alike, wherever they lie in memory."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            array = to_numpy(value)
            data = array.tolist() if array.dtype == object else array.tobytes()
            return tuple, ((array.dtype.str, array.shape, data),)
        return (dict, (dict(value),)) if isinstance(value, Mapping) else NotImplemented


def digest(value: Any) -> int:
    hasher = Hasher()
    pickler = _Values(SimpleNamespace(write=hasher.m.update), protocol=5)
    pickler.fast = True  # or it would note which strings are one object
    pickler.dump(value)
    return hasher.m.intdigest()


def digest_table(table: pa.Table) -> int:
    # Taking the rows lays them out afresh, whatever chunks and offsets they came from.
    table = table.select(sorted(table.column_names)).take(np.arange(len(table)))
    hasher = Hasher()
    hasher.m.update(str(list(zip(table.column_names, table.schema.types, strict=True))).encode())
    for batch in table.to_batches():
        hasher.m.update(pa.py_buffer(batch.serialize()))
    return hasher.m.intdigest()
