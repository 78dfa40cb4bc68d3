"""What particular plans look like."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from hf_samplers import BalancedBatchSampler, SortishBatchSampler, TokenBudgetBatchSampler
from hf_samplers.planning.budget.cut import cut_sequence
from hf_samplers.planning.metrics import Usage, repeat
from hf_samplers.planning.settings import Settings

from ..helpers.plans import KINDS, as_batches, flat, long_tail, padded, steps_of


def usage(sampler, lengths, ranks, accumulation):
    settings = Settings(
        "sortish", batch_size=1, num_replicas=ranks, accumulation_steps=accumulation
    )
    return Usage.of(as_batches(list(sampler), ranks * accumulation), lengths, settings)


def test_metrics_equal_those_worked_out_by_hand():
    lengths = np.array([4, 2, 3, 3, 10, 2])
    measured = usage([[0, 1], [2, 3], [4], [5]], lengths, 2, 1)
    assert measured.useful_share == 24 / (2 * (8 + 10))
    assert measured.drift == pytest.approx(1.5 / 4.5)
    first, second = (
        as_batches([[0, 1, 2], [3, 4]], 1),
        as_batches([[0, 1], [2, 3, 4]], 1),
    )
    assert repeat(first, second) == 2 / 4


def test_a_late_long_row_does_not_burst_the_budget():
    lengths = [1, 1, 1, 1, 1, 20]
    assert max(padded(lengths, batch) for batch in TokenBudgetBatchSampler(lengths, 50)) <= 50


@pytest.mark.parametrize("ranks", [1, 2])
def test_rows_that_fill_the_budget_run_one_by_one(ranks):
    assert sorted(TokenBudgetBatchSampler([7] * 8, 8, num_replicas=ranks)) == [
        [row] for row in range(8)
    ]


@pytest.mark.parametrize("cost", ["padded", "sum"])
def test_no_batch_is_wasted(cost):
    assert len(list(TokenBudgetBatchSampler([500] * 400 + [2000] * 100, 4000, cost=cost))) == 100


def test_the_sum_cost_packs_what_padding_could_not():
    assert len(TokenBudgetBatchSampler([1, 1, 1, 1, 1, 20], 25, cost="sum")) == 1


def test_spare_room_is_spread_so_no_step_is_a_runt():
    sizes = [len(batch) for batch in TokenBudgetBatchSampler([10] * 1001, 100, num_replicas=4)]
    assert len(sizes) == 104
    assert min(sizes) >= 5


def test_all_limits_hold_together():
    lengths = np.array([2] * 1000 + [512] * 20)
    for batch in TokenBudgetBatchSampler(lengths, 4096, max_batch_size=64, quadratic_length=512):
        longest = lengths[batch].max()
        assert len(batch) <= 64
        assert len(batch) * (longest + longest**2 / 512) <= 4096


def test_two_columns_are_both_grouped_and_both_paid_for():
    lengths = np.random.RandomState(0).randint(5, 200, (200, 2))
    batches = list(TokenBudgetBatchSampler(lengths, 2000))
    assert max(padded(lengths, batch) for batch in batches) <= 2000
    for side in lengths.T:  # a side left to chance would be 57% real
        assert side.sum() / sum(padded(side, batch) for batch in batches) > 0.75


@pytest.mark.parametrize("kind", KINDS.values())
def test_an_oversize_row_is_reported_dropped_or_run_alone(kind):
    lengths = [10] * 50 + [201] + [10] * 49
    size, limit = (200, {}) if kind is TokenBudgetBatchSampler else (5, {"max_row_length": 200})
    limit |= {"num_replicas": 2}
    with pytest.raises(ValueError, match="1 of 100 rows .* 200.* row 50, of length 201.*oversize"):
        kind(lengths, size, **limit)
    with pytest.warns(UserWarning, match="1 of 100 rows.*dropped"):
        assert sorted(flat(kind(lengths, size, oversize="drop", **limit))) == [
            *range(50),
            *range(51, 100),
        ]
    batches = list(kind(lengths, size, oversize="alone", **limit))
    assert [50] in batches
    assert sorted(flat(batches)) == list(range(100))


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize(
    ("kind", "size"), [(TokenBudgetBatchSampler, 2000), (SortishBatchSampler, 8)]
)
@pytest.mark.parametrize(("ranks", "accumulation"), [(2, 1), (1, 2), (4, 2)])
def test_the_costliest_batch_and_the_longest_row_come_first(
    kind, size, ranks, accumulation, window
):
    lengths = np.append(long_tail(1000), 1700)
    batches = list(
        kind(lengths, size, num_replicas=ranks, accumulation_steps=accumulation, sort_window=window)
    )
    first = batches[: ranks * accumulation]
    assert max(padded(lengths, b) for b in first) == max(padded(lengths, b) for b in batches)
    assert 1000 in flat(first)


def test_without_shuffling_the_longest_come_first_in_every_epoch():
    lengths = long_tail(500)
    sampler = TokenBudgetBatchSampler(lengths, 2000, shuffle=False)
    batches = list(sampler)
    assert lengths[flat(batches)].tolist() == sorted(lengths, reverse=True)
    sampler.set_epoch(5)
    assert list(sampler) == batches


@pytest.mark.parametrize(
    ("kind", "size"), [(TokenBudgetBatchSampler, 2000), (SortishBatchSampler, 8)]
)
def test_a_window_of_one_sorts_nothing(kind, size):
    assert flat(kind(long_tail(300), size, shuffle=False, sort_window=1)) == list(range(300))


def test_seed_and_epoch_are_separate_entropy():
    one, other = (TokenBudgetBatchSampler(long_tail(300), 2000, seed=seed) for seed in (0, 1))
    first = list(one)
    one.set_epoch(1)
    assert first != list(one) != list(other)


@pytest.mark.parametrize(
    ("kind", "size"),
    [(TokenBudgetBatchSampler, 2000), (SortishBatchSampler, 8), (BalancedBatchSampler, 8)],
)
def test_drop_last_drops_other_rows_each_epoch(kind, size):
    lengths = long_tail(403)
    sampler, dropped = kind(lengths, size, num_replicas=4, drop_last=True), []
    for epoch in range(30):
        sampler.set_epoch(epoch)
        dropped += set(range(403)) - set(flat(sampler))
    assert max(Counter(dropped).values()) < 12
    assert np.median(lengths[dropped]) == pytest.approx(np.median(lengths), rel=0.2)


@pytest.mark.parametrize(
    ("kind", "size"), [(TokenBudgetBatchSampler, 2000), (SortishBatchSampler, 8)]
)
@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 1), (1, 2), (1, 4), (2, 2)])
def test_step_lengths_show_no_trend_and_no_cycle(kind, size, ranks, accumulation):
    lengths = long_tail(5000)
    sampler = kind(lengths, size, num_replicas=ranks, accumulation_steps=accumulation)
    means = usage(sampler, lengths, ranks, accumulation).mean_lengths[1:]
    means = np.argsort(np.argsort(means)) - (len(means) - 1) / 2
    assert abs(np.corrcoef(means, np.arange(len(means)))[0, 1]) < 3 / np.sqrt(len(means))
    power = np.abs(np.fft.rfft(means)[1:]) ** 2
    assert power.max() / power.mean() < 2.5 * np.log(len(power))  # noise peaks near the log


def test_a_long_tail_leaves_little_padding_waiting_or_drift():
    lengths = long_tail(20_000)
    measured = usage(
        TokenBudgetBatchSampler(lengths, 4096, num_replicas=8, accumulation_steps=2), lengths, 8, 2
    )
    assert measured.useful_share > 0.98
    assert measured.drift < 0.1


def test_a_window_and_a_tolerance_each_give_rows_new_batch_mates():
    def repeats(**options):
        sampler = TokenBudgetBatchSampler(long_tail(8000), 4096, **options)
        first = as_batches(list(sampler), 1)
        sampler.set_epoch(1)
        return repeat(first, as_batches(list(sampler), 1))

    assert max(repeats(sort_window=500), repeats(length_tolerance=0.2)) < repeats() / 2


@pytest.mark.parametrize("kind", [TokenBudgetBatchSampler, BalancedBatchSampler])
def test_the_rows_of_a_step_depend_only_on_the_product(kind):
    lengths, size = long_tail(3200), 2000 if kind is TokenBudgetBatchSampler else 4
    layouts = [kind(lengths, size, num_replicas=r, accumulation_steps=16 // r) for r in (8, 4, 1)]
    steps = [[sorted(step) for step in steps_of(list(sampler), 16)] for sampler in layouts]
    assert steps[0] == steps[1] == steps[2]


def test_balanced_steps_are_those_of_random_shuffling():
    sampler = BalancedBatchSampler(long_tail(250), 4, num_replicas=3, accumulation_steps=2, seed=7)
    sampler.set_epoch(2)
    order = torch.randperm(250, generator=torch.Generator().manual_seed(9)).tolist()
    expected = [sorted(order[at : at + 24]) for at in range(0, 250, 24)]
    assert [sorted(step) for step in steps_of(list(sampler), 6)] == expected


@pytest.mark.parametrize(("ranks", "size"), [(2, 4), (3, 2), (4, 2)])
def test_balanced_splits_as_well_as_brute_force(ranks, size):
    lengths = long_tail(ranks * size * 12)
    batches = list(BalancedBatchSampler(lengths, size, num_replicas=ranks))
    splits = np.array(list(itertools.product(range(ranks), repeat=ranks * size)))
    member = splits[:, None] == np.arange(ranks)[:, None]
    member = member[member.any(axis=2).all(axis=1)]
    for at in range(0, len(batches), ranks):
        step = batches[at : at + ranks]
        best = (member.sum(axis=2) * (member * lengths[flat(step)]).max(axis=2)).max(axis=1).min()
        assert max(padded(lengths, batch) for batch in step) == best


def test_balanced_names_settings_that_fit_the_budget():
    lengths = long_tail(640)
    with pytest.raises(
        ValueError, match=r"batch_size=(\d+) and accumulation_steps=(\d+)"
    ) as caught:
        list(BalancedBatchSampler(lengths, 16, max_tokens=1500, num_replicas=2))
    size, accumulation = (
        int(word.split("=")[1].strip(",).")) for word in str(caught.value).split()[-2:]
    )
    assert size * accumulation == 16
    batches = BalancedBatchSampler(
        lengths, size, max_tokens=1500, num_replicas=2, accumulation_steps=accumulation
    )
    assert max(padded(lengths, batch) for batch in batches) <= 1500


@pytest.mark.parametrize("cost", ["padded", "sum"])
def test_the_vectorised_cut_equals_a_plain_loop_across_chunks(cost):
    lengths, bounds, batch = long_tail(70_000), [0], []
    for row, length in enumerate(lengths.tolist()):
        grown = [*batch, length]
        if (sum(grown) if cost == "sum" else len(grown) * max(grown)) > 3000:
            bounds, grown = [*bounds, row], [length]
        batch = grown
    assert cut_sequence(lengths[:, None], Settings("token_budget", 3000, cost=cost)).tolist() == [
        *bounds,
        70_000,
    ]


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize(
    ("kind", "size"),
    [(TokenBudgetBatchSampler, 3000), (SortishBatchSampler, 8), (BalancedBatchSampler, 8)],
)
def test_each_row_is_drawn_as_often_as_its_weight_says(kind, size, replacement):
    lengths, weights = long_tail(500), np.random.RandomState(1).choice([0, 0.2, 1, 3], 500)
    longest = np.argsort(lengths)[-5:]
    weights[longest] = 0.2
    sampler, epochs = (
        kind(lengths, size, weights=weights, num_samples=120, replacement=replacement),
        400,
    )
    counts = np.zeros(500)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        counts += np.bincount(flat(sampler), minlength=500)
    expected = weights / weights.sum() * 120 * epochs
    assert not counts[weights == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()
    assert abs(counts[longest].sum() - expected[longest].sum()) < 3 * np.sqrt(
        expected[longest].sum()
    )


def test_a_row_too_heavy_to_draw_without_replacement_is_always_drawn():
    sampler = SortishBatchSampler(
        [5] * 10, 2, weights=[100] + [1] * 9, num_samples=4, replacement=False
    )
    for epoch in range(20):
        sampler.set_epoch(epoch)
        assert Counter(flat(sampler))[0] == 1


def test_lengths_whose_products_overflow_32_bits():
    lengths = np.random.RandomState(0).randint(10**9, 2 * 10**9, 100).astype(np.int32)
    for options in ({}, {"pad_to_multiple_of": 2**20}, {"quadratic_length": 1e15}):
        batches = list(TokenBudgetBatchSampler(lengths, 10**10, **options))
        assert max(len(b) * int(lengths[b].max()) for b in batches) <= 10**10
        assert len(batches) < 20


def test_one_absurd_length_allocates_nothing_in_proportion():
    batches = list(SortishBatchSampler([5, 6, 10**12, 7], 2))
    assert sorted(map(sorted, batches)) == [[0, 1], [2, 3]]
