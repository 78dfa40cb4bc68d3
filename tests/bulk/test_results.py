"""What comes back, for the data, collators and outputs that people have."""

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers as tf
from datasets import Dataset, DatasetDict, concatenate_datasets, load_from_disk
from torch.nn.utils.rnn import pad_sequence

from hf_samplers import map_in_batches
from hf_samplers.bulk import order

from ..helpers import models
from ..helpers.bulk_rows import KINDS, padder, with_vector
from ..helpers.jobs import Noting, expected, sums, table


def test_a_model_gives_what_it_gives_for_each_row_alone(tmp_path):
    model = models.bert(tf.BertModel).eval()
    data = table(30).add_column("text", [f"row {n}" for n in range(30)]).shuffle(seed=0)

    def encode(batch):
        output = model(batch["input_ids"], batch["attention_mask"])
        return {"pooled": output.pooler_output, "states": output.last_hidden_state}

    result = map_in_batches(data, encode, max_tokens=128, collate_fn=padder(), cache_dir=tmp_path)
    for row, found in zip(data, result, strict=True):
        alone = model(torch.tensor([row["input_ids"]]))
        torch.testing.assert_close(torch.tensor(found["pooled"]), alone.pooler_output[0])
        torch.testing.assert_close(torch.tensor(found["states"]), alone.last_hidden_state[0])
    assert result.cache_files == [{"filename": str(tmp_path / "mapped.arrow")}]
    arrays = result.with_format("numpy")
    assert (arrays[:]["pooled"].shape, arrays[:]["pooled"].dtype) == ((30, 16), np.float32)
    assert arrays[0]["states"].shape == (len(data[0]["input_ids"]), 16)
    both = concatenate_datasets([data, result.add_column("n", range(30))], axis=1)
    both.save_to_disk(tmp_path / "saved")
    assert load_from_disk(tmp_path / "saved")[7] == {**data[7], **result[7], "n": 7}


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_runs_once_within_the_budget(kind):
    data, function = KINDS[kind](table()), Noting()
    assert map_in_batches(data, function, max_tokens=100).to_dict() == expected(data)
    assert sorted(function.rows) == sorted(int(data[n]["row"]) for n in range(len(data)))
    assert max(function.costs) <= 100


@pytest.mark.parametrize("options", [{"pad_to_multiple_of": 16}, {"padding": "max_length"}])
def test_the_budget_holds_under_a_collator_that_pads_more(options):
    data, function, collator = table(), Noting(), padder(max_length=50, **options)
    result = map_in_batches(
        data, function, max_tokens=120, collate_fn=collator, per_token=["doubled"]
    )
    assert result.to_dict() == expected(data)
    assert max(function.costs) <= 120


def test_workers_and_a_limit_on_rows():
    data = table()
    result = map_in_batches(
        data,
        lambda batch: {**sums(batch), "size": [len(batch["row"])] * len(batch["row"])},
        max_tokens=1000,
        max_batch_size=7,
        num_workers=1,
    ).to_dict()
    assert max(result.pop("size")) == 7
    assert result == expected(data)


def test_batches_go_to_the_device():
    def where(batch):
        return {"device": [batch["input_ids"].device.type] * len(batch["row"])}

    assert set(map_in_batches(table(), where, max_tokens=99, device="meta")["device"]) == {"meta"}


def test_a_collator_loses_only_the_columns_that_it_fails_on():
    data = table().map(lambda row: {"text": "ab", "words": [None, *row["input_ids"][1:]]})
    pad = padder()

    def keys(batch):
        return {"keys": [sorted(batch)] * len(batch["input_ids"])}

    def seen(data, collator):
        return map_in_batches(data, keys, max_tokens=400, collate_fn=collator)[0]["keys"]

    def reads_text(rows):
        return {"text": [row.pop("text") for row in rows], "input_ids": torch.ones(len(rows), 1)}

    assert seen(data, lambda rows: pad(rows)) == ["attention_mask", "input_ids", "row"]
    tagged = data.add_column("tags", list(data["input_ids"]))
    assert seen(tagged, pad) == ["attention_mask", "input_ids"]
    assert seen(data.to_list(), reads_text) == ["input_ids", "text"]


def test_a_collators_own_error_is_not_hidden_by_dropping_text():
    def collate(rows):
        if any(row.get("text") == "bad" for row in rows):
            raise LookupError("bad text")
        return padder()([{"input_ids": row["input_ids"]} for row in rows])

    data = table(lengths=[9, 9, 3]).add_column("text", ["good", "good", "bad"])
    with pytest.raises(LookupError, match="bad text"):
        map_in_batches(data, sums, max_tokens=9, collate_fn=collate)


