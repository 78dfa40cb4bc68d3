"""Rows made on access: the cache, the workers, the seeds, and a length column's unit."""

import importlib
import multiprocessing
import os
import random
import sys
import threading

import datasets
import numpy as np
import pytest
import torch
from datasets import Dataset

from hf_samplers import TokenBudgetStream, read_lengths
from hf_samplers.lengths import fetching
from hf_samplers.lengths.cache import fingerprint

from ..helpers import models as m

WORDS = m.uneven(100, 1, 30)
TEXTS = Dataset.from_dict({"text": ["w3 " * n for n in WORDS]})

pytestmark = pytest.mark.filterwarnings("ignore:Every row has length")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "hf_samplers"


@pytest.fixture
def cores(monkeypatch):
    """Makes these small data sets worth the given number of processes."""
    monkeypatch.setattr(fetching, "_ROWS_PER_WORKER", 10)
    monkeypatch.setattr(fetching, "_CHUNK_ROWS", 7)
    return lambda count: monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(count))


class Log:
    """Which processes fetched rows. It is on disk, where no fingerprint sees it."""

    def __init__(self, folder):
        self.path = folder / "fetched"

    def note(self):
        with open(self.path, "a") as file:
            print(os.getpid(), file=file)

    def take(self):
        ids = self.path.read_text().split()
        self.path.unlink()
        return list(map(int, ids))


class Rows(torch.utils.data.Dataset):
    def __init__(self, length, log=None):
        self.length, self.log = length, log

    def __len__(self):
        return len(WORDS)

    def __getitem__(self, row):
        if self.log:
            self.log.note()
        return {"input_ids": [1] * int(self.length(row))}


def made_on_access(kind, log):
    def tokenise(batch):
        log.note()
        return tokenizer(batch["text"], truncation=True, max_length=99)

    def function(row):
        log.note()
        return len(row["text"]) // 3

    tokenizer = m.tokenizer()
    return {
        "torch": (Rows(torch.tensor(WORDS).__getitem__, log), None),
        "transform": (TEXTS.with_transform(tokenise), None),
        "function": (TEXTS, function),
    }[kind]


@pytest.mark.parametrize("kind", ["torch", "transform", "function"])
def test_a_second_run_only_spot_checks(kind, tmp_path):
    log = Log(tmp_path)
    for fetched in (100, 16):
        assert read_lengths(*made_on_access(kind, log)).tolist() == WORDS
        assert log.take() == [os.getpid()] * fetched


def test_one_rank_measures_while_the_others_wait(tmp_path):
    def rank():
        assert read_lengths(Rows(WORDS.__getitem__, log)).tolist() == WORDS

    log = Log(tmp_path)
    ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(3)]
    for method in ("start", "join"):
        for process in ranks:
            getattr(process, method)()
    assert [process.exitcode for process in ranks] == [0] * 3
    assert len(log.take()) == 100 + 2 * 16


USERS_MODULE = """
import dataclasses, functools, torch, edited_settings

EXTRA, STOP = {constant}, {{"a", "b", "c"}}

@functools.cache
def helper():
    return {helper}

@dataclasses.dataclass
class Base(torch.utils.data.Dataset):
    values: list
    attribute = {attribute}

    @property
    def own(self):
        return {property}

    @staticmethod
    def static(default={default}):
        return default

class Rows(Base):
    def __len__(self):
        return 100

    @torch.no_grad()
    def __getitem__(self, row):
        extra = sum(EXTRA for _ in STOP) + helper() + self.attribute + self.own + self.static()
        extra += edited_settings.EXTRA + self.values[0] + self.values[1]() + {code}
        return dict(length=1 + extra * (row == 1))

def build(closed={closure}):
    return Rows([{data}, lambda: closed])
"""
EDITS = [
    "constant",
    "helper",
    "attribute",
    "property",
    "default",
    "code",
    "closure",
    "data",
    "settings",
]


