"""Where a lazy output's values come from, and where its gradient goes."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...base import internals
from ...base.overrides import overriding
from ...base.rng import GlobalGenerators, fork_rng
from ..host import upload
from .lazy import LazyPadded, OpaquePadded, ReadTooLateError, Trail
from .missing import BACKBONE, HEAD, level_of

_CANNOT = (
    "Your code depends on a model's output at positions that were skipped, {}. Mask those "
    'positions, or set skip_padding="off" (in a plain loop, leave out skip_padding).'
)
_SHARDED = _CANNOT.format("which one rank of a sharded model can't compute alone")
_UNSEEN = _CANNOT.format("through a gradient that nothing had announced")
_REGISTRIES = ("_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_TORCHS = frozenset(vars(nn.Module()))
_PARTS = 4  # of the rows, which run one after the other to need less memory


def _attributes(module: nn.Module) -> dict[str, Any]:
    own = vars(module)
    # An adapter's scaling is in a dict that changes in place.
    others = (name for name in own.keys() - _TORCHS if type(own[name]) in (dict, list))
    return own | {name: own[name].copy() for name in (*_REGISTRIES, *others)}


class Frozen:
    """Some modules as they are now: their modes, adapters, autocast and random generators."""

    def __init__(self, modules: Sequence[nn.Module], generators: GlobalGenerators) -> None:
        self._modules = {module: _attributes(module) for module in modules}
        held = (own["_parameters"].values() for own in self._modules.values())
        self.weights = list({id(w): w for own in held for w in own if w is not None}.values())
        self._data = {id(weight): weight.data for weight in self.weights}  # which code may swap
        self.has_stepped = False  # a fused optimizer leaves the weights' versions as they are
        self.is_evaluating = not (modules[0].training or torch.is_grad_enabled())
        self._versions: int | None = sum(map(internals.version_of, self.weights))
        self._generators = generators
        kind = generators.device.type if generators.device else "cpu"
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @property
    def is_stale(self) -> bool:
        now = sum(map(internals.version_of, self.weights))
        return self._versions is not None and (self.has_stepped or self._versions != now)

    def is_current(self) -> bool:
        """Whether a pass would now compute the same."""
        kind, *autocast = self._autocast
        if autocast != [torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)]:
            return False
        try:
            is_same = all(vars(module) == own for module, own in self._modules.items())
        except RuntimeError:  # which comparing two different tensors raises
            return False
        return is_same and not self.is_stale and all(self.as_it_was(w) is w for w in self.weights)

    def copy_weights(self) -> None:
        """So that they outlast an update."""
        trained = (weight for weight in self.weights if weight.requires_grad)
        self._data |= {id(weight): self._data[id(weight)].clone() for weight in trained}
        self._versions = None

    def as_it_was(self, weight: Tensor) -> Tensor:
        data = self._data.get(id(weight))
        if data is None or data.data_ptr() == weight.data_ptr():
            return weight
        return data.detach().requires_grad_(weight.requires_grad)

    @contextmanager
    def restored(self, aliases: dict[int, Tensor]) -> Iterator[None]:
        """`aliases` take the places of the weights with those ids."""
        if self.is_stale:
            raise ReadTooLateError("the weights have changed")
        with ExitStack() as stack:
            for module, own in self._modules.items():
                weights = {
                    name: aliases[id(w)] if id(w) in aliases else self.as_it_was(w)
                    for name, w in own["_parameters"].items()
                }
                stack.enter_context(overriding(module, **own | {"_parameters": weights}))
            stack.enter_context(torch.autocast(*self._autocast, cache_enabled=False))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(fork_rng(device=self._generators.device))
            self._generators.restore()
            yield


@dataclass(eq=False)
class Origin:
    """One output of one call, by position. The graph keeps it, so it holds nothing large."""

    slot: np.ndarray  # (rows, width): a position's place among the computed values, or -1
    missing: np.ndarray  # likewise: its level. A padded run that is observed has values for all
    note: Callable[[int], None]  # called with the level that someone needs, or 0 for any read
    # The true values at some positions, from `inputs` and the frozen modules. None if sharded.
    compute: Callable[..., Tensor] | None = None
    frozen: Frozen | None = None
    inputs: Sequence[Tensor] = ()
    weights: Sequence[Tensor] = ()  # those of `frozen` that a gradient may go to
    has_gradient: bool = True  # whether these are all that it would go to
    checks_gradient: bool = True
    is_compiled: bool = False
    filled: list[np.ndarray] = field(default_factory=list)  # in the parts that were computed
    level: int = 0  # up to which that is done
    demanded: int = 0

    @property
    def is_whole(self) -> bool:
        return np.array_equal(self.slot.ravel(), np.arange(self.slot.size))

    def parts(self, level: int) -> list[np.ndarray]:
        wanted = (self.slot < 0) & (self.missing > self.level) & (self.missing <= level)
        rows = np.flatnonzero(wanted.any(axis=1))
        places = np.arange(wanted.size).reshape(wanted.shape)
        parts = np.array_split(rows, min(_PARTS, len(rows))) if len(rows) else []
        return [places[part][wanted[part]] for part in parts]

    def gradients(self, gradient: Tensor, count: int) -> list[Tensor | None]:
        """For the `count` computed values, and for each input and weight."""
        rows, slot = gradient.flatten(0, 1), self.slot.ravel()

        def at(places: np.ndarray) -> Tensor:
            return rows.index_select(0, upload(places, rows.device))

        unread = np.flatnonzero(self.missing > self.demanded * self.has_gradient)
        # An overflow under float16 leaves NaN, which is neither above nor below zero.
        is_checked = self.checks_gradient or self.filled
        if is_checked and len(unread) and (at(unread).abs() > 0).any():
            self.note(BACKBONE)
            if not (self.level == BACKBONE and self.has_gradient) and (slot[unread] < 0).any():
                raise RuntimeError(_UNSEEN)
        if self.is_whole:
            spare = rows.new_zeros(count - len(rows), *rows.shape[1:])
            own = torch.cat([rows, spare]) if len(spare) else rows
            return [own, *[None] * (len(self.inputs) + len(self.weights))]
        known = np.flatnonzero(slot >= 0)
        index = upload(slot[known].astype(np.int64), rows.device)
        own = rows.new_zeros(count, *rows.shape[1:]).index_add_(0, index, at(known))
        totals: list[Any] = [None] * (len(self.inputs) + len(self.weights))
        for places in self.filled if totals else ():
            found = self._through(places, at(places))
            pairs = zip(totals, found, strict=True)
            totals = [b if a is None else a if b is None else a + b for a, b in pairs]
        return [own, *totals]

    def _through(self, places: np.ndarray, gradient: Tensor) -> list[Tensor | None]:
        """Runs the part again. Aliases get its gradient, so that no weight's hook fires twice."""
        assert self.compute is not None and self.frozen is not None
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            given = (*self.inputs, *map(self.frozen.as_it_was, self.weights))
            aliases = [one.view_as(one) for one in given]
            inputs, weights = aliases[: len(self.inputs)], aliases[len(self.inputs) :]
            with self.frozen.restored(dict(zip(map(id, self.weights), weights, strict=True))):
                values = self.compute(places, *inputs)
                wanted = [one for one in aliases if one.requires_grad]
                options = {"allow_unused": True, "create_graph": again}
                has_graph = wanted and values.requires_grad
                found = iter(
                    torch.autograd.grad(values, wanted, gradient, **options) if has_graph else ()
                )
        return [next(found, None) if one.requires_grad else None for one in aliases]


