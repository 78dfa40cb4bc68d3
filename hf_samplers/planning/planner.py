"""The plan of any epoch, as a pure function of the lengths, the settings and the epoch number."""

import copy
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from . import seeds
from .advice import format_arguments, sizes, with_fewer_rows
from .balanced.plan import BalancedPlan
from .budget.arrange import RowsToBatch
from .plan import Batches, Plan, Shapes
from .sampling.draw import Draw, copies_apart
from .sampling.mixture import Sources, SourceShare
from .settings import Settings, without_shapes
from .shapes.rows import ShapedRows
from .steps import StepsPlan, batch_count
from .table import CostTable

# (rows, seed) → the order in which the stock Trainer shuffles that many rows.
Permutation = Callable[[int, int], np.ndarray]


def fingerprint_of(lengths: np.ndarray, weights: np.ndarray | None, sources: Sources | None) -> str:
    """A digest of the data that plans depend on. It doesn't depend on the arrays' data types."""
    lengths = lengths.reshape(len(lengths), -1)
    digest = hashlib.sha256(str(lengths.shape).encode())
    arrays = [lengths] if weights is None else [lengths, weights]
    if sources is not None:
        digest.update(json.dumps(sources.names).encode())
        arrays.append(sources.ids)
    for array in arrays:
        for start in range(0, len(array), 1 << 16):
            digest.update(array[start : start + (1 << 16)].astype("<f8", order="C").data)
    return digest.hexdigest()[:32]


