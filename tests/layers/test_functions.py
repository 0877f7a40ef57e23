import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxformer_lite import layers
from tests import reference
from tests.helpers import assert_close, assert_matches_reference, normal, random_params

X, MEMORY = normal(2, 5, 8), normal(2, 3, 8, seed=1)
STEPS = np.arange(5)[None]


def self_attention(**options):
    return (
        random_params(layers.attention_specs(8, 4, **options)),
        lambda p, x: layers.multi_head_attention(p, x, heads=4, mask=layers.causal_mask()),
        lambda p, x: np.stack([reference.attention(p, row, row, 4, lambda i, j: j <= i) for row in x]),
    )


def network(activation, gated):
    return (
        random_params(layers.feed_forward_specs(8, 12, gated=gated, bias=not gated)),
        functools.partial(layers.feed_forward, activation=activation),
        functools.partial(reference.feed_forward, activation=activation),
    )


FUNCTIONS = {
    "attention": self_attention(bias=True),
    "grouped attention with qk-norm": self_attention(kv_heads=2, head_dim=6, qk_norm=True),
    "cross-attention": (
        random_params(layers.attention_specs(8, 2)) | {"memory": MEMORY},
        lambda p, x: layers.multi_head_attention(p, x, heads=2, memory=p["memory"]),
        lambda p, x: np.stack(
            [reference.attention(p, x[b], p["memory"][b], 2, lambda i, j: True) for b in (0, 1)]
        ),
    ),
    "dot product": (
        {"keys": MEMORY, "values": MEMORY**2},
        lambda p, x: layers.dot_product_attention(x[None], p["keys"][None], p["values"][None])[0],
        lambda p, x: np.stack(
            [reference.one_head(x[h], p["keys"][h], p["values"][h], lambda i, j: True) for h in (0, 1)]
        ),
    ),
    "layer norm": (
        random_params(layers.norm_specs(8, bias=True)),
        layers.layer_norm,
        lambda p, x: reference.norm(p, x, "layer"),
    ),
    "rms norm": (
        random_params(layers.norm_specs(8)),
        layers.rms_norm,
        lambda p, x: reference.norm(p, x, "rms"),
    ),
    "rotary": (
        {},
        lambda p, x: layers.rotary_positions(x[None], jnp.asarray(STEPS))[0],
        lambda p, x: np.stack([reference.rotate(row) for row in x]),
    ),
    "sinusoidal": (
        {},
        lambda p, x: x + layers.sinusoidal_positions(jnp.asarray(STEPS), 8),
        lambda p, x: x + reference.sinusoids(5, 8),
    ),
    **{name: network(name, False) for name in reference.ACTIVATIONS},
    **{f"gated {name}": network(name, True) for name in ("silu", "gelu_tanh")},
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_matches_the_formula_under_jit_grad_vmap_and_pmap(name):
    params, ours, formula = FUNCTIONS[name]
    assert_matches_reference(ours, formula, params, X)
    inputs = np.stack([X, 2 * np.asarray(X)])
    expected = np.stack([formula(jax.device_get(params), x) for x in inputs])
    assert_close(jax.jit(jax.vmap(ours, (None, 0)))(params, inputs), expected, 5e-4)
    assert_close(jax.pmap(ours, in_axes=(None, 0))(params, inputs), expected, 5e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_row_that_sees_nothing_gives_zeros_and_finite_gradients(dtype):
    x = normal(2, 2, 4, 8).astype(dtype)
    mask = layers.padding_mask(jnp.array([[False] * 4, [True] * 4]))
    out, pull_back = jax.vjp(lambda x: layers.dot_product_attention(x, x, x, mask=mask), x)
    assert not out[0].any() and out[1].any()
    assert jnp.isfinite(pull_back(out + 1)[0]).all()


def test_dropout_keeps_the_mean_and_is_independent_across_rows_sites_and_neighbours():
    ones, key = jnp.ones((4, 50_000)), jax.random.key(3)
    first, second = (np.asarray(layers.dropout(ones, key, rate=0.3, site=site)) for site in (0, 1))
    assert_close(np.unique(first), np.array([0, 1 / 0.7]))
    assert abs((first == 0).mean() - 0.3) < 0.005
    correlations = np.corrcoef([*first, *second, np.roll(first[0], 1), np.roll(first[0], 128)])
    assert np.abs(correlations - np.eye(10)).max() < 0.02


def test_attention_dropout_acts_on_the_weights():
    x, identity = normal(1, 1, 8, 8), jnp.eye(8)[None, None]
    drop = functools.partial(layers.dropout, key=jax.random.key(0), rate=0.5)
    weights = np.asarray(layers.dot_product_attention(x, x, identity))
    dropped = np.asarray(layers.dot_product_attention(x, x, identity, dropout=drop))
    assert 10 < (dropped == 0).sum() < 54
    assert_close(dropped[dropped > 0], 2 * weights[dropped > 0])


@pytest.mark.parametrize("causal", [True, False])
def test_relative_buckets(causal):
    places = jnp.arange(200)[None]
    found = layers.relative_position_bias(jnp.arange(32.0)[:, None], places, places, causal=causal)[0, 0]
    expected = [[reference.bucket(i, j, 32, 128, causal) for j in range(200)] for i in range(200)]
    assert found.tolist() == expected


def test_an_array_starts_from_its_declared_distribution_whatever_its_neighbours():
    spec = layers.Param((200, 100), ("a", "b"), mean=1.0, std=0.5)
    alone = layers.initialize(jax.random.key(0), {"w": spec})
    together = layers.initialize(jax.random.key(0), {"v": spec, "w": spec})
    assert (alone["w"] == together["w"]).all() and (together["v"] != together["w"]).any()
    assert_close([alone["w"].mean(), alone["w"].std()], [1.0, 0.5], 0.01)


def test_a_bfloat16_dense_layer_and_its_gradients_are_the_exact_ones_rounded():
    x, kernel, d_out = normal(6, 8).astype(jnp.bfloat16), normal(8, 3, seed=1), normal(6, 3, seed=2)
    out, pull_back = jax.vjp(lambda x, kernel: layers.dense({"kernel": kernel}, x), x, kernel)
    found = [out, *pull_back(d_out.astype(jnp.bfloat16))]
    assert [array.dtype for array in found] == [jnp.bfloat16, jnp.bfloat16, jnp.float32]
    x, kernel, d_out = (np.asarray(array, np.float64) for array in (x, kernel, d_out))
    assert_close(
        [np.asarray(a, np.float64) for a in found], [x @ kernel, d_out @ kernel.T, x.T @ d_out], 0.02
    )


def test_one_token_through_a_large_dense_layer():
    x, kernel = normal(1, 520), normal(520, 512, seed=1) / 23
    assert_close(layers.dense({"kernel": kernel}, x), np.asarray(x, np.float64) @ np.asarray(kernel))
