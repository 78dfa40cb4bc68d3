"""What a callback changes during a run, and loaders that aren't ours, act as under Trainer."""

import tempfile
from functools import partial

import numpy as np
import pytest
import torch
import transformers as tf
from datasets import Dataset
from torch.utils.data import RandomSampler

from hf_samplers import SortishTrainer

from ...helpers import models as m
from ...helpers import pairs as p
from ...helpers.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def accumulating(steps):
    return lambda trainer: setattr(trainer.args, "gradient_accumulation_steps", steps)


CHANGES = {
    "grows a little": lambda trainer: trainer.train_dataset.extend(p.TEXT[50:52]),
    "doubles": lambda trainer: trainer.train_dataset.extend(trainer.train_dataset),
    "shrinks": lambda trainer: trainer.train_dataset.__delitem__(slice(-12, None)),
    "more accumulation": accumulating(3),
    "less accumulation": accumulating(1),
}


def changed(kind, name, event="on_epoch_end", rows=36, **options):
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": -1}
    trainer = p.build(kind, data=p.TEXT[:rows], num_train_epochs=2, **sizes | options)
    change = {event: lambda *_, **__: (CHANGES[name](trainer), None)[1]}
    trainer.add_callback(type("Changing", (tf.TrainerCallback,), change))
    return p.run(trainer)


def _beside_stock(name, event, rows=36):
    options = {"lr_scheduler_type": "linear", "max_grad_norm": 0}
    stock, ours = (
        changed(kind, name, event, rows, **options) for kind in (tf.Trainer, SortishTrainer)
    )
    p.assert_same(ours, stock)
    assert ours.trainer.state.global_step == stock.trainer.state.global_step


@pytest.mark.parametrize(
    ("name", "event"),
    [*((name, "on_epoch_end") for name in CHANGES), ("less accumulation", "on_step_end")],
)
def test_a_change_gives_the_stock_weights(name, event):
    _beside_stock(name, event)


@pytest.mark.parametrize("name", ["doubles", "more accumulation"])
def test_a_change_on_two_ranks(name):
    on_ranks(2, _beside_stock, name, "on_epoch_end", 48)


def test_under_a_budget_every_new_row_is_trained_on():
    steps = [
        changed(SortishTrainer, name, max_tokens_per_batch=100).trainer.state.global_step
        for name in ("grows a little", "doubles")
    ]
    assert steps[1] > 1.3 * steps[0]


def _resumed_with_own_sampler(folder, seed, stop):
    class Sampling(m.RecordingTrainer):
        def _get_train_sampler(self, train_dataset=None):
            generator = None if seed is None else torch.Generator().manual_seed(seed)
            order = RandomSampler(self.train_dataset, generator=generator)
            methods = {"__iter__": lambda _: iter(order), "__len__": lambda _: len(order)}
            return type("Own", (), methods)()

    options = {**p.SGD, "max_steps": 9, "per_device_train_batch_size": 8 // int(folder.name)}
    train = partial(
        m.train,
        folder,
        m.text_rows(m.uneven(24)),
        options,
        kind=Sampling,
        model=partial(m.gpt2, 0.2),
    )
    whole, _, rest = train(), train(stop=stop), train(resume=True)
    assert rest["seen"] == whole["seen"][stop:] and (rest["weights"] == whole["weights"]).all()


@pytest.mark.parametrize(
    ("seed", "stop", "ranks"), [(None, 4, 1), (1, 7, 1), (1, 3, 1), (1, 5, 2), (None, 8, 2)]
)
def test_an_own_sampler_resumes_bit_for_bit_in_any_epoch(seed, stop, ranks, tmp_path):
    on_ranks(ranks, _resumed_with_own_sampler, tmp_path / str(ranks), seed, stop)


def test_grpo_resumes_with_the_prompts_that_are_due(tmp_path):
    pytest.importorskip("trl")
    from hf_samplers.trl import GRPOConfig, GRPOTrainer

    data, runs = Dataset.from_dict({"prompt": [f"w{n}" for n in range(3, 15)]}), []
    for checkpoint in (None, str(tmp_path / "checkpoint-4")):
        runs.append([])

        def reward(prompts, completions, **_):
            runs[-1].append((prompts, completions))
            return list(map(float, map(len, completions)))

        options = {"num_generations": 2, "max_completion_length": 3, "bf16": False, "max_steps": 7}
        args = m.arguments(tmp_path, GRPOConfig, save_strategy="steps", save_steps=4, **options)
        trainer = GRPOTrainer(m.llama(), reward, args, data, processing_class=m.tokenizer())
        trainer.train(checkpoint)
    assert runs[1] == runs[0][4:]


def _gathering_objects(joins):
    data = p.CLASSES[:19]
    options = {"eval_use_gather_object": True, "eval_do_concat_batches": joins}
    args = m.arguments(tempfile.mkdtemp(), per_device_eval_batch_size=4, **options)
    labels = SortishTrainer(m.bert(), args, m.collate).predict(data).label_ids
    assert np.hstack(labels).tolist() == [row["labels"] for row in data]


@pytest.mark.parametrize("joins", [True, False])
def test_gathering_objects_loses_no_row(joins):
    on_ranks(2, _gathering_objects, joins)
