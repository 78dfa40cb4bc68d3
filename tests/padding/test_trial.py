"""The trial turns down what would change the result, and leaves no trace."""

import copy
import json
import random

import pytest
import torch
import transformers as tf
from torch import nn
from transformers.integrations.neftune import activate_neftune

from hf_samplers.padding import Skipper, Verdict, choose_layout, skip_padding

from . import cases as c

CLASSES = "SequenceClassification"
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}


def verdict_of(model, rows, loss=c.own_loss, **options):
    return choose_layout(model, rows, lambda probe: loss(model, probe), **options)


class After(nn.Module):
    """A layer, and then something of the user's."""

    def __init__(self, layer, change):
        super().__init__()
        self.layer, self.change = layer, change

    def forward(self, states):
        return self.change(self.layer(states))


class Norm(nn.BatchNorm1d):
    def forward(self, states):
        return super().forward(states.transpose(1, 2)).transpose(1, 2)


def llama_with(change):
    model = c.build()
    model.model.norm = After(model.model.norm, change)
    return model


def late_positions(states):
    return states * (1 + (torch.arange(states.shape[1]) >= 30))[:, None]


@pytest.mark.parametrize("kind", ["lfm2", "mamba", "bloom"])
def test_flat_is_refused_for_a_convolution_a_recurrence_and_alibi(kind):
    model = c.build(kind).bfloat16()
    with pytest.raises(ValueError, match="'flat' failed the trial.*Use \"auto\""):
        skip_padding(model, c.batch(c.PROBE), layout="flat")
    verdict = verdict_of(model, c.batch(c.PROBE))
    assert verdict.layout == "groups"
    assert "`flat` was turned down" in verdict.reason


def test_a_limit_that_only_the_longest_row_reaches():
    model = llama_with(late_positions)
    assert verdict_of(model, c.batch([4, 9, 3])).layout == "flat"
    assert verdict_of(model, c.batch([4, 9, 40])).layout == "groups"


@pytest.mark.parametrize(
    "make",
    [
        lambda: llama_with(late_positions),
        lambda: c.build("llama4_text", floor_scale=60, no_rope_layers=[0, 0], attn_scale=5.0),
    ],
)
def test_a_limit_that_only_a_later_line_reaches(make):
    model = make()
    assert skip_padding(model, c.batch([4, 9, 3])).layout == "flat"
    rows = c.batch([9, 3] * 10)
    assert c.error(model, rows) < 1e-5
    assert c.positions(model, c.batch([4, 9, 3])) == 16


def test_a_later_limit_gives_the_same_decisions_in_any_order():
    model = c.build(rope_parameters=DYNAMIC, max_position_embeddings=32, initializer_range=0.2)
    verdict = verdict_of(model, c.batch([4, 9, 3]))
    batches = [c.batch(sizes) for sizes in ([5, 20], [5, 50], [3, 30], [6, 70], [2, 7])]
    batches.append(c.batch([5, 20], width=64))
    for order in (batches, batches[::-1]):
        with Skipper(model, verdict):
            for rows in order:
                assert c.error(model, rows) < 1e-5
                real, padded = rows["attention_mask"].sum(), rows["attention_mask"].numel()
                assert real <= c.positions(model, rows) <= (real if padded <= 60 else padded)


def test_a_model_that_rebuilds_itself_for_short_rows_is_left_as_it_was():
    model = c.build("big_bird", CLASSES)
    modules = list(model.modules())
    assert verdict_of(model, c.batch([5, 64, 9], CLASSES)).layout == "off"
    assert list(model.modules()) == modules
    assert model.bert.attention_type == "block_sparse"


def unmasked_labels(rows):
    return rows | {"labels": rows["input_ids"]}


@pytest.mark.parametrize(
    ("model", "rows", "cause"),
    [
        (c.build, c.left(c.batch(c.PROBE)), "padded on the right"),
        (c.build, unmasked_labels(c.batch(c.PROBE)), "aren't -100"),
        (lambda: c.build("convbert", CLASSES), c.batch(c.PROBE, CLASSES), "or on padding"),
        (lambda: llama_with(Norm(16)), c.batch(c.PROBE), "depends on other rows"),
        (lambda: c.build(head=CLASSES, pad_token_id=2), c.batch(c.PROBE, CLASSES), "reads padded"),
        (lambda: nn.Linear(2, 2), {}, "no Transformers model"),
    ],
)
def test_off_with_its_cause(model, rows, cause):
    verdict = verdict_of(model(), rows)
    assert verdict.layout == "off"
    assert cause in verdict.reason


@pytest.mark.parametrize("lengths", [c.PROBE, [30, 30], [12], [30] * 40 + [9]])
def test_any_probe_shows_whether_the_loss_reads_padding(lengths):
    for kind in ("bert", "deberta-v2"):
        spans = c.build(kind, "QuestionAnswering")
        assert "reads padded" in verdict_of(spans, c.batch(lengths, "QuestionAnswering")).reason
    assert verdict_of(c.build(head=CLASSES), c.batch(lengths, CLASSES)).layout == "flat"
    assert verdict_of(c.build(), c.batch(lengths)).through_head


def test_a_probe_that_cannot_be_given_padding_proves_nothing():
    def loss(model, rows):
        return model(rows["ids"], torch.ones_like(rows["ids"]), labels=rows["ids"]).loss

    assert (
        "no padding to skip" in verdict_of(c.build(), {"ids": torch.full((2, 9), 5)}, loss).reason
    )


