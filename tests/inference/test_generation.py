import dataclasses
import gc

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.inference.model import decoder_of
from flaxformer_lite.layers.kernels.products import Transposed
from flaxformer_lite.tokenizing.plain import IdTokenizer
from tests.helpers import assert_identical, ids, random_params


@pytest.mark.parametrize("stop", [".\nA", ["moon", "ri"], "never"])
def test_text_ends_before_the_first_stop_string(model, stop):
    prompts, options = ["The cat", "A dog"], dict(max_tokens=24, temperature=1.0, seed=1)
    whole = model.generate(prompts, **options)
    stops = [stop] if isinstance(stop, str) else stop
    expected = [min((text.partition(each)[0] for each in stops), key=len) for text in whole]
    assert model.generate(prompts, stop=stop, **options) == expected
    assert "".join(model.stream(prompts[0], stop=stop, **options)) == expected[0]


def test_a_cache_that_grows_and_prompts_of_mixed_lengths_change_no_token(monkeypatch):
    monkeypatch.setattr("flaxformer_lite.inference.generation.HEADROOM", 4)
    config = fl.ModelConfig(vocab_size=23, width=16, heads=2, layers=2, context=256, window=100, full_every=2)
    params, prompts = random_params(config), [ids(70).tolist(), [3, 4], [5]]
    model = fl.Model(params, config, IdTokenizer(23))
    for prompt, text in zip(prompts, model.generate(prompts, max_tokens=80, temperature=0), strict=True):
        row = np.array([prompt + model.tokenizer.encode(text)])
        padded = np.pad(row, ((0, 0), (0, 150 - row.size)))
        best = np.asarray(fl.forward(params, config, padded))[0].argmax(-1)
        assert row.size == len(prompt) + 80 and (best[len(prompt) - 1 : row.size - 1] == row[0, -80:]).all()


def test_a_loaded_model_decodes_from_one_copy_and_reading_its_params_changes_nothing(tmp_path):
    config = fl.ModelConfig(vocab_size=23, width=16, heads=2, layers=1, ff_width=4096)
    made, prompts = fl.Model(random_params(config), config, IdTokenizer(23)), [[3, 4], [5], ids(70).tolist()]
    made.save(tmp_path / "model")

    def copies():
        gc.collect()
        return [sum(x.shape == shape for x in jax.live_arrays()) for shape in ((16, 4096), (4096, 16))]

    expected, before = made.generate(prompts, max_tokens=8, temperature=0), copies()
    loaded = fl.load(tmp_path / "model")
    assert loaded.generate(prompts, max_tokens=8, temperature=0) == expected
    assert copies() == [count + 1 for count in before] and repr(loaded) == repr(made)
    decoder = decoder_of(loaded)
    assert isinstance(decoder.params["decoder"]["blocks"]["0"]["feed_forward"]["up"]["kernel"], Transposed)
    assert_identical(loaded.params, made.params)
    assert decoder_of(loaded) is decoder and loaded.params is loaded.params

    loaded.params["output"] = -loaded.params["output"]
    with pytest.raises(fl.UserError, match="A Model is frozen"):
        loaded.score(prompts[:1])
    assert_identical(loaded.params, made.params)
    on_host = dataclasses.replace(made, params=jax.tree.map(np.array, made.params))
    with pytest.raises(ValueError, match="read-only"):
        on_host.params["output"] *= 2
