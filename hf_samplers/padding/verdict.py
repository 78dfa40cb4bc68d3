"""What the trial found, as a value that ranks share and checkpoints keep."""

from dataclasses import asdict, dataclass
from typing import Any

LAYOUTS = ("auto", "flat", "groups", "off")


@dataclass(frozen=True)
class Finding:
    """One trunk's layout, and the largest call of one kind that it was verified for."""

    layout: str
    kind: str = ""
    longest: int = 0
    width: int = 0
    source_width: int = 0
    total: int = 0


@dataclass(frozen=True)
class Verdict:
    """How a model's padding is skipped.

    Args:
        layout (`str`): `"flat"`, `"groups"` or `"off"`.
        through_head (`bool`, defaults to `False`): Whether the head and the loss skip it too.
        reason (`str`, defaults to `""`): One sentence that says why.
        trunks (`tuple[Finding, ...]`, defaults to `()`): A finding for each trunk, in the order of
            `model.modules()`. Without any, every trunk takes `layout`.
        inputs (`tuple[str, ...]`, *optional*): Names of the tensors that the model was given in
            the trial. A call with another one runs padded.
        heads (`tuple[int, ...]`, *optional*): Which of the Transformers models around the trunks
            `through_head` holds for. Defaults to every causal language model.
    """

    layout: str
    through_head: bool = False
    reason: str = ""
    trunks: tuple[Finding, ...] = ()
    inputs: tuple[str, ...] | None = None
    heads: tuple[int, ...] | None = None

    @classmethod
    def off(cls, reason: str) -> "Verdict":
        """The verdict that leaves the model as it is."""
        return cls("off", reason=reason)

    def to_dict(self) -> dict[str, Any]:
        """The verdict as JSON values."""
        return {
            **asdict(self),
            "trunks": [asdict(finding) for finding in self.trunks],
            "inputs": None if self.inputs is None else list(self.inputs),
            "heads": None if self.heads is None else list(self.heads),
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Verdict":
        """The verdict that `to_dict` gave these values for."""
        inputs, heads = values.get("inputs"), values.get("heads")
        return cls(
            values["layout"],
            values["through_head"],
            values["reason"],
            tuple(Finding(**finding) for finding in values.get("trunks", ())),
            None if inputs is None else tuple(inputs),
            None if heads is None else tuple(heads),
        )


class Unfit(Exception):
    """A call can't skip its padding in the way that was tried. The message says why."""
