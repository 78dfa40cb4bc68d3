"""The length files that the benchmarks read: CSV with a header, the first column counting."""

from pathlib import Path

import numpy as np
from pyarrow import csv

# By file name: the budget, and the length that longer rows are cut to.
STANDARD = {
    "gsm8k": (2048, None),
    "medquad": (8192, 4096),
    "banking77": (512, None),
    "librispeech_100": (200, None),
    "pydocs_en_fr": (2048, 2048),
}


def read_sets(path: str, budget: float | None = None) -> dict[str, tuple[np.ndarray, float]]:
    """Lengths and budget of a file, or of each file in a folder."""
    sets = {}
    for file in sorted(Path(path).glob("*.csv*")) if Path(path).is_dir() else [Path(path)]:
        name, lengths = file.name.split(".")[0], csv.read_csv(file).column(0).to_numpy()
        own, longest = STANDARD.get(name, (max(lengths.max(), round(20 * lengths.mean())), None))
        own = budget or own
        sets[name] = np.minimum(lengths, min(longest or own, own)).astype(lengths.dtype), own
    return sets
