"""Which elements of an operation's result depend on elements that weren't computed.

A mask is a small host tensor that broadcasts over the features. It holds 0 where an element is
known, and else what would have to run for it: `HEAD` or `BACKBONE`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

HEAD, BACKBONE = 1, 2
NOTHING = torch.zeros((), dtype=torch.uint8, device="cpu")

VIEWS = {"alias", "detach", "expand", "permute", "select", "slice", "split", "split_with_sizes"}
VIEWS |= {"squeeze", "t", "transpose", "unbind", "unsqueeze", "view", "_unsafe_view"}
# Beside those that torch tags as pointwise.
_POINTWISE = {"_to_copy", "clone", "copy", "fill", "zero", "masked_fill", "log_sigmoid_forward"}
_POINTWISE |= {"gelu", "relu", "leaky_relu", "elu", "_prelu_kernel", "native_dropout_backward"}
_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"}
_LOSSES |= {"binary_cross_entropy_with_logits"}
_ALONG = {"_softmax", "_log_softmax", "cumsum", "sort", "topk", "sum", "mean", "var", "std"}
_ALONG |= {"amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "logsumexp"}
_ALONG |= {"linalg_vector_norm", "native_layer_norm", "_fused_rms_norm"}


@dataclass(frozen=True)
class Partial:
    """Stands for an operand that has missing elements. `missing` has the operand's shape."""

    missing: Tensor


def compact(tensor: Tensor) -> Tensor:
    """Without the repeats that `expand` has made."""
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if size > 1 and not stride:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def level_of(mask: Tensor) -> int:
    return 0 if mask is NOTHING or not mask.numel() else int(compact(mask).max())


def name_of(func: Any) -> str:
    """An operation's name, the same for its form in place."""
    return func.overloadpacket.__name__.removesuffix("_") if func.namespace == "aten" else ""


def follow(func: Any, named: dict[str, Any]) -> Any:
    """The mask of all of `func`'s results, or a list with one for each. None if no rule says."""
    name, first = name_of(func), next(iter(named.values()))
    if name in VIEWS:
        return _view(func, named)
    if torch.Tag.nondeterministic_seeded in func.tags:
        return None
    if name in _LOSSES:
        weight, mask = named.get("weight", NOTHING), _pointwise(name, named)
        mask = _where(Partial(mask), weight) if _is_factor(weight) else mask
        return mask if named["reduction"] == 0 else mask.max()
    if torch.Tag.pointwise in func.tags or name in _POINTWISE:
        return _pointwise(name, named)
    if name in ("mm", "bmm", "addmm"):
        *added, left, right = (one for one in named.values() if isinstance(one, Tensor | Partial))
        return _product(left, right, _joined(map(_mask, added)))
    if name in ("cat", "stack"):
        return _concatenated(func, first, named["dim"])
    if name == "scatter_add":  # as a router's balance loss counts its real tokens
        index, src = named["index"], named["src"]
        is_masked = not isinstance(first, Partial) and _is_factor(src) and src.ndim == 1
        return _where(index, src[: len(index.missing)]).max() if is_masked else None
    others = tree_leaves(list(named.values())[1:])
    if not isinstance(first, Partial) or any(isinstance(one, Partial) for one in others):
        return None
    if name in _ALONG:
        return _along(first.missing, named)
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        is_scored = (named["target"] != named["ignore_index"]).cpu()
        scored = compact(first.missing).amax(min(1, first.missing.ndim - 1)) * is_scored
        return [scored, NOTHING] if named["reduction"] == 0 else NOTHING + level_of(scored)
    if name == "_ctc_loss":  # of (frames, rows, classes)
        lengths = torch.as_tensor(named["input_lengths"], device="cpu")
        is_read = torch.arange(len(first.missing), device="cpu")[:, None] < lengths
        return _where(first, is_read[..., None]).max()
    return _moved(name, first.missing, named)


def _mask(operand: Any) -> Tensor:
    return compact(operand.missing) if isinstance(operand, Partial) else NOTHING


def _joined(masks: Iterable[Tensor]) -> Tensor:
    return reduce(torch.maximum, masks, NOTHING)


def _view(func: Any, named: dict[str, Any]) -> Any:
    first, *rest = named.values()
    if "dtype" in named:
        return None
    if name_of(func) in ("view", "_unsafe_view"):
        return _mask(first).contiguous().expand(first.missing.shape).reshape(named["size"])
    return func(first.missing, *rest[: 1 if name_of(func) == "expand" else None])


def _is_factor(operand: Any) -> bool:
    """Its zeros remove what they multiply. A gradient for it would read that all the same."""
    return isinstance(operand, Tensor) and operand.ndim > 0 and not operand.requires_grad


