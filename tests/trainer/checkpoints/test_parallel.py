"""Sharded models, and ranks that share their batches."""

import os

import numpy as np
import pytest
import torch
from accelerate import ParallelismConfig
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer
from transformers.distributed import DistributedConfig

from hf_samplers import SortishTrainer

from ...helpers import models as m
from ...helpers.ranks import in_new_processes, on_ranks
from ...helpers.runs import ALL, DATA, SGD, ZERO
from ...helpers.sweeps import slow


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


def _loss_after_one_step(folder, model, collate=m.collate, first=None, **options):
    """The trainer's evaluation loss, and the loss after a step on one big batch."""
    data = DATA.select(range(20)).remove_columns("row")
    sizes = {"max_tokens_per_batch": 10**4, "gradient_accumulation_steps": 2}
    trainer = SortishTrainer(
        model, m.arguments(folder, **m.ONE_SGD_STEP, **sizes, **options), collate, data, data
    )
    if first == "own":
        trainer.evaluate()
    elif first == "another":
        SortishTrainer(model, trainer.args, collate).predict(data)
    trainer.train()
    oracle, batch = m.llama(), m.collate(list(data))
    oracle(**batch).loss.backward()
    torch.optim.SGD(oracle.parameters(), 1.0).step()
    return trainer.evaluate()["eval_loss"], oracle(**batch).loss.item()


def _evaluated_first(folder, first, options):
    return _loss_after_one_step(folder, m.llama(), first=first, **options)


@pytest.mark.parametrize(
    ("first", "options"),
    [("own", {}), ("another", {}), slow("own", {"torch_compile_backend": "eager"})],
)
def test_ranks_still_share_gradients_after_an_evaluation(first, options, tmp_path):
    for loss, expected in on_ranks(2, _evaluated_first, tmp_path, first, options):
        assert loss == pytest.approx(expected, rel=1e-6)


def _sharded(folder, first):
    model = AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(fsdp_size=2)
    )
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    return _loss_after_one_step(folder, model, first=first)


@pytest.mark.skipif(
    not hasattr(Trainer, "_defer_fsdp_gradient_reduction"), reason="needs a newer Trainer"
)
@pytest.mark.parametrize("first", [None, "own"])
def test_fsdp2_on_cpu_ranks_equals_one_big_batch(first, tmp_path):
    m.llama().save_pretrained(tmp_path)
    for loss, expected in on_ranks(2, _sharded, tmp_path, first):
        assert loss == pytest.approx(expected, rel=1e-6)


@in_new_processes
def _one_step_on_gpus(folder, options):
    os.environ.pop("ACCELERATE_TORCH_DEVICE")
    if "parallelism_config" in options:
        options["parallelism_config"] = ParallelismConfig(**options["parallelism_config"])
    # Context parallelism cuts each row into twice as many pieces as it has ranks.
    collator = DataCollatorForSeq2Seq(m.tokenizer(), pad_to_multiple_of=4)
    return _loss_after_one_step(folder, m.llama(), collator, use_cpu=False, **options)


@in_new_processes
def _zero_on_cpus(folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__ = {}  # gloo will do, and needs no compiler
    return _loss_after_one_step(folder, m.llama(), deepspeed=ZERO)


def test_deepspeed_on_cpu_ranks_equals_one_big_batch(tmp_path):
    for loss, expected in on_ranks(2, _zero_on_cpus, tmp_path):
        assert loss == pytest.approx(expected, rel=1e-6)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("setup", ["ddp", "fsdp", "deepspeed", "context"])
def test_one_step_on_gpus_equals_one_big_batch(setup, tmp_path):
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2}}
    options = {
        "ddp": {"dataloader_pin_memory": True},
        "fsdp": fsdp,
        "deepspeed": {"deepspeed": ZERO},
        "context": {**fsdp, "parallelism_config": {"cp_size": 2}},
    }
    for loss, expected in on_ranks(2, _one_step_on_gpus, tmp_path, options[setup]):
        assert loss == pytest.approx(expected, rel=1e-3)
