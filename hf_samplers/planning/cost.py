"""What rows and batches cost."""

import numpy as np

from .settings import Settings


def scaled(lengths: np.ndarray, settings: Settings) -> np.ndarray:
    """Lengths of shape (N, K) in the budget's unit."""
    scales = settings.length_scales
    if scales is None:
        return lengths
    if len(scales) != lengths.shape[1]:
        raise ValueError(
            f"length_scales has {len(scales)} factors for {lengths.shape[1]} length columns. "
            "Give one factor per column."
        )
    return lengths * np.array(scales)


def padded(lengths: np.ndarray, settings: Settings) -> np.ndarray:
    """Lengths after the collator's rounding."""
    multiple = settings.pad_to_multiple_of
    return lengths if multiple == 1 else -(-lengths.astype(np.float64) // multiple) * multiple


def widths(lengths: np.ndarray, settings: Settings) -> np.ndarray:
    """What each row costs in each column, if no other row is longer."""
    return with_attention(scaled(padded(lengths, settings), settings), settings)


def with_attention(sizes: np.ndarray, settings: Settings) -> np.ndarray:
    """Sizes in the budget's unit, plus the quadratic term if there is one."""
    if settings.quadratic_length is None:
        return sizes
    return sizes + np.square(sizes, dtype=np.float64) / settings.quadratic_length


def total(columns: np.ndarray) -> np.ndarray:
    """Add the last axis left to right, so that every CPU rounds alike."""
    result = columns[..., 0]
    for column in range(1, columns.shape[-1]):
        result = np.add(result, columns[..., column], dtype=np.float64)
    return result


def by_kind(columns: np.ndarray, kinds: str | tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Part the last axis into the padded columns and those that add up."""
    if isinstance(kinds, str):
        return (columns, columns[..., :0]) if kinds == "padded" else (columns[..., :0], columns)
    if len(kinds) != columns.shape[-1]:
        raise ValueError(
            f"cost has {len(kinds)} values for {columns.shape[-1]} length columns. "
            "Give one value, or one per column."
        )
    is_padded = np.array(kinds) == "padded"
    return columns[..., is_padded], columns[..., ~is_padded]


def batch_costs(
    row_widths: np.ndarray, bounds: np.ndarray, kind: str | tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The cost and the padded width of each batch `row_widths[bounds[i]:bounds[i + 1]]`."""
    if not isinstance(kind, str):
        padded_part, summed_part = by_kind(row_widths, kind)
        costs = batch_costs(padded_part, bounds, "padded")[0]
        costs += batch_costs(summed_part, bounds, "sum")[0]
        return costs, costs / np.diff(bounds)
    width = total(np.maximum.reduceat(row_widths, bounds[:-1])).astype(np.float64)
    if kind == "padded":
        return width * np.diff(bounds), width
    running = np.concatenate([[0], np.cumsum(total(row_widths), dtype=np.float64)])
    return np.diff(running[bounds]), width
