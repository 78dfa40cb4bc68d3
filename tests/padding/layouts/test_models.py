"""Hybrids, multimodal wrappers, encoder-decoders and speech models compute each token once."""

import sys
from itertools import pairwise

import pytest
import torch
import transformers as tf

from hf_samplers import skip_padding

from ...helpers import cases as c
from ...helpers import recent
from ...helpers.sweeps import slow

PROMPTED = c.with_prefix(c.batch([7, 30, 21, 2, 12]), 40)
DISTINCT = c.distinct_tokens(PROMPTED)
OPENING, OWN = 37, 3 + 20 + 9 + 5  # the tokens of the rows with images


def named(model, end, within=""):
    return next(one for name, one in model.named_modules() if name.endswith(end) and within in name)


def feed_forward(model):
    return named(model.get_decoder(), ("up_proj", "w1"))


@pytest.mark.parametrize("reentrant", [None, False, slow(True)])
@pytest.mark.parametrize("kind", [*recent.HYBRIDS, "gemma3", "gemma4", "qwen3_5"])
def test_text_under_one_prompt(kind, reentrant):
    model = recent.build(kind)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    skipper = skip_padding(model, PROMPTED)
    assert skipper.layout == ("flat" if "gemma" in kind else "groups")
    assert c.error(model, PROMPTED) < 1e-4
    model.gradient_checkpointing_disable()
    assert c.positions(model, PROMPTED, feed_forward(model)) == DISTINCT


@pytest.mark.parametrize(
    ("build", "projection"),
    [
        (lambda: recent.build("qwen3_5_text"), "in_proj_qkv"),
        (lambda: recent.build("lfm2"), "conv.out_proj"),
        (lambda: c.build("mamba"), "x_proj"),
        (lambda: c.build("bloom"), "query_key_value"),
    ],
)
def test_a_mixers_own_projections_get_the_distinct_tokens(build, projection):
    model = build()
    skip_padding(model, PROMPTED)
    assert c.error(model, PROMPTED) < 1e-4
    assert c.positions(model, PROMPTED, named(model, projection)) == DISTINCT


@pytest.mark.parametrize("masked", [c.left, c.both_sides, c.holes])
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text"])
def test_a_convolution_reads_masked_positions_as_it_does_when_padded(kind, masked):
    model, rows = recent.build(kind), masked(c.batch())
    skip_padding(model, masked(c.batch(c.PROBE)))
    assert c.error(model, rows) < 1e-4
    assert c.positions(model, rows, feed_forward(model)) < 1.2 * c.REAL


def test_rows_are_joined_for_a_kernel_that_takes_their_offsets(monkeypatch):
    pytest.importorskip("transformers", "5.18")  # before that, mixers aren't handed the offsets
    from transformers.models.lfm2 import modeling_lfm2

    stock, shapes = modeling_lfm2.causal_conv1d_fn, []

    def kernel(states, *args, seq_idx=None, cu_seq_lens_q=None, **kwargs):
        shapes.append(states.shape[::2])
        ends = [0, None] if seq_idx is None else cu_seq_lens_q.tolist()
        assert seq_idx is None or seq_idx[0].bincount().cumsum(0).tolist() == ends[1:]
        return torch.cat([stock(states[..., a:b], *args, **kwargs) for a, b in pairwise(ends)], 2)

    model = recent.build("lfm2")
    monkeypatch.setitem(sys.modules, "causal_conv1d", None)
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", kernel)
    skip_padding(model, PROMPTED)
    for rows in (PROMPTED, c.batch()):
        assert c.error(model, rows) < 1e-4
        assert shapes[-2] == (1, rows["attention_mask"].sum())


def test_nothing_is_shared_where_a_token_sees_later_ones():
    config = tf.XLNetConfig(vocab_size=64, d_model=16, n_layer=1, n_head=2, d_inner=32, dropout=0)
    model, rows = tf.XLNetLMHeadModel(config).bfloat16(), c.with_prefix(c.batch([5] * 3), 40)
    assert "a token sees later ones" in skip_padding(model, rows).reason


