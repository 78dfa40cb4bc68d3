"""Ways to run a backbone's call with less padding: `Flat` and `Groups`. `Rows` is the third."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..base.overrides import overriding
from .attention import PackedBatch, PackedMask
from .calls import MASK, Call, row_ends
from .grouping import cheapest_cut
from .host import upload
from .introspection import has_config, takes
from .kernels import Card
from .outputs import LAST, POOLED, Unpack, rebuilt, unpacked
from .reasons import Reason, Unsupported
from .token_map import NO_TOKEN, Segments, TokenMap, map_tokens

Forward = Callable[..., Any]
_NOISE = "neftune_noise_alpha"


@dataclass(frozen=True)
class Packing:
    """How to lay a call out."""

    layout: str
    # Some models number a row's real tokens, and most number its columns. A check finds out.
    counts_tokens: bool = False
    shares_prefixes: bool = False
    keeps_rows: bool = False  # in one pass, where groups would need several


class Backbone:
    """A backbone module, with what both layouts need to know of it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        configs = [one.config for one in module.modules() if has_config(one)]
        self.configs = list({id(config): config for config in configs}.values())
        self.takes_positions = takes(module, "position_ids")
        # In a new model, half precision can round its leak away before a check sees it.
        self.has_convolution = any(
            isinstance(one, nn.Conv1d) and one.kernel_size != (1,) for one in module.modules()
        )
        # From this position on, Llama 4 scales its queries, by too little for a check in bfloat16.
        scaling = (one for one in module.modules() if vars(one).get("attn_temperature_tuning"))
        self.longest_sequence = min((vars(one)["floor_scale"] for one in scaling), default=inf)
        # These choose their frequencies by the width of the call.
        kinds = str([vars(one).get("rope_type") for one in module.modules()])
        self.heeds_width = "dynamic" in kinds or "longrope" in kinds
        # NEFTune may be put on an embedding later, and under PEFT on a wrapper around one.
        self._noisy = [
            one for one in module.modules() if isinstance(one, nn.Embedding) or _NOISE in vars(one)
        ]

    def pooled(self, output: Any, values: dict[str, Any]) -> Any:
        """The output with these values. Its pooler has seen the packed sequence as one row."""
        if POOLED in output:
            values[POOLED] = self.module.pooler(values[LAST])  # type: ignore[operator]
        return rebuilt(output, values)

    def default_positions(self, call: Call, packing: Packing) -> Tensor:
        """(rows, width): the position ids that the model would give the padded batch."""
        table = getattr(getattr(self.module, "embeddings", None), "position_embeddings", None)
        pad = getattr(table, "padding_idx", None)
        if pad is not None and call.main == "input_ids":
            # As RoBERTa does, count the tokens that aren't the padding token, from that token's id.
            counted = call.per_token["input_ids"] != pad
            return counted.cumsum(dim=1) * counted + pad
        return upload(_positions(call, packing) + (0 if pad is None else pad + 1), call.device)

    @contextmanager
    def noise_scaled(self, ratio: float) -> Iterator[None]:
        """NEFTune divides its noise by the root of the width, which is `ratio` × the stock one."""
        with ExitStack() as stack:
            for table in self._noisy:
                if alpha := vars(table).get(_NOISE):
                    stack.enter_context(overriding(table, **{_NOISE: alpha * ratio**0.5}))
            yield

    @contextmanager
    def _checkpoints(self, change: Callable[[partial], Any]) -> Iterator[None]:
        """Changes the functions through which Transformers and FSDP checkpoint a layer."""
        with ExitStack() as stack:
            for module in self.module.modules():
                for name, function in list(vars(module).items()):
                    if type(function) is partial and "checkpoint" in name:
                        stack.enter_context(overriding(module, **{name: change(function)}))
            yield

    def not_reentrant(self) -> AbstractContextManager:
        """Reentrant checkpoints give a weight a gradient for each pass, which DDP refuses."""
        return self._checkpoints(
            lambda one: (
                partial(one, use_reentrant=False) if one.keywords.get("use_reentrant") else one
            )
        )

    @contextmanager
    def recomputing(self, context: Callable[[], AbstractContextManager]) -> Iterator[None]:
        """Enters `context` now, and again wherever a checkpoint runs a layer a second time."""
        is_open = True

        def within(layer: Forward, *args: Any, **kwargs: Any) -> Any:
            with nullcontext() if is_open else context():
                return layer(*args, **kwargs)

        def checkpoint(inner: Forward, layer: Forward, *args: Any, **kwargs: Any) -> Any:
            return inner(partial(within, layer), *args, **kwargs)

        with context(), self._checkpoints(lambda one: partial(checkpoint, one)):
            yield
        is_open = False


