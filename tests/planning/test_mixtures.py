"""Mixtures by tokens, checked by counting what the samplers yield."""

import json
import re

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

from hf_samplers import SortishBatchSampler, TokenBudgetBatchSampler, TokenBudgetStream
from hf_samplers.data.samplers import PlannedBatchSampler
from hf_samplers.planning.settings import Settings
from hf_samplers.planning.table import UnknownLengths

from ..helpers.plans import flat, long_tail, real_batches

LABELS = np.random.RandomState(0).choice(["web", "code", "chat"], 900, p=[0.8, 0.05, 0.15])
LENGTHS = long_tail(900) // np.where(LABELS == "chat", 8, 1) * np.where(LABELS == "code", 2, 1) + 1
SHARES = {"web": 2, "code": 2, "chat": 1}
STRATEGIES = ["token_budget", "sortish", "balanced", "random"]


def mixed(strategy, ranks=2, lengths=LENGTHS, **options):
    size = {"max_tokens": 4000} if strategy == "token_budget" else {"batch_size": 8}
    shares = {} if "mixture_temperature" in options else {"mixture_shares": SHARES}
    options = {"mixture_column": LABELS, "allow_fillers": True, **shares, **options}
    return PlannedBatchSampler(lengths, Settings(strategy, **size), num_replicas=ranks, **options)


def check_epoch(rows, shares):
    draws = np.bincount(rows, minlength=900)
    for name, share in shares.items():
        own = name == LABELS
        assert (
            abs(draws[own] @ LENGTHS[own] / (draws @ LENGTHS) - share / sum(shares.values()))
            <= 0.01
        )
        assert np.ptp(draws[own]) <= 1
    return draws


@pytest.mark.parametrize("rows", [None, 150, 2500])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_epoch_meets_the_shares_in_the_same_steps(strategy, rows):
    sampler, epochs = mixed(strategy, num_samples=rows), []
    for epoch in range(5):
        sampler.set_epoch(epoch)
        batches = real_batches(sampler)
        assert len(batches) == len(sampler)
        epochs.append(check_epoch(flat(batches), SHARES))
        assert epochs[-1].sum() == (rows or 900)
    assert (epochs[0] != epochs[1]).any()
    for source in sampler.planner.mixture:
        assert source.share == SHARES[source.name] / 5
        assert source.draws_per_row == pytest.approx(epochs[0][source.name == LABELS].mean())


@pytest.mark.parametrize("temperature", [1, 3, 0.5])
def test_a_temperature_sets_the_shares(temperature):
    shares = {name: LENGTHS[name == LABELS].sum() ** (1 / temperature) for name in SHARES}
    draws = check_epoch(flat(mixed("sortish", mixture_temperature=temperature)), shares)
    assert (draws == 1).all() == (temperature == 1)


def test_a_sources_rows_are_drawn_equally_often_over_epochs():
    sampler, draws = mixed("random", 1), np.zeros(900)
    for epoch in range(200):
        sampler.set_epoch(epoch)
        draws += np.bincount(flat(sampler), minlength=900)
    web = draws[LABELS == "web"]
    assert np.abs(web - web.mean()).max() < 4.5 * np.sqrt(200 / 4)


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_drop_last_draws_only_whole_batches_and_a_share_of_0_draws_nothing(strategy):
    shares = {**SHARES, "code": 0}
    draws = check_epoch(flat(mixed(strategy, drop_last=True, mixture_shares=shares)), shares)
    assert draws.sum() == 896
    assert not draws[LABELS == "code"].any()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_resume_finishes_the_drawn_epoch_under_any_settings(strategy):
    before, whole = mixed(strategy), real_batches(mixed(strategy))
    real_batches(before, 10)
    state = json.loads(json.dumps(before.state_dict()))
    same, other = mixed(strategy), mixed("token_budget", 3, mixture_temperature=2)
    for sampler in (same, other):
        sampler.load_state_dict(state)
    assert real_batches(same) == whole[10:]
    assert sorted(flat(real_batches(other))) == sorted(flat(whole[10:]))
    with pytest.raises(ValueError, match="weights or sources"):
        mixed(strategy, mixture_column=LABELS[::-1]).load_state_dict(state)


def test_every_kind_of_column_gives_the_same_epoch():
    def epoch(source, column, shares=SHARES):
        return list(SortishBatchSampler(source, 8, mixture_column=column, mixture_shares=shares))

    expected, numbers = epoch(LENGTHS, LABELS.tolist()), np.unique(LABELS, return_inverse=True)[1]
    backwards = datasets.Dataset.from_dict({"length": LENGTHS[::-1], "from": LABELS[::-1].tolist()})
    data = backwards.select(range(899, -1, -1))
    classes = data.cast_column("from", datasets.ClassLabel(names=["web", "none", "chat", "code"]))
    for source in (data, classes, data.with_format("torch"), data.to_list()):
        assert epoch(source, "from") == expected
    for column in (classes["from"], LABELS, pd.Series(LABELS, dtype="category")):
        assert epoch(LENGTHS, column) == expected
    for column in (numbers, torch.tensor(numbers)):
        assert epoch(LENGTHS, column, {0: 1, "1": 2, 2: 2}) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixture_shares": {**SHARES, "cdoe": 1}}, "names 'cdoe', which no row has"),
        ({"mixture_shares": {"web": 1, "code": 1}}, "no share for 'chat'"),
        ({"mixture_shares": {**SHARES, "web": -1}}, "The share of 'web'"),
        ({"mixture_shares": dict.fromkeys(SHARES, 0)}, "a share above 0"),
        ({"mixture_shares": [1, 2, 3]}, "must be a dict"),
        ({"mixture_shares": None}, "needs mixture_shares or"),
        ({"mixture_shares": SHARES, "mixture_temperature": 2}, "not both"),
        ({"mixture_temperature": 0}, "mixture_temperature must be"),
        ({"mixture_column": None}, "needs mixture_column"),
        ({"mixture_column": "source"}, "these rows don't have it"),
        ({"mixture_column": LABELS[1:]}, "899 labels"),
        ({"mixture_column": [*LABELS[:-1].tolist(), None]}, "Row 899 has no source"),
        ({"mixture_column": LENGTHS / 2}, "not double"),
        ({"num_samples": 2}, "can't meet the mixture's shares"),
        ({"weights": LENGTHS}, "combined with weights"),
        ({"repeats": 2}, "combined with repeats"),
        ({"drop_last": True}, "Turn drop_last off"),
        ({"max_shapes": 4}, "combined with a mixture"),
        ({"max_row_length": 12, "oversize": "drop"}, "'code' are all empty or dropped"),
    ],
)
def test_a_mixture_that_cannot_be_met_raises(options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        mixed("token_budget", **options)


def test_missing_columns_labels_lengths_and_tables_raise():
    features = datasets.Features(length=datasets.Value("int64"), c=datasets.ClassLabel(names=["a"]))
    data = datasets.Dataset.from_dict({"length": [3, 4], "c": [0, -1]}, features)
    for column, message in (("source", "not among the columns"), ("c", "Row 1 has no source")):
        with pytest.raises(ValueError, match=message):
            TokenBudgetBatchSampler(data, 9, mixture_column=column, mixture_temperature=2)
    with pytest.raises(ValueError, match="A mixture needs the rows' lengths"):
        mixed("random", lengths=UnknownLengths(900))
    with pytest.raises(ValueError, match="a stream can't give"):
        TokenBudgetStream([], 9, mixture_column="c", mixture_temperature=2)
