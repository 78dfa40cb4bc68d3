"""Chats, pairs and padded rows, and what the report says of the plain swap."""

import csv
import json
import re

import datasets
import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing

from hf_samplers import make_report
from hf_samplers.report.cli import main

from ..helpers import models as m

WORDS = m.uneven(40, 1, 30)
TEMPLATE = (
    "[MASK] {% for tool in tools or [] %}w5 w5 w5 {% endfor %}"
    "{% for turn in messages if turn.role in ['user', 'assistant', 'tool'] %}"
    "{{ 'w6' if turn.role == 'user' else 'w7 w7' }} {{ turn.content }} "
    "{% for call in turn.tool_calls %}{{ call.function.name }} {{ call.function.arguments.x }} "
    "{% endfor %}[EOS] {% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    own = m.tokenizer()
    own.chat_template = TEMPLATE
    own.backend_tokenizer.post_processor = TemplateProcessing(
        single="[MASK] $A", special_tokens=[("[MASK]", 2)]
    )
    own.name_or_path = str(tmp_path_factory.mktemp("tokenizer"))
    own.save_pretrained(own.name_or_path)
    return own


def turns(n):
    return [{"role": "user", "content": "w3"}, {"role": "assistant", "content": "w4 " * n}]


# A row of n words, and its other tokens: a start, the prompt, and the template's roles and ends.
KINDS = {
    "messages": (lambda n: {"source": "w3 w3", "prompt": "w3", "messages": turns(n)}, 7),
    "another name": (lambda n: {"dialog": turns(n)}, 7),
    "uneven turns": (lambda n: {"messages": [turns(n)[0] | {"name": "a"}, turns(n)[1]]}, 7),
    "tools": (lambda n: {"messages": turns(n), "tools": '[{"type": "function"}]'}, 10),
    "ShareGPT": (
        lambda n: {
            "conversations": [{"from": "human", "value": "w3"}, {"from": "gpt", "value": "w4 " * n}]
        },
        7,
    ),
    "content in parts": (
        lambda n: {
            "messages": [
                turns(n)[0],
                {"role": "assistant", "content": [{"type": "text", "text": "w4 "}] * n},
            ]
        },
        7,
    ),
    "ShareGPT's tool turns": (
        lambda n: {
            "conversations": [
                {"from": "function_call", "value": "w3"},
                {"from": "observation", "value": "w4 " * n},
            ]
        },
        8,
    ),
    "OpenAI's function_call": (
        lambda n: {
            "functions": [{"name": "w3"}],
            "messages": [
                {
                    "role": "assistant",
                    "function_call": {"name": "w3", "arguments": '{"x": "w3 w3"}'},
                },
                {"role": "function", "name": "w3", "content": "w4 " * n},
            ],
        },
        13,
    ),
    "chat pair": (lambda n: {"prompt": turns(n)[:1], "completion": turns(n)[1:]}, 7),
    "plain pair": (lambda n: {"id": "w3", "prompt": "w3 ", "completion": "w4 " * n}, 3),
    "text": (lambda n: {"id": "w3", "text": "w4 " * n}, 1),
    "tokenised": (lambda n: {"id": "w3", "messages": turns(9), "input_ids": [3] * n}, 0),
}


def run(capsys, path, rows, *options):
    if rows:
        path.write_text("\n".join(map(json.dumps, rows)))
    code = main(["report", str(path), "--json", *options])
    out, err = capsys.readouterr()
    return err if code else json.loads(out)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_measured_in_tokens(kind, tokenizer, tmp_path, capsys):
    row, added = KINDS[kind]
    rows, expected = list(map(row, WORDS)), [n + added for n in WORDS]
    for data in (rows, datasets.Dataset.from_list(rows, on_mixed_types="use_json")):
        report = make_report(data, tokenizer=tokenizer)
        assert report.lengths.tolist() == expected
        assert "not counted" not in str(report)
    printed = run(capsys, tmp_path / "a.jsonl", rows, "--tokenizer", tokenizer.name_or_path)
    assert printed == make_report(expected).to_dict()


@pytest.mark.parametrize("kind", ["messages", "chat pair", "plain pair"])
def test_lengths_are_those_that_trl_trains_on(kind, tokenizer, tmp_path):
    trl = pytest.importorskip("trl")
    data = datasets.Dataset.from_list(list(map(KINDS[kind][0], WORDS)))
    data = data.select_columns("messages") if kind == "messages" else data
    args = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to="none")
    trainer = trl.SFTTrainer(m.llama(), args, train_dataset=data, processing_class=tokenizer)
    expected = list(map(len, trainer.train_dataset["input_ids"]))
    assert make_report(data, tokenizer=tokenizer).lengths.tolist() == expected


