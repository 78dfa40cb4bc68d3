"""`map_in_batches`: measure, plan what is due, run it, and put the results in order."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from tqdm.auto import tqdm

from ..base.validation import check_choice, check_int
from ..data.collating import Collator, CollatorPadding
from ..lengths.units import LENGTH
from ..planning.settings import MAX_ROWS, Settings
from . import outputs
from .batches import BatchSource, CollatedRows
from .cache import Cache, CacheState, PartWriter, locked_folder
from .collating import TolerantCollator, default_collator
from .generating import refusing_to_continue_padding
from .ranks import StoreRanks, job_ranks, own_device
from .rows import MeasuredData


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
    """Run `function` once on every row, in batches of similar length. Every rank must call it.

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
            `attention_mask` is added. Raw text, measured by a function, is passed on in lists.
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
    return map_batches(BatchSource, 0, **locals())


def map_batches(
    source_kind: type[BatchSource],
    function_digest: int,
    dataset: Any,
    function: Callable[[Any], Mapping[str, Any]],
    *,
    max_tokens: float,
    collate_fn: Collator | None,
    cache_dir: Any,
    save_rows: int,
    per_token: Any,
    length_columns: Any,
    max_batch_size: int | None,
    oversize: str,
    device: Any,
    num_workers: int,
) -> Dataset:
    """`map_in_batches` with another way to form batches, and a cache that knows its function."""
    with job_ranks() as ranks:

        def prepare() -> tuple[MeasuredData | None, outputs.Declared | None, int]:
            check_int("num_workers", num_workers, least=0)
            part_rows = min(math.ceil(check_int("save_rows", save_rows) / ranks.size), MAX_ROWS)
            settings = _settings(max_tokens, max_batch_size, oversize, collate_fn)
            rows = min(settings.most_rows, part_rows)  # a killed batch is lost whole
            settings = replace(settings, max_batch_size=rows, num_replicas=ranks.size)
            declared = outputs.as_declared(per_token)
            return MeasuredData.of(dataset, length_columns, settings), declared, part_rows

        data, declared, part_rows = ranks.run(prepare)
        facts = {
            "the number of rows": len(dataset),
            "save_rows": save_rows,
            "per_token": declared,
            "whether there is a cache_dir": bool(cache_dir),
        }
        _check_same(ranks.gather(facts | ranks.run(data.facts if data else dict)))
        if data is None:
            return Dataset.from_dict({})
        # A temporary folder is never used again, so there the rows needn't be read for a digest.
        term = ranks.run(lambda: data.digest_term(ranks.rank, num_workers)) if cache_dir else 0
        content = sum(ranks.gather(term)) + ranks.gather(function_digest)[0]
        with locked_folder(ranks, cache_dir) as folder:
            cache = Cache(folder, len(dataset))
            state = ranks.run_on_first(lambda: cache.claim(content, declared))
            if not state.finished:
                default = partial(default_collator, may_be_raw=data.columns in ([], [LENGTH]))
                source = source_kind(data, TolerantCollator(collate_fn or default, ranks.rank == 0))
                batches = partial(source.batches, rank=ranks.rank, workers=num_workers)
                run = partial(_on_device, function, own_device() if device is None else device)
                run = run if collate_fn else partial(refusing_to_continue_padding, run)
                _complete(ranks, cache, state, batches, run, part_rows)
            return Dataset.from_file(str(cache.result))


@torch.no_grad()
def _on_device(function: Callable[[Any], Any], device: Any, inputs: Any) -> Any:
    return function(send_to_device(inputs, device))


def _settings(max_tokens: float, most: int | None, oversize: str, collate: Any) -> Settings:
    padding = CollatorPadding.of(collate)
    settings = Settings(
        "token_budget",
        max_tokens,
        max_batch_size=most,
        oversize=check_choice("oversize", oversize, ("error", "alone")),
        cost="sum" if padding.flattens else "padded",
    )
    return padding.fitted(settings, in_tokens=True)


def _complete(
    ranks: StoreRanks,
    cache: Cache,
    state: CacheState,
    batches: Callable[[Any], Iterable[CollatedRows]],
    function: Callable[[Any], Any],
    part_rows: int,
) -> None:
    """Run the rows that are still due, and turn all parts into the result."""
    due, known = cache.progress(state.parts)
    done, writer = cache.rows - len(due), PartWriter(cache, part_rows)
    bar = tqdm(desc="Mapping", total=cache.rows, initial=done, unit="row", disable=ranks.rank > 0)

    def advance(rows: int = 0) -> None:
        bar.update(done + ranks.add_rows(rows) - bar.n)

    def run_share(known: outputs.Outputs) -> None:
        try:
            for batch in batches(due) if len(due) else ():
                if ranks.has_failed():
                    return
                returned = function(batch.inputs)
                record, known = outputs.record(returned, batch.rows, batch.masks, known)
                outputs.per_token_outputs(known, state.per_token)  # a wrong name fails at once
                writer.add(record, known)
                del returned, record  # or they would take memory during the next call
                advance(len(batch.rows))
        finally:
            writer.save()

    with bar:
        ranks.while_waiting = advance
        ranks.run(partial(run_share, known))
        advance()
    parts = state.parts + [name for names in ranks.gather(writer.names) for name in names]
    if names := ranks.run_on_first(lambda: cache.finish(parts, state.per_token)):
        warnings.warn(
            f"All batches had one width, so {names} may be per token or not, and nothing was cut. "
            f"To remove padding, pass per_token={names}, and else per_token=[]. With a cache_dir, "
            "no row runs again.",
            stacklevel=4,
        )


def _check_same(facts: list[dict[str, Any]]) -> None:
    for rank, theirs in enumerate(facts):
        if keys := [key for key, value in facts[0].items() if theirs.get(key) != value]:
            raise ValueError(
                f"Ranks 0 and {rank} disagree on {', '.join(keys)}. Pass every rank the whole data "
                "set and the same arguments, and give shuffle() a seed."
            )
