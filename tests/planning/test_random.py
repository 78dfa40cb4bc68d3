"""The stock Trainer's batches, with and without lengths, and moves between them and balanced."""

import itertools
import json

import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler

from hf_samplers.data.samplers import PlannedBatchSampler
from hf_samplers.planning.metrics import Usage
from hf_samplers.planning.settings import Settings
from hf_samplers.planning.table import UnknownLengths

from ..helpers.plans import flat, long_tail, real_batches, steps_of

LENGTHS = long_tail(103)
BLIND = UnknownLengths(103)


def sampler(lengths, strategy, size, ranks=1, accumulation=1, weights=None, **options):
    if strategy == "balanced":
        options = {"max_batch_size": size, "cost": "sum", **options}
    return PlannedBatchSampler(
        lengths,
        Settings(strategy, batch_size=size, **options),
        num_replicas=ranks,
        accumulation_steps=accumulation,
        weights=weights,
        allow_fillers=True,
    )


def order(rows, seed):
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed)).tolist()


def moved(old, new):
    new.load_state_dict(json.loads(json.dumps(old.state_dict())))
    return new


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 1), (1, 4), (3, 1), (2, 3)])
def test_the_batches_are_those_of_torch_and_accelerate(ranks, accumulation, drop_last):
    for rows in range(4 * ranks, 60):
        options = {"seed": 5, "drop_last": drop_last}
        ours = sampler(UnknownLengths(rows), "random", 4, ranks, accumulation, **options)
        ours.set_epoch(2)
        announced, batches = len(ours), real_batches(ours)
        stock = BatchSampler(order(rows, 7), 4, drop_last)
        for rank in range(ranks):
            shard = BatchSamplerShard(stock, ranks, rank, even_batches=drop_last)
            assert [batch for batch in batches[rank::ranks] if batch] == list(shard)
        assert announced == len(batches) == ranks * len(BatchSamplerShard(stock, ranks, 0))
        plan = ours.cursor.position.plan
        assert plan.head(len(plan)).sizes.tolist() == list(map(len, batches))
        assert plan.fillers == batches.count([])

        balanced = sampler(
            long_tail(rows), "balanced", 4, ranks, accumulation, stock_tail=True, **options
        )
        balanced.set_epoch(2)
        dealt, per_step = real_batches(balanced), ranks * accumulation
        assert len(dealt) == len(balanced) == announced
        assert max(map(len, dealt)) <= 4
        assert balanced.cursor.position.plan.fillers == dealt.count([])
        assert [*map(set, steps_of(dealt, per_step))] == [*map(set, steps_of(batches, per_step))]


def test_without_shuffling_the_rows_keep_the_data_sets_order():
    assert flat(real_batches(sampler(BLIND, "random", 4, 3, shuffle=False))) == list(range(103))


@pytest.mark.filterwarnings("ignore:.*They are dropped")
@pytest.mark.parametrize(
    "options",
    [
        {"repeats": 2.5},
        {"repeats": 2.5, "drop_last": True, "stock_tail": True},
        {"weights": LENGTHS, "num_samples": 77},
        {"max_row_length": 200, "oversize": "drop"},
    ],
)
def test_draws_and_dropped_rows_give_the_steps_of_balanced(options):
    random, balanced = (sampler(LENGTHS, s, 4, 2, 3, **options) for s in ("random", "balanced"))
    batches = real_batches(random)
    assert len(batches) == len(random)
    steps = [[*map(sorted, steps_of(each, 6))] for each in (batches, real_batches(balanced))]
    assert steps[0] == steps[1]


