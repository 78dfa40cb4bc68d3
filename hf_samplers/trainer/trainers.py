"""The trainers. Their mixin forwards Trainer's hooks to objects that do the work."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import release_memory
from datasets import Dataset
from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import TrainOutput, has_length

from ..base.rng import GlobalGenerators
from ..data.loader import StepLoader
from ..data.world import check_launch
from ..lengths.rows import RowLength
from ..padding.run.history import History
from ..planning.settings import Settings
from .checkpoints import own_loader
from .checkpoints.run_state import RunState
from .checkpoints.saved_run import SavedRun
from .checkpoints.saving import CheckpointAtStepEnd, saving, saving_generators
from .config.fields import option
from .config.options import chooses_rows, finds_budget, strategy_of
from .config.private_api import check_hooks
from .evaluation.evaluator import Evaluator
from .loading import loader_support
from .loading.budget_search import find_budget
from .loading.generation_cost import Generation
from .loading.loader_factory import LoaderFactory, world_of
from .logs.meter import Meter
from .logs.record import announce, correct_model_card, tell
from .logs.trl_logs import BatchCounts
from .step.feed import StepFeed
from .step.lookahead import ROOM
from .step.memory import MemoryGuard, can_lower
from .step.skipping import Skipping, why_padded
from .step.step_runner import StepRunner
from .weighing.loss_rules import LossRules

_Base = Trainer if TYPE_CHECKING else object


class SortishTrainerMixin(_Base):  # type: ignore[misc, valid-type]
    """Makes any `Trainer` subclass skip padding, with our batches, loss weights and resume.

    Name it first among the bases.

    Args:
        length_function (function, *optional*): From a row to its length, for data where no column
            holds that. All other arguments go to the parent.
    """

    def __init__(self, *args: Any, length_function: RowLength | None = None, **kwargs: Any) -> None:
        check_hooks()
        self._loaders = LoaderFactory(self, self._without_unused_columns, length_function)
        self._batch_counts, self._memory_guard = BatchCounts(self), MemoryGuard()
        self._saved, self._room = SavedRun(), 0
        self._rules: LossRules | None = None
        self._skipping = Skipping(self)
        self._meter, self._has_told_of_means = Meter(), False
        self._steps: StepRunner | None = None
        self._feed: StepFeed | None = None  # None while the batches are someone else's
        self._epoch_start: GlobalGenerators | None = None  # for those
        self._before_loading: Any = None  # what train() has left for its own first loader to do
        try:
            super().__init__(*args, **kwargs)
        finally:
            self._skipping.close()  # TRL may have computed its reference scores
        if (original := self.pop_callback(JITCheckpointCallback)) is not None:
            self.add_callback(CheckpointAtStepEnd(original, self._save_now))

    # Loaders

    def _without_unused_columns(self, dataset: Any, collator: Any, purpose: str) -> tuple[Any, Any]:
        if isinstance(dataset, Dataset):
            return self._remove_unused_columns(dataset, description=purpose), collator
        return dataset, self._get_collator_with_removed_columns(collator, purpose)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        # Only train()'s own call comes from all ranks. One rank may ask alone at other times.
        starting = is_training and self._take_start(dataset)
        args, world = self._loaders.args, world_of(self)
        if self._needs_stock_loader(dataset, is_training):
            arguments = (batch_size, sampler_fn, is_training, dataloader_key)
            return super()._get_dataloader(dataset, description, *arguments)
        if not is_training:
            predicts, lowered = dataloader_key is None, self._memory_guard.has_lowered
            generation = Generation.of(self, getattr(self, "_gen_kwargs", {}), predicts)
            return self._loaders.for_evaluation(dataset, dataloader_key, lowered, generation)
        seed = torch.initial_seed() % 2**62 if args.data_seed is None else args.data_seed
        if not starting:
            return self._loaders.for_training(dataset, batch_size, seed)
        if self._memory_guard.has_lowered:
            batch_size = self._train_batch_size = self.args.train_batch_size
        seed = world.gather(seed)[0]
        self._build_loader = lambda: self._loaders.for_training(
            dataset, self._train_batch_size, seed
        )
        build = partial(self._loaders.for_training, dataset, batch_size, seed)
        return world.agree(build, lambda loader: loader.facts())

    def _needs_stock_loader(self, dataset: Any, is_training: bool) -> bool:
        """Raises if it does, though an option asks for batches of ours."""
        args = self._loaders.args
        is_asked = chooses_rows(args) or (
            not is_training and option(args, "eval_max_tokens_per_batch")
        )
        reason = loader_support.why_not_ours(self, is_training)
        if reason and is_asked:
            raise ValueError(reason)
        stock_resumes = is_training and self._saved.needs_stock_loader(dataset)
        is_stock = stock_resumes or loader_support.only_stock_can(self, dataset, is_training)
        return bool(reason) or (is_stock and not is_asked)

    def _take_start(self, dataset: Any) -> bool:
        """Runs here because `hyperparameter_search` changes the arguments after `train` starts."""
        pending, self._before_loading = self._before_loading, None
        if pending is not None:
            pending()
            self._memory_guard.adopt(self.args, self._saved.run)
            if finds_budget(self.args):
                self.args.max_tokens_per_batch = self._largest_budget(dataset)
                tell(
                    self, f"max_tokens_per_batch={self.args.max_tokens_per_batch:g} fits in memory."
                )
            if option(self.args, "max_tokens_per_pass") == "auto":
                self._room = History(**self._saved.run.get("checks", {})).highest(ROOM)
                self._room = self._room or int(self._largest_budget(dataset))
                tell(self, f"max_tokens_per_pass={self._room} fits in memory.")
            loader_support.derive_accumulation(self, world_of(self).size)
            loader_support.check_evaluation_sets(self, world_of(self))
        return pending is not None

    def _largest_budget(self, dataset: Any) -> float:
        rows = world_of(self).agree(partial(self._loaders.for_search, dataset), lambda _: {})
        return find_budget(self, rows)

    # Training

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        check_launch(self.accelerator)
        self._saved = SavedRun.chosen(resume_from_checkpoint, self.args)
        self._loaders.inherit(self._saved)
        trial, size = kwargs.get("trial", next(iter(args), None)), self.args.train_batch_size
        self._before_loading = partial(
            loader_support.warn_if_search_is_idle, self.args, trial, size
        )
        try:
            output = super().train(self._saved.path, *args, **kwargs)
            if self._steps is not None:
                self._steps.log.at_end()
            if isinstance(output, TrainOutput):
                return output._replace(training_loss=self._meter.mean_loss(output.training_loss))
            return output
        finally:
            self.is_in_train, self._before_loading, self._saved = False, None, SavedRun()
            self._end_run()

    def _end_run(self) -> None:
        self.pop_callback(StepFeed)
        self.pop_callback(Meter)
        self._skipping.close()
        self._steps = None

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        self._end_run()  # Trainer starts over after running out of memory
        why_padded(self)  # raises now for a layout that can't be used
        self._rules = LossRules(self, world_of(self), self._saved.run)
        self._skipping = Skipping(self, self._saved.run.get("checks"))
        self._skipping.history.record(ROOM, self._room)
        self._meter = Meter()
        self._feed = self._before_loading = self._epoch_start = None
        if not isinstance(dataloader, StepLoader):
            loader_support.check_foreign_loader(self, self._loaders.args, dataloader)
            self._saved.check_same_batches(args)
            return super().set_initial_training_values(args, dataloader)
        run, logs = RunState(args, dataloader), (self._meter, self._batch_counts)
        may_balance = strategy_of(self._loaders.args) is None
        self._feed = StepFeed(self, run, self._rules, logs, may_balance)
        values = super().set_initial_training_values(args, dataloader)
        return run.start(self._saved, values, may_shrink=can_lower(args))

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        start: tuple[int, int] = super()._init_training_state(max_steps, *args, **kwargs)
        self._saved.take_out_of(self.state)
        self.callback_handler.callbacks.insert(0, self._meter)
        if self._feed is None:
            return start
        # This run's settings win over those that the checkpoint brought along.
        self.state.compute_steps(self.args, max_steps)
        self.state.train_batch_size = self._train_batch_size
        self.callback_handler.callbacks.insert(0, self._feed)
        return self._feed.run.position.epoch, 0  # the loader is in place, so Trainer skips nothing

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        loader_support.let_model_be_wrapped(self)
        loader_support.compile_each_shape(self)
        if self._feed is None:
            return super()._prepare_for_training(max_steps, *args, **kwargs)
        run, given = self._feed.run, self.lr_scheduler
        prepared = super()._prepare_for_training(run.scheduler_steps, *args, **kwargs)
        self._feed.plan()
        run.pace(self.lr_scheduler, self.lr_scheduler is not given, self.state)
        self._saved.restore_collator(self)
        # A callback that takes a batch to look at must not move the run's position.
        self.callback_handler.train_dataloader = run.loader.detached()
        announce(self, run.loader)
        return prepared

    def _run_epoch(self, **kwargs: Any) -> None:
        """Present what is left of the epoch to Trainer as if it were a whole one."""
        feed = self._feed
        if self._steps is None:
            must_skip = feed is not None and _counts_real_tokens(feed.run.loader.settings)
            dispatcher = self._skipping.dispatcher(kwargs["model"], must_skip)
            self._steps = StepRunner(self, dispatcher, feed, self._meter)
        if feed is None:
            self._epoch_start = own_loader.begin_epoch(self, self._saved.folder, kwargs)
            with self._steps.running():
                super()._run_epoch(**kwargs)
            return
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return
        feed.run.begin_epoch(kwargs["epoch"])
        feed.follow_changes(self._build_loader, kwargs)
        while rest := feed.rest_of_epoch(self.state):
            try:
                with self._steps.running():
                    super()._run_epoch(**{**kwargs, **rest})
                return
            except RuntimeError as error:
                self._memory_guard.lower(self.args, feed, error)
            # Outside the handler, the failed pass's tensors are no longer held by its traceback.
            kwargs["model"].zero_grad()
            release_memory()
            self._tr_loss -= feed.weighter.loss_so_far
            self._train_batch_size = self.state.train_batch_size = self.args.train_batch_size
            feed.go_on_with(self.get_train_dataloader())
            kwargs["resume_from_checkpoint"] = None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.update(self._meter.for_log(logs))
        self._batch_counts.weigh()
        super().log(logs, *args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        budget = option(self._loaders.args, "max_tokens_per_batch")
        card = Path(self.args.output_dir, "README.md")
        if isinstance(budget, int | float) and self.is_world_process_zero() and card.exists():
            correct_model_card(card, self.args, budget, self._meter.rows_per_step)

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        check_launch(self.accelerator)
        arguments = (description, prediction_loss_only, ignore_keys, metric_key_prefix)
        loop = partial(super().evaluation_loop, dataloader, *arguments)
        batches = len(dataloader) if has_length(dataloader) else None
        if not isinstance(dataloader, StepLoader):
            with self._skipping.evaluating(lambda: None, batches):
                return loop()
        if self._rules is None or not (self.is_in_train or self._rules.still_hold()):
            self._rules = LossRules(self, world_of(self), {})
        find_rule = partial(self._rules.find_for_evaluation, dataloader)
        world_of(self).agree(lambda: dataloader, lambda loader: loader.facts())
        with self._skipping.evaluating(lambda: dataloader.batch.inputs, batches):
            while True:
                evaluator = Evaluator(self, dataloader, find_rule, self._batch_counts)
                try:
                    output = evaluator.run(loop, description == "Prediction", metric_key_prefix)
                    break
                except RuntimeError as error:
                    self._memory_guard.lower_evaluation(self.args, dataloader, error)
        if evaluator.difference and not self._has_told_of_means:
            self._has_told_of_means = True
            tell(self, evaluator.difference)
        return output

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """The parent's, if it is one of TRL's DPO and KTO trainers."""
        return self._skipping.score(super().compute_ref_log_probs, *args, **kwargs)

    # Checkpoints

    def _saving(self, parent: str) -> Any:
        notes = self._memory_guard.notes(self.args)
        notes["loss_rule"] = self._rules and self._rules.to_dict()
        # A step that isn't finished will run again, from the checks that it began with.
        unfinished = self._steps and self._steps.history_before
        notes["checks"] = unfinished or self._skipping.history.to_dict()
        folder = Path(parent, f"checkpoint-{self.state.global_step}")
        return saving(self, folder, self._feed and self._feed.run, notes)

    def _save_now(self) -> None:
        self._save_checkpoint(self.model_wrapped, trial=None)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with self._saving(self._get_output_dir(trial)):
            super()._save_checkpoint(model, trial)

    def _tune_save_checkpoint(self, checkpoint_dir: str) -> None:
        with self._saving(checkpoint_dir):
            super()._tune_save_checkpoint(checkpoint_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        earlier = self._feed and self._feed.generators
        with saving_generators(self, Path(output_dir), earlier, self._epoch_start):
            super()._save_rng_state(output_dir)


def _counts_real_tokens(settings: Settings) -> bool:
    """Then a batch may not fit in memory with its padding."""
    return settings.cost == "sum" and not settings.stock_steps


class SortishTrainer(SortishTrainerMixin, Trainer):
    """`Trainer` without the padding, with exact gradients and exact resume.

    It takes `Trainer`'s arguments, and the `length_function` of `SortishTrainerMixin`.
    """


class SortishSeq2SeqTrainer(SortishTrainerMixin, Seq2SeqTrainer):
    """`Seq2SeqTrainer` without the padding of sources and targets.

    It takes `Seq2SeqTrainer`'s arguments, and the `length_function` of `SortishTrainerMixin`.
    """
