"""Attention that keeps the rows of a packed sequence apart, through Transformers' own interfaces.

Where the backbone builds its mask it gets a `PackedMask`, which travels to each layer as the mask
would. So a layer that checkpointing recomputes later still has the rows of its own forward pass.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...base.overrides import overriding
from ..host import upload
from ..reasons import Reason, Unsupported
from ..token_map import Segments
from .bucketed import BucketedAttention, Pattern, compiled_attention, sdpa
from .varlen import Card, Kernel, VarlenMetadata, choose_kernel, varlen_attention

NAME = "hf_samplers_packed"
MIXER_ROWS = "hf_samplers_rows"  # a keyword for the mixers, which layers hand to attention too
# Where a config keeps the attention's name. Its setter would rename the sub-configs' too.
_NAME_FIELD = "_attn_implementation_internal"
# Options that only the model's own attention function applies.
_EXTRAS = ("softcap", "s_aux", "position_bias")


def attention_name(config: PreTrainedConfig) -> str:
    return vars(config).get(_NAME_FIELD) or "eager"


class PackedBatch:
    """The segments of one flat call, and the attention that the model would have used."""

    def __init__(
        self,
        segments: Segments,
        configs: list[PreTrainedConfig],
        device: torch.device,
        ready_mask: Tensor | None,
    ) -> None:
        self.segments = segments
        self.configs = configs
        self.ready_mask = ready_mask
        self.stock = attention_name(configs[0])
        if self.stock not in ("sdpa", "eager") and "flash" not in self.stock:
            raise Unsupported(Reason.LAYOUT_UNSUPPORTED, f"{self.stock} attention")
        self.card = Card.of(device)
        self.has_gaps = segments.has_gaps
        self.has_earlier_keys = bool(segments.cu_seq_k[-1] > segments.cu_seq_q[-1])
        self.as_tensor = torch.from_numpy(segments.to_array())
        maybe_mark_dynamic(self.as_tensor, 0)  # which saves a compilation
        self._buckets: dict[tuple, BucketedAttention] = {}
        if self.card.flash_version or "flash" in self.stock:
            self.metadata = VarlenMetadata(
                upload(segments.cu_seq_q.astype(np.int32), device),
                upload(segments.cu_seq_k.astype(np.int32), device),
                int(segments.query_counts.max()),
                int(segments.key_counts.max()),
                int(segments.cu_seq_q[-1]),
                upload(segments.key_token.astype(np.int64), device)
                if self.has_earlier_keys
                else None,
            )

    def buckets(self, query: Tensor) -> BucketedAttention:
        key = query[0].numel(), query.device
        if key not in self._buckets:
            self._buckets[key] = BucketedAttention(self.segments, *key)
        return self._buckets[key]

    @contextmanager
    def using(self, name: str = NAME) -> Iterator[None]:
        """Make the backbone's configs name this attention, and lead to this batch."""
        with ExitStack() as stack:
            for config in self.configs:
                stack.enter_context(overriding(config, **{_NAME_FIELD: name, NAME: self}))
            yield


class PackedMask:
    """The model's own mask pattern, window or chunks included, to be applied within each row."""

    def __init__(self, batch: PackedBatch, pattern: Pattern) -> None:
        self.batch = batch
        self.pattern = pattern

    @classmethod
    def from_tensor(cls, batch: PackedBatch, mask: Tensor | None) -> "PackedMask":
        """For a 4-D mask that an outer model has built for the padded batch. None is causal."""
        pattern = Pattern((-1, 0)) if mask is None else Pattern(function=partial(_look_up, mask))
        return cls(batch, pattern)

    def __getitem__(self, parts: Any) -> "PackedMask":
        """A model may slice its mask to the positions that it keeps, which are then all."""
        if not all(one in (slice(None), slice(0, None)) for one in parts):
            raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "it takes a part of its mask")
        return self

    @classmethod
    def requested(cls, config: PreTrainedConfig, **request: Any) -> "PackedMask":
        batch = getattr(config, NAME)
        if batch.ready_mask is not None:
            return cls.from_tensor(batch, batch.ready_mask)
        is_causal = bool(request.get("allow_is_causal_skip"))
        if not is_causal and not request.get("allow_is_bidirectional_skip"):
            raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "it lays its own pattern over the mask")
        if batch.has_earlier_keys and not is_causal:
            raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "its attention isn't causal")
        function, span = request["mask_function"], request.get("local_size")
        if function is causal_mask_function or function is bidirectional_mask_function:
            return cls(batch, Pattern((-1, 0 if is_causal else -1)))
        if span is not None and span != getattr(config, "attention_chunk_size", None):
            return cls(batch, Pattern((span - 1, 0) if is_causal else (span, span)))
        return cls(batch, Pattern(function=partial(_from_first_token, function)))


