"""Tell the backbones which batches a step has left, where no code of the user's could notice."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.integrations.fsdp import is_fsdp_managed_module

from ...base.overrides import overriding
from ...base.ranks import Ranks
from ...base.trusted import ROW_WISE_LOSSES, has_gradient_hook, is_own
from ...batch import pad_rows
from ...padding.backbone.joint import EACH_ALONE
from ...padding.calls.call import MASK
from ...padding.host import HostCopies
from ...padding.intercept.dispatch import Dispatcher
from ...padding.reasons import Reason, Unsupported
from ...padding.run.ahead import TAKES_A_GRADIENT, Ahead, Tokens, tokens_in
from ..config.fields import option
from ..config.own_code import has_own_step, loss_name

_KEY, _WATCHED, ROOM = "running ahead", "running ahead: watched", "running ahead: room"
_IDS, _LARGEST = "input_ids", "running ahead: largest batch"
_FAMILY = 32  # tokens that batches have in common if they have the same prompt


def calls_in(batch: Any, host: HostCopies) -> dict[str, Tokens]:
    """By the start of their keys, such as a tower's `anchor_`."""
    tensors = (
        {k: v for k, v in batch.items() if isinstance(v, Tensor)}
        if isinstance(batch, Mapping)
        else {}
    )
    calls = {}
    for start in (key.removesuffix(_IDS) for key in tensors if key.endswith(_IDS)):
        ids = tensors[start + _IDS]
        own = {
            key.removeprefix(start): value
            for key, value in tensors.items()
            if key.startswith(start) and value.shape == ids.shape and ids.ndim == 2
        }
        own = {
            key: value for key, value in own.items() if key == MASK or not value.is_floating_point()
        }
        if own:
            host.fetch(own.values())
            calls[start] = {MASK: np.ones(ids.shape, np.int64)}
            calls[start] |= {key: host.read(value).copy() for key, value in own.items()}
    return calls


def _ids_and_masks(batches: list[Any]) -> list[Tokens]:
    """Of those batches that have plain `input_ids`."""
    found = (calls_in(batch, HostCopies()).get("") for batch in batches)
    return [{name: one[name] for name in (_IDS, MASK)} for one in found if one]


