"""One pass serves several batches of a step, and the result is the stock trainer's."""

import logging
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from datasets import Dataset
from torch.nn import functional as F

from hf_samplers import SortishTrainer

from ...helpers import cases as c
from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers.ranks import on_ranks
from ...helpers.recipes import (
    LLAMA,
    ONE_ROW,
    Reading,
    prompted,
    stock_classes,
    trl_trainer,
    with_lora,
)

pytestmark = pytest.mark.filterwarnings("ignore")


shares = partial(p.shares, LLAMA, prompted(), **ONE_ROW)


def passes(trainer):
    """The tokens of each pass with gradients."""
    seen = m.count_positions(m.first_linear(trainer.model))
    trainer.train()
    return seen


def test_no_pass_is_larger_than_its_room():
    build = partial(p.build, SortishTrainer, LLAMA, prompted(), **ONE_ROW)
    assert max(passes(build())) <= 162
    roomy = passes(build(max_tokens_per_pass=200))
    assert 162 < max(roomy) <= 200 and len(roomy) < 12
    assert len(passes(build(max_tokens_per_pass=20))) >= 24  # only equal rows would fit
    assert len(passes(build(max_tokens_per_pass=0))) == 32


@pytest.mark.parametrize(("room", "checked_steps"), [(2000, 0), (410, 2)])
def test_a_check_uses_spare_room_so_that_growing_rows_need_no_new_one(room, checked_steps):
    rows = [{"input_ids": ids, "labels": ids} for ids in m.tokens(range(80, 108))]
    options = ONE_ROW | {"gradient_accumulation_steps": 4, "max_steps": 6, "skip_padding": "flat"}
    options |= {"train_sampling_strategy": "sequential", "max_tokens_per_pass": room}
    trainer = p.build(SortishTrainer, LLAMA, rows, **options)
    seen = m.count_positions(m.first_linear(trainer.model), in_any_pass=True)
    trainer.train()
    steps = np.flatnonzero(np.isin(seen, [16 * step + 326 for step in range(6)]))
    assert max(seen) <= room and (np.diff(steps)[-2:] > 1).sum() == checked_steps


def test_rows_with_one_prefix_meet_wherever_they_fell():
    options = {"train_sampling_strategy": "sequential", "max_tokens_per_pass": 200, **ONE_ROW}
    assert len(passes(p.build(SortishTrainer, LLAMA, prompted(2), **options))) == 2 * 4


def test_auto_finds_room_and_a_resume_keeps_it(tmp_path):
    options = {"max_tokens_per_pass": "auto", "save_strategy": "steps", "save_steps": 2, **ONE_ROW}
    model = partial(m.gpt2, 0.2)
    build = partial(p.build, SortishTrainer, model, Dataset.from_list(prompted()), folder=tmp_path)
    whole = p.run(build(**options))
    rest = p.run(build(**options), resume=str(tmp_path / "checkpoint-2"))
    assert (rest.update == whole.update).all() and whole.positions[1:].max() < 150 + 8 * 12


ROOMY = {"max_tokens_per_pass": 400, **ONE_ROW}
SETUPS = {
    "lora": (with_lora, prompted(), {"gradient_checkpointing": True}),
    "reentrant": (
        LLAMA,
        prompted(),
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ),
    "left padding": (
        LLAMA,
        prompted(),
        {"collator": p.on_the_left, "per_device_train_batch_size": 2},
    ),
    "router": (partial(c.build, "mixtral"), prompted(), {}),
    "classifier": (
        partial(m.llama, tf.LlamaForSequenceClassification),
        [row | {"labels": 1} for row in prompted()],
        {"loss_unit": "none"},
    ),
}


def _beside_stock(name):
    model, data, options = SETUPS[name]
    return p.shares(model, data, **ROOMY | options)


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_stock_weights(name, ranks):
    for share in on_ranks(ranks, _beside_stock, name):
        assert share[1:].max() < 0.75


def test_an_encoder_gets_fewer_and_fuller_passes():
    options = ONE_ROW | {"loss_unit": "none", "per_device_train_batch_size": 2}
    p.shares(m.bert, p.CLASSES, **options)
    assert len(passes(p.build(SortishTrainer, m.bert, p.CLASSES, **options))) < 20


def masked(model, inputs):
    logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:])


def with_other_tokens(model, inputs):
    return masked(model, inputs | {"input_ids": inputs["input_ids"].flip(1)})


def with_a_gradient(model, inputs):
    loss = masked(model, inputs)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return loss * sum(one.norm() for one in torch.autograd.grad(loss, weights, retain_graph=True))


def without_the_adapter(model, inputs):
    with model.disable_adapter(), torch.no_grad():
        base = masked(model, inputs)
    return masked(model, inputs) * base


