"""What a row costs while an evaluation generates from it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from transformers import Trainer

from ...lengths.reader import LengthReader, Measured
from ...planning import cost
from ...planning.settings import Settings

_DEFAULT_LENGTH = 20  # of Transformers' generate
GENERATING = ["beams' sources", "beams' new tokens"]  # in place of column names


@dataclass(frozen=True)
class Generation:
    beams: int
    new_tokens: int

    @classmethod
    def of(cls, trainer: Trainer, given: dict[str, Any], predicts: bool) -> "Generation | None":
        """`given` holds the keywords of this `evaluate` or `predict`."""
        args = trainer.args
        has_outputs = predicts or trainer.compute_metrics is not None
        if not getattr(args, "predict_with_generate", False) or args.prediction_loss_only:
            return None
        config = given.get("generation_config") or trainer.model.generation_config
        from_args = {
            "max_length": args.generation_max_length,
            "num_beams": args.generation_num_beams,
        }

        def value(name: str) -> Any:
            return given.get(name) or from_args.get(name) or getattr(config, name, None)

        beams = max(value("num_beams") or 1, value("num_return_sequences") or 1)
        new_tokens = value("max_new_tokens") or value("max_length") or _DEFAULT_LENGTH
        return cls(beams, new_tokens) if has_outputs else None

    def priced(self, reader: LengthReader, settings: Settings) -> tuple[LengthReader, Settings]:
        """A row then has two lengths, its beams' sources and their new tokens, ready to add up."""

        def combine(lengths: np.ndarray, names: list[str]) -> Measured:
            lengths, names = reader.combine(lengths, names) if reader.combine else (lengths, names)
            widths = cost.scaled(cost.padded(lengths.reshape(len(lengths), -1), settings), settings)
            is_target = np.array([name == "labels" for name in names] or [False] * widths.shape[1])
            sources = widths[:, ~is_target].sum(axis=1) * self.beams
            # The loss is computed after the beams are gone, on one copy of the row.
            targets = np.maximum(widths[:, is_target].sum(axis=1), self.new_tokens * self.beams)
            return np.stack([sources, targets], axis=1), GENERATING

        # The lengths are rounded and scaled already, and each new token makes a new shape anyway.
        plain = replace(
            settings,
            cost="padded",
            length_scales=None,
            pad_to_multiple_of=1,
            max_row_length=None,
            max_shapes=None,
        )
        return replace(reader, combine=combine), plain
