"""What the log says of a run: what is saved, what is not, and the change that would save most."""

from dataclasses import dataclass, field

from ..costs import LEAST_SAVING
from ..reasons import Unsupported

PLAIN_LOOP = "the call of skip_padding"


@dataclass(frozen=True)
class Note:
    line: str
    is_saving: bool = False
    is_layout: bool = False  # it says how the backbone runs, and so may come first
    advice: str = ""
    share: float = 0  # of the work, that the advice would save


@dataclass
class Notes:
    """Each key is said once. `where` names the place in the user's code that takes our options."""

    where: str = PLAIN_LOOP
    notes: dict[str, Note] = field(default_factory=dict)
    _said: set[str] = field(default_factory=set)

    def saving(self, line: str, key: str = "", is_layout: bool = False) -> None:
        self.notes.setdefault(key or line, Note(line, True, is_layout))

    def miss(
        self, key: str, what: str, error: Unsupported, share: float = 0, is_layout: bool = False
    ) -> None:
        """`share` is that of the work which the miss costs."""
        cost = f" That is about {share:.0%} of the work." if share >= 0.005 else ""
        note = Note(f"{what} {error.happened}{cost}", False, is_layout, error.advice, share)
        self.notes.setdefault(key, note)

    def withdraw(self, *keys: str) -> None:
        for key in set(keys) - self._said:
            self.notes.pop(key, None)

    def whole(self) -> str:
        return " ".join(map(self._with_advice, self.notes.values()))

    def take_new(self) -> list[str]:
        """The first time one block, and later a line for each note."""
        new = [note for key, note in self.notes.items() if key not in self._said]
        is_first = not self._said
        self._said.update(self.notes)
        return [self._block(new)] if new and is_first else list(map(self._with_advice, new))

    def _block(self, notes: list[Note]) -> str:
        first, *others = sorted(notes, key=lambda note: not note.is_layout)
        saved = " ".join(note.line for note in others if note.is_saving)
        lines = [first.line, *([f"Saved: {saved}"] if saved else [])]
        lines += [f"Not saved: {note.line}" for note in others if note.line and not note.is_saving]
        best = max(notes, key=lambda note: (bool(note.advice), note.share))
        if best.advice and not 0 < best.share < LEAST_SAVING:
            lines.append(f"To save most: {self._spelled(best.advice)}")
        return "\n  ".join(lines)

    def _with_advice(self, note: Note) -> str:
        return f"{note.line} {self._spelled(note.advice)}".strip()

    def _spelled(self, advice: str) -> str:
        layout = "layout" if self.where == PLAIN_LOOP else "skip_padding"
        return advice.replace("{where}", self.where).replace("{layout}", layout)
