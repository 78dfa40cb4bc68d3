"""Choose a layout by trying it on the user's own model, loss and rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from . import anatomy
from .dispatch import Dispatcher
from .examiner import ELSEWHERE, Examiner, Result
from .experiments import failure
from .host import Host
from .packing import Packing
from .probe import Probe, make_probe
from .ranks import reshard
from .rehearsal import Steady, acts_in_training, traceless
from .skipper import Skipper
from .verdict import LAYOUTS, Finding, Unfit, Verdict

Gather = Callable[[Any], list[Any]]
_SUMMARIES = {
    "flat": "The real tokens run in one line",
    "groups": "Rows of like length run in groups",
}


def choose_layout(
    model: nn.Module,
    batch: Any,
    run: Callable[[Any], Any],
    *,
    asked: str = "auto",
    gather: Gather = lambda value: [value],
) -> Verdict:
    """Find the fastest layout that gives the model's stock result. Nothing is changed.

    Args:
        model (`torch.nn.Module`): The model, without DDP around it.
        batch (`Mapping`): A few collated rows, with the longest among them if it is known.
        run (`Callable`): Runs the loss on a copy of the batch that it is given, and returns a
            tensor or a nest of them. Every rank calls it equally often, usually three times.
        asked (`str`, defaults to `"auto"`): One of `LAYOUTS`. `"flat"` and `"groups"` raise
            `ValueError` if they fail the trial.
        gather (`Callable`, defaults to one rank's): Returns a picklable value from every rank.
    """
    if asked not in LAYOUTS:
        raise ValueError(f"skip_padding must be one of {', '.join(LAYOUTS)}, not {asked!r}.")
    if asked == "off":
        return Verdict.off("It was turned off.")
    layouts = ("flat", "groups") if asked == "auto" else (asked,)
    try:
        with Skipper(model, Verdict.off("")):
            return _Trial(model, run, gather, layouts).verdict(batch)
    except Unfit as error:
        cause = str(error)
    if asked != "auto":
        raise ValueError(
            f"The layout {asked!r} failed the trial on this model: {cause}. "
            'Use "auto", which picks a layout that passes, or "off".'
        )
    return Verdict.off(f"{cause[0].upper()}{cause[1:]}.")


@dataclass(frozen=True)
class _Trial:
    """Raises `Unfit` on every rank, or on none."""

    model: nn.Module
    run: Callable[[Any], Any]
    gather: Gather
    layouts: tuple[str, ...]

    def verdict(self, batch: Any) -> Verdict:
        if not any(map(anatomy.takes_tokens, anatomy.trunks_of(self.model))):
            raise Unfit("the model holds no Transformers model that takes tokens")
        try:
            probe, examiner, stock, tolerance = self._observe(batch, narrow=True)
        except Unfit:
            # Some losses need whole rows, such as those with tokens that stand for an image.
            probe, examiner, stock, tolerance = self._observe(batch, narrow=False)
        verdict = self._merge(examiner)

        def skipping(marked: bool) -> list[Tensor]:
            dispatcher = Dispatcher(self.model, verdict)
            dispatcher.marked, dispatcher.least_padding = marked, 0
            values = self._pass(dispatcher, probe, examiner.packings)[0]
            if not any(self.gather(dispatcher.skipped)):
                raise Unfit("the trial had no padding to skip, so the loss may still read some")
            return values

        ours = skipping(marked=False)
        moved = _difference(skipping(marked=True), ours)
        if any(self.gather(moved > 0)):
            # Some kernels add in another order each time.
            noise = _difference(skipping(marked=False), ours)
            reads = moved > min(4 * noise, tolerance)
            self._agree("the head or the loss reads padded positions" if reads else None)
        differs = _difference(ours, stock) > tolerance
        self._agree("skipping padding changes the loss" if differs else None)
        return verdict

    def _observe(self, batch: Any, narrow: bool) -> tuple[Probe, Examiner, list[Tensor], float]:
        seq2seq, pad_id = anatomy.is_seq2seq(self.model), anatomy.pad_id(self.model)
        probe = make_probe(batch, narrow, seq2seq, pad_id)
        examiner = Examiner(self.model, self.layouts, probe)
        values, tolerance = self._pass(examiner, probe, examiner.packings)
        finite = values and all(value.isfinite().all() for value in values)
        self._agree(None if finite else "the loss of the trial's rows isn't a finite number")
        return probe, examiner, values, 3 * tolerance

    def _pass(
        self, dispatcher: Dispatcher, probe: Probe, packings: list[Packing]
    ) -> tuple[list[Tensor], float]:
        """One run of the loss, with the modules of the head as they are in training."""
        resting = {self.model, *dispatcher.holders}
        resting.update(module for trunk in dispatcher.trunks for module in trunk.modules())
        training = filter(acts_in_training, set(self.model.modules()) - resting)
        dispatcher.host = Host(probe.batch, probe.batch)
        values: list[Tensor] = []
        steady = Steady()

        def run() -> None:
            with traceless(self.model, training), steady:
                leaves = tree_leaves(self.run(probe.batch))
                values.extend(_real(one, packings) for one in leaves if isinstance(one, Tensor))

        dispatcher.attach(self)
        objection = exhausted = None
        try:
            objection = failure(run)
        except torch.OutOfMemoryError as error:
            exhausted = str(error) or "Out of memory."
        finally:
            dispatcher.detach()
            reshard(self.model)
        # Memory must not decide the verdict, and a rank that raised alone would hang the others.
        for message in filter(None, self.gather(exhausted)):
            raise torch.OutOfMemoryError(message)
        self._agree(objection and f"the trial of the loss stopped because {objection}")
        return values, steady.tolerance

    def _agree(self, objection: str | None) -> None:
        for found in self.gather(objection):
            if found:
                raise Unfit(found)

    def _merge(self, examiner: Examiner) -> Verdict:
        """The verdict that holds on every rank."""
        own = [examiner.results.get(trunk) for trunk in examiner.trunks]
        heads = {examiner.holders.index(head): found for head, found in examiner.heads.items()}
        ranks = self.gather((own, heads, examiner.inputs))
        results = [_weakest(each) for each in zip(*(rank[0] for rank in ranks), strict=True)]
        layouts = {result.finding.layout for result in results} - {"off"}
        objections = list(dict.fromkeys(one.objection for one in results if one.objection))
        forced_in_vain = len(self.layouts) == 1 and any("turned down" in one for one in objections)
        if not layouts or forced_in_vain:
            raise Unfit("; ".join(objections) or "the loss never calls a Transformers model")
        layout = "groups" if "groups" in layouts else "flat"
        refusals = [refusal for rank in ranks for refusal in rank[1].values() if refusal]
        passed = [head for head in sorted(heads) if all(head in rank[1] for rank in ranks)]
        through_head = bool(passed) and not refusals
        if refusals:
            objections.append(f"the head runs padded because {refusals[0]}")
        summary = _SUMMARIES[layout] + ", through the head and the loss" * through_head
        return Verdict(
            layout,
            through_head,
            "; ".join([f"{summary}, with the stock result", *objections]) + ".",
            tuple(result.finding for result in results),
            tuple(sorted(set().union(*(rank[2] for rank in ranks)))),
            tuple(passed),
        )


def _weakest(results: tuple[Result | None, ...]) -> Result:
    """The slowest layout that any rank found for a trunk, at the sizes that one of them tried."""
    found = [result for result in results if result is not None]
    if len(found) < len(results):
        return Result(Finding("off"))
    return max(
        found, key=lambda one: (LAYOUTS.index(one.finding.layout), ELSEWHERE not in one.objection)
    )


def _real(value: Tensor, packings: list[Packing]) -> Tensor:
    """A result without its padded positions, if it has any."""
    for packing in packings:
        if value.shape[:2] == (packing.rows, packing.width):
            return packing.pack(value).float()
    return value.to(torch.float32, copy=True)


def _difference(ours: list[Tensor], stock: list[Tensor]) -> float:
    """Relative for large values and absolute for small ones, as a loss may be near zero."""
    if [one.shape for one in ours] != [one.shape for one in stock]:
        return float("inf")
    errors = [(a - b).norm() / b.norm().clamp(min=1) for a, b in zip(ours, stock, strict=True)]
    return max(error.nan_to_num(float("inf")).item() for error in errors)
