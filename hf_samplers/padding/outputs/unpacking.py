"""The outputs of one call of a backbone, in the padded shapes and true wherever they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...base.rng import GlobalGenerators
from ..calls.call import Call
from ..calls.model_outputs import LAST, unpacked
from ..host import upload
from ..layouts.packing import Backbone, Forward
from ..token_map import TokenMap
from .missing import BACKBONE
from .origins import Frozen, Origin, check_unchanged, lazily


@dataclass(frozen=True)
class States:
    """A backbone's last hidden states, for a head that wants only some."""

    packed: Tensor
    token_map: TokenMap
    skipped: np.ndarray  # (rows, width). In an observed pass, those that would have been
    padded: Callable[[], Tensor]

    @classmethod
    def whole(cls, padded: Tensor) -> "States":
        token_map = TokenMap.identity(*padded.shape[:2])
        return cls(padded.flatten(0, 1), token_map, token_map.skipped, lambda: padded)


# Returns the states that a head wants, as one row.
Select = Callable[[States], Tensor]


@dataclass(eq=False)
class Unpacker:
    """It outlives the call, for the padded pass that a reader may need."""

    backbone: Backbone
    forward: Forward | None  # for the padded pass. None if this rank can't run one alone
    call: Call
    token_map: TokenMap
    skipped: np.ndarray
    note: Callable[[int], None]
    has_gradient: bool  # whether one may go through that pass
    checks_gradient: bool
    is_compiled: bool
    generators: GlobalGenerators
    tolerance: float  # between the two passes
    _numbers: Iterator[int] = field(default_factory=count)
    _latest: dict[bytes, list[Tensor]] = field(default_factory=dict)

    def unpack(self, select: Select | None, name: str, packed: Tensor) -> Tensor:
        """One output, from its values for the tokens."""
        frozen = self._frozen if self.skipped.any() and self.forward else None
        padded = partial(self._padded, next(self._numbers), packed, frozen)
        if select is None or name != LAST:
            return padded(exposed=True)
        return select(States(packed, self.token_map, self.skipped, padded))

    @cached_property
    def _frozen(self) -> Frozen:
        # The user's code may change its batch in place before it reads the output.
        integers = {
            n: v.clone() for n, v in self.call.per_token.items() if not v.is_floating_point()
        }
        self.call = replace(self.call, per_token=self.call.per_token | integers)
        return Frozen(list(self.backbone.module.modules()), self.generators)

    def _padded(
        self, number: int, packed: Tensor, frozen: Frozen | None, exposed: bool = False
    ) -> Tensor:
        slot = self.token_map.slot
        if not self.skipped.any():
            index = upload(slot.ravel().astype(np.int64), packed.device)
            return packed.index_select(0, index).unflatten(0, slot.shape)
        origin = Origin(
            slot, BACKBONE * self.skipped, self._note, checks_gradient=self.checks_gradient
        )
        origin.is_compiled = self.is_compiled
        if frozen is not None:
            origin.frozen, origin.compute = frozen, partial(self._compute, number, packed.detach())
            origin.has_gradient = self.has_gradient
            if self.has_gradient:
                origin.inputs = [one for one in self.call.tensors() if one.requires_grad]
                origin.weights = [one for one in frozen.weights if one.requires_grad]
        return lazily(origin, packed, exposed=exposed)

    def _note(self, level: int) -> None:
        if level == BACKBONE:  # the others are about logits
            self.note(level)

    def _compute(self, number: int, packed: Tensor, places: np.ndarray, *inputs: Tensor) -> Tensor:
        """An output of the padded pass, on the rows that these positions are in."""
        rows, columns = np.divmod(places, self.call.width)
        rows, row_of = np.unique(rows, return_inverse=True)
        outputs = None if torch.is_grad_enabled() else self._latest.get(rows.tobytes())
        if outputs is None:
            outputs = self._run(rows, inputs)
            if len(outputs) > 1 and not torch.is_grad_enabled():
                self._latest[rows.tobytes()] = outputs
        values, send = outputs[number], partial(upload, device=packed.device)
        slot = self.token_map.slot[rows].ravel().astype(np.int64)
        check_unchanged(packed[send(slot[slot >= 0])], values[send(slot >= 0)], self.tolerance)
        return values[send(row_of * self.call.width + columns)]

    def _run(self, rows: np.ndarray, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        assert self.forward is not None
        originals = (id(one) for one in self.call.tensors() if one.requires_grad)
        given = dict(zip(originals, inputs, strict=False))
        swapped: dict[str, Any] = {
            name: tree_map_only(
                Tensor, lambda one: given.get(id(one), one), getattr(self.call, name)
            )
            for name in ("per_token", "per_row", "options")
        }
        with self.backbone.not_reentrant():
            output = self.forward(**replace(self.call, **swapped).select(rows).arguments)
        outputs: list[Tensor] = []

        def keep(_: str, values: Tensor) -> Tensor:
            outputs.append(values)
            return values[None]

        unpacked([output], (len(rows), self.call.width), keep)
        return outputs
