"""Settings, trainers and losses that several tests of the trainer use."""

from functools import partial

import transformers as tf
from torch.nn.functional import cross_entropy

from . import models as m

DATA = m.text_rows(m.uneven(60))
ALL = list(range(60))
DROPOUT = partial(m.gpt2, 0.2)
SGD = {"optim": "sgd", "learning_rate": 0.3}


class Stock(m.Recording, tf.Trainer):
    pass


ZERO = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True} | dict.fromkeys(
    ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)


def token_loss(logits, labels, **options):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


STOCK_SCALING = {"batching_strategy": "random", "loss_unit": "none"}
