"""The fastest layout: the distinct tokens in one packed sequence."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..attention.packed_attention import PackedBatch, PackedMask
from ..calls.call import MASK, Call
from ..calls.model_outputs import Unpack, unpacked
from ..host import upload
from ..reasons import Reason, Unsupported
from .packing import Backbone, Forward, Packing, tokens_of


class Flat:
    """The distinct tokens in one packed sequence, with attention kept within each row."""

    def __init__(self, backbone: Backbone, call: Call, packing: Packing) -> None:
        self._backbone = backbone
        self._call = call
        self._packing = packing
        self.token_map, self.segments = tokens_of(call, packing)
        self.passes = [self.token_map.tokens]
        self.shared = int(call.needed.sum()) - self.token_map.tokens

    def run(self, forward: Forward, unpack: Unpack, rows: np.ndarray | None = None) -> Any:
        """The padded call's output. `unpack` may return only some `rows`."""
        backbone, call, tokens = self._backbone, self._call, self.token_map.tokens
        if tokens >= backbone.longest_sequence:
            raise Unsupported(
                Reason.LAYOUT_UNSUPPORTED, "its attention counts the positions itself"
            )
        # Where they are causal, the backbone builds the same, and a kernel can then apply them.
        ready = call.ready_masks if call.looks_ahead else None
        is_one_mask = isinstance(ready, Tensor)
        batch = PackedBatch(
            self.segments, backbone.configs, call.device, ready if is_one_mask else None
        )
        arguments = self._packed_arguments()
        if ready is not None and not is_one_mask:
            arguments[MASK] = tree_map(partial(PackedMask.from_tensor, batch), ready)
        with batch.using(), backbone.noise_scaled(tokens / call.width):
            output = forward(**arguments)
        return backbone.pooled(output, unpacked([output], (1, tokens), unpack))

    def _packed_arguments(self) -> dict[str, Any]:
        call = self._call
        per_token = dict(call.per_token)
        if "position_ids" not in per_token:
            per_token["position_ids"] = self._backbone.default_positions(call, self._packing)
        source = upload(self.token_map.source, call.device)
        packed = {
            name: one.flatten(0, 1).index_select(0, source)[None] for name, one in per_token.items()
        }
        packed[MASK] = torch.ones_like(packed[MASK])
        return call.arguments_with(packed)
