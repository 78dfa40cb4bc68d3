"""The quality of an epoch's plan, for our strategies and their peers. Nothing is trained.

    python benchmarks/plans.py FOLDER_OF_LENGTH_FILES

Cells read: useful share % / drift % / repeat % / steps / peak.
"""

import argparse
import importlib.util
import itertools

import numpy as np
import peers
from length_sets import read_sets
from tables import print_table

from hf_samplers import (
    BalancedBatchSampler,
    SortishBatchSampler,
    TokenBudgetBatchSampler,
    TokenBudgetStream,
)
from hf_samplers.planning.plan import Batches
from hf_samplers.planning.settings import Settings
from hf_samplers.report.compare import Outcome, at_random

LAYOUTS = [(8, 2), (1, 1), (1, 4), (8, 1), (64, 1)]
MIXING = [
    {},
    *({"length_tolerance": t} for t in (0.05, 0.1, 0.25)),
    *({"sort_window": w} for w in (4096, 1400, 256, 1)),
]


def ours(kind, **options):
    def epoch_of(lengths, budget, size, ranks, accumulation, epoch):
        limit = budget if kind is TokenBudgetBatchSampler else size
        sampler = kind(
            lengths,
            limit,
            num_replicas=ranks,
            accumulation_steps=accumulation,
            allow_fillers=True,
            **options,
        )
        sampler.set_epoch(epoch)
        return list(sampler)

    return epoch_of


def stream(lengths, budget, size, ranks, accumulation, epoch):
    rows = [{"length": length, "row": row} for row, length in enumerate(lengths.tolist())]
    streams = [
        TokenBudgetStream(
            rows, budget, num_replicas=ranks, rank=rank, accumulation_steps=accumulation
        )
        for rank in range(ranks)
    ]
    for each in streams:
        each.set_epoch(epoch)
    # A rank that has run dry waits, as it does with a filler.
    turns = itertools.zip_longest(*streams, fillvalue=[])
    return [[row["row"] for row in batch] for turn in turns for batch in turn]


def cell(method, lengths, budget, ranks, accumulation):
    size, per_step = round(budget / lengths.mean()), ranks * accumulation
    settings = Settings(
        "sortish", batch_size=size, num_replicas=ranks, accumulation_steps=accumulation
    )
    if method is None:
        outcome = at_random(lengths, settings)
    else:
        if method is stream:
            lengths = np.random.RandomState(0).permutation(np.tile(lengths, 10))
        epochs = [method(lengths, budget, size, ranks, accumulation, epoch) for epoch in (0, 1)]
        sizes = [[*map(len, own), *[0] * (-len(own) % per_step)] for own in epochs]
        whole = [
            Batches.in_order(np.concatenate(own).astype(np.int32), np.array(each), per_step)
            for own, each in zip(epochs, sizes, strict=True)
        ]
        outcome = Outcome.of(*whole, lengths, settings)
    own = outcome.figures(budget)
    return "{:.1f} / {:.0f} / {:.0f} / {} / {:.2f}".format(
        *(100 * own[name] for name in ("useful_share", "drift", "repeat")),
        own["steps"],
        own["peak"],
    )


def gap_to_brute_force(lengths, ranks, accumulation, size=2, steps=40):
    """How much longer balanced's slowest rank takes than the best possible split's, on average."""
    count = ranks * accumulation
    lengths = np.random.RandomState(0).choice(lengths, steps * count * size)
    batches = list(
        BalancedBatchSampler(lengths, size, num_replicas=ranks, accumulation_steps=accumulation)
    )
    splits = np.array(list(itertools.product(range(count), repeat=count * size)))
    member = splits[:, None] == np.arange(count)[:, None]
    member = member[member.any(axis=2).all(axis=1)]
    sizes, found, best = member.sum(axis=2), 0, 0
    for at in range(0, len(batches), count):
        step = batches[at : at + count]
        costs = sizes * (member * lengths[sum(step, [])]).max(axis=2)
        best += costs.reshape(-1, accumulation, ranks).sum(axis=1).max(axis=1).min()
        found += (
            np.reshape([len(b) * lengths[b].max() for b in step], (accumulation, ranks))
            .sum(axis=0)
            .max()
        )
    return f"{found / best - 1:.2%}"


