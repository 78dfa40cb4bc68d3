"""Attention without a variable-length kernel: segments of like size, padded back in buckets."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...base.internals import enabling
from ...base.rng import fork_rng
from ..grouping import cheapest_cut
from ..host import upload
from ..token_map import Segments
from .varlen import Card

# Takes a bucket's queries, keys and values as (segments, heads, length, size), and its mask.
# Returns (segments, length, heads, size), as the attention functions of Transformers do.
Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Pattern:
    """Which keys a query sees. Without a `function`, those within `reach` to its left and right.

    The function takes the row, the row's first real column, and the query's and the key's columns.
    """

    reach: tuple[int, int] = (-1, -1)  # -1 is no limit
    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None

    def allows(self, row: Tensor, first: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if self.function is not None:
            return self.function(row, first, query, key)
        left, right = (2**30 if side < 0 else side for side in self.reach)
        return (key >= query - left) & (key <= query + right)


@dataclass(frozen=True, eq=False)
class _Bucket:
    """Short segments repeat their last query and their last key."""

    segments: np.ndarray
    queries: np.ndarray  # (segments, most queries): tokens
    keys: np.ndarray  # (segments, most keys): places in the list of all keys
    is_square: bool  # each segment's keys are its queries


def padded_places(offsets: np.ndarray, chosen: np.ndarray, step: int) -> np.ndarray:
    counts = np.diff(offsets)[chosen]
    width = -(-counts.max() // step) * step
    return offsets[chosen, None] + np.minimum(np.arange(width), counts[:, None] - 1)


class BucketedAttention:
    """The segments of one batch, cut for few calls with little padding. All layers share it."""

    def __init__(self, segments: Segments, features: int, device: torch.device) -> None:
        self._segments = segments
        self._device = device
        self._masks: dict[tuple, list[Tensor | None]] = {}
        self._is_accelerator = Card.of(device).is_accelerator
        # On an accelerator each call and each new shape is dear. The cost is in multiply-adds.
        step, call_cost = (64, 2e9) if self._is_accelerator else (1, 1.5e6)
        queries, keys = segments.query_counts, segments.key_counts
        self.buckets = []
        for is_square in (True, False):
            chosen = np.flatnonzero((queries == keys) == is_square)
            chosen = chosen[np.argsort(-keys[chosen], kind="stable")]
            most_queries = np.maximum.accumulate(queries[chosen][::-1])[::-1]
            costs = -(-keys[chosen] // step) * step * (most_queries + 64)
            for cut in cheapest_cut(costs, call_cost / features):
                own = chosen[cut]
                places = padded_places(segments.cu_seq_q, own, step)
                if not is_square:  # the last query comes first: see `_band`
                    places = (segments.cu_seq_q[own] + segments.cu_seq_q[own + 1] - 1)[
                        :, None
                    ] - places
                self.buckets.append(
                    _Bucket(own, places, padded_places(segments.cu_seq_k, own, step), is_square)
                )

        # Long segments that share nothing run where they lie, which saves all gathers.
        each = call_cost / features
        cost = sum(one.keys.size * (one.queries.shape[1] + 64) + each for one in self.buckets)
        is_apart = step == 1 and np.array_equal(segments.key_token, np.arange(queries.sum()))
        self._is_in_place = is_apart and (keys.astype(float) ** 2 + each).sum() < cost
        if self._is_in_place:
            rows = np.split(segments.key_token, segments.cu_seq_q[1:-1])
            self.buckets = [
                _Bucket(np.array([n]), r[None], r[None], True) for n, r in enumerate(rows)
            ]

    @cached_property
    def _indices(self) -> tuple[Tensor, ...]:
        """Gathers for the buckets' queries, for their keys, and back from their outputs."""
        segments = self._segments
        queries = np.concatenate([bucket.queries.ravel() for bucket in self.buckets])
        keys = np.concatenate([bucket.keys.ravel() for bucket in self.buckets])
        indices = queries, segments.key_token[keys], np.unique(queries, return_index=True)[1]
        return tuple(upload(index.astype(np.int64), self._device) for index in indices)

    def attend(
        self, states: tuple[Tensor, ...], pattern: Pattern, attention: Attention, is_eager: bool
    ) -> Tensor:
        """Takes and returns (tokens, heads, size)."""
        query, key, value = states
        # Without a mask, grouped queries would get SDPA's math kernel, whose memory is quadratic.
        is_needed = is_eager or (self._is_accelerator and query.shape[1] != key.shape[1])
        hidden = torch.finfo(query.dtype).min if is_eager else -torch.inf
        options = pattern, is_needed, query.dtype, hidden
        if options not in self._masks:
            self._masks[options] = [self._mask(bucket, *options) for bucket in self.buckets]
        query_index, key_index, output_index = [None] * 3 if self._is_in_place else self._indices
        inputs = zip(
            _split(query, query_index, [bucket.queries for bucket in self.buckets]),
            _split(key, key_index, [bucket.keys for bucket in self.buckets]),
            _split(value, key_index, [bucket.keys for bucket in self.buckets]),
            self._masks[options],
            strict=True,
        )
        outputs = [attention(*bucket).flatten(0, 1) for bucket in inputs]
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return joined if output_index is None else joined.index_select(0, output_index)

    def _mask(
        self, bucket: _Bucket, pattern: Pattern, is_needed: bool, dtype: torch.dtype, hidden: float
    ) -> Tensor | None:
        segments, counts = self._segments, self._segments.key_counts[bucket.segments]
        is_plain = bucket.is_square and pattern.function is None and pattern.reach[0] < 0
        # A causal query never sees the padding to its right.
        hides_padding = pattern.reach[1] == 0 or counts.min() == bucket.keys.shape[1]
        if is_plain and hides_padding and not is_needed:
            return None
        send = partial(upload, device=self._device)
        is_band = pattern.function is None and (pattern.reach[0] < 0 or not segments.has_gaps)
        if is_band and pattern.reach[1] == 0 and not bucket.is_square:
            band = _band(bucket, send(counts), pattern.reach[0], dtype)
            return band.contiguous() if self._is_accelerator else band  # whose kernels align rows
        keys = send(segments.key_column[bucket.keys])[:, None, :]
        allowed = send(np.arange(bucket.keys.shape[1]) < counts[:, None])[:, None, :]
        if pattern != Pattern():
            rows = send(segments.row[bucket.segments])[:, None, None]
            queries = send(segments.query_column[bucket.queries])[:, :, None]
            allowed = allowed & pattern.allows(rows, keys[..., :1], queries, keys)
        mask = torch.zeros(allowed.shape, dtype=dtype, device=self._device)
        return mask.masked_fill_(~allowed, hidden)[:, None].expand(
            -1, 1, bucket.queries.shape[1], -1
        )


