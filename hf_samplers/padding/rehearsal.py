"""Run a model as training would, with no randomness, and leave no trace of it."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..base.rng import fork_rng

# Larger buffers are tables or quantised weights, which no forward pass writes to.
_COPIED_UP_TO = 2**20


def acts_in_training(module: nn.Module) -> bool:
    """Whether to put a module in training mode, to see what only training does.

    Linear layers and plain embeddings stay out: they act alike in both modes, and users' hooks on
    them count training batches. Attention stays out because its kernels hide their dropout.
    """
    if type(module) is nn.Embedding:
        return bool(vars(module)["_forward_hooks"])  # One of them may add noise.
    linear = (
        isinstance(module, nn.Linear) or hasattr(module, "in_features") or hasattr(module, "nf")
    )
    hides_dropout = hasattr(module, "is_causal") or isinstance(module, nn.MultiheadAttention)
    return not (linear or hides_dropout or isinstance(module, nn.Dropout | nn.RNNBase))


def _is_value(value: Any) -> bool:
    return type(value) in (int, float, str) or isinstance(value, Tensor)


def _lend(module: nn.Module) -> Callable[[], None]:
    """Give the module copies of its buffers. The result puts back all that a pass may change."""
    training = module.training
    values = {name: old for name, old in vars(module).items() if old is None or _is_value(old)}
    # BigBird replaces its layers when it meets a short batch.
    children = dict(module.named_children())
    buffers = vars(module)["_buffers"]
    originals = dict(buffers)
    for name, buffer in originals.items():
        if buffer is not None and buffer.numel() <= _COPIED_UP_TO:
            buffers[name] = buffer.clone()

    def restore() -> None:
        module.training = training
        buffers.clear()
        buffers.update(originals)
        vars(module)["_modules"].update(children)
        state = vars(module)
        state.update({name: old for name, old in values.items() if _is_value(state.get(name))})

    return restore


@contextmanager
def traceless(model: nn.Module, training: Iterable[nn.Module]) -> Iterator[None]:
    """No gradients, a fixed seed, no output, and only the modules in `training` in that mode."""
    modules = list(model.modules())
    device = next((weight.device for weight in model.parameters() if not weight.is_meta), None)
    silenced = logging.root.manager.disable
    with torch.no_grad(), fork_rng(0, device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
        restores = [_lend(module) for module in modules]
        try:
            chosen = set(training)
            for module in modules:
                module.training = module in chosen
            yield
        finally:
            for restore in restores:
                restore()
            logging.disable(silenced)
            # Weights that autocast has cast here would get no gradient in the pass around us.
            torch.clear_autocast_cache()


_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, torch.dropout)
_DRAWS = (torch.rand, torch.rand_like, torch.randn, torch.randn_like)


def _ramp(like: Tensor) -> Tensor:
    steps = like.shape[-1] if like.ndim else 1
    return torch.linspace(0.9, 0.1, steps, device=like.device).squeeze().to(like.dtype)


class Steady(TorchFunctionMode):
    """Drops nothing, and gives every token the same noise, so that only its scale can differ.

    It also notes the coarsest precision that the pass computes in.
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
            given = [*args[1:], *(value for name, value in kwargs.items() if name != "generator")]
            start, scale = given + [0.0, 1.0][len(given) :]
            scale = scale - start if func is Tensor.uniform_ else scale
            return args[0].copy_(start + scale * _ramp(args[0]))
        result = func(*args, **kwargs)
        if func in _DRAWS:
            return result.copy_(_ramp(result))
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
        return result

    @property
    def tolerance(self) -> float:
        """The relative difference that rounding alone can make in a deep model's output."""
        if torch.bfloat16 in self.dtypes:
            return 6e-2
        tf32 = torch.cuda.is_available() and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return 1e-2 if tf32 or torch.float16 in self.dtypes else 3e-5
