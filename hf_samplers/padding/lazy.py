"""Logits of the padded shape that take no memory, and no work, until someone reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..base.snapshot import library_of
from .host import upload

# What Accelerate, DDP, FSDP and DeepSpeed do with every output. None of it needs the values.
_PROPERTIES = ["shape", "dtype", "device", "ndim", "requires_grad", "grad_fn", "_base"]
_PROPERTIES += ["is_cpu", "is_nested", "layout"]
_METHODS = (
    "size",
    "dim",
    "numel",
    "is_floating_point",
    "register_hook",
    "float",
    "clone",
    "detach",
)
_BLIND = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_BLIND |= {getattr(Tensor, name) for name in _METHODS} | {torch.is_floating_point}
_OWN_HOOKS = ("deepspeed", "hf_samplers", "torch")
_ATEN = torch.ops.aten
_COPIES = (_ATEN.clone.default, _ATEN._to_copy.default, _ATEN.detach.default)  # noqa: SLF001


@dataclass(frozen=True, eq=False)
class Deferred:
    """How to make a (rows, width, ...) tensor from its values at some positions.

    The values at the `later` positions are `compute(*inputs)`. All others are the `placeholder`.
    """

    shape: tuple[int, ...]
    known: np.ndarray
    later: np.ndarray
    compute: Callable[..., Tensor]
    inputs: Sequence[Tensor]  # leaves, which stand for those that gradients go on to
    placeholder: Callable[[], Tensor]
    # Called for a use that needs the tensor to be the very one that the model's own loss has read.
    note_misuse: Callable[[], None]

    @cached_property
    def later_values(self) -> Tensor:
        with torch.set_grad_enabled(any(one.requires_grad for one in self.inputs)):
            return self.compute(*self.inputs)

    def dense(self, values: Tensor) -> Tensor:
        rows = self.placeholder().expand(self.shape[0] * self.shape[1], *self.shape[2:]).clone()
        rows.index_copy_(0, upload(self.known, values.device), values)
        if len(self.later):
            rows.index_copy_(0, upload(self.later, values.device), self.later_values.detach())
        return rows.view(self.shape)

    def gradients(self, gradient: Tensor) -> list[Tensor | None]:
        """For the known values, and for each input."""
        rows = gradient.flatten(0, 1)
        known = rows.index_select(0, upload(self.known, rows.device))
        wanted = [one for one in self.inputs if one.requires_grad]
        if not len(self.later) or not wanted:
            return [known, *[None] * len(self.inputs)]
        if torch.is_grad_enabled():
            self.note_misuse()  # a gradient of this gradient would end at the leaves
        later = rows.index_select(0, upload(self.later, rows.device))
        if not self.later_values.requires_grad:
            del vars(self)["later_values"]  # TorchScript has read them where autograd is off
        options = {"retain_graph": True, "allow_unused": True}
        found = iter(torch.autograd.grad(self.later_values, wanted, later, **options))
        return [known, *(next(found) if one.requires_grad else None for one in self.inputs)]


class LazyPadded(Tensor):
    """A tensor without storage, which `fill` computes when it is first used."""

    fill: Callable[[], Tensor]
    dense: Tensor | None
    tracked: Tensor | None
    note_misuse: Callable[[], None]

    @staticmethod
    def __new__(
        cls,
        fill: Callable[[], Tensor],
        shape: Sequence[int],
        like: Tensor,
        note_misuse: Callable[[], None] = lambda: None,
    ) -> "LazyPadded":
        # torch's documented way to make a tensor with no storage.
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)  # noqa: SLF001
        self.fill = fill
        self.note_misuse = note_misuse
        self.dense = self.tracked = None
        return self

    def filled(self) -> Tensor:
        """The values, outside autograd."""
        if self.dense is None:
            self.dense = self.fill()
            del self.fill
        return self.dense

    def plain(self) -> Tensor:
        """An ordinary tensor, whose gradient flows back through this one."""
        if self.tracked is None:
            self.filled()  # outside the function below, where autocast and autograd are as given
            with torch.enable_grad():
                self.tracked = _Fill.apply(self)
        return self.tracked

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_users_hook = func is Tensor.register_hook and library_of(args[1]) not in _OWN_HOOKS
        if is_users_hook or func in (Tensor.retain_grad, torch.autograd.grad):
            for lazy in tree_leaves((args, kwargs)):
                if isinstance(lazy, cls):
                    lazy.note_misuse()
        if func in _BLIND and args[0].tracked is None:
            with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001 (as Tensor's own does)
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _COPIES and args[0].dense is None:
            (source,), copy = args, partial(func, **kwargs or {})
            like = copy(torch.empty(0, dtype=source.dtype, device=source.device))
            if func is _ATEN.detach.default:  # which shares the values
                return cls(lambda: source.filled().detach(), source.shape, like)
            fill = source.fill
            return cls(lambda: copy(fill()), source.shape, like, source.note_misuse)
        args, kwargs = tree_map_only(cls, cls.filled, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deferred: Deferred, values: Tensor, *inputs: Tensor) -> Tensor:
        ctx.deferred = deferred
        ctx.set_materialize_grads(False)
        fill = partial(deferred.dense, values.detach())
        return LazyPadded(fill, deferred.shape, values, deferred.note_misuse)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * (2 + len(ctx.deferred.inputs))
        return None, *ctx.deferred.gradients(gradient)


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyPadded) -> Tensor:
        return lazy.filled().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def lazily(deferred: Deferred, values: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The tensor that `deferred` describes. Its gradient goes to `values` and to `inputs`."""
    return _Defer.apply(deferred, values, *inputs)
