"""What is learnt from a conversation, with small templates that behave as the published ones do."""

import copy
import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flaxformer_lite as fl
from flaxformer_lite.tokenizing.chat import PLAIN_TEMPLATE, Template, render
from flaxformer_lite.tokenizing.dropped import dropped_in_training
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.tokenizing.replies import reply_sequences
from flaxformer_lite.tokenizing.sentencepiece import train_sentencepiece
from tests.helpers import foreign_tokenizer


def turns(body, prompt="assistant:"):
    """A template that writes `body` for each message `m`."""
    return (
        "{% for m in messages %}{{ m.role }}:" + body + "</s>{% endfor %}"
        "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    )


def calling(arguments):
    return turns(
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}" + arguments + "{% endfor %}"
    )


ANSWER = "m.content.split('</think>')[-1]"
TEMPLATES = {
    "plain": PLAIN_TEMPLATE,
    "no tools": turns("{{ m.content }}"),
    "no system": turns("{{ m.content if m.role != 'system' }}"),
    "late system": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %} {{ m.content }}</s>"
        "{% else %}Q: {% if loop.last and messages[0].role == 'system' %}({{ messages[0].content }}) "
        "{% endif %}{{ m.content }} A:{% endif %}{% endfor %}"
    ),
    "forgets thoughts": turns("{{ m.content if loop.last or m.role != 'assistant' else " + ANSWER + " }}"),
    "opens a thought": turns("{{ " + ANSWER + " }}", "assistant:<think>\n"),
    "switches thoughts": turns(
        "{{ '<think>' ~ m.reasoning ~ '</think>' if m.role == 'assistant' }}{{ m.content }}",
        "assistant:<think>{{ '</think>' if not enable_thinking }}",
    ),
    "numbers turns": turns("{{ loop.index if m.role == 'user' }}{{ m.content }}"),
    "calls": calling("{{ c.function.arguments | tojson }}"),
    "calls as text": calling("{{ '' + c.function.arguments }}"),
    "calls as they are": calling("{{ c.function.arguments }}"),
    "checks ids": calling(
        "{{ raise_exception('Bad id') if not c.id.isascii() }}{{ c.id }}{{ c.function.arguments | tojson }}"
    ),
}
TOOLS = [
    {"type": "function", "function": {"name": "dim", "parameters": {"properties": {"lamp": {"title": "L"}}}}}
]


def templated(name, tokenizer=None):
    source = TEMPLATES.get(name, name)
    return (tokenizer or ByteTokenizer()).with_files({"chat_template.jinja": source.encode()})


