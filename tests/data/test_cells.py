"""Cells and labels that could be read in a wrong way are read in the right one, or refused."""

import json

import pytest

import flaxformer_lite as fl
from flaxformer_lite.data import kinds
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.run_data import read_dataset
from tests.data.inputs import examples, halves, save, text_of, whole


def table(path, labels, delimiter=","):
    rows = [f"Remark {n} about the pier{delimiter}{label}\n" for n, label in enumerate(labels * 6)]
    path.write_text(f"text{delimiter}label\n" + "".join(rows), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("labels", "delimiter", "settings", "counts"),
    [
        (["positive", "Positive", "positive", "negative"], ",", {}, {"positive": 18, "negative": 6}),
        (["very good", "very_good", "very good", "Bad.", "Bad."], ",", {}, {"very good": 18, "Bad.": 12}),
        (["A", "a"], ",", {}, {"A": 6, "a": 6}),
        (["US", "us"], ",", {"labels": "US=US"}, {"US": 6, "us": 6}),
        (["0.5", "NA", "#N/A", "1.5"], ",", {}, {"0.5": 6, "1.5": 6}),
        (["0,5", "1", "2,25"], ";", {}, {"0.5": 6, "1": 6, "2.25": 6}),
        (["-1", "1"], ",", {}, {"-1": 6, "1": 6}),
        (["-1", "0", "1"], ",", {"labels": "-1="}, {"0": 6, "1": 6}),
        (["-1", "0", "1"], ",", {"labels": "-1=-1"}, {"-1": 6, "0": 6, "1": 6}),
    ],
)
def test_labels_are_read_as_they_are_meant(labels, delimiter, settings, counts, tmp_path):
    assert whole(table(tmp_path / "a.csv", labels, delimiter), **settings).label_counts == counts


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["-1", "0", "1"], "data.labels=-1="),
        (["EU", "NA", "Asia"], "data.labels=NA=NA"),
        (["2", "7", '"2,7"'], "'2,7', which is a list"),
        (["joy", "fear", "joy|fear"], "which is a list"),
    ],
)
def test_a_label_in_doubt_is_refused(labels, message, tmp_path):
    with pytest.raises(fl.UserError, match=message):
        whole(table(tmp_path / "a.csv", labels))


def test_too_many_labels_are_refused_with_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("flaxformer_lite.tasks.classification.MAX_LABELS", 4)
    monkeypatch.setattr("flaxformer_lite.recipes.completing.run_tokenizer", None)
    with pytest.raises(fl.UserError, match="A classifier has at most 4"):
        fl.train(data=table(tmp_path / "a.csv", list("abcde")), dry_run=True)


def test_a_header_over_numbered_columns_is_no_label(tmp_path):
    rows = [
        f'{n % 2}\t{500 + n}\t{900 + n}\t"It left at {n}," he said.\tIt went at {n}.\n' for n in range(30)
    ]
    (path := tmp_path / "a.tsv").write_text("Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n" + "".join(rows))
    found = examples(path, columns="4,5,1")
    assert found == [((f'"It left at {n}," he said.', f"It went at {n}."), str(n % 2)) for n in range(30)]


@pytest.mark.parametrize("second", ['Row 60 is 6" tall,0', 'Row 60 said hello",0', '"Row 60 goes on,0'])
def test_two_stray_quotes_swallow_no_rows(second, tmp_path):
    rows = [f"Row {n} is here,{n % 2}" for n in range(100)]
    rows[10], rows[60] = '"Row 10 is here,0', second
    (path := tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    try:
        assert whole(path).count == 100
    except fl.UserError as error:
        assert "data.quoted=false" in str(error) and whole(path, quoted=False).count == 100


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        (
            "cp1250",
            "Wczoraj poszłam do sklepu, żeby kupić chleb i masło. Później spotkałam się z nią.\n",
        ),
        ("cp1254", "Bugün hava çok güzel, dışarı çıkıp arkadaşlarımla yürüyüş yapacağım.\n"),
        ("mac-roman", "Nous sommes allés au café près de la gare, où le garçon était très gêné.\n"),
    ],
)
def test_a_legacy_encoding_gives_the_right_letters(encoding, text, tmp_path):
    (path := tmp_path / "a.txt").write_bytes((text * 3).encode(encoding))
    assert text_of(whole(path)) == text * 3


def test_tab_separated_pairs_in_a_text_file_are_read_by_their_columns(tmp_path):
    pairs = [(f"Il est {n} heures.", f"It is {n} o'clock.") for n in range(12)]
    (path := tmp_path / "a.txt").write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    assert whole(path, columns="1,2").kind is kinds.PAIRS and examples(path, columns="1,2") == pairs


def test_a_gutenberg_book_is_its_story_alone(tmp_path, caplog):
    story = "".join(f"On day {n} the keeper lit the lamp.\n" for n in range(200))
    mark = "*** {} OF THE PROJECT GUTENBERG EBOOK THE KEEPER ***\n"
    book = f"Title: The Keeper\n{mark.format('START')}{story}{mark.format('END')}" + "Terms apply.\n" * 200
    (path := tmp_path / "book.txt").write_text(book)
    assert "".join(map(text_of, halves(path))) == story and "header and licence" in caplog.text
    assert "".join(map(text_of, halves(path, verbatim=True))) == book


