"""What the trial at the start of one `train()` decides, and keeps in force until its end."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..base.log import logger
from ..base.overrides import overriding
from ..data.loader import StepLoader
from ..loss.splitting import LossRule
from ..padding import Skipper
from .fields import option
from .hooks import overrides
from .loss import LossWeighter
from .record import compare_with_stock
from .trial import Findings, check_regrouping

_COUNTING = ("get_batch_samples", "_get_num_items_in_batch")


def tell(trainer: Any, line: str | None) -> None:
    quiet = trainer.args.log_level in ("warning", "error", "critical")
    if line and not quiet and trainer.is_world_process_zero():
        logger.info(line)


class Startup:
    """`may_deal` says that no strategy was named, so the steps may be dealt where that is exact."""

    def __init__(self, trainer: Any, findings: Findings, may_deal: bool) -> None:
        self._trainer, self._findings, self._may_deal = trainer, findings, may_deal
        self._own_step, self._has_layout = overrides(trainer, "training_step"), False
        self._own_count = any(overrides(trainer, name) for name in _COUNTING)
        self.skipper: Skipper | None = None
        self.weighter: LossWeighter | None = None

    def skip_padding(self, source: Any) -> None:
        """Call it on every rank, with a sample or a batch."""
        if not self._has_layout:
            verdict = self._findings.find_layout(self._trainer.model_wrapped, source)
            self._has_layout, self.skipper = True, self._findings.skipper()
            tell(self._trainer, f"skip_padding: {verdict.layout}. {verdict.reason}")

    def close(self) -> None:
        if self.skipper is not None:
            self.skipper.remove()
        self._has_layout, self.skipper = False, None

    def settle(self, loader: StepLoader[Any]) -> None:
        """Try the model and the loss on some rows. A stream has none before its first step."""
        findings, settings = self._findings, loader.settings
        needs_rule = self._needs_rule(loader)
        needs_rows = findings.verdict is None or (needs_rule and findings.rule is None)
        sample: Any = loader.sample() if needs_rows else None
        if needs_rows and sample is None:
            return
        rule = LossRule("rows")
        if needs_rule:
            rule = findings.rule or findings.find_rule(self._trainer.model_wrapped, sample)
        if self._own_count:
            rule = replace(rule, recounts=False)  # the count is the user's own
        self.skip_padding(sample)
        keeps_batches = settings.stock_steps
        asked = option(self._trainer.args, "loss_unit")
        if not keeps_batches:
            check_regrouping(rule, asked)
        weighs = needs_rule and (rule.is_exact or not keeps_batches or asked != "auto")
        if self._trainer.get_cp_size() > 1:
            _check_context_parallelism(self._trainer, rule)
        if self._may_deal:
            cost = "padded" if self.skipper is None else "sum"
            loader.balance(
                cost if rule.is_exact and asked != "none" and loader.world.size > 1 else None
            )
        if keeps_batches and needs_rule and not weighs and not self.weighter:
            tell(self._trainer, f"The stock scaling of the loss stays, because {rule.reason}.")
        # Under context parallelism a rank sees part of each row, so it has no batch mean.
        weighs = weighs and asked != "none" and self._trainer.get_cp_size() == 1
        may_differ = weighs and (rule.recounts or not rule.uses_count) and rule.unit != "sum"
        if may_differ and keeps_batches and loader.settings.batches_per_step > 1:
            tell(
                self._trainer,
                f"Batches are weighted by their {rule.unit}, which gives one big batch's gradient. "
                'The stock Trainer may scale this loss otherwise; loss_unit="none" keeps its way.',
            )
        self.weighter = LossWeighter(loader.world, rule, weighs, self._own_step)
        loader.shapes.skips_padding = bool(self.skipper and self.skipper.verdict.through_head)

    def _needs_rule(self, loader: StepLoader[Any]) -> bool:
        """One stock batch is its own step, so there Trainer's loss is right as it is."""
        trainer, settings = self._trainer, loader.settings
        if not settings.stock_batches or settings.batches_per_step * loader.world.members > 1:
            return True
        # But a loss may divide by a count that Trainer wouldn't give it.
        is_counted = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        return overrides(trainer, "compute_loss") and not is_counted

    def keeps_loss_whole(self, loader: StepLoader[Any]) -> bool:
        """Whether a step may run in smaller batches without changing its meaning."""
        sample = loader.sample()
        if not loader.settings.stock_batches or sample is None:
            return True
        self.close()
        return self._findings.find_rule(self._trainer.model_wrapped, sample).is_exact

    @contextmanager
    def trying_first_batch(self) -> Iterator[None]:
        """Of someone else's loader, only the batches are known."""
        trainer, fetch = self._trainer, self._trainer.get_batch_samples

        def fetch_and_try(*args: Any, **kwargs: Any) -> Any:
            samples, items = fetch(*args, **kwargs)
            if samples:
                self.skip_padding(samples[0])
            return samples, items

        with overriding(trainer, get_batch_samples=fetch_and_try):
            yield

    def announce(self, loader: StepLoader[Any]) -> None:
        if self._trainer.is_world_process_zero():
            summary = loader.summary()
            tell(self._trainer, summary.line)
            if summary.warning:
                warnings.warn(summary.warning, stacklevel=2)
            trainer = self._trainer
            line, is_off = compare_with_stock(trainer.args, loader, trainer.state.max_steps)
            tell(trainer, line)
            if line and is_off:
                warnings.warn(line, stacklevel=2)


def _check_context_parallelism(trainer: Any, rule: LossRule) -> None:
    if not (rule.uses_count and trainer.args.average_tokens_across_devices):
        raise ValueError(
            "Context parallelism needs a causal language model that takes num_items_in_batch, "
            "and average_tokens_across_devices=True. Otherwise set cp_size=1."
        )
