"""The classic samplers: their behaviour, and the faults of the usual copies."""

import json
import os
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist

from hf_samplers import (
    CheckpointDataLoader,
    DistributedProxySampler,
    DistributedSortishSampler,
    OrderedDistributedSampler,
    RandomSampler,
    RepeatAugSampler,
    SequentialSampler,
    get_data_loader,
)

from ..helpers.models import text_rows, uneven
from ..helpers.plans import flat
from ..helpers.ranks import on_ranks


class WithLengths(list):
    @property
    def src_lens(self):
        return list(self)


DISTINCT = WithLengths((1.05 ** np.random.RandomState(0).permutation(103)).tolist())
MAKERS = {
    "sortish": lambda: DistributedSortishSampler(DISTINCT, 4, 3, 1),
    "ordered": lambda: OrderedDistributedSampler(range(20), 3, 2),
    "repeat": lambda: RepeatAugSampler(range(20), 2, 1),
    "proxy": lambda: DistributedProxySampler(torch.utils.data.RandomSampler(range(20)), 2, 0),
    "random": lambda: RandomSampler(range(20), None, seed=3),
    "sequential": lambda: SequentialSampler(range(20), None),
}


@pytest.mark.parametrize("name", MAKERS)
def test_each_resumes_after_every_row_and_leaves_the_global_generator_alone(name):
    before, sampler = torch.get_rng_state(), MAKERS[name]()
    sampler.set_epoch(2)
    states, rows = [sampler.state_dict()], []
    for row in sampler:
        rows.append(row)
        states.append(json.loads(json.dumps(sampler.state_dict())))
    assert len(rows) == len(sampler)
    for done, state in enumerate(states):
        resumed = MAKERS[name]()
        resumed.load_state_dict(state)
        resumed.set_epoch(2)
        assert done >= len(rows) - 1 or next(iter(resumed)) == rows[done]
        assert (list(resumed), list(resumed)) == (rows[done:], rows)
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(ValueError, match="saved for"):
        OrderedDistributedSampler(range(99)).load_state_dict(states[1])


def test_sortish_runs_are_of_like_length_and_the_longest_is_first():
    data = text_rows(uneven(203, 1, 200))
    lengths = np.array([len(row) for row in data["input_ids"]])
    rows = list(DistributedSortishSampler(data, 8, 2, 1))
    runs = [lengths[rows[at : at + 8]] for at in range(0, len(rows), 8)]
    assert runs[0].max() == lengths[rows].max()
    assert sum(map(sum, runs)) / sum(len(run) * run.max() for run in runs) > 0.9


@pytest.mark.parametrize("shuffle", [True, False])
def test_sortish_evens_the_ranks_out_or_partitions_the_rows(shuffle):
    for extra, sizes in ((True, [26] * 4), (False, [26, 26, 26, 25])):
        ranks = [
            DistributedSortishSampler(DISTINCT, 4, 4, rank, extra, shuffle) for rank in range(4)
        ]
        assert [len(list(rank)) for rank in ranks] == list(map(len, ranks)) == sizes
        assert set(flat(ranks)) == set(range(103))


def test_a_sortish_rank_gets_other_rows_by_epoch_and_by_seed():
    sampler = DistributedSortishSampler(DISTINCT, 4, 2, 0)
    first = set(sampler)
    sampler.set_epoch(1)
    assert set(sampler) != first != set(DistributedSortishSampler(DISTINCT, 4, 2, 0, seed=1))


def test_ordered_wraps_as_often_as_needed_and_marks_the_repeats():
    ranks = [OrderedDistributedSampler(range(5), 3, rank) for rank in range(3)]
    assert list(map(list, ranks)) == [[0, 3], [1, 4], [2, 0]]
    assert [rank.is_repeat for rank in ranks] == [[False, False], [False, False], [False, True]]
    assert flat(OrderedDistributedSampler(range(2), 7, rank) for rank in range(7)) == [
        0,
        1,
        0,
        1,
        0,
        1,
        0,
    ]


# Outputs of timm 1.0.32 in epoch 3: the arguments, the length, the first and the last rows.
TIMM = [
    ((700, 4, 1), 128, [586, 114, 160, 572, 320], [238, 77]),
    ((700, 3, 2, True, 2.5), 170, [586, 257, 160, 572, 320], [483, 112]),
    ((300, 2, 0, False, 1.5, 0), 150, [0, 1, 2, 4, 5], [197, 198]),
    ((1031, 8, 7, True, 3, 16, 4), 256, [873, 989, 796, 733, 106], [800, 335]),
]


@pytest.mark.parametrize(("arguments", "length", "first", "last"), TIMM)
def test_repeat_aug_yields_what_timm_does(arguments, length, first, last):
    sampler = RepeatAugSampler(range(arguments[0]), *arguments[1:])
    sampler.set_epoch(3)
    rows = list(sampler)
    assert (len(rows), rows[:5], rows[-2:]) == (length, first, last)


def test_repeat_aug_yields_rows_for_small_data_and_its_len_is_exact():
    assert len(list(RepeatAugSampler(range(100), 2, 0))) == 50
    greedy = RepeatAugSampler(range(512), 8, 0, num_repeats=2, selected_ratio=1)
    assert len(greedy) == len(list(greedy)) == 128