def answers(n):
    return {"chosen": turns(n), "rejected": turns(12)}


def last_turns(n):
    return {name: chat[1:] for name, chat in answers(n).items()}


PAIRS = {
    "text": lambda n: {"prompt": "w3", "chosen": " w4" * n, "rejected": " w5" * 12},
    "text, implicit prompt": lambda n: {"chosen": "w3" + " w4" * n, "rejected": "w3" + " w5" * 12},
    "turns": lambda n: {"prompt": turns(n)[:1], **last_turns(n)},
    "turns, implicit prompt": answers,
}


def pair_rows(row):
    return [row(n) for n in WORDS if n != 12]


@pytest.mark.parametrize("kind", PAIRS)
@pytest.mark.parametrize("max_length", [None, 20])
def test_a_pair_costs_what_dpo_pads_it_to(kind, max_length, tokenizer, tmp_path, capsys):
    trl = pytest.importorskip("trl")
    rows = pair_rows(PAIRS[kind])
    args = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False, max_length=max_length)
    data = datasets.Dataset.from_list(rows)
    dpo = trl.DPOTrainer(m.llama(), m.llama(), args, train_dataset=data, processing_class=tokenizer)
    expected = [dpo.data_collator([row])["input_ids"].numel() for row in dpo.train_dataset]
    options = ["--max-length", str(max_length)] if max_length else []
    for form, name in ((rows, tokenizer.name_or_path), (dpo.train_dataset.to_list(), "")):
        report = make_report(form, tokenizer=name or None, max_length=max_length)
        assert report.lengths.tolist() == expected
        assert report.arguments == make_report(expected).arguments
        printed = run(capsys, tmp_path / "a.jsonl", form, "--tokenizer", name, *options)
        assert printed == make_report(expected).to_dict()


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"prompt": "w3", "messages": turns(n), **answers(n)},
        lambda n: {"prompt": "w3", **last_turns(n)},
        lambda n: {"system": "", "question": "w3", **last_turns(n)},
        lambda n: {name: json.dumps(chat) for name, chat in answers(n).items()},
        lambda n: {
            "conversations": [{"from": "human", "value": "w3"}],
            "chosen": {"from": "gpt", "value": "w4 " * n},
            "rejected": {"from": "gpt", "value": "w4 " * 12},
        },
    ],
)
def test_pairs_in_the_forms_of_public_data_sets(row, tokenizer, tmp_path, capsys):
    expected = [2 * (7 + max(n, 12)) for n in WORDS]
    rows = list(map(row, WORDS))
    assert make_report(rows, tokenizer=tokenizer).lengths.tolist() == expected
    printed = run(capsys, tmp_path / "a.jsonl", rows, "--tokenizer", tokenizer.name_or_path)
    assert printed == make_report(expected).to_dict()
    assert "Pass --tokenizer" in run(capsys, tmp_path / "a.jsonl", rows)


def test_what_the_template_drops_is_named_and_stays_text(tokenizer, caplog):
    image = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "w3"}]}
    dropped = {"role": "<b>\x1b", "content": "w3"}
    rows = [[dropped, *turns(2)], [dropped, *turns(2)], [image], turns(2)]
    report = make_report(rows, tokenizer=tokenizer)
    assert report.lengths.tolist() == [9, 9, 4, 9]
    for text in (str(report), caplog.text):
        assert r"'<b>\x1b' turns, which the chat template drops (2×)" in text
        assert "the type 'image', which is no text (1×)" in text
    assert "<b>" not in report._repr_html_()


def test_a_template_that_reads_parts_gets_them():
    own = m.tokenizer()
    own.chat_template = "{% for part in messages[0].content %}w6 {{ part.text }} {% endfor %}"
    chat = [{"role": "user", "content": [{"type": "text", "text": "w3 w3"}] * 2}]
    report = make_report([chat], tokenizer=own)
    assert report.lengths.tolist() == [6]
    assert "not counted" not in str(report)


def prefix_share(*args, **options):
    found = re.search(r"(\d+)% of the real tokens repeat", str(make_report(*args, **options)))
    return found and int(found[1])


