"""The trainer's loaders, built from its arguments."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from transformers import Trainer

from ...base.kinds import check_one_split, is_datasets_stream, is_stream
from ...data.collating import CollatorPadding, on_global_generators
from ...data.loader import StepLoader
from ...data.samplers import PlannedBatchSampler
from ...data.sources import read_sources
from ...data.streaming.loader import StreamLoader
from ...data.streaming.stream import NEED_A_TABLE, TokenBudgetStream
from ...data.tables import TableLoader
from ...data.world import World
from ...lengths.columns import ColumnChoice
from ...lengths.reader import LengthReader, Measured
from ...lengths.rows import RowLength
from ...lengths.sources import measure
from ...planning.settings import MAX_LENGTH, Settings
from ...planning.table import UnknownLengths
from ..checkpoints.saved_run import SavedRun
from ..config.fields import option
from ..config.options import (
    asks_for_lengths,
    evaluation_settings,
    needing_a_table,
    strategy_of,
    training_settings,
)
from .generation_cost import GENERATING, Generation
from .model_lengths import (
    KnownLengths,
    batch_rows_per_row,
    length_reader_for,
    without_stored_padding,
)

# (data set, collator, purpose) → both, without the columns that the model doesn't take.
ColumnRemover = Callable[[Any, Any, str], tuple[Any, Any]]
_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "in_order",
)


def world_of(trainer: Trainer) -> World:
    return World(trainer.accelerator, trainer.get_tp_size() * trainer.get_cp_size())


class LoaderFactory:
    def __init__(
        self, trainer: Trainer, remove_columns: ColumnRemover, length_function: RowLength | None
    ) -> None:
        self._trainer, self._remove_columns = trainer, remove_columns
        self._length_function, self._lengths = length_function, KnownLengths()
        self._kept: dict[str, tuple[Any, Any, StepLoader[Any]]] = {}
        self._inherited: dict[str, Any] = {}
        self._saved: list[Settings] = []

    def inherit(self, checkpoint: SavedRun) -> None:
        """A run that names no strategy keeps that of the checkpoint."""
        args, saved = self._trainer.args, checkpoint.settings
        self._saved, self._inherited = saved, {}
        names_none = not (option(args, "batching_strategy") or option(args, "max_tokens_per_batch"))
        if saved and names_none and not saved[-1].stock_steps:
            last = saved[-1]
            self._inherited = {"batching_strategy": last.strategy}
            if last.strategy == "token_budget":
                self._inherited |= {
                    "max_tokens_per_batch": last.max_tokens,
                    "batch_cost": last.cost,
                }

    @property
    def args(self) -> Any:
        if not self._inherited:
            return self._trainer.args
        args = copy.copy(self._trainer.args)
        vars(args).update(self._inherited)
        return args

    def for_training(self, dataset: Any, batch_size: int, seed: int) -> StepLoader[Any]:
        """`seed` is the one that the stock Trainer's sampler would take."""
        args = self.args
        settings = training_settings(args)
        settings = replace(settings, accumulation_steps=args.gradient_accumulation_steps)
        if settings.stock_batches:
            settings = replace(settings, batch_size=batch_size, max_batch_size=None, seed=seed)
        loader = self._build(dataset, settings, training=True)
        if self._saved and self._saved[-1].stock_tail and strategy_of(args) is None:
            loader.balance(str(self._saved[-1].cost) if loader.world.size > 1 else None)
        if (wanted := option(args, "tokens_per_step")) is not None:
            _meet_tokens_per_step(loader, wanted)
        loader.steps_per_epoch  # noqa: B018 - raises now if no step can be planned
        return loader

    def for_search(self, dataset: Any) -> Any:
        """The training rows, with no budget yet."""
        unbounded = {"strategy": "token_budget", "max_tokens": MAX_LENGTH, "batch_size": None}
        settings = replace(training_settings(self.args), max_shapes=None, **unbounded)  # type: ignore[arg-type]
        return self._build(dataset, settings, training=True)

    def for_evaluation(
        self, dataset: Any, key: str | None, was_lowered: bool, generation: Generation | None
    ) -> Any:
        """With persistent workers, the loader is kept under `key`."""
        settings = evaluation_settings(self.args, was_lowered)
        generation = generation if settings.max_tokens else None
        build = partial(self._build, dataset, settings, False, generation)
        if key is None or not self.args.dataloader_persistent_workers:
            return build()
        kept = self._kept.get(key)
        if kept is None or kept[0] is not dataset or kept[1] != (settings, generation):
            self._kept[key] = (dataset, (settings, generation), build())
        return self._kept[key][2]

    def _build(
        self, dataset: Any, settings: Settings, training: bool, generation: Generation | None = None
    ) -> StepLoader[Any]:
        check_one_split(dataset)
        trainer = self._trainer
        args = self.args
        world = world_of(self._trainer)
        as_stock = training and settings.stock_batches
        collator = (
            trainer.data_collator if as_stock else on_global_generators(trainer.data_collator)
        )
        reader = length_reader_for(args, trainer.model, collator, self._length_function)
        if generation is not None:
            in_tokens = getattr(trainer.model, "main_input_name", "input_ids") == "input_ids"
            rounded = CollatorPadding.of(collator).fitted(settings, in_tokens)
            reader, settings = generation.priced(reader, rounded)
        workers = {name: getattr(args, f"dataloader_{name}") for name in _WORKER_OPTIONS}
        placement = world.placement(settings.accumulation_steps)
        purpose = "training" if training else "evaluation"
        if is_stream(dataset):
            stream = self._stream(dataset, settings, reader, training)
            by_step = stream is not dataset and settings.stock_batches
            stream.bind(placement, _read_by_step(stream.settings) if by_step else stream.settings)
            if not training:
                # With one reader per rank, the rows' numbers are their places in the stream.
                workers["num_workers"] = min(args.dataloader_num_workers, 1)
            _, collator = self._remove_columns(stream, collator, purpose)
            return StreamLoader(world, stream, collate_fn=collator, **workers)
        make_sampler = self._training_sampler if training else self._evaluation_sampler
        sampler, columns = make_sampler(dataset, settings, reader)
        sampler.bind(placement, sampler.planner.settings)
        used, collator = self._remove_columns(dataset, collator, purpose)
        loader = TableLoader(
            world, used, sampler, columns, as_stock, collate_fn=collator, **workers
        )
        loader.with_all_columns = dataset
        loader.even_batches = not training and settings.stock_batches and world.size > 1
        return loader

    def _training_sampler(
        self, dataset: Any, settings: Settings, reader: LengthReader
    ) -> tuple[PlannedBatchSampler, list[str]]:
        """The sampler, and the columns that its lengths came from."""
        lengths, columns = self._measure(dataset, reader, settings, training=True)
        column = option(self.args, "mixture_column")
        sources = read_sources(dataset, column) if column else None
        weights = self._weights(dataset)
        settings = self._fitted(settings, dataset, lengths, columns, training=True)
        sampler = PlannedBatchSampler(lengths, settings, weights=weights, mixture_column=sources)
        return sampler, columns

    def _evaluation_sampler(
        self, dataset: Any, settings: Settings, reader: LengthReader
    ) -> tuple[PlannedBatchSampler, list[str]]:
        lengths, columns = self._measure(dataset, reader, settings, training=False)
        settings = self._fitted(settings, dataset, lengths, columns, training=False)
        if settings.stock_batches:
            return PlannedBatchSampler(lengths, settings), columns
        # A remainder and the rows that run alone may need shapes that the training rows don't.
        shapes = settings.max_shapes and max(settings.max_shapes, 3)
        sampler = PlannedBatchSampler(
            lengths, replace(settings, oversize="alone", max_shapes=shapes)
        )
        table = sampler.planner.table
        if len(table.oversize) and settings.oversize == "error":
            raise ValueError(
                f"In the evaluation set, {table.describe_oversize()}. Raise "
                'eval_max_tokens_per_batch or max_row_length, truncate, or set oversize="alone".'
            )
        return sampler, columns

    def _measure(
        self, dataset: Any, reader: LengthReader, settings: Settings, training: bool
    ) -> tuple[Any, list[str]]:
        """The stock batches need no lengths, but balancing them over several ranks does."""
        # What generating costs depends on each call's keywords.
        generates = not training and getattr(self.args, "predict_with_generate", False)
        trainer, keep = self._trainer, self._is_held(dataset) and not generates
        if not settings.stock_batches:
            return self._lengths.for_grouping(dataset, reader, keep, training)
        to_replay = not all(saved.keeps_order for saved in self._saved)
        if training and (to_replay or asks_for_lengths(self.args)):
            lengths, columns = self._lengths.of(dataset, reader, keep)
            return (lengths if to_replay else without_stored_padding(dataset, lengths)), columns
        balances = training and world_of(trainer).size > 1 and strategy_of(self.args) is None
        return self._lengths.if_known(dataset, reader, keep, may_fetch=balances)

    def _is_held(self, dataset: Any) -> bool:
        held = self._trainer.eval_dataset
        held = held.values() if isinstance(held, dict) else [held]
        return any(dataset is own for own in (self._trainer.train_dataset, *held))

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
        if not settings.stock_batches:
            sample: Measured = (np.zeros(1, np.int64), [])
            # Another kind of source might not give a row again once it has been looked at.
            rounds = CollatorPadding.of(self._trainer.data_collator).multiple > 1
            if rounds and is_datasets_stream(dataset) and (first := list(islice(dataset, 1))):
                sample = reader.rows(first)
            settings = self._fitted(settings, dataset, *sample, training)
        options = asdict(settings)
        for name in ("strategy", "num_replicas", *NEED_A_TABLE):
            options.pop(name, None)
        return TokenBudgetStream(dataset, length_columns=reader, **options)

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

    def _fitted(
        self, settings: Settings, dataset: Any, lengths: Any, columns: list[str], training: bool
    ) -> Settings:
        """Allow for what the collator does to the batch's size."""
        if isinstance(lengths, UnknownLengths):
            return settings
        if settings.stock_batches:
            return settings.as_stock_steps(None)
        if columns == GENERATING:
            return settings
        padding = CollatorPadding.of(self._trainer.data_collator)
        if padding.flattens and option(self.args, "batch_cost") is None:
            settings = replace(settings, cost="sum")
        if settings.cost == "sum" and not padding.flattens:
            if training:
                return settings  # the model skips the padding, so rounding it up adds nothing
            settings = replace(settings, cost="padded")  # as an evaluation's logits are
        in_tokens = lengths.dtype.kind == "i" and not any("duration" in name for name in columns)
        return padding.fitted(settings, in_tokens, batch_rows_per_row(dataset, columns, padding))


def _read_by_step(settings: Settings) -> Settings:
    """The stock Trainer reads no further ahead, and a source may react to the training."""
    rows = settings.most_rows * settings.accumulation_steps
    return replace(settings, strategy="random", sort_window=rows)


def _meet_tokens_per_step(loader: StepLoader[Any], wanted: float) -> None:
    """The accumulation was rounded up, so lower the budget to match."""
    loader.lower_budget(wanted / loader.settings.batches_per_step)
    if (most := loader.settings.budget * loader.settings.batches_per_step) > 1.1 * wanted:
        warnings.warn(
            f"Steps hold up to {most:.15g} tokens, not tokens_per_step={wanted:.15g}. Make that a "
            "multiple of the budget × the ranks.",
            stacklevel=2,
        )
