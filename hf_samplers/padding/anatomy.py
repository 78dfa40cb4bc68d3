"""Find the parts of a model that matter here. The trial judges what is found."""

import inspect
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


def _pretrained(model: nn.Module) -> Iterator[PreTrainedModel]:
    return (module for module in model.modules() if isinstance(module, PreTrainedModel))


def takes(module: nn.Module, name: str) -> bool:
    return name in inspect.signature(type(module).forward).parameters


def takes_tokens(trunk: nn.Module) -> bool:
    return takes(trunk, "input_ids") or takes(trunk, "inputs_embeds")


def trunks_of(model: nn.Module) -> list[PreTrainedModel]:
    """The innermost Transformers models: token ids go in, and a vector for each comes out."""
    return [module for module in _pretrained(model) if len(list(_pretrained(module))) == 1]


def holders_of(model: nn.Module) -> list[PreTrainedModel]:
    """The Transformers models around the trunks, which see the labels."""
    return [module for module in _pretrained(model) if len(list(_pretrained(module))) > 1]


def causal_trunk(holder: PreTrainedModel) -> PreTrainedModel | None:
    """The one trunk of a causal language model."""
    trunks = trunks_of(holder)
    causal = holder.can_generate() and not is_seq2seq(holder)
    return trunks[0] if causal and len(trunks) == 1 else None


def is_seq2seq(model: nn.Module) -> bool:
    return any(getattr(one.config, "is_encoder_decoder", False) for one in _pretrained(model))


def configured(trunk: nn.Module) -> list[nn.Module]:
    """The modules that hold a config, from which they may read the attention's name."""
    return [one for one in trunk.modules() if isinstance(vars(one).get("config"), PreTrainedConfig)]


def pad_id(model: nn.Module) -> int:
    ids = (getattr(one.config, "pad_token_id", None) for one in _pretrained(model))
    return next((one for one in ids if isinstance(one, int) and one >= 0), 0)


def has_experts(trunk: nn.Module) -> bool:
    return any("expert" in name for name, _ in trunk.named_modules())


def has_capacity(trunk: nn.Module) -> bool:
    """Whether a router declares a capacity. Padding uses it up, but only in large batches."""
    return any(
        "capacity" in name and type(value) in (int, float) and value > 0
        for module in trunk.modules()
        for name, value in vars(module).items()
    )
