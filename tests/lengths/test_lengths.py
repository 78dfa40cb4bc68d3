import logging
import subprocess
import sys

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from datasets import Dataset, DatasetDict, Features, concatenate_datasets
from torch.utils.data import ConcatDataset, Subset

from hf_samplers import TokenBudgetBatchSampler, read_lengths
from hf_samplers.lengths.sources import is_quick_to_measure, real_lengths

LENGTHS = [3, 9, 1, 7, 5, 2, 8]
DATA = Dataset.from_dict(
    {"input_ids": [[1] * n for n in LENGTHS], "text": ["abcd" * n for n in LENGTHS]}
)


class Counting(torch.utils.data.Dataset):
    fetched = 0

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, row):
        self.fetched += 1
        return {"input_ids": torch.ones(LENGTHS[row], dtype=torch.long)}


VIEWS = {
    "plain": lambda d: d,
    "shuffle": lambda d: d.shuffle(seed=1),
    "select": lambda d: d.select([5, 0, 0, 3]),
    "slice": lambda d: d.select(range(2, 5)),
    "filter": lambda d: d.filter(lambda row: len(row["input_ids"]) > 2),
    "split": lambda d: d.train_test_split(3, seed=0)["test"],
    "many chunks": lambda d: concatenate_datasets([d.shuffle(seed=n) for n in range(20)]),
    "length column": lambda d: d.add_column("length", LENGTHS).shuffle(seed=2),
    "torch format": lambda d: d.shuffle(seed=1).with_format("torch"),
    "large lists": lambda d: d.cast_column(
        "input_ids", datasets.LargeList(datasets.Value("int32"))
    ),
    "truncating transform": lambda d: d.with_transform(
        lambda b: {"input_ids": [x[:6] for x in b["input_ids"]]}
    ),
    "tokenising transform": lambda d: d.select_columns("text").with_transform(
        lambda b: {"input_ids": [[1] * len(x) for x in b["text"]]}
    ),
    "Subset": lambda d: Subset(d.shuffle(seed=1), [4, 2, 6]),
    "ConcatDataset": lambda d: ConcatDataset([d, Subset(d, [1, 0])]),
    "mixed ConcatDataset": lambda d: ConcatDataset([d, Counting()]),
    "list of dicts": list,
}


@pytest.mark.parametrize("view", VIEWS)
def test_lengths_are_those_of_the_rows_that_come_out(view):
    data = VIEWS[view](DATA)
    assert read_lengths(data).tolist() == [len(data[row]["input_ids"]) for row in range(len(data))]


@pytest.mark.parametrize(
    "source", [np.array, torch.tensor, tuple, pa.array, lambda x: Dataset.from_dict({"n": x})["n"]]
)
def test_lengths_may_be_given_as_they_are(source):
    assert read_lengths(source(LENGTHS)).tolist() == LENGTHS


@pytest.mark.parametrize("as_table", [True, False])
@pytest.mark.parametrize(
    ("column", "shape", "factor"),
    [
        ("input_ids", lambda n: (1, n), 1),
        ("input_ids", lambda n: (4, n), 4),
        ("input_features", lambda n: (80, n), 1),
        ("input_features", lambda n: (n, 80), 1),
        ("input_features", lambda n: (1, 80, n), 1),
        ("input_values", lambda n: (n,), 1),
    ],
)
def test_the_length_is_found_in_nested_rows(column, shape, factor, as_table):
    rows = [
        {column: np.zeros(shape(n), int if column == "input_ids" else float).tolist()}
        for n in LENGTHS
    ]
    assert read_lengths(Dataset.from_list(rows) if as_table else rows).tolist() == [
        n * factor for n in LENGTHS
    ]


def test_typed_arrays_and_fixed_size_lists():
    features = Features(
        {
            "frames": datasets.Array2D((None, 4), "float32"),
            "fixed": datasets.List(datasets.Value("int8"), length=3),
        }
    )
    data = Dataset.from_dict(
        {"frames": [np.zeros((n, 4)) for n in LENGTHS], "fixed": [[0] * 3] * 7}, features
    )
    assert read_lengths(data, ["frames", "fixed"]).tolist() == [[n, 3] for n in LENGTHS]


