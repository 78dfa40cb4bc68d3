"""What a CPU can show of accelerators: a second device, and cards with emulated flash kernels."""

import sys
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_samplers.padding.attention.varlen import Card
from hf_samplers.padding.outputs.lazy import LazyPadded

aten = torch.ops.aten
needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")
CARDS = {
    "T4": Card(True, (7, 5), 2),
    "A100": Card(True, (8, 0), 2),
    "H100 with FlashAttention 3": Card(True, (9, 0), 3),
    "a build without flash": Card(True, (8, 6), 0),
}


class FlashKernels:
    """torch's two flash operations, by their C++ checks and FlashAttention's documentation."""

    def __init__(self, card, calls):
        self.card, self.calls = card, calls

    def forward(self, q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, _, **options):
        assert self.card.flash_version and self.card.capability >= (8, 0)
        assert not dropout or self.card.flash_version == 2
        assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
        assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
        assert max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max()
        assert all(x.stride(-1) == 1 and x.shape[-1] % 8 == 0 for x in (q, k, v))
        self.calls["varlen with dropout" if dropout else "varlen"] += 1
        seed = torch.randint(2**31, (2,)) if dropout else torch.zeros(2, dtype=torch.long)
        out = self.attend(q, k, v, cu_q, cu_k, dropout, causal, seed, **options)
        state = seed.to(torch.uint64)
        return (
            torch.empty_like(q).copy_(out),
            torch.zeros(q.shape[1], len(q)),
            state,
            state[0].clone(),
            torch.empty(0),
        )

    def backward(self, grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, *rest, **options):
        dropout, causal, seed, _ = rest
        keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with (
            guard(keys.AutogradFunctionality, False),
            guard(keys.ADInplaceOrView, False),
            torch.enable_grad(),
        ):
            leaves = [x.detach().float().requires_grad_() for x in (q, k, v)]
            out = self.attend(*leaves, cu_q, cu_k, dropout, causal, seed.long(), **options)
            grads = torch.autograd.grad(out, leaves, grad.float())
        return tuple(
            torch.empty_like(x).copy_(own) for x, own in zip((q, k, v), grads, strict=True)
        )

    def attend(self, q, k, v, cu_q, cu_k, dropout, causal, seed, scale=None, **window):
        left, right = (window.get(f"window_size_{side}") for side in ("left", "right"))
        left, right = (
            2**30 if side in (None, -1) else side for side in (left, 0 if causal else right)
        )
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        generator, rows = torch.Generator().manual_seed(int(seed[0])), []
        for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
            # Version 3 loads whole tiles, so what follows a row is multiplied by zero.
            end = min(len(k), d + 64) if self.card.flash_version > 2 else d
            query, key = torch.arange(a - b, 0)[:, None] + d - c, torch.arange(end - c)
            seen = (key < d - c) & (key >= query - left) & (key <= query + right)
            with torch.autocast("cpu", enabled=False):
                scores = torch.einsum("qhd,khd->hqk", q[a:b].float(), k[c:end])
                weights = (
                    (scores * (scale or q.shape[-1] ** -0.5))
                    .masked_fill(~seen, -torch.inf)
                    .softmax(-1)
                )
                kept = torch.rand(weights.shape, generator=generator) >= dropout
                rows.append(torch.einsum("hqk,khd->qhd", weights * kept / (1 - dropout), v[c:end]))
        return torch.cat(rows)


@contextmanager
def card(name):
    """The CPU passes for this card. Yields a count of the attention kernels that ran."""
    own, calls, sdpa = CARDS[name], Counter(), torch.nn.functional.scaled_dot_product_attention
    kernels = FlashKernels(own, calls)

    def noting(query, key, value, attn_mask=None, *args, **options):
        """What CUDA would pick: its memory-efficient kernel takes no grouped queries."""
        is_half = query.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
        is_flash = is_half and own.flash_version and own.capability >= (8, 0) and attn_mask is None
        calls["math" if query.shape[1] != key.shape[1] and not is_flash else "sdpa"] += 1
        return sdpa(query, key, value, attn_mask, *args, **options)

    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("_flash_attention_forward", kernels.forward, "CPU")
        library.impl("_flash_attention_backward", kernels.backward, "CPU")
        stack.enter_context(mock.patch.object(Card, "of", lambda device: own))
        stack.enter_context(mock.patch("torch.nn.functional.scaled_dot_product_attention", noting))
        yield calls


class _Remote(torch.Tensor):
    """A tensor on the second device. Its values are in `held`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device="second:0", **layout
        )
        self.held = held
        return self

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("This tensor is on a device.")

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _SecondDevice.active.__torch_dispatch__(func, types, args, kwargs)


class _SecondDevice(TorchDispatchMode):
    """Computes on the CPU, refuses mixed devices, and notes where the host would wait."""

    def __init__(self):
        super().__init__()
        _SecondDevice.active, self.waits, self.unread = self, [], []

    def wait(self):
        frame = sys._getframe()
        while "/torch/" in frame.f_code.co_filename or frame.f_code.co_filename == __file__:
            frame = frame.f_back
        self.waits.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        # The device reads a copy's source as late as it may.
        assert all(source() is not None for source in self.unread), "a copy read freed memory"
        self.unread.clear()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if LazyPadded in types:
            return NotImplemented
        kwargs = dict(kwargs or {})
        tensors = [one for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)]
        is_remote, target = any(type(one) is _Remote for one in tensors), kwargs.get("device")
        ends_remote = target.type == "second" if target else is_remote
        if not is_remote and not ends_remote:
            return func(*args, **kwargs)
        self.check(
            func,
            args,
            kwargs,
            [x for x in tensors if type(x) is not _Remote and x.ndim],
            ends_remote,
        )
        if target:
            kwargs["device"] = torch.device("cpu")
        plain, options = tree_map_only(_Remote, lambda one: one.held, (args, kwargs))
        result = func(*plain, **options)
        if func._schema.is_mutable:
            return args[0] if func._schema.returns else None
        return tree_map_only(torch.Tensor, _Remote, result) if ends_remote else result

    def check(self, func, args, kwargs, on_host, ends_remote):
        if func is aten._to_copy.default:
            if on_host and kwargs.get("non_blocking"):
                self.unread.append(weakref.ref(args[0]))
            elif on_host or not ends_remote:
                self.wait()
        elif func in (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default):
            self.wait()
        elif (
            on_host
            and func is not aten.copy_.default
            and not func.__name__.startswith(("index.", "index_put"))
        ):
            raise RuntimeError(f"{func} got tensors on two devices.")


class _Literals(TorchFunctionMode):
    """torch turns Python's values into tensors where no dispatch mode sees it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (torch.tensor, torch.as_tensor) and (device := kwargs.pop("device", None)):
            return func(*args, **kwargs).to(device)
        if func is torch.Tensor.__setitem__ and not torch.is_tensor(args[2]):
            args = (*args[:2], args[0].new_full((), args[2]))
        return func(*args, **kwargs)


class _Backend(getattr(backend_registration, "_DummyBackendModule", object)):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, *_):
        pass

    manual_seed = set_rng_state

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


@contextmanager
def second_device():
    """Registers the device `second` for the life of the process. Yields the list of waits."""
    backend_registration._setup_privateuseone_for_python_backend(
        "second", backend_module=_Backend()
    )
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ", ACCELERATE_TORCH_DEVICE="second:0"))
        stack.enter_context(mock.patch("torch.accelerator.empty_cache"))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(_Literals())
        yield stack.enter_context(_SecondDevice()).waits
