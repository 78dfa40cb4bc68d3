"""Samplers on made-up lengths, and what their batches cost."""

import math
from itertools import islice

import numpy as np
from hypothesis import strategies as st

from hf_samplers import (
    BalancedBatchSampler,
    SortishBatchSampler,
    TokenBudgetBatchSampler,
)
from hf_samplers.planning.plan import Batches

KINDS = {
    "token_budget": TokenBudgetBatchSampler,
    "sortish": SortishBatchSampler,
    "balanced": BalancedBatchSampler,
}


@st.composite
def lengths_arrays(draw):
    rng = np.random.RandomState(draw(st.integers(0, 999)))
    shape = (draw(st.integers(1, 260)), draw(st.sampled_from([1, 1, 2, 3])))
    lengths = {
        "long tail": np.minimum(rng.lognormal(2.5, 1, shape).astype(int), 300),
        "uniform": rng.randint(1, 100, shape),
        "equal": np.full(shape, 7),
        "seconds": rng.uniform(0.3, 20, shape),
    }
    return lengths[draw(st.sampled_from(list(lengths)))]


def cost(lengths, batch, options):
    widths = lengths[batch].astype(float)
    if (multiple := options.get("pad_to_multiple_of", 1)) > 1:
        widths = np.ceil(widths / multiple) * multiple
    widths = widths * options.get("length_scales", 1)
    widths = widths + widths**2 / (options.get("quadratic_length") or math.inf)
    adds_up = np.array(options.get("cost", "padded")) == "sum"
    return np.where(adds_up, widths, widths.max(axis=0, initial=0)).sum()


@st.composite
def setups(draw, lengths):
    by_column = [draw(st.sampled_from(["padded", "sum"])) for _ in range(lengths.shape[1])]
    options = {
        "num_replicas": draw(st.integers(1, 8)),
        "accumulation_steps": draw(st.integers(1, 5)),
        "seed": draw(st.integers(0, 3)),
        "shuffle": draw(st.sampled_from([True, True, False])),
        "cost": draw(st.sampled_from(["padded", "padded", "sum", by_column, by_column])),
        "sort_window": draw(st.sampled_from([None, None, None, 1, 7, 64])),
        "pad_to_multiple_of": draw(st.sampled_from([1, 1, 8])),
        "quadratic_length": draw(st.sampled_from([None, None, 50])),
        "length_tolerance": draw(st.sampled_from([0.01, 0, 0.3])),
        "length_scales": [draw(st.sampled_from([1, 1, 0.25])) for _ in range(lengths.shape[1])],
        "allow_fillers": True,
    }
    strategy = draw(st.sampled_from(list(KINDS)))
    size = draw(st.integers(1, 12))
    if strategy == "token_budget":
        longest = max(cost(lengths, [row], options) for row in range(len(lengths)))
        size = math.ceil(longest * draw(st.floats(1, 8))) + lengths.shape[1]
        options["max_batch_size"] = draw(st.sampled_from([None, 5]))
    return strategy, size, options


def make(lengths, setup, **more):
    strategy, size, options = setup
    return KINDS[strategy](lengths, size, **{**options, **more})


def real_batches(sampler, count=None):
    """The batches of one pass, with each filler emptied."""

    def is_filler(position):
        return not len(position.plan.batch(position.done - 1))

    return [[] if is_filler(sampler.cursor.position) else b for b in islice(sampler, count)]


def flat(batches):
    return [row for batch in batches for row in batch]


def long_tail(rows, seed=0):
    return np.minimum(np.random.RandomState(seed).lognormal(4.5, 0.9, rows).astype(int) + 1, 1500)


def padded(lengths, batch):
    return len(batch) * np.asarray(lengths)[batch].max(axis=0).sum()


def steps_of(batches, per_step):
    return [flat(batches[at : at + per_step]) for at in range(0, len(batches), per_step)]


def as_batches(lists, per_step):
    return Batches.in_order(
        np.concatenate(lists).astype(np.int32), np.array(list(map(len, lists))), per_step
    )
