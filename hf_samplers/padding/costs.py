"""Whether skipping saves more than it costs. The rules count tokens, and never read a clock."""

from collections.abc import Sequence

from .token_map import Segments

# Below this share, moving tokens costs more time and memory than it saves.
LEAST_SAVING = 0.04
# Published timings show BERT-base, with 7 million weights a layer, no faster below 2,500 tokens.
_FLOOR_MULTIPLY_ADDS = 2500 * 7e6
_HIGHEST_FLOOR = 5000  # tokens; those timings aren't stretched further than this
_MORE_LAUNCHES = 1.3  # ours ÷ the stock pass's
OVERHEAD = 0.1  # removing up to this share of the positions pays for no check
MIXERS = 0.25  # of a position's cost, which remains where rows are kept
PASS = 32  # tokens that a CPU could compute while it reads the weights for one more pass
FREE_CHECK = 2e8  # multiply-adds, which take less time than the rest of any step
_GATHER_COST = 16  # multiply-adds, for each feature of a key


def launch_floor(weights_per_layer: float) -> float:
    """The tokens below which a pass on an accelerator is bound by launching its kernels."""
    return min(_FLOOR_MULTIPLY_ADDS / weights_per_layer, _HIGHEST_FLOOR)


def with_mixers(tokens: int, positions: int) -> int:
    """In tokens, the cost of a pass whose mixers run on `positions`."""
    return round(tokens + MIXERS * max(0, positions - tokens))


def is_faster(passes: Sequence[float], positions: float, floor: float) -> bool:
    """Whether passes of these many tokens beat one padded pass of `positions`."""
    ours = sum(max(tokens, _MORE_LAUNCHES * floor) for tokens in passes)
    return ours < (1 - LEAST_SAVING) * positions


def sharing_pays(
    segments: Segments, shared: int, hidden_size: int, weights_per_layer: float
) -> bool:
    """A row that shares its prefix gathers its keys, and can't skip the half that lies ahead."""
    queries, keys = segments.query_counts.astype(float), segments.key_counts.astype(float)
    pairs = ((queries - keys / 2) * keys)[queries < keys].sum()
    cost = hidden_size * (_GATHER_COST * keys.sum() + 2 * pairs) / weights_per_layer
    return bool(shared - max(cost, 0) > LEAST_SAVING * (queries.sum() + shared))
