"""The trainers. Their mixin forwards Trainer's hooks to objects that do the work."""

import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import release_memory
from datasets import Dataset
from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from ..lengths.rows import RowLength
from ..loading.loader import StepLoader
from ..messages import logger
from ..samplers.rng import borrowed
from . import checkpoints, setups
from .callbacks import CheckpointAtStepEnd
from .evaluation import Evaluator
from .feed import StepFeed
from .hooks import check_hooks
from .inexact import LossRules
from .loaders import LoaderFactory, world_of
from .loss import LossWeighter
from .memory import MemoryGuard, can_lower
from .run_state import RunState, saved_run
from .trl import BatchCounts

_Base = Trainer if TYPE_CHECKING else object


class SortishTrainerMixin(_Base):  # type: ignore[misc, valid-type]
    """Gives any `Trainer` subclass our batches, loss weights, evaluation and resume.

    Name it first among the bases.

    Args:
        length_function (function, *optional*): From a row to its length, for data where no column
            holds that. All other arguments go to the parent.
    """

    def __init__(self, *args: Any, length_function: RowLength | None = None, **kwargs: Any) -> None:
        check_hooks()
        self._loaders = LoaderFactory(self, self._without_unused_columns, length_function)
        self._loss_rules, self._batch_counts = LossRules(self), BatchCounts(self)
        self._memory_guard = MemoryGuard()
        self._feed: StepFeed | None = None
        self._checkpoint: Path | None = None
        self._starting = False
        super().__init__(*args, **kwargs)
        if (original := self.pop_callback(JITCheckpointCallback)) is not None:
            self.add_callback(CheckpointAtStepEnd(original, self._save_now))

    # Loaders

    def _without_unused_columns(self, dataset: Any, collator: Any, purpose: str) -> tuple[Any, Any]:
        if isinstance(dataset, Dataset):
            return self._remove_unused_columns(dataset, description=purpose), collator
        return dataset, self._get_collator_with_removed_columns(collator, purpose)

    def get_train_dataloader(self) -> Any:
        # Only train()'s own call comes from all ranks. One rank may ask alone at other times.
        if not self._starting:
            return self._loaders.for_training()
        self._starting = False
        return world_of(self).agree(self._loaders.for_training, lambda loader: loader.facts())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        key = eval_dataset if isinstance(eval_dataset, str) else ""
        if key or eval_dataset is None:
            eval_dataset = self.eval_dataset[key] if key else self.eval_dataset
        if eval_dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        budget = self._memory_guard.asked_budget(self.args)
        return self._loaders.for_evaluation(eval_dataset, budget, key)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        budget = self._memory_guard.asked_budget(self.args)
        return self._loaders.for_evaluation(test_dataset, budget, key=None)

    # Training

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        setups.check_training(self, own_sampler=self._overrides("_get_train_sampler"))
        self._checkpoint = checkpoints.choose(resume_from_checkpoint, self.args.output_dir)
        setups.derive_accumulation(self, world_of(self).size)
        self._memory_guard.adopt(self.args, saved_run(self._checkpoint))
        setups.check_evaluation_sets(self, world_of(self))
        self._starting = True
        try:
            return super().train(self._checkpoint and str(self._checkpoint), *args, **kwargs)
        finally:
            self.is_in_train = self._starting = False
            self.pop_callback(StepFeed)

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Trainer, name)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        if not isinstance(dataloader, StepLoader):
            raise TypeError(
                f"get_train_dataloader returned a {type(dataloader).__name__}, whose position is "
                "unknown. Return the loader from super().get_train_dataloader()."
            )
        run = RunState(args, dataloader)
        weighter = LossWeighter(dataloader.world, self._loss_rules.for_batch)
        self._feed = StepFeed(run, weighter, self._batch_counts)
        values = super().set_initial_training_values(args, dataloader)
        return run.start(self._checkpoint, values, may_shrink=can_lower(args))

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(max_steps, *args, **kwargs)
        assert self._feed is not None
        # This run's settings win over those that the checkpoint brought along.
        self.state.compute_steps(self.args, max_steps)
        self.state.train_batch_size = self.args.train_batch_size
        self.callback_handler.callbacks.insert(0, self._feed)
        return self._feed.run.position.epoch, 0  # the loader is in place, so Trainer skips nothing

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        assert self._feed is not None
        run, given = self._feed.run, self.lr_scheduler
        setups.let_model_be_wrapped(self)
        prepared = super()._prepare_for_training(run.scheduler_steps, *args, **kwargs)
        run.pace(self.lr_scheduler, self.lr_scheduler is not given, self.state)
        # A callback that takes a batch to look at must not move the run's position.
        self.callback_handler.train_dataloader = run.loader.detached()
        if self.is_world_process_zero():
            summary = run.loader.summary()
            if summary.line and self.args.log_level not in ("warning", "error", "critical"):
                logger.info(summary.line)
            if summary.warning:
                warnings.warn(summary.warning, stacklevel=2)
        return prepared

    def _run_epoch(self, **kwargs: Any) -> None:
        """Present what is left of the epoch to Trainer as if it were a whole one."""
        assert self._feed is not None
        feed = self._feed
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return
        feed.run.loader.set_epoch(kwargs["epoch"])
        while rest := feed.rest_of_epoch(self.state):
            try:
                with feed.feeding(self):
                    super()._run_epoch(**{**kwargs, **rest})
                return
            except RuntimeError as error:
                self._memory_guard.lower(self.args, feed, error)
            # Outside the handler, the failed pass's tensors are no longer held by its traceback.
            kwargs["model"].zero_grad()
            release_memory()
            self._tr_loss -= feed.weighter.loss_so_far
            feed.go_on_with(self.get_train_dataloader(), self.callback_handler, self.state)
            kwargs["resume_from_checkpoint"] = None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._feed is not None:
            logs.update(self._feed.meter.for_log(logs))
        self._batch_counts.weigh()
        super().log(logs, *args, **kwargs)

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = (description, prediction_loss_only, ignore_keys, metric_key_prefix)
        loop = partial(super().evaluation_loop, dataloader, *arguments)
        if not isinstance(dataloader, StepLoader):
            return loop()
        setups.check_trainer(self)
        world_of(self).agree(lambda: dataloader, lambda loader: loader.facts())
        evaluator = Evaluator(self, dataloader, self._loss_rules.for_batch, self._batch_counts)
        return evaluator.run(loop, description == "Prediction", metric_key_prefix)

    # Checkpoints

    def _save_now(self) -> None:
        self._save_checkpoint(self.model_wrapped, trial=None)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step = self.state.global_step
        if self.args.should_save and self._feed is not None:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{step}")
            checkpoints.open_for_writing(folder)
            self._feed.run.save(folder, step, self._memory_guard.notes(self.args))
        self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        with borrowed(device=self.args.device):
            if self._feed is not None and self._feed.generators is not None:
                self._feed.generators.restore()  # the unfinished step will run again
            super()._save_rng_state(output_dir)
        # These are each rank's last files. Only now may the checkpoint be finished.
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            checkpoints.write_manifest(Path(output_dir))


class SortishTrainer(SortishTrainerMixin, Trainer):
    """`Trainer` with batches of little padding, exact gradients and exact resume.

    It takes `Trainer`'s arguments, and the `length_function` of `SortishTrainerMixin`.
    """


class SortishSeq2SeqTrainer(SortishTrainerMixin, Seq2SeqTrainer):
    """`Seq2SeqTrainer` with batches in which source and target lengths both count.

    It takes `Seq2SeqTrainer`'s arguments, and the `length_function` of `SortishTrainerMixin`.
    """
