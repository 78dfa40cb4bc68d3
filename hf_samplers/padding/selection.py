"""A language model's head on chosen positions, and its outputs in the padded shapes again.

The backbone returns the chosen states and one spare as a single row, and the labels are replaced to
match. To run the head again on other states, the model is called with the backbone's saved output.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.overrides import overriding
from ..batch import IGNORED
from .calls import targets_of
from .host import upload
from .introspection import head_modules
from .layouts import Forward
from .lazy import Deferred, lazily
from .outputs import LAST, rebuilt
from .token_map import TokenMap
from .watch import needing_gradient


@dataclass
class Selection:
    """The positions that the head runs on, and what the backbone has returned for them."""

    labels: dict[str, np.ndarray]
    shifts: bool
    chosen: np.ndarray  # (rows, width)
    device: torch.device
    is_all_real: bool = False  # else only the labelled ones, and the others' logits wait to be read
    states: Tensor = field(init=False)
    token_map: TokenMap = field(init=False)
    # The model that the task model calls, and its output.
    inner: tuple[nn.Module, Any] | None = None

    def take(self, states: Tensor, token_map: TokenMap) -> Tensor:
        self.states, self.token_map = states, token_map
        return self.states_at(states, self.chosen)

    def states_at(self, states: Tensor, where: np.ndarray) -> Tensor:
        tokens = np.append(self.token_map.slot[where], 0).astype(np.int64)
        return states.index_select(0, upload(tokens, states.device))[None]

    def labels_at(self, where: np.ndarray) -> dict[str, Tensor]:
        aligned = np.append(targets_of(self.labels, self.shifts)[where], IGNORED)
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
    placeholders: Callable[[Tensor, int], Tensor]
    watch: Callable[[Tensor, np.ndarray], None]
    note_read: Callable[[], None]  # called if someone reads logits that weren't computed
    note_misuse: Callable[[], None]

    def on(self, states: Tensor, labels: dict[str, Tensor] | None = None) -> Any:
        """The model's output for these last hidden states."""
        assert self.selection.inner is not None
        inner, output = self.selection.inner
        with overriding(inner, forward=lambda *_, **__: rebuilt(output, {LAST: states})):
            return self.forward(**self.arguments | (labels or {}))

    def padded_again(self, output: Any) -> Any:
        """The output for the chosen positions, in the shapes of the padded call's."""
        chosen, values = self.selection.chosen, {}
        count = int(chosen.sum())
        for name, value in output.items():
            if not isinstance(value, Tensor) or value.ndim < 2 or len(value) != 1:
                continue
            if value.ndim > 2 and value.shape[1] == count + 1:
                values[name] = self._lazy(name, value[0, :count])
            elif value.shape[1] in (count, count + 1):
                values[name] = _scattered(value[0, :count], chosen, value.shape[1] == count)
        return rebuilt(output, values)

    def _lazy(self, name: str, values: Tensor) -> Tensor:
        """Logits, whose values at the other computed positions follow when they are read."""
        selection, chosen = self.selection, self.selection.chosen
        later = ~selection.token_map.skipped & ~chosen & (not selection.is_all_real)
        skipped = ~chosen & ~later
        frozen = _FrozenHead(self.module)
        inputs, leaves = [], []
        if later.any():
            inputs = [selection.states, *frozen.weights]
            # The optimizer may step before the logits are read.
            leaves = [selection.states.detach(), *(one.detach().clone() for one in frozen.weights)]
        for leaf, original in zip(leaves, inputs, strict=True):
            leaf.requires_grad_(original.requires_grad and torch.is_grad_enabled())
        deferred = Deferred(
            shape=(*chosen.shape, *values.shape[1:]),
            known=np.flatnonzero(chosen),
            later=np.flatnonzero(later),
            compute=partial(self._later_logits, name, later, frozen),
            inputs=leaves,
            placeholder=partial(self.placeholders, values.new_empty(0, *values.shape[1:]), 1),
            note_misuse=self.note_misuse,
        )
        logits = lazily(deferred, needing_gradient(values) if skipped.any() else values, inputs)
        self.watch(logits, skipped)
        return logits

    def _later_logits(
        self, name: str, later: np.ndarray, frozen: "_FrozenHead", states: Tensor, *weights: Tensor
    ) -> Tensor:
        self.note_read()
        with frozen.restored(weights):
            output = self.on(
                self.selection.states_at(states, later), self.selection.labels_at(later)
            )
        return output[name][0, :-1]


class _FrozenHead:
    """The head as it is now: its modes, adapters and autocast, and the weights that may change."""

    def __init__(self, task_model: nn.Module) -> None:
        self._modules = {one: dict(vars(one)) for one in head_modules(task_model)}
        self._slots = [
            (module, name)
            for module in self._modules
            for name, weight in module.named_parameters(recurse=False)
            if weight.requires_grad
        ]
        self.weights = [getattr(module, name) for module, name in self._slots]
        kind = next(task_model.parameters()).device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def restored(self, weights: tuple[Tensor, ...]) -> ExitStack:
        stack = ExitStack()
        for module, attributes in self._modules.items():
            pairs = zip(self._slots, weights, strict=True)
            own = {name: weight for (owner, name), weight in pairs if owner is module}
            # An instance's attribute hides the parameter of that name.
            stack.enter_context(overriding(module, **attributes, **own))
        stack.enter_context(torch.autocast(*self._autocast))
        return stack


def _scattered(values: Tensor, chosen: np.ndarray, is_shifted: bool) -> Tensor:
    """Values for each label, such as TRL's log-probabilities, with zeros where there is none."""
    places = chosen[:, :-1] if is_shifted else chosen
    index = upload(np.flatnonzero(places), values.device)
    zeros = values.new_zeros(places.size, *values.shape[1:])
    return zeros.index_copy(0, index, values).unflatten(0, places.shape)