def test_the_position_counts_a_short_last_step():
    ours = sampler(BLIND, "random", 4, 2, 3)  # 26 batches: four steps and one round
    assert (ours.planner.batches, ours.planner.steps) == (26, 5)
    whole = list(ours)
    for done, step, left in [(0, 0, 5), (6, 1, 4), (8, 1, 3), (24, 4, 1), (26, 5, 0)]:
        ours = sampler(BLIND, "random", 4, 2, 3)
        real_batches(ours, done)
        resumed = moved(ours, sampler(LENGTHS, "random", 4, 2, 3))
        for position in (ours.cursor.position, resumed.cursor.position):
            assert (position.step, position.steps_left, position.share) == (step, left, done / 26)
        assert list(resumed) == whole[done:]
    for _ in range(2):
        ours = moved(ours, sampler(LENGTHS, "balanced", 4, 3, 2))
        assert (ours.cursor.position.step, ours.cursor.position.finished) == (5, True)


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_run_moves_between_layouts_and_keeps_the_stock_steps(steps):
    layouts = [
        (BLIND, "random", 12, 1, 1),
        (LENGTHS, "balanced", 3, 2, 2),
        (BLIND, "random", 4, 1, 3),
        (LENGTHS, "random", 6, 2, 1),
    ]
    for chain in itertools.permutations(layouts):
        seen, before = [], None
        for layout in chain:
            ours, per_step = sampler(*layout), layout[3] * layout[4]
            if before:
                assert moved(before, ours).cursor.position.step == len(seen)
                assert not ours.cursor.position.within.past
            count = None if layout is chain[-1] else steps * per_step
            seen, before = seen + steps_of(real_batches(ours, count), per_step), ours
        assert [*map(set, seen)] == [set(order(103, 0)[at : at + 12]) for at in range(0, 103, 12)]


def test_another_step_size_keeps_the_stock_order():
    first = sampler(LENGTHS, "balanced", 3, 2, 2)
    real_batches(first, 8)
    second = moved(first, sampler(BLIND, "random", 5, 1, 2))
    seen = flat(real_batches(second, 3))
    seen += flat(real_batches(moved(second, sampler(BLIND, "random", 7))))
    assert seen == order(103, 0)[24:]


def test_fingerprints_are_compared_when_both_sides_have_one():
    assert sampler(BLIND, "random", 4).state_dict()["fingerprint"] is None
    with pytest.raises(ValueError, match="other lengths"):
        moved(sampler(LENGTHS, "random", 4), sampler(LENGTHS[::-1], "random", 4))
    with pytest.raises(ValueError, match="103 rows"):
        moved(sampler(BLIND, "random", 4), sampler(UnknownLengths(99), "random", 4))


@pytest.mark.parametrize(("strategy", "done"), [("balanced", 3), ("sortish", 4)])
def test_a_state_that_needs_the_lengths_says_so(strategy, done):
    before = sampler(LENGTHS, strategy, 4, 2, 2)
    real_batches(before, done)
    with pytest.raises(ValueError, match=f"{strategy} strategy.*without the lengths"):
        moved(before, sampler(BLIND, "random", 16))


@pytest.mark.parametrize(
    ("lengths", "strategy", "options", "message"),
    [
        (LENGTHS, "random", {"max_tokens": 9000}, "can't keep a budget"),
        (LENGTHS, "random", {"max_row_length": 9, "oversize": "alone"}, "long row alone"),
        (BLIND, "random", {"max_row_length": 9}, "max_row_length needs the rows' lengths"),
        (BLIND, "balanced", {}, "balanced strategy needs the rows' lengths"),
    ],
)
def test_what_random_batches_cannot_do_raises(lengths, strategy, options, message):
    with pytest.raises(ValueError, match=message):
        sampler(lengths, strategy, 4, **options)


@pytest.mark.parametrize("cost", ["sum", "padded"])
@pytest.mark.parametrize(("ranks", "accumulation"), [(2, 1), (8, 2)])
def test_balanced_with_the_stock_cap_beats_random(ranks, accumulation, cost):
    lengths = long_tail(3000).clip(max=1024)

    def usage(strategy):
        planner = sampler(lengths, strategy, 8, ranks, accumulation, cost=cost).planner
        return Usage.of(planner.plan(0).head(planner.batches), lengths, planner.settings)

    ours, random = usage("balanced"), usage("random")
    assert ours.rows.max() == 8
    assert ours.costs.max() <= random.costs.max()
    assert ours.useful_share >= (0.97 if cost == "sum" else random.useful_share)
