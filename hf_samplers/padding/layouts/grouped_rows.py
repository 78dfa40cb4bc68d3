"""The backbone on padded rows, with only the distinct tokens in its blocks and projections.

Only the mixers, such as attention, convolutions and recurrences, need rows. So this serves any of
them. Where padding would cost the mixers much, rows of like length run in groups.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .. import costs
from ..attention.varlen import Card
from ..calls.call import SOURCE, Call, row_ends
from ..calls.model_outputs import POOLED, Unpack, rebuilt, unpacked
from ..grouping import cheapest_cut
from ..host import upload
from ..token_map import NO_TOKEN, TokenMap
from .blocks import Gathers, OnTokens
from .packing import Backbone, Forward, Packing, tokens_of


@dataclass(frozen=True, eq=False)
class _Group:
    rows: np.ndarray
    width: int
    starts: np.ndarray  # the first column of each row
    token_map: TokenMap  # of its own positions

    @property
    def positions(self) -> np.ndarray:
        """Its rows and columns in the call."""
        return np.stack(np.broadcast_arrays(self.rows[:, None], _columns(self.starts, self.width)))


def _columns(starts: np.ndarray, width: int) -> np.ndarray:
    return starts[:, None] + np.arange(width)


class Rows:
    def __init__(self, backbone: Backbone, call: Call, packing: Packing, cost: float) -> None:
        """Each group costs `cost` tokens more. If that is infinite, the rows stay as they are."""
        self._backbone = backbone
        self._call = call
        self._packing = packing
        first = call.needed.argmax(axis=1)
        spans = row_ends(call.needed) - first if cost < inf else np.full(call.rows, call.width)
        self._order = np.argsort(-spans, kind="stable")
        sizes = spans[self._order]
        # A group without padding gets no mask, and grouped queries then get SDPA's math kernel.
        spare = int(Card.of(call.device).is_accelerator)
        if spare and sizes[0] == call.width:
            sizes[: np.count_nonzero(sizes == call.width) + 1] = call.width
        prefix = (call.needed.sum() - tokens_of(call, packing)[0].tokens) / max(1, call.rows - 1)
        self._groups = []
        for cut in cheapest_cut(sizes * costs.MIXERS, cost + prefix):
            # Some models take a single position for a step of generation.
            width = min(max(int(sizes[cut.start]) + spare, 2), call.width)
            rows = self._order[cut]
            self._groups.append(self._group(rows, width, first[rows].clip(0, call.width - width)))

        self.is_cut = self._groups[-1].width < call.width
        slot, sources, self.passes = np.full(call.mask.shape, NO_TOKEN), list[np.ndarray](), []
        for group in self._groups:
            own, (row, column) = group.token_map, group.positions
            slot[row, column] = np.where(own.skipped, NO_TOKEN, own.slot + sum(map(len, sources)))
            sources.append((row * call.width + column).ravel()[own.source])
            self.passes.append(costs.with_mixers(own.tokens, own.slot.size))
        self.token_map = TokenMap(np.where(call.needed, slot, NO_TOKEN), np.concatenate(sources))
        self.shared = int(call.needed.sum()) - len(np.unique(slot[call.needed]))

    def _group(self, rows: np.ndarray, width: int, starts: np.ndarray) -> _Group:
        whole = _Group(rows, width, starts, TokenMap.identity(len(rows), width))
        own = tokens_of(self._call, self._packing, tuple(whole.positions))[0]
        # One row could be a table of relative positions, and a square could be transposed.
        if len(rows) in (1, width) or own.tokens > (1 - costs.OVERHEAD) * own.slot.size:
            return whole
        # A convolution reads the padding before a token, so one such position is computed too.
        is_before = own.skipped & (np.arange(width) < row_ends(~own.skipped)[:, None])
        firsts = np.flatnonzero(is_before & (is_before.cumsum(axis=1) == 1))
        numbers = own.tokens + is_before.any(axis=1).cumsum() - 1
        slot = np.where(is_before, numbers[:, None], own.slot)
        return replace(whole, token_map=TokenMap(slot, np.append(own.source, firsts)))

    def run(self, forward: Forward, unpack: Unpack, rows: np.ndarray | None = None) -> Any:
        """The padded call's output. `unpack` may return only some `rows`."""
        backbone, call = self._backbone, self._call
        # Cutting padding off the left renumbers the columns.
        renumbers = call.gaps.any() and not self._packing.counts_tokens and backbone.takes_positions
        if renumbers and "position_ids" not in call.per_token:
            positions = {"position_ids": backbone.default_positions(call, self._packing)}
            call = replace(call, per_token=call.per_token | positions)
        with backbone.not_reentrant() if len(self._groups) > 1 else nullcontext():
            outputs = [self._run_group(forward, call, group) for group in self._groups]
        values = unpacked(outputs, (1, self._groups[0].token_map.tokens), unpack)
        if POOLED in outputs[0]:
            places = np.argsort(self._order)[slice(None) if rows is None else rows]
            pooled = torch.cat([output[POOLED] for output in outputs])
            values[POOLED] = pooled[upload(places, pooled.device)]
        return rebuilt(outputs[0], values)

    def _run_group(self, forward: Forward, call: Call, group: _Group) -> Any:
        """Its output, with the values of its tokens as one row."""
        backbone, own, ratio = self._backbone, group.token_map, group.width / call.width
        call = call.select(group.rows, group.width, group.starts).without_source_padding()
        gathers = [_gathers(own, call.device)]
        if call.source_width == call.width and call.source_ends is not None:
            states, mask = (call.per_row[name] for name in SOURCE)
            wider = functional.pad(states, (0, 0, 0, 1)), functional.pad(mask, (0, 1))
            call = replace(call, per_row=call.per_row | dict(zip(SOURCE, wider, strict=True)))
        is_packed = own.tokens < own.slot.size
        if call.source_width:
            ends = call.source_width if call.source_ends is None else call.source_ends[:, None]
            real = np.arange(call.source_width) < np.broadcast_to(ends, (call.rows, 1))
            slot = np.where(real, real.cumsum().reshape(real.shape) - 1, NO_TOKEN)
            gathers.append(_gathers(TokenMap(slot, np.flatnonzero(real)), call.device))
            is_packed |= call.rows > 1 and real.mean() < 1 - costs.OVERHEAD
        is_packed &= call.source_width != call.width
        on_tokens = OnTokens(gathers, backbone.others)
        packing = backbone.on_tokens(on_tokens) if is_packed else nullcontext()
        with packing, backbone.noise_scaled(ratio):
            output = forward(**call.arguments)

        def packed(_: str, values: Tensor) -> Tensor:
            is_done = len(values) == own.tokens  # as a router's logits are, inside a block
            return (values if is_done else values[gathers[0].source.to(values.device)])[None]

        return rebuilt(output, unpacked([output], call.mask.shape, packed, own.tokens))


def _gathers(token_map: TokenMap, device: torch.device) -> Gathers:
    # Many tokens stand in for the padding, as a device adds up one token's gradients in turn.
    spare = np.arange(token_map.slot.size).reshape(token_map.slot.shape) % token_map.tokens
    return Gathers.of(token_map.source, np.where(token_map.skipped, spare, token_map.slot), device)
