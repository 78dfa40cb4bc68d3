"""Run a language model's own head and loss on the labelled positions, if a check allows it."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..base.dry_run import NoRandomness, dry_run
from ..base.overrides import overriding
from ..base.ranks import Ranks
from ..base.snapshot import library_of
from ..batch import IGNORED
from . import costs, introspection
from .backbone import BackboneRunner
from .calls import MASK, Outer, given_names, targets_of
from .checks import check_within, difference
from .host import upload
from .layouts import Forward
from .outputs import without_caches
from .patches import uncompiled
from .reasons import Reason, Unsupported, on_all_ranks
from .selection import HeadCall, Selection
from .state import SkipState
from .token_map import TokenMap

# Custom code may treat the positions in any way, and from any step on.
_KNOWN_HEADS = ("transformers", "accelerate", "trl", "liger_kernel")
_CHECKED_COLUMNS = 12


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
        self._needs_rows = not self._is_known_code()  # in the latest call
        self._shifts = (True, False) if module.can_generate() else (False,)
        self._inner_models = introspection.pretrained_models(module)[1:]
        config = module.config.get_text_config()
        weights = getattr(config, "vocab_size", 0) * getattr(config, "hidden_size", 0)
        layers = getattr(config, "num_hidden_layers", None) or 1
        self._share_of_work = weights / (weights + layers * backbone.chooser.weights_per_layer)

    @property
    def is_possible(self) -> bool:
        keys = [self._key(shifts) for shifts in self._shifts]
        return not self._needs_rows and not all(map(self._state.history.refusal, keys))

    def run(self, forward: Forward, arguments: dict[str, Any]) -> Any:
        """The model's output, or None to run its head padded."""
        try:
            selection = on_all_ranks(self._ranks, partial(self._select, forward, arguments))
        except Unsupported as error:
            self._needs_rows = error.reason in (Reason.UNKNOWN_INPUT, Reason.OWN_HEAD)
            if error.reason is Reason.OWN_HEAD:
                self._state.notes.add(f"The head runs on all positions. {error}", key="own head")
            return None
        self._needs_rows = False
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
        # On an accelerator, TRL's fused head picks the labelled positions itself.
        is_fused = arguments.get("fused_lm_head") and not like.is_cpu
        if is_fused or self._backbone.chooser.is_too_small(like):
            raise Unsupported(Reason.NOT_WORTH_IT)

        # The backbone reads the other inputs next, and one copy is one wait.
        alike = {name: one for name, one in arguments.items() if _shape(one) == like.shape}
        state.host.fetch(alike.values())
        labels = {name: state.host.read(one) for name, one in tensors.items()}
        chosen = targets_of(labels, shifts) != IGNORED
        real = state.host.read(alike[MASK]) != 0 if MASK in alike else np.ones_like(chosen)
        if not shifts and (chosen & ~real).any():
            raise Unsupported(Reason.PADDING_LABELS)
        return self._with_all_real(Selection(labels, shifts, chosen, like.device), real)

    def _with_all_real(self, selection: Selection, real: np.ndarray) -> Selection:
        """If the logits get read. A sharded head couldn't run later, on one rank alone."""
        if self._ranks.size == 1 and not self._state.history.refusal(f"{self.name}, later"):
            return selection
        if not self._state.check_placeholders(self._backbone.name, real.shape):
            raise Unsupported(Reason.READS_PADDING)
        selection.chosen |= real
        selection.is_all_real = True
        return selection

    def _check_nobody_looks_inside(self, forward: Forward) -> None:
        reshaped = [*introspection.head_modules(self._module)[1:], *self._inner_models]
        is_known = self._is_known_code() and library_of(uncompiled(forward)) in _KNOWN_HEADS
        if not is_known or introspection.foreign_hook(reshaped):
            raise Unsupported(Reason.OWN_HEAD)

    def _is_worthwhile(self, selection: Selection) -> bool:
        chosen, floor = selection.chosen, self._backbone.chooser.floor(selection.device)
        saved = chosen[:, : chosen.shape[1] - selection.shifts].size - chosen.sum()
        # Memory counts too, so the head's share of the work matters only near the floor.
        share = self._share_of_work if floor else 1
        return costs.is_faster([chosen.size - share * saved], chosen.size, floor)

    def _run_selected(
        self, forward: Forward, arguments: dict[str, Any], selection: Selection
    ) -> Any:
        labels = selection.labels_at(selection.chosen)
        output = self._selecting(forward, arguments | labels, selection)
        return self._head(uncompiled(forward), arguments, selection).padded_again(output)

    def _head(self, forward: Forward, arguments: dict[str, Any], selection: Selection) -> HeadCall:
        state = self._state
        # The logits may be read after an evaluation has given the training its history back.
        note_read = partial(self._note_read, copy(state))
        watch = partial(state.watch.add, self._backbone.name)
        callbacks = state.watch.placeholders, watch, note_read, self._note_misuse
        return HeadCall(self._module, forward, arguments, selection, *callbacks)

    def _note_read(self, state: SkipState) -> None:
        error = Unsupported(Reason.LOGITS_READ)
        if not state.in_dry_run:
            state.history.refuse(f"{self.name}, later", error)
        if not (state.in_dry_run or state.in_evaluation):
            state.notes.add(f"The head also runs on the positions without labels. {error}")

    def refuse(self, error: Unsupported) -> None:
        for shifts in self._shifts:
            self._state.history.refuse(self._key(shifts), error)
        self._state.notes.add(f"The head runs on all positions. {error}", key="head")

    def _note_misuse(self) -> None:
        error = Unsupported(Reason.LOGITS_GRADIENT)
        self.refuse(error)
        self._state.watch.spoil(f"{error} This step can't be run again, and later ones are right.")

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
        return self._head(forward, arguments, selection).on(states)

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
            head = self._head(forward, arguments, selection)
            stock = _tensors(head.on(states, given))
            taken = selection.take(states.flatten(0, 1), TokenMap.identity(*states.shape[:2]))
            ours = _tensors(head.padded_again(head.on(taken, selection.labels_at(chosen))))
        check_within(difference(ours, stock), mode.tolerance(device))


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) else None


def _needs_rows(arguments: dict[str, Any], module: PreTrainedModel) -> bool:
    shapes = {one.shape for one in Outer(arguments).labels().values()}
    if len(shapes) != 1 or len(shapes.pop()) != 2:
        return True
    keep = arguments.get("logits_to_keep")
    hidden = arguments.get("output_hidden_states") or module.config.output_hidden_states
    return bool(isinstance(keep, Tensor) or keep or hidden)


def _around_labels(selection: Selection) -> tuple[np.ndarray, np.ndarray]:
    width = selection.chosen.shape[1]
    labelled = np.flatnonzero(targets_of(selection.labels, selection.shifts) != IGNORED)
    rows, columns = np.divmod(labelled[[0, -1]] if len(labelled) else np.zeros(2, int), width)
    count = min(width, _CHECKED_COLUMNS)
    starts = (columns - [2, count - 3]).clip(0, width - count)
    return rows[:, None], starts[:, None] + np.arange(count)


def _tensors(output: Any) -> list[Tensor]:
    values = without_caches(output).values()
    return [value.reshape(1, -1) for value in values if isinstance(value, Tensor)]
