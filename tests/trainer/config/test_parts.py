"""The objects behind the trainer, each without a Trainer; and the hooks that it relies on."""

from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from accelerate import Accelerator
from transformers.trainer_utils import EvalLoopOutput

from hf_samplers import SortishTrainer, TokenBudgetBatchSampler, prepare_loader
from hf_samplers.loss.splitting import LossRule
from hf_samplers.trainer.checkpoints.run_state import RunState
from hf_samplers.trainer.checkpoints.saved_run import SavedRun
from hf_samplers.trainer.config.private_api import PRIVATE_HOOKS
from hf_samplers.trainer.evaluation.evaluator import Evaluator
from hf_samplers.trainer.logs.trl_logs import BatchCounts
from hf_samplers.trainer.weighing.weighter import LossWeighter

from ...helpers import models as m

LENGTHS = m.uneven(30)


def loader_of_rows(budget, accumulation=1, **options):
    return prepare_loader(
        Accelerator(cpu=True, gradient_accumulation_steps=accumulation),
        range(30),
        TokenBudgetBatchSampler(LENGTHS, budget, **options),
        collate_fn=lambda rows: {"labels": torch.tensor(rows)},
    )


def host(folder, **members):
    return SimpleNamespace(
        args=m.arguments(folder),
        accelerator=Accelerator(cpu=True),
        get_cp_size=lambda: 1,
        _get_num_items_in_batch=lambda *_: None,
        label_names=["labels"],
        compute_loss_func=None,
        model_accepts_loss_kwargs=False,
        **members,
    )


def test_the_weighter_makes_the_batches_means_the_steps_mean(tmp_path):
    trainer, loader = host(tmp_path, current_gradient_accumulation_steps=3), loader_of_rows(900, 3)
    trainer.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=1)
    weighter, scale = LossWeighter(loader.world, LossRule("rows"), True, False), torch.ones(())

    def training_step(model, inputs, count):
        loss = (scale.requires_grad_() * inputs["labels"]).mean() / 3
        trainer.accelerator.backward(loss)
        return loss.detach()

    (step,) = loader.steps(loader.position)
    weighter.open(step, loader.world.gather_numbers(*weighter.count(step)))
    losses = [
        weighter.run(n, trainer, training_step, None, b.inputs) for n, b in enumerate(step.batches)
    ]
    assert len({len(batch.ids) for batch in step.batches}) > 1
    assert [scale.grad, sum(losses)] == pytest.approx([14.5, 14.5])


def test_the_evaluator_restores_the_order_and_takes_the_mean(tmp_path):
    def prediction_step(model, inputs):
        return inputs["labels"].double().mean(), inputs["labels"] * 2, inputs["labels"]

    trainer = host(tmp_path, prediction_step=prediction_step, compute_metrics=None)
    trainer.preprocess_logits_for_metrics, loader = None, loader_of_rows(100, shuffle=False)

    def loop():
        for inputs in loader:
            trainer.prediction_step(None, inputs)
        return EvalLoopOutput(None, None, {}, 0)

    evaluator = Evaluator(trainer, loader, lambda *_: LossRule("rows"), BatchCounts(trainer))
    output = evaluator.run(loop, True, "test")
    assert output.predictions.tolist() == list(range(0, 60, 2))
    assert output.metrics == {"test_loss": pytest.approx(14.5)}


def test_a_run_state_goes_on_with_the_rows_that_are_due(tmp_path):
    args = m.arguments(tmp_path, num_train_epochs=1)
    first, second = RunState(args, loader_of_rows(100)), RunState(args, loader_of_rows(200))
    step = next(first.loader.steps(first.position))
    assert first.position.step == 0
    first.move_to(step.end)
    saved = SavedRun(tmp_path, {"global_step": 1}, first.record(1), first.state_dict())
    *_, last_step = second.start(saved, (1, 5, 30, 30, 8, 5, 5), may_shrink=False)
    rest = [step.batches[0].ids for step in second.loader.steps(second.position)]
    assert sorted(row for ids in (step.batches[0].ids, *rest) for row in ids) == list(range(30))
    assert last_step == 1 + len(rest)


@pytest.mark.parametrize("name", PRIVATE_HOOKS)
@pytest.mark.parametrize("renamed", [True, False])
def test_a_hook_that_has_changed_is_named(name, renamed, monkeypatch, tmp_path):
    if renamed:
        monkeypatch.delattr(tf.Trainer, name)
    else:
        monkeypatch.setattr(tf.Trainer, name, lambda self, other: None)
    with pytest.raises(RuntimeError, match=f"{name}.*supports Transformers 5.17"):
        SortishTrainer(m.llama(), m.arguments(tmp_path))


def test_every_private_hook_that_is_overridden_is_listed():
    overridden = {name for name in vars(SortishTrainer.__mro__[1]) if hasattr(tf.Trainer, name)}
    private = {name for name in overridden if name[0] == "_" and name[1] != "_"}
    assert private
    assert private <= set(PRIVATE_HOOKS)
