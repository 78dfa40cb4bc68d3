"""Our options, as training arguments."""

import inspect
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers import Seq2SeqTrainingArguments, Trainer, TrainingArguments

from ..base.validation import check_bool, check_choice, check_positive
from ..data.job import processes_per_replica
from ..loss.counts import LOSS_UNITS
from ..padding.run.skip_state import LAYOUTS
from ..planning.settings import STRATEGIES
from .config.fields import DEFAULTS, Options, describe_options, is_set
from .config.options import accumulation_for, finds_budget, strategy_of, training_settings


@dataclass
class SortishArgumentsMixin(Options):
    """Adds our options to any `TrainingArguments` class. Name it first among the bases."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A class that only joins its bases would otherwise inherit our __init__, without theirs.
        if not inspect.get_annotations(cls) and "__init__" not in vars(cls):
            dataclass(cls)

    def __post_init__(self) -> None:
        if isinstance(self.length_columns, str):
            self.length_columns = [self.length_columns]
        if isinstance(self.batch_cost, list | tuple) and len(self.batch_cost) == 1:
            self.batch_cost = self.batch_cost[0]  # type: ignore[assignment]
        if isinstance(self.mixture_shares, str):
            self.mixture_shares = json.loads(self.mixture_shares)
        mixes = self.mixture_shares is not None or self.mixture_temperature is not None
        if mixes != (self.mixture_column is not None):
            raise ValueError(
                "A mixture needs mixture_column, and mixture_shares or mixture_temperature."
            )
        check_choice("loss_unit", self.loss_unit, LOSS_UNITS)
        check_bool("share_prefixes", self.share_prefixes)
        check_choice("skip_padding", self.skip_padding, LAYOUTS)
        for name in ("max_tokens_per_batch", "max_tokens_per_pass"):
            if isinstance(getattr(self, name), str):
                with suppress(ValueError):  # the command line gives text
                    setattr(self, name, float(getattr(self, name)))
        if self.max_tokens_per_pass not in (None, 0, "auto"):
            check_positive("max_tokens_per_pass", self.max_tokens_per_pass)
        budgets = ["max_tokens_per_batch"] * (not finds_budget(self))
        for name in (*budgets, "eval_max_tokens_per_batch", "tokens_per_step"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        if self.batching_strategy is not None:
            check_choice("batching_strategy", self.batching_strategy, STRATEGIES)
        training_settings(self)
        super().__post_init__()  # type: ignore[misc]
        self._derive_accumulation()

    def get_process_log_level(self) -> int:
        """Every Trainer asks this as it is built, which shows who has been given these options."""
        from .trainers import SortishTrainerMixin

        frame: Any = inspect.currentframe()
        caller = frame.f_back.f_locals.get("self")
        unused = [name for name in DEFAULTS if is_set(self, name)]
        if unused and isinstance(caller, Trainer) and not isinstance(caller, SortishTrainerMixin):
            warnings.warn(
                f"{type(caller).__name__} ignores {', '.join(unused)}. Use SortishTrainer, or add "
                "SortishTrainerMixin to the class.",
                stacklevel=3,
            )
        return int(super().get_process_log_level())  # type: ignore[misc]

    def _derive_accumulation(self: Any) -> None:
        if self.tokens_per_step is None:
            return
        if strategy_of(self) != "token_budget":
            raise ValueError(
                "tokens_per_step needs the token_budget strategy. Set max_tokens_per_batch, and "
                "leave batching_strategy unset."
            )
        if finds_budget(self):
            return
        ranks = self.world_size // processes_per_replica(
            self.parallelism_config, getattr(self, "deepspeed_plugin", None)
        )
        derived = accumulation_for(self, ranks)
        if self.gradient_accumulation_steps not in (1, derived):
            raise ValueError(
                f"tokens_per_step={self.tokens_per_step:.15g} means accumulation {derived}, but "
                f"gradient_accumulation_steps={self.gradient_accumulation_steps}. Set only one."
            )
        self.gradient_accumulation_steps = derived


@dataclass
class SortishTrainingArguments(SortishArgumentsMixin, TrainingArguments):
    """`TrainingArguments` with the options of `SortishTrainer`."""


@dataclass
class SortishSeq2SeqTrainingArguments(SortishArgumentsMixin, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` with the options of `SortishSeq2SeqTrainer`."""


# Each option's help is its documentation, in these classes too.
for _kind in (SortishArgumentsMixin, SortishTrainingArguments, SortishSeq2SeqTrainingArguments):
    _kind.__doc__ = f"{_kind.__doc__}\n\n{describe_options()}"
