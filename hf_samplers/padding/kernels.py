"""Attention over a whole line in one call, on CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .packing import Packing


def varlen_kernel(device: torch.device, dtype: torch.dtype) -> Callable[..., Any] | None:
    """torch's variable-length attention, where it runs."""
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return None
    if torch.cuda.get_device_capability(device) < (8, 0) or torch.__version__ < "2.13":
        return None
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn


def varlen_attention(
    states: tuple[Tensor, ...], packing: Packing, window: tuple[int, int], options: dict[str, Any]
) -> Tensor | None:
    """Attention within each row, or `None` where the kernel can't serve.

    `states` are the queries, keys and values as (total, heads, size). `window` is how far a token
    sees to its left and right, with -1 for no limit.
    """
    query, key, value = states
    device, size = query.device, query.shape[-1]
    autocast = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if autocast else value.dtype
    kernel = varlen_kernel(device, dtype)
    extras = any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias"))
    if kernel is None or extras or options.get("dropout"):
        return None
    if size % 8 or size > 256 or value.shape[-1] != size:
        return None
    edges, longest = packing.on(device, "edges"), int(packing.sizes[0])
    return kernel(
        *(state.to(dtype) for state in states),
        edges,
        edges,
        longest,
        longest,
        scale=options.get("scaling"),
        window_size=window,
        enable_gqa=query.shape[1] != key.shape[1],
    )


def flash_options(packing: Packing, device: torch.device) -> dict[str, Any]:
    """The keywords with which Transformers' flash attention keeps rows apart."""
    edges, longest = packing.on(device, "edges"), int(packing.sizes[0])
    return {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
    }
