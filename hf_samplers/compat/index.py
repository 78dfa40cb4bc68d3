"""The base of the samplers that yield single row numbers."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from ..base.validation import check_int
from ..planning.state import make_state, read_state

_CHUNK = 1 << 14


class IndexSampler(Sampler[int]):
    """An epoch's order is a function of the seed and the epoch, and the state is a place in it."""

    def __init__(self, seed: int) -> None:
        self.seed = check_int("seed", seed, least=0)
        self.epoch = 0
        self._yielded = 0
        self._start = 0  # a loaded position, where passes begin until one has run to the end
        self._resumed = False  # whether no pass has begun there yet

    def _order(self) -> np.ndarray:
        """This rank's rows for the current epoch."""
        raise NotImplementedError

    def _identity(self) -> dict[str, Any]:
        """All that the order depends on besides the seed, the epoch and the rank."""
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Start `epoch`. The current epoch keeps a loaded position."""
        if check_int("epoch", epoch, least=0) != self.epoch:
            self.epoch, self._yielded, self._start, self._resumed = int(epoch), 0, 0, False

    def __iter__(self) -> Iterator[int]:
        order = self._order()
        if self._yielded >= len(order) and not self._resumed:
            self._start = 0
        self._yielded = self._start
        return self._rows(order, self._start)

    def _rows(self, order: np.ndarray, start: int) -> Iterator[int]:
        self._resumed = False
        for at in range(start, len(order), _CHUNK):
            for self._yielded, row in enumerate(order[at : at + _CHUNK].tolist(), at + 1):  # noqa: B020
                yield row

    def _content(self) -> dict[str, Any]:
        return {"seed": self.seed, "epoch": self.epoch, "yielded": self._yielded}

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
        self.seed, self.epoch = content["seed"], content["epoch"]
        self._go_to(content["yielded"])

    def _go_to(self, place: int) -> None:
        self._yielded, self._start, self._resumed = place, place, True
