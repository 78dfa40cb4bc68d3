"""Watch one stock pass of the user's loss, and experiment on each trunk and head that it calls."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from . import anatomy
from .calls import LABELS, Call, tensor_names
from .dispatch import Dispatcher
from .experiments import Bench, difference, failure, real_values, small
from .head import packed_labels, padded_again
from .host import IGNORED
from .layouts import Forward
from .packing import Packing
from .probe import Probe
from .ranks import Ranks
from .rehearsal import Steady, acts_in_training, traceless
from .verdict import Finding, Unfit, Verdict

ELSEWHERE = "it failed on another rank"


@dataclass(frozen=True)
class Result:
    """A trunk's finding, and why a better layout was turned down."""

    finding: Finding
    objection: str = ""


class _NotTraining:
    """A false `training` flag that notes whether anyone looked at it."""

    asked = False

    def __bool__(self) -> bool:
        self.asked = True
        return False


class Examiner(Dispatcher):
    """Every call gives its stock result. What was learned is left in the attributes."""

    def __init__(self, model: nn.Module, layouts: tuple[str, ...], probe: Probe) -> None:
        super().__init__(model, Verdict("groups", through_head=True))
        self.results: dict[nn.Module, Result] = {}
        self.heads: dict[nn.Module, str | None] = {}
        self.inputs: set[str] = set()
        self.packings: list[Packing] = []
        self._layouts = layouts
        self._probe = probe
        self._in_head_experiment = False

    def run_trunk(self, module: nn.Module, forward: Forward, arguments: dict[str, Any]) -> Any:
        if self._in_head_experiment:
            return self._for_head(module, forward, self.read(module, arguments))
        self.inputs |= tensor_names(arguments | (self.scope.arguments or {}))
        ranks, call, objection = Ranks(module), None, ELSEWHERE
        try:
            call = self.read(module, arguments)
            self.packings.append(call.packing)
        except Unfit as error:
            objection = str(error)
        if ranks.any(call is None) or call is None:
            self.results.setdefault(module, Result(Finding("off"), objection))
        elif module not in self.results:
            bench = Bench(self.trunks[module], forward, ranks, self.model)
            self.results[module] = self._examine(bench, call)
        return None

    def run_head(
        self, module: nn.Module, trunk: nn.Module, forward: Forward, arguments: dict[str, Any]
    ) -> Any:
        if module in self.heads or self._in_head_experiment:
            return None
        output = forward(**arguments)
        ranks = Ranks(trunk)
        objection = failure(lambda: packed_labels(self.read(module, arguments)))
        skipping = trunk in self.results and self.results[trunk].finding.layout != "off"
        if not ranks.any(objection is not None) and skipping:
            call = self.read(module, arguments)
            self.heads[module] = failure(partial(self._compare_head, module, forward, call))
        return output

    def _examine(self, bench: Bench, call: Call) -> Result:
        def objection(experiment: Any, *args: Any) -> str | None:
            found = failure(partial(experiment, *args))
            return found or ELSEWHERE if bench.ranks.any(found is not None) else None

        if anatomy.has_capacity(bench.trunk.module):
            return Result(Finding("off"), "padding counts towards a router's capacity")
        if found := objection(bench.rows_are_independent, call):
            return Result(Finding("off"), found)
        packing = call.packing
        own = int(packing.sizes[0]), packing.width, packing.total
        longest, width, total = self._probe.sizes.get(packing.width, own)
        objections: list[str] = []
        for layout in self._layouts:
            found = objection(bench.line_keeps_rows_apart, call) if layout == "flat" else None
            found = found or objection(bench.matches_at_length, layout, call, longest, width)
            if not found and layout == "flat":
                found = objection(bench.matches_at_total, call, total)
            if not found:
                finding = Finding(layout, call.kind, longest, width, call.source_width, total)
                return Result(finding, "; ".join(objections))
            objections.append(f"`{layout}` was turned down because {found}")
        return Result(Finding("off"), "; ".join(objections))

    def _for_head(self, module: nn.Module, forward: Forward, call: Call) -> Any:
        """One group will do: the head gets the same values as a line or as rows."""
        spread = partial(self.spread, call.packing)
        return self.trunks[module].groups(forward, call, spread, [slice(0, call.packing.rows)])

    def _compare_head(self, module: nn.Module, forward: Forward, call: Call) -> None:
        """With labels of our own, as the probe's may be too few to show a difference."""
        call = small(call)
        packing = call.packing
        labels = torch.arange(packing.real.size, device=call.device).view(packing.real.shape) % 5
        labels = labels.masked_fill(~packing.on(call.device, "real"), IGNORED)
        given = {name: labels for name in LABELS if call.options.get(name) is not None}
        call = replace(call, options=call.options | given)
        modules = set(module.modules()) - {module, *anatomy.holders_of(module)}
        mode = _NotTraining()
        self._in_head_experiment = self.marked = True
        try:
            with (
                traceless(module, filter(acts_in_training, modules - {self.model})),
                Steady() as steady,
                self.within(arguments=call.arguments),
            ):
                vars(module)["training"] = mode
                stock = forward(**call.arguments)
                with self.within(packed=packing):
                    ours = forward(**call.arguments | packed_labels(call))
        finally:
            self._in_head_experiment = self.marked = False
        if mode.asked:
            raise Unfit("it may act differently in training")
        ours = padded_again(ours, packing, packing.unpack)
        if difference(real_values(ours, packing), real_values(stock, packing)) > steady.tolerance:
            raise Unfit("it changes the head's output")
        # Both come from the same hidden states, so little rounding parts them.
        tolerance = max(steady.tolerance / 30, 4 * torch.finfo(stock["loss"].dtype).eps, 3e-6)
        if not torch.allclose(ours["loss"], stock["loss"], rtol=tolerance, atol=0):
            raise Unfit("it changes the loss")
