"""Compare a layout with the padded backbone, on rows of the batch that is about to run.

A check runs inside the backbone's real call, where its weights, its mode and autocast are set.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...base.dry_runs.dry_run import NoRandomness, dry_run, in_eval_mode, perturbed_weights
from ...base.dry_runs.snapshot import is_whole
from ...batch import pad_and_join
from ..attention.varlen import Card
from ..calls.call import MASK, Call, row_ends
from ..calls.model_outputs import tensors_of
from ..host import upload
from ..introspection import Sharding, has_capacity, has_experts
from ..layouts.packing import Forward, Layout
from ..reasons import Reason, Unsupported, on_all_ranks

# The shape of the passes that are compared bit for bit. A faint leak flips a bit only now and then.
_NARROW_ROWS, _NARROW_WIDTH = 11, 8
_NO_ID = 2**30  # whose bytes sort before those of every id but 0
_HALF_PRECISION = 1e-3  # a tolerance above this could hide a leak between rows


def difference(ours: Sequence[Tensor], stock: Sequence[Tensor]) -> float:
    """The largest relative difference of any row, and infinity where they don't compare."""
    if [one.shape for one in ours] != [one.shape for one in stock]:
        return float("inf")
    worst = 0.0
    for one, other in zip(ours, stock, strict=True):
        one, other = (
            one.float().nan_to_num(1e9, 1e9, -1e9),
            other.float().nan_to_num(1e9, 1e9, -1e9),
        )
        errors = (one - other).norm(dim=1) / (other.norm(dim=1) + 1e-12)
        worst = max([worst, *errors.tolist()])
    return worst


