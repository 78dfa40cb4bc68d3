"""The checks turn down what would change the result, and leave no trace."""

import copy
import functools
import itertools
import random

import pytest
import torch
import transformers as tf
from torch import nn
from transformers.integrations.neftune import activate_neftune

from hf_samplers import skip_padding

from ...helpers import cases as c
from ...helpers.library import After, Keeping, Norm, Normed, Packed

CLASSES = "SequenceClassification"
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}


def checked(model, rows):
    with skip_padding(model, rows) as skipper:
        return skipper


def llama_with(change):
    model = c.build()
    kind = Normed if isinstance(change, nn.Module) else After
    model.model.norm = kind(model.model.norm, change)
    return model


def late_positions(states):
    return states * (1 + (torch.arange(states.shape[1]) >= 60))[:, None]


@pytest.mark.parametrize("kind", ["lfm2", "mamba", "bloom"])
def test_flat_is_refused_for_a_convolution_a_recurrence_and_alibi(kind):
    model = c.build(kind).bfloat16()
    with pytest.raises(ValueError, match="'flat' failed its check.*Use \"auto\""):
        skip_padding(model, c.batch(c.PROBE), layout="flat")
    skipper = checked(model, c.batch(c.PROBE))
    assert skipper.layout == "groups"
    assert "`flat` isn't used" in skipper.reason


def test_a_limit_that_only_the_longest_row_reaches():
    assert checked(llama_with(late_positions), c.batch([4, 9, 3])).layout == "flat"
    assert checked(llama_with(late_positions), c.batch([4, 9, 70])).layout == "groups"


@pytest.mark.parametrize(
    "make",
    [
        lambda: llama_with(late_positions),
        lambda: c.build("llama4_text", floor_scale=60, no_rope_layers=[0, 0], attn_scale=5.0),
    ],
)
def test_a_limit_that_only_a_later_line_reaches(make):
    model = make()
    skipper = skip_padding(model, c.batch([4, 9, 3]), share_prefixes=False)
    assert skipper.layout == "flat"
    rows = c.batch([9, 3] * 20)
    assert c.error(model, rows) < 1e-5
    assert (skipper.layout, c.positions(model, rows)) == ("groups", 240)


@pytest.mark.parametrize("wide", [c.batch([5, 70]), c.batch([70, 70]), c.batch([5, 20], width=64)])
def test_dynamic_rope_keeps_the_frequencies_of_the_padded_width(wide):
    model = c.build(rope_parameters=DYNAMIC, max_position_embeddings=32, initializer_range=0.2)
    stock = copy.deepcopy(model)
    skip_padding(model, c.batch([4, 9, 3]))
    for rows in [c.batch([5, 20], width=32)] * 5 + [wide, c.batch([5, 20], width=32)]:
        assert c.distance(c.gradient(model, rows), c.gradient(stock, rows)) < 1e-5


def test_an_adapter_that_starts_at_zero_is_checked_again():
    gate = torch.zeros(())
    model = llama_with(lambda states: states + gate * states.roll(1, dims=1).detach().tril())
    skipper = skip_padding(model, c.batch())
    assert (c.positions(model, c.batch()), skipper.layout) == (c.REAL, "flat")
    gate += 0.1
    assert c.error(model, c.batch()) < 1e-5
    assert skipper.layout != "flat"


def test_esm_rescales_each_row_by_its_masks():
    model, rows = c.build("esm", "MaskedLM"), c.batch()
    rows["input_ids"][:, 14::3] = rows["input_ids"][:, 14::3].where(rows["labels"][:, 14::3] < 0, 4)
    assert skip_padding(model, rows).layout == "groups"
    assert c.error(model, rows) < 1e-5


def test_a_layer_that_keeps_its_output_runs_padded():
    model = c.build()
    model.model.norm = Keeping(model.model.norm, None)
    assert (
        "keeps something from one batch for the next (Keeping.kept)"
        in checked(model, c.batch()).reason
    )
    assert not hasattr(model.model.norm, "kept")


def test_a_model_that_rebuilds_itself_for_short_rows_is_left_as_it_was():
    model = c.build("big_bird", CLASSES)
    modules = list(model.modules())
    assert checked(model, c.batch([5, 64, 9], CLASSES)).layout == "off"
    assert list(model.modules()) == modules
    assert model.bert.attention_type == "block_sparse"


def unmasked_labels(rows):
    return rows | {"labels": rows["input_ids"]}


