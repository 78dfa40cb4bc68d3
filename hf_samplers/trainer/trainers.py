"""The trainers."""

from typing import Any

from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from ..lengths.sources import check_one_split, is_stream
from . import checkpoints
from .arguments import accumulation_for, option
from .callbacks import CheckpointAtStepEnd, StepTracker
from .memory import MemoryMixin
from .meter import Meter
from .setups import check_training
from .trl_logs import BatchCounts


class SortishTrainerMixin(MemoryMixin):
    """Gives any `Trainer` subclass our batches, loss weights, evaluation and resume.

    Name it first among the bases. The constructor takes one more keyword, `length_function`:
    a function from a row to its length, for data where no column holds it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._meter, self._batch_counts = Meter(), BatchCounts()
        super().__init__(*args, **kwargs)
        if (original := self.pop_callback(JITCheckpointCallback)) is not None:
            self.add_callback(CheckpointAtStepEnd(original))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        check_training(self)
        check_one_split(self.train_dataset)
        if is_stream(self.train_dataset) and self.args.max_steps <= 0:
            raise ValueError("A stream's number of steps is unknown, so set max_steps.")
        self._checkpoint, self._meter = None, Meter()
        if self.model_init is not None:
            self._unit = None  # the new model may have another head
        if resume_from_checkpoint:
            self._checkpoint = checkpoints.choose(resume_from_checkpoint, self.args.output_dir)
        if option(self.args, "tokens_per_step") is not None:
            self._set_accumulation(accumulation_for(self.args, self._group.size))
        self._adopt_lowered_sizes()
        if self.args.eval_strategy != "no":
            self._group.agree(self._check_eval_sets, lambda _: {})
        self.pop_callback(StepTracker)
        self.callback_handler.callbacks.insert(0, StepTracker(self))
        self._starting = True
        try:
            return super().train(self._checkpoint and str(self._checkpoint), *args, **kwargs)
        finally:
            self.is_in_train = self._starting = False

    def _set_accumulation(self, steps: int) -> None:
        self.args.gradient_accumulation_steps = steps
        if self.is_deepspeed_enabled:
            # Its configuration was filled in before the accumulation was known.
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            config["gradient_accumulation_steps"] = steps
            config["train_batch_size"] = self.args.train_batch_size * steps * self.args.world_size

    def _check_eval_sets(self) -> None:
        """A row over the budget should stop the run now, not at its first evaluation."""
        for name in self.eval_dataset if isinstance(self.eval_dataset, dict) else [None]:
            self.get_eval_dataloader(name)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._meter.since_last_log())
        elif "train_loss" in logs:
            logs.update(self._meter.overall())
        self._batch_counts.weigh(self)
        super().log(logs, *args, **kwargs)


class SortishTrainer(SortishTrainerMixin, Trainer):
    """`Trainer` with batches of little padding, exact gradients and exact resume."""


class SortishSeq2SeqTrainer(SortishTrainerMixin, Seq2SeqTrainer):
    """`Seq2SeqTrainer` with batches in which source and target lengths both count."""