@pytest.mark.parametrize("own_generator", [False, True])
def test_proxy_ranks_draw_one_sequence_and_a_new_one_each_epoch(own_generator):
    def share(rank, epoch):
        torch.manual_seed(rank)
        inner = torch.utils.data.RandomSampler(
            range(10), generator=torch.Generator().manual_seed(rank) if own_generator else None
        )
        proxy = DistributedProxySampler(inner, 3, rank)
        proxy.set_epoch(epoch)
        return list(proxy)

    orders = [
        flat(zip(*(share(rank, epoch) for rank in range(3)), strict=True)) for epoch in (0, 1)
    ]
    assert all(
        sorted(order[:10]) == list(range(10)) and order[10:] == order[:2] for order in orders
    )
    assert orders[0] != orders[1]
    assert list(DistributedProxySampler([9, 7, 5], 2, 1)) == [7, 9]


def test_a_proxy_of_our_unseeded_sampler_loses_no_row_and_resumes():
    def proxy(rank, global_seed):
        torch.manual_seed(global_seed)
        return DistributedProxySampler(RandomSampler(range(100)), 2, rank)

    assert sorted([*proxy(0, 0), *proxy(1, 1)]) == list(range(100))
    first, resumed = proxy(0, 0), proxy(0, 5)
    rows = iter(first)
    next(rows)
    resumed.load_state_dict(first.state_dict())
    assert list(resumed) == list(rows)


def batches(rows=10, **options):
    return [batch.tolist() for batch in get_data_loader(range(rows), 4, num_workers=0, **options)]


def test_get_data_loader_without_a_sampler_keeps_the_short_batch_unless_told():
    assert batches() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert len(batches(drop_last=True)) == 2
    assert sorted(flat(batches(shuffle=True))) == list(range(10))


@pytest.mark.parametrize(
    "name",
    [
        "RandomSampler",
        "SequentialSampler",
        "SubsetRandomSampler",
        "WeightedRandomSampler",
        RandomSampler,
    ],
)
def test_get_data_loader_draws_the_count_asked_for(name):
    options = {"data_sampler": name, "replacement": False}
    assert Counter(flat(batches(num_epochs=2, **options))) == dict.fromkeys(range(10), 2)
    assert list(map(len, batches(num_iters=7, **options))) == [4] * 7
    assert list(map(len, batches(**options))) == [4, 4]


def test_get_data_loader_seeds_and_refusals():
    def drawn(seed):
        torch.manual_seed(seed)
        loader = get_data_loader(range(40), 40, num_workers=0, data_sampler="RandomSampler")
        passes = [next(iter(loader)).tolist() for _ in range(2)]
        assert torch.initial_seed() == seed
        return passes

    assert drawn(0) == drawn(0) != drawn(1)
    assert drawn(0)[0] != drawn(0)[1]
    assert len(set(drawn(0)[0])) < 40
    with pytest.raises(ValueError, match="not both"):
        batches(data_sampler="RandomSampler", num_epochs=1, num_iters=1)
    with pytest.raises(ValueError, match="'Nope' is not a sampler"):
        batches(data_sampler="Nope")


def _from_the_process_group():
    dist.init_process_group("gloo")
    torch.manual_seed(int(os.environ["RANK"]))
    drawn = batches(
        24, distributed=True, data_sampler="RandomSampler", replacement=False, num_iters=3
    )
    return (
        flat(batches(24, distributed=True, shuffle=True)),
        flat(drawn),
        list(OrderedDistributedSampler(range(24))),
    )


def test_unset_ranks_come_from_the_process_group():
    for first, second in zip(*on_ranks(2, _from_the_process_group), strict=True):
        assert sorted(first + second) == list(range(24))


@pytest.mark.parametrize("shuffle", [True, False])
def test_checkpoint_loader_iterates_the_order_that_it_saves(shuffle):
    loader = CheckpointDataLoader(range(23), {"dataset_perm": None}, batch_size=4, shuffle=shuffle)
    whole, order = [batch.tolist() for batch in loader], loader.sampler.dataset_perm
    assert flat(whole) == order[:20]
    assert (order != sorted(order)) == shuffle
    resumed = CheckpointDataLoader(
        range(23), {"dataset_perm": order, "batch_size": 4, "batch_idx": 2}, 4, shuffle
    )
    assert (len(resumed), resumed.checkpoint_batch_idx, resumed.sampler.dataset_perm) == (
        3,
        2,
        order,
    )
    assert next(iter(resumed)).tolist() == whole[2]
    again = CheckpointDataLoader(
        range(23), json.loads(json.dumps(resumed.state_dict())), 4, shuffle
    )
    assert [batch.tolist() for batch in again] == whole[3:]
    assert len(again) == len(list(again)) == 5


def test_checkpoint_loader_counts_what_was_received_and_keeps_worker_init_fn():
    started = torch.zeros(2).share_memory_()
    loader = CheckpointDataLoader(
        range(40), None, 4, True, 2, worker_init_fn=lambda worker: started[worker].fill_(1)
    )
    seen = [batch.tolist() for batch in islice(loader, 3)]
    rest = [
        batch.tolist() for batch in CheckpointDataLoader(range(40), loader.state_dict(), 4, True)
    ]
    assert flat(seen + rest) == loader.sampler.dataset_perm
    assert started.all()


def test_a_checkpoint_of_other_rows_is_refused():
    with pytest.raises(ValueError, match="3 rows is not an order of this data set's 5"):
        RandomSampler(range(5), {"dataset_perm": [2, 0, 1], "batch_size": 1, "batch_idx": 1})
