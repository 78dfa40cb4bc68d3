"""Streams: bare, behind prepare_loader, and under the trainer."""

import itertools
import json
import os
import re
import tracemalloc
from collections import Counter
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, get_worker_info

from hf_samplers import SortishTrainer, TokenBudgetStream, prepare_loader

from ...helpers import models as m
from ...helpers.plans import flat
from ...helpers.ranks import errors_on_ranks, on_ranks
from ...helpers.runs import DROPOUT
from ...helpers.sweeps import slow

IDS = m.tokens(m.uneven(1000))
READ = []


def row_at(row):
    READ.append(row)
    return {"input_ids": IDS[row % 1000], "labels": IDS[row % 1000], "row": row}


def _generate(shards):
    for first, last in shards:
        yield from map(row_at, range(first, last))


def source(rows, shards=1):
    bounds = [rows * shard**2 // shards**2 for shard in range(shards + 1)]
    return datasets.IterableDataset.from_generator(
        _generate, gen_kwargs={"shards": list(itertools.pairwise(bounds))}
    )


def in_arrow(rows, shards=1):
    return datasets.Dataset.from_list(list(map(row_at, range(rows)))).to_iterable_dataset(shards)


class Plain(torch.utils.data.IterableDataset):
    def __init__(self, rows, splits=False):
        self.rows, self.splits = rows, splits

    def __iter__(self):
        worker = self.splits and get_worker_info()
        rows = itertools.count() if self.rows is None else range(self.rows)
        return map(row_at, islice(rows, worker.id, None, worker.num_workers) if worker else rows)


def numbers(batches):
    return [[row["row"] for row in batch] for batch in batches]


def _passes(data, workers, state=None, stop=None, accumulation=2):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    loader = prepare_loader(
        accelerator,
        data,
        max_tokens=200,
        sort_window=128,
        collate_fn=m.collate,
        num_workers=workers,
    )
    if state:
        loader.load_state_dict(json.loads(state))
        next(iter(loader), None)  # a look at one batch must not lose the position
    READ.clear()
    seen = []
    for batch in loader:
        assert batch["input_ids"].numel() <= 200
        seen.append(batch["row"].tolist() if loader.weigh(torch.ones(()), "rows") else [])
        if len(seen) == stop:
            break
    return seen, json.dumps(loader.state_dict()), len(READ)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "data",
    [
        source(1000, 1),
        source(1000, 3),
        source(1000, 7),
        source(1000, 7).take(1000),
        in_arrow(1000, 1),
        in_arrow(1000, 7).shuffle(seed=0, buffer_size=32),
        Plain(1000),
        Plain(1000, splits=True),
    ],
)
def test_every_row_once_in_equal_steps(data, workers):
    first, second = on_ranks(2, _passes, data, workers)
    assert sorted(flat(first[0] + second[0])) == list(range(1000))
    assert len(first[0]) == len(second[0])
    assert len(first[0]) % 2 == 0
    assert first[1] == second[1]


@pytest.mark.parametrize(("rows", "shards", "reads"), [(400, 4, 400), (400, 2, 800), (2, 1, 8)])
def test_four_ranks_read_no_more_than_the_shards_force_them_to(rows, shards, reads):
    runs = on_ranks(4, _passes, source(rows, shards), 0)
    assert sorted(flat(flat(seen for seen, _, _ in runs))) == list(range(rows))
    assert sum(read for _, _, read in runs) == reads


@pytest.mark.filterwarnings("ignore:Replaying")
@pytest.mark.parametrize("data", [source(300, 5), in_arrow(400, 5)])
@pytest.mark.parametrize("shuffled", [slow(False), True])
@pytest.mark.parametrize(
    ("ranks", "accumulation", "stops"), [(1, 1, (5, 6, 6)), (2, 2, (3, 7, 14))]
)
def test_pieces_with_two_workers_join_to_one_run(ranks, accumulation, stops, shuffled, data):
    data = data.shuffle(seed=0, buffer_size=32) if shuffled else data
    whole = on_ranks(ranks, _passes, data, 2, None, None, accumulation)
    joined, state = [[] for _ in whole], None
    for stop in (*stops, None):
        runs = on_ranks(ranks, _passes, data, 2, state, stop, accumulation)
        joined, state = [seen + run[0] for seen, run in zip(joined, runs, strict=True)], runs[0][1]
    assert joined == [seen for seen, _, _ in whole]


