"""Epochs in which each source of rows has a given share of the tokens."""

import math
from dataclasses import dataclass

import numpy as np

from .. import cost, seeds
from ..buckets import shuffle_within, to_buckets
from ..settings import Settings
from ..table import CostTable

TOLERANCE = 0.01  # between a source's share of an epoch's tokens and the one that was asked for
_TRIES = 300  # before training: shares that none of so many draws meets are refused
_TRIES_IN_AN_EPOCH = 3000  # and then it takes the draw that was found before training


@dataclass(frozen=True, eq=False)
class Sources:
    """Row i is from the source `names[ids[i]]`. The names are sorted, and each has a row."""

    ids: np.ndarray
    names: tuple[str, ...]


@dataclass(frozen=True)
class SourceShare:
    """One source's part in every epoch."""

    name: str
    rows: int  # in the data set, but for the dropped ones
    share: float  # of the tokens, as asked for
    draws_per_row: float  # on average


class Mixture:
    """Draws `count` rows. A source gives each of its rows equally often, and a few once more."""

    def __init__(self, table: CostTable, settings: Settings, sources: Sources, count: int) -> None:
        self.names, self.count = sources.names, count
        self._tokens = cost.total(cost.scaled(table.lengths, settings)).astype(np.float64)
        rows, ids = table.kept, sources.ids[table.kept]
        self._sizes = np.bincount(ids, minlength=len(self.names))
        totals = np.bincount(ids, self._tokens[rows], len(self.names))
        self._shares = _shares(self.names, totals, settings)
        self._draws = _draws(self._shares, totals / np.maximum(self._sizes, 1), count)
        self._copies, self._extras = np.divmod(self._draws, np.maximum(self._sizes, 1))
        self._base_tokens = self._copies * totals
        self._base = np.repeat(rows, self._copies[ids])
        # The rows lie by source and then by length, and the extra draws are spread along them.
        tokens = self._tokens[rows]
        lengths = to_buckets(np.maximum(tokens, tokens[tokens > 0].min())[:, None], 0.01, 1)
        keys = ids.astype(np.int64) * len(lengths.maxima) + lengths.ids
        self._order = rows[np.argsort(keys, kind="stable")]
        self._alike = np.unique(keys, return_counts=True)[1]
        self._proven, found = self._pick(seeds.generator(settings.seed, seeds.MIXTURE), _TRIES)
        if not self._is_met(found):
            worst = np.argmax(np.abs(found - self._shares))
            raise ValueError(
                f"An epoch of {count} rows can't meet the mixture's shares within 1 point: "
                f"{self.names[worst]!r} gets {found[worst]:.1%} of the tokens, not "
                f"{self._shares[worst]:.1%}. Raise num_samples, or split the longest rows."
            )

    @property
    def summary(self) -> list[SourceShare]:
        per_row = self._draws / np.maximum(self._sizes, 1)
        columns = (self._sizes.tolist(), self._shares.tolist(), per_row.tolist())
        return [SourceShare(*source) for source in zip(self.names, *columns, strict=True)]

    def rows(self, rng: np.random.RandomState) -> np.ndarray:
        extra, found = self._pick(rng, _TRIES_IN_AN_EPOCH)
        return np.concatenate([self._base, extra if self._is_met(found) else self._proven])

    def _is_met(self, found: np.ndarray) -> bool:
        return bool(np.abs(found - self._shares).max() <= TOLERANCE)

    def _pick(self, rng: np.random.RandomState, tries: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are drawn once more, and the shares, of the first try that meets those."""
        order = shuffle_within(self._order, self._alike, rng)
        source = np.repeat(np.arange(len(self.names)), self._extras)
        index = np.arange(len(source)) - (np.cumsum(self._extras) - self._extras)[source]
        start, size = (np.cumsum(self._sizes) - self._sizes)[source], self._sizes[source]
        for _ in range(tries):
            # Evenly spaced points give every row the same chance, and each epoch the same lengths.
            offset = rng.randint(np.maximum(self._sizes, 1), dtype=np.int64)[source]
            extra = order[start + (index * size + offset) // self._extras[source]]
            tokens = self._base_tokens + np.bincount(source, self._tokens[extra], len(self.names))
            found = tokens / (math.fsum(tokens) or 1)
            if self._is_met(found):
                break
        return extra, found


def _shares(names: tuple[str, ...], tokens: np.ndarray, settings: Settings) -> np.ndarray:
    """Each source's share of an epoch's tokens, given the `tokens` that it has."""
    if not tokens.any():
        raise ValueError("A mixture shares out tokens, and every row has length 0.")
    if settings.mixture_temperature is not None:
        power = 1 / settings.mixture_temperature
        weights = [part**power for part in (tokens / tokens.max()).tolist()]
        return np.array(weights) / math.fsum(weights)
    given = dict(settings.mixture_shares or ())
    if unknown := sorted(given.keys() - set(names)):
        raise ValueError(
            f"mixture_shares names {_few(unknown)}, which no row has. The data set's sources are "
            f"{_few(list(names))}."
        )
    if missing := [name for name in names if name not in given]:
        raise ValueError(
            f"mixture_shares has no share for {_few(missing)}. Give every source one; 0 leaves "
            "it out."
        )
    if empty := [name for source, name in enumerate(names) if given[name] and not tokens[source]]:
        raise ValueError(
            f"The rows of {_few(empty)} are all empty or dropped, so they can't have a share of "
            "the tokens. Give them a share of 0, or raise the limit that drops them."
        )
    return np.array([given[name] for name in names]) / math.fsum(given.values())


def _few(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:20]))
    return f"{shown} and {len(names) - 20} more" if len(names) > 20 else shown


def _draws(shares: np.ndarray, means: np.ndarray, count: int) -> np.ndarray:
    """Whole numbers of rows, `count` in all, whose tokens come near the `shares`."""
    exact = shares / np.where(shares > 0, means, 1)
    exact *= count / math.fsum(exact)
    draws = np.floor(exact).astype(np.int64)
    # Rounding hurts most where rows are long, so those go to the nearest number, and the source
    # with the shortest rows takes up the difference, if it has the rows for that.
    nearest = np.rint(exact).astype(np.int64)
    nearest[np.argmin(np.where(nearest > 0, means, np.inf))] += count - nearest.sum()
    draws[np.argsort(draws - exact, kind="stable")[: count - draws.sum()]] += 1

    def error(option: np.ndarray) -> float:
        is_valid = option.min() >= 0 and not option[shares == 0].any()
        tokens = option * means
        return float(np.abs(tokens / math.fsum(tokens) - shares).max()) if is_valid else math.inf

    return min(draws, nearest, key=error)
