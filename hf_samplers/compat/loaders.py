"""Classic data loaders, on the index samplers."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..base.ranks import Ranks
from ..base.rng import draw_seed
from ..base.validation import check_int
from ..data import job
from ..planning import seeds
from ..planning.state import make_state, read_state
from .distributed import DistributedProxySampler
from .index import RandomSampler, SequentialSampler


class CheckpointDataLoader(DataLoader[Any]):
    """A `DataLoader` that resumes inside an epoch, at the batch `checkpoint_batch_idx`.

    Args:
        dataset: Is read by row number.
        checkpoint (`Mapping`, *optional*): What `state_dict()` returned, or a dict of
            `dataset_perm`, `batch_size` and `batch_idx`.
        batch_size, shuffle, num_workers, pin_memory, timeout, worker_init_fn: As in `DataLoader`.
        drop_last (`bool`, *optional*, defaults to `True`): Leave out a short last batch.
        seed (`int`, *optional*): Of the shuffle. Unset: drawn from torch's generator.
        **dataloader_kwargs: For `DataLoader`.
    """

    sampler: RandomSampler | SequentialSampler
    batch_size: int

    def __init__(
        self,
        dataset: Any,
        checkpoint: Mapping[str, Any] | None = None,
        batch_size: int = 1,
        shuffle: bool = False,
        num_workers: int = 0,
        pin_memory: bool = False,
        drop_last: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        *,
        seed: int | None = None,
        **dataloader_kwargs: Any,
    ) -> None:
        super().__init__(
            dataset,
            sampler=RandomSampler(dataset, seed=seed) if shuffle else SequentialSampler(dataset),
            batch_size=batch_size,
            num_workers=num_workers,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            **dataloader_kwargs,
        )
        self._received = self.checkpoint_batch_idx = 0
        if checkpoint is not None:
            self.load_state_dict(checkpoint)

    def __iter__(self) -> Any:
        self._received = len(self.sampler.data_source) - len(self.sampler)
        return self._counted(super().__iter__())

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._received = min(self._received + self.batch_size, len(self.sampler.data_source))
            yield batch

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.sampler.epoch:
            self._received = self.checkpoint_batch_idx = 0
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that the loop has received, whatever workers fetched."""
        return make_state(
            "rows", {**read_state("rows", self.sampler.state_dict()), "yielded": self._received}
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state)
        self._received = read_state("rows", self.sampler.state_dict())["yielded"]
        self.checkpoint_batch_idx = -(-self._received // self.batch_size)


class _TrueByDefault(int):
    """Reads as True, yet tells a default from a caller's own `True`."""

    def __repr__(self) -> str:
        return "True"


_DEFAULT: Any = _TrueByDefault(1)


def get_data_loader(
    dset: Any,
    batch_size: int | None = None,
    shuffle: bool = False,
    num_workers: int = 4,
    pin_memory: bool = False,
    data_sampler: type | str | None = None,
    replacement: bool = True,
    num_epochs: int | None = None,
    num_iters: int | None = None,
    generator: torch.Generator | None = None,
    drop_last: bool = _DEFAULT,
    distributed: bool = False,
    *,
    seed: int | None = None,
) -> DataLoader[Any]:
    """A `DataLoader` that draws its rows anew in each pass.

    Args:
        dset: Is read by row number.
        batch_size, shuffle, num_workers, pin_memory: As in `DataLoader`.
        data_sampler (`type` or `str`, *optional*): A sampler class, or the name of one in
            `torch.utils.data`. Unset: one pass over the rows.
        replacement (`bool`, *optional*, defaults to `True`): For a `data_sampler` that takes it.
        num_epochs (`int`, *optional*): Draw this many times the rows.
        num_iters (`int`, *optional*): Or this many batches per rank.
        generator (`torch.Generator`, *optional*): Draws the seed, if none is given.
        drop_last (`bool`, *optional*): Leave out a short last batch. Unset: with a `data_sampler`.
        distributed (`bool`, *optional*, defaults to `False`): Shard, under rank 0's seed.
        seed (`int`, *optional*): Of the draws.
    """
    batch_size = check_int("batch_size", batch_size)
    if num_epochs is not None and num_iters is not None:
        raise ValueError(f"Give num_epochs={num_epochs} or num_iters={num_iters}, not both.")
    num_replicas, rank = job.size_and_rank(None, None) if distributed else (1, 0)
    count = len(dset) * check_int("num_epochs", 1 if num_epochs is None else num_epochs)
    if num_iters is not None:
        count = check_int("num_iters", num_iters) * batch_size * num_replicas
    if data_sampler is None:
        data_sampler = "RandomSampler" if shuffle else "SequentialSampler"
        replacement, drop_last = False, drop_last is not _DEFAULT and drop_last
    seed = draw_seed(generator) if seed is None else seed
    if distributed:
        seed = Ranks.world().gather(seed)[0]
    draws = _Draws(_sampler_class(data_sampler), dset, count, replacement)
    return DataLoader(
        dset,
        batch_size=batch_size,
        sampler=_NewOrderEachPass(draws, num_replicas, rank, seed=seed),
        num_workers=num_workers,
        pin_memory=pin_memory,
        drop_last=bool(drop_last),
        generator=torch.Generator().manual_seed(seeds.derive(seed, seeds.COLLATE, rank)),
    )


def _sampler_class(sampler: type | str) -> type:
    found = getattr(torch.utils.data, sampler, None) if isinstance(sampler, str) else sampler
    if not isinstance(found, type) or not hasattr(found, "__iter__"):
        raise ValueError(
            f"data_sampler={sampler!r} is not a sampler class, or the name of one in "
            'torch.utils.data such as "RandomSampler" or "SequentialSampler".'
        )
    return found


@dataclass(frozen=True)
class _Draws:
    """`count` indices from as many passes of a sampler as that takes."""

    kind: type
    dataset: Any
    count: int
    replacement: bool

    def __len__(self) -> int:
        return self.count

    def _one_pass(self) -> Any:
        accepted = inspect.signature(self.kind).parameters
        rows, source = len(self.dataset), self.dataset
        if "weights" in accepted:
            source = getattr(self.dataset, "weights", torch.ones(rows))
        elif "indices" in accepted:
            source = range(rows)
        offered = {"replacement": self.replacement, "num_samples": rows}
        return self.kind(source, **{name: offered[name] for name in offered if name in accepted})

    def __iter__(self) -> Iterator[int]:
        left = self.count
        while left and (rows := list(islice(self._one_pass(), left))):
            left -= len(rows)
            yield from rows


class _NewOrderEachPass(DistributedProxySampler):
    def __iter__(self) -> Iterator[int]:
        if self.cursor.position.yielded and not self.cursor.is_loaded:
            self.set_epoch(self.epoch + 1)
        return super().__iter__()