def test_raw_text_with_a_collator_that_tokenises():
    tokenizer, ids = models.tokenizer(), table()["input_ids"]
    texts = Dataset.from_dict({"text": [" ".join(f"w{n}" for n in own) for own in ids]})
    result = map_in_batches(
        texts,
        sums,
        max_tokens=100,
        length_columns=lambda row: len(row["text"].split()),
        collate_fn=lambda rows: tokenizer(
            [row["text"] for row in rows], padding=True, return_tensors="pt"
        ),
    )
    assert result.to_dict() == expected(table())


def test_a_length_function_keeps_raw_text_but_not_beside_tokens():
    rows = [{"text": "a" * n} for n in (3, 0, 0, 9, 1)]

    def run(data, function):
        options = {"max_tokens": 9, "max_batch_size": 2}
        return map_in_batches(data, function, length_columns=lambda r: len(r["text"]), **options)

    for data in (rows, Dataset.from_list(rows)):
        assert run(data, dict).to_list() == rows
    tokenised = [{**row, "input_ids": [3]} for row in rows]
    result = run(tokenised, lambda batch: {"has_text": ["text" in batch] * len(batch["input_ids"])})
    assert not any(result["has_text"])


def test_the_default_collator_takes_a_type_that_holds_every_row():
    weights = [[1, 0, 1], [0.5, 0.75], []]
    data = [{"input_ids": [3] * len(own), "weights": own} for own in weights]

    def function(batch):
        assert batch["input_ids"].dtype == torch.long
        return {"total": batch["weights"].sum(1).float()}

    assert map_in_batches(data, function, max_tokens=99)["total"] == [2, 1.25, 0]


def test_generation_with_left_padding_equals_one_row_at_a_time():
    model, data = models.llama(initializer_range=0.5).eval(), table(16).remove_columns("row")
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
    alone = [
        model.generate(torch.tensor([ids]), **options)[0, -4:].tolist() for ids in data["input_ids"]
    ]

    def complete(batch):
        return {"new": model.generate(**batch, **options)[:, -4:]}

    assert map_in_batches(data, complete, max_tokens=200, collate_fn=padder("left"))["new"] == alone


def test_an_encoder_decoder_generates_from_the_default_collator():
    model, data = models.t5().eval(), table(16).remove_columns("row")

    def complete(batch):
        return {"new": model.generate(**batch, max_new_tokens=3, min_new_tokens=3)}

    alone = map_in_batches(data, complete, max_tokens=200, max_batch_size=1, per_token=[])
    assert map_in_batches(data, complete, max_tokens=200, per_token=[])["new"] == alone["new"]


def test_kinds_of_output():
    def function(batch):
        rows = batch["row"]
        return {
            "bf16": rows[:, None].expand(-1, 2).bfloat16(),
            "half": rows.half(),
            "array": np.arange(6).reshape(2, 3) + rows.numpy()[:, None, None],
            "odd": rows % 2 == 1,
            "text": [f"row {row}" for row in rows.tolist()],
            "rare": ["x" if row == 11 else None for row in rows.tolist()],
            "ragged": [torch.ones(row % 3, 2) for row in rows.tolist()],
            "row": rows,
        }

    assert map_in_batches(table(), function, max_tokens=64).to_list() == [
        {
            "bf16": [row, row],
            "half": row,
            "array": [[row, row + 1, row + 2], [row + 3, row + 4, row + 5]],
            "odd": row % 2 == 1,
            "text": f"row {row}",
            "rare": "x" if row == 11 else None,
            "ragged": [[1, 1]] * (row % 3),
            "row": row,
        }
        for row in range(60)
    ]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("masked", [True, False])
