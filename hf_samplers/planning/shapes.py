"""A short list of batch shapes, and the shape that a batch is padded to."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Shapes:
    """Shape i has `rows[i]` rows, padded to `widths[i]` in each column. Costliest first."""

    rows: np.ndarray
    widths: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def listed(self) -> list[tuple[int, int | tuple[int, ...]]]:
        return [
            (rows, width[0] if len(width) == 1 else tuple(width))
            for rows, width in zip(self.rows.tolist(), self.widths.tolist(), strict=True)
        ]

    def widths_for(self, sizes: np.ndarray, longest: np.ndarray) -> np.ndarray:
        """The cheapest widths for batches of `sizes` rows of up to `longest` in each column."""
        chosen = np.full(len(sizes), -1)
        for index, (rows, width) in enumerate(zip(self.rows, self.widths, strict=True)):
            chosen[(sizes == rows) & (longest <= width).all(axis=1)] = index
        if (chosen < 0).any():
            batch = np.argmin(chosen)
            raise ValueError(
                f"A batch of {sizes[batch]} rows of up to {longest[batch].tolist()} has none of "
                f"the shapes {self.listed()}. Pass a batch of this sampler's current epoch."
            )
        return self.widths[chosen]
