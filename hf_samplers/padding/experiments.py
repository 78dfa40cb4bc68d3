"""Small passes that show whether a layout gives a trunk's stock result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .anatomy import has_experts
from .attention import RowMask
from .calls import Call
from .grouping import cut_into
from .layouts import Forward, Trunk
from .outputs import CACHES
from .packing import Packing
from .ranks import Ranks
from .rehearsal import Steady, acts_in_training, traceless
from .verdict import Unfit


def real_values(output: Any, packing: Packing) -> list[Tensor]:
    """A trunk's outputs as (rows, values), with zeros for padding."""
    if not hasattr(output, "items"):
        raise Unfit("the trunk doesn't return a ModelOutput")
    results = []
    for value in tree_leaves([value for name, value in output.items() if name not in CACHES]):
        if not isinstance(value, Tensor) or not value.ndim:
            continue
        if value.ndim == 2 and len(value) == packing.rows * packing.width:
            value = value.unflatten(0, (packing.rows, packing.width))
        if value.ndim > 2 and value.shape[:2] == (packing.rows, packing.width):
            value = torch.where(packing.on(value.device, "real")[..., None], value.flatten(2), 0)
        results.append(value.flatten(1) if value.ndim > 1 else value[:, None])
    return results


def difference(ours: list[Tensor], stock: list[Tensor]) -> float:
    """The largest relative difference of any row, and infinity where they don't compare."""
    if [one.shape for one in ours] != [one.shape for one in stock]:
        return float("inf")
    worst = 0.0
    for one, other in zip(ours, stock, strict=True):
        error = (one.float() - other.float()).norm(dim=1) / (other.float().norm(dim=1) + 1e-12)
        worst = max(worst, error.nan_to_num(float("inf")).max().item())
    return worst


def small(call: Call) -> Call:
    """Three short rows of different lengths, all of them padded."""
    width = min(call.packing.width, 12)
    return call.resized([max(1, size) for size in (width - 1, 2 * width // 3, width // 3)], width)


def failure(experiment: Callable[[], object]) -> str | None:
    """Why the experiment failed, if it did."""
    try:
        experiment()
    except Unfit as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if RowMask.__name__ in str(error):
            return "the model applies the mask in attention code of its own"
        message = str(error).strip().partition("\n")[0][:100].rstrip(".")
        return f"it raised {type(error).__name__} ({message})"
    return None


@dataclass(frozen=True)
class Bench:
    """Experiments on one trunk, from inside a call of it, where its weights and autocast are set.

    Each raises `Unfit` when it fails.
    """

    trunk: Trunk
    forward: Forward
    ranks: Ranks
    top: nn.Module

    def rows_are_independent(self, call: Call) -> None:
        """Change the middle row and the padding of a stock pass. No other output may move a bit."""
        call = small(call)
        changed = ~call.packing.on(call.device, "real")
        changed[1] = True
        main = call.tokens[call.main]
        if call.main == "input_ids":
            other = torch.where(changed, (main - 1).abs(), main)
        else:
            other = torch.where(changed[..., None], main.flip(-1), main)
        with self._rehearsal() as steady:
            before = self._run("off", call, [0, 2])
            after = self._run("off", replace(call, tokens=call.tokens | {call.main: other}), [0, 2])
        # Experts round differently when other tokens join them.
        if difference(after, before) > steady.tolerance * has_experts(self.trunk.module):
            raise Unfit("a row's output depends on other rows or on padding")

    def line_keeps_rows_apart(self, call: Call) -> None:
        """Put NaN in the middle row of a line. It shows a leak of any size, in any dtype."""
        call = small(call)
        with self._rehearsal(), self._poisoned(call) as poisoned:
            others = self._run("flat", poisoned, [0, 2])
        if any(values.isnan().any() for values in others):
            raise Unfit("rows leak into each other")

    def matches_at_length(self, layout: str, call: Call, longest: int, width: int) -> None:
        """A row of `longest` tokens and a short one, against the two padded to `width`."""
        short = max(1, min(8, longest // 2))
        call = call.resized([longest, short], width)
        rows = [call.select(np.array([row]), width) for row in (0, 1)]
        with self._rehearsal() as steady:
            # One at a time, as the user's own batches may hold only one row.
            stock = [self._run("off", row, [0]) for row in rows]
            both = [torch.cat(values) for values in zip(*stock, strict=True)]
            error = difference(self._run(layout, call, [0, 1]), both)
            if layout == "flat":
                # Dynamic RoPE follows the width, which a batch of short rows may keep.
                error = max(error, difference(self._run(layout, rows[1], [0]), stock[1]))
        if error > steady.tolerance:
            raise Unfit(f"it changes the output for rows of {longest} tokens")

    def matches_at_total(self, call: Call, total: int) -> None:
        """A line of `total` tokens in short rows. Some models count from the line's start."""
        width = min(int(call.packing.sizes[0]), 16)
        call = call.resized([width] * max(2, -(-total // width)), width)
        ends = [0, call.packing.rows - 1]
        with self._rehearsal() as steady:
            stock = self._run("off", call.select(np.array(ends), width), [0, 1])
            ours = self._run("flat", call, ends)
        if difference(ours, stock) > steady.tolerance:
            raise Unfit(f"it changes the output for batches of {total} tokens")

    def _run(self, layout: str, call: Call, rows: list[int]) -> list[Tensor]:
        """The real outputs of these rows. The layout `"off"` is the stock pass."""
        packing = call.packing

        def spread(_: str, line: Tensor) -> Tensor:
            return packing.unpack(line)

        if layout == "flat":
            output = self.trunk.flat(self.forward, call, spread)
        elif layout == "groups":
            output = self.trunk.groups(self.forward, call, spread, cut_into(packing.sizes, 2))
        else:
            output = self.forward(**call.arguments)
        return [value[rows] for value in real_values(output, packing)]

    @contextmanager
    def _rehearsal(self) -> Iterator[Steady]:
        modules = list(self.trunk.module.modules())
        training = [one for one in modules if one is not self.top and acts_in_training(one)]
        with traceless(self.trunk.module, training), Steady() as steady:
            yield steady
            if modules != list(self.trunk.module.modules()):
                raise Unfit("the model rebuilds itself when it meets short rows")

    @contextmanager
    def _poisoned(self, call: Call) -> Iterator[Call]:
        """The call, with NaN for the embeddings of its middle row."""
        packing = call.packing
        if call.main == "inputs_embeds":
            embeddings = call.tokens[call.main].clone()
            embeddings[1] = torch.nan
            yield replace(call, tokens=call.tokens | {call.main: embeddings})
            return

        def poison(_: nn.Module, args: tuple, output: Tensor) -> None:
            output[0, packing.starts[1] : packing.starts[2]] = torch.nan

        table = self.trunk.module.get_input_embeddings()  # type: ignore[operator]
        with table.register_forward_hook(poison):
            yield call
