"""Train and score with Hugging Face Transformers, computing each distinct token only once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .base.version import __version__ as __version__

if TYPE_CHECKING:
    from .bulk.mapping import map_in_batches
    from .bulk.scoring import score_labels
    from .compat.distributed import (
        DistributedProxySampler,
        DistributedSortishSampler,
        OrderedDistributedSampler,
        RepeatAugSampler,
    )
    from .compat.funasr import funasr_dataloader_kwargs
    from .compat.index import RandomSampler, SequentialSampler
    from .compat.loaders import CheckpointDataLoader, get_data_loader
    from .data.prepare import prepare_loader
    from .data.samplers import BalancedBatchSampler, SortishBatchSampler, TokenBudgetBatchSampler
    from .data.streaming.stream import TokenBudgetStream
    from .lengths import read_lengths
    from .loss.weights import loss_weights
    from .padding.skipper import skip_padding
    from .report.summary import make_report
    from .trainer.arguments import (
        SortishArgumentsMixin,
        SortishSeq2SeqTrainingArguments,
        SortishTrainingArguments,
    )
    from .trainer.trainers import SortishSeq2SeqTrainer, SortishTrainer, SortishTrainerMixin

__all__ = [
    "BalancedBatchSampler",
    "CheckpointDataLoader",
    "DistributedProxySampler",
    "DistributedSortishSampler",
    "OrderedDistributedSampler",
    "RandomSampler",
    "RepeatAugSampler",
    "SequentialSampler",
    "SortishArgumentsMixin",
    "SortishBatchSampler",
    "SortishSeq2SeqTrainer",
    "SortishSeq2SeqTrainingArguments",
    "SortishTrainer",
    "SortishTrainerMixin",
    "SortishTrainingArguments",
    "TokenBudgetBatchSampler",
    "TokenBudgetStream",
    "funasr_dataloader_kwargs",
    "get_data_loader",
    "loss_weights",
    "make_report",
    "map_in_batches",
    "prepare_loader",
    "read_lengths",
    "score_labels",
    "skip_padding",
]

# Names load on first use, so that a sampler's user never waits for Transformers to import.
_MODULES = {
    "read_lengths": ".lengths",
    "prepare_loader": ".data.prepare",
    "skip_padding": ".padding.skipper",
    "make_report": ".report.summary",
    "map_in_batches": ".bulk.mapping",
    "score_labels": ".bulk.scoring",
    "BalancedBatchSampler": ".data.samplers",
    "SortishBatchSampler": ".data.samplers",
    "TokenBudgetBatchSampler": ".data.samplers",
    "CheckpointDataLoader": ".compat.loaders",
    "get_data_loader": ".compat.loaders",
    "DistributedProxySampler": ".compat.distributed",
    "DistributedSortishSampler": ".compat.distributed",
    "OrderedDistributedSampler": ".compat.distributed",
    "RepeatAugSampler": ".compat.distributed",
    "funasr_dataloader_kwargs": ".compat.funasr",
    "RandomSampler": ".compat.index",
    "SequentialSampler": ".compat.index",
    "TokenBudgetStream": ".data.streaming.stream",
    "loss_weights": ".loss.weights",
    "SortishArgumentsMixin": ".trainer.arguments",
    "SortishSeq2SeqTrainingArguments": ".trainer.arguments",
    "SortishTrainingArguments": ".trainer.arguments",
    "SortishSeq2SeqTrainer": ".trainer.trainers",
    "SortishTrainer": ".trainer.trainers",
    "SortishTrainerMixin": ".trainer.trainers",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