def _look_up(mask: Tensor, row: Tensor, first: Tensor, query: Tensor, key: Tensor) -> Tensor:
    values = mask.to(row.device)[row.clamp(max=len(mask) - 1), 0, query, key]
    return values == 0 if values.is_floating_point() else values


def _from_first_token(
    function: Callable[..., Tensor], row: Tensor, first: Tensor, query: Tensor, key: Tensor
) -> Tensor:
    """Chunks count from a row's first real token, and the packed sequence has no padding."""
    return function(0, 0, query - first, key - first)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size) and gives (1, tokens, heads, size), as any attention does."""
    if not isinstance(attention_mask, PackedMask) or query.shape[2] != key.shape[2]:
        raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "it builds its own mask")
    options.pop("position_ids", None)
    options.pop(MIXER_ROWS, None)
    states = tuple(state.squeeze(0).transpose(0, 1) for state in (query, key, value))
    output = _attend(module, states, attention_mask, options)
    if len(output) != query.shape[2]:
        # As in SDPA, a token without keys gets zeros.
        output = functional.pad(output, (0, 0, 0, 0, 0, query.shape[2] - len(output)))
    return output.unsqueeze(0), None


def _attend(
    module: nn.Module, states: tuple[Tensor, ...], mask: PackedMask, options: dict[str, Any]
) -> Tensor:
    batch, pattern = mask.batch, mask.pattern
    if "flash" in batch.stock:
        return _flash_attention(module, states, batch, options)
    has_extras = any(options.get(name) is not None for name in _EXTRAS)
    if batch.stock != "sdpa" or has_extras or pattern.function is not None:
        return _padded_back(module, states, mask, options)

    query, _, value = states
    is_autocast = torch.is_autocast_enabled(query.device.type)
    dtype = torch.get_autocast_dtype(query.device.type) if is_autocast else value.dtype
    scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
    # A kernel counts a window in keys, and the model counts it in columns.
    is_band = value.shape[-1] == query.shape[-1] and not (batch.has_gaps and pattern.reach[0] >= 0)
    if choose_kernel(batch.card, dtype, query.shape[-1], dropout, is_band) is not Kernel.PADDED:
        states = batch.metadata.gather(*(state.to(dtype) for state in states))
        return varlen_attention(states, batch.metadata, pattern.reach, scale, dropout)
    if not torch.compiler.is_compiling():
        attention = partial(sdpa, pattern.reach[1] == 0, scale, dropout)
        return batch.buckets(query).attend(states, pattern, attention, is_eager=False)
    seed = torch.randint(2**31, (), device="cpu") if dropout else batch.as_tensor[0]
    states = tuple(state.to(dtype) for state in states)
    return compiled_attention(*states, batch.as_tensor, seed, *pattern.reach, scale, dropout)


@torch.compiler.disable
def _padded_back(
    module: nn.Module, states: tuple[Tensor, ...], mask: PackedMask, options: dict[str, Any]
) -> Tensor:
    """The model's own attention function, with all its options, on each bucket."""
    is_eager = mask.batch.stock == "eager"
    stock = _eager_attention(type(module)) if is_eager else ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attention(*bucket: Any) -> Tensor:
        return stock(module, *bucket, **options)[0]

    return mask.batch.buckets(states[0]).attend(states, mask.pattern, attention, is_eager)


def _eager_attention(kind: type) -> Callable[..., Any]:
    for base in kind.__mro__:
        if found := getattr(sys.modules.get(base.__module__), "eager_attention_forward", None):
            return found
    raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "its eager attention wasn't found")


@torch.compiler.disable
def _flash_attention(
    module: nn.Module, states: tuple[Tensor, ...], batch: PackedBatch, options: dict[str, Any]
) -> Tensor:
    """The flash attention that the model was loaded with, which takes the segments' offsets."""
    metadata, device = batch.metadata, states[0].device  # which a device_map varies by layer
    options = options | {
        "cu_seq_lens_q": metadata.cu_seq_q.to(device),
        "cu_seq_lens_k": metadata.cu_seq_k.to(device),
        "max_length_q": metadata.max_q,
        "max_length_k": metadata.max_k,
    }
    gathered = (state.transpose(0, 1).unsqueeze(0) for state in metadata.gather(*states))
    with batch.using(batch.stock):
        output = ALL_ATTENTION_FUNCTIONS[batch.stock](module, *gathered, None, **options)[0]
    return output.squeeze(0)


def recompute(forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Name our attention again for a layer that checkpointing runs after the backbone returned."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, PackedMask):
            with value.batch.using():
                return forward(*args, **kwargs)
    return forward(*args, **kwargs)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, PackedMask.requested)
