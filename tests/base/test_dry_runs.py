"""A dry run leaves no trace in the user's objects."""

import random
from collections import defaultdict

import numpy as np
import torch
from torch import nn

from hf_samplers.base.dry_runs.dry_run import dry_run


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.slow = nn.BatchNorm1d(4), nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(2**18))
        self.register_buffer("scale", torch.ones(3))
        self.seen, self.rng = defaultdict(list), np.random.default_rng(0)

    def forward(self):
        self.norm(torch.randn(8, 4))
        self.queue[5:9] = 1
        self.queue.data[:2].add_(1)
        self.scale = self.scale * 2
        self.slow.weight.data.mul_(0.5)
        self.slow.bias.data = self.slow.bias.data + 1
        self.seen["calls"].append(self.rng.random() + random.random())
        self.first = getattr(self, "first", True)
        self.eval()


def test_state_of_every_kind_comes_back():
    model, calls = Busy(), 0

    def loss():
        nonlocal calls
        calls += 1
        model()

    before = {name: value.clone() for name, value in model.state_dict().items()}
    states = torch.get_rng_state(), random.getstate()
    with dry_run(model, loss):
        loss()
        assert calls == model.queue[0] == 1
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert (calls, model.seen, hasattr(model, "first")) == (0, {}, False)
    assert all(module.training for module in model.modules())
    assert model.rng.random() == np.random.default_rng(0).random()
    assert states[0].equal(torch.get_rng_state()) and states[1] == random.getstate()


def test_the_cast_of_buffers_in_fsdp1s_first_pass_stays():
    model = Busy()
    model.scale /= 3
    with dry_run(model) as snapshot:
        model.scale.data = model.scale.bfloat16()
        assert snapshot.changed_buffer() is None
    assert model.scale.dtype == torch.bfloat16