def test_shared_prefixes_are_counted_within_each_batch(tokenizer):
    rows = [
        {"input_ids": ids} for ids in ([3, 4, 5, 6], [3, 4, 7], [3, 4], [9, 4, 5], [3, 4, 5, 8])
    ]
    assert prefix_share(rows, batch_size=5) == round(100 * 7 / 16)
    assert prefix_share(rows, batch_size=5, max_length=2) == 60
    assert prefix_share(rows, batch_size=1) == 0
    assert prefix_share(PADDED[:1] * 8, batch_size=4) == 75
    assert prefix_share(PADDED[:1] * 8, batch_size=1, accumulation_steps=4) == 75
    assert prefix_share(WORDS) is None
    # Alone in its batch, a pair shares its start token and its prompt.
    text = [{"prompt": "w3 w3", "chosen": " w4", "rejected": " w5"}] * 3
    ids = [{"prompt_ids": [2, 3, 3], "chosen_ids": [4, 1], "rejected_ids": [5, 1]}] * 3
    assert prefix_share(text, batch_size=1, tokenizer=tokenizer) == 30
    assert prefix_share(ids, batch_size=1) == 30


def test_the_first_line_counts_shared_prefixes_and_names_the_room():
    rows = [{"input_ids": [3] * 9 + [number]} for number in range(10, 42)]
    first = str(make_report(rows, batch_size=2, accumulation_steps=4)).splitlines()[0]
    assert f"about 1.0× as fast, and {80 / 17:.1f}× in a causal model" in first
    first = str(make_report(rows, batch_size=1, accumulation_steps=8)).splitlines()[0]
    assert "max_tokens_per_pass=17," in first and f"is {80 / 17:.1f}× as fast" in first


def test_a_named_column_may_hold_nested_text(tokenizer, tmp_path, capsys):
    rows = [{"id": n, "translation": {"en": "w3 w3", "fr": "w4 " * n}} for n in WORDS]
    options = "--tokenizer", tokenizer.name_or_path, "--columns", "translation"
    printed = run(capsys, tmp_path / "a.jsonl", rows, *options)
    assert printed == make_report([n + 3 for n in WORDS]).to_dict()


def test_a_csv_file_holds_turns_as_json(tokenizer, tmp_path, capsys):
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["id", "Messages"], *([n, json.dumps(turns(n))] for n in WORDS)]
        )
    printed = run(capsys, tmp_path / "a.csv", None, "--tokenizer", tokenizer.name_or_path)
    assert printed == make_report([n + 7 for n in WORDS]).to_dict()


@pytest.mark.parametrize("kind", ["messages", "uneven turns", "chat pair", "plain pair"])
def test_without_a_tokenizer_turns_are_never_counted(kind, tmp_path, capsys):
    rows = [KINDS[kind][0](n) | {"score": n} for n in WORDS]
    assert "Pass --tokenizer" in run(capsys, tmp_path / "a.jsonl", rows)
    data = datasets.Dataset.from_list(rows)
    sources = [(data, None), (rows, None)]
    if "messages" in rows[0]:
        assert "Pass --tokenizer" in run(
            capsys, tmp_path / "a.jsonl", rows, "--columns", "messages"
        )
        sources += [(data, "messages"), (data["messages"], None)]
    for source, columns in sources:
        with pytest.raises(ValueError, match="tokenizer="):
            make_report(source, columns=columns)


@pytest.mark.parametrize("bad", [None, [], [{"role": "user"}], "w3"])
def test_a_bad_chat_is_named_by_its_line(bad, tokenizer, tmp_path, capsys):
    rows = [{"messages": turns(2)}, {"messages": bad}]
    printed = run(capsys, tmp_path / "a.jsonl", rows, "--tokenizer", tokenizer.name_or_path)
    assert "a.jsonl: line 2 can't be tokenised" in printed


def test_a_chat_needs_a_template_and_one_meaning(tokenizer):
    with pytest.raises(ValueError, match="no chat template"):
        make_report([{"messages": turns(2)}], tokenizer=m.tokenizer())
    rows = [{"first": turns(2), "second": turns(5)}]
    with pytest.raises(ValueError, match="several chats.*--columns"):
        make_report(rows, tokenizer=tokenizer)
    assert make_report(rows, tokenizer=tokenizer, columns="second").lengths.tolist() == [12]


PADDED = [{"input_ids": [3] * 64, "attention_mask": [0] * (64 - n) + [1] * n} for n in WORDS]


