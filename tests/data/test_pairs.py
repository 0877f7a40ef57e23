import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flaxformer_lite as fl
from flaxformer_lite.tasks.completion import Completion
from tests.data.inputs import halves, whole
from tests.helpers import foreign_tokenizer, read_text

PAIRS = [
    ("Un chien, un chat.", "A dog, a cat."),
    ('Il dit "oui".', 'He says "yes".'),
    ("Très bien; merci", "Fine; thanks"),
]


def written(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def read(text, name="a.csv", **settings):
    return list(read_text((name, text), **settings))


TABLES = {
    "no header": written(PAIRS),
    "header in capitals": written([(" SOURCE", "Target "), *PAIRS]),
    "languages": written([("fr", "en"), *PAIRS], quoting=csv.QUOTE_ALL),
    "semicolons": written([("source", "target"), *PAIRS], delimiter=";"),
    "declared delimiter": "sep=;\n" + written(PAIRS, delimiter=";"),
    "spreadsheet tabs": written(PAIRS, delimiter="\t"),
    "plain tabs": "".join(f"{a}\t{b}\n" for a, b in PAIRS),
    "title and empty rows": written(
        [("My phrases", ""), (), ("source", "target"), PAIRS[0], ("", ""), *PAIRS[1:], ()]
    ),
    "extra and swapped columns": written(
        [("id", "target", "note", "source"), *((1, b, "ok", a) for a, b in PAIRS)]
    ),
    "numbered rows": written([(n, a, b, "") for n, (a, b) in enumerate(PAIRS)]),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_as_people_save_it(form):
    assert read(TABLES[form]) == PAIRS


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_stray_quotes_swallow_no_rows(delimiter):
    rows = [
        ('"Un début', "A start"),
        ("Au milieu", "In the middle"),
        ('"Oui" dit-il', 'A 5" nail'),
        ("La fin", "The end"),
    ]
    assert read("".join(delimiter.join(row) + "\n" for row in rows)) == rows


def test_a_quote_that_opens_in_one_row_and_closes_in_a_later_one_swallows_no_rows():
    rows = [('"Un début', '"A start'), ("Au milieu", "In the middle"), ('La fin"', 'The end"')]
    assert read("".join("\t".join(row) + "\n" for row in rows)) == rows
    rows = [("Un début", '"A start'), ("Au milieu", "In the middle"), ("La fin", 'The end"')]
    # A CSV writer could have made this one, as a single row, so only the user can tell.
    text = "".join("\t".join(row) + "\n" for row in rows)
    with pytest.raises(fl.UserError, match=r"lines 1 to 3.*data\.quoted=false"):
        read(text, "a.tsv")
    assert read(text, "a.tsv", quoted=False) == rows and len(read(text, "a.tsv", quoted=True)) == 1


cell = st.text('ab ,;"é\n', min_size=1, max_size=8).map(lambda text: f"x{text}y z")


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_reads_back(rows, delimiter):
    assert read(written([("source", "target"), *rows], delimiter=delimiter), quoted=True) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (written([(*pair, "a note") for pair in PAIRS]), "3 columns.*--columns"),
        (written([("before", "after"), *PAIRS]), "header or a pair.*data.header"),
        ("source,target\na,b\nyes, sir,oui\n", "Line 3 .* 3 columns"),
        (written([("Source Text", "Target Text"), *PAIRS]), "header or a pair.*data.header"),
        ("one column\nonly\n", "only one column"),
    ],
)
def test_an_ambiguous_table_names_what_settles_it(text, message):
    with pytest.raises(fl.UserError, match=message):
        read(text)


def test_columns_are_chosen_by_name_or_number():
    assert read(written([("Before", "After"), *PAIRS]), columns=["after", "before"]) == [
        (b, a) for a, b in PAIRS
    ]
    assert read(written([("a note", *pair) for pair in PAIRS]), columns=["2", 3]) == PAIRS
    nested = "\n".join(json.dumps({"translation": {"en": b, "fr": a}}) for a, b in PAIRS)
    assert read(nested, "a.jsonl", columns=["translation.fr", "translation.en"]) == PAIRS


def test_prompts_and_completions_keep_their_spaces():
    assert read('{"completion": " b", "prompt": "a:"}', "a.jsonl") == [("a:", " b")]
    assert read("Completion,Prompt\n b,a:") == [("a:", " b")]


def test_a_completion_gains_no_space_from_its_tokenizer():
    tokenizer, pairs = foreign_tokenizer(), read_text(("a.csv", "prompt,completion\nA dog sees,."))
    assert tokenizer.decode(Completion().example(*pairs, tokenizer)["targets"]) == "A dog sees."


def test_numbered_columns_do_not_hide_a_stray_comma():
    with pytest.raises(fl.UserError, match=r"Line 4 .* 3 columns"):
        read(written(PAIRS) + "Yes, sir.,Oui.", columns=[1, 2])


def test_validation_pairs_in_the_training_folder_are_not_trained_on(tmp_path):
    (tmp_path / "a.csv").write_text(written(PAIRS[:2]), encoding="utf-8")
    (tmp_path / "b.csv").write_text(written(PAIRS[2:] * 2, delimiter="\t"), encoding="utf-8")
    train, valid = halves(tmp_path, tmp_path / "b.csv")
    assert (list(train), list(valid)) == (PAIRS[:2], PAIRS[2:] * 2)


def test_parallel_files(tmp_path, caplog):
    files = {"source": str(tmp_path / "a"), "target": str(tmp_path / "b")}
    (tmp_path / "a").write_bytes("a\u2028a\n\nb\x0c\tb\nc\n\n\n".encode())
    (tmp_path / "b").write_bytes(b"1\r\n2\r\n3\r\n4")
    assert list(whole(None, **files)) == [("a\u2028a", "1"), ("b\x0c\tb", "3"), ("c", "4")]
    assert "left out 1 with an empty side (the first is line 2)" in caplog.text
    (tmp_path / "b").write_bytes(b"1\n2\n")
    with pytest.raises(fl.UserError, match=r"has 4 lines and .* has 2"):
        whole(None, **files)


@pytest.mark.parametrize(("count", "held"), [(2, 1), (95, 9), (12_000, 1000)])
def test_holding_out(count, held):
    train, valid = map(set, halves([dict(source=str(n), target=str(n)) for n in range(count)]))
    assert (len(valid), len(train | valid), train & valid) == (held, count, set())
