"""Placeholders for the positions that weren't computed, and the watch for a gradient at them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.overrides import overriding
from .host import upload
from .outputs import tensors_of
from .tape import Tape
from .token_map import TokenMap

READS_PLACEHOLDERS = (
    "The loss reads the model's output at padded positions, which were skipped, and this step "
    "can't be run again. No weight has taken this gradient. Mask those positions in the loss, or "
    'set skip_padding="off" and resume (in a plain loop, leave out skip_padding).'
)
# Larger than most hidden states, so that a maximum picks them, yet harmless to an exponential.
_SCALE = 3.0


@dataclass
class Sightings:
    """What the backward passes of a step showed, by the names of the backbones."""

    read_padding: set[str] = field(default_factory=set)
    read_on_tape: set[str] = field(default_factory=set)  # perhaps without a gradient
    is_wrong: bool = False  # whether the step's gradient is
    observed: set[str] = field(default_factory=set)  # ran padded, and got a gradient
    detached: set[str] = field(default_factory=set)  # ran padded, and got none


class Watch:
    """Gradients are looked at on the device, and the host asks for the result once in a step."""

    def __init__(self) -> None:
        self.raises = False  # from the backward pass, where a step can't be run again
        self.is_spoiled = False
        # Two passes with equal placeholders would have no gradient between them.
        self._generator = torch.Generator().manual_seed(0)
        self._flags: list[tuple[str, bool, Tensor]] = []
        self._observed: list[str] = []
        self._reached: set[int] = set()
        self.tape: Tape | None = None
        self._read_on_tape: set[str] = set()
        self._added: list[tuple[str, np.ndarray, bool]] | None = None  # in a call that is followed

    @property
    def has_seen_backward(self) -> bool:
        return bool(self._reached)

    def placeholders(self, like: Tensor, count: int) -> Tensor:
        """`count` new rows of the shape of those in `like`."""
        shape = count, *like.shape[1:]
        values = _SCALE * torch.randn(shape, generator=self._generator, device="cpu")
        return upload(values.numpy(), like.device).to(like.dtype)

    def unpack(self, backbone: str, packed: Tensor, token_map: TokenMap) -> Tensor:
        """(tokens, ...) to (rows, width, ...), with watched placeholders where no token is."""
        slot, skipped = token_map.slot, token_map.skipped
        if skipped.any():
            # Several rows, since a device adds up the gradients of one row in turn.
            count = int(np.clip(2**16 // packed[0].numel(), 1, 61))
            spare = len(packed) + np.arange(slot.size).reshape(slot.shape) % count
            slot = np.where(skipped, spare, slot)
            packed = torch.cat([packed, needing_gradient(self.placeholders(packed, count), packed)])
        index = upload(slot.ravel().astype(np.int64), packed.device)
        padded = packed.index_select(0, index).unflatten(0, slot.shape)
        self.add(backbone, padded, skipped)
        return padded

    def add(
        self, backbone: str, padded: Tensor, skipped: np.ndarray, has_placeholders: bool = True
    ) -> None:
        if padded.requires_grad and skipped.any():
            padded.register_hook(partial(self._look, backbone, skipped, has_placeholders))
            # A tape is played after the backward pass, too late for a step that can't be run again.
            if self._added is not None and not (self.raises and has_placeholders):
                self._added.append((backbone, skipped, has_placeholders))

    def following(self, call: Callable[[], Any]) -> Any:
        """The output of a library's model. From there on, the tape records the user's code."""
        tape, added = self.tape, list[tuple[str, np.ndarray, bool]]()
        if tape is None:
            return call()
        with tape.paused(), overriding(self, tape=None, _added=added):
            output = call()
            for tensor in tensors_of(output) if added else ():
                # A decoder runs after its encoder, whose batch may have the same shape.
                for backbone, skipped, has_placeholders in reversed(added):
                    if tensor.is_floating_point() and _has_positions(tensor, skipped):
                        tape.follow(tensor, skipped)
                        tape.backbones[backbone] = tape.backbones.get(backbone) or has_placeholders
                        break
        return output

    def play(self, tape: Tape) -> None:
        with tape.paused():
            if tape.reads_padding():
                self._read_on_tape.update(tape.backbones)
                self.is_spoiled |= any(tape.backbones.values())

    def observe(self, backbone: str, outputs: list[Tensor], padding: np.ndarray) -> None:
        """Watch the outputs of a padded pass, as if they had placeholders at `padding`."""
        self._observed.append(backbone)
        for output in outputs:
            output.register_hook(partial(self._reach, len(self._observed) - 1))
            if _has_positions(output, padding):
                self.add(backbone, output, padding, has_placeholders=False)

    def spoil(self, message: str) -> None:
        """Something other than a placeholder has made this step's gradient wrong."""
        if self.raises:
            raise RuntimeError(message)
        self.is_spoiled = True

    def collect(self) -> Sightings:
        """What was seen since the last call. It waits for the device at most once."""
        seen = Sightings(read_on_tape=self._read_on_tape, is_wrong=self.is_spoiled)
        for number, backbone in enumerate(self._observed):
            (seen.observed if number in self._reached else seen.detached).add(backbone)
        if self._flags:
            device = self._flags[0][2].device
            values = torch.stack([flag.to(device) for *_, flag in self._flags]).tolist()
            for (backbone, has_placeholders, _), is_read in zip(self._flags, values, strict=True):
                if is_read:
                    seen.read_padding.add(backbone)
                    seen.is_wrong |= has_placeholders
        self.clear()
        return seen

    def clear(self) -> None:
        self._flags, self._observed, self._reached = [], [], set()
        self._read_on_tape = set()
        self.is_spoiled = False

    def _reach(self, number: int, _: Tensor) -> None:
        self._reached.add(number)

    def _look(
        self, backbone: str, skipped: np.ndarray, has_placeholders: bool, gradient: Tensor | None
    ) -> None:
        if gradient is None:
            return
        values = gradient.detach().reshape(skipped.size, -1)
        # An overflow under float16 leaves NaN, which is neither above nor below zero.
        is_reached = (values.amax(dim=1) > 0) | (values.amin(dim=1) < 0)
        flag = (is_reached & upload(skipped.ravel(), gradient.device)).any()
        if not (self.raises and has_placeholders):
            self._flags.append((backbone, has_placeholders, flag))
        elif flag:
            raise RuntimeError(READS_PLACEHOLDERS)


def _has_positions(output: Tensor, padding: np.ndarray) -> bool:
    """A router's logits have rows and positions in one dimension."""
    return output.shape[:2] == padding.shape or output.shape[:1] == (padding.size,)


def needing_gradient(tensor: Tensor, *others: Tensor) -> Tensor:
    """A frozen backbone's output has no gradient to watch, unless it is made to need one."""
    has_one = any(one.requires_grad for one in (tensor, *others))
    if has_one or not torch.is_grad_enabled() or not tensor.is_floating_point():
        return tensor
    return tensor + tensor.new_zeros(()).requires_grad_()
