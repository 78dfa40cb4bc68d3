"""One pass of a backbone for several batches of a step, which then get their parts in turn.

It is a cache: a call that isn't the expected one runs alone. Each part keeps its gradient, and the
backward pass of the last batch carries them all into the backbone.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base import internals
from ...base.overrides import overriding
from ...base.ranks import Ranks
from ...batch import pad_and_join
from ..calls.call import FOR_THE_LOSS, MASK, Call, Outer
from ..calls.reading import read_call, scored_padding, without_cache
from ..host import HostCopies, upload
from ..outputs.origins import Frozen
from ..reasons import Reason, Unsupported
from ..token_map import NO_TOKEN, TokenMap

Tokens = dict[str, np.ndarray]  # a call's inputs for each position, by name
TAKES_A_GRADIENT = Unsupported(Reason.SEES_EACH_BATCH, "your loss takes a gradient itself")


def joined(calls: Sequence[Tokens]) -> Tokens:
    """Padded on the right, so that each token keeps its column."""
    parts = {name: [torch.from_numpy(one[name]) for one in calls] for name in calls[0]}
    return {name: pad_and_join(own, 0).numpy() for name, own in parts.items()}


def _rows_of(call: Tokens) -> list[np.ndarray]:
    """For each real position of each row, all that decides what it computes."""
    columns = np.broadcast_to(np.arange(call[MASK].shape[1]), call[MASK].shape)
    inputs = np.stack([columns, *(call[name] for name in sorted(call))], axis=-1)
    return [row[mask != 0] for row, mask in zip(inputs, call[MASK], strict=True)]


def _distinct(rows: list[np.ndarray]) -> int:
    total = sum(map(len, rows))
    for one, other in pairwise(sorted(rows, key=np.ndarray.tobytes)):
        differs = (one[: len(other)] != other[: len(one)]).any(axis=1)
        total -= int(differs.argmax()) if differs.any() else len(differs)
    return total


def tokens_in(calls: Sequence[Tokens], shares: bool) -> int:
    """What one pass for these calls computes."""
    if not shares:
        return sum(int(one[MASK].sum()) for one in calls)
    return _distinct([row for call in calls for row in _rows_of(call)])


def fitting(calls: Sequence[Tokens], shares: bool, room: float) -> int:
    """How many of the first calls one pass has room for."""
    size = 2
    while size < len(calls) and tokens_in(calls[:size], shares) <= room:
        size *= 2
    counts = range(size // 2 + 1, min(size, len(calls)) + 1)
    return size // 2 + bisect_right(counts, room, key=lambda n: tokens_in(calls[:n], shares))


def merged(call: Call, calls: Sequence[Tokens], shifts: bool, host: HostCopies) -> Call:
    """`call`, with the rows of all these in place of its own."""
    whole, sizes = joined(calls), [one[MASK].size for one in calls]
    if call.wrapper:
        wrapper = call.wrapper.given(whole)
        arguments = without_cache(wrapper.backbone_arguments(), {})
        outer = Outer(wrapper.arguments, shifts=shifts, wrapper=wrapper)
        whole_call = read_call(arguments, outer, host, bool(call.on_host))
        return replace(whole_call, options=_options(call), sizes=sizes)
    mask = whole[MASK] != 0
    per_token = {
        name: upload(whole[name], call.device).to(own.dtype) for name, own in call.per_token.items()
    }
    on_host = {name: whole[name] for name in call.on_host}
    return Call(
        mask, scored_padding(mask, {}, shifts), per_token, {}, _options(call), on_host, sizes=sizes
    )


def _tensors_of(call: Call) -> dict[str, Tensor]:
    return call.wrapper.tokens if call.wrapper else call.per_token


def _options(call: Call) -> dict[str, Any]:
    return {name: own for name, own in call.options.items() if name not in FOR_THE_LOSS}


@dataclass(eq=False)
class Pass:
    """`output` has the values of all tokens as one row."""

    call: Call
    token_map: TokenMap
    output: Any
    frozen: Frozen | None  # all of the modules' state, if the user's code could change it
    is_random: bool
    packed: list[Tensor]  # those values
    calls: dict[Any, tuple[Tokens, int]]  # those still to come, by batch and name: see `placed`
    modes: Any  # see `modes_of`
    gradients: dict[int, Tensor] = field(default_factory=dict)
    anchor: Tensor | None = None

    def __post_init__(self) -> None:
        self.last = max(self.calls)[0]  # the batch that carries the gradient

    def serves(self, key: Any, call: Call, tokens: Tokens) -> bool:
        expected, first = self.calls[key]
        if not are_equal(tokens, expected) or _options(call) != self.call.options:
            return False
        is_computed = self.call.needed[first : first + call.rows, : call.width]
        return bool(is_computed[call.needed].all()) and (
            not self.frozen or self.frozen.is_current()
        )

    def part(self, key: Any, call: Call) -> tuple[TokenMap, np.ndarray]:
        """The call's own map, and its tokens among the pass's. Each call is served once."""
        first = self.calls.pop(key)[1]
        slot = self.token_map.slot[first : first + call.rows, : call.width][call.needed]
        tokens, source, numbers = np.unique(slot, return_index=True, return_inverse=True)
        own = np.full(call.mask.shape, NO_TOKEN)
        own[call.needed] = numbers
        return TokenMap(own, np.flatnonzero(call.needed)[source]), tokens.astype(np.int64)


def slices_from(call: Call, batch: int, host: HostCopies) -> dict[Any, Tokens]:
    """The calls to come, if this one's rows are a slice of more, as GRPO scores its completions."""
    wholes = {name: internals.base_of(one) for name, one in _tensors_of(call).items()}
    firsts = {one.storage_offset() for one in _tensors_of(call).values()}
    shapes = {one.shape if one.is_contiguous() else None for one in wholes.values()}
    shape, first = shapes.pop(), firsts.pop()
    if shapes or firsts or shape is None or shape[1:] != (call.width,) or first % call.width:
        return {}
    host.fetch(wholes.values())
    values = {name: host.read(one) for name, one in wholes.items()}
    return {
        (batch, "slices", row): {name: one[row : row + call.rows] for name, one in values.items()}
        for row in range(first // call.width, shape[0], call.rows)
    }


def placed(calls: dict[Any, Tokens]) -> dict[Any, tuple[Tokens, int]]:
    """Each with the number of its first row."""
    firsts = np.cumsum([0, *(len(one[MASK]) for one in calls.values())]).tolist()
    return {key: (one, first) for (key, one), first in zip(calls.items(), firsts, strict=False)}


def modes_of(backbone: torch.nn.Module, device: torch.device) -> Any:
    """What a library's loss changes between the passes of a policy and of its reference."""
    names = "training", "_disable_adapters", "_active_adapter"
    modes = str([list(map(vars(module).get, names)) for module in backbone.modules()])
    return modes, torch.is_grad_enabled(), torch.is_autocast_enabled(device.type)


def are_equal(tokens: Tokens, expected: Tokens) -> bool:
    return tokens.keys() <= expected.keys() and all(
        np.array_equal(values, expected[name]) for name, values in tokens.items()
    )


@dataclass(eq=False)
class Ahead:
    """One step. `expect` gives each batch from the present one on: its calls' inputs, by name."""

    expect: Callable[[int], list[dict[str, Tokens]]]
    room: float | None  # tokens of a pass. None is as many as the largest batch has positions
    ranks: Ranks  # that must run their passes at the same batches
    # Called with the reason to run no more passes ahead.
    stop: Callable[[Unsupported], None]
    is_on: bool = True  # else the step is only watched for such code
    batch: int = 0
    in_backward: bool = False  # the trainer's own
    passes: dict[Any, list[Pass]] = field(default_factory=dict)  # by backbone
    _norms: dict[Any, Tensor] = field(default_factory=dict)

    def find(
        self, backbone: Any, modes: Any, call: Call, tokens: Tokens
    ) -> tuple[Pass, Any] | None:
        for one in self.passes.get(backbone, ()):
            for key in one.calls:
                if key[0] == self.batch and one.modes == modes and one.serves(key, call, tokens):
                    return one, key
        return None

    def upcoming(self, backbone: Any, modes: Any, tokens: Tokens) -> dict[Any, Tokens]:
        """This call and those of its name in the later batches. Empty if it wasn't expected."""
        batches = self.expect(self.batch)
        names = (
            (name for name, own in batches[0].items() if are_equal(tokens, own)) if batches else ()
        )
        name, calls = next(iter(names), None), {}
        # A second call like one that has been served, as for another dropout mask, runs alone.
        is_served = any(
            (self.batch + 1, name) in one.calls and one.modes == modes
            for one in self.passes.get(backbone, ())
        )
        for number, batch in enumerate(() if is_served else batches, self.batch):
            if name not in batch or not tokens.keys() <= batch[name].keys():
                break
            calls[number, name] = {key: batch[name][key] for key in tokens}
        return calls

    def look_at(self, backbone: torch.nn.Module) -> None:
        """Nothing else shows a weight that is moved through `data` between two batches."""
        weights = [one.detach() for one in backbone.parameters() if one.requires_grad]
        if weights:
            norms = torch.stack([one.norm().to(weights[0].device) for one in weights])
            if not norms.equal(self._norms.setdefault(backbone, norms)):
                self.stop(Unsupported(Reason.SEES_EACH_BATCH, "your loss changes weights"))

    def taken(self, one: Pass, number: int, tokens: Tensor) -> Tensor:
        """These tokens of a pass's output."""
        packed = one.packed[number]
        if not packed.requires_grad:
            return packed.index_select(0, tokens.to(packed.device))
        # The user's code may take their gradient with respect to the weights.
        weights = [w for w in (one.frozen.weights if one.frozen else ()) if w.requires_grad]
        anchor = (
            self._anchor(one) if self.batch == one.last else packed.new_zeros(()).requires_grad_()
        )
        return _Part.apply(self, one, number, tokens.to(packed.device), anchor, *weights)

    def _anchor(self, one: Pass) -> Tensor:
        if one.anchor is None:
            one.anchor = _Carry.apply(self, one.gradients, *one.packed)
        return one.anchor

    @contextmanager
    def carrying(self, loss: Tensor) -> Iterator[Tensor]:
        """The loss for this batch's backward pass, which also ends the passes that are due."""
        due = [one for own in self.passes.values() for one in own if one.last <= self.batch]
        anchors = [self._anchor(one) for one in due if one.gradients]
        with overriding(self, in_backward=True):
            yield _Joined.apply(loss, *anchors) if anchors else loss
        for own in self.passes.values():
            own[:] = [one for one in own if one not in due]
        if any(one.calls for one in due):
            self.stop(Unsupported(Reason.UNEXPECTED_CALL))
        for one in due:  # the loss's graph still leads to it
            one.output = one.anchor = None
            one.packed.clear()


class _Part(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ahead: Ahead, one: Pass, number: int, tokens: Tensor, *_: Tensor) -> Any:
        ctx.part, ctx.weights = (ahead, one, number, tokens), _[1:]
        return one.packed[number].index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ahead, one, number, tokens = ctx.part
        packed, found = one.packed[number], [None] * len(ctx.weights)
        if ahead.in_backward:
            if number not in one.gradients:
                one.gradients[number] = torch.zeros_like(packed)
            one.gradients[number].index_add_(0, tokens, gradient)
        elif ctx.weights:
            ahead.stop(TAKES_A_GRADIENT)
            whole, again = (
                torch.zeros_like(packed).index_add(0, tokens, gradient),
                torch.is_grad_enabled(),
            )
            options = {"retain_graph": True, "create_graph": again, "allow_unused": True}
            found = torch.autograd.grad(packed, ctx.weights, whole, **options)
        return None, None, None, None, None, *found


class _Carry(torch.autograd.Function):
    """The last batch's parts lead here, so this runs after them."""

    @staticmethod
    def forward(ctx: Any, ahead: Ahead, gradients: dict[int, Tensor], *packed: Tensor) -> Tensor:
        ctx.ahead, ctx.gradients, ctx.count = ahead, gradients, len(packed)
        return packed[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients if ctx.ahead.in_backward else {}
        return None, None, *(gradients.pop(number, None) for number in range(ctx.count))


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *anchors: Tensor) -> Tensor:
        ctx.count = len(anchors)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count


def inputs_of(call: Call, host: HostCopies) -> Tokens:
    """Empty for a call that has more than integers for each position."""
    given = _tensors_of(call)
    is_plain = all(one.ndim == 2 for one in given.values()) and "input_ids" in given
    is_plain &= call.wrapper.is_text if call.wrapper else call.ready_masks is None
    has_tensors = any(isinstance(one, Tensor | list) for one in _options(call).values())
    if not is_plain or has_tensors or call.per_row or call.looks_ahead:
        return {}
    others = {name: one for name, one in given.items() if name != MASK}
    if any(one.is_floating_point() for one in others.values()):
        return {}
    host.fetch(others.values())
    return {name: host.read(one) for name, one in others.items()} | {
        MASK: call.mask.astype(np.int64)
    }
