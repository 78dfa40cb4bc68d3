"""One setting's value, made plain or refused by its name."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_int(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    """Return `value` as a plain int, or raise naming the setting."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    number = int(value)
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most:,}"
        raise ValueError(f"{name} must be {bound}, not {number}.")
    return number


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` as a finite float above zero, or raise naming the setting."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        bound = "0 or more" if or_zero else "above 0"
        raise ValueError(f"{name} must be a finite number, {bound}, not {value}.")
    return number


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def check_cost(name: str, value: Any) -> str | tuple[str, ...]:
    given = value if isinstance(value, list | tuple) and value else [value]
    kinds = tuple(check_choice(name, kind, ("padded", "sum")) for kind in given)
    return kinds if len(set(kinds)) > 1 else kinds[0]


def check_scales(name: str, value: Any) -> tuple[float, ...]:
    return tuple(check_positive(name, scale) for scale in np.atleast_1d(value).tolist())


def check_shares(name: str, value: Any) -> tuple[tuple[str, float], ...]:
    is_pairs = isinstance(value, list | tuple) and all(np.shape(pair) == (2,) for pair in value)
    if not (isinstance(value, Mapping) or is_pairs):
        raise TypeError(f"{name} must be a dict from source to share, not {value!r}.")
    by_name = {
        str(source): check_positive(f"The share of {source!r}", share, or_zero=True)
        for source, share in dict(value).items()
    }
    if len(by_name) < len(value) or not any(by_name.values()):
        raise ValueError(
            f"{name} must name each source once and have a share above 0, not {value!r}."
        )
    return tuple(sorted(by_name.items()))
