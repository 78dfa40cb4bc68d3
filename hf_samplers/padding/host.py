"""Move indices and masks between the host and the device, with as few waits as possible."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.internals import version_of
from ..batch import tensor_in

LABELS = ("labels", "shift_labels")
# Only CUDA's allocator keeps the source of a copy alive until the device has read it.
_IN_FLIGHT: deque[Tensor] = deque(maxlen=256)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for it where that is safe."""
    tensor = torch.from_numpy(np.array(values, order="C"))
    if device.type in ("cpu", "mps"):
        return tensor.to(device)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    _IN_FLIGHT.append(tensor)
    return tensor.to(device, non_blocking=True)


def _identity(tensor: Tensor) -> tuple:
    """The same for a tensor and a reshaped view of it, until either is changed in place."""
    layout = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
    return tensor.device, tensor.data_ptr(), tensor.dtype, layout, version_of(tensor)


def _as_integers(tensor: Tensor) -> Tensor:
    """The only floats that are read are masks, where all but 0 and 1 may become 2."""
    if tensor.is_floating_point():
        tensor = torch.where((tensor == 0) | (tensor == 1), tensor.detach(), 2)
    return tensor.long()


class HostCopies:
    """The values of device tensors. Those of the announced batch cost no wait."""

    def __init__(self, host_batch: Any = None, device_batch: Any = None) -> None:
        self._batch = dict(device_batch) if isinstance(device_batch, Mapping) else {}
        # Holding the device's tensor keeps its address from being used again.
        self._announced: dict[tuple, tuple[Tensor, Tensor]] = {}
        self._fetched: dict[tuple, tuple[Tensor, Tensor]] = {}
        for name in self._batch:
            value, twin = tensor_in(host_batch, name), tensor_in(device_batch, name)
            if (
                value is not None
                and twin is not None
                and value.is_cpu
                and twin.shape == value.shape
            ):
                self._announced[_identity(twin)] = value, twin

    def fetch(self, tensors: Iterable[Any]) -> None:
        """Bring those that aren't on the host yet there, in one copy."""
        missing = [one for one in tensors if isinstance(one, Tensor) and self._known(one) is None]
        if missing:
            flat = [_as_integers(one).flatten().to(missing[0].device) for one in missing]
            parts = torch.cat(flat).cpu().split([one.numel() for one in missing])
            for tensor, part in zip(missing, parts, strict=True):
                self._fetched[_identity(tensor)] = part, tensor

    def read(self, tensor: Tensor) -> np.ndarray:
        self.fetch([tensor])
        known = self._known(tensor)
        assert known is not None
        return _as_integers(known).reshape(tensor.shape).numpy()

    def forget_fetched(self) -> None:
        self._fetched.clear()

    def labels_beside(self, mask: Any) -> dict[str, Tensor]:
        """The labels of the batch with this mask. Trainer may keep them from the model."""
        own = tensor_in(self._batch, "attention_mask")
        if own is None or not isinstance(mask, Tensor) or _identity(mask) != _identity(own):
            return {}
        return {
            name: self._batch[name] for name in LABELS if torch.is_tensor(self._batch.get(name))
        }

    def _known(self, tensor: Tensor) -> Tensor | None:
        if tensor.is_cpu:
            return tensor
        entry = self._announced.get(_identity(tensor)) or self._fetched.get(_identity(tensor))
        return entry[0] if entry else None
