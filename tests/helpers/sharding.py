"""DeepSpeed and FSDP themselves, on CPU ranks. Call these inside `ranks.on_ranks`."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

SETUPS = ["zero1", "zero2", "zero3", "fsdp1", "fsdp1 original", "fsdp2"]
_SIZES = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


def zero(stage):
    # Small buckets and no weights that stay gathered, or a tiny model would never be sharded.
    sizes = {"reduce_bucket_size": 2000, "stage3_prefetch_bucket_size": 0}
    sizes |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    sizes |= {"stage3_gather_16bit_weights_on_model_save": True}
    options = {
        "zero_optimization": {"stage": stage, **sizes},
        "zero_allow_untested_optimizer": True,
    }
    return options | dict.fromkeys(_SIZES, "auto")


@contextmanager
def sharded(setup):
    """Yields the training arguments for one trainer. Build and run it inside."""
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        if setup.startswith("zero"):
            import deepspeed.ops

            deepspeed.ops.__compatible_ops__ = {}  # gloo will do, and needs no compiler
            yield {"deepspeed": zero(int(setup[-1]))}
        elif setup.startswith("fsdp"):
            config = {"version": int(setup[4]), "cpu_ram_efficient_loading": False}
            if setup[4] == "1":
                config |= {"use_orig_params": "original" in setup, "sync_module_states": False}
                config["state_dict_type"] = "SHARDED_STATE_DICT"  # a whole one needs a GPU to leave
            with _as_if_on_gpus():
                yield {"fsdp": True, "fsdp_config": config}
        else:
            yield {}


@contextmanager
def _as_if_on_gpus():
    """Accelerate turns its FSDP plugin on only there. All the rest is what it would run."""
    start = AcceleratorState.__init__

    def init(self, *args, **kwargs):
        if kwargs.get("_from_accelerator") and not self._shared_state:
            PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        start(self, *args, **kwargs)

    with mock.patch.object(AcceleratorState, "__init__", init):
        yield


def whole_weights(model):
    """The adapters' if it has any, and else all. Call it on every rank."""
    weights, gathering = list(model.parameters()), nullcontext()
    if any(hasattr(weight, "ds_id") for weight in weights):
        import deepspeed

        gathering = deepspeed.zero.GatheredParameters(weights)
    elif isinstance(model, FullyShardedDataParallel):
        gathering = FullyShardedDataParallel.summon_full_params(model, writeback=False)
    with gathering:
        named = {
            name.replace("_fsdp_wrapped_module.", ""): getattr(one, "full_tensor", one.clone)()
            for name, one in model.named_parameters()
            if "lora_" in name or not hasattr(model, "peft_config")
        }
    return torch.cat([named[name].detach().float().flatten() for name in sorted(named)]).numpy()


class Peaks(TorchDispatchMode):
    """The most elements of gathered weights, and of whole gradients, at any matrix product."""

    def __init__(self, model):
        super().__init__()
        self.model, self.weights, self.gradients = model, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm"):
            whole = [one for one in self.model.parameters() if hasattr(one, "ds_id")]
            for module in self.model.modules():
                group = (
                    isinstance(module, FSDPModule) and module._get_fsdp_state()._fsdp_param_group
                )
                held = (
                    (vars(one).get("_unsharded_param") for one in group.fsdp_params)
                    if group
                    else ()
                )
                whole += [one for one in held if one is not None]
            sizes = [one.untyped_storage().nbytes() for one in whole]
            self.weights = max(self.weights, sum(sizes))
            grads = [one.grad.numel() for one in whole if one.grad is not None]
            self.gradients = max(self.gradients, sum(grads))
        return func(*args, **kwargs or {})
