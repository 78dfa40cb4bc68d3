"""A cost for each length column: text is padded while image patches add up."""

import itertools

import numpy as np
import pytest

from hf_samplers import BalancedBatchSampler, TokenBudgetBatchSampler, TokenBudgetStream
from hf_samplers.planning.balanced import large_steps
from hf_samplers.planning.budget.cut import cut_sequence
from hf_samplers.planning.metrics import Usage
from hf_samplers.planning.settings import Settings

from ..helpers.plans import KINDS, flat, long_tail

COST = ("padded", "sum")
ROWS = np.stack([long_tail(2400), np.random.RandomState(1).choice([0, 64, 256, 900], 2400)], axis=1)


def price(batch):
    return len(batch) * ROWS[batch, 0].max() + ROWS[batch, 1].sum()


def test_the_cut_equals_a_plain_loop():
    bounds = [0]
    for row in range(1, len(ROWS)):
        if price(range(bounds[-1], row + 1)) > 5000:
            bounds.append(row)
    assert cut_sequence(ROWS, Settings("token_budget", 5000, cost=COST)).tolist() == [*bounds, 2400]


def test_a_budget_is_kept_and_used_in_tables_and_streams():
    rows = [{"text": text, "image": image, "row": row} for row, (text, image) in enumerate(ROWS)]
    stream = TokenBudgetStream(
        rows, 8000, cost=COST, length_columns=["text", "image"], sort_window=900
    )
    table = TokenBudgetBatchSampler(ROWS, 8000, cost=COST)
    for batches in (list(table), [[row["row"] for row in batch] for batch in stream]):
        assert sorted(flat(batches)) == list(range(2400))
        assert max(map(price, batches)) <= 8000
        assert ROWS.sum() / (8000 * len(batches)) > 0.87
    assert len(table) < len(TokenBudgetBatchSampler(ROWS, 8000))


def test_a_row_without_an_image_may_fill_the_budget():
    assert list(TokenBudgetBatchSampler([[50, 0]], 50, cost=COST)) == [[0]]


@pytest.mark.parametrize("strategy", KINDS)
def test_the_metrics_equal_costs_worked_out_batch_by_batch(strategy):
    size = 8000 if strategy == "token_budget" else 8
    sampler = KINDS[strategy](ROWS, size, cost=COST, num_replicas=4)
    costs, planner = np.reshape([price(batch) for batch in sampler], (-1, 4)), sampler.planner
    usage = Usage.of(planner.plan(0).head(len(sampler)), ROWS, planner.settings)
    assert usage.loads.tolist() == costs.tolist()
    assert usage.useful_share == pytest.approx(ROWS.sum() / (4 * costs.max(axis=1).sum()))
    assert usage.useful_share > 0.75


@pytest.mark.parametrize("cap", [None, 4])
def test_balanced_comes_near_brute_force(cap):
    batches = list(
        BalancedBatchSampler(ROWS[:240], 4, cost=COST, num_replicas=2, max_batch_size=cap)
    )
    found = best = 0
    for first, second in zip(batches[::2], batches[1::2], strict=True):
        step, sizes = first + second, [cap] if cap else range(1, 5)
        parts = [list(part) for size in sizes for part in itertools.combinations(step, size)]
        best += min(max(price(part), price([*{*step} - {*part}])) for part in parts)
        found += max(price(first), price(second))
    assert found < 1.1 * best


@pytest.mark.parametrize("large_from", [256, 4])
def test_balanced_keeps_a_budget(large_from, monkeypatch):
    monkeypatch.setattr(large_steps, "_MANY_BATCHES", large_from)
    batches = list(BalancedBatchSampler(ROWS, 4, max_tokens=3300, cost=COST, num_replicas=8))
    assert sorted(flat(batches)) == list(range(2400))
    assert max(map(price, batches)) <= 3300


def test_equal_values_mean_the_single_one_and_a_wrong_count_raises():
    one, each = (TokenBudgetBatchSampler(ROWS, 8000, cost=cost) for cost in ("sum", ["sum"] * 2))
    assert one.state_dict() == each.state_dict()
    assert Settings("token_budget", 9, cost=COST).cost_of(1) == each.planner.settings.cost_of(1)
    with pytest.raises(ValueError, match="2 values for 1 length columns"):
        TokenBudgetBatchSampler(ROWS[:, 0], 8000, cost=COST)
    with pytest.raises(ValueError, match="cost must be one of"):
        TokenBudgetBatchSampler(ROWS, 8000, cost=("padded", "packed"))
