"""Wrap a method of one module instance, so that copies and pickles never show it."""

import inspect
from collections.abc import Callable
from functools import cache, partial, update_wrapper
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import config

from ...base.log import logger
from ..reasons import Reason

# Called with the wrapped method, and the call's positional and keyword arguments.
Handler = Callable[[Callable[..., Any], tuple, dict[str, Any]], Any]


class Patch:
    """Sends calls of a module's methods to handlers until it is removed.

    A compiler ends its graph at a handler, and compiles the wrapped method when that calls it.
    With `is_eager_only`, or if the graph may not end, it passes over the handler instead.
    With a `keyword`, the handlers get only the calls that have it.
    """

    def __init__(
        self,
        module: nn.Module,
        owner: object,
        handlers: dict[str, Handler],
        is_eager_only: bool = False,
        keyword: str = "",
    ) -> None:
        self.owner: object = owner
        self._is_eager_only = is_eager_only
        self._keyword = keyword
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
        function = inner.__func__ if getattr(inner, "__self__", None) is self._module else None

        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module is not self._module:
                # Accelerate wrapped us, and a deep copy bound its wrapper to the copy.
                return (function or getattr(type(module), name))(module, *args, **kwargs)
            is_other = self._keyword and self._keyword not in kwargs
            if is_other or (torch.compiler.is_compiling() and self._is_passed_over()):
                # Layers share their class's function, and so their compiled graph.
                return function(module, *args, **kwargs) if function else inner(*args, **kwargs)
            if name not in self._handlers:
                return inner(*args, **kwargs)
            return _outside_the_graph(self._handlers[name], inner, args, kwargs)

        if not self._is_eager_only:
            method.__code__ = _code_for(type(self._module).__name__, method.__code__)
        update_wrapper(method, function or inner)
        signature = inspect.signature(inner)
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [first, *signature.parameters.values()]
        vars(method)["__signature__"] = signature.replace(parameters=parameters)
        if "_original_forward" not in vars(self._module):
            # Accelerate drops its autocast by following this chain to its end, which must be us.
            del vars(method)["__wrapped__"]
        return MethodType(method, self._module)

    def _is_passed_over(self) -> bool:
        return self._is_eager_only or _needs_full_graph()

    def _state(self) -> dict[str, Any]:
        state = dict(type(self._module).__getstate__(self._module))
        self._strip(state)
        return state

    def _strip(self, state: dict[str, Any]) -> None:
        if "forward" in self._ours and state.get("_original_forward") == self._ours["forward"]:
            state["_original_forward"] = self._inner["forward"]
        for name, ours in self._ours.items():
            if state.get(name) == ours:
                del state[name]
                if self._earlier[name] is not None:
                    state[name] = self._earlier[name]


@cache
def _code_for(class_name: str, code: CodeType) -> CodeType:
    """A copy for each class, since the compiler limits the recompilations of each code object."""
    return code.replace()


@torch.compiler.assume_constant_result
def _needs_full_graph() -> bool:
    """Runs while the compiler traces. Nothing public tells whether a graph break would raise."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if not InstructionTranslator.current_tx().one_graph:
        return False
    logger.info(f"skip_padding: off. {'. '.join(Reason.FULL_GRAPH.value)}")
    return True


@torch.compiler.disable(recursive=False)
def _outside_the_graph(
    handler: Handler, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
) -> Any:
    """`torch.compiler.disable` would also keep the method that the handler calls from compiling."""
    compiler = set_eval_frame(None)
    try:
        return handler(partial(_compiled, compiler, method) if compiler else method, args, kwargs)
    finally:
        set_eval_frame(compiler)


def _compiled(compiler: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Past its limit the compiler gives up, and a frame now has padded and packed variants.
    with config.patch(recompile_limit=3 * config.recompile_limit):
        before = set_eval_frame(compiler)
        try:
            return method(*args, **kwargs)
        finally:
            set_eval_frame(before)


def uncompiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method that a handler was given, as it runs without the compiler."""
    return method.args[1] if isinstance(method, partial) and method.func is _compiled else method


def by_name(method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments as keywords. Those that have no name are kept under `*args`."""
    if not args:
        return dict(kwargs)
    parameters = inspect.signature(uncompiled(method)).parameters.values()
    names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    rest = {"*args": args[len(names) :]} if len(args) > len(names) else {}
    return {**dict(zip(names, args, strict=False)), **rest, **kwargs}
