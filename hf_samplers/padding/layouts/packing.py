"""The ways to lay out a call, and what each of them needs to know of a backbone."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ...base.overrides import overriding
from ..calls.call import Call, columns_of
from ..calls.model_outputs import LAST, POOLED, Unpack, rebuilt
from ..host import upload
from ..introspection import has_config, mixers_of, takes
from ..token_map import Segments, TokenMap, map_tokens
from .blocks import OnTokens, position_wise

Forward = Callable[..., Any]
_NOISE = "neftune_noise_alpha"
# From the fastest down. Users know the last three as the layout "groups".
WAYS = FLAT, JOINED, _, ROWS = "flat", "in joined mixers", "in padded mixers", "on rows"


@dataclass(frozen=True)
class Packing:
    """How to lay a call out."""

    way: str
    # Some models number a row's real tokens, and most number its columns. A check finds out.
    counts_tokens: bool = False
    shares_prefixes: bool = False

    @property
    def layout(self) -> str:
        return "flat" if self.way == FLAT else "groups"


class Backbone:
    """A backbone module, with what the layouts need to know of it."""

    def __init__(self, module: Any, is_causal: bool) -> None:
        self.module = module
        self.is_causal = is_causal
        configs = [one.config for one in module.modules() if has_config(one)]
        self.configs = list({id(config): config for config in configs}.values())
        self.takes_positions = takes(module, "position_ids")
        self.mixers = mixers_of(module)
        is_packable = self.takes_positions and not self.mixers
        self.may_be_flat = is_packable and module.is_backend_compatible()
        self.others: set[nn.Module] = set()  # see `OnTokens`
        # From this position on, Llama 4 scales its queries, by too little for a check in bfloat16.
        scaling = (one for one in module.modules() if vars(one).get("attn_temperature_tuning"))
        self.longest_sequence = min((vars(one)["floor_scale"] for one in scaling), default=inf)
        # These choose their frequencies by the width of the call.
        kinds = str([vars(one).get("rope_type") for one in module.modules()])
        self.heeds_width = "dynamic" in kinds or "longrope" in kinds
        # A table of positions has an end, which a check must not go beyond.
        tables = (name for name, one in module.named_modules() if isinstance(one, nn.Embedding))
        is_rotary = any("rope_type" in vars(one) for one in module.modules())
        self.takes_any_width = is_rotary and not self.heeds_width and "pos" not in str(list(tables))
        # NEFTune may be put on an embedding later, and under PEFT on a wrapper around one.
        self._noisy = [
            one for one in module.modules() if isinstance(one, nn.Embedding) or _NOISE in vars(one)
        ]

    def obstacle(self, way: str, call: Call, gaps: str) -> str:
        """Why a check needn't even try it."""
        obstacles = {
            "its decoder attends to an encoder": call.source_width,
            # In a new model, half precision can round that leak away before a check sees it.
            "a convolution would run across the rows": self.mixers and way == FLAT,
            "it takes no position ids": not self.takes_positions,
            "it has no convolution": way != FLAT and not self.mixers,
            "a convolution reads padding": way != FLAT and ("holes" in gaps or not self.is_causal),
            "no kernel takes joined rows": way == JOINED and "causal_conv1d" not in sys.modules,
        }
        return next((words for words, holds in obstacles.items() if holds and way != ROWS), "")

    def pooled(self, output: Any, values: dict[str, Any]) -> Any:
        """The output with these values. Its pooler has seen the packed sequence as one row."""
        if POOLED in output:
            values[POOLED] = self.module.pooler(values[LAST])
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
    def _checkpoints(self, change: Callable[[nn.Module, partial], Any]) -> Iterator[None]:
        """Changes the functions through which Transformers and FSDP checkpoint a layer."""
        with ExitStack() as stack:
            for module in self.module.modules():
                for name, function in list(vars(module).items()):
                    if type(function) is partial and "checkpoint" in name:
                        stack.enter_context(overriding(module, **{name: change(module, function)}))
            yield

    def not_reentrant(self) -> AbstractContextManager:
        """Reentrant checkpoints give a weight a gradient for each pass, which DDP refuses."""
        return self._checkpoints(
            lambda _, one: (
                partial(one, use_reentrant=False) if one.keywords.get("use_reentrant") else one
            )
        )

    @contextmanager
    def on_tokens(self, packer: OnTokens) -> Iterator[None]:
        """Uses it now, and again wherever a checkpoint runs a layer a second time."""
        blocks = set(position_wise(self.module))

        def within(owner: nn.Module, layer: Forward, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return layer(*args, **kwargs)
            with packer.using(filter(blocks.__contains__, owner.modules())):
                return layer(*args, **kwargs)

        def checkpoint(
            owner: nn.Module, inner: Forward, layer: Any, /, *args: Any, **more: Any
        ) -> Any:
            return inner(partial(within, owner, layer), *args, **more)

        with packer.using(blocks), self._checkpoints(partial(partial, checkpoint)):
            yield


def _positions(call: Call, packing: Packing) -> np.ndarray:
    if packing.counts_tokens:
        return (call.mask.cumsum(axis=1) * call.mask - 1).clip(0)
    return np.broadcast_to(np.arange(call.width), call.mask.shape)


def tokens_of(call: Call, packing: Packing, places: Any = ...) -> tuple[TokenMap, Segments]:
    """Of the call, or of some rows and columns of it."""
    inputs = []
    if packing.shares_prefixes:
        inputs = columns_of(call.on_host)
        if inputs and call.gaps.any() and "position_ids" not in call.on_host:
            inputs.append(_positions(call, packing))
    return map_tokens(call.mask[places], call.scored[places], [one[places] for one in inputs])


class Layout(Protocol):
    token_map: TokenMap
    passes: list[int]  # what each costs, in tokens
    shared: int  # real tokens that another row's stand for

    def run(self, forward: Forward, unpack: Unpack, rows: np.ndarray | None = None) -> Any:
        """The padded call's output. `unpack` may return only some `rows`."""
