"""Classic samplers that go on in the middle of an epoch."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from ..base.rng import draw_seed
from ..base.validation import check_int
from ..planning import seeds
from .index import IndexSampler

_USUAL_KEYS = ("dataset_perm", "batch_size", "batch_idx")


class _Resumable(IndexSampler):
    def __init__(self, data_source: Sized, checkpoint: Mapping[str, Any] | None, seed: int) -> None:
        super().__init__(seed)
        self.data_source = data_source
        self._given: np.ndarray | None = None  # this epoch's order, if a checkpoint spelt it out
        if checkpoint is not None:
            self.load_state_dict(checkpoint)

    def _fresh_order(self) -> np.ndarray:
        raise NotImplementedError

    def _order(self) -> np.ndarray:
        return self._fresh_order() if self._given is None else self._given

    @property
    def dataset_perm(self) -> list[int]:
        """The epoch's whole order."""
        return self._order().tolist()

    def __len__(self) -> int:
        """The rows of the pass that is running or comes next."""
        rows = len(self.data_source if self._given is None else self._given)
        return rows - self._start if self._resumed or self._yielded < rows else rows

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._given = None
        super().set_epoch(epoch)

    def _identity(self) -> dict[str, Any]:
        return {"sampler": type(self).__name__, "rows": len(self.data_source)}

    def _content(self) -> dict[str, Any]:
        return {
            **super()._content(),
            "order": None if self._given is None else self._given.tolist(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load our state, or a dict of `dataset_perm`, `batch_size` and `batch_idx`."""
        if isinstance(state, Mapping) and "dataset_perm" in state:
            if state["dataset_perm"] is not None:
                self._load_usual(state)
        else:
            super().load_state_dict(state)
            self._given = None if state["order"] is None else np.array(state["order"])

    def _load_usual(self, checkpoint: Mapping[str, Any]) -> None:
        if missing := [key for key in _USUAL_KEYS if key not in checkpoint]:
            raise ValueError(
                f"The checkpoint has a dataset_perm but lacks {missing}. Save those too."
            )
        order = np.asarray(checkpoint["dataset_perm"])
        if not np.array_equal(np.sort(order), np.arange(len(self.data_source))):
            raise ValueError(
                f"The checkpoint's dataset_perm of {order.size} rows is not an order of this data "
                f"set's {len(self.data_source)}. Resume with the same data, or set it to None."
            )
        size, index = check_int("batch_size", checkpoint["batch_size"]), checkpoint["batch_idx"]
        self._go_to(min(size * check_int("batch_idx", index, least=0), len(order)))
        self._given = order.astype(np.int64)


class RandomSampler(_Resumable):
    """A random order that resumes inside an epoch.

    Args:
        data_source (`Sized`): Only its length counts.
        checkpoint (`Mapping`, *optional*): What `load_state_dict` takes.
        seed (`int`, *optional*): Unset: drawn from torch's generator.
    """

    def __init__(
        self,
        data_source: Sized,
        checkpoint: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        own = draw_seed() if seed is None else seed
        self._drawn_seed = own if seed is None else None
        super().__init__(data_source, checkpoint, own)

    def share_seed(self, seed: int) -> None:
        """A drawn seed may differ by rank and by run, so it gives way to a common one."""
        if self.seed == self._drawn_seed:
            self.seed = self._drawn_seed = seed

    def _fresh_order(self) -> np.ndarray:
        return seeds.generator(self.seed, seeds.DRAW, self.epoch).permutation(len(self.data_source))


class SequentialSampler(_Resumable):
    """The data set's own order, resumed inside an epoch.

    Args:
        data_source (`Sized`): Only its length counts.
        checkpoint (`Mapping`, *optional*): What `load_state_dict` takes.
        seed (`int`, *optional*): Has no effect on the order.
    """

    def __init__(
        self, data_source: Sized, checkpoint: Mapping[str, Any] | None = None, *, seed: int = 0
    ) -> None:
        super().__init__(data_source, checkpoint, seed)

    def _fresh_order(self) -> np.ndarray:
        return np.arange(len(self.data_source))
