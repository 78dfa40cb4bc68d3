"""Run a Transformers model without computing its padding, with the stock result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .verdict import LAYOUTS, Verdict

if TYPE_CHECKING:
    from .plain import skip_padding
    from .skipper import Skipper
    from .trial import choose_layout

__all__ = ["LAYOUTS", "Skipper", "Verdict", "choose_layout", "skip_padding"]

# These import Transformers, which is slow.
_HOMES = {"Skipper": ".skipper", "choose_layout": ".trial", "skip_padding": ".plain"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
