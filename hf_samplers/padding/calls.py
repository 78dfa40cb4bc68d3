"""One call of a model on padded rows, read into a value that can be cut and reshaped."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .host import IGNORED, Host, label_lengths, mask_lengths
from .packing import Packing, upload
from .verdict import Unfit

LABELS = ("labels", "shift_labels")
# A trunk may be handed these on their way to the loss.
FOR_THE_LOSS = (*LABELS, "num_items_in_batch")
SOURCE = ("encoder_hidden_states", "encoder_attention_mask")


@dataclass(frozen=True)
class Call:
    """`tokens` have a value for each position, `per_row` for each row, and `options` neither."""

    packing: Packing
    tokens: dict[str, Tensor]
    per_row: dict[str, Tensor]
    options: dict[str, Any]
    source_lengths: np.ndarray | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.options, **self.per_row, **self.tokens}

    @property
    def main(self) -> str:
        return "input_ids" if "input_ids" in self.tokens else "inputs_embeds"

    @property
    def device(self) -> torch.device:
        return self.tokens[self.main].device

    @property
    def source_width(self) -> int:
        """The width of the encoder's output, if this is a decoder's call."""
        return self.per_row[SOURCE[0]].shape[1] if SOURCE[0] in self.per_row else 0

    @property
    def kind(self) -> str:
        """Calls of one kind differ only in their rows."""
        asked = [name for name, on in self.options.items() if name.startswith("output_") and on]
        autocast = ["autocast"] * torch.is_autocast_enabled(self.device.type)
        return " ".join([self.device.type, *autocast, *sorted([*self.tokens, *asked])])

    def select(self, rows: np.ndarray, width: int, crop_source: bool = False) -> "Call":
        """These rows, padded to `width`."""
        index = upload(rows, self.device)
        tokens = {name: value[:, :width][index] for name, value in self.tokens.items()}
        per_row, sources = self.per_row, self.source_lengths
        if sources is not None:
            sources = sources[rows]
            if crop_source:
                per_row = per_row | {name: per_row[name][:, : sources.max()] for name in SOURCE}
        per_row = {name: value[index] for name, value in per_row.items()}
        packing = Packing(self.packing.lengths[rows], width)
        return Call(packing, tokens, per_row, self.options, sources)

    def resized(self, lengths: list[int], width: int) -> "Call":
        """Rows of these lengths, made by cutting or repeating ours from the longest down."""
        picked = self.select(np.resize(self.packing.order, len(lengths)), width)
        packing = Packing(np.array(lengths), width)
        rows = torch.arange(len(lengths), device=self.device)[:, None]
        columns = upload(np.arange(width) % picked.packing.lengths[:, None], self.device)
        tokens = {name: value[rows, columns] for name, value in picked.tokens.items()}
        if "attention_mask" in tokens:
            tokens["attention_mask"] = packing.on(self.device, "real").to(tokens["attention_mask"])
        if (positions := picked.tokens.get("position_ids")) is not None:
            counted = positions[:, :1] + torch.arange(width, device=self.device)
            tokens["position_ids"] = positions if width <= self.packing.width else counted
        return replace(picked, packing=packing, tokens=tokens)


def tensor_names(arguments: dict[str, Any]) -> set[str]:
    return {name for name, value in arguments.items() if isinstance(value, Tensor) and value.ndim}


def read_call(arguments: dict[str, Any], host: Host, targets: Tensor | None = None) -> Call:
    """Raises `Unfit` for a call that isn't plain rows padded on the right.

    `targets` are a decoder's labels, which show its padding where it has no mask.
    """
    main = arguments.get("input_ids")
    main = arguments.get("inputs_embeds") if main is None else main
    if not isinstance(main, Tensor) or main.ndim != 2 + main.is_floating_point():
        raise Unfit("the model isn't given rows of tokens")
    rows, width = main.shape[:2]
    tokens, per_row, options = {}, {}, {}
    for name, value in arguments.items():
        if name in FOR_THE_LOSS or isinstance(value, bool | int | float | str | None):
            options[name] = value
        elif not isinstance(value, Tensor):
            raise Unfit(f"the model is given `{name}`, which isn't a tensor")
        elif value.ndim == 0:
            options[name] = value
        elif len(value) == rows and (name in SOURCE or value.ndim == 1):
            per_row[name] = value
        elif value.shape[:2] == (rows, width) or value.shape == (1, width):
            tokens[name] = value.expand(rows, *value.shape[1:])
        else:
            raise Unfit(f"`{name}` has no value for each token")

    mask = arguments.get("attention_mask")
    if mask is not None and mask.shape == (rows, width):
        lengths = mask_lengths(host.copy_of(mask))
    elif mask is None and SOURCE[0] in per_row:
        lengths = np.full(rows, width)
        if targets is not None and targets.shape == (rows, width):
            lengths = label_lengths(host.copy_of(targets))
    else:
        raise Unfit("the model is given no attention mask of rows × width")
    sources = None
    if SOURCE[1] in per_row:
        sources = mask_lengths(host.copy_of(per_row[SOURCE[1]]))
    if not rows or not width or (sources is not None and not sources.all()):
        raise Unfit("a row is empty")
    return Call(Packing(lengths, width), tokens, per_row, options, sources)


def check_labels(packing: Packing, labels: list[Tensor], host: Host) -> None:
    """Raises `Unfit` if a label asks for the output at a padded position."""
    for one in labels:
        if one.ndim >= 2 and one.shape[-1] == packing.width and one.numel() == packing.real.size:
            counted = (host.copy_of(one) != IGNORED).numpy().reshape(packing.real.shape)
            if (counted & ~packing.real).any():
                raise Unfit("the labels at padded positions aren't -100")
