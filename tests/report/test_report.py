import gzip
import json
import subprocess
import sys

import datasets
import numpy as np
import pytest

from hf_samplers import (
    BalancedBatchSampler,
    SortishTrainer,
    SortishTrainingArguments,
    TokenBudgetBatchSampler,
    make_report,
)
from hf_samplers.report.cli import main
from hf_samplers.report.files import open_rows

from ..helpers import models as m

LENGTHS = m.uneven(120, 2, 60)
SETTINGS = ["--max-tokens", "240", "--num-replicas", "2", "--accumulation-steps", "2"]
EXPECTED = make_report(LENGTHS, 240, num_replicas=2, accumulation_steps=2).to_dict()


def figures(capsys, *arguments):
    code = main(["report", *map(str, arguments), *SETTINGS, "--json"])
    out, err = capsys.readouterr()
    assert code == 0, err
    return json.loads(out)


def test_the_figures_are_those_of_the_real_sampler():
    batches = list(TokenBudgetBatchSampler(LENGTHS, 240, num_replicas=2, accumulation_steps=2))
    costs = np.array([len(b) * max(LENGTHS[row] for row in b) for b in batches]).reshape(-1, 2, 2)
    own = EXPECTED["token_budget"]
    assert list(EXPECTED) == ["random", "default", "token_budget", "sortish", "balanced"]
    assert own["useful_share"] == sum(LENGTHS) / (2 * costs.sum(axis=1).max(axis=1).sum())
    assert (own["steps"], own["peak"]) == (len(costs), costs.max() / 240)


def test_balanced_is_reported_as_its_sampler_splits_it_bit_by_bit():
    lengths, layout = (
        np.random.RandomState(0).geometric(0.01, 150_000),
        {"num_replicas": 2, "accumulation_steps": 2},
    )
    batches = BalancedBatchSampler(lengths, 8, **layout)
    costs = np.reshape([len(batch) * lengths[batch].max() for batch in batches], (-1, 2, 2))
    own = make_report(lengths, 4000, batch_size=8, **layout).to_dict()["balanced"]
    assert own["useful_share"] == lengths.sum() / (2 * costs.sum(axis=1).max(axis=1).sum())


def table(header, line, end="\n"):
    return end.join([header, *(line.format(n=n, row=row) for row, n in enumerate(LENGTHS)), ""])


FILES = {
    "one column.csv": table("tokens", "{n}"),
    "no header.csv": table("", "{n}").lstrip(),
    "commas.csv": table("id,length,text", '{row},{n},"a, b; c"'),
    "semicolons.csv": table("id;Length;text", "{row};{n},0;a, b"),
    "tabs.tsv": table("id\t LENGTH ", "{row}\t {n}"),
    "bare quotes, old Mac.tsv": table("text\tlength", '"a, b\t{n}', "\r"),
    "windows.csv": "\ufeff" + table("length,id", "{n},{row}", "\r\n"),
    "blank rows.csv": "\n" + table("id,length", "{row},{n}\n,\n"),
    "title.csv": "Export of lengths\n\n" + table("length", "{n}"),
    "title over columns.csv": "Export;;\nmade, by hand;;\n"
    + table("id;length;text", "{row};{n};x"),
    "decimal commas.csv": table("duration", "{n},00"),
    "pandas index.csv": table(",tokens", "{row},{n}"),
    "utf-16.csv": table("Länge", "{n}").encode("utf-16"),
    "cp1252 [1].csv": table("Länge", "{n}").encode("cp1252"),
    "packed.csv.gz": gzip.compress(table("length", "{n}").encode()),
    "lengths.jsonl": "\ufeff" + table("", '{{"Length": {n}, "id": {row}}}\r\n').lstrip(),
    "utf-16.jsonl": table("", '{{"Länge": {n}}}').encode("utf-16"),
    "array.json": json.dumps([{"length": n} for n in LENGTHS], indent=2),
    "tokens.jsonl.gz": gzip.compress(
        "\n".join(json.dumps({"input_ids": [1] * n}) for n in LENGTHS).encode()
    ),
}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, tmp_path, capsys):
    assert figures(capsys, write(tmp_path / name, FILES[name])) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "text"), [("utf-8", "Ã©§¶±°²³¤¦"), ("utf-16", "日本語"), ("cp1252", "naïve €")]
)
def test_text_arrives_as_written_and_a_guessed_encoding_is_named(encoding, text, tmp_path, caplog):
    # The first letter that tells the encoding comes after more than a megabyte.
    texts = ["a" * 2000] * 600 + [text]
    path = write(tmp_path / "a.csv", "\n".join(["text", *texts]).encode(encoding))
    assert open_rows([str(path)], "train").table["text"].to_pylist() == texts
    assert ("read as Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "texts",
    [
        ['"Rain, at last', 'it said"', "dry"],
        ['"Rain" it said', 'a 5" disk', '"'],
        ["plain"] * 300 + ['"never closed', "last"],
    ],
)
@pytest.mark.parametrize("quoted", [False, True])
def test_quotation_marks_arrive_as_written(texts, quoted, tmp_path):
    if quoted:
        texts = [*texts, "a tab\tand\na line break"]
    cells = ['"' + text.replace('"', '""') + '"' if quoted else text for text in texts]
    path = write(tmp_path / "a.tsv", "id\ttext\tlength\n" + "".join(f"1\t{c}\t5\n" for c in cells))
    assert open_rows([str(path)], "train").table["text"].to_pylist() == texts


