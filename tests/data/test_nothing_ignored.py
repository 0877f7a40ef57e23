"""A field, a message or a setting is used, reported as unused, or refused."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import flaxformer_lite as fl
from flaxformer_lite.storage import cache
from tests.data.inputs import assistant, draw, examples, halves, save, system, user, whole
from tests.data.test_conversations import CONVERSATIONS, PREFERENCES

RECORDS = [
    *(record for record, _ in (*CONVERSATIONS.values(), *PREFERENCES.values())),
    {"text": "A film."},
    {"text": "A film.", "label": "good"},
    {"review": "A film.", "sentiment": "good"},
    {"source": "Un film.", "target": "A film."},
    {"translation": {"fr": "Un film.", "en": "A film."}},
    {"prompt": "Hi", "completion": "Yo"},
    {"question": "Why?", "answer": "So."},
    {"instruction": "Count.", "output": "1"},
    {"messages": [system("Be brief."), user("Hi"), assistant("Yo", name="Bo")]},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo", "content": "Ho"}]},
    {"chosen": [user("Hi"), assistant("Yo")], "rejected": [user("Hi"), assistant("No")]},
]
NAMES = [
    "text",
    "text_pair",
    "label",
    "system",
    "system_prompt",
    "input",
    "context",
    "prompt",
    "question",
    "instruction",
    "response",
    "note",
]
EXTRAS = st.dictionaries(
    st.sampled_from(NAMES), st.sampled_from(["Hi", "More words."]), max_size=3
) | st.sampled_from(
    [
        {"history": [["a", "b"]]},
        {"tools": [{"name": "dim"}]},
        {"meta": {"url": "here"}},
        {"messages": [user("a"), assistant("b")]},
    ]
)
READERS = st.sampled_from(
    [{}, {}, {}, {"needs_labels": True}, {"fields": ("prompt",)}, {"fields": ("text", "label")}]
)


def texts_in(value, path=()):
    """The path to every string but the roles."""
    if isinstance(value, str):
        return [] if path[-1] in ("role", "from", "weight") else [path]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [found for key, item in items for found in texts_in(item, (*path, key))]


def changed(records, path):
    parent = records = json.loads(json.dumps(records))
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] += " and so on"
    return records


def read(records, reader):
    return whole(records, **reader).fingerprint


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(RECORDS), EXTRAS, EXTRAS, READERS)
def test_changing_any_text_changes_the_examples_or_a_warning_names_its_field(
    caplog, monkeypatch, record, extra, later, reader
):
    monkeypatch.setattr(cache, "_write", lambda *_: None)  # Waiting for the disk would take most of the time.
    records = [extra | record, later | extra | record]
    try:
        before = read(records, reader)
    except fl.UserError:
        return
    for path in texts_in(records[1], (1,)):
        caplog.clear()
        try:
            after = read(changed(records, path), reader)
        except fl.UserError:
            continue
        assert after != before or f"'{path[1]}" in caplog.text.partition("not used:")[2], path


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from([*NAMES, "completion", "output"]), min_size=2, max_size=4, unique=True),
    st.booleans(),
)
def test_a_tables_column_is_in_the_examples_or_else_is_named(tmp_path, caplog, names, labels):
    path = save(tmp_path / "a.csv", [{name: f"From <{name}>." for name in names}] * 2)
    caplog.clear()
    try:
        text = whole(path, needs_labels=labels, header=True)
    except fl.UserError:
        return
    content = "".join(filter(None, text.pieces()))
    unused = [name for name in names if f"<{name}>" not in content]
    assert (
        [name for name in names if repr(name) in caplog.text]
        == list(text.parts[0].file.unused_fields)
        == unused
    )


@pytest.mark.parametrize(
    ("name", "content", "options", "field"),
    [
        ("a.jsonl", '{"text": "a"}\n' * 500 + '{"text": "a", "title": "b"}', {}, "title"),
        ("a.jsonl", '{"Text": "a", "text": "b"}', {}, "text (given twice)"),
        ("a.csv", "a.,b.,\nc.,d.,\ne.,f.,,g.\n", {"columns": "1,2"}, "4"),
        ("a.csv", "prompt,answer\nWhy?,So.\nHow?,Thus.\n", {"fields": ("prompt",)}, "answer"),
    ],
    ids=range(4),
)
def test_an_unused_field_is_named_also_when_the_pass_is_remembered(
    name, content, options, field, tmp_path, caplog
):
    (path := tmp_path / name).write_text(content)
    for _ in range(2):
        caplog.clear()
        halves(path, overlap=True, **options)
        assert caplog.text.count(f"not used: {field!r}.") == 1


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("a.jsonl", {"header": False}),
        ("a.jsonl", {"delimiter": ";"}),
        ("a.txt", {"quoted": False}),
        ("a.txt", {"columns": "text"}),
        ("a.txt", {"tokenized": True}),
        ("a.parquet", {"encoding": "cp1251"}),
        ("a.csv", {"quote": "'", "quoted": False}),
        ("a.csv", {"header": False, "columns": "text,note"}),
        ("pictures", {"encoding": "cp1251"}),
    ],
)
def test_a_setting_without_effect_is_refused(name, setting, tmp_path):
    path = tmp_path / name
    draw(path, "cat", "dog") if name == "pictures" else save(
        path, [{"text": f"Some words {n}.", "note": "More words."} for n in range(3)]
    )
    with pytest.raises(fl.UserError, match=rf"data\.{next(iter(setting))}.* no effect"):
        halves(path, **setting)


def test_a_setting_needs_only_one_file_to_act_on(tmp_path, caplog):
    lines, table = (save(tmp_path / name, [{"text": name}] * 3) for name in ("a.jsonl", "a.csv"))
    assert halves(lines, table, header=True)[1].size == 15
    with pytest.raises(fl.UserError, match=r"data\.columns .* no effect"):
        halves(None, source=str(lines), target=str(lines), columns="1,2", overlap=True)
    examples(save(tmp_path / "b.jsonl", [{"fr": "a", "en": "b"}]), header=True)
    assert "data.header is for CSV and TSV files" in caplog.text
