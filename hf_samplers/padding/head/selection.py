"""A language model's head on chosen positions, and its outputs in the padded shapes again.

The backbone returns the chosen states and one spare as a single row, and the labels are replaced to
match. To run the head again on other states, the model is called with the backbone's saved output.
"""

from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...base.overrides import overriding
from ...base.rng import GlobalGenerators
from ...batch import IGNORED
from ..calls.call import targets_of
from ..calls.model_outputs import LAST, rebuilt
from ..host import upload
from ..introspection import head_modules
from ..layouts.packing import Forward
from ..outputs.lazy import LazyPadded, with_stand_ins
from ..outputs.missing import BACKBONE, HEAD
from ..outputs.origins import Frozen, Origin, check_unchanged, lazily
from ..outputs.unpacking import States

_OF_SOURCE = (LAST, f"encoder_{LAST}")


@dataclass
class Selection:
    """The positions that the head runs on, and what the backbone has returned for them."""

    labels: dict[str, np.ndarray]
    shifts: bool
    chosen: np.ndarray  # (rows, width)
    real: np.ndarray
    device: torch.device
    # Those that its reader is taken to need. In an observed pass, all are chosen even so.
    expected: np.ndarray | None = None
    states: States = field(init=False)
    # The models inside the task model, with their outputs. The last one's has the states.
    inner: dict[nn.Module, Any] = field(default_factory=dict)
    # Labels that a decoder's input is made from, so that they are replaced only after it has run.
    late: dict[str, Tensor] = field(default_factory=dict)

    def take(self, states: States) -> Tensor:
        self.states = states
        for name, labels in self.late.items():
            labels.data = self.labels_at()[name]
        tokens = np.append(states.token_map.slot[self.chosen].clip(0), 0).astype(np.int64)
        return states.packed.index_select(0, upload(tokens, states.packed.device))[None]

    def labels_at(self, places: np.ndarray | None = None) -> dict[str, Tensor]:
        where = self.chosen.ravel() if places is None else places
        aligned = np.append(targets_of(self.labels, self.shifts).ravel()[where], IGNORED)
        rows = dict.fromkeys(self.labels, aligned)
        if self.shifts and "labels" in rows:
            rows["labels"] = np.roll(aligned, 1)
        return {name: upload(row[None], self.device) for name, row in rows.items()}


