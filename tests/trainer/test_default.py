"""With no option set, the stock Trainer is the oracle: the same code on both, the same weights."""

import inspect
import logging
import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
import transformers as tf
from datasets import Dataset
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from hf_samplers import SortishTrainer, SortishTrainerMixin

from ..helpers import models as m
from ..helpers.pairs import on_the_left
from ..helpers.ranks import errors_on_ranks, on_ranks

LENGTHS = m.uneven(48, 3, 200)
IDS = m.tokens(LENGTHS)
TEXT = Dataset.from_dict({"input_ids": IDS, "labels": IDS})
CLASSES = Dataset.from_dict({"input_ids": IDS, "labels": [row[0] % 3 for row in IDS]})
SGD = {
    "optim": "sgd",
    "learning_rate": 0.2,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 6,
}


def run(kind, folder, model=m.llama, data=TEXT, collator=m.collate, others=None, **options):
    """The change of the weights, and the positions that reached a linear layer after step one."""
    model = model()
    args = m.arguments(folder, **{**SGD, **options})
    trainer = kind(
        model, args, collator() if inspect.isclass(collator) else collator, data, **others or {}
    )
    seen, later = m.count_positions(m.first_linear(model)), AfterFirstStep()
    later.seen = seen
    trainer.add_callback(later)
    start = m.weights_of(model)
    trainer.train()
    return m.weights_of(model) - start, sum(seen), trainer


