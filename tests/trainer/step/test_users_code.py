"""With no option set the result is the stock Trainer's, whatever the user's code does."""

import copy
import itertools
import logging
import os
import signal
import tempfile
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from datasets import Dataset
from torch import nn
from torch.nn import functional as F
from transformers.distributed import DistributedConfig

from hf_samplers import SortishTrainer

from ...helpers import cases as c
from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers.ranks import errors_on_ranks, in_new_processes, on_ranks
from ...helpers.runs import STOCK_SCALING, ZERO
from ...helpers.sweeps import slow

pytestmark = pytest.mark.filterwarnings("ignore:.* ignores ")


def z_loss(start, only=lambda trainer: True):
    """From step `start` on, a term that reads the padded positions too."""

    def loss(trainer, model, inputs):
        output = model(**inputs)
        if trainer.state.global_step < start or not only(trainer):
            return output.loss
        return output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()

    return loss


def test_a_loss_that_reads_padding_is_called_once_a_step_and_says_why_it_runs_padded(caplog):
    calls = m.Tally()

    def loss(trainer, model, inputs):
        calls.append(type(trainer).__name__)
        return z_loss(0)(trainer, model, inputs)

    with caplog.at_level(logging.INFO, "hf_samplers"):
        assert (p.shares(loss=loss) == 1).all()
    assert calls == ["Own"] * 5 + ["Ours"] * 5
    assert "skip_padding: off. The head, the loss or other code reads padded" in caplog.text
    assert "skip_padding: flat" not in caplog.text


def test_a_term_that_starts_late_gets_its_gradient_from_a_padded_pass(caplog):
    with caplog.at_level(logging.INFO, "hf_samplers"):
        share = p.shares(loss=z_loss(9), max_steps=12)
    assert p.skips(share[:9]) and share[9] > 1 and (share[10:] == 1).all()
    assert "At step 10, skip_padding: off." in caplog.text


def test_a_term_that_starts_in_the_middle_of_a_step_is_computed_once():
    class Counting(tf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.calls = getattr(self, "calls", 0) + 1
            inputs["input_ids"] += inputs["input_ids"] == 7
            loss = z_loss(0, lambda _: self.calls == 11)(self, model, inputs)
            self.log({"calls": self.calls})
            return loss * (1 + torch.rand(())) / self.calls

    options = {
        "gradient_accumulation_steps": 3,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
    }
    stock, ours = (p.run(p.build(own, **options)) for own in (Counting, p.with_mixin(Counting)))
    p.assert_same(ours, stock)
    assert ours.positions[2] < stock.positions[2] and ours.positions[3] > stock.positions[3]
    for name in ("calls", "loss", "total_flos"):
        found, expected = (
            [log[name] for log in own.trainer.state.log_history if name in log]
            for own in (ours, stock)
        )
        assert found == pytest.approx(expected, rel=1e-4)


def _sharded(folder):
    return tf.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(fsdp_size=2)
    )


def _firing_on_rank_one(folder):
    model = partial(_sharded, folder) if folder else m.llama
    loss = z_loss(2, lambda trainer: trainer.args.process_index == 1)
    return p.shares(model, loss=loss, gradient_accumulation_steps=2, max_steps=4, **STOCK_SCALING)


@pytest.mark.parametrize("fsdp2", [False, True])
def test_a_term_that_starts_on_one_of_two_ranks(fsdp2, tmp_path):
    if fsdp2 and not hasattr(tf.Trainer, "_defer_fsdp_gradient_reduction"):
        pytest.skip("needs a newer Trainer")
    m.llama().save_pretrained(tmp_path)
    for share in on_ranks(2, _firing_on_rank_one, fsdp2 and tmp_path):
        assert (share[1] == 1) == fsdp2 and share[3] == 1


@in_new_processes
def _under_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__ = {}
    from accelerate.state import AcceleratorState

    runs = []
    for kind in (p.with_loss(z_loss(2)), p.with_mixin(p.with_loss(z_loss(2)))):
        AcceleratorState._reset_state()
        runs.append(p.run(p.build(kind, deepspeed=copy.deepcopy(ZERO))))
    p.assert_same(*runs[::-1])
    return runs[1].positions / runs[0].positions


