"""Run each call of one backbone in the fastest layout that its checks allow."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...base.ranks import in_process_group
from ...base.rng import GlobalGenerators
from ...base.trusted import has_gradient_hook
from .. import costs, introspection
from ..attention.packed_attention import attention_name
from ..calls.call import MASK, SOURCE, Call, Outer
from ..calls.model_outputs import LAST, Unpack, rebuilt, unpacked, without_caches
from ..calls.patches import uncompiled
from ..calls.reading import read_call, without_cache
from ..calls.wrappers import checksums
from ..checks.choice import LayoutChooser, Request
from ..introspection import Sharding
from ..layouts.packing import Backbone, Forward, Layout, Packing
from ..outputs.lazy import LazyPadded, plain, with_stand_ins
from ..outputs.missing import BACKBONE
from ..outputs.unpacking import Select, States, Unpacker
from ..reasons import Reason, Unsupported, on_all_ranks
from ..run.skip_state import SkipState, TooLargeError, Work
from ..token_map import TokenMap, map_tokens

_VOUCH = 'If that code treats all positions alike, set {layout}="{name}" in {where}.'
_SUMMARIES = {
    "flat": "The real tokens run as one packed sequence",
    "groups": "The feed-forward blocks and projections run on the real tokens",
}


class BackboneRunner:
    def __init__(
        self,
        module: PreTrainedModel,
        name: str,
        state: SkipState,
        sharding: Sharding,
        is_causal: bool,
    ) -> None:
        self.name = name
        self.is_causal = is_causal
        self.module = module
        self._backbone = Backbone(module, is_causal)
        self.chooser = LayoutChooser(self._backbone, name, state, sharding)
        self._state = state
        self.sharding = sharding

    def run(
        self, forward: Forward, arguments: dict[str, Any], outer: Outer, select: Select | None
    ) -> Any:
        """The output of the padded call."""
        request, arguments = None, self._with_plain_tensors(arguments)
        try:
            request = self.read(forward, arguments, outer, select)
            on_all_ranks(self.sharding.ranks, partial(self.check_nobody_looks_inside, arguments))
            return self.skip(request, arguments, outer, select)
        except Unsupported as error:
            why = error.with_traceback(None)  # whose frames would keep the batch's outputs alive
        call, mask = request.call if request else None, (outer.arguments or arguments).get(MASK)
        self._note_padded(why, mask)
        if isinstance(mask, Tensor) and self._is_too_large(len(mask), mask.numel()):
            raise TooLargeError
        self._count(call, call.mask.size if call else 0, 0)
        output = forward(**arguments)
        return rebuilt(output, {LAST: select(States.whole(output[LAST]))}) if select else output

    def is_observed(self, is_selected: bool, fact: str = "observed") -> bool:
        """Whether this pass runs padded, so that learning what its reader needs costs nothing."""
        state = self._state
        is_known = state.is_tested and is_selected and not self.sharding.is_on
        is_new = not state.reader(self.name, self.module).known(fact)
        return self.sharding.ranks.any(state.observes and is_new and not is_known)

    def need(self) -> tuple[int, Reason]:
        """The level up to which the reader gets true values at once, and why."""
        state = self._state
        need = state.reader(self.name, self.module).known("needs")
        need, is_untested = self.sharding.ranks.maximum(
            need, not (state.is_tested or state.is_own_loop)
        )
        if is_untested and self.sharding.is_on:
            return BACKBONE, Reason.UNTESTED_READER
        return need, Reason.READS_PADDING

    # What the call is

    def _with_plain_tensors(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A library's decoder is given the mask of what its encoder has skipped."""
        source, mask = map(arguments.get, SOURCE)
        if isinstance(source, LazyPadded) and getattr(mask, "shape", None) == source.shape[:2]:
            skipped = source.lacking().expand(source.shape)[..., 0].numpy()
            is_masked = not (skipped * self._state.host.read(mask)).any()  # type: ignore[arg-type]
            if is_masked and not introspection.code_inside(self.module, is_vouched=False):
                arguments = arguments | {SOURCE[0]: with_stand_ins(source)}
        return plain(arguments)

    def read(
        self, forward: Forward, arguments: dict[str, Any], outer: Outer, select: Select | None
    ) -> Request:
        call = on_all_ranks(self.sharding.ranks, partial(self._read_call, arguments, outer, select))
        return self.request(forward, call)

    def request(self, forward: Forward, call: Call) -> Request:
        self._state.padding_share = 1 - call.needed.mean()
        gaps, is_scored = self.sharding.ranks.maximum(call.gaps.max(), bool(call.scored.any()))
        features = ["", "left padding", "holes"][gaps] + (" scored" if is_scored else "")
        flags = {name: on for name, on in call.options.items() if name.startswith("output_")}
        flags["autocast"] = torch.is_autocast_enabled(call.device.type)
        flags["training"] = self.module.training
        flags["ready masks"] = call.ready_masks is not None
        flags["looks ahead"] = self.sharding.ranks.any(call.looks_ahead)
        words = sorted([*call.per_token, *(name for name, on in flags.items() if on)])
        kind = " ".join([call.device.type, features, *words])
        return Request(forward, call, features, kind)

    def _read_call(self, arguments: dict[str, Any], outer: Outer, select: Select | None) -> Call:
        state = self._state
        if refusal := state.history.refusal(self.name):
            raise refusal
        arguments = without_cache(arguments, outer.arguments or arguments)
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
        if call.scored.any() and attention_name(self.module.config) == "eager":
            raise Unsupported(Reason.EAGER_LEFT_PADDING)
        return call

    def check_nobody_looks_inside(self, arguments: dict[str, Any]) -> None:
        def wants(name: str) -> bool:
            given = arguments.get(name)
            return bool(getattr(self.module.config, name, False) if given is None else given)

        if wants("output_attentions") or (
            wants("output_hidden_states") and torch.is_grad_enabled()
        ):
            raise Unsupported(Reason.INNER_STATES)
        if error := introspection.code_inside(self.module, self._state.options.is_named):
            layout = "flat" if self._backbone.may_be_flat else "groups"
            advice = _VOUCH.replace("{name}", layout) * (error.reason is not Reason.ROW_ADAPTERS)
            raise Unsupported(error.reason, error.detail, advice)

    # Running

    def skip(
        self, request: Request, arguments: dict[str, Any], outer: Outer, select: Select | None
    ) -> Any:
        state, call = self._state, request.call
        for packing, layout in self.chooser.candidates(request):
            if self._is_too_large(call.rows, sum(layout.passes)):
                raise TooLargeError
            skips = self.sharding.ranks.any(bool(layout.token_map.skipped.any()))
            if skips and (need := self.need())[0] == BACKBONE:
                raise Unsupported(need[1])
            is_observed = skips and self.is_observed(select is not None)
            needs_check = state.checks_any_batch or not is_observed
            if needs_check and not self.chooser.passes_check(request, packing, layout):
                continue
            token_map = TokenMap.identity(*call.mask.shape) if is_observed else layout.token_map
            unpack = self._unpacker(request, token_map, outer, select)
            if is_observed:
                if needs_check:
                    self._note_layout(call, packing, layout, is_random=False)
                return self._observe(request, arguments, partial(unpack.unpack, select))
            # With a way to the weights through the lazy outputs, theirs would be a second gradient.
            is_twice = unpack.has_gradient and (
                in_process_group() or has_gradient_hook(self.module)
            )
            output, is_random = self._run_packed(
                request, packing, layout, partial(unpack.unpack, select), is_twice
            )
            if output is not None:
                unpack.tolerance = inf if is_random else unpack.tolerance
                self._count(call, layout.token_map.tokens, layout.shared)
                return output
        if self.chooser.refusals:
            raise list(self.chooser.refusals.values())[-1]
        needs_mask = call.rows > 1 and not call.source_width  # a decoder goes by its labels
        lacks_mask = needs_mask and arguments.get("attention_mask") is None
        raise Unsupported(Reason.NO_MASK if lacks_mask else Reason.NOT_WORTH_IT)

    def _is_too_large(self, rows: int, tokens: int) -> bool:
        return rows > 1 and tokens > self._state.options.most_tokens

    def _unpacker(
        self, request: Request, token_map: TokenMap, outer: Outer, select: Select | None
    ) -> Unpacker:
        state, call = self._state, request.call
        can_repeat = not self.sharding.is_on and token_map.skipped.any()
        is_known = state.is_tested and select is not None
        return Unpacker(
            self._backbone,
            uncompiled(request.forward) if can_repeat else None,
            call,
            token_map,
            ~call.needed,
            state.reader(self.name, self.module).note_need,
            has_gradient=bool(can_repeat) and torch.is_grad_enabled() and not is_known,
            checks_gradient=outer.is_seq2seq or not state.is_tested,
            is_compiled=uncompiled(request.forward) is not request.forward,
            generators=GlobalGenerators.capture(call.device),
            tolerance=max(4 * state.tolerance, 1e-3),
        )

    def _run_packed(
        self, request: Request, packing: Packing, layout: Layout, unpack: Unpack, is_twice: bool
    ) -> tuple[Any, bool]:
        """The output, or None if this layout won't do, and whether it drew random numbers."""
        state, generators = self._state, GlobalGenerators.capture(request.call.device)
        with self._backbone.not_reentrant() if is_twice else nullcontext():
            output = layout.run(request.forward, unpack)
        is_random = self.sharding.ranks.any(generators.have_drawn())
        state.has_drawn |= is_random and not torch.is_grad_enabled()
        if is_random and self.is_causal and not state.may_share_draws:
            self.chooser.refuse_sharing(Unsupported(Reason.RANDOMNESS))
            state.notes.withdraw("room")
            if packing.shares_prefixes:
                generators.restore()
                return None, is_random
        self.chooser.note_saving(request.call, layout)
        self._note_layout(request.call, packing, layout, is_random)
        return output, is_random

    def _observe(self, request: Request, arguments: dict[str, Any], unpack: Unpack) -> Any:
        """Run padded, and note whether anyone needs the positions that would be skipped."""
        call, output = request.call, request.forward(**arguments)
        self._state.reader(self.name, self.module).note("observed")
        self._count(call, call.mask.size, 0)
        try:
            values = unpacked([output], call.mask.shape, unpack)
        except Unsupported:  # and so will the layout's check be
            values = {LAST: unpack(LAST, output[LAST].flatten(0, 1))} if LAST in output else {}
        return rebuilt(output, without_caches(values)) if values else output

    def _count(self, call: Call | None, computed: float, shared: float) -> None:
        if torch.is_grad_enabled() and not self._state.in_dry_run:
            real, padded = (int(call.mask.sum()), call.mask.size) if call else (0, 0)
            self._state.work.add(Work(real, computed, padded, shared, is_complete=call is not None))

    def _note_layout(self, call: Call, packing: Packing, layout: Layout, is_random: bool) -> None:
        notes, tokens = self._state.notes, layout.token_map.tokens
        self._state.layouts[self.name] = packing.layout
        line = f"{packing.layout}. {_SUMMARIES[packing.layout]}, checked against padded rows."
        if is_random:
            line += " Dropout or noise draws other values than when padded, as with another seed."
        notes.saving(line, packing.layout, is_layout=True)
        if packing.layout == "groups" and "flat" in self.chooser.refusals:
            more = (sum(layout.passes) - tokens) / costs.MIXERS / tokens
            what = f"The mixers run on rows, {1 + more:.1f}× the tokens, as `flat` isn't used."
            notes.miss("mixers", what, self.chooser.refusals["flat"])
        if layout.shared:
            masks = " They share their dropout masks too." if is_random else ""
            notes.saving(f"Prefixes that rows share are computed once.{masks}", "sharing")
        elif self.chooser.unshared:
            notes.miss("no sharing", "Prefixes aren't shared.", *self.chooser.unshared)
        elif (
            self.is_causal
            and call.main == "inputs_embeds"
            and self._state.options.share_prefixes
            and not call.source_width
        ):
            self._note_embeddings(call)

    def _note_embeddings(self, call: Call) -> None:
        if not call.on_host and "no sharing" not in self._state.notes.notes and call.rows > 1:
            values = self._state.host.read(checksums(call.per_token[call.main]))
            share = 1 - map_tokens(call.mask, None, [values])[0].tokens / call.mask.sum()
            error = Unsupported(Reason.EMBEDDINGS)
            self._state.notes.miss("no sharing", "Prefixes aren't shared.", error, share)

    def _note_padded(self, error: Unsupported, mask: Any) -> None:
        state, share = self._state, 0.0
        if error.reason is not Reason.NOT_WORTH_IT:
            state.layouts[self.name], state.last_error = "off", error
        if error.reason.name not in state.notes.notes and getattr(mask, "ndim", 0) == 2:
            share = (state.host.read(mask) == 0).mean()
        state.note_padded(error, share)
