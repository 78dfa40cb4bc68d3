"""The accelerators that the trainer's own code finds while one of our batches runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.utils._pytree import tree_leaves
from transformers.integrations.fsdp import is_fsdp_managed_module


class BatchAccelerator:
    """An accelerator for code that assumes that every rank's batch is of one size.

    TRL's DPO, for one, gathers a value per row for its logs, which aborts when the batches differ.
    Here the rows are simply joined, and a filler's are left out. Backward passes are weighted.
    """

    def __init__(
        self, accelerator: Accelerator, is_filler: bool, factor: float = 1, is_even: bool = False
    ) -> None:
        """`is_even` says that all ranks hold real batches of one size, which saves an exchange."""
        self._accelerator, self._is_filler, self._factor = accelerator, is_filler, factor
        self._is_even, self._is_weighted, self._has_run = is_even, False, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        self._is_weighted = self._has_run = True
        try:
            self._accelerator.backward(loss * self._factor, **kwargs)
        finally:
            self._is_weighted = False

    @contextmanager
    def weighing_other_passes(self, model: torch.nn.Module) -> Iterator[None]:
        """A `training_step` may call `loss.backward()` itself. Then each gradient is weighted."""

        def weigh(gradient: torch.Tensor) -> torch.Tensor | None:
            self._has_run = True
            return None if self._is_weighted else gradient * self._factor

        hooks = [
            weight.register_hook(weigh) for weight in model.parameters() if weight.requires_grad
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        if not self._has_run and is_fsdp_managed_module(model):
            raise ValueError(
                "training_step ran no backward pass that can be weighted under FSDP. Call "
                "self.accelerator.backward(loss) in place of loss.backward()."
            )

    def gather(self, tensors: Any) -> Any:
        if self._accelerator.num_processes == 1:
            return self._accelerator.gather(tensors)
        return recursively_apply(self._gather, tensors, error_on_other_type=True)

    def gather_for_metrics(self, data: Any, use_gather_object: bool = False) -> Any:
        plain = dict(data) if isinstance(data, Mapping) else data
        if use_gather_object or not all(map(torch.is_tensor, tree_leaves(plain))):
            data = [] if self._is_filler and isinstance(data, list | torch.Tensor) else data
            return self._accelerator.gather_for_metrics(data, use_gather_object=True)
        return self.gather(data)

    def _gather(self, tensor: torch.Tensor) -> Any:
        accelerator = self._accelerator
        if tensor.ndim == 0 or self._is_even:
            return accelerator.gather(tensor.detach().contiguous())
        ours = torch.tensor([[len(tensor), self._is_filler]], device=tensor.device)
        sizes, fillers = accelerator.gather(ours).T
        if not fillers.any() and (sizes == len(tensor)).all():
            return accelerator.gather(tensor.detach().contiguous())
        gathered = accelerator.gather(accelerator.pad_across_processes(tensor.detach()))
        kept = sizes if fillers.all() else sizes * (1 - fillers)
        most = len(gathered) // len(sizes)
        return gathered[(torch.arange(most, device=kept.device) < kept[:, None]).ravel()]


class LoneAccelerator(BatchAccelerator):
    """Gathers nothing, for passes that the other ranks don't take part in."""

    def __init__(self, accelerator: Accelerator) -> None:
        super().__init__(accelerator, is_filler=False)

    def gather(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return tensors

    gather_for_metrics = reduce = pad_across_processes = gather  # type: ignore[assignment]
