"""The trainer's loaders, built from its arguments."""

import warnings
from dataclasses import asdict, replace
from itertools import islice
from operator import length_hint
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset

from ..lengths.checks import warn_if_padded
from ..lengths.columns import ColumnChoice
from ..lengths.reader import LengthReader, Measured
from ..lengths.rows import RowLength
from ..lengths.sources import is_stream, measure
from ..loading.collating import is_padding_free, on_global_generators, pad_multiple
from ..loading.loader import Loader
from ..loading.streams import StreamLoader
from ..loading.tables import TableLoader
from ..loading.units import unwrapped
from ..loading.world import World
from ..planning.advice import longest_cost
from ..planning.settings import Settings
from ..samplers.batch import PlannedBatchSampler
from ..samplers.stream import TokenBudgetStream
from ..samplers.stream_source import from_datasets
from .arguments import needing_a_table, option, training_settings
from .measuring import PAIRS, length_reader_for

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

_DEFAULT_SETTINGS = asdict(Settings("sortish", batch_size=1))
_POSITIONAL = ("strategy", "max_tokens", "batch_size")


class LoadersMixin(Trainer):
    _starting = False

    def __init__(self, *args: Any, length_function: RowLength | None = None, **kwargs: Any) -> None:
        self._length_function = length_function
        self._measured: dict[tuple[int, int, str | None], tuple[Any, Measured]] = {}
        self._eval_loaders: dict[str, tuple[Any, Any, Loader]] = {}
        super().__init__(*args, **kwargs)

    @property
    def _group(self) -> World:
        return World(self.accelerator, self.get_tp_size() * self.get_cp_size())

    def get_train_dataloader(self) -> Loader:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        # Only train()'s own call comes from all ranks. One rank may ask alone at other times.
        if not self._starting:
            return self._build_train_loader()
        self._starting = False
        return self._group.agree(self._build_train_loader, lambda loader: loader._facts())

    def _build_train_loader(self) -> Loader:
        settings = replace(
            training_settings(self.args), accumulation_steps=self.args.gradient_accumulation_steps
        )
        loader = self._build_loader(self.train_dataset, settings, training=True)
        if option(self.args, "tokens_per_step") is not None:
            self._meet_tokens_per_step(loader)
        if isinstance(loader, TableLoader):
            len(loader)  # raises now if no step can be planned
        return loader

    def _meet_tokens_per_step(self, loader: Loader) -> None:
        """The accumulation was rounded up, so lower the budget to match, as far as rows allow."""
        wanted, per_step = option(self.args, "tokens_per_step"), loader._settings.batches_per_step
        if isinstance(loader, TableLoader):
            budget = max(wanted / per_step, longest_cost(loader._cursor.planner.table))
            loader.batch_sampler._replan(max_tokens=min(budget, loader._settings.budget))
        if loader._settings.budget * per_step > 1.1 * wanted:
            warnings.warn(
                f"Steps hold up to {loader._settings.budget * per_step:.15g} tokens, not "
                f"tokens_per_step={wanted:.15g}. Make that a multiple of the budget × the ranks.",
                stacklevel=2,
            )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Loader:
        key = eval_dataset if isinstance(eval_dataset, str) else ""
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        elif eval_dataset is None:
            eval_dataset = self.eval_dataset
        if eval_dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        if not self.args.dataloader_persistent_workers:
            return self.get_test_dataloader(eval_dataset)
        dataset, settings, loader = self._eval_loaders.get(key, (None, None, None))
        if loader is None or dataset is not eval_dataset or settings != self._eval_settings():
            loader = self.get_test_dataloader(eval_dataset)
            self._eval_loaders[key] = (eval_dataset, self._eval_settings(), loader)
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Loader:
        settings = self._eval_settings()
        if is_stream(test_dataset):
            return self._build_loader(test_dataset, settings, training=False)
        loader = self._build_loader(
            test_dataset, replace(settings, oversize="alone"), training=False
        )
        assert isinstance(loader, TableLoader)
        table = loader._cursor.planner.table
        if len(table.oversize) and settings.oversize == "error":
            raise ValueError(
                f"In the evaluation set, {table.describe_oversize()}. Raise "
                'eval_max_tokens_per_batch or max_row_length, truncate, or set oversize="alone".'
            )
        return loader

    def _eval_settings(self) -> Settings:
        training = training_settings(self.args)
        budget = option(self.args, "eval_max_tokens_per_batch") or self._asked_budget()
        rows = min(self.args.per_device_eval_batch_size, training.max_batch_size or np.inf)
        kept = (
            "max_batch_size",
            "length_scales",
            "max_row_length",
            "cost",
            "quadratic_length",
            "seed",
        )
        return Settings(
            "token_budget" if budget else "sortish",
            budget,
            None if budget else int(rows),
            shuffle=False,
            # A dropped row would leave a gap among the predictions.
            oversize="error" if training.oversize == "error" else "alone",
            **{name: getattr(training, name) for name in kept},
        )

    def _asked_budget(self) -> float | None:
        budget: float | None = option(self.args, "max_tokens_per_batch")
        return budget

    def _build_loader(self, dataset: Any, settings: Settings, training: bool) -> Loader:
        args, group = self.args, self._group
        collator = on_global_generators(self.data_collator)
        reader = length_reader_for(args, self.model, collator, self._length_function)
        purpose = "training" if training else "evaluation"
        workers = {
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "in_order": args.dataloader_in_order,
            "collate_fn": self._get_collator_with_removed_columns(collator, purpose),
        }
        layout = (group.size, group.rank, settings.accumulation_steps)
        if is_stream(dataset):
            stream = self._stream(dataset, settings, reader, training)
            stream._bind(*layout)
            # With one reader per rank, the rows' numbers are their places in the stream.
            workers["num_workers"] = min(args.dataloader_num_workers, np.inf if training else 1)
            return StreamLoader(group, stream, **workers)
        lengths, columns = self._lengths(dataset, reader)
        settings = self._with_collator(settings, dataset, lengths, columns)
        weights = self._weights(dataset) if training else None
        sampler = PlannedBatchSampler(lengths, settings, weights=weights, **_keywords(settings))
        sampler._bind(*layout)
        if isinstance(dataset, Dataset):
            dataset = self._remove_unused_columns(dataset, description=purpose)
            workers["collate_fn"] = collator
        loader = TableLoader(group, dataset, sampler, **workers)
        loader._columns = columns
        return loader

    def _stream(
        self, dataset: Any, settings: Settings, reader: LengthReader, training: bool
    ) -> TokenBudgetStream:
        if isinstance(dataset, TokenBudgetStream):
            return dataset
        if training and (names := needing_a_table(self.args)):
            raise ValueError(
                f"{names[0]} needs all rows at once, which a stream can't give. Do without it, "
                "or load the data set as a table."
            )
        sample: Measured = (np.zeros(1, np.int64), [])
        # Another kind of source might not give a row again once it has been looked at.
        rounds = pad_multiple(self.data_collator) > 1 and from_datasets(dataset)
        if rounds and (first := list(islice(dataset, 1))):
            sample = reader.rows(first)
        settings = self._with_collator(settings, dataset, *sample)
        return TokenBudgetStream(
            dataset,
            settings.max_tokens,
            batch_size=settings.batch_size,
            length_columns=reader,
            **_keywords(settings),
        )

    def _lengths(self, dataset: Any, reader: LengthReader) -> Measured:
        """Measuring row by row is slow, so the trainer's own data sets are measured once."""
        key = (id(dataset), length_hint(dataset), getattr(dataset, "_fingerprint", None))
        if (known := self._measured.get(key)) is not None:
            return known[1]
        lengths, columns = reader.dataset(dataset)
        if columns:
            warn_if_padded(lengths, columns)
        empty = np.flatnonzero(lengths.reshape(len(lengths), -1)[:, 0] == 0)
        if len(empty):
            raise ValueError(
                f"{len(empty)} of {len(lengths)} rows have length 0, first of all row {empty[0]}. "
                "Grouped by length they would make an empty batch. Filter them out."
            )
        held = (
            self.eval_dataset.values()
            if isinstance(self.eval_dataset, dict)
            else [self.eval_dataset]
        )
        slow = (
            reader.function
            or not isinstance(dataset, Dataset)
            or dataset.format["type"] == "custom"
        )
        if slow and any(dataset is own for own in (self.train_dataset, *held)):
            self._measured[key] = (dataset, (lengths, columns))
        return lengths, columns

    def _weights(self, dataset: Any) -> np.ndarray | None:
        column = option(self.args, "weight_column")
        if column is None:
            return None
        try:
            return measure(dataset, ColumnChoice(column))[0]
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"weight_column={column!r} must name a column of numbers, none negative. Read "
                f"like a length column, it gave: {error}"
            ) from error

    def _with_collator(
        self, settings: Settings, dataset: Any, lengths: np.ndarray, columns: list[str]
    ) -> Settings:
        """Allow for what the collator does to the batch's size."""
        collator, multiple = self.data_collator, pad_multiple(self.data_collator)
        if lengths.dtype.kind == "f" or any("duration" in name for name in columns):
            multiple = 1  # it rounds samples, not seconds
        if is_padding_free(collator):
            # It rounds the whole batch up, not each row.
            budget = settings.max_tokens
            budget = budget // multiple * multiple or budget if budget and multiple > 1 else budget
            return replace(
                settings, cost=option(self.args, "batch_cost") or "sum", max_tokens=budget
            )
        if multiple > 1 and columns == [PAIRS]:
            multiple *= 2
        has_choices = type(unwrapped(self.model)[0]).__name__.endswith("MultipleChoice")
        if multiple > 1 and has_choices and (from_datasets(dataset) or not is_stream(dataset)):
            multiple *= len(next(iter(dataset))["input_ids"])
        return replace(settings, pad_to_multiple_of=multiple)


def _keywords(settings: Settings) -> dict[str, Any]:
    return {
        name: value
        for name, value in asdict(settings).items()
        if name not in _POSITIONAL and value != _DEFAULT_SETTINGS[name]
    }
