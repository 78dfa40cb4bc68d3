"""Intercept the calls of a model, and hand each to the runner of its backbone or its head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import is_compiled_module
from torch import nn
from transformers import PreTrainedModel

from ...base.overrides import overriding
from ...base.trusted import has_own_hook, own_code_in
from .. import introspection
from ..attention.packed_attention import MIXER_ROWS, recompute
from ..backbone.backbone_runner import BackboneRunner
from ..backbone.joint import JointRunner
from ..backbone.prefill import prefill
from ..backbone.towers import TowerRunner
from ..calls.call import Outer
from ..calls.model_outputs import CACHES
from ..calls.patches import Handler, Patch, by_name
from ..calls.wrappers import Wrapper
from ..head.head_runner import HeadRunner, Selection, has_language_head
from ..layouts.hybrid import mix
from ..layouts.packing import Forward
from ..run.skip_state import SkipOptions, SkipState

_RETURNS_CACHE = "return_dict_in_generate"
_OWN_GENERATION = (*CACHES, "custom_generate")


@dataclass(frozen=True)
class _Scope:
    """What the calls around the present one have set up."""

    is_outermost: bool = True
    outer: Outer = Outer()
    selection: Selection | None = None
    selected: nn.Module | None = None  # the backbone that serves it
    prompts_are_seen: bool | None = None  # by the user's code. None outside `generate`


class Dispatcher:
    """Skips padding between `attach` and `detach`, while `is_active`. Build it on every rank."""

    def __init__(self, models: Sequence[nn.Module], options: SkipOptions) -> None:
        self.state = SkipState(options)
        self.is_active = False
        self.before_call: Callable[[], None] = lambda: None  # before each outermost one
        self.backbones: dict[nn.Module, BackboneRunner] = {}
        self.heads: dict[nn.Module, HeadRunner] = {}
        self._towers: dict[nn.Module, TowerRunner] = {}
        self._wrapped: dict[nn.Module, nn.Module] = {}  # each wrapper's backbone
        self._patched: dict[nn.Module, None] = {}
        self._scope = _Scope()
        self._patches: list[Patch] = []
        self.shardings = list(map(introspection.Sharding, models))
        for model, sharding in zip(models, self.shardings, strict=True):
            self._add(introspection.unwrapped(model), sharding)
        self._models = models
        self._outers = {
            module: (introspection.is_seq2seq(module), module.can_generate())
            for module in self._patched
            if isinstance(module, PreTrainedModel) and module not in self.backbones
        }

    def _add(self, model: nn.Module, sharding: introspection.Sharding) -> None:
        for module in introspection.backbones_of(model):
            name = f"backbone {len(self.backbones)}"
            is_causal = introspection.is_causal(module, model)
            runner = JointRunner(module, name, self.state, sharding, is_causal)
            self.backbones.setdefault(module, runner)
            self._patched[module] = None
        for module in (model, *introspection.pretrained_models(model)):
            backbones = introspection.backbones_of(module)
            if not backbones or backbones[-1] not in self.backbones:
                continue
            self._patched[module], last = None, self.backbones[backbones[-1]]
            if isinstance(module, PreTrainedModel) and has_language_head(module):
                selecting = partial(self._selecting, last.module)
                self.heads[module] = HeadRunner(module, last, self.state, selecting)
            if (towers := introspection.towers_of(module)) is not None:
                self._wrapped[module] = last.module
                for number, tower in enumerate(towers):
                    name = f"{last.name}: tower {number}"
                    self._towers[tower] = TowerRunner(tower, name, self.state)

    def attach(self, owner: object) -> None:
        for module in self._patched:
            handlers: dict[str, Handler] = {"forward": partial(self._call, module)}
            handlers["generate"] = partial(self._generate, module)
            handlers["generate_batch"] = self._generate_batch
            handlers = {name: one for name, one in handlers.items() if hasattr(type(module), name)}
            self._patches.append(Patch(module, owner, handlers))
        for tower in self._towers:
            self._patches.append(Patch(tower, owner, {"forward": partial(self._call_tower, tower)}))
        for backbone in self.backbones:
            mixers = [one for one in introspection.mixers_of(backbone) if one is not backbone]
            for module, method in _recomputed_parts(backbone):
                if module not in mixers:
                    self._patches.append(Patch(module, owner, {method: recompute}, True))
            for module in mixers:
                handlers = {"forward": partial(mix, module)}
                self._patches.append(Patch(module, owner, handlers, keyword=MIXER_ROWS))

    def detach(self) -> None:
        while self._patches:
            self._patches.pop().remove()

    @property
    def layout(self) -> str:
        """The slowest layout that a backbone's latest call ran in, or "off" if none skipped."""
        layouts = self.state.layouts.values()
        return next((name for name in ("groups", "flat") if name in layouts), "off")

    @property
    def is_causal(self) -> bool:
        return any(runner.is_causal for runner in self.backbones.values())

    @property
    def skips_through_head(self) -> bool:
        """Whether the memory of a pass follows its real tokens, as far as is known."""
        is_off = bool(self.state.layouts) and self.layout == "off"
        return not is_off and any(head.is_possible for head in self.heads.values())

    def check_forced_layout(self) -> None:
        asked, error = self.state.options.layout, self.state.last_error
        if asked != "auto" and self.layout == "off" and error is not None:
            raise ValueError(
                f"The layout {asked!r} failed its check on this model. {error} "
                'Use "auto", which picks a layout that passes, or "off".'
            )

    @contextmanager
    def _within(self, **changes: Any) -> Iterator[None]:
        with overriding(self, _scope=replace(self._scope, **changes)):
            yield

    def _generate(
        self, module: nn.Module, generate: Forward, args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        """Only its first pass, which reads the prompts, is ours."""
        config = kwargs.get("generation_config") or getattr(module, "generation_config", None)
        returns = kwargs.get(_RETURNS_CACHE, getattr(config, _RETURNS_CACHE, False))
        is_own = len(args) > 1 or any(kwargs.get(one) is not None for one in _OWN_GENERATION)
        is_active = (
            self.is_active and self._scope.is_outermost and not introspection.is_seq2seq(module)
        )
        is_seen = is_active and bool(returns or is_own or self.has_own_reader())
        with overriding(self, is_active=is_active), self._within(prompts_are_seen=is_seen):
            return generate(*args, **kwargs)

    def _generate_batch(self, generate: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        """In continuous batching each rank decodes at its own pace, so ranks can't agree there."""
        with overriding(self, is_active=False):
            return generate(*args, **kwargs)

    def _selecting(
        self, backbone: nn.Module, forward: Forward, arguments: dict[str, Any], selection: Selection
    ) -> Any:
        with self._within(selection=selection, selected=backbone):
            return forward(**arguments)

    def _call_tower(
        self, tower: nn.Module, forward: Forward, args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        wrapper = self._scope.outer.wrapper
        arguments = by_name(forward, args, kwargs)
        if wrapper is None or "*args" in arguments or not self.state.options.share_prefixes:
            return forward(*args, **kwargs)
        is_sharded = self.backbones[wrapper.backbone].sharding.is_on
        return self._towers[tower].run(forward, arguments, wrapper, is_sharded)

    def _call(
        self, module: nn.Module, forward: Forward, args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        if not self.is_active or torch.jit.is_tracing():
            return forward(*args, **kwargs)
        if not self._scope.is_outermost:
            return self._run(module, forward, args, kwargs)
        self.before_call()
        self.state.is_tested = self.state.has_tested_loss and not self.has_own_reader()
        try:
            with self._within(is_outermost=False):
                return self._run(module, forward, args, kwargs)
        finally:
            self.state.host.forget_fetched()
            self.is_active = self._scope.prompts_are_seen is None

    def has_own_reader(self) -> bool:
        around = [
            m for one in self._models for m in introspection.modules_around(one, self.backbones)
        ]
        heads = (module for module in around if module not in self.backbones)
        return has_own_hook(around) or own_code_in(heads) is not None

    def _run(self, module: nn.Module, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
        if module not in self.backbones and module not in self._outers:
            return forward(*args, **kwargs)
        scope, arguments = self._scope, by_name(forward, args, kwargs)
        if "*args" in arguments:
            return forward(*args, **kwargs)
        wanted = arguments.get("return_dict")
        as_tuple = not (getattr(module.config, "return_dict", True) if wanted is None else wanted)
        named = arguments | {"return_dict": True} if as_tuple else arguments
        if module in self.backbones and scope.prompts_are_seen is not None:
            runner, is_seen = self.backbones[module], scope.prompts_are_seen
            output = prefill(runner, self.state, forward, named, scope.outer, is_seen)
        elif module in self.backbones:
            select = scope.selection.take if scope.selection and module is scope.selected else None
            output = self.backbones[module].run(forward, named, scope.outer, select)
        else:
            outer = self._outer(module, arguments)
            with self._within(outer=replace(outer, wrapper=self._wrapper(module, forward, named))):
                may_select = module in self.heads and scope.selection is None
                output = self.heads[module].run(forward, named) if may_select else None
                if output is None:
                    output, as_tuple = forward(*args, **kwargs), False
        if scope.selection is not None:
            scope.selection.inner[module] = output
        return output.to_tuple() if as_tuple and hasattr(output, "to_tuple") else output

    def _wrapper(
        self, module: nn.Module, forward: Forward, arguments: dict[str, Any]
    ) -> Wrapper | None:
        """The user's code could embed equal tokens in different ways."""
        backbone, ids = self._wrapped.get(module), arguments.get("input_ids")
        if backbone is None or ids is None or arguments.get("inputs_embeds") is not None:
            return None
        around = introspection.modules_around(module, [backbone])
        if has_own_hook(around[1:]) or own_code_in(around):
            return None
        return Wrapper(module, backbone, forward, arguments, self.state.host)

    def _outer(self, module: nn.Module, arguments: dict[str, Any]) -> Outer:
        around, (is_seq2seq, generates) = self._scope.outer, self._outers[module]
        given = {name: value for name, value in arguments.items() if value is not None}
        if around.arguments:
            # Inner calls pass on the config's wish for a cache, and labels that we have replaced.
            given = {name: given[name] for name in given.keys() - {"use_cache", *CACHES}}
            if self._scope.selection is not None:
                return around
        is_seq2seq |= around.is_seq2seq
        shifts = (generates or around.shifts) and not is_seq2seq
        return Outer(around.arguments | given, is_seq2seq, shifts)


def _recomputed_parts(backbone: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The methods through which checkpointing can reach an attention."""
    for module in list(backbone.modules())[1:]:
        if is_compiled_module(module) or introspection.has_config(module):
            yield module, "forward"
        if vars(module).get("_compiled_call_impl") is not None:
            yield module, "_compiled_call_impl"
