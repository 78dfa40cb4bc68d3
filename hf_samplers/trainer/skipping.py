"""Skip the padding in a trainer's models, for the time of a run or of an evaluation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from inspect import isfunction
from itertools import count
from typing import Any

from accelerate.utils import DistributedType, is_compiled_module
from torch import nn
from transformers import Trainer

from ..base.overrides import overriding
from ..base.ranks import Ranks
from ..base.snapshot import library_of
from ..padding.calls import given_names
from ..padding.comparison import OutputComparison
from ..padding.dispatch import Dispatcher
from ..padding.history import History
from ..padding.host import HostCopies
from ..padding.introspection import backbones_of, is_sharded
from ..padding.reasons import Reason
from ..padding.skipper import skippers_on
from ..padding.state import Notes, SkipOptions
from ..padding.watch import Watch
from .dry_runs import has_custom_loss, trainer_dry_run
from .fields import option
from .hooks import overrides
from .record import tell

_SECOND_MODELS = ("ref_model", "teacher_model")  # TRL's, which get the same rows
_LOSS_LIBRARIES = {"trl", "sentence_transformers"}


def why_padded(trainer: Trainer) -> Reason | None:
    """The setting that keeps the padding, if any. Raises if a layout was asked for all the same."""
    args, asked = trainer.args, option(trainer.args, "skip_padding")
    is_xla = trainer.accelerator.distributed_type == DistributedType.XLA
    causes = {
        Reason.TURNED_OFF: asked == "off",
        Reason.MAX_SHAPES: option(args, "max_shapes"),
        Reason.DATA_PARALLEL: args.n_gpu > 1,
        Reason.SPLIT_ROWS: trainer.get_cp_size() * trainer.get_sp_size() > 1,
        Reason.XLA: is_xla and asked == "auto",
        Reason.NO_BACKBONE: not backbones_of(trainer.model),
    }
    reason = next((reason for reason, applies in causes.items() if applies), None)
    if reason and asked not in ("auto", "off"):
        raise ValueError(f"skip_padding={asked!r} can't be used. {reason.explain()}")
    return reason


def has_library_loss(trainer: Trainer) -> bool:
    """Whether TRL or sentence-transformers computes the loss, with no code of the user's.

    Their passes without gradients are read at the same positions as those that are watched.
    """
    libraries = {
        library_of(kind)
        for kind in type(trainer).__mro__
        if any(isfunction(value) for name, value in vars(kind).items() if name != "__init__")
    }
    losses = getattr(trainer, "loss", None)
    for loss in losses.values() if isinstance(losses, Mapping) else filter(None, [losses]):
        libraries.add(library_of(type(loss)))
    others = libraries - _LOSS_LIBRARIES - {"hf_samplers", "transformers"}
    return bool(libraries & _LOSS_LIBRARIES) and not others and trainer.compute_loss_func is None


def needs_tape(trainer: Trainer) -> bool:
    """Whether the user's code gets the outputs of a training step, where a tape can follow it.

    A compiler hides that code, and sharded weights are gone by the time a tape is played.
    """
    is_custom = has_custom_loss(trainer) or overrides(trainer, "training_step")
    model = trainer.model_wrapped
    is_hidden = is_sharded(model) or is_compiled_module(model)
    return is_custom and not is_hidden and not has_library_loss(trainer)


def _has_own_prediction_step(trainer: Trainer) -> bool:
    return library_of(type(trainer).prediction_step) != "transformers"


@dataclass(frozen=True)
class _Evaluation:
    history: History
    numbers: Iterator[int]  # of its batches
    host_batch: Callable[[], Any]
    is_custom: bool


class Skipping:
    """Keeps a dispatcher on the models from their first use until `close`."""

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None = None) -> None:
        self.history = History()
        self.history.merge([saved] if saved else [])
        self._trainer = trainer
        self._dispatcher: Dispatcher | None = None
        self._evaluation_notes = Notes()
        self._exits = ExitStack()

    def dispatcher(self, model: nn.Module, must_skip: bool = False) -> Dispatcher:
        """Call it on every rank, with the model as Trainer has prepared it."""
        if self._dispatcher is not None:
            return self._dispatcher
        trainer, args, reason = self._trainer, self._trainer.args, why_padded(self._trainer)
        others = (getattr(trainer, name, None) for name in _SECOND_MODELS)
        models = [model, *(other for other in others if isinstance(other, nn.Module))]
        for skipper in {skipper for own in models for skipper in skippers_on(own)}:
            skipper.pause()
            self._exits.callback(skipper.resume)
        names = "skip_padding", "share_prefixes", "padding_group_cost"
        options = SkipOptions(*(option(args, name) for name in names), must_skip)  # type: ignore[call-arg]
        self._dispatcher = dispatcher = Dispatcher([] if reason else models, options)
        dispatcher.state.history = self.history
        if reason:
            dispatcher.state.notes.add(f"off. {reason.explain()}")
        dispatcher.attach(self)
        self._exits.callback(dispatcher.detach)
        return dispatcher

    def close(self) -> None:
        self._exits.close()
        self._dispatcher = None

    @contextmanager
    def evaluating(self, host_batch: Callable[[], Any]) -> Iterator[None]:
        """An evaluation has a history of its own, so that it changes nothing about the training."""
        trainer = self._trainer
        # What has failed in training fails here too, but the weights have changed since it passed.
        history = History(refused=dict(self.history.refused))
        is_custom = has_custom_loss(trainer) or _has_own_prediction_step(trainer)
        evaluation = _Evaluation(
            history, count(), host_batch, is_custom and not has_library_loss(trainer)
        )
        predict = partial(self._predict, trainer.prediction_step, evaluation)
        try:
            with overriding(trainer, prediction_step=predict):
                yield
        finally:
            if not trainer.is_in_train:
                self.close()

    def _predict(
        self,
        step: Callable[..., Any],
        evaluation: _Evaluation,
        model: nn.Module,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        trainer, dispatcher = self._trainer, self.dispatcher(model)
        state, notes = dispatcher.state, self._evaluation_notes
        if not dispatcher.backbones:
            return step(model, inputs, *args, **kwargs)
        own = {
            "history": evaluation.history,
            # The weights stand still, so the checks are repeated only at batches 16, 512 and so on.
            "period": next(evaluation.numbers).bit_length() // 5,
            "notes": notes,
            "host": HostCopies(evaluation.host_batch(), inputs),
            "watch": Watch(),
            "layouts": {},
            "last_error": None,
            "is_observing": False,
            "allows_unwatched": False,
        }
        key = f"prediction_step {given_names(inputs) if isinstance(inputs, Mapping) else ''}"
        dry = partial(trainer_dry_run, trainer, model)
        comparison = OutputComparison(state, key, Ranks.world(), dry, evaluation.is_custom)
        # Each run gets its own dict, since a step may take the labels out of it.
        run = partial(_on_a_copy, step, model, inputs, args, kwargs)
        with overriding(state, **own, in_evaluation=True), overriding(dispatcher, is_active=True):
            result = comparison.run(run, run, trainer.args.device, inputs)
            if state.history.refusal(key):
                state.note_padded(Reason.NO_GRADIENT)
        for line in notes.take_new():
            tell(trainer, f"skip_padding in evaluation: {line}")
        return result


def _on_a_copy(
    step: Callable[..., Any], model: nn.Module, inputs: Any, args: tuple, kwargs: dict
) -> Any:
    return step(model, copy(inputs), *args, **kwargs)
