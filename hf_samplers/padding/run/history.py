"""What the checks of a run have shown. Ranks merge it after each step, and checkpoints keep it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..reasons import Reason, Unsupported


@dataclass
class History:
    """Each key names a module, a feature and a kind of call.

    `passed` has the largest numbers that a check has covered, such as the period of the run and
    the batch's width. `refused` has the name of a `Reason` and its detail. A refusal is final.
    """

    passed: dict[str, list[int]] = field(default_factory=dict)
    refused: dict[str, list[str]] = field(default_factory=dict)
    credit: float = 0  # the tokens that skipping has saved, less those that checks have cost

    def is_due(self, key: str, *numbers: int) -> bool:
        covered = self.passed.get(key)
        return covered is None or any(new > old for new, old in zip(numbers, covered, strict=True))

    def record(self, key: str, *numbers: int) -> None:
        self.passed[key] = list(map(max, numbers, self.passed.get(key, numbers)))

    def highest(self, key: str) -> int:
        return self.passed.get(key, [0])[0]

    def refuse(self, key: str, error: Unsupported) -> None:
        self.refused.setdefault(key, [error.reason.name, error.detail])

    def refusal(self, key: str) -> Unsupported | None:
        if key not in self.refused:
            return None
        name, detail = self.refused[key]
        return Unsupported(Reason[name], detail)

    def merge(self, others: Iterable[Mapping[str, Any]]) -> None:
        """Take in the `to_dict` of every rank, or of a checkpoint."""
        for other in others:
            for key, numbers in other["passed"].items():
                self.record(key, *numbers)
            for key, refusal in other["refused"].items():
                if refusal[0] in Reason.__members__:  # a reason that is gone no longer holds
                    self.refused.setdefault(key, refusal)

    def to_dict(self) -> dict[str, Any]:
        return {"passed": dict(self.passed), "refused": dict(self.refused), "credit": self.credit}
