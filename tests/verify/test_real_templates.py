"""Every chat template that the package trl holds, against transformers, on a vocabulary of bytes."""

import dataclasses
import functools
import importlib.util
import json
import random
import re
from pathlib import Path

import pytest
import tokenizers
import transformers as hf

import flaxformer_lite as fl
from flaxformer_lite.tokenizing.chat import Template, with_variables
from flaxformer_lite.tokenizing.dropped import dropped_in_training
from flaxformer_lite.tokenizing.huggingface import HuggingFaceTokenizer
from tests.helpers import FAMILY_SHAPES, random_params
from tests.inference.test_talking import dictate
from tests.tokenizing.test_templates import learnt, talk

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
"""The others are TRL's own rewritings of these."""
SPECIAL = r"<[|｜][^<>\s'{}]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:assistant|user|system)>"
ENDS = [
    "</s>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<|eom_id|>",
    "<｜end▁of▁sentence｜>",
    "<|content_model_end_sampling|>",
]
"""Besides the token that ends a plain turn, which is found from the template."""
FIELD_ONLY = ("qwen3_8", "deepseekv4", "laguna_v3", "laguna_v4")
"""Given reasoning between tags, these write an empty block before it."""
PARTS_ONLY = ("idefics", "smolvlm", "llava")
"""These lose a content that is plain text, so processors hand it to them in parts."""
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": PARAMETERS}}
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": {"port": "Leith"}}}


@functools.cache
def tokenizers_of(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>", *ENDS, *sorted(set(re.findall(SPECIAL, source)))])
    options = dict(bos_token="<s>", eos_token="</s>", chat_template=source)
    special = dict(bos=256, eos=list(map(made.token_to_id, ENDS)), pad=None, decoder_start=None)
    files = {
        "special_ids.json": special | {"vocab_size": made.get_vocab_size()},
        "tokenizer_config.json": options,
    }
    files = {file: json.dumps(content).encode() for file, content in files.items()}
    ours = HuggingFaceTokenizer(files | {"tokenizer.json": made.to_str().encode()})
    return ours, hf.PreTrainedTokenizerFast(tokenizer_object=made, **options)


@functools.cache
def weights():
    config = dataclasses.replace(FAMILY_SHAPES["llama"], vocab_size=384, context=16384, layers=1)
    return random_params(config), config


def model_of(name):
    return fl.Model(*weights(), tokenizers_of(name)[0])


def conversation(chance):
    """Every text is a word that stands nowhere else."""
    words = (f"w{number}é" for number in range(10, 99))

    def reply(**more):
        inline = {"content": f"<think>\n{next(words)}\n</think>\n\n{next(words)}"}
        plain = {"content": "" if more else next(words)}
        forms = [plain, plain, plain | {"reasoning_content": next(words)}, plain if more else inline]
        return {"role": "assistant", **chance.choice(forms), **more}

    messages = [{"role": "system", "content": next(words)}] * (chance.random() < 0.3)
    has_tools = chance.random() < 0.3
    for _ in range(chance.randint(1, 3)):
        messages.append({"role": "user", "content": next(words)})
        if has_tools:
            result = {"role": "tool", "name": "tide", "tool_call_id": CALL["id"], "content": next(words)}
            messages += [reply(tool_calls=[CALL]), result]
        messages.append(reply())
    return (
        messages,
        TOOLS if has_tools else None,
        chance.choice([{}, {}, {"enable_thinking": chance.random() < 0.7}]),
    )


def words_in(value):
    return re.findall(r"w\d\dé", str(value))


def as_field(message, name):
    """Put the reasoning under the key that the template reads, as a user of transformers must."""
    if name.startswith(PARTS_ONLY):
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    thought, closing, answer = message["content"].removeprefix("<think>").partition("</think>")
    if closing and name.startswith(FIELD_ONLY):
        message = message | {"reasoning_content": thought.strip(), "content": answer.lstrip()}
    thought = message.get("reasoning_content")
    return message | (dict(thinking=thought, reasoning=thought) if thought else {})


@pytest.mark.parametrize("name", NAMES)
def test_what_is_learnt_is_what_transformers_renders(name):
    (ours, theirs), chance = tokenizers_of(name), random.Random(name)
    for _ in range(12):
        messages, tools, variables = conversation(chance)
        places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]

        def rendered(count, **options):
            given = [as_field(message, name) for message in messages[:count]]  # noqa: B023
            return theirs.apply_chat_template(given, tools=tools, tokenize=False, **variables, **options)  # noqa: B023

        try:
            texts = [(rendered(i, add_generation_prompt=True), rendered(i + 1)) for i in places]
        except Exception:  # The template refuses such conversations.
            continue
        template = Template(ours).given(variables)
        try:
            pairs = learnt(ours, messages, tools=tools, variables=variables)
            is_refused = dropped_in_training(template, messages, tools=tools).essential
        except fl.UserError as error:
            assert re.search("no end token|does not write a tool message", str(error))
            assert name.startswith(("glm", "idefics", "smolvlm", "llava", "olmo3_think"))
            continue
        if is_refused:  # Then transformers loses something too, or its prompt has closed the reasoning.
            own = [
                set(words_in(messages[i])) - set(words_in(x)) for i, (_, x) in zip(places, texts, strict=True)
            ]
            lost = any(own) or set(words_in(messages)) - set(words_in(texts))
            has_calls = not tools or ("Leith" in texts[0][1] and "Tides." in texts[0][1])
            assert lost or not has_calls or re.search(r"(</think>|<channel\|>)\s*$", texts[0][0])
            continue
        found = {theirs.decode(prompt): (prompt, reply) for prompt, reply in pairs}
        assert len(found) == len(places)
        for place, (asked, whole) in zip(places, texts, strict=True):
            prompt, reply = found[asked]
            text = theirs.decode(reply)
            assert prompt == theirs.encode(asked) and reply[-1] in template.ends
            assert sorted(words_in(text)) == sorted(words_in(messages[place]))
            is_open = asked.rstrip().endswith("<think>")
            assert text.count("</think>") == text.count("<think>") + is_open <= 1
            if whole.startswith(asked) and not (is_open and "</think>" not in whole[len(asked) :]):
                assert whole.startswith(asked + text)