@pytest.mark.parametrize(
    ("model", "rows", "cause"),
    [
        (c.build, unmasked_labels(c.batch(c.PROBE)), "Padded positions have labels"),
        (lambda: c.build("convbert", CLASSES), c.batch(c.PROBE, CLASSES), "or on padding"),
        (lambda: llama_with(Norm(16)), c.batch(c.PROBE), "keeps something"),
        (lambda: c.build(head=CLASSES, pad_token_id=2), c.batch(c.PROBE, CLASSES), "reads padded"),
        (lambda: nn.Linear(2, 2), {}, "no Transformers model"),
    ],
)
def test_off_with_its_cause(model, rows, cause):
    skipper = checked(model(), rows)
    assert skipper.layout == "off"
    assert cause in skipper.reason


@pytest.mark.parametrize("lengths", [c.PROBE, [30, 30], [12], [30] * 40 + [9]])
@pytest.mark.parametrize("kind", ["bert", "deberta-v2"])
def test_a_span_head_runs_padded_whatever_the_first_batch(kind, lengths):
    spans = c.build(kind, "QuestionAnswering")
    skipper = skip_padding(spans, c.batch(lengths, "QuestionAnswering"))
    for _ in range(2):
        assert c.error(spans, c.batch(head="QuestionAnswering")) < 1e-5
    assert (skipper.layout, "reads padded" in skipper.reason) == ("off", True)


def test_batch_normalisation_in_a_head_that_sees_padding():
    model = c.build("bert", "TokenClassification", num_labels=c.VOCABULARY)
    model.classifier = nn.Sequential(Norm(16), model.classifier)
    assert "reads padded" in checked(model, c.batch(c.PROBE)).reason
    assert model.classifier[0].num_batches_tracked == 0


def test_a_router_with_a_capacity_runs_padded():
    model = c.build("switch_transformers", "Seq2SeqLM", num_experts=2, expert_capacity=30)
    skipper = skip_padding(model, c.batch(c.PROBE, "Seq2SeqLM"))
    assert "a router's capacity" in skipper.reason
    assert c.positions(model, c.batch(head="Seq2SeqLM")) == c.PADDED


def test_a_router_with_jitter_still_skips():
    assert checked(c.build("mixtral", router_jitter_noise=0.2), c.batch(c.PROBE)).layout == "flat"


@pytest.mark.parametrize("layout", ["flat", "groups"])
def test_neftune_keeps_its_scale(layout):
    model = c.build(num_hidden_layers=0)
    model.model.norm = nn.Linear(16, 16, bias=False)
    nn.init.eye_(model.model.norm.weight)
    table = model.get_input_embeddings()
    activate_neftune(model, 5.0)
    skip_padding(model, c.batch(c.PROBE), layout=layout)
    rows = c.batch()
    noise = (
        model.model(rows["input_ids"], rows["attention_mask"])[0] - table.weight[rows["input_ids"]]
    )
    largest = (noise * rows["attention_mask"][..., None]).abs().amax(dim=(1, 2))
    assert largest.tolist() == pytest.approx([5 / (100 * 16) ** 0.5] * 8, rel=0.15)
    assert c.positions(model, rows) < 800
    assert table.neftune_noise_alpha == 5.0


def test_noise_of_the_users_own_that_follows_the_width_keeps_the_padded_width():
    model = llama_with(lambda states: states + torch.randn_like(states) / states.shape[1])
    stock, rows, losses = copy.deepcopy(model), c.batch(), []
    assert skip_padding(model, rows).layout == "groups"
    for own in (stock, model):
        torch.manual_seed(0)
        losses.append(own(**rows).loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)


class PerRow(tf.LlamaForCausalLM):
    """Every row counts alike, always or only in training."""

    always = True

    def forward(self, input_ids, attention_mask, labels):
        output = super().forward(input_ids, attention_mask, labels=labels)
        if self.always or self.training:
            logits, labels = output.logits[:, :-1].transpose(1, 2), labels[:, 1:]
            each = nn.functional.cross_entropy(logits, labels, reduction="none")
            output.loss = (each.sum(1) / (labels != -100).sum(1)).mean()
        return output


@pytest.mark.parametrize("always", [True, False])
def test_a_head_that_needs_rows_gets_them(always):
    model = PerRow(c.build().config)
    model.always = always
    assert skip_padding(model, c.batch(c.PROBE)).layout == "flat"
    assert c.positions(model, c.batch(), model.lm_head) == c.PADDED
    assert c.error(model, c.batch()) < 1e-5


