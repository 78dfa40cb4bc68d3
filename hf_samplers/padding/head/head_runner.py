"""Run a language model's own head and loss on the labelled positions, if a check allows it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...base.dry_runs.dry_run import NoRandomness, dry_run
from ...base.overrides import overriding
from ...base.trusted import has_own_hook, own_code_in
from ...batch import IGNORED
from .. import costs, introspection
from ..backbone.backbone_runner import BackboneRunner
from ..calls.call import MASK, Outer, given_names, row_ends, targets_of
from ..calls.patches import uncompiled
from ..checks.comparison import check_within, difference
from ..host import upload
from ..layouts.packing import Forward
from ..outputs.lazy import plain
from ..outputs.missing import BACKBONE, HEAD
from ..outputs.unpacking import States
from ..reasons import Reason, Unsupported, on_all_ranks
from ..run.skip_state import Reader, SkipState
from .selection import HeadCall, Selection, of_the_head

# Logits that are read are copied into the padded shape, which pays only up to this share of it.
_MOST_COPIED = 0.5
_CHECKED_COLUMNS = 12
_ON_ALL = "The head runs on all positions."


# Calls the task model's `forward` with these keywords, while the backbone serves the selection.
Selecting = Callable[[Forward, dict[str, Any], Selection], Any]


def has_language_head(module: PreTrainedModel) -> bool:
    backbones = introspection.backbones_of(module)
    if len(backbones) not in ((1, 2) if introspection.is_seq2seq(module) else (1,)):
        return False
    if not isinstance(backbones[-1], PreTrainedModel):  # frames have no label each
        return False
    return module.get_output_embeddings() in introspection.head_modules(module)[1:]


class HeadRunner:
    def __init__(
        self,
        module: PreTrainedModel,
        backbone: BackboneRunner,
        state: SkipState,
        selecting: Selecting,
    ) -> None:
        self.name = f"{backbone.name}: head"
        self._module = module
        self.backbone = backbone
        self._state = state
        self._sharding = backbone.sharding
        self._selecting = selecting
        self._inner_models = introspection.pretrained_models(module)[1:]
        self._innermost = introspection.backbones_of(module)
        self._needs_rows = self._has_own_code()  # in the latest call
        self._is_seq2seq = introspection.is_seq2seq(module)
        self._shifts = (True, False) if module.can_generate() and not self._is_seq2seq else (False,)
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
            selection = on_all_ranks(self._sharding.ranks, partial(self._select, arguments))
        except Unsupported as error:
            self._needs_rows = error.reason in (Reason.UNKNOWN_INPUT, Reason.OWN_HEAD)
            if error.reason is Reason.OWN_HEAD:
                self._note_miss(_ON_ALL, error, arguments)
            return None
        self._needs_rows = False
        if not self._suits_its_reader(selection, arguments):
            return None
        key = f"{self._key(selection.shifts)}; {given_names(arguments)}"
        run = partial(self._run_selected, forward, arguments, selection)
        if not self._sharding.ranks.any(self._state.history.is_due(key, self._state.period)):
            return run()
        try:
            output = on_all_ranks(self._sharding.ranks, run)
            check = partial(self._check, uncompiled(forward), arguments, selection)
            on_all_ranks(self._sharding.ranks, check)
        except Unsupported as error:
            return self._fall_back(forward, arguments, selection, error)
        if self._sharding.is_on:  # ZeRO-3 frees a layer after the backward pass of its last call
            head = HeadCall(self._module, forward, arguments, selection)
            output = head.on(selection.take(selection.states), selection.labels_at())
            output = self._padded_again(forward, arguments, selection, output)
        self._state.history.record(key, self._state.period)
        self._state.notes.saving("The head runs on the labelled positions.", "labels")
        return output

    def _note_miss(self, what: str, error: Unsupported, arguments: dict[str, Any]) -> None:
        if what not in self._state.notes.notes:
            labels = self._state.host.read(next(iter(Outer(arguments).labels().values())))
            share = self._share_of_work * (labels == IGNORED).mean()
            self._state.notes.miss(what, what, error, share)

    def _key(self, shifts: bool) -> str:
        return f"{self.name}, {'shifted' if shifts else 'aligned'}"

    def _has_own_code(self) -> bool:
        """It may treat the positions in any way, and from any step on."""
        head = introspection.head_modules(self._module)
        between = [one for one in self._inner_models if one not in self._innermost]
        is_own = own_code_in([*head, *between]) is not None
        return is_own or has_own_hook([*head[1:], *self._inner_models])

    def _select(self, arguments: dict[str, Any]) -> Selection:
        """Raises `Unsupported` if the head must run on all positions."""
        state, tensors = self._state, Outer(arguments).labels()
        untried = [one for one in self._shifts if not state.history.refusal(self._key(one))]
        if not untried or _needs_rows(arguments, self._module):
            raise Unsupported(Reason.UNKNOWN_INPUT)
        if self._has_own_code():
            raise Unsupported(Reason.OWN_HEAD)
        shifts, like = untried[0], next(iter(tensors.values()))
        if self.backbone.chooser.is_too_small(like):
            raise Unsupported(Reason.NOT_WORTH_IT)

        # The backbone reads the other inputs next, and one copy is one wait.
        alike = {name: one for name, one in arguments.items() if _shape(one) == like.shape}
        state.host.fetch(alike.values())
        labels = {name: state.host.read(one) for name, one in tensors.items()}
        chosen = targets_of(labels, shifts) != IGNORED
        mask = alike.get(f"decoder_{MASK}" if self._is_seq2seq else MASK)
        real = np.ones_like(chosen) if mask is None else state.host.read(mask) != 0
        if mask is None and self._is_seq2seq:
            real = np.arange(real.shape[1]) < row_ends(chosen).clip(1)[:, None]
        if not shifts and (chosen & ~real).any():
            raise Unsupported(Reason.PADDING_LABELS)
        return Selection(labels, shifts, chosen, real, like.device)

    def _suits_its_reader(self, selection: Selection, arguments: dict[str, Any]) -> bool:
        """Adds the positions that the reader needs. Returns whether to select at all."""
        state, is_sharded = self._state, self._sharding.is_on
        need = self.backbone.need()[0]
        is_read = self._reader().known("reads logits")
        if need == HEAD or (is_sharded and state.is_own_loop):
            selection.chosen |= selection.real
            if need:
                what = "The head also runs on the positions without labels."
                self._note_miss(what, Unsupported(Reason.LOGITS_READ), arguments)
        is_copied = is_read and selection.chosen.mean() > _MOST_COPIED
        # A fused head is a custom function, which must not be given positions that were skipped.
        pays = self._is_worthwhile(selection) or not selection.real.all()
        if need == BACKBONE or not self._sharding.ranks.any(pays and not is_copied):
            return False
        if self.backbone.is_observed(is_selected=True, fact="head observed"):
            selection.expected, selection.chosen = selection.chosen, np.ones_like(selection.chosen)
        return True

    def _reader(self) -> Reader:
        return self._state.reader(self.backbone.name, self.backbone.module)

    def _is_worthwhile(self, selection: Selection) -> bool:
        chosen, floor = selection.chosen, self.backbone.chooser.floor(selection.device)
        saved = chosen[:, : chosen.shape[1] - selection.shifts].size - chosen.sum()
        # Memory counts too, so the head's share of the work matters only near the floor.
        share = self._share_of_work if floor else 1
        return costs.is_faster([chosen.size - share * saved], chosen.size, floor)

    def _run_selected(
        self, forward: Forward, arguments: dict[str, Any], selection: Selection
    ) -> Any:
        if self._is_seq2seq:
            selection.late = {name: arguments[name].clone() for name in selection.labels}
        labels = selection.late or selection.labels_at()
        output = self._selecting(forward, arguments | labels, selection)
        return self._padded_again(forward, arguments, selection, output)

    def _padded_again(
        self, forward: Forward, arguments: dict[str, Any], selection: Selection, output: Any
    ) -> Any:
        if selection.expected is not None:
            self._reader().note("head observed")
        reading = self._reader().note_need, self._sharding.is_on, self._state.is_tested
        eager = uncompiled(forward)
        head = HeadCall(self._module, eager, arguments, selection, *reading, eager is not forward)
        is_random = self._module.training and introspection.has_dropout(self._module)
        tolerance = inf if is_random else max(4 * self._state.tolerance, 1e-3)
        return replace(head, tolerance=tolerance).padded_again(output)

    def _fall_back(
        self, forward: Forward, arguments: dict[str, Any], selection: Selection, error: Unsupported
    ) -> Any:
        """The backbone has run, so only the head runs again."""
        self._state.history.refuse(self._key(selection.shifts), error)
        if not self.is_possible:
            self._note_miss(_ON_ALL, error, arguments)
        if self.backbone.module not in selection.inner:
            return None
        return HeadCall(self._module, forward, arguments, selection).on(selection.states.padded())

    def _check(self, forward: Forward, arguments: dict[str, Any], real: Selection) -> None:
        """The head and its loss both ways, on the states around the first and the last label."""
        places = _around_labels(real)
        labels = {name: values[places] for name, values in real.labels.items()}
        for values in labels.values():
            values[1, ::3] = IGNORED  # so that the rows differ in their number of labels
        device = real.states.packed.device
        slot = upload(real.states.token_map.slot[places].clip(0).astype(np.int64), device)
        # Large states spread the logits, so that a loss on the wrong labels is another loss.
        states = 8 * real.states.packed.detach()[slot]
        chosen = targets_of(labels, real.shifts) != IGNORED
        selection = Selection(labels, real.shifts, chosen, np.ones_like(chosen), real.device)
        selection.inner = real.inner
        given = {name: upload(values, device) for name, values in labels.items()}
        with ExitStack() as stack:
            stack.enter_context(dry_run(self._module, skip=self._innermost))
            stack.enter_context(overriding(self._state, in_dry_run=True))
            stack.enter_context(torch.no_grad())
            mode = stack.enter_context(NoRandomness())
            head = HeadCall(self._module, forward, arguments, selection, is_sharded=True)
            taken = selection.take(States.whole(states))
            stock, ours = head.on(states, given), head.on(taken, selection.labels_at())
            stock, ours = _tensors(stock, chosen), _tensors(head.padded_again(ours), chosen)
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


def _tensors(output: Any, chosen: np.ndarray) -> list[Tensor]:
    """The logits only where they are chosen, since the others come from the stock code."""
    values = list(of_the_head(output).values())
    for number, value in enumerate(values):
        if value.ndim > 2 and value.shape[:2] == chosen.shape:
            values[number] = value[upload(chosen, value.device)]
    return [plain(value).reshape(1, -1) for value in values]
