"""What is said about a loader's batches before training starts."""

from dataclasses import dataclass, replace

from accelerate import Accelerator

from ..base.log import logger
from ..planning import advice, seeds
from ..planning.metrics import Usage, random_batches
from ..planning.plan import Plan
from ..planning.planner import Planner
from ..planning.settings import Settings
from ..planning.table import CostTable

_SAMPLE_ROWS = 200_000
_IN_REAL_TOKENS = (
    'Or, for a causal language model, set batch_cost="sum": each batch then mixes all lengths.'
)
_DEFAULT = "Or leave the strategy unset, for the stock Trainer's steps without their padding."


@dataclass(frozen=True)
class Summary:
    line: str | None
    warning: str | None = None


def describe_ranks(settings: Settings) -> str:
    return f"ranks × accumulation: {settings.num_replicas} × {settings.accumulation_steps}"


def log_changes(saved: Settings | None, settings: Settings, accelerator: Accelerator) -> bool:
    """Whether a loaded position was saved under other settings. If so, say which."""
    changes = saved.differences(settings) if saved else []
    if changes and accelerator.is_main_process:
        logger.info("Resuming under other settings: %s.", ", ".join(changes))
    return bool(changes)


def summarise(planner: Planner, plan: Plan) -> Summary:
    summary = _of_batches(planner, plan) if len(plan) else Summary(None)
    if not (summary.line and planner.settings.mixes):
        return summary
    sources = ", ".join(
        f"{source.name!r} {source.share:.1%} of the tokens (each row {source.draws_per_row:.2f} "
        "times an epoch)"
        for source in planner.mixture
    )
    return replace(summary, line=f"{summary.line} Mixture: {sources}.")


def _of_batches(planner: Planner, plan: Plan) -> Summary:
    table = planner.table
    settings = planner.settings
    per_step = planner.settings.batches_per_step
    rows_per_step = planner.draw.copies / planner.steps
    steps = (
        f"{planner.steps:,} steps per epoch, {rows_per_step:,.1f} rows per step "
        f"({describe_ranks(settings)})"
    )
    if settings.stock_batches:
        return Summary(f"The stock Trainer's batches: {steps}.")
    sample = plan.head(max(8, int(_SAMPLE_ROWS / rows_per_step)) * per_step)
    ours = Usage.of(sample, table.lengths, settings)
    batch_size = settings.batch_size or max(1, round(rows_per_step / per_step))
    shuffled = seeds.generator(settings.seed, seeds.PILOT).permutation(sample.rows)
    padded = replace(settings, cost="padded") if settings.stock_steps else settings
    random = Usage.of(random_batches(shuffled, batch_size, per_step), table.lengths, padded)
    name = "The stock Trainer's steps, balanced" if settings.stock_steps else settings.strategy
    line = (
        f"{name}: {steps}. "
        f"Useful share {ours.useful_share:.1%} (random batching: {random.useful_share:.1%}), "
        f"drift {ours.drift:.0%} (random: {random.drift:.0%})."
    )
    if not advice.mixes_poorly(table, settings, ours.drift):
        return Summary(line)
    warning = (
        f"Drift is {ours.drift:.0%}: a step has too few batches to mix short and long rows, "
        f"which can raise the loss. {_remedy(table, settings, batch_size)} "
        f"{_IN_REAL_TOKENS if settings.max_tokens else _DEFAULT} On a GPU, a batch under about "
        "2,000 tokens is no faster than one of that size, so prefer this last remedy there."
    )
    return Summary(line, warning)


def _remedy(table: CostTable, settings: Settings, batch_size: int) -> str:
    balanced = advice.format_arguments(
        advice.as_arguments(advice.as_balanced(settings, batch_size))
    )
    if (better := advice.better_mixed(table, settings)) is None:
        return (
            f"A smaller budget or batch size with more accumulation won't fit, so use {balanced}."
        )
    return (
        "Keep the step's size with a smaller budget or batch size and more accumulation: "
        f"{advice.format_arguments(advice.as_arguments(better))}. Or use {balanced}."
    )
