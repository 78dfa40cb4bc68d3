"""Find out whether a loss splits over batches, and by which count, in a few dry runs of it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..base.dry_runs.dry_run import NoRandomness, in_eval_mode, is_out_of_memory, perturbed_weights
from ..base.dry_runs.snapshot import is_whole
from ..base.ranks import Ranks
from ..base.rng import fork_rng
from ..batch import tensor_in
from .counts import GIVEN, count_items, units_for
from .sample import Sample

# What to pass as num_items_in_batch: Trainer's count, twice that, none, or this number.
# "across ranks" is Trainer's count too, with average_tokens_across_devices as the user set it.
Items = Literal["stock", "double", "none", "across ranks"] | int

_PERTURBED_TENSORS, _PERTURBED_UP_TO = 3, 2**22
_MOST_ROWS = 4  # in a part
# A loss that sorts its rows splits wherever they happen to be in order, so custom ones see more.
_MORE_ROWS = 12
_SMALL_BATCH = 2**13  # elements in its tensors; such a batch is taken to fit in memory


@dataclass(frozen=True)
class LossRule:
    """How a loss depends on its batch. Checkpoints keep it."""

    unit: str  # the likeliest one, unless the loss splits
    label_key: str = "labels"
    splits: bool | None = None  # None: there is no evidence either way
    sees_padding: bool = False
    uses_count: bool = False  # it is a sum divided by num_items_in_batch
    recounts: bool = False  # Trainer's count is not the one that makes it the model's own mean
    reason: str = ""  # why it isn't exact
    # Averaging the ranks' gradients shrinks a sum. Some losses make up for that, and some don't.
    times_ranks: bool = False  # it does, even where Trainer is told not to count across ranks
    lacks_ranks: bool = False  # it never does, so the stock gradient is too small
    is_own: bool = False  # it is the user's, and hasn't been tried

    @property
    def is_exact(self) -> bool:
        """Whether any regrouping of a step's rows leaves its gradient as it is."""
        return bool(self.splits) and not self.sees_padding

    def count(self, inputs: Any, given: int) -> int:
        return count_items(inputs, given, self.unit, self.label_key)


@dataclass(frozen=True)
class UsersLoss:
    model: nn.Module
    compute: Callable[[Any, Items], torch.Tensor]
    dry_run: Callable[[], AbstractContextManager]  # undoes what `compute` changes
    is_custom: bool = True  # else it is the own loss of a model from Transformers
    ranks: int = 1  # with batches of their own, whose gradients Trainer averages
    counts_across_ranks: bool = True


def find_rule(loss: UsersLoss, sample: Sample, asked: str, label_key: str) -> LossRule:
    """Every rank calls this with the same sample, and gets the same rule.

    `asked` is `auto`, or a unit that the user has named.
    """
    units = units_for(asked, sample.first_collated(range(len(sample.rows)), [0]), label_key)
    check = _SplitCheck(loss, sample, LossRule(units[0], label_key))
    # A new model gives all rows nearly one loss, which every count would fit. So move its head.
    weights = [w for w in loss.model.parameters() if w.requires_grad and is_whole(w)]
    weights = [weight for weight in weights if weight.numel() <= _PERTURBED_UP_TO]
    with perturbed_weights(loss.model, weights[-_PERTURBED_TENSORS:], scale=2):
        try:
            rule = check.judge(units)
        except _NoEvidence as error:
            rule = replace(check.rule, reason=str(error))
    if rule.is_exact and any(isinstance(module, _BatchNorm) for module in loss.model.modules()):
        return replace(rule, sees_padding=True, reason="the model normalises over its batch")
    return rule


def _inner_layers(module: nn.Module) -> Iterator[nn.Module]:
    """What lies inside a Transformers model, where only dropout and the like heed the mode."""
    if hasattr(type(module), "base_model_prefix"):
        yield from list(module.modules())[1:]
    else:
        for child in module.children():
            yield from _inner_layers(child)