def _where(operand: Any, counts: Tensor) -> Tensor:
    """The operand's mask, where `counts` isn't zero."""
    mask, counts = _mask(operand), compact(counts)
    if not isinstance(operand, Partial):
        return mask
    sizes = (1,) * counts.ndim + mask.shape
    repeated = [dim for dim in range(-counts.ndim, 0) if sizes[dim] == 1]
    return mask * (counts.any(repeated, keepdim=True) if repeated else counts != 0).cpu()


def _pointwise(name: str, named: dict[str, Any]) -> Tensor:
    first, second, *rest = *named.values(), None
    if name in ("mul", "logical_and", "bitwise_and"):
        for operand, factor in ((first, second), (second, first)):
            if _is_factor(factor):
                return _where(operand, factor)
    if name == "where" and isinstance(first, Tensor):
        return _joined([_where(second, first), _where(rest[0], ~compact(first))])
    if name == "masked_fill" and isinstance(second, Tensor):
        return _joined([_where(first, ~compact(second)), _mask(rest[0])])
    return _joined(map(_mask, named.values()))


def _over_features(mask: Tensor, dims: list[int]) -> Tensor | None:
    """None if these dimensions run over positions, known and missing ones alike."""
    mask = compact(mask)
    highest = mask.amax(dims, keepdim=True)
    return highest if highest.equal(mask.amin(dims, keepdim=True)) else None


def _along(missing: Tensor, named: dict[str, Any]) -> Tensor | None:
    dims = named.get("dim")
    if "normalized_shape" in named:
        dims = range(-len(named["normalized_shape"]), 0)
    dims = [dims] if isinstance(dims, int) else list(dims or ())
    mask = _over_features(missing, dims) if dims and missing.ndim else None
    return mask if mask is None or named.get("keepdim", True) else mask.squeeze(dims)


def _product(left: Any, right: Any, mask: Tensor) -> Tensor | None:
    for operand, other, summed, free in ((left, right, -1, -1), (right, left, -2, -2)):
        if not isinstance(operand, Partial):
            continue
        own = _over_features(operand.missing, [summed])
        if own is None and _is_factor(other):  # a mask's product with the positions pools them
            own = _where(operand, other.any(free, keepdim=True).mT).amax(summed, keepdim=True)
        if own is None:
            return None
        mask = torch.maximum(mask, own)
    return mask


def _concatenated(func: Any, parts: Sequence[Any], dim: int) -> Tensor | None:
    shapes = [(one.missing if isinstance(one, Partial) else one).shape for one in parts]
    masks = list(map(_mask, parts))
    if name_of(func) == "stack":
        return func(torch.broadcast_tensors(*masks), dim)
    if len(set(map(len, shapes))) > 1:
        return None
    sizes = [max(each) for each in zip(*(one.shape for one in masks if one.ndim), strict=True)]
    whole = []
    for mask, shape in zip(masks, shapes, strict=True):
        sizes[dim] = shape[dim]
        whole.append(mask.expand(sizes))
    return func(whole, dim)


def _spread(missing: Tensor, dims: Iterable[int]) -> Tensor:
    """Compact in all dimensions but these."""
    sizes = list(compact(missing).shape)
    for dim in dims:
        sizes[dim] = missing.shape[dim]
    return compact(missing).expand(sizes)


def _moved(name: str, missing: Tensor, named: dict[str, Any]) -> Tensor | None:
    """Operations that pick or move elements do the same to the mask."""
    aten = torch.ops.aten
    if name in ("index", "index_put"):
        dims: list[int] = []
        indices, dim = [], 0
        for index in named["indices"]:
            count = index.ndim if index is not None and index.dtype == torch.bool else 1
            dims += range(dim, dim + count) if index is not None else []
            indices.append(index if index is None else index.cpu())
            dim += count
        mask = _spread(missing, dims)
        if name == "index":
            return aten.index(mask, indices)
        return mask if named["accumulate"] else aten.index_put(mask.contiguous(), indices, NOTHING)
    if name == "gather":
        dim, index = named["dim"], named["index"]
        if (rows := _over_features(missing, [dim])) is None:
            return missing.gather(dim, index.cpu())
        return rows[tuple(map(slice, index.shape))]
    if name == "index_select":
        return _spread(missing, [named["dim"]]).index_select(named["dim"], named["index"].cpu())
    if name == "masked_select":
        return _where(Partial(missing), named["mask"]).max()
    if name == "flip" or (name == "roll" and named["dims"]):
        return getattr(aten, name)(_spread(missing, named["dims"]), *list(named.values())[1:])
    if name == "constant_pad_nd":
        dims = [-1 - place // 2 for place, size in enumerate(named["pad"]) if size]
        return aten.constant_pad_nd(_spread(missing, dims), named["pad"])
    return None