def _positions(call: Call, packing: Packing) -> np.ndarray:
    if packing.counts_tokens:
        return (call.mask.cumsum(axis=1) * call.mask - 1).clip(0)
    return np.broadcast_to(np.arange(call.width), call.mask.shape)


def tokens_of(call: Call, packing: Packing) -> tuple[TokenMap, Segments]:
    inputs = []
    if packing.shares_prefixes:
        inputs = [part for values in call.on_host.values() for part in _columns(values)]
        if inputs and call.gaps.any() and "position_ids" not in call.on_host:
            inputs.append(_positions(call, packing))
    return map_tokens(call.mask, call.scored, inputs)


class Layout(Protocol):
    token_map: TokenMap
    passes: list[int]  # what each costs, in tokens
    shared: int  # real tokens that another row's stand for

    def run(self, forward: Forward, unpack: Unpack, rows: np.ndarray | None = None) -> Any:
        """The padded call's output. `unpack` may return only some `rows`."""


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
        if call.source_width:
            raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "its decoder attends to an encoder")
        if not backbone.takes_positions:
            raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "it takes no position ids")
        if backbone.has_convolution:
            raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "a convolution would run across the rows")
        if tokens >= backbone.longest_sequence:
            raise Unsupported(
                Reason.LAYOUT_UNSUPPORTED, "its attention counts the positions itself"
            )
        ready = call.ready_masks
        is_one_mask = isinstance(ready, Tensor)
        batch = PackedBatch(
            self.segments, backbone.configs, call.device, ready if is_one_mask else None
        )
        arguments = self._packed_arguments()
        if ready is not None and not is_one_mask:
            arguments[MASK] = tree_map_only(Tensor, partial(PackedMask.from_tensor, batch), ready)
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


def _columns(values: np.ndarray) -> list[np.ndarray]:
    """Position ids of several axes are one input for each axis."""
    return list(np.moveaxis(values.reshape(*values.shape[:2], -1), -1, 0))


class Groups:
    """Rows of like length together, each group padded to its own longest row."""

    shared = 0

    def __init__(self, backbone: Backbone, call: Call, packing: Packing, cost: float) -> None:
        """Each group costs `cost` tokens more."""
        self._backbone = backbone
        self._call = call
        self._packing = packing
        first = call.needed.argmax(axis=1)
        spans = row_ends(call.needed) - first
        self._order = np.argsort(-spans, kind="stable")
        sizes = spans[self._order]
        # A group without padding gets no mask, and grouped queries then get SDPA's math kernel.
        spare = int(Card.of(call.device).is_accelerator)
        if spare and sizes[0] == call.width:
            sizes[: np.count_nonzero(sizes == call.width) + 1] = call.width
        self._groups = []
        for cut in cheapest_cut(sizes, cost):
            # Some models take a single position for a step of generation.
            width = min(max(int(sizes[cut.start]) + spare, 2), call.width)
            rows = self._order[cut]
            self._groups.append((rows, width, np.minimum(first[rows], call.width - width)))
        parts = [
            ((rows * call.width + starts)[:, None] + np.arange(width)).ravel()
            for rows, width, starts in self._groups
        ]
        source = np.concatenate(parts)
        slot = np.empty(call.mask.size, np.int64)
        slot[source] = np.arange(len(source))
        self.token_map = TokenMap(
            np.where(call.needed, slot.reshape(call.mask.shape), NO_TOKEN), source
        )
        self.passes = [len(part) for part in parts]

    def run(self, forward: Forward, unpack: Unpack, rows: np.ndarray | None = None) -> Any:
        """The padded call's output. `unpack` may return only some `rows`."""
        backbone, call = self._backbone, self._call
        # Cutting padding off the left renumbers the columns.
        renumbers = call.gaps.any() and not self._packing.counts_tokens and backbone.takes_positions
        if renumbers and "position_ids" not in call.per_token:
            positions = {"position_ids": backbone.default_positions(call, self._packing)}
            call = replace(call, per_token=call.per_token | positions)
        outputs = []
        with backbone.not_reentrant():
            for group in self._groups:
                with backbone.noise_scaled(group[1] / call.width):
                    outputs.append(
                        forward(**call.select(*group).without_source_padding().arguments)
                    )
        first_rows, first_width, _ = self._groups[0]
        values = unpacked(outputs, (len(first_rows), first_width), unpack)
        if POOLED in outputs[0]:
            places = np.argsort(self._order)[slice(None) if rows is None else rows]
            pooled = torch.cat([output[POOLED] for output in outputs])
            values[POOLED] = pooled[upload(places, pooled.device)]
        return rebuilt(outputs[0], values)
