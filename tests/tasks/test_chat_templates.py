"""From records to rows and runs, with templates that rewrite, drop or date what they are given."""

import datetime
import json
import types

import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.inference.model import _writer
from flaxformer_lite.tasks.chat import Chat
from flaxformer_lite.tasks.facts import RowShape
from flaxformer_lite.tasks.preference import Preference
from flaxformer_lite.tokenizing import chat
from flaxformer_lite.tokenizing.kinds import make_tokenizer
from tests.helpers import FAMILY_SHAPES, random_params, read_text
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


def test_what_the_template_drops_is_said_every_time_and_a_lost_call_is_refused():
    for _ in range(2):  # The second time, all comes from the cache.
        (note,) = rows_of([{"messages": talk("a", "b", system="s")}] * 2, templated("no system")).notes
        assert "in 2 conversations" in note and "`content` of system" in note
    records = [{"messages": talk("a", "b")}, {"messages": [*talk("a"), call()], "tools": TOOLS}]
    with pytest.raises(fl.UserError, match=r"conversation 2: .* cannot write the tool_calls"):
        rows_of(records, templated("no tools"))
    records = [{"prompt": talk("a"), "chosen": "b", "rejected": [call()]}]
    with pytest.raises(fl.UserError, match=r"comparison 1: .* cannot write the tool_calls"):
        rows_of(records, templated("no tools"), Preference())


@pytest.fixture
def base(tmp_path):
    """A model whose dated template ends turns with <pad>, which it does not know as an end."""
    config = FAMILY_SHAPES["llama"]
    tokenizer = templated(DATED.replace("</s>", "<pad>"))
    fl.export(fl.Model(random_params(config), config, tokenizer), out=tmp_path / "base")
    return tmp_path / "base"


def set_year(monkeypatch, year):
    class Clock(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(year, 2, 3)

    monkeypatch.setattr(chat, "datetime", types.SimpleNamespace(datetime=Clock))


def test_a_tokenizer_keeps_its_date_and_learns_where_turns_end(base, monkeypatch, caplog):
    tokenizer = (start := fl.load(base)).tokenizer
    assert tokenizer.end_ids == (256,) and _writer(start, True).is_end[257]
    for year in (2001, 2002):  # A run begins, and resumes.
        set_year(monkeypatch, year)
        tokenizer = make_tokenizer(tokenizer.kind, Chat().prepare_tokenizer(tokenizer, None).files)
    assert caplog.text.count("ends a turn with <pad>") == 1 and tokenizer.end_ids == (256, 257)
    tokens, targets, weights = rows_of([{"messages": talk("a", "b")}], tokenizer).store.read(0).values()
    assert tokenizer.decode(tokens) == "2001-02-03user:aassistant:b" and targets[weights > 0].tolist() == [
        98,
        257,
    ]
    assert tokenizer.decode(chat.render(tokenizer, talk("a"))).startswith("2002")