def test_outputs_per_token_lose_their_padding(side, masked):
    data = table(lengths=[0, 0, 1, *models.uneven(30)])

    def bare(rows):
        ids = [torch.tensor(row["input_ids"], dtype=torch.long) for row in rows]
        return {"ids": pad_sequence(ids, True, padding_side=side)}

    def function(batch):
        ids = batch["input_ids" if masked else "ids"]
        return {"doubled": 2 * ids, "listed": ids.tolist(), "steps": ids.diff()}

    result = map_in_batches(
        data, function, max_tokens=90, max_batch_size=2, collate_fn=padder(side) if masked else bare
    )
    assert result["doubled"] == expected(data)["doubled"]
    assert result["listed"] == list(data["input_ids"])
    assert result["steps"] == [np.diff(ids).tolist() for ids in data["input_ids"]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lengths", [[8, 5, 7], [8, 7, 2, 8, 3, 6], [12, 11, 8, 7, 6], [8, 8, 8]])
def test_a_vector_as_long_as_a_batch_is_wide_stays_whole(lengths):
    data = table(lengths=lengths)
    result = map_in_batches(data, with_vector(8), max_tokens=24)
    assert result.to_dict() == {**expected(data), "vector": [[1] * 8] * len(data)}


def test_with_one_width_nothing_is_cut_until_the_user_says_so(tmp_path):
    data, collator = table(), padder(padding="max_length", max_length=40)
    options = {"max_tokens": 200, "collate_fn": collator, "cache_dir": tmp_path}
    with pytest.warns(UserWarning, match=r"one width, so \['doubled', 'vector'\]"):
        result = map_in_batches(data, with_vector(40), **options)
    assert {len(own) for name in ("doubled", "vector") for own in result[name]} == {40}
    result = map_in_batches(data, None, per_token=["doubled"], **options)
    assert result.to_dict() == {**expected(data), "vector": [[1] * 40] * len(data)}
    with pytest.raises(ValueError, match=r"made with per_token=\['doubled'\]"):
        map_in_batches(data, None, per_token=[], **options)


def test_an_output_per_label_follows_the_labels(tmp_path):
    ids, labels = models.tokens([9, 7, 5, 4]), models.tokens([6, 9, 2, 5], seed=1)
    data = Dataset.from_dict({"input_ids": ids, "labels": labels})
    collator = tf.DataCollatorForSeq2Seq(models.tokenizer())

    def run(**options):
        return map_in_batches(
            data, lambda b: {"x": b["labels"]}, max_tokens=18, collate_fn=collator, **options
        )["x"]

    assert run(max_batch_size=1) == labels
    # In pairs, inputs and labels have the same widths.
    with pytest.raises(ValueError, match="whose padding differs"):
        run(max_batch_size=2, cache_dir=tmp_path)
    assert run(per_token={"x": "labels"}, cache_dir=tmp_path) == labels


def test_order_is_restored_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(order, "_BLOCK_BYTES", 2**16)
    monkeypatch.setattr(order, "_MOST_FILES", 4)
    held, sort = [], order._sorted
    monkeypatch.setattr(
        order, "_sorted", lambda own: held.append(pa.total_allocated_bytes()) or sort(own)
    )
    data = table(2000)
    before = pa.total_allocated_bytes()
    result = map_in_batches(data, with_vector(256), max_tokens=200, save_rows=500)
    assert result.select_columns(["sum", "doubled"]).to_dict() == expected(data)
    assert max(held) - before < result.data.nbytes / 3


@pytest.mark.parametrize("data", [[], table().select([]), Dataset.from_dict({})])
def test_an_empty_data_set(data, tmp_path):
    result = map_in_batches(data, None, max_tokens=8, cache_dir=tmp_path)
    assert isinstance(result, Dataset)
    assert len(result) == 0


def test_a_long_row_is_refused_or_runs_alone():
    data, function = table(lengths=[3, 50, 4]), Noting()
    with pytest.raises(ValueError, match=r'row 1, of length 50.*oversize="alone"'):
        map_in_batches(data, function, max_tokens=10)
    assert map_in_batches(data, function, max_tokens=10, oversize="alone").to_dict() == expected(
        data
    )
    assert function.costs[0] == 50


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": table().to_iterable_dataset()}, "can't take a stream"),
        ({"dataset": DatasetDict(train=table())}, "Pass one split"),
        ({"dataset": [[3, 4], [5, 6]]}, "a list of dicts"),
        ({"dataset": [{"text": "a"}]}, r"no tokens among the columns \['text'\]. Tokenise"),
        ({"length_columns": "size"}, "map_in_batches needs each row's length, and found no size"),
        ({"function": lambda batch: batch["row"]}, "must return a dict"),
        ({"function": lambda batch: {"loss": torch.tensor(1.0)}}, "has no entries"),
        ({"function": lambda batch: {"x": tuple(batch["row"])}}, "is a tuple"),
        ({"function": lambda batch: {"x": [object() for _ in batch["row"]]}}, "can't be stored"),
        ({"function": lambda batch: {"x": batch["input_ids"][:, ::2]}}, "or return a list"),
        ({"collate_fn": padder(padding="max_length", max_length=99)}, "makes 99 tokens of row"),
        ({"per_token": ["double"]}, "the outputs are"),
        ({"per_token": "sum"}, "doesn't have the width"),
        ({"max_batch_size": 0}, "max_batch_size must be at least 1"),
        ({"save_rows": 0}, "save_rows must be at least 1"),
        ({"oversize": "drop"}, "oversize must be one of"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        map_in_batches(**{"dataset": table(), "function": sums, "max_tokens": 64, **changes})
