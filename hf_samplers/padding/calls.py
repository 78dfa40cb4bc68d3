"""One call of a backbone on padded rows, read into a value from which rows can be selected."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache

from ..batch import IGNORED
from .host import LABELS, HostCopies, upload
from .outputs import CACHES
from .reasons import Reason, Unsupported
from .token_map import map_tokens
from .wrappers import Wrapper

MASK = "attention_mask"
SOURCE = ("encoder_hidden_states", "encoder_attention_mask")
_MAIN = ("input_ids", "inputs_embeds", "hidden_states")
# A backbone may be handed these on their way to the loss.
FOR_THE_LOSS = (*LABELS, "num_items_in_batch")
# Qwen3-VL marks the positions of images, and passes lists with a vector for each marked one.
_MARKS, _MARKED, _MARK_NUMBERS = "visual_pos_masks", "deepstack_visual_embeds", "mark numbers"


@dataclass(frozen=True, eq=False)
class Call:
    """`per_token` has tensors of (rows, width, ...), and `options` those of neither."""

    mask: np.ndarray  # the real positions
    scored: np.ndarray  # masked positions that a label reads, as the one before a left-padded row
    per_token: dict[str, Tensor]
    per_row: dict[str, Tensor]
    options: dict[str, Any]
    # Integer inputs that are on the host, if all are. Only then can rows share tokens.
    on_host: dict[str, np.ndarray] = field(default_factory=dict)
    source_ends: np.ndarray | None = None  # for a decoder: where each row's source ends
    ready_masks: Any = None  # 4-D masks that an outer model built, alone or by the layers' types
    looks_ahead: bool = False  # whether those let a position see a later one
    sizes: Sequence[int] = ()  # the positions of each batch, if the rows are those of several
    wrapper: Wrapper | None = None  # that has embedded the tokens

    @property
    def rows(self) -> int:
        return self.mask.shape[0]

    @property
    def width(self) -> int:
        return self.mask.shape[1]

    @property
    def main(self) -> str:
        return next(name for name in _MAIN if name in self.per_token)

    @property
    def device(self) -> torch.device:
        return self.per_token[self.main].device

    @property
    def source_width(self) -> int:
        """The width of the encoder's output, if this is a decoder's call."""
        return self.per_row[SOURCE[0]].shape[1] if SOURCE[0] in self.per_row else 0

    @cached_property
    def needed(self) -> np.ndarray:
        """The positions whose output must be true."""
        return self.mask | self.scored

    @cached_property
    def gaps(self) -> np.ndarray:
        """For each row: 0 if it is padded only on the right, 1 on the left too, 2 with holes."""
        starts = self.mask[:, 1:] & ~self.mask[:, :-1]
        return np.minimum(starts.sum(axis=1) + (starts.any(axis=1) & self.mask[:, 0]), 2)

    def tensors(self) -> list[Tensor]:
        leaves = tree_leaves((self.per_token, self.per_row, self.options))
        return [one for one in leaves if isinstance(one, Tensor)]

    @property
    def arguments(self) -> dict[str, Any]:
        ready = {} if self.ready_masks is None else {MASK: self.ready_masks}
        return self.arguments_with(self.per_token) | ready

    def arguments_with(self, per_token: dict[str, Tensor]) -> dict[str, Any]:
        """Keywords for the backbone, with other tensors for the positions."""
        arguments = {**self.options, **self.per_row, **per_token}
        if (positions := per_token.get("position_ids")) is not None and positions.ndim == 3:
            arguments["position_ids"] = positions.movedim(-1, 0)
        if _MARK_NUMBERS in arguments:
            numbers = arguments.pop(_MARK_NUMBERS)[arguments[_MARKS]]
            arguments[_MARKED] = [vectors[numbers] for vectors in arguments[_MARKED]]
        return arguments

    def select(self, rows: np.ndarray, width: int = 0, starts: Any = 0) -> "Call":
        """These rows. With a `width`, only that many columns of each, from its start on."""
        columns = np.reshape(starts, (-1, 1)) + np.arange(width or self.width)
        places = rows[:, None], np.broadcast_to(columns, (len(rows), columns.shape[1]))
        row, column = (upload(part, self.device) for part in places)

        def cut(mask: Tensor) -> Tensor:
            heads = mask.expand(self.rows, -1, -1, -1).movedim(1, -1)
            return heads[row[..., None], column[..., None], column[:, None]].movedim(-1, 1)

        return Call(
            self.mask[places],
            self.scored[places],
            {name: value[row, column] for name, value in self.per_token.items()},
            {name: value[row[:, 0]] for name, value in self.per_row.items()},
            self.options,
            {name: value[places] for name, value in self.on_host.items()},
            None if self.source_ends is None else self.source_ends[rows],
            tree_map_only(Tensor, cut, self.ready_masks),
            self.looks_ahead,
        )

    def without_source_padding(self) -> "Call":
        if self.source_ends is None:
            return self
        cut = {name: self.per_row[name][:, : self.source_ends.max()] for name in SOURCE}
        return replace(self, per_row=self.per_row | cut)


@dataclass(frozen=True)
class Outer:
    """What the calls around a backbone's were given, and what kind of model they are of."""

    arguments: dict[str, Any] = field(default_factory=dict)
    is_seq2seq: bool = False
    # Whether it is a language model that scores each token from the position before it.
    shifts: bool = False
    wrapper: Wrapper | None = None

    def labels(self) -> dict[str, Tensor]:
        given = {name: self.arguments.get(name) for name in LABELS}
        return {name: value for name, value in given.items() if isinstance(value, Tensor)}


