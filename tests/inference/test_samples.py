"""Many samples of each prompt."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding import generate
from flaxformer_lite.tokenizing.chat import render
from tests import reference
from tests.helpers import assert_close, random_params
from tests.tasks.test_rewards import CONFIG, END, policy


def test_a_prompt_is_read_once_and_a_finished_samples_slot_goes_to_a_waiting_one(monkeypatch):
    config = dataclasses.replace(CONFIG, layers=2, mixers=("convolution", "attention"), window=4)
    params = random_params(config) | {"output_bias": policy().params["output_bias"]}
    model, prompts = fl.Model(params, config, policy().tokenizer), ["", "some more text", "b", "cd"]
    for name in ("prefill", "_started"):
        monkeypatch.setattr(generate, name, mock.Mock(wraps=getattr(generate, name)))
    groups = model.sample(prompts, n=20, max_tokens=9, seed=1)
    assert generate.prefill.call_count == 2  # Two prompts at a time.
    handed_out = [int((call.args[-1] >= 0).sum()) for call in generate._started.call_args_list]
    assert handed_out[0] == 32 and sum(handed_out) == 80 and len(handed_out) > 4
    for prompt, group in zip(prompts, groups, strict=True):
        assert len({tuple(sample.ids) for sample in group}) > 3
        for sample in group[::6]:
            row, count = [END, *prompt.encode(), *sample.ids], len(sample.ids)
            expected = reference.log_softmax(reference.logits(jax.device_get(params), config, row[:-1]))
            assert_close(sample.log_probs, expected[-count:][range(count), sample.ids])


@pytest.mark.parametrize(
    "options", [dict(max_tokens=70, repetition_penalty=1.3, top_k=9), dict(max_tokens=30, stop=["e m", "."])]
)
def test_the_first_sample_is_what_generate_writes_even_past_the_context(options, model):
    prompts, options = ["The cat", "A", "The fox sees " * 12], options | dict(seed=3, temperature=0.9)
    firsts = [group[0] for group in model.sample(prompts, n=2, **options)]
    assert [sample.text for sample in firsts] == model.generate(prompts, **options)
    for sample in firsts if "stop" in options else ():
        stopped = [
            any(s in model.tokenizer.decode(sample.ids[:n]) for s in options["stop"]) for n in (-1, None)
        ]
        assert stopped == [False, sample.finished] and len(sample.log_probs) == len(sample.ids)


def test_a_translators_samples_have_their_scores(translator):
    sources = ["un deux", "trois cinq sept un"]
    for source, group in zip(sources, translator.sample(sources, n=2, max_tokens=12, seed=0), strict=True):
        assert_close(
            [s.log_probs for s in group], translator.score([s.ids for s in group], sources=[source] * 2)
        )


def test_a_conversation_is_scored_on_its_replies():
    model = policy()
    talk = [{"role": role, "content": "ab"} for role in ("user", "assistant") * 2]
    expected = []
    for turn in (1, 3):
        row = [*render(model.tokenizer, talk[:turn], reply=True), *b"ab", END]
        logits = reference.logits(jax.device_get(model.params), CONFIG, row[:-1])
        expected += list(reference.log_softmax(logits)[-3:][range(3), row[-3:]])
    assert_close(model.score([talk, "ab"]), [np.array(expected), model.score(["ab"])[0]])
    with pytest.raises(fl.UserError, match="no reply from the assistant"):
        model.score([talk[:1]])
