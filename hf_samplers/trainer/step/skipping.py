"""Skip the padding in a trainer's models, for the time of a run or of an evaluation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from accelerate.utils import DistributedType
from torch import nn
from transformers import Trainer

from ...base.overrides import overriding
from ...padding.host import HostCopies
from ...padding.intercept.dispatch import Dispatcher
from ...padding.intercept.skipper import skippers_on
from ...padding.introspection import backbones_of
from ...padding.outputs.lazy import plain
from ...padding.outputs.origins import settle
from ...padding.reasons import Reason, Unsupported
from ...padding.run.history import History
from ...padding.run.notes import Notes
from ...padding.run.skip_state import SkipOptions
from ..config.fields import option
from ..config.own_code import has_tested_loss
from ..logs.record import tell
from ..logs.savings import config_name

_SECOND_MODELS = ("ref_model", "teacher_model")  # TRL's, which get the same rows
_LEAST_HORIZON = 16  # batches that an evaluation of unknown length is taken to have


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
        raise ValueError(f"skip_padding={asked!r} can't be used. {Unsupported(reason)}")
    return reason


class Skipping:
    """Keeps a dispatcher on the models from their first use until `close`."""

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None = None) -> None:
        self.history = History()
        self.history.merge([saved] if saved else [])
        self.history.credit = (saved or {}).get("credit", 0)
        self._trainer = trainer
        self._dispatcher: Dispatcher | None = None
        # Evaluations have a history of their own, so that they change nothing about the training.
        self._evaluated: tuple[nn.Module | None, History, dict] = None, History(), {}
        self._left: int | None = None  # batches of the evaluation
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
        state = dispatcher.state
        state.history, state.purpose = self.history, "training"
        state.notes.where = self._evaluation_notes.where = config_name(args)
        state.is_own_loop, state.observes = False, not must_skip
        if reason:
            state.notes.miss("off", "off.", Unsupported(reason), is_layout=True)
        dispatcher.attach(self)
        self._exits.callback(dispatcher.detach)
        return dispatcher

    def close(self) -> None:
        self._exits.close()
        self._dispatcher = None

    @contextmanager
    def evaluating(self, host_batch: Callable[[], Any], batches: int | None) -> Iterator[None]:
        trainer, reduce = self._trainer, self._trainer.preprocess_logits_for_metrics
        self._left, self._is_tested = batches, has_tested_loss(trainer, evaluating=True)
        methods = {
            "prediction_step": partial(self._predict, trainer.prediction_step, host_batch),
            "preprocess_logits_for_metrics": reduce and (lambda *given: plain(reduce(*given))),
        }
        try:
            with overriding(trainer, **methods):
                yield
            settle()
        finally:
            if not trainer.is_in_train:
                self.close()

    def _predict(
        self,
        step: Callable[..., Any],
        host_batch: Callable[[], Any],
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        purpose = "evaluation" if prediction_loss_only else "prediction"
        is_tested, host = self._is_tested and prediction_loss_only, HostCopies(host_batch(), inputs)
        with self._without_training(model, purpose, is_tested, host):
            result = step(model, inputs, prediction_loss_only, *args, **kwargs)
            if self._trainer.preprocess_logits_for_metrics is None:
                result = plain(result)
                settle()
        self._left = self._left and self._left - 1
        return result

    def score(
        self, compute: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        """For the reference scores that DPO and KTO compute before they train."""
        if self._dispatcher is not None and self._dispatcher.is_active:
            return compute(model, *args, **kwargs)
        is_tested = has_tested_loss(self._trainer)
        with self._without_training(self._trainer.model, "reference", is_tested, HostCopies()):
            return plain(compute(model, *args, **kwargs))

    @contextmanager
    def _without_training(
        self, model: nn.Module, purpose: str, is_tested: bool, host: HostCopies
    ) -> Iterator[None]:
        trainer, dispatcher = self._trainer, self.dispatcher(model)
        state, notes = dispatcher.state, self._evaluation_notes
        if self._evaluated[0] is not trainer.model:
            self._evaluated = trainer.model, History(), {}
        self._evaluated[1].refused |= self.history.refused
        own = {
            "history": self._evaluated[1],
            "sightings": self._evaluated[2],
            "period": trainer.state.global_step.bit_length(),
            "horizon": _LEAST_HORIZON if self._left is None else max(self._left, 1),
            "purpose": purpose,
            "has_tested_loss": is_tested,
            "observes": True,
            "checks_any_batch": False,
            "notes": notes,
            "host": host,
            "layouts": {},
            "last_error": None,
        }
        with overriding(state, **own), overriding(dispatcher, is_active=True):
            settle()  # the last batch's logits may have been read since its step
            state.commit()
            yield
            state.commit()
        notes.withdraw(Reason.NOT_WORTH_IT.name)
        for line in notes.take_new():
            tell(trainer, f"skip_padding in evaluation: {line}")
