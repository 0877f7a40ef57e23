"""The part `stack`, and attention that chooses its cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxformer_lite as fl
from experiments.ideas.hyper_connections import hyper_connections
from experiments.ideas.latent_attention import ROTARY, latent_attention
from experiments.ideas.looped import LOOPS, looped
from flaxformer_lite.model.part_checks import check_behaviour
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.training.costs import cache_bytes, flops_per_token
from tests.helpers import FAMILY_SHAPES, assert_close, ids, random_params

SMALL = fl.ModelConfig(vocab_size=23, width=8, heads=2, layers=2, context=8)
TOKENS = ids(2, 6)
IDEAS = {
    "looped": {"stack": looped},
    "hyper-connections": {"stack": hyper_connections},
    "latent attention": {"attention": latent_attention},
}


def twice(x, blocks):
    for block in blocks * 2:
        x = block(x)
    return x


def by_updates(x, blocks):
    for block in blocks:
        x = x + block.mix(x)
        x = x + block.feed_forward(x)
    return x


def logits(params, config, **options):
    return jax.jit(lambda params: fl.forward(params, config, TOKENS, **options))(params)


def flops(config, parts=None):
    return flops_per_token(config, model_specs(config, parts), config.context, parts)


@pytest.mark.parametrize("execution", [{}, dict(scan=True, remat=True)], ids=["unrolled", "scanned"])
def test_a_loop_is_a_deeper_model_with_copied_blocks_and_costs_as_much(execution):
    config = dataclasses.replace(SMALL, window=3, full_every=2, dropout=0.2)
    params, deep, key = random_params(config), dataclasses.replace(config, layers=4), jax.random.key(0)
    blocks = {str(n): params["decoder"]["blocks"][str(n % 2)] for n in range(4)}
    copied = params | {"decoder": params["decoder"] | {"blocks": blocks}}
    config, parts = dataclasses.replace(config, **execution), {"stack": twice}
    assert_close(logits(params, config, parts=parts, dropout_key=key), logits(copied, deep, dropout_key=key))
    assert flops(config, parts) == flops(deep) and cache_bytes(config, parts) == cache_bytes(deep, {})
    program = jax.make_jaxpr(lambda params: fl.forward(params, config, TOKENS, parts=parts))(params)
    lengths = [each.params["length"] for each in program.eqns if each.primitive.name == "scan"]
    assert lengths == ([2] if execution else [])


@pytest.mark.parametrize("family", ["gemma4", "bart"])
def test_a_blocks_updates_add_up_to_the_block(family):
    config = dataclasses.replace(FAMILY_SHAPES[family], remat=True)
    params, source = random_params(config), {"source": TOKENS[::-1]} if config.encoder_layers else {}
    assert_close(
        logits(params, config, parts={"stack": by_updates}, **source), logits(params, config, **source)
    )


def test_each_pass_through_a_block_has_its_own_activations():
    def seen(params):
        return fl.probe(params, SMALL, TOKENS, capture="*.residual", parts={"stack": twice})[1]

    found = jax.eval_shape(seen, random_params(SMALL))
    assert set(found) == {f"decoder.{name}.residual" for name in ("0", "1", "0@1", "1@1")}


@pytest.mark.parametrize("idea", IDEAS)
def test_it_decodes_as_it_trains(idea):
    config, parts = dataclasses.replace(SMALL, layers=3, window=4, full_every=2), IDEAS[idea]
    params = random_params(model_specs(config, parts))

    @jax.jit
    def decoded(params):
        cache = fl.init_cache(params, config, batch=2, parts=parts)
        first, cache = fl.decode(params, config, TOKENS[:, :5], cache, parts=parts)
        return jnp.concatenate(
            [first, fl.decode(params, config, TOKENS[:, 5:], cache, parts=parts)[0]], axis=1
        )

    assert_close(decoded(params), logits(params, config, parts=parts))


def test_costs_count_what_the_users_code_runs_and_keeps():
    config, width = dataclasses.replace(SMALL, layers=3), SMALL.width
    deep = dataclasses.replace(config, layers=LOOPS + 2)
    assert flops(config, {"stack": looped}) == flops(deep) + 6 * LOOPS * 2 * width**2
    assert flops(config, {"stack": lambda x, blocks: blocks[2](blocks[0](x))}) == flops(SMALL)

    parts, latent, keys = IDEAS["latent attention"], width // 4, config.context
    assert cache_bytes(config, parts) == 3 * keys * (latent + ROTARY) * 4
    projections = width * (latent + ROTARY) + latent * 2 * width + width * (width + 2 * ROTARY) + width**2
    own, usual = projections + keys * (2 * width + 2 * ROTARY), 4 * width**2 + keys * 2 * width
    assert flops(config, parts) - flops(config) == 3 * 6 * (own - usual)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"stack": lambda x, blocks: jax.lax.fori_loop(0, 2, lambda _, x: blocks[0](x), x)}, "plain Python"),
        ({"stack": lambda x, blocks: blocks[0](jnp.tile(x, 2))}, "A block takes"),
        ({"stack": lambda x, blocks: jnp.stack([x, x])}, "must return"),
        ({"stack": by_updates, "residual": lambda x, update: update}, "only in whole blocks"),
        ({"stack": [twice, None]}, "not a list"),
        ({"feed_forward": latent_attention}, "is the part 'attention'"),
    ],
)
def test_what_cannot_work_is_named(parts, message):
    with pytest.raises(fl.UserError, match=message):
        logits(random_params(SMALL), SMALL, parts=parts)


def test_a_stack_that_reads_the_future_is_refused():
    with pytest.raises(fl.UserError, match="'stack' is not causal"):
        check_behaviour(SMALL, {"stack": lambda x, blocks: blocks[1](x) + x[:, ::-1]})


def test_a_cache_for_another_stack_is_refused():
    params = random_params(SMALL)
    for made, used in ((None, {"stack": twice}), ({"stack": twice}, None)):
        cache = fl.init_cache(params, SMALL, batch=2, parts=made)
        with pytest.raises(fl.UserError, match="another number of calls"):
            jax.eval_shape(lambda cache=cache, used=used: fl.decode(params, SMALL, TOKENS, cache, parts=used))


def test_a_matrix_without_std_starts_at_random_and_other_arrays_do_not():
    param = fl.layers.Param
    specs = dict(
        matrix=param((64, 4, 50), ("width", "heads", "size")), zero=param((4, 4), ("a", "b"), std=0),
        ones=param((4, 4), ("a", "b"), mean=1), vector=param((4,), ("a",)),
        table=param((4, 4), ("vocab", "a")),
    )  # fmt: skip
    spreads = {name: float(x.std()) for name, x in fl.layers.initialize(jax.random.key(0), specs).items()}
    assert spreads == pytest.approx(dict.fromkeys(specs, 0) | {"matrix": 1 / 8}, abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("idea", IDEAS)
def test_it_trains_reloads_and_writes(idea, tmp_path):
    (text := tmp_path / "rhyme.txt").write_text("one for sorrow, two for joy, three for a girl\n" * 200)
    recipe = {
        "model.width": 32,
        "model.layers": 3,
        "model.context": 32,
        "train.steps": 80,
        "train.batch_size": 8,
    }
    recipe |= {"tokenizer.kind": "bytes", "optimizer.kind": "adamw", "parallel.strategy": "fsdp"}
    fl.train(recipe, data=text, out=(out := tmp_path / "run"), parts=IDEAS[idea], progress=False)
    with pytest.raises(fl.UserError, match="was trained with its own"):
        fl.load(out)
    with pytest.raises(fl.UserError, match="depend on parts of its own"):
        fl.describe(out)
    model = fl.load(out, parts=IDEAS[idea])
    assert model.generate(["one for s"], max_tokens=10, temperature=0) == ["orrow, two"]
    assert fl.describe(out, parts=IDEAS[idea])["flops_per_token"] == flops(model.config, IDEAS[idea])
    with pytest.raises(fl.UserError, match="cannot draw"):
        fl.inspect(model, "one")
    assert np.mean(model.score(["sorrow, two for joy"])[0][4:]) > -0.3
