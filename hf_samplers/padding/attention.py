"""Attention that keeps the rows of a line apart, through Transformers' own interfaces.

Where the trunk builds its mask it gets a `RowMask`, which travels to each layer as the mask would.
So a layer that checkpointing recomputes later still has the rows of its own forward pass.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    bidirectional_mask_function,
    causal_mask_function,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from . import kernels
from .grouping import cheapest_cut
from .packing import Packing
from .verdict import Unfit

NAME = "hf_samplers_rows"
# Where a config keeps the attention's name. Its setter would rename the sub-configs' too.
_FIELD = "_attn_implementation_internal"


def cut_for_attention(sizes: np.ndarray, features: int, device: torch.device) -> list[Packing]:
    """Rows of like length share an attention call.

    On an accelerator a call is dear and so is each new shape. All rows then share one, unless that
    would pad them out of all proportion.
    """
    step, call_cost = (1, 1.5e6) if device.type == "cpu" else (64, 2e9)
    widths = -(-sizes // step) * step
    cuts = cheapest_cut(widths * (widths + 64), call_cost / features)
    return [Packing(sizes[cut], int(widths[cut.start])) for cut in cuts]


class Line:
    """The rows of one flat call, and the attention that the model would have used."""

    def __init__(self, packing: Packing, configs: list[PreTrainedConfig]) -> None:
        self.packing = packing
        self.configs = configs
        self.stock = vars(configs[0])[_FIELD]
        self.attended = False
        self._parts: list[Packing] = []

    def parts(self, features: int, device: torch.device) -> list[Packing]:
        self._parts = self._parts or cut_for_attention(self.packing.sizes, features, device)
        return self._parts

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        before = [vars(config)[_FIELD] for config in self.configs]
        for config in self.configs:
            vars(config)[_FIELD] = name
        try:
            yield
        finally:
            for config, earlier in zip(self.configs, before, strict=True):
                vars(config)[_FIELD] = earlier

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _LINE.set(self)
        try:
            with self.named(NAME):
                yield
        finally:
            _LINE.reset(token)


_LINE: ContextVar[Line] = ContextVar("line")


class RowMask:
    """The model's own mask pattern, window or chunks included, to be applied within each row."""

    def __init__(self, **request: Any) -> None:
        self.line = _LINE.get()
        self.causal = bool(request.get("allow_is_causal_skip"))
        if not self.causal and not request.get("allow_is_bidirectional_skip"):
            raise Unfit("the model lays a pattern of its own over the mask")
        self._request = request
        self._masks: dict[tuple[Packing, torch.device], Any] = {}

    def window(self, sliding: int | None) -> tuple[int, int] | None:
        """The pattern as a reach to the left and right, if it is one."""
        span = self._request.get("local_size")
        plain = self._request["mask_function"] in (
            causal_mask_function,
            bidirectional_mask_function,
        )
        if plain or (span is not None and span >= self.line.packing.sizes[0]):
            return -1, 0 if self.causal else -1
        return (span - 1, 0) if self.causal and span is not None and span == sliding else None

    def of(self, part: Packing, device: torch.device) -> Any:
        """The stock mask for these rows."""
        if (part, device) not in self._masks:
            request = self._request | {"q_length": part.width, "kv_length": part.width}
            request |= {"device": device, "batch_size": 1, "attention_mask": None}
            # A causal token never sees the padding to its right.
            if not self.causal and not part.full:
                request |= {"batch_size": part.rows, "attention_mask": part.on(device, "real")}
                request["allow_is_bidirectional_skip"] = False
            self._masks[part, device] = ALL_MASK_ATTENTION_FUNCTIONS[self.line.stock](**request)
        return self._masks[part, device]


def _eager_attention(kind: type) -> Callable[..., Any]:
    for base in kind.__mro__:
        if found := getattr(sys.modules.get(base.__module__), "eager_attention_forward", None):
            return found
    raise Unfit("the model's eager attention wasn't found")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, total, size) and gives (1, total, heads, size), as any attention does."""
    mask = attention_mask
    if not isinstance(mask, RowMask) or {query.shape[2], key.shape[2]} != {mask.line.packing.total}:
        raise Unfit("the model builds its own mask")
    line = mask.line
    line.attended = True
    options.pop("position_ids", None)
    if line.stock == "eager":
        stock = _eager_attention(type(module))
    else:
        stock = ALL_ATTENTION_FUNCTIONS[line.stock]
    if "flash" in line.stock:
        with line.named(line.stock):
            options |= kernels.flash_options(line.packing, query.device)
            return stock(module, query, key, value, None, **options)[0], None

    states = tuple(state.squeeze(0).transpose(0, 1) for state in (query, key, value))
    window = mask.window(options.get("sliding_window"))
    if line.stock == "sdpa" and window is not None:
        output = kernels.varlen_attention(states, line.packing, window, options)
        if output is not None:
            return output.unsqueeze(0), None

    parts = line.parts(query.shape[1] * query.shape[3], query.device)
    # Slices would each get a gradient as large as the whole line.
    pieces = [state.split([part.total for part in parts]) for state in states]
    outputs = []
    for part, *own in zip(parts, *pieces, strict=True):
        padded = (_as_rows(piece, part) for piece in own)
        output = stock(module, *padded, mask.of(part, query.device), **options)[0]
        outputs.append(part.pack(output))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).unsqueeze(0), None


def _as_rows(piece: Tensor, part: Packing) -> Tensor:
    if not part.full:
        piece = piece.index_select(0, part.on(piece.device, "token"))
    return piece.unflatten(0, (part.rows, part.width)).transpose(1, 2)


def recompute(forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Name our attention again for a layer that checkpointing runs after the trunk returned."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, RowMask):
            with value.line.named(NAME):
                return forward(*args, **kwargs)
    return forward(*args, **kwargs)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, RowMask)