class _NotesWeightedMean(NoRandomness):
    """A sample without the rare classes wouldn't show a mean that is weighted by class."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.cross_entropy, functional.nll_loss) and kwargs:
            weight, by_class = kwargs.get("weight"), not args[1].is_floating_point()
            if weight is not None and by_class and kwargs.get("reduction") == "mean":
                self.found |= bool(weight.min() < weight.max())
        return super().__torch_function__(func, types, args, kwargs)


class _WithoutFactor(TorchFunctionMode):
    """Wherever a single number is multiplied or divided by this integer, that is left out."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self._factor = factor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_").removeprefix("r").removeprefix("i")
        if name in ("mul", "div", "truediv") and torch.is_tensor(args[0]) and args[0].numel() == 1:
            args = [1 if type(one) is int and one == self._factor else one for one in args]
        return func(*args, **kwargs or {})


class _NoEvidence(Exception):
    pass


class _SplitCheck:
    """`rule` holds what is known so far, for the case that the evidence runs out."""

    def __init__(self, loss: UsersLoss, sample: Sample, rule: LossRule) -> None:
        self.rule = rule
        self._loss = loss
        self._sample = sample
        self._ranks = Ranks.world()
        self._mode = _NotesWeightedMean()
        self._device = next(loss.model.parameters()).device
        self._sizes: dict[int, int] = {}
        self._known: dict[tuple, float] = {}
        # The user's own modules keep their mode, so that a term for training alone is seen.
        self._resting = list(_inner_layers(loss.model))

    def judge(self, units: list[str]) -> LossRule:
        wide, others, short = self._pick(units[0])
        alone = self._first_value([wide])
        halved = self._value([wide], "double")
        uses_count = alone != 0 and math.isclose(halved, alone / 2, rel_tol=1e-2)
        self.rule = replace(self.rule, uses_count=uses_count)
        if self._mode.found:
            return self._refusal("it is a class-weighted mean")
        if not uses_count and not math.isclose(halved, alone, rel_tol=1e-4):
            return self._refusal("its terms have different denominators")
        if own := uses_count and self._own_unit(wide, units):
            self.rule = replace(self.rule, unit=own, recounts=True)
        rule = self._judge_parts(units, wide, others, short)
        if rule.splits and not math.isclose(self._value([wide], calls=2), alone, rel_tol=1e-5):
            raise _NoEvidence("it changes from one call to the next")
        if not rule.splits or self._loss.ranks == 1:
            return rule
        if self._loss.is_custom and self._looks_across_ranks(wide, [*others, *short], rule.unit):
            return self._refusal("it depends on the other ranks' batches")
        return self._with_rank_factor(rule, wide)

    def _looks_across_ranks(self, row: int, others: list[int], unit: str) -> bool:
        """As a loss does that gathers its own count. In all other dry runs the ranks agree."""
        count = self._count([row], unit)
        other = max(others, key=lambda one: abs(self._count([one], unit) - count))
        beside = self._value([row], elsewhere=other)
        return not math.isclose(beside, self._value([row]), rel_tol=1e-4)

    def _with_rank_factor(self, rule: LossRule, row: int) -> LossRule:
        loss, alone = self._loss, self._value([row])
        if not (loss.counts_across_ranks if rule.uses_count else rule.unit == "sum"):
            return rule
        if math.isclose(self._value([row], "across ranks"), loss.ranks * alone, rel_tol=1e-2):
            return rule
        without = self._value([row], without=loss.ranks) if loss.is_custom else alone
        times_ranks = math.isclose(loss.ranks * without, alone, rel_tol=1e-2)
        return replace(rule, times_ranks=times_ranks, lacks_ranks=not times_ranks)

    def _judge_parts(
        self, units: list[str], wide: int, others: list[int], short: list[int]
    ) -> LossRule:
        unit = self._fitting(units, [[wide], others])
        if unit in ("rows", GIVEN) and self._loss.is_custom and not self._holds_for(unit, short):
            *others, wide = short
        elif unit:
            return replace(
                self.rule, unit=self.rule.unit if self.rule.recounts else unit, splits=True
            )
        if unit := self._fitting_when_padded_alike(units, wide, others):
            reason = "it changes with the padding"
            return replace(self.rule, unit=unit, splits=True, sees_padding=True, reason=reason)
        return self._refusal(
            "it is no mean or sum over rows or tokens: a row's share depends on the others"
        )

    def _holds_for(self, unit: str, rows: list[int]) -> bool:
        with suppress(_NoEvidence):
            return len(rows) < 2 or bool(self._fitting([unit], [[row] for row in rows]))
        return True

    def _fitting_when_padded_alike(
        self, units: list[str], wide: int, others: list[int]
    ) -> str | None:
        """With the widest row in every part, each row is padded as it is in the whole."""
        unit = self._fitting(units, [[wide], [wide, *others]])
        # The others may affect each other, or one of them may affect the widest.
        pairs = [[wide, row] for row in others]
        regrouped = [(pairs, [[wide, *others], *[[wide]] * (len(others) - 1)])]
        regrouped += [([pair, pair], [[wide], [*pair, pair[1]]]) for pair in pairs]
        for parts, other_parts in regrouped:
            with suppress(_NoEvidence):
                unit = unit and self._fitting([unit], parts, other_parts)
        return unit

    def _refusal(self, reason: str) -> LossRule:
        return replace(self.rule, splits=False, recounts=False, reason=reason)

    def _own_unit(self, row: int, units: list[str]) -> str | None:
        """The count that the loss takes when it is given none, if that isn't Trainer's."""

        def is_mean(items: Items) -> bool:
            return math.isclose(self._value([row], items), self._value([row], "none"), rel_tol=1e-5)

        with suppress(_NoEvidence):
            for unit in () if is_mean("stock") else units[:2]:
                if is_mean(max(1, self._count([row], unit))):
                    return unit
        return None

    def _count(self, rows: list[int], unit: str) -> int:
        try:
            return count_items(self._sample.part(rows), len(rows), unit, self.rule.label_key)
        except Exception:  # a collator that drops rows may fail when none is left
            return 0

    def _pick(self, unit: str) -> tuple[int, list[int], list[int]]:
        """Short rows that have labels: the widest, others of as many classes, and the shortest."""
        kinds = {row: self._size_and_class(row) for row in self._labelled_rows(unit)}
        by_size = sorted(kinds, key=lambda row: kinds[row][0])
        *shorter, wide = by_size[: max(3, len(by_size) // 2)]
        classes = {kinds[row][1]: row for row in reversed(by_size) if kinds[row][1] is not None}
        others = [row for row in dict.fromkeys([*shorter[:2], *classes.values()]) if row != wide]
        # A library's loss shows all in two rows, where more might outgrow a small real batch.
        others = others[: _MOST_ROWS if self._loss.is_custom else 1] or [wide] * 2
        wide = max([wide, *others], key=by_size.index)
        self._sizes = {row: size for row, (size, _) in kinds.items()}
        short = [row for count, row in enumerate(by_size, 1) if self._fits([row] * count, 1)]
        return wide, [row for row in others if row != wide] or others, short[:_MORE_ROWS]

    def _labelled_rows(self, unit: str) -> list[int]:
        counts = {row: self._count([row], unit) for row in range(len(self._sample.rows))}
        labelled = [row for row, count in counts.items() if count]
        if not labelled:
            raise _NoEvidence("the sampled rows have no labels")
        # A collator may keep a row when it is alone, and otherwise drop it.
        kept = [row for row in labelled if self._count([row, row], unit) == 2 * counts[row]]
        return kept or labelled

    def _fits(self, rows: list[int], margin: float) -> bool:
        """Whether these rows make a small batch, or one within `margin` times a real one's size."""
        room = margin * self._sample.batch_size * max(self._sizes.values())
        return len(rows) * max(self._sizes[row] for row in rows) <= max(room, _SMALL_BATCH)

    def _size_and_class(self, row: int) -> tuple[int, float | None]:
        inputs = self._sample.part([row])
        if not isinstance(inputs, Mapping):
            raise _NoEvidence("a batch is no dict")
        labels, mask = tensor_in(inputs, self.rule.label_key), tensor_in(inputs, "attention_mask")
        size = sum(own.numel() for own in inputs.values() if torch.is_tensor(own))
        size += 0 if mask is None else int(mask.count_nonzero())
        return size, labels.item() if labels is not None and labels.numel() == 1 else None

    def _first_value(self, rows: list[int]) -> float:
        """Code for training may need gradients or several rows. Then it runs as in evaluation."""
        with suppress(_NoEvidence):
            return self._value(rows)
        self._resting = list(self._loss.model.modules())
        return self._value(rows)

    def _value(
        self,
        rows: list[int],
        items: Items = "stock",
        calls: int = 1,
        elsewhere: int | None = None,
        without: int = 1,
    ) -> float:
        """The loss of the last of `calls` in a row. It is rank 0's, so all take the same turns.

        The other ranks get the row `elsewhere`, if given. `without` is a factor to leave out.
        """
        key = (*rows, None, items, calls, elsewhere, without)
        if key not in self._known:
            own = [elsewhere] if elsewhere is not None and self._ranks.rank else rows
            outcomes = self._ranks.gather(self._attempt(own, items, calls, without))
            for outcome in sorted(outcomes, key=lambda one: isinstance(one, _NoEvidence)):
                if isinstance(outcome, Exception):
                    raise outcome
            self._known[key] = outcomes[0]
        return self._known[key]

    def _attempt(self, rows: list[int], items: Items, calls: int, without: int) -> Any:
        loss = self._loss
        try:
            batches = [self._sample.part(rows) for _ in range(calls)]
            with (
                loss.dry_run(),
                fork_rng(0, self._device),
                in_eval_mode(self._resting),
                torch.no_grad(),
                self._mode,
                _WithoutFactor(without) if without > 1 else nullcontext(),
            ):
                return [float(loss.compute(batch, items).mean()) for batch in batches][-1]
        except Exception as error:  # the user's code may need what only a real step has
            if is_out_of_memory(error):
                return torch.OutOfMemoryError(str(error))
            return _NoEvidence(f"it raised {error!r} in a dry run")

    def _fitting(
        self, units: list[str], parts: list[list[int]], other_parts: list[list[int]] | None = None
    ) -> str | None:
        """The unit under which the parts' losses make that of the whole, or of `other_parts`."""
        other_parts = other_parts or [[row for rows in parts for row in rows]]
        # A pass without gradients needs less memory, but not less for its logits.
        if not all(self._fits(rows, margin=1.5) for rows in other_parts):
            raise _NoEvidence("several rows together might not fit in memory")
        values = [self._value(rows) for rows in (*parts, *other_parts)]
        if not all(map(math.isfinite, values)):
            raise _NoEvidence("it isn't a finite number in a dry run")
        tolerance = max(map(abs, values)) * self._mode.tolerance(self._device) / 2
        if max(values) - min(values) <= tolerance / 4:
            raise _NoEvidence("all sampled rows have the same loss")

        errors = {
            unit: abs(self._combined(unit, parts) - self._combined(unit, other_parts))
            for unit in units
        }
        errors = {unit: math.inf if math.isnan(error) else error for unit, error in errors.items()}
        # What rounding can't tell from the best fit goes to the likelier unit.
        limit = min(tolerance, min(errors.values()) + tolerance / 20)
        return next((unit for unit in units if errors[unit] <= limit), None)

    def _combined(self, unit: str, parts: list[list[int]]) -> float:
        """The loss of all these rows, if it is a sum or a mean over that unit."""
        if unit == "sum":
            return sum(map(self._value, parts))
        counts = [self._count(rows, unit) for rows in parts]
        total = sum(n * self._value(rows) for n, rows in zip(counts, parts, strict=True))
        return total / (sum(counts) or math.nan)
