"""Shared prefixes, and vision-language models, against the padded gradient."""

import peft
import pytest
import torch
import transformers as tf

from hf_samplers import skip_padding

from ...helpers import cases as c


def tree(width=None):
    """A prompt for all rows, a second for some, a copy of a row, and the start of another."""
    rows = c.batch([70, 70, 64, 52, 45, 70, 38, 30], width=width)
    ids = rows["input_ids"]
    ids[:, :24], ids[1:4, 24:41], ids[5], ids[6] = ids[0, :24], ids[1, 24:41], ids[0], ids[4]
    ids = ids.where(rows["attention_mask"] == 1, c.PAD)
    return rows | {"input_ids": ids, "labels": ids.where(rows["attention_mask"] == 1, -100)}


def shares(model, rows, *names, **options):
    skip_padding(model, c.batch(c.PROBE), **options)
    assert c.error(model, rows) < 2e-5
    return c.positions(model, rows) == c.distinct_tokens(rows, *names)


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        ("llama", "sdpa"),
        ("llama", "eager"),
        ("gpt2", None),
        ("mistral", None),  # its window ends inside the prefix
        ("llama4_text", None),  # and so do its chunks
        ("gemma2", "eager"),  # soft caps on the attention and on the logits
        ("mixtral", None),  # a router's balance loss
    ],
)
def test_each_distinct_token_runs_once(kind, attention):
    assert shares(c.build(kind, attention=attention, initializer_range=0.2), tree())


def test_rows_without_padding_share_too():
    rows = c.with_prefix(c.batch([9] * 6), 30)
    assert shares(c.build(), rows)
    assert not shares(c.build(), rows, share_prefixes=False)
    model, unmasked = c.build(), rows | {"attention_mask": None}
    skip_padding(model, unmasked)
    assert c.error(model, unmasked) < 2e-5
    assert c.positions(model, unmasked) == c.distinct_tokens(rows)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing(reentrant):
    model = c.build()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    skip_padding(model, c.batch(c.PROBE))
    assert c.error(model, tree()) < 2e-5
    # The reentrant kind has gradients on only when it runs a layer again.
    passes = c.positions(model, tree(), loss=c.gradient) / c.distinct_tokens(tree())
    assert passes == (1 if reentrant else 2)


@pytest.mark.parametrize("name", ["token_type_ids", "position_ids"])
def test_rows_that_differ_in_another_input_share_only_up_to_there(name):
    rows = tree()
    rows[name] = torch.arange(70).repeat(8, 1) * (name == "position_ids")
    rows[name][::2, 20:] += 1
    assert c.distinct_tokens(rows, name) > c.distinct_tokens(rows)
    assert shares(c.build("gpt2", initializer_range=0.2), rows, name)


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "llama4_text"])
def test_left_padded_rows_share_where_their_positions_agree(kind):
    right = tree()
    shifts = (70 - right["attention_mask"].sum(1)).tolist()
    rows = {k: torch.stack(list(map(torch.roll, v, shifts))) for k, v in right.items()}
    rows["labels"][rows["attention_mask"].cumsum(1) == 1] = -100
    model = c.build(kind, initializer_range=0.2)
    assert shares(model, rows)
    rows["position_ids"] = (rows["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert c.error(model, rows) < 2e-5
    assert c.positions(model, rows) == c.distinct_tokens(right)


def test_with_dropout_each_row_draws_its_own_and_the_log_says_what_that_costs():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.3)
    model, rows = peft.get_peft_model(c.build(), config).eval(), tree()
    skipper = skip_padding(model, rows)
    assert c.positions(model, rows) == c.distinct_tokens(rows)
    logits = model.train()(**rows).logits
    assert not torch.allclose(logits[0], logits[5], atol=1e-4)
    assert c.positions(model, rows) == rows["attention_mask"].sum()
    saving = 1 - c.distinct_tokens(rows) / rows["attention_mask"].sum()
    assert (
        f"about {saving:.0%} of the work" in skipper.reason and "lora_dropout=0" in skipper.reason
    )


def test_nothing_is_shared_in_an_encoder_or_among_embeddings():
    rows, real = tree(), tree()["attention_mask"].sum()
    encoder, decoder = c.build("bert", "MaskedLM"), c.build()
    embedded = rows | {"input_ids": None, "inputs_embeds": torch.randn(8, 70, 16)}
    for model, own in ((encoder, rows), (decoder, embedded)):
        skip_padding(model, c.batch(c.PROBE))
        assert c.error(model, own) < 1e-5
        assert c.positions(model, own) == real


TEXT = (
    c.SIZES | c.OPTIONS["llama"] | {"initializer_range": 0.2, "bos_token_id": 2, "eos_token_id": 2}
)
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION |= {"image_size": 8, "patch_size": 4}
QWEN = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
AXES = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
}
QWEN3 = {
    "out_hidden_size": 16,
    "intermediate_size": 16,
    "deepstack_visual_indexes": [0],
    "num_position_embeddings": 16,
}
VLMS = {
    "qwen2_vl": {"text_config": TEXT | AXES, "vision_config": QWEN | {"embed_dim": 16}},
    "qwen3_vl": {"text_config": TEXT | AXES, "vision_config": QWEN | QWEN3},
    "llava": {"text_config": TEXT, "vision_config": VISION, "vision_feature_layer": -1},
    "gemma3": {
        "text_config": TEXT | {"sliding_window": 8},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "smolvlm": {
        "text_config": TEXT,
        "vision_config": VISION,
        "scale_factor": 1,
        "pad_token_id": c.PAD,
    },
}


def with_images(kind, rows):
    """Each row starts with the same tokens, four of which stand for an image of its own."""
    rows = c.with_prefix(rows, 12)
    rows["input_ids"][:, 2:6], count = 0, len(rows["labels"])
    is_image = (rows["input_ids"] == 0).long()
    if kind.startswith("qwen"):
        grids = {"image_grid_thw": torch.tensor([[1, 4, 4]] * count), "mm_token_type_ids": is_image}
        return rows | grids | {"pixel_values": torch.randn(16 * count, 12)}
    pixels = torch.randn(count, 3, 8, 8)
    rows["pixel_values"] = pixels[:, None] if kind == "smolvlm" else pixels
    return rows | {"token_type_ids": is_image} if kind == "gemma3" else rows


@pytest.mark.parametrize("side", [dict, c.left])
@pytest.mark.parametrize("kind", VLMS)
def test_the_language_model_inside_a_vision_language_model(kind, side):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(kind, **VLMS[kind])
    config.image_token_id = 0
    model = tf.AutoModelForImageTextToText.from_config(config).train()
    rows = with_images(kind, c.batch())
    if side is c.left:
        rows |= c.left({name: value for name, value in rows.items() if value.shape == (8, 112)})
    skipper = skip_padding(model, rows)
    assert skipper.layout == "flat", skipper.reason
    assert c.error(model, rows) < 2e-5
    real, scored = rows["attention_mask"].sum(), 7 * (side is c.left)
    assert c.positions(model, rows, c.first_linear(model.get_decoder())) == real + scored
    assert c.positions(model, rows, model.lm_head) == (rows["labels"][:, 1:] != -100).sum() + 1