def talk(*texts, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def exchanges(count, reply="A{}"):
    return talk(*(text for n in range(count) for text in (f"Q{n}", reply.format(n))), system="S")


def call(arguments='{"lamp": 0}', **more):
    calls = [{"id": "a", "type": "function", "function": {"name": "dim", "arguments": arguments}}]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def learnt(tokenizer, messages, variables=None, **options):
    """The ids before each stretch that counts and the stretch's own, shortest prompt first."""
    found = []
    for ids, counted in reply_sequences(Template(tokenizer).given(variables), messages, **options):
        edges = [
            i for i, (a, b) in enumerate(zip([False, *counted], [*counted, False], strict=True)) if a != b
        ]
        found += [(ids[:a], ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    return sorted(found, key=lambda pair: len(pair[0]))


@pytest.mark.parametrize("count", [3, 7])
@pytest.mark.parametrize(
    ("name", "written", "is_shared"),
    [
        ("plain", "<think>T</think>A{}", True),
        ("numbers turns", "<think>T</think>A{}", True),
        ("late system", " <think>T</think>A{}", False),
        ("forgets thoughts", "<think>T</think>A{}", False),
        ("opens a thought", "T</think>A{}", False),
    ],
)
def test_each_reply_follows_the_prompt_that_talking_gives_it(name, written, is_shared, count):
    tokenizer, messages = templated(name), exchanges(count, "<think>T</think>A{}")
    assert learnt(tokenizer, messages) == [
        (render(tokenizer, messages[: 2 * n + 2], reply=True), [*written.format(n).encode(), 256])
        for n in range(count)
    ]
    assert len(reply_sequences(Template(tokenizer), messages)) == (1 if is_shared else count)
    assert not dropped_in_training(Template(tokenizer), messages).phrases


def test_only_the_reply_that_is_rewritten_parts_the_sequence():
    tokenizer, messages = templated("forgets thoughts"), exchanges(9)
    messages[8]["content"] = "<think>T</think>A"
    assert len(reply_sequences(Template(tokenizer), messages)) == 2
    assert [(prompt, bytes(reply[:-1]).decode()) for prompt, reply in learnt(tokenizer, messages)] == [
        (render(tokenizer, messages[:i], reply=True), messages[i]["content"]) for i in range(2, 19, 2)
    ]


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_reply_that_would_merge_with_its_prompt_leaves_the_prompt_whole(is_ours):
    vocabulary = train_sentencepiece(["see the cat " * 99], 800, 280) if is_ours else foreign_tokenizer()
    tokenizer = templated(turns(" th{{ m.content }}", "assistant: th"), vocabulary)
    messages = talk("s", "e cat", "s", " a", "s", "e")
    found = learnt(tokenizer, messages)
    assert [prompt for prompt, _ in found] == [render(tokenizer, messages[:i], reply=True) for i in (1, 3, 5)]
    texts = [tokenizer.decode(prompt + reply)[len(tokenizer.decode(prompt)) :] for prompt, reply in found]
    assert texts == ["e cat", " a", "e"] and len(reply_sequences(Template(tokenizer), messages)) > 1


def test_a_reply_of_weight_0_is_read_and_not_learnt():
    tokenizer, messages = templated("plain"), talk("0 + 1?", "Ninety.", "No.", "1.")
    messages[1]["weight"], messages[3]["weight"] = 0, 1.0
    assert learnt(tokenizer, messages) == [(render(tokenizer, messages[:3], reply=True), [*b"1.", 256])]
    for weight, message in (
        (0, "nothing in it to learn"),
        (0.5, "message 4 has the weight 0.5"),
        ("0", "'0'"),
    ):
        with pytest.raises(fl.UserError, match=message):
            learnt(tokenizer, [*messages[:3], messages[3] | {"weight": weight}])


@pytest.mark.parametrize("arguments", ['{"lamp": "é</s>"}', {"lamp": "é</s>"}])
@pytest.mark.parametrize("name", ["calls", "calls as text", "calls as they are"])
def test_a_calls_arguments_are_encoded_once(name, arguments):
    [(_, reply)] = learnt(templated(name), [*talk("Dim it."), call(arguments)])
    assert reply == [*'dim{"lamp": "é</s>"}'.encode(), 256]


def test_a_call_that_is_not_written_is_essential_and_an_id_is_not():
    def dropped(name, messages, **options):
        return dropped_in_training(Template(templated(name)), messages, **options)

    lost = "`tool_calls.function.name` of assistant messages"
    assert {lost, "`tools.function.name`"} < {
        *dropped("no tools", [*talk("Dim it."), call()], tools=TOOLS)[0]
    }
    too_late = turns("{{ m.content }}</s>{{ m.tool_calls }}")
    assert lost in dropped(too_late, [*talk("Dim it."), call(), *talk("And?", "Done.")]).essential
    assert not dropped("plain", [*talk("Dim it."), call()], tools=TOOLS).phrases
    assert dropped("checks ids", [*talk("Dim it."), call(name="Al")])[:2] == (
        [],
        ["the model's chat template leaves out all or part of `name` of assistant messages"],
    )


@pytest.mark.parametrize(
    "reply",
    [{"content": "<think>T</think>A"}, {"reasoning_content": "T"}, {"thinking": "T", "reasoning": "T"}],
)
@pytest.mark.parametrize("name", ["opens a thought", "switches thoughts"])
def test_reasoning_is_learnt_in_one_closed_block_wherever_the_data_has_it(name, reply):
    tokenizer, variables = templated(name), {"enable_thinking": True}
    [(_, ids)] = learnt(tokenizer, [*talk("Q"), {"role": "assistant", "content": "A"} | reply], variables)
    [(_, plain)] = learnt(tokenizer, talk("Q", "A"), variables)
    assert (ids, plain) == ([*b"T</think>A", 256], [*b"</think>A", 256])


def test_a_template_without_an_end_token_is_refused():
    with pytest.raises(fl.UserError, match="no end token"):
        learnt(templated(TEMPLATES["no tools"].replace("</s>", "\n")), talk("a", "b"))


def texts_in(value, path=()):
    if isinstance(value, str):
        return [path] * (path[-1] != "role")
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for key, item in items for found in texts_in(item, (*path, key))]


WORDS = st.lists(
    st.sampled_from(["a", "user", "é", '"', " b", "</s>", "<think>", "</think>"]), min_size=1, max_size=4
).map("".join)


@st.composite
def conversations(draw):
    messages = talk(*draw(st.lists(WORDS, min_size=2, max_size=13)), system=draw(st.none() | WORDS))
    for message in messages:
        message |= draw(st.sampled_from([{}, {}, {}, {"name": "a"}, {"weight": 0}]))
        if message["role"] == "assistant" and draw(st.integers(0, 7)) == 7:
            message["tool_calls"] = call({"lamp": "a"})["tool_calls"]
    return {
        "messages": [*talk("a", "b")[: 2 * (messages[0]["role"] == "user")], *messages],
        "tools": copy.deepcopy(draw(st.sampled_from([None, TOOLS]))),
    }


@given(st.sampled_from(sorted(TEMPLATES)), conversations())
def test_changing_any_text_changes_the_tokens_or_is_named(name, example):
    template = Template(templated(name))
    try:
        before, _ = reply_sequences(template, **example), dropped_in_training(template, **example)
    except fl.UserError as error:
        assert "weight" in str(error)
        return
    for *path, key in texts_in(example):
        changed = copy.deepcopy(example)
        holder = functools.reduce(lambda value, step: value[step], path, changed)
        holder[key] = "z" + holder[key]
        if reply_sequences(template, **changed) == before:
            said = " ".join(dropped_in_training(template, **changed).phrases)
            field = "tools" if path[0] == "tools" else [*path, key][2]
            later = changed["messages"][path[1] :] if path[0] == "messages" else talk("a", "b")
            is_after = not any(m["role"] == "assistant" and m.get("weight", 1) for m in later)
            if later[0]["role"] == "assistant" and later[0].get("weight") == 0 and field == "content":
                continue  # Templates drop the reasoning of earlier replies on purpose.
            assert ("after the last reply" if is_after else f"`{field}") in said, (path, key)


@pytest.mark.parametrize(("name", "limit"), [("plain", 10**9), ("calls", 10**9), ("late system", 100)])
def test_the_work_grows_as_the_conversation_does(name, limit, monkeypatch):
    work, write, encode = [], Template.write, Template.encode
    monkeypatch.setattr(
        Template, "write", lambda t, m, *a, **k: work.append(20 * len(m)) or write(t, m, *a, **k)
    )
    monkeypatch.setattr(Template, "encode", lambda t, text: work.append(len(text)) or encode(t, text))

    def cost(count):
        work.clear()
        loop = [*talk("Go."), *[call(), {"role": "tool", "content": "Done."}] * count]
        messages, template = loop if name == "calls" else exchanges(count), Template(templated(name))
        reply_sequences(template, messages, limit=limit)
        if limit > 100:
            dropped_in_training(template, messages)
        return sum(work)

    assert cost(200) < 4.5 * cost(50)
