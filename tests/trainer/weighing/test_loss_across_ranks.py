"""A loss that allows for the other ranks by itself is not scaled for them a second time."""

import logging
from functools import partial
from unittest import TestCase

import pytest
import torch.distributed as dist
import transformers as tf

from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers.ranks import on_ranks
from ...helpers.runs import token_loss


def by_its_own_count(trainer, total, items, labels):
    count = trainer.accelerator.gather((labels[:, 1:] >= 0).sum()).sum()
    return total / count * trainer.accelerator.num_processes


def as_trainer_does(trainer, total, items, labels):
    is_global = trainer.args.average_tokens_across_devices
    return 2 * total / items * (trainer.accelerator.num_processes if is_global else 1)


# With each of these, the stock Trainer has one big batch's gradient on two ranks.
SCALINGS = {
    "the accelerator's": lambda own, total, items, _: total / items * own.accelerator.num_processes,
    "torch's": lambda own, total, items, _: dist.get_world_size() * total / items,
    "a count for each rank": lambda own, total, items, _: total / (items / own.args.world_size),
    "a plain sum": lambda own, total, items, _: total * own.args.world_size / 100,
    "its own count": by_its_own_count,
    "twice Trainer's": as_trainer_does,
}


def scaled(scaling):
    class Scaled(tf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs)
            total = token_loss(output.logits, inputs["labels"], reduction="sum")
            loss = scaling(self, total, num_items_in_batch, inputs["labels"])
            return (loss, output) if return_outputs else loss

    return Scaled


build = partial(p.build, max_grad_norm=0, max_steps=3)  # clipping would hide a wrong factor


def _beside_the_stock_trainer(name):
    kind = scaled(SCALINGS[name])
    stock, ours = (p.run(build(own)) for own in (kind, p.with_mixin(kind)))
    p.assert_same(ours, stock)
    one_step = p.TEXT[:16]
    return [own.trainer.evaluate(one_step)["eval_loss"] for own in (ours, stock)]


@pytest.mark.parametrize("name", SCALINGS)
def test_the_stock_weights_and_the_stock_evaluation(name):
    for ours, stock in on_ranks(2, _beside_the_stock_trainer, name):
        assert ours == pytest.approx(stock, rel=1e-4)


def _in_one_step(name, options):
    """All rows make one step, so regrouping them changes nothing."""
    kind, sizes = scaled(SCALINGS[name]), {"per_device_train_batch_size": 48, "max_steps": 1}
    stock = p.run(build(kind, **sizes))
    p.assert_same(p.run(build(p.with_mixin(kind), **sizes, **options)), stock)


@pytest.mark.parametrize("name", sorted(SCALINGS.keys() - {"its own count"}))
def test_regrouped_rows_get_the_factor_once(name):
    on_ranks(2, _in_one_step, name, {"batching_strategy": "sortish"})


def _logged():
    kind = p.with_mixin(scaled(lambda own, total, items, _: total / items))
    with TestCase().assertLogs("hf_samplers", logging.INFO) as logs:
        logging.getLogger("hf_samplers").info("so that no rank is without a line")
        build(kind, max_steps=1, batching_strategy="balanced").train()
    return " ".join(logs.output)


def test_the_log_says_when_the_stock_gradient_is_too_small():
    assert "The stock Trainer averages them" in on_ranks(2, _logged)[0]


def _under_a_budget():
    with pytest.raises(ValueError, match="depends on the other ranks' batches"):
        build(p.with_mixin(scaled(by_its_own_count)), max_tokens_per_batch=200).train()


def test_a_loss_that_gathers_its_own_count_refuses_a_budget():
    on_ranks(2, _under_a_budget)


def _resumed(folder, rows_per_batch, stop):
    kind = scaled(lambda own, total, items, _: total / items * own.args.world_size)
    options = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "folder": folder}
    sizes = {"per_device_train_batch_size": rows_per_batch, "gradient_accumulation_steps": 2}
    trainer = build(p.with_mixin(kind), **sizes, **options)
    trainer.add_callback(m.StopAt(stop))
    trainer.train(stop is None or None)
    return p.weights(trainer.model)


def test_a_resume_on_more_ranks_finds_the_factor(tmp_path):
    whole = _resumed(tmp_path / "whole", 8, 2)
    _resumed(tmp_path / "parts", 8, 1)
    resumed = on_ranks(2, _resumed, tmp_path / "parts", 4, None)[0]
    assert resumed == pytest.approx(whole, abs=1e-5)
