"""Move values between a padded batch and one line of its real tokens."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Packing:
    """Rows padded on the right to `width`, and their places in a line with the longest first."""

    def __init__(self, lengths: np.ndarray, width: int) -> None:
        self.lengths = lengths
        self.width = width
        self.rows = len(lengths)
        self.total = int(lengths.sum())
        self.order = np.argsort(-lengths, kind="stable")
        self.sizes = lengths[self.order]
        self.starts = np.cumsum(self.sizes) - self.sizes
        self._uploaded: dict[tuple[str, torch.device], Tensor] = {}

    @cached_property
    def row(self) -> np.ndarray:
        """For each token of the line, its row."""
        return np.repeat(self.order, self.sizes)

    @cached_property
    def column(self) -> np.ndarray:
        """For each token of the line, its position in its row."""
        return np.arange(self.total) - np.repeat(self.starts, self.sizes)

    @cached_property
    def cell(self) -> np.ndarray:
        """For each token of the line, its place among the rows × width positions."""
        return self.row * self.width + self.column

    @cached_property
    def real(self) -> np.ndarray:
        """The attention mask."""
        return np.arange(self.width) < self.lengths[:, None]

    @cached_property
    def token(self) -> np.ndarray:
        """For each position, its token of the line. Padding repeats its row's last one."""
        starts = self.starts[np.argsort(self.order), None]
        return (starts + np.minimum(np.arange(self.width), self.lengths[:, None] - 1)).ravel()

    @cached_property
    def edges(self) -> np.ndarray:
        """Where rows start and the last one ends, as variable-length kernels take it."""
        return np.append(self.starts, self.total).astype(np.int32)

    @property
    def full(self) -> bool:
        return self.total == self.rows * self.width

    def on(self, device: torch.device, name: str) -> Tensor:
        """One of the arrays above, copied to `device` once."""
        if (name, device) not in self._uploaded:
            self._uploaded[name, device] = upload(getattr(self, name), device)
        return self._uploaded[name, device]

    def pack(self, padded: Tensor) -> Tensor:
        """(rows, width, ...) to (total, ...)."""
        cells = padded.flatten(0, 1)
        return cells if self.full else cells.index_select(0, self.on(padded.device, "cell"))

    def unpack(self, line: Tensor, marked: bool = False) -> Tensor:
        """(total, ...) to (rows, width, ...). Padding holds zeros, or other values if `marked`."""
        padded = line.new_zeros(self.rows, self.width, *line.shape[1:])
        if marked and line.is_floating_point():
            # A constant would vanish in a layer norm or a softmax.
            padded += 8 * torch.arange(1, padded.shape[-1] + 1, device=line.device).sin()
        places = self.on(line.device, "row"), self.on(line.device, "column")
        return padded.index_put_(places, line)
