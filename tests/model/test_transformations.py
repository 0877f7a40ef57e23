"""`forward`, `encode` and `decode` give the plain path's values under every transformation."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import flaxformer_lite as fl
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.layers.kernels.quantized import Quantized, dequantize
from flaxformer_lite.layers.parameters import flatten, unflatten
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.model.storing import put
from tests.helpers import ids, pretending, random_params

SMALL = dict(vocab_size=23, width=8, heads=2, layers=1, context=8, ff_width=64, activation="silu")
SUMS = fl.Mixer(lambda c: {}, lambda c: jnp.zeros(c.width), lambda p, x, s: (jnp.tanh(s + x), 0.5 * s + x))
EXPERTS = dict(experts=2, experts_per_token=2)  # All are chosen, so rounding cannot change which.


@dataclasses.dataclass
class Variant:
    changes: dict
    weights: str = "float32"
    parts: dict | None = None
    device: tuple | None = None


VARIANTS = {
    "blockwise, with an encoder": Variant(dict(kernel="blockwise", encoder_layers=1)),
    "experts, scanned and recomputed": Variant(EXPERTS | dict(scan=True, remat=True, window=3)),
    "delta rule and convolution": Variant(dict(layers=2, mixers=("delta", "convolution"))),
    "bfloat16, with a mixer of one's own": Variant(dict(dtype="bfloat16"), parts={"mixer": SUMS}),
    "int4 and int8": Variant({}, "int4"),
    "float16 and int8 experts, as on a T4": Variant(
        EXPERTS | dict(dtype="float16"), "int8", device=("gpu", 7.5)
    ),
    "splash and experts, as on a TPU": Variant(
        EXPERTS | dict(dtype="float32", kernel="splash"), device=("tpu",)
    ),
}


def outputs_of(config, params, parts):
    """A function of the arrays that can train, and those arrays."""
    frozen = {path: x for path, x in flatten(params).items() if isinstance(x, Quantized)}

    def outputs(trained, tokens):
        params, source = unflatten(trained | frozen), {"source": tokens} if config.encoder_layers else {}
        cache = fl.init_cache(params, config, batch=len(tokens), parts=parts, **source)
        found = [
            fl.forward(params, config, tokens, parts=parts, **source),
            fl.decode(params, config, tokens, cache, parts=parts)[0],
            *[fl.encode(params, config, tokens) for _ in source],
        ]
        return jnp.concatenate(found, axis=-1)

    return outputs, {path: x for path, x in flatten(params).items() if path not in frozen}


def loss_of(outputs):
    return lambda trained, tokens: jnp.sin(outputs(trained, tokens)).sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_every_transformation_gives_the_plain_values(name):
    variant, tokens, devices = VARIANTS[name], ids(2, 4), jax.devices()[:2]
    config = fl.ModelConfig(**SMALL | variant.changes)
    specs, one = model_specs(config, variant.parts), Layout.single(devices)
    params = jax.tree.map(
        lambda s, x: put(one, s, x, jnp.dtype(variant.weights)), specs, random_params(specs)
    )
    params = jax.device_get(params)
    outputs, trained = outputs_of(config, params, variant.parts)
    direction = {path: 0.1 * x for path, x in flatten(random_params(specs, 1)).items() if path in trained}
    loss, tolerance = loss_of(outputs), 0.06 if "16" in config.dtype else 5e-3

    plain = dataclasses.replace(config, dtype="float32", kernel="plain", scan=False, remat=False)
    whole = unflatten({path: dequantize(x) for path, x in flatten(params).items()})
    reference, rest = outputs_of(plain, whole, variant.parts)
    run = jax.jit(
        lambda t: (reference(rest | t, tokens), jax.grad(lambda t: loss_of(reference)(rest | t, tokens))(t))
    )
    values, gradient = run(trained)
    up, down = (run(jax.tree.map(lambda x, d, s=s: x + s * d, trained, direction)) for s in (0.02, -0.02))
    slope, curvature = jax.tree.map(lambda a, b: (a - b) / 0.04, up, down)

    def agree(found, expected):
        found, expected = (ravel_pytree(jax.device_get(tree))[0] for tree in (found, expected))
        assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)

    def along_direction(trained):
        return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, jax.grad(loss)(trained, tokens), direction)))

    def both(trained, tokens):
        out, pull_back = jax.vjp(lambda t: outputs(t, tokens), trained)
        return out, pull_back(jnp.cos(out))[0]

    def summed(pair):
        return pair[0], jax.tree.map(lambda x: x.sum(axis=0), pair[1])

    with pretending(*variant.device) if variant.device else contextlib.nullcontext():
        rows = tokens[:, None]
        agree(summed(jax.jit(jax.vmap(both, (None, 0)))(trained, rows)), (values, gradient))
        agree(summed(jax.pmap(both, in_axes=(None, 0), devices=devices)(trained, rows)), (values, gradient))
        forward_mode = jax.jit(lambda t, d: jax.jvp(lambda t: both(t, tokens), (t,), (d,))[1])(
            trained, direction
        )
        agree(forward_mode[0], slope)
        agree(forward_mode[1], curvature)
        agree(jax.jit(jax.grad(along_direction))(trained), curvature)
        scanned = lambda t: jax.lax.scan(lambda total, row: (total + loss(t, row), None), 0.0, rows)[0]  # noqa: E731
        agree(
            jax.jit(jax.jvp, static_argnums=0)(scanned, (trained,), (direction,))[1],
            np.vdot(np.cos(values), slope),
        )

        mesh = jax.make_mesh((2,), ("rows",), (AxisType.Explicit,), devices=devices)
        split, copied = jax.device_put(
            (tokens, trained), (NamedSharding(mesh, P("rows")), NamedSharding(mesh, P()))
        )
        if "splash" not in name:  # Pallas's interpreter cannot check what varies.
            mapped = jax.shard_map(both, mesh=mesh, in_specs=(P(), P("rows")), out_specs=(P("rows"), P()))
            agree(jax.jit(mapped)(copied, split), (values, gradient))
        with jax.set_mesh(mesh):
            if "splash" in name:
                with pytest.raises(fl.UserError, match=r"only under shard_map.*model\.kernel=auto"):
                    both(copied, split)
                return
            found = jax.jit(both)(copied, split)
        assert found[0].sharding.spec[0] == "rows"
        agree(found, (values, gradient))


def test_a_gradient_neither_runs_nor_keeps_the_plain_formula():
    config = fl.ModelConfig(**SMALL | dict(kernel="blockwise", context=1024))
    params = jax.eval_shape(lambda: fl.init(jax.random.key(0), config))

    def total(params):
        return fl.forward(params, config, ids(1, 1024)).sum()

    kept = jax.eval_shape(lambda params: jax.vjp(total, params)[1], params)
    assert max(x.size for x in jax.tree.leaves(kept)) < 1024**2
    assert "1024x1024" not in jax.jit(jax.grad(total)).lower(params).as_text()


def test_forward_takes_a_sharded_batch_outside_jit_and_without_a_current_mesh():
    config, tokens = fl.ModelConfig(**SMALL), ids(8, 4)
    params, mesh = jax.device_get(random_params(config)), jax.make_mesh((8,), ("rows",), (AxisType.Explicit,))
    split = jax.device_put(tokens, NamedSharding(mesh, P("rows")))
    logits, seen = fl.probe(params, config, split, capture="*.residual")
    assert seen["decoder.0.residual"].sharding.spec[0] == "rows"
    np.testing.assert_allclose(
        logits, jax.jit(fl.forward, static_argnums=1)(params, config, tokens), atol=1e-5
    )


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(layers=2), r"blocks\.1\..* is missing"),
        (dict(qk_norm=False), r"key_norm\.scale is \(4,\) and should be absent"),
        (dict(tie_output=True), "output is .* and should be absent"),
        (dict(ff_width=32), r"should be \(32, 8\)"),
    ],
)
def test_parameters_that_do_not_match_their_config_are_refused(changes, named):
    params, tokens = random_params(config := fl.ModelConfig(**SMALL)), ids(1, 3)
    cache, other = fl.init_cache(params, config, batch=1), dataclasses.replace(config, **changes)
    for call in (fl.forward, fl.probe, lambda *given: fl.decode(*given, cache)):
        with pytest.raises(fl.UserError, match=named):
            call(params, other, tokens)
