"""Vectors, positions and masks of the caller's own, and models that are declared to see further."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxformer_lite as fl
from experiments.ideas import masked_diffusion
from flaxformer_lite.layers import Mask, causal_mask, padding_mask, segment_mask
from tests.helpers import assert_close, ids, random_params, tiny_model

CONFIG = fl.ModelConfig(vocab_size=23, width=8, heads=2, layers=2, context=16)
TOKENS = ids(2, 6)
PREFIX = np.arange(6) < np.array([[4], [2]])
MATRIX = np.tri(6, dtype=bool) | PREFIX[:, None]


@functools.partial(jax.jit, static_argnums=1)
def forward(params, config, tokens, **options):
    return fl.forward(params, config, tokens, **options)


decode = jax.jit(fl.decode, static_argnums=1)


def test_masks_combine_as_their_matrices_do():
    rules = [
        causal_mask(window=2),
        padding_mask(PREFIX),
        *(segment_mask(jnp.asarray(ids(2, 6, below=2, seed=s))) for s in (1, 2)),
    ]
    a, b, c, d = rules
    p, q, r, s = (np.asarray(mask.dense(6, 6)) for mask in rules)
    assert (((a | b) & c & d | a & b).dense(6, 6) == ((p | q) & r & s | p & q)).all()


def test_vectors_stand_for_their_tokens():
    params = random_params(CONFIG)
    vectors, expected = params["embedding"][TOKENS], forward(params, CONFIG, TOKENS)
    assert_close(forward(params, CONFIG, vectors), expected)
    assert_close(decode(params, CONFIG, vectors, fl.init_cache(params, CONFIG, batch=2))[0], expected)


@pytest.mark.parametrize("kind", ["rotary", "learned", "relative"])
def test_shuffled_tokens_with_their_positions_and_mask_give_shuffled_logits(kind):
    config, order = dataclasses.replace(CONFIG, positions=kind), np.array([3, 0, 5, 1, 4, 2])
    params, own = random_params(config), dict(positions=order[None], visible=(order[:, None] >= order)[None])
    expected = forward(params, config, TOKENS)[:, order]
    assert_close(forward(params, config, TOKENS[:, order], **own), expected)
    if kind != "relative":
        cache = fl.init_cache(params, config, batch=2)
        assert_close(decode(params, config, TOKENS[:, order], cache, **own)[0], expected)


def test_a_prefix_mask_is_the_same_as_a_rule_a_matrix_in_blocks_and_while_decoding():
    params = random_params(CONFIG)
    expected, rule = forward(params, CONFIG, TOKENS, visible=MATRIX), causal_mask() | padding_mask(PREFIX)
    assert not np.allclose(expected[:, 0], forward(params, CONFIG, TOKENS)[:, 0], atol=1e-3)
    for visible in (rule, MATRIX):
        assert_close(
            forward(params, dataclasses.replace(CONFIG, kernel="blockwise"), TOKENS, visible=visible),
            expected,
        )

    _, cache = decode(
        params, CONFIG, TOKENS[:, :4], fl.init_cache(params, CONFIG, batch=2), visible=MATRIX[:, :4, :4]
    )
    for visible in (None, MATRIX[:, 4:], MATRIX[:, 4:, 4:], rule):
        assert_close(decode(params, CONFIG, TOKENS[:, 4:], cache, visible=visible)[0], expected[:, 4:])
    blind = MATRIX & (np.arange(6) != 1)[None, None] | (np.arange(6) < 4)[None, :, None] & MATRIX
    found = decode(params, CONFIG, TOKENS[:, 4:5], cache, visible=blind[:, 4:5])[0]
    assert_close(found, forward(params, CONFIG, TOKENS, visible=blind)[:, 4:5])


def test_padding_takes_no_place_in_a_mask_for_new_tokens():
    params, real = random_params(CONFIG), np.tile(np.arange(6) != 1, (2, 1))
    found, cache = decode(
        params, CONFIG, TOKENS, fl.init_cache(params, CONFIG, batch=2), mask=real, visible=MATRIX
    )
    late = decode(params, CONFIG, TOKENS[:, :2], cache, visible=np.ones((1, 2, 8), bool))[0]
    assert np.isnan(late).all()  # The mask's keys are not the cache's.
    assert_close(found[real], forward(params, CONFIG, TOKENS, mask=real, visible=MATRIX)[real])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, dict(visible=np.zeros((2, 6, 6))), "truth values"),
        ({}, dict(visible=MATRIX[:, :5]), "6 queries and 6 keys"),
        ({}, dict(positions=np.arange(5)), "positions must have the shape"),
        (dict(positions="learned"), dict(positions=np.arange(6) / 2), "whole numbers"),
        (
            {},
            dict(
                positions=np.arange(6),
                parts={"attention": lambda q, k, v, *, mask, **_: mask.distances(6, 6)},
            ),
            "would ignore",
        ),
        (dict(mixers=("convolution",)), dict(visible=Mask()), "has a recurrence"),
    ],
)
def test_what_would_be_ignored_is_refused(changes, options, message):
    config = dataclasses.replace(CONFIG, **changes)
    with pytest.raises(fl.UserError, match=message):
        jax.eval_shape(lambda params: fl.forward(params, config, TOKENS, **options), random_params(config))


def test_a_prefix_model_writes_what_forward_predicts_as_its_window_slides():
    model, prompts = (
        tiny_model(visibility="prefix", layers=2, context=8),
        [[5, 9, 2, 7], [3], [1, 2, 3, 4, 5, 6, 7, 8]],
    )
    for prompt, (sample,) in zip(prompts, model.sample(prompts, max_tokens=7, temperature=0), strict=True):
        window, seen_both_ways = list(prompt), len(prompt)
        for token, log_prob in zip(sample.ids, sample.log_probs, strict=True):
            visible = np.tri(8, dtype=bool) | (np.arange(8) < seen_both_ways)
            row = np.array([window + [0] * (8 - len(window))])
            logits = forward(model.params, model.config, row, visible=visible)[0, len(window) - 1]
            assert log_prob == pytest.approx(float(jax.nn.log_softmax(logits)[token]), abs=1e-4)
            if len(window := [*window, token]) > 8:
                window, seen_both_ways = window[5:], seen_both_ways - 5


def test_a_prefix_model_is_scored_after_its_prompt_and_refuses_text_without_one(text):
    model = tiny_model(visibility="prefix", layers=2)
    ((sample,),) = model.sample(["abc="], max_tokens=3, temperature=0)
    assert_close(model.score([sample.ids], sources=["abc="])[0], sample.log_probs)
    with pytest.raises(fl.UserError, match="needs one prompt"):
        fl.train(init=model, data=text, dry_run=True)


def test_a_model_with_masks_of_its_own_writes_no_replies_in_evaluate():
    class Masked(fl.Task):
        def batch(self, batch, step):
            return batch | {"visible": causal_mask(window=2)}

    records = [{"prompt": f"{n}=", "completion": str(n)} for n in range(4)]
    scores = fl.evaluate(tiny_model(visibility="custom"), data=records, task=Masked)
    assert "loss" in scores and "exact_match" not in scores


def test_a_model_that_sees_both_ways_is_not_used_as_if_it_predicted(text, tmp_path):
    model = tiny_model(visibility="bidirectional")
    causal = dataclasses.replace(model.config, visibility="causal")
    assert_close(
        forward(model.params, model.config, TOKENS), forward(model.params, causal, TOKENS, visible=Mask())
    )
    cache = fl.init_cache(model.params, model.config, batch=2)
    for call in (
        lambda: model.generate(["a"]), lambda: model.score(["a"]), lambda: fl.evaluate(model, data=text),
        lambda: fl.decode(model.params, model.config, TOKENS, cache), lambda: fl.inspect(model, "a"),
        lambda: fl.train(init=model, data=text, dry_run=True), lambda: fl.export(model, out=tmp_path / "out"),
        lambda: fl.train(teacher=model, data=text, dry_run=True),
    ):  # fmt: skip
        with pytest.raises(fl.UserError, match=r"both ways|bidirectional|visibility"):
            call()


def reversing(step, masked=False):
    digits = np.random.default_rng(step).integers(5, size=(32, 3))
    rows, is_prompt = (
        np.hstack([digits, np.full((32, 1), 5), digits[:, ::-1]]),
        np.tile(np.arange(6) < 4, (32, 1)),
    )
    batch = dict(tokens=rows[:, :-1], targets=rows[:, 1:], weights=np.tile(np.arange(6) >= 3, (32, 1)))
    return batch | {"visible": causal_mask() | padding_mask(is_prompt)} if masked else batch


@pytest.mark.slow
def test_a_prefix_model_trains_alike_by_a_batchs_masks_and_by_its_declaration(tmp_path):
    recipe = {
        "model.vocab_size": 6,
        "model.width": 32,
        "model.layers": 2,
        "model.context": 8,
        "train.steps": 100,
    }
    recipe |= {"optimizer.kind": "adamw", "parallel.strategy": "single"}
    declared = fl.train(
        recipe | {"model.visibility": "prefix"}, data=reversing, out=tmp_path / "a", progress=False
    )
    masked = fl.train(
        recipe, data=functools.partial(reversing, masked=True), out=tmp_path / "b", progress=False
    )
    assert_close(masked.params, declared.params, 1e-3)
    with pytest.raises(fl.UserError, match="masks of a task's own"):
        masked.generate(["3 1 4 5"])
    for model in (declared, fl.load(tmp_path / "b", overrides={"model.visibility": "prefix"})):
        assert model.generate(["3 1 4 5"], max_tokens=3, temperature=0) == [" 4 1 3"]


@pytest.mark.slow
def test_masked_diffusion_learns_a_rhyme_and_writes_it(tmp_path):
    (text := tmp_path / "rhyme.txt").write_text((rhyme := "one for sorrow, two for joy\n") * 300)
    size = {
        "model.width": 32,
        "model.layers": 2,
        "model.context": 16,
        "train.steps": 300,
        "train.batch_size": 32,
    }
    recipe, events = masked_diffusion.RECIPE | size | {"parallel.strategy": "single"}, []
    model = fl.train(
        recipe, data=text, out=tmp_path / "run", task=masked_diffusion.Denoising, callbacks=[events.append]
    )
    assert masked_diffusion.write(model, "sorrow", temperature=0.1) in rhyme * 2
    assert "bits_per_byte" not in events[-1].metrics