@dataclass(frozen=True)
class HeadCall:
    """A call of the task model whose backbone has run."""

    module: nn.Module
    forward: Forward
    arguments: dict[str, Any]
    selection: Selection
    note: Callable[[int], None] = lambda level: None
    is_sharded: bool = False
    is_tested: bool = True  # whether the code that reads the outputs is
    is_compiled: bool = False
    tolerance: float = 0  # between two runs

    def on(self, states: Tensor, labels: dict[str, Tensor] | None = None) -> Any:
        """The model's output for these last hidden states."""
        *_, (last, output) = self.selection.inner.items()
        outputs = self.selection.inner | {last: rebuilt(output, {LAST: states})}
        with ExitStack() as stack:
            for inner, own in outputs.items():
                stack.enter_context(overriding(inner, forward=partial(_return, own)))
            return self.forward(**self.arguments | (labels or {}))

    def padded_again(self, output: Any) -> Any:
        """The output for the chosen positions, in the shapes of the padded call's."""
        chosen, values = self.selection.chosen, {}
        count, loss = int(chosen.sum()), output.get("loss")
        for name, value in of_the_head(output).items():
            if value.ndim < 2 or len(value) != 1:
                continue
            if value.ndim > 2 and value.shape[1] == count + 1:
                tie = _Tie(chosen)
                values[name] = self._lazy(name, value, partial(tie.watch, loss, value))
                if not self.is_tested and loss is not None and value.requires_grad:
                    values["loss"] = _Tied.apply(tie, values.get("loss", loss), value, values[name])
            elif value.shape[1] in (count, count + 1):
                values[name] = _scattered(value[0, :count], chosen, value.shape[1] == count)
        return rebuilt(output, values)

    def _lazy(self, name: str, logits: Tensor, watch: Callable[[], None]) -> Tensor:
        """Logits, whose values at the other positions follow when someone needs them."""
        chosen, expected = self.selection.chosen, self.selection.expected
        states = self.selection.states
        slot = np.where(
            chosen & ~states.token_map.skipped, chosen.cumsum().reshape(chosen.shape) - 1, -1
        )
        missing = np.where(states.skipped, BACKBONE, HEAD) * ~(
            chosen if expected is None else expected
        )
        origin = Origin(slot, missing, self.note, checks_gradient=not self.is_tested)
        origin.is_compiled = self.is_compiled
        if not self.is_sharded:
            generators = GlobalGenerators.capture(logits.device)
            origin.frozen = Frozen(head_modules(self.module), generators)
            origin.compute = partial(
                self._without_source().later_logits, name, logits[0, -1].detach().clone()
            )
            origin.inputs = [states.padded()]
            origin.weights = [one for one in origin.frozen.weights if one.requires_grad]
        return lazily(origin, logits.squeeze(0), watch)

    def _without_source(self) -> "HeadCall":
        """An encoder's output that is kept here would count as one that the user has kept."""
        selection = copy(self.selection)
        selection.inner = {
            module: rebuilt(own, {name: torch.empty(0) for name in _OF_SOURCE if name in own})
            for module, own in self.selection.inner.items()
        }
        return replace(self, selection=selection)

    def later_logits(self, name: str, spare: Tensor, places: np.ndarray, states: Tensor) -> Tensor:
        """The spare token comes last again, and shows whether the head is the same."""
        index = upload(np.append(places, self.selection.states.token_map.source[0]), states.device)
        if isinstance(states, LazyPadded):
            states.trail.fill(BACKBONE * int(self.selection.states.skipped.flat[places].any()))
            states = with_stand_ins(states)
        taken = states.flatten(0, 1).index_select(0, index)
        logits = self.on(taken[None], self.selection.labels_at(places))[name][0]
        check_unchanged(spare, logits[-1].detach(), self.tolerance)
        return logits[:-1]


def _return(output: Any, *_: Any, **__: Any) -> Any:
    return output


def of_the_head(output: Any) -> dict[str, Tensor]:
    named = ((name, one) for name, one in output.items() if isinstance(one, Tensor))
    return {name: one for name, one in named if not name.startswith(("encoder_", "image_"))}


class _Tie:
    """The model's loss has read the chosen logits, and not the padded ones that it returns.

    If someone wants to see or change the gradient of those, the loss's is led through them.
    """

    def __init__(self, chosen: np.ndarray) -> None:
        self.chosen = chosen
        self.watched: tuple[Tensor, Tensor] | None = None

    def watch(self, loss: Tensor, logits: Tensor) -> None:
        self.watched = loss, logits


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tie: _Tie, loss: Tensor, logits: Tensor, padded: Tensor) -> Tensor:
        ctx.tie = tie
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.tie.watched is None:
            return None, gradient, None, None
        again = torch.is_grad_enabled()
        loss, logits = ctx.tie.watched
        (own,) = torch.autograd.grad(loss, logits, gradient, True, create_graph=again)
        return None, gradient, -own, _scattered(own[0, :-1], ctx.tie.chosen, is_shifted=False)


def _scattered(values: Tensor, chosen: np.ndarray, is_shifted: bool) -> Tensor:
    """Values for each label, such as TRL's log-probabilities, with zeros where there is none."""
    index = upload(np.flatnonzero(chosen), values.device)
    zeros = values.new_zeros(chosen.size, *values.shape[1:])
    padded = zeros.index_copy(0, index, values).unflatten(0, chosen.shape)
    return padded[:, :-1].contiguous() if is_shifted else padded