def with_another_scaling(model, inputs):
    layers = [one for one in model.modules() if isinstance(one, peft.tuners.lora.LoraLayer)]
    for layer in layers:
        layer.scaling["default"] *= 1.1
    return masked(model, inputs)


def unused(model, inputs):
    masked(model, inputs)
    return sum(weight.square().sum() for weight in model.parameters()) / 100


LOSSES = [with_other_tokens, with_a_gradient, without_the_adapter, with_another_scaling, unused]
LOSSES += [lambda model, inputs: masked(model, inputs) * masked(model, inputs)]


@pytest.mark.parametrize("other", LOSSES)
@pytest.mark.parametrize("batch", [20, 23])
def test_an_own_loss_that_does_something_else_in_one_batch(other, batch):
    def loss(trainer, model, inputs):
        trainer.calls = getattr(trainer, "calls", -1) + 1
        return (other if trainer.calls == batch else masked)(model, inputs)

    assert p.shares(with_lora, prompted(), loss=loss, **ROOMY)[1] < 0.3


def moving_a_weight(trainer, model, inputs):
    model.model.layers[0].mlp.up_proj.weight.data.mul_(0.99)
    return masked(model, inputs)


class Stepping(tf.Trainer):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        model.model.norm.weight.grad.mul_(0.5)
        return loss


def hooked():
    model = LLAMA()
    model.model.norm.weight.register_hook(lambda gradient: gradient.sign())
    return model


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kind": Stepping}, "(training_step)"),
        ({"others": lambda: {"callbacks": [Reading()]}}, "(Reading.on_substep_end)"),
        ({"model": hooked}, "(a hook on a weight's gradient)"),
        ({"loss": moving_a_weight}, "your loss changes weights"),
        ({"loss": lambda _, *given: with_a_gradient(*given)}, "your loss takes a gradient itself"),
    ],
)
def test_it_is_off_where_the_users_code_could_notice(options, cause, caplog):
    with caplog.at_level(logging.INFO, "hf_samplers"):
        assert (p.shares(**{"model": LLAMA, "data": prompted(), **ROOMY} | options) == 1).all()
    assert cause in caplog.text


def test_the_advice_on_room_holds_when_it_is_followed(caplog):
    with caplog.at_level(logging.INFO, "hf_samplers"):
        p.build(SortishTrainer, LLAMA, prompted(), **ONE_ROW).train()
    (line,) = [one.message for one in caplog.records if "max_tokens_per_pass=" in one.message]
    room = int(line.split("max_tokens_per_pass=")[1].split()[0])
    trainer = p.build(SortishTrainer, LLAMA, prompted(), max_tokens_per_pass=room, **ONE_ROW)
    assert len(passes(trainer)) == 4


@pytest.mark.parametrize(
    ("options", "loss", "is_shared"),
    [({}, None, True), ({"share_prefixes": False}, None, False), ({}, masked, False)],
)
def test_under_dropout_only_a_librarys_sum_over_rows_shares(options, loss, is_shared):
    kind = p.with_mixin(p.with_loss(loss and (lambda _, *given: loss(*given))))
    run = p.run(p.build(kind, partial(with_lora, 0.1), prompted(), **ROOMY | options))
    assert (run.positions[1:].max() < 300) == is_shared


@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward", "KTO", "GRPO", "RLOO"])
def test_trls_trainers_run_fewer_passes(name, tmp_path):
    from hf_samplers import SortishArgumentsMixin

    (kind, config), runs, counts = stock_classes(name), [], []
    config = type("Config", (SortishArgumentsMixin, config), {})
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 3}
    for own in (kind, p.with_mixin(kind)):
        trainer = trl_trainer(own, config, name, tmp_path, max_tokens_per_pass=4000, **options)
        counts.append(m.count_positions(trainer.model.model.layers[0].mlp.up_proj))
        runs.append(p.run(trainer))
    p.assert_same(runs[1], runs[0])
    assert len(counts[1]) <= 0.7 * len(counts[0]) and np.sum(counts[1]) < np.sum(counts[0])


def test_grpos_reference_model_scores_its_completions_in_one_pass(tmp_path):
    pytest.importorskip("trl", "1.20")
    from hf_samplers.trl import GRPOConfig, GRPOTrainer

    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_steps": 7}
    trainer = trl_trainer(
        GRPOTrainer, GRPOConfig, "GRPO", tmp_path, max_tokens_per_pass=999, **options
    )
    counter = p.BySteps(m.first_linear(trainer.ref_model), in_any_pass=True)
    trainer.add_callback(counter)
    assert p.run(trainer).positions[6] >= counter.steps[6] > 0
