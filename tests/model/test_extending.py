"""Taps, swapped parts and the Flax modules."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flaxformer_lite as fl
from tests import reference
from tests.helpers import assert_close, ids, random_params

CONFIG = fl.ModelConfig(
    vocab_size=23, width=16, heads=2, layers=1, context=8, encoder_layers=1, remat=True, scan=True
)
PARAMS, TOKENS, SOURCE = random_params(CONFIG), ids(2, 5), ids(2, 4, seed=1)


def probe(params=PARAMS, **options):
    return fl.probe(params, CONFIG, TOKENS, source=SOURCE, **options)


def test_every_listed_activation_is_captured_and_is_what_its_name_says():
    logits, seen = jax.device_get(jax.jit(lambda: probe(capture="*"))())
    assert sorted(seen) == sorted(fl.tap_names(CONFIG))
    q, k, v, weights, heads = (
        seen[f"decoder.0.cross_attention.{n}"] for n in ("queries", "keys", "values", "weights", "heads")
    )
    assert_close(weights, np.exp(reference.log_softmax(q @ k.swapaxes(2, 3) / 8**0.5)))
    assert_close(heads, weights @ v)
    added = sum(seen[f"decoder.0.{name}.output"] for name in ("attention", "cross_attention", "feed_forward"))
    assert_close(seen["decoder.0.residual"], seen["decoder.embeddings"] + added)
    assert_close(logits, seen["decoder.output"] @ np.asarray(PARAMS["output"]).T)


def test_silencing_a_head_equals_zeroing_its_weights_and_has_a_gradient():
    def with_gain(gain):
        return probe(replace={"decoder.0.attention.heads": lambda heads: heads.at[:, 1].multiply(gain)})[0]

    cut = jax.tree.map(np.array, PARAMS)
    cut["decoder"]["blocks"]["0"]["attention"]["output"]["kernel"][8:] = 0
    run = jax.jit(with_gain)
    assert_close(run(0.0)[0], reference.logits(cut, CONFIG, TOKENS[0], SOURCE[0]))
    slope = jax.jit(jax.grad(lambda gain: with_gain(gain)[0, 0, 0]))(1.0)
    assert_close(slope, (run(1.01) - run(0.99))[0, 0, 0] / 0.02, 1e-2)


def test_an_unknown_name_lists_near_ones():
    with pytest.raises(fl.UserError, match=r"decoder\.0\.attention\.weights"):
        probe(capture="decoder.0.attn.weights")


def test_a_part_with_its_own_parameters():
    def gain(params, x, **_):
        return x * params["gain"][None, None]

    parts = {
        "feed_forward": fl.Part(
            gain, lambda config: {"gain": fl.layers.Param((config.width,), ("width",), mean=2.0)}
        )
    }
    config = dataclasses.replace(CONFIG, encoder_layers=0, norm_position="post")
    params = fl.init(jax.random.key(0), config, parts=parts)
    assert list(params["decoder"]["blocks"]["0"]["feed_forward"]) == ["gain"]
    _, seen = fl.probe(params, config, TOKENS, capture="*.feed_forward.output", parts=parts)
    assert_close(jnp.mean(seen["decoder.0.feed_forward.output"] ** 2), 4.0, 1e-3)
    with pytest.raises(fl.UserError, match="never computed"):
        fl.probe(params, config, TOKENS, capture="*.hidden", parts=parts)
    with pytest.raises(fl.UserError, match="Did you mean attention"):
        fl.forward(params, config, TOKENS, parts={"atention": gain})


PLAIN = dataclasses.replace(CONFIG, encoder_layers=0, remat=False, scan=False)


def loss_of(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, ::-1]).mean()


def function_loss_and_gradient(params):
    return jax.jit(jax.value_and_grad(lambda p: loss_of(fl.forward(p, PLAIN, TOKENS))))(params)


def test_linen_module_equals_the_functions_and_trains():
    module = fl.LinenTransformer(PLAIN)
    variables = module.init(jax.random.key(0), TOKENS)
    step = jax.jit(jax.value_and_grad(lambda v: loss_of(module.apply(v, TOKENS, train=True))))
    first, gradient = step(variables)
    assert_close(
        (first, gradient["params"]["model"]), function_loss_and_gradient(variables["params"]["model"])
    )
    for _ in range(20):
        loss, gradient = step(variables)
        variables = jax.tree.map(lambda v, g: v - 0.1 * g, variables, gradient)
    assert loss < first / 2


def test_nnx_module_equals_the_functions_and_trains():
    try:
        from flax import nnx
    except ImportError:  # As on Colab, whose Flax is older than its JAX.
        with pytest.raises(fl.UserError, match=r"cannot import beside JAX.*pip install -U flax"):
            fl.NNXTransformer(PLAIN)
        return
    module = fl.NNXTransformer(PLAIN, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param)
    expected = function_loss_and_gradient(module.params)

    @nnx.jit
    def step(module, optimizer):
        loss, gradient = nnx.value_and_grad(lambda m: loss_of(m(TOKENS)))(module)
        optimizer.update(module, gradient)
        return loss, gradient

    results = [step(module, optimizer) for _ in range(20)]
    assert_close(jax.tree.leaves(results[0]), jax.tree.leaves(expected))
    assert results[-1][0] < results[0][0] / 2