def best_widths(lengths, count):
    """The useful share if each row were padded to one of the best `count` widths, and no more."""
    widths, rows = np.unique(lengths, return_counts=True)
    below = np.append(0, np.cumsum(rows))
    held = below[None, 1:] - below[:-1, None]
    paid = np.where(held > 0, held * widths, np.inf)
    best = paid[0]
    for _ in range(count - 1):
        best = np.minimum(best, (best[:-1, None] + paid[1:]).min(axis=0))
    return f"{100 * lengths.sum() / best[-1]:.1f}"


def shaped(lengths, budget, **options):
    """Useful share, steps, and the shapes that the batches of two epochs have."""
    sampler = TokenBudgetBatchSampler(
        lengths, budget, num_replicas=8, accumulation_steps=2, **options
    )
    multiple, shapes = options.get("pad_to_multiple_of"), []
    for epoch in (0, 1):
        sampler.set_epoch(epoch)
        for batch in sampler:
            rounded = multiple and -(-lengths[batch].max() // multiple) * multiple
            shapes.append((len(batch), rounded or sampler.width_of(batch)[0]))
    loads = np.prod(shapes, axis=1).reshape(-1, 2, 8).sum(axis=1)
    share = 2 * lengths.sum() / (8 * loads.max(axis=1).sum())
    return f"{100 * share:.1f} / {len(loads) // 2} / {len(set(shapes))}"


def print_shapes(sets):
    sets = {name: data for name, data in sets.items() if data[0].dtype.kind == "i"}
    print("A bounded number of shapes, 8 × 2: useful share % / steps / shapes in two epochs\n")
    lines = []
    for most in (4, 8, 16, 32):
        lines += [
            [f"max_shapes={most}", *(shaped(*data, max_shapes=most) for data in sets.values())],
            [f"best {most - 1} widths", *(best_widths(x, most - 1) for x, _ in sets.values())],
        ]
    for multiple in (128, 1):
        cells = [shaped(*data, pad_to_multiple_of=multiple) for data in sets.values()]
        lines.append([f"pad_to_multiple_of={multiple}", *cells])
    print_table(["", *sets], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a CSV file of lengths, or a folder of them")
    parser.add_argument("--max-tokens", type=float, help="instead of each set's standard budget")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    sets = read_sets(options.data, options.max_tokens)
    methods = {"random": None}
    if not options.no_peers:
        methods |= {
            "group_by_length": peers.group_by_length,
            "batch_rebalance": peers.batch_rebalance,
        }
        methods |= {"Lhotse": peers.lhotse} if importlib.util.find_spec("lhotse") else {}
    methods |= {
        "token_budget": ours(TokenBudgetBatchSampler),
        "sortish": ours(SortishBatchSampler),
        "balanced": ours(BalancedBatchSampler),
    }

    def table(title, rows, ranks, accumulation):
        print(f"{title}\n")
        lines = [
            [name, *(cell(method, *data, ranks, accumulation) for data in sets.values())]
            for name, method in rows.items()
        ]
        print_table(["", *sets], lines)

    print("useful share % / drift % / repeat % / steps / peak\n")
    for layout in LAYOUTS:
        streamed = {"stream, rows × 10": stream} if layout == LAYOUTS[0] else {}
        table("{} ranks × accumulation {}".format(*layout), methods | streamed, *layout)
    mixing = {
        ", ".join(f"{k}={v}" for k, v in o.items()) or "defaults": ours(
            TokenBudgetBatchSampler, **o
        )
        for o in MIXING
    }
    table("token_budget with more mixing, 8 × 2", mixing, 8, 2)
    print_shapes(sets)
    print("balanced above brute force, on steps of 2 rows per batch\n")
    lines = [
        [
            "{} × {}".format(*layout),
            *(gap_to_brute_force(lengths, *layout) for lengths, _ in sets.values()),
        ]
        for layout in ((4, 1), (2, 2), (1, 4))
    ]
    print_table(["", *sets], lines)


if __name__ == "__main__":
    main()
