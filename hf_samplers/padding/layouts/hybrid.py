"""A hybrid's distinct tokens in one packed sequence, with rows again only inside its mixers.

The rows travel to each mixer as a keyword. So a layer that checkpointing recomputes later still has
those of its own forward pass.
"""

from functools import cached_property, partial
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from .. import costs
from ..attention.bucketed import padded_places
from ..attention.packed_attention import MIXER_ROWS, PackedMask
from ..calls.call import Call
from ..calls.model_outputs import Unpack
from ..calls.patches import by_name
from ..grouping import cheapest_cut
from ..host import upload
from ..reasons import Reason, Unsupported
from .blocks import Gathers, OnTokens, position_wise
from .flat import Flat
from .packing import JOINED, Backbone, Forward, Packing


class Hybrid(Flat):
    def __init__(self, backbone: Backbone, call: Call, packing: Packing, cost: float) -> None:
        """Each group of rows costs `cost` tokens more."""
        super().__init__(backbone, call, packing)
        segments = self.segments
        if packing.way == JOINED:
            self._groups = [segments.key_token[None]]
        else:
            order = np.argsort(-segments.key_counts, kind="stable")
            prefix = self.shared / max(1, call.rows - 1)
            cuts = cheapest_cut(segments.key_counts[order] * costs.MIXERS, cost + prefix)
            places = (padded_places(segments.cu_seq_k, order[cut], 1) for cut in cuts)
            self._groups = [segments.key_token[one] for one in places]
        self.passes = [costs.with_mixers(self.token_map.tokens, sum(map(np.size, self._groups)))]
        # Room is counted in distinct tokens, so a pass for several batches keeps only those.
        modules = backbone.module.modules()
        is_kept = any(one.training and vars(one).get("gradient_checkpointing") for one in modules)
        self._recomputes = bool(call.sizes and self.shared) and cost < inf and not is_kept

    def run(self, forward: Forward, unpack: Unpack, rows: np.ndarray | None = None) -> Any:
        """The padded call's output. `unpack` may return only some `rows`."""
        device, counts, keywords = self._call.device, self.segments.key_counts, {}
        if self._packing.way == JOINED:
            numbers = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
            offsets = upload(self.segments.cu_seq_k.astype(np.int32), device)
            keywords = {"seq_idx": upload(numbers[None], device), "cu_seq_lens_q": offsets}
        recomputes = self._recomputes and torch.is_grad_enabled()
        own = MixerRows(self._groups, device, keywords, recomputes, self._backbone.others)
        output = super().run(partial(forward, **{MIXER_ROWS: own}), unpack, rows)
        if len(own.served) < len(self._backbone.mixers):
            raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "its layers hand no keywords to a mixer")
        return output


class MixerRows:
    """`groups` have the token at each of their positions. Short rows repeat their last one."""

    def __init__(
        self,
        groups: list[np.ndarray],
        device: torch.device,
        keywords: dict[str, Tensor],
        recomputes: bool,
        others: set[nn.Module],
    ) -> None:
        self.served: set[nn.Module] = set()
        self._groups = groups
        self._device = device
        self._keywords = keywords
        self._recomputes = recomputes
        self._others = others

    @cached_property
    def _indices(self) -> tuple[list[tuple[Tensor, Gathers]], Tensor]:
        """Each group's tokens and gathers, and the gather from all their outputs."""
        found = [np.unique(one, return_index=True, return_inverse=True) for one in self._groups]
        send = partial(upload, device=self._device)
        groups = [
            (send(own.astype(np.int64)), Gathers.of(source, slot.reshape(one.shape), self._device))
            for one, (own, source, slot) in zip(self._groups, found, strict=True)
        ]
        return groups, send(np.unique(np.concatenate([own[0] for own in found]), True)[1])

    def run(self, mixer: nn.Module, forward: Forward, arguments: dict[str, Any]) -> Tensor:
        self.served.add(mixer)
        # Nobody gets the cache of a packed pass, and it would lead from one group to the next.
        arguments = {
            name: None if isinstance(value, Cache | PackedMask) else value
            for name, value in arguments.items()
        }
        states, (groups, back) = arguments.pop("hidden_states"), self._indices
        run = partial(self._run_group, mixer, forward, arguments | self._keywords)
        if self._recomputes:
            run = partial(checkpoint, run, use_reentrant=False)
        outputs = [run(states, *group) for group in groups]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)[:, back]
        # Padding that a label reads comes last, and gets from a mixer what masked input does.
        lacking = states.shape[1] - output.shape[1]
        return functional.pad(output, (0, 0, 0, lacking)) if lacking else output

    def _run_group(
        self,
        mixer: nn.Module,
        forward: Forward,
        arguments: dict[str, Any],
        states: Tensor,
        tokens: Tensor,
        gathers: Gathers,
    ) -> Tensor:
        count, tokens = states.shape[1], tokens.to(states.device)
        if count == len(tokens) == gathers.slot.shape[1] == gathers.slot.numel():
            return forward(hidden_states=states, **arguments)
        arguments = arguments | {
            name: gathers.padded(value[:, tokens])
            for name, value in arguments.items()
            if isinstance(value, Tensor) and value.shape[:2] == (1, count) and name != "seq_idx"
        }
        on_tokens = OnTokens([gathers], self._others)
        with on_tokens.using(position_wise(mixer)):
            packed = states if len(tokens) == count else states.index_select(1, tokens)
            rows = on_tokens.padded(gathers, packed, role="input")
            return on_tokens.packed(gathers, forward(hidden_states=rows, **arguments))


def mix(mixer: nn.Module, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """Handles a mixer's call that has the keyword."""
    arguments = by_name(forward, args, kwargs)
    return arguments.pop(MIXER_ROWS).run(mixer, forward, arguments)
