"""A bounded number of shapes keeps the promises."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_samplers import SortishBatchSampler, TokenBudgetBatchSampler, TokenBudgetStream
from hf_samplers.planning.metrics import Usage

from ..helpers.plans import cost, flat, lengths_arrays, long_tail, make, real_batches, setups


@st.composite
def shaped_setups(draw, lengths):
    options = {**draw(setups(lengths))[2], "cost": "padded", "sort_window": None}
    options["max_shapes"] = draw(st.sampled_from([2, 3, 5, 16]))
    options["max_batch_size"] = draw(st.sampled_from([None, None, 5]))
    widest = cost(np.maximum(lengths.max(axis=0, keepdims=True), 1), [0], options)
    return "token_budget", int(widest * draw(st.floats(1, 8))) + 1, options


def whole_lengths(data):
    return data.draw(lengths_arrays()).astype(int)


def check_shapes(sampler, batches, lengths, setup):
    _, budget, options = setup
    shapes = [(rows, tuple(np.atleast_1d(width))) for rows, width in sampler.shapes]
    assert len(set(shapes)) == len(shapes) <= options["max_shapes"]
    for rows, width in shapes:
        assert rows * cost(np.array([width]), [0], options) <= budget + 1e-9
        assert rows <= (options["max_batch_size"] or rows)
        assert not any(np.array(width) % options["pad_to_multiple_of"])
    for batch in batches:
        batch = batch or [sampler.planner.table.filler]
        assert (len(batch), sampler.width_of(batch)) in shapes
        assert (lengths[batch] <= sampler.width_of(batch)).all()


@settings(max_examples=50)
@given(st.data())
def test_every_row_once_in_the_listed_shapes(data):
    lengths = whole_lengths(data)
    setup = data.draw(shaped_setups(lengths))
    sampler, ranks = make(lengths, setup), setup[2]["num_replicas"]
    listed = make(lengths, setup, rank=ranks - 1).shapes
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches = real_batches(sampler)
        assert len(batches) == len(sampler)
        assert len(batches) % (ranks * setup[2]["accumulation_steps"]) == 0
        assert sorted(flat(batches)) == list(range(len(lengths)))
        assert all(batches) or max(map(len, batches)) == 1
        assert sampler.shapes == listed
        check_shapes(sampler, batches, lengths, setup)


@settings(max_examples=30)
@given(st.data())
def test_resumes_under_other_settings_keep_every_row_and_the_bound(data):
    lengths = whole_lengths(data)
    seen, state = [], None
    for count in (data.draw(st.integers(0, 12)), data.draw(st.integers(0, 12)), None):
        setup = data.draw(shaped_setups(lengths))
        sampler = make(lengths, setup)
        sampler.load_state_dict(state) if state else sampler.set_epoch(1)
        batches = real_batches(sampler, count)
        check_shapes(sampler, batches, lengths, setup)
        seen += flat(batches)
        state = json.loads(json.dumps(sampler.state_dict()))
    assert sorted(seen) == list(range(len(lengths)))
    sampler.set_epoch(2)
    assert sampler.shapes == make(lengths, setup).shapes


def test_a_resume_keeps_the_list_and_under_the_same_settings_the_batches():
    def make(ranks):
        return TokenBudgetBatchSampler(long_tail(3001), 4000, max_shapes=8, num_replicas=ranks)

    before, same, other, whole = make(2), make(2), make(3), list(make(2))
    real_batches(before, 30)
    for after in (same, other):
        after.load_state_dict(before.state_dict())
    assert (same.shapes, other.shapes) == (make(2).shapes, make(3).shapes)
    assert list(same) == whole[30:]
    assert sorted(flat(other)) == sorted(flat(whole[30:]))


def test_drop_last_keeps_the_list_and_drops_other_rows_each_epoch():
    lengths = long_tail(1003)
    sampler = TokenBudgetBatchSampler(lengths, 3000, max_shapes=4, num_replicas=4, drop_last=True)
    listed, always = sampler.shapes, set(range(1003))
    for epoch in range(8):
        sampler.set_epoch(epoch)
        batches = list(sampler)
        assert len(batches) == len(sampler)
        assert {(len(batch), *sampler.width_of(batch)) for batch in batches} <= set(listed)
        assert len(set(flat(batches))) == len(flat(batches))
        assert lengths.sum() - lengths[flat(batches)].sum() < 4 * 3000
        always -= set(flat(batches))
    assert not always


def test_the_padding_is_near_that_of_the_best_widths():
    lengths = np.repeat([500, 499, 100, 98, 20, 19], [100, 100, 900, 900, 5000, 5001])
    sampler = TokenBudgetBatchSampler(lengths, 4000, max_shapes=4, num_replicas=4)
    assert {width for _, width in sampler.shapes} == {500, 100, 20}
    costs = np.reshape([len(batch) * sampler.width_of(batch)[0] for batch in sampler], (-1, 4))
    share = lengths.sum() / (4 * costs.max(axis=1).sum())
    assert share > 0.95
    planner = sampler.planner
    assert Usage.of(planner.plan(0), lengths, planner.settings).useful_share == pytest.approx(share)


@pytest.mark.parametrize(
    ("lengths", "options", "smallest"),
    [([10] * 101, {}, 2), ([10] * 101 + [300], {"oversize": "alone"}, 3)],
)
def test_too_few_shapes_raise_and_name_the_smallest_that_works(lengths, options, smallest):
    for most in range(1, smallest):
        with pytest.raises(ValueError, match=f"smallest that works is max_shapes={smallest}"):
            len(TokenBudgetBatchSampler(lengths, 100, max_shapes=most, **options))
    sampler = TokenBudgetBatchSampler(lengths, 100, max_shapes=smallest, **options)
    assert len({(len(batch), sampler.width_of(batch)) for batch in sampler}) == smallest


def test_one_shape_serves_where_the_rows_divide_and_for_any_rest():
    before, after = (
        TokenBudgetBatchSampler([10] * 120, 100, max_shapes=1, num_replicas=r, allow_fillers=True)
        for r in (2, 4)
    )
    assert before.shapes == [(10, 10)]
    seen = flat(real_batches(before, 3))
    after.load_state_dict(before.state_dict())
    rest = real_batches(after)
    assert len({len(batch) or 1 for batch in rest}) == len(after.shapes) == 1
    assert sorted(seen + flat(rest)) == list(range(120))


@pytest.mark.parametrize(
    ("kind", "lengths", "options", "message"),
    [
        (TokenBudgetBatchSampler, [1.5], {}, "whole lengths"),
        (TokenBudgetBatchSampler, [1], {"cost": "sum"}, 'a cost of "sum"'),
        (TokenBudgetBatchSampler, [1], {"weights": [1]}, "combined with weights"),
        (TokenBudgetBatchSampler, [1], {"repeats": 2}, "combined with repeats"),
        (TokenBudgetBatchSampler, [1], {"num_samples": 2}, "combined with num_samples"),
        (TokenBudgetBatchSampler, [1], {"sort_window": 2}, "combined with sort_window"),
        (TokenBudgetBatchSampler, [[40, 1], [1, 40]], {}, "costs 80. Raise the budget"),
        (SortishBatchSampler, [1], {}, "Choose token_budget"),
        (TokenBudgetStream, [], {}, "a stream can't give"),
    ],
)
def test_what_has_no_fixed_shapes_raises(kind, lengths, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        list(kind(lengths, 50, max_shapes=4, **options))
