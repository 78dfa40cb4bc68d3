"""Keep ranks in step where a trunk's forward pass communicates."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


@cache
def _host_group(world: Any) -> Any:
    """A group that reduces on the host, so that agreeing never waits for a device."""
    return world if "gloo" in dist.get_backend(world) else dist.new_group(backend="gloo")


def _communicates(trunk: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    kinds = FSDPModule | FullyShardedDataParallel | nn.SyncBatchNorm
    return any(isinstance(module, kinds) for module in trunk.modules()) or any(
        isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in trunk.parameters()
    )


def reshard(model: nn.Module) -> None:
    """FSDP2 keeps weights gathered until a backward pass, and an optimizer would take those."""
    if dist.is_available() and dist.is_initialized():
        from torch.distributed.fsdp import FSDPModule

        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


class Ranks:
    """The ranks that must call a trunk equally often: all if it is sharded, else only this one."""

    def __init__(self, trunk: nn.Module) -> None:
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self._group = _host_group(dist.group.WORLD) if several and _communicates(trunk) else None

    def most(self, *values: int) -> list[int]:
        """The largest of each value."""
        if self._group is None:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.long, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def any(self, value: bool) -> bool:
        return bool(self.most(value)[0])
