"""By which cost the default balances a step's rows over the ranks, if at all."""

from contextlib import suppress
from typing import Any

import numpy as np
from transformers import Trainer

from ...base.dry_runs.snapshot import restoring
from ...base.rng import fork_rng
from ...base.trusted import has_own_hook
from ...data.loader import StepLoader
from ...data.tables import TableLoader, dry_run_batch
from ...padding.calls.call import MASK
from ...padding.costs import LEAST_SAVING
from ...padding.host import HostCopies
from ...padding.introspection import backbones_of, code_inside, is_causal
from ...padding.run.ahead import Tokens, tokens_in
from ..config.fields import option
from .lookahead import calls_in
from .skipping import why_padded

_SAMPLED_STEPS = 8


def balance_cost(trainer: Trainer, loader: StepLoader[Any]) -> str | None:
    """Call it on every rank. None keeps the stock batches, whose rows share more as they are."""
    if loader.world.size == 1 or not isinstance(loader, TableLoader) or not loader.has_lengths:
        return None
    backbones = backbones_of(trainer.model)
    if any(loader.world.gather(has_own_hook(trainer.model.modules()))):
        return None  # it must see the stock batches
    is_hooked = any(code_inside(backbone, is_vouched=False) for backbone in backbones)
    if any(loader.world.gather(bool(why_padded(trainer) or is_hooked))):
        return "padded"
    shares = any(is_causal(backbone, trainer.model) for backbone in backbones)
    if not (shares and option(trainer.args, "share_prefixes")):
        return "sum"
    distinct, real = _slowest_ranks_tokens(loader, None)
    if distinct >= (1 - LEAST_SAVING) * real:
        return "sum"
    return "sum" if _slowest_ranks_tokens(loader, "sum")[0] < distinct else None


def _slowest_ranks_tokens(loader: TableLoader, by: str | None) -> np.ndarray:
    """The distinct and the real tokens that a few steps from all over the epoch wait for."""
    other = loader.detached()
    other.balance(by)
    plan, settings, world = other.position.plan, other.settings, other.world
    size, dataset = settings.batches_per_step, other.dataset
    steps = np.unique(np.linspace(0, max(0, len(plan) // size - 1), _SAMPLED_STEPS).astype(int))
    tokens = np.zeros((len(steps), 2))
    for number, step in enumerate(steps):
        calls: list[Tokens] = []
        for index in range(step * size + world.rank, min((step + 1) * size, len(plan)), world.size):
            # A broken collator fails on the first real batch, with the error that Trainer gives.
            with suppress(Exception), fork_rng(0), restoring(dataset):
                inputs = dry_run_batch(dataset, plan.batch(index).tolist(), other.collate_fn)
                call = calls_in(inputs, HostCopies())[""]
                if "pixel_values" not in inputs:
                    calls.append({name: call[name] for name in ("input_ids", MASK)})
        if calls:
            tokens[number] = tokens_in(calls, shares=True), tokens_in(calls, shares=False)
    return world.gather_numbers(*tokens.ravel()).max(axis=0).reshape(-1, 2).sum(axis=0)
