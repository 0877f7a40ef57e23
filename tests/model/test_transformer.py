import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxformer_lite as fl
from tests import reference
from tests.helpers import assert_close, assert_matches_reference, ids, normal, random_params

BASE = fl.ModelConfig(vocab_size=23, width=16, heads=4, layers=2, context=12, ff_width=24)
OLD = dict(norm="layer", bias=True, qk_norm=False, tie_output=True)
CHANGES = {
    "modern": {},
    "gpt2": OLD | dict(positions="learned", activation="gelu_tanh"),
    "llama": dict(kv_heads=2, head_dim=6, gated=True, activation="silu", qk_norm=False, rotary_base=500.0),
    "post-norm, no positions": dict(norm_position="post", positions="none", activation="gelu", kv_heads=1),
    "alternating window, gate": dict(window=3, full_every=2, layers=3, attention_gate=True),
    "shared keys, embeddings for each layer": dict(
        layers=4, heads=2, kv_heads=1, window=3, full_every=2, full_first=True, full_head_dim=12,
        shared_kv_layers=2, shared_ff_width=10, layer_embedding_width=3, logit_cap=1.5, rotary_proportion=0.5,
        window_rotary_base=30.0, rotary_base=20.0, value_norm=True,
    ),
    "unrotated, no first norm": dict(unrotated_every=2, embedding_norm=True, first_norm=False),
    "side by side, two norms, part of each head": dict(
        parallel_residual=True, norm_position="both", rotary_fraction=0.5, heads=2, layers=1
    ),
    "experts": dict(experts=5, gated=True, bias=True, activation="silu", layers=1),
    "2017": OLD | dict(
        encoder_layers=1, positions="sinusoidal", norm_position="post", activation="relu",
        scale_embeddings=True,
    ),
    "t5": dict(
        encoder_layers=2, layers=1, positions="relative", relative_buckets=8, relative_max_distance=6,
        attention_scale=1.0, scale_output=True, tie_output=True, qk_norm=False,
    ),
    "two vocabularies, window": dict(encoder_layers=1, layers=1, share_embeddings=False, window=4),
}  # fmt: skip
TOKENS, SOURCE = ids(2, 9), ids(2, 6, seed=1)
forward = jax.jit(fl.forward, static_argnames="config")
decode = jax.jit(fl.decode, static_argnames="config")


@pytest.fixture(params=CHANGES)
def variant(request):
    config = dataclasses.replace(BASE, **CHANGES[request.param])
    return random_params(config), config, SOURCE if config.encoder_layers else None


def test_values_and_gradients_match_the_reference(variant):
    params, config, source = variant
    assert_matches_reference(
        lambda p: fl.forward(p, config, TOKENS[:1], source=None if source is None else source[:1])[0],
        lambda p: reference.logits(p, config, TOKENS[0], None if source is None else source[0]),
        params,
    )


def test_a_later_token_never_changes_an_earlier_logit(variant):
    params, config, source = variant
    before = np.asarray(forward(params, config, TOKENS, source=source))
    for place in range(TOKENS.shape[1]):
        changed = TOKENS.copy()
        changed[:, place] = (changed[:, place] + 1) % 23
        after = np.asarray(forward(params, config, changed, source=source))
        assert (after[:, :place] == before[:, :place]).all() and (after[:, place] != before[:, place]).any()


def test_cached_logits_equal_uncached_ones(variant):
    params, config, source = variant
    cache = jax.jit(lambda p: fl.init_cache(p, config, batch=2, source=source))(params)
    assert cache.layers[0].size == (config.window_of(0) or config.context)
    pieces = []
    for start, stop in ((0, 1), (1, 6), (6, 7), (7, 8), (8, 9)):
        logits, cache = decode(params, config, TOKENS[:, start:stop], cache)
        pieces.append(logits)
    assert_close(np.concatenate(pieces, axis=1), forward(params, config, TOKENS, source=source))


def test_padding_and_packing_change_nothing(variant):
    """A row of left padding, two texts and right padding gives what the reference gives for each text."""
    params, config, source = variant
    row = np.concatenate([[5], TOKENS[0, :4], TOKENS[1, :5], [7, 7]])[None]
    options = dict(mask=np.array([[0] + [1] * 9 + [0, 0]]), segments=np.array([[3] * 5 + [0] * 7]))
    if source is not None:
        options |= dict(
            source=source.reshape(1, -1),
            source_mask=np.array([[1] * 4 + [0] * 2 + [1] * 6]),
            source_segments=np.array([[3] * 6 + [0] * 6]),
        )
    logits, plain = forward(params, config, row, **options)[0], jax.device_get(params)
    assert_close(
        logits[1:5], reference.logits(plain, config, TOKENS[0, :4], None if source is None else source[0, :4])
    )
    assert_close(
        logits[5:10], reference.logits(plain, config, TOKENS[1, :5], None if source is None else source[1])
    )


