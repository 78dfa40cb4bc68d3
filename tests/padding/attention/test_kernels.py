"""The accelerator's paths: their logic on the CPU, and the real kernels where there is a GPU."""

import copy
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from hf_samplers import skip_padding
from hf_samplers.padding.attention.bucketed import BucketedAttention
from hf_samplers.padding.attention.varlen import Card, Kernel, choose_kernel
from hf_samplers.padding.grouping import cheapest_cut
from hf_samplers.padding.token_map import map_tokens

from ...helpers import cases as c
from ...helpers.devices import CARDS, FlashKernels, card, needs_recent_torch

MODELS = [
    ("llama", "CausalLM"),
    ("mistral", "CausalLM"),
    ("bert", "MaskedLM"),
    ("modernbert", "MaskedLM"),
]
BATCHES = {
    "right": c.batch(),
    "left": c.left(c.batch()),
    "prefix": c.with_prefix(c.batch(), 40),
}
CUDA = torch.device("cuda")
T4, A100, H100, NO_FLASH = CARDS.values()


@pytest.mark.parametrize(
    ("own", "dtype", "size", "dropout", "is_band", "kernel"),
    [
        (A100, torch.bfloat16, 128, 0.0, True, Kernel.VARLEN),
        (A100, torch.float16, 256, 0.0, True, Kernel.VARLEN),
        (A100, torch.bfloat16, 64, 0.1, True, Kernel.VARLEN_DROPOUT),
        (A100, torch.float32, 64, 0.0, True, Kernel.PADDED),
        (A100, torch.bfloat16, 20, 0.0, True, Kernel.PADDED),
        (A100, torch.bfloat16, 512, 0.0, True, Kernel.PADDED),
        (A100, torch.bfloat16, 64, 0.0, False, Kernel.PADDED),
        (H100, torch.bfloat16, 128, 0.0, True, Kernel.VARLEN),
        (H100, torch.bfloat16, 64, 0.1, True, Kernel.PADDED),
        (Card(True, (8, 9), 2), torch.bfloat16, 128, 0.0, True, Kernel.VARLEN),
        (Card(True, (8, 9), 2), torch.bfloat16, 224, 0.0, True, Kernel.PADDED),
        (T4, torch.float16, 64, 0.0, True, Kernel.PADDED),
        (NO_FLASH, torch.bfloat16, 64, 0.0, True, Kernel.PADDED),
        (Card(False), torch.bfloat16, 64, 0.0, True, Kernel.PADDED),
    ],
)
def test_the_choice_of_kernel(own, dtype, size, dropout, is_band, kernel):
    assert choose_kernel(own, dtype, size, dropout, is_band) is kernel


def in_bfloat16(model, rows):
    with torch.autocast(model.device.type, torch.bfloat16):
        return model(**rows).loss


def steady_kernels(model, rows, calls):
    """Those of a pass that comes with no check."""
    passes = []
    for _ in range(2):
        calls.clear()
        in_bfloat16(model, rows)
        passes.append(calls.copy())
    return min(passes, key=lambda own: own.total())


def assert_within_noise(model, rows):
    """The noise is how far bfloat16 takes the padded gradient from that in float32."""
    stock = copy.deepcopy(model)
    exact = c.gradient(stock, rows)
    noise = c.distance(c.gradient(stock, rows, in_bfloat16), exact)
    assert c.distance(c.gradient(model, rows, in_bfloat16), exact) < 2 * noise


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize(("kind", "head"), MODELS)
@needs_recent_torch
def test_each_card_gives_the_stock_gradient_with_its_best_kernel(kind, head, name):
    model = c.build(kind, head, initializer_range=0.1)
    with card(name) as calls, skip_padding(model, c.batch(c.PROBE), layout="flat"):
        for rows in BATCHES.values():
            assert_within_noise(model, rows)
            assert c.positions(model, rows, loss=in_bfloat16) < 0.6 * rows["labels"].numel()
            assert "math" not in calls
            kernels = steady_kernels(model, rows, calls)
            assert (
                kernels == {"varlen": 2}
                if CARDS[name] in (A100, H100)
                else set(kernels) == {"sdpa"}
            )


