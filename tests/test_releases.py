"""States and checkpoints that a release saved yield the same remaining rows today.

The files in `fixtures` were written by the releases themselves. Add to them; never regenerate them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator

import hf_samplers as h

from . import models as m

FIXTURES = Path(__file__).parent / "fixtures"
LENGTHS = np.array(m.uneven(90, 2, 60))
PAIRS = np.stack([LENGTHS, LENGTHS[::-1]], axis=1)
DATA = m.text_rows(LENGTHS)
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
EACH_RUN = {"num_train_epochs": 2, "gradient_accumulation_steps": 2}


def recorded(name):
    return json.loads((FIXTURES / name).read_text())


@pytest.mark.parametrize("case", recorded("format_1.json")["cases"], ids=lambda case: case["class"])
def test_a_samplers_state(case):
    source = recorded("format_1.json")["lengths"]
    if case["class"] == "TokenBudgetStream":
        source = [{"length": length, "row": row} for row, length in enumerate(source)]
    sampler = getattr(h, case["class"])(source, *case["args"], **case["options"])
    sampler.load_state_dict(case["state"])
    assert list(sampler) == case["rest"]


@pytest.mark.filterwarnings("ignore:Replaying")
@pytest.mark.parametrize("name", MAKERS)
def test_a_state_of_each_other_kind(name):
    case, resumed = recorded("format_1_kinds.json")[name], MAKERS[name]()
    resumed.load_state_dict(case["state"])
    assert list(resumed) == case["rest"]


@pytest.mark.filterwarnings("ignore:The checkpoint holds no")
@pytest.mark.parametrize("name", RUNS)
def test_a_trainers_checkpoint(name, tmp_path):
    folder = shutil.copytree(FIXTURES / "format_1_checkpoints" / name, tmp_path / "checkpoint-3")
    m.llama().save_pretrained(folder)
    data, options = RUNS[name]
    run = m.train(tmp_path, data, {**options, **EACH_RUN}, resume=True)
    assert [rows for _, rows in run["seen"]] == json.loads((folder / "rest.json").read_text())
    saved = torch.load(folder / "training_args.bin", weights_only=False)
    assert type(saved) is h.SortishTrainingArguments
    assert options.items() <= saved.to_dict().items()