def test_a_hook_sees_padded_tensors_while_it_is_there():
    model, shapes = c.build(), []
    skipper = skip_padding(model, c.batch(c.PROBE))
    for module in (model.model.layers[0].mlp, model.lm_head):
        with module.register_forward_hook(lambda *call: shapes.append(call[2].shape[:2])):
            model(**c.batch())
    assert shapes == [(8, 100)] * 2
    assert "inside the backbone (<lambda>, on layers.0.mlp)" in skipper.reason
    assert c.positions(model, c.batch()) == c.REAL


class Doubled(nn.Linear):
    def forward(self, states):
        return 2 * super().forward(states)


def with_a_class(layer):
    layer.__class__ = Doubled


def with_a_forward(layer):
    inner = layer.forward
    layer.forward = functools.wraps(inner)(lambda states: 2 * inner(states))


def with_a_hook(layer):
    layer.register_forward_hook(lambda *call: 2 * call[2])


@pytest.mark.parametrize("add", [with_a_class, with_a_forward, with_a_hook])
@pytest.mark.parametrize(("layout", "positions"), [("auto", c.PADDED), ("flat", c.REAL)])
def test_own_code_in_the_backbone_runs_padded_at_once_unless_vouched_for(add, layout, positions):
    model, stock = c.build(), c.build()
    skipper = skip_padding(model, c.batch(), layout=layout)
    for one in (model, stock):
        add(one.model.layers[1].mlp.up_proj)
    assert c.positions(model, c.batch()) == positions
    assert c.distance(c.gradient(model, c.batch()), c.gradient(stock, c.batch())) < 1e-5
    assert ("layers.1.mlp.up_proj" in skipper.reason) == (layout == "auto")


def test_no_hook_fires_in_a_check():
    model, calls = c.build(), itertools.count()
    for module in (model, model.model.layers[0], model.lm_head):
        module.register_forward_pre_hook(lambda *_: next(calls) * 0 or None)
    skip_padding(model, c.batch(c.PROBE), layout="flat")
    for _ in range(4):
        c.gradient(model, c.batch())
    assert next(calls) == 3 * 4


def test_an_adapter_that_mixes_positions_is_found_while_it_is_still_zero():
    peft = pytest.importorskip("peft", "0.19")
    model = peft.get_peft_model(c.build(), peft.LilyConfig(target_modules=["v_proj"]))
    assert "depends on other rows or on padding" in checked(model, c.batch()).reason


def test_a_check_that_skipping_has_not_paid_for_is_left_out():
    model = c.build()
    skip_padding(model, c.batch([9, 10]))
    seen = c.count_positions(c.first_linear(model), in_any_pass=True)
    widths = range(200, 400, 5)
    for width in widths:
        c.gradient(model, c.batch([width, width - 30]))
    assert sum(seen) < 1.3 * 2 * sum(widths)  # a check of each batch would make it three times


def test_the_checks_leave_no_trace():
    model = c.build(rope_parameters=DYNAMIC, max_position_embeddings=64, attention_dropout=0.5)
    model.model.layers[1].eval()
    modes = [module.training for module in model.modules()]
    buffers = copy.deepcopy(dict(model.named_buffers()))
    states = torch.get_rng_state(), random.getstate()
    checked(model, c.batch([5, 200, 9, 3]))
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert modes == [module.training for module in model.modules()]
    assert all(torch.equal(buffers[name], value) for name, value in model.named_buffers())
    assert model.model.rotary_emb.max_seq_len_cached == 64
    assert all(weight.grad is None for weight in model.parameters())


def test_linear_layers_are_never_put_in_evaluation_mode():
    model = c.build(attention_dropout=0.5)
    model.lm_head.__class__ = c.first_linear(model).__class__ = Packed
    skipper = skip_padding(model, c.batch(c.PROBE))
    assert (skipper.layout, "labelled positions" in skipper.reason) == ("flat", True)


def test_bad_arguments():
    model = c.build()
    with pytest.raises(ValueError, match="must be one of"):
        skip_padding(model, c.batch(), layout="packed")
    with pytest.raises(TypeError, match="one batch"):
        skip_padding(model, [c.batch()])
    with pytest.raises(ValueError, match="group_cost"):
        skip_padding(model, c.batch(), group_cost=-1)
