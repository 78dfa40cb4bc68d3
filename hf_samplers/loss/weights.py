"""The factors that make a step's gradient that of one big batch."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..base.ranks import in_process_group


def step_weights(counts: Sequence[float], total: float, ranks: int) -> list[float]:
    """For mean losses over `counts` of the step's `total` terms, which DDP will average."""
    return [count * ranks / total if count else 0.0 for count in counts]


def loss_weights(counts: Sequence[float], group: "dist.ProcessGroup | None" = None) -> list[float]:
    """Factors for one step's mean losses that make its gradient that of one big batch.

    Call it once per step on every rank. The factors allow for the accumulation and for DDP's
    averaging, so don't divide the loss by anything else.

    Args:
        counts (`Sequence[float]`): For each of this rank's batches in the step, the rows or tokens
            that its loss averages over.
        group (`ProcessGroup`, *optional*): The data-parallel group, if it is not the default one.
    """
    numbers = [float(count) for count in counts]
    if not in_process_group():
        return step_weights(numbers, sum(numbers), 1)
    device = "cpu" if "gloo" in dist.get_backend(group) else torch.accelerator.current_accelerator()
    total = torch.tensor(sum(numbers), dtype=torch.float64, device=device)
    dist.all_reduce(total, group=group)
    return step_weights(numbers, total.item(), dist.get_world_size(group))
