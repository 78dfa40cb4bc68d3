"""Wrap a method of one module instance, so that copies and pickles never show it."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import nn

# Called with the wrapped method, and the call's positional and keyword arguments.
Handler = Callable[[Callable[..., Any], tuple, dict[str, Any]], Any]


class Patch:
    """Sends calls of a module's methods to handlers until it is removed."""

    def __init__(self, module: nn.Module, owner: object, **handlers: Handler) -> None:
        self.owner: object = owner
        self._module = module
        self._handlers = handlers
        self._earlier = {name: vars(module).get(name) for name in (*handlers, "__getstate__")}
        self._inner = {name: getattr(module, name) for name in handlers}
        self._ours: dict[str, Any] = {name: self._wrapper(name) for name in handlers}
        self._ours["__getstate__"] = self._state
        vars(module).update(self._ours)

    @staticmethod
    def on(module: nn.Module) -> "Patch | None":
        patch = getattr(vars(module).get("__getstate__"), "__self__", None)
        return patch if isinstance(patch, Patch) else None

    def remove(self) -> None:
        """Whoever wrapped a method after us keeps their wrapper, and ours passes calls through."""
        self._handlers, self.owner = {}, None
        self._strip(vars(self._module))

    def _wrapper(self, name: str) -> MethodType:
        inner = self._inner[name]
        function = getattr(inner, "__func__", None)

        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module is not self._module:
                # Accelerate wrapped us, and a deep copy bound its wrapper to the copy.
                return (function or getattr(type(module), name))(module, *args, **kwargs)
            if torch.compiler.is_compiling() or name not in self._handlers:
                return inner(*args, **kwargs)
            return self._handlers[name](inner, args, kwargs)

        update_wrapper(method, function or inner)
        signature = inspect.signature(inner)
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [first, *signature.parameters.values()]
        vars(method)["__signature__"] = signature.replace(parameters=parameters)
        if "_original_forward" not in vars(self._module):
            # Accelerate drops its autocast by following this chain to its end, which must be us.
            del vars(method)["__wrapped__"]
        return MethodType(method, self._module)

    def _state(self) -> dict[str, Any]:
        state = dict(type(self._module).__getstate__(self._module))
        self._strip(state)
        return state

    def _strip(self, state: dict[str, Any]) -> None:
        if state.get("_original_forward") == self._ours["forward"]:
            state["_original_forward"] = self._inner["forward"]
        for name, ours in self._ours.items():
            if state.get(name) == ours:
                del state[name]
                if self._earlier[name] is not None:
                    state[name] = self._earlier[name]


def by_name(method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments as keywords. Those that have no name are kept under `*args`."""
    if not args:
        return dict(kwargs)
    parameters = inspect.signature(method).parameters.values()
    names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    rest = {"*args": args[len(names) :]} if len(args) > len(names) else {}
    return {**dict(zip(names, args, strict=False)), **rest, **kwargs}
