"""Which attention kernel runs on packed tokens, and the calls of the variable-length ones."""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

_HAS_VARLEN = torch.__version__ >= "2.13"  # earlier ones lack windows or grouped queries


@dataclass(frozen=True)
class Card:
    """What matters here about a device."""

    is_accelerator: bool
    capability: tuple[int, int] = (0, 0)
    flash_version: int = 0  # of the flash kernels that torch would run; 0 if it has none

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls(device.type != "cpu")
        version, backend = 0, torch.backends.cuda
        if _HAS_VARLEN and backend.is_flash_attention_available() and backend.flash_sdp_enabled():
            version = int((torch.nn.attention.current_flash_attention_impl() or "FA2")[-1])
        return cls(True, torch.cuda.get_device_capability(device), version)


class Kernel(Enum):
    VARLEN = "torch's varlen_attn"
    VARLEN_DROPOUT = "the flash kernel beneath varlen_attn, which takes dropout"
    PADDED = "the model's own attention, on rows that are padded back"


def choose_kernel(
    card: Card, dtype: torch.dtype, head_size: int, dropout: float, is_band: bool
) -> Kernel:
    """`is_band` says that each token sees all keys within a fixed reach to its left and right."""
    has_flash = card.flash_version > 0 and card.capability >= (8, 0)
    fits = dtype in (torch.float16, torch.bfloat16) and head_size % 8 == 0 and head_size <= 256
    # These cards have too little shared memory for the backward pass of large heads.
    is_small = (8, 6) <= card.capability <= (8, 9) or card.capability >= (12, 0)
    if not (has_flash and fits and is_band) or (is_small and head_size > 192):
        return Kernel.PADDED
    if not dropout:
        return Kernel.VARLEN
    return Kernel.VARLEN_DROPOUT if card.flash_version == 2 else Kernel.PADDED


@dataclass(frozen=True)
class VarlenMetadata:
    """A batch's segments on the device, named as the kernels name them."""

    cu_seq_q: Tensor
    cu_seq_k: Tensor
    max_q: int
    max_k: int
    queries: int  # the tokens after these attend to nothing
    key_index: Tensor | None  # gathers each segment's keys, where they aren't just its queries

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """From a vector for each token to those that the kernel takes."""
        if self.key_index is None:
            return tuple(states[: self.queries] for states in (query, key, value))
        index = self.key_index.to(key.device)
        return query[: self.queries], key.index_select(0, index), value.index_select(0, index)


def varlen_attention(
    states: tuple[Tensor, ...],
    metadata: VarlenMetadata,
    reach: tuple[int, int],
    scale: float | None,
    dropout: float,
) -> Tensor:
    """One kernel call on queries, keys and values of (tokens, heads, size).

    `reach` is how far a token sees to its left and right, with -1 for no limit. With more keys
    than queries, the kernel aligns it to the last key, as a row that shares its prefix needs.
    """
    query, key, value = states
    offsets = metadata.cu_seq_q.to(query.device), metadata.cu_seq_k.to(query.device)
    arguments = (query, key, value, *offsets, metadata.max_q, metadata.max_k)
    if not dropout:
        from torch.nn.attention.varlen import varlen_attn

        is_grouped = query.shape[1] != key.shape[1]
        output = varlen_attn(*arguments, scale=scale, window_size=reach, enable_gqa=is_grouped)
        assert isinstance(output, Tensor)
        return output
    return torch.ops.aten._flash_attention_forward(  # noqa: SLF001 - no public call takes dropout
        *arguments,
        dropout,
        reach == (-1, 0),
        False,
        scale=scale,
        window_size_left=reach[0],
        window_size_right=reach[1],
    )[0]
