"""Run a language model's own head and loss on the labelled positions alone.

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
from transformers import PreTrainedModel

from ..base.dry_run import NoRandomness, dry_run
from ..base.overrides import overriding
from ..base.ranks import Ranks
from ..base.snapshot import library_of
from ..batch import IGNORED
from . import costs, introspection
from .backbone import BackboneRunner
from .calls import MASK, Outer, given_names, targets_of
from .checks import difference
from .host import upload
from .layouts import Forward
from .lazy import Deferred, lazily
from .outputs import CACHES, LAST, rebuilt
from .patches import uncompiled
from .reasons import Reason, Unsupported, on_all_ranks
from .state import SkipState
from .token_map import TokenMap
from .watch import needing_gradient

# Custom code may treat the positions in any way, and from any step on.
_KNOWN_HEADS = ("transformers", "accelerate", "trl", "liger_kernel")
_CHECKED_COLUMNS = 12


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


# Calls the task model's `forward` with these keywords, while the backbone serves the selection.
Selecting = Callable[[Forward, dict[str, Any], Selection], Any]


def has_language_head(module: PreTrainedModel) -> bool:
    if introspection.is_seq2seq(module) or len(introspection.backbones_of(module)) != 1:
        return False
    return module.get_output_embeddings() in introspection.head_modules(module)[1:]


class HeadRunner:
    def __init__(
        self,
        module: PreTrainedModel,
        backbone: BackboneRunner,
        state: SkipState,
        ranks: Ranks,
        selecting: Selecting,
    ) -> None:
        self.name = f"{backbone.name}: head"
        self._module = module
        self._backbone = backbone
        self._state = state
        self._ranks = ranks
        self._selecting = selecting
        self._shifts = (True, False) if module.can_generate() else (False,)
        self._inner_models = introspection.pretrained_models(module)[1:]
        config = module.config.get_text_config()
        weights = getattr(config, "vocab_size", 0) * getattr(config, "hidden_size", 0)
        layers = getattr(config, "num_hidden_layers", None) or 1
        self._share = weights / (weights + layers * backbone.weights_per_layer)  # of the work

    @property
    def is_possible(self) -> bool:
        keys = [self._key(shifts) for shifts in self._shifts]
        return self._is_known_code() and not all(map(self._state.history.refusal, keys))

    def run(self, forward: Forward, arguments: dict[str, Any]) -> Any:
        """The model's output, or None to run its head padded."""
        try:
            selection = on_all_ranks(self._ranks, partial(self._select, forward, arguments))
        except Unsupported as error:
            if error.reason is Reason.OWN_HEAD:
                self._state.notes.add(f"The head runs on all positions. {error}", key="own head")
            return None
        if not self._ranks.any(self._is_worthwhile(selection)):
            return None
        key = f"{self._key(selection.shifts)}; {given_names(arguments)}"
        run = partial(self._run_selected, forward, arguments, selection)
        if not self._ranks.any(self._state.history.is_due(key, self._state.period)):
            return run()
        try:
            output = on_all_ranks(self._ranks, run)
            check = partial(self._check, uncompiled(forward), arguments, selection)
            on_all_ranks(self._ranks, check)
        except Unsupported as error:
            return self._fall_back(forward, arguments, selection, error)
        self._state.history.record(key, self._state.period)
        where = "real" if selection.is_all_real else "labelled"
        self._state.notes.add(f"The head runs on the {where} positions.")
        return output

    def _key(self, shifts: bool) -> str:
        return f"{self.name}, {'shifted' if shifts else 'aligned'}"

    def _is_known_code(self) -> bool:
        module = self._module
        code = [type(module).forward, vars(module).get("_loss_function", type(module).forward)]
        return all(library_of(one) in _KNOWN_HEADS for one in code)

    def _select(self, forward: Forward, arguments: dict[str, Any]) -> Selection:
        """Raises `Unsupported` if the head must run on all positions."""
        state, tensors = self._state, Outer(arguments).labels()
        untried = [one for one in self._shifts if not state.history.refusal(self._key(one))]
        if not untried or _needs_rows(arguments, self._module):
            raise Unsupported(Reason.UNKNOWN_INPUT)
        self._check_nobody_looks_inside(forward)
        shifts, like = untried[0], next(iter(tensors.values()))
        if not costs.is_faster([0], like.numel(), self._backbone.floor(like.device)):
            raise Unsupported(Reason.NOT_WORTH_IT)

        # The backbone reads the other inputs next, and one copy is one wait.
        alike = {name: one for name, one in arguments.items() if _shape(one) == like.shape}
        state.host.fetch(alike.values())
        labels = {name: state.host.read(one) for name, one in tensors.items()}
        chosen = targets_of(labels, shifts) != IGNORED
        real = state.host.read(alike[MASK]) != 0 if MASK in alike else np.ones_like(chosen)
        if not shifts and (chosen & ~real).any():
            raise Unsupported(Reason.PADDING_LABELS)
        # A sharded head can't run later, on one rank alone.
        if self._ranks.size == 1 and not state.history.refusal(f"{self.name}, later"):
            return Selection(labels, shifts, chosen, like.device)
        if not state.check_placeholders(self._backbone.name, chosen.shape):
            raise Unsupported(Reason.READS_PADDING)
        return Selection(labels, shifts, chosen | real, like.device, is_all_real=True)

    def _check_nobody_looks_inside(self, forward: Forward) -> None:
        reshaped = [*introspection.head_modules(self._module)[1:], *self._inner_models]
        is_known = self._is_known_code() and library_of(uncompiled(forward)) in _KNOWN_HEADS
        if not is_known or introspection.foreign_hook(reshaped):
            raise Unsupported(Reason.OWN_HEAD)

    def _is_worthwhile(self, selection: Selection) -> bool:
        chosen, floor = selection.chosen, self._backbone.floor(selection.device)
        saved = chosen[:, : chosen.shape[1] - selection.shifts].size - chosen.sum()
        # Memory counts too, so the head's share of the work matters only near the floor.
        share = self._share if floor else 1
        return costs.is_faster([chosen.size - share * saved], chosen.size, floor)

    def _run_selected(
        self, forward: Forward, arguments: dict[str, Any], selection: Selection
    ) -> Any:
        labels = selection.labels_at(selection.chosen)
        output = self._selecting(forward, arguments | labels, selection)
        return self._padded_again(output, uncompiled(forward), arguments, selection)

    def _head_on(
        self, forward: Forward, arguments: dict[str, Any], selection: Selection, states: Tensor
    ) -> Any:
        assert selection.inner is not None
        module, output = selection.inner
        with overriding(module, forward=lambda *_, **__: rebuilt(output, {LAST: states})):
            return forward(**arguments)

    def _fall_back(
        self, forward: Forward, arguments: dict[str, Any], selection: Selection, error: Unsupported
    ) -> Any:
        """The backbone has run, so only the head runs again."""
        self._state.history.refuse(self._key(selection.shifts), error)
        if not self.is_possible:
            self._state.notes.add(f"The head runs on all positions. {error}", key="head")
        if selection.inner is None:
            return None
        states = self._state.watch.unpack(
            self._backbone.name, selection.states, selection.token_map
        )
        return self._head_on(forward, arguments, selection, states)

    # The outputs in their stock shapes

    def _padded_again(
        self, output: Any, forward: Forward, arguments: dict[str, Any], selection: Selection
    ) -> Any:
        count, values = int(selection.chosen.sum()), {}
        for name, value in output.items():
            if not isinstance(value, Tensor) or value.ndim < 2 or len(value) != 1:
                continue
            if value.ndim > 2 and value.shape[1] == count + 1:
                values[name] = self._lazy(name, value[0, :count], forward, arguments, selection)
            elif value.shape[1] in (count, count + 1):
                values[name] = _scattered(
                    value[0, :count], selection.chosen, value.shape[1] == count
                )
        return rebuilt(output, values)

    def _lazy(
        self,
        name: str,
        values: Tensor,
        forward: Forward,
        arguments: dict[str, Any],
        selection: Selection,
    ) -> Tensor:
        """Logits, whose values at the other computed positions follow when they are read."""
        chosen, watch = selection.chosen, self._state.watch
        later = ~selection.token_map.skipped & ~chosen & (not selection.is_all_real)
        skipped = ~chosen & ~later
        frozen = _FrozenHead(self._module) if later.any() else None
        inputs = [selection.states, *frozen.weights] if frozen else []
        # The optimizer may step before the logits are read.
        leaves = [
            one.detach().clone() if index else one.detach() for index, one in enumerate(inputs)
        ]
        for leaf, original in zip(leaves, inputs, strict=True):
            leaf.requires_grad_(original.requires_grad and torch.is_grad_enabled())

        def compute(states: Tensor, *weights: Tensor) -> Tensor:
            assert frozen is not None
            if not self._state.in_dry_run:
                error = Unsupported(Reason.LOGITS_READ)
                self._state.history.refuse(f"{self.name}, later", error)
                self._state.notes.add(
                    f"The head also runs on the positions without labels. {error}"
                )
            labels = selection.labels_at(later)
            with frozen.restored(weights):
                chosen_states = selection.states_at(states, later)
                return self._head_on(forward, arguments | labels, selection, chosen_states)[name][
                    0, :-1
                ]

        shape = (*chosen.shape, *values.shape[1:])
        placeholder = partial(watch.placeholders, values.detach()[:0].clone(), 1)
        deferred = Deferred(
            shape, np.flatnonzero(chosen), np.flatnonzero(later), compute, leaves, placeholder
        )
        logits = lazily(deferred, needing_gradient(values) if skipped.any() else values, inputs)
        watch.add(self._backbone.name, logits, skipped)
        return logits

    def _check(self, forward: Forward, arguments: dict[str, Any], real: Selection) -> None:
        """The head and its loss both ways, on the states around the first and the last label."""
        places = _around_labels(real)
        labels = {name: values[places] for name, values in real.labels.items()}
        for values in labels.values():
            values[1, ::3] = IGNORED  # so that the rows differ in their number of labels
        device = real.states.device
        slot = upload(real.token_map.slot[places].clip(0).astype(np.int64), device)
        # Large states spread the logits, so that a loss on the wrong labels is another loss.
        states = 8 * real.states.detach()[slot]
        chosen = targets_of(labels, real.shifts) != IGNORED
        selection = Selection(labels, real.shifts, chosen, real.device)
        selection.inner = real.inner
        given = {name: upload(values, device) for name, values in labels.items()}
        with ExitStack() as stack:
            stack.enter_context(
                dry_run(self._module, skip=introspection.backbones_of(self._module))
            )
            stack.enter_context(overriding(self._state, in_dry_run=True))
            stack.enter_context(torch.no_grad())
            mode = stack.enter_context(NoRandomness())
            stock = _tensors(self._head_on(forward, arguments | given, selection, states))
            taken = selection.take(states.flatten(0, 1), TokenMap.identity(*states.shape[:2]))
            given = selection.labels_at(selection.chosen)
            output = self._head_on(forward, arguments | given, selection, taken)
            ours = _tensors(self._padded_again(output, forward, arguments, selection))
        if (error := difference(ours, stock)) > mode.tolerance(device):
            raise Unsupported(Reason.DIFFERS, f"by {min(error, 1e9):.1e}")


