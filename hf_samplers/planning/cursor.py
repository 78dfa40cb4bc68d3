"""The one place where a position changes."""

from typing import Any, Generic, Protocol, TypeVar

from ..base.validation import check_int
from .settings import Settings


class EpochPosition(Protocol):
    """What a cursor needs to know of a position."""

    @property
    def epoch(self) -> int: ...

    @property
    def finished(self) -> bool: ...

    def at_epoch(self, epoch: int) -> Any:
        """The start of that epoch."""


class AnyPosition(EpochPosition, Protocol):
    """What the loaders' positions in tables and in streams have in common. Both are immutable."""

    @property
    def step(self) -> int:
        """Steps finished in this epoch."""

    @property
    def taken(self) -> int:
        """Batches that each rank has taken under the present settings."""

    @property
    def begun(self) -> bool: ...

    @property
    def steps_left(self) -> int | None:
        """In this epoch, if that is known."""

    @property
    def share(self) -> float | None:
        """How much of the epoch is done, if that is known."""

    @property
    def saved_under(self) -> Settings | None:
        """The settings of the state that it was loaded from."""


P = TypeVar("P", bound=EpochPosition)


class Cursor(Generic[P]):
    """A pass begins at the epoch's start, or at a loaded position until one has run to the end."""

    def __init__(self, position: P) -> None:
        self.position = self._start = position
        self.is_loaded = False  # and no pass has begun there yet

    def load(self, position: P) -> None:
        self.position = self._start = position
        self.is_loaded = True

    def set_epoch(self, epoch: int) -> None:
        if check_int("epoch", epoch, least=0) != self.position.epoch:
            self.position = self._start = self.position.at_epoch(int(epoch))
            self.is_loaded = False

    def next_start(self, moves_on: bool = False) -> P:
        """Where the next pass would begin. After a whole pass, `moves_on` takes the next epoch."""
        if self.position.finished and not self.is_loaded:
            return self.position.at_epoch(self.position.epoch + moves_on)
        return self._start

    def rewind(self, moves_on: bool = False) -> P:
        self.position = self._start = self.next_start(moves_on)
        return self._start

    def move(self, start: P, position: P) -> None:
        """Note how far the pass from `start` has come. An abandoned pass moves nothing."""
        if start is self._start:
            self.position, self.is_loaded = position, False
