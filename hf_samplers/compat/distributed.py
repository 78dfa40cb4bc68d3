"""Classic samplers that share rows out among ranks."""

import math
from collections.abc import Sized
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from ..base.rng import fork_rng, stock_order
from ..base.validation import check_bool, check_int, check_positive
from ..data import job
from ..lengths import read_lengths
from ..lengths.checks import check_row_count
from ..planning import seeds
from ..planning.buckets import shuffle_within
from ..planning.plan import checksum
from ..planning.settings import Settings
from ..planning.table import CostTable
from .index import IndexSampler, RandomSampler


class _Sharded(IndexSampler):
    def __init__(self, rows: int, num_replicas: int | None, rank: int | None, seed: int) -> None:
        super().__init__(seed)
        check_row_count(rows)
        self.num_replicas, self.rank = job.size_and_rank(num_replicas, rank)
        self._rows_in_all = rows
        self.num_samples = math.ceil(rows / self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __len__(self) -> int:
        return self.num_samples

    def _identity(self) -> dict[str, Any]:
        return {"rows": self._rows_in_all, "num_replicas": self.num_replicas}

    def _share(self, order: np.ndarray) -> np.ndarray:
        """Every `num_replicas`-th row from our rank on, wrapping round to even the ranks out."""
        return order[np.arange(self.rank, self.total_size, self.num_replicas) % len(order)]


class OrderedDistributedSampler(_Sharded):
    """Rank r takes rows r, r + ranks, ..., wrapping to the start until all ranks have as many.

    `is_repeat` marks the wrapped rows, for leaving them out of metrics.

    Args:
        dataset (`Sized`): Only its length counts.
        num_replicas (`int`, *optional*): Unset: the process group's size, else 1.
        rank (`int`, *optional*): Unset: the process group's rank, else 0.
        seed (`int`, *optional*): Has no effect on the order.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(len(dataset), num_replicas, rank, seed)
        self.dataset = dataset

    @property
    def is_repeat(self) -> list[bool]:
        places = np.arange(self.rank, self.total_size, self.num_replicas)
        return (places >= self._rows_in_all).tolist()

    def _order(self) -> np.ndarray:
        return self._share(np.arange(self._rows_in_all))

    def _identity(self) -> dict[str, Any]:
        return {"sampler": "ordered", **super()._identity()}


class RepeatAugSampler(_Sharded):
    """Repeated augmentation, in the order of timm's sampler: a row's copies go to different ranks.

    A rank yields `len(dataset) / selected_ratio` rows (unset: `/ num_replicas`), after the data
    set's size is rounded down to a multiple of `selected_round` if it has that many rows.

    Args:
        dataset (`Sized`): Only its length counts.
        num_replicas (`int`, *optional*): Unset: the process group's size, else 1.
        rank (`int`, *optional*): Unset: the process group's rank, else 0.
        shuffle (`bool`, *optional*, defaults to `True`): Whether the order is random.
        num_repeats (`float`, *optional*, defaults to 3): Copies of each row.
        selected_round (`int`, *optional*, defaults to 256): See above; 0 rounds nothing.
        selected_ratio (`float`, *optional*): See above.
        seed (`int`, *optional*, defaults to 0): The same on all ranks.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        num_repeats: float = 3,
        selected_round: int = 256,
        selected_ratio: float = 0,
        *,
        seed: int = 0,
    ) -> None:
        rows = len(dataset)
        self.dataset, self.shuffle = dataset, check_bool("shuffle", shuffle)
        self.num_repeats = check_positive("num_repeats", num_repeats)
        super().__init__(math.ceil(rows * self.num_repeats), num_replicas, rank, seed)
        ratio = check_positive("selected_ratio", selected_ratio, or_zero=True) or self.num_replicas
        rounded = (
            rows - rows % selected_round if check_int("selected_round", selected_round, 0) else 0
        )
        selected = math.floor(rounded / ratio) or math.ceil(rows / ratio)
        self.num_selected_samples = min(selected, self.num_samples)

    def __len__(self) -> int:
        return self.num_selected_samples

    def _order(self) -> np.ndarray:
        rows = len(self.dataset)
        order = stock_order(rows, self.seed + self.epoch) if self.shuffle else np.arange(rows)
        places = self._share(np.arange(self._rows_in_all))[: len(self)] // self.num_repeats
        return order[np.minimum(places.astype(np.int64), rows - 1)]

    def _identity(self) -> dict[str, Any]:
        own = {"repeats": self.num_repeats, "selected": len(self), "shuffle": self.shuffle}
        return {"sampler": "repeat_aug", **own, **super()._identity()}


