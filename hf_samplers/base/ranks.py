"""Agreement between ranks. It runs on the host, so it never waits for a device."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@cache
def _host_group(world: Any) -> Any:
    if "gloo" in dist.get_backend(world):
        return world
    # Don't give up before the job's own group would, whose timeout the user may have raised.
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


@dataclass(frozen=True)
class Ranks:
    """Processes that make the same calls in the same order. The default is this one alone."""

    group: Any = None

    @classmethod
    def world(cls) -> "Ranks":
        """All processes of the job. Each of them must make the first call."""
        if in_process_group() and dist.get_world_size() > 1:
            return cls(_host_group(dist.group.WORLD))
        return cls()

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    def gather(self, value: T) -> list[T]:
        """Each rank's value."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def gather_numbers(self, *numbers: float) -> np.ndarray:
        """A row of numbers from each rank, in one exchange."""
        if self.group is None:
            return np.array([numbers], np.float64)
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own, self.group)
        return torch.stack(rows).numpy()

    def maximum(self, *numbers: int) -> list[int]:
        """The largest of each number."""
        if self.group is None:
            return list(map(int, numbers))
        return self.gather_numbers(*numbers).max(axis=0).astype(int).tolist()

    def any(self, value: bool) -> bool:
        return bool(self.maximum(value)[0])

    def run(self, work: Callable[[], T]) -> T:
        """The result of `work` on this rank. If it raises on one rank, all raise."""
        try:
            result = work()
        except Exception as error:
            self.gather(Failure.of(error))
            raise
        raise_from_any(self.gather(None))
        return result


@dataclass(frozen=True)
class Failure:
    """An error on its way to the other ranks. Many don't survive being pickled as they are."""

    kind: type[Exception]
    arguments: tuple[Any, ...]

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        for failure in (cls(type(error), error.args), cls(type(error), (str(error),))):
            with suppress(Exception):
                pickle.dumps(failure)
                return failure
        known = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return cls(known, (repr(error),))

    def rebuilt(self, rank: int) -> Exception:
        arguments = self.arguments
        if len(arguments) == 1 and isinstance(arguments[0], str):
            arguments = (f"On rank {rank}: {arguments[0]}",)
        error = self.kind.__new__(self.kind, *arguments)
        with suppress(TypeError):  # its own __init__ may take other arguments than it keeps
            error.__init__(*arguments)  # type: ignore[misc]
        return error


def raise_from_any(reports: list[Any]) -> None:
    for rank, report in enumerate(reports):
        if isinstance(report, Failure):
            raise report.rebuilt(rank) from RuntimeError(f"This error was raised on rank {rank}.")
