"""Read a backbone's arguments into a `Call`: which positions are real, and which are the same."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Cache

from ...batch import IGNORED
from ..host import HostCopies
from ..reasons import Reason, Unsupported
from ..token_map import map_tokens
from .call import (
    FOR_THE_LOSS,
    MAIN,
    MARK_NUMBERS,
    MARKED,
    MARKS,
    MASK,
    SOURCE,
    Call,
    Outer,
    columns_of,
    row_ends,
    targets_of,
)
from .model_outputs import CACHES


def without_cache(arguments: dict[str, Any], outermost: dict[str, Any]) -> dict[str, Any]:
    """An outer model may start an empty cache that its caller didn't ask for."""
    if any(outermost.get(name) is not None for name in CACHES):
        raise Unsupported(Reason.UNKNOWN_INPUT, "a cache")
    if outermost.get("use_cache"):
        raise Unsupported(Reason.CACHE)
    return {
        name: value
        for name, value in arguments.items()
        if not isinstance(value, Cache) or value.get_seq_length()
    }


def read_call(arguments: dict[str, Any], outer: Outer, host: HostCopies, shares: bool) -> Call:
    """Raises `Unsupported` for a call that isn't rows of tokens with a mask."""
    shape = _shape_of_tokens(arguments)
    if _is_packed(arguments, outer):
        raise Unsupported(Reason.NOT_WORTH_IT)
    arguments, ready_masks = _without_ready_masks(arguments, outer, shape)
    per_token, per_row, options = _sorted_by_shape(arguments, shape)
    labels = _labels_for(arguments, outer, host, shape)
    wrapper = outer.wrapper if "inputs_embeds" in per_token else None
    given = {name: one for name, one in per_token.items() if name not in (MASK, MARK_NUMBERS)}
    integers = {name: one for name, one in given.items() if not one.is_floating_point()}
    inputs = wrapper.identities(per_token["inputs_embeds"]) if wrapper and shares else {}
    if not shares or per_row or not (inputs or len(integers) == len(given)):
        integers, inputs = {}, {}
    host.fetch([arguments.get(MASK), per_row.get(SOURCE[1]), *labels.values(), *integers.values()])

    on_host = {name: host.read(value).reshape(shape) for name, value in labels.items()}
    if MASK in per_token:
        mask = _read_mask(arguments[MASK], host, shape)
    elif SOURCE[0] in per_row:
        # A decoder needs no mask, since its padding follows its last label.
        ends = row_ends(on_host["labels"] != IGNORED).clip(1) if "labels" in labels else shape[1]
        mask = np.arange(shape[1]) < np.broadcast_to(ends, shape[0])[:, None]
    elif inputs or "input_ids" in integers:
        # Every position is real, and the rows may still share a prefix.
        mask = np.ones(shape, bool)
        per_token[MASK] = torch.ones(
            shape, dtype=torch.long, device=next(iter(given.values())).device
        )
    else:
        raise Unsupported(Reason.NO_MASK)
    source_ends = None
    if SOURCE[1] in per_row:
        source_ends = row_ends(_read_mask(per_row[SOURCE[1]], host, per_row[SOURCE[0]].shape[:2]))
    inputs |= {name: host.read(value) for name, value in integers.items()}
    scored = scored_padding(mask, on_host, outer.shifts)
    call = Call(mask, scored, per_token, per_row, options, inputs, source_ends, ready_masks)
    return replace(_with_reach(call), wrapper=wrapper)


def _with_reach(call: Call) -> Call:
    """Positions that see later ones, as an image's do, are the same only if those are as well."""
    masks = [one for one in tree_leaves(call.ready_masks) if one is not None]
    if not masks:
        return call
    allowed = ((one == 0 if one.is_floating_point() else one)[:, 0] for one in masks)
    lasts = [call.width - 1 - one.flip(-1).view(torch.uint8).argmax(-1) for one in allowed]
    last = torch.stack([one.expand(call.rows, -1) for one in lasts]).amax(0).cpu().numpy()
    columns = np.arange(call.width)
    reach = np.maximum.accumulate(np.maximum(columns, last * call.mask), axis=1)
    if (reach == columns).all():
        return call
    on_host = dict(call.on_host)
    if on_host:
        ends = np.where(reach == columns, columns, call.width - 1)
        ends = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1]
        slot = map_tokens(call.mask, None, columns_of(on_host))[0].slot
        on_host["ahead"] = np.where(ends > columns, np.take_along_axis(slot, ends, axis=1), -1)
    return replace(call, on_host=on_host, looks_ahead=True)


