"""The function's outputs as Arrow columns, and which of them have a value per token.

One batch can't tell a value per token from a vector that is as long as the batch is wide. So
outputs are saved whole, beside the masks, and are cut only once every batch has been seen.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..base.arrays import to_numpy
from .collating import Masks

ROW = "row"
# A mask's name, and 1 where the output is one shorter, as next-token scores are.
Fit = tuple[str, int]
# The outputs that the user calls per token, each with its mask's name if that was given.
Declared = dict[str, str | None]

_IF_CHANGED = "If the function has changed, pass another cache_dir or delete this one."


@dataclass(frozen=True)
class Output:
    type: pa.DataType
    is_array: bool  # else it came as a list, whose entries may have any size
    size: int | None  # of axis 1, if all rows have the same
    fits: tuple[Fit, ...]  # the masks whose width axis 1 has had in every batch
    padded: bool  # whether one of those has shown padding

    @classmethod
    def of(cls, column: pa.Array, is_array: bool, masks: Masks) -> "Output":
        size = None
        if pa.types.is_list(column.type) and not column.null_count:
            sizes = pc.unique(pc.list_value_length(column))
            size = sizes[0].as_py() if len(sizes) == 1 else None
        fits = tuple(
            (name, shift)
            for shift in ((0, 1) if is_array else (0,))
            for name, mask in masks.items()
            if mask.shape[1] - shift == size
        )
        padded = any(not masks[name].all() for name, _ in fits)
        return cls(column.type, is_array, size, fits, padded)

    def merged(self, new: "Output", name: str) -> "Output":
        kind = self._common_type(new)
        if kind is None:
            raise ValueError(
                f"The output {name!r} has the type {new.type}, but earlier rows have {self.type}. "
                f"Its dtype and every axis after the second must stay the same. {_IF_CHANGED}"
            )
        fits = tuple(fit for fit in self.fits if fit in new.fits)
        size = self.size if self.size == new.size else None
        if self.is_array and pa.types.is_list(kind) and size is None and not fits:
            raise ValueError(
                f"The output {name!r} has {new.size or 'other numbers of'} values per row, but "
                f"earlier rows have {self.size or 'one per token'}. Give it one shape, or the "
                "width of an attention_mask that the collator returns, or return a list with an "
                f"entry of any size for each row. {_IF_CHANGED}"
            )
        return Output(kind, self.is_array, size, fits, self.padded or new.padded)

    def _common_type(self, new: "Output") -> pa.DataType | None:
        if self.is_array or new.is_array:
            return self.type if (self.type, self.is_array) == (new.type, new.is_array) else None
        # A list's type is guessed from its entries, which may all be None or empty.
        schemas = [pa.schema({"": output.type}) for output in (self, new)]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException:
            return None

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "type": pa.schema({"": self.type}).serialize().to_pybytes().hex()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Output":
        (kind,) = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(saved["type"]))).types
        return replace(cls(**saved), type=kind, fits=tuple(map(tuple, saved["fits"])))


Outputs = dict[str, Output]


def merge(known: Outputs, new: Outputs) -> Outputs:
    if known and known.keys() != new.keys():
        raise ValueError(
            f"The function returned the outputs {list(new)}, but earlier rows have "
            f"{list(known)}. Return the same for every batch. {_IF_CHANGED}"
        )
    return {name: output.merged(new[name], name) for name, output in known.items()} or new


def record(
    returned: Any, rows: np.ndarray, masks: Masks, known: Outputs
) -> tuple[pa.RecordBatch, Outputs]:
    """A batch's results as they are saved, and what is known with them."""
    columns = _to_columns(returned, len(rows))
    new = {name: Output.of(own, _is_array(returned[name]), masks) for name, own in columns.items()}
    known = merge(known, new)
    saved = {ROW: pa.array(rows, pa.int64())}
    saved |= {f"output/{name}": columns[name].cast(own.type) for name, own in known.items()}
    saved |= {f"mask/{name}": _plain_lists(mask) for name, mask in masks.items()}
    return pa.record_batch(saved), known


def as_declared(per_token: Any) -> Declared | None:
    if per_token is None or isinstance(per_token, Mapping):
        return None if per_token is None else dict(per_token)
    if not isinstance(per_token, str | list | tuple | set):
        raise TypeError(f"per_token must hold the names of outputs, not {per_token!r}.")
    return dict.fromkeys([per_token] if isinstance(per_token, str) else per_token)


