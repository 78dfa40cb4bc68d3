"""A budget that finds itself, searches over budgets, and what a run's record says of one."""

import logging
import os
from functools import partial

import optuna
import pytest
import torch
import transformers as tf

from hf_samplers import SortishTrainer, SortishTrainingArguments

from ...helpers import models as m
from ...helpers.ranks import errors_on_ranks, on_ranks

DATA = m.text_rows(m.uneven(120))
AUTO = {"max_tokens_per_batch": "auto", "num_train_epochs": 1}


def cramped(rooms, dropout=0.2):
    model, room = m.gpt2(dropout), rooms[int(os.environ.get("RANK", 0))]

    def check(module, args, kwargs):
        if kwargs["input_ids"].numel() > room:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.register_forward_pre_hook(check, with_kwargs=True)
    return model


def _train(folder, rooms, options, resume=None, stop=None):
    args = m.arguments(folder, **options)
    trainer = m.RecordingTrainer(cramped(rooms), args, m.collate, DATA, callbacks=[m.StopAt(stop)])
    trainer.train(resume)
    return args.max_tokens_per_batch, m.weights_of(trainer.model).tolist()


def test_auto_takes_the_tightest_rank_and_runs_as_if_given_that_number(tmp_path):
    found = on_ranks(2, _train, tmp_path, (900, 333), AUTO)
    budget = found[0][0]
    assert 0.75 * 333 <= budget == found[1][0] <= 333
    assert (
        on_ranks(2, _train, tmp_path, (900, 333), {**AUTO, "max_tokens_per_batch": budget}) == found
    )


def test_a_resume_keeps_the_budget_that_was_found(tmp_path):
    whole = _train(tmp_path / "whole", [300], AUTO)
    _train(tmp_path, [300], AUTO, stop=3)
    assert _train(tmp_path, [3000], AUTO, resume=True) == whole


def test_a_longest_row_that_does_not_fit_is_named_on_every_rank(tmp_path):
    row = max(range(120), key=lambda row: len(DATA[row]["labels"]))
    for error in errors_on_ranks(2, _train, tmp_path, (900, 39), AUTO):
        assert f"doesn't fit in memory alone on rank 1: row {row}, which costs 40" in error


def test_the_search_ends_where_nothing_is_raised(tmp_path):
    assert _train(tmp_path, [10**9], AUTO)[0] <= 120 * 40


def test_the_search_runs_the_model_in_training_mode(tmp_path):
    """A fused head builds all logits in evaluation mode, and 4-bit layers repack themselves."""
    model, modes = m.llama(), m.Tally()
    model.register_forward_pre_hook(
        lambda *_: (
            modes.append(all(x.training for x in model.modules()))
            if torch.is_grad_enabled()
            else None
        )
    )
    args = m.arguments(tmp_path, max_tokens_per_batch="auto", max_steps=1)
    SortishTrainer(model.eval(), args, m.collate, DATA).train()
    assert len(modes) > 5 and all(modes)


def test_auto_parses_from_the_command_line():
    parse = partial(tf.HfArgumentParser(SortishTrainingArguments).parse_args_into_dataclasses)
    budgets = [parse(["--use_cpu", "--max_tokens_per_batch", own])[0] for own in ("auto", "512")]
    assert [args.max_tokens_per_batch for args in budgets] == ["auto", 512]
    with pytest.raises(TypeError, match="max_tokens_per_batch"):
        parse(["--use_cpu", "--max_tokens_per_batch", "large"])


@pytest.mark.filterwarnings("ignore:Out of memory")
@pytest.mark.parametrize("budgets", [(800, None), (800, 800), (200, 800)])
def test_auto_find_batch_size_lowers_the_evaluation_budget(budgets, tmp_path):
    options = dict(zip(("max_tokens_per_batch", "eval_max_tokens_per_batch"), budgets, strict=True))
    args = m.arguments(
        tmp_path, **options, auto_find_batch_size=True, eval_strategy="epoch", max_steps=2
    )
    trainer = SortishTrainer(cramped([250]), args, m.collate, DATA, DATA)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] > 0
    assert trainer.get_eval_dataloader().settings.budget <= 250


def test_each_trial_of_a_search_derives_its_accumulation_and_an_idle_search_warns(tmp_path):
    optuna.logging.disable_default_handler()
    args = m.arguments(tmp_path, max_tokens_per_batch=200, tokens_per_step=800, max_steps=1)
    trainer, found = (
        SortishTrainer(None, args, m.collate, DATA, DATA, model_init=lambda: m.llama()),
        [],
    )

    def space(trial):
        size = trial.suggest_int("per_device_train_batch_size", 2, 4)
        return {
            "max_tokens_per_batch": [100, 400][trial.number],
            "per_device_train_batch_size": size,
        }

    with pytest.warns(UserWarning, match="search varies per_device_train_batch_size"):
        trainer.hyperparameter_search(
            space,
            lambda _: found.append(args.gradient_accumulation_steps) or 0.0,
            2,
            backend="optuna",
        )
    assert found == [8, 2]


def test_the_summary_and_the_model_card_say_what_the_budget_changed(tmp_path, caplog):
    options = {"per_device_train_batch_size": 2, "warmup_steps": 10, "num_train_epochs": 1}
    args = m.arguments(
        tmp_path, max_tokens_per_batch=800, **options, save_strategy="steps", save_steps=20
    )
    trainer = SortishTrainer(m.llama(), args, m.collate, DATA)
    with pytest.warns(UserWarning, match="warm-up takes"), caplog.at_level(logging.INFO):
        steps = trainer.train().global_step
    assert f"makes {steps} steps per epoch, where the stock Trainer takes 60" in caplog.text
    assert "save_steps=20 saves 0 times" in caplog.text
    trainer.create_model_card()
    card = (tmp_path / "README.md").read_text()
    assert (
        f"- train_batch_size: {120 / steps:.1f} rows on average\n- max_tokens_per_batch: 800"
        in card
    )
