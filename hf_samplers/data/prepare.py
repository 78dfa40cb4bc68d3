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

from ..base.files import STATE_FILE, read_json, write_json
from ..base.kinds import is_stream
from .collating import CollatorPadding
from .loader import StepLoader
from .samplers import PlannedBatchSampler
from .schedulers import realign
from .streaming.loader import StreamLoader
from .streaming.stream import TokenBudgetStream
from .summary import log_changes
from .tables import TableLoader
from .weighing import LossUnit
from .world import World, check_launch, unsupported_reason

_loaders_made: WeakKeyDictionary[Accelerator, int] = WeakKeyDictionary()


def prepare_loader(
    accelerator: Accelerator,
    dataset: Any,
    batch_sampler: PlannedBatchSampler | TokenBudgetStream | None = None,
    *,
    loss_unit: LossUnit = "auto",
    **dataloader_kwargs: Any,
) -> StepLoader[Any]:
    """A loader of this rank's batches, whose position `save_state` and `load_state` carry.

    Call it on every rank, in the same order, before `load_state`.

    Args:
        accelerator (`Accelerator`): Supplies the ranks, the accumulation and the device.
        dataset: A data set; or a `TokenBudgetStream`; or an iterable data set, with the stream's
            keywords among `dataloader_kwargs`.
        batch_sampler (*optional*): One of our batch samplers. A stream needs none.
        loss_unit (`str` or function, *optional*, defaults to `"auto"`): What the loss given to
            `weigh` averages over: `rows`, `tokens`, `sum` or `none`; or a function from a batch
            to that count.
        **dataloader_kwargs: For `DataLoader`: `collate_fn`, `num_workers` and so on.
    """
    check_launch(accelerator)
    if reason := unsupported_reason(accelerator):
        raise ValueError(reason)
    world, options = World.of(accelerator), {**dataloader_kwargs, "loss_unit": loss_unit}
    loader = world.agree(
        lambda: _build(world, dataset, batch_sampler, options), lambda loader: loader.facts()
    )
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        # DeepSpeed insists on a micro-batch size, which it uses only to report throughput.
        plugin = accelerator.state.deepspeed_plugin
        if plugin.is_auto("train_micro_batch_size_per_gpu"):
            plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
    loader.on_all_ranks = True
    _register(accelerator, loader)
    return loader


def _accumulation(accelerator: Accelerator) -> int:
    """A DeepSpeed config's wins, though Accelerate takes it up only when the model is prepared."""
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        steps = accelerator.state.deepspeed_plugin.get_value("gradient_accumulation_steps")
        if isinstance(steps, int):
            return steps
    return int(accelerator.gradient_accumulation_steps)


def _build(world: World, dataset: Any, sampler: Any, kwargs: dict[str, Any]) -> StepLoader[Any]:
    placement = world.placement(_accumulation(world.accelerator))
    padding = CollatorPadding.of(kwargs.get("collate_fn"))
    if isinstance(sampler, PlannedBatchSampler) and not is_stream(dataset):
        in_tokens = sampler.planner.table.lengths.dtype.kind == "i"
        sampler.bind(placement, padding.fitted(sampler.planner.settings, in_tokens))
        len(sampler)  # raises now if no step can be planned
        return TableLoader(world, dataset, sampler, **kwargs)
    if sampler is None and is_stream(dataset) and not isinstance(dataset, TokenBudgetStream):
        theirs = {"loss_unit", *inspect.signature(DataLoader).parameters}
        theirs -= {"batch_size", "shuffle", "drop_last"}
        dataset = TokenBudgetStream(dataset, **{k: v for k, v in kwargs.items() if k not in theirs})
        kwargs = {k: v for k, v in kwargs.items() if k in theirs}
    stream = dataset if sampler is None else sampler
    if not isinstance(stream, TokenBudgetStream):
        raise TypeError(
            f"prepare_loader got a {type(dataset).__name__} and a {type(sampler).__name__}. "
            "A table needs one of our batch samplers, as in prepare_loader(accelerator, dataset, "
            "TokenBudgetBatchSampler(dataset, max_tokens)). A stream needs none."
        )
    stream.bind(placement, padding.fitted(stream.settings, in_tokens=True))
    return StreamLoader(world, stream, **kwargs)


def _register(accelerator: Accelerator, loader: StepLoader[Any]) -> None:
    number = _loaders_made.get(accelerator, 0)
    _loaders_made[accelerator] = number + 1
    name = Path(STATE_FILE).stem + (f"_{number}" if number else "")
    own_data = loader.own_data
    name += f"_rank{accelerator.process_index}.json" if own_data else ".json"

    def save(models: Any, weights: Any, folder: str) -> None:
        loader.catch_up()
        if loader.current and loader.position.taken % loader.settings.accumulation_steps:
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
        path, trains = Path(folder, name), number == 0 or loader.settings.shuffle
        if path.exists():
            loader.load_state_dict(read_json(path))
            loader.on_next_pass.clear()
            if log_changes(loader.position.saved_under, loader.settings, accelerator) and trains:
                # Accelerate loads the schedulers after this hook.
                loader.on_next_pass.append(partial(realign, accelerator, *_moved(loader)))
        elif trains:
            raise ValueError(
                f"{folder} has no {name}, so the position of loader {number} is unknown. Prepare "
                "the same loaders in the same order as the run that saved it; or to start this "
                "one afresh, prepare it after load_state."
            )

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def _moved(loader: StepLoader[Any]) -> tuple[float, int | None]:
    """What `realign` needs to know of a position that was saved under other settings."""
    position, steps = loader.position, loader.steps_per_epoch
    ratio = loader.settings.num_replicas / position.saved_under.num_replicas
    if steps is None:
        return ratio, None
    return ratio, max(0, (position.epoch + 1) * steps - position.steps_left)