def test_padding_inside_a_row_takes_no_place_in_a_window():
    config = dataclasses.replace(BASE, window=3, layers=1)
    params, mask = random_params(config), np.array([[1, 1, 0, 0, 1, 1, 0, 1, 1]], bool)
    expected = reference.logits(jax.device_get(params), config, TOKENS[0][mask[0]])
    cached, _ = decode(params, config, TOKENS[:1], fl.init_cache(params, config, batch=1), mask=mask)
    for logits in (cached, forward(params, config, TOKENS[:1], mask=mask)):
        assert_close(np.asarray(logits)[mask], expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_source_of_only_padding_stays_finite(dtype):
    config = dataclasses.replace(BASE, encoder_layers=1, layers=1, dtype=dtype)
    mask = np.array([[False] * 6, [True] * 6])
    loss = jax.jit(
        jax.value_and_grad(
            lambda p: jax.nn.logsumexp(fl.forward(p, config, TOKENS, source=SOURCE, source_mask=mask))
        )
    )
    assert all(
        np.isfinite(x).all() and x.dtype == jnp.float32 for x in jax.tree.leaves(loss(random_params(config)))
    )


def test_bfloat16_is_near_float32():
    params = random_params(BASE)
    half, full = (
        forward(params, dataclasses.replace(BASE, dtype=dtype), TOKENS) for dtype in ("bfloat16", "float32")
    )
    assert 0 < jnp.abs(half - full).mean() < 0.03


def test_the_encoder_alone_takes_tokens_or_vectors():
    config = dataclasses.replace(BASE, layers=0, encoder_layers=1)
    params, encode = random_params(config), jax.jit(fl.encode, static_argnames="config")
    expected = reference.encode(jax.device_get(params), config, SOURCE[0])
    assert_close(encode(params, config, SOURCE)[0], expected)
    assert_close(encode(params, config, params["embedding"][SOURCE])[0], expected)


def test_remat_scan_and_blockwise_change_no_gradient():
    config = dataclasses.replace(BASE, layers=5, window=3, full_every=2, encoder_layers=1, dropout=0.2)

    def gradient(**changes):
        changed = dataclasses.replace(config, **changes)
        run = jax.grad(
            lambda p: fl.forward(p, changed, TOKENS, source=SOURCE, dropout_key=jax.random.key(0)).std()
        )
        return jax.jit(run)(random_params(config))

    assert_close(gradient(remat=True, scan=True, kernel="blockwise"), gradient())


@pytest.mark.parametrize("field", ["dropout", "attention_dropout"])
def test_dropout_needs_a_key_and_follows_it(field):
    config = dataclasses.replace(BASE, layers=1, **{field: 0.5})
    params = random_params(config)
    first, again, other = (
        forward(params, config, TOKENS, dropout_key=jax.random.PRNGKey(n)) for n in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).any()
    assert_close(
        forward(params, config, TOKENS)[0], reference.logits(jax.device_get(params), config, TOKENS[0])
    )


def test_what_cannot_raise_under_jit_gives_nan():
    params = random_params(BASE)
    assert all(np.isnan(forward(params, BASE, np.full((2, 9), bad))).all() for bad in (-1, 23))
    assert np.isnan(decode(params, BASE, TOKENS, fl.init_cache(params, BASE, batch=2, length=4))[0]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(width=30), "does not divide"),
        (dict(kv_heads=3), "kv_heads"),
        (dict(width=12), "even head size"),
        (dict(positions="rotery"), "Did you mean rotary"),
        (dict(dropout=1.0), "dropout"),
        (dict(norm_epsilon=float("nan")), "finite"),
        (dict(width=16.5), "integer"),
        (dict(mixers=("detla",)), "Did you mean delta"),
        (dict(rotary_scaling=(8, 4, 1, 64)), "low must be below high"),
        (dict(layers=10**6), "2048"),
        (dict(full_every=2), "window"),
        (dict(full_first=True), "full_every"),
        (dict(full_head_dim=8), "full_every"),
        (dict(window=3, full_every=2, full_head_dim=7), "even head size"),
        (dict(first_norm=False), "embedding_norm"),
        (dict(unrotated_every=2, positions="learned"), "positions=rotary"),
        (dict(shared_kv_layers=2), "no earlier layer"),
        (dict(shared_kv_layers=1, window=3, full_every=2), "attends as layer 1"),
        (dict(shared_ff_width=8), "shared_kv_layers"),
        (dict(layer_embedding_width=4, encoder_layers=1), "decoder alone"),
        (dict(logit_cap=0.0), "greater than 0"),
        (dict(logit_cap=3.0, layers=0, encoder_layers=1), "has none"),
        (dict(rotary_proportion=1.5), "less than or equal to 1"),
    ],
)
def test_bad_configs_are_named(changes, message):
    with pytest.raises(fl.UserError, match=message):
        dataclasses.replace(BASE, **changes)


def test_misuse_is_named():
    learned = dataclasses.replace(BASE, positions="learned", context=4)
    with pytest.raises(fl.UserError, match="4 positions"):
        forward(random_params(learned), learned, TOKENS)
    with pytest.raises(fl.UserError, match="no encoder"):
        forward(random_params(BASE), BASE, TOKENS, source=normal(2, 3, 16))
