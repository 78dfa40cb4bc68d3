"""Give the modules that treat each position alone only the distinct tokens of padded rows."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_map_only

from ...base.dry_runs.snapshot import is_linear
from ...base.internals import version_of
from ...base.overrides import overriding
from ...base.ranks import in_process_group
from ..host import upload
from ..reasons import Reason, Unsupported

_MIXING = (nn.Conv1d, nn.Conv2d, nn.RNNBase, nn.MultiheadAttention, nn.Embedding)


def position_wise(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts that look as if they treat each position alone. The checks judge that."""
    for child in module.children():
        is_block = _takes_one_argument(type(child).forward) and _matrices(child) > 1
        mixes = is_block and any(isinstance(one, _MIXING) for one in child.modules())
        if is_linear(child) or (is_block and not mixes):
            yield child
        else:
            yield from position_wise(child)


@cache
def _takes_one_argument(forward: Any) -> bool:
    kinds = [one.kind for one in inspect.signature(forward).parameters.values()]
    return kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD] * 2


def _matrices(module: nn.Module) -> int:
    if is_linear(module):
        return 1
    shapes = (getattr(one, "ds_shape", one.shape) for one in module.parameters(recurse=False))
    return sum(len(shape) > 1 for shape in shapes) + sum(map(_matrices, module.children()))


def _taken(values: Tensor, index: Tensor) -> Tensor:
    """A checkpoint must not see the index saved, or it would recompute its layer at another moment.

    Sharded ranks would then gather their weights in different orders, if only one has padding.
    """
    hides = not torch.compiler.is_compiling() and in_process_group()
    with saved_tensors_hooks(Tensor.detach, Tensor.detach) if hides else nullcontext():
        return values.index_select(0, index.to(values.device))


@dataclass(frozen=True)
class Gathers:
    """From (rows, width, ...) to (1, tokens, ...), and back."""

    source: Tensor
    slot: Tensor  # (rows, width)

    @classmethod
    def of(cls, source: np.ndarray, slot: np.ndarray, device: torch.device) -> "Gathers":
        return cls(*(upload(one.astype(np.int64), device) for one in (source, slot)))

    def packed(self, padded: Tensor) -> Tensor:
        return _taken(padded.flatten(0, 1), self.source)[None]

    def padded(self, packed: Tensor) -> Tensor:
        return _taken(packed.squeeze(0), self.slot.flatten()).unflatten(0, self.slot.shape)


class OnTokens:
    """A block's input is known by its shape, so each of the `gathers` must have its own.

    `others` collects the blocks that have had another shape. Theirs could match only by chance.
    """

    def __init__(self, gathers: Sequence[Gathers], others: set[nn.Module]) -> None:
        self._gathers = gathers
        self._others = others
        self._is_on = False
        self._known: dict[str, tuple[Tensor, int, Tensor]] = {}

    @contextmanager
    def using(self, blocks: Iterable[nn.Module]) -> Iterator[None]:
        """A checkpointed layer enters it anew, so that it runs alike when it is recomputed."""
        with ExitStack() as stack:
            for block in () if self._is_on else blocks:
                forward = partial(self._run, block, block.forward)
                stack.enter_context(overriding(block, forward=forward))
            with overriding(self, _is_on=True, _known={}):
                yield

    def packed(self, own: Gathers, padded: Tensor) -> Tensor:
        """Projections often have one input, whose copy the backward pass should keep only once."""
        if torch.compiler.is_compiling() or padded.is_inference():
            return own.packed(padded)
        for known, version, packed in self._known.values():
            if known is padded and version == version_of(padded):
                return packed
        self._known["input"] = padded, version_of(padded), own.packed(padded)
        return self._known["input"][2]

    def padded(self, own: Gathers, packed: Tensor, role: str = "output") -> Tensor:
        padded = own.padded(packed)
        if not torch.compiler.is_compiling():
            self._known[role] = padded, version_of(padded), packed
        return padded

    def _run(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        states = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(states, Tensor) and block not in self._others:
            for own in self._gathers:
                if states.ndim == 3 and states.shape[:2] == own.slot.shape:
                    output = forward(self.packed(own, states))
                    return tree_map_only(Tensor, partial(self._padded_output, own), output)
            own = self._gathers[0]
            if states.ndim == 2 and len(states) == own.slot.numel():
                output = forward(_taken(states, own.source))
                return tree_map_only(Tensor, partial(self._padded_output, own), output)
            if states.ndim == 3 and states.shape[1::-1] == own.slot.shape:  # positions come first
                output = forward(own.packed(states.transpose(0, 1)))
                return self._padded_output(own, output).transpose(0, 1).contiguous()
            self._others.add(block)
        return forward(*args, **kwargs)

    def _padded_output(self, own: Gathers, output: Tensor) -> Tensor:
        if output.ndim > 2 and output.shape[:2] == (1, len(own.source)):
            return self.padded(own, output)
        if output.ndim == 2 and len(output) == len(own.source):
            return own.padded(output[None]).flatten(0, 1)
        raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "a block has no output for each token")
