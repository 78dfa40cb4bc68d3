"""The private methods of Trainer that we override or call, each with its reason."""

import inspect

import transformers
from transformers import Trainer

SUPPORTED = "Transformers 5.17 to 5.27"

# Name: its parameters, and why no public hook will do.
PRIVATE_HOOKS = {
    "_init_training_state": (
        "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
        "Trainer derives a resumed run's position from a constant len()",
    ),
    "_prepare_for_training": (
        "max_steps train_dataloader resume_from_checkpoint",
        "the scheduler is made there, and the model is ready only after it",
    ),
    "_run_epoch": (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
        "steps_trained_in_current_epoch",
        "the rest of a resumed epoch has a length of its own",
    ),
    "_save_checkpoint": ("model trial", "our state must be in the folder before it is whole"),
    "_save_rng_state": ("output_dir", "it writes each rank's last file"),
    "_load_rng_state": (
        "checkpoint",
        "an epoch's first state must be known before it is drawn from",
    ),
    "_tune_save_checkpoint": ("checkpoint_dir", "Ray Tune saves through it alone"),
    "_get_dataloader": (
        "dataset description batch_size sampler_fn is_training dataloader_key",
        "it lies below the public get_*_dataloader, so a parent's own loaders are kept",
    ),
    "_get_eval_sampler": ("eval_dataset", "a subclass that overrides it has batches of its own"),
    "_prepare_inputs": ("inputs", "a dry run's batches must be prepared like any other"),
    "_get_output_dir": ("trial", "it names the checkpoint's folder"),
    "_get_train_sampler": ("train_dataset", "a subclass that overrides it has batches of its own"),
    "_get_num_items_in_batch": (
        "batch_samples device",
        "dry runs and evaluations need a batch's count",
    ),
    "_remove_unused_columns": ("dataset description", "our loaders must see the same columns"),
    "_get_collator_with_removed_columns": ("data_collator description", "likewise"),
}


def overrides(trainer: Trainer, name: str, below_the_mixin: bool = False) -> bool:
    """Whether any class but Trainer and ours defines the method, or the instance holds one."""
    classes = [kind for kind in type(trainer).__mro__ if name in vars(kind)]
    is_ours = [kind.__module__.startswith("hf_samplers.") for kind in classes]
    if below_the_mixin:  # those above can only reach Trainer's by calling ours
        return classes[is_ours.index(True) + 1] is not transformers.Trainer
    return name in vars(trainer) or is_ours.count(False) > 1


def check_hooks() -> None:
    """A hook that was renamed would no longer be called, and nothing would say so."""
    for name, (expected, _) in PRIVATE_HOOKS.items():
        hook = getattr(transformers.Trainer, name, None)
        if hook is None:
            raise _unsupported(f"has no Trainer.{name}")
        parameters = list(inspect.signature(hook).parameters.values())[1:]
        found = " ".join(parameter.name for parameter in parameters)
        passes_on = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        if found != expected and not passes_on:
            raise _unsupported(f"has changed the parameters of Trainer.{name} to ({found})")


def _unsupported(change: str) -> RuntimeError:
    return RuntimeError(
        f"Transformers {transformers.__version__} {change}, which hf_samplers relies on. It "
        f"supports {SUPPORTED}: install one of those, or upgrade hf_samplers."
    )