def test_one_nested_object_is_refused_as_that(tmp_path):
    nested = {"version": "1", "data": [{"title": "Pier", "paragraphs": [{"context": "Built in 1871."}]}]}
    (path := tmp_path / "a.json").write_text(json.dumps(nested, indent=2))
    with pytest.raises(fl.UserError, match=r"one .*object"):
        whole(path)


def test_a_text_and_its_summary_are_a_question(tmp_path):
    path = save(tmp_path / "a.jsonl", [dict(text=f"Article {n}.", summary=f"Short {n}.") for n in range(9)])
    with pytest.raises(fl.UserError, match=r"--columns text\).*--columns text,summary"):
        whole(path)


@pytest.mark.parametrize(
    ("form", "labels"), [("{text}\t{label}", "01"), ("{label}\t{text}", ("ham", "spam"))]
)
def test_a_column_of_a_few_short_values_holds_labels_without_a_header(form, labels, tmp_path):
    rows = [(f"This is message {n}.", labels[n % 2]) for n in range(20)]
    (path := tmp_path / "a.tsv").write_text("\n".join(form.format(text=a, label=b) for a, b in rows))
    assert whole(path).kind is kinds.LABELS and examples(path) == examples(path, needs_labels=True) == rows


def test_a_text_and_its_score_alone_are_a_question(tmp_path):
    path = save(tmp_path / "a.csv", [dict(text=f"Film {n}.", score=n / 4) for n in range(9)])
    with pytest.raises(fl.UserError, match="--columns text,score"):
        whole(path)
    assert whole(path, columns="text,score").kind is kinds.LABELS


def test_a_cell_of_two_lines_among_quoted_cells_is_one_cell(tmp_path):
    rows = [("Good, very\nindeed", "a"), ("Bad, very", "b"), ("Fair", "a")]
    assert examples(save(tmp_path / "a.csv", [dict(text=a, label=b) for a, b in rows])) == rows


@pytest.mark.parametrize(
    ("header", "second", "count"), [("tweet,polarity", "{label}", 20), ("mr,ref", "It is near pier {n}.", 60)]
)
def test_names_above_labels_or_many_sentences_are_a_header(header, second, count, tmp_path):
    rows = [f"name[Pier {n}]," + second.format(n=n, label=("good", "bad")[n % 2]) for n in range(count)]
    (path := tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    assert examples(path) == [tuple(row.split(",")) for row in rows]


def test_a_spreadsheets_text_file_is_a_table(tmp_path):
    rows = [f"{n}\tFilm {n} was long.\t{('good', 'bad')[n % 2]}" for n in range(6)]
    (path := tmp_path / "a.txt").write_text("\n".join(["ID\tReview\tSentiment", *rows]))
    assert examples(path) == [tuple(row.split("\t")[1:]) for row in rows]


def test_files_that_code_their_labels_differently_are_refused_until_that_is_explained(tmp_path):
    table(tmp_path / "a.csv", ["0", "1"]), table(tmp_path / "b.csv", ["bad", "good"])
    with pytest.raises(fl.UserError, match=r'data.labels=\["0=bad"\]'):
        whole(tmp_path)
    assert whole(tmp_path, labels="0=bad,1=good").label_counts == {"bad": 12, "good": 12}


def test_a_field_that_marks_test_rows_is_not_ignored(tmp_path):
    rows = [dict(text=f"Film {n}.", label=n % 2, split=("train", "test")[n > 7]) for n in range(12)]
    with pytest.raises(fl.UserError, match="has a field 'split', with test, train"):
        halves(save(tmp_path / "a.csv", rows))
    assert sum(side.count for side in halves(save(tmp_path / "b.csv", rows[:8]))) == 8


def test_a_file_is_read_by_the_columns_that_a_model_was_trained_on(tmp_path):
    (path := tmp_path / "a.csv").write_text("mr,ref\nname[Pier],It is a pier.\n")
    found = read_dataset(make_request(files={"data": str(path)}), Wanted(columns=("ref", "mr")))
    assert list(found) == [("It is a pier.", "name[Pier]")]


@pytest.mark.parametrize(
    ("more", "reply", "columns"),
    [
        ({}, "completion", None),
        ({}, "output", None),
        ({"system": "S"}, "completion", None),
        ({}, "x", "prompt,x"),
    ],
)
def test_a_reply_that_is_an_object_is_read_as_its_json_text(more, reply, columns, caplog):
    def read(*values):
        return examples([more | {"prompt": "Who?", reply: x} for x in values], columns=columns)

    assert read({"Name": "Zoë", "summary": {"a": [1]}}, {}) == read(
        '{"Name": "Zoë", "summary": {"a": [1]}}', "{}"
    )
    assert "not used" not in caplog.text


def test_a_reply_that_is_a_list_is_refused_with_its_mend():
    with pytest.raises(fl.UserError, match="save its JSON text"):
        examples([{"prompt": "Who?", "completion": ["Ann"]}])
