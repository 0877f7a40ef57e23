"""A user's mixer and per-layer parts, against the float64 reference, and the checks on them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.layers import Param
from flaxformer_lite.layers.parameters import flatten, unflatten
from flaxformer_lite.model.part_checks import part_faults
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.tokenizing.chat import render, with_template
from flaxformer_lite.tokenizing.plain import ByteTokenizer, IdTokenizer
from tests import reference
from tests.helpers import assert_close, ids, random_params

CONFIG = fl.ModelConfig(vocab_size=23, width=8, heads=2, layers=2, context=16, ff_width=12)
TOKENS = ids(2, 9)


def leak_step(params, x, state):
    state = 0.7 * state + x @ params["kernel"]
    return jnp.tanh(state), state


def leak_rows(params, x, segments):
    behind = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])[None]
    same = segments[:, :, None] == segments[:, None]
    first = 0.7 ** (same & (behind >= 0)[None]).sum(-1, keepdims=True)
    return jnp.tanh(first + (same * jnp.tril(0.7**behind)[None]) @ (x @ params["kernel"]))


LEAK = fl.Mixer(
    specs=lambda c: {"kernel": Param((c.width, c.width), ("width", "hidden"), std=0.3)},
    state=lambda c: jnp.ones(c.width),
    step=leak_step,
)
HYBRID = {"mixer": [LEAK, None]}


def hybrid_logits(p, tokens):
    p, x, state = jax.device_get(p), np.asarray(p["embedding"], np.float64)[tokens], 1.0
    first = p["decoder"]["blocks"]["0"]
    for t, h in enumerate(reference.norm(first["attention_norm"], x, "rms")):
        state = 0.7 * state + h @ first["attention"]["part"]["kernel"]
        x[t] += np.tanh(state)
    x = reference.layer(
        {n: v for n, v in first.items() if n != "attention"}, CONFIG, x, 0, None, True, None, {}
    )
    x = reference.layer(p["decoder"]["blocks"]["1"], CONFIG, x, 1, None, True, None, {})
    return reference.norm(p["decoder"]["norm"], x, "rms") @ p["output"].T


@pytest.mark.parametrize("mixer", [LEAK, dataclasses.replace(LEAK, rows=leak_rows)], ids=["step", "rows"])
def test_a_step_restarts_at_each_text_holds_at_padding_and_decodes(mixer):
    parts = {"mixer": [mixer, None]}
    params = random_params(model_specs(CONFIG, parts))
    real, segments = np.array([[0, 1, 1, 0, 1, 1, 1, 1, 0]], bool), np.array([[4] * 6 + [2] * 3])
    forward = jax.jit(lambda p: fl.forward(p, CONFIG, TOKENS[:1], mask=real, segments=segments, parts=parts))
    for text in (real & (segments == 4), real & (segments == 2)):
        assert_close(np.asarray(forward(params))[text], hybrid_logits(params, TOKENS[:1][text]))

    cache, pieces = fl.init_cache(params, CONFIG, batch=1, parts=parts), []
    decode = jax.jit(
        lambda tokens, cache, real: fl.decode(params, CONFIG, tokens, cache, mask=real, parts=parts)
    )
    for start in (0, 3, 6):
        logits, cache = decode(TOKENS[:1, start : start + 3], cache, real[:, start : start + 3])
        pieces.append(logits)
    assert_close(np.concatenate(pieces, axis=1)[real], hybrid_logits(params, TOKENS[:1][real]))


def test_scanning_and_recomputing_a_hybrid_change_no_gradient():
    config = dataclasses.replace(CONFIG, layers=5)

    def gradient(config):
        loss = jax.grad(lambda p: fl.forward(p, config, TOKENS, parts=HYBRID).std())
        return jax.jit(loss)(random_params(model_specs(config, HYBRID)))

    assert_close(gradient(dataclasses.replace(config, scan=True, remat=True)), gradient(config))


def test_a_hybrid_chats_rightly_though_it_cannot_rewind():
    config = dataclasses.replace(CONFIG, vocab_size=258, context=128)
    params, tokenizer = random_params(model_specs(config, HYBRID)), with_template(ByteTokenizer())
    model = fl.Model(params, config, tokenizer, HYBRID)
    for question in ("Is it so?", "Is it not?"):
        messages = [{"role": "user", "content": question}]
        row = render(tokenizer, messages, reply=True)
        for _ in range(4):
            row.append(int(hybrid_logits(params, row)[-1, :257].argmax()))
        assert model.chat(messages, max_tokens=4) == tokenizer.decode(row[-4:])


def test_beam_search_moves_each_hypothesis_state_with_it():
    def biased(queries, keys, values, *, tokens, **options):
        return fl.layers.dot_product_attention(
            queries + tokens[:, None, :, None] / 9, keys, values, **options
        )

    config, parts = dataclasses.replace(CONFIG, encoder_layers=1), HYBRID | {"cross_attention": biased}
    model = fl.Model(random_params(model_specs(config, parts)), config, IdTokenizer(23), parts)
    (found,) = model.translate_n_best(["3 1 4"], n=3, beam=3, max_tokens=5, length_penalty=0.0)
    rescored = model.score([text for text, _ in found], sources=["3 1 4"] * 3)
    assert_close([score for _, score in found], [each.sum() for each in rescored])


def add_values(params, values, *, tokens):
    return values + params["table"][tokens].reshape(*tokens.shape, values.shape[1], -1).swapaxes(1, 2)


def skip(x, update, *, layer, earlier):
    return x + update + layer * earlier[f"{layer - 1}.attention.input"]


VALUES = fl.Part(add_values, lambda c: {"table": Param((c.vocab_size, c.width), ("vocab", "heads"), std=1.0)})


@pytest.mark.parametrize("remat", [False, True])
def test_parts_get_their_layer_the_ids_and_earlier_activations(remat):
    config, parts = (
        dataclasses.replace(CONFIG, remat=remat),
        {"values": [VALUES, None], "residual": [None, skip]},
    )
    params = random_params(model_specs(config, parts))

    def by_probing(params):
        table = params["decoder"]["blocks"]["0"]["attention"]["values"]["part"]["table"]
        params = unflatten({path: x for path, x in flatten(params).items() if ".part." not in path})
        early = fl.probe(params, config, TOKENS, capture="*")[1]["decoder.0.attention.input"]
        more = table[TOKENS].reshape(2, 9, 2, 4).swapaxes(1, 2)
        changes = {
            "decoder.0.attention.values": lambda v: v + more,
            "decoder.1.*.output": lambda u: u + early,
        }
        return fl.probe(params, config, TOKENS, replace=changes)[0].std()

    found = jax.jit(jax.value_and_grad(lambda p: fl.forward(p, config, TOKENS, parts=parts).std()))(params)
    assert_close(found, jax.jit(jax.value_and_grad(by_probing))(params))
    assert remat or part_faults(config, parts) == []


def alibi(queries, keys, values, *, mask, bias, **options):
    distances = mask.distances(queries.shape[2], keys.shape[2])[:, None]
    slopes = jnp.array([0.5, 1.0])[None, :, None, None]
    return fl.layers.dot_product_attention(
        queries, keys, values, mask=mask, bias=-slopes * distances, **options
    )


def peek(queries, keys, values, *, mask, **options):
    return fl.layers.dot_product_attention(queries, keys, values, mask=mask.replace(causal=False), **options)


def shift(params, x, **options):
    return fl.layers.feed_forward(params, x + jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1], **options)


@pytest.mark.parametrize(
    ("parts", "faults"),
    [
        ({"attention": alibi}, []),
        ({"attention": peek}, ["'attention' is not causal", "'attention' does not decode"]),
        (
            {"feed_forward": shift, "residual": jnp.add},
            ["part 'feed_forward' does not keep packed texts apart", "part 'feed_forward' does not decode"],
        ),
    ],
    ids=["alibi", "future", "past"],
)
def test_each_fault_is_named_with_its_part(parts, faults):
    found = part_faults(CONFIG, parts)
    assert len(found) == len(faults) and all(fault in said for fault, said in zip(faults, found, strict=True))


def test_generating_and_training_refuse_a_fault_unless_it_is_declared(tmp_path):
    def generate(parts):
        return fl.Model(random_params(CONFIG), CONFIG, IdTokenizer(23), parts).generate([[1]], max_tokens=0)

    def halt(event):
        raise KeyboardInterrupt

    def train(parts):
        recipe = {"model": dataclasses.asdict(CONFIG)}
        fl.train(
            recipe, data=lambda step: TOKENS, parts=parts, out=tmp_path, callbacks=[halt], progress=False
        )

    for use in (generate, train):
        with pytest.raises(fl.UserError, match=r"'attention' is not causal.*@fl\.unchecked"):
            use({"attention": peek})
    declared = {"attention": fl.unchecked(peek)}
    assert generate(declared) == [""]
    with pytest.raises(KeyboardInterrupt):
        train(declared)
    assert "'feed_forward' does not keep" in part_faults(CONFIG, declared | {"feed_forward": shift})[0]


@pytest.mark.parametrize(
    ("parts", "changes", "message"),
    [
        ({"mixer": leak_step}, {}, "must be a Mixer"),
        ({"mixer": [LEAK] * 3}, {}, "lists 3 layers"),
        ({"mixer": LEAK}, dict(layers=0, encoder_layers=1, labels=("a", "b")), "left to right"),
        ({"mixer": LEAK, "attention": alibi}, {}, "would never run"),
        ({"mixer": dataclasses.replace(LEAK, step=lambda p, x, s: (x, s[:2]))}, {}, r"returned \(2,\)"),
        ({"mixer": dataclasses.replace(LEAK, state=lambda c: np.zeros(8, int))}, {}, "starts as int32"),
        ({"residual": [None, skip]}, dict(scan=True), "model.scan=false"),
        ({"residual": skip}, {}, "no earlier activation '-1.attention.input'"),
    ],
)
def test_misuse_is_named(parts, changes, message):
    config = dataclasses.replace(CONFIG, **changes)
    with pytest.raises(fl.UserError, match=message):
        jax.eval_shape(
            lambda p: fl.forward(p, config, TOKENS, parts=parts), random_params(model_specs(config, parts))
        )


def test_a_faster_form_that_differs_from_the_step_is_refused():
    leaky = dataclasses.replace(LEAK, rows=lambda p, x, segments: leak_rows(p, x, 0 * segments))
    with pytest.raises(fl.UserError, match="does not compute what its `step` does"):
        part_faults(CONFIG, {"mixer": leaky})


def test_describe_counts_a_mixers_parameters_state_and_work(tmp_path):
    (recipe := tmp_path / "a.toml").touch()
    shape = {"model": dataclasses.asdict(CONFIG)}
    plain, hybrid = (fl.describe(recipe, overrides=shape, parts=parts) for parts in (None, HYBRID))
    assert plain["parameters"] - hybrid["parameters"] == 3 * 64 + 2 * 4
    assert hybrid["memory"]["cache"] == plain["memory"]["cache"] // 2 + 8 * 4
    assert plain["flops_per_token"] - hybrid["flops_per_token"] == 6 * 3 * 64 + 12 * 8 * 16 - 12 * 8
