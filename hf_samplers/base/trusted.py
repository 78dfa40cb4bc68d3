"""Whose code is whose: the libraries that checks may run, and the methods that tests have covered.

All other code is the user's own. It never sees packed tokens, and never runs an extra time.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

# Their code may run in a check or a dry run, which then judges it. What it reads is still followed.
LIBRARIES = {
    *("abc", "builtins", "collections", "contextlib", "functools", "typing"),
    *("accelerate", "datasets", "deepspeed", "hf_samplers", "peft", "timm", "torch"),
    *("sentence_transformers", "transformers", "trl"),
    *("bitsandbytes", "compressed_tensors", "gptqmodel", "hqq", "torchao"),
    *("causal_conv1d", "fla", "flash_attn", "kernels", "liger_kernel", "mamba_ssm"),
}
# The tests show that these read the same positions in every step. So a language model skips from
# its first batch on, and a sharded model, which can't make up for a skipped position, skips at all.
TESTED_LOSSES = {
    "transformers.trainer.Trainer.compute_loss",
    "trl.trainer.dpo_trainer.DPOTrainer.compute_loss",
    "trl.trainer.grpo_trainer.GRPOTrainer.compute_loss",
    "trl.trainer.kto_trainer.KTOTrainer.compute_loss",
    "trl.trainer.reward_trainer.RewardTrainer.compute_loss",
    "trl.trainer.rloo_trainer.RLOOTrainer.compute_loss",
    "trl.trainer.sft_trainer.SFTTrainer.compute_loss",
}
# These add up terms of one row each, so rows that share a prefix may share its dropout masks.
ROW_WISE_LOSSES = {name for name in TESTED_LOSSES if not re.search("dpo|kto|reward", name)}

_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_REGISTRIES = tuple(f"_{kind}" for kind in _HOOK_KINDS)
_ROUTINES = (FunctionType, MethodType, partial)
_functions: WeakKeyDictionary[FunctionType, bool] = WeakKeyDictionary()


def library_of(thing: Any) -> str:
    """The top-level package that a class or a function says it is from."""
    while isinstance(thing, partial):
        thing = thing.func
    return (getattr(thing, "__module__", None) or "").partition(".")[0]


def is_own(code: Any) -> bool:
    """Whether a function, a class or an object holds code that is no library's."""
    if isinstance(code, FunctionType):
        return _is_own_function(code)
    if isinstance(code, MethodType):
        return is_own(code.__func__)
    if isinstance(code, partial):
        parts = (one for one in (*code.args, *code.keywords.values()) if isinstance(one, _ROUTINES))
        return any(map(is_own, (code.func, *parts)))
    return isinstance(code, _Muted) or _is_own_class(code if isinstance(code, type) else type(code))


def _is_library(module_name: str) -> bool:
    return module_name in LIBRARIES or module_name.partition(".")[0] in LIBRARIES


def _is_own_function(function: FunctionType) -> bool:
    """`wraps` copies a function's `__module__`, but not its globals or what it encloses."""
    if function not in _functions:
        _functions[function] = not _is_library(function.__globals__.get("__name__", ""))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                if isinstance(cell.cell_contents, _ROUTINES) and is_own(cell.cell_contents):
                    _functions[function] = True
    return _functions[function]


@cache
def _is_own_class(kind: type) -> bool:
    """A subclass that only builds its parts brings no code of its own to a call."""
    return any(
        name != "__init__" and (callable(member) or hasattr(member, "__get__"))
        for base in kind.__mro__
        if not _is_library(base.__module__)
        for name, member in vars(base).items()
        if name not in ("__dict__", "__weakref__", "config_class")
    )


def own_code_in(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first of these modules whose class, or a function that it holds, is the user's."""
    for module in modules:
        held = (one for one in filter(callable, vars(module).values()) if not isinstance(one, type))
        if is_own(type(module)) or is_own(type(module).forward) or any(map(is_own, held)):
            return module
    return None


def _registries(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module | None, dict]]:
    for name in _REGISTRIES:
        yield None, getattr(nn.modules.module, f"_global{name}")
    for module in modules:
        yield from ((module, hooks) for hooks in map(vars(module).get, _REGISTRIES) if hooks)


def hooks_on(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module | None, Any]]:
    """Each hook with its module, which is None for a hook on all modules."""
    return ((module, hook) for module, hooks in _registries(modules) for hook in hooks.values())


@contextmanager
def peft_hooks_removed(model: nn.Module) -> Iterator[None]:
    """PEFT hooks its layers for one call, and leaves those hooks there if the call raises."""
    known = {key for _, hooks in _registries(model.modules()) for key in hooks}
    try:
        yield
    except BaseException:
        for _, hooks in _registries(model.modules()):
            for key in [key for key in hooks.keys() - known if library_of(hooks[key]) == "peft"]:
                del hooks[key]
        raise


def has_own_hook(modules: Iterable[nn.Module]) -> bool:
    return any(is_own(hook) for _, hook in hooks_on(modules))


def _gradient_registries(modules: Iterable[nn.Module]) -> Iterator[dict]:
    for weight in (weight for module in modules for weight in module.parameters(recurse=False)):
        on_weight = ("_backward_hooks", "_post_accumulate_grad_hooks")
        yield from filter(None, (getattr(weight, name) for name in on_weight))


def has_gradient_hook(model: nn.Module, only_own: bool = False) -> bool:
    hooks = (hook for hooks in _gradient_registries(model.modules()) for hook in hooks.values())
    return any(not only_own or is_own(hook) for hook in hooks)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Muted:
    __call__ = _nothing

    def __init__(self, hook: Any) -> None:
        self.__name__ = getattr(hook, "__name__", type(hook).__name__)


@contextmanager
def own_hooks_muted(modules: list[nn.Module]) -> Iterator[None]:
    """The user's hooks on these modules and their weights keep their places, and do nothing.

    So do a library's hooks on all modules, since torch's profilers fail in some passes.
    """
    registries = [*_registries(modules), *((True, one) for one in _gradient_registries(modules))]
    muted = [
        (hooks, key, hook)
        for owner, hooks in registries
        for key, hook in hooks.items()
        if owner is None or is_own(hook)
    ]
    for hooks, key, hook in muted:
        hooks[key] = _Muted(hook) if is_own(hook) else _nothing
    try:
        yield
    finally:
        for hooks, key, hook in muted:
            if key in hooks:
                hooks[key] = hook
