"""Which lengths count for a given model."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np
from accelerate.utils import extract_model_from_parallel
from transformers.trainer_utils import unwrap_peft_model

from ...base.kinds import is_a, is_datasets_stream, is_stream
from ...base.rng import fork_rng
from ...data.collating import CollatorPadding
from ...lengths.checks import warn_if_padded
from ...lengths.columns import DEFAULT_COLUMNS, ColumnChoice, first_of
from ...lengths.pairs import PAIRS, as_pairs, pair_columns
from ...lengths.reader import LengthReader, Measured
from ...lengths.rows import RowLength
from ...lengths.sources import is_quick_to_measure, real_lengths, row_count
from ...planning.table import UnknownLengths
from ..config.fields import option


@dataclass(frozen=True)
class _ModelColumns:
    main_input: str | None  # None where it has one size, or none that we can read
    has_target: bool

    def __call__(self, present: Sequence[str]) -> list[str]:
        if names := pair_columns(present):
            return names
        if self.has_target and "labels" in present:
            if self.main_input is None:
                return ["labels"]
            is_counted = self.main_input == "input_ids" or "length" not in present
            if self.main_input in present and is_counted:
                return [self.main_input, "labels"]
        return first_of(["length", self.main_input or "input_ids", *DEFAULT_COLUMNS], present)


def length_reader_for(
    args: Any, model: Any, collator: Any, function: RowLength | None
) -> LengthReader:
    named = option(args, "length_columns")
    if named is None and args.length_column_name not in (None, "length"):
        named = args.length_column_name
    pairs = partial(as_pairs, getattr(collator, "max_length", None))
    if function is not None or named is not None:
        pads_together = any(
            is_a(collator, f"trl.trainer.{name}_trainer", "DataCollatorForPreference")
            for name in ("dpo", "reward")
        )
        return LengthReader(ColumnChoice(named), function, pairs if pads_together else None)
    model = unwrap_peft_model(extract_model_from_parallel(model, keep_torch_compile=False))
    config = getattr(model, "config", None)
    main_input = getattr(model, "main_input_name", "input_ids")
    if main_input == "pixel_values" or getattr(config, "model_type", None) == "whisper":
        main_input = None
    # Under a classification head, an encoder-decoder's labels are classes and no target.
    has_target = getattr(config, "is_encoder_decoder", False) and hasattr(model, "generate")
    return LengthReader(_ModelColumns(main_input, has_target), combine=pairs)


def batch_rows_per_row(dataset: Any, columns: list[str], padding: CollatorPadding) -> int:
    """How many rows of a batch, each rounded up alone, the collator makes of one row."""
    if columns == [PAIRS]:
        return 2
    can_peek = is_datasets_stream(dataset) or not is_stream(dataset)
    if padding.multiple == 1 or not can_peek:
        return 1
    with fork_rng(0):
        row = next(iter(dataset)) if is_stream(dataset) else dataset[0]
    ids: Any = row.get("input_ids", ()) if isinstance(row, Mapping) else ()
    return len(ids) if len(ids) and np.ndim(ids[0]) else 1  # the choices of a multiple choice


def without_stored_padding(dataset: Any, lengths: np.ndarray) -> np.ndarray:
    is_padded = lengths.ndim == 1 and lengths.min() == lengths.max()
    real = real_lengths(dataset) if is_padded else None
    return lengths if real is None else real


class KnownLengths:
    """Measuring row by row is slow, so a data set that the trainer holds is measured once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Any, Measured]] = {}

    def of(self, dataset: Any, reader: LengthReader, keep: bool) -> Measured:
        version = (length_hint(dataset), getattr(dataset, "_fingerprint", None))
        if (known := self._known.get(id(dataset))) is not None and known[1] == version:
            return known[2]
        measured = reader.dataset(dataset)
        if keep and (reader.function or not is_quick_to_measure(dataset)):
            self._known[id(dataset)] = (dataset, version, measured)
        return measured

    def for_grouping(
        self, dataset: Any, reader: LengthReader, keep: bool, training: bool
    ) -> Measured:
        lengths, columns = self.of(dataset, reader, keep)
        if columns:
            warn_if_padded(lengths, columns)
        empty = np.flatnonzero(lengths.reshape(len(lengths), -1)[:, 0] == 0)
        if training and len(empty):
            raise ValueError(
                f"{len(empty)} of {len(lengths)} rows have length 0, first of all row {empty[0]}. "
                "Grouped by length they would make an empty batch. Filter them out."
            )
        return lengths, columns

    def if_known(
        self, dataset: Any, reader: LengthReader, keep: bool, may_fetch: bool
    ) -> tuple[np.ndarray | UnknownLengths, list[str]]:
        """Real lengths, where they only help. Unless `may_fetch`, no row is fetched for them."""
        rows = row_count(dataset)
        if may_fetch or (is_quick_to_measure(dataset) and not reader.function):
            with suppress(ValueError, TypeError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                lengths, columns = self.of(dataset, reader, keep)
                return without_stored_padding(dataset, lengths), columns
        return UnknownLengths(rows), []
