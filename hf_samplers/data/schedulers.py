"""Keep a plain loop's learning rate on course when a resume changes the ranks or the steps.

A scheduler saves a count of its calls, and the new script lays out a new schedule. Whether that is
sized in steps or in epochs is not known, so each reading is tried against the saved rate.
"""

import math
import warnings
from typing import Any

from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ..base.log import logger

# The share of an epoch that is done differs a little between counting steps and counting rows.
_SLACK = 0.02  # of the base rate
_FAR_END = 10**12


def realign(accelerator: Accelerator, rank_ratio: float, steps_done: int | None) -> None:
    """Call it after `load_state`.

    `rank_ratio` is the new number of ranks ÷ the saved one. `steps_done` is the position in a run
    that had the new steps from its start, if that is known.
    """
    # Accelerate has no public list of what it saves.
    for held in (*accelerator._schedulers, *accelerator._custom_objects):  # noqa: SLF001
        scheduler = held.scheduler if isinstance(held, AcceleratedScheduler) else held
        if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
            continue
        per_process = type(held) is AcceleratedScheduler and held.step_with_optimizer
        calls, saved = accelerator.num_processes if per_process else 1, scheduler.last_epoch
        in_steps = round(saved * rank_ratio) if per_process else saved
        in_epochs = in_steps if steps_done is None else steps_done * calls
        if saved == in_steps == in_epochs:
            continue
        count = _fitting(scheduler, in_steps, in_epochs, calls)
        if count is None:
            warnings.warn(
                f"The ranks or the steps have changed, and the {type(scheduler).__name__} can't "
                f"be moved to match. It goes on from call {saved}; a run in epochs would now be "
                f"at call {in_epochs}. Set its position yourself, or use the saved settings.",
                stacklevel=4,
            )
        elif count != saved:
            scheduler.last_epoch = count
            if accelerator.is_main_process:
                logger.info("The scheduler moves from call %d to %d to match.", saved, count)


def _fitting(scheduler: Any, in_steps: int, in_epochs: int, calls: int) -> int | None:
    """The count at which the new schedule has the saved rate, if just one does."""
    if not isinstance(scheduler, LambdaLR):
        return None  # others load their old length along with the count
    base, saved = float(scheduler.base_lrs[0]), scheduler.last_epoch
    last = float(scheduler.get_last_lr()[0])

    def rate(count: int) -> float:
        try:
            return base * scheduler.lr_lambdas[0](max(0, count))
        except (IndexError, OverflowError):  # past the end of a table of rates, say
            return math.nan

    def has_rate(count: int) -> bool:
        return math.isclose(rate(count), last)

    if exact := set(filter(has_rate, (saved, in_steps, in_epochs))):
        if len(exact) == 1:
            return exact.pop()
        # A flat stretch says nothing about the place, which matters unless it lasts for good.
        return max(exact) if has_rate(_FAR_END) else None
    near = [rate(in_epochs + steps * calls) for steps in (-1, 0, 1)]
    return in_epochs if min(near) - _SLACK * base <= last <= max(near) + _SLACK * base else None