def test_a_bad_cell_is_named_by_its_own_file_and_line(tmp_path, capsys):
    write(tmp_path / "a.jsonl", '{"length": 1}\n' * 5)
    write(tmp_path / "b.jsonl", '\n{"length": 1}\n{"length": null}\n')
    assert main(["report", str(tmp_path)]) == 1
    assert "b.jsonl: line 3 of the column 'length'" in capsys.readouterr().err


def test_saved_data_sets_parquet_shards_and_text(tmp_path, capsys):
    data = datasets.Dataset.from_dict({"input_ids": m.tokens(LENGTHS)})
    datasets.DatasetDict(train=data).save_to_disk(tmp_path / "saved")
    for shard in range(2):
        data.shard(2, shard).to_parquet(tmp_path / "shards" / f"{shard}.parquet")
    m.tokenizer().save_pretrained(tmp_path / "tokenizer")
    text = write(
        tmp_path / "a.jsonl",
        "\n".join(json.dumps({"q": "w3", "a": "w4 " * (n - 1), "label": 1}) for n in LENGTHS),
    )
    assert figures(capsys, tmp_path / "saved") == figures(capsys, tmp_path / "shards") == EXPECTED
    assert figures(capsys, text, "--tokenizer", tmp_path / "tokenizer") == EXPECTED


