"""From records to rows and runs, with templates that rewrite, drop or date what they are given."""

import datetime
import json
import types

import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.inference.model import _writer
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.tasks.chat import Chat
from flaxformer_lite.tasks.facts import RowShape
from flaxformer_lite.tasks.preference import Preference
from flaxformer_lite.tokenizing import chat
from flaxformer_lite.tokenizing.kinds import make_tokenizer
from tests.helpers import FAMILY_SHAPES, random_params, read_text
from tests.inference.test_talking import THINKING, dictate, talker
from tests.tokenizing.test_templates import TEMPLATES, TOOLS, call, talk, templated

DATED = "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATES["no tools"]


def rows_of(records, tokenizer, task=None, length=200, **shape):
    text = read_text(("a.jsonl", "\n".join(map(json.dumps, records))))
    return (task or Chat()).rows(text, RowShape(tokenizer, None, length, **shape))


def shown(rows, side=""):
    """Each sequence's targets, with capitals for those that count, and a bar for the end token."""
    batch, found = rows.take(np.arange(rows.count)), []
    for targets, weights, segments in zip(
        *(batch[side + name] for name in ("targets", "weights", "segments")), strict=True
    ):
        letters = np.array(["|" if token == 256 else chr(token).lower() for token in targets])
        letters = np.where(weights > 0, np.char.upper(letters), letters)
        found += ["".join(letters[segments == number]) for number in set(segments) - {0}]
    return sorted(found)


def test_a_late_system_prompt_comes_before_each_reply_and_a_long_talk_goes_whole():
    records = [{"messages": talk("a", "b", "c", last, system="s")} for last in ("d" * 200, "d")]
    rows = rows_of(records, templated("late system"))
    assert shown(rows) == [": (s) a a: B|", ": a a: b|q: (s) c a: D|"]
    assert (rows.left_out, rows.tokens, rows.bytes) == (1, 6, 2) and "is conversation 1," in rows.notes[0]
    assert rows_of(records, templated("late system"), length=300).tokens == 6 + 3 + 202


def test_so_it_does_for_preferences():
    records = [{"prompt": talk("a", "b", "c", system="s"), "chosen": "d", "rejected": "e"}]
    rows = rows_of(records, templated("late system"), Preference())
    assert shown(rows, "chosen_") + shown(rows, "rejected_") == [f": a a: b|q: (s) c a: {x}|" for x in "DE"]


def test_a_weight_of_0_is_heeded():
    messages = talk("a", "b", "c", "d")
    messages[1]["weight"] = 0
    rows = rows_of([{"messages": messages}], templated("no tools"))
    assert shown(rows) == ["ser:a|assistant:b|user:c|assistant:D|"] and rows.bytes == 1


def test_what_the_template_drops_is_refused_unless_it_is_allowed_and_then_said_every_time():
    records = [{"messages": talk("a", "b", system="s")}] * 2
    for _ in range(2):  # The second time, all comes from the cache.
        (note,) = rows_of(records, templated("no system"), Chat(allow_dropped=True)).notes
        assert "in 2 conversations" in note and "`content` of system" in note
        with pytest.raises(fl.UserError, match=r"`content` of system.*train.allow_dropped=true"):
            rows_of(records, templated("no system"))
    records = [{"messages": talk("a", "b")}, {"messages": [*talk("a"), call()], "tools": TOOLS}]
    with pytest.raises(fl.UserError, match=r"conversation 2: .*`tool_calls.function.name`"):
        rows_of(records, templated("no tools"))
    records = [{"prompt": talk("a"), "chosen": "b", "rejected": [call()]}]
    with pytest.raises(fl.UserError, match=r"comparison 1: .*`tool_calls.function.name`"):
        rows_of(records, templated("no tools"), Preference())
    prompts = [{"prompt": talk("a", system="s")}]
    with pytest.raises(fl.UserError, match=r"`content` of system.*train.allow_dropped=true"):
        fl.evaluate(talker("no system"), data=prompts, reward=lambda prompts: [0] * len(prompts))


THOUGHTS = [{"messages": talk(f"{n}?", "<think>T</think>A")} for n in range(4)]


def first_text(data, settings=None, template="switches thoughts", side="tokens", **options):
    found = fl.train(settings, init=talker(template), data=data, dry_run=True, progress=False, **options)
    return found["examples"][0][side]["text"].partition("assistant:")[2]


def test_reasoning_is_learnt_by_default_and_refused_where_it_is_switched_off():
    assert first_text(THOUGHTS) == "<think>⟦T</think>A</s>⟧"
    with pytest.raises(fl.UserError, match=r"set train.variables=enable_thinking=true"):
        first_text(THOUGHTS, {"train.variables": "enable_thinking=false"})
    fields = [{"messages": [*talk(f"{n}?"), talk("", "A")[1] | {"reasoning": "T"}]} for n in range(4)]
    with pytest.raises(fl.UserError, match=r"`reasoning` of assistant.*between <think>.*train.allow_dropped"):
        first_text(fields, template="plain")


