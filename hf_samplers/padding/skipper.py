"""A verdict, applied to a model until it is removed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from .dispatch import Dispatcher
from .host import Host
from .packing import Packing
from .patches import Patch
from .verdict import Verdict


def skippers_on(model: nn.Module) -> list["Skipper"]:
    patches = (Patch.on(module) for module in model.modules())
    owners = (patch.owner for patch in patches if patch is not None)
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, Skipper)))


class Skipper:
    """Makes a model skip its padding, from construction until `remove`. Also a context manager.

    A skipper that is already on the model stands aside for that time.

    Args:
        model (`torch.nn.Module`): The model that the verdict was reached for.
        verdict (`Verdict`): What `choose_layout` returned, in this run or an earlier one.
        group_cost (`float`, *optional*): What one more group costs in the `groups` layout, in
            tokens. Defaults to 64 on the CPU and 2,048 on an accelerator.
    """

    def __init__(self, model: nn.Module, verdict: Verdict, *, group_cost: float | None = None):
        if group_cost is not None and not group_cost >= 0:
            raise ValueError(f"group_cost must be 0 or more tokens, not {group_cost}.")
        self.verdict = verdict
        self._model = model
        self._dispatcher = Dispatcher(model, verdict, group_cost)
        self._removed = False
        self._displaced = skippers_on(model)
        for other in self._displaced:
            other.pause()
        self.resume()

    @property
    def layout(self) -> str:
        """`"flat"`, `"groups"` or `"off"`."""
        return self.verdict.layout

    @property
    def reason(self) -> str:
        """Why the trial chose that layout."""
        return self.verdict.reason

    def expect(self, host_batch: Any, device_batch: Any) -> None:
        """Announce the next batch, so that its lengths are read without waiting for the device.

        Args:
            host_batch (`Mapping`): The batch as the collator made it.
            device_batch (`Mapping`): Its copy on the device, which the model will be given.
        """
        self._dispatcher.host = Host(host_batch, device_batch)

    def positions(self, lengths: Sequence[int] | np.ndarray) -> int:
        """How many positions the trunk computes for one batch, padded to its longest row.

        Args:
            lengths (`Sequence[int]`): The rows' lengths, in tokens.
        """
        sizes = np.asarray(lengths, dtype=np.int64)
        packing = Packing(sizes, int(sizes.max(initial=0)))
        if self.layout == "off" or not self._dispatcher.worthwhile(packing):
            return packing.rows * packing.width
        if self.layout == "flat":
            return packing.total
        cuts = self._dispatcher.cuts(packing, next(self._model.parameters()).device)
        return sum((cut.stop - cut.start) * max(2, int(packing.sizes[cut.start])) for cut in cuts)

    def pause(self) -> None:
        """Run padded until `resume`."""
        self._dispatcher.detach()

    def resume(self) -> None:
        """Skip padding again after `pause`, unless this skipper was removed."""
        self._dispatcher.detach()
        if not self._removed:
            self._dispatcher.attach(self)

    def remove(self) -> None:
        """Leave the model as it was found."""
        self._removed = True
        self._dispatcher.detach()
        self._dispatcher.host = Host()
        while self._displaced:
            self._displaced.pop().resume()

    def __enter__(self) -> "Skipper":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
