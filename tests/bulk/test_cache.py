"""Stopping and continuing in one process, and what a cache is refused for."""

import json
import shutil

import pytest
import torch
from datasets import Array2D, Dataset, Features, List, Value, concatenate_datasets, load_from_disk

from hf_samplers import map_in_batches
from hf_samplers.bulk.cache import PARTS

from ..helpers.bulk_rows import KINDS, padder, with_vector
from ..helpers.jobs import Noting, expected, sums, table


def stop(data, folder, function=sums, limit=20, **options):
    function = Noting(function, limit)
    with pytest.raises(KeyboardInterrupt):
        map_in_batches(data, function, cache_dir=folder, **{"max_tokens": 100, **options})
    return function.rows


def finish(data, folder, **options):
    function = Noting()
    result = map_in_batches(data, function, max_tokens=150, cache_dir=folder, **options)
    assert result.to_dict() == expected(data)
    return function.rows


def test_an_interrupt_loses_nothing_and_a_finished_cache_runs_nothing(tmp_path):
    (tmp_path / "mapped-mine.arrow").write_text("mine")
    rows = stop(table(), tmp_path, save_rows=8) + finish(table(), tmp_path, save_rows=3)
    assert sorted(rows) == list(range(60))
    assert finish(table(), tmp_path) == []
    files = {path.name for path in tmp_path.iterdir()} - {"mapped.lock"}
    assert files == {"mapped.arrow", "mapped.json", "mapped-mine.arrow"}


def test_the_wrong_number_of_rows_loses_nothing(tmp_path):
    good = Noting()

    def function(batch):
        return good(batch) if len(good.rows) < 20 else {"sum": batch["row"][1:]}

    with pytest.raises(ValueError, match=r"'sum' has \d+ entries for a batch of \d+ rows"):
        map_in_batches(table(), function, max_tokens=100, cache_dir=tmp_path)
    assert sorted(good.rows + finish(table(), tmp_path)) == list(range(60))


@pytest.mark.parametrize("kind", KINDS)
def test_other_data_is_refused(kind, tmp_path):
    def data(edit):
        rows = table(lengths=[5] * 300).to_list()
        edit(rows)
        return KINDS[kind](Dataset.from_list(rows))

    def swap(rows):
        rows[101], rows[102] = rows[102], rows[101]

    done = stop(data(len), tmp_path)
    for edit in (swap, list.pop, lambda rows: rows[287].update(input_ids=[3] * 5)):
        with pytest.raises(ValueError, match="other data.*Pass another cache_dir"):
            finish(data(edit), tmp_path)
    assert len(done + finish(data(len), tmp_path)) == len(data(len))


def test_the_same_rows_are_accepted_however_they_are_stored(tmp_path):
    extra = {
        "note": [None if n % 7 else "é" * n for n in range(300)],
        "flag": [None if n % 5 == 0 else n % 3 == 0 for n in range(300)],
        "grid": [[[n, 1]] for n in range(300)],
    }
    kinds = {"note": Value("string"), "flag": Value("bool"), "grid": Array2D((1, 2), "int16")}
    features = Features(input_ids=List(Value("int64")), row=Value("int64"), **kinds)
    data = Dataset.from_dict(table(300).to_dict() | extra, features).shuffle(seed=0)
    finish(data, tmp_path / "cache")
    data.save_to_disk(tmp_path / "saved", num_shards=3)
    flat = data.flatten_indices(writer_batch_size=37)
    pieces = concatenate_datasets([flat.select(range(3)), flat.select(range(3, 300))])
    for same in (flat, pieces, load_from_disk(tmp_path / "saved"), data.with_format("numpy")):
        assert finish(same, tmp_path / "cache") == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (sums, "earlier rows have .*'vector'"),
        (with_vector(5), "has 5 values per row, but earlier rows have 4"),
        (lambda b: {**sums(b), "vector": torch.ones(len(b["row"]), 4, 2)}, "has the type"),
        (lambda b: {**with_vector(4)(b), "doubled": b["input_ids"][:, :1]}, "one per token"),
    ],
)
def test_other_outputs_are_refused(function, message, tmp_path):
    done, again = stop(table(), tmp_path, with_vector(4)), Noting(with_vector(4))
    with pytest.raises(ValueError, match=message):
        map_in_batches(table(), function, max_tokens=100, cache_dir=tmp_path)
    map_in_batches(table(), again, max_tokens=100, cache_dir=tmp_path)
    assert sorted(done + again.rows) == list(range(60))


def test_what_is_per_token_holds_across_a_resume(tmp_path):
    # Each run sees one width only, and the second's is the vector's size.
    data = table(lengths=[12, 11, 8, 7, 6])
    stop(data, tmp_path / "a", with_vector(8), limit=2, max_tokens=24)
    result = map_in_batches(data, with_vector(8), max_tokens=24, cache_dir=tmp_path / "a")
    assert result.to_dict() == {**expected(data), "vector": [[1] * 8] * 5}
    collator = padder(padding="max_length", max_length=40)
    stop(table(), tmp_path / "b", collate_fn=collator, per_token=["doubled"])
    assert finish(table(), tmp_path / "b", collate_fn=collator)


def test_a_cut_part_runs_again_and_a_doubled_one_counts_once(tmp_path):
    done = stop(table(), tmp_path, save_rows=5)
    cut, doubled, *_ = tmp_path.glob(PARTS)
    lost = json.loads(cut.with_suffix(".json").read_text())["rows"]
    cut.write_bytes(cut.read_bytes()[:-9])
    for suffix in (".arrow", ".json"):
        shutil.copy(doubled.with_suffix(suffix), tmp_path / f"mapped-{'0' * 32}{suffix}")
    assert 0 < len(lost) < 10
    assert set(done) & set(finish(table(), tmp_path)) == set(lost)


def test_results_of_unknown_data_are_refused_but_an_empty_cache_is_not(tmp_path):
    stop(table(seed=1), tmp_path, limit=0)
    finish(table(), tmp_path)
    (tmp_path / "mapped.json").unlink()
    with pytest.raises(ValueError, match="is missing or damaged"):
        finish(table(), tmp_path)


def test_rows_that_have_no_digest_are_told_by_their_lengths(tmp_path):
    def rows(data):
        return [{**row, "handle": lambda: None} for row in data]

    with pytest.warns(UserWarning, match="only by their lengths"):
        finish(rows(table()), tmp_path)
        with pytest.raises(ValueError, match="other data"):
            finish(rows(table().shuffle(seed=0)), tmp_path)
