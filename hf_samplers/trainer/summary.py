"""What the trainer says about its batches before it starts."""

import warnings

from ..loading.loader import Loader
from ..loading.tables import TableLoader
from ..messages import logger
from ..planning import advice, seeds
from ..planning.metrics import Usage, random_batches
from ..planning.settings import Settings
from ..planning.table import CostTable

_SAMPLE_ROWS = 200_000


def announce(loader: Loader, quiet: bool) -> None:
    settings = loader._settings
    layout = f"ranks × accumulation: {settings.num_replicas} × {settings.accumulation_steps}"
    if not isinstance(loader, TableLoader):
        if not quiet:
            logger.info(
                "%s on a stream: windows of %s rows, %s.",
                settings.strategy,
                settings.sort_window,
                layout,
            )
        return
    planner, plan = loader._cursor.planner, loader._cursor.plan
    table, rows_per_step = planner.table, planner.draw.copies / planner.steps
    if not len(plan):
        return
    sample = plan.head(max(8, int(_SAMPLE_ROWS / rows_per_step)) * settings.batches_per_step)
    ours = Usage.of(sample, table.lengths, settings)
    batch_size = settings.batch_size or max(1, round(rows_per_step / settings.batches_per_step))
    shuffled = seeds.generator(settings.seed, seeds.PILOT).permutation(sample.rows)
    random = Usage.of(
        random_batches(shuffled, batch_size, settings.batches_per_step), table.lengths, settings
    )
    if not quiet:
        logger.info(
            f"{settings.strategy}: {planner.steps:,} steps per epoch, "
            f"{ours.rows.sum() / ours.steps:,.1f} rows per step ({layout}). "
            f"Useful share {ours.useful_share:.1%} (random batching: {random.useful_share:.1%}), "
            f"drift {ours.drift:.0%} (random: {random.drift:.0%})."
        )
    if advice.mixes_poorly(table, settings, ours.drift):
        warnings.warn(
            f"Drift is {ours.drift:.0%}: a step has too few batches to mix short and long rows, "
            f"which can raise the loss. {_remedy(table, settings, batch_size)}",
            stacklevel=2,
        )


def _remedy(table: CostTable, settings: Settings, batch_size: int) -> str:
    balanced = advice.spelled(advice.as_arguments(advice.as_balanced(settings, batch_size)))
    if (better := advice.better_mixed(table, settings)) is None:
        return (
            f"A smaller budget or batch size with more accumulation won't fit, so use {balanced}."
        )
    return (
        "Keep the step's size with a smaller budget or batch size and more accumulation: "
        f"{advice.spelled(advice.as_arguments(better))}. Or use {balanced}."
    )
