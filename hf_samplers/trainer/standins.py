"""What the trainer's own code finds in place of its attributes while one of our batches runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply


@contextmanager
def standing_in(target: Any, **values: Any) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


class BatchAccelerator:
    """An accelerator for code that assumes that every rank's batch is of one size.

    TRL's DPO, for one, gathers a value per row for its logs, which aborts when the batches differ.
    Here the rows are simply joined, and a filler's are left out. Backward passes are weighted.
    """

    def __init__(self, accelerator: Accelerator, is_filler: bool, factor: float = 1) -> None:
        self._accelerator, self._is_filler, self._factor = accelerator, is_filler, factor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        self._accelerator.backward(loss * self._factor, **kwargs)

    def gather(self, tensors: Any) -> Any:
        if self._accelerator.num_processes == 1:
            return self._accelerator.gather(tensors)
        return recursively_apply(self._gather, tensors, error_on_other_type=True)

    def gather_for_metrics(self, data: Any, use_gather_object: bool = False) -> Any:
        if torch.is_tensor(data) and not use_gather_object:
            return self.gather(data)
        return self._accelerator.gather_for_metrics(data, use_gather_object)

    def _gather(self, tensor: torch.Tensor) -> Any:
        accelerator = self._accelerator
        if tensor.ndim == 0:
            return accelerator.gather(tensor)
        ours = torch.tensor([[len(tensor), self._is_filler]], device=tensor.device)
        sizes, fillers = accelerator.gather(ours).T
        gathered = accelerator.gather(accelerator.pad_across_processes(tensor.detach()))
        kept = sizes if fillers.all() else sizes * (1 - fillers)
        most = len(gathered) // len(sizes)
        return gathered[(torch.arange(most, device=kept.device) < kept[:, None]).ravel()]
