"""Skip padding in a training loop of one's own."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from ..base.dry_run import dry_run
from ..base.log import logger
from ..base.overrides import overriding
from ..base.ranks import Ranks, in_process_group
from . import introspection
from .comparison import are_close
from .dispatch import Dispatcher
from .host import HostCopies
from .outputs import leaves_of
from .patches import Patch
from .reasons import Reason, Unsupported, on_all_ranks
from .state import SkipOptions


class Skipper:
    """What `skip_padding` returns. The model skips its padding until `remove`.

    It is also a context manager.
    """

    def __init__(self, model: nn.Module, options: SkipOptions) -> None:
        self._model = model
        self._dispatcher = Dispatcher([] if options.layout == "off" else [model], options)
        self._state = self._dispatcher.state
        self._state.watch.raises = True
        self._ranks = Ranks.world() if introspection.is_sharded(model) else Ranks()
        self._calls = 0
        self._is_removed = False
        self._dispatcher.is_active = True
        self._dispatcher.before_call = self._before_call
        if not self._dispatcher.backbones:
            reason = Reason.TURNED_OFF if options.layout == "off" else Reason.NO_BACKBONE
            self._state.notes.add(f"off. {reason.explain()}")
            self._state.last_error = None if options.layout == "off" else Unsupported(reason)
        self.resume()

    @property
    def layout(self) -> str:
        """`"flat"`, `"groups"` or `"off"`: how the latest batch with padding ran."""
        return self._dispatcher.layout

    @property
    def reason(self) -> str:
        """What the checks have found so far, as the log says it."""
        return " ".join(self._state.notes.lines.values())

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
        self._dispatcher.detach()
        self._state.host = HostCopies()

    def __enter__(self) -> "Skipper":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def check(self, batch: Mapping[str, Any]) -> None:
        """Run the checks on one batch now, so that a head that reads padding never gets to raise.

        Call it on every rank.
        """
        state, ranks, names = self._state, Ranks.world(), self._dispatcher.backbones.values()
        try:
            if names:
                on_all_ranks(ranks, partial(self._compare_two_fillings, batch))
        except Unsupported as error:
            for runner in names:
                state.refuse_placeholders(runner.name, error)
        finally:
            introspection.reshard(self._model)
        state.history.merge(ranks.gather(state.history.to_dict()))
        ranks.run(self._dispatcher.check_forced_layout)
        self._say_notes()

    def _compare_two_fillings(self, batch: Mapping[str, Any]) -> None:
        model, state = introspection.unwrapped(self._model), self._state
        inputs = send_to_device(dict(batch), next(model.parameters()).device)
        flags = {"allows_unwatched": True, "in_dry_run": True, "checks_any_batch": True}
        results = []
        for _ in range(2):
            with dry_run(model), torch.no_grad(), overriding(state, **flags):
                output = self._model(**{name: _copied(value) for name, value in inputs.items()})
            loss = output.get("loss") if isinstance(output, Mapping) else None
            results.append(leaves_of(output if loss is None else loss))
        # What is returned for each position is the caller's to mask, and the watch's to follow.
        per_row = [[one for one in own if getattr(one, "ndim", 0) < 3] for own in results]
        if not are_close(per_row[0], per_row[1], state.tolerance):
            raise Unsupported(Reason.READS_PADDING)
        # Without padding the batch has shown nothing, and the first one with some is observed.
        has_padding = any(_has_padding(name, value) for name, value in batch.items())
        state.observes_first = not self._ranks.any(has_padding and self.layout != "off")

    def _before_call(self) -> None:
        state = self._state
        if state.in_dry_run:
            return
        if state.is_observing and self._ranks.any(state.watch.has_seen_backward):
            state.take_sightings()
            state.history.merge(self._ranks.gather(state.history.to_dict()))
        if torch.is_grad_enabled():
            self._calls += 1
            state.period = self._calls.bit_length()
        state.was_denied = False
        self._say_notes()

    def _say_notes(self) -> None:
        lines = self._state.notes.take_new()
        if not in_process_group() or torch.distributed.get_rank() == 0:
            for line in lines:
                logger.info(f"skip_padding: {line}")


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _has_padding(name: str, value: Any) -> bool:
    return "attention_mask" in name and isinstance(value, Tensor) and not bool(value.all())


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
    every rank, before or after `accelerator.prepare`. If a later loss reads a position that was
    skipped, the backward pass raises.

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
