"""What only larger set-ups meet, as far as a CPU can show it."""

from types import SimpleNamespace

import pytest
import torch

from hf_samplers import skip_padding
from hf_samplers.data.job import processes_per_replica
from hf_samplers.padding import introspection
from hf_samplers.padding.attention import bucketed as buckets

from ...helpers import cases as c


def test_continuous_batching_runs_as_without_us():
    class Batching(type(c.build())):
        __module__ = "tests.helpers.library"

        def generate_batch(self, rows):
            return self(**rows).logits

    model = Batching(c.build().config)
    skip_padding(model, c.batch(c.PROBE))
    assert c.positions(model, c.batch()) == c.REAL
    assert (
        c.positions(model, c.batch(), loss=lambda one, rows: one.generate_batch(rows)) == c.PADDED
    )


def test_llama_4_is_not_packed_beyond_the_position_where_it_scales_its_queries():
    model = c.build("llama4_text", floor_scale=200, no_rope_layers=[0, 0]).bfloat16()
    skipper = skip_padding(model, c.batch(c.PROBE))
    assert skipper.layout == "flat"
    model(**c.batch())
    assert skipper.layout == "groups"


def test_cuda_graphs_leave_out_the_attention_that_plans_on_the_host():
    assert buckets.compiled_attention is not None
    for op in (torch.ops.hf_samplers.attention, torch.ops.hf_samplers.attention_backward):
        assert torch.Tag.cudagraph_unsafe in op.default.tags


def test_a_layers_size_is_not_that_of_its_shard():
    model = c.build().model
    whole = introspection.weights_per_layer(model)
    for weight in model.parameters():
        weight.data = weight.data.flatten()[:3]
    assert introspection.weights_per_layer(model) == whole == 16 * (16 + 8 + 8 + 16) + 3 * 16 * 32


@pytest.mark.parametrize(
    ("config", "size"), [({}, 1), ({"tensor_parallel": {"autotp_size": 4}}, 4)]
)
def test_the_ranks_of_an_autotp_group_share_their_batches(config, size):
    assert processes_per_replica(None, SimpleNamespace(deepspeed_config=config)) == size