def test_a_name_that_is_no_file_goes_to_the_hub(monkeypatch, capsys):
    hub = {("someone/data", "train"): datasets.Dataset.from_dict({"length": LENGTHS})}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: hub[name, split])
    assert figures(capsys, "someone/data") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", None, [], "no file"),
        ("a.csv", "", [], "empty"),
        ("a.csv", "length\n", [], "empty"),
        ("a.csv", "length\n5\n6\nabc\n7\n", [], "row 3 of the column 'length' holds 'abc'"),
        ("a.csv", "id,length\n1,5\n2,\n3,7\n", [], "row 2 of the column 'length'"),
        ("a.csv", "clip length\nNaN\n5\n6\n", [], "row 1 of the column 'clip length' holds 'NaN'"),
        ("a.csv", "length\nabout five\n5\n6\n", [], "holds 'about five'"),
        ("a.csv", "length\n1 200\n2 400\n", [], "holds '1 200'"),
        ("a.csv", "length\n5\n-6\n", [], "row 2 of the column 'length' holds '-6'"),
        ("a.csv", "id;length\n1;5\n2;1.234\n", [], "--decimal"),
        ("a.csv", "id,length\na,5\nb,6\nTotal,11\n", [], "totals"),
        ("a.csv", 'length,text\n5,"a, b"\n6,"c\n7,"d, e"\n', [], "line 3 opens a quotation mark"),
        ("a.csv", "a,b\n1,2\n", [], "--columns"),
        ("a.csv", "length\n5\n", ["--columns", "size"], "The columns are ['length']"),
        ("a.csv", "length\n5\n", ["--max-tokens", "0"], "max_tokens"),
        ("a.csv", "length\n5\n", ["--plot", "missing/a.png"], "missing"),
        ("a.jsonl", '{"text": "hello", "stars": 3}', [], "--tokenizer"),
        ("a.jsonl", '{"length": 1}\n\n{"length": ', [], "as JSON: line 3, column 11"),
        ("a.jsonl", '{"length": 1}\n\n{"length": "x"}', [], "a.jsonl: line 3 of the column"),
        (
            "a.jsonl",
            '{"length": 1}\n\n{"length": -2}',
            [],
            "line 3 of the column 'length' holds -2",
        ),
        pytest.param(
            *("a.jsonl", '{"input_ids": [1]}\n\n{"id": 2}', [], "line 3 of the column 'input_ids'"),
            marks=pytest.mark.xfail(datasets.__version__ < "5", reason="it names only the column"),
        ),
        ("a.jsonl", '{"length": 1}\n7\n', [], "line 2 is not an object"),
        ("a.json", '[\n{"length": 1},\n{"length": }\n]', [], "line 3, column 12"),
        ("a.jsonl", b'{"text": "\x81\xff"}', [], "Save it as UTF-8"),
        ("a.parquet", "not parquet", [], "Can't read"),
        ("a.xlsx", "PK", [], "format"),
    ],
)
def test_bad_input_is_one_line_and_a_failure(name, content, options, message, tmp_path, capsys):
    if content is not None:
        write(tmp_path / name, content)
    assert main(["report", str(tmp_path / name), *options]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_it_draws_whatever_the_columns_are_called(tmp_path, capsys):
    path = write(tmp_path / "a.csv", table("$\\nope$", "{n}"))
    assert main(["report", str(path), "--plot", str(tmp_path / "a.png")]) == 0
    assert "speed-up (estimate)" in capsys.readouterr().out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_module_runs_in_a_new_process(tmp_path):
    path = write(tmp_path / "a.csv", FILES["commas.csv"])
    command = [sys.executable, "-m", "hf_samplers", "report", path, *SETTINGS, "--json"]
    assert json.loads(subprocess.check_output(command)) == EXPECTED


def test_a_batch_size_gives_budgets_for_the_same_steps_and_the_same_peak():
    report = make_report(LENGTHS, batch_size=4, accumulation_steps=4)
    own = report.to_dict()
    assert own["token_budget"]["steps"] == own["random"]["steps"] == 8
    assert (
        make_report(LENGTHS, report.budget - 1, accumulation_steps=4).to_dict()["token_budget"][
            "steps"
        ]
        == 9
    )
    assert "memory peak, in fewer steps: max_tokens_per_batch=240" in str(report)


def test_the_printed_arguments_train_without_a_warning_of_drift(tmp_path, recwarn):
    data = m.text_rows([*LENGTHS, 300]).remove_columns("row")
    printed = str(make_report(data, 400)).split("Training arguments:")[1]
    args = eval(
        printed,
        {
            "SortishTrainingArguments": lambda **options: m.arguments(
                tmp_path, SortishTrainingArguments, max_steps=2, **options
            )
        },
    )
    assert (args.max_tokens_per_batch, args.gradient_accumulation_steps, args.oversize) == (
        100,
        4,
        "alone",
    )
    SortishTrainer(m.llama(), args, m.collate, data).train()
    assert not [warning for warning in recwarn if "Drift" in str(warning.message)]


def test_column_names_stay_text():
    name = "<script>\x1b[2J'\")"
    report = make_report(datasets.Dataset.from_dict({name: LENGTHS}), 240, columns=name)
    assert "<table>" in report._repr_html_()
    assert "<script>" not in report._repr_html_()
    assert "\x1b" not in str(report)
    printed = str(report).split("Training arguments:")[1]
    assert eval(printed, {"SortishTrainingArguments": dict})["length_columns"] == [name]


@pytest.mark.parametrize("sizes", [{"batch_size": 8}, {"batch_size": 2}, {"max_tokens": 1024}])
def test_the_suggestion_keeps_the_steps_on_a_long_tail(sizes, tmp_path):
    lengths = np.minimum(np.random.RandomState(0).lognormal(5.4, 0.8, 2000).astype(int) + 1, 1024)
    lengths[0] = 9000 if "batch_size" in sizes else 1024
    report = make_report(lengths, **sizes)
    args = m.arguments(tmp_path, **report.arguments)
    loader = SortishTrainer(
        m.llama(),
        args,
        train_dataset=datasets.Dataset.from_dict({"length": lengths, "labels": lengths}),
    ).get_train_dataloader()
    wanted = report.to_dict()["random" if "batch_size" in sizes else "token_budget"]["steps"]
    assert args.gradient_accumulation_steps > 1
    assert len(loader) / args.gradient_accumulation_steps == pytest.approx(wanted, rel=0.2)