def test_batch_normalisation_in_a_head_that_sees_padding():
    model = c.build("bert", "TokenClassification", num_labels=c.VOCABULARY)
    model.classifier = nn.Sequential(Norm(16), model.classifier)
    assert "reads padded" in verdict_of(model, c.batch(c.PROBE)).reason
    assert model.classifier[0].num_batches_tracked == 0


def test_a_router_with_a_capacity_runs_padded():
    model = c.build("switch_transformers", "Seq2SeqLM", num_experts=2, expert_capacity=30)
    assert verdict_of(model, c.batch(c.PROBE, "Seq2SeqLM")).trunks[0].layout == "off"


def test_a_router_with_jitter_still_skips():
    assert verdict_of(c.build("mixtral", router_jitter_noise=0.2), c.batch(c.PROBE)).through_head


@pytest.mark.parametrize("layout", ["flat", "groups"])
def test_neftune_keeps_its_scale(layout):
    model = c.build()
    table = model.get_input_embeddings()
    activate_neftune(model, 5.0)
    skip_padding(model, c.batch(c.PROBE), layout=layout)
    rows = c.batch()
    noise = (
        model(**rows, output_hidden_states=True).hidden_states[0] - table.weight[rows["input_ids"]]
    )
    largest = (noise * rows["attention_mask"][..., None]).abs().amax(dim=(1, 2))
    assert largest.tolist() == pytest.approx([5 / (100 * 16) ** 0.5] * 8, rel=0.15)
    assert c.positions(model, rows) < 800
    assert table.neftune_noise_alpha == 5.0


def test_noise_of_the_users_own_that_follows_the_width_runs_padded():
    def noisy(module, _, output):
        return output + torch.randn_like(output) / output.shape[1] if module.training else output

    model = c.build()
    model.get_input_embeddings().register_forward_hook(noisy)
    assert verdict_of(model, c.batch(c.PROBE)).layout == "off"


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
    verdict = skip_padding(model, c.batch(c.PROBE)).verdict
    assert (verdict.layout, verdict.through_head) == ("flat", False)
    assert c.error(model, c.batch()) < 1e-5


def test_a_loss_that_hooks_an_inner_layer_runs_padded():
    model, seen = c.build(), {}
    model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.update(states=call[2]))
    verdict = verdict_of(
        model, c.batch(c.PROBE), lambda m, rows: m(**rows).loss + 1e3 * seen["states"][:, 0].norm()
    )
    assert "changes the loss" in verdict.reason


@pytest.mark.parametrize("name", ["logits", "hidden_states"])
def test_a_gradient_that_reaches_padding_raises(name):
    model = c.build()
    skip_padding(model, c.batch(c.PROBE))
    output = model(**c.batch(), output_hidden_states=True)
    with pytest.raises(RuntimeError, match='skip_padding="off"'):
        output[name][-1].mean().backward()


def test_the_trial_leaves_no_trace_and_stays_small(capfd):
    model = c.build(rope_parameters=DYNAMIC, max_position_embeddings=64, attention_dropout=0.5)
    model.model.layers[1].eval()
    modes = [module.training for module in model.modules()]
    buffers = copy.deepcopy(dict(model.named_buffers()))
    states = torch.get_rng_state(), random.getstate()
    calls = []
    for module in (model, model.lm_head, c.first_linear(model)):
        module.register_forward_pre_hook(
            lambda module, args: calls.append((module, module.training, args))
        )
    verdict_of(model, c.batch([5, 200, 9, 3]))
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert modes == [module.training for module in model.modules()]
    assert all(torch.equal(buffers[name], value) for name, value in model.named_buffers())
    assert model.model.rotary_emb.max_seq_len_cached == 64
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(training for _, training, _ in calls)
    assert max(args[0].shape[:2].numel() for one, _, args in calls if one is model.lm_head) < 100
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("layout", ["flat", "groups"])
def test_a_run_resumed_from_the_saved_verdict_is_bit_identical(layout):
    def step(model, number):
        model.zero_grad()
        model(**c.batch([3, 50 + 37 * (number % 3), 11, 20])).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    model = c.build("gpt2", attn_pdrop=0.2, resid_pdrop=0.2)
    verdict = skip_padding(model, c.batch(c.PROBE), layout=layout).verdict
    for number in range(3):
        step(model, number)
    resumed, state = copy.deepcopy(model), torch.get_rng_state()
    saved = Verdict.from_dict(json.loads(json.dumps(verdict.to_dict())))
    assert saved == verdict
    Skipper(resumed, saved)
    for each in (model, resumed):
        torch.set_rng_state(state)
        for number in range(3, 6):
            step(each, number)
    assert all(map(torch.equal, model.parameters(), resumed.parameters()))


def test_bad_arguments():
    model = c.build()
    with pytest.raises(ValueError, match="must be one of"):
        skip_padding(model, c.batch(), layout="packed")
    with pytest.raises(TypeError, match="one batch"):
        skip_padding(model, [c.batch()])
    with pytest.raises(ValueError, match="group_cost"):
        skip_padding(model, c.batch(), group_cost=-1)
    with pytest.raises(ValueError, match="another model"):
        Skipper(c.build("t5", "Seq2SeqLM"), verdict_of(model, c.batch()))
