"""Text and chat rows in tokens, as TRL's SFTTrainer tokenises them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from os import PathLike
from typing import Any

from tqdm.auto import tqdm

PAIR = ["prompt", "completion"]
EXTRAS = ["tools", "chat_template_kwargs"]  # columns that a chat template reads too
_CHATS = ("messages", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_BATCH_ROWS = 1000


class BadRowError(ValueError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f"Row {row} {problem}")
        self.row, self.problem = row, problem


def load_tokenizer(name: str | PathLike[str]) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise ValueError(f"Can't load the tokenizer {str(name)!r}: {error}") from error


def is_chat(name: str, cell: Any) -> bool:
    if isinstance(cell, str):  # a CSV file holds the turns as JSON
        return name in _CHATS and cell.startswith("[")
    if not isinstance(cell, list) or not cell:
        return name in _CHATS and isinstance(cell, list | None)
    return isinstance(cell[0], Mapping) and (name in _CHATS or bool({"role", "from"} & {*cell[0]}))


def dialogue_columns(row: Mapping[str, Any]) -> list[str]:
    """The columns that hold a chat, or a prompt and its completion, unless it is tokenised."""
    if "input_ids" in row:
        return []
    if all(name in row for name in PAIR):
        return PAIR
    chats = [name for name, cell in row.items() if is_chat(name, cell)]
    return [name for name in _CHATS if name in chats][:1] or chats


def needs_tokenizer(names: Sequence[str]) -> ValueError:
    return ValueError(
        f"The chat or text in {list(names)} has no length until it is tokenised. Pass --tokenizer "
        "(tokenizer= in Python) with the tokenizer of the model that you will train."
    )


def count_tokens(
    rows: Iterable[Mapping[str, Any]], total: int, names: list[str], chat: bool, tokenizer: Any
) -> list[int]:
    if chat and not tokenizer.chat_template:
        raise ValueError(
            f"The tokenizer has no chat template, which {names} needs. Use the tokenizer of an "
            "instruction-tuned model, or set its chat_template."
        )

    def text(number: int, row: Mapping[str, Any]) -> str:
        try:
            return _chat_text(row, names, tokenizer) if chat else _plain_text(row, names, tokenizer)
        except Exception as error:  # templates raise all kinds
            problem = f"can't be tokenised: {error}. Fix or remove that row."
            raise BadRowError(number, problem) from error

    counts: list[int] = []
    texts = map(text, range(total), tqdm(rows, "Tokenising", total, leave=False, unit="row"))
    while batch := list(islice(texts, _BATCH_ROWS)):
        # A template writes the special tokens itself.
        ids = tokenizer(batch, add_special_tokens=not chat, verbose=False)["input_ids"]
        counts += map(len, ids)
    return counts


def described(names: list[str], chat: bool) -> str:
    if chat:
        return f"Lengths are the tokens of {names} in the tokenizer's chat template."
    if names == PAIR:
        return "Lengths are the tokens of the prompt, the completion and an end-of-sequence token."
    return f"Lengths are the tokens of {names}{', joined by a line break' * (len(names) > 1)}."


def _plain_text(row: Mapping[str, Any], names: list[str], tokenizer: Any) -> str:
    cells = [str(row[name]) for name in names if row[name] not in (None, "")]
    if names != PAIR:
        return "\n".join(cells)
    end = tokenizer.eos_token or ""
    return "".join(cells).removesuffix(end) + end


def _chat_text(row: Mapping[str, Any], names: list[str], tokenizer: Any) -> str:
    turns = [_turn(turn) for name in names for turn in _turns(row[name], name)]
    tools, options = (_parsed(row.get(name)) for name in EXTRAS)
    return tokenizer.apply_chat_template(
        turns, tools=tools or None, tokenize=False, **options or {}
    )


def _parsed(cell: Any) -> Any:
    return json.loads(cell) if cell and isinstance(cell, str) else cell


def _turns(cell: Any, name: str) -> list[Any]:
    turns = _parsed(cell) if is_chat(name, cell) else None
    if not turns:
        raise ValueError(f"{name!r} holds no list of turns")
    return turns


def _turn(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    if turn.get("from") and "value" in turn:
        return {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
    # Many templates would render such a turn as nothing, or as the word None.
    if not turn.get("role") or (turn.get("content") is None and not turn.get("tool_calls")):
        raise ValueError("a turn lacks its 'role' or its 'content'")
    return turn
