"""The five promises, as properties of every strategy, cost and window."""

import json
import math
import os
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hf_samplers import (
    SortishBatchSampler,
    TokenBudgetBatchSampler,
    TokenBudgetStream,
)

from ..helpers.plans import KINDS, cost, flat, lengths_arrays, make, real_batches, setups


def tokens(lengths, rows, options):
    return cost(lengths, list(rows), {**options, "cost": "sum"})


@settings(max_examples=250)
@given(st.data())
def test_every_row_once_in_equal_steps_within_the_limits(data):
    lengths = data.draw(lengths_arrays())
    strategy, size, options = setup = data.draw(setups(lengths))
    sampler, ranks = make(lengths, setup), options["num_replicas"]
    announced = len(sampler)
    assert announced % (ranks * options["accumulation_steps"]) == 0
    for epoch in range(3):
        sampler.set_epoch(epoch)
        batches, real = list(sampler), real_batches(sampler)
        assert len(batches) == announced == len(sampler)
        assert all(batches)
        assert sorted(flat(real)) == list(range(len(lengths)))
        if strategy != "balanced" and not all(real):
            assert max(map(len, real)) == 1, "a filler stands where a batch could have been split"
        if strategy == "token_budget":
            assert max(cost(lengths, batch, options) for batch in batches) <= size + 1e-9
        most = size if strategy == "sortish" else options.get("max_batch_size")
        assert max(map(len, batches)) <= (most or len(lengths))
    rank = data.draw(st.integers(0, ranks - 1))
    own = make(lengths, setup, rank=rank)
    own.set_epoch(2)
    assert list(own) == batches[rank::ranks]
    assert len(own) == announced // ranks


@settings(max_examples=100)
@given(st.data())
def test_drop_last_keeps_whole_steps_of_distinct_rows(data):
    lengths = data.draw(lengths_arrays())
    strategy, size, options = setup = data.draw(setups(lengths))
    options.update(
        num_replicas=min(options["num_replicas"], 3),
        accumulation_steps=min(options["accumulation_steps"], 2),
    )
    sampler = make(lengths, setup, drop_last=True, allow_fillers=False)
    per_step = options["num_replicas"] * options["accumulation_steps"]
    try:
        announced = len(sampler)
    except ValueError as error:
        assert "drop_last" in str(error)
        most = options.get("max_batch_size") if strategy == "token_budget" else size
        if not (most and len(lengths) < most * per_step):
            assert strategy == "token_budget"
            assert tokens(lengths, range(len(lengths)), options) <= size * (per_step - 1) + 1e-9
            needed = len(
                make(lengths, setup, num_replicas=1, accumulation_steps=1, sort_window=None)
            )
            assert needed < per_step or options["sort_window"]
        return
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches = list(sampler)
        assert len(batches) == announced
        assert max(Counter(flat(batches)).values()) == 1
        if strategy == "token_budget":
            assert max(cost(lengths, batch, options) for batch in batches) <= size + 1e-9
            # Within windows, an epoch's order may need a step more than every epoch can fill.
            spare = per_step * (2 if options["sort_window"] else 1)
            left_out = sorted(set(range(len(lengths))) - set(flat(batches)))
            assert tokens(lengths, left_out, options) < size * spare
            assert len(left_out) < (options["max_batch_size"] or math.inf) * spare
        else:
            assert len(flat(batches)) == len(lengths) - len(lengths) % (size * per_step)
        if strategy == "sortish":
            assert {len(batch) for batch in batches} == {size}


@settings(max_examples=30)
@given(st.data())
def test_drop_last_gives_whole_batches_under_a_budget_that_never_binds(data):
    lengths = data.draw(lengths_arrays())
    options = {**data.draw(setups(lengths))[2], "drop_last": True, "max_batch_size": None}
    size, accumulation = data.draw(st.integers(1, 6)), min(options["accumulation_steps"], 2)
    options.update(num_replicas=1, accumulation_steps=accumulation)
    assume(len(lengths) >= size * accumulation)
    del options["allow_fillers"]
    capped = {**options, "max_batch_size": size}
    rows = [{"length": row, "number": number} for number, row in enumerate(lengths.tolist())]
    columns = {"length_columns": lambda row: row["length"]}
    for batches in (
        SortishBatchSampler(lengths, size, max_tokens=10**7, **options),
        TokenBudgetBatchSampler(lengths, 10**7, **capped),
        TokenBudgetStream(rows, 10**7, batch_size=size, **columns, **options),
        TokenBudgetStream(rows, 10**7, **columns, **capped),
    ):
        count = len(lengths) // (size * accumulation) * accumulation
        assert [len(batch) for batch in batches] == [size] * count


@settings(max_examples=80)
@given(st.data())
def test_no_step_holds_only_fillers(data):
    lengths = data.draw(lengths_arrays())[: data.draw(st.integers(1, 24))]
    strategy, size, options = data.draw(setups(lengths))
    ranks, accumulation = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    options.update(num_replicas=ranks, accumulation_steps=accumulation, max_batch_size=1)
    draw = {
        "repeats": data.draw(st.sampled_from([1, 1.2, 1.5, 2.5])),
        "num_samples": data.draw(st.sampled_from([None, 5, 13])),
    }
    sampler = make(lengths, (strategy, size if strategy == "token_budget" else 1, options), **draw)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches, per_step = real_batches(sampler), ranks * accumulation
        assert len(batches) == len(sampler)
        assert len(flat(batches)) == round((draw["num_samples"] or len(lengths)) * draw["repeats"])
        assert all(any(batches[at : at + per_step]) for at in range(0, len(batches), per_step))