class AfterFirstStep(tf.TrainerCallback):
    """The first batch may run padded."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.seen.clear()


def assert_same(ours, stock):
    assert np.linalg.norm(ours - stock) < 1e-3 * np.linalg.norm(stock)


def compared(folder, *args, **options):
    stock, ours = (run(kind, folder, *args, **options) for kind in (tf.Trainer, SortishTrainer))
    assert_same(ours[0], stock[0])
    return ours[1] / max(stock[1], 1)


def ranking(out, labels, num_items_in_batch):
    return cross_entropy(out.logits @ out.logits.T * 50, torch.arange(len(labels)))


def padded(row):
    pad = [0] * (200 - len(row["input_ids"]))
    return {"input_ids": row["input_ids"] + pad, "attention_mask": [1] * (200 - len(pad)) + pad}


def other(name, **config):
    def make():
        torch.manual_seed(0)
        return tf.AutoModelForCausalLM.from_config(
            tf.AutoConfig.for_model(name, **m._SMALL, **config)
        )

    return make


SPANS = CLASSES.remove_columns("labels").map(lambda _: {"start_positions": 1, "end_positions": 2})
MOE = {"num_key_value_heads": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
TWICE = {"gradient_accumulation_steps": 2}
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(tf.TrainingArguments, name)
)
# The most of the stock positions that may run. The rows hold 57 to 62% real tokens.
MODELS = {
    "llama": (0.65, (), {}),
    "gpt2": (0.65, (m.gpt2,), {}),
    "a short last step": (0.65, (), {"gradient_accumulation_steps": 3}),
    "checkpointing": (0.65, (), {CHECKPOINTING: True}),
    "stored padded": (0.65, (m.bert, CLASSES.map(padded), tf.default_data_collator), {}),
    "ranking": (0.65, (m.bert, CLASSES), {"others": {"compute_loss_func": ranking}, **TWICE}),
    "a list of rows": (0.65, (m.llama, list(TEXT)), {"dataloader_drop_last": True}),
    "a stream": (
        0.65,
        (m.llama, TEXT.to_iterable_dataset(3).shuffle(seed=1)),
        {"max_steps": 4, **TWICE},
    ),
    "in order": (0.65, (), {"train_sampling_strategy": "sequential"}),
    "window": (0.65, (other("mistral", num_key_value_heads=2, sliding_window=150),), {}),
    "bloom": (0.8, (other("bloom"),), {}),
    "t5": (0.8, (m.t5,), {}),
    "left padding": (0.65, (m.llama, TEXT, on_the_left), TWICE),
    "spans": (1, (partial(m.bert, tf.BertForQuestionAnswering, 2), SPANS), TWICE),
    "a router's balance loss": (0.65, (other("mixtral", **MOE),), TWICE),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_stock_weights_without_the_padding(name, tmp_path):
    share, args, options = MODELS[name]
    found = compared(tmp_path, *args, **options)
    assert found == 1 if share == 1 else 0.4 < found < share


@pytest.mark.parametrize("seed", [None, 7])
def test_a_masking_collator_draws_the_stock_masks_also_after_a_resume(seed, tmp_path):
    class Masking(tf.DataCollatorForLanguageModeling):
        def __init__(self):
            super().__init__(m.tokenizer(), seed=seed)

    inputs = (partial(m.bert, tf.BertForMaskedLM), TEXT.remove_columns("labels"), Masking)
    stock, _, _ = run(tf.Trainer, tmp_path, *inputs, num_train_epochs=2)
    saving = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 5}
    ours, _, trainer = run(SortishTrainer, tmp_path, *inputs, **saving)
    assert_same(ours, stock)
    whole = m.weights_of(trainer.model)
    trainer.data_collator = Masking()
    trainer.train(str(tmp_path / "checkpoint-5"))
    assert (m.weights_of(trainer.model) == whole).all()


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_collator_that_cannot_pad_trains_and_evaluates_as_in_the_stock_trainer(
    accumulation, tmp_path
):
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "max_steps": 3}
    sizes |= {"collator": tf.default_data_collator, "gradient_accumulation_steps": accumulation}
    stock, ours = (run(kind, tmp_path, **sizes) for kind in (tf.Trainer, SortishTrainer))
    assert_same(ours[0], stock[0])
    expected, found = (own[2].evaluate(TEXT.take(1))["eval_loss"] for own in (stock, ours))
    assert found == pytest.approx(expected, rel=1e-4)
    assert np.isfinite(ours[2].evaluate(TEXT.take(5))["eval_loss"])


@pytest.mark.parametrize(
    ("model", "data", "line"),
    [
        (m.bert, CLASSES, "would give this model 2 times the right gradient"),
        (m.llama, TEXT, None),
    ],
)
def test_a_scaling_other_than_the_stock_one_is_stated_with_its_size(
    model, data, line, tmp_path, caplog
):
    one_step = {"max_steps": 1, "max_grad_norm": 0, **TWICE}
    with caplog.at_level(logging.INFO, "hf_samplers"):
        compared(tmp_path, model, data, loss_unit="none", **TWICE)
        assert "Batches are weighted" not in caplog.text
        stock, ours = (
            run(kind, tmp_path, model, data, **one_step)[0] for kind in (tf.Trainer, SortishTrainer)
        )
    assert_same(ours * (2 if line else 1), stock)
    assert line in caplog.text if line else "the stock Trainer would" not in caplog.text


def test_a_true_mean_in_evaluation_is_stated_once_with_the_stock_figure(tmp_path, caplog):
    stock, ours = (
        kind(m.llama(initializer_range=1.0), m.arguments(tmp_path), m.collate)
        for kind in (tf.Trainer, SortishTrainer)
    )
    with caplog.at_level(logging.INFO, "hf_samplers"):
        for _ in range(2):
            ours.evaluate(TEXT)
    assert caplog.text.count(f"mean of batch means is {stock.evaluate(TEXT)['eval_loss']:.5g}") == 1


def test_rows_of_one_length_cost_no_check(tmp_path):
    ids = [[row + 3, *rest] for row, rest in enumerate(m.tokens([8] * 18))]
    data, model = Dataset.from_dict({"input_ids": ids, "labels": ids}), m.llama()
    passes = m.count_positions(model.model.layers[0].mlp.up_proj, model.lm_head, in_any_pass=True)
    run(SortishTrainer, tmp_path, lambda: model, data)
    assert passes == [54] * 6


def test_dry_runs_and_checks_leave_dropouts_stream_where_it_was(tmp_path):
    """A classifier's first batch runs padded, so it draws the stock masks."""
    options = {"model": partial(m.bert, dropout=0.3), "data": CLASSES, "max_steps": 1}
    stock = run(tf.Trainer, tmp_path, **options)[0]
    ours = run(SortishTrainer, tmp_path, skip_padding="flat", **options)[0]
    np.testing.assert_allclose(ours, stock, atol=1e-6)


