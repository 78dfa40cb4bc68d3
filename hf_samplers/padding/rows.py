"""One pass on the padded rows, whose feed-forward blocks and projections get the distinct tokens.

Only the mixers, such as attention, convolutions and recurrences, need rows. So this serves any of
them, and a sharded model gathers each layer once.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.overrides import overriding
from ..base.snapshot import is_linear
from . import costs
from .calls import SOURCE, Call
from .host import upload
from .layouts import Backbone, Forward, Packing, tokens_of
from .outputs import POOLED, Unpack, rebuilt, unpacked
from .reasons import Reason, Unsupported
from .token_map import TokenMap, map_tokens

_MIXING = (nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention, nn.Embedding)  # noqa: SLF001


def position_wise(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts that look as if they treat each position alone. The checks judge that."""
    for child in module.children():
        parts = list(child.modules()) if _takes_one_argument(type(child).forward) else []
        is_block = sum(map(is_linear, parts)) > 1
        if is_linear(child) or (is_block and not any(isinstance(one, _MIXING) for one in parts)):
            yield child
        else:
            yield from position_wise(child)


@cache
def _takes_one_argument(forward: Any) -> bool:
    spec = inspect.getfullargspec(forward)
    return len(spec.args) == 2 and not (spec.varargs or spec.varkw or spec.kwonlyargs)


@dataclass(frozen=True)
class _Gathers:
    """From the padded positions to the tokens, and back."""

    source: Tensor
    slot: Tensor

    @classmethod
    def of(cls, token_map: TokenMap, device: torch.device) -> "_Gathers":
        # Many tokens stand in for the padding, as a device adds up one token's gradients in turn.
        spare = np.arange(token_map.slot.size) % token_map.tokens
        slot = np.where(token_map.skipped.ravel(), spare, token_map.slot.ravel())
        return cls(*(upload(one.astype(np.int64), device) for one in (token_map.source, slot)))


def _on_tokens(gathers: dict[tuple, _Gathers], forward: Forward, *args: Any, **kwargs: Any) -> Any:
    states = args[0] if len(args) == 1 and not kwargs else None
    if not isinstance(states, Tensor) or states.ndim != 3 or states.shape[:2] not in gathers:
        return forward(*args, **kwargs)
    own = gathers[states.shape[:2]]
    output = forward(states.flatten(0, 1).index_select(0, own.source.to(states.device))[None])
    if not isinstance(output, Tensor) or output.shape[:2] != (1, len(own.source)):
        raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "a block has no output for each token")
    padded = output.squeeze(0).index_select(0, own.slot.to(output.device))
    return padded.unflatten(0, states.shape[:2])


class Rows:
    def __init__(self, backbone: Backbone, call: Call, packing: Packing) -> None:
        self._backbone = backbone
        self._call = call
        self.token_map, self.segments = tokens_of(call, packing)
        tokens = self.token_map.tokens
        self.shared = int(call.needed.sum()) - tokens
        self.passes = [round(tokens + costs.MIXERS * (call.mask.size - tokens))]

    def run(self, forward: Forward, unpack: Unpack, rows: np.ndarray | None = None) -> Any:
        """The padded call's output. `unpack` may return only some `rows`."""
        call, own = self._call, _Gathers.of(self.token_map, self._call.device)
        # A tensor is known by its shape, so no other may have the same.
        gathers = {} if call.rows in (1, call.width) else {call.mask.shape: own}
        if call.source_width == call.width and SOURCE[1] not in call.per_row:
            gathers = {}
        elif call.source_width == call.width:
            states, mask = (call.per_row[name] for name in SOURCE)
            wider = functional.pad(states, (0, 0, 0, 1)), functional.pad(mask, (0, 1))
            call = replace(call, per_row=call.per_row | dict(zip(SOURCE, wider, strict=True)))
        if call.source_ends is not None and call.rows not in (1, call.source_width):
            real = np.arange(call.source_width) < call.source_ends[:, None]
            gathers[real.shape] = _Gathers.of(map_tokens(real)[0], call.device)
        blocks = list(position_wise(self._backbone.module))
        with self._backbone.recomputing(partial(_packing, blocks, gathers)):
            output = forward(**call.arguments)

        def of_tokens(name: str, padded: Tensor) -> Tensor:
            return unpack(name, padded.index_select(0, own.source.to(padded.device)))

        values = unpacked([output], call.mask.shape, of_tokens)
        if POOLED in output and rows is not None:
            values[POOLED] = output[POOLED][upload(rows, output[POOLED].device)]
        return rebuilt(output, values)


@contextmanager
def _packing(blocks: list[nn.Module], gathers: dict[tuple, _Gathers]) -> Iterator[None]:
    with ExitStack() as stack:
        for block in blocks:
            forward = partial(_on_tokens, gathers, block.forward)
            stack.enter_context(overriding(block, forward=forward))
        yield
