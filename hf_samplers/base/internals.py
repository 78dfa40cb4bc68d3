"""What we need of torch's autograd and dispatcher, and nothing public offers."""
# ruff: noqa: SLF001

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def enabling(key: str) -> AbstractContextManager:
    """Inside an operation, torch turns off the layers of its dispatcher that lie above it."""
    return _C._SetExcludeDispatchKeyGuard(getattr(_C.DispatchKey, key), False)


def detached(tensor: Tensor) -> Tensor:
    """It shares the tensor's version, also inside an operation."""
    with enabling("ADInplaceOrView"):
        return tensor.detach()


def without_autocast() -> AbstractContextManager:
    return _C._DisableAutocast()


def without_storage(kind: type[Tensor], like: Tensor, shape: Sequence[int] | None) -> Any:
    """A tensor with `like`'s layout, or contiguous in `shape`. A kernel that is given it raises."""
    layout: Any = {"dtype": like.dtype, "device": like.device}
    if shape is None:
        layout |= {"strides": like.stride(), "storage_offset": like.storage_offset()}
    tensor = Tensor._make_wrapper_subclass(kind, like.shape if shape is None else shape, **layout)
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def share_memory(wrapper: Tensor, values: Tensor) -> None:
    """For code that reads a tensor's memory without a word, as an assignment to `data` does."""
    if type(values) is Tensor:
        call_plainly(torch._functionalize_unsafe_set, (wrapper, values), {})


def call_plainly(func: Any, args: Any, kwargs: Any) -> Any:
    """Without asking a subclass's `__torch_function__` again."""
    with _C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def arguments_of(func: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[Any]]:
    """An operation's arguments by name, and those of them that it writes to."""
    declared = func._schema.arguments
    named = {one.name: kwargs.get(one.name, one.default_value) for one in declared}
    named.update(zip(named, args, strict=False))
    return named, [named[one.name] for one in declared if one.is_write]


def running_node() -> Any:
    """The node that a backward pass is at, if one is running."""
    return _C._current_autograd_node()


def in_custom_function(node: Any) -> bool:
    """Whether an `autograd.Function` is running. Its forward pass turns forward gradients off."""
    is_forward = not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_forward or isinstance(node, torch.autograd.function.BackwardCFunction)


def is_tracing() -> bool:
    """Whether the compiler is at work, also in code that it runs and doesn't trace."""
    return torch._guards.CompileContext.try_get() is not None


def keeps_graph() -> bool:
    """Whether the running backward pass may be followed by another."""
    return _C._autograd._get_current_graph_task_keep_graph()
