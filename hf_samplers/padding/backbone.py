"""Run each call of one backbone in the fastest layout that its checks allow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import Cache, PreTrainedModel

from ..base.ranks import Ranks
from ..base.rng import GlobalGenerators
from . import costs, introspection
from .attention import attention_name
from .calls import Call, Outer, read_call
from .checks import BackboneCheck
from .kernels import Card
from .layouts import Backbone, Flat, Forward, Groups, Layout, Packing
from .outputs import CACHES, LAST, rebuilt, tensors_of, without_caches
from .patches import uncompiled
from .reasons import Reason, Unsupported, on_all_ranks
from .state import SkipState, Work
from .token_map import TokenMap
from .watch import needing_gradient

# Takes the last hidden states of the tokens and their map, and returns those that a head wants.
Select = Callable[[Tensor, TokenMap], Tensor]

_ABOUT_THE_MODEL = (Reason.DEPENDS_ON_BATCH, Reason.KEEPS_STATE)
_SIZES = "period, width and source width"  # what a check has covered
_SUMMARIES = {
    "flat": "The real tokens run as one packed sequence",
    "groups": "Rows of like length run in groups",
}


@dataclass(frozen=True)
class _Request:
    """A call, and what kind it is of. Under sharding the kind is the same on all ranks."""

    forward: Forward
    call: Call
    select: Select | None
    gaps: str  # empty if the rows are padded only on the right
    kind: str


class BackboneRunner:
    """`ranks` must run the backbone equally often: all if it is sharded, and else only this one."""

    def __init__(self, module: PreTrainedModel, name: str, state: SkipState, ranks: Ranks) -> None:
        self.name = name
        self.is_causal = introspection.is_causal(module)
        self.weights_per_layer = introspection.weights_per_layer(module)
        self._module = module
        self._backbone = Backbone(module)
        self._state = state
        self._ranks = ranks
        self._refusals: dict[str, Unsupported] = {}

    def floor(self, device: torch.device) -> float:
        if self._state.options.is_forced or not Card.of(device).is_accelerator:
            return 0
        return costs.launch_floor(self.weights_per_layer)

    def run(
        self, forward: Forward, arguments: dict[str, Any], outer: Outer, select: Select | None
    ) -> Any:
        """The output of the padded call, with placeholders where the watch or a check allows."""
        request = None
        try:
            request = self._read(forward, arguments, outer, select)
            self._check_nobody_looks_inside(arguments, request.call)
            return self._skip(request, arguments)
        except Unsupported as error:
            reason, detail = error.reason, error.detail
        self._note_padded(reason, detail)
        return self._run_padded(forward, arguments, request.call if request else None, select)

    # What the call is

    def _read(
        self, forward: Forward, arguments: dict[str, Any], outer: Outer, select: Select | None
    ) -> _Request:
        call = on_all_ranks(self._ranks, partial(self._read_call, arguments, outer, select))
        gaps, is_scored = self._ranks.maximum(call.gaps.max(), bool(call.scored.any()))
        features = ["", "left padding", "holes"][gaps] + (" scored" if is_scored else "")
        flags = {name: on for name, on in call.options.items() if name.startswith("output_")}
        flags["autocast"] = torch.is_autocast_enabled(call.device.type)
        flags["training"] = self._module.training
        flags["ready masks"] = call.ready_masks is not None
        words = sorted([*call.per_token, *(name for name, on in flags.items() if on)])
        kind = " ".join([call.device.type, features, *words])
        return _Request(forward, call, select, features, kind)

    def _read_call(self, arguments: dict[str, Any], outer: Outer, select: Select | None) -> Call:
        state = self._state
        if refusal := state.history.refusal(self.name):
            raise refusal
        arguments = _without_cache(arguments, outer.arguments or arguments)
        mask = arguments.get("attention_mask")
        if isinstance(mask, Tensor) and not costs.is_faster(
            [0], mask.numel(), self.floor(mask.device)
        ):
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

    # Choosing a layout

    def _skip(self, request: _Request, arguments: dict[str, Any]) -> Any:
        state, call = self._state, request.call
        self._refusals = {}
        for packing, layout in self._candidates(request):
            needs_placeholders = self._ranks.any(bool(layout.token_map.skipped.any()))
            is_observed = not needs_placeholders or state.check_placeholders(
                self.name, call.mask.shape
            )
            if not self._passes_check(request, packing, layout):
                continue
            if not is_observed:
                return self._observe(request, arguments, packing)
            output = self._run_packed(request, packing, layout)
            if output is not None:
                return output
        if self._refusals:
            raise list(self._refusals.values())[-1]
        self._forget_narrower_checks(call)
        lacks_mask = arguments.get("attention_mask") is None and call.rows > 1
        raise Unsupported(Reason.NO_MASK if lacks_mask else Reason.NOT_WORTH_IT)

    def _candidates(self, request: _Request) -> Iterator[tuple[Packing, Layout]]:
        """From the fastest down, the layouts that haven't failed and that save time."""
        call, asked = request.call, self._state.options.layout
        for name in ("flat", "groups") if asked == "auto" else (asked,):
            for counts_tokens in (False, True) if request.gaps else (False,):
                packing = Packing(name, counts_tokens)
                if name == "flat" and not self._is_refused(request, packing):
                    yield from self._with_sharing(request, packing)
                if self._is_refused(request, packing):
                    continue
                layout = self._lay_out(packing, call)
                if not self._is_worthwhile(layout, call):
                    self._refusals = {}
                    return
                yield packing, layout
                self._is_refused(request, packing)

    def _with_sharing(self, request: _Request, plain: Packing) -> Iterator[tuple[Packing, Layout]]:
        call, packing = request.call, replace(plain, shares_prefixes=True)
        if not self._ranks.any(bool(call.on_host)):
            return
        layout = Flat(self._backbone, call, packing)
        size = getattr(self._module.config, "hidden_size", 1)
        pays = costs.sharing_pays(layout.segments, layout.shared, size, self.weights_per_layer)
        if not self._ranks.any(pays) or not self._is_worthwhile(layout, call):
            return
        if not self._is_refused(request, packing):
            yield packing, layout
        if self._is_refused(request, packing) and self._state.layouts.get(self.name) == "flat":
            self._state.notes.add(
                f"Prefixes aren't shared, which would save {layout.shared / call.mask.sum():.0%} "
                f"of a batch's real tokens. {self._refusals['sharing']}",
                key="no sharing",
            )

    def _lay_out(self, packing: Packing, call: Call) -> Layout:
        if packing.layout == "flat":
            return Flat(self._backbone, call, packing)
        cost = self._state.options.group_cost
        if cost is None:
            cost = 2048 if Card.of(call.device).is_accelerator else 64
        groups = Groups(self._backbone, call, packing, cost)
        most, fewest_rows = self._ranks.maximum(len(groups.passes), -call.rows)
        count = min(most, -fewest_rows)
        if count == len(groups.passes):
            return groups
        return Groups(self._backbone, call, packing, cost, count)

    def _is_worthwhile(self, layout: Layout, call: Call) -> bool:
        is_faster = costs.is_faster(layout.passes, call.mask.size, self.floor(call.device))
        return self._ranks.any(is_faster or self._state.checks_any_batch)

    # Checks

    def _key(self, packing: Packing, gaps: str) -> str:
        feature = "sharing" if packing.shares_prefixes else packing.layout
        variant = f", {gaps}, {'tokens' if packing.counts_tokens else 'columns'}" if gaps else ""
        return f"{self.name}: {feature}{variant}"

    def _is_refused(self, request: _Request, packing: Packing) -> bool:
        """What fails on rows that are padded on the right is refused for all rows."""
        for key in (self.name, self._key(packing, ""), self._key(packing, request.gaps)):
            if refusal := self._state.history.refusal(key):
                self._refusals["sharing" if packing.shares_prefixes else packing.layout] = refusal
                return True
        return False

    def _refuse(self, request: _Request, packing: Packing, error: Unsupported) -> None:
        key = self.name if error.reason in _ABOUT_THE_MODEL else self._key(packing, request.gaps)
        self._state.history.refuse(key, error)

    def _passes_check(self, request: _Request, packing: Packing, layout: Layout) -> bool:
        """A check is due once in each period, and for a batch that is larger than any checked."""
        state, call = self._state, request.call
        kind = f"{self._key(packing, request.gaps)}; {request.kind}"
        key, tokens_key = f"{kind}; {_SIZES}", f"{kind}; tokens"
        sizes = state.period, call.width, call.source_width
        is_first, is_due, is_larger = self._ranks.maximum(
            key not in state.history.passed,
            state.history.is_due(key, *sizes),
            state.history.is_due(tokens_key, layout.token_map.tokens),
        )
        if not (is_first or is_due or is_larger):
            return True
        # Two rows alone might share nothing, and groups must be as many as in training.
        is_whole = is_larger or packing != Packing("flat", packing.counts_tokens)
        check = BackboneCheck(self._module, uncompiled(request.forward), self._ranks)
        lay_out = partial(self._lay_out, packing)
        try:
            tolerance = check.run(call, lay_out, layout if is_whole else None, bool(is_first))
        except Unsupported as error:
            self._refuse(request, packing, error)
            return False
        state.tolerance = max(state.tolerance, tolerance)
        state.history.record(key, *sizes)
        state.history.record(tokens_key, layout.token_map.tokens)
        return True

    def _forget_narrower_checks(self, call: Call) -> None:
        """A wider batch that runs unchecked may change the backbone, as under dynamic RoPE."""
        (width,) = self._ranks.maximum(call.width)
        passed = self._state.history.passed
        for key in list(passed):
            if key.startswith(f"{self.name}:") and key.endswith(_SIZES) and passed[key][1] < width:
                del passed[key]

    # Running

    def _run_packed(self, request: _Request, packing: Packing, layout: Layout) -> Any:
        """None if the pass shows that this layout won't do."""
        state, call, token_map = self._state, request.call, layout.token_map

        def unpack(name: str, packed: Tensor) -> Tensor:
            if name == LAST and request.select is not None:
                return request.select(packed, token_map)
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

    def _observe(self, request: _Request, arguments: dict[str, Any], packing: Packing) -> Any:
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
        return _selected(rebuilt(output, values), request.select)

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
            key = self._key(Packing("flat", shares_prefixes=True), "")
            self._state.history.refuse(key, Unsupported(Reason.RANDOMNESS))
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
        if packing.layout == "groups" and "flat" in self._refusals:
            line += f" `flat` isn't used. {self._refusals['flat']}"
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
