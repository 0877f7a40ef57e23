"""One contract for every kernel: the plain one's values and gradients, under every mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.layers import Mask, causal_mask, dot_product_attention, padding_mask, segment_mask
from flaxformer_lite.layers.kernels.blockwise import blockwise_attention
from flaxformer_lite.layers.kernels.choice import choose_kernel, kernel_attention
from flaxformer_lite.layers.kernels.cudnn import cudnn_attention
from flaxformer_lite.layers.kernels.grouped import grouped_matmul
from flaxformer_lite.layers.kernels.products import Transposed, matmul
from flaxformer_lite.layers.kernels.splash import splash_attention
from tests.helpers import assert_close, assert_matches_reference, normal, pretending

PLACES = np.arange(256)
PADDING = padding_mask(jnp.array([PLACES >= 40, PLACES < 0]))  # Some queries see nothing.
SEGMENTS = segment_mask(jnp.array([PLACES // 100, PLACES // 30]))
MASKS = {
    "none": Mask(),
    "causal": causal_mask(),
    "window": causal_mask(window=50),
    "two-sided window": Mask(window=50),
    "padding": PADDING,
    "segments": SEGMENTS,
    "packed": causal_mask(window=70) & segment_mask(jnp.array([PLACES // 100 << 20, -(PLACES % 7)])),
    "a segment to each token": segment_mask(jnp.array([PLACES, PLACES[::-1]])),
    "segments without keys": segment_mask(
        SEGMENTS.key_segments, key_segments=2 * SEGMENTS.key_segments[::-1]
    ),
    "all": causal_mask(window=70) & PADDING & SEGMENTS,
}
KERNELS = {
    "blockwise": functools.partial(blockwise_attention, block=48),
    "splash": splash_attention,
    "cudnn's call, run by XLA": functools.partial(cudnn_attention, implementation="xla"),
}


def outputs_and_gradients(kernel, mask, queries=256, keys=256):
    inputs = normal(2, 4, queries, 16), normal(2, 2, keys, 16, seed=1), normal(2, 2, keys, 16, seed=2)

    @jax.jit
    def run(*inputs):
        out, pull_back = jax.vjp(functools.partial(kernel, mask=mask, scale=0.3), *inputs)
        return out, pull_back(jnp.cos(inputs[0]))

    with jax.numpy_rank_promotion("allow"):  # JAX's own kernels rely on it.
        return run(*inputs)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_equals_the_plain_one(kernel, mask):
    assert_close(
        *(outputs_and_gradients(each, MASKS[mask]) for each in (KERNELS[kernel], dot_product_attention))
    )


@pytest.mark.parametrize("name", ["none", "causal", "packed", "segments"])
def test_splash_takes_any_length(name):
    mask = jax.tree.map(lambda rule: rule[:, :104], MASKS[name])
    assert_close(
        *(outputs_and_gradients(each, mask, 104, 104) for each in (splash_attention, dot_product_attention))
    )


def test_a_cpu_takes_long_unmasked_heads_one_at_a_time():
    inputs = [normal(2, 2, 800, 4, seed=seed) for seed in range(3)]

    def both(kernel):
        return jax.jit(jax.value_and_grad(lambda x: (kernel_attention(*x, kernel=kernel) ** 2).sum()))

    assert "2x2x800x800" not in both("auto").lower(inputs).as_text().replace("x1x", "x")
    assert_close(both("auto")(inputs), both("plain")(inputs))


def test_blockwise_with_fewer_queries_than_keys():
    mask = causal_mask(window=60)
    assert_close(
        *(outputs_and_gradients(each, mask, 70) for each in (KERNELS["blockwise"], dot_product_attention))
    )


def test_blockwise_never_touches_blocks_of_other_segments():
    x, mask = normal(1, 1, 256, 4), segment_mask(jnp.array([PLACES // 128]))
    poisoned = np.where(PLACES[:, None] < 128, np.nan, x)
    out = blockwise_attention(x, x, jnp.asarray(poisoned), mask=mask, scale=0.5, block=64)
    assert_close(out[:, :, 128:], dot_product_attention(*[x[:, :, 128:]] * 3))


def test_blockwise_never_touches_blocks_outside_the_window():
    x = normal(1, 1, 256, 8)
    out = blockwise_attention(
        x, x, x.at[:, :, :32].set(jnp.nan), mask=causal_mask(window=32), scale=1.0, block=32
    )
    assert jnp.isnan(out[:, :, :32]).all() and jnp.isfinite(out[:, :, 64:]).all()


def shaped(length, dtype=jnp.bfloat16):
    return jnp.zeros((1, 1, length, 8), dtype)


@pytest.mark.parametrize(
    ("platform", "length", "expected"),
    [
        ("tpu", 256, "splash"),
        ("tpu", 64, "plain"),
        ("tpu", 2001, "splash"),
        ("cpu", 256, "plain"),
        ("cpu", 2048, "blockwise"),
        ("gpu", 33, "plain"),
        ("gpu", 32, "cudnn"),
    ],
)
def test_auto_passes_over_kernels_that_cannot_serve(platform, length, expected):
    with pretending(platform, 9.0 * (platform == "gpu")):
        assert choose_kernel("auto", shaped(length), shaped(length), Mask()) == expected


@pytest.mark.parametrize(
    ("kernel", "x", "options", "reason"),
    [
        ("splash", shaped(128), {"weights_wanted": True}, "tap"),
        ("blockwise", shaped(8), {"dropout": lambda x: x}, "dropout"),
        ("cudnn", shaped(8, jnp.float32), {}, "bfloat16"),
        ("cudnn", shaped(8), {}, "NVIDIA"),
    ],
)
def test_a_named_kernel_says_why_it_cannot(kernel, x, options, reason):
    with pytest.raises(fl.UserError, match=reason):
        kernel_attention(x, x, x, kernel=kernel, **options)
    assert kernel_attention(x, x, x, kernel="auto", **options).shape == x.shape


def test_auto_builds_no_long_dense_mask_for_cudnn():
    masks = Mask(causal=True, window=256), Mask(window=256)
    with pretending("gpu", 9.0):
        assert [choose_kernel("auto", shaped(2048), shaped(2048), mask) for mask in masks] == [
            "cudnn",
            "blockwise",
        ]


@pytest.mark.parametrize("sizes", [[0, 300, 1, 0, 130], [431, 0, 0, 0, 0], [1, 0, 0, 0, 1]])
def test_a_grouped_product_gives_each_row_its_groups_matrix(sizes):
    groups = np.repeat(np.arange(5), sizes)
    assert_matches_reference(
        lambda x, kernels: grouped_matmul(x, kernels, jnp.array(sizes)),
        lambda x, kernels: np.einsum("ri,rio->ro", x, kernels[groups]),
        normal(len(groups), 6),
        normal(5, 6, 3, seed=1),
    )


@pytest.mark.parametrize("tokens", [1, 2, 64, 65])
def test_a_product_with_a_transposed_kernel_makes_no_copy_of_it(tokens):
    x, table, bias = normal(tokens, 512), normal(1024, 512), normal(1, 1024)
    arguments = x, Transposed(table), bias
    program = jax.jit(lambda x, kernel, bias: matmul(x, kernel) + bias).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < table.nbytes / 2
    np.testing.assert_allclose(program(*arguments), np.asarray(x) @ np.asarray(table).T + bias, atol=1e-3)
