"""Run each call of one backbone in the fastest layout that its checks allow."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import Cache, PreTrainedModel

from ..base.ranks import Ranks
from ..base.rng import GlobalGenerators
from . import introspection
from .attention import attention_name
from .calls import Call, Outer, read_call
from .choice import LayoutChooser, Request
from .layouts import Forward, Layout, Packing
from .outputs import CACHES, LAST, rebuilt, tensors_of, without_caches
from .reasons import Reason, Unsupported, on_all_ranks
from .state import SkipState, Work
from .token_map import TokenMap
from .watch import needing_gradient

# Takes the last hidden states of the tokens and their map, and returns those that a head wants.
Select = Callable[[Tensor, TokenMap], Tensor]

_SUMMARIES = {
    "flat": "The real tokens run as one packed sequence",
    "groups": "Rows of like length run in groups",
}


class BackboneRunner:
    """`ranks` must run the backbone equally often: all if it is sharded, and else only this one."""

    def __init__(self, module: PreTrainedModel, name: str, state: SkipState, ranks: Ranks) -> None:
        self.name = name
        self.is_causal = introspection.is_causal(module)
        self.chooser = LayoutChooser(module, name, state, ranks)
        self._module = module
        self._state = state
        self._ranks = ranks

    def run(
        self, forward: Forward, arguments: dict[str, Any], outer: Outer, select: Select | None
    ) -> Any:
        """The output of the padded call, with placeholders where the watch or a check allows."""
        request = None
        try:
            request = self._read(forward, arguments, outer, select)
            self._check_nobody_looks_inside(arguments, request.call)
            return self._skip(request, arguments, select)
        except Unsupported as error:
            reason, detail = error.reason, error.detail
        self._note_padded(reason, detail)
        return self._run_padded(forward, arguments, request.call if request else None, select)

    # What the call is

    def _read(
        self, forward: Forward, arguments: dict[str, Any], outer: Outer, select: Select | None
    ) -> Request:
        call = on_all_ranks(self._ranks, partial(self._read_call, arguments, outer, select))
        gaps, is_scored = self._ranks.maximum(call.gaps.max(), bool(call.scored.any()))
        features = ["", "left padding", "holes"][gaps] + (" scored" if is_scored else "")
        flags = {name: on for name, on in call.options.items() if name.startswith("output_")}
        flags["autocast"] = torch.is_autocast_enabled(call.device.type)
        flags["training"] = self._module.training
        flags["ready masks"] = call.ready_masks is not None
        words = sorted([*call.per_token, *(name for name, on in flags.items() if on)])
        kind = " ".join([call.device.type, features, *words])
        return Request(forward, call, features, kind)

    def _read_call(self, arguments: dict[str, Any], outer: Outer, select: Select | None) -> Call:
        state = self._state
        if refusal := state.history.refusal(self.name):
            raise refusal
        arguments = _without_cache(arguments, outer.arguments or arguments)
        mask = arguments.get("attention_mask")
        if isinstance(mask, Tensor) and self.chooser.is_too_small(mask):
            raise Unsupported(Reason.NOT_WORTH_IT)  # before reading the mask waits for the device
        if not outer.arguments:
            outer = replace(outer, shifts=self.is_causal)
        call = read_call(
            arguments, outer, state.host, state.options.share_prefixes and self.is_causal
        )
        # A pooler reads an empty row's first position.
        if not call.mask.any() or (select is None and not call.mask.any(axis=1).all()):
            raise Unsupported(Reason.EMPTY_ROW)
        if call.scored.any() and attention_name(self._module.config) == "eager":
            raise Unsupported(Reason.EAGER_LEFT_PADDING)
        return call

    def _check_nobody_looks_inside(self, arguments: dict[str, Any], call: Call) -> None:
        def wants(name: str) -> bool:
            given = arguments.get(name)
            return bool(getattr(self._module.config, name, False) if given is None else given)

        def attempt() -> None:
            if wants("output_attentions") or (
                wants("output_hidden_states") and torch.is_grad_enabled()
            ):
                raise Unsupported(Reason.INNER_STATES)
            if name := introspection.foreign_hook(list(self._module.modules())[1:]):
                raise Unsupported(Reason.HOOK, name)
            if self._state.padded_masks and hash(call.mask.tobytes()) in self._state.padded_masks:
                raise Unsupported(
                    Reason.REPEATED_PASS if torch.is_grad_enabled() else Reason.NO_GRADIENT
                )

        on_all_ranks(self._ranks, attempt)

    # Running

    def _skip(self, request: Request, arguments: dict[str, Any], select: Select | None) -> Any:
        state, call = self._state, request.call
        for packing, layout in self.chooser.candidates(request):
            needs_placeholders = self._ranks.any(bool(layout.token_map.skipped.any()))
            is_observed = not needs_placeholders or state.check_placeholders(
                self.name, call.mask.shape
            )
            if not self.chooser.passes_check(request, packing, layout):
                continue
            if not is_observed:
                return _selected(self._observe(request, arguments, packing), select)
            output = self._run_packed(request, packing, layout, select)
            if output is not None:
                return output
        if self.chooser.refusals:
            raise list(self.chooser.refusals.values())[-1]
        self.chooser.forget_narrower_checks(call)
        needs_mask = call.rows > 1 and not call.source_width  # a decoder goes by its labels
        lacks_mask = needs_mask and arguments.get("attention_mask") is None
        raise Unsupported(Reason.NO_MASK if lacks_mask else Reason.NOT_WORTH_IT)

    def _run_packed(
        self, request: Request, packing: Packing, layout: Layout, select: Select | None
    ) -> Any:
        """None if the pass shows that this layout won't do."""
        state, call, token_map = self._state, request.call, layout.token_map

        def unpack(name: str, packed: Tensor) -> Tensor:
            if name == LAST and select is not None:
                return select(packed, token_map)
            return state.watch.unpack(self.name, packed, token_map)

        generators = GlobalGenerators.capture(call.device)
        output = layout.run(request.forward, unpack)
        is_random = self._note_randomness(generators, call)
        if is_random and packing.shares_prefixes:
            generators.restore()
            return None
        self._count(call, token_map.tokens, layout.shared)
        self._note_layout(packing, is_random)
        if layout.shared:
            state.notes.add("Prefixes that rows share are computed once.")
        return output

    def _observe(self, request: Request, arguments: dict[str, Any], packing: Packing) -> Any:
        """Run padded, and watch whether the loss reads the positions that would be skipped."""
        call, self._state.is_observing = request.call, True
        if self._state.notes.has_said(packing.layout):
            self._state.notes.add(
                "This step is the first with padding, so it runs padded and is watched."
            )
        generators = GlobalGenerators.capture(call.device)
        output = request.forward(**arguments)
        values = tree_map_only(Tensor, needing_gradient, without_caches(output))
        tensors = [one for one in tensors_of(values) if one.requires_grad]
        self._state.watch.observe(self.name, tensors, ~call.needed)
        self._count(call, call.mask.size, 0)
        self._note_layout(packing, self._note_randomness(generators, call))
        return rebuilt(output, values)

    def _run_padded(
        self, forward: Forward, arguments: dict[str, Any], call: Call | None, select: Select | None
    ) -> Any:
        self._count(call, call.mask.size if call else 0, 0)
        if call is None or torch.is_grad_enabled() or not self._module.training:
            return _selected(forward(**arguments), select)
        # Gradient caching repeats such a pass with gradients, and expects the same dropout masks.
        generators = GlobalGenerators.capture(call.device)
        output = forward(**arguments)
        if _has_drawn(generators) and not self._state.in_dry_run:
            self._state.padded_masks.append(hash(call.mask.tobytes()))
        return _selected(output, select)

    def _note_randomness(self, before: GlobalGenerators, call: Call) -> bool:
        """Rows are repeated for the sake of their other dropout masks, so they may not share."""
        is_random = self._ranks.any(_has_drawn(before))
        if is_random and self.is_causal:
            self.chooser.refuse_sharing(Unsupported(Reason.RANDOMNESS))
        return is_random

    def _count(self, call: Call | None, computed: int, shared: int) -> None:
        if torch.is_grad_enabled() and not self._state.in_dry_run:
            real = int(call.mask.sum()) if call else 0
            self._state.work.add(Work(real, computed, shared, is_complete=call is not None))

    def _note_layout(self, packing: Packing, is_random: bool) -> None:
        self._state.layouts[self.name] = packing.layout
        line = f"{packing.layout}. {_SUMMARIES[packing.layout]}, checked against padded rows."
        if self._state.is_observing:
            line += " The first step runs padded, to watch which positions the loss reads."
        if is_random:
            line += " Dropout or noise draws other values than when padded, as with another seed."
        if packing.layout == "groups" and "flat" in self.chooser.refusals:
            line += f" `flat` isn't used. {self.chooser.refusals['flat']}"
        self._state.notes.add(line, key=packing.layout)

    def _note_padded(self, reason: Reason, detail: str) -> None:
        if reason is Reason.NO_GRADIENT:
            return  # the comparison of the outputs decides that, and says so
        if reason is not Reason.NOT_WORTH_IT:
            self._state.layouts[self.name] = "off"
            self._state.last_error = Unsupported(reason, detail)
        self._state.note_padded(reason, detail)


def _without_cache(arguments: dict[str, Any], outermost: dict[str, Any]) -> dict[str, Any]:
    """An outer model may start an empty cache that its caller didn't ask for."""
    if outermost.get("use_cache") or any(outermost.get(name) is not None for name in CACHES):
        raise Unsupported(Reason.CACHE)
    return {
        name: value
        for name, value in arguments.items()
        if not isinstance(value, Cache) or value.get_seq_length()
    }


def _has_drawn(before: GlobalGenerators) -> bool:
    after = GlobalGenerators.capture(before.device)
    pairs = (before.cpu, after.cpu), (before.on_device, after.on_device)
    return any(old is not None and new is not None and not old.equal(new) for old, new in pairs)


def _selected(output: Any, select: Select | None) -> Any:
    if select is None:
        return output
    states = output[LAST]
    return rebuilt(
        output, {LAST: select(states.flatten(0, 1), TokenMap.identity(*states.shape[:2]))}
    )
