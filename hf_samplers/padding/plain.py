"""Skip padding in a training loop of one's own."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..base.log import logger
from .skipper import Skipper, skippers_on
from .trial import choose_layout


def _several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def _gather(value: Any) -> list[Any]:
    if not _several_ranks():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def skip_padding(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    layout: str = "auto",
    group_cost: float | None = None,
) -> Skipper:
    """Make `model` skip its padding, if a trial on `batch` shows that the result stays the same.

    The model is changed in place, and its inputs and outputs keep their padded shapes. Call it on
    every rank, before or after `accelerator.prepare`.

    Args:
        model (`torch.nn.Module`): A Transformers model, or a module that holds some.
        batch (`Mapping`): A batch from your collator, which is run as `model(**batch)`.
        layout (`str`, defaults to `"auto"`): `"auto"`, `"flat"`, `"groups"` or `"off"`. A forced
            layout that fails the trial raises `ValueError`.
        group_cost (`float`, *optional*): What one more group costs in the `groups` layout, in
            tokens. Defaults to 64 on the CPU and 2,048 on an accelerator.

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

    def run(probe: Mapping[str, Any]) -> Any:
        device = next(model.parameters()).device
        inputs = {
            name: value.to(device, copy=True) if isinstance(value, Tensor) else value
            for name, value in probe.items()
        }
        output = model(**inputs)
        loss = output.get("loss") if isinstance(output, Mapping) else None
        return output if loss is None else loss

    verdict = choose_layout(model, batch, run, asked=layout, gather=_gather)
    for earlier in skippers_on(model):
        earlier.remove()
    skipper = Skipper(model, verdict, group_cost=group_cost)
    if not _several_ranks() or dist.get_rank() == 0:
        logger.info(f"skip_padding={verdict.layout}. {verdict.reason}")
    return skipper
