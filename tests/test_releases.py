"""States and checkpoints that a release saved yield the same remaining rows today.

The files in `fixtures` were written by the releases themselves. Add to them; never regenerate them.
"""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from accelerate import Accelerator

import hf_samplers as h

from .helpers import models as m
from .helpers.jobs import Noting, expected, table
from .helpers.ranks import on_ranks

FIXTURES = Path(__file__).parent / "fixtures"
LENGTHS = np.array(m.uneven(90, 2, 60))
PAIRS = np.stack([LENGTHS, LENGTHS[::-1]], axis=1)
DATA = m.text_rows(LENGTHS)
CHARACTERS = DATA.add_column("length", (LENGTHS * 4 + np.arange(90) % 7).tolist())
RANKS = {"num_replicas": 2, "accumulation_steps": 2, "allow_fillers": True}


class Clips(list):
    def get_source_len(self, row):
        return self[row]


def numbers(rows):
    return [row["row"] for row in rows]


def loader(data, *sampler, **options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    return h.prepare_loader(accelerator, data, *sampler, collate_fn=numbers, **options)


MAKERS = {
    "float lengths": lambda: h.TokenBudgetBatchSampler(LENGTHS / 7, 30.5, **RANKS),
    "two columns": lambda: h.TokenBudgetBatchSampler(PAIRS, 400, **RANKS),
    "two columns, sortish": lambda: h.SortishBatchSampler(PAIRS, 4, **RANKS),
    "two columns, balanced": lambda: h.BalancedBatchSampler(PAIRS, 4, **RANKS),
    "balanced by sums": lambda: h.BalancedBatchSampler(LENGTHS, 4, cost="sum", **RANKS),
    "weighted draws": lambda: h.TokenBudgetBatchSampler(
        LENGTHS, 200, weights=LENGTHS + 0.5, num_samples=120, **RANKS
    ),
    "draws without replacement": lambda: h.BalancedBatchSampler(
        LENGTHS, 3, weights=LENGTHS, num_samples=60, replacement=False, **RANKS
    ),
    "fractional repeats": lambda: h.SortishBatchSampler(LENGTHS[:33], 1, repeats=1.5, **RANKS),
    "drop_last under a loose budget": lambda: h.SortishBatchSampler(
        LENGTHS, 4, max_tokens=10**5, drop_last=True
    ),
    "a loader in mid-step": lambda: loader(DATA, h.TokenBudgetBatchSampler(DATA, 150)),
    "a stream's loader": lambda: loader(
        DATA.to_iterable_dataset(3), max_tokens=150, sort_window=16
    ),
    "a shuffled stream's loader": lambda: loader(
        DATA.to_iterable_dataset(3).shuffle(seed=1, buffer_size=8), batch_size=4, sort_window=16
    ),
    "ordered": lambda: h.OrderedDistributedSampler(range(31), 3, 2),
    "repeated augmentation": lambda: h.RepeatAugSampler(range(40), 2, 1, seed=3),
    "proxy": lambda: h.DistributedProxySampler(h.RandomSampler(range(40), seed=2), 2, 1),
    "sequential": lambda: h.SequentialSampler(range(20)),
    "checkpoint loader": lambda: h.CheckpointDataLoader(
        range(40), batch_size=3, shuffle=True, seed=4, collate_fn=list
    ),
    "funasr": lambda: h.funasr_dataloader_kwargs(
        Clips(LENGTHS.tolist()), batch_type="length", batch_size=200, sort_size=32
    )["batch_sampler"],
}
RUNS = {
    "no_strategy": (DATA, {"per_device_train_batch_size": 4}),
    "budget": (DATA, {"max_tokens_per_batch": 150}),
    "stream": (DATA.to_iterable_dataset(3), {"max_steps": 9}),
}
SOURCES = ["web", "code", "web"] * 30
MANY_BATCHES = {"num_replicas": 130, "accumulation_steps": 2, "rank": 7, "allow_fillers": True}
MANY_LENGTHS = np.array(m.uneven(6000, 2, 600))
FORMAT_2_MAKERS = {
    **MAKERS,
    "shapes": lambda: h.TokenBudgetBatchSampler(LENGTHS, 200, max_shapes=4, **RANKS),
    "shapes of two columns": lambda: h.TokenBudgetBatchSampler(PAIRS, 400, max_shapes=5, **RANKS),
    "a mixture by shares": lambda: h.TokenBudgetBatchSampler(
        LENGTHS, 200, mixture_column=SOURCES, mixture_shares={"web": 1, "code": 3}, **RANKS
    ),
    "a mixture by temperature": lambda: h.BalancedBatchSampler(
        LENGTHS, 4, mixture_column=SOURCES, mixture_temperature=2, **RANKS
    ),
    "a cost for each column": lambda: h.TokenBudgetBatchSampler(
        PAIRS, 400, cost=["padded", "sum"], **RANKS
    ),
    "large steps": lambda: h.BalancedBatchSampler(MANY_LENGTHS, 3, **MANY_BATCHES),
    "large steps by sums": lambda: h.BalancedBatchSampler(
        MANY_LENGTHS, 3, cost="sum", **MANY_BATCHES
    ),
    "large steps of two columns": lambda: h.BalancedBatchSampler(
        np.stack([MANY_LENGTHS, MANY_LENGTHS[::-1]], axis=1), 3, **MANY_BATCHES
    ),
}
# The ranks, the data and the options of each run.
FORMAT_2_RUNS = {
    "default": (1, DATA, {"per_device_train_batch_size": 4}),
    "default_on_two_ranks": (2, DATA, {"per_device_train_batch_size": 4}),
    "budget": (1, DATA, {"max_tokens_per_batch": 150}),
    "budget_in_real_tokens": (1, DATA, {"max_tokens_per_batch": 150, "batch_cost": "sum"}),
    "shapes": (1, DATA, {"max_tokens_per_batch": 150, "max_shapes": 4}),
    "mixture": (
        1,
        DATA.add_column("source", SOURCES),
        {"max_tokens_per_batch": 150, "mixture_column": "source", "mixture_temperature": 2},
    ),
    "stream": (1, DATA.to_iterable_dataset(3), {"max_steps": 9}),
}
EACH_RUN = {"num_train_epochs": 2, "gradient_accumulation_steps": 2}


def recorded(name):
    return json.loads((FIXTURES / name).read_text())


def checkpoint(name, output_dir):
    """A saved checkpoint at step 3, with the weights that the fixtures leave out."""
    folder = shutil.copytree(FIXTURES / name, output_dir / "checkpoint-3")
    m.llama().save_pretrained(folder)
    return folder


def batches_of(run):
    return [rows for _, rows in run["seen"]]


@pytest.mark.parametrize("case", recorded("format_1.json")["cases"], ids=lambda case: case["class"])
def test_a_samplers_state(case):
    source = recorded("format_1.json")["lengths"]
    if case["class"] == "TokenBudgetStream":
        source = [{"length": length, "row": row} for row, length in enumerate(source)]
    sampler = getattr(h, case["class"])(source, *case["args"], **case["options"])
    sampler.load_state_dict(case["state"])
    assert list(sampler) == case["rest"]


@pytest.mark.filterwarnings("ignore:Replaying")
@pytest.mark.parametrize(
    ("file", "name"),
    [("format_1_kinds.json", name) for name in MAKERS]
    + [("format_2.json", name) for name in FORMAT_2_MAKERS],
)
def test_a_state_of_each_kind(file, name):
    if name == "a shuffled stream's loader" and datasets.__version__ < "5":
        pytest.skip("saved with Datasets 5, which shuffles a stream in another way")
    case, resumed = recorded(file)[name], FORMAT_2_MAKERS[name]()
    resumed.load_state_dict(case["state"])
    assert list(resumed) == case["rest"]


@pytest.mark.filterwarnings("ignore:The checkpoint holds no")
@pytest.mark.parametrize("name", RUNS)
def test_a_trainers_checkpoint(name, tmp_path):
    folder = checkpoint(f"format_1_checkpoints/{name}", tmp_path)
    data, options = RUNS[name]
    run = m.train(tmp_path, data, {**options, **EACH_RUN}, resume=True)
    assert batches_of(run) == json.loads((folder / "rest.json").read_text())
    saved = torch.load(folder / "training_args.bin", weights_only=False)
    assert type(saved) is h.SortishTrainingArguments
    assert options.items() <= saved.to_dict().items()


@pytest.mark.filterwarnings("ignore:The checkpoint holds no", "ignore:The column")
@pytest.mark.parametrize("data", [CHARACTERS, CHARACTERS.to_list()], ids=["table", "list"])
def test_a_checkpoint_planned_by_characters_resumes_and_resumes_again(data, tmp_path):
    folder = checkpoint("format_1_checkpoints/characters", tmp_path)
    options = {"max_tokens_per_batch": 600, **EACH_RUN}
    seen = []
    for stop in (5, 16, None):  # in the saved epoch, and in the next
        with pytest.warns(UserWarning, match="planned by the column 'length'"):
            seen += batches_of(m.train(tmp_path, data, options, resume=True, stop=stop))
    assert seen == json.loads((folder / "rest.json").read_text())


@pytest.mark.filterwarnings("ignore:The checkpoint holds no", "ignore:The column")
def test_a_checkpoint_planned_by_characters_still_refuses_other_data(tmp_path):
    checkpoint("format_1_checkpoints/characters", tmp_path)
    options = {"max_tokens_per_batch": 600, **EACH_RUN}
    with pytest.raises(ValueError, match="saved for other lengths"):
        m.train(tmp_path, CHARACTERS.shuffle(seed=0), options, resume=True)


@pytest.mark.filterwarnings("ignore:The column")
@pytest.mark.parametrize("in_a_loader", [False, True])
def test_a_state_planned_by_characters(in_a_loader):
    case = recorded("format_1_characters.json")
    resumed = h.TokenBudgetBatchSampler(CHARACTERS, 600)
    if in_a_loader:
        rows = CHARACTERS.to_list()
        sampler = h.TokenBudgetBatchSampler(rows, 600)
        resumed = h.prepare_loader(Accelerator(cpu=True), rows, sampler, collate_fn=numbers)
    with pytest.warns(UserWarning, match="planned by the column 'length'"):
        resumed.load_state_dict(case["state"])
    assert list(resumed) == case["rest"]


@pytest.mark.filterwarnings("ignore:The checkpoint holds no")
@pytest.mark.parametrize("name", FORMAT_2_RUNS)
def test_a_trainers_checkpoint_of_format_2(name, tmp_path):
    folder = checkpoint(f"format_2_checkpoints/{name}", tmp_path)
    assert json.loads((folder / "sampler_run.json").read_text())["findings"]["layout"]
    ranks, data, options = FORMAT_2_RUNS[name]
    resume = (tmp_path, data, {**options, **EACH_RUN}, True)
    runs = on_ranks(ranks, m.train, *resume) if ranks > 1 else [m.train(*resume)]
    assert list(map(batches_of, runs)) == json.loads((folder / "rest.json").read_text())
    saved = torch.load(folder / "training_args.bin", weights_only=False)
    assert type(saved) is h.SortishTrainingArguments
    assert options.items() <= saved.to_dict().items()


@pytest.mark.parametrize("kind", ["table", "list"])
@pytest.mark.parametrize("name", ["finished", "half_finished"])
def test_a_cache_of_map_in_batches(name, kind, tmp_path):
    folder = shutil.copytree(FIXTURES / "caches" / f"{name}_{kind}", tmp_path / "cache")
    data, function = table(24) if kind == "table" else table(24).to_list(), Noting()
    result = h.map_in_batches(data, function, max_tokens=100, cache_dir=folder)
    assert result.to_dict() == expected(data)
    assert sorted(function.rows) == json.loads((folder / "rest.json").read_text())