def _band(bucket: _Bucket, counts: Tensor, left: int, dtype: torch.dtype) -> Tensor:
    """A causal mask for queries that run backwards, whose rows are one row moved along.

    So it takes the memory of that row, where a long shared prefix would need queries × keys.
    """
    queries, keys = bucket.queries.shape[1], bucket.keys.shape[1]
    back = counts[:, None] - 1 - torch.arange(queries + keys, device=counts.device)
    is_hidden = (back < 0) | (back > left) if left >= 0 else back < 0
    row = is_hidden.to(dtype) * torch.finfo(dtype).min  # finite, since a repeat may see no key
    return row.unfold(1, keys, 1)[:, None, :queries]


def _split(states: Tensor, index: Tensor | None, places: list[np.ndarray]) -> list[Tensor]:
    """One gather for all buckets, since each would otherwise get a gradient for every token."""
    sizes = [own.size for own in places]
    if index is None and len(states) > sum(sizes):  # the tokens after them attend to nothing
        states = states[: sum(sizes)]
    parts = (states if index is None else states.index_select(0, index)).split(sizes)
    return [
        part.unflatten(0, own.shape).transpose(1, 2)
        for part, own in zip(parts, places, strict=True)
    ]


def sdpa(is_causal: bool, scale: float | None, dropout: float, *bucket: Any) -> Tensor:
    """torch's attention on one bucket."""
    query, key, value, mask = bucket
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and Card.of(query.device).is_accelerator:  # or its math kernel would run
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    options: Any = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    return functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal and mask is None, **options
    ).transpose(1, 2)


# A compiler sees one operation, so its graph doesn't depend on the number or shapes of the buckets.
_ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)  # they plan there, which a CUDA graph wouldn't repeat


@lru_cache(maxsize=2)
def _buckets_of(segments: bytes, features: int, device: torch.device) -> BucketedAttention:
    return BucketedAttention(
        Segments.from_array(np.frombuffer(segments, np.int64)), features, device
    )


def _sdpa_in_buckets(
    states: tuple[Tensor, ...], segments: Tensor, seed: Tensor, options: tuple
) -> Tensor:
    left, right, scale, dropout = options

    query = states[0]
    buckets = _buckets_of(segments.numpy().tobytes(), query[0].numel(), query.device)
    with fork_rng(int(seed), query.device) if dropout else nullcontext():
        attention = partial(sdpa, right == 0, scale, dropout)
        output = buckets.attend(states, Pattern((left, right)), attention, is_eager=False)
    return functional.pad(output, (0, 0, 0, 0, 0, len(query) - len(output)))


@torch.library.custom_op("hf_samplers::attention", mutates_args=(), tags=_ON_THE_HOST)
def compiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Tensor,
    seed: Tensor,
    left: int,
    right: int,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """SDPA within the segments, which are a host tensor from `Segments.to_array`."""
    return _sdpa_in_buckets((query, key, value), segments, seed, (left, right, scale, dropout))


@torch.library.custom_op("hf_samplers::attention_backward", mutates_args=(), tags=_ON_THE_HOST)
def _backward_op(
    gradient: Tensor,
    saved: list[Tensor],
    left: int,
    right: int,
    scale: float | None,
    dropout: float,
) -> list[Tensor]:
    """Runs the forward pass again, since an operation can't keep a graph."""
    *states, segments, seed = saved
    with enabling("AutogradFunctionality"), enabling("ADInplaceOrView"):
        leaves = tuple(one.detach().requires_grad_() for one in states)
        with torch.enable_grad():
            output = _sdpa_in_buckets(leaves, segments, seed, (left, right, scale, dropout))
        return [one.contiguous() for one in torch.autograd.grad(output, leaves, gradient)]


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    return *_backward_op(gradient, list(ctx.saved_tensors), *ctx.options), *[None] * 6


compiled_attention.register_fake(
    lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2])
)
compiled_attention.register_autograd(_backward, setup_context=_save)
_backward_op.register_fake(lambda _, saved, *rest: [one.new_empty(one.shape) for one in saved[:3]])
