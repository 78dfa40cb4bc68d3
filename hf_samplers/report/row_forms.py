"""The forms that rows of text come in: which columns are a chat, a pair, or no part of the row."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils._pytree import tree_leaves

Row = Mapping[str, Any]

COMPLETION = ["prompt", "completion"]
PREFERENCE = ["chosen", "rejected"]
TEMPLATE_COLUMNS = ["tools", "functions", "chat_template_kwargs"]
CHATS = ["messages", "conversations"]
PROMPT_PARTS = ["system", "instruction", "question", "input"]
_TURNS_AS_JSON = re.compile(r'\s*\[?\s*\{\s*"(role|from|content|value)"\s*:')


_TURNS_IN_JSON = re.compile(r'\s*\{\s*"messages"')
_OTHER_ANSWERS = [
    ("preferred_output", "non_preferred_output"),
    ("response_j", "response_k"),
    *(
        (form.format("chosen"), form.format("rejected"))
        for form in ("{}_response", "response_{}", "text_{}")
    ),
]
# Columns that say something about a row, and are no part of it.
_ABOUT_A_ROW = re.compile(
    r"(.*[_ -])?(ids?|idx|index|uuid|hash|source|origin|url|path|name|dataset|split|subset|task"
    r"|category|topic|domain|type|tags?|labels?|lang|language|licen[cs]e|date|timestamp|model|author"
    r"|info|images?|videos?|audios?)",
    re.IGNORECASE,
)
_LABEL_WORDS = 3


def is_chat(name: str, cell: Any) -> bool:
    """Whether a cell holds a turn or a list of turns. A CSV file holds them as JSON."""
    if isinstance(cell, str):
        if name in CHATS:
            return cell.startswith("[")
        return name in (*COMPLETION, *PREFERENCE) and bool(_TURNS_AS_JSON.match(cell))
    first = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(first, Mapping):
        return name in CHATS or "role" in first or "from" in first
    return name in CHATS and cell in (None, [])


def chat_columns(row: Row) -> list[str]:
    return [name for name, cell in row.items() if is_chat(name, cell)]


def as_trl_has_it(row: Row) -> Row:
    """Other forms of a preference pair, with `prompt`, `chosen` and `rejected`."""
    row = dict(row)
    for chosen, rejected in _OTHER_ANSWERS:
        if chosen in row and rejected in row and "chosen" not in row:
            row["chosen"], row["rejected"] = row.pop(chosen), row.pop(rejected)
    given = (
        parsed(row["input"])
        if _TURNS_IN_JSON.match(str(row.get("input"))[:20])
        else row.get("input")
    )
    if isinstance(given, Mapping) and "messages" in given and "chosen" in row:  # as OpenAI has it
        del row["input"]
        row |= {"prompt": given["messages"], "tools": given.get("tools")}
    if "rejected_response" in row and is_chat(
        "messages", row.get("messages")
    ):  # as ms-swift has it
        *row["prompt"], answer = parsed(row.pop("messages"))
        row["chosen"], row["rejected"] = [answer], row.pop("rejected_response")
    return row


def dialogue_columns(row: Row) -> list[str]:
    """The columns of a preference pair, of a prompt and its completion, or of a chat."""
    if "input_ids" in row or "chosen_ids" in row:
        return []
    row = as_trl_has_it(row)
    chats = chat_columns(row)
    if all(name in chats or isinstance(row.get(name), str) for name in PREFERENCE):
        prompt = _present(["prompt", *CHATS], row)[:1] or _present(PROMPT_PARTS, row)
        system = ["system"] if "system" in row and prompt[:1] != ["system"] else []
        return system + prompt + PREFERENCE
    if row.keys() >= set(COMPLETION):
        return COMPLETION
    chats = _present(CHATS, chats)[:1] or chats
    if len(chats) > 1:
        raise ValueError(
            f"There are several chats in a row: {chats}. Name those to join with --columns "
            "(columns= in Python)."
        )
    return _present(["system"], row) + chats if chats else []


def text_columns(rows: Sequence[Row]) -> list[str]:
    """The columns that make a row, going by some rows. Raises for text that has no place in it."""
    names, rows = dialogue_columns(rows[0]), list(map(as_trl_has_it, rows))
    texts, plain = {}, []
    for name in rows[0]:
        cells = [row.get(name) for row in rows]
        own = [one.strip() for one in texts_in(cells)]
        if own and not _is_about_the_row(name, own, rows[0]):
            texts[name] = own
            plain += [name] if all(isinstance(one, str | None) for one in cells) else []
    has_form = bool(names) or "text" in plain
    names = names or (["text"] if has_form else plain)
    counted = json.dumps([[row.get(name) for name in names] for row in rows], default=str)
    for name in (one for one in texts if one not in (*names, *TEMPLATE_COLUMNS)):
        # Many data sets repeat a part of the row in a column of its own.
        if not has_form or any(json.dumps(one)[1:-1] not in counted for one in _prose(texts[name])):
            raise ValueError(
                f"The column {name!r} holds text that has no known place in a row of {names}. "
                "Name the columns to count with --columns (columns= in Python)."
            )
    return names


def texts_in(cell: Any) -> list[str]:
    return [one for one in tree_leaves(cell) if isinstance(one, str)]


def _prose(texts: list[str]) -> set[str]:
    return {one for one in texts if len(one.split()) > _LABEL_WORDS}


def _is_about_the_row(name: str, texts: list[str], row: Row) -> bool:
    """A `source` may also be the text to translate, which then differs from row to row."""
    has_target = "source" in name and name.replace("source", "target") in row
    is_text = has_target or 2 * len(_prose(texts)) > len(texts)
    return "meta" in name.lower() or (bool(_ABOUT_A_ROW.fullmatch(name)) and not is_text)


def _present(names: Sequence[str], among: Any) -> list[str]:
    return [name for name in names if name in among]


def parsed(cell: Any) -> Any:
    return json.loads(cell) if cell and isinstance(cell, str) else cell
