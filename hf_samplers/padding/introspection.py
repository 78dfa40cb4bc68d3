"""Find the parts of a model that matter here. The checks judge what is found."""

import inspect
import sys
from collections.abc import Container
from typing import Any

import torch.distributed as dist
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..base.dry_runs.snapshot import is_whole
from ..base.ranks import Ranks
from ..base.trusted import has_own_hook, hooks_on, is_own, library_of, own_code_in
from .reasons import Reason, Unsupported

_MARKS = ("ds_id", "_fsdp_flattened", "_is_flat_param")  # on sharded weights
_WRAPPERS = ("torch.nn.parallel", "torch._dynamo", "torch.distributed.fsdp.fully", "deepspeed")


def unwrapped(model: nn.Module) -> nn.Module:
    """The module that runs inside DDP, FSDP1, DeepSpeed or `torch.compile`."""
    while type(model).__module__.startswith(_WRAPPERS):
        model = next(model.children())
    return model


def pretrained_models(model: nn.Module) -> list[PreTrainedModel]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def takes(module: nn.Module, name: str) -> bool:
    return name in inspect.signature(type(module).forward).parameters


def backbones_of(model: nn.Module) -> list[PreTrainedModel]:
    """The innermost Transformers models that take tokens and return a vector for each.

    A speech model has none, and its stack of layers takes their place.
    """
    innermost = [one for one in pretrained_models(model) if len(pretrained_models(one)) == 1]
    found = [one for one in innermost if takes(one, "input_ids") or takes(one, "inputs_embeds")]
    speech = (one for one in innermost if one.main_input_name in ("input_values", "input_features"))
    stacks: Any = (part for one in speech for part in one.children() if has_config(part))
    return found or [one for one in stacks if _is_stack(one)]


def _is_stack(module: nn.Module) -> bool:
    has_layers = any(isinstance(one, nn.ModuleList) for one in module.children())
    return has_layers and takes(module, "hidden_states") and takes(module, "attention_mask")


def towers_of(module: nn.Module) -> list[PreTrainedModel] | None:
    """Its models for images or sound, if it embeds the input of one backbone. Else None."""
    parts = [one for one in module.children() if isinstance(one, PreTrainedModel)]
    backbones, config = backbones_of(module), getattr(module, "config", None)
    is_wrapper = len(backbones) == 1 and backbones[0] in parts and backbones[0].config is not config
    if not (is_wrapper and isinstance(module, PreTrainedModel)) or is_seq2seq(module):
        return None
    return [one for one in parts if one is not backbones[0]]


def mixers_of(backbone: nn.Module) -> list[nn.Module]:
    """The modules that hold a convolution over positions, as recurrent layers do too."""
    return [
        module
        for module in backbone.modules()
        if any(isinstance(one, nn.Conv1d) and one.kernel_size != (1,) for one in module.children())
    ]


def is_seq2seq(model: nn.Module) -> bool:
    configs = (one.config for one in pretrained_models(model))
    return any(getattr(config, "is_encoder_decoder", False) for config in configs)


def is_causal(backbone: nn.Module, model: nn.Module) -> bool:
    """By what its attention declares, or else by whether it is all of a model that generates."""
    declared = [vars(one)["is_causal"] for one in backbone.modules() if "is_causal" in vars(one)]
    generating = (one for one in pretrained_models(model) if one.can_generate())
    if declared or is_seq2seq(model):
        return True in declared
    return any(backbones_of(one) == [backbone] for one in generating)


def head_modules(task_model: nn.Module) -> list[nn.Module]:
    """The modules of a language model that are in none of the models inside it."""
    children = (one for one in task_model.children() if not isinstance(one, PreTrainedModel))
    return [task_model, *(module for child in children for module in head_modules(child))]


def modules_around(model: nn.Module, backbones: Container[nn.Module]) -> list[nn.Module]:
    """Those whose code or hooks get a backbone's output, the backbones among them."""
    children = () if model in backbones else model.children()
    return [model, *(module for child in children for module in modules_around(child, backbones))]


def has_dropout(task_model: nn.Module) -> bool:
    """In its head."""
    return any(isinstance(one, nn.Dropout) and one.p for one in head_modules(task_model))


