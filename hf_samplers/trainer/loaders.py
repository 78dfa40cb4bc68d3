"""The trainer's loaders, built from its arguments."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np

from ..lengths.columns import ColumnChoice
from ..lengths.reader import LengthReader, Measured
from ..lengths.rows import RowLength
from ..lengths.sources import is_stream, measure
from ..loading.collating import BatchLayout, on_global_generators
from ..loading.loader import StepLoader
from ..loading.streams import StreamLoader
from ..loading.tables import TableLoader
from ..loading.world import World
from ..planning.settings import Settings
from ..samplers.batch import PlannedBatchSampler
from ..samplers.stream import NEED_A_TABLE, TokenBudgetStream
from ..samplers.stream_source import from_datasets
from .arguments import evaluation_settings, needing_a_table, option, training_settings
from .measuring import KnownLengths, length_reader_for, lines_per_row

# (data set, collator, purpose) → both, without the columns that the model doesn't take.
ColumnRemover = Callable[[Any, Any, str], tuple[Any, Any]]


def world_of(trainer: Any) -> World:
    return World(trainer.accelerator, trainer.get_tp_size() * trainer.get_cp_size())


class LoaderFactory:
    def __init__(
        self, trainer: Any, remove_columns: ColumnRemover, length_function: RowLength | None
    ) -> None:
        self._trainer, self._remove_columns = trainer, remove_columns
        self._length_function, self._lengths = length_function, KnownLengths()
        self._kept: dict[str, tuple[Any, Settings, StepLoader[Any]]] = {}

    def for_training(self) -> StepLoader[Any]:
        args, dataset = self._trainer.args, self._trainer.train_dataset
        if dataset is None:
            raise ValueError("Training needs a train_dataset.")
        settings = training_settings(args)
        settings = replace(settings, accumulation_steps=args.gradient_accumulation_steps)
        loader = self._build(dataset, settings, training=True)
        if (wanted := option(args, "tokens_per_step")) is not None:
            _meet_tokens_per_step(loader, wanted)
        loader.steps_per_epoch  # noqa: B018 - raises now if no step can be planned
        return loader

    def for_evaluation(self, dataset: Any, budget: float | None, key: str | None) -> Any:
        """With persistent workers, the loader is kept under `key`."""
        settings = evaluation_settings(self._trainer.args, budget)
        if key is None or not self._trainer.args.dataloader_persistent_workers:
            return self._build(dataset, settings, training=False)
        kept = self._kept.get(key)
        if kept is None or kept[0] is not dataset or kept[1] != settings:
            self._kept[key] = (dataset, settings, self._build(dataset, settings, training=False))
        return self._kept[key][2]

    def _build(self, dataset: Any, settings: Settings, training: bool) -> StepLoader[Any]:
        trainer, args, world = self._trainer, self._trainer.args, world_of(self._trainer)
        collator = on_global_generators(trainer.data_collator)
        reader = length_reader_for(args, trainer.model, collator, self._length_function)
        purpose = "training" if training else "evaluation"
        workers = {
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "in_order": args.dataloader_in_order,
        }
        seat = world.seat(settings.accumulation_steps)
        if is_stream(dataset):
            stream = self._stream(dataset, settings, reader, training)
            stream.bind(seat, stream.settings)
            # With one reader per rank, the rows' numbers are their places in the stream.
            workers["num_workers"] = min(args.dataloader_num_workers, np.inf if training else 1)
            _, collator = self._remove_columns(stream, collator, purpose)
            return StreamLoader(world, stream, collate_fn=collator, **workers)
        lengths, columns = self._lengths.of(dataset, reader, keep=self._is_held(dataset))
        settings = self._fitted(settings, dataset, lengths, columns)
        if training:
            sampler = PlannedBatchSampler(lengths, settings, weights=self._weights(dataset))
        else:
            sampler = _evaluation_sampler(lengths, settings)
        sampler.bind(seat, sampler.planner.settings)
        dataset, collator = self._remove_columns(dataset, collator, purpose)
        return TableLoader(world, dataset, sampler, columns, collate_fn=collator, **workers)

    def _is_held(self, dataset: Any) -> bool:
        held = self._trainer.eval_dataset
        held = held.values() if isinstance(held, dict) else [held]
        return any(dataset is own for own in (self._trainer.train_dataset, *held))

    def _stream(
        self, dataset: Any, settings: Settings, reader: LengthReader, training: bool
    ) -> TokenBudgetStream:
        if isinstance(dataset, TokenBudgetStream):
            return dataset
        if training and (names := needing_a_table(self._trainer.args)):
            raise ValueError(
                f"{names[0]} needs all rows at once, which a stream can't give. Do without it, "
                "or load the data set as a table."
            )
        sample: Measured = (np.zeros(1, np.int64), [])
        # Another kind of source might not give a row again once it has been looked at.
        rounds = BatchLayout.of(self._trainer.data_collator).multiple > 1 and from_datasets(dataset)
        if rounds and (first := list(islice(dataset, 1))):
            sample = reader.rows(first)
        options = asdict(self._fitted(settings, dataset, *sample))
        for name in ("strategy", "num_replicas", *NEED_A_TABLE):
            options.pop(name, None)
        return TokenBudgetStream(dataset, length_columns=reader, **options)

    def _weights(self, dataset: Any) -> np.ndarray | None:
        column = option(self._trainer.args, "weight_column")
        if column is None:
            return None
        try:
            return measure(dataset, ColumnChoice(column))[0]
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"weight_column={column!r} must name a column of numbers, none negative. Read "
                f"like a length column, it gave: {error}"
            ) from error

    def _fitted(
        self, settings: Settings, dataset: Any, lengths: np.ndarray, columns: list[str]
    ) -> Settings:
        """Allow for what the collator does to the batch's size."""
        layout = BatchLayout.of(self._trainer.data_collator)
        if layout.flattens and option(self._trainer.args, "batch_cost") is None:
            settings = replace(settings, cost="sum")
        in_tokens = lengths.dtype.kind == "i" and not any("duration" in name for name in columns)
        lines = lines_per_row(self._trainer.model, dataset, columns) if layout.multiple > 1 else 1
        return layout.fitted(settings, in_tokens, lines)


def _evaluation_sampler(lengths: np.ndarray, settings: Settings) -> PlannedBatchSampler:
    sampler = PlannedBatchSampler(lengths, replace(settings, oversize="alone"))
    table = sampler.planner.table
    if len(table.oversize) and settings.oversize == "error":
        raise ValueError(
            f"In the evaluation set, {table.describe_oversize()}. Raise "
            'eval_max_tokens_per_batch or max_row_length, truncate, or set oversize="alone".'
        )
    return sampler


def _meet_tokens_per_step(loader: StepLoader[Any], wanted: float) -> None:
    """The accumulation was rounded up, so lower the budget to match."""
    loader.lower_budget(wanted / loader.settings.batches_per_step)
    if (most := loader.settings.budget * loader.settings.batches_per_step) > 1.1 * wanted:
        warnings.warn(
            f"Steps hold up to {most:.15g} tokens, not tokens_per_step={wanted:.15g}. Make that a "
            "multiple of the budget × the ranks.",
            stacklevel=2,
        )
