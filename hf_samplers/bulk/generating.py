"""Stop a function that would have a decoder continue the default collator's padding."""

import sys
from collections.abc import Callable, Mapping
from traceback import walk_stack
from typing import Any

import torch
from torch import nn

from ..base.kinds import is_a
from ..batch import tensor_in
from ..lengths.columns import MASK
from ..lengths.units import TOKENS


def _is_decoder(module: Any) -> bool:
    return (
        is_a(module, "transformers.generation.utils", "GenerationMixin")
        and not module.config.is_encoder_decoder
    )


def refusing_to_continue_padding(function: Callable[[Any], Any], batch: Mapping[str, Any]) -> Any:
    """`function(batch)`. Only a hook on all modules can see which model it calls."""
    ids, mask = tensor_in(batch, TOKENS), tensor_in(batch, MASK)
    if ids is None or mask is None or mask.ndim != 2 or "transformers" not in sys.modules:
        return function(batch)
    if not len(padded := ids[mask[:, -1] == 0]):
        return function(batch)

    def check(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if torch.compiler.is_compiling() or not _is_decoder(module):
            return
        given, own_mask = tensor_in(kwargs, TOKENS), tensor_in(kwargs, MASK)
        is_same = False
        if given is not None and given.shape[1:] == padded.shape[1:]:
            is_same = bool((given[:, None] == padded.to(given.device)).all(-1).any())
        is_masked = own_mask is not None and own_mask.ndim == 2 and not own_mask[:, -1].all()
        callers = (frame.f_code.co_name for frame, _ in walk_stack(None))
        if (is_same or is_masked) and "generate" in callers:
            raise ValueError(
                "generate would continue the short rows from their padding, which the default "
                "collator puts on the right. Pad on the left: load the tokenizer with "
                'padding_side="left", and pass collate_fn=DataCollatorWithPadding(tokenizer).'
            )

    with nn.modules.module.register_module_forward_hook(check, with_kwargs=True):
        return function(batch)
