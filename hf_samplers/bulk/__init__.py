"""Run a function over a whole data set, in batches with little padding."""

from .mapping import map_in_batches

__all__ = ["map_in_batches"]
