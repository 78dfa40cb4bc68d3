"""Any source of lengths → a checked array."""

from .sources import read_lengths

__all__ = ["read_lengths"]
