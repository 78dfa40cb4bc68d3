"""Intercept a model's calls, and run each with as little padding as is known to be exact."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import anatomy
from .attention import recompute
from .calls import FOR_THE_LOSS, LABELS, SOURCE, Call, check_labels, read_call, tensor_names
from .experiments import Bench
from .grouping import cheapest_cut, cut_into
from .head import packed_labels, padded_again
from .host import Host
from .layouts import Forward, Trunk
from .lazy import unpack_lazily
from .limits import Limits
from .outputs import Watch, rebuilt
from .packing import Packing
from .patches import Patch, by_name
from .ranks import Ranks
from .verdict import Finding, Unfit, Verdict

# With less padding than this, moving tokens costs more time and memory than it saves.
WORTH_SKIPPING = 0.04


@dataclass(frozen=True)
class Scope:
    """What the calls around a trunk's were given."""

    arguments: dict[str, Any] | None = None
    seq2seq: bool = False
    generating: bool = False
    # The head wants the last hidden state as a line of these rows.
    packed: Packing | None = None


class Dispatcher:
    """Applies a verdict between `attach` and `detach`."""

    def __init__(self, model: nn.Module, verdict: Verdict, group_cost: float | None = None) -> None:
        self.model = model
        self.verdict = verdict
        self.group_cost = group_cost
        self.host = Host()
        # For the trial: skip however little padding, fill it with values, and tell if any was.
        self.least_padding = WORTH_SKIPPING
        self.marked = False
        self.skipped = False
        self.scope = Scope()
        modules = anatomy.trunks_of(model) if verdict.layout != "off" else []
        findings = verdict.trunks or [Finding(verdict.layout)] * len(modules)
        if len(findings) != len(modules):
            raise ValueError("The verdict on skipping padding was reached for another model.")
        self.trunks = {module: Trunk(module) for module in modules}
        self.holders = anatomy.holders_of(model) if modules else []
        self.findings = dict(zip(modules, findings, strict=True))
        self._limits = {module: Limits(finding) for module, finding in self.findings.items()}
        self._watch = Watch()
        self._patches: list[Patch] = []

    def attach(self, owner: object) -> None:
        heads = self.verdict.heads
        for number, module in enumerate(self.holders):
            through = self.verdict.through_head and (heads is None or number in heads)
            trunk = anatomy.causal_trunk(module) if through else None
            handler = partial(self._holder, module, trunk, anatomy.is_seq2seq(module))
            self._patch(module, owner, handler)
        for module, finding in self.findings.items():
            if finding.layout != "off":
                self._patch(module, owner, partial(self._trunk, module))
            for part in anatomy.configured(module)[1:] if finding.layout == "flat" else []:
                self._patches.append(Patch(part, owner, forward=recompute))

    def detach(self) -> None:
        while self._patches:
            self._patches.pop().remove()

    def cuts(self, packing: Packing, device: torch.device) -> list[slice]:
        """The groups for these rows. An accelerator is no faster below some thousand tokens."""
        default = 64 if device.type == "cpu" else 2048
        return cheapest_cut(packing.sizes, default if self.group_cost is None else self.group_cost)

    def worthwhile(self, packing: Packing) -> bool:
        return packing.total < (1 - self.least_padding) * packing.rows * packing.width

    def read(self, module: nn.Module, arguments: dict[str, Any]) -> Call:
        """Raises `Unfit` if this call must run padded."""
        outer = self.scope.arguments or arguments
        if outer.get("use_cache"):
            raise Unfit("the call asks for a cache")
        if arguments.get("output_attentions") or getattr(module.config, "output_attentions", False):
            raise Unfit("the call asks for attention weights")
        known = self.verdict.inputs
        if known is not None and tensor_names(arguments | outer) - {*known, *FOR_THE_LOSS}:
            raise Unfit("the call has inputs that the trial didn't see")
        decoder = arguments.get(SOURCE[0]) is not None
        labels = {name: outer[name] for name in LABELS if isinstance(outer.get(name), Tensor)}
        mask = arguments.get(SOURCE[1] if decoder else "attention_mask")
        labels = labels or self.host.labels_beside(mask)
        call = read_call(arguments, self.host, labels.get("labels") if self.scope.seq2seq else None)
        if decoder or not self.scope.seq2seq:
            check_labels(call.packing, list(labels.values()), self.host)
        if call.packing.lengths.all():
            return call
        if not self.verdict.through_head or not any(name in outer for name in labels):
            # A pooler reads an empty row's first position.
            raise Unfit("a row is empty")
        return replace(call, packing=Packing(call.packing.lengths.clip(1), call.packing.width))

    def run_trunk(self, module: nn.Module, forward: Forward, arguments: dict[str, Any]) -> Any:
        """The trunk's output, or `None` to run it padded."""
        ranks, call, cuts = Ranks(module), None, []
        with suppress(Unfit):
            call = self.read(module, arguments)
        wanted = call is not None and (self.worthwhile(call.packing) or bool(self.scope.packed))
        refused, wanted = map(bool, ranks.most(call is None, wanted))
        if call is None or refused or not wanted:
            return None
        trunk, limits = self.trunks[module], self._limits[module]
        bench = Bench(trunk, forward, ranks, self.model)
        spread = partial(self.spread, call.packing)
        if self.findings[module].layout == "flat" and limits.allow("flat", call, bench):
            return trunk.flat(forward, call, spread)
        cuts = self.cuts(call.packing, call.device)
        most, fewest_rows = ranks.most(len(cuts), -call.packing.rows)
        count = min(most, -fewest_rows)
        if not limits.allow("groups", call, bench):
            return None
        cuts = cuts if count == len(cuts) else cut_into(call.packing.sizes, count)
        return trunk.groups(forward, call, spread, cuts)

    def run_head(
        self, module: nn.Module, trunk: nn.Module, forward: Forward, arguments: dict[str, Any]
    ) -> Any:
        """The causal model's output, or `None` to run its head padded."""
        try:
            call = self.read(module, arguments)
            labels = packed_labels(call)
        except Unfit:
            return None
        if not self.worthwhile(call.packing):
            return None
        with self.within(packed=call.packing):
            output = forward(**arguments | labels)
        return padded_again(output, call.packing, partial(self._logits, call.packing))

    @contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        before = self.scope
        self.scope = replace(before, **changes)
        try:
            yield
        finally:
            self.scope = before

    def _patch(self, module: nn.Module, owner: object, forward: Any) -> None:
        handlers = {"generate": self._generate} if hasattr(type(module), "generate") else {}
        self._patches.append(Patch(module, owner, forward=forward, **handlers))

    def _generate(self, generate: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        with self.within(generating=True):
            return generate(*args, **kwargs)

    def _holder(
        self,
        module: nn.Module,
        trunk: nn.Module | None,
        seq2seq: bool,
        forward: Forward,
        args: tuple,
        kwargs: dict[str, Any],
    ) -> Any:
        if self.scope.generating:
            return forward(*args, **kwargs)
        arguments = by_name(forward, args, kwargs)
        given = {name: value for name, value in arguments.items() if value is not None}
        if self.scope.arguments is not None:
            # Only the outermost caller can ask for a cache. Inner ones pass the config's default.
            given = {**self.scope.arguments, **{n: v for n, v in given.items() if n != "use_cache"}}
        with self.within(arguments=given, seq2seq=seq2seq or self.scope.seq2seq):
            output = None
            if trunk is not None and self.scope.packed is None and not self.scope.seq2seq:
                as_tuple, arguments = _as_dict(module, arguments)
                output = self.run_head(module, trunk, forward, arguments)
            if output is None:
                return forward(*args, **kwargs)
        return output.to_tuple() if as_tuple else output

    def _trunk(
        self, module: nn.Module, forward: Forward, args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        if self.scope.generating or torch.jit.is_tracing():
            return forward(*args, **kwargs)
        as_tuple, arguments = _as_dict(module, by_name(forward, args, kwargs))
        output = self.run_trunk(module, forward, arguments)
        if output is None and self.scope.packed is None:
            return forward(*args, **kwargs)
        if output is None:
            output = forward(**arguments)
            line = self.scope.packed.pack(output["last_hidden_state"])  # type: ignore[union-attr]
            output = rebuilt(output, {**output, "last_hidden_state": line[None]})
        return output.to_tuple() if as_tuple else output

    def spread(self, packing: Packing, name: str, line: Tensor) -> Tensor:
        self.skipped |= not packing.full
        if name == "last_hidden_state" and self.scope.packed is not None:
            if not np.array_equal(self.scope.packed.lengths, packing.lengths):
                raise Unfit("the head gives its trunk other rows than its own")
            return line[None]
        return self._watch(packing.unpack(line, self.marked), packing)

    def _logits(self, packing: Packing, line: Tensor) -> Tensor:
        return self._watch(unpack_lazily(line, packing, self.marked), packing)


def _as_dict(module: nn.Module, arguments: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether the caller wants a tuple, and the arguments that give named outputs."""
    wanted = arguments.get("return_dict")
    if getattr(module.config, "return_dict", True) if wanted is None else wanted:
        return False, arguments
    return True, arguments | {"return_dict": True}