def test_a_term_that_starts_late_under_deepspeed():
    pytest.importorskip("deepspeed")
    for share in on_ranks(2, _under_deepspeed):
        assert p.skips(share[:2]) and share[3] == 1


@in_new_processes
def _killed(folder, step, resume=None):
    def loss(trainer, model, inputs):
        if trainer.state.global_step == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return z_loss(5, lambda _: trainer.state.global_step == 5)(trainer, model, inputs)

    saving = {"max_steps": 9, "save_strategy": "steps", "save_steps": 1, "folder": folder}
    trainer = p.build(p.with_mixin(p.with_loss(loss)), partial(m.gpt2, 0.2), **saving)
    checks = m.count_positions(trainer.model.transformer.h[0].mlp.c_fc, in_any_pass=True)
    run = p.run(trainer, resume=resume)
    return p.weights(trainer.model), run.positions.tolist(), list(checks)


def test_a_kill_and_a_resume_across_a_check_and_a_fall_back_are_bit_for_bit(tmp_path):
    weights, positions, passes = _killed(tmp_path / "whole", None)
    errors_on_ranks(1, _killed, tmp_path, 7)
    for step in (2, 5, 6):
        resumed = _killed(tmp_path / str(step), None, str(tmp_path / f"checkpoint-{step}"))
        assert (resumed[0] == weights).all()
        assert resumed[1:] == (positions[step:], passes[-len(resumed[2]) :])


