import codecs
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flaxformer_lite as fl
from flaxformer_lite.data import dataset, files
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.survey.planning import unused_files
from tests.data.inputs import halves, opened, whole
from tests.helpers import read_text

CLEAN = "Café “au lait” – 3 €\n\n  indented\tline\nlast\n"
SAVED = {
    "utf-8 mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "lone cr": CLEAN.replace("\n", "\r").encode(),
    "no final newline": CLEAN.rstrip().encode(),
    "trailing blank lines": (CLEAN + "\n \n\n").encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


def read(content, name="a.txt", **options):
    return documents(read_text((name, content), **options))


def documents(text):
    return "".join("|" if piece is None else piece for piece in text.pieces())


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(form):
    assert read(SAVED[form]) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"%PDF-1.7\n", "PDF"),
        (b"PK\x03\x04....word/document.xml", "Word"),
        (b"\xd0\xcf\x11\xe0\xa1", "Word"),
        (bytes(range(256)), "binary"),
        pytest.param("é\né\n".encode() + b"a" * 2**18 + b"caf\xe9", "Line 3 .*data.encoding", id="damaged"),
        (gzip.compress(b"some text" * 99, mtime=0)[:-9], "incomplete gzip"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(fl.UserError, match=message):
        read(content)


def test_a_named_encoding_settles_it():
    assert read("Привет\n".encode("cp1251"), encoding="cp1251") == "Привет\n"
    with pytest.raises(fl.UserError, match="no encoding"):
        read(b"a", encoding="klingon")


line = st.text("ab é日\t\x0c\x85\u2028", min_size=1, max_size=6)


@given(
    st.lists(line, min_size=2, max_size=9),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-16"]),
    st.integers(9, 20),
)
def test_only_line_endings_end_lines_wherever_chunks_fall(lines, ending, encoding, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "CHUNK", chunk)
        assert list(TextFile((ending.join(lines) + ending).encode(encoding)).lines()) == lines


def test_a_return_inside_a_line_of_a_newline_file_stays():
    assert list(TextFile(b"a\rb\nc\n").lines()) == ["a\rb", "c"]


@given(st.lists(st.text("ab é日\n", min_size=1), min_size=1, max_size=4), st.integers(4, 9))
def test_the_split_loses_and_repeats_nothing(texts, piece):
    records = [{"text": text} for text in [*texts, "The end of it all."]]
    texts = [record["text"] for record in records]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset, "PIECE", piece)
        train, valid = map(documents, halves(records, overlap=True))
        assert documents(whole(records)) == "|".join(texts)
    assert "|".join(texts) in (train + valid, f"{train}|{valid}")
    assert abs(len(valid.replace("|", "").encode()) - len("".join(texts).encode()) / 10) <= 3


def test_validation_is_the_last_tenth_up_to_a_cap():
    assert [halves([{"text": "a" * size}])[1].size for size in (1_115_394, 9_000_000)] == [111_540, 500_000]


def test_a_folder_gives_its_text_files_in_order(tmp_path):
    saved = {
        "b.TXT": b"b",
        "a/c.JSONL.GZ": gzip.compress(b'\n{"Text": "c"}\n\n'),
        ".hidden": b"x",
        ".git/x": b"x",
        "p.png": b"\x89PNG",
        "run/config.json": b"{}",
        "run/.lock": b"",
    }
    for name, content in saved.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert documents(whole(tmp_path)) == "b\n|c"
    data = opened(tmp_path, overlap=True)
    assert str(tmp_path / "p.png") in unused_files(data.plan.sources[0], data.locations)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("{oops", "not valid JSON"),
        ("[1]", "not an object"),
        ('{"body": "x"}', "has body.*--columns"),
        ('{"text": 3}', "not a string"),
        ('{"text": "\\ud800"}', "surrogate"),
        ('{"a":' * 5000, "nested"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_json_line_is_given_by_number(bad, message):
    with pytest.raises(
        fl.UserError,
        match=f"Line 3 .*({message}|not valid JSON)" if message == "nested" else f"Line 3 .*{message}",
    ):
        read(f'{{"text": "a"}}\n\n{bad}\n'.encode(), "a.jsonl")


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE", 10)
    with pytest.raises(fl.UserError, match=r"Line 2 .* longer"):
        list(TextFile(b"a\n" + b"b" * 99).lines())


def test_one_column_of_a_table_is_running_text():
    table = TextFile(b'id,Story\n1,"Once, a cat."\n2,The end.\n', name="a.csv")
    assert list(read_text(table, columns="story").pieces()) == ["Once, a cat.", None, "The end."]
    with pytest.raises(fl.UserError, match="no header with text"):
        list(read_text(table, columns="text").pieces())
    alone = TextFile(b'text\nIt rains; we stay\n"Yes, ""we"" do"', name="a.csv")
    assert list(read_text(alone).pieces()) == ["It rains; we stay", None, 'Yes, "we" do']


def test_a_named_encoding_lets_no_binary_file_in_and_must_say_its_byte_order(tmp_path):
    (tmp_path / "a.txt").write_text("да", encoding="cp1251")
    (tmp_path / "b.bin").write_bytes(b"a\0\0\1")
    assert documents(whole(tmp_path, encoding="cp1251")) == "да\n"
    with pytest.raises(fl.UserError, match="utf-16-le"):
        list(TextFile("да".encode("utf-16-le"), "utf-16").lines())