@pytest.mark.parametrize(
    ("name", "kernel"), [("A100", "varlen with dropout"), ("H100 with FlashAttention 3", "sdpa")]
)
@needs_recent_torch
def test_attention_dropout(name, kernel):
    model = c.build("bert", "MaskedLM", attention_probs_dropout_prob=1e-7, initializer_range=0.1)
    with card(name) as calls, skip_padding(model, c.batch(c.PROBE), layout="flat"):
        assert_within_noise(model, c.batch())
        assert c.positions(model, c.batch(), loss=in_bfloat16) == c.REAL
        assert steady_kernels(model, c.batch(), calls) == {kernel: 2}


@pytest.mark.parametrize("layout", ["flat", "groups"])
@pytest.mark.parametrize("name", ["T4", "A100"])
def test_grouped_queries_never_get_the_math_kernel(name, layout):
    model = c.build()
    with card(name) as calls, skip_padding(model, c.batch(c.PROBE), layout=layout, group_cost=0):
        assert c.error(model, c.batch()) < 1e-5
        assert c.positions(model, c.batch()) < 0.5 * c.PADDED
    assert set(calls) == {"sdpa"}


def test_chunks_and_windows_over_holes_are_padded_back():
    rows = c.batch()
    rows["attention_mask"][:, 1], rows["labels"][:, 1:3] = 0, -100
    for kind in ("llama4_text", "mistral"):
        model = c.build(kind, initializer_range=0.1)
        with card("A100") as calls, skip_padding(model, rows, layout="flat"):
            assert c.positions(model, rows, loss=in_bfloat16) == c.REAL - 8
            assert_within_noise(model, rows)
            assert set(steady_kernels(model, rows, calls)) == {"sdpa"}


def test_an_accelerator_skips_only_where_it_saves_more_than_its_launches():
    model, large = c.build(), c.batch(c.LATER * 12)
    with card("A100"), skip_padding(model, c.batch(c.PROBE), share_prefixes=False):
        assert (
            c.positions(model, c.batch())
            == c.positions(model, c.batch(), model.lm_head)
            == c.PADDED
        )
        c.gradient(model, large)
        assert c.positions(model, large) == 12 * c.REAL


def test_flash_attention_gets_the_segments():
    def flash(module, query, key, value, mask, scaling, **options):
        assert module.config._attn_implementation == "like_flash"
        if "cu_seq_lens_q" not in options:
            return AttentionInterface()["sdpa"](module, query, key, value, mask, scaling=scaling)
        assert mask is None
        states = (state[0].transpose(0, 1) for state in (query, key, value))
        offsets = options["cu_seq_lens_q"], options["cu_seq_lens_k"]
        return FlashKernels(A100, None).attend(*states, *offsets, 0, True, [0], scaling)[None], None

    AttentionInterface.register("like_flash", flash)
    AttentionMaskInterface.register("like_flash", sdpa_mask)
    model = c.build()
    model.config._attn_implementation = "like_flash"
    skip_padding(model, c.batch(c.PROBE), layout="flat")
    for rows in BATCHES.values():
        assert c.error(model, rows) < 1e-5
    assert c.positions(model, rows) == c.distinct_tokens(rows)


def test_an_accelerator_gets_few_calls_of_few_shapes():
    def shapes(sizes):
        segments = map_tokens(np.arange(max(sizes)) < np.array(sizes)[:, None])[1]
        with card("T4"):
            return [
                own.keys.shape
                for own in BucketedAttention(segments, 768, torch.device("cpu")).buckets
            ]

    assert shapes(c.LATER) == [(8, 128)]
    assert shapes([1000] + [10] * 200) == [(1, 1024), (200, 64)]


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


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize(("kind", "head"), MODELS)
def test_flat_on_a_gpu_gives_the_stock_gradient_without_waiting(kind, head, name):
    model = c.build(kind, head, initializer_range=0.1).to(CUDA)
    skipper = skip_padding(model, c.batch(c.PROBE), layout="flat")
    rows = {key: value.to(CUDA) for key, value in BATCHES[name].items()}
    assert c.error(model, rows) < 1e-4
    assert_within_noise(model, rows)
    skipper.expect(BATCHES[name], rows)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert c.positions(model, rows, loss=in_bfloat16) < 0.6 * rows["labels"].numel()
    finally:
        torch.cuda.set_sync_debug_mode("default")