class DistributedProxySampler(_Sharded):
    """Shards any sampler without shuffling it: rank r takes every `num_replicas`-th index from r.

    The inner sampler draws under a seed made of `seed` and the epoch, so all ranks get the same
    sequence. The generators that it draws from are left as they were.

    Args:
        sampler: Yields row numbers, and has an exact `len()`.
        num_replicas (`int`, *optional*): Unset: the process group's size, else 1.
        rank (`int`, *optional*): Unset: the process group's rank, else 0.
        seed (`int`, *optional*, defaults to 0): The same on all ranks.
    """

    def __init__(
        self,
        sampler: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(len(sampler), num_replicas, rank, seed)
        self.sampler = sampler

    def _order(self) -> np.ndarray:
        seed = seeds.derive(self.seed, seeds.DRAW, self.epoch)
        if isinstance(self.sampler, RandomSampler):
            self.sampler.share_seed(self.seed)
        with fork_rng(seed), ExitStack() as undo:
            generator = getattr(self.sampler, "generator", None)
            if isinstance(generator, torch.Generator):
                undo.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(self.epoch)
            order = np.fromiter(self.sampler, np.int64)
        if len(order) != self._rows_in_all:
            raise ValueError(
                f"The inner sampler yielded {len(order)} indices, but its len() is "
                f"{self._rows_in_all}. Make its len() exact, or the ranks will fall out of step."
            )
        return self._share(order)

    def _identity(self) -> dict[str, Any]:
        return {"sampler": f"proxy of {type(self.sampler).__name__}", **super()._identity()}


class DistributedSortishSampler(_Sharded):
    """Row numbers in runs of `batch_size` of like length, the longest run first.

    Args:
        dataset: Lengths come from its `src_lens`, or as `read_lengths` finds them.
        batch_size (`int`): Rows in a run.
        num_replicas (`int`, *optional*): Unset: the process group's size, else 1.
        rank (`int`, *optional*): Unset: the process group's rank, else 0.
        add_extra_examples (`bool`, *optional*, defaults to `True`): Repeat a few rows, so that
            all ranks have as many.
        shuffle (`bool`, *optional*, defaults to `True`): Otherwise the longest rows come first.
        seed (`int`, *optional*, defaults to 0): The same on all ranks.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        add_extra_examples: bool = True,
        shuffle: bool = True,
        *,
        seed: int = 0,
    ) -> None:
        settings = Settings("sortish", batch_size=batch_size, shuffle=shuffle)
        self._table = CostTable(read_lengths(getattr(dataset, "src_lens", dataset)), settings)
        super().__init__(len(self._table), num_replicas, rank, seed)
        self.dataset = dataset
        self.batch_size = settings.most_rows
        self.shuffle = settings.shuffle
        self.add_extra_examples = check_bool("add_extra_examples", add_extra_examples)
        if not add_extra_examples:
            self.total_size = len(self._table)
            self.num_samples = len(range(self.rank, self.total_size, self.num_replicas))

    def _order(self) -> np.ndarray:
        costs, size = self._table.costs, self.batch_size
        rng = seeds.generator(self.seed, seeds.ARRANGE, self.epoch)
        rows = rng.permutation(len(costs)) if self.shuffle else np.arange(len(costs))
        rows = np.resize(rows, self.total_size)
        if not self.shuffle:
            return rows[np.argsort(-costs[rows], kind="stable")][self.rank :: self.num_replicas]
        rows = shuffle_within(*self._table.buckets.sort(rows), rng)
        # Neighbours go to different ranks, in an order drawn anew for each group of them.
        groups = np.arange(len(rows)) // self.num_replicas
        rows = rows[np.lexsort((rng.random_sample(len(rows)), groups))]
        mine = rows[self.rank :: self.num_replicas]
        if len(mine):
            longest = int(np.argmax(costs[mine]))
            mine[[0, longest]] = mine[[longest, 0]]
        full_runs = self.total_size // self.num_replicas // size
        later = mine[size : full_runs * size].reshape(-1, size)
        later[:] = later[rng.permutation(len(later))]
        return mine

    def _identity(self) -> dict[str, Any]:
        own = {"batch_size": self.batch_size, "shuffle": self.shuffle, "total": self.total_size}
        lengths = checksum(self._table.costs.astype("<f8").view("<i4"))
        return {"sampler": "sortish", "lengths": lengths, **own, **super()._identity()}
