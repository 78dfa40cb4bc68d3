"""Pad what an ordinary collator returns to a planned width, in the way that it pads itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..batch import pad_axis, tensor_in


@dataclass(frozen=True)
class _PaddedAxis:
    column: int  # the length column that a tensor grows with
    axis: int
    value: Any


@dataclass(frozen=True)
class Shaper:
    paddings: dict[str, _PaddedAxis]
    on_left: bool

    @classmethod
    def learnt(
        cls, collated: Callable[[list[int]], Any], lengths: np.ndarray, rows: np.ndarray
    ) -> "Shaper":
        """Find the padded axes by collating each length column's shortest and longest of `rows`.

        `lengths` are as the collator rounds them.
        """
        paddings: dict[str, _PaddedAxis] = {}
        varying, on_left = set(), False
        for column, own in enumerate(lengths[rows].T):
            pair = rows[[np.argmax(own), np.argmin(np.where(own > 0, own, np.inf))]].tolist()
            long, short, both = collated(pair[:1]), collated(pair[1:]), collated(pair)
            if not isinstance(both, Mapping):
                raise TypeError("max_shapes needs a collator that returns a dict of tensors.")
            if (mask := tensor_in(both, "attention_mask")) is not None and mask.ndim == 2:
                on_left |= not mask[:, 0].all()
            for name in filter(lambda name: torch.is_tensor(both[name]), both):
                sizes = np.array([long[name].shape, short[name].shape]).reshape(2, -1)
                for axis in np.flatnonzero(sizes[0] != sizes[1]).tolist():
                    varying.add(name)
                    # One column may be an upper bound, but several must tell whose width this is.
                    fits = np.less_equal if lengths.shape[1] == 1 else np.equal
                    if fits(sizes[:, axis], lengths[pair, column]).all():
                        edge = both[name].select(axis, 0 if on_left else -1)[-1]
                        paddings[name] = _PaddedAxis(column, axis, edge.flatten()[0].item())
        if unknown := sorted(varying - set(paddings)):
            raise ValueError(
                f"max_shapes can't bound the shapes of {unknown}, which follow no length column. "
                "Name a column for each input that is padded separately (length_columns)."
            )
        return cls(paddings, on_left)

    def widened(self, inputs: Any, widths: Sequence[int]) -> Any:
        for name, padding in self.paddings.items():
            width = int(widths[padding.column])
            inputs[name] = pad_axis(inputs[name], padding.axis, width, padding.value, self.on_left)
        return inputs


def allow_compiling(shapes: int) -> None:
    """Past its limit torch.compile falls back to eager. Evaluating and resuming add shapes."""
    import torch._dynamo.config as config

    config.recompile_limit = max(config.recompile_limit, 8 + 3 * shapes)