def test_the_layout_is_logged_once_and_a_forced_layout_raises(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "hf_samplers"):
        run(SortishTrainer, tmp_path, other("bloom"), max_steps=1)
    assert caplog.text.count("skip_padding: groups.") == 1
    with pytest.raises(ValueError, match="'flat' failed its check"):
        run(SortishTrainer, tmp_path, other("bloom"), skip_padding="flat")
    assert compared(tmp_path, skip_padding="off") == 1


def _on_ranks(folder, name):
    _, args, options = MODELS[name]
    stock, ours = (run(kind, folder, *args, **options) for kind in (tf.Trainer, SortishTrainer))
    return stock[0], ours[0], ours[1]


@pytest.mark.parametrize("name", ["llama", "ranking", "left padding"])
def test_two_ranks_end_with_the_stock_weights(name, tmp_path):
    for stock, ours, _ in on_ranks(2, _on_ranks, tmp_path, name):
        assert_same(ours, stock)


def test_two_ranks_compute_equally_many_positions(tmp_path):
    positions = [rank[2] for rank in on_ranks(2, _on_ranks, tmp_path, "llama")]
    assert min(positions) > 0.95 * max(positions)


class Killed(m.RecordingTrainer):
    def compute_loss(self, *args, **kwargs):
        if self.state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().compute_loss(*args, **kwargs)


def test_a_killed_run_resumes_bit_for_bit_and_on_other_ranks_with_the_same_steps(tmp_path):
    data, model = m.text_rows(LENGTHS[:45]), partial(m.gpt2, 0.2)
    options = {**SGD, "per_device_train_batch_size": 3, "save_strategy": "steps", "save_steps": 2}
    whole = on_ranks(2, m.train, tmp_path / "whole", data, options, None, None, model)
    errors_on_ranks(2, m.train, tmp_path, data, options, None, None, model, Killed)
    start = str(tmp_path / "checkpoint-2")
    rest = on_ranks(2, m.train, tmp_path, data, options, True, None, model)
    assert (rest[0]["weights"] == whole[0]["weights"]).all()
    assert sorted(m.rows_of(*whole)) == list(range(45))
    alone = m.train(tmp_path / "alone", data, {**options, **TWICE}, start, None, model)

    def steps(*runs):
        return {(step, row) for run in runs for step, rows in run["seen"] for row in rows}

    assert steps(alone) == steps(*rest)


def _until(kind, folder, rows_per_batch, stop):
    options = {**SGD, "max_steps": 5, "save_strategy": "steps", "save_steps": 100}
    args = m.arguments(folder, **options | {"per_device_train_batch_size": rows_per_batch})
    trainer = kind(m.llama(), args, m.collate, m.text_rows(LENGTHS[:36]))
    trainer.add_callback(m.StopAt(stop))
    trainer.train(resume_from_checkpoint=stop is None or None)
    return m.weights_of(trainer.model)


@pytest.mark.parametrize(
    ("first", "ranks", "stop"),
    [(SortishTrainer, 1, 2), (SortishTrainer, 1, 3), (tf.Trainer, 1, 1), (tf.Trainer, 2, 2)],
)
def test_a_run_that_was_not_balanced_resumes_on_two_ranks_that_are(first, ranks, stop, tmp_path):
    whole = _until(tf.Trainer, tmp_path / "whole", 12, 5)
    start = first, tmp_path, 12 // ranks, stop
    on_ranks(ranks, _until, *start) if ranks > 1 else _until(*start)
    for weights in on_ranks(2, _until, SortishTrainer, tmp_path, 6, None):
        np.testing.assert_allclose(weights, whole, atol=1e-5)


