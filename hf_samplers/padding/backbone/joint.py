"""Start a pass for several batches, and give a call its part of one."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from math import inf
from typing import Any

import torch
from torch import Tensor

from ...base.ranks import in_process_group
from ...base.rng import GlobalGenerators
from ..attention.packed_attention import attention_name
from ..calls.call import MASK, Outer
from ..calls.model_outputs import POOLED, rebuilt, unpacked
from ..checks.choice import Request
from ..host import upload
from ..layouts.packing import ROWS
from ..outputs.missing import BACKBONE
from ..outputs.origins import Frozen
from ..outputs.unpacking import Select
from ..reasons import Reason, Unsupported
from ..run.ahead import (
    Ahead,
    Pass,
    Tokens,
    fitting,
    inputs_of,
    merged,
    modes_of,
    placed,
    slices_from,
    tokens_in,
)
from ..run.notes import Note
from ..run.skip_state import SkipState
from .backbone_runner import BackboneRunner

EACH_ALONE = "Each batch has a pass of its own."
_WORTH_SAYING = 0.75  # of a step's tokens, that more room would leave


class JointRunner(BackboneRunner):
    """A runner that first looks whether its call can be part of a larger pass."""

    def skip(
        self, request: Request, arguments: dict[str, Any], outer: Outer, select: Select | None
    ) -> Any:
        ahead = self._state.ahead
        found = ahead and self._find_pass(ahead, request, outer, select)
        if not (ahead and found):
            return super().skip(request, arguments, outer, select)
        (one, key), call = found, request.call
        rows = one.calls[key][1] + torch.arange(call.rows)
        token_map, tokens = one.part(key, call)
        index, numbers = upload(tokens, call.device), count()
        unpacker = self._unpacker(request, token_map, outer, select)
        unpacker.tolerance = inf if one.is_random else unpacker.tolerance

        def part(name: str, _: Tensor) -> Tensor:
            return unpacker.unpack(select, name, ahead.taken(one, next(numbers), index))

        computed = one.token_map.tokens * call.needed.sum() / one.call.needed.sum()
        self._count(call, computed, call.needed.sum() - computed)
        values = unpacked([one.output], (1, one.token_map.tokens), part)
        if (number := next(numbers)) < len(one.packed):
            return rebuilt(one.output, values | {POOLED: ahead.taken(one, number, rows)})
        return self._backbone.pooled(one.output, values)

    def _find_pass(
        self, ahead: Ahead, request: Request, outer: Outer, select: Select | None
    ) -> tuple[Pass, Any] | None:
        state, call = self._state, request.call
        if not state.is_tested:
            ahead.look_at(self.module)
        is_on = ahead.is_on and not self._backbone.heeds_width
        tokens, modes = (
            inputs_of(call, state.host) if is_on else {},
            modes_of(self.module, call.device),
        )
        if ahead.is_on and not tokens:
            detail = "dynamic RoPE" if self._backbone.heeds_width else "it has more than tokens"
            error = Unsupported(Reason.ONE_BATCH_AT_A_TIME, detail)
            what = EACH_ALONE if self._backbone.heeds_width else "Some batches have their own pass."
            state.notes.miss(EACH_ALONE, what, error)
        found = ahead.find(self, modes, call, tokens) if tokens else None
        if not ahead.ranks.any(found is None):
            return found
        calls = ahead.upcoming(self, modes, tokens) if tokens else {}
        if tokens and not calls and state.is_tested and not torch.is_grad_enabled():
            calls = slices_from(call, ahead.batch, state.host)
        if wrapper := call.wrapper:
            calls = dict(
                takewhile(
                    lambda one: not wrapper.marks_media(one[1]["input_ids"]).any(), calls.items()
                )
            )
        inputs = list(calls.values())
        is_alone, skips = ahead.ranks.maximum(
            len(calls) < 2, not all(one[MASK].all() for one in inputs)
        )
        room = self._room(ahead, calls)
        if is_alone or (skips and ahead.ranks.any(self._needs_padding(select))):
            return None
        for shares in (True, False) if call.on_host else (False,):
            size = -ahead.ranks.maximum(-fitting(inputs, shares, room))[0]
            if shares and not ahead.batch and torch.is_grad_enabled() and self._may_share():
                _note_room(state, inputs, room)
            if size < 2:
                return None
            whole = merged(call, inputs[:size], outer.shifts, state.host)
            joint = replace(self.request(request.forward, whole), room=room)
            make = self._pass(joint, shares, select)
            if not ahead.ranks.any(make is None):
                one = make(placed(dict(list(calls.items())[:size])), modes)  # type: ignore[misc]
                ahead.passes.setdefault(self, []).append(one)
                state.notes.saving("One pass serves several batches of a step.")
                return one, next(iter(calls))
        return None

    def _may_share(self) -> bool:
        """As far as is known, so that more room is advised only where it would be used."""
        refused = self._state.history.refused
        return not any(key == self.name or "sharing" in key for key in refused)

    def _needs_padding(self, select: Select | None) -> bool:
        return self.need()[0] == BACKBONE or self.is_observed(select is not None)

    def _room(self, ahead: Ahead, calls: dict[Any, Tokens]) -> float:
        """Each tower of a model has its own, as the stock run holds a batch of each."""
        state, masks = self._state, [one[MASK] for one in calls.values()]
        # A batch's padding doesn't count where the budget is one of real tokens.
        sizes = (mask.sum() if state.options.must_skip else mask.size for mask in masks)
        key = f"{self.name}: largest batch {next(iter(calls), (0, ''))[1]}"
        state.history.record(key, int(max(sizes, default=0)))
        return ahead.room or state.history.highest(key)

    def _pass(
        self, request: Request, shares: bool, select: Select | None
    ) -> Callable[..., Pass] | None:
        """Runs it, if a layout passes. The result takes the calls and the modes.

        With `shares`, the call has room only if its prefixes take memory once.
        """
        state, call, packed = self._state, request.call, list[Tensor]()
        is_eager = attention_name(self.module.config) == "eager"
        if self.sharding.ranks.any(is_eager and bool(call.scored.any())):
            return None

        def keep(_: str, values: Tensor) -> Tensor:
            packed.append(values)
            return values[None]

        # The user's code may take a gradient through the pass, and so may a lazy output.
        is_twice = not state.is_tested or (select is None and in_process_group())
        for packing, layout in self.chooser.candidates(request):
            keeps_rows = packing.way == ROWS
            if (shares and not packing.shares_prefixes) or (
                keeps_rows and (shares or self.sharding.is_on)
            ):
                break
            packed.clear()
            with suppress(Unsupported):  # where the check would cost more than it saves
                if not self.chooser.passes_check(request, packing, layout):
                    continue
                output, is_random = self._run_packed(request, packing, layout, keep, is_twice)
                if output is None:
                    continue
                packed += [output[POOLED]] if keeps_rows and POOLED in output else []
                generators, modules = (
                    GlobalGenerators.capture(call.device),
                    list(self.module.modules()),
                )
                frozen = None if state.is_tested else Frozen(modules, generators)
                made = layout.token_map, output, frozen, is_random, packed
                return partial(Pass, call, *made)
        return None


def _note_room(state: SkipState, inputs: list[Tokens], room: float) -> None:
    if "room" in state.notes.notes or state.period > 2:
        return
    least, now, rest = tokens_in(inputs, shares=True), 0, inputs
    while rest:
        size = fitting(rest, True, room)
        now, rest = now + tokens_in(rest[:size], shares=True), rest[size:]
    if least < _WORTH_SAYING * now:
        enough = -(-int(least / _WORTH_SAYING) // 128) * 128  # for larger steps too
        state.notes.notes["room"] = Note(
            f"A step computes {now:,} tokens in several passes, of which {least:,} are distinct.",
            advice=f"If it fits in memory, set max_tokens_per_pass={enough} in {{where}}.",
            share=1 - least / now,
        )
