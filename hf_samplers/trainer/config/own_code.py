"""Which parts of a trainer are the user's own code."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import Trainer

from ...base.kinds import is_plain_table
from ...base.trusted import TESTED_LOSSES, is_own, own_code_in

# Trainer's methods that no loss calls, and that get no output of the model.
_ASIDE = re.compile(
    r"__|^_?(create|get_decay|get_optimizer|save|load|push|init_|log$|maybe_log|evaluat|predict$)"
    r"|^train$|loader|sampler|^get_batch_samples$|signature_columns|^_prepare_dataset$"
)
_EVALUATING = "prediction_step"


def has_own_loss(trainer: Trainer, evaluating: bool = False) -> bool:
    """Whether computing the loss of a batch may run code of the user's, other than a hook."""
    other = "training_step" if evaluating else _EVALUATING
    classes = type(trainer).__mro__
    theirs = {name for kind in classes if not is_own(kind) for name in vars(kind)} - {other}
    members = (pair for owner in (trainer, *classes) for pair in vars(owner).items())
    methods = [own for name, own in members if name in theirs and not _ASIDE.search(name)]
    functions = [getattr(one, "__func__", one) for one in methods if callable(one)]
    held = [getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")]
    losses: Any = getattr(trainer, "loss", None)  # of sentence-transformers
    held += losses.values() if isinstance(losses, Mapping) else [losses]
    return (
        trainer.compute_loss_func is not None
        or any(map(is_own, [getattr(trainer, "label_smoother", None), *functions]))
        or any(own_code_in(one.modules()) is not None for one in held if isinstance(one, nn.Module))
    )


def loss_name(trainer: Trainer) -> str:
    kind = next(kind for kind in type(trainer).__mro__ if "compute_loss" in vars(kind))
    return f"{kind.__module__}.{kind.__qualname__}.compute_loss"


def has_tested_loss(trainer: Trainer, evaluating: bool = False) -> bool:
    return loss_name(trainer) in TESTED_LOSSES and not has_own_loss(trainer, evaluating)


def has_own_step(trainer: Trainer) -> bool:
    owners = (trainer, *type(trainer).__mro__)
    return any(is_own(vars(owner).get("training_step")) for owner in owners)


def has_own_rows(trainer: Trainer) -> bool:
    """Whether fetching and collating rows runs code of the user's."""
    data = trainer.train_dataset
    return is_own(trainer.data_collator) or not (is_plain_table(data) or type(data) is list)
