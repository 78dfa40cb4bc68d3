"""Find out whether a loss splits over batches, and by which count, by running it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from ..batch import tensor_in
from ..padding.rehearsal import Steady, traceless
from .counts import SHIFTED, count_items, likely_units
from .sample import Sample

# What to pass as num_items_in_batch: Trainer's count, twice that, none, or this number.
Items = Literal["stock", "double", "none"] | int
Loss = Callable[[Any, Items], torch.Tensor]

_SHAKEN_TENSORS, _SHAKEN_UP_TO = 3, 2**22
_MOST_ROWS = 4  # in a part


@dataclass(frozen=True)
class LossRule:
    """How a loss depends on its batch. Checkpoints keep it."""

    unit: str  # the likeliest one, unless the loss splits
    label_key: str = "labels"
    splits: bool | None = None  # None: the trial couldn't tell
    sees_padding: bool = False
    uses_count: bool = False  # it is a sum divided by num_items_in_batch
    recounts: bool = False  # Trainer's count is not the one that makes it the model's own mean
    reason: str = ""  # why it isn't exact

    @property
    def is_exact(self) -> bool:
        """Whether any regrouping of a step's rows leaves its gradient as it is."""
        return bool(self.splits) and not self.sees_padding

    def count(self, inputs: Any, given: int) -> int:
        return count_items(inputs, given, self.unit, self.label_key)


class _Watch(Steady):
    """Notes a weighted mean, which a sample without the rare classes wouldn't show."""

    weighted_mean = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.cross_entropy, functional.nll_loss) and kwargs:
            weight, by_class = kwargs.get("weight"), not args[1].is_floating_point()
            if weight is not None and by_class and kwargs.get("reduction") == "mean":
                self.weighted_mean |= bool(weight.min() < weight.max())
        return super().__torch_function__(func, types, args, kwargs)


@contextmanager
def _shaken(model: nn.Module) -> Iterator[None]:
    """A new model gives all rows nearly one loss, which every count would fit. So move its head."""
    plain = [
        weight
        for weight in model.parameters()
        if weight.requires_grad and 0 < weight.numel() <= _SHAKEN_UP_TO
    ]
    sharded = any(type(w.data) is not torch.Tensor or hasattr(w, "ds_id") for w in plain)
    sharded |= any(hasattr(module, "_fsdp_wrapped_module") for module in model.modules())
    originals = [] if sharded else [(weight, weight.data) for weight in plain[-_SHAKEN_TENSORS:]]
    try:
        for weight, data in originals:
            scale = 2 / math.sqrt(data[0].numel()) if data.ndim > 1 else 0.5
            weight.data = data + scale * torch.randn(data.shape).to(data)
        yield
    finally:
        for weight, data in originals:
            weight.data = data


def try_loss(
    model: nn.Module, loss: Loss, sample: Sample, world: Any, asked: str, label_key: str
) -> LossRule:
    """Every rank calls this with the same sample, and gets the same rule.

    `asked` is `auto`, or a unit that the user has named.
    """
    trial = _Trial(loss, sample, world, label_key)
    likely = likely_units(sample.first_collated(range(len(sample.rows)), [0]), label_key)
    if asked == "tokens":
        likely = [unit for unit in likely if unit in ("tokens", SHIFTED)] or ["tokens"]
    elif asked != "auto":
        likely = [unit for unit in likely if unit.endswith(asked)] or [asked]
    rule = LossRule(likely[0], label_key)
    # A compiler would keep the trial's shapes.
    with (
        traceless(model, ()),
        _shaken(model),
        torch.compiler.set_stance("force_eager"),
        trial.watch,
    ):
        try:
            rule = trial.judge(rule, likely + ["sum"] * (asked == "auto"))
        except _Undecided as error:
            rule = replace(rule, unit=trial.own or rule.unit, recounts=trial.own is not None)
            rule = replace(rule, uses_count=trial.uses_count, reason=str(error))
    if rule.is_exact and any(isinstance(module, _BatchNorm) for module in model.modules()):
        return replace(rule, sees_padding=True, reason="the model normalises over its batch")
    return rule


class _Undecided(Exception):
    pass


