"""Give the outputs of a packed sequence, or of several groups, the shapes of the padded batch."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.utils import ModelOutput

from ..reasons import Reason, Unsupported

CACHES = ("cache", "past_key_values", "cache_params", "mems", "state")
POOLED = "pooler_output"
LAST = "last_hidden_state"
# Takes an output's name and its values for the tokens, and gives the tensor to return.
Unpack = Callable[[str, Tensor], Tensor]


class NoCache:
    """Stands where the padded run's cache would, so that tuples keep their order."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            "This call skipped its padding and kept no cache. Pass use_cache=True to get one."
        )


def without_caches(output: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in output.items() if name not in CACHES}


def tensors_of(output: Mapping[str, Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(without_caches(output)) if isinstance(leaf, Tensor)]


def rebuilt(output: ModelOutput, values: dict[str, Any]) -> ModelOutput:
    """An output of the same class, with these values in place of its own."""
    values = {**output, **values}
    declared = {field.name for field in fields(output)}
    result = type(output)(**{name: values[name] for name in values.keys() & declared})
    for name in values.keys() - declared:
        result[name] = values[name]
    return result


def unpacked(
    outputs: list[Any], shape: tuple[int, int], unpack: Unpack, tokens: int = 0
) -> dict[str, Any]:
    """The values that these outputs have for each token.

    The first one's input had `shape`. Its blocks may have had fewer `tokens`.
    """
    if not isinstance(outputs[0], ModelOutput):
        raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "it doesn't return a ModelOutput")
    names = [name for name in outputs[0] if name != POOLED]
    each = partial(_unpacked, shape, tokens, unpack)
    return {name: each(name, [output[name] for output in outputs]) for name in names}


def _unpacked(
    shape: tuple[int, int], tokens: int, unpack: Unpack, name: str, values: list[Any]
) -> Any:
    first = values[0]
    if first is None:
        return None
    if name in CACHES:
        return NoCache()
    if isinstance(first, tuple | list):
        layers = zip(*values, strict=True)
        return type(first)(_unpacked(shape, tokens, unpack, name, list(layer)) for layer in layers)
    if isinstance(first, Tensor) and first.ndim > 2 and first.shape[:2] == shape:
        return unpack(name, _joined([value.flatten(0, 1) for value in values]))
    if (
        isinstance(first, Tensor)
        and first.ndim == 2
        and len(first) in (shape[0] * shape[1], tokens)
    ):
        # A router's logits have rows and positions in one dimension.
        return unpack(name, _joined(values)).flatten(0, 1)
    raise Unsupported(Reason.LAYOUT_UNSUPPORTED, f"{name} has no value for each token")


def _joined(values: list[Tensor]) -> Tensor:
    return torch.cat(values) if len(values) > 1 else values[0]
