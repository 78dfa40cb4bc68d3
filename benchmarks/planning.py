"""Time and peak memory from a data set to its first batch, and for a resume.

    python benchmarks/planning.py medquad.csv.gz

Rows are drawn from the file's lengths. Each measurement has a fresh process (Linux only).
With --growth: the processor time of very large steps, and of several length columns.
"""

import argparse
import importlib.util
import multiprocessing
import re
import time
from itertools import islice, product
from pathlib import Path

import numpy as np
import peers
import pyarrow as pa
from datasets import Dataset
from length_sets import read_sets
from tables import print_table, processor

from hf_samplers import BalancedBatchSampler, SortishBatchSampler, TokenBudgetBatchSampler

LAYOUT = {"num_replicas": 8, "accumulation_steps": 2, "rank": 0, "allow_fillers": True}


def kilobytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(job, pipe) -> None:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = kilobytes("VmRSS"), time.perf_counter()
    job()
    pipe.send((time.perf_counter() - start, (kilobytes("VmHWM") - before) * 1024))


def in_a_process(job, timeout: float) -> tuple[float, int] | None:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=measure, args=(job, theirs))
    process.start()
    process.join(timeout)
    process.kill()
    return ours.recv() if ours.poll() else None


def jobs_for(data: Dataset, budget: float, size: int) -> dict:
    def column() -> np.ndarray:
        return data.data["length"].to_numpy()

    def budgeted() -> TokenBudgetBatchSampler:
        return TokenBudgetBatchSampler(data, budget, **LAYOUT)

    def resume_at(share: float):
        sampler = budgeted()
        sampler.set_epoch(20)
        for _ in islice(sampler, int(share * len(sampler))):
            pass
        state = sampler.state_dict()

        def job() -> None:
            resumed = budgeted()
            resumed.load_state_dict(state)
            next(iter(resumed))

        return job

    jobs = {
        "one NumPy permutation": lambda: np.random.default_rng(0).permutation(len(data)),
        "token_budget": lambda: next(iter(budgeted())),
        "sortish": lambda: next(iter(SortishBatchSampler(data, size, **LAYOUT))),
        "balanced": lambda: next(iter(BalancedBatchSampler(data, size, **LAYOUT))),
        "resume at 1% of epoch 20": resume_at(0.01),
        "resume at 99% of epoch 20": resume_at(0.99),
        "group_by_length": lambda: peers.group_by_length(column(), budget, size, 8, 2, 0),
        "batch_rebalance, whole epoch": lambda: peers.batch_rebalance(
            column(), budget, size, 8, 2, 0
        ),
    }
    if importlib.util.find_spec("lhotse"):
        peers.lhotse_sampler(column()[:1000], budget, 8)  # imports it outside the measurement
        jobs["Lhotse"] = lambda: next(iter(peers.lhotse_sampler(column(), budget, 8)))
    return jobs


def processor_seconds(job) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def longest_stall(lengths: np.ndarray, ranks: int, size: int, cost: str, steps: int = 20) -> float:
    """The longest wait for one of a rank's batches, the first included."""
    rows = np.random.default_rng(0).choice(lengths, steps * ranks * 8 * size)
    layout = {"num_replicas": ranks, "accumulation_steps": 8, "rank": 0}
    sampler = BalancedBatchSampler(rows, size, cost=cost, **layout)
    times = [time.process_time(), *(time.process_time() for _ in sampler)]
    return float(np.diff(times).max())


def first_batch(kind, lengths: np.ndarray, limit: float) -> float:
    return processor_seconds(lambda: next(iter(kind(lengths, limit, **LAYOUT))))


def print_growth(lengths: np.ndarray, budget: float) -> None:
    size = round(budget / lengths.mean())
    print(f"{processor()}; processor time\n")
    print(f"balanced at accumulation 8, {size} rows a batch: the longest wait for a batch\n")
    lines = [
        [cost, *(f"{longest_stall(lengths, ranks, size, cost):.2f} s" for ranks in (32, 51, 512))]
        for cost in ("padded", "sum")
    ]
    print_table(["cost", "32 ranks", "51 ranks", "512 ranks"], lines)
    print("To the first batch, with independent columns; median of 3 runs\n")
    lines = []
    for rows, kind in product((200_000, 2_000_000), (TokenBudgetBatchSampler, SortishBatchSampler)):
        seconds = []
        for columns in (1, 3, 6):
            table = np.random.default_rng(0).choice(lengths, (rows, columns))
            limit = size if kind is SortishBatchSampler else budget * columns
            seconds.append(np.median([first_batch(kind, table, limit) for _ in range(3)]))
        cells = [f"{each:.2f} s, {each / seconds[0]:.1f}×" for each in seconds]
        lines.append([f"{kind.__name__}, {rows:,} rows", *cells])
    print_table(["", "1 column", "3 columns", "6 columns"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a CSV file of lengths")
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10, 100])
    parser.add_argument("--timeout", type=float, default=30, help="seconds per measurement")
    parser.add_argument("--growth", action="store_true", help="large steps and several columns")
    options = parser.parse_args()
    lengths, budget = next(iter(read_sets(options.data).values()))
    if options.growth:
        print_growth(lengths, budget)
        return
    cells: dict[str, list[str]] = {}
    for millions in options.millions:
        rows = millions * 10**6
        data = Dataset(
            pa.table({"length": np.random.default_rng(0).choice(lengths, rows)}), fingerprint="rows"
        )
        for name, job in jobs_for(data, budget, round(budget / lengths.mean())).items():
            line = cells.setdefault(name, [])
            results = [in_a_process(job, options.timeout)] if line[-1:] != ["–"] else [None]
            if results[0] and results[0][0] < 3:
                results += [in_a_process(job, options.timeout) for _ in range(4)]
            if None in results:
                line.append("–")
                continue
            seconds, peak = np.median(results, axis=0)
            line.append(f"{seconds:.3f} s, {peak / rows:.0f} B/row")
    print(f"{processor()}; median of 5 runs, or 1 above 3 s; –: over {options.timeout:g} s\n")
    print_table(
        ["", *(f"{millions} million rows" for millions in options.millions)],
        [[name, *line] for name, line in cells.items()],
    )


if __name__ == "__main__":
    main()
