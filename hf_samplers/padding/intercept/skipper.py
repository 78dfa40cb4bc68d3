"""Skip padding in a training loop of one's own."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import finalize, ref

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...base.dry_runs.dry_run import dry_run
from ...base.log import logger
from ...base.overrides import overriding
from ...base.ranks import Ranks, in_process_group
from .. import introspection
from ..calls.patches import Patch
from ..host import HostCopies
from ..outputs.lazy import Trail
from ..outputs.origins import before_update, settle
from ..reasons import Reason, Unsupported
from ..run.skip_state import SkipOptions
from .dispatch import Dispatcher

_MOST_KEPT = 8  # outputs
_LEAST_HORIZON = 8  # batches that a loop is taken to have ahead


class Skipper:
    """What `skip_padding` returns. The model skips its padding until `remove`.

    It is also a context manager.
    """

    def __init__(self, model: nn.Module, options: SkipOptions) -> None:
        self._model = model
        self._dispatcher = Dispatcher([] if options.layout == "off" else [model], options)
        self._state = self._dispatcher.state
        self._state.purpose = "loop"
        self._has_run = self._has_stepped = False
        self._calls = 0
        self._is_removed = False
        self._dispatcher.is_active = True
        self._dispatcher.before_call = self._before_call
        if not self._dispatcher.backbones:
            reason = Reason.TURNED_OFF if options.layout == "off" else Reason.NO_BACKBONE
            self._state.notes.miss("off", "off.", Unsupported(reason), is_layout=True)
            self._state.last_error = None if options.layout == "off" else Unsupported(reason)
        self.resume()
        hook = register_optimizer_step_pre_hook(partial(_before_update, ref(self)))
        self._unhook = finalize(self, hook.remove)

    @property
    def layout(self) -> str:
        """`"flat"`, `"groups"` or `"off"`: how the latest batch with padding ran."""
        return self._dispatcher.layout

    @property
    def reason(self) -> str:
        """What the checks have found so far, as the log says it."""
        return self._state.notes.whole()

    def expect(self, host_batch: Any, device_batch: Any) -> None:
        """Announce the next batch, so that its mask is read without waiting for the device.

        Args:
            host_batch (`Mapping`): The batch as the collator made it.
            device_batch (`Mapping`): Its copy on the device, which the model will be given.
        """
        self._state.host = HostCopies(host_batch, device_batch)

    def pause(self) -> None:
        """Run padded until `resume`."""
        self._dispatcher.detach()

    def resume(self) -> None:
        """Skip padding again after `pause`, unless this skipper was removed."""
        self._dispatcher.detach()
        if not self._is_removed:
            self._dispatcher.attach(self)

    def remove(self) -> None:
        """Leave the model as it was found."""
        self._is_removed = True
        self._unhook()
        self._dispatcher.detach()
        self._state.host = HostCopies()

    def __enter__(self) -> "Skipper":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def check(self, batch: Mapping[str, Any]) -> None:
        """Run the checks on one batch now, and see what the head reads. Call it on every rank."""
        state, ranks, model = self._state, Ranks.world(), introspection.unwrapped(self._model)
        flags = {"observes": True, "in_dry_run": True, "checks_any_batch": True, "purpose": ""}
        try:
            if self._dispatcher.backbones:
                inputs = send_to_device(dict(batch), next(model.parameters()).device)
                with dry_run(self._model), torch.no_grad(), overriding(state, **flags):
                    self._model(**{name: _copied(value) for name, value in inputs.items()})
        finally:
            introspection.reshard(self._model)
        for sightings in ranks.gather(dict(state.sightings)):
            state.sightings |= sightings
            state.commit()
        state.history.merge(ranks.gather(state.history.to_dict()))
        ranks.run(self._dispatcher.check_forced_layout)
        self._say_notes()

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if not stepped.isdisjoint(map(id, self._model.parameters())):
            before_update(stepped, is_first=not self._has_stepped)
            self._has_stepped = True
            self._state.commit()

    def _before_call(self) -> None:
        state = self._state
        if state.in_dry_run:
            return
        for sharding in () if self._has_run else self._dispatcher.shardings:
            sharding.look()  # the model may have been prepared since
        self._has_run = True
        if not torch.is_grad_enabled() and len(Trail.exposed) > _MOST_KEPT:
            settle()  # a loop that collects its outputs will want them whole
        if not state.has_drawn:
            state.commit()
        self._calls += torch.is_grad_enabled()
        state.period, state.horizon = self._calls.bit_length(), max(self._calls, _LEAST_HORIZON)
        self._say_notes()

    def _say_notes(self) -> None:
        lines = self._state.notes.take_new()
        if not in_process_group() or torch.distributed.get_rank() == 0:
            for line in lines:
                logger.info(f"skip_padding: {line}")


def _before_update(alive: "ref[Skipper]", optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """torch holds this hook, which must not keep the model alive."""
    if (skipper := alive()) is not None:
        skipper.before_update(optimizer)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def skippers_on(model: nn.Module) -> list[Skipper]:
    patches = (Patch.on(module) for module in model.modules())
    owners = (patch.owner for patch in patches if patch is not None)
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, Skipper)))


def skip_padding(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    layout: str = "auto",
    group_cost: float | None = None,
    share_prefixes: bool = True,
) -> Skipper:
    """Make `model` skip its padding, wherever checks on real batches show the same result.

    The model is changed in place, and its inputs and outputs keep their padded shapes. Call it on
    every rank, before or after `accelerator.prepare`. Code that reads a position that was skipped
    gets its true value, and later calls then run padded.

    Args:
        model (`torch.nn.Module`): A Transformers model, or a module that holds some.
        batch (`Mapping`): A batch from your collator, which is run as `model(**batch)`.
        layout (`str`, defaults to `"auto"`): `"auto"`, `"flat"`, `"groups"` or `"off"`. A forced
            layout that fails its check raises `ValueError`.
        group_cost (`float`, *optional*): What one more group costs in the `groups` layout, in
            tokens. Defaults to 64 on the CPU and 2,048 on an accelerator.
        share_prefixes (`bool`, defaults to `True`): Whether a causal model computes a prefix once
            for all rows of a batch that start with it.

    Returns:
        A `Skipper`, with the `layout`, the `reason` for it, and `remove()` to undo it.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"skip_padding needs one batch to run as model(**batch), not a {type(batch).__name__}."
        )
    if isinstance(model, nn.DataParallel):
        raise ValueError(
            "skip_padding can't work under nn.DataParallel. Start one process for each device."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    options = SkipOptions(layout, share_prefixes, group_cost)
    for earlier in skippers_on(model):
        earlier.remove()
    skipper = Skipper(model, options)
    try:
        skipper.check(batch)
    except BaseException:
        skipper.remove()
        raise
    return skipper