@settings(max_examples=40)
@given(st.data())
def test_resume_from_every_step_the_last_included(data):
    lengths = data.draw(lengths_arrays())[:60]
    setup = data.draw(setups(lengths))
    rank = data.draw(st.integers(0, setup[2]["num_replicas"] - 1))
    sampler, other_rank = make(lengths, setup, rank=rank), make(lengths, setup, rank=0)
    for each in (sampler, other_rank):
        each.set_epoch(3)
    states, batches = [sampler.state_dict()], []
    for batch, _ in zip(sampler, other_rank, strict=True):
        batches.append(batch)
        states.append(json.loads(json.dumps(sampler.state_dict())))
        assert states[-1] == other_rank.state_dict()
    sampler.set_epoch(4)
    next_epoch = list(sampler)
    for done, state in enumerate(states):
        resumed = make(lengths, setup, rank=rank)
        resumed.load_state_dict(state)
        resumed.set_epoch(3)
        assert len(resumed) == len(batches)
        assert list(resumed) == batches[done:]
    resumed.set_epoch(4)
    assert list(resumed) == next_epoch


@settings(max_examples=150)
@given(st.data())
def test_any_chain_of_changes_yields_each_row_once(data):
    lengths = data.draw(lengths_arrays())
    seen, state = [], None
    for _ in range(data.draw(st.integers(1, 4))):
        sampler = make(lengths, data.draw(setups(lengths)))
        sampler.load_state_dict(state) if state else sampler.set_epoch(1)
        seen += flat(real_batches(sampler, data.draw(st.integers(0, 20))))
        state = json.loads(json.dumps(sampler.state_dict()))
    sampler = make(lengths, data.draw(setups(lengths)))
    sampler.load_state_dict(state)
    assert sorted(seen + flat(real_batches(sampler))) == list(range(len(lengths)))
    sampler.set_epoch(2)
    assert sorted(flat(real_batches(sampler))) == list(range(len(lengths)))


@settings(max_examples=80)
@given(st.data())
def test_draws_keep_the_steps_constant_and_copies_apart(data):
    lengths = data.draw(lengths_arrays())
    strategy, size, options = setup = data.draw(setups(lengths))
    rows, repeats = data.draw(st.integers(1, len(lengths))), data.draw(st.sampled_from([1, 1.5, 3]))
    replacement = data.draw(st.booleans())
    weights = data.draw(st.sampled_from([None, lengths[:, 0] + 1]))
    sampler = make(
        lengths, setup, weights=weights, num_samples=rows, repeats=repeats, replacement=replacement
    )
    per_step = options["num_replicas"] * options["accumulation_steps"]
    for epoch in range(4):
        sampler.set_epoch(epoch)
        batches = real_batches(sampler)
        assert len(batches) == len(sampler)
        assert len(flat(batches)) == round(rows * repeats)
        if strategy == "token_budget":
            assert max(cost(lengths, batch, options) for batch in batches if batch) <= size + 1e-9
        if not replacement:
            assert set(Counter(flat(batches)).values()) <= {math.floor(repeats), math.ceil(repeats)}
            for at in range(0, len(batches), per_step):
                step = flat(batches[at : at + per_step])
                assert len(step) == len(set(step))


@pytest.mark.parametrize("kind", KINDS.values())
def test_no_global_generator_is_touched(kind):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before = states()
    for options in ({}, {"sort_window": 9}, {"weights": np.arange(96) + 1}):
        list(kind(np.arange(96) % 16 + 1, 16, **options))
    assert states() == before


PLANS = """
import hashlib, numpy as np, hf_samplers as h
rng, digest = np.random.RandomState(0), hashlib.sha256()
whole = rng.randint(1, 60, 6000) * rng.randint(1, 30, 6000)
kinds = {h.TokenBudgetBatchSampler: 9000, h.SortishBatchSampler: 10, h.BalancedBatchSampler: 10}
variants = [{"cost": "sum"}, {"sort_window": 500}, {"weights": whole}, {"quadratic_length": 9000}]
for lengths in (whole, whole / 7, np.stack([whole, whole[::-1]], 1)):
    for options in ({}, *variants):
        for kind, size in kinds.items():
            sampler = kind(lengths, size, num_replicas=4, accumulation_steps=2, **options)
            digest.update(str(list(sampler)).encode())
print(digest.hexdigest())
"""


@pytest.mark.slow
def test_the_plan_is_the_same_whatever_vector_instructions_numpy_uses():
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found")
    if not found:
        pytest.skip("this NumPy has no optional vector instructions to turn off")
    digests = {
        subprocess.run(
            [sys.executable, "-c", PLANS],
            env={**os.environ, "NPY_DISABLE_CPU_FEATURES": disabled},
            capture_output=True,
            check=True,
        ).stdout
        for disabled in ("", " ".join(found))
    }
    assert len(digests) == 1
