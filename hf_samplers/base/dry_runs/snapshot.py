"""Save the state that the user's code may change, so that a run of it can be undone."""

import copy
import random
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..trusted import is_own, library_of

# Installed code, such as a logger's client with its threads, manages its own objects. Of those we
# look only into torch modules, and into the roots that we are given.
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_DEPTH = 4
_MOST_COPIED = 100_000  # items; a larger container is taken to hold data, not a tally
_MOST_VISITED = 64  # items of a container whose own state is saved too
_PLAIN = frozenset([type(None), bool, int, float, str])
# torch's own bookkeeping, and the mark that Transformers leaves beside hooks that it installs.
_LEFT_ALONE = frozenset([*vars(nn.Module()), "_output_capturing_hooks_installed"]) - {"training"}


def is_whole(value: Any) -> bool:
    """Whether it is an ordinary tensor with its values. Sharding leaves views of freed storage."""
    if type(value) not in (Tensor, nn.Parameter) or value.is_meta or value.layout != torch.strided:
        return False
    is_marked = hasattr(value, "ds_id") or hasattr(value, "_fsdp_flattened")
    return not is_marked and value.untyped_storage().nbytes() > 0


def is_linear(module: nn.Module) -> bool:
    """Quantised layers, adapters and GPT-2's `Conv1D` count too."""
    return "in_features" in vars(module) or "nf" in vars(module)


