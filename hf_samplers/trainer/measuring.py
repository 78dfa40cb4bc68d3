"""Which lengths count for a given model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np
from datasets import Dataset

from ..lengths.checks import warn_if_padded
from ..lengths.columns import DEFAULT_COLUMNS, ColumnChoice, first_of
from ..lengths.reader import LengthReader, Measured
from ..lengths.rows import RowLength
from ..lengths.sources import is_stream
from ..loading.units import unwrapped
from ..samplers.stream_source import from_datasets
from .arguments import option

_ANSWERS = ["chosen_ids", "rejected_ids"]
_PREFERENCE = ["prompt_ids", *_ANSWERS]  # a reward model's answers include the prompt
PAIRS = "preference pairs"  # stands in for a column name


@dataclass(frozen=True)
class _ModelColumns:
    main_input: str | None  # None where it has one size, or none that we can read
    has_target: bool

    def __call__(self, present: Sequence[str]) -> list[str]:
        if all(name in present for name in _ANSWERS) and "length" not in present:
            return [name for name in _PREFERENCE if name in present]
        if self.has_target and "labels" in present:
            if self.main_input is None:
                return ["labels"]
            if self.main_input in present and (
                self.main_input == "input_ids" or "length" not in present
            ):
                return [self.main_input, "labels"]
        return first_of(["length", self.main_input or "input_ids", *DEFAULT_COLUMNS], present)


def _as_pairs(max_length: int | None, lengths: np.ndarray, names: list[str]) -> Measured:
    """Chosen and rejected each follow the prompt, and are padded together in one tensor."""
    if set(names) not in ({*_PREFERENCE}, {*_ANSWERS}):
        return lengths, names
    is_answer = np.isin(names, _ANSWERS)
    longer = lengths[:, ~is_answer].sum(axis=1) + lengths[:, is_answer].max(axis=1)
    return 2 * (longer if max_length is None else np.minimum(longer, max_length)), [PAIRS]


def length_reader_for(
    args: Any, model: Any, collator: Any, function: RowLength | None
) -> LengthReader:
    named = option(args, "length_columns")
    if named is None and args.length_column_name not in (None, "length"):
        named = args.length_column_name
    pairs = partial(_as_pairs, getattr(collator, "max_length", None))
    if function is not None or named is not None:
        pads_together = type(collator).__name__ == "DataCollatorForPreference"
        return LengthReader(ColumnChoice(named), function, pairs if pads_together else None)
    model, _ = unwrapped(model)
    config = getattr(model, "config", None)
    main_input = getattr(model, "main_input_name", "input_ids")
    if main_input == "pixel_values" or getattr(config, "model_type", None) == "whisper":
        main_input = None
    # Under a classification head, an encoder-decoder's labels are classes and no target.
    has_target = getattr(config, "is_encoder_decoder", False) and hasattr(model, "generate")
    return LengthReader(_ModelColumns(main_input, has_target), combine=pairs)


def lines_per_row(model: Any, dataset: Any, columns: list[str]) -> int:
    """How many lines of a batch one row's length stands for."""
    if columns == [PAIRS]:
        return 2
    has_choices = type(unwrapped(model)[0]).__name__.endswith("MultipleChoice")
    if has_choices and (from_datasets(dataset) or not is_stream(dataset)):
        return len(next(iter(dataset))["input_ids"])
    return 1


class KnownLengths:
    """Measuring row by row is slow, so a data set that the trainer holds is measured once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Any, Measured]] = {}

    def of(self, dataset: Any, reader: LengthReader, keep: bool) -> Measured:
        version = (length_hint(dataset), getattr(dataset, "_fingerprint", None))
        if (known := self._known.get(id(dataset))) is not None and known[1] == version:
            return known[2]
        lengths, columns = reader.dataset(dataset)
        if columns:
            warn_if_padded(lengths, columns)
        empty = np.flatnonzero(lengths.reshape(len(lengths), -1)[:, 0] == 0)
        if len(empty):
            raise ValueError(
                f"{len(empty)} of {len(lengths)} rows have length 0, first of all row {empty[0]}. "
                "Grouped by length they would make an empty batch. Filter them out."
            )
        in_arrow = isinstance(dataset, Dataset) and dataset.format["type"] != "custom"
        if keep and (reader.function or not in_arrow):
            self._known[id(dataset)] = (dataset, version, (lengths, columns))
        return lengths, columns
