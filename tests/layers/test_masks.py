import jax.numpy as jnp
from hypothesis import given
from hypothesis import strategies as st

from flaxformer_lite.layers import causal_mask, padding_mask, segment_mask
from flaxformer_lite.layers.positions import token_positions

flags = st.lists(st.booleans(), min_size=6, max_size=6)
segment_ids = st.lists(st.integers(0, 2), min_size=6, max_size=6)


@given(st.none() | st.integers(1, 7), flags, flags, segment_ids)
def test_combined_masks_allow_what_all_allow(window, real, also_real, segments):
    mask = padding_mask(jnp.array([real])) & causal_mask(window=window) & causal_mask(window=5)
    mask &= segment_mask(jnp.array([segments])) & padding_mask(jnp.array([also_real]))
    expected = [
        [
            0 <= i - j < min(window or 5, 5) and real[j] and also_real[j] and segments[i] == segments[j]
            for j in range(6)
        ]
        for i in range(6)
    ]
    assert mask.dense(6, 6)[0].tolist() == expected


@given(flags, segment_ids.map(sorted))
def test_positions_count_real_tokens_within_a_segment(real, segments):
    expected = [sum(real[j] and segments[j] == segments[i] for j in range(i)) for i in range(6)]
    assert token_positions(jnp.array([real]), segments=jnp.array([segments]))[0].tolist() == expected


def test_fewer_queries_are_the_last_ones():
    assert causal_mask().dense(2, 4)[0].tolist() == [[True, True, True, False], [True] * 4]
