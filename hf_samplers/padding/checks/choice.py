"""Choose the layouts to try for a backbone's call, and check each of them when that is due."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch

from .. import costs, introspection
from ..attention.varlen import Card
from ..calls.call import Call
from ..calls.patches import uncompiled
from ..introspection import Sharding
from ..layouts.flat import Flat
from ..layouts.grouped_rows import Rows
from ..layouts.hybrid import Hybrid
from ..layouts.packing import FLAT, ROWS, WAYS, Backbone, Forward, Layout, Packing, tokens_of
from ..reasons import Reason, Unsupported
from ..run.skip_state import SkipState
from .comparison import BackboneCheck, spare_width, telling_rows, with_one_more_row

_ABOUT_THE_MODEL = (Reason.DEPENDS_ON_BATCH, Reason.KEEPS_STATE)


@dataclass(frozen=True)
class Request:
    """A call, and what kind it is of. Under sharding the kind is the same on all ranks."""

    forward: Forward
    call: Call
    gaps: str  # empty if the rows are padded only on the right
    kind: str
    ways: Sequence[str] = WAYS
    keeps_order: bool = False  # whether the backbone must see all rows and columns as they are
    room: float = 0  # the tokens that a pass for several batches may have


class LayoutChooser:
    """Its decisions follow from the call and the history alone, and are alike on sharded ranks."""

    def __init__(self, backbone: Backbone, name: str, state: SkipState, sharding: Sharding) -> None:
        module: Any = backbone.module
        self.weights_per_layer = introspection.weights_per_layer(module)
        self.refusals: dict[str, Unsupported] = {}  # why the latest call passed over a layout
        # Why it shared no prefixes, and the share of its tokens that they would have saved.
        self.unshared: tuple[Unsupported, float] | None = None
        self._module = module
        self._name = name
        self._backbone = backbone
        self._state = state
        self._sharding = sharding

    def floor(self, device: torch.device) -> float:
        if self._state.options.is_forced or not Card.of(device).is_accelerator:
            return 0
        return costs.launch_floor(self.weights_per_layer)

    def is_too_small(self, per_position: torch.Tensor) -> bool:
        """Whether the batch would be no faster even with nothing left to compute."""
        is_small = not costs.is_faster([0], per_position.numel(), self.floor(per_position.device))
        return is_small and self._state.ahead is None

    def candidates(self, request: Request) -> Iterator[tuple[Packing, Layout]]:
        """From the fastest down, the layouts that haven't failed and that save time."""
        call, asked = request.call, self._state.options.layout
        self.refusals, self.unshared = {}, None
        # A wider batch may change the backbone, as under dynamic RoPE, also if it runs padded.
        self._state.history.record(
            f"{self._name}: widest", *self._sharding.ranks.maximum(call.width)
        )
        for way in (one for one in request.ways if asked in ("auto", Packing(one).layout)):
            if obstacle := self._backbone.obstacle(way, call, request.gaps):
                self.refusals[Packing(way).layout] = Unsupported(
                    Reason.LAYOUT_UNSUPPORTED, obstacle
                )
                continue
            for counts_tokens in (False, True) if request.gaps else (False,):
                packing = Packing(way, counts_tokens)
                if not self._note_refusal(request, packing):
                    yield from self._with_sharing(request, packing)
                if self._note_refusal(request, packing):
                    continue
                layout = self._lay_out(packing, call, inf if request.keeps_order else None)
                if not self._is_worthwhile(layout, call):
                    self.refusals = {}
                    return
                yield packing, layout
                # Its check may have failed just now, perhaps only for cutting the rows.
                if not self._note_refusal(request, packing) and way == ROWS:
                    yield packing, self._lay_out(packing, call, inf)
                    self._note_refusal(request, packing)

    def _with_sharing(self, request: Request, plain: Packing) -> Iterator[tuple[Packing, Layout]]:
        call, packing = request.call, replace(plain, shares_prefixes=True)
        if not self._sharding.ranks.any(bool(call.on_host)):
            return
        layout = self._lay_out(packing, call, inf if request.keeps_order else None)
        pays = layout.shared > costs.LEAST_SAVING * call.mask.sum()
        if pays and isinstance(layout, Flat):
            size = getattr(self._module.config, "hidden_size", 1)
            pays = costs.sharing_pays(layout.segments, layout.shared, size, self.weights_per_layer)
        if not self._sharding.ranks.any(pays) or not self._is_worthwhile(layout, call):
            return
        if not self._note_refusal(request, packing):
            yield packing, layout
        if self._note_refusal(request, packing):
            self.unshared = self.refusals["sharing"], layout.shared / call.mask.sum()

    def _lay_out(self, packing: Packing, call: Call, cost: float | None = None) -> Layout:
        if packing.way == FLAT:
            return Flat(self._backbone, call, packing)
        cost = self._state.options.group_cost if cost is None else cost
        # Each group would gather a sharded layer anew, and hold its whole gradient.
        if self._sharding.is_on or self._state.history.refusal(f"{self._name}: cutting"):
            cost = inf
        elif cost is None:
            cost = 2048 if Card.of(call.device).is_accelerator else 64
        return (Rows if packing.way == ROWS else Hybrid)(self._backbone, call, packing, cost)

    def _is_worthwhile(self, layout: Layout, call: Call) -> bool:
        is_faster = costs.is_faster(layout.passes, self._stock_cost(call), self.floor(call.device))
        return self._sharding.ranks.any(is_faster or self._state.checks_any_batch)

    def _stock_cost(self, call: Call) -> float:
        """In tokens. Each pass beyond the first costs something of its own."""
        floor, sizes = self.floor(call.device), call.sizes or [call.mask.size]
        each = (max(size, floor) for size in sizes) if len(sizes) > 1 else sizes
        return sum(each) + costs.PASS * (len(sizes) - 1)

    # Checks

    def _key(self, packing: Packing, gaps: str) -> str:
        feature = "sharing" if packing.shares_prefixes else packing.layout
        variant = f", {gaps}, {'tokens' if packing.counts_tokens else 'columns'}" if gaps else ""
        return f"{self._name}: {feature}{f' {packing.way}' * (packing.way != FLAT)}{variant}"

    def _note_refusal(self, request: Request, packing: Packing) -> bool:
        """Returns whether there is one. What fails with padding on the right fails for all rows."""
        keys = self._name, self._key(packing, ""), self._key(packing, request.gaps)
        for key in (*keys, f"{self._name}: any sharing" if packing.shares_prefixes else ""):
            if refusal := self._state.history.refusal(key):
                self.refusals["sharing" if packing.shares_prefixes else packing.layout] = refusal
                return True
        return False

    def _refuse(self, request: Request, packing: Packing, error: Unsupported) -> None:
        key = self._name if error.reason in _ABOUT_THE_MODEL else self._key(packing, request.gaps)
        self._state.history.refuse(key, error)

    def refuse_sharing(self, error: Unsupported) -> None:
        self._state.history.refuse(f"{self._name}: any sharing", error)

    def passes_check(self, request: Request, packing: Packing, layout: Layout) -> bool:
        """A check is due once in each period, and for a batch that is larger than any checked.

        Raises `Unsupported` if it would cost more than skipping saves.
        """
        state, call, history = self._state, request.call, self._state.history
        is_cut = isinstance(layout, Rows) and layout.is_cut
        kind = f"{self._key(packing, request.gaps)}; {request.kind}{' cut' * is_cut}"
        covers = self._covers(kind, packing, call, layout)
        if self._sharding.ranks.any(bool(state.unpaid) and call.mask.tobytes() in state.unpaid):
            raise Unsupported(Reason.NOT_WORTH_IT)
        due = [history.is_due(key, *numbers) for key, numbers in covers.items()]
        is_new = f"{kind}; period" not in history.passed
        is_first, is_regular, is_wider, is_larger = self._sharding.ranks.maximum(is_new, *due)
        if not (is_regular or is_wider or is_larger):
            return True
        real = call, layout
        spare = spare_width(call, layout, request.room) if request.room else 0
        may_grow = self._backbone.takes_any_width and packing.way != ROWS and not call.per_row
        if (is_wider or is_larger) and spare > 0 and may_grow and call.ready_masks is None:
            call = with_one_more_row(call, spare)
            layout = self._lay_out(packing, call)
        rows = telling_rows(call, layout)
        pair = call.needed[rows].sum() - tokens_of(call, packing, rows)[0].tokens
        hides_sharing = packing.shares_prefixes and (is_cut or 2 * pair * call.rows < layout.shared)
        is_whole = hides_sharing or (is_larger and packing.way != ROWS)
        whole = layout if self._sharding.ranks.any(bool(is_whole)) else None

        def lay_out(few: Call) -> Layout:
            """Two rows show what cutting does, and the narrow ones what packing does."""
            return self._lay_out(packing, few, 0 if is_cut and few.rows <= 2 else inf)

        # Attention declares that it is causal, and other mixers must show it.
        is_causal = packing.shares_prefixes if packing.way == ROWS else packing.way != FLAT
        check = BackboneCheck(self._module, uncompiled(request.forward), self._sharding, is_causal)
        self._pay(check.cost(call, whole, is_first, is_regular), *real, bool(is_regular))
        try:
            tolerance = check.run(call, rows, lay_out, whole, is_first, is_regular)
        except Unsupported as error:
            if is_cut and error.reason is Reason.DIFFERS:  # as under dynamic RoPE
                history.refuse(f"{self._name}: cutting", error)
                return False
            self._refuse(request, packing, error)
            return False
        state.tolerance = max(state.tolerance, tolerance)
        for key, numbers in self._covers(kind, packing, call, whole or real[1]).items():
            history.record(key, *numbers)
        return True

    def _covers(self, kind: str, packing: Packing, call: Call, layout: Layout) -> dict[str, list]:
        """What a check of this call vouches for, by the history's keys."""
        widest = max(call.width, self._state.history.highest(f"{self._name}: widest"))
        return {
            f"{kind}; period": [self._state.period],
            f"{kind}; widths": [call.width, call.source_width, widest],
            f"{kind}; tokens": [0 if packing.way == ROWS else layout.token_map.tokens],
        }

    def _pay(self, tokens: int, call: Call, layout: Layout, is_regular: bool) -> None:
        """The batches ahead may pay for a regular check or a joint pass's, and for no other."""
        state = self._state
        layers = getattr(self._module.config, "num_hidden_layers", None) or 1
        is_brief = tokens * layers * self.weights_per_layer < costs.FREE_CHECK
        is_training = self._module.training or torch.is_grad_enabled()
        is_free = is_regular and is_brief and (is_training or state.is_own_loop)
        cost = 0 if is_free or state.options.is_forced or state.checks_any_batch else tokens
        batches = max(1, state.horizon // max(1, len(call.sizes)))
        ahead = self._saving(call, layout) * (batches if is_regular or call.sizes else 1)
        if not self._sharding.ranks.any(not cost or cost <= state.history.credit + ahead):
            if self._module.training and not torch.is_grad_enabled():
                state.unpaid.add(call.mask.tobytes())
                state.has_drawn = True
            raise Unsupported(Reason.NOT_WORTH_IT)
        state.history.credit -= 0 if is_regular else cost

    def note_saving(self, call: Call, layout: Layout) -> None:
        self._state.history.credit += self._saving(call, layout)

    def _saving(self, call: Call, layout: Layout) -> int:
        """In tokens of a forward pass. The backward pass costs two more."""
        removed = sum(call.sizes or [call.mask.size]) - sum(layout.passes)
        overhead = min(removed, costs.OVERHEAD * sum(layout.passes))
        saved = max(0, self._stock_cost(call) - sum(layout.passes) - overhead)
        return int(saved) * (3 if torch.is_grad_enabled() else 1)
