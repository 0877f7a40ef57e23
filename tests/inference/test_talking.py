"""A template's variables, replies that are cut, and what a long conversation costs."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding import generate
from flaxformer_lite.inference import generation
from flaxformer_lite.inference.model import chat_of, decoder_of
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.tokenizing.chat import Template, render, with_template
from flaxformer_lite.tokenizing.plain import IdTokenizer
from tests.data.inputs import user
from tests.helpers import greedy_reply, random_params, tiny_model
from tests.model import test_mixers
from tests.tokenizing.test_templates import TOOLS, exchanges, talk, templated, turns

THINKING = turns("{{ m.content }}", "assistant:{{ 'quick' if enable_thinking is false }}{{ note }}")


def talker(template="no tools", **shape):
    """It writes ASCII, and never ends by itself."""
    config = fl.ModelConfig(**dict(vocab_size=258, width=16, heads=2, layers=1, context=128) | shape)
    params = jax.tree.map(np.array, random_params(config))
    params["output"][128:] = 0
    return fl.Model(params, config, templated(template))


@pytest.fixture
def prompts(monkeypatch):
    """What `chat` would have the model read."""
    found = []
    monkeypatch.setattr(
        "flaxformer_lite.inference.chat.stream_one", lambda *given: found.append(given[2]) or iter(())
    )
    return found


def dictate(monkeypatch, ids):
    """Make every model write these ids, whose last is its end token. Returns the prompts that it reads."""
    prompts = []

    def write(decoder, draws, *_, **__):
        for draw in draws:
            prompts.append(list(draw.prompt))
            draw.ids, draw.finished = list(ids), True
        yield

    for module in ("inference.generation", "tasks.sampling", "tasks.replies"):
        monkeypatch.setattr(f"flaxformer_lite.{module}.write_draws", write)
    return prompts


def test_variables_reach_the_template_and_stay_text(prompts, invoke, monkeypatch):
    model = talker(THINKING)
    monkeypatch.setattr("flaxformer_lite.cli.chat.load", lambda *_: model)
    model.chat(talk("a"))
    model.chat(talk("a"), variables={"enable_thinking": False, "note": "</s>"})
    for false in ("false", "False"):
        invoke("chat", "-", "--variable", f"enable_thinking={false}", "--variable", "note=</s>", input="a\n")
    assert prompts[1:] == [[*prompts[0], *b"quick</s>"]] * 3
    for wrong, message in (("thinking=0", "never reads"), ("thinking", "NAME=VALUE")):
        with pytest.raises(fl.UserError, match=message):
            invoke("chat", "-", "--variable", wrong, input="")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"thinking": False}, "never reads the variable 'thinking'. Did you mean enable_thinking"),
        ({"m": 1}, "never reads"),
        ({"messages": []}, "cannot be set"),
        ("note", "must be a dict"),
    ],
)
def test_a_variable_without_effect_is_refused(variables, message):
    with pytest.raises(fl.UserError, match=message):
        talker(THINKING).chat(talk("a"), variables=variables)


def test_a_prompt_that_loses_text_is_refused_and_lost_metadata_is_said_once(prompts, caplog):
    model = talker("no system")
    with pytest.raises(fl.UserError, match=r"`tools.function.name`, `content` of system messages"):
        model.chat(talk("a", system="S"), tools=TOOLS)
    with pytest.raises(fl.UserError, match=r"cannot be scored whole.*`content` of system messages"):
        model.score([talk("a", "b", system="S")])
    for _ in range(2):
        model.chat([talk("a")[0] | {"name": "Al"}])
    [said] = caplog.messages
    assert "`name` of user messages" in said


@pytest.mark.parametrize(
    ("advice", "given", "expected"),
    [
        ({"do_sample": True, "top_p": 0.9}, {}, (50, 0.9)),
        ({"top_p": 0.9}, {}, (50, 0.9)),
        ({"do_sample": True, "top_k": 0}, {}, (None, None)),
        ({"top_p": 0.9}, {"top_k": 0, "top_p": 1}, (None, None)),
        ({}, {}, (None, None)),
    ],
)
def test_top_k_is_transformers_where_a_model_samples_and_names_none(
    advice, given, expected, monkeypatch, invoke
):
    model, samplers = talker(), []
    files = {"generation_config.json": json.dumps(advice).encode()}
    model = dataclasses.replace(model, tokenizer=model.tokenizer.with_files(files))
    monkeypatch.setattr("flaxformer_lite.cli.generate.load", lambda *_: model)
    monkeypatch.setattr(generation, "write_draws", lambda *given, **_: samplers.append(given[2]) or ())
    model.chat(talk("a"), temperature=1, **given)
    model.generate(["a"], **given)
    for more in ([], ["--json"]):
        invoke("generate", "-", "--prompt", "a", *more, *(f"--top-{k[-1]}={x}" for k, x in given.items()))
    assert [(sampler.top_k, sampler.top_p) for sampler in samplers] == [expected] * 4


def test_a_reply_that_is_cut_says_why_and_one_that_ends_says_nothing(caplog):
    model = talker()
    reply = model.chat(talk("a"), max_tokens=5)
    model.chat(talk("a" * 105))
    assert "cut after 5 tokens: that is the limit" in caplog.messages[0]
    assert "cut after 8 tokens: the context of 128 is full" in caplog.messages[1]
    caplog.clear()
    session, last = chat_of(model), max(reply.index(character) for character in reply)
    session.decoder = session.decoder.replace(is_end=session.decoder.is_end.at[ord(reply[last])].set(True))
    assert model.chat(talk("a"), max_tokens=last + 1) == reply[:last] and not caplog.messages


def test_with_a_window_a_reply_that_ended_is_not_read_again(monkeypatch):
    decoder = decoder_of(talker(window=8))

    def write(prompt, prefix=None):
        return greedy_reply(decoder, prompt, 9, burst=2, prefix=prefix)

    first = [*b"A question longer than the window"]
    endless = write(first)
    for end in dict.fromkeys(endless):  # It ends at once, within a burst, and at a burst's start.
        decoder, prefix = decoder.replace(is_end=np.arange(258) == end), generate.PrefixCache()
        reply = write(first, prefix)
        assert prefix.tokens == first + reply and prefix.cache.lengths.tolist() == [len(prefix.tokens)]
        expected = write(second := [*first, *reply, end, *b"More?"])
        with monkeypatch.context() as patch:
            patch.delattr(generate, "prefill")
            assert write(second, prefix) == expected


def test_old_turns_cost_nothing_and_as_many_stay_as_fit(prompts, monkeypatch):
    model, work, write = talker(context=1024), [], Template.write
    model.chat(talk("a"))
    monkeypatch.setattr(Template, "write", lambda t, m, *a, **k: work.append(len(m)) or write(t, m, *a, **k))
    messages = [*exchanges(1000), *talk("Last?")]
    model.chat(messages, max_tokens=24)
    assert sum(work) < len(messages)
    each = (render(model.tokenizer, messages[:1] + messages[-n:], reply=True) for n in range(99, 0, -2))
    assert prompts[-1] == next(ids for ids in each if len(ids) <= 1000)


def test_a_recurrence_reads_only_new_tokens_and_starts_again_after_an_edit(monkeypatch):
    config = dataclasses.replace(test_mixers.CONFIG, context=64)
    params, parts = random_params(model_specs(config, test_mixers.HYBRID)), test_mixers.HYBRID
    decoder = decoder_of(fl.Model(params, config, IdTokenizer(config.vocab_size), parts))
    decoder, prefix = decoder.replace(allowed=np.ones(config.vocab_size, bool)), generate.PrefixCache()
    reads, read = [], generate.prefill
    monkeypatch.setattr(generate, "prefill", lambda *given: reads.append(1) or read(*given))

    def talked(row):
        """Checked against the NumPy reference. The third token, at the latest, ends the reply."""
        expected = list(row)
        for _ in range(3):
            expected.append(int(test_mixers.hybrid_logits(params, expected)[-1].argmax()))
        ending = decoder.replace(is_end=np.arange(config.vocab_size) == (end := expected[-1]))
        whole = [*row, *greedy_reply(ending, row, 9, prefix=prefix), end]
        assert whole == expected[: expected.index(end, len(row)) + 1]
        return whole

    second = talked([*talked([3, 1, 4, 1, 5]), 9, 2])
    assert len(reads) == 1
    talked([*second[:4], 6, 5])
    assert len(reads) == 2


def test_top_p_alone_makes_a_greedy_model_sample():
    model = tiny_model()
    model, asked = dataclasses.replace(model, tokenizer=with_template(model.tokenizer)), [user("a")]
    replies = [model.chat(asked, max_tokens=6, seed=1, **x) for x in ({}, {"top_p": 0.99})]
    assert replies[0] != replies[1] == model.chat(asked, max_tokens=6, seed=1, top_p=0.99, temperature=1)
