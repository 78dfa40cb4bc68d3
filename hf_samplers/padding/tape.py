"""Find a use of padded positions that has no gradient, such as a weight made of detached logits.

The watch can't see it, and the user's loss may not be called a second time. So what that code does
with a model's outputs is recorded, operation by operation. The tape is then played twice, on random
outputs that differ only at the padded positions, and must give the same results.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..base.digest import digest
from ..base.dry_run import is_out_of_memory
from ..base.overrides import overriding
from ..base.rng import fork_rng
from ..base.snapshot import version_of
from .host import upload
from .outputs import tensors_of

# These hand a tensor's values to Python, where nothing can follow them.
_READS = {"item", "tolist", "numpy", "__array__", "__format__", "__repr__"}
_READS |= {"__bool__", "__float__", "__index__", "__int__"}
# In the second play, padded positions are multiplied by this: other maxima, norms and confidences.
# If that overflows, as half precision does, there is a third.
_OTHER, _MILDER = -8.0, -1.0
_LARGEST_COPY = 2**20  # elements. Larger tensors, such as weights, are seldom changed in a step


@dataclass(frozen=True)
class _Slot:
    """Stands in a recorded call for a tensor that a play computes."""

    number: int


_FACTOR = _Slot(0)


@dataclass(frozen=True)
class _Operation:
    function: Callable[..., Any]
    arguments: tuple[tuple, dict[str, Any]]
    results: list[_Slot]
    autocast: tuple[str, torch.dtype, bool]

    @property
    def inputs(self) -> list[_Slot]:
        return [one for one in tree_leaves(self.arguments) if isinstance(one, _Slot)]

    def play(self, values: dict[_Slot, Any]) -> list[Tensor] | None:
        """None, if random values don't fit a size that Python took from the real ones."""
        # Copies, since an operation may write into an argument or return a view of it.
        arguments = tree_map_only(Tensor, Tensor.clone, self.arguments)
        arguments = tree_map_only(torch.Generator, lambda _: None, arguments)
        try:
            args, kwargs = tree_map_only(_Slot, values.__getitem__, arguments)
            with torch.autocast(*self.autocast):
                return tensors_of(self.function(*args, **kwargs))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None