class Planner:
    def __init__(
        self,
        table: CostTable,
        settings: Settings,
        weights: np.ndarray | None,
        stock_order: Permutation,
        sources: Sources | None = None,
    ) -> None:
        self.table = table
        self.settings = settings
        self.weights = weights
        self.draw = Draw(table, settings, weights, sources)
        self.sources, self._stock_order = sources, stock_order
        _check_table(table, settings, weights)
        self.rest_shapes: Shapes | None = None

    def under(self, settings: Settings) -> "Planner":
        """A planner for the same rows under other settings."""
        if settings == self.settings and settings.planner == self.settings.planner:
            return self
        job = ("num_replicas", "accumulation_steps", "agreed_steps")
        same_prices = replace(self.settings, **{k: getattr(settings, k) for k in job}) == settings
        table = self.table if same_prices else CostTable(self.table.source, settings)
        return Planner(table, settings, self.weights, self._stock_order, self.sources)

    def with_shapes(self, shapes: Shapes | None) -> "Planner":
        """The planner of a resumed epoch whose rest has these shapes; None: of a whole epoch."""
        if shapes is self.rest_shapes:
            return self
        planner = copy.copy(self)
        planner.rest_shapes = shapes
        return planner

    @property
    def shapes(self) -> Shapes | None:
        """What the batches are padded to, under `max_shapes`."""
        return (self.rest_shapes or self._shaped.shapes) if self.settings.max_shapes else None

    def width_of(self, batch_rows: Sequence[int] | np.ndarray) -> tuple[int, ...]:
        """The width in each length column to pad a batch of these rows to, under `max_shapes`."""
        if self.shapes is None:
            raise ValueError("Batches have no fixed widths unless max_shapes is set.")
        longest = self.table.lengths[batch_rows].max(axis=0, keepdims=True)
        return tuple(self.shapes.widths_for(np.array([len(batch_rows)]), longest)[0].tolist())

    @property
    def mixture(self) -> list[SourceShare]:
        """Each source's part in an epoch. Empty without a mixture."""
        return self.draw.mixture.summary if self.draw.mixture else []

    @cached_property
    def _shaped(self) -> ShapedRows:
        return ShapedRows(self.table, self.settings, self.table.kept)

    @cached_property
    def fingerprint(self) -> str | None:
        """None where the lengths are unknown."""
        if not self.table.has_lengths:
            return None
        return fingerprint_of(self.table.lengths, self.weights, self.sources)

    @cached_property
    def steps(self) -> int:
        """Steps in every epoch."""
        settings = self.settings
        if settings.agreed_steps is not None:
            return settings.agreed_steps
        if settings.keeps_order:
            steps = -(-batch_count(self.draw.layer_sizes, settings) // settings.batches_per_step)
        elif settings.max_shapes:
            steps = self._shaped.whole_steps()
        else:
            steps = sum(self._layer_steps)
        if steps == 0:
            raise ValueError(
                f"drop_last leaves nothing to train on: {self.draw.count} rows don't fill one step "
                f"of {settings.batches_per_step} batches. Turn drop_last off, or lower the batch "
                "size, the budget or the accumulation."
            )
        return steps

    @property
    def batches(self) -> int:
        """Batches in every epoch, over all ranks."""
        steps = self.steps  # raises if there are none
        if self.settings.keeps_order:
            return batch_count(self.draw.layer_sizes, self.settings)
        return steps * self.settings.batches_per_step

    @property
    def _sorts_alike(self) -> bool:
        """Whether sorting all its rows gives every epoch the same number of batches."""
        return self.draw.is_fixed and not self.settings.costs_differ

    @cached_property
    def _layer_steps(self) -> list[int]:
        settings, sizes = self.settings, self.draw.layer_sizes
        if settings.agreed_steps is not None:
            return [settings.agreed_steps // len(sizes)] * len(sizes)
        is_known = self._sorts_alike and settings.sort_window is None
        steps = self._everything.whole_steps() if is_known else self._steps_with_margin()
        # Every step needs a row.
        return [steps if settings.planner == 1 else min(steps, size) for size in sizes]

    @cached_property
    def _everything(self) -> RowsToBatch:
        return RowsToBatch(self.table, self.settings, None)

    def _pools(self, rng: np.random.RandomState) -> list[RowsToBatch]:
        layers = self.draw.layers(self.draw.rows(rng))
        return [
            RowsToBatch(self.table, self.settings, x, self.settings.sort_window) for x in layers
        ]

    def _steps_with_margin(self) -> int:
        """Steps per layer, from sample epochs, where the number of batches varies by epoch."""
        settings = self.settings
        varies = settings.shuffle and (settings.max_tokens or len(self.table.alone))
        samples = min(max(100_000 // self.draw.copies, 2), 24) if varies else 1
        counts, steps = [], []
        for sample in range(samples):
            rng = self._rng(seeds.PILOT, sample) if varies else self._rng(seeds.DRAW, 0, 0)
            for pool in self._pools(rng):
                counts.append(pool.fewest)
                steps.append(pool.whole_steps())
        if settings.drop_last:
            return min(steps)
        if not varies:
            return max(steps)
        if self._sorts_alike:
            # An epoch that needs more steps than this sorts more widely, and then it fits.
            count = max(*counts, self._everything.fewest)
        else:
            margin = (max(counts) - min(counts)) // 2 + max(counts) // 500 + 1
            count = min(max(counts) + margin, math.ceil(self.draw.copies / self.draw.layer_count))
        return math.ceil(count / settings.batches_per_step)

    def _rng(self, purpose: int, epoch: int, *path: int) -> np.random.RandomState:
        return seeds.generator(self.settings.seed, purpose, epoch * self.settings.shuffle, *path)

    def plan(self, epoch: int) -> Plan:
        settings, _ = self.settings, self.steps  # raises if there are none
        if settings.keeps_order:
            self.check_epochs([epoch])
            return self.random_steps(epoch)
        if settings.max_shapes:
            return self._shaped.planned(self._rng(seeds.ARRANGE, epoch), self._undrawn)
        if self._sorts_alike and settings.sort_window is None and not settings.drop_last:
            pools = [self._everything] * self.draw.layer_count
        else:
            pools = self._fitting_pools(epoch, max(self._layer_steps))
        rng = self._rng(seeds.ARRANGE, epoch)
        layers = zip(pools, self._layer_steps, strict=True)
        return self._join([self._arrange(*layer, rng) for layer in layers], self._undrawn)

    def _fitting_pools(self, epoch: int, steps: int) -> list[RowsToBatch]:
        count = steps * self.settings.batches_per_step
        for attempt in itertools.count():
            pools = self._pools(self._rng(seeds.DRAW, epoch, attempt))
            if self.settings.drop_last:
                break
            pools = [self._widened(pool, count) for pool in pools]
            # The margin makes a draw that doesn't fit too rare to bend the frequencies.
            if all(pool.fewest <= count for pool in pools):
                break
        return pools

    def _widened(self, pool: RowsToBatch, count: int) -> RowsToBatch:
        while pool.window and pool.fewest > count:
            pool = RowsToBatch(self.table, self.settings, pool.rows, pool.window * 2)
        return pool

    def _arrange(self, pool: RowsToBatch, steps: int, rng: np.random.RandomState) -> Batches:
        if not self.settings.drop_last:
            return pool.arrange(steps, rng)
        assert pool.rows is not None
        if steps == 0:
            return replace(self.nothing, left_out=pool.rows)
        kept = pool.trimmed(steps)
        left_out, per_step = pool.rows[kept.size :], self.settings.batches_per_step
        if self.settings.planner > 1 and not pool.whole_batches:
            cost = math.fsum(self.table.costs[left_out])
            batches = max(cost / self.settings.budget, len(left_out) / self.settings.most_rows)
            if batches >= per_step:
                # Leaving out rows freed batches too slowly, so leave out batches.
                return pool.arrange(steps, rng)
        return replace(kept.arrange(steps, rng), left_out=left_out)

    def _join(self, layers: list[Batches], left_out: np.ndarray) -> Batches:
        if len(layers) > 1:
            layers.sort(key=lambda layer: -self.table.costs[layer.rows].max(initial=0))
        plan = Batches.joined(layers)
        return replace(plan, left_out=np.concatenate([plan.left_out, left_out]))

    @property
    def nothing(self) -> Batches:
        empty = np.zeros(0, np.int32)
        return Batches.in_order(empty, empty, self.settings.batches_per_step)

    @property
    def _undrawn(self) -> np.ndarray:
        """Oversize rows that a resume under a higher limit would still have to run."""
        return self.table.dropped if self.draw.takes_all else self.table.dropped[:0]

    def random_steps(self, epoch: int) -> StepsPlan:
        if self.draw.takes_all and self.settings.shuffle:
            rows = self._stock_order(len(self.table), self.settings.seed + epoch)
            if len(self.table.dropped):
                rows = rows[~np.isin(rows, self.table.dropped)]
        else:
            rows = self.draw.rows(self._rng(seeds.DRAW, epoch))
        return self.in_order(self.draw.layers(rows), self._undrawn)

    def in_order(self, layers: list[np.ndarray], left_out: np.ndarray) -> StepsPlan:
        """Without lengths, a balanced plan that is replayed has its steps but not its batches."""
        splits = self.settings.strategy == "balanced" and self.table.has_lengths
        kind = BalancedPlan if splits else StepsPlan
        return kind.of(self.table, self.settings, layers, left_out)

    def check_epochs(self, epochs: Iterable[int]) -> None:
        """Raise if a balanced step of these epochs can't be split within the limits."""
        has_limits = self.settings.max_tokens or len(self.table.alone)
        if self.settings.strategy == "balanced" and has_limits:
            epochs = list(epochs)
            self._check_fit(lambda planner: all(planner.random_steps(e).fits() for e in epochs))

    def _check_fit(self, fits: Callable[["Planner"], bool]) -> None:
        if fits(self):
            return
        settings = smaller = self.settings
        while smaller is settings or not fits(self.under(smaller)):
            # Batches of one row always fit, so this ends.
            smaller = with_fewer_rows(settings, (smaller.batch_size or 0) - 1) or smaller
        limit = f"the budget of {settings.budget:.15g}" if settings.max_tokens else "the limits"
        raise ValueError(
            f"A balanced step of {settings.rows_per_step} rows doesn't fit in "
            f"{settings.batches_per_step} batches within {limit}. The same steps fit with "
            f"batch_size={smaller.batch_size} and accumulation_steps={smaller.accumulation_steps} "
            f"(training arguments: {format_arguments(sizes(smaller))})."
        )

    def plan_rest(self, rows: np.ndarray, epoch: int, segment: int, shuffled: bool) -> Plan:
        """Plan the `rows` that earlier settings left of an epoch, in as many steps as they need."""
        settings, rng = self.settings, self._rng(seeds.ARRANGE, epoch, segment)
        too_long = np.isin(rows, self.table.dropped)
        rows, left_out = rows[~too_long], rows[too_long]
        if not settings.shuffle:
            rows = np.sort(rows)
        elif not shuffled:
            rows = rng.permutation(rows)
        if not len(rows):
            return self.nothing
        if settings.max_shapes:
            return ShapedRows(self.table, settings, rows, like=self._shaped).planned(rng, left_out)
        layers = copies_apart(rows, self.draw.layer_count)
        if settings.keeps_order:
            self._check_fit(lambda planner: planner.in_order(layers, left_out).fits())
            return self.in_order(layers, left_out)
        pools = [RowsToBatch(self.table, settings, layer, settings.sort_window) for layer in layers]
        return self._join([self._arrange(p, p.whole_steps(), rng) for p in pools], left_out)


def _check_table(table: CostTable, settings: Settings, weights: np.ndarray | None) -> None:
    """Raise for settings that can't hold for these rows."""
    has_exact_rows = settings.strategy == "sortish" and settings.drop_last and settings.max_tokens
    if has_exact_rows and table.widest * settings.most_rows > settings.budget:
        raise ValueError(
            f"With drop_last, sortish batches have exactly {settings.batch_size} rows, and "
            f"that many long rows exceed the budget of {settings.budget:.15g}. "
            "Lower the batch size, or choose token_budget."
        )
    if settings.max_shapes and weights is not None:
        raise ValueError(without_shapes("weights"))
    if settings.max_shapes and table.lengths.dtype.kind == "f":
        raise ValueError(
            "max_shapes needs whole lengths to pad to. Count samples or frames instead of "
            "seconds, and set length_scales to keep the budget's unit."
        )
