"""The two ways to run a trunk's call with less padding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .anatomy import configured, takes
from .attention import Line
from .calls import Call
from .outputs import Spread, assemble
from .packing import Packing
from .verdict import Unfit

Forward = Callable[..., Any]
_NOISE = "neftune_noise_alpha"


class Trunk:
    """Runs calls of one trunk module in either layout."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._configs = list({id(one.config): one.config for one in configured(module)}.values())
        # NEFTune may be put on an embedding later, and under PEFT on a wrapper around one.
        self._noisy = [
            one for one in module.modules() if isinstance(one, nn.Embedding) or _NOISE in vars(one)
        ]
        self._takes_positions = takes(module, "position_ids")

    def flat(self, forward: Forward, call: Call, spread: Spread) -> Any:
        """The real tokens in one row, with attention kept within each of the rows they were."""
        if call.source_width:
            raise Unfit("the decoder attends to an encoder")
        if not self._takes_positions:
            raise Unfit("the model takes no position ids")
        packing = call.packing
        tokens = {"position_ids": self._positions(call)}
        tokens |= {name: packing.pack(value) for name, value in call.tokens.items()}
        tokens["attention_mask"] = torch.ones_like(tokens["attention_mask"])
        line = Line(packing, self._configs)
        with line.running(), self._noise_scaled(packing.total / packing.width), self._pooling(call):
            output = forward(**call.arguments | {name: one[None] for name, one in tokens.items()})
        if not line.attended:
            raise Unfit("the model doesn't use Transformers' attention interface")
        return assemble(
            [output], [Packing(np.array([packing.total]), packing.total)], packing, spread
        )

    def groups(self, forward: Forward, call: Call, spread: Spread, cuts: list[slice]) -> Any:
        """Rows of like length together, each group padded to its own longest."""
        packing = call.packing
        outputs, parts = [], []
        with self._not_reentrant():
            for cut in cuts:
                # Some models take a single position for a step of generation.
                width = min(max(int(packing.sizes[cut.start]), 2), packing.width)
                group = call.select(packing.order[cut], width, crop_source=True)
                with self._noise_scaled(width / packing.width):
                    outputs.append(forward(**group.arguments))
                parts.append(group.packing)
        return assemble(outputs, parts, packing, spread)

    def _positions(self, call: Call) -> Tensor:
        columns = call.packing.on(call.device, "column")
        table = getattr(getattr(self.module, "embeddings", None), "position_embeddings", None)
        pad = getattr(table, "padding_idx", None)
        if pad is None:
            return columns
        # As RoBERTa does, count the tokens that aren't the padding token, from that token's id.
        if call.main != "input_ids":
            return columns + pad + 1
        counted = call.tokens["input_ids"] != pad
        return call.packing.pack(counted.cumsum(dim=1) * counted + pad)

    @contextmanager
    def _pooling(self, call: Call) -> Iterator[None]:
        """A pooler gets rows again, in the line's order."""
        with ExitStack() as stack:
            pooler = getattr(self.module, "pooler", None)
            if isinstance(pooler, nn.Module):
                rows = Packing(call.packing.sizes, call.packing.width)
                hook = partial(_unpack_first, rows)
                stack.enter_context(pooler.register_forward_pre_hook(hook))
            yield

    @contextmanager
    def _noise_scaled(self, ratio: float) -> Iterator[None]:
        """NEFTune divides its noise by the root of the width, which is `ratio` × the stock one."""
        with ExitStack() as stack:
            for table in self._noisy:
                if alpha := vars(table).get(_NOISE):
                    stack.enter_context(_set(table, _NOISE, alpha * ratio**0.5))
            yield

    @contextmanager
    def _not_reentrant(self) -> Iterator[None]:
        """Reentrant checkpoints give a weight one gradient for each group, which DDP refuses."""
        name = "_gradient_checkpointing_func"
        with ExitStack() as stack:
            for module in self.module.modules() if torch.distributed.is_initialized() else ():
                checkpoint = vars(module).get(name)
                if isinstance(checkpoint, partial) and checkpoint.keywords.get("use_reentrant"):
                    stack.enter_context(
                        _set(module, name, partial(checkpoint, use_reentrant=False))
                    )
            yield


def _unpack_first(rows: Packing, _: nn.Module, args: tuple) -> tuple:
    if not args or args[0].ndim != 3:
        raise Unfit("the pooler sees only the first token")
    return rows.unpack(args[0].squeeze(0)), *args[1:]


@contextmanager
def _set(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    before = vars(module)[name]
    vars(module)[name] = value
    try:
        yield
    finally:
        vars(module)[name] = before
