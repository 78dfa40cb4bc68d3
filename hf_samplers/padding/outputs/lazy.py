"""An output that knows which of its elements weren't computed, and gets them before they count.

It sits below autograd, so it has the stock tensor's place in the graph. Operations that have a rule
in `missing.py` run on stand-ins, and give a plain tensor once nothing is missing. They are logged.
For any other, the true values are computed, and the trail is played again on those.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ...base import internals
from ...base.trusted import is_own
from .missing import BACKBONE, NOTHING, VIEWS, Partial, compact, follow, level_of, name_of

_COPIES = ("_to_copy", "alias", "clone", "detach")  # as Accelerate, DDP and ZeRO-3 make of outputs
_BLIND = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")}
_BLIND |= {f"new_{kind}" for kind in ("empty", "zeros", "ones", "full", "empty_strided")}
_BLIND |= {"is_same_size", "is_pinned", "_is_all_true"}  # the last only validates arguments
_MOST_COPIED = 2**20  # elements of an operand, such as a mask, that the trail keeps a copy of
_numbers = count()
_thread = threading.local()


class ReadTooLateError(RuntimeError):
    def __init__(self, change: str) -> None:
        super().__init__(
            f"Your code reads a model's output at positions that were skipped, and {change} since "
            "the model ran, so their values can't be computed any more. Read it before that, or "
            'mask it. Later calls run padded; skip_padding="off" does so from the start.'
        )


class Source(Protocol):
    """The values of one output of one call."""

    demanded: int  # the level up to which someone has needed them
    is_whole: bool  # whether all were computed, in a pass that is only observed

    def dense(self) -> Tensor: ...

    def fill(self, level: int) -> bool: ...

    def note(self, level: int) -> None: ...

    def watch(self) -> None: ...


@dataclass(frozen=True)
class _Result:
    number: int


class _Operand:
    """A tensor that a logged operation took, as it was then."""

    def __init__(self, tensor: Tensor) -> None:
        is_small = compact(tensor).numel() <= _MOST_COPIED
        copy = compact(tensor).clone().expand(tensor.shape) if is_small else tensor
        self._tensor = internals.detached(copy)
        self._version = internals.version_of(self._tensor)

    def read(self) -> Tensor:
        if internals.version_of(self._tensor) != self._version:
            raise ReadTooLateError("a tensor that it was combined with has changed")
        return self._tensor


class Trail:
    """What has been done to some outputs, and the tensors from it that are still alive."""

    exposed: "WeakSet[Trail]" = WeakSet()  # those whose tensors the user's code may hold

    def __init__(self, source: Source | None, output: "LazyPadded") -> None:
        self.sources = [source] if source else []
        self.tensors = WeakValueDictionary({output.number: output})
        self.has_narrowed = False  # a write in place has made a mask smaller than its views'
        self.entries: list[tuple[Any, Any, list[int]]] = [
            (one.dense, ((), {}), [output.number]) for one in self.sources
        ]

    @property
    def level(self) -> int:
        return min((source.demanded for source in self.sources), default=BACKBONE)

    @property
    def is_true(self) -> bool:
        """Whether its values are final, so that it is never played again."""
        return all(one.is_whole or one.demanded == BACKBONE for one in self.sources)

    def add(self, func: Any, arguments: Any, results: Iterable["LazyPadded"]) -> None:
        def kept(tensor: Tensor) -> Any:
            is_ours = isinstance(tensor, LazyPadded) and tensor.trail is self
            return _Result(tensor.number) if is_ours else _Operand(tensor)  # type: ignore[attr-defined]

        numbers = []
        for result in results:
            result.trail, self.tensors[result.number] = self, result
            numbers.append(result.number)
        if not self.is_true or any(one.held is None for one in self.tensors.values()):
            self.entries.append((func, tree_map_only(Tensor, kept, arguments), numbers))

    def absorb(self, other: "Trail") -> None:
        self.sources += [one for one in other.sources if one not in self.sources]
        if other.is_true:
            return  # its tensors are operands like any other
        self.has_narrowed |= other.has_narrowed
        self.entries += other.entries
        for tensor in other.tensors.values():
            tensor.trail, self.tensors[tensor.number] = self, tensor

    def demand(self, level: int) -> None:
        """Someone depends on the missing elements up to this level."""
        if level <= self.level:
            return
        for source in self.sources:
            source.note(level)
        self.fill(level)
        if level == BACKBONE:
            for tensor in self.tensors.values():
                tensor.value()
            self.entries = []
        for source in self.sources:
            source.demanded = max(source.demanded, level)

    def fill(self, level: int) -> None:
        has_changed = sum(source.fill(level) for source in self.sources)
        if has_changed and any(one.held is not None for one in self.tensors.values()):
            self.play()

    def play(self) -> None:
        values: dict[int, Tensor] = {}
        last_use: dict[int, int] = {}
        alive = dict(self.tensors)
        for index, (_, arguments, numbers) in enumerate(self.entries):
            used = [one.number for one in tree_leaves(arguments) if isinstance(one, _Result)]
            last_use |= dict.fromkeys([*used, *numbers], index)

        def given(leaf: Any) -> Any:
            if isinstance(leaf, _Result):
                return values[leaf.number]
            return _value(leaf.read()) if isinstance(leaf, _Operand) else leaf

        with torch.inference_mode(False), torch.no_grad(), internals.without_autocast():
            for index, (func, arguments, numbers) in enumerate(self.entries):
                args, kwargs = tree_map(given, arguments)
                values |= zip(numbers, tree_leaves(func(*args, **kwargs)), strict=True)
                values = {n: one for n, one in values.items() if n in alive or last_use[n] > index}
        for number, tensor in alive.items():
            tensor.held = values[number]


class LazyPadded(Tensor):
    """A tensor without storage. `held` has its values, with stand-ins where `missing` says."""

    held: Tensor | None  # None until someone needs any
    missing: Tensor
    trail: Trail
    number: int

    @staticmethod
    def __new__(
        cls, like: Tensor, missing: Tensor, shape: Sequence[int] | None = None
    ) -> "LazyPadded":
        """It holds `like`, or with a `shape` nothing yet."""
        self = internals.without_storage(cls, like, shape)
        self.held = like if shape is None else None
        self.missing = compact(missing) if self.numel() else NOTHING
        self.number = next(_numbers)
        if shape is None and not level_of(self.missing):
            internals.share_memory(self, like)
        return self

    def value(self) -> Tensor:
        if self.held is None:
            self.trail.play()
        assert self.held is not None
        return self.held

    def lacking(self) -> Tensor:
        """The mask of the elements that nobody has depended on yet."""
        level = self.trail.level
        if level == BACKBONE:
            return NOTHING
        return self.missing * (self.missing > level) if level else self.missing

    def make_true(self) -> None:
        self.trail.demand(level_of(self.lacking()))

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """A compiled function gets the true values."""
        with unset_fake_temporarily(), _disable_current_modes():
            self.trail.demand(BACKBONE)
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "LazyPadded":
        tensor = LazyPadded(inner["held"], NOTHING)
        tensor.trail = Trail(None, tensor)
        return tensor

    def watch(self) -> None:
        for source in self.trail.sources:
            source.watch()

    def untyped_storage(self) -> Any:
        if internals.is_tracing():  # the compiler would take the two for one tensor
            return torch.UntypedStorage(self.value().untyped_storage().nbytes(), device="meta")
        return plain(self).untyped_storage()

    def retain_grad(self) -> None:
        self.watch()
        super().retain_grad()

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        if not is_own(hook):
            return super().register_hook(hook)
        self.watch()
        # The hook is part of the graph, which must not keep this tensor alive.
        missing, trail = self.missing, WeakValueDictionary(trail=self.trail)

        def checked(gradient: Tensor) -> Any:
            changed = hook(gradient)
            if changed is not None and (alive := trail.get("trail")):
                alive.demand(level_of(missing * (changed != 0).cpu()))
            return changed

        return super().register_hook(checked)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            args[0].trail.demand(BACKBONE)
            args[0].held, args[0].missing = plain(args[1]).detach(), NOTHING
            args = args[0], cls(args[0].held, NOTHING)
        starts_backward = func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        if starts_backward:
            for output in _lazy_in(args[0]):
                output.make_true()
            for given in _lazy_in((args[1:], kwargs)):
                given.watch()
        was_called = getattr(_thread, "is_called", False)
        _thread.is_called = was_called or not (starts_backward or hasattr(func, "overloadpacket"))
        try:
            return internals.call_plainly(func, args, kwargs or {})
        finally:
            _thread.is_called = was_called

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, node = kwargs or {}, name_of(func), internals.running_node()
        is_custom = internals.in_custom_function(node)
        # torch's derivatives meet a stand-in only where the gradient is zero.
        if node is not None and not (is_custom or name == "detach" or _is_called()):
            return _on_values(func, args, kwargs)
        if name in _BLIND:
            return _on_values(func, args, kwargs)
        if name in _COPIES and args[0].held is None and "memory_format" not in kwargs:
            like = func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), **kwargs)
            result = cls(like, args[0].missing, args[0].shape)
            args[0].trail.add(func, (args, kwargs), [result])
            return result
        if name == "native_dropout" and args[2] is not False and args[1] < 1:
            kept = _on_values(func, args, kwargs)[1]  # the trail must draw nothing
            return torch.ops.aten.native_dropout_backward(args[0], kept, 1 / (1 - args[1])), kept
        # In inference mode, operations arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return _followed(func, args, kwargs, is_custom)


class OpaquePadded(LazyPadded):
    """For a compiled model, whose own frames must pass it on without reading it."""

    __tensor_flatten__ = property()


def _is_called() -> bool:
    """Whether Python code has asked for the running operation, as a hook or a checkpoint may."""
    return getattr(_thread, "is_called", False)


def _lazy_in(tree: Any) -> list[LazyPadded]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, LazyPadded)]


def _value(tensor: Any) -> Any:
    return tensor.value() if isinstance(tensor, LazyPadded) else tensor


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(_value, (args, kwargs))
    return func(*args, **kwargs)


def _operand(tensor: LazyPadded) -> Any:
    return (
        Partial(lacking.expand(tensor.shape)) if level_of(lacking := tensor.lacking()) else tensor
    )


def _followed(func: Any, args: Any, kwargs: dict[str, Any], is_custom: bool) -> Any:
    given, name = _lazy_in((args, kwargs)), name_of(func)
    named, written = internals.arguments_of(func, args, kwargs)
    operands = tree_map_only(LazyPadded, _operand, named)
    is_partial = any(isinstance(one, Partial) for one in tree_leaves(operands))
    is_view, target = func.is_view or name in VIEWS, next(iter(_lazy_in(written)), None)
    masks = follow(func, operands) if is_partial else NOTHING
    if masks is None and (indices := [one for one in given[1:] if _level(one)]):
        indices[0].make_true()  # which may show that the first operand's gaps aren't read
        return _followed(func, args, kwargs, is_custom)
    is_odd = torch.Tag.inplace_view in func.tags or torch.Tag.nondeterministic_seeded in func.tags
    if not name or (target is not None and (masks is None or is_odd or target is not args[0])):
        level = BACKBONE  # a write that the trail couldn't repeat
    elif masks is None:
        level = max(level_of(one.lacking()) for one in given)
    else:
        level = max(map(level_of, tree_leaves(masks)), default=0)
        is_number = not is_view and tree_leaves(masks)[0].ndim == 0
        # A custom function's backward pass may give a missing element any gradient.
        is_hidden = is_custom and not is_view and name not in _COPIES
        if level and not (is_number or is_hidden or (written and _adds(target, masks, given))):
            return _logged(func, args, kwargs, masks, target)
    for one in given:
        one.trail.demand(level if target is not None or not name else min(level, _level(one)))
    if is_view or target is not None:
        return _logged(func, args, kwargs, NOTHING, target)
    return _on_values(func, args, kwargs)


def _level(tensor: LazyPadded) -> int:
    return level_of(tensor.lacking())


def _adds(target: LazyPadded | None, mask: Tensor, given: Sequence[LazyPadded]) -> bool:
    """Whether a write could put a stand-in where the target, or a view of it, knows of none."""
    if target is None or (mask > target.lacking()).any():
        return True
    others = [one.trail for one in given if one is not target and _level(one)]
    is_final = target.trail.is_true and not all(trail.is_true for trail in others)
    return is_final or (target.trail.has_narrowed and bool(others))


def _logged(func: Any, args: Any, kwargs: Any, masks: Any, target: LazyPadded | None) -> Any:
    given = _lazy_in((args, kwargs))
    result = _on_values(func, args, kwargs)
    trail = given[0].trail
    if target is None or trail.level < BACKBONE:
        open_trails = dict.fromkeys(one.trail for one in given if one.trail.level < BACKBONE)
        trail, *others = sorted(open_trails, key=lambda one: one.is_true) or [trail]
        if target is not None and trail is not target.trail and target.trail.is_true:
            trail, others = target.trail, []
        for other in others:
            trail.absorb(other)
    if target is None:
        each = iter(masks) if isinstance(masks, list | tuple) else None
        # A view is an inference tensor exactly if its base is.
        with torch.inference_mode(
            args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        ):
            result = tree_map(
                lambda one: type(given[0])(one, next(each) if each else masks), result
            )
        trail.add(func, (args, kwargs), tree_leaves(result))
        return result
    if target is not args[0]:
        return tree_map(lambda one: next((own for own in given if own.held is one), one), result)
    trail.add(func, (args, kwargs), [target])
    trail.has_narrowed |= _level(target) > 0 and bool((masks < target.lacking()).any())
    if torch.Tag.inplace_view in func.tags:
        return_and_correct_aliasing(func, args, kwargs, target)
    target.missing = compact(masks)
    return target


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyPadded) -> Tensor:
        return lazy.value().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def with_stand_ins(tensor: LazyPadded) -> Tensor:
    """A plain tensor, for code that is given a mask of what is missing."""
    return _Unwrap.apply(tensor)


def plain(tree: Any) -> Any:
    """With true, plain tensors in place of the lazy ones."""
    for tensor in (lazy := _lazy_in(tree)):
        tensor.make_true()
    return tree_map_only(LazyPadded, with_stand_ins, tree) if lazy else tree


def _on_the_plain_tensor(name: str) -> Callable[..., Any]:
    @torch.compiler.disable
    def method(self: LazyPadded, *args: Any, **kwargs: Any) -> Any:
        return getattr(plain(self), name)(*args, **kwargs)

    return method


# These reach the memory without an operation.
for _name in ("numpy", "tolist", "data_ptr", "storage", "share_memory_"):
    setattr(LazyPadded, _name, _on_the_plain_tensor(_name))
for _name in ("array", "deepcopy", "dlpack", "format", "reduce_ex", "repr"):
    setattr(LazyPadded, f"__{_name}__", _on_the_plain_tensor(f"__{_name}__"))
