"""Tables as people write them, the other formats, and what is said about each."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flaxformer_lite as fl
from flaxformer_lite.data import files, readers
from flaxformer_lite.data.files import TextFile, zstd
from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey.tables import lay_out
from flaxformer_lite.data.tokens import text_store
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.data.inputs import halves, whole
from tests.helpers import TINY, TINY_TRANSLATOR, assert_identical, number_pairs, read_text, story

PAIRS = [
    ("Le chat dort.", "The cat sleeps."),
    ("Il pleut ici.", "It rains here."),
    ("Tu lis bien.", "You read well."),
]
WORDS = [
    ("ich", "I"),
    ("du", "you"),
    ("es", "it"),
    ("Frage", "question"),
    ("question", "answer"),
    ("Haus", "house"),
]


def lines(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def pairs_in(text, name="a.csv", **options):
    return list(read_text((name, text), **options))


def documents(text):
    return "".join("|" if piece is None else piece for piece in text.pieces())


def cells_in(content, name, **options):
    file = TextFile(content.encode(), name=name)
    try:
        table, _ = lay_out(file, Data(**options))
    except fl.UserError as error:  # A cell's lines may look like rows.
        assert "data.quoted=true" in str(error)
        table, _ = lay_out(file, Data(**options, quoted=True))
    plan = DataFile(key="", name=name, table=table)
    return [tuple(record.fields.values()) for record in readers.FORMATS["table"].read(file, plan)]


cell = st.text("ab é,;|\t\"'\\\n ", max_size=8)
rows = st.lists(st.tuples(cell, cell).filter(lambda row: "".join(row).strip(" \t")), min_size=1, max_size=6)


@settings(max_examples=400)
@given(
    rows,
    st.sampled_from(csv.list_dialects()),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_whatever_csv_writer_writes_reads_back_exactly(rows, dialect, delimiter, quoting):
    csv.writer(text := io.StringIO(), dialect, delimiter=delimiter, quoting=quoting).writerows(
        [("source", "target"), *rows]
    )
    assert cells_in(text.getvalue(), "a.csv") == rows
    assert delimiter != "\t" or cells_in(text.getvalue(), "a.tsv") == rows


@given(
    rows,
    st.sampled_from(": ,\t"),
    st.sampled_from("\"'"),
    st.sampled_from(["doubled", "escaped", "unquoted"]),
)
def test_an_unusual_dialect_reads_back_once_it_is_named(rows, delimiter, quote, style):
    theirs = dict(doubled={}, escaped=dict(doublequote=False), unquoted=dict(quoting=csv.QUOTE_NONE))[style]
    escape = None if style == "doubled" else "\\"
    csv.writer(
        text := io.StringIO(), delimiter=delimiter, quotechar=quote, escapechar=escape, **theirs
    ).writerows(rows)
    ours = dict(
        delimiter=delimiter,
        quote=quote,
        escape=escape,
        quoted=style != "unquoted",
        header=False,
        columns="1,2",
    )
    if len([text for text in rows[0] if text.strip(" \t")]) == 2:  # A lone cell at the top is a title.
        assert cells_in(text.getvalue(), "a.csv", **ours) == rows


def test_cells_with_tabs_and_many_lines_stay_whole():
    letter = "Dear Ann\n\tThe roses are out.\n" + "and more,\n" * 50_000 + "Yours, Bo"
    table = ("a.csv", f'id,text\n1,"{letter}"\n2,A second letter.\n')
    assert (
        documents(read_text(table, columns="text"))
        == documents(read_text(table))
        == f"{letter}|A second letter."
    )
    code = [
        ("Write add.", "def add(a, b):\n\treturn a + b"),
        ("Write one.", "def one():\n\treturn 1"),
        ("Say hi.", "hi"),
    ]
    csv.writer(text := io.StringIO()).writerows([("prompt", "completion"), *code])
    assert pairs_in(text.getvalue()) == code


def test_no_row_of_data_is_taken_for_a_header_or_a_title():
    assert (
        pairs_in(lines(WORDS, "\t"), "a.tsv") == pairs_in(lines(WORDS, "\t"), "a.tsv", columns="1,2") == WORDS
    )
    assert pairs_in(lines([("fr", "en", *pair) for pair in PAIRS]), columns="3,4") == PAIRS


@pytest.mark.parametrize(
    ("top", "body", "below"),
    [
        ([("Original sentence", "Simplified sentence")], PAIRS, PAIRS),
        ([("es", "it")], WORDS[:2], WORDS[:2]),
        ([("Exported on", "1 May"), ("source", "target")], PAIRS, PAIRS),
    ],
)
def test_a_row_that_may_be_a_header_is_settled_by_a_setting(top, body, below):
    with pytest.raises(fl.UserError, match=r"may be a header.*data\.header"):
        pairs_in(lines(top + body))
    assert pairs_in(lines(top + body), header=True) == below
    assert pairs_in(lines(top + body), header=False) == top + body


def test_a_delimiter_in_doubt_is_settled_by_a_setting():
    with pytest.raises(fl.UserError, match=r"data\.delimiter"):
        pairs_in("a;b,c.\nd;e,f.\n")
    assert pairs_in("a;b,c.\nd;e,f.\n", delimiter=";") == [("a", "b,c."), ("d", "e,f.")]


def test_what_is_skipped_is_counted_also_when_the_survey_is_remembered(caplog):
    table = lines([("My phrases",), ("source", "target"), PAIRS[0], ("source", "target"), *PAIRS[1:]])
    for _ in range(2):
        caplog.clear()
        assert pairs_in(table) == PAIRS
        assert (
            caplog.text.count("skipped 1 row(s) above line 2")
            == caplog.text.count("1 more row(s) that repeat")
            == 1
        )


def test_files_are_read_in_one_direction(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(dict(fr=PAIRS[0][0], en=PAIRS[0][1])))
    (tmp_path / "b.jsonl").write_text(json.dumps(dict(en=PAIRS[1][1], fr=PAIRS[1][0])))
    (tmp_path / "c.csv").write_text(lines([("English", "French"), PAIRS[2][::-1]]))
    assert list(whole(tmp_path)) == PAIRS
    _, valid = halves(tmp_path / "a.jsonl", tmp_path / "c.csv")
    assert list(valid) == PAIRS[2:]


def test_columns_in_a_text_file_are_a_question():
    cards = lines([(*pair, "Card 1, free to share") for pair in PAIRS], "\t")
    with pytest.raises(fl.UserError, match="--columns 1,2"):
        read_text(("a.txt", cards))
    assert documents(read_text(("a.txt", cards), verbatim=True)) == cards
    assert pairs_in(cards, "a.txt", columns="1,2") == PAIRS


ALPACA = [
    {"instruction": "Put this into French.", "input": "The cat sleeps.", "output": "Le chat dort."},
    {"instruction": "Name a colour.", "input": "", "output": "Green."},
]


def as_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), buffer := io.BytesIO(), row_group_size=1)
    return buffer.getvalue()


JSON_LINES = "\n".join(map(json.dumps, ALPACA)).encode()
SAVED = {
    "a.jsonl": JSON_LINES,
    "a.json": json.dumps(ALPACA, indent=2).encode(),
    "a.JSON.gz": gzip.compress(json.dumps(ALPACA).encode("utf-16")),
    "a.jsonl.bz2": bz2.compress(JSON_LINES),
    "a.jsonl.xz": lzma.compress(JSON_LINES),
    "a.jsonl.zst": zstd.compress(JSON_LINES[:9]) + zstd.compress(JSON_LINES[9:]),
    "a.parquet": as_parquet(ALPACA),
    "a.csv": lines([ALPACA[0], *(record.values() for record in ALPACA)]).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_instruction_as_part_of_the_prompt(name, monkeypatch):
    monkeypatch.setattr(files, "CHUNK", 16 if name == "a.json" else 2**18)
    expected = [("Put this into French.\n\nThe cat sleeps.", "Le chat dort."), ("Name a colour.", "Green.")]
    assert pairs_in(SAVED[name], name) == expected
    if name != "a.csv":
        with pytest.raises(fl.UserError, match=r"incomplete|not valid JSON"):
            pairs_in(SAVED[name][:-5], name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "Line 3 .* lacks a comma"),
        ('[{"text": "a"},\n\n{"text": oops}]', "Line 3 .* not valid JSON"),
        ('[{"text": "a"}] and more', "not valid JSON"),
        ("[\n1]", "Line 2 .* not an object"),
        ("[]", "is empty"),
        ('{"text": "a", "n": ' + "9" * 5000 + "}", "Line 1 .* digits"),
    ],
    ids=range(6),
)
def test_bad_json_is_named_by_its_line(content, message):
    with pytest.raises(fl.UserError, match=message):
        read_text(("a.json", content))


def test_a_downloaded_data_set_gives_its_training_shards(tmp_path, caplog):
    (tmp_path / "data").mkdir()
    for name in ("train-00001-of-00002", "train-00000-of-00002", "test-00000-of-00001"):
        (tmp_path / f"data/{name}.parquet").write_bytes(as_parquet([{"id": 1, "text": name[:11]}]))
    for name in ("README.md", "dataset_infos.json", ".gitattributes"):
        (tmp_path / name).write_text("{}")
    assert documents(whole(tmp_path)) == "train-00000|train-00001"
    assert all(name in caplog.text for name in ("README.md", "dataset_infos.json", "training split"))


def test_backups_are_passed_over_and_links_are_followed_once(tmp_path, caplog):
    for name in ("texts/a.txt", "texts/a.txt~", "texts/#a.txt#", "texts/a.txt.bak", "elsewhere/b.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name[-5:])
    (tmp_path / "texts/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "texts")
    assert documents(whole(tmp_path / "texts")) == "a.txt\n|b.txt\n"
    assert "Skipped 3" in caplog.text


@given(
    st.text("abc \n,é日ő€ÎÜ😀§", min_size=1),
    st.integers(9, 40),
    st.sampled_from(["utf-8", "utf-16", "utf-32"]),
)
def test_unicode_is_never_taken_for_anything_else(text, chunk, encoding):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "CHUNK", chunk)
        assert "".join(TextFile(text.encode(encoding)).chunks()) == text


def test_an_accent_at_the_end_of_a_long_windows_file_is_found():
    text = "plain words " * 50_000 + "in the old café\n"
    assert "".join(TextFile(text.encode("cp1252")).chunks()) == text


def test_a_file_saved_while_it_is_tokenized_is_not_cached(tmp_path):
    (path := tmp_path / "a.txt").write_text("old text\n")
    text = read_text(TextFile(path))
    assert text.fingerprint
    path.write_text("new text\n")
    with pytest.raises(fl.UserError, match="changed while it was being read"):
        text_store(text, ByteTokenizer())
    path.write_text("old text\n")
    assert bytes(text_store(read_text(TextFile(path)), ByteTokenizer()).tolist()) == b"old text\n"


def test_resuming_reads_each_file_once_and_parses_nothing(pairs, translator_run, monkeypatch):
    hashed, digest = [], files.hashlib.file_digest
    monkeypatch.setattr(
        files.hashlib, "file_digest", lambda file, name: hashed.append(file.name) or digest(file, name)
    )
    monkeypatch.setattr(TextFile, "chunks", lambda _: pytest.fail("A file was parsed."))
    fl.train(**pairs, out=translator_run, overrides=TINY_TRANSLATOR, progress=False)
    assert [hashed.count(str(path)) for path in pairs.values()] == [1, 1]


@pytest.mark.slow
def test_records_from_python_train_as_their_file_does(model, translator, pairs, tmp_path):
    options = dict(out=tmp_path / "run", overrides=TINY, progress=False)
    assert_identical(fl.train(data=[{"text": story()}], **options).params, model.params)
    with pytest.raises(fl.UserError, match="came from Python"):
        fl.train(**options)
    records = ({"source": a, "target": b} for a, b in number_pairs(count=9))
    assert fl.evaluate(translator, data=records)["bleu"] > 80
    with pytest.raises(fl.UserError, match="Record 2 of data= has no field 'text'"):
        fl.evaluate(model, data=[{"text": "a"}, {"txt": "b"}])


def test_an_instruction_that_only_later_records_have_is_not_dropped():
    records = '{"input": "a", "output": "b"}\n{"instruction": "Count.", "input": "a", "output": "1"}\n'
    with pytest.raises(fl.UserError, match=r"Line 2 of a\.jsonl has an instruction"):
        list(read_text(("a.jsonl", records)))


def test_a_table_copied_with_its_markdown_fence():
    assert list(read_text(("a.csv", "```csv\nsource,target\nUn.,One.\n```\n"))) == [("Un.", "One.")]
