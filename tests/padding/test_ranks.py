"""Ranks reach one verdict and stay in step, under DDP and FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_samplers.padding import skip_padding

from ..ranks import on_ranks
from . import cases as c

# Each step's batch on each rank: unlike numbers of groups, no padding, a new longest row on one
# rank, a single row, and a batch that must run padded.
STEPS = [
    (c.batch(c.LATER), c.batch([9, 30, 10])),
    (c.batch([20] * 4), c.batch([3, 120, 4, 5])),
    (c.batch([17]), c.batch(c.LATER)),
    (c.batch(c.LATER), c.left(c.batch(c.PROBE))),
]


def _train(wrap, layout, wrap_first):
    rank, model = dist.get_rank(), c.build()
    stock = copy.deepcopy(model)
    wrapped = wrap(model) if wrap_first else model
    weights = [id(weight) for weight in model.parameters()]
    skipper = skip_padding(wrapped, c.batch([c.PROBE, [8, 8]][rank]), layout=layout)
    assert weights == [id(weight) for weight in model.parameters()]
    wrapped = wrapped if wrap_first else wrap(model)
    errors, seen = [], []
    for batches in STEPS:
        model.zero_grad()
        with c.counting(c.first_linear(model)) as positions:
            loss = wrapped(**batches[rank]).loss
        loss.backward()
        whole = [getattr(one.grad, "full_tensor", one.grad.clone)() for one in model.parameters()]
        expected = sum(c.gradient(stock, rows) for rows in batches) / 2
        errors.append(c.distance(torch.cat([one.flatten() for one in whole]), expected))
        seen.append(sum(positions))
    return skipper.verdict, max(errors), seen


def _ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def _ddp_reentrant(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return torch.nn.parallel.DistributedDataParallel(model)


def _fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, [model.model.norm, model.lm_head], model):
        fully_shard(part, mesh=mesh)
    return model


def _all_setups():
    dist.init_process_group("gloo")
    results = {
        (wrap.__name__, layout): _train(wrap, layout, wrap_first=layout == "flat" or wrap is _fsdp)
        for wrap in (_ddp, _ddp_reentrant, _fsdp)
        for layout in ("flat", "groups")
    }
    probe = c.left(c.batch(c.PROBE)) if dist.get_rank() else c.batch(c.PROBE)
    refused = [skip_padding(wrap(c.build()), probe).verdict for wrap in (_ddp, _fsdp)]
    model = _ddp(c.build())
    skip_padding(model, c.batch(c.PROBE))
    return results, refused, model(**c.batch()).logits.line is not None


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(2, _all_setups)


@pytest.mark.parametrize("layout", ["flat", "groups"])
@pytest.mark.parametrize("setup", ["_ddp", "_ddp_reentrant", "_fsdp"])
def test_two_ranks_get_the_stock_gradient(ranks, setup, layout):
    (verdict, error, seen), (other, other_error, _) = (rank[0][setup, layout] for rank in ranks)
    assert verdict == other
    assert (verdict.layout, verdict.through_head) == (layout, True)
    assert max(error, other_error) < 1e-5
    assert seen[0] <= 1.7 * sum(c.LATER)


def test_one_ranks_objection_holds_for_all(ranks):
    assert ranks[0][1] == ranks[1][1]
    assert all("padded on the right" in verdict.reason for verdict in ranks[0][1])


def test_ddp_leaves_the_logits_unpadded(ranks):
    assert ranks[0][2]
