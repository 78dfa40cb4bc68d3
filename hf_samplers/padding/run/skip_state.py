"""What the parts that skip padding share while they are on a model."""

from dataclasses import dataclass, field
from math import inf

import torch
from torch import nn

from ..host import HostCopies
from ..outputs.missing import BACKBONE
from ..reasons import Reason, Unsupported
from .ahead import Ahead
from .history import History
from .notes import Notes

LAYOUTS = ("auto", "flat", "groups", "off")
_FINAL = ("READS_PADDING", "UNTESTED_READER")


class TooLargeError(torch.OutOfMemoryError):
    """The call hasn't run."""


@dataclass(frozen=True)
class SkipOptions:
    layout: str = "auto"
    share_prefixes: bool = True
    group_cost: float | None = None
    # The batches are sized by their real tokens, so a padded one may not fit in memory.
    must_skip: bool = False
    most_tokens: float = inf  # a call of several rows that would cost more raises `TooLargeError`

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            choices = ", ".join(LAYOUTS)
            raise ValueError(f"skip_padding must be one of {choices}, not {self.layout!r}.")
        if self.group_cost is not None and not self.group_cost >= 0:
            raise ValueError(f"group_cost must be 0 or more tokens, not {self.group_cost}.")

    @property
    def is_forced(self) -> bool:
        """Whether to skip also in batches that an accelerator would run no faster for it."""
        return self.must_skip or self.is_named

    @property
    def is_named(self) -> bool:
        """A named layout is the user's word that their code treats all positions alike."""
        return self.layout != "auto"


@dataclass
class Work:
    """What the backbones computed in passes with gradients."""

    real: float = 0  # tokens
    computed: float = 0  # positions
    padded: float = 0  # positions that the stock run computes
    shared: float = 0  # real tokens that another row's stood for
    is_complete: bool = True  # false if a call ran whose mask wasn't read

    def add(self, other: "Work", is_filler: bool = False) -> None:
        self.real += 0 if is_filler else other.real
        self.computed += other.computed + (other.shared if is_filler else 0)
        self.padded += other.padded
        self.shared += 0 if is_filler else other.shared
        self.is_complete &= other.is_complete


@dataclass
class SkipState:
    """What reads the outputs is known by what it has needed so far: see `missing.py`."""

    options: SkipOptions
    history: History = field(default_factory=History)
    host: HostCopies = field(default_factory=HostCopies)
    work: Work = field(default_factory=Work)
    period: int = 0  # of the run. Each check is repeated once in each period
    horizon: int = 1  # the batches that a check will serve, if it is made now
    tolerance: float = 2e-5  # the widest that a backbone's check has measured
    in_dry_run: bool = False
    checks_any_batch: bool = False  # also one with too little to skip
    purpose: str = ""  # names the reader, with the backbone's mode. "" speaks for all readers
    is_own_loop: bool = True  # else a trainer's, which shows where a batch ends
    observes: bool = False  # whether a reader's first batch runs padded, to learn what it needs
    has_tested_loss: bool = False
    is_row_wise: bool = False  # whether that loss adds up terms of one row each
    ahead: Ahead | None = None
    is_tested: bool = False  # whether no other code gets the outputs of the present call
    has_drawn: bool = False  # whether a pass has drawn without gradients, and so may be repeated
    # The masks of such passes that ran padded to save a check, as their repeats then must.
    unpaid: set[bytes] = field(default_factory=set)
    # What readers have needed, by backbone and key. It counts only after `commit`.
    sightings: dict[tuple[str, str], int] = field(default_factory=dict)
    layouts: dict[str, str] = field(default_factory=dict)  # of each backbone's latest call
    padding_share: float = 0  # of the latest call
    notes: Notes = field(default_factory=Notes)
    last_error: Unsupported | None = None  # why the latest padded call ran padded

    @property
    def may_share_draws(self) -> bool:
        """Rows that share dropout masks leave only a sum over rows its expected gradient."""
        return self.is_row_wise and self.is_tested

    def note_padded(self, error: Unsupported, share: float = 0) -> None:
        """`share` is the padding's in the call."""
        name, refused = error.reason.name, [name for name, _ in self.history.refused.values()]
        is_final = name in (*refused, *_FINAL)
        self.notes.miss(
            name, "off." if is_final else "some batches run padded.", error, share, True
        )

    def reader(self, backbone: str, module: nn.Module) -> "Reader":
        # In training, a pass without gradients and its repeat must draw the same dropout masks.
        mode = "training" if module.training else f"gradients {torch.is_grad_enabled()}"
        key = f"{self.purpose} {mode}" if self.purpose else ""
        return Reader(self.history, self.sightings, backbone, key)

    def commit(self) -> None:
        """Let later calls go by what has been seen."""
        for (backbone, key), level in self.sightings.items():
            self.history.record(f"{backbone}: {key}", level)
            if key.startswith("needs") and level == BACKBONE:
                self.layouts[backbone], self.last_error = "off", Unsupported(Reason.READS_PADDING)
                self.notes.withdraw(*LAYOUTS, "labels", "mixers")
                self.note_padded(self.last_error, self.padding_share)
        self.sightings.clear()
        self.unpaid.clear()
        self.has_drawn = False


@dataclass(frozen=True)
class Reader:
    """The code that gets one backbone's outputs in one kind of pass."""

    history: History
    sightings: dict[tuple[str, str], int]
    backbone: str
    key: str

    def known(self, fact: str) -> int:
        return max(self.history.highest(f"{self.backbone}: {fact} {key}") for key in ("", self.key))

    def note(self, fact: str, value: int = 1) -> None:
        key = self.backbone, f"{fact} {self.key}"
        self.sightings[key] = max(value, self.sightings.get(key, 0))

    def note_need(self, level: int) -> None:
        self.note("needs", level) if level else self.note("reads logits")
