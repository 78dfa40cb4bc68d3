"""What a preference pair costs in TRL's trainers. The trainers and the report share this rule."""

from collections.abc import Sequence

import numpy as np

PROMPT = "prompt_ids"  # a reward model has none, since its answers include the prompt
ANSWERS = ["chosen_ids", "rejected_ids"]
PAIRS = "preference pairs"  # takes the place of a column's name


def pair_columns(present: Sequence[str]) -> list[str]:
    """The columns that make a pair. Empty for other data, or where a stored length counts."""
    if "length" in present or not all(name in present for name in ANSWERS):
        return []
    return [name for name in (PROMPT, *ANSWERS) if name in present]


def as_pairs(
    max_length: int | None, lengths: np.ndarray, names: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Chosen and rejected each follow the prompt, and are padded together in one tensor."""
    if set(names) - {PROMPT} != set(ANSWERS):
        return lengths, names
    is_answer = np.isin(names, ANSWERS)
    longer = lengths[:, ~is_answer].sum(axis=1) + lengths[:, is_answer].max(axis=1)
    return 2 * (longer if max_length is None else np.minimum(longer, max_length)), [PAIRS]