def test_another_world_size_or_worker_count_is_refused():
    state = on_ranks(2, _passes, source(300, 8), 2, None, 4)[0][1]
    assert "num_replicas 2 → 1" in errors_on_ranks(1, _passes, source(300, 8), 2, state)[0]
    assert all(
        "workers 2 → 1" in error for error in errors_on_ranks(2, _passes, source(300, 8), 0, state)
    )


def _unseeded():
    _passes(source(300, 4).shuffle(), 0)


def test_a_shuffle_without_a_seed_fails_on_all_ranks():
    assert all("shuffle seeds" in error for error in errors_on_ranks(2, _unseeded))


def test_a_bad_row_on_one_rank_fails_on_all():
    data = datasets.Dataset.from_dict({"input_ids": [[1] * 9] * 7 + [[1] * 201], "row": range(8)})
    assert all(
        "length 201" in error
        for error in errors_on_ranks(2, _passes, data.to_iterable_dataset(2), 0)
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: source(200, 3),
        lambda: source(200, 3).shuffle(seed=1, buffer_size=32),
        lambda: (
            source(200, 3)
            .map(lambda rows: rows, batched=True, batch_size=7)
            .filter(lambda row: row["row"] % 5)
        ),
        lambda: in_arrow(200, 3),
        lambda: in_arrow(200, 1),
        lambda: in_arrow(200, 3).shuffle(seed=1, buffer_size=32),
        lambda: Plain(200),
    ],
)
@pytest.mark.parametrize(
    "options",
    [{"max_tokens": 150}, {"batch_size": 5, "num_replicas": 2, "rank": 1, "accumulation_steps": 2}],
)
@pytest.mark.filterwarnings("ignore:Replaying")
def test_a_bare_stream_resumes_after_every_batch(make, options):
    stream = TokenBudgetStream(make(), sort_window=32, **options)
    stream.set_epoch(1)
    states, batches = [stream.state_dict()], []
    for batch in stream:
        batches.append(batch)
        states.append(json.loads(json.dumps(stream.state_dict())))
    for done, state in enumerate(states):
        resumed = TokenBudgetStream(make(), sort_window=32, **options)
        resumed.load_state_dict(state)
        assert done >= len(batches) - 1 or next(iter(resumed)) == batches[done]
        assert numbers(resumed) == numbers(batches[done:])
    assert numbers(resumed) == numbers(batches)
    assert "input_ids" not in json.dumps(states)


@pytest.fixture
def parquet(tmp_path):
    rows = [
        {
            "input_ids": IDS[row],
            "row": row,
            "notes": {"score": row / 4, "tags": [None, "a"][: row % 3]},
            "text": "é" if row % 2 else None,
        }
        for row in range(300)
    ]
    files = [str(tmp_path / f"{part}.parquet") for part in range(3)]
    for part, path in enumerate(files):
        datasets.Dataset.from_list(rows[100 * part :][:100]).to_parquet(path, batch_size=40)
    return datasets.load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir=tmp_path
    )


@pytest.mark.parametrize("columns", [None, lambda row: len(row["input_ids"])])
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.select_columns(["row", "input_ids"]),
        lambda data: data.shuffle(seed=0, buffer_size=16),
        lambda data: data.shuffle(seed=0, buffer_size=16).skip(50),
        lambda data: data.map(lambda row: {"input_ids": row["input_ids"][:9]}),
        lambda data: data.cast_column("row", datasets.Value("float64")),
        lambda data: data.with_format("numpy"),
    ],
)
@pytest.mark.slow
def test_batches_hold_the_rows_that_the_source_yields(parquet, change, columns):
    data = change(parquet)
    rows = flat(TokenBudgetStream(data, 200, sort_window=64, length_columns=columns))
    assert sorted(map(repr, rows)) == sorted(map(repr, data))


def test_features_are_still_decoded():
    image = pytest.importorskip("PIL.Image")
    table = datasets.Dataset.from_dict({"length": [1, 2], "image": [image.new("L", (2, 2))] * 2})
    rows = flat(TokenBudgetStream(table.to_iterable_dataset(), 4))
    assert [row["image"].size for row in rows] == [(2, 2)] * 2


