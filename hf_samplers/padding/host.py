"""Read lengths on the host, so that a step never waits for the device to tell them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .verdict import Unfit

IGNORED = -100


def mask_lengths(mask: Tensor) -> np.ndarray:
    """Raises `Unfit` unless each row is ones and then zeros."""
    lengths = (mask != 0).sum(dim=-1)
    if mask.ndim != 2 or not (mask == (torch.arange(mask.shape[1]) < lengths[:, None])).all():
        raise Unfit("the rows aren't padded on the right")
    return lengths.numpy()


def label_lengths(labels: Tensor) -> np.ndarray:
    """Each row reaches to its last label, and has at least one position."""
    reach = (labels != IGNORED) * torch.arange(1, labels.shape[-1] + 1)
    return reach.amax(dim=-1).clamp(min=1).numpy()


def _identity(tensor: Tensor) -> tuple:
    # No public member tells whether a tensor was changed in place.
    version = 0 if tensor.is_inference() else tensor._version  # noqa: SLF001
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.numel(), version


class Host:
    """The batch that is about to run, as the host has it."""

    def __init__(self, host_batch: Any = None, device_batch: Any = None) -> None:
        self._batch: dict[str, Tensor] = {}
        self._twins: dict[tuple, tuple[Tensor, Tensor]] = {}
        if not isinstance(host_batch, Mapping) or not isinstance(device_batch, Mapping):
            return
        for name, value in host_batch.items():
            twin = device_batch.get(name)
            if isinstance(value, Tensor) and isinstance(twin, Tensor):
                self._batch[name] = value
                if value.is_cpu and twin.shape == value.shape and twin.is_contiguous():
                    # Holding the twin keeps its address from being used again.
                    self._twins[_identity(twin)] = value, twin

    def copy_of(self, tensor: Tensor) -> Tensor:
        known = self._twins.get(_identity(tensor)) if tensor.is_contiguous() else None
        return known[0].reshape(tensor.shape) if known else tensor.cpu()

    def labels_beside(self, mask: Any) -> dict[str, Tensor]:
        """The labels of the batch with this mask. Trainer may keep them from the model."""
        ours = self._batch.get("attention_mask")
        if ours is None or not isinstance(mask, Tensor) or mask.shape != ours.shape:
            return {}
        if not torch.equal(self.copy_of(mask), self.copy_of(ours)):
            return {}
        return {name: self._batch[name] for name in ("labels", "shift_labels") & self._batch.keys()}