def lora():
    model = m.llama()
    config = peft.LoraConfig(r=4, lora_alpha=64, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("masked", [False, True])
def test_a_kl_term_to_the_base_model(masked):
    def loss(_, model, inputs):
        output = model(**inputs)
        with torch.no_grad(), model.disable_adapter():
            base = model(**inputs).logits.log_softmax(-1)
        each = F.kl_div(output.logits.log_softmax(-1), base, log_target=True, reduction="none")
        return output.loss + (each.sum(-1) * (inputs["attention_mask"] if masked else 1)).sum()

    assert p.skips(p.shares(lora, loss=loss)) == masked


def test_r_drop_has_a_gradient_between_its_two_passes():
    def loss(_, model, inputs):
        one, other = (model(**inputs).logits for _ in range(2))
        return (one - other).square().mean() + one[:, 0].square().mean()

    assert p.shares(loss=loss)[-1] == 1


class Probe(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.backbone, self.head, self.pool = (
            m.bert().bert.requires_grad_(False),
            nn.Linear(16, 3),
            pool,
        )
        nn.init.zeros_(self.head.weight)

    def forward(self, input_ids, attention_mask, labels):
        features = self.pool(lambda: self.backbone(input_ids, attention_mask)[0])
        return {"loss": F.cross_entropy(self.head(features), labels)}


@pytest.mark.parametrize(
    ("pool", "skips"),
    [
        (lambda states: states()[:, 0], True),
        (lambda states: states().mean(1), False),
        (lambda states: states().amax(1), False),
        (lambda states: states().detach().mean(1), False),
        (torch.no_grad()(lambda states: states().mean(1)), False),
    ],
)
def test_a_head_of_zeros_on_a_frozen_backbone(pool, skips):
    share = p.shares(partial(Probe, pool), p.CLASSES)
    assert (0 < share[-1] < 0.75) == skips


def test_a_pass_without_gradients_and_its_repeat_draw_the_same_dropout():
    def loss(_, model, inputs):
        with torch.random.fork_rng(), torch.no_grad():
            first = model.bert(inputs["input_ids"], inputs["attention_mask"])[0][:, 0]
        again = model.bert(inputs["input_ids"], inputs["attention_mask"])[0][:, 0]
        assert torch.allclose(first, again, atol=1e-5)
        return again[:, 0].mean()

    trainer = p.build(p.with_mixin(p.with_loss(loss)), partial(m.bert, dropout=0.2), p.CLASSES)
    assert p.run(trainer).positions[1:].max() < 200


@pytest.mark.parametrize("inside", ["hook", "hidden_states"])
def test_a_term_from_inside_the_backbone(inside):
    def loss(trainer, model, inputs):
        if trainer.state.global_step < 3:
            return model(**inputs).loss
        if inside == "hidden_states":
            output = model(**inputs, output_hidden_states=True)
            return (
                output.loss
                + torch.autograd.grad(output.loss, output.hidden_states[0], retain_graph=True)[
                    0
                ].norm()
                * output.loss
            )
        kept = []
        with model.bert.embeddings.register_forward_hook(lambda *call: kept.append(call[2])):
            return model(**inputs).loss + kept[0][:, 1, :4].square().mean()

    share = p.shares(m.bert, p.CLASSES, loss=loss)
    assert p.skips(share[:3]) and (share[3:] == 1).all()


def through_a_hook(output, inputs):
    output.logits.register_hook(lambda gradient: 3 * gradient)
    return output.loss


def saliency(output, inputs):
    (gradient,) = torch.autograd.grad(output.loss, output.logits, retain_graph=True)
    return output.loss * (1 + gradient.abs().sum())


def real_term(logits, mask):
    return (logits.logsumexp(-1).square() * mask).mean()


def second_order(output, inputs):
    term = real_term(output.logits, inputs["attention_mask"])
    (gradient,) = torch.autograd.grad(term, inputs["weight"], create_graph=True)
    return output.loss + gradient.square().sum()


def compiled_term(output, inputs):
    return output.loss + torch.compile(real_term, backend="eager")(
        output.logits, inputs["attention_mask"]
    )


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("term", [through_a_hook, saliency, second_order, compiled_term])
def test_the_logits_keep_their_place_in_the_graph(term, start):
    def loss(trainer, model, inputs):
        output, inputs = model(**inputs), inputs | {"weight": model.lm_head.weight}
        return term(output, inputs) if trainer.state.global_step >= start else output.loss

    data = [row | {"labels": [-100, -100, *row["labels"][2:]]} for row in p.TEXT]
    assert (p.shares(data=data, loss=loss)[-1] < 0.75) == (term is not compiled_term)


class Balanced(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.ones(3))

    def forward(self, outputs, labels, num_items_in_batch=None):
        self.counts += torch.bincount(labels, minlength=3)
        each = F.cross_entropy(outputs.logits, labels, reduction="none")
        return (each * (self.counts.mean() / self.counts)[labels]).mean()


class Momentum(nn.Module):
    """A large queue, and weights that follow others."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = m.bert().bert, nn.Linear(16, 16)
        self.slow, self.place = nn.Linear(16, 16).requires_grad_(False), 0
        self.register_buffer("queue", F.normalize(torch.randn(2**15, 16)))

    def forward(self, input_ids, attention_mask, labels):
        pooled = self.backbone(input_ids, attention_mask).pooler_output
        self.slow.weight.data.lerp_(self.head.weight.data, 0.2)
        query, key = F.normalize(self.head(pooled)), F.normalize(self.slow(pooled)).detach()
        scores = torch.cat([(query * key).sum(1, True), query @ self.queue.clone().T], 1)
        self.queue[self.place : self.place + len(key)] = key
        self.place += len(key)
        return {"loss": F.cross_entropy(20 * scores, labels * 0)}


@pytest.mark.parametrize("accumulation", [1, 2])
def test_dry_runs_leave_the_state_of_a_loss_alone(accumulation):
    options = {"data": p.CLASSES, "gradient_accumulation_steps": accumulation}
    assert p.skips(p.shares(m.bert, others=lambda: {"compute_loss_func": Balanced()}, **options))
    assert p.skips(p.shares(Momentum, **options))


def counting_everything(trainer, calls):
    """Nothing can undo what is taken from an iterator."""

    def counted(name, function):
        counter = calls[name] = itertools.count()
        return lambda *args, **kwargs: (next(counter), function(*args, **kwargs))[1]

    trainer.data_collator = counted("collator", m.collate)
    for name in ("", "bert", "classifier"):
        trainer.model.get_submodule(name).register_forward_hook(counted(name, lambda *_: None))


@pytest.mark.parametrize("loss", [None, lambda outputs, *_, **__: outputs.logits.square().mean()])
def test_with_no_option_no_code_of_the_users_runs_an_extra_time(loss):
    counts = []
    for kind in (tf.Trainer, SortishTrainer):
        calls = {"loss": itertools.count()}
        own = loss and (lambda *args, calls=calls, **_: loss(*args) + 0 * next(calls["loss"]))
        options = {"gradient_accumulation_steps": 2, "max_steps": 6}
        trainer = p.build(
            kind, m.bert, p.CLASSES, others=partial(dict, compute_loss_func=own), **options
        )
        counting_everything(trainer, calls)
        trainer.train()
        trainer.evaluate(p.CLASSES)
        trainer.predict(p.CLASSES)
        counts.append({name: next(counter) for name, counter in calls.items()})
    assert counts[1] == counts[0]


@pytest.mark.parametrize(("unit", "is_tried"), [("auto", True), ("tokens", False)])
def test_under_a_budget_an_own_loss_is_tried_first_unless_its_unit_is_named(unit, is_tried, caplog):
    calls = itertools.count()
    kind = p.with_mixin(p.with_loss(lambda _, model, rows: model(**rows).loss + 0 * next(calls)))
    with caplog.at_level(logging.INFO, "hf_samplers"):
        p.build(
            kind, data=Dataset.from_list(p.TEXT), max_tokens_per_batch=200, loss_unit=unit
        ).train()
    assert (next(calls) > 5) == ("Your loss is first tried" in caplog.text) == is_tried


def test_a_dry_run_leaks_no_perturbed_weight_into_a_mean_teacher():
    def loss(trainer, model, rows):
        trainer.teacher.lm_head.weight.data.lerp_(model.lm_head.weight.data, 0.5)
        return model(**rows).loss

    options = {"data": Dataset.from_list(p.TEXT), "max_tokens_per_batch": 200, "max_steps": 1}
    trainer = p.build(p.with_mixin(p.with_loss(loss)), **options)
    trainer.teacher = m.llama()
    trainer.train()
    assert trainer.teacher.lm_head.weight.equal(m.llama().lm_head.weight)


@pytest.mark.parametrize("event", ["on_pre_optimizer_step", "on_step_end"])
@pytest.mark.parametrize("start", [0, 3])
def test_an_output_that_a_callback_reads_is_made_true_before_the_update(event, start):
    def loss(trainer, model, inputs):
        output = model(**inputs)
        trainer.kept = output.logits if trainer.state.global_step >= start else torch.arange(2.0)
        return output.loss

    spreads = []
    for kind in (p.with_loss(loss), p.with_mixin(p.with_loss(loss))):
        trainer = p.build(kind)
        note = {event: lambda *_, own=trainer, **__: spreads.append(own.kept.std().item())}
        trainer.add_callback(type("Reading", (tf.TrainerCallback,), note))
        trainer.train()
    assert spreads[5:] == pytest.approx(spreads[:5], rel=1e-4)


def test_later_evaluations_make_no_check():
    trainer = p.build(SortishTrainer)
    seen = m.count_positions(m.first_linear(trainer.model), in_any_pass=True)
    for _ in range(3):
        seen.clear()
        trainer.evaluate(p.TEXT)
    assert len(seen) == 12 and sum(seen) < 0.6 * 4120


def test_a_term_for_training_alone_that_does_not_split_keeps_the_stock_scaling():
    def loss(_, model, inputs):
        output = model(**inputs)
        return output.loss + model.training * output.logits.mean(0).square().sum()

    p.shares(m.bert, p.CLASSES, loss=loss, gradient_accumulation_steps=2)


@pytest.mark.parametrize("call", [0, 3])
def test_a_dry_run_never_swallows_running_out_of_memory(call):
    calls = m.Tally()

    def loss(_, model, inputs):
        calls.append(1)
        if len(calls) == call + 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return model(**inputs).loss

    with pytest.raises(torch.OutOfMemoryError):
        p.build(p.with_mixin(p.with_loss(loss)), batching_strategy="sortish").train()


def test_rows_that_fit_only_alone_are_not_joined_in_a_dry_run():
    data = [{"input_ids": ids, "labels": ids} for ids in m.tokens([3000] * 4)]
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 1}
    trainer = p.build(SortishTrainer, data=data, **sizes)
    m.count_positions(trainer.model.lm_head, most=3000)
    assert trainer.train().global_step == 1


def test_a_batch_that_fits_only_without_its_padding_trains_and_evaluates():
    data = [{"input_ids": ids, "labels": ids} for ids in m.tokens([100, *[5] * 7] * 5)]
    options = {"data": data, "train_sampling_strategy": "sequential"}
    stock, trainer = p.run(p.build(tf.Trainer, **options)), p.build(SortishTrainer, **options)
    m.count_positions(trainer.model.model.layers[0].mlp.up_proj, most=150)
    p.assert_same(p.run(trainer), stock)
    expected = stock.trainer.evaluate(data)["eval_loss"]
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=1e-4)


SPANS = [{"input_ids": ids} for ids in p.IDS]
OUTPUTS = {
    "spans": (partial(m.bert, tf.BertForQuestionAnswering, 2), SPANS, False),
    "tokens": (partial(m.bert, tf.BertForTokenClassification, m.VOCABULARY), p.TEXT, False),
    "language model": (m.llama, p.TEXT, False),
    "translation": (m.t5, p.TEXT, False),
    "classes": (m.bert, p.CLASSES, True),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_predictions_are_the_stock_ones_at_every_position(name):
    model, data, is_fast = OUTPUTS[name]
    results, positions = [], []
    for kind in (tf.Trainer, SortishTrainer):
        trainer = p.build(kind, model)
        seen = m.count_positions(m.first_linear(trainer.model), in_any_pass=True)
        results.append(trainer.predict(data * 3).predictions)
        positions.append(sum(seen))
    torch.testing.assert_close(results[1], results[0], atol=1e-5, rtol=1e-4)
    assert (positions[1] < 0.65 * positions[0]) == is_fast


class FirstFive(Probe):
    def __init__(self):
        super().__init__(lambda states: states()[:, :5].mean(1))
        nn.init.normal_(self.head.weight)

    def forward(self, input_ids, attention_mask, labels):
        return {"logits": self.head(self.pool(lambda: self.backbone(input_ids, attention_mask)[0]))}


def test_a_head_that_meets_padding_only_in_a_later_batch_predicts_the_stock_values():
    data = [{"input_ids": ids, "labels": 0} for ids in m.tokens([9, 30] * 12 + [2, 30] * 4)]

    stock, ours = (p.build(kind, FirstFive) for kind in (tf.Trainer, SortishTrainer))
    for trainer in (stock, ours):
        trainer.label_names, trainer.can_return_loss = [], False
    np.testing.assert_allclose(
        ours.predict(data).predictions, stock.predict(data).predictions, atol=1e-5
    )


KEPT = []


def test_what_a_loss_keeps_during_an_evaluation_is_true():
    def loss(outputs, labels, num_items_in_batch=None):
        KEPT.append(outputs.logits.mean().item())
        return masked_loss(outputs, labels)

    trainer = p.build(SortishTrainer, others=lambda: {"compute_loss_func": loss})
    trainer.evaluate(p.TEXT)
    with torch.no_grad():
        expected = [
            trainer.model(**m.collate(p.TEXT[n : n + 8])).logits.mean() for n in range(0, 96, 8)
        ]
    np.testing.assert_allclose(KEPT, expected, atol=1e-6)


def test_metrics_in_an_evaluation_change_nothing_about_the_training():
    others = partial(dict, eval_dataset=p.TEXT[:16], compute_metrics=lambda _: {})
    data = [row | {"labels": [-100, -100, *row["labels"][2:]]} for row in p.TEXT]
    plain, evaluated = (
        p.run(
            p.build(SortishTrainer, data=data, others=others, **options),
            lambda model: model.lm_head,
        )
        for options in ({}, {"eval_strategy": "steps", "eval_steps": 2})
    )
    assert (plain.update == evaluated.update).all() and (
        plain.positions == evaluated.positions
    ).all()


def masked_loss(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:])


@pytest.mark.parametrize(
    ("loss", "is_fast"),
    [
        (None, True),
        (masked_loss, True),
        (lambda outputs, *_, **__: outputs.logits.square().mean(), False),
    ],
)
def test_an_evaluation_of_the_loss_alone_skips_unless_it_reads_padding(loss, is_fast):
    trainer = p.build(SortishTrainer, others=lambda: {"compute_loss_func": loss})
    seen = m.count_positions(m.first_linear(trainer.model), in_any_pass=True)
    found, ours = trainer.evaluate(p.TEXT * 3)["eval_loss"], sum(seen)
    trainer.args.skip_padding = "off"
    assert found == pytest.approx(trainer.evaluate(p.TEXT * 3)["eval_loss"], rel=1e-5)
    assert (ours < 0.65 * (sum(seen) - ours)) == is_fast


@pytest.mark.parametrize("head", ["spans", "classes", "off"])
def test_the_logged_shares_are_of_what_ran(head):
    def stored(row):
        pad = [0] * (60 - len(row["input_ids"]))
        labels = {"start_positions": 1, "end_positions": 2} if head == "spans" else {"labels": 1}
        return {
            "input_ids": row["input_ids"] + pad,
            "attention_mask": [1] * (60 - len(pad)) + pad,
            **labels,
        }

    data, model = Dataset.from_list(list(map(stored, SPANS))), OUTPUTS.get(head, [m.bert])[0]
    options = {
        "max_steps": -1,
        "num_train_epochs": 1,
        "skip_padding": "off" if head == "off" else "auto",
    }
    run = p.run(
        p.build(
            SortishTrainer,
            model,
            data,
            tf.default_data_collator,
            max_tokens_per_batch=480,
            **options,
        )
    )
    logged = run.trainer.state.log_history[-1]
    assert logged["train_useful_share"] == pytest.approx(p.LENGTHS.sum() / run.positions.sum())
    assert (logged["train_useful_share"] > 0.8) == (head == "classes")


def test_a_budget_of_real_tokens_never_runs_a_batch_padded():
    data = Dataset.from_list(p.TEXT)
    trainer = p.build(SortishTrainer, data=data, max_tokens_per_batch=400, batch_cost="sum")
    m.count_positions(trainer.model.model.layers[0].mlp.up_proj, trainer.model.lm_head, most=400)
    assert p.run(trainer).positions.min() > 200


def test_the_log_says_where_dropout_makes_another_result(caplog):
    with caplog.at_level(logging.INFO, "hf_samplers"):
        p.build(SortishTrainer, max_steps=2).train()
        assert "another seed" not in caplog.text
        p.build(SortishTrainer, max_steps=2, neftune_noise_alpha=5).train()
    assert "as with another seed" in caplog.text


MODELS = [
    ("llama", "CausalLM"),
    ("gpt2", "CausalLM"),
    ("mistral", "CausalLM"),
    ("bloom", "CausalLM"),
    ("bert", "MaskedLM"),
]


@pytest.mark.parametrize("seed", [*range(5), *map(slow, range(5, 70))])
def test_any_model_mask_loss_and_options_give_the_stock_weights(seed):
    rng = np.random.RandomState(seed)
    (kind, head), start, is_masked = MODELS[rng.randint(5)], rng.randint(6), rng.rand() < 0.5
    prefix, side, holes = (
        p.IDS[3][: rng.choice([0, 20])],
        rng.choice([m.collate, p.on_the_left]),
        rng.rand() < 0.3,
    )
    data = [{"input_ids": prefix + ids, "labels": [-100] * len(prefix) + ids} for ids in p.IDS]

    def collate(rows):
        batch = side(rows)
        if holes:
            batch["attention_mask"][:, 4::7], batch["labels"][:, 4::7] = 0, -100
        return batch

    def loss(trainer, model, inputs):
        output = model(**inputs)
        if trainer.state.global_step < start:
            return output.loss
        each = output.logits.logsumexp(-1).square()
        return output.loss + 0.1 * (each * inputs["attention_mask"] if is_masked else each).mean()

    options = {
        "gradient_accumulation_steps": int(rng.choice([1, 2])),
        "share_prefixes": bool(rng.rand() < 0.8),
        "padding_group_cost": int(rng.choice([0, 64])),
        "gradient_checkpointing": bool(rng.rand() < 0.3),
    }
    with tempfile.TemporaryDirectory() as folder:
        model = partial(c.build, kind, head, initializer_range=0.1)
        share = p.shares(model, data, collate, loss=loss, folder=folder, **options, **STOCK_SCALING)
    if is_masked and not (kind == "bloom" and (holes or side is p.on_the_left)):
        assert share[1:].mean() < 0.9
