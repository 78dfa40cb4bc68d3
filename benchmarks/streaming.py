"""What batching adds to merely iterating over a stream, in time and in memory.

    python benchmarks/streaming.py medquad.csv.gz

Token lists with the file's lengths are written to Parquet shards and streamed back (Linux only).
A map that does nothing is the worst case: it costs no time, and makes rows wait as Python lists.
"""

import argparse
import tempfile
from collections import deque
from functools import partial
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import load_dataset
from length_sets import read_sets
from planning import in_a_process
from tables import print_table, processor

from hf_samplers import TokenBudgetStream

SHARD = 50_000


def write_shard(path: str, lengths: np.ndarray, rng: np.random.Generator) -> None:
    ends = np.cumsum(np.ceil(rng.choice(lengths, SHARD)), dtype=np.int32)
    ids = pa.ListArray.from_arrays(
        np.append(np.int32(0), ends), rng.integers(50_000, size=ends[-1], dtype=np.int32)
    )
    pq.write_table(pa.table({"input_ids": ids}), path, row_group_size=1000)


def read(files: list[str], mapped: bool, budget: float | None) -> None:
    rows = load_dataset("parquet", data_files=files, split="train", streaming=True)
    rows = rows.map(lambda row: row) if mapped else rows
    deque(TokenBudgetStream(rows, budget, accumulation_steps=2) if budget else rows, maxlen=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a CSV file of lengths")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    lengths, budget = next(iter(read_sets(options.data).values()))
    rng, lines = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{shard}.parquet" for shard in range(max(options.rows) // SHARD)]
        for path in files:
            write_shard(path, lengths, rng)
        for mapped, rows in product((False, True), options.rows):
            jobs = [
                partial(read, files[: rows // SHARD], mapped, limit) for limit in (None, budget)
            ]
            runs = [
                [in_a_process(job, 3600) for job in jobs] for _ in range(5 if rows < 500_000 else 1)
            ]
            (plain, plain_peak), (batched, peak) = np.median(runs, axis=0)
            lines.append(
                [
                    "Parquet, mapped" if mapped else "Parquet",
                    f"{rows:,}",
                    f"{plain:.1f} s",
                    f"{batched:.1f} s",
                    f"{batched / plain - 1:+.0%}",
                    f"{plain_peak / 2**20:.0f} MiB",
                    f"{peak / 2**20:.0f} MiB",
                ]
            )
    print(processor(), "\n")
    print_table(
        ["source", "rows", "iterating", "batching", "added", "peak iterating", "peak batching"],
        lines,
    )


if __name__ == "__main__":
    main()