class Sampling(tf.Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return torch.utils.data.WeightedRandomSampler(LENGTHS, 24, generator=torch.manual_seed(1))


class Loading(tf.Trainer):
    def get_train_dataloader(self):
        batches = [[0, 5, 9], [1, 2, 7], [3, 4, 6]]
        loader = DataLoader(self.train_dataset, batch_sampler=batches, collate_fn=m.collate)
        return self.accelerator.prepare(loader)


class Fetching(tf.Trainer):
    def get_batch_samples(self, *args):
        samples, _ = super().get_batch_samples(*args)
        for sample in samples:
            sample["labels"][:, 9:] = -100
        return samples, self._get_num_items_in_batch(samples, self.args.device)


class Stepping(tf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        first = super().training_step(model, inputs, num_items_in_batch)
        inputs["input_ids"] = inputs["input_ids"].where(inputs["input_ids"] != 7, 8)
        return first + super().training_step(model, inputs, num_items_in_batch)


class Computing(tf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.calls = getattr(self, "calls", 0) + 1
        outputs = model(**inputs, output_hidden_states=True)
        spread = outputs.hidden_states[-1][:, 0].var(dim=0).sum()
        self.log({"spread": spread.item()})
        return outputs.loss + spread / self.calls


class Epochs(torch.utils.data.Dataset):
    epoch = 0

    def __len__(self):
        return 12

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        return TEXT[row + 12 * self.epoch]


@pytest.mark.parametrize("own", [Sampling, Loading, Fetching, Stepping, Computing, Epochs])
@pytest.mark.parametrize("above", [False, True])
def test_the_users_own_code_keeps_its_meaning(own, above, tmp_path):
    kind, data = (tf.Trainer, Epochs()) if own is Epochs else (own, TEXT.select(range(48)))
    bases = (kind, SortishTrainer) if above and own is not Epochs else (SortishTrainerMixin, kind)
    stock, ours = (
        run(each, tmp_path, m.llama, data, num_train_epochs=2, **TWICE)
        for each in (kind, type("Ours", bases, {}))
    )
    assert_same(ours[0], stock[0])
    assert len(ours[2].state.log_history) == len(stock[2].state.log_history)


def test_every_method_that_the_stock_trainer_calls_is_called_as_often(tmp_path):
    """So a hook that Trainer gains, and that we would bypass, fails here."""

    def counting(name):
        def method(self, *args, **kwargs):
            self.calls.append(name) if "calls" in vars(self) else None
            return getattr(tf.Trainer, name)(self, *args, **kwargs)

        return method

    names = [n for n, own in vars(tf.Trainer).items() if inspect.isfunction(own) and "__" not in n]
    # A subclass that overrides one of these has batches of its own, and is left to them.
    names = [name for name in names if not name.endswith(("_sampler", "_get_dataloader"))]
    parent = type("Parent", (tf.Trainer,), {name: counting(name) for name in names})
    counts = []
    for kind in (parent, type("Ours", (SortishTrainerMixin, parent), {})):
        options = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_steps": 2}
        args = m.arguments(tmp_path / kind.__name__, **SGD, **TWICE, **options)
        trainer = kind(m.llama(), args, m.collate, TEXT, TEXT.select(range(8)))
        trainer.calls = []
        trainer.train()
        trainer.predict(TEXT.select(range(8)))
        counts.append({name: trainer.calls.count(name) for name in trainer.calls})
    stock, ours = counts
    assert [name for name, calls in stock.items() if ours.get(name, 0) < calls] == []
    for name in ("training_step", "compute_loss", "prediction_step", "get_batch_samples", "log"):
        assert ours[name] == stock[name]


def test_predictions_are_the_stock_trainers(tmp_path):
    args = m.arguments(tmp_path, per_device_eval_batch_size=5)
    stock, ours = (
        kind(m.bert(), args, m.collate).predict(CLASSES) for kind in (tf.Trainer, SortishTrainer)
    )
    np.testing.assert_allclose(ours.predictions, stock.predictions, atol=1e-6)
    assert ours.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"])


def test_the_stock_trainer_warns_that_it_ignores_our_options(tmp_path):
    with pytest.warns(UserWarning, match="Trainer ignores max_tokens_per_batch"):
        tf.Trainer(m.llama(), m.arguments(tmp_path, max_tokens_per_batch=100))


def test_a_parents_loader_refuses_a_budget_and_a_resume_with_other_batches(tmp_path):
    kind = type("Ours", (SortishTrainerMixin, Loading), {})
    with pytest.raises(TypeError, match="batches of its own"):
        run(kind, tmp_path, max_tokens_per_batch=400)
    *_, trainer = run(kind, tmp_path, save_strategy="steps", save_steps=1)
    trainer.args.gradient_accumulation_steps = 2
    with pytest.raises(ValueError, match="other batches.*ignore_data_skip"):
        trainer.train(str(tmp_path / "checkpoint-1"))