def has_config(module: nn.Module) -> bool:
    """Such a module may read the attention's name from it."""
    return isinstance(vars(module).get("config"), PreTrainedConfig)


def has_experts(backbone: nn.Module) -> bool:
    return any("expert" in name for name, _ in backbone.named_modules())


def has_capacity(backbone: nn.Module) -> bool:
    """Whether a router declares a capacity. Padding uses it up, but only in large batches."""
    return any(
        "capacity" in name and type(value) in (int, float) and value > 0
        for module in backbone.modules()
        for name, value in vars(module).items()
    )


def weights_per_layer(backbone: PreTrainedModel) -> float:
    """About the multiply-adds that one token costs in one layer."""
    counts = []
    for module in backbone.modules():
        own, weights = vars(module), list(module.parameters(recurse=False))
        # Quantised and sharded weights don't have their layer's size.
        if "weight" in own or "weight" in own["_parameters"]:
            counts.append(
                own.get("in_features", own.get("nx", 0)) * own.get("out_features", own.get("nf", 0))
            )
        else:
            counts += [
                getattr(w, "ds_numel", w.numel())
                for w in weights
                if not hasattr(w, "_is_flat_param")
            ]
    return max(1, sum(counts)) / (getattr(backbone.config, "num_hidden_layers", None) or 1)


def code_inside(backbone: PreTrainedModel, is_vouched: bool) -> Unsupported | None:
    """Why the backbone must get padded rows for the sake of code that runs inside it."""
    modules = list(backbone.modules())

    def name(module: nn.Module | None) -> str:
        paths = (path for path, one in backbone.named_modules() if one is module)
        return "all modules" if module is None else next(paths) or type(module).__name__

    for module, hook in hooks_on(modules[1:]):
        title = getattr(hook, "__name__", type(hook).__name__)
        if is_own(hook) and not is_vouched:
            return Unsupported(Reason.HOOK, f"{title}, on {name(module)}")
        # PEFT's other hooks hand an adapter's name or offset to each row.
        if library_of(hook) == "peft" and not title.startswith("make_inputs_require_grad"):
            return Unsupported(Reason.ROW_ADAPTERS)
    if is_vouched:
        return None
    if (module := own_code_in(modules)) is not None:
        return Unsupported(Reason.OWN_CODE, f"{name(module)}, a {type(module).__name__}")
    attention = backbone.config._attn_implementation  # noqa: SLF001 - Transformers documents it
    if is_own(ALL_ATTENTION_FUNCTIONS.get(attention)):
        return Unsupported(Reason.OWN_CODE, f"the attention {attention}")
    return None


def is_sharded(model: nn.Module) -> bool:
    """Whether a forward pass communicates, so that all ranks must run as many."""
    if not dist.is_available() or not dist.is_initialized():
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    kinds = FSDPModule | FullyShardedDataParallel | nn.SyncBatchNorm
    return any(isinstance(module, kinds) for module in model.modules()) or any(
        isinstance(weight, DTensor) or any(hasattr(weight, mark) for mark in _MARKS)
        for weight in model.parameters()
    )


class Sharding:
    """A sharded model's `ranks` must run it equally often, and none can run it again alone."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.look()

    def look(self) -> None:
        self.is_on = is_sharded(self._model)
        self.ranks = Ranks.world() if self.is_on else Ranks()

    def release(self, backbone: nn.Module) -> None:
        """After an extra pass of the backbone, free what FSDP2 has kept gathered for the rest."""
        if not self.is_on:
            return
        for head in filter(_is_fsdp2, modules_around(self._model, [backbone])):
            # Accelerate puts the head in a group with the last norm, which waits for both to run.
            if isinstance(head, nn.Linear) and is_whole(head.weight) and not has_own_hook([head]):
                head(head.weight.new_zeros(1, head.in_features))
        for part in backbone.children():
            reshard(part)


def _is_fsdp2(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def reshard(model: nn.Module) -> None:
    """FSDP2 keeps weights gathered until a backward pass, and an optimizer would take those."""
    for module in filter(_is_fsdp2, model.modules()):
        module.reshard()  # type: ignore[operator]
