"""Classic samplers that yield single row numbers, and resume in the middle of an epoch."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from ..base.rng import draw_seed
from ..base.validation import check_int
from ..planning import seeds
from ..planning.cursor import Cursor
from ..planning.state import make_state, read_state

_CHUNK = 1 << 14
_USUAL_KEYS = ("dataset_perm", "batch_size", "batch_idx")


@dataclass
class _RowPosition:
    """A pass counts in a copy of its own, which is cheaper than a new position for each row."""

    epoch: int = 0
    yielded: int = 0
    rows: int | None = None  # in the epoch, once a pass has begun

    @property
    def finished(self) -> bool:
        return self.rows is not None and self.yielded >= self.rows

    def at_epoch(self, epoch: int) -> "_RowPosition":
        return _RowPosition(epoch)


class IndexSampler(Sampler[int]):
    """An epoch's order is a function of the seed and the epoch, and a state is a position in it."""

    def __init__(self, seed: int) -> None:
        self.seed = check_int("seed", seed, least=0)
        self.cursor = Cursor(_RowPosition())

    def _order(self) -> np.ndarray:
        """This rank's rows for the current epoch."""
        raise NotImplementedError

    def _identity(self) -> dict[str, Any]:
        """All that the order depends on besides the seed, the epoch and the rank."""
        raise NotImplementedError

    @property
    def epoch(self) -> int:
        return self.cursor.position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch`. The current epoch keeps a loaded position."""
        self.cursor.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        return self._rows(self._order(), self.cursor.rewind())

    def _rows(self, order: np.ndarray, start: _RowPosition) -> Iterator[int]:
        position = replace(start, rows=len(order))
        self.cursor.move(start, position)
        for at in range(start.yielded, len(order), _CHUNK):
            for row in order[at : at + _CHUNK].tolist():
                position.yielded += 1
                yield row

    def _content(self) -> dict[str, Any]:
        return {"seed": self.seed, "epoch": self.epoch, "yielded": self.cursor.position.yielded}

    def state_dict(self) -> dict[str, Any]:
        """The position after the rows yielded so far."""
        return make_state("rows", {**self._content(), "identity": self._identity()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield the rest of the saved epoch, under the saved seed."""
        content = read_state("rows", state)
        if content["identity"] != self._identity():
            raise ValueError(
                f"This state was saved for {content['identity']}, and this sampler has "
                f"{self._identity()}. Resume with the same data and settings, or use a batch "
                "sampler, which can change them."
            )
        self.seed = content["seed"]
        self._go_to(content["epoch"], content["yielded"])

    def _go_to(self, epoch: int, yielded: int) -> None:
        self.cursor.load(_RowPosition(epoch, yielded))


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
        return rows - self.cursor.next_start().yielded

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
        self._go_to(self.epoch, min(size * check_int("batch_idx", index, least=0), len(order)))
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
