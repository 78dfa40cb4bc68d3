"""Loss weights for a loop without Accelerate."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from . import job


def loss_weights(counts: Sequence[float], group: "dist.ProcessGroup | None" = None) -> list[float]:
    """Factors for one step's mean losses that make its gradient that of one big batch.

    Call it once per step on every rank. The factors allow for the accumulation and for DDP's
    averaging, so don't divide the loss by anything else.

    Args:
        counts: For each of this rank's batches in the step, the rows or tokens that its loss
            averages over.
        group: The data-parallel process group, if it is not the default one.
    """
    numbers = [float(count) for count in counts]
    mean = sum(numbers)
    if job.in_process_group():
        device = (
            "cpu" if "gloo" in dist.get_backend(group) else torch.accelerator.current_accelerator()
        )
        total = torch.tensor(mean, dtype=torch.float64, device=device)
        dist.all_reduce(total, group=group)
        mean = total.item() / dist.get_world_size(group)
    return [number / mean if number else 0.0 for number in numbers]
