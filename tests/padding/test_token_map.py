"""The token map against brute force."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_samplers.padding.token_map import NO_TOKEN, Segments, map_tokens


@settings(max_examples=300)
@given(st.integers(0, 2**31), st.integers(1, 7), st.integers(1, 8), st.integers(0, 2))
def test_positions_show_one_token_just_if_their_rows_agree_so_far(seed, rows, width, count):
    rng = np.random.RandomState(seed)
    mask = rng.rand(rows, width) < rng.choice([0.5, 0.9, 1])
    scored = rng.rand(rows, width) < 0.2
    inputs = [rng.choice([1, 257], (rows, width), p=[0.8, 0.2]) for _ in range(count)]
    token_map, segments = map_tokens(mask, scored, inputs)

    def meaning(row, column):
        if not (mask[row, column] and inputs):
            return row, column
        real = np.flatnonzero(mask[row, : column + 1])
        return tuple((own - real[0], *(values[row, own] for values in inputs)) for own in real)

    tokens = {}
    for row, column in np.argwhere(mask | scored):
        tokens.setdefault(meaning(row, column), set()).add(token_map.slot[row, column])
    assert sorted(map(sorted, tokens.values())) == [[n] for n in range(token_map.tokens)]
    assert ((token_map.slot == NO_TOKEN) == ~(mask | scored)).all()
    assert token_map.slot.ravel()[token_map.source].tolist() == list(range(token_map.tokens))

    segments = Segments.from_array(segments.to_array())
    for token, (row, column) in enumerate(zip(*np.divmod(token_map.source, width), strict=True)):
        expected = np.flatnonzero(mask[row, : width if mask[row, column] else column])
        if token >= segments.cu_seq_q[-1]:
            assert not len(expected)
            continue
        number = np.searchsorted(segments.cu_seq_q, token, "right") - 1
        keys = slice(*segments.cu_seq_k[number : number + 2])
        assert (segments.row[number], segments.query_column[token]) == (row, column)
        assert segments.key_column[keys].tolist() == expected.tolist()
        assert segments.key_token[keys].tolist() == token_map.slot[row, expected].tolist()
        if mask[row, column]:  # aligned to the bottom right, the causal mask ends at the token
            assert segments.key_token[keys][token - segments.cu_seq_q[number + 1]] == token
