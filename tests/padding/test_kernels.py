"""The accelerator's paths: their logic on the CPU, and the real kernels where there is a GPU."""

from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from hf_samplers.padding import attention, kernels, skip_padding
from hf_samplers.padding.grouping import cheapest_cut, cut_into
from hf_samplers.padding.host import Host

from . import cases as c

MODELS = [("llama", "CausalLM"), ("mistral", "CausalLM"), ("bert", "MaskedLM")]
CUDA = torch.device("cuda")


def reference(query, key, value, edges, key_edges, longest, key_longest, **options):
    """What `varlen_attn` is documented to compute, row by row."""
    assert edges.dtype == torch.int32 and torch.equal(edges, key_edges)
    assert longest == key_longest == edges.diff().max() and edges[-1] == len(query)
    repeats = query.shape[1] // key.shape[1]
    assert options["enable_gqa"] == (repeats > 1)
    key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    left, right = (longest if reach < 0 else reach for reach in options["window_size"])
    rows = []
    for start, end in pairwise(edges.tolist()):
        scores = torch.einsum("qhd,khd->hqk", query[start:end], key[start:end]) * options["scale"]
        seen = torch.ones(end - start, end - start).tril(right).triu(-left).bool()
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        rows.append(torch.einsum("hqk,khd->qhd", weights, value[start:end]))
    return torch.cat(rows)


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []

    def kernel(*args, **options):
        calls.append(len(args[0]))
        return reference(*args, **options)

    monkeypatch.setattr(kernels, "varlen_kernel", lambda *_: kernel)
    return calls


@pytest.mark.parametrize(("kind", "head"), MODELS)
def test_the_variable_length_kernel_gets_the_right_arguments(kind, head, kernel_calls):
    model = c.build(kind, head, initializer_range=0.2)
    skip_padding(model, c.batch(c.PROBE), layout="flat")
    assert c.error(model, c.batch()) < 1e-5
    assert kernel_calls[-2:] == [sum(c.LATER)] * 2


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {"attention_dropout": 0.1}), ("llama4_text", {})]
)
def test_the_kernel_is_not_used_for_dropout_or_chunks(kind, options, kernel_calls):
    model = c.build(kind, **options)
    skip_padding(model, c.batch(), layout="flat")
    kernel_calls.clear()
    assert c.positions(model, c.batch()) == sum(c.LATER)
    assert not kernel_calls


def test_flash_attention_gets_the_rows_edges():
    def flash(module, query, key, value, mask, scaling, **options):
        assert module.config._attn_implementation == "like_flash"
        if "cu_seq_lens_q" not in options:
            return AttentionInterface()["sdpa"](module, query, key, value, mask, scaling=scaling)
        assert mask is None
        names = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
        states = (state[0].transpose(0, 1) for state in (query, key, value))
        rest = {"scale": scaling, "window_size": (-1, 0), "enable_gqa": True}
        return reference(*states, *map(options.get, names), **rest)[None], None

    AttentionInterface.register("like_flash", flash)
    AttentionMaskInterface.register("like_flash", sdpa_mask)
    model = c.build()
    model.config._attn_implementation = "like_flash"
    skip_padding(model, c.batch(c.PROBE), layout="flat")
    assert c.error(model, c.batch()) < 1e-5
    assert c.positions(model, c.batch()) == sum(c.LATER)


@pytest.mark.parametrize(("kind", "head"), MODELS)
def test_padding_back_for_one_call(kind, head, monkeypatch):
    cut = attention.cut_for_attention
    monkeypatch.setattr(attention, "cut_for_attention", lambda *args: cut(*args[:2], CUDA))
    model = c.build(kind, head, initializer_range=0.2)
    skip_padding(model, c.batch(c.PROBE), layout="flat")
    assert c.error(model, c.batch()) < 1e-5
    assert c.positions(model, c.batch()) == sum(c.LATER)


def test_an_accelerator_gets_few_calls_of_few_shapes():
    def shapes(sizes):
        parts = attention.cut_for_attention(np.array(sizes), 768, CUDA)
        return [(part.rows, part.width) for part in parts]

    assert shapes(sorted(c.LATER, reverse=True)) == [(8, 128)]
    assert shapes([1000] + [10] * 200) == [(1, 1024), (200, 64)]


def test_lengths_come_from_the_hosts_copy_until_the_devices_changes():
    host, device = c.batch(), c.batch()
    known = Host(host, device)
    mask = device["attention_mask"]
    assert known.copy_of(mask.view(4, 200)).data_ptr() == host["attention_mask"].data_ptr()
    mask[0] = 1
    assert known.copy_of(mask)[0].all()


@pytest.mark.parametrize("seed", range(5))
def test_cuts_are_the_cheapest(seed):
    sizes = np.sort(np.random.default_rng(seed).integers(1, 30, 8))[::-1]

    def cost(cuts):
        assert np.concatenate([np.arange(8)[cut] for cut in cuts]).tolist() == list(range(8))
        return sum(len(sizes[cut]) * sizes[cut][0] + 10 for cut in cuts)

    best = [
        min(
            cost([slice(*ends) for ends in pairwise([0, *inner, 8])])
            for inner in combinations(range(1, 8), count)
        )
        for count in range(8)
    ]
    assert cost(cheapest_cut(sizes, 10)) == min(best)
    assert [cost(cut_into(sizes, count + 1)) for count in range(8)] == best


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize(("kind", "head"), MODELS)
def test_flat_on_a_gpu_gives_the_stock_gradient_without_waiting(kind, head, dtype, tolerance):
    model = c.build(kind, head).to(CUDA, dtype)
    skipper = skip_padding(model, c.batch(c.PROBE), layout="flat")
    rows = {name: value.to(CUDA) for name, value in c.batch().items()}
    assert c.error(model, rows) < tolerance
    skipper.expect(c.batch(), rows)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert c.positions(model, rows) == sum(c.LATER)
    finally:
        torch.cuda.set_sync_debug_mode("default")