def check_within(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise Unsupported(Reason.DIFFERS, f"by {min(error, 1e9):.1e}")


class BackboneCheck:
    """Each method raises `Unsupported` when it fails, on all sharded ranks alike."""

    def __init__(
        self, module: nn.Module, forward: Forward, sharding: Sharding, is_causal: bool
    ) -> None:
        self._must_be_causal = is_causal
        self._module = module
        self._forward = forward
        self._sharding, self._ranks = sharding, sharding.ranks
        self._mode = NoRandomness()

    @staticmethod
    def cost(call: Call, whole: Layout | None, is_first: int, is_regular: int) -> int:
        """About the tokens that `run` computes."""
        pair, narrow = min(call.rows, 2) * call.width, _NARROW_ROWS * min(call.width, _NARROW_WIDTH)
        return pair + (sum(whole.passes) if whole else pair) + narrow * (2 * is_first + is_regular)

    def run(
        self,
        call: Call,
        rows: np.ndarray,
        lay_out: Callable[[Call], Layout],
        whole: Layout | None,
        is_first: int,
        is_regular: int,
    ) -> float:
        """Returns the tolerance. With `whole`, ours runs on all rows, and else on `rows`."""
        if has_capacity(self._module):
            raise Unsupported(Reason.DEPENDS_ON_BATCH, "padding uses up a router's capacity")
        self._modules = list(self._module.modules())
        # Attention kernels and recurrent layers have their dropout inside.
        hiding = [
            one
            for one in self._modules
            if "is_causal" in vars(one) or isinstance(one, nn.MultiheadAttention | nn.RNNBase)
        ]
        with dry_run(self._module) as self._snapshot, torch.no_grad(), in_eval_mode(hiding):
            pair = call.select(rows)
            is_cramped = bool(call.sizes) or call.mask.sum() < pair.mask.size
            stock = self._stock_rows(pair, is_cramped, cuts=bool(call.sizes))
            floor = self._mode.tolerance(call.device)
            if is_regular or floor > _HALF_PRECISION:
                # An adapter that starts at zero would show nothing yet.
                zeros = [w for w in self._module.parameters() if is_first and _is_zero(w)]
                with perturbed_weights(self._module, zeros, scale=0.1):
                    self._check_rows_are_apart(_narrow(call), lay_out, floor, bool(is_first))
            if whole is None:
                ours = self._ours(pair, lay_out(pair), np.arange(len(rows)))
            else:
                ours = self._ours(call, whole, rows)
            error, tolerance = difference(ours, stock), floor
            if self._ranks.any(error > floor):
                tolerance = float(np.clip(4 * self._noise(pair, stock), floor, 4 * floor))
            on_all_ranks(self._ranks, partial(check_within, error, tolerance))
        return tolerance

    def _require(self, holds: bool, reason: Reason, detail: str = "") -> None:
        def attempt() -> None:
            if not holds:
                raise Unsupported(reason, detail)

        on_all_ranks(self._ranks, attempt)

    def _pass(self, run: Callable[[], Any], needed: np.ndarray) -> list[Tensor]:
        def attempt() -> list[Tensor]:
            with self._mode:
                output = run()
            self._sharding.release(self._module)
            if name := self._snapshot.changed_buffer():
                raise Unsupported(Reason.KEEPS_STATE, name)
            if list(self._module.modules()) != self._modules:
                raise Unsupported(Reason.KEEPS_STATE, "it replaces its layers for short rows")
            return _needed_values(output, needed)

        return on_all_ranks(self._ranks, attempt)

    def _stock(self, call: Call) -> list[Tensor]:
        return self._pass(partial(self._forward, **call.arguments), call.needed)

    def _stock_rows(self, pair: Call, is_cramped: bool, cuts: bool) -> list[Tensor]:
        """One row at a time if two padded ones are more than the batch's real tokens.

        The rows of several batches were never padded to one width, so for those it `cuts` that.
        """
        if not self._ranks.any(is_cramped) or Card.of(pair.device).is_accelerator:
            return self._stock(pair)
        widths = np.minimum(row_ends(pair.needed) + 1, pair.width) * cuts
        widths[widths.argmax()] = 0  # which keeps the whole width
        rows = [self._stock(pair.select(np.array([n]), widths[n])) for n in (0, pair.rows - 1)]
        return [pad_and_join(values[: pair.rows], 0) for values in zip(*rows, strict=True)]

    def _ours(self, call: Call, layout: Layout, rows: np.ndarray) -> list[Tensor]:
        def unpack(_: str, packed: Tensor) -> Tensor:
            slot = layout.token_map.slot[rows].clip(0).astype(np.int64)
            return packed[upload(slot, packed.device)]

        return self._pass(partial(layout.run, self._forward, unpack, rows), call.needed[rows])

    def _noise(self, pair: Call, stock: list[Tensor]) -> float:
        """How far the padded backbone is from itself, on the shorter row at another width."""
        ends = row_ends(pair.needed)
        row = int(ends.argmin())
        narrow = self._stock(pair.select(np.array([row]), min(ends[row] + 1, pair.width)))
        # Values are flat by position, so a narrower row's are the first of a wider one's.
        same = zip(stock, narrow, strict=False)
        return difference(narrow, [wide[row : row + 1, : own.shape[1]] for wide, own in same])

    def _check_rows_are_apart(
        self, call: Call, lay_out: Callable[[Call], Layout], floor: float, is_first: bool
    ) -> None:
        """Change every second row and the padding. No bit of the other rows may move.

        The new values are finite, since some kernels read past a row's end and multiply by zero.
        """
        ends, columns = row_ends(call.mask)[:, None], np.arange(call.width)
        is_odd = np.arange(call.rows)[:, None] % 2 == 1
        before, after = _with_other_tokens(call, self._module, (columns >= ends) | is_odd)
        # Experts round differently when other tokens join them.
        tolerance = floor if has_experts(self._module) else 0

        def moved(first: list[Tensor], second: list[Tensor]) -> bool:
            return difference([v[::2] for v in first], [v[::2] for v in second]) > tolerance

        if is_first:
            stock, kept = self._stock(before), _kept_tensors(self._modules)
            self._require(not moved(stock, self._stock(after)), Reason.DEPENDS_ON_BATCH)
            name = _first_changed(kept, _kept_tensors(self._modules))
            self._require(name is None, Reason.KEEPS_STATE, name or "")
        if is_first and self._must_be_causal:
            later = _with_other_tokens(call, self._module, columns >= ends - 1)[1]
            earlier = call.mask & (columns < ends - 1)
            runs = (
                self._pass(partial(self._forward, **x.arguments), earlier) for x in (before, later)
            )
            self._require(not moved(*runs), Reason.LAYOUT_UNSUPPORTED, "a token sees later ones")
        ours = [self._ours(one, lay_out(one), np.arange(call.rows)) for one in (before, after)]
        self._require(not moved(*ours), Reason.LAYOUT_UNSUPPORTED, "rows leak into each other")
        if is_first:  # known before a long pass, where a position beyond its table would stop a GPU
            on_all_ranks(self._ranks, partial(check_within, difference(ours[0], stock), 4 * floor))


def _is_zero(weight: Tensor) -> bool:
    return weight.requires_grad and weight.ndim > 1 and is_whole(weight) and not weight.any()


def spare_width(call: Call, layout: Layout, room: float) -> int:
    """Of one more row that a check has room for, so that few later passes outgrow that check."""
    least = _NARROW_ROWS * _NARROW_WIDTH  # which its other passes have anyway
    return int(min(max(1.25 * call.width, least), max(room, least) - layout.token_map.tokens))


def with_one_more_row(call: Call, width: int) -> Call:
    """The new row repeats the longest one, shares nothing, and comes first."""
    row = call.mask.sum(axis=1).argmax()
    real = np.flatnonzero(call.mask[row])
    laps, places = np.divmod(np.arange(width), len(real))
    columns, offsets = (upload(one, call.device) for one in (real[places], laps * len(real)))
    extra = {name: values[row, columns] for name, values in call.per_token.items()}
    if (positions := extra.get("position_ids")) is not None:
        extra["position_ids"] = positions + offsets.view(-1, *[1] * (positions.ndim - 1))

    def grown(values: np.ndarray, fill: int) -> np.ndarray:
        more = np.full((1, len(laps), *values.shape[2:]), fill, values.dtype)
        return pad_and_join([torch.tensor(more), torch.tensor(values)], 0).numpy()

    return replace(
        call,
        mask=grown(call.mask, True),
        scored=grown(call.scored, False),
        per_token={k: pad_and_join([extra[k][None], v], 0) for k, v in call.per_token.items()},
        on_host={name: grown(values, _NO_ID) for name, values in call.on_host.items()},
    )


def telling_rows(call: Call, whole: Layout) -> np.ndarray:
    """The longest row, and the one that the layout changes most."""
    lengths = call.mask.sum(axis=1)
    last_token = whole.token_map.slot.max(axis=1)
    longest = np.lexsort([last_token, lengths])[-1]
    shares = np.zeros(call.rows, bool)
    if whole.shared:
        own = np.bincount(whole.token_map.source // call.width, minlength=call.rows)
        shares = own < call.needed.sum(axis=1)
    criteria = [-lengths, last_token, lengths < call.width, shares, call.gaps, call.scored.any(1)]
    other = np.lexsort([*criteria, np.arange(call.rows) != longest])[-1]
    return np.unique([longest, other])


def _narrow(call: Call) -> Call:
    """The starts of some long rows, cut to three different lengths."""
    rows = np.resize(np.argsort(-call.mask.sum(axis=1), kind="stable"), _NARROW_ROWS)
    width = min(call.width, _NARROW_WIDTH)
    starts = np.minimum(call.mask[rows].argmax(axis=1), call.width - width)
    call = replace(call, ready_masks=None, looks_ahead=False, on_host={}).select(
        rows, width, starts
    )
    lengths = np.resize([width - 1, 2 * width // 3, width // 3], (len(rows), 1)).clip(1)
    mask = call.mask & (call.mask.cumsum(axis=1) <= lengths)
    per_token = dict(call.per_token)
    if MASK in per_token:
        per_token[MASK] = upload(mask, call.device).to(per_token[MASK].dtype)
    return replace(call, mask=mask, scored=np.zeros_like(mask), per_token=per_token)


def _with_other_tokens(call: Call, module: nn.Module, changed: np.ndarray) -> tuple[Call, Call]:
    """The call, and one with other tokens at these positions."""
    where, before = upload(changed, call.device), call.per_token[call.main]
    if call.main == "input_ids":
        pad = max(getattr(module.config, "pad_token_id", None) or 0, 0)
        before = before.masked_fill(upload(~call.mask, call.device), pad)
        after = torch.where(where, (before - 1).abs(), before)
    else:
        after = torch.where(where[..., None], before.flip(-1), before)
    calls = [replace(call, per_token=call.per_token | {call.main: one}) for one in (before, after)]
    return calls[0], calls[1]


def _needed_values(output: Any, needed: np.ndarray) -> list[Tensor]:
    """A backbone's outputs as (rows, values), with zeros at the positions that aren't needed."""
    if not hasattr(output, "items"):
        raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "it doesn't return a ModelOutput")
    results = []
    for value in tensors_of(output):
        if not value.ndim:
            continue
        if value.ndim == 2 and len(value) == needed.size:
            value = value.unflatten(0, needed.shape)
        if value.ndim > 2 and value.shape[:2] == needed.shape:
            value = torch.where(upload(needed, value.device)[..., None], value.flatten(2), 0)
        results.append(value.reshape(len(value), -1))
    return results


def _kept_tensors(modules: list[nn.Module]) -> dict[tuple[nn.Module, str], list[Tensor]]:
    """The tensors that modules hold in plain attributes, where a layer may leave its output."""
    kept = {}
    for module in modules:
        for name, value in vars(module).items():
            is_registry = name in ("_parameters", "_buffers", "_modules")
            if isinstance(value, Tensor | list | tuple | dict) and not is_registry:
                kept[module, name] = [one for one in tree_leaves(value) if is_whole(one)]
    return kept


def _first_changed(before: dict, after: dict) -> str | None:
    for (module, name), new in after.items():
        old = before.get((module, name), [])
        if len(old) != len(new) or not all(
            a is b or a.equal(b) for a, b in zip(old, new, strict=True)
        ):
            return f"{type(module).__name__}.{name}"
    return None