@pytest.mark.parametrize("pictures", [(0, 0, 0, 0), (0, 1, 1, 0), slow((0, 1, 2, 3))])
@pytest.mark.parametrize("kind", recent.WRAPPERS)
def test_each_distinct_image_is_computed_once(kind, pictures):
    model, rows = recent.build(kind), recent.with_images(kind, pictures)
    skip_padding(model, rows)
    assert c.error(model, rows) < 1e-4
    distinct = len(set(pictures))
    expected = 4 * OPENING if kind == "paligemma" else 20 + distinct * (OPENING - 20)
    assert c.positions(model, rows, feed_forward(model)) == expected + OWN
    tower = named(model, ("fc1", "up_proj", "up_proj.linear"), "vis")
    tower = getattr(tower, "linear", tower)
    patches = 64 if kind in ("gemma4", "qwen3_5", "qwen3_vl") else 16 + (kind == "llava")
    assert c.positions(model, rows, tower) == distinct * patches


def test_other_images_with_equal_features_keep_their_gradients():
    model, rows = recent.build("gemma3"), recent.with_images("gemma3", (0, 1, 2, 3))
    torch.nn.init.zeros_(model.model.multi_modal_projector.mm_input_projection_weight)
    skip_padding(model, rows)
    assert c.error(model, rows) < 1e-4


@pytest.mark.parametrize("given", ["pixel_values", "inputs_embeds", "a hook"])
def test_equal_inputs_from_other_leaves_keep_their_gradients(given):
    model, rows = recent.build("llava"), recent.with_images("llava", (0, 0, 0, 0))
    leaf = torch.zeros(*rows["input_ids"].shape, 16, requires_grad=True)

    def moved(_, args, kwargs):
        return args, kwargs | {"inputs_embeds": kwargs["inputs_embeds"] + leaf}

    if given == "a hook":
        model.model.language_model.register_forward_pre_hook(moved, with_kwargs=True)
    elif given == "inputs_embeds":
        rows[given] = model.get_input_embeddings()(rows.pop("input_ids")).detach() + leaf
    else:
        leaf = rows[given].requires_grad_()
    (expected,) = torch.autograd.grad(model(**rows).loss, leaf, retain_graph=True)
    skip_padding(model, rows)
    assert c.distance(torch.autograd.grad(model(**rows).loss, leaf)[0], expected) < 1e-4


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_runs_on_its_real_tokens_and_labels(kind):
    model, rows = c.build(kind, "Seq2SeqLM"), c.batch([7, 30, 21, 2, 12], "Seq2SeqLM")
    skip_padding(model, rows)
    assert c.error(model, rows) < 1e-5
    linears = [one for one in model.modules() if isinstance(one, torch.nn.Linear)]
    assert c.positions(model, rows, *linears) == 72 * len(linears) + 1


@pytest.mark.parametrize("kind", ["wav2vec2-bert", "wav2vec2"])
def test_a_speech_encoder_skips_its_padding_under_a_ctc_loss(kind):
    default = tf.AutoConfig.for_model(kind).to_dict()
    still = {name: 0.0 for name in default if "drop" in name or name == "mask_time_prob"}
    front = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "feat_extract_norm": "layer"}
    front = front if kind == "wav2vec2" else {"feature_projection_input_dim": 8}
    config = tf.AutoConfig.for_model(kind, intermediate_size=32, **c.SIZES | still | front)
    model, mask = (
        tf.AutoModelForCTC.from_config(config).train(),
        c.batch([14, 60, 8])["attention_mask"],
    )
    sound = torch.randn(*mask.shape, *[8] * (kind != "wav2vec2"))
    rows = {model.main_input_name: sound, "attention_mask": mask, "labels": torch.full((3, 1), 5)}
    skip_padding(model, rows)
    assert c.error(model, rows) < 1e-4
    frames = 82 // (1 + (kind == "wav2vec2"))
    assert c.positions(model, rows, named(model, "intermediate_dense")) == frames
