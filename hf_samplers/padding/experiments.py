"""Small passes that show whether a layout gives a trunk's stock result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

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
        message = str(error).strip().partition("\n")[0][:100].rstrip(".")
        return f"it raised {type(error).__name__} ({message})"
    return None


@dataclass(frozen=True)
class Bench:
    """Experiments on one trunk, from inside a call of it, where its weights and autocast are set.

    Each takes a layout, or `"off"` for the stock pass, and raises `Unfit` when it fails.
    """

    trunk: Trunk
    forward: Forward
    ranks: Ranks
    top: nn.Module

    def keeps_rows_apart(self, layout: str, call: Call) -> None:
        """Change the middle row and the padding. No other output may move."""
        call = small(call)
        changed = ~call.packing.on(call.device, "real")
        changed[1] = True
        main = call.tokens[call.main]
        if call.main == "input_ids":
            other = torch.where(changed, (main - 1).abs(), main)
        else:
            other = torch.where(changed[..., None], main.flip(-1), main)
        with self._rehearsal() as steady:
            before = self._run(layout, call, [0, 2])
            altered = replace(call, tokens=call.tokens | {call.main: other})
            moved = difference(self._run(layout, altered, [0, 2]), before)
            # Experts round differently when other tokens join them, but never pass a NaN on.
            if self.ranks.any(moved > 0):
                with self._poisoned(layout, call) as poisoned:
                    moved = max(moved, difference(self._run(layout, poisoned, [0, 2]), before))
        if moved > steady.tolerance:
            raise Unfit(
                "a row's output depends on other rows or on padding"
                if layout == "off"
                else "rows leak into each other"
            )

    def matches_at_length(self, layout: str, call: Call, longest: int, width: int) -> None:
        """A row of `longest` tokens and a short one, against the two padded to `width`."""
        short = max(1, min(8, longest // 2))
        self._compare(layout, call.resized([longest, short], width), f"rows of {longest} tokens")

    def matches_at_total(self, layout: str, call: Call, total: int) -> None:
        """`total` tokens in short rows. Some models count positions from the line's start."""
        width = min(int(call.packing.sizes[0]), 16)
        rows = max(2, -(-total // width))
        self._compare(layout, call.resized([width] * rows, width), f"batches of {total} tokens")

    def _compare(self, layout: str, call: Call, what: str) -> None:
        ends = [0, call.packing.rows - 1]
        with self._rehearsal() as steady:
            stock = self._run("off", call.select(np.array(ends), call.packing.width), [0, 1])
            ours = self._run(layout, call, ends)
        if difference(ours, stock) > steady.tolerance:
            raise Unfit(f"it changes the output for {what}")

    def _run(self, layout: str, call: Call, rows: list[int]) -> list[Tensor]:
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
        modules = self.trunk.module.modules()
        training = [one for one in modules if one is not self.top and acts_in_training(one)]
        with traceless(self.trunk.module, training), Steady() as steady:
            yield steady

    @contextmanager
    def _poisoned(self, layout: str, call: Call) -> Iterator[Call]:
        """The call, with NaN for the embeddings of its middle row."""
        packing = call.packing
        if call.main == "inputs_embeds":
            embeddings = call.tokens[call.main].clone()
            embeddings[1] = torch.nan
            yield replace(call, tokens=call.tokens | {call.main: embeddings})
            return
        middle = (0, slice(*packing.starts[1:])) if layout == "flat" else 1

        def poison(_: nn.Module, args: tuple, output: Tensor) -> None:
            output[middle] = torch.nan

        with ExitStack() as stack:
            table = self.trunk.module.get_input_embeddings()  # type: ignore[operator]
            stack.enter_context(table.register_forward_hook(poison))
            yield call
