"""Prompts and replies against transformers' `apply_chat_template`, with a real vocabulary."""

import pytest
import transformers as hf

import flaxformer_lite as fl
from flaxformer_lite.inference.loading import open_model
from tests.tasks.test_chat_templates import base, rows_of, set_year  # noqa: F401
from tests.tokenizing.test_templates import TEMPLATES, TOOLS, call, exchanges, learnt, talk, templated
from tests.verify.peers import SMOL


@pytest.fixture(scope="module")
def tokenizers():
    return open_model(SMOL).read_tokenizer(), hf.AutoTokenizer.from_pretrained(SMOL)


@pytest.mark.parametrize("name", [None, "late system", "forgets thoughts", "numbers turns"])
def test_each_reply_follows_the_prompt_that_transformers_gives_it(tokenizers, name):
    (ours, theirs), messages = tokenizers, exchanges(7, "<think>T</think>A{}")
    source = name and TEMPLATES[name].replace("</s>", "<|im_end|>")
    found = learnt(templated(source, ours) if source else ours, messages)
    for place, (prompt, reply) in zip(range(2, 15, 2), found, strict=True):
        expected = theirs.apply_chat_template(
            messages[:place], chat_template=source, add_generation_prompt=True
        )
        assert prompt == expected["input_ids"]
        assert theirs.decode(reply).strip() == messages[place]["content"] + "<|im_end|>"


def test_a_call_is_written_as_transformers_writes_its_object_or_is_refused(tokenizers):
    (ours, theirs), source = tokenizers, TEMPLATES["calls"].replace("</s>", "<|im_end|>")
    [(prompt, reply)] = learnt(templated(source, ours), [*talk("Dim it."), call('{"lamp": 0}')])
    expected = theirs.apply_chat_template(
        [*talk("Dim it."), call({"lamp": 0})], chat_template=source, tokenize=False
    )
    assert theirs.decode(prompt + reply) == expected
    with pytest.raises(fl.UserError, match=r"tool_calls.function.name"):
        rows_of([{"messages": [*talk("Dim it."), call()], "tools": TOOLS}], ours)


def test_a_resumed_run_keeps_its_date_and_its_export_stops_where_turns_end(base, tmp_path, monkeypatch):  # noqa: F811
    records = [{"messages": talk(question, "b")} for question in "ac"]
    for steps in (1, 2):
        set_year(monkeypatch, 2000 + steps)
        settings = {
            "train.steps": steps,
            "train.batch_size": 1,
            "parallel.strategy": "single",
        }
        tuned = fl.train(settings, init=base, data=records, out=tmp_path / "run", progress=False)
    ids = rows_of(records, tuned.tokenizer).store.read(0)["tokens"]
    assert tuned.tokenizer.decode(ids).startswith("2001-02-03")
    fl.export(tuned, out=tmp_path / "out")
    assert hf.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [256, 257]
