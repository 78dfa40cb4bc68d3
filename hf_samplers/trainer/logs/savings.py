"""Say what a run saves: one block at its start, what changes later, and one line at its end."""

import numpy as np
from transformers import Seq2SeqTrainingArguments, Trainer, TrainingArguments

from ...base.kinds import is_plain_table
from ...padding.costs import LEAST_SAVING
from ...padding.reasons import Reason
from ...padding.run.notes import Note
from ...padding.run.skip_state import SkipState
from ...planning.settings import Settings
from ..config.fields import Options
from .record import tell

_LATEST_BLOCK = 4  # steps that it waits for a batch with enough to skip
_TRL = ("SFT", "DPO", "KTO", "GRPO", "RLOO", "Reward")
_SORTING = (
    'Set train_sampling_strategy="group_by_length" in {config}. It removes most padding for any '
    "model, and changes which rows make a step."
)
# These leave a row's result independent of its batch.
_ABOUT_THE_CODE = (Reason.LAYOUT_UNSUPPORTED, Reason.DIFFERS, Reason.KEEPS_STATE)


def config_name(args: TrainingArguments) -> str:
    """The class that takes our options in place of this one."""
    kind = type(args)
    if kind in (TrainingArguments, Seq2SeqTrainingArguments):
        return f"hf_samplers.Sortish{kind.__name__}"
    if isinstance(args, Options):
        return kind.__name__
    if kind.__module__.startswith("trl.") and kind.__name__.removesuffix("Config") in _TRL:
        return f"hf_samplers.trl.{kind.__name__}"
    return f"a class with the bases (hf_samplers.SortishArgumentsMixin, {kind.__name__})"


class SavingsLog:
    def __init__(self, trainer: Trainer, state: SkipState, settings: Settings | None) -> None:
        """`settings` are those of our loader, if the batches are ours."""
        self._trainer, self._state, self._settings = trainer, state, settings
        self._steps, self._has_opened = 0, False
        self._totals = np.zeros(3)

    def after_step(self, real: float, computed: float, padded: float) -> None:
        """With the tokens of all ranks."""
        state, step = self._state, self._trainer.state.global_step + 1
        self._steps += 1
        self._totals += real, computed, padded
        if state.layouts or self._steps >= _LATEST_BLOCK or "off" in state.notes.notes:
            self._say(f"At step {step}, " if self._has_opened else "")

    def at_end(self) -> None:
        self._say("")
        _, computed, padded = self._totals
        is_stock = self._settings is None or self._settings.stock_batches
        whose = "that the stock trainer computes" if is_stock else "of these batches when padded"
        if padded:
            tell(
                self._trainer,
                f"Training computed {computed / padded:.0%} of the {padded:,.0f} tokens {whose}, "
                "checks and passes without gradients aside.",
            )

    def _say(self, when: str) -> None:
        notes = self._state.notes
        if self._state.layouts:
            notes.withdraw(Reason.NOT_WORTH_IT.name)
        if not self._has_opened:
            self._suggest_sorting()
        for line in notes.take_new():
            tell(self._trainer, f"{when}skip_padding: {line}")
            self._has_opened = True

    def _suggest_sorting(self) -> None:
        """For a model that keeps its padding, where the loss is known to allow other batches."""
        trainer, state, (real, computed, _) = self._trainer, self._state, self._totals
        is_stuck = state.last_error and state.last_error.reason in _ABOUT_THE_CODE
        is_free = state.has_tested_loss and state.is_row_wise and self._settings is not None
        data, is_stock = trainer.train_dataset, self._settings and self._settings.stock_steps
        has_lengths = is_plain_table(data) and "input_ids" in data.column_names
        if (
            is_stuck
            and is_free
            and is_stock
            and has_lengths
            and real < (1 - LEAST_SAVING) * computed
        ):
            advice = _SORTING.format(config=type(trainer.args).__name__)
            state.notes.notes["sorting"] = Note("", advice=advice, share=1 - real / computed)
