"""One call of a backbone on padded rows, as a value from which rows can be selected."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...batch import IGNORED
from ..host import LABELS, upload
from .wrappers import Wrapper

MASK = "attention_mask"
SOURCE = ("encoder_hidden_states", "encoder_attention_mask")
MAIN = ("input_ids", "inputs_embeds", "hidden_states")
# A backbone may be handed these on their way to the loss.
FOR_THE_LOSS = (*LABELS, "num_items_in_batch")
# Qwen3-VL marks the positions of images, and passes lists with a vector for each marked one.
MARKS, MARKED, MARK_NUMBERS = "visual_pos_masks", "deepstack_visual_embeds", "mark numbers"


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
        return next(name for name in MAIN if name in self.per_token)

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
        if MARK_NUMBERS in arguments:
            numbers = arguments.pop(MARK_NUMBERS)[arguments[MARKS]]
            arguments[MARKED] = [vectors[numbers] for vectors in arguments[MARKED]]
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


def columns_of(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Position ids of several axes are one input for each axis."""
    stacks = (values.reshape(*values.shape[:2], -1) for values in inputs.values())
    return [part for stack in stacks for part in np.moveaxis(stack, -1, 0)]
