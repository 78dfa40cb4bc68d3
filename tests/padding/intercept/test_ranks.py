"""Ranks stay in step, under DDP and FSDP2."""

import copy
from itertools import product

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_samplers import skip_padding

from ...helpers import cases as c
from ...helpers.ranks import on_ranks

# Each step's batch on each rank: unlike numbers of groups, no padding, a new longest row on one
# rank, a single row, left padding, a shared prefix, and a batch that must run padded.
STEPS = [
    (c.batch(c.LATER), c.batch([9, 30, 10])),
    (c.batch([20] * 4), c.batch([3, 120, 4, 5])),
    (c.batch([17]), c.batch(c.LATER)),
    (c.batch(c.LATER), c.left(c.batch(c.PROBE))),
    (c.with_prefix(c.batch(c.LATER), 50), c.batch(c.PROBE)),
    (c.batch(c.LATER), c.batch(c.PROBE) | {"use_cache": True}),
]


def _train(wrap, layout, wrap_first):
    rank, model = dist.get_rank(), c.build()
    stock = copy.deepcopy(model)
    wrapped = wrap(model) if wrap_first else model
    weights = [id(weight) for weight in model.parameters()]
    found = skip_padding(wrapped, c.batch([c.PROBE, [8, 3]][rank]), layout=layout).layout
    assert weights == [id(weight) for weight in model.parameters()]
    wrapped = wrapped if wrap_first else wrap(model)
    errors, seen, positions = [], [], c.count_positions(c.first_linear(model))
    for batches in STEPS:
        model.zero_grad()
        positions.clear()
        loss = wrapped(**batches[rank]).loss
        seen.append(sum(positions))
        loss.backward()
        whole = [getattr(one.grad, "full_tensor", one.grad.clone)() for one in model.parameters()]
        expected = sum(c.gradient(stock, rows) for rows in batches) / 2
        errors.append(c.distance(torch.cat([one.flatten() for one in whole]), expected))
    return found, max(errors), seen


def _ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def _ddp_reentrant(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return torch.nn.parallel.DistributedDataParallel(model)


def _fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    ends = [model.model.norm, model.lm_head]
    # In older versions a check can't run the backbone apart from such a group, which runs padded.
    for part in (*model.model.layers, *([ends] if torch.__version__ >= "2.13" else ends), model):
        fully_shard(part, mesh=mesh)
    return model


def _all_setups():
    dist.init_process_group("gloo")
    results = {
        (wrap.__name__, layout): _train(wrap, layout, wrap_first=layout == "flat" or wrap is _fsdp)
        for wrap in (_ddp, _ddp_reentrant, _fsdp)
        for layout in ("flat", "groups")
    }
    probe = c.batch([[8, 8], c.PROBE][dist.get_rank()], "QuestionAnswering")
    refused = skip_padding(_ddp(c.build("bert", "QuestionAnswering")), probe).reason
    model = _ddp(c.build())
    skip_padding(model, c.batch(c.PROBE))
    return results, refused, model(**c.batch()).logits.held is None


def test_two_ranks_get_the_stock_gradient_under_ddp_and_fsdp2():
    ranks = on_ranks(2, _all_setups)
    for results, refused, is_lazy in ranks:
        assert "reads padded positions" in refused
        assert is_lazy
        for (setup, layout), (found, error, _) in results.items():
            assert (found, error < 1e-5) == (layout, True), setup
    # Reentrant checkpoints have no gradients in the forward pass, which is what is counted.
    for case in product(("_ddp", "_fsdp"), ("flat", "groups")):
        seen = ranks[0][0][case][2]
        assert c.REAL <= seen[0] < 1.1 * c.REAL and seen[4] < 1.4 * c.REAL, case
