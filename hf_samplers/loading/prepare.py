"""`prepare_loader`, and the hooks that put a loader's position in Accelerate's checkpoints."""

import inspect
import warnings
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from accelerate import Accelerator
from accelerate.utils import DistributedType
from torch.utils.data import DataLoader

from ..lengths.sources import is_stream
from ..messages import logger
from ..samplers.batch import PlannedBatchSampler
from ..samplers.stream import TokenBudgetStream
from .collating import is_padding_free, pad_multiple
from .files import STATE_FILE, read_json, write_json
from .loader import Loader, LossUnit
from .schedulers import realign
from .streams import StreamLoader
from .tables import TableLoader
from .world import World, check_setup

_loaders_made: WeakKeyDictionary[Accelerator, int] = WeakKeyDictionary()


def prepare_loader(
    accelerator: Accelerator,
    dataset: Any,
    batch_sampler: PlannedBatchSampler | TokenBudgetStream | None = None,
    *,
    loss_unit: LossUnit = "auto",
    **dataloader_kwargs: Any,
) -> Loader:
    """A loader of this rank's batches, whose position `save_state` and `load_state` carry.

    Call it on every rank, in the same order, before `load_state`.

    Args:
        accelerator: Supplies the ranks, the accumulation and the device.
        dataset: A data set; or a `TokenBudgetStream`; or an iterable data set, with the stream's
            keywords among `dataloader_kwargs`.
        batch_sampler: One of our batch samplers. A stream needs none.
        loss_unit: What the loss given to `weigh` averages over: `auto`, `rows`, `tokens`, `sum`
            or `none`; or a function from a batch to that count.
        **dataloader_kwargs: For `DataLoader`: `collate_fn`, `num_workers` and so on.
    """
    check_setup(accelerator)
    group = World.of(accelerator)
    loader = group.agree(
        lambda: _build(group, dataset, batch_sampler, loss_unit, dataloader_kwargs),
        lambda loader: loader._facts(),
    )
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        # DeepSpeed insists on a micro-batch size, which it uses only to report throughput.
        plugin = accelerator.state.deepspeed_plugin
        if plugin.is_auto("train_micro_batch_size_per_gpu"):
            plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
    _register(accelerator, loader)
    return loader


def _build(
    group: World, dataset: Any, sampler: Any, loss_unit: LossUnit, kwargs: dict[str, Any]
) -> Loader:
    layout = (group.size, group.rank, group.accelerator.gradient_accumulation_steps)
    collator = kwargs.get("collate_fn")
    if isinstance(sampler, PlannedBatchSampler) and not is_stream(dataset):
        planner = sampler._cursor.planner
        in_tokens = planner.table.lengths.dtype.kind == "i"
        sampler._bind(*layout, **_learnt(collator, planner.settings.pad_to_multiple_of, in_tokens))
        loader = TableLoader(group, dataset, sampler, loss_unit, **kwargs)
        len(loader)  # raises now if no step can be planned
        return loader
    if sampler is None and is_stream(dataset) and not isinstance(dataset, TokenBudgetStream):
        theirs = inspect.signature(DataLoader).parameters.keys() - {
            "batch_size",
            "shuffle",
            "drop_last",
        }
        dataset = TokenBudgetStream(dataset, **{k: v for k, v in kwargs.items() if k not in theirs})
        kwargs = {k: v for k, v in kwargs.items() if k in theirs}
    stream = dataset if sampler is None else sampler
    if not isinstance(stream, TokenBudgetStream):
        raise TypeError(
            f"prepare_loader got a {type(dataset).__name__} and a {type(sampler).__name__}. "
            "A table needs one of our batch samplers, as in prepare_loader(accelerator, dataset, "
            "TokenBudgetBatchSampler(dataset, max_tokens)). A stream needs none."
        )
    stream._bind(*layout, **_learnt(collator, stream._settings.pad_to_multiple_of, in_tokens=True))
    return StreamLoader(group, stream, loss_unit, **kwargs)


def _learnt(collator: Any, multiple: int, in_tokens: bool) -> dict[str, Any]:
    """The collator's rounding, unless the sampler was told one."""
    if multiple == 1 and in_tokens and not is_padding_free(collator):
        return {"pad_to_multiple_of": pad_multiple(collator)}
    return {}


def _register(accelerator: Accelerator, loader: Loader) -> None:
    number = _loaders_made.get(accelerator, 0)
    _loaders_made[accelerator] = number + 1
    name = Path(STATE_FILE).stem + (f"_{number}" if number else "")
    own_data = isinstance(loader, TableLoader) and loader.batch_sampler._own_data
    name += f"_rank{accelerator.process_index}.json" if own_data else ".json"

    def save(models: Any, weights: Any, folder: str) -> None:
        loader._catch_up()
        if loader._index + 1 < len(loader._step):
            warnings.warn(
                "Saving in the middle of a step: the gradients accumulated so far are in no "
                "checkpoint. Save when accelerator.sync_gradients is true.",
                stacklevel=3,
            )
        each_node = accelerator.project_configuration.save_on_each_node
        if (
            own_data
            or accelerator.is_main_process
            or (each_node and accelerator.is_local_main_process)
        ):
            write_json(Path(folder, name), loader.state_dict())

    def load(models: Any, folder: str) -> None:
        path, trains = Path(folder, name), number == 0 or loader._settings.shuffle
        if path.exists():
            loader.load_state_dict(read_json(path))
            change = _change(accelerator, loader)
            # Accelerate loads the schedulers after this hook.
            loader._before_pass = (
                partial(realign, accelerator, *change) if change and trains else None
            )
        elif trains:
            raise ValueError(
                f"{folder} has no {name}, so the position of loader {number} is unknown. Prepare "
                "the same loaders in the same order as the run that saved it; or to start this "
                "one afresh, prepare it after load_state."
            )

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def _change(accelerator: Accelerator, loader: Loader) -> tuple[float, int | None] | None:
    """If the loaded state has other settings, log that and return what `realign` needs."""
    ranks = loader._settings.num_replicas
    if isinstance(loader, StreamLoader) and loader._saved_ranks != ranks:
        return ranks / loader._saved_ranks, None
    if not isinstance(loader, TableLoader) or not (cursor := loader._cursor).changes:
        return None
    if accelerator.is_main_process:
        logger.info("Resuming under other settings: %s.", ", ".join(cursor.changes))
    steps_done = (cursor.epoch + 1) * cursor.planner.steps - cursor.steps_left
    return ranks / cursor.saved_ranks, max(0, steps_done)
