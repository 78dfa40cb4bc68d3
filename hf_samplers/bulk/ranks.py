"""The processes of a job. They talk through the launcher's key-value store.

A collective would need a process group, which is the user's to start, and it would time out on a
rank that is only slow.
"""

import functools
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from ..base.ranks import Failure, in_process_group, raise_from_any
from ..data import job

T = TypeVar("T")

_HEARTBEAT_SECONDS = 1.0
_SILENT_SECONDS = 120.0  # without a heartbeat, after which a rank counts as dead
_ABSENT_SECONDS = 1800.0  # for a rank to make the call at all


class StoreRanks:
    """Has `gather` and `run` as `base.ranks.Ranks` does. The default is this process alone."""

    def __init__(self, store: Any = None, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.while_waiting: Callable[[], Any] = lambda: None
        self._store = store
        self._exchanges = self._rows = 0

    def gather(self, value: T) -> list[T]:
        """Each rank's value."""
        if self.size == 1:
            return [value]
        self._exchanges += 1
        sent = [f"{self._exchanges}/sent/{rank}" for rank in range(self.size)]
        read = [f"{self._exchanges}/read/{rank}" for rank in range(self.size)]
        self._store.set(sent[self.rank], pickle.dumps(value))
        self._wait(sent)
        values = list(map(pickle.loads, self._store.multi_get(sent)))
        self._store.set(read[self.rank], "")
        if self.rank == 0:  # the store may live in this process
            self._wait(read)
        return values

    def run(self, work: Callable[[], T]) -> T:
        """The result of `work` on this rank. If it raises or is interrupted on one, all raise."""
        if self.size == 1:
            return work()
        try:
            result = work()
        except BaseException as error:
            with suppress(RuntimeError):  # the others may be gone, and this error says more
                self._store.set("failed", "")
                # Wait while they save, since a launcher ends them all once one has exited.
                self.gather(Failure.of(error))  # type: ignore[arg-type]
            raise
        raise_from_any(self.gather(None))
        return result

    def run_on_first(self, work: Callable[[], Any]) -> Any:
        """The result of `work`, which only rank 0 does."""
        return self.gather(self.run(work if self.rank == 0 else lambda: None))[0]

    def add_rows(self, rows: int) -> int:
        """Add finished rows, and return those of all ranks."""
        self._rows = self._store.add("rows", rows) if self.size > 1 else self._rows + rows
        return self._rows

    def has_failed(self) -> bool:
        return self.size > 1 and self._store.check(["failed"])

    def _wait(self, keys: list[str]) -> None:
        """For each rank's key, as long as that rank lives."""
        for rank, key in enumerate(keys):
            beats, heard, pause = 0, time.monotonic(), 0.001
            while not self._store.check([key]):
                if (latest := self._store.add(f"heartbeat/{rank}", 0)) != beats:
                    beats, heard = latest, time.monotonic()
                silence = time.monotonic() - heard
                if silence > (_SILENT_SECONDS if beats else _ABSENT_SECONDS):
                    raise RuntimeError(
                        f"Rank {rank} has sent no heartbeat for {silence:.0f} s. Every rank must "
                        "call map_in_batches. If it was killed, start the job again."
                    )
                self.while_waiting()
                time.sleep(pause)
                pause = min(2 * pause, 0.1)


@functools.cache  # rank 0 may host it, so it has to outlive a call
def _launchers_store() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://"))


@contextmanager
def job_ranks() -> Iterator[StoreRanks]:
    if in_process_group():
        group: Any = dist.group.WORLD
        store, rank, size = group.get_group_store(), dist.get_rank(), dist.get_world_size()
        if job.data_parallel_size() != size:
            raise ValueError(
                "map_in_batches gives each process other rows, which tensor and context "
                "parallelism can't take. Launch it with a whole model in each process."
            )
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
        store, rank, size = _launchers_store()
    else:
        yield StoreRanks()
        return
    # The store keeps the keys of earlier calls, and of workers that torchrun has restarted.
    prefix = f"hf_samplers/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store = dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/calls/{rank}', 1)}", store)
    finished = threading.Event()

    def heartbeat() -> None:
        with suppress(dist.DistError):  # the main thread finds that out too
            store.add(f"heartbeat/{rank}", 1)
            while not finished.wait(_HEARTBEAT_SECONDS):
                store.add(f"heartbeat/{rank}", 1)

    thread = threading.Thread(target=heartbeat, daemon=True)
    thread.start()
    try:
        yield StoreRanks(store, rank, size)
    finally:
        finished.set()
        thread.join()


def own_device() -> torch.device:
    """Accelerate's choice, without making its state: that would bind the user's later one."""
    if job.under_accelerate():
        return PartialState().device
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
    return torch.device(kind.type, index % torch.accelerator.device_count())