def given_names(arguments: Mapping[str, Any]) -> str:
    """Calls with the same text here are of one kind."""
    given = (name for name, value in arguments.items() if value is not None and value is not False)
    return " ".join(sorted(given))


def row_ends(mask: np.ndarray) -> np.ndarray:
    """The column after each row's last true one."""
    return (mask * np.arange(1, mask.shape[1] + 1)).max(axis=1)


def targets_of(labels: Mapping[str, np.ndarray], shifts: bool) -> np.ndarray:
    """The label that each position's output is scored against."""
    if "shift_labels" in labels:
        return labels["shift_labels"]
    if not shifts:
        return labels["labels"]
    return np.pad(labels["labels"][:, 1:], [(0, 0), (0, 1)], constant_values=IGNORED)


def without_cache(arguments: dict[str, Any], outermost: dict[str, Any]) -> dict[str, Any]:
    """An outer model may start an empty cache that its caller didn't ask for."""
    if outermost.get("use_cache") or any(outermost.get(name) is not None for name in CACHES):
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
    given = {name: one for name, one in per_token.items() if name not in (MASK, _MARK_NUMBERS)}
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


def columns_of(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Position ids of several axes are one input for each axis."""
    stacks = (values.reshape(*values.shape[:2], -1) for values in inputs.values())
    return [part for stack in stacks for part in np.moveaxis(stack, -1, 0)]


def _is_packed(arguments: dict[str, Any], outer: Outer) -> bool:
    """Whether the collator has packed the rows, which it then tells by their positions."""
    arguments = outer.arguments if outer.wrapper else arguments
    has_mask = arguments.get(MASK) is not None or arguments.get(SOURCE[0]) is not None
    return not has_mask and arguments.get("position_ids") is not None


def _shape_of_tokens(arguments: dict[str, Any]) -> torch.Size:
    main = next((one for one in map(arguments.get, _MAIN) if one is not None), None)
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
        elif name == _MARKED:
            options[name] = value
            per_token[_MARK_NUMBERS] = arguments[_MARKS].flatten().cumsum(0).view(shape) - 1
        elif not isinstance(value, Tensor):
            raise Unsupported(Reason.UNKNOWN_INPUT, name)
        elif value.ndim == 0:
            options[name] = value
        elif len(value) == rows and (name in SOURCE or value.ndim == 1):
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
