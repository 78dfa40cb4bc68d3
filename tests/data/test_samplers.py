"""The batch samplers' arguments, ranks and state."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from hf_samplers import SortishBatchSampler, TokenBudgetBatchSampler, loss_weights
from hf_samplers.planning.state import make_state, read_state

from ..helpers.models import collate, llama, text_rows, uneven
from ..helpers.plans import flat
from ..helpers.ranks import errors_on_ranks, on_ranks

LENGTHS = uneven(240)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([], {}, "empty"),
        ([1, None, 3], {}, "Row 1 has length null"),
        ([1, float("nan")], {}, "Row 1 has length null or NaN"),
        ([1, -2], {}, "Row 1 has length -2"),
        ([1, float("inf")], {}, "Row 1 has length inf"),
        ([1, 10**16], {}, "over the limit"),
        (["1", "2"], {}, "must be numbers"),
        ([[1, 2], [3]], {}, "unequal size"),
        (5, {}, "not int"),
        (range(2**31), {}, "limit is 2,147,483,647"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"max_tokens": None}, "needs a budget"),
        ([1], {"max_tokens": "8"}, "max_tokens"),
        ([1], {"num_replicas": 0}, "num_replicas"),
        ([1], {"num_replicas": 10**9}, "at most"),
        ([1], {"num_replicas": 2, "rank": 2}, "rank=2"),
        ([1], {"accumulation_steps": 1.5}, "accumulation_steps"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"shuffle": "no"}, "shuffle"),
        ([1], {"oversize": "skip"}, "'error', 'drop', 'alone'"),
        ([1], {"length_scales": [1, 2]}, "2 factors for 1"),
        ([1], {"length_tolerance": -1}, "length_tolerance"),
        ([1], {"weights": [1, 2]}, "one for each"),
        ([1], {"weights": [-1]}, "row 0 has -1"),
        ([1], {"weights": [0]}, "All weights are 0"),
        ([1], {"num_samples": 2, "replacement": False}, "replacement=True"),
        ([1], {"repeats": 0.5}, "num_samples"),
        ([99], {"oversize": "drop"}, "No row is left"),
        ([1], {"batch_size": 2}, "batch_size"),
    ],
)
def test_the_constructor_names_what_is_wrong(lengths, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TokenBudgetBatchSampler(lengths, **{"max_tokens": 50, **options})


def test_too_few_rows_raise_unless_fillers_are_allowed():
    with pytest.raises(ValueError, match="allow_fillers=True"):
        iter(TokenBudgetBatchSampler([5, 2, 9], 50, num_replicas=4, rank=0))
    assert list(TokenBudgetBatchSampler([5, 2, 9], 50, num_replicas=4, allow_fillers=True)) == [
        [2],
        [0],
        [1],
        [1],
    ]


def test_it_shows_accelerate_no_batch_size():
    assert getattr(SortishBatchSampler(LENGTHS, 4), "batch_size", None) is None


def test_a_pass_starts_over_unless_a_state_was_loaded():
    sampler = TokenBudgetBatchSampler(LENGTHS, 100)
    whole = list(sampler)
    next(iter(sampler))
    sampler.load_state_dict(sampler.state_dict())
    assert list(sampler) == whole[1:]
    assert list(sampler) == whole


@pytest.mark.parametrize("ranks", [2, 3])
def test_four_ranks_resume_on_fewer_with_exactly_the_unseen_rows(ranks):
    before = [TokenBudgetBatchSampler(LENGTHS, 100, num_replicas=4, rank=rank) for rank in range(4)]
    seen = flat(batch for sampler in before for batch in islice(sampler, 5))
    after = [
        TokenBudgetBatchSampler(LENGTHS, 100, num_replicas=ranks, rank=r) for r in range(ranks)
    ]
    for sampler in after:
        sampler.load_state_dict(before[0].state_dict())
    rests = [list(sampler) for sampler in after]
    assert len(set(map(len, rests))) == 1
    assert sorted(seen + flat(flat(rests))) == list(range(240))


def test_a_higher_budget_takes_up_the_rows_that_were_dropped():
    with pytest.warns(UserWarning, match="dropped"):
        before = TokenBudgetBatchSampler(LENGTHS, 30, oversize="drop")
    seen, after = flat(islice(before, 9)), TokenBudgetBatchSampler(LENGTHS, 100)
    after.load_state_dict(before.state_dict())
    assert sorted(seen + flat(after)) == list(range(240))


def test_the_state_is_small_and_blind_to_the_data_type():
    states = [
        TokenBudgetBatchSampler(x, 100).state_dict()
        for x in (LENGTHS, np.float32(LENGTHS), torch.tensor(LENGTHS))
    ]
    assert states[0] == states[1] == states[2]
    large = TokenBudgetBatchSampler(LENGTHS * 500, 100).state_dict()
    assert len(json.dumps(large)) < len(json.dumps(states[0])) + 10 < 1000


def _other_plan(state):
    content = read_state("batches", state)
    content["segments"][0]["checksum"] += 1
    return make_state("batches", content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: None, "dict from state_dict"),
        (lambda state: {}, "not a state"),
        (lambda state: {**state, "epoch": 1}, "edited"),
        (lambda state: {k: v for k, v in state.items() if k != "segments"}, "cut or edited"),
        (lambda state: {**state, "format": 3}, "Upgrade"),
        (_other_plan, "differs from the one that ran"),
        (
            lambda state: TokenBudgetBatchSampler(LENGTHS[1:], 100).state_dict(),
            "239 rows.*ignore_data_skip",
        ),
        (
            lambda state: TokenBudgetBatchSampler(LENGTHS[::-1], 100).state_dict(),
            "other lengths.*ignore_data_skip",
        ),
    ],
)
def test_a_state_that_does_not_fit_is_refused(spoil, message):
    sampler = TokenBudgetBatchSampler(LENGTHS, 100)
    with pytest.raises((ValueError, TypeError), match=message):
        sampler.load_state_dict(spoil(sampler.state_dict()))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [3, None])
def test_a_stateful_dataloader_resumes(workers, stop):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def make():
        sampler = TokenBudgetBatchSampler(LENGTHS, 400)
        return sampler, stateful(
            range(240), batch_sampler=sampler, collate_fn=list, num_workers=workers
        )

    reference, loader = make()
    reference.set_epoch(1)
    seen = list(islice(loader, stop))
    sampler, resumed = make()
    resumed.load_state_dict(loader.state_dict())
    epoch = 1 if stop else 2
    sampler.set_epoch(epoch)
    rest = list(resumed)
    reference.set_epoch(epoch)
    assert (seen + rest if stop else rest) == list(reference)


def _torchrun_loop(with_rank):
    import os

    data = text_rows(uneven(23)).remove_columns("row")
    sampler = TokenBudgetBatchSampler(
        data, 200, accumulation_steps=2, rank=int(os.environ["RANK"]) if with_rank else None
    )
    dist.init_process_group("gloo")
    batches = list(DataLoader(data, batch_sampler=sampler, collate_fn=collate))
    model, oracle = torch.nn.parallel.DistributedDataParallel(llama()), llama()
    counts = [(batch["labels"][:, 1:] != -100).sum() for batch in batches]
    for batch, weight in zip(batches, loss_weights(counts), strict=True):
        (model(**batch).loss * weight).backward()
    oracle(**collate(list(data))).loss.backward()
    return max(
        (a.grad - b.grad).abs().max().item()
        for a, b in zip(model.parameters(), oracle.parameters(), strict=True)
    )


def test_without_accelerate_loss_weights_give_the_gradient_of_one_big_batch():
    assert max(on_ranks(2, _torchrun_loop, True)) < 1e-6


def test_without_accelerate_a_missing_rank_raises():
    assert all("Pass rank=" in error for error in errors_on_ranks(2, _torchrun_loop, False))