class Snapshot:
    """The attributes, buffers, containers, generators and variables reachable from `roots`.

    The parameters of modules are not saved, and neither is anything in `skip`. Large tensors are
    only listed in `large`, for the caller to `save` those that change.
    """

    def __init__(self, *roots: Any, skip: Iterable[Any] = ()) -> None:
        self._seen = {id(value) for value in skip}
        self.large: list[Tensor] = []
        self._restores: list[Callable[[], Any]] = []
        self.modules: list[nn.Module] = []
        self.has_users_code = False
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._roots = {id(root) for root in roots}
        for root in roots:
            self._visit(root, _DEPTH)

    def save(self, tensor: Tensor) -> None:
        self._tensors[id(tensor)] = tensor, tensor.detach().clone()

    def restore(self) -> None:
        for restore in self._restores:
            restore()
        for tensor, saved in self._tensors.values():
            if tensor.shape != saved.shape:
                tensor.data = saved.clone()
            elif _differs(tensor, saved):
                # In place, since FSDP may have cast it since. Through `data`, autograd won't mind.
                tensor.data.copy_(saved)

    def changed_buffer(self) -> str | None:
        """The name of a buffer that has other values now. A table that has only grown is none."""
        for module, name, saved in self._buffers:
            buffer = getattr(module, name, None)
            if buffer is not None and buffer.shape == saved.shape and _differs(buffer, saved):
                return f"{type(module).__name__}.{name}"
        return None

    def _visit(self, value: Any, depth: int) -> None:
        if type(value) in _PLAIN or id(value) in self._seen or depth < 0:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor | np.ndarray):
            self._save_array(value)
        elif isinstance(value, nn.Module):
            self._save_module(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._save_container(value, depth)
        elif isinstance(value, FunctionType | MethodType | partial):
            self._save_function(value, depth)
        elif restore := _generator_restorer(value):
            self._restores.append(restore)
        elif type(getattr(value, "__dict__", None)) is dict and (
            id(value) in self._roots or _is_users(value)
        ):
            self._save_attributes(value, depth)

    def _save_array(self, array: Any) -> None:
        if is_whole(array):
            keep = self.large.append if array.numel() > _MOST_COPIED else self.save
            keep(array)
            # A loose weight, such as a task's, is zeroed by no module.
            if array.requires_grad and array.is_leaf and array.grad is None:
                self._restores.append(partial(setattr, array, "grad", None))
        elif type(array) is np.ndarray and array.flags.writeable and array.size <= _MOST_COPIED:
            self._restores.append(partial(np.copyto, array, array.copy()))

    def _save_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        for name in ("_buffers", "_modules"):
            registry = vars(module)[name]
            self._restores.append(partial(_refill, registry, dict(registry)))
        for child in module.children():
            self._visit(child, _DEPTH)
        weight = vars(module)["_parameters"].get("weight")
        if is_linear(module) and not (type(weight) is nn.Parameter and weight.is_floating_point()):
            return  # a quantised layer sets up its weights in its first pass, and must stay so
        for name, buffer in module.named_buffers(recurse=False):
            self._visit(buffer, 0)
            if id(buffer) in self._tensors:
                self._buffers.append((module, name, self._tensors[id(buffer)][1]))
        # Distributed wrappers set themselves up in their first pass, and must stay so.
        if library_of(type(module).forward) not in ("torch", "deepspeed"):
            # What a library's module holds in containers is the library's.
            self._save_attributes(module, _DEPTH if _is_users(module) else 0)

    def _save_attributes(self, owner: Any, depth: int) -> None:
        attributes, is_users = vars(owner), _is_users(owner)
        self.has_users_code |= is_own(owner)
        saved = {name: value for name, value in attributes.items() if name not in _LEFT_ALONE}

        def restore() -> None:
            if is_users:
                for name in attributes.keys() - saved.keys() - _LEFT_ALONE:
                    del attributes[name]
            attributes.update(saved)

        self._restores.append(restore)
        for value in saved.values():
            self._visit(value, depth - 1)
        for kind in type(owner).__mro__ if is_users and not isinstance(owner, nn.Module) else ():
            if _is_users_module(kind.__module__):
                for method in filter(callable, vars(kind).values()):
                    self._visit(method, depth - 1)

    def _save_container(self, container: Any, depth: int) -> None:
        if len(container) > _MOST_COPIED:
            return
        is_plain = type(container).__module__ in ("builtins", "collections")
        if is_plain and not isinstance(container, tuple):
            self._restores.append(partial(_refill, container, copy.copy(container)))
        if len(container) <= _MOST_VISITED:
            for item in container.values() if isinstance(container, dict) else container:
                self._visit(item, depth - 1)

    def _save_function(self, function: Any, depth: int) -> None:
        if isinstance(function, partial):
            for part in (function.func, *function.args, *function.keywords.values()):
                self._visit(part, depth - 1)
        elif isinstance(function, MethodType):
            self._visit(function.__self__, depth)
        elif _is_users_module(function.__module__ or ""):
            self.has_users_code = True
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # the variable has no value yet
                    read = partial(getattr, cell, "cell_contents")
                    self._save_variable(read, partial(setattr, cell, "cell_contents"), depth)
            variables = function.__globals__
            for name in variables.keys() & set(function.__code__.co_names):
                self._save_variable(
                    partial(variables.get, name), partial(variables.__setitem__, name), depth
                )

    def _save_variable(
        self, read: Callable[[], Any], write: Callable[[Any], None], depth: int
    ) -> None:
        value = read()
        self._restores.append(partial(write, value))
        self._visit(value, depth - 1)


@contextmanager
def restoring(*roots: Any) -> Iterator[None]:
    """Undo what the block does to these objects."""
    snapshot = Snapshot(*roots)
    try:
        yield
    finally:
        snapshot.restore()


@cache
def _is_users_module(name: str) -> bool:
    if name.partition(".")[0] in ("hf_samplers", *sys.builtin_module_names):
        return False
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return not (path.startswith(_INSTALLED) or "site-packages" in path)


def _is_users(value: Any) -> bool:
    is_namespace = isinstance(value, SimpleNamespace | Namespace)
    return is_namespace or _is_users_module(type(value).__module__)


def _differs(tensor: Tensor, saved: Tensor) -> bool:
    saved = saved.to(tensor)
    return not bool(((tensor == saved) | (saved != saved)).all())


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(saved)
    else:
        container.extend(saved)


def _generator_restorer(value: Any) -> Callable[[], Any] | None:
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    if isinstance(value, np.random.RandomState | torch.Generator):
        state: Any = value.get_state()
        return partial(value.set_state, state)
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None
