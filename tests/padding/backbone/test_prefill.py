"""`generate` reads each distinct prompt token once, and gives the stock tokens."""

import copy

import peft
import pytest
import torch
import transformers as tf

from hf_samplers import skip_padding

from ...helpers import cases as c
from ...helpers import recent
from ...helpers.sweeps import slow

_ROWS = c.with_prefix(c.batch([4, 30, 11], None), 40)
PROMPTS = {
    name: torch.stack(
        [row.roll(shift) for row, shift in zip(own, [26, 0, 19], strict=True)]
    ).repeat(2, 1)
    for name, own in _ROWS.items()
}
DISTINCT, PADDED = 40 + 4 + 30 + 11, 6 * 70
SHARP = {"initializer_range": 0.3}


def both(model, layer=None, prompts=PROMPTS, **options):
    """The stock output and ours, and the positions of our pass over the prompts."""
    stock, outputs = copy.deepcopy(model), []
    skip_padding(model, c.batch(c.PROBE))
    seen = c.count_positions((layer or c.first_linear)(model), in_any_pass=True)
    for own in (stock, model, model):
        seen.clear()
        torch.manual_seed(0)
        outputs.append(own.generate(**prompts, max_new_tokens=20, eos_token_id=None, **options))
    return outputs[0], outputs[2], seen[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
    ],
)
@pytest.mark.parametrize("kind", ["llama", "mistral", slow("gpt2"), slow("gemma2")])
def test_the_stock_tokens(kind, options):
    stock, ours, positions = both(c.build(kind, **SHARP).eval(), **options)
    assert ours.equal(stock) and positions == DISTINCT


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5", "gemma4", slow("gemma3"), slow("qwen3_vl")])
def test_hybrids_and_wrappers(kind):
    def layer(model):
        parts = model.get_decoder().named_modules()
        return next(one for name, one in parts if name.endswith(("up_proj", "w1")))

    stock, ours, positions = both(recent.build(kind).eval(), layer, do_sample=True)
    assert ours.equal(stock) and DISTINCT <= positions <= DISTINCT + 4


def test_prompts_without_a_mask():
    prompts = {"input_ids": PROMPTS["input_ids"][1:2]}
    model = c.build(**SHARP).eval()
    stock, ours, positions = both(model, None, prompts, do_sample=True, num_return_sequences=5)
    assert ours.equal(stock) and positions == 70


def test_a_cache_that_is_returned_is_true_at_the_padding_too():
    stock, ours, positions = both(c.build(**SHARP).eval(), return_dict_in_generate=True)
    name = next(name for name, value in stock.items() if isinstance(value, tf.Cache))
    for one, other in zip(ours[name].layers, stock[name].layers, strict=True):
        assert max(c.distance(one.keys, other.keys), c.distance(one.values, other.values)) < 1e-5
    assert positions == DISTINCT + (PROMPTS["attention_mask"] == 0).sum()


def with_dropout():
    config = peft.LoraConfig(lora_dropout=0.5, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(c.build(**SHARP), config).train()


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (with_dropout, {"do_sample": True}),
        (lambda: c.build(**SHARP).eval(), {"cache_implementation": "static"}),
        (lambda: c.build(**SHARP).eval(), {"use_cache": False}),
        (
            lambda: c.build(**SHARP).eval(),
            {"prompts": {k: v.repeat(2, 1) for k, v in _ROWS.items()}},
        ),
    ],
)
def test_what_it_cant_reproduce_runs_padded(build, options):
    stock, ours, positions = both(build(), **options)
    assert ours.equal(stock) and positions == PADDED