def _is_packed(arguments: dict[str, Any], outer: Outer) -> bool:
    """Whether the collator has packed the rows, which it then tells by their positions."""
    arguments = outer.arguments if outer.wrapper else arguments
    has_mask = arguments.get(MASK) is not None or arguments.get(SOURCE[0]) is not None
    return not has_mask and arguments.get("position_ids") is not None


def _shape_of_tokens(arguments: dict[str, Any]) -> torch.Size:
    main = next((one for one in map(arguments.get, MAIN) if one is not None), None)
    is_rows = isinstance(main, Tensor) and main.ndim == 2 + main.is_floating_point()
    if main is None or not is_rows or not main.numel():
        raise Unsupported(Reason.UNKNOWN_INPUT, "no rows of tokens")
    return main.shape[:2]


def _without_ready_masks(
    arguments: dict[str, Any], outer: Outer, shape: torch.Size
) -> tuple[dict[str, Any], Any]:
    """A vision-language model may build its masks first. Its own argument shows the padding."""
    given, plain = arguments.get(MASK), outer.arguments.get(MASK)
    if given is None or (isinstance(given, Tensor) and given.ndim != 4):
        return arguments, None
    masks = [mask for mask in tree_leaves(given) if mask is not None]
    is_plain = getattr(plain, "shape", None) == shape or (plain is None and outer.wrapper)
    if not is_plain or not all(map(torch.is_tensor, masks)):
        raise Unsupported(Reason.NO_MASK)
    # Flash attention's masks stay two-dimensional.
    return arguments | {MASK: plain}, given if all(mask.ndim == 4 for mask in masks) else None


def _sorted_by_shape(arguments: dict[str, Any], shape: torch.Size) -> tuple[dict[str, Any], ...]:
    """The arguments for each token, those for each row, and the options."""
    rows, width = shape
    per_token, per_row, options = {}, {}, dict[str, Any]()
    for name, value in arguments.items():
        if name == "logits_to_keep":
            options[name] = 0  # a backbone may return fewer positions for it, and need not
        elif name in FOR_THE_LOSS or isinstance(value, bool | int | float | str | None):
            options[name] = value
        elif name == MARKED:
            options[name] = value
            per_token[MARK_NUMBERS] = arguments[MARKS].flatten().cumsum(0).view(shape) - 1
        elif not isinstance(value, Tensor):
            raise Unsupported(Reason.UNKNOWN_INPUT, name)
        elif value.ndim == 0:
            options[name] = value
        elif (
            len(value) == rows
            and (name in SOURCE or value.shape[1:2] != (width,))
            and name != "position_ids"
        ):
            per_row[name] = value
        else:
            if name == "position_ids" and value.ndim == 3:
                value = value.movedim(0, -1)  # time, height and width come first
            if value.shape[:2] not in (shape, (1, width)):
                raise Unsupported(Reason.UNKNOWN_INPUT, name)
            per_token[name] = value.expand(rows, *value.shape[1:])
    return per_token, per_row, options


def _labels_for(
    arguments: dict[str, Any], outer: Outer, host: HostCopies, shape: torch.Size
) -> dict[str, Tensor]:
    """The labels that belong to this backbone's positions."""
    is_decoder = arguments.get(SOURCE[0]) is not None
    if outer.is_seq2seq and not is_decoder:
        return {}
    labels = outer.labels() or host.labels_beside(outer.arguments.get(MASK, arguments.get(MASK)))
    return {
        name: value
        for name, value in labels.items()
        if value.shape[-1:] == shape[1:] and value.numel() == shape.numel() and value.ndim > 1
    }


def _read_mask(mask: Tensor, host: HostCopies, shape: torch.Size) -> np.ndarray:
    values = host.read(mask)
    if values.shape != shape or values.min() < 0 or values.max() > 1:
        raise Unsupported(Reason.NO_MASK)
    return values == 1


def scored_padding(mask: np.ndarray, labels: dict[str, np.ndarray], shifts: bool) -> np.ndarray:
    """A causal model scores a token from the position before it, which may be padding."""
    allowed = np.zeros_like(mask)
    if shifts:
        allowed[:, :-1] = mask[:, 1:] & ~mask[:, :-1]
    if not labels:
        return allowed
    scored = (targets_of(labels, shifts) != IGNORED) & ~mask
    if (scored & ~allowed).any():
        raise Unsupported(Reason.PADDING_LABELS)
    return scored
