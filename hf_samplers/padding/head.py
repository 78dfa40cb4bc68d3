"""Run a causal language model's head and loss on the line of real tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .calls import Call
from .host import IGNORED
from .outputs import rebuilt
from .packing import Packing
from .verdict import Unfit


def packed_labels(call: Call) -> dict[str, Tensor]:
    """The call's labels for the line. Raises `Unfit` if the head must see rows."""
    packing, packed = call.packing, {}
    if call.options.get("logits_to_keep") or "logits_to_keep" in call.per_row:
        raise Unfit("only some logits are kept")
    for name in ("labels", "shift_labels"):
        labels = call.options.get(name)
        if labels is None:
            continue
        if not isinstance(labels, Tensor) or labels.shape != (packing.rows, packing.width):
            raise Unfit("the labels aren't one for each token")
        labels = packing.pack(labels)
        if name == "labels":
            # No row predicts the next one's first token.
            labels = labels.masked_fill(packing.on(labels.device, "column") == 0, IGNORED)
        packed[name] = labels[None]
    if not packed:
        raise Unfit("the model is given no labels")
    return packed


def padded_again(output: Any, packing: Packing, logits: Callable[[Tensor], Tensor]) -> ModelOutput:
    """The head's output in the stock shapes. `logits` unpacks those that have a vocabulary."""

    def restore(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.ndim < 2 or len(value) != 1:
            return value
        line = value.squeeze(0)
        if len(line) == packing.total:
            return logits(line) if line.ndim > 1 else packing.unpack(line)
        if len(line) == packing.total - 1:
            # Values for the shifted labels, such as TRL's log-probabilities.
            line = torch.cat([line, line.new_zeros(1, *line.shape[1:])])
            return packing.unpack(line)[:, :-1].contiguous()
        return value

    if not isinstance(output, ModelOutput):
        raise Unfit("the head doesn't return a ModelOutput")
    return rebuilt(output, {name: restore(value) for name, value in output.items()})
