"""`max_tokens_per_batch="auto"`: the largest budget whose worst batches fit in memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import psutil
import torch
from accelerate.utils import gather_object, model_has_dtensor, release_memory
from transformers import Trainer

from ...base.dry_runs.dry_run import is_out_of_memory
from ...base.overrides import overriding
from ...data.tables import TableLoader, dry_run_batch
from ...planning.advice import longest_cost
from ...planning.budget.worst import worst_batches
from ..weighing.accelerators import LoneAccelerator
from ..weighing.loss_rules import batch_loss, trainer_dry_run

_MOST = 2**17  # beyond this a batch is no faster, and only makes the steps fewer
_MOST_LONGEST_ROWS = 64  # the bound where lengths are in a small unit, such as samples
_PRECISION = 0.05
_MARGIN = 0.95  # for fragmentation, and for the shapes between those that were tried
# Running out of RAM kills the process, so on a CPU the search limits activations to this share.
_HOST_SHARE = 1 / 8


def largest_fitting(fits: Callable[[float], bool], least: float, most: float) -> float | None:
    """Double, then bisect. None if not even `least` fits."""
    if not fits(least):
        return None
    low, high = least, math.inf
    while low < most and high - low > _PRECISION * low:
        budget = min(2 * low, most) if high == math.inf else (low + high) / 2
        if fits(budget):
            low = budget
        else:
            high = budget
    return low


def find_budget(trainer: Trainer, loader: TableLoader) -> float:
    """Call it on every rank, before the model is wrapped, so that a rank can fail alone."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or model_has_dtensor(trainer.model):
        raise ValueError(
            'A size of "auto" can\'t be used with a sharded model, whose ranks would '
            "hang when one runs out of memory. Set a number."
        )
    table, world = loader.planner.table, loader.world
    least = longest_cost(table)
    most = min(max(_MOST, _MOST_LONGEST_ROWS * least), least * len(table))
    # The worst batches have no padding to skip, and real ones may have nothing to share.
    found = world.agree(lambda: _Probe(trainer, loader).search(least, most), lambda _: {})
    budgets = gather_object([found])
    if None in budgets:
        row = int(table.kept[table.costs[table.kept].argmax()])
        raise torch.OutOfMemoryError(
            f"The longest row doesn't fit in memory alone on rank {budgets.index(None)}: "
            f"row {row}, which costs {table.costs[row]:g}. Truncate it, set max_row_length with "
            'oversize="drop", or turn on activation checkpointing.'
        )
    budget = max(least, min(budgets) * _MARGIN)
    return math.floor(budget) if math.floor(budget) >= least else budget


class _Probe:
    def __init__(self, trainer: Trainer, loader: TableLoader) -> None:
        self._trainer, self._loader = trainer, loader
        self._proven = 0.0  # the cost of the largest batch that has run
        self._tried: set[tuple[int, ...]] = set()

    def search(self, least: float, most: float) -> float | None:
        trainer, model = self._trainer, self._trainer.model
        alone = overriding(trainer, accelerator=LoneAccelerator(trainer.accelerator))
        # What a hook allocates counts too.
        with trainer_dry_run(trainer, model, mutes=False), alone, torch.enable_grad():
            model.train()  # checkpointing and fused heads save memory only in this mode
            try:
                self._reserved = self._reserve()
                found = largest_fitting(self._fits, least, most)
            finally:
                self._reserved = []
                model.zero_grad()
                release_memory()
        return found and min(found, self._proven)

    def _reserve(self) -> list[torch.Tensor]:
        """Room for the optimizer's two moments, its temporaries, and DDP's copy of the gradient."""
        args = self._trainer.args
        copies = (0 if args.optim == "sgd" else 3) + (args.world_size > 1)
        weights = [weight for weight in self._trainer.model.parameters() if weight.requires_grad]
        return [torch.empty_like(weight) for weight in weights * copies]

    def _fits(self, budget: float) -> bool:
        batches = worst_batches(self._loader.planner.table, self._loader.settings, budget)
        try:
            for rows, _ in batches:
                if (key := tuple(rows)) not in self._tried:
                    self._run(rows)
                    self._tried.add(key)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            self._proven = max(self._proven, *(cost for _, cost in batches))
            return True
        release_memory()  # outside the handler, whose traceback holds the failed pass
        return False

    def _run(self, rows: list[int]) -> None:
        """The gradients stay, as they do through an accumulation."""
        trainer, loader = self._trainer, self._loader
        batch = dry_run_batch(loader.dataset, rows, loader.collate_fn)
        compute = partial(batch_loss, trainer, trainer.model, loader.world.members, batch, "stock")
        with trainer.accelerator.autocast(), _host_limit(trainer):
            try:
                loss = compute()
            except Exception as error:
                if is_out_of_memory(error) or not trainer.model.training:
                    raise
                # Code for training may need what only a real step has, such as the optimizer.
                trainer.model.training = False
                loss = compute()
        loss.mean().backward()


@contextmanager
def _host_limit(trainer: Trainer) -> Iterator[None]:
    """On the CPU, raise once a pass has kept more for its backward pass than is safe."""
    if trainer.args.device.type != "cpu":
        yield
        return
    room = psutil.virtual_memory().total * _HOST_SHARE / trainer.args.world_size
    seen = {weight.untyped_storage().data_ptr() for weight in trainer.model.parameters()}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal room
        if (storage := tensor.untyped_storage()).data_ptr() not in seen:
            seen.add(storage.data_ptr())
            room -= storage.nbytes()
        if room < 0:
            raise torch.OutOfMemoryError("This batch would take too much of the host's memory.")
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        yield