@pytest.mark.parametrize(
    "view",
    [
        list,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).add_column("length", [64] * len(rows)),
        lambda rows: datasets.Dataset.from_list(rows).with_transform(dict),
        lambda rows: torch.utils.data.Subset(datasets.Dataset.from_list(rows), range(len(rows))),
    ],
)
def test_stored_padding_is_seen_through_the_mask(view):
    report = make_report(view(PADDED), batch_size=8)
    assert report.lengths.tolist() == WORDS
    assert report.to_dict()["random"]["useful_share"] == sum(WORDS) / (64 * len(WORDS))
    assert report.to_dict()["default"]["useful_share"] == 1
    assert "padding=False" in str(report)


def test_the_command_sees_stored_padding_too(tmp_path, capsys):
    printed = run(capsys, tmp_path / "a.jsonl", PADDED, "--max-length", "20")
    assert printed["random"]["useful_share"] == np.minimum(WORDS, 20).sum() / (20 * len(WORDS))


def test_the_plain_swap_keeps_the_steps_and_evens_out_the_ranks():
    # One step of two batches of two rows: at best 9 + 1 beside 4 + 3.
    own = make_report([9, 1, 4, 3], batch_size=2, num_replicas=2).to_dict()
    assert own["default"]["useful_share"] == 17 / 20
    own = make_report(WORDS, batch_size=3, num_replicas=2).to_dict()
    assert [own["default"][key] for key in ("steps", "drift")] == [7, own["random"]["drift"]]


def test_the_swap_comes_first_then_the_budget_then_the_lines_to_paste():
    report = make_report([1, 1, 1, 9] * 50, batch_size=200)
    first, second, *_, last = str(report).split("\n\n")
    assert first.startswith("The plain swap: about 3.0× as fast. Real tokens are 33%")
    assert "estimate" in first
    assert second.startswith("What a budget")
    assert last.startswith("SortishTrainingArguments(")
    assert "batch_cost='sum'" in str(make_report(WORDS * 5, 120))


LONG = "w3 w3 w3 w3 "


@pytest.mark.parametrize(
    ("row", "added"),
    [
        (lambda n: {"id": "w3", "source": "w3 w3", "question": "w3", "answer": "w4 " * n}, 2),
        (lambda n: {"source": f"{LONG * 2}{n}", "target": "w4 " * n}, 10),
        (lambda n: {"source": "w3", "target": "w4 " * n}, 2),
        (lambda n: {"system": LONG, "messages": turns(n)}, 7),  # the template drops it, and says so
        (lambda n: {"messages": [turns(n)[0], in_parts(type="text", value="w4 " * n)]}, 7),
        (lambda n: {"messages": [turns(n)[0], in_parts(type="output_text", text="w4 " * n)]}, 7),
    ],
)
def test_a_row_is_counted_whole_and_its_columns_are_named(row, added, tokenizer, caplog):
    rows = [row(n) for n in range(1, 30)]
    report = make_report(rows, tokenizer=tokenizer)
    assert report.lengths.tolist() == [n + added for n in range(1, 30)]
    assert list(rows[0])[-1] in caplog.text and "'id'" not in str(report)


def in_parts(**part):
    return {"role": "assistant", "content": [part]}


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {
            "input": {"messages": turns(n)[:1]},
            "preferred_output": turns(n)[1:],
            "non_preferred_output": turns(12)[1:],
        },
        lambda n: {"messages": turns(n), "rejected_response": "w4 " * 12},
        lambda n: {
            "question": "w3",
            "chosen_response": turns(n)[1],
            "rejected_response": turns(12)[1],
        },
    ],
)
def test_other_forms_of_pairs(row, tokenizer, tmp_path, capsys):
    printed = run(
        capsys, tmp_path / "a.jsonl", list(map(row, WORDS)), "--tokenizer", tokenizer.name_or_path
    )
    assert printed == make_report([2 * (7 + max(n, 12)) for n in WORDS]).to_dict()


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"id": "a", "instruction": "w3", "instances": [{"output": LONG}]}, "instances"),
        ({"messages": turns(2), "reasoning": LONG}, "reasoning"),
        ({"text": "w3", "summary": LONG}, "summary"),
        ({"context": "w3", "answers": {"text": ["w3"], "start": [0]}}, "answers"),
        ({"translation": {"en": "w3", "fr": "w4"}}, "translation"),
        ({"messages": [in_parts(type="thought", words=LONG)]}, "thought"),
    ],
)
def test_text_that_has_no_place_is_an_error(row, name, tokenizer, tmp_path, capsys):
    printed = run(capsys, tmp_path / "a.jsonl", [row] * 3, "--tokenizer", tokenizer.name_or_path)
    assert repr(name) in printed
