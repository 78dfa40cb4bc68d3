"""The first pass of `generate`: each distinct prompt token once, and then an ordinary cache."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ...base.ranks import Ranks
from ...base.rng import GlobalGenerators
from ..attention.packed_attention import attention_name
from ..calls.call import MASK, Outer, row_ends
from ..calls.model_outputs import CACHES, rebuilt
from ..checks.choice import Request
from ..host import upload
from ..layouts.packing import FLAT, ROWS, Forward, Layout, Packing
from ..reasons import Reason, Unsupported, on_all_ranks
from ..run.skip_state import SkipState
from .backbone_runner import BackboneRunner

_ABOUT_THE_CACHE = (*CACHES, "use_cache")


def prefill(
    runner: BackboneRunner,
    state: SkipState,
    forward: Forward,
    arguments: dict[str, Any],
    outer: Outer,
    is_seen: bool,
) -> Any:
    """The padded call's output. `is_seen` says that the user's code gets it or its cache."""
    name = next((one for one in CACHES if type(arguments.get(one)) is DynamicCache), None)
    key = f"{runner.name}: prompts, training {runner.module.training}"
    has_run = False
    try:
        if name is None or arguments[name].offloading or runner.sharding.is_on:
            raise Unsupported(Reason.OTHER_CACHE)
        if refusal := state.history.refusal(key):
            raise refusal
        request = on_all_ranks(
            Ranks(), partial(_request, runner, forward, arguments, outer, is_seen)
        )
        is_plain = all(
            type(one) in (DynamicLayer, DynamicSlidingWindowLayer) for one in arguments[name].layers
        )
        if is_seen and not is_plain:  # a recurrent layer's state may be the user's
            raise Unsupported(Reason.OTHER_CACHE)
        request = replace(request, ways=(FLAT, ROWS) if is_plain else (ROWS,), keeps_order=True)
        for packing, layout in runner.chooser.candidates(request):
            if runner.chooser.passes_check(request, packing, layout):
                has_run, run = True, partial(_run, request, packing, layout, name, arguments[name])
                output = on_all_ranks(Ranks(), run)
                runner.chooser.note_saving(request.call, layout)
                state.notes.saving("Generation reads each distinct prompt token once.")
                return output
    except Unsupported as error:
        if has_run:
            state.history.refuse(key, error)
        if error.reason is not Reason.NOT_WORTH_IT:
            state.notes.miss("prompts", "Generation reads its prompts padded.", error)
    return forward(**arguments)


def _request(
    runner: BackboneRunner, forward: Forward, arguments: dict[str, Any], outer: Outer, is_seen: bool
) -> Request:
    if any(own.get_seq_length() for own in arguments.values() if type(own) is DynamicCache):
        raise Unsupported(Reason.OTHER_CACHE)
    given, around = (
        {name: own for name, own in one.items() if name not in _ABOUT_THE_CACHE}
        for one in (arguments, outer.arguments)
    )
    if around.get(MASK) is None and (ids := around.get("input_ids")) is not None:
        around[MASK] = torch.ones_like(ids)
        given[MASK] = around[MASK] if given.get(MASK) is None else given[MASK]
    request = runner.read(forward, given, replace(outer, arguments=around, shifts=False), None)
    runner.check_nobody_looks_inside(arguments)
    call = request.call
    if given.get("output_hidden_states"):
        raise Unsupported(Reason.INNER_STATES)
    if (row_ends(call.mask) < call.width).any():
        raise Unsupported(Reason.READS_PADDING, "a row is continued from its padding")
    if is_seen and not call.mask.all():
        if attention_name(runner.module.config) == "eager" or call.gaps.max() > 1:
            raise Unsupported(Reason.READS_PADDING, "the cache is returned")
        return runner.request(forward, replace(call, scored=~call.mask))
    return request


def _run(request: Request, packing: Packing, layout: Layout, name: str, cache: DynamicCache) -> Any:
    """It fills a cache of its own first, so that the real one is empty if this raises."""
    call, generators = request.call, GlobalGenerators.capture(request.call.device)
    own = DynamicCache() if packing.way == FLAT else deepcopy(cache)
    # What stands at a padded position is finite, and masked from here on.
    slot = upload(layout.token_map.slot.clip(0).ravel().astype(np.int64), call.device)

    def padded(packed: Tensor, axis: int = 0) -> Tensor:
        return packed.index_select(axis, slot.to(packed.device)).unflatten(axis, call.mask.shape)

    def forward(**arguments: Any) -> Any:
        return request.forward(**arguments, **{name: own}, use_cache=True)

    output = layout.run(forward, lambda _, packed: padded(packed))
    if generators.have_drawn():
        generators.restore()
        raise Unsupported(Reason.DRAWS_TOKENS)
    if packing.way == ROWS:
        cache.layers[:] = own.layers
        return rebuilt(output, {name: cache})
    filled = {n: (one.keys, one.values) for n, one in enumerate(own.layers) if one.is_initialized}
    if any(one.shape[::2] != (1, layout.token_map.tokens) for kv in filled.values() for one in kv):
        raise Unsupported(Reason.LAYOUT_UNSUPPORTED, "its cache has no entry for each token")
    for number, states in filled.items():
        cache.update(*(padded(one[0], 1).transpose(0, 1) for one in states), number)
    return rebuilt(output, {name: cache})