def test_durations_are_read_without_decoding_audio():
    table = pa.table(
        {"audio": [{"bytes": b"not audio", "path": "a.wav"}] * 2, "duration": [1.5, 0.25]}
    )
    data = Dataset(
        table,
        info=datasets.DatasetInfo(
            features=Features({"audio": datasets.Audio(), "duration": datasets.Value("float64")})
        ),
    )
    assert read_lengths(data).tolist() == [1.5, 0.25]
    with pytest.raises(TypeError, match="'audio'.*durations"):
        read_lengths(data, "audio")


def test_rows_are_measured_once_with_a_hint_or_not_at_all(caplog):
    data = Counting()
    with caplog.at_level(logging.INFO, "hf_samplers"):
        lengths = read_lengths(data)
    assert "'length' column" in caplog.text
    list(TokenBudgetBatchSampler(lengths, 20))
    assert data.fetched == len(LENGTHS)


def test_a_length_column_spares_the_transform_all_but_a_few_rows():
    def note(batch):
        fetched.append(batch)
        return batch

    fetched, data = [], concatenate_datasets([DATA.add_column("length", LENGTHS)] * 50)
    assert read_lengths(data.with_transform(note), "length").tolist() == LENGTHS * 50
    assert not fetched
    assert read_lengths(data.with_transform(note)).tolist() == LENGTHS * 50
    assert len(fetched) == 16


def test_a_function_gives_the_length():
    assert read_lengths(DATA, lambda row: len(row["text"]) // 4).tolist() == LENGTHS


def test_a_null_counts_only_while_its_row_is_there():
    data = Dataset.from_dict({"input_ids": [[1], None, [], [1, 2]]})
    with pytest.raises(ValueError, match="Row 1 has length null"):
        read_lengths(data)
    assert read_lengths(data.select([3, 2, 0])).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("source", "columns", "message"),
    [
        (DATA, "size", r"'size'.*\['input_ids', 'text'\]"),
        (DATA.select_columns("text"), None, r"\['text'\].*Tokenise"),
        (DATA, "text", "'text' holds values of type (large_)?string"),
        (DATA.add_column("length", list(map(str, LENGTHS))), None, "'length' holds"),
        (DatasetDict(train=DATA), None, r"DatasetDict.*\['train'\]"),
        (DATA.to_iterable_dataset(), None, "TokenBudgetStream"),
        (DATA.select([]), None, "empty"),
        ([{"x": [[0.0] * n] * n} for n in LENGTHS], "x", "vary along 2 axes"),
    ],
)
def test_a_source_that_gives_no_lengths_says_why(source, columns, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_lengths(source, columns)


def test_a_column_of_characters_and_padded_rows_are_pointed_out():
    with pytest.warns(UserWarning, match="length=36 but 9 input_ids.*characters"):
        read_lengths(DATA.add_column("length", [4 * n for n in LENGTHS]))
    with pytest.warns(UserWarning, match="grouping can't help.*padding=False"):
        read_lengths(Dataset.from_dict({"input_ids": [[1, 0, 0], [1, 1, 0]]}))


@pytest.mark.parametrize("view", ["plain", "shuffle", "select", "slice", "many chunks"])
@pytest.mark.parametrize(
    "mask",
    [
        lambda n: [1] * n + [0] * (9 - n),
        lambda n: [False] * (9 - n) + [True] * n,
        lambda n: [[1] * (n - 1), [], [2, 0]],
    ],
)
def test_real_lengths_count_the_mask(view, mask):
    data = VIEWS[view](DATA.add_column("attention_mask", list(map(mask, LENGTHS))))
    assert real_lengths(data).tolist() == list(map(len, data["input_ids"]))


def test_only_an_untransformed_table_has_a_stored_mask_and_is_quick():
    masked = Dataset.from_dict({"attention_mask": [[], [1, 0], []]})
    assert real_lengths(masked).tolist() == [0, 1, 0]
    assert [real_lengths(x) for x in (DATA, Counting(), masked.with_transform(dict))] == [None] * 3
    slow = [name for name, view in VIEWS.items() if not is_quick_to_measure(view(DATA))]
    assert slow == [*(name for name in VIEWS if "transform" in name), *list(VIEWS)[-2:]]


def test_the_samplers_import_neither_transformers_nor_accelerate():
    code = (
        "import sys, hf_samplers as h; list(h.TokenBudgetBatchSampler([1, 2], 4)); "
        "h.TokenBudgetStream, h.get_data_loader, h.funasr_dataloader_kwargs; "
        "print({'transformers', 'accelerate', 'datasets'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
        == "set()\n"
    )
