"""Dry runs: extra passes of the user's code that leave no trace."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..overrides import overriding
from ..rng import fork_rng
from ..trusted import own_hooks_muted, peft_hooks_removed
from .snapshot import Snapshot, is_linear, is_whole

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, torch.dropout)
_SHARDED = ("placements", "ds_id", "_fsdp_flattened", "_is_flat_param")
_DRAWS = (torch.rand, torch.rand_like, torch.randn, torch.randn_like)


@contextmanager
def dry_run(
    model: nn.Module, *owners: Any, skip: Iterable[Any] = (), mutes: bool = True
) -> Iterator[Snapshot]:
    """Undo what the block does to the model, to the `owners` and to the random generators.

    The block logs and compiles nothing, and fires no hook of the user's.
    Errors pass through, running out of memory among them.
    """
    device = next((weight.device for weight in model.parameters() if not weight.is_meta), None)
    snapshot = Snapshot(model, *owners, skip=skip)
    with ExitStack() as stack:
        # Weights that autocast casts here would get no gradient in a pass around this one.
        stack.callback(torch.clear_autocast_cache)
        stack.callback(_set_modes, {module: module.training for module in model.modules()})
        stack.callback(snapshot.restore)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(fork_rng(device=device))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(peft_hooks_removed(model))
        stack.enter_context(own_hooks_muted(snapshot.modules) if mutes else ExitStack())
        if snapshot.has_users_code:  # a library's writes to no weight, and watching is slow
            stack.enter_context(_CopyOnWrite(snapshot))
        yield snapshot


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, is_training in modes.items():
        vars(module)["training"] = is_training


def is_out_of_memory(error: BaseException) -> bool:
    """Most devices raise torch's own error. For the others, Accelerate knows the messages."""
    from accelerate.utils.memory import should_reduce_batch_size

    return isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)


@contextmanager
def in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Linear layers keep their mode, since quantised ones repack their weights for evaluation."""
    with ExitStack() as stack:
        for module in modules:
            if module.training and not is_linear(module):
                stack.enter_context(overriding(module, training=False))
        yield


@contextmanager
def perturbed_weights(model: nn.Module, weights: Sequence[Tensor], scale: float) -> Iterator[None]:
    """Adds the same noise each time, which is `scale` times as large as a new layer's weights."""
    is_flat = any(hasattr(module, "_fsdp_wrapped_module") for module in model.modules())
    originals = [(one, one.data) for one in weights if type(one) is nn.Parameter and not is_flat]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight, data in originals:
            size = scale / data[0].numel() ** 0.5 if data.ndim > 1 else scale / 4
            noise = torch.randn(data.shape, generator=generator, device="cpu")
            weight.data = data + size * noise.to(data)
        torch.clear_autocast_cache()
        yield
    finally:
        for weight, data in originals:
            weight.data = data
        torch.clear_autocast_cache()


class NoRandomness(TorchFunctionMode):
    """Drops nothing, and gives every token the same noise, so that only its scale can differ.

    It also notes which dtypes the block computes in.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        if func in (Tensor.uniform_, Tensor.normal_):
            return _fill_with_ramp(func, args, kwargs)
        result = func(*args, **kwargs)
        if func in _DRAWS:
            return result.copy_(_ramp(result))
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
        return result

    def tolerance(self, device: torch.device) -> float:
        """The relative difference that rounding alone may make in a deep model's output.

        It follows from the error of one matrix product on the device, which shows TF32 too.
        """
        coarse = (dtype for dtype in (torch.bfloat16, torch.float16) if dtype in self.dtypes)
        exact = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0), device="cpu")
        left, right = exact.to(device, next(coarse, torch.float32))
        with torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False):
            product, expected = (left @ right).cpu(), exact[0].double() @ exact[1].double()
        return max(2e-5, 10 * float((product - expected).norm() / expected.norm()))


def _ramp(like: Tensor) -> Tensor:
    steps = like.shape[-1] if like.ndim else 1
    return torch.linspace(0.9, 0.1, steps, device=like.device).squeeze().to(like.dtype)


def _fill_with_ramp(draw: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    given = [*args[1:], *(value for name, value in kwargs.items() if name != "generator")]
    start, scale = given + [0.0, 1.0][len(given) :]
    if draw is Tensor.uniform_:
        scale = scale - start
    return args[0].copy_(start + scale * _ramp(args[0]))


class _CopyOnWrite(TorchFunctionMode):
    """Saves weights and large tensors just before a write, as by a moving average or a queue."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        weights = [w for module in snapshot.modules for w in module.parameters(recurse=False)]
        self._snapshot = snapshot
        # Sharded weights are gathered and freed by their library as the model runs.
        is_sharded = any(hasattr(one, mark) for one in weights for mark in _SHARDED)
        self._data = [(one, one.data) for one in weights if is_whole(one) and not is_sharded]
        tensors = [*snapshot.large, *(data for _, data in self._data)]
        self._unwritten = {_address(tensor): tensor for tensor in tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if is_in_place and args else kwargs.get("out", ())
        for target in written if isinstance(written, list | tuple) else [written]:
            if (address := _address(target)) and address in self._unwritten:
                self._snapshot.save(self._unwritten.pop(address))
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for weight, data in self._data:
            if _address(weight) != _address(data):
                weight.data = data


def _address(value: Any) -> int:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_plain else 0
