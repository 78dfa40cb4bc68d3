"""Code that the package takes for a library's, so that a model that holds it still skips."""

import numpy as np
import torch
from torch import nn

from hf_samplers.base.trusted import LIBRARIES

LIBRARIES.add(__name__)


def count_positions(*layers, most=np.inf, in_any_pass=False):
    """A list that gets the positions of each pass with gradients through these layers.

    Beyond `most` positions, a layer runs out of memory.
    """
    seen = []

    def counting(kind):
        class Counting(kind):
            def forward(self, states):
                if states.shape[:-1].numel() > most:
                    raise torch.OutOfMemoryError("CUDA out of memory.")
                if in_any_pass or torch.is_grad_enabled():
                    seen.append(states.shape[:-1].numel())
                return super().forward(states)

        return Counting

    for layer in layers:
        layer.__class__ = counting(type(layer))
    return seen


class After(nn.Module):
    """A layer, and then a change that only the checks can judge."""

    def __init__(self, layer, change):
        super().__init__()
        self.layer, self.changes = layer, [change]

    def forward(self, states):
        return self.changes[0](self.layer(states))


class Keeping(After):
    def forward(self, states):
        self.kept = self.layer(states)
        return self.kept


class Norm(nn.BatchNorm1d):
    def forward(self, states):
        return super().forward(states.transpose(1, 2)).transpose(1, 2)


class Normed(After):
    def __init__(self, layer, norm):
        super().__init__(layer, norm)
        self.norm = norm


class Packed(nn.Linear):
    def forward(self, states):
        assert self.training  # where 4-bit layers repack their weights for good
        return super().forward(states)
