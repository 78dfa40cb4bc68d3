"""Where planner 2 differs from planner 1, and that states of planner 1 still go on under it."""

import json
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from hf_samplers import (
    BalancedBatchSampler,
    SortishBatchSampler,
    TokenBudgetBatchSampler,
    TokenBudgetStream,
)
from hf_samplers.planning.balanced import large_steps
from hf_samplers.planning.balanced import plan as balanced
from hf_samplers.planning.budget import chunks
from hf_samplers.planning.budget.cut import cut_buckets
from hf_samplers.planning.metrics import Usage
from hf_samplers.planning.settings import Settings
from hf_samplers.planning.state import make_state, read_state

from ..helpers.plans import cost, flat, long_tail, padded, steps_of


def test_an_epoch_of_planner_1_ends_under_it_and_the_next_has_whole_batches():
    def make():
        return SortishBatchSampler(long_tail(90), 4, max_tokens=10**5, drop_last=True)

    old = make().planner
    old = old.under(replace(old.settings, planner=1)).plan(0)
    expected = [old.batch(index).tolist() for index in range(len(old))]
    assert min(map(len, expected)) < 4
    content = read_state("batches", make().state_dict())
    content["segments"][0]["settings"]["planner"] = 1
    content["segments"][0]["checksum"] = old.checksum
    state, seen = make_state("batches", content), []
    for count in (3, 5, None):
        sampler = make()
        sampler.load_state_dict(state)
        seen += islice(sampler, count)
        state = json.loads(json.dumps(sampler.state_dict()))
    assert seen == expected
    sampler.set_epoch(1)
    assert [len(batch) for batch in sampler] == [4] * 22


@pytest.mark.filterwarnings("ignore:Replaying")
def test_a_streams_pass_keeps_its_planner_over_windows_and_resumes():
    def make():
        rows = [{"length": length} for length in long_tail(90).tolist()]
        return TokenBudgetStream(rows, 10**5, batch_size=4, drop_last=True, sort_window=18)

    content = read_state("stream", make().state_dict())
    content["layout"]["planner"] = 1
    del content["mark"]["planner"]
    first, second = make(), make()
    first.load_state_dict(make_state("stream", content))
    whole = list(first)
    assert min(map(len, whole)) < 4
    first.load_state_dict(make_state("stream", content))
    seen = list(islice(first, 9))
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == whole
    second.set_epoch(1)
    assert {len(batch) for batch in second} == {4}


@pytest.mark.parametrize(("done", "ranks"), [(3, 2), (4, 2), (3, 4)])
def test_a_balanced_state_notices_another_split(done, ranks, monkeypatch):
    def make(ranks):
        return BalancedBatchSampler(long_tail(96), 4, num_replicas=ranks, accumulation_steps=2)

    before, split = make(2), balanced.split_steps
    list(islice(before, done))
    state = before.state_dict()
    make(ranks).load_state_dict(state)
    monkeypatch.setattr(balanced, "split_steps", lambda *step: split(*step)[:, ::-1].copy())
    with pytest.raises(ValueError, match="differs from the one that ran"):
        make(ranks).load_state_dict(state)


def test_drop_last_leaves_out_batches_where_leaving_out_rows_would_lose_a_step():
    lengths = np.array([100] * 5 + [1] * 300)
    sampler = TokenBudgetBatchSampler(lengths, 100, num_replicas=3, drop_last=True)
    for epoch in range(40):
        sampler.set_epoch(epoch)
        batches = list(sampler)
        assert len(batches) == 6
        assert lengths.sum() - lengths[flat(batches)].sum() < 300
        assert sorted([*flat(batches), *sampler.cursor.position.plan.left_out]) == [*range(305)]


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_batch_size": 6},
        {"max_tokens": 3200},
        {"max_row_length": 700, "oversize": "alone"},
        {"cost": "sum"},
        {"cost": "sum", "max_batch_size": 7, "max_row_length": 700, "oversize": "alone"},
    ],
)
def test_large_steps_keep_the_limits_and_nearly_the_share(options, columns, monkeypatch):
    lengths = long_tail(430 * columns).reshape(-1, columns)

    def run():
        sampler = BalancedBatchSampler(lengths, 6, num_replicas=8, accumulation_steps=4, **options)
        plan = sampler.planner.plan(0).head(len(sampler))
        return list(sampler), Usage.of(plan, lengths, sampler.planner.settings).useful_share

    small, small_share = run()
    monkeypatch.setattr(large_steps, "_MANY_BATCHES", 16)
    large, large_share = run()
    assert [*map(sorted, steps_of(large, 32))] == [*map(sorted, steps_of(small, 32))]
    assert large_share > 0.85 * small_share
    for batch in large:
        assert len(batch) <= options.get("max_batch_size", 1000)
        assert cost(lengths, batch, options) <= options.get("max_tokens", np.inf)
        assert len(batch) == 1 or lengths[batch].max() <= options.get("max_row_length", np.inf)


@pytest.mark.parametrize("aim", [np.inf, 300.0])
def test_one_chunk_is_cut_as_the_loop_cuts(aim):
    rng = np.random.RandomState(0)
    tops, counts = rng.randint(1, 60, (200, 3)).astype(float), rng.poisson(2, 200) ** 2
    settings = Settings("token_budget", 1000, max_batch_size=9)
    ours = chunks.cut_in_chunks(tops, counts, settings, aim, least=6)
    assert ours.tolist() == cut_buckets(tops, counts, settings, aim, least=6).tolist()


def test_many_buckets_keep_the_promises(monkeypatch):
    lengths = long_tail(3 * 20_003).reshape(-1, 3)
    plain = len(TokenBudgetBatchSampler(lengths, 5000, num_replicas=8))
    monkeypatch.setattr(chunks, "_MANY_BUCKETS", 100)
    sampler = TokenBudgetBatchSampler(lengths, 5000, num_replicas=8)
    batches = list(sampler)
    assert len(batches) == len(sampler) <= plain * 1.005
    assert sorted(flat(batches)) == list(range(20_003))
    assert max(padded(lengths, batch) for batch in batches) <= 5000
    sampler.set_epoch(1)
    assert set(map(frozenset, sampler)) != set(map(frozenset, batches))
    sortish = list(SortishBatchSampler(lengths, 7, num_replicas=8))
    assert (len(sortish), max(map(len, sortish))) == (2864, 7)
    assert sorted(flat(sortish)) == list(range(20_003))
    for budget in (None, 10**6):
        whole = SortishBatchSampler(lengths, 7, max_tokens=budget, drop_last=True)
        assert [len(batch) for batch in whole] == [7] * (20_003 // 7)


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize(
    "limits", [{}, {"max_batch_size": 7, "max_row_length": 700, "oversize": "alone"}]
)
def test_large_steps_of_real_tokens_are_split_as_small_ones_are(limits, columns, monkeypatch):
    lengths = long_tail(430 * columns).reshape(-1, columns)
    options = {"num_replicas": 8, "accumulation_steps": 4, "cost": "sum", **limits}
    small = list(BalancedBatchSampler(lengths, 6, **options))
    monkeypatch.setattr(large_steps, "_MANY_BATCHES", 16)
    assert list(BalancedBatchSampler(lengths, 6, **options)) == small
