"""`replace=` while generating and scoring, against `probe` on the whole text."""

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding import generate
from tests.helpers import assert_close, ids, normal, tiny_model

NAME = "decoder.0.residual"


def pushing(seed, strength=3.0):
    vector = normal(1, 1, 16, seed=seed)
    return {NAME: lambda x: x + strength * vector, "*.1.attention.heads": lambda x: x.at[:, 0].set(0)}


def probed(model, row, replace, **options):
    logits, _ = jax.jit(
        lambda p: fl.probe(p, model.config, np.array([row[:-1]]), replace=replace, **options)
    )(model.params)
    return np.asarray(jax.nn.log_softmax(logits[0]))[np.arange(len(row) - 1), row[1:]]


def test_every_way_of_writing_and_scoring_is_steered_and_a_new_vector_compiles_nothing():
    model, prompt, sizes = tiny_model(layers=2), [257, 5, 9], []
    options = dict(max_tokens=6, temperature=0)
    for replace in (pushing(0), pushing(1, -2.5)):
        ((sample,),) = model.sample([prompt], replace=replace, **options)
        expected = probed(model, prompt + sample.ids, replace)
        assert_close(sample.log_probs, expected[2:])
        assert model.generate([prompt], replace=replace, **options) == [sample.text]
        assert "".join(model.stream(prompt, replace=replace, **options)) == sample.text
        row = [model.tokenizer.start_id, *sample.ids]
        assert_close(model.score([sample.ids], replace=replace)[0], probed(model, row, replace))
        sizes.append((generate._write._cache_size(), generate.prefill._cache_size()))
    assert sizes[0] == sizes[1]
    assert model.generate([prompt], **options) != [sample.text]


def test_a_compiled_function_with_another_vector_is_not_mistaken_for_the_last():
    model = tiny_model(layers=2)
    for seed in (0, 1):
        replace = {NAME: jax.jit(pushing(seed)[NAME])}
        assert_close(
            model.score([[4, 5]], replace=replace)[0],
            probed(model, [model.tokenizer.start_id, 4, 5], replace),
        )


def test_decode_and_an_encoder_are_steered():
    model, tokens = tiny_model(encoder_layers=1), ids(2, 4)
    source, own = {"encoder.0.residual": lambda x: 2 - x}, {NAME: pushing(0)[NAME]}

    @jax.jit
    def both(params):
        cache = fl.init_cache(params, model.config, batch=2, source=tokens, replace=source)
        found, _ = fl.decode(params, model.config, tokens, cache, replace=own)
        return found, fl.probe(params, model.config, tokens, source=tokens, replace=source | own)[0]

    assert_close(*both(model.params))
    ((sample,),) = model.sample([[4, 5, 6]], max_tokens=3, temperature=0, replace=source)
    row = [model.tokenizer.start_id, *sample.ids]
    assert_close(sample.log_probs, probed(model, row, source, source=np.array([[4, 5, 6]])))


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        ({"decoder.7.residual": 0}, "no activation"),
        ({NAME: lambda x: x.at[:, -1].add(5)}, "depends on a token's place"),
        ({NAME: lambda x: x.at[:, 40:].add(0.01)}, "depends on a token's place"),
        ({NAME: np.ones((2, 1, 16))}, "every row and token alike"),
        ({"*.weights": 0}, "replace the heads"),
    ],
)
def test_a_replacement_that_decoding_cannot_follow_is_refused(replace, message):
    with pytest.raises(fl.UserError, match=message):
        tiny_model().generate(["a"], replace=replace)
