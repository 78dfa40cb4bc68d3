"""`map_in_batches`: measure, plan what is due, run it, and put the results in order."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from tqdm.auto import tqdm

from ..base.validation import check_choice, check_int
from ..data.collating import Collator, CollatorPadding
from ..planning.settings import MAX_ROWS, Settings
from . import outputs
from .batches import Batch, Fetcher
from .cache import Cache, Saved, held_folder
from .collating import Narrowing, pad_with_zeros
from .crew import Crew, assembled, own_device
from .data import Data, check_same, count_rows
from .parts import PartWriter
from .plan import plan_share


def map_in_batches(
    dataset: Any,
    function: Callable[[Any], Mapping[str, Any]],
    *,
    max_tokens: float,
    collate_fn: Collator | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    save_rows: int = 10_000,
    per_token: Sequence[str] | Mapping[str, str] | None = None,
    length_columns: str | Sequence[str] | Callable[[Any], Any] | None = None,
    max_batch_size: int | None = None,
    oversize: str = "error",
    device: torch.device | str | int | None = None,
    num_workers: int = 0,
) -> Dataset:
    """Run `function` once on every row, in batches of like length. Every rank must call it.

    Args:
        dataset (`datasets.Dataset`, `torch.utils.data.Dataset` or `list[dict]`):
            The rows, whole and the same on every rank.
        function (`Callable`):
            Takes a collated batch, on `device` and under `torch.no_grad`. Returns a dict of
            tensors, arrays or lists, each with one entry per row.
        max_tokens (`float`):
            The most that a batch may cost: rows × longest row, in the lengths' unit.
        collate_fn (`Callable`, *optional*):
            Makes a batch from a list of rows. It gets whole rows, or if it fails on those, their
            columns of numbers. By default those columns are padded with 0 on the right, and an
            `attention_mask` is added.
        cache_dir (`str` or `os.PathLike`, *optional*):
            The folder for this data's and this function's results, from which a stopped job
            continues. All ranks must see it. Defaults to a temporary one, removed at exit.
        save_rows (`int`, *optional*, defaults to 10,000):
            Rows between saves, over all ranks. A killed job loses at most twice as many.
        per_token (`list[str]` or `dict[str, str]`, *optional*):
            The outputs whose padding is removed; as a dict, each with the name of its mask.
            Defaults to those whose axis 1 varies with the batches' width.
        length_columns (`str`, `list[str]` or `Callable`, *optional*):
            Where the lengths come from, as `columns` in `read_lengths`.
        max_batch_size (`int`, *optional*):
            The most rows in a batch.
        oversize (`str`, *optional*, defaults to `"error"`):
            With `"alone"`, a row above `max_tokens` runs in a batch of its own.
        device (`torch.device`, `str` or `int`, *optional*):
            Where batches go. Defaults to this process's accelerator, or else the CPU.
        num_workers (`int`, *optional*, defaults to 0):
            Processes per rank that fetch and collate rows.

    Returns:
        `datasets.Dataset`: A column for each output and no others, in the order of `dataset`,
        memory-mapped from `cache_dir`.
    """
    with assembled() as crew:
        data: Any = None

        def measure() -> dict[str, Any]:
            nonlocal data
            check_int("num_workers", num_workers, least=0)
            facts = {
                "the number of rows": count_rows(dataset, length_columns),
                "save_rows": check_int("save_rows", save_rows),
                "per_token": outputs.as_declared(per_token),
                "whether there is a cache_dir": bool(cache_dir),
            }
            settings = _settings(max_tokens, max_batch_size, oversize, save_rows, collate_fn, crew)
            if not len(dataset):
                return facts
            data = Data.of(dataset, length_columns, settings)
            return facts | data.facts()

        check_same(crew.each(measure))
        if data is None:
            return Dataset.from_dict({})
        # A temporary folder is never used again, so there the rows needn't be read for a digest.
        terms = crew.each(
            lambda: data.identity(crew.rank, crew.size, num_workers) if cache_dir else 0
        )
        with held_folder(crew, cache_dir) as folder:
            cache = Cache(folder, len(dataset))
            saved = crew.first(lambda: cache.claim(sum(terms), outputs.as_declared(per_token)))
            if not saved.finished:
                collate = Narrowing(collate_fn or pad_with_zeros, speaks=crew.rank == 0)
                fetcher = Fetcher(dataset, data.table, data.columns, collate)
                run = _Run(crew, cache, saved, function, own_device() if device is None else device)
                parts = run.everywhere(fetcher, _per_rank(save_rows, crew), num_workers)
                if doubtful := crew.first(lambda: cache.finish(parts, saved.per_token)):
                    outputs.warn_of_doubt(doubtful)
            return Dataset.from_file(str(cache.result))


def _per_rank(save_rows: int, crew: Crew) -> int:
    return min(math.ceil(save_rows / crew.size), MAX_ROWS)


def _settings(
    max_tokens: float, most: int | None, oversize: str, save_rows: int, collate: Any, crew: Crew
) -> Settings:
    layout = CollatorPadding.of(collate)
    most = MAX_ROWS if most is None else check_int("max_batch_size", most)
    settings = Settings(
        "token_budget",
        max_tokens,
        max_batch_size=min(most, _per_rank(save_rows, crew)),  # a killed batch is lost whole
        num_replicas=crew.size,
        oversize=check_choice("oversize", oversize, ("error", "alone")),
        cost="sum" if layout.flattens else "padded",
    )
    return layout.fitted(settings, in_tokens=True)


@dataclass(frozen=True)
class _Run:
    crew: Crew
    cache: Cache
    saved: Saved
    function: Callable[[Any], Any]
    device: Any

    def everywhere(self, fetcher: Fetcher, save_rows: int, workers: int) -> list[str]:
        """Run the rows that are due. Returns the names of all parts, old and new."""
        crew, writer = self.crew, PartWriter(self.cache.folder, save_rows)
        due, known = self.cache.survey(self.saved.parts)
        done = self.cache.rows - len(due)
        with tqdm(
            desc="Mapping", total=self.cache.rows, initial=done, unit="row", disable=crew.rank > 0
        ) as bar:

            def advance(rows: int = 0) -> None:
                bar.update(done + crew.count(rows) - bar.n)

            def work() -> list[str]:
                if len(due):
                    batches = fetcher.batches(plan_share(fetcher.table, due, crew.rank), workers)
                    self._here(batches, known, writer, advance)
                return writer.names

            names = crew.each(work, meanwhile=advance)
            if crew.rank == 0:
                advance()
        return self.saved.parts + [name for own in names for name in own]

    def _here(
        self,
        batches: Iterable[Batch],
        known: outputs.Outputs,
        writer: PartWriter,
        advance: Callable[[int], None],
    ) -> None:
        try:
            for batch in batches:
                if self.crew.has_failed():
                    return
                with torch.no_grad():
                    returned = self.function(send_to_device(batch.inputs, self.device))
                record, known = outputs.record(returned, batch.rows, batch.masks, known)
                outputs.cuts(known, self.saved.per_token)  # a wrong name fails now, not at the end
                writer.add(record, known)
                del returned, record  # or they would take memory during the next call
                advance(len(batch.rows))
        finally:
            writer.save()