class _Trial:
    def __init__(self, loss: Loss, sample: Sample, world: Any, label_key: str) -> None:
        self._loss, self._sample, self._world, self._label_key = loss, sample, world, label_key
        self._known: dict[tuple[tuple[int, ...], Items], float] = {}
        self.watch, self.uses_count = _Watch(), False
        self.own: str | None = None

    def judge(self, rule: LossRule, units: list[str]) -> LossRule:
        wide, others = self._pick(units[0])
        alone, halved = self._value([wide]), self._value([wide], "double")
        self.uses_count = alone != 0 and math.isclose(halved, alone / 2, rel_tol=1e-2)
        rule = replace(rule, uses_count=self.uses_count)
        if self.watch.weighted_mean:
            return replace(rule, splits=False, reason="it is a class-weighted mean")
        if not self.uses_count and not math.isclose(halved, alone, rel_tol=1e-4):
            return replace(rule, splits=False, reason="its terms have different denominators")
        self.own = own = self._own_unit(wide, units) if self.uses_count else None
        if unit := self._fitting(units, [wide], others):
            return replace(rule, unit=own or unit, splits=True, recounts=own is not None)
        # With the wide row in both parts, every row is padded as it is in the whole.
        if unit := self._fitting(units, [wide], [wide, *others]):
            reason = "it changes with the padding"
            return replace(rule, unit=unit, splits=True, sees_padding=True, reason=reason)
        reason = "it is no mean or sum over rows or tokens: a row's share depends on the others"
        return replace(rule, splits=False, reason=reason)

    def _own_unit(self, row: int, units: list[str]) -> str | None:
        """The count that the loss takes when it is given none, if that isn't Trainer's."""

        def is_mean(items: Items) -> bool:
            return math.isclose(self._value([row], items), self._value([row], "none"), rel_tol=1e-5)

        with suppress(_Undecided):
            for unit in () if is_mean("stock") else units[:2]:
                if is_mean(max(1, self._count([row], unit))):
                    return unit
        return None

    def _count(self, rows: list[int], unit: str) -> int:
        try:
            return count_items(self._sample.part(rows), len(rows), unit, self._label_key)
        except Exception:  # a collator that drops rows may fail when none is left
            return 0

    def _pick(self, unit: str) -> tuple[int, list[int]]:
        """Short rows that have labels: the widest of them, and others of as many classes."""
        found, rows = [], range(len(self._sample.rows))
        counts = {row: self._count([row], unit) for row in rows}
        # A collator may keep a row when it is alone, and otherwise drop it.
        kept = [row for row in rows if self._count([row, row], unit) == 2 * counts[row] > 0]
        for row in kept or filter(counts.get, rows):
            inputs = self._sample.part([row])
            if not isinstance(inputs, Mapping):
                raise _Undecided("a batch is no dict")
            labels, mask = tensor_in(inputs, self._label_key), tensor_in(inputs, "attention_mask")
            size = sum(own.numel() for own in inputs.values() if torch.is_tensor(own))
            size += 0 if mask is None else int(mask.count_nonzero())
            found.append(
                (size, row, labels.item() if labels is not None and labels.numel() == 1 else None)
            )
        if not found:
            raise _Undecided("the trial's rows have no labels")
        found.sort(key=lambda entry: entry[:2])
        *shorter, (_, wide, _) = found[: max(3, len(found) // 2)]
        classes = {kind: row for _, row, kind in reversed(found) if kind is not None}
        others = [row for _, row, _ in shorter[:2]] + list(classes.values())
        others = [row for row in dict.fromkeys(others) if row != wide][:_MOST_ROWS] or [wide] * 2
        wide = max([wide, *others], key=[row for _, row, _ in found].index)
        return wide, [row for row in others if row != wide] or others

    def _value(self, rows: list[int], items: Items = "stock") -> float:
        """Rank 0's, so that all ranks take the same turns."""
        key = (tuple(rows), items)
        if key not in self._known:
            value: float | str
            try:
                value = float(self._loss(self._sample.part(rows), items).mean())
            except Exception as error:  # the user's code may need what only a real step has
                value = f"it raised {error!r} in the trial"
            values = self._world.gather(value)
            if failures := [own for own in values if isinstance(own, str)]:
                raise _Undecided(failures[0])
            self._known[key] = float(values[0])
        return self._known[key]

    def _fitting(self, units: list[str], first: list[int], second: list[int]) -> str | None:
        """The unit under which the two parts' losses make that of the whole."""
        parts, whole = [self._value(first), self._value(second)], self._value(first + second)
        if not all(map(math.isfinite, (*parts, whole))):
            raise _Undecided("it isn't a finite number in the trial")
        scale = max(map(abs, (*parts, whole)))
        tolerance = scale * self.watch.tolerance / 3
        if max(*parts, whole) - min(*parts, whole) <= tolerance / 4:
            raise _Undecided("all rows have the same loss in the trial")

        def error(unit: str) -> float:
            if unit == "sum":
                return abs(sum(parts) - whole)
            counts = [self._count(rows, unit) for rows in (first, second)]
            mixed = sum(count * part for count, part in zip(counts, parts, strict=True))
            return abs(mixed / sum(counts) - whole) if sum(counts) else math.inf

        errors = {unit: error(unit) for unit in units}
        # What rounding can't tell from the best fit goes to the likelier unit.
        limit = min(tolerance, min(errors.values()) + tolerance / 20)
        return next((unit for unit in units if errors[unit] <= limit), None)
