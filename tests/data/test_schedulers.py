"""A plain loop's learning rate across a resume with other ranks or steps."""

import warnings

import numpy as np
import pytest
import torch
import transformers as tf
from accelerate import Accelerator

from hf_samplers import TokenBudgetBatchSampler, prepare_loader

from ..helpers import models as m
from ..helpers.ranks import on_ranks

LENGTHS, EPOCHS = m.uneven(400), 2
SCHEDULES = {
    "linear": lambda optimizer, total: tf.get_linear_schedule_with_warmup(optimizer, 0, total),
    "table": lambda optimizer, total: torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda count: np.linspace(1, 0, total + 1).tolist()[count]
    ),
    "constant": lambda optimizer, total: tf.get_constant_schedule(optimizer),
    "flat first": lambda optimizer, total: tf.get_wsd_schedule(optimizer, 0, 2, total),
    "cosine": torch.optim.lr_scheduler.CosineAnnealingLR,
}


def _loop(folder, accumulation, budget, stop, kind="linear", max_steps=None, prepared=True):
    """The rate after each step, and the warnings. It resumes if `folder` has a checkpoint."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    sampler = TokenBudgetBatchSampler(LENGTHS, budget)
    loader = prepare_loader(accelerator, range(len(LENGTHS)), sampler)
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0)
    steps = max_steps or EPOCHS * len(loader) // accumulation
    scheduler = SCHEDULES[kind](optimizer, steps * (accelerator.num_processes if prepared else 1))
    if prepared:
        optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    else:
        accelerator.register_for_checkpointing(scheduler)
    rates = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if folder.exists():
            accelerator.load_state(folder)
        while loader.epoch < EPOCHS and len(rates) != stop:
            for _ in loader:
                with accelerator.accumulate():
                    if accelerator.sync_gradients:
                        optimizer.step()
                        scheduler.step()
                        rates += scheduler.get_last_lr()
                if len(rates) == stop:
                    accelerator.wait_for_everyone()
                    accelerator.save_state(folder)
                    break
    return rates, [str(w.message) for w in caught if "moved to match" in str(w.message)]


def chain(folder, runs, **options):
    """`runs` holds the ranks, the accumulation, the budget and the steps of each."""
    extra = [options.get("kind", "linear"), options.get("max_steps"), options.get("prepared", True)]
    pieces = [on_ranks(ranks, _loop, folder, *rest, *extra)[0] for ranks, *rest in runs]
    return sum((rates for rates, _ in pieces), []), sum((said for _, said in pieces), [])


@pytest.mark.parametrize("options", [{}, {"max_steps": 100}, {"kind": "table"}])
def test_the_same_steps_on_other_ranks_have_the_same_rates(options, tmp_path):
    whole, _ = chain(tmp_path / "whole", [(1, 4, 100, None)], **options)
    runs = [(2, 2, 100, 5), (1, 4, 100, 20), (2, 2, 100, None)]
    rates, said = chain(tmp_path / "moved", runs, **options)
    assert (rates, said) == (pytest.approx(whole), [])


@pytest.mark.parametrize("prepared", [True, False])
def test_under_other_budgets_the_rate_falls_smoothly_to_zero(prepared, tmp_path):
    runs = [(2, 2, 100, 7), (1, 2, 64, 9), (1, 4, 200, None)]
    rates, said = chain(tmp_path / "moved", runs, prepared=prepared)
    falls = -np.diff(rates)
    assert (said, rates[-1]) == ([], 0)
    assert -0.01 < falls.min() < falls.max() < 2 * falls[-1]
    assert rates[-2] > 0


@pytest.mark.parametrize(("kind", "warned"), [("cosine", 1), ("flat first", 1), ("constant", 0)])
def test_a_scheduler_that_cannot_be_moved_is_reported_if_that_matters(kind, warned, tmp_path):
    _, said = chain(tmp_path / "moved", [(1, 2, 100, 5), (1, 4, 100, None)], kind=kind)
    assert len(said) == warned
