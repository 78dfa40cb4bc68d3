"""Sharded models, and ranks that share their batches."""

import os

import numpy as np
import pytest
import torch
from datasets import Dataset

from hf_samplers import SortishTrainer

from .. import models as m
from ..ranks import on_ranks
from .test_resume import ALL, DATA, SGD


class InPairs(m.RecordingTrainer):
    """Tensor parallelism as the data sees it: each two ranks hold one model between them."""

    def get_tp_size(self):
        return 2


def test_a_groups_members_get_the_same_batches_also_after_a_resume(tmp_path):
    options = {**SGD, "max_tokens_per_batch": 100, "num_train_epochs": 1}
    first = on_ranks(4, m.train, tmp_path, DATA, options, None, 3, m.llama, InPairs)
    rest = on_ranks(4, m.train, tmp_path, DATA, options, True, None, m.llama, InPairs)
    for runs in (first, rest):
        assert runs[0]["seen"] == runs[1]["seen"] != runs[2]["seen"] == runs[3]["seen"]
    assert sorted(m.rows_of(*first[::2], *rest[::2])) == ALL
    plain = on_ranks(2, m.train, tmp_path, DATA, options)
    np.testing.assert_allclose(rest[0]["weights"], plain[0]["weights"], atol=1e-5)


def _one_step_on_gpus(folder, options):
    os.environ.pop("ACCELERATE_TORCH_DEVICE")
    data = Dataset.from_dict({name: DATA[name][:20] for name in ("input_ids", "labels")})
    args = m.arguments(
        folder,
        **m.ONE_SGD_STEP,
        use_cpu=False,
        max_tokens_per_batch=10**4,
        gradient_accumulation_steps=2,
        **options,
    )
    trainer = SortishTrainer(m.llama(), args, m.collate, data, data)
    trainer.train()
    oracle, batch = m.llama(), m.collate(list(data))
    oracle(**batch).loss.backward()
    torch.optim.SGD(oracle.parameters(), 1.0).step()
    return trainer.evaluate()["eval_loss"], oracle(**batch).loss.item()


ZERO = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True} | dict.fromkeys(
    ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("setup", ["ddp", "fsdp", "deepspeed", "context"])
def test_one_step_on_gpus_equals_one_big_batch(setup, tmp_path):
    from accelerate import ParallelismConfig

    if setup == "deepspeed":
        pytest.importorskip("deepspeed")
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2}}
    options = {
        "ddp": {"dataloader_pin_memory": True},
        "fsdp": fsdp,
        "deepspeed": {"deepspeed": ZERO},
        "context": {**fsdp, "parallelism_config": ParallelismConfig(cp_size=2)},
    }
    for loss, expected in on_ranks(2, _one_step_on_gpus, tmp_path, options[setup]):
        assert loss == pytest.approx(expected, rel=1e-3)
