"""Train and score with Hugging Face Transformers, computing each distinct token only once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .base.version import __version__ as __version__

if TYPE_CHECKING:
    from .bulk.mapping import map_in_batches as map_in_batches
    from .bulk.scoring import score_labels as score_labels
    from .compat.distributed import DistributedProxySampler as DistributedProxySampler
    from .compat.distributed import DistributedSortishSampler as DistributedSortishSampler
    from .compat.distributed import OrderedDistributedSampler as OrderedDistributedSampler
    from .compat.distributed import RepeatAugSampler as RepeatAugSampler
    from .compat.funasr import funasr_dataloader_kwargs as funasr_dataloader_kwargs
    from .compat.index import RandomSampler as RandomSampler
    from .compat.index import SequentialSampler as SequentialSampler
    from .compat.loaders import CheckpointDataLoader as CheckpointDataLoader
    from .compat.loaders import get_data_loader as get_data_loader
    from .data.prepare import prepare_loader as prepare_loader
    from .data.samplers import BalancedBatchSampler as BalancedBatchSampler
    from .data.samplers import SortishBatchSampler as SortishBatchSampler
    from .data.samplers import TokenBudgetBatchSampler as TokenBudgetBatchSampler
    from .data.streaming.stream import TokenBudgetStream as TokenBudgetStream
    from .lengths import read_lengths as read_lengths
    from .loss.weights import loss_weights as loss_weights
    from .padding.intercept.skipper import skip_padding as skip_padding
    from .report.summary import make_report as make_report
    from .trainer.arguments import SortishArgumentsMixin as SortishArgumentsMixin
    from .trainer.arguments import (
        SortishSeq2SeqTrainingArguments as SortishSeq2SeqTrainingArguments,
    )
    from .trainer.arguments import SortishTrainingArguments as SortishTrainingArguments
    from .trainer.trainers import SortishSeq2SeqTrainer as SortishSeq2SeqTrainer
    from .trainer.trainers import SortishTrainer as SortishTrainer
    from .trainer.trainers import SortishTrainerMixin as SortishTrainerMixin

# Names load on first use, so that a sampler's user never waits for Transformers to import.
_MODULES = {
    "read_lengths": ".lengths",
    "prepare_loader": ".data.prepare",
    "skip_padding": ".padding.intercept.skipper",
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
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
