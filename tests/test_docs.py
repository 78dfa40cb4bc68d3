"""The manual's snippets and notebooks run, and its references match the code."""

import ast
import dataclasses
import inspect
import re

import pytest

import hf_samplers
from hf_samplers.data import samplers
from hf_samplers.padding.reasons import Reason
from hf_samplers.report.cli import main

from .helpers.manual import PAGES, ROOT, SNIPPETS, TEXT


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippets_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in SNIPPETS[name]
    exec(SNIPPETS[name], {"__name__": __name__})


def test_the_option_reference_matches_the_code():
    documented = dict(
        re.findall(
            r"^\| `(\w+)` \| `([^`]+)` \|", TEXT["options.md"].split("## Trainer's")[0], re.M
        )
    )
    fields = dataclasses.fields(hf_samplers.SortishArgumentsMixin)
    assert documented == {field.name: repr(field.default) for field in fields}
    named = inspect.getfullargspec(samplers.PlannedBatchSampler.__init__).kwonlyargs
    for name in (*named, *samplers._KEYWORDS):
        assert f"`{name}`" in TEXT["options.md"]
        assert f"    {name} (" in hf_samplers.TokenBudgetBatchSampler.__doc__


def test_every_public_name_and_flag_is_in_the_manual(capsys):
    for name in hf_samplers.__all__:
        assert getattr(hf_samplers, name).__doc__
        assert any(name in text for text in TEXT.values()), name
    with pytest.raises(SystemExit):
        main(["report", "--help"])
    flags = set(re.findall(r"--[a-z-]+[a-z]", capsys.readouterr().out)) - {"--help"}
    assert flags == set(re.findall(r"`(--[a-z-]+)`", TEXT["report.md"]))


def test_the_listed_messages_exist():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("hf_samplers/**/*.py")]
    strings = "\n".join(
        str(n.value) for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant)
    )
    cells = re.findall(r"^\| (`.+?`) \|", TEXT["errors.md"].split("## Messages")[1], re.M)
    listed = re.findall("`([^`]+)`", " ".join(cells))
    assert listed
    assert [message for message in listed if message not in strings] == []


def test_every_reason_for_running_padded_is_listed():
    table = TEXT["errors.md"].split("## Messages")[0].replace("`", "")
    listed = dict(re.findall(r"^\| ([A-Z_]+) \| (.+) \|$", table, re.M))
    assert listed == {reason.name: reason.value[0] for reason in Reason}


def test_the_files_that_the_architecture_names_exist():
    names = re.findall(r"`([\w/]+\.py)`", TEXT["architecture.md"])
    assert names
    assert [name for name in names if not any(ROOT.glob(f"hf_samplers/**/{name}"))] == []


def test_links_lead_somewhere():
    for name, text in TEXT.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = PAGES[name].parent / target if target else PAGES[name]
            assert path.exists(), (name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
                assert anchor in slugs, (name, target, anchor)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run(path, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    shown = [bool(cell.outputs) for cell in cells]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(shown)
    # A cell that is stored with a result must still give one.
    assert [
        cell.source for cell, had in zip(cells, shown, strict=True) if had > bool(cell.outputs)
    ] == []
