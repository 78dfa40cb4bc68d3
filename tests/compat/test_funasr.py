import os
from itertools import islice

import numpy as np
import pytest
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader

from hf_samplers import funasr_dataloader_kwargs, prepare_loader, read_lengths

from ..helpers.models import uneven
from ..helpers.plans import flat
from ..helpers.ranks import errors_on_ranks, on_ranks


class Speech:
    def __init__(self, source):
        self.source = np.array(source)

    def __len__(self):
        return len(self.source)

    def __getitem__(self, row):
        return row

    def get_source_len(self, row):
        return self.source[row]

    def get_target_len(self, row):
        return 10


DATA = Speech(uneven(200, 20, 900))


def sampler(data=DATA, **options):
    return funasr_dataloader_kwargs(data, **options)["batch_sampler"]


def test_the_defaults_and_unknown_options():
    kwargs = funasr_dataloader_kwargs(DATA, batch_size=8, is_training=False, data_split_num=4)
    assert (kwargs["num_workers"], kwargs["pin_memory"]) == (4, True)
    assert list(kwargs["batch_sampler"]) == np.arange(200).reshape(25, 8).tolist()
    assert read_lengths(DATA).tolist() == [[length, 10] for length in DATA.source]


@pytest.mark.parametrize("batch_type", ["length", "token"])
@pytest.mark.parametrize("sorting", [{}, {"sort_size": 32}, {"buffer_size": 64}])
def test_a_budget_holds_with_equal_counts_and_every_row_once(batch_type, sorting):
    ranks = [
        sampler(
            batch_type=batch_type,
            batch_size=3000,
            num_replicas=3,
            rank=r,
            length_scale_source=6,
            **sorting,
        )
        for r in range(3)
    ]
    batches = flat(ranks)
    assert sorted(flat(batches)) == list(range(200))
    assert (
        {len(rank) for rank in ranks} == {len(list(rank)) for rank in ranks} == {len(batches) // 3}
    )
    target = 10 if "buffer_size" in sorting else 0
    costs = [len(batch) * (DATA.source[batch].max() + target) for batch in batches]
    assert max(costs) <= 3000
    assert (DATA.source.sum() / sum(costs) > 0.85) == bool(sorting)


@pytest.mark.filterwarnings("ignore:.*dropped")
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, 5),
        ({"batch_type": "length"}, 2),
        ({"buffer_size": 4}, 3),
        ({"max_token_length": 1000, "length_scale_source": 5}, 4),
        ({"batch_type": "token", "max_token_length": 1000, "length_scale_source": 5}, 1),
    ],
)
def test_max_token_length_and_its_defaults(options, kept):
    data = Speech([100, 2048, 2049, 4995, 9000])
    assert sorted(flat(sampler(data, batch_size=10_000, **options))) == list(range(kept))


def test_a_kept_row_over_the_budget_is_an_error():
    with pytest.raises(ValueError, match="Lower max_token_length"):
        sampler(batch_type="length", batch_size=500)


def _own_data(sizes, folder=None):
    accelerator = Accelerator(cpu=True) if folder else dist.init_process_group("gloo")
    data = Speech(uneven(sizes[int(os.environ["RANK"])], 20, 900))

    def kwargs():
        return funasr_dataloader_kwargs(
            data,
            batch_type="length",
            batch_size=3000,
            sort_size=16,
            rank_split=True,
            num_workers=0,
            pin_memory=False,
        )

    if not folder:
        loader = DataLoader(data, **kwargs())
        return len(loader), [batch.tolist() for batch in loader]
    loader = prepare_loader(accelerator, data, **kwargs())
    seen = list(islice(loader, 3))
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    return len(loader), [batch.tolist() for batch in seen + list(loader)]


@pytest.mark.parametrize("prepared", [False, True])
def test_ranks_with_their_own_data_agree_on_the_steps(prepared, tmp_path):
    runs = on_ranks(2, _own_data, (100, 60), prepared and tmp_path)
    assert len({length for length, _ in runs} | {len(batches) for _, batches in runs}) == 1
    assert [sorted(flat(batches)) for _, batches in runs] == [list(range(100)), list(range(60))]


def test_a_rank_with_too_few_rows_of_its_own_fails_everywhere():
    assert all("allow_fillers" in error for error in errors_on_ranks(2, _own_data, (100, 2)))