@pytest.mark.parametrize("name", NAMES)
def test_what_the_model_writes_reaches_chat_its_history_and_rewards_whole(name, monkeypatch):
    (ours, theirs), model, seen = tokenizers_of(name), model_of(name), []
    for more in ({"tool_calls": [CALL]}, {"reasoning_content": "So."}):
        try:
            [(_, reply)] = learnt(ours, [*talk("Q"), {"role": "assistant", "content": "A", **more}])
        except fl.UserError:
            continue
        prompts, text = dictate(monkeypatch, reply), theirs.decode(reply[:-1]).replace("<s>", "")
        assert model.chat(talk("Q")) == text == model.generate([talk("Q")])[0]
        fl.evaluate(
            model,
            data=[{"prompt": talk("Q")}],
            reward=lambda completions: [seen.append(c) or 0 for c in completions],
        )
        assert seen[-1] == [{"role": "assistant", "content": text}]
        model.chat(history := talk("Q", text, "And?"))
        if not any(marker in text for marker in Template(ours)._turn_markers):  # These stay text.
            history = [as_field(message, name) for message in history]
            assert prompts[-1] == theirs.apply_chat_template(history, add_generation_prompt=True)["input_ids"]


def sums(form):
    replies = {
        "plain": lambda n: {"content": f"{2 * n}"},
        "inline": lambda n: {"content": f"<think>\nDouble {n}.\n</think>\n\n{2 * n}"},
        "field": lambda n: {"content": f"{2 * n}", "reasoning_content": f"Double {n}."},
    }
    more = {"chat_template_kwargs": {"enable_thinking": True}} if form == "field" else {}
    return [
        {"messages": [*talk(f"{n}+{n}?"), {"role": "assistant", **replies[form](n)}], **more}
        for n in range(4)
    ]


def first_example(name, data, **settings):
    """The text of a dry run's first example, and the messages that it shows."""
    example = fl.train(settings, init=model_of(name), data=data, dry_run=True, progress=False)["examples"][0]
    text = tokenizers_of(name)[1].decode(example["tokens"]["ids"])
    return text, next(x["messages"] for x in data if x["messages"][0]["content"] in text)


@pytest.mark.parametrize("form", ["inline", "field"])
def test_by_default_qwen_learns_one_block_of_reasoning(form):
    text, messages = first_example("qwen3_5_nothink", sums(form))
    assert text + "\n" == tokenizers_of("qwen3_5_nothink")[1].apply_chat_template(messages, tokenize=False)
    assert text.count("<think>") == 1 and "Double" in text


def test_reasoning_that_is_switched_off_is_refused_and_an_open_block_is_closed():
    off = {"train.variables": {"enable_thinking": False}}
    with pytest.raises(fl.UserError, match=r"train.variables=enable_thinking=true.*train.allow_dropped"):
        first_example("qwen3_5_nothink", sums("inline"), **off)
    text, _ = first_example("qwen3_5_nothink", sums("inline"), **off, **{"train.allow_dropped": True})
    assert re.search(r"assistant\n<think>\n\n</think>\n\n\d<\|im_end\|>$", text)
    assert re.search(
        r"assistant\n<think></think>\d<\|im_end\|>$", first_example("lfm2_2_5_v3", sums("plain"))[0]
    )


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "gemma4_v5", "smollm3"])
@pytest.mark.parametrize("value", [True, False])
def test_transformers_takes_a_runs_variables_from_its_template(name, value):
    ours, theirs = tokenizers_of(name)
    source = with_variables(ours, {"enable_thinking": value}).chat_template()
    for given in ({}, {"enable_thinking": not value}):
        expected = theirs.apply_chat_template(
            talk("Q"), add_generation_prompt=True, **{"enable_thinking": value} | given
        )
        assert (
            theirs.apply_chat_template(talk("Q"), chat_template=source, add_generation_prompt=True, **given)
            == expected
        )


def test_variables_keep_a_separate_template_for_tools():
    ours, theirs = tokenizers_of("smollm2")
    named = {"default": "\n{{ note }} plain\n\n", "tool_use": "{{ note }} with tools\n"}
    options = {"chat_template": [dict(name=name, template=source) for name, source in named.items()]}
    ours = HuggingFaceTokenizer(ours.files | {"tokenizer_config.json": json.dumps(options).encode()})
    template = Template(with_variables(ours, {"note": "N"}))
    for tools, source in zip((None, TOOLS), named.values(), strict=True):
        expected = theirs.apply_chat_template(talk("Q"), chat_template=source, note="N", tokenize=False)
        assert template.write(talk("Q"), tools) == expected