@pytest.mark.filterwarnings("error:Replaying")
@pytest.mark.parametrize("ranks", [1, 2])
def test_parquet_files_resume_again_and_again_without_a_replay(parquet, ranks):
    def fresh():
        data = parquet.shard(3, 0) if ranks > 1 else parquet
        return TokenBudgetStream(data, 100, sort_window=16, num_replicas=ranks, rank=ranks - 1)

    whole, pieces, stream = list(fresh()), [], fresh()
    while len(pieces) < len(whole):
        pieces += islice(stream, 3)
        state, stream = stream.state_dict(), fresh()
        stream.load_state_dict(state)
    assert pieces == whole


def test_rows_from_arrow_wait_there():
    table = datasets.Dataset.from_dict({"input_ids": [list(range(1000, 1500))] * 1000})
    stream = TokenBudgetStream(table.to_iterable_dataset(), 2000)
    next(iter(stream))  # imports are not what is measured
    tracemalloc.start()
    next(iter(stream))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 500 * 1000  # as Python lists, a token takes 40 bytes


def test_resuming_rereads_about_one_window_or_says_that_it_replays():
    def resume(make):
        stream, resumed = (TokenBudgetStream(make(), 200, sort_window=64) for _ in range(2))
        list(islice(stream, 100))
        resumed.load_state_dict(stream.state_dict())
        READ.clear()
        next(iter(resumed))
        return len(READ)

    # A generator can only restart at a shard, so these shards are small.
    small = datasets.IterableDataset.from_generator(
        _generate, gen_kwargs={"shards": [(n, n + 5) for n in range(0, 1000, 5)]}
    )
    assert resume(lambda: small) <= 2 * 64 + 13
    with pytest.warns(UserWarning, match="Replaying.*To avoid this"):
        assert resume(lambda: Plain(1000)) > 600


def test_other_rows_at_the_saved_position_are_refused():
    def without(number):
        rows = source(300).filter(lambda row: row["row"] != number)
        return TokenBudgetStream(rows, 200, sort_window=64)

    stream, other = without(299), without(1)
    list(islice(stream, 3))
    other.load_state_dict(stream.state_dict())
    with pytest.raises(ValueError, match="doesn't yield the rows"):
        list(other)
    with pytest.raises(ValueError, match="pipeline"):
        TokenBudgetStream(source(300), 200, sort_window=64).load_state_dict(stream.state_dict())


def test_an_endless_stream_is_read_one_window_ahead():
    READ.clear()
    taken = sum(map(len, islice(TokenBudgetStream(Plain(None), 200, sort_window=128), 300)))
    assert len(READ) - taken <= 128


def test_an_oversize_row_can_be_found_from_the_message():
    rows = [{"input_ids": [1] * (99 if row == 83 else 8)} for row in range(90)]
    with pytest.raises(ValueError, match="exceed the budget") as caught:
        list(TokenBudgetStream(rows, 64, sort_window=20))
    assert sum(map(int, re.findall(r"row (\d+)", str(caught.value)))) == 83


def test_fixed_row_counts_and_oversize_rows():
    sizes = Counter(
        map(len, TokenBudgetStream(source(203), batch_size=8, sort_window=50, drop_last=True))
    )
    assert sizes == {8: 25}
    with pytest.warns(UserWarning, match="dropped"):
        kept = flat(numbers(TokenBudgetStream(source(300), 30, sort_window=50, oversize="drop")))
    assert sorted(kept) == [row for row in range(300) if len(IDS[row]) <= 30]
    batches = numbers(
        TokenBudgetStream(source(300), 90, sort_window=50, max_row_length=30, oversize="alone")
    )
    assert sorted(flat(batches)) == list(range(300))
    assert all(len(batch) == 1 for batch in batches if max(len(IDS[row]) for row in batch) > 30)


@pytest.mark.parametrize(
    ("data", "splits"), [(source(200, 3), None), (Plain(200), False), (Plain(200, True), True)]
)
def test_a_bare_stream_in_workers(data, splits):
    stream = TokenBudgetStream(data, 200, source_splits_workers=splits)
    assert sorted(flat(numbers(DataLoader(stream, batch_size=None, num_workers=2)))) == list(
        range(200)
    )
    with pytest.raises(ValueError, match="prepare_loader"):
        stream.state_dict()


