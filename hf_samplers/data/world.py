"""The data-parallel ranks, and the few collectives between them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType
from torch.utils._pytree import tree_map_only

from ..base.ranks import Ranks
from .job import Placement, processes_per_replica

T = TypeVar("T")


@dataclass(frozen=True)
class _Packed:
    """Where a tensor lies among a rank's bytes."""

    start: int
    end: int
    shape: torch.Size
    dtype: torch.dtype

    def unpack(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.start : self.end].clone().view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class World:
    accelerator: Accelerator
    members: int  # neighbouring processes that share each batch: tensor × context parallelism

    @classmethod
    def of(cls, accelerator: Accelerator) -> "World":
        setup = accelerator.parallelism_config, accelerator.state.deepspeed_plugin
        return cls(accelerator, processes_per_replica(*setup))

    @property
    def size(self) -> int:
        return int(self.accelerator.num_processes // self.members)

    @property
    def rank(self) -> int:
        return int(self.accelerator.process_index // self.members)

    def placement(self, accumulation_steps: int) -> Placement:
        return Placement(self.size, self.rank, accumulation_steps)

    @property
    def processes(self) -> Ranks:
        """All processes, those that share a batch included."""
        return Ranks.world() if self.accelerator.num_processes > 1 else Ranks()

    def gather(self, value: T) -> list[T]:
        """Each data-parallel rank's value."""
        return self.processes.gather(value)[:: self.members]

    def gather_tensors(self, nest: T) -> list[T]:
        """Like `gather`, but tensors of any shape travel as bytes, and arrive on the CPU."""
        if self.accelerator.num_processes == 1:
            return [tree_map_only(torch.Tensor, lambda x: x.to("cpu", copy=True), nest)]
        device, pieces = self.accelerator.device, [torch.zeros(0, dtype=torch.uint8)]

        def pack(tensor: torch.Tensor) -> _Packed:
            start = sum(map(len, pieces))
            flat = tensor.detach().contiguous().as_strided([tensor.numel()], [1])
            pieces.append(flat.view(torch.uint8))
            return _Packed(start, start + len(pieces[-1]), tensor.shape, tensor.dtype)

        packed = tree_map_only(torch.Tensor, pack, nest)
        sizes, nests = zip(*self.processes.gather((sum(map(len, pieces)), packed)), strict=True)
        pieces.append(torch.zeros(max(1, *sizes) - sum(map(len, pieces)), dtype=torch.uint8))
        buffer = torch.cat([piece.to(device) for piece in pieces])
        buffers = self.accelerator.gather(buffer[None]).cpu()
        return [
            tree_map_only(_Packed, partial(_Packed.unpack, buffer=buffers[rank]), nests[rank])
            for rank in range(0, len(nests), self.members)
        ]

    def gather_numbers(self, *numbers: float) -> np.ndarray:
        """A row of numbers from each data-parallel rank. It doesn't wait for the device."""
        return self.processes.gather_numbers(*numbers)[:: self.members]

    def agree(self, build: Callable[[], T], facts: Callable[[T], dict[str, Any]]) -> T:
        """Build something on every process. If one fails, or their facts differ, all raise."""
        processes = self.processes
        result = processes.run(build)
        if processes.size == 1:
            return result
        reports = processes.gather(processes.run(partial(facts, result)))
        for rank, other in enumerate(reports):
            keys = [key for key in reports[0] if other.get(key) != reports[0][key]]
            if keys:
                details = "; ".join(
                    f"{key} ({reports[0][key]} and {other.get(key)})" for key in keys
                )
                raise ValueError(
                    f"Ranks 0 and {rank} disagree on {details}. All ranks need the same rows in "
                    "the same order, and the same settings: give shuffle() and "
                    "train_test_split() a seed, and don't vary the seed by rank. If the table "
                    "was already split by rank (shard, split_dataset_by_node), pass it whole."
                )
        return result


def check_epochs(epochs: np.ndarray) -> None:
    if (epochs != epochs[0]).any():
        raise ValueError(
            f"The ranks are set to different epochs, {epochs.astype(int).tolist()}, so rows would "
            "be lost and repeated. Call set_epoch and load_state_dict on every rank alike."
        )


def check_launch(accelerator: Accelerator) -> None:
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if launched > 1 and accelerator.num_processes == 1:
        raise ValueError(
            f"{launched} processes were launched, but Accelerate runs each as if it were alone, so "
            "all would train on every row. On CPUs, set use_cpu=True, or Accelerator(cpu=True)."
        )


def unsupported_reason(accelerator: Accelerator) -> str | None:
    """Why our batches can't keep the promises under this set-up, and the remedy."""
    for option in ("split_batches", "dispatch_batches"):
        if getattr(accelerator, option):
            return (
                f"{option}=True cuts planned batches apart. Turn it off: each rank loads its own."
            )
    parallelism = accelerator.parallelism_config
    if parallelism is not None and getattr(parallelism, "sp_size", 1) > 1:
        return (
            f"DeepSpeed's sequence parallelism (sp_size={parallelism.sp_size}) shares batches out "
            "anew among its ranks. Set sp_size=1, and use context parallelism for long rows."
        )
    if accelerator.distributed_type in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        return (
            f"{accelerator.distributed_type.value} needs batches of one shape, and ours vary. "
            "Pad the rows to one length instead."
        )
    return None
