"""A multimodal model embeds tokens and images for its backbone, and knows which are the same.

Equal embeddings alone would not do, since their gradients may belong to different tensors.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...base.overrides import overriding
from ..host import LABELS, HostCopies, upload
from .patches import by_name, uncompiled

_MEDIA = ("image", "video", "audio")


def checksums(embeddings: Tensor) -> Tensor:
    """An integer for each position, which is equal where the embeddings are."""
    return embeddings.detach().sum(-1, dtype=torch.float32).view(torch.int32)


class _ReachedError(Exception):
    """Ends a wrapper's call at its backbone."""


@dataclass(frozen=True, eq=False)
class Wrapper:
    """One call of a library's model, on `input_ids`."""

    module: Any
    backbone: nn.Module
    forward: Callable[..., Any]
    arguments: dict[str, Any]
    host: HostCopies
    # For each call of a tower: which of its images are equal, and the tokens of each, if known.
    images: list[tuple[np.ndarray, np.ndarray] | None] = field(default_factory=list)

    @cached_property
    def tokens(self) -> dict[str, Tensor]:
        """Its integers for each position."""
        shape = self.arguments["input_ids"].shape
        return {
            name: value
            for name, value in self.arguments.items()
            if isinstance(value, Tensor) and value.shape == shape and name not in LABELS
            if name == "attention_mask" or not (value.is_floating_point() or "_sizes" in name)
        }

    @cached_property
    def _media(self) -> list[Tensor]:
        given = (v for name, v in self.arguments.items() if name not in (*self.tokens, *LABELS))
        return [one for one in tree_leaves(list(given)) if isinstance(one, Tensor) and one.ndim]

    @property
    def is_text(self) -> bool:
        return not self._media

    def marks_media(self, ids: np.ndarray) -> np.ndarray:
        numbers = (getattr(self.module.config, f"{kind}_token_id", None) for kind in _MEDIA)
        return np.isin(ids, [number for number in numbers if number is not None])

    @cached_property
    def is_media(self) -> np.ndarray:
        return self.marks_media(self.host.read(self.arguments["input_ids"]))

    def identities(self, embeddings: Tensor) -> dict[str, np.ndarray]:
        """Integers that agree where two positions hold the same. Empty if that isn't known."""
        floats = [one for one in self._media if one.is_floating_point()]
        is_placed = not floats or self.is_media.any()
        if embeddings.shape[:2] != self.is_media.shape or not is_placed:
            return {}
        if any(one.requires_grad and one.shape[:2] == self.is_media.shape for one in floats):
            return {}
        media = self.is_media * np.arange(1, len(embeddings) + 1)[:, None] * bool(floats)
        if len(self.images) == 1 and self.images[0] is not None:
            media[self.is_media] = np.repeat(*self.images[0])
        # Noise or dropout on the way makes them differ after all.
        given = self.tokens | {"values": checksums(embeddings)}
        self.host.fetch(given.values())
        return {f"outer {name}": self.host.read(one) for name, one in given.items()} | {
            "media": media
        }

    def given(self, tokens: Mapping[str, np.ndarray]) -> "Wrapper":
        """The same call on other rows of text."""
        kept = {name: value for name, value in self.arguments.items() if name not in LABELS}
        ids = self.arguments["input_ids"]
        for name, values in tokens.items():
            kept[name] = upload(values, ids.device).to(self.tokens.get(name, ids).dtype)
        return replace(self, arguments=kept, images=[])

    def backbone_arguments(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        forward = self.backbone.forward

        def reach(*args: Any, **kwargs: Any) -> None:
            found.update(by_name(forward, args, kwargs))
            raise _ReachedError

        with suppress(_ReachedError), overriding(self.backbone, forward=reach):
            uncompiled(self.forward)(**self.arguments)
        return found