class _Values:
    """What has been computed of an output. It lives only as long as a tensor that shows it."""

    def __init__(self, origin: Origin, known: Tensor, watch: Callable[[], None]) -> None:
        self.origin, self.watch, self.note = origin, watch, origin.note
        self.is_whole, self._known = origin.is_whole, known
        self._later: list[Tensor] = []

    @property
    def demanded(self) -> int:
        return self.origin.demanded

    @demanded.setter
    def demanded(self, level: int) -> None:
        self.origin.demanded = level

    def dense(self) -> Tensor:
        """A computed token stands in for a missing one, so that it is as finite as the true one."""
        slot, device = self.origin.slot, self._known.device
        self.note(0)
        if self.is_whole:
            return self._known[: slot.size].unflatten(0, slot.shape)
        index = np.where(slot < 0, 0, slot).ravel().astype(np.int64)
        rows = self._known.index_select(0, upload(index, device))
        for places, values in zip(self.origin.filled, self._later, strict=True):
            rows.index_copy_(0, upload(places, device), values.to(rows.dtype))
        return rows.unflatten(0, slot.shape)

    def fill(self, level: int) -> bool:
        origin = self.origin
        parts, values = origin.parts(level), []
        for places in parts:
            if origin.compute is None or origin.frozen is None:
                raise RuntimeError(_SHARDED)
            with torch.inference_mode(False), torch.no_grad(), origin.frozen.restored({}):
                values.append(origin.compute(places, *origin.inputs))
        self._later += values
        origin.filled += parts
        origin.level = max(origin.level, level)
        return bool(parts)


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: _Values, known: Tensor, *others: Tensor) -> Tensor:
        ctx.origin, ctx.count, ctx.others = values.origin, len(known), len(others)
        ctx.set_materialize_grads(False)
        missing = torch.from_numpy(values.origin.missing.astype(np.uint8))
        shape = (*missing.shape, *known.shape[1:])
        kind = OpaquePadded if values.origin.is_compiled else LazyPadded
        output = kind(known, missing[(..., *[None] * (known.ndim - 1))], shape)
        output.trail = Trail(values, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            gradients = [None] * (1 + ctx.others)
        else:
            gradients = ctx.origin.gradients(gradient, ctx.count)
        if not internals.keeps_graph():
            ctx.origin = None  # a loop may keep its losses, and so this node
        return None, *gradients


def check_unchanged(computed: Tensor, again: Tensor, tolerance: float) -> None:
    """Nothing else shows a weight that was written to through `data`."""
    computed, again = computed.float(), again.float()
    if (computed - again).norm() > tolerance * computed.norm():
        raise ReadTooLateError("the model has changed")


def lazily(
    origin: Origin, known: Tensor, watch: Callable[[], None] = lambda: None, exposed: bool = True
) -> LazyPadded:
    """The (rows, width, ...) output. `watch` is called if someone wants to see its gradient."""
    values = _Values(origin, known.detach(), watch)
    output = _Root.apply(values, known, *origin.inputs, *origin.weights)
    if exposed:
        Trail.exposed.add(output.trail)
    return output


def _kept() -> list[tuple[Trail, int, list[Origin]]]:
    """The trails of outputs that someone still holds, with what those lack and where from."""
    kept = []
    for trail in list(Trail.exposed):
        origins = [values.origin for values in trail.sources]  # type: ignore[attr-defined]
        level = max((level_of(one.lacking()) for one in trail.tensors.values()), default=0)
        if level and not any(one.frozen and one.frozen.is_stale for one in origins):
            kept.append((trail, level, origins))
    return kept


def settle() -> None:
    """Make the outputs that someone still holds true, while the weights are those of their pass."""
    if _kept():
        gc.collect()  # what is decided must not depend on when garbage happens to be collected
        for trail, level, _ in _kept():
            with suppress(ReadTooLateError):  # which only a real read deserves
                trail.demand(level)


def before_update(stepped: set[int], is_first: bool) -> None:
    """For a loop, which always holds its latest outputs. `stepped` has the ids of the weights.

    The first step's are made true, and show whether the loop reads them afterwards.
    """
    for trail, level, origins in _kept():
        inner = [one for origin in origins for one in origin.inputs if isinstance(one, LazyPadded)]
        origins += [values.origin for one in inner for values in one.trail.sources]  # type: ignore[attr-defined]
        frozen = [one.frozen for one in origins if one.frozen]
        frozen = [one for one in frozen if not stepped.isdisjoint(map(id, one.weights))]
        with suppress(ReadTooLateError):
            if any(one.is_evaluating for one in frozen):
                trail.demand(level)
            elif frozen and is_first:
                trail.fill(level)
            elif frozen and origins[0].frozen in frozen and origins[0].parts(HEAD):
                _keep_the_head(trail, origins[0])
        for one in frozen:
            one.has_stepped = True


def _keep_the_head(trail: Trail, origin: Origin) -> None:
    """Logits stay readable at the real positions, in no more memory than the stock ones take."""
    size = max(tensor.numel() for tensor in trail.tensors.values())
    if origin.frozen and sum(weight.numel() for weight in origin.weights) <= size:
        origin.frozen.copy_weights()
    else:
        trail.fill(HEAD)
