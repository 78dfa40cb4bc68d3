"""Gathers for code that assumes every rank's batch has as many rows."""

from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply


class RaggedAccelerator:
    """Stands in for the trainer's accelerator while a loss is computed.

    TRL's DPO, for one, gathers a value per row for its logs, which aborts when the ranks' batches
    differ in size. Here the rows are simply joined, and a filler's are left out.
    """

    def __init__(self, accelerator: Accelerator, is_filler: bool) -> None:
        self._accelerator, self._is_filler = accelerator, is_filler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, tensors: Any) -> Any:
        return recursively_apply(self._gather, tensors, error_on_other_type=True)

    def gather_for_metrics(self, data: Any, use_gather_object: bool = False) -> Any:
        if torch.is_tensor(data) and not use_gather_object:
            return self._gather(data)
        return self._accelerator.gather_for_metrics(data, use_gather_object)

    def _gather(self, tensor: torch.Tensor) -> Any:
        accelerator = self._accelerator
        if tensor.ndim == 0:
            return accelerator.gather(tensor)
        ours = torch.tensor([[len(tensor), self._is_filler]], device=tensor.device)
        sizes, fillers = accelerator.gather(ours).T
        most = int(sizes.max())
        padding = tensor.new_zeros((most - len(tensor), *tensor.shape[1:]))
        gathered = accelerator.gather(torch.cat([tensor.detach(), padding]))
        kept = sizes if fillers.all() else sizes * (1 - fillers)
        return gathered[(torch.arange(most, device=kept.device) < kept[:, None]).ravel()]
