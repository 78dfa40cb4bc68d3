"""What is said about a run: at its start, and in its model card."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

from transformers import Trainer

from ...base.log import logger
from ...data.loader import StepLoader


def tell(trainer: Trainer, line: str | None) -> None:
    quiet = trainer.args.log_level in ("warning", "error", "critical")
    if line and not quiet and trainer.is_world_process_zero():
        logger.info(line)


def announce(trainer: Trainer, loader: StepLoader[Any]) -> None:
    if not trainer.is_world_process_zero():
        return
    summary = loader.summary()
    tell(trainer, summary.line)
    if summary.warning:
        warnings.warn(summary.warning, stacklevel=2)
    line, is_off = compare_with_stock(trainer.args, loader, trainer.state.max_steps)
    tell(trainer, line)
    if line and is_off:
        warnings.warn(line, stacklevel=2)


def compare_with_stock(args: Any, loader: StepLoader[Any], steps: int) -> tuple[str | None, bool]:
    """What to say of a run of `steps` steps, and whether a setting in steps has lost its sense."""
    settings = loader.settings
    rows = loader.rows_per_epoch
    ours = loader.steps_per_epoch
    if not (settings.max_tokens and rows and ours):
        return None, False
    size = args.per_device_train_batch_size
    stock = math.ceil(rows / (size * settings.batches_per_step))
    if stock == ours:
        return None, False
    line = (
        f"The budget makes {ours:,} steps per epoch, where the stock Trainer takes {stock:,} at "
        f"batch size {size}: a step has {stock / ours:.2f} times the rows. "
    )
    warmup = args.get_warmup_steps(steps)
    line += f"Of this run's {steps:,} steps, the warm-up takes {min(warmup, steps):,}"
    never_saves = False
    if args.save_strategy == "steps":
        every = math.ceil(args.save_steps * steps) if args.save_steps < 1 else args.save_steps
        saves = int((steps - 1) // every)
        line += f", and save_steps={args.save_steps:g} saves {saves} times before the end"
        never_saves = steps <= every < stock / ours * steps
    line += "."
    is_off = args.max_steps <= 0 and (never_saves or 2 * warmup > steps > 1)
    if is_off:
        line += " Give warmup_steps and save_steps as fractions of the run, such as 0.1."
    return line, is_off


def correct_model_card(path: Path, args: Any, budget: float, rows_per_step: float | None) -> None:
    """Trainer writes the batch sizes of its arguments, which a budget ignores."""
    batches = args.world_size * args.gradient_accumulation_steps
    train, total = (
        f"{rows_per_step / parts:.1f} rows on average" if rows_per_step else "varies"
        for parts in (batches, 1)
    )
    lines = {
        "train_batch_size": f"{train}\n- max_tokens_per_batch: {budget:g}",
        "total_train_batch_size": total,
        "eval_batch_size": "varies",
        "total_eval_batch_size": "varies",
    }
    text = path.read_text(encoding="utf-8")
    for name, value in lines.items():
        text = re.sub(rf"^- {name}: \d+$", f"- {name}: {value}", text, flags=re.MULTILINE)
    path.write_text(text, encoding="utf-8")
