"""What the parts that skip padding share while they are on a model."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..base.overrides import overriding
from .history import History
from .host import HostCopies
from .reasons import Reason, Unsupported
from .tape import Tape
from .watch import Watch

LAYOUTS = ("auto", "flat", "groups", "off")
# Operations. Recording a loop over positions, as in a CRF, would slow down every step.
_SHORT_TAPE = 300


@dataclass(frozen=True)
class SkipOptions:
    layout: str = "auto"
    share_prefixes: bool = True
    group_cost: float | None = None
    # The batches are sized by their real tokens, so a padded one may not fit in memory.
    must_skip: bool = False

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            choices = ", ".join(LAYOUTS)
            raise ValueError(f"skip_padding must be one of {choices}, not {self.layout!r}.")
        if self.group_cost is not None and not self.group_cost >= 0:
            raise ValueError(f"group_cost must be 0 or more tokens, not {self.group_cost}.")

    @property
    def is_forced(self) -> bool:
        """Whether to skip also in batches that an accelerator would run no faster for it."""
        return self.must_skip or self.layout != "auto"


@dataclass
class Work:
    """What the backbones computed in passes with gradients."""

    real: float = 0  # tokens
    computed: float = 0  # positions
    shared: float = 0  # real tokens that another row's stood for
    is_complete: bool = True  # false if a call ran whose mask wasn't read

    def add(self, other: "Work", is_filler: bool = False) -> None:
        self.real += 0 if is_filler else other.real
        self.computed += other.computed + (other.shared if is_filler else 0)
        self.shared += 0 if is_filler else other.shared
        self.is_complete &= other.is_complete


class Notes:
    """Lines for the log. Each is said once, and so is each `key`."""

    def __init__(self) -> None:
        self.lines: dict[str, str] = {}
        self._said: set[str] = set()

    def add(self, line: str, key: str = "") -> None:
        self.lines.setdefault(key or line, line)

    def has_said(self, key: str) -> bool:
        return key in self._said

    def withdraw(self, *keys: str) -> None:
        for key in set(keys) - self._said:
            self.lines.pop(key, None)

    def take_new(self) -> list[str]:
        new = [line for key, line in self.lines.items() if key not in self._said]
        self._said.update(self.lines)
        return new


@dataclass
class SkipState:
    options: SkipOptions
    history: History = field(default_factory=History)
    host: HostCopies = field(default_factory=HostCopies)
    watch: Watch = field(default_factory=Watch)
    work: Work = field(default_factory=Work)
    period: int = 0  # of the run. Each check is repeated once in each period
    tolerance: float = 2e-5  # the widest that a backbone's check has measured
    in_dry_run: bool = False
    in_evaluation: bool = False
    checks_any_batch: bool = False  # also one with too little to skip
    observes_first: bool = True  # whether a backbone runs padded until its use has been watched
    allows_unwatched: bool = False  # whether a pass without gradients may return placeholders
    was_denied: bool = False  # whether such a pass ran padded for that reason alone
    denied_shape: tuple[int, ...] = ()  # the rows and the width of the latest one
    is_observing: bool = False  # whether a pass of this step ran padded in order to be watched
    # Of passes that drew random numbers while they ran padded and without gradients.
    padded_masks: deque[int] = field(default_factory=lambda: deque(maxlen=1024))
    layouts: dict[str, str] = field(default_factory=dict)  # of each backbone's latest call
    notes: Notes = field(default_factory=Notes)
    last_error: Unsupported | None = None  # why the latest padded call ran padded

    def note_padded(self, reason: Reason, detail: str = "") -> None:
        refused = (name for name, _ in self.history.refused.values())
        is_final = reason.name in refused and reason is not Reason.NO_GRADIENT
        opening = "off." if is_final else "some batches run padded."
        self.notes.add(f"{opening} {reason.explain(detail)}", key=reason.name)

    def check_placeholders(self, backbone: str, shape: tuple[int, ...]) -> bool:
        """Whether a backbone may return placeholders now, or must first be observed padded.

        Raises `Unsupported` if it may not.
        """
        if refusal := self.placeholders_refusal(backbone):
            raise refusal
        if torch.is_grad_enabled():
            if not self.observes_first:
                self.history.record(f"{backbone}: observed")
            return f"{backbone}: observed" in self.history.passed
        if not self.allows_unwatched:
            self.was_denied = True
            self.denied_shape = shape
            raise Unsupported(Reason.NO_GRADIENT)
        return True

    def placeholders_refusal(self, backbone: str) -> Unsupported | None:
        return self.history.refusal(f"{backbone}: placeholders")

    def refuse_placeholders(self, backbone: str, error: Unsupported) -> None:
        self.history.refuse(f"{backbone}: placeholders", error)
        self.layouts[backbone] = "off"
        self.last_error = error
        self.notes.withdraw(*LAYOUTS)
        self.note_padded(error.reason, error.detail)

    def stop_observing(self) -> bool:
        """After running out of memory: whether that was in a pass that could have skipped."""
        if not (self.is_observing and self.observes_first):
            return False
        self.observes_first = self.is_observing = False
        self.watch.clear()
        self.notes.add("The first step doesn't fit in memory padded, so it skips its padding too.")
        return True

    @contextmanager
    def taping(self, device: torch.device) -> Iterator[None]:
        """Look for a use of padding without a gradient, in the user's code around one batch."""
        most = math.inf if self.history.is_due("tape", self.period) else _SHORT_TAPE
        with Tape(device, most) as tape, overriding(self.watch, tape=tape):
            yield
            self._play_tape()

    def _play_tape(self) -> None:
        """Once in each period, for each set of operations."""
        tape = self.watch.tape
        if tape is None or not tape.backbones:
            return
        self.history.record("tape", self.period)
        if not tape.has_left_the_graph:
            return
        key = f"tape {tape.signature}"
        if self.history.is_due(key, self.period):
            self.history.record(key, self.period)
            self.watch.play(tape)

    def take_sightings(self) -> bool:
        """Enter what the watch saw in the history. Returns whether the step's gradient is wrong."""
        self._play_tape()  # DeepSpeed asks before its update, while the batch is still being taped
        seen = self.watch.collect()
        for backbone in seen.observed:
            self.history.record(f"{backbone}: observed")
        refused = dict.fromkeys(seen.detached, Reason.DETACHED)
        refused |= dict.fromkeys(seen.read_on_tape, Reason.READS_WITHOUT_GRADIENT)
        refused |= dict.fromkeys(seen.read_padding, Reason.READS_PADDING)
        for backbone, reason in refused.items():
            self.refuse_placeholders(backbone, Unsupported(reason))
        self.is_observing = False
        return seen.is_wrong
