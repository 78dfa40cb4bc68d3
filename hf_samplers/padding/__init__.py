"""Run a Transformers model on each distinct token once, without its padding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .skipper import Skipper, skip_padding

__all__ = ["Skipper", "skip_padding"]


def __getattr__(name: str) -> Any:
    """These import Transformers, which is slow."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".skipper", __name__), name)
