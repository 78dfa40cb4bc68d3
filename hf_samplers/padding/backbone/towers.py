"""Run a multimodal model's vision tower once for each distinct image of a call."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...base.dry_runs.dry_run import NoRandomness, dry_run, in_eval_mode
from ...base.ranks import Ranks
from ...base.rng import GlobalGenerators
from ..calls.model_outputs import rebuilt, tensors_of
from ..calls.patches import uncompiled
from ..calls.wrappers import Wrapper
from ..checks.comparison import check_within, difference
from ..host import upload
from ..layouts.packing import Forward
from ..reasons import Reason, Unsupported, on_all_ranks
from ..run.skip_state import SkipState
from ..token_map import ranges


@dataclass(frozen=True)
class _Images:
    """A tower's arguments. Each tensor has an entry for each image, or one for each patch."""

    arguments: dict[str, Any]
    entries: dict[str, np.ndarray]  # of each image, in each tensor
    tokens: np.ndarray  # that each image fills in the rows

    @classmethod
    def of(cls, arguments: dict[str, Any], wrapper: Wrapper) -> "_Images | None":
        tensors = {k: v for k, v in arguments.items() if isinstance(v, Tensor) and v.ndim}
        count = min(map(len, tensors.values()), default=0)
        if count < 2 or any(one.requires_grad for one in tensors.values()):
            return None
        ones = np.ones(count, np.int64)
        grids = (v for v in tensors.values() if v.shape in ((count, 2), (count, 3)))
        sizes = next((wrapper.host.read(grid).prod(axis=1) for grid in grids), ones)
        entries = {name: ones if len(one) == count else sizes for name, one in tensors.items()}
        edges = np.flatnonzero(np.diff(np.pad(wrapper.is_media, [(0, 0), (1, 1)]).ravel()))
        tokens, rest = np.diff(edges)[::2], np.zeros(1)
        if len(tokens) != count:  # some models break an image's tokens into lines
            tokens, rest = np.divmod(sizes * tokens.sum(), sizes.sum())
        fits = all(entries[name].sum() == len(one) for name, one in tensors.items())
        return cls(arguments, entries, tokens) if fits and tokens.all() and not rest.any() else None

    def firsts(self) -> np.ndarray:
        """For each image, the first one that equals it."""
        parts = (self.arguments[name].split(own.tolist()) for name, own in self.entries.items())
        images = list(zip(*parts, strict=True))
        sums = torch.stack([one[0].sum(dtype=torch.float32) for one in images]).tolist()
        firsts = np.array(list(map(sums.index, sums)))
        is_equal = [
            n == m or all(map(torch.equal, images[n], images[m])) for n, m in enumerate(firsts)
        ]
        return np.where(is_equal, firsts, np.arange(len(images)))

    def select(self, chosen: np.ndarray) -> dict[str, Any]:
        given = self.arguments
        return given | {k: _taken(given[k], 0, own, chosen) for k, own in self.entries.items()}

    def spread(self, output: Any, firsts: np.ndarray, axis: int) -> Any:
        """From the output for the distinct ones of `firsts`, that for all."""
        distinct, places = np.unique(firsts, return_inverse=True)

        def repeated(value: Tensor) -> Tensor:
            sizes, length = self.tokens[distinct], value.shape[axis]
            sizes = np.ones_like(sizes) if length == len(sizes) else sizes * (length // sizes.sum())
            if sizes.sum() != length:
                raise Unsupported(
                    Reason.LAYOUT_UNSUPPORTED, "its output has no part for each image"
                )
            return _taken(value, axis, sizes, places)

        return rebuilt(output, tree_map_only(Tensor, repeated, dict(output)))


def _taken(values: Tensor, axis: int, sizes: np.ndarray, chosen: np.ndarray) -> Tensor:
    index = ranges((sizes.cumsum() - sizes)[chosen], sizes[chosen])
    return values.index_select(axis, upload(index.astype(np.int64), values.device))


@dataclass(frozen=True)
class TowerRunner:
    module: nn.Module
    name: str
    state: SkipState

    def run(
        self, forward: Forward, arguments: dict[str, Any], wrapper: Wrapper, is_sharded: bool
    ) -> Any:
        images, history = _Images.of(arguments, wrapper), self.state.history
        firsts = np.zeros(0, int) if images is None else images.firsts()
        wrapper.images.append((firsts, images.tokens) if images else None)
        distinct = np.unique(firsts)
        # Sharded ranks would have to agree on each check, also where one has no image at all.
        if not images or len(distinct) == len(firsts) or is_sharded or history.refusal(self.name):
            return forward(**arguments)
        generators = GlobalGenerators.capture(arguments[next(iter(images.entries))].device)
        try:
            if history.is_due(self.name, self.state.period):
                on_all_ranks(Ranks(), partial(self._check, uncompiled(forward), images, firsts))
            output = forward(**images.select(distinct))
            if generators.have_drawn() and not self.state.may_share_draws:
                raise Unsupported(Reason.RANDOMNESS)
            output = images.spread(output, firsts, history.highest(f"{self.name}: axis"))
        except Unsupported as error:
            history.refuse(self.name, error)
            what = f"The tower runs on {len(firsts)} images, of which {len(distinct)} are distinct."
            self.state.notes.miss(self.name, what, error)
            generators.restore()
            return forward(**arguments)
        self.state.notes.saving("The tower runs once for each distinct image of a batch.")
        return output

    def _check(self, forward: Forward, images: _Images, firsts: np.ndarray) -> None:
        """Both ways, on an image that repeats and on another one."""
        repeated = np.bincount(firsts).argmax()
        chosen = np.array([repeated, *firsts[firsts != repeated][:1], repeated])
        quiet = in_eval_mode(one for one in self.module.modules() if "is_causal" in vars(one))
        with dry_run(self.module), torch.no_grad(), quiet, NoRandomness() as mode:
            stock, output = (forward(**images.select(one)) for one in (chosen, np.unique(chosen)))
        axis = int(len(tensors_of(stock)[0]) == len(tensors_of(output)[0]))
        values = (tensors_of(one) for one in (images.spread(output, chosen, axis), stock))
        error = difference(*([one.reshape(len(one), -1) for one in own] for own in values))
        check_within(error, mode.tolerance(tensors_of(stock)[0].device))
        self.state.history.record(self.name, self.state.period)
        self.state.history.record(f"{self.name}: axis", axis)
