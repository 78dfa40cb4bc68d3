"""The envelope of every saved state: a kind, a format version and a checksum (`seal`)."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any


def _read_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 2 names the planner in each segment, and adds settings with defaults and a split."""
    if content["kind"] != "batches":
        return content
    segments = [
        {**part, "settings": {**part["settings"], "planner": content["planner"]}, "split": None}
        for part in content["segments"]
    ]
    return {**content, "segments": segments}


# Each reader brings the content of one released format to today's keys.
_READERS: dict[int, Callable[[Any], dict[str, Any]]] = {1: _read_format_1, 2: dict}
FORMAT = max(_READERS)


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def make_state(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = json.loads(json.dumps({"kind": kind, "format": FORMAT, **content}))
    return {**state, "seal": _digest(state)}


def read_state(kind: str, state: Any) -> dict[str, Any]:
    """The content of `state`, if it is a whole and unedited state of this kind."""
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict from state_dict(), not {type(state).__name__}.")
    version = state.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"This state has format {version}, and this hf_samplers reads formats up to {FORMAT}. "
            "Upgrade hf_samplers."
        )
    if state.get("kind") != kind:
        raise ValueError(
            f"This is not a state of kind {kind!r}: its kind is {state.get('kind')!r}. "
            "Load the dict that state_dict() of the same kind of object returned."
        )
    content = {key: value for key, value in state.items() if key != "seal"}
    if state.get("seal") != _digest(content):
        raise ValueError(
            "This state was cut or edited after it was saved. Resume from another checkpoint."
        )
    return _READERS[content["format"]](content)
