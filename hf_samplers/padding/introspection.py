"""Find the parts of a model that matter here. The checks judge what is found."""

import inspect
from collections.abc import Iterable

import torch.distributed as dist
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..base.snapshot import is_linear, library_of

# Their hooks move weights, profile, add NEFTune's noise or collect outputs that we unpack.
_KNOWN_HOOKS = ("accelerate", "deepspeed", "torch", "transformers", "trl")
_KNOWN_MODULES = ("peft", "sentence_transformers", "torch", "transformers", "trl")
_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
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
    """The innermost Transformers models that take tokens and return a vector for each."""
    innermost = [one for one in pretrained_models(model) if len(pretrained_models(one)) == 1]
    return [one for one in innermost if takes(one, "input_ids") or takes(one, "inputs_embeds")]


def is_seq2seq(model: nn.Module) -> bool:
    configs = (one.config for one in pretrained_models(model))
    return any(getattr(config, "is_encoder_decoder", False) for config in configs)


def is_causal(backbone: nn.Module) -> bool:
    """By what its attention declares. A model with attention of its own may declare nothing."""
    return any(vars(module).get("is_causal") is True for module in backbone.modules())


def head_modules(task_model: nn.Module) -> list[nn.Module]:
    """The modules of a language model that are in none of the models inside it."""
    children = (one for one in task_model.children() if not isinstance(one, PreTrainedModel))
    return [task_model, *(module for child in children for module in head_modules(child))]


def has_custom_head(model: nn.Module) -> bool:
    """Whether any code around the backbones is the user's, and so may read any position."""
    inside = {module for backbone in backbones_of(model) for module in backbone.modules()}
    around = (
        module for module in model.modules() if module not in inside and not is_linear(module)
    )
    return any(library_of(type(module).forward) not in _KNOWN_MODULES for module in around)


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
    counts = [
        getattr(weight, "ds_numel", weight.numel())
        for module in backbone.modules()
        if not isinstance(module, nn.Embedding)
        for weight in module.parameters(recurse=False)
    ]
    return max(1, sum(counts)) / (getattr(backbone.config, "num_hidden_layers", None) or 1)


def foreign_hook(modules: Iterable[nn.Module]) -> str | None:
    """The name of a hook on these modules, or on all, that could see their packed tensors."""
    registries = [getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOK_KINDS]
    registries += [vars(module)[f"_{kind}"] for module in modules for kind in _HOOK_KINDS]
    for registry in filter(None, registries):
        for hook in registry.values():
            name = getattr(hook, "__name__", type(hook).__name__)
            library = library_of(hook)
            # PEFT's other hooks hand an adapter's name or offset to each row.
            is_pefts = library == "peft" and name.startswith("make_inputs_require_grad")
            if library not in _KNOWN_HOOKS and not is_pefts:
                return name
    return None


def is_sharded(model: nn.Module) -> bool:
    """Whether a forward pass communicates, so that all ranks must run as many."""
    if not dist.is_available() or not dist.is_initialized():
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    kinds = FSDPModule | FullyShardedDataParallel | nn.SyncBatchNorm
    return any(isinstance(module, kinds) for module in model.modules()) or any(
        isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in model.parameters()
    )


def reshard(model: nn.Module) -> None:
    """FSDP2 keeps weights gathered until a backward pass, and an optimizer would take those."""
    if is_sharded(model):
        from torch.distributed.fsdp import FSDPModule

        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