def test_a_records_own_variables_hold_for_it_alone():
    records = [{"messages": talk("a", "b"), "chat_template_kwargs": {"enable_thinking": x}} for x in (1, 0)]
    rows = rows_of(records, templated("switches thoughts"))
    assert shown(rows) == [f"ser:a|assistant:<think>{rest}B|" for rest in ("</THINK>", "</think>")]


@pytest.mark.parametrize(
    "given",
    [
        {"train.variables": {"note": "é'", "enable_thinking": False}},
        {"train": {"variables": {"note": "é'", "enable_thinking": False}}},
        ["train.variables=note=é',enable_thinking=False"],
        ["train.variables.note=é'", "train.variables.enable_thinking=false"],
        ['train.variables={"note": "é\'", "enable_thinking": false}'],
    ],
)
def test_variables_are_given_in_any_form(given):
    assert make_request(None, given).settings == {"train.variables": ["enable_thinking=false", 'note="é\'"']}


def test_preferences_and_rewards_take_variables_and_one_without_effect_is_refused():
    note, asked = {"train.variables": {"note": "N"}}, [{"question": f"{n}?", "answer": 1} for n in range(4)]
    pairs = [{"prompt": f"{n}?", "chosen": "a", "rejected": "b"} for n in range(4)]
    assert first_text(pairs, note, THINKING, "chosen") == "N⟦a</s>⟧"
    assert first_text(asked, note, THINKING, reward="answer").startswith("N")
    with pytest.raises(fl.UserError, match=r"train.variables has no effect"):
        first_text(asked, note | {"train.chat": False}, THINKING, reward="answer")
    with pytest.raises(fl.UserError, match="never reads the variable 'note'"):
        first_text(pairs, note)


@pytest.mark.slow
def test_a_run_keeps_its_variables_for_chat_evaluate_and_exports(tmp_path, monkeypatch):
    settings = {"train.steps": 1, "train.batch_size": 1, "parallel.strategy": "single"}
    fl.train(settings, init=talker("switches thoughts"), data=THOUGHTS, out=tmp_path, progress=False)
    tuned = fl.train(out=tmp_path, data=THOUGHTS, overrides={"train.steps": 2}, progress=False)
    with pytest.raises(fl.UserError, match=r"different run: train.variables"):
        fl.train(out=tmp_path, data=THOUGHTS, overrides=["train.variables=enable_thinking=false"])
    assert fl.evaluate(tmp_path, data=THOUGHTS)["tokens"] == 4 * len("T</think>A|")
    prompts = dictate(monkeypatch, [256])
    tuned.chat(talk("a"))
    tuned.chat(talk("a"), variables={"enable_thinking": False})
    assert [bytes(ids[7:]) for ids in prompts] == [b"assistant:<think>", b"assistant:<think></think>"]


@pytest.fixture
def base(tmp_path):
    """A model whose dated template ends turns with <pad>, which it does not know as an end."""
    config = FAMILY_SHAPES["llama"]
    fl.export(fl.Model(random_params(config), config, templated(DATED)), out=tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text(DATED.replace("</s>", "<pad>"))
    return tmp_path / "base"


def set_year(monkeypatch, year):
    class Clock(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(year, 2, 3)

    monkeypatch.setattr(chat, "datetime", types.SimpleNamespace(datetime=Clock))


def test_lora_alone_is_refused_where_the_end_of_a_turn_is_new_to_the_model(base):
    options = dict(init=base, data=THOUGHTS, dry_run=True, progress=False)
    with pytest.raises(fl.UserError, match=r"ends a turn with <pad>.*train.only=embedding"):
        fl.train({"lora.rank": 1}, **options)
    fl.train({"lora.rank": 1, "train.only": "embedding,output"}, **options)


def test_a_tokenizer_keeps_its_date_and_learns_where_turns_end(base, monkeypatch):
    tokenizer = (start := fl.load(base)).tokenizer
    assert tokenizer.end_ids == (256,) and _writer(start, True).is_end[257]
    for year in (2001, 2002):  # A run begins, and resumes.
        set_year(monkeypatch, year)
        tokenizer = make_tokenizer(tokenizer.kind, Chat().prepare_tokenizer(tokenizer, None, ()).files)
    assert tokenizer.end_ids == (256, 257)
    tokens, targets, weights = rows_of([{"messages": talk("a", "b")}], tokenizer).store.read(0).values()
    assert tokenizer.decode(tokens) == "2001-02-03user:aassistant:b" and targets[weights > 0].tolist() == [
        98,
        257,
    ]
    assert tokenizer.decode(chat.render(tokenizer, talk("a"))).startswith("2002")
