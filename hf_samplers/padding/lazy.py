"""Logits of the padded shape that take no memory until someone reads them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .packing import Packing

# What Accelerate, DDP and FSDP do with every output. None of it needs the values.
_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "grad_fn", "_base")
_METHODS = ("size", "dim", "numel", "is_floating_point", "register_hook", "float", "clone")
_BLIND = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_BLIND |= {getattr(Tensor, name) for name in _METHODS} | {torch.is_floating_point}
_COPIES = (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)  # noqa: SLF001


class LazyPadded(Tensor):
    """A (rows, width, ...) tensor that holds only its real positions until it is used."""

    line: Tensor | None
    packing: Packing
    marked: bool
    dense: Tensor
    tracked: Tensor | None

    @staticmethod
    def __new__(cls, line: Tensor, packing: Packing, marked: bool) -> "LazyPadded":
        shape = (packing.rows, packing.width, *line.shape[1:])
        # torch's documented way to make a tensor with no storage.
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=line.dtype, device=line.device)  # noqa: SLF001
        self.line, self.packing, self.marked, self.tracked = line.detach(), packing, marked, None
        return self

    def filled(self) -> Tensor:
        """The values, outside autograd."""
        if self.line is not None:
            self.dense, self.line = self.packing.unpack(self.line, self.marked), None
        return self.dense

    def plain(self) -> Tensor:
        """An ordinary tensor, whose gradient flows back through this one."""
        if self.tracked is None:
            with torch.enable_grad():
                self.tracked = _Fill.apply(self)
        return self.tracked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BLIND and args[0].tracked is None:
            with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001 (as Tensor's own does)
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _COPIES and args[0].line is not None:
            return cls(func(args[0].line, **kwargs or {}), args[0].packing, args[0].marked)
        args, kwargs = tree_map_only(cls, cls.filled, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, line: Tensor, packing: Packing, marked: bool) -> Tensor:
        ctx.packing = packing
        ctx.set_materialize_grads(False)
        return LazyPadded(line, packing, marked)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if gradient is None else ctx.packing.pack(gradient), None, None


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyPadded) -> Tensor:
        return lazy.filled().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def unpack_lazily(line: Tensor, packing: Packing, marked: bool = False) -> Tensor:
    """What `packing.unpack` gives, computed when it is first used."""
    return _Defer.apply(line, packing, marked)