class _FrozenHead:
    """The head as it is now: its modes, adapters and autocast, and the weights that may change."""

    def __init__(self, task_model: nn.Module) -> None:
        self._modules = {one: dict(vars(one)) for one in introspection.head_modules(task_model)}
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


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) else None


def _needs_rows(arguments: dict[str, Any], module: PreTrainedModel) -> bool:
    shapes = {one.shape for one in Outer(arguments).labels().values()}
    if len(shapes) != 1 or len(shapes.pop()) != 2:
        return True
    keep = arguments.get("logits_to_keep")
    hidden = arguments.get("output_hidden_states") or module.config.output_hidden_states
    # On an accelerator, TRL's fused head picks the labelled positions itself.
    is_fused = arguments.get("fused_lm_head") and module.device.type != "cpu"
    return bool(isinstance(keep, Tensor) or keep or hidden or is_fused)


def _scattered(values: Tensor, chosen: np.ndarray, is_shifted: bool) -> Tensor:
    """Values for each label, such as TRL's log-probabilities, with zeros where there is none."""
    places = chosen[:, :-1] if is_shifted else chosen
    index = upload(np.flatnonzero(places), values.device)
    zeros = values.new_zeros(places.size, *values.shape[1:])
    return zeros.index_copy(0, index, values).unflatten(0, places.shape)


def _around_labels(selection: Selection) -> tuple[np.ndarray, np.ndarray]:
    width = selection.chosen.shape[1]
    labelled = np.flatnonzero(targets_of(selection.labels, selection.shifts) != IGNORED)
    rows, columns = np.divmod(labelled[[0, -1]] if len(labelled) else np.zeros(2, int), width)
    count = min(width, _CHECKED_COLUMNS)
    starts = (columns - [2, count - 3]).clip(0, width - count)
    return rows[:, None], starts[:, None] + np.arange(count)


def _tensors(output: Any) -> list[Tensor]:
    values = [value for name, value in output.items() if name not in CACHES]
    return [value.reshape(1, -1) for value in values if isinstance(value, Tensor)]