class Tape(TorchFunctionMode):
    """Records one batch, from the outputs that it is told to `follow`, up to `most` operations."""

    def __init__(self, device: torch.device, most: float) -> None:
        super().__init__()
        self._device = device
        self._most = most
        self._is_paused = False
        self.backbones: dict[str, bool] = {}  # that it follows: whether each has left placeholders
        self._clear()

    def _clear(self) -> None:
        self._slots = WeakIdKeyDictionary()  # of the followed tensors that are alive
        self._count = 0
        self._operations: list[_Operation] = []
        self._starts: set[_Slot] = set()
        self._ends: set[_Slot] = set()  # the losses, and what Python has read
        # Memory that was written to, perhaps through a view that is gone, such as `buffer.data`.
        self._written = WeakIdKeyDictionary()
        self._features: set[str] = set()
        self.has_left_the_graph = False

    @property
    def signature(self) -> int:
        """It changes when a new term starts, also one that was there with a weight of zero."""
        return digest(sorted(self._features))

    @property
    def _is_recording(self) -> bool:
        return not self._is_paused and 0 < len(self._operations) <= self._most

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Where it can, the tape steps aside, so that the block is as fast as without it."""
        with ExitStack() as stack:
            if _get_current_function_mode() is self:
                self.__exit__(None, None, None)
                stack.callback(self.__enter__)
            stack.enter_context(overriding(self, _is_paused=True))
            yield

    def follow(self, output: Tensor, skipped: np.ndarray) -> None:
        """`output` has a vector or a number for each position of `skipped`."""
        draw = partial(_random_output, output.shape, output.dtype, output.device, skipped)
        self._starts.update(self._record(draw, ((_FACTOR,), {}), [output]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._is_recording:
            return func(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        tensors = [one for one in given if isinstance(one, Tensor)]
        others = [one for one in tensors if one not in self._slots]
        if len(others) == len(tensors):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "backward" and not self.has_left_the_graph:
            self._clear()  # the watch sees it all, so the backward pass may have the memory
        elif name == "backward" or name in _READS:
            self._note_read(tensors)
        elif func == Tensor.data.__set__ and args[1] in self._slots:  # type: ignore[attr-defined]
            self._record(Tensor.detach, ((args[1],), {}), [args[0]])
            self.has_left_the_graph = True
            return func(*args, **kwargs)
        versions = list(map(version_of, others))
        result = func(*args, **kwargs)
        written = [t for t, old in zip(others, versions, strict=True) if version_of(t) != old]
        results = tensors_of(result)
        if any(one.is_nested or one.layout != torch.strided for one in results):
            self._note_read(tensors)  # few operations work on such a tensor, so it isn't followed
        elif (results or written or name == "__setitem__") and _can_be_played(func, name):
            for one in written:
                slots = self._record(_copies, (([one],), {}), [one])
                self._written.setdefault(one.untyped_storage(), []).extend(slots)
            self._record(func, (args, kwargs), results)
            self._features.add(f"{name} {_zero_coefficients(given, others)}")
            self.has_left_the_graph |= not all(one.requires_grad for one in results + written)
        return result

    def _note_read(self, tensors: list[Tensor]) -> None:
        followed = [one for one in tensors if one in self._slots]
        self.has_left_the_graph = True
        self._ends.update(self._record(_copies, ((followed,), {}), followed, follows=False))

    def _record(
        self, function: Any, arguments: Any, results: list[Tensor], follows: bool = True
    ) -> list[_Slot]:
        arguments = tree_map_only(
            Tensor, lambda t: self._slots.get(t) or _as_it_is_now(t), arguments
        )
        slots = [_Slot(self._count + 1 + index) for index in range(len(results))]
        self._count += len(slots)
        if follows:
            for tensor, slot in zip(results, slots, strict=True):
                self._slots[tensor] = slot
        kind = self._device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._operations.append(_Operation(function, arguments, slots, autocast))
        return slots

    def reads_padding(self) -> bool:
        """Whether it decides a loss, a size, what Python has read, or a tensor that is kept."""
        ends = self._ends.union(*self._written.values())
        ends |= {slot for tensor, slot in self._slots.items() if not tensor.requires_grad}
        first, shapes = self._play(1.0, ends)
        for factor in (_OTHER, _MILDER):
            second, other_shapes = self._play(factor, ends)
            if shapes != other_shapes or not all(_agree(first[s], second[s]) for s in first):
                return True
            if all(one.isfinite().all() for one in second.values()):
                break
        return False

    def _play(self, factor: float, ends: set[_Slot]) -> tuple[dict[_Slot, Any], list[Any]]:
        """The values of the `ends`, and the shapes of each operation's results."""
        last_use = dict.fromkeys(self._starts, -1)
        for index, operation in enumerate(self._operations):
            last_use.update(dict.fromkeys(operation.inputs, index))
        last_use.update(dict.fromkeys(ends, len(self._operations)))
        values: dict[_Slot, Any] = {_FACTOR: factor}
        shapes: list[Any] = []
        with fork_rng(0, self._device), torch.no_grad():
            for index, operation in enumerate(self._operations):
                if any(last_use.get(slot) == -1 for slot in operation.results):
                    continue  # an output that nobody has used
                results = operation.play(values)
                if results is None and all(slot in values for slot in operation.inputs):
                    # What follows from it is unknown, so its inputs must agree.
                    last_use.update(dict.fromkeys(operation.inputs, len(self._operations)))
                shapes.append([one.shape for one in results or ()])
                values.update(zip(operation.results, results or (), strict=False))
                values = {slot: v for slot, v in values.items() if last_use.get(slot, -1) > index}
        return values, shapes


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [one.clone() for one in tensors]


def _as_it_is_now(tensor: Tensor) -> Tensor:
    """Labels and masks are often changed in place after their first use."""
    return tensor if tensor.requires_grad or tensor.numel() > _LARGEST_COPY else tensor.clone()


def _zero_coefficients(arguments: list[Any], constants: list[Tensor]) -> list[bool]:
    """Only those on the host, since reading one on a device would wait for it."""
    numbers: list[Any] = [one for one in arguments if type(one) is float]
    numbers += [one for one in constants if one.is_cpu and not one.ndim]
    return [not one for one in numbers]


def _can_be_played(function: Any, name: str) -> bool:
    """Other ranks wouldn't join an exchange, `empty_like` has no values, and a play has no graph.

    The watch sees what `torch.autograd.grad` reads.
    """
    module = getattr(function, "__module__", None) or ""
    unplayable = "torch.distributed", "torch._ops", "torch.autograd"
    return not module.startswith(unplayable) and "empty" not in name


def _random_output(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, skipped: np.ndarray, factor: float
) -> Tensor:
    values = torch.randn(shape, dtype=dtype, device=device)
    factors = upload(np.where(skipped, factor, 1).astype(np.float32).reshape(-1, 1), device)
    return values.view(skipped.size, -1).mul_(factors).view(shape)


def _agree(one: Tensor, other: Tensor) -> bool:
    """An overflow says nothing: it turns even a masked position into NaN."""
    is_close = torch.isclose(one, other, rtol=1e-6, atol=1e-9)
    return bool((is_close | ~one.isfinite() | ~other.isfinite()).all())