def in_passes(calls: list[Tokens], shares: bool, room: float) -> list[int]:
    """An order whose batches fill one pass after the other, and meet those with their prefix."""
    sizes = np.array([tokens_in([call], shares and len(call[MASK]) > 1) for call in calls])
    # A batch is known by its first row. What its other rows share as well only leaves more room.
    starts = pad_rows([call[_IDS][0][call[MASK][0] != 0] for call in calls], -1).numpy()
    if not shares:
        starts = starts[:, :0]
    agree = [(starts == start) & (start >= 0) for start in starts]
    common = np.array([np.logical_and.accumulate(one, axis=1).sum(axis=1) for one in agree])
    family = (common >= np.minimum(_FAMILY, common.diagonal())).argmax(axis=1)
    passes: list[list[int]] = []
    loads: list[int] = []
    for number in np.lexsort([-sizes, family]).tolist():
        added = [sizes[number] - common[number, one].max() for one in passes]
        spare = [place for place, more in enumerate(added) if loads[place] + more <= room]
        if spare:
            place = min(spare, key=lambda place: added[place] // _FAMILY)
            passes[place].append(number)
            loads[place] += added[place]
        else:
            passes.append([number])
            loads.append(sizes[number])
    return [number for one in passes for number in one]


def why_not_ahead(trainer: Trainer) -> Unsupported | None:
    """What could see that a batch's gradient arrives with a later one, or couldn't take that."""
    args, model = trainer.args, trainer.model_wrapped
    callbacks: Any = map(type, trainer.callback_handler.callbacks)
    reading = (one for one in callbacks if one.on_substep_end is not TrainerCallback.on_substep_end)
    callback = next((one.__name__ for one in reading if is_own(one.on_substep_end)), None)
    mode = str(getattr(trainer.accelerator.state.dynamo_plugin, "mode", ""))
    accumulating = trainer.accelerator.gradient_state.plugin_kwargs
    causes = {
        "training_step": has_own_step(trainer),
        f"{callback}.on_substep_end": callback,
        "a hook on a weight's gradient": has_gradient_hook(model, only_own=True),
        f"the optimizer {args.optim}": "lomo" in args.optim or "layerwise" in args.optim,
    }
    if cause := next((name for name, applies in causes.items() if applies), None):
        return Unsupported(Reason.SEES_EACH_BATCH, cause)
    causes = {
        "FSDP": any(map(is_fsdp_managed_module, model.modules())),
        "NEFTune": trainer.neftune_noise_alpha,
        "activation offloading": getattr(args, "activation_offloading", False),
        "CUDA graphs": mode in ("reduce-overhead", "max-autotune"),
        "sync_each_batch": accumulating.get("sync_each_batch"),
        "DDP's static graph": getattr(model, "static_graph", False),
    }
    cause = next((name for name, applies in causes.items() if applies), None)
    return Unsupported(Reason.ONE_BATCH_AT_A_TIME, cause) if cause else None


class Lookahead:
    def __init__(self, trainer: Trainer, dispatcher: Dispatcher) -> None:
        self._trainer = trainer
        self._dispatcher = dispatcher
        self._state = state = dispatcher.state
        self._ahead: Ahead | None = None
        self._why_not: Unsupported | None = None
        asked = option(trainer.args, "max_tokens_per_pass")
        self._room = (state.history.highest(ROOM) or None) if asked == "auto" else asked
        has_router = getattr(getattr(trainer.model, "config", None), "output_router_logits", False)
        state.is_row_wise = loss_name(trainer) in ROW_WISE_LOSSES and not has_router
        # DeepSpeed reduces each batch's gradient, so all ranks need one for the same weights.
        must_agree = trainer.is_deepspeed_enabled or any(one.is_on for one in dispatcher.shardings)
        self._ranks = Ranks.world() if must_agree else Ranks()

    def _has_untested_reader(self) -> bool:
        return not self._state.has_tested_loss or self._dispatcher.has_own_reader()

    def is_possible(self, batches: int) -> bool:
        """Asked anew in each step, on every rank."""
        state = self._state
        if batches < 2 or not self._dispatcher.backbones or self._room == 0:
            return False
        error = state.history.refusal(_KEY) or why_not_ahead(self._trainer)
        if self._ranks.size > 1 and self._has_untested_reader():
            error = error or Unsupported(
                Reason.ONE_BATCH_AT_A_TIME, "your loss under DeepSpeed or FSDP"
            )
        self._why_not = error
        return not self._ranks.any(error is not None)

    def order(self, batches: list[Any]) -> list[int]:
        """Any order gives the step's gradient, but the user's code must see the stock one."""
        state, stock = self._state, list(range(len(batches)))
        if not self.is_possible(len(batches)) or self._has_untested_reader():
            return stock
        calls = _ids_and_masks(batches)
        if len(calls) < len(batches) or not all(one[MASK][:1].any() for one in calls):
            return stock
        state.history.record(_LARGEST, max(one[MASK].size for one in calls))
        shares = state.options.share_prefixes and self._dispatcher.is_causal
        return in_passes(calls, shares, self._room or state.history.highest(_LARGEST))

    def begin_step(self, samples: list[Any], on_host: list[Any]) -> None:
        state, self._ahead = self._state, None
        if not self.is_possible(len(samples)):
            if self._why_not and EACH_ALONE not in state.notes.notes:
                state.notes.miss(EACH_ALONE, EACH_ALONE, self._why_not, self._repeated(samples))
            return
        known: dict[int, dict[str, Tokens]] = {}

        def expect(first: int) -> list[dict[str, Tokens]]:
            if generated := _generated(self._trainer, len(samples) - first):
                return generated
            for number in set(range(first, len(samples))) - known.keys():
                known[number] = calls_in(
                    samples[number], HostCopies(on_host[number], samples[number])
                )
            return [known[number] for number in range(first, len(samples))]

        is_on = _WATCHED in state.history.passed or not self._has_untested_reader()
        self._ahead = Ahead(expect, self._room, self._ranks, self._stop, is_on)
        state.history.record(_WATCHED)

    def _repeated(self, samples: list[Any]) -> float:
        """The share of the step's tokens that an earlier batch has computed already."""
        calls = _ids_and_masks(samples)
        apart = sum(tokens_in([call], shares=True) for call in calls)
        return 1 - tokens_in(calls, True) / apart if apart and self._dispatcher.is_causal else 0

    def _stop(self, error: Unsupported) -> None:
        self._state.history.refuse(_KEY, error)
        if self._ahead is not None:
            self._ahead.is_on = False

    @contextmanager
    def running(self, batch: int) -> Iterator[None]:
        """Around one `training_step`."""
        ahead, accelerator = self._ahead, self._trainer.accelerator
        with ExitStack() as stack:
            if ahead is not None:
                ahead.batch = batch
                backward = partial(self._backward, ahead, accelerator.backward)
                stack.enter_context(overriding(accelerator, backward=backward))
                stack.enter_context(overriding(self._state, ahead=ahead))
                for weight in () if ahead.is_on else self._trainer.model.parameters():
                    if weight.requires_grad:
                        stack.enter_context(weight.register_hook(self._see_gradient))
            yield

    def _see_gradient(self, _: Tensor) -> None:
        if self._ahead is not None and not self._ahead.in_backward:
            self._stop(TAKES_A_GRADIENT)

    def _backward(
        self, ahead: Ahead, backward: Callable[..., None], loss: Tensor, **more: Any
    ) -> None:
        passes = [one for own in ahead.passes.values() for one in own]
        is_early = passes and all(one.last > ahead.batch for one in passes)
        if is_early and self._trainer.is_deepspeed_enabled:
            # ZeRO-2 fails if no weight gets a gradient, as under LoRA. ZeRO-3's weights are empty.
            trained = (one for one in self._trainer.model.parameters() if one.requires_grad)
            weight = min(trained, key=torch.numel)
            loss = loss if hasattr(weight, "ds_id") else loss + 0 * weight.flatten()[0]
        with ahead.carrying(loss) as carrying:
            backward(carrying, **more)


def _generated(trainer: Trainer, count: int) -> list[dict[str, Tokens]]:
    """GRPO and RLOO make their batches inside the step, and keep them until they generate anew."""
    kept, step = vars(trainer).get("_buffered_inputs"), vars(trainer).get("_step", 0)
    if not kept:
        return []
    every = len(kept) * getattr(trainer, "num_iterations", 1)
    batches = []
    for number in range(step, step + min(count, every - step % every)):
        batch = kept[number % len(kept)]
        parts = {_IDS: "ids", MASK: "mask"}
        joined = {
            name: torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], dim=1)
            for name, part in parts.items()
        }
        batches.append(calls_in(joined, HostCopies()))
    return batches