def test_a_bare_stream_does_not_guess_how_workers_share_rows():
    with pytest.raises(ValueError, match="source_splits_workers"):
        list(DataLoader(TokenBudgetStream(Plain(20), 200), batch_size=None, num_workers=2))


@pytest.mark.filterwarnings("ignore:Replaying")
def test_the_trainer_resumes_a_shuffled_stream_and_reorders_each_pass(tmp_path):
    data = source(100, 3).shuffle(seed=0, buffer_size=16)
    options = {
        "max_tokens_per_batch": 150,
        "sort_window": 32,
        "max_steps": 20,
        "gradient_accumulation_steps": 2,
        "dataloader_num_workers": 1,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    whole = on_ranks(2, m.train, tmp_path, data, options, None, None, DROPOUT)
    rows = m.rows_of(*whole)
    assert sorted(rows[:100]) == sorted(rows[100:200]) == list(range(100))
    assert rows[:100] != rows[100:200]
    states = [
        json.loads((tmp_path / f"checkpoint-{step}" / "sampler_state.json").read_text())
        for step in range(1, 20)
    ]
    end = [state["finished"] for state in states].index(True) + 1
    for step in (2, end - 1, end, end + 2):
        resumed = on_ranks(
            2,
            m.train,
            tmp_path / "new",
            data,
            options,
            str(tmp_path / f"checkpoint-{step}"),
            None,
            DROPOUT,
        )
        assert (resumed[0]["weights"] == whole[0]["weights"]).all()


def test_an_endless_stream_trains_to_max_steps(tmp_path):
    run = m.train(tmp_path, Plain(None), {"max_steps": 12, "sort_window": 40})
    assert (run["step"], len(set(m.rows_of(run)))) == (12, 96)


def _one_step(folder):
    data = source(9, 3)
    args = m.arguments(
        folder, max_tokens_per_batch=1000, gradient_accumulation_steps=2, **m.ONE_SGD_STEP
    )
    trainer, oracle = SortishTrainer(m.gpt2(), args, m.collate, data), m.gpt2()
    trainer.train()
    oracle(**m.collate(list(data.remove_columns("row")))).loss.backward()
    torch.optim.SGD(oracle.parameters(), 1.0).step()
    return np.abs(m.weights_of(trainer.model) - m.weights_of(oracle)).max()


def test_a_streams_step_equals_one_big_batch(tmp_path):
    assert max(on_ranks(3, _one_step, tmp_path)) < 1e-5


@pytest.mark.parametrize(
    "options", [{"batching_strategy": "balanced"}, {"row_repeats": 2}, {"weight_column": "row"}]
)
def test_what_needs_a_table_is_refused(options, tmp_path):
    with pytest.raises(ValueError, match="table"):
        m.train(tmp_path, source(20), {"max_steps": 1, **options})


class Shuffling(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(row_at, torch.randperm(300).tolist())


def _seeded_by_rank(*args):
    torch.manual_seed(int(os.environ["RANK"]))
    return _passes(Shuffling(), 0, *args)


@pytest.mark.filterwarnings("ignore:Replaying")
def test_a_source_that_shuffles_with_the_global_generator_splits_and_resumes():
    first = on_ranks(2, _seeded_by_rank, None, 16)
    rest = on_ranks(2, _seeded_by_rank, first[0][1])
    assert sorted(flat(flat(seen for seen, _, _ in first + rest))) == list(range(300))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pinned_batches_arrive_on_the_device():
    options = {"max_tokens": 200, "collate_fn": m.collate, "pin_memory": True, "num_workers": 2}
    batches = list(prepare_loader(Accelerator(), source(300, 3), **options))
    assert all(batch["row"].is_cuda for batch in batches)
    assert sorted(flat(batch["row"].tolist() for batch in batches)) == list(range(300))


def test_a_map_sees_the_indices_that_it_would_without_us():
    data = in_arrow(64, 4).map(lambda row, index: {"index": index}, with_indices=True)
    streams = [TokenBudgetStream(data, 200, num_replicas=2, rank=rank) for rank in range(2)]
    pairs = [(row["row"], row["index"]) for stream in streams for row in flat(stream)]
    assert sorted(pairs) == [(row, row) for row in range(64)]
