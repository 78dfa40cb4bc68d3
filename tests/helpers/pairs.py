"""The stock trainer and ours, side by side on the same code."""

import tempfile
from dataclasses import dataclass

import numpy as np
import torch
import transformers as tf

from hf_samplers import SortishTrainerMixin

from . import models as m

SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_steps": 5}
LENGTHS = np.clip(np.random.RandomState(0).lognormal(2.7, 0.8, 96), 3, 60).astype(int)
IDS = m.tokens(LENGTHS)
TEXT = [{"input_ids": ids, "labels": ids} for ids in IDS]
CLASSES = [{"input_ids": ids, "labels": ids[0] % 3} for ids in IDS]


def on_the_left(rows):
    flipped = m.collate([{k: np.flip(v).copy() for k, v in row.items()} for row in rows])
    return {name: own.flip(1) if own.ndim > 1 else own for name, own in flipped.items()}


def with_mixin(kind):
    return type("Ours", (SortishTrainerMixin, kind), {})


def with_loss(loss):
    """A trainer whose loss is `loss(trainer, model, inputs)`."""

    class Own(tf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(self, model, inputs)

    return Own if loss else tf.Trainer


class BySteps(tf.TrainerCallback):
    """The positions that reach some layers in each step."""

    def __init__(self, *layers, **options):
        self.seen, self.steps = m.count_positions(*layers, **options), []

    def on_step_end(self, *_, **__):
        self.steps.append(sum(self.seen))
        self.seen.clear()


@dataclass
class Run:
    trainer: tf.Trainer
    update: np.ndarray
    positions: np.ndarray


def weights(model):
    whole = (getattr(one, "full_tensor", one.cpu)() for one in model.parameters())
    return torch.cat([one.detach().flatten() for one in whole]).numpy()


def run(trainer, layer=m.first_linear, resume=None):
    counter = BySteps(layer(trainer.model))
    trainer.add_callback(counter)
    trainer.remove_callback(tf.PrinterCallback)
    before = weights(trainer.model)
    trainer.train(resume)
    return Run(trainer, weights(trainer.model) - before, np.array(counter.steps))


def build(kind, model=m.llama, data=TEXT, collator=m.collate, others=dict, folder=None, **options):
    options = {**SGD, "remove_unused_columns": False, **options}
    args = m.arguments(folder or tempfile.mkdtemp(), **options)
    return kind(model(), args, collator, data, **others())


def assert_same(ours, stock, tolerance=1e-3):
    assert np.linalg.norm(stock.update) > 1e-5
    assert np.linalg.norm(ours.update - stock.update) < tolerance * np.linalg.norm(stock.update)


def shares(*args, kind=tf.Trainer, loss=None, layer=m.first_linear, **options):
    """Asserts the stock weights. Returns our positions ÷ the stock ones, for each step."""
    kind = with_loss(loss) if loss else kind
    stock, ours = (run(build(own, *args, **options), layer) for own in (kind, with_mixin(kind)))
    assert_same(ours, stock)
    return ours.positions / np.maximum(stock.positions, 1)


def skips(share):
    """From the second step on."""
    return share[1:].max() < 0.75
