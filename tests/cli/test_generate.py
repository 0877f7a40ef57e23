"""`generate` on a file or a pipe of prompts."""

import json

import pytest

import flaxformer_lite as fl
from flaxformer_lite.cli.prompts import read_prompts
from flaxformer_lite.inference import model as model_module
from flaxformer_lite.tokenizing.chat import render
from tests.inference.test_talking import talker
from tests.tokenizing.test_templates import TOOLS, talk

OPTIONS = dict(max_tokens=4, seed=1)


@pytest.fixture(scope="module")
def model():
    return talker("plain", context=256)


@pytest.fixture
def generate(model, invoke, monkeypatch):
    monkeypatch.setattr("flaxformer_lite.cli.generate.load", lambda *_: model)
    return lambda *more, **given: invoke("generate", "-", "--max-tokens", 4, "--seed", 1, *more, **given)


def parsed(output):
    numbers = ("ids", "log_probs", "finished")
    return [{k: v for k, v in json.loads(line).items() if k not in numbers} for line in output.splitlines()]


def test_lines_come_out_in_order_a_block_at_a_time(model, generate, monkeypatch):
    prompts = ["Same", "", '{"a"} \u2028', *(f"{n} " * (n % 3 + 1) for n in range(60)), "Same"]
    expected = model.generate(prompts, **OPTIONS)
    events, continuations = [], model_module.continuations
    monkeypatch.setattr("flaxformer_lite.views.terminal.say", events.append)
    monkeypatch.setattr(
        model_module, "continuations", lambda *given: print("{}") or continuations(*given)
    )  # This line shows when each block began.
    found = parsed(generate("--json", input="\r\n".join(prompts)))
    lines = [{"prompt": prompt, "text": text} for prompt, text in zip(prompts, expected, strict=True)]
    assert found == [{}, *lines[:32], {}, *lines[32:]] and events == ["32/64 prompts"]
    assert expected[0] != expected[-1]


def test_one_prompt_streams_whatever_is_piped_and_so_does_none(model, generate):
    first, empty = (model.generate([prompt], **OPTIONS)[0] for prompt in ("A", ""))
    assert generate("--prompt", "A", input="B\n") == generate(input="A\n") == first + "\n"
    assert generate("--prompt", "", input="B\n") == generate(input="") == empty + "\n"
    assert parsed(generate("--prompt", "A", "--json")) == [{"prompt": "A", "text": first}]


def test_json_has_what_sample_gives(model, generate):
    lines = list(map(json.loads, generate("--json", "--samples", 2, input="A\nB").splitlines()))
    samples = model.sample(["A", "B"], n=2, temperature=0.8, **OPTIONS)
    assert lines == [
        dict(prompt=prompt, text=s.text, ids=s.ids, log_probs=s.log_probs.tolist(), finished=s.finished)
        for prompt, group in zip("AB", samples, strict=True)
        for s in group
    ]


def test_json_lines_hold_prompts_and_conversations(model, generate, tmp_path, caplog):
    records = [
        {"prompt": "A\nB", "id": 1},
        {"messages": talk("a", "b", "c")},
        {"messages": talk("a"), "system": "S", "tools": TOOLS},
    ]
    (path := tmp_path / "a.jsonl").write_text(lines := "\n\n".join(map(json.dumps, records)))
    with_tools = render(model.tokenizer, talk("a", system="S"), tools=TOOLS, reply=True)
    texts = model.generate(["A\nB", talk("a", "b", "c"), with_tools], **OPTIONS)
    assert parsed(generate("--input", path, "--json")) == parsed(generate("--json", input=lines)) == [
        {"prompt": "A\nB", "text": texts[0]},
        {**records[1], "text": texts[1]},
        {"messages": talk("a"), "text": texts[2]},
    ]  # fmt: skip
    assert "not used: id." in caplog.text
    for line, prompt in (('{"prompt": "A"}', "A"), ('{"name": "A"}', '{"name": "A"}')):
        (path := tmp_path / "a.txt").write_text(line)
        assert parsed(generate("--input", path, "--json"))[0]["prompt"] == prompt


def test_a_reply_in_the_file_is_written_anew_and_one_from_python_is_refused(model, generate):
    (found,) = parsed(generate("--json", input=json.dumps({"messages": talk("a", "b")})))
    assert found == {"messages": talk("a", "b"), "text": model.generate([talk("a")], **OPTIONS)[0]}
    with pytest.raises(fl.UserError, match="ends with the assistant's turn"):
        model.generate([talk("a", "b")])


def test_a_conversation_is_a_prompt(model):
    messages, greedy = talk("a", "b", "c"), dict(max_tokens=4, temperature=0)
    reply = model.chat(messages, **greedy)
    assert model.generate([messages], **greedy) == [reply] == ["".join(model.stream(messages, **greedy))]
    with pytest.raises(fl.UserError, match=r"\[messages\]"):
        model.generate(messages)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps([{"Prompt": "é, b"}, {"prompt": "c"}], indent=1)),
        ("a", json.dumps([{"prompt": "é, b"}, {"prompt": "c"}], indent=1)),
        ("a.csv", 'Prompt\n"é, b"\nc\n'),
        ("a.csv", "Questions\n\nid;prompt\n1;é, b\n2;c\n"),
        ("a.tsv", "prompt\tid\né, b\t1\nc\t2"),
    ],
)
def test_arrays_and_tables_hold_prompts_too(name, content, tmp_path):
    (path := tmp_path / name).write_text(content, encoding="utf-16")
    assert [each.value for each in read_prompts(str(path), None)] == ["é, b", "c"]


def test_lines_may_be_lists_of_messages_and_a_table_needs_its_header(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(talk('a'))}\n{json.dumps(talk('b'))}")
    assert [each.messages for each in read_prompts(str(path), None)] == [talk("a"), talk("b")]
    (path := tmp_path / "a.csv").write_text("id,text\n1,a\n")
    with pytest.raises(fl.UserError, match="no column headed prompt"):
        read_prompts(str(path), None)


@pytest.mark.parametrize(
    ("arguments", "second", "message"),
    [
        ((), "plain", "Line 2 of standard input is not valid JSON"),
        ((), '{"text": "a"}', "Line 2 .* has no prompt"),
        ((), '{"prompt": 3}', "Line 2 .* not a string"),
        ((), '{"messages": [{"role": "wizard", "content": "a"}]}', "Line 2 .* role 'wizard'"),
        (("--input", "-"), json.dumps({"messages": talk("a" * 300)}), "Line 2 .* the context holds 256"),
        (("--input", "-", "--prompt", "a"), "", "cannot go with --prompt"),
    ],
)
def test_bad_input_is_named(generate, arguments, second, message):
    with pytest.raises(fl.UserError, match=message):
        generate(*arguments, input='{"prompt": "a"}\n' + second)
