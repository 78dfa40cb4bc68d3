"""Tensors as NumPy arrays."""

from typing import Any

import numpy as np
import torch


def to_numpy(values: Any) -> np.ndarray:
    if not torch.is_tensor(values):
        return np.asarray(values)
    if values.is_floating_point() and values.dtype not in (torch.float16, torch.float64):
        values = values.float()  # neither NumPy nor Arrow has bfloat16
    return values.numpy(force=True)