@pytest.mark.parametrize("edit", [*EDITS, None])
def test_an_edit_that_no_spot_check_sees_is_in_the_fingerprint(edit, cache, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for edited in (None, edit):
        values = {name: int(name == edited) for name in EDITS}
        (tmp_path / "edited_rows.py").write_text(USERS_MODULE.format(**values))
        (tmp_path / "edited_settings.py").write_text(f"EXTRA = {values['settings']}")
        importlib.invalidate_caches()
        data = importlib.import_module("edited_rows").build()
        assert read_lengths(data)[1] == data[1]["length"]
        del sys.modules["edited_rows"], sys.modules["edited_settings"]
    assert len(list(cache.glob("*.npz"))) == (2 if edit else 1)


def test_the_rows_their_order_and_the_columns_are_in_the_fingerprint():
    def split(batch):
        ids = [text.split() for text in batch["text"]]
        return {"input_ids": ids, "labels": [["a", *own] for own in ids]}

    swapped = [0, 2, 1, *range(3, 100)]
    other = Dataset.from_dict(TEXTS[swapped])
    for table in (TEXTS, TEXTS.select(swapped), other):
        for column in ("input_ids", "labels"):
            data = table.with_transform(split)
            assert read_lengths(data, column).tolist() == [len(row[column]) for row in data]


def test_a_mapped_file_is_known_by_its_name_its_time_and_the_part_in_use(tmp_path):
    path = tmp_path / "lengths.npy"
    np.save(path, np.ones(200, int))
    mapped = np.load(path, mmap_mode="r")
    keys = [fingerprint(part) for part in (mapped[:100], mapped[:100], mapped[100:], mapped[::2])]
    os.utime(path, ns=(0, 0))
    assert keys[0] == keys[1]
    assert len({None, *keys, fingerprint(mapped[:100])}) == 5
    assert fingerprint(np.load(path, mmap_mode="c")) is None


def test_the_fingerprint_sees_into_long_lists_and_not_the_order_of_a_set():
    rows = [{"input_ids": [1] * 20} for _ in range(20)]
    assert fingerprint(rows) != fingerprint([*rows[1:], {"input_ids": [1] * 21}])
    assert fingerprint([*rows, lambda: 1]) != fingerprint([*rows, lambda: 2])
    assert list({0, 8}) != list({8, 0})
    assert fingerprint([{0, 8}]) == fingerprint([{8, 0}]) is not None


def test_a_tokenizer_is_known_by_its_vocabulary_and_settings_and_not_by_its_last_call():
    tokenizer = m.tokenizer()
    before = fingerprint(tokenizer)
    tokenizer("w3 w4", truncation=True, max_length=1)
    assert fingerprint(tokenizer) == before
    tokenizer.add_tokens(["new"])
    larger = fingerprint(tokenizer)
    tokenizer.model_max_length = 5
    assert len({None, before, larger, fingerprint(tokenizer)}) == 4


def test_files_that_changed_and_a_damaged_cache_are_measured_again(cache, tmp_path):
    data = Rows(lambda row: (tmp_path / "n").read_text())
    for n in (3, 5):
        (tmp_path / "n").write_text(str(n))
        assert read_lengths(data).tolist() == [n] * 100
    (file,) = cache.glob("*.npz")
    file.write_bytes(file.read_bytes()[:200])
    assert read_lengths(data).tolist() == [5] * 100


@pytest.mark.parametrize("reason", ["no fingerprint", "caching is off", "no folder"])
def test_what_cant_be_cached_is_measured_each_time(reason, cache, tmp_path, request):
    data = Rows(WORDS.__getitem__, Log(tmp_path))
    if reason == "no fingerprint":
        data.lock = threading.Lock()
    elif reason == "caching is off":
        datasets.disable_caching()
        request.addfinalizer(datasets.enable_caching)
    else:
        cache.parent.write_text("a file is in the way")
    assert read_lengths(data).tolist() == read_lengths(data).tolist() == WORDS
    assert len(data.log.take()) == 200


def draw(row):
    return random.randint(1, 9) + np.random.randint(9) + torch.randint(9, ())


@pytest.mark.parametrize("own_generator", [False, True])
def test_random_rows_give_one_result_on_any_workers(own_generator, cores, cache, tmp_path):
    results, log = [], Log(tmp_path)
    for count in (1, 2, 3):
        cores(count)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(count)
        rng = random.Random(0)
        data = Rows((lambda row, rng=rng: rng.randint(1, 9)) if own_generator else draw, log)
        results.append(read_lengths(data).tolist())
        assert random.random() == random.Random(count).random()
        assert np.random.rand() == np.random.RandomState(count).rand()
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(count))
        if count > 1 and not own_generator:
            assert len(set(log.take()) - {os.getpid()}) == count + 1  # one made the spot check
        next(cache.glob("*.npz")).unlink()
    assert results[0] == results[1] == results[2]
    assert len(set(results[0])) > 5


def test_an_error_in_a_worker_arrives_as_it_is(cores):
    cores(2)
    with pytest.raises(UnicodeDecodeError):
        read_lengths(Rows(lambda row: b"\xff".decode() if row == 50 else 1))


def with_length(kind, lengths, tokens=lambda n: n):
    def transform(batch):
        return {"input_ids": [[1] * tokens(n) for n in batch["n"]]}

    table = Dataset.from_dict({"n": WORDS, "length": lengths})
    if kind == "transform":
        return table.with_transform(transform)
    if kind == "torch":
        table = table.with_transform(transform, columns=["n"], output_all_columns=True)
        return type("Own", (torch.utils.data.Subset,), {})(table, range(len(table)))
    table = table.map(transform, batched=True)
    return table if kind == "stored" else list(table)


KINDS = ["stored", "transform", "torch", "list"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unit", [lambda n: 5 * n, lambda n: n - 1])
def test_a_length_in_another_unit_gives_way_unless_it_is_named(kind, unit):
    data = with_length(kind, list(map(unit, WORDS)))
    with pytest.warns(UserWarning, match="'length' doesn't count tokens.*input_ids are counted"):
        assert read_lengths(data).tolist() == WORDS
    assert read_lengths(data, "length").tolist() == list(map(unit, WORDS))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_a_modest_upper_bound_keeps_its_meaning(kind):
    bounds = [n + 4 for n in WORDS]
    assert read_lengths(with_length(kind, bounds)).tolist() == bounds


@pytest.mark.parametrize("kind", ["transform", "torch"])
def test_random_crops_keep_their_bound_and_refuse_another_unit(kind):
    def crop(n):
        return random.randint(1, n)

    bounds = [n + 3 for n in WORDS]  # over twice the mean crop
    assert read_lengths(with_length(kind, bounds, crop)).tolist() == bounds
    with pytest.raises(ValueError, match="'length' doesn't count tokens.*random"):
        read_lengths(with_length(kind, [5 * n for n in WORDS], crop))


def test_a_stream_warns_of_a_length_in_another_unit():
    stream = with_length("stored", [5 * n for n in WORDS]).to_iterable_dataset()
    with pytest.warns(UserWarning, match="stream's column 'length' doesn't count tokens"):
        list(TokenBudgetStream(stream, 200))