def per_token_outputs(outputs: Outputs, declared: Declared | None) -> dict[str, list[Fit]]:
    """The outputs that are per token, each with the masks that it could be cut by."""
    if declared is None:
        return {name: list(own.fits) for name, own in outputs.items() if own.fits and not own.size}
    chosen = {}
    for name, mask in declared.items():
        if name not in outputs:
            raise ValueError(f"per_token names {name!r}, but the outputs are {list(outputs)}.")
        fits = [fit for fit in outputs[name].fits if mask in (None, fit[0])]
        if not fits:
            raise ValueError(
                f"per_token names {name!r}, but its axis 1 doesn't have the width of the batch's "
                f"{mask or 'attention_mask'}. Put the tokens on axis 1, and have the collator "
                "return that mask."
            )
        chosen[name] = [fit for fit in fits if fit[1] == fits[0][1]]
    return chosen


def ambiguous(outputs: Outputs) -> list[str]:
    """The outputs that were always as wide as the batch, which always had one width."""
    return [name for name, own in outputs.items() if own.fits and own.size and own.padded]


def finished(saved: pa.RecordBatch, outputs: Outputs, cut: dict[str, list[Fit]]) -> pa.RecordBatch:
    """The row numbers, and then each output in its final form."""
    columns = [saved.column(ROW)]
    for name, output in outputs.items():
        column = saved.column(f"output/{name}").cast(output.type)
        if name in cut:
            real = _real(saved, name, cut[name])
            column = _lists_of(column.flatten().filter(real.reshape(-1)), real.sum(axis=1))
        elif output.is_array and output.size:
            column = pa.FixedSizeListArray.from_arrays(column.flatten(), output.size)
        columns.append(column)
    return pa.record_batch(columns, [ROW, *(f"output/{name}" for name in outputs)])


def _real(saved: pa.RecordBatch, name: str, fits: list[Fit]) -> np.ndarray:
    found = []
    for key, shift in fits:
        mask = saved.column(f"mask/{key}").flatten().to_numpy(zero_copy_only=False)
        mask = mask.reshape(len(saved), -1)
        found.append(mask[:, 1:] & mask[:, :-1] if shift else mask)
    if any((mask != found[0]).any() for mask in found[1:]):
        keys = [key for key, _ in fits]
        raise ValueError(
            f"The output {name!r} has the width of each of {keys}, whose padding differs. Say "
            f"which it follows, as in per_token={ {name: keys[0]} }. With a cache_dir, no row "
            "runs again."
        )
    return found[0]


def _is_array(value: Any) -> bool:
    return torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype != object)


def _to_columns(returned: Any, rows: int) -> dict[str, pa.Array]:
    if not isinstance(returned, Mapping) or set(map(type, returned)) != {str}:
        found = f"the keys {list(returned)}" if isinstance(returned, Mapping) else type(returned)
        raise TypeError(
            f"The function must return a dict of named outputs, but it returned {found}. "
            'Return, for example, {"embedding": tensor}.'
        )
    return {name: _column(name, value, rows) for name, value in returned.items()}


def _lists_of(values: pa.Array, sizes: np.ndarray) -> pa.Array:
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values)


def _plain_lists(array: np.ndarray) -> pa.Array:
    """Axis 1 may differ from batch to batch, so its size is no part of the type."""
    rows, width, *rest = array.shape
    return _lists_of(_nested(array.reshape(rows * width, *rest)), np.full(rows, width))


def _column(name: str, value: Any, rows: int) -> pa.Array:
    # A model's tuple has an entry for each layer, and there may be as many layers as rows.
    of_layers = isinstance(value, tuple) and any(map(torch.is_tensor, value))
    if of_layers or isinstance(value, str | bytes | Mapping | set) or not hasattr(value, "__len__"):
        raise TypeError(
            f"The output {name!r} is a {type(value).__name__}. Return a tensor, an array or a "
            "list with one entry per row."
        )
    entries = len(value) if getattr(value, "ndim", 1) else "no"
    if entries != rows:
        raise ValueError(
            f"The output {name!r} has {entries} entries for a batch of {rows} rows. Return one "
            "entry per row, along the first axis."
        )
    try:
        if not _is_array(value):
            return _from_list(list(value))
        array = to_numpy(value)
        return _plain_lists(array) if array.ndim > 1 else _nested(array)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise TypeError(
            f"The output {name!r} can't be stored in Arrow: {error}. Return numbers or text."
        ) from error


def _from_list(entries: list[Any]) -> pa.Array:
    if not all(map(_is_array, entries)):
        return pa.array(entries)
    arrays = list(map(to_numpy, entries))
    if not arrays[0].ndim:
        return _nested(np.stack(arrays))
    return _lists_of(_nested(np.concatenate(arrays)), np.array(list(map(len, arrays))))


def _nested(array: np.ndarray) -> pa.Array:
    values = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values
