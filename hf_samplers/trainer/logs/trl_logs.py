"""TRL logs plain means over batches, which would favour our batches of few, long rows."""

import numpy as np
from transformers import Trainer

from .record import tell


class BatchCounts:
    """The size, over all ranks, of each batch that TRL has noted since it last logged."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._counts: dict[str, list[float]] = {"train": [], "eval": []}
        self._told: set[str] = set()

    def add(self, mode: str, counts: list[float]) -> None:
        if _notes(self._trainer, mode) is not None:
            self._counts[mode] += counts

    def weigh(self) -> None:
        """Replace each list of values per batch by its weighted mean, just before TRL logs it."""
        mode = "train" if self._trainer.model.training else "eval"
        counts, self._counts[mode] = self._counts[mode], []
        for name, values in (_notes(self._trainer, mode) or {}).items():
            if len(values) == len(counts) and any(counts):
                true, plain = float(np.average(values, weights=counts)), float(np.mean(values))
                values[:] = [true]
                if mode not in self._told and abs(true - plain) > 1e-3 * abs(true):
                    self._told.add(mode)
                    tell(
                        self._trainer,
                        f"TRL's {mode} figures weigh each batch by its size. So {name} is "
                        f"{true:.5g}, where the mean of batch means is {plain:.5g}.",
                    )


def _notes(trainer: Trainer, mode: str) -> dict[str, list[float]] | None:
    from_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
    return getattr(trainer, "_metrics", {}).get(mode) if from_trl else None
