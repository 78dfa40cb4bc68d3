"""Rows of text, chats and preference pairs as tokens, the way TRL's trainers tokenise them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from .row_forms import (
    CHATS,
    COMPLETION,
    PREFERENCE,
    PROMPT_PARTS,
    TEMPLATE_COLUMNS,
    Row,
    as_trl_has_it,
    is_chat,
    parsed,
    texts_in,
)

Turn = dict[str, Any]

# The names that ShareGPT and OpenAI's older format have for the roles that templates know.
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}
_COLUMN_ROLES = {"system": "system"} | dict.fromkeys(["completion", *PREFERENCE], "assistant")


class BadRowError(ValueError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f"Row {row} {problem}")
        self.row, self.problem = row, problem


class RowTokenizer:
    """Turns a row's columns `names` into one sequence of tokens, or two for a preference pair."""

    def __init__(self, tokenizer: Any, names: list[str], first: Row) -> None:
        self.names, self._tokenizer, first = names, tokenizer, as_trl_has_it(first)
        self._is_chat = any(is_chat(name, first[name]) for name in names)
        self._answers: list[str] = []
        if set(PREFERENCE) <= set(names):
            self._answers = PREFERENCE
        elif names == COMPLETION:
            self._answers = COMPLETION[1:]
        self._prompt = [name for name in names if name not in self._answers]
        self._left_out: Counter[str] = Counter()
        self._dropped_by_outline: dict[tuple[Any, ...], list[str]] = {}
        if tokenizer is None:
            raise ValueError(
                f"The chat or text in {names} has no length until it is tokenised. Pass "
                "--tokenizer (tokenizer= in Python) with the tokenizer of the model that you will "
                "train."
            )
        self.limit: int = tokenizer.model_max_length
        if self._is_chat and not tokenizer.chat_template:
            raise ValueError(
                f"The tokenizer has no chat template, which {names} needs. Use the tokenizer of an "
                "instruction-tuned model, or set its chat_template."
            )

    def __call__(self, rows: Sequence[tuple[int, Row]]) -> list[list[int]]:
        """The sequences of all `rows`, which come with their numbers."""
        texts: list[str] = []
        for number, row in rows:
            try:
                row = as_trl_has_it(row)
                texts += self._chat_texts(row) if self._is_chat else self._plain_texts(row)
            except Exception as error:  # templates raise all kinds
                problem = f"can't be tokenised: {error}. Fix or remove that row."
                raise BadRowError(number, problem) from error
        # A template writes the special tokens itself.
        encoded = self._tokenizer(texts, add_special_tokens=not self._is_chat, verbose=False)
        return encoded["input_ids"]

    def description(self) -> str:
        if self._is_chat:
            return f"The tokens are those of {self.names} in the tokenizer's chat template."
        if self._answers:
            return f"The tokens are those of {self.names}, with an end-of-sequence token."
        return f"The tokens are those of {self.names}, with a line break between columns."

    def warning(self) -> str | None:
        """What the rows so far hold that is not among their tokens."""
        if not self._left_out:
            return None
        found = "; ".join(f"{what} ({count:,}×)" for what, count in self._left_out.items())
        return f"These parts of the chats are not counted: {found}."

    def _plain_texts(self, row: Row) -> list[str]:
        if nested := [name for name in self._answers if isinstance(row[name], list | Mapping)]:
            raise ValueError(f"{nested[0]!r} holds nested values, and no text or chat")
        cells = (row[name] for name in self._prompt if row[name] not in (None, ""))
        parts = (texts_in(one) if isinstance(one, list | Mapping) else [str(one)] for one in cells)
        prompt = "\n".join(text for part in parts for text in part)
        end = self._tokenizer.eos_token or ""
        texts = [f"{prompt}{row[name] or ''}".removesuffix(end) + end for name in self._answers]
        return texts or [prompt]

    def _chat_texts(self, row: Row) -> list[str]:
        prompt = [turn for name in self._prompt for turn in self._turns(row, name)]
        if [turn["role"] for turn in prompt[:2]] == ["system"] * 2 and "system" in self._prompt:
            del prompt[0]  # the chat has its own
        texts = []
        for answer in [self._turns(row, name) for name in self._answers] or [[]]:
            # Many data sets hold whole chats as answers, and repeat their prompt in a column.
            is_whole = answer and answer[0]["role"] in ("system", "user")
            repeats_prompt = is_whole and not is_chat("prompt", row.get("prompt"))
            turns = answer if repeats_prompt else prompt + answer
            texts.append(self._render(turns, row))
            self._left_out.update(self._dropped(turns, row))
        return texts

    def _turns(self, row: Row, name: str) -> list[Turn]:
        cell = row[name]
        if is_chat(name, cell):
            cell = parsed(cell)
        elif name in PROMPT_PARTS and not cell:
            return []
        elif name not in CHATS:
            cell = {"role": _COLUMN_ROLES.get(name, "user"), "content": cell}
        if not cell or isinstance(cell, str):
            raise ValueError(f"{name!r} holds no list of turns")
        return [self._standard(turn) for turn in (cell if isinstance(cell, list) else [cell])]

    def _standard(self, given: Row) -> Turn:
        """A turn of any format, in the one that chat templates read."""
        turn = {key: value for key, value in given.items() if value is not None}
        role, content = turn.pop("from", turn.get("role")), turn.pop("value", turn.get("content"))
        if call := turn.pop("function_call", None):
            function = dict(call)
            with suppress(KeyError, ValueError):  # models write arguments that are no JSON, too
                function["arguments"] = parsed(call["arguments"])
            turn["tool_calls"] = [{"type": "function", "function": function}]
        # Many templates would render such a turn as nothing, or as the word None.
        if not role or (content is None and not turn.get("tool_calls")):
            raise ValueError("a turn lacks its 'role' or its 'content'")
        if isinstance(content, list | Mapping):
            parts = list(map(self._part, content if isinstance(content, list) else [content]))
            content = parts if self._reads_parts else "".join(one.get("text", "") for one in parts)
        return turn | {"role": _ROLES.get(role, role), "content": content or ""}

    @cached_property
    def _reads_parts(self) -> bool:
        """A template for text alone fails on content in parts, or prints it as a Python list."""
        parts = [{"type": "text", "text": "Marker"}]
        with suppress(Exception):
            text = self._render([{"role": "user", "content": parts}], {})
            return bool(re.search("Marker(?!['\"])", text))
        return False

    def _part(self, part: Any) -> dict[str, Any]:
        part = {"text": part} if isinstance(part, str) else part
        kind = part.get("type") or "text"
        if any(word in kind for word in ("image", "video", "audio", "file")):
            self._left_out[f"content of the type {kind!r}, which is no text"] += 1
            return {"type": kind}
        texts = [part.get(key) for key in ("text", "value", "content", kind)]
        if (text := next((one for one in texts if isinstance(one, str)), None)) is None:
            raise ValueError(f"a part of the type {kind!r} has no 'text'")
        return {"type": "text", "text": text}

    def _render(self, turns: list[Turn], row: Row) -> str:
        tools, functions, options = (parsed(row.get(name)) for name in TEMPLATE_COLUMNS)
        if functions and not tools:
            tools = [{"type": "function", "function": function} for function in functions]
        return self._tokenizer.apply_chat_template(
            turns, tools=tools or None, tokenize=False, **options or {}
        )

    def _dropped(self, turns: list[Turn], row: Row) -> list[str]:
        """What the template leaves out of a chat, found by rendering markers in its place.

        The real text can't be searched for, since templates trim and escape it.
        """
        outline = tuple((t["role"], bool(t["content"]), "tool_calls" in t) for t in turns)
        if outline not in self._dropped_by_outline:
            markers, marked = {}, list(map(dict, turns))
            for number, turn in enumerate(marked):
                if turn["content"]:
                    marker = f"Text{number}Marker"
                    in_parts = isinstance(turn["content"], list)
                    turn["content"] = [{"type": "text", "text": marker}] if in_parts else marker
                    markers[marker] = f"the text of {turn['role']!r} turns"
                if turn.get("tool_calls"):
                    call = {"name": f"Call{number}Marker", "arguments": {}}
                    turn["tool_calls"] = [{**turn["tool_calls"][0], "function": call}]
                    markers[f"Call{number}Marker"] = "tool calls"
            text = self._render(marked, row)
            self._dropped_by_outline[outline] = [
                f"{what}, which the chat template drops"
                for marker, what in markers.items()
                if marker not in text
            ]
        return self._dropped_by_outline[outline]
