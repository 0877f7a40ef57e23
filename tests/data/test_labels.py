"""Which column holds the labels, how they are spelt, and holding some out."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import flaxformer_lite as fl
from flaxformer_lite.data.pictures import read_picture
from flaxformer_lite.data.survey.validation import stratified
from flaxformer_lite.inference.encoding import encoder_ids
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.data.inputs import REVIEWS, examples, halves, save, whole

LABELLED = [(text, str(label)) for text, label in REVIEWS]


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_column_named_for_labels_makes_a_classifier(name, labels, tmp_path, caplog):
    rows = [dict(review=text, sentiment=("negative", "positive")[label]) for text, label in REVIEWS]
    found = whole(save(tmp_path / name, rows), needs_labels=labels)
    assert found.label_counts == {"negative": 12, "positive": 12} and not caplog.text

    rows = [
        dict(id=i, review=text, label=n, lang="fr" if i % 3 else "en") for i, (text, n) in enumerate(REVIEWS)
    ]
    assert examples(save(tmp_path / name, rows), needs_labels=labels) == LABELLED
    assert "not used: 'id', 'lang'" in caplog.text


def test_text_without_spaces_is_told_from_a_code(tmp_path):
    rows = [dict(id=i, name=f"名前{i}", label=i % 2) for i in range(6)]
    assert examples(save(tmp_path / "a.csv", rows))[1] == ("名前1", "1")
    with pytest.raises(fl.UserError, match="not clear which"):
        examples(save(tmp_path / "b.csv", [row | dict(name="", lang="en") for row in rows]))


def test_a_category_beside_two_languages_leaves_them_a_translation(tmp_path):
    path = save(tmp_path / "a.csv", [dict(fr="Il pleut.", en="It rains.", category="weather")] * 2)
    assert examples(path) == [("Il pleut.", "It rains.")] * 2


def test_the_word_class_in_a_list_of_words_is_no_header(tmp_path):
    words = [("Klasse", "class"), ("Haus", "house"), ("Hund", "dog")]
    (path := tmp_path / "a.csv").write_text("".join(f"{a},{b}\n" for a, b in words))
    assert examples(path) == words


@pytest.mark.parametrize("names", [("title", "body", "label"), ("text", "stars", "lang")])
def test_columns_in_doubt_are_asked_about(names, tmp_path):
    rows = [dict(zip(names, (text, "Seen twice", label), strict=True)) for text, label in REVIEWS]
    with pytest.raises(fl.UserError, match="--columns TEXT,LABEL"):
        examples(path := save(tmp_path / "a.csv", rows), needs_labels=True)
    assert examples(path, columns=names)[1] == ((REVIEWS[1][0], "Seen twice"), "1")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_whole_number_is_one_label_however_it_is_written(name, tmp_path):
    rows = [dict(text=text, label=(int, float)[i % 4 // 2](n)) for i, (text, n) in enumerate(REVIEWS)]
    assert examples(save(tmp_path / name, rows), needs_labels=True) == LABELLED


@pytest.mark.parametrize("missing", [None, float("nan"), " "])
def test_a_text_without_a_label_is_left_out(missing, tmp_path, caplog):
    rows = [dict(text=f"Film {n}.", label=label) for n, label in enumerate((1, -1, 1, -1, missing))]
    train, valid = halves(save(tmp_path / "a.jsonl", rows), needs_labels=True)
    assert train.label_counts == valid.label_counts == {"-1": 1, "1": 1}
    assert [message.partition(": ")[2][:10] for message in caplog.messages] == ["left out 1"]


def test_a_label_with_one_example_trains(tmp_path):
    rows = [dict(text=text, label=("bad", "good")[label]) for text, label in REVIEWS]
    train, valid = halves(save(tmp_path / "a.csv", [*rows, dict(text="It was a film.", label="neutral")]))
    assert train.label_counts == {"bad": 11, "good": 11, "neutral": 1}
    assert valid.label_counts == {"bad": 1, "good": 1}


def test_a_pattern_in_the_file_does_not_decide_what_is_held_out(tmp_path):
    path = save(tmp_path / "a.csv", [dict(text=f"Row {i}", label=i % 10) for i in range(2001)])
    assert halves(path)[1].label_counts == dict.fromkeys("0123456789", 20)
    places = np.bincount(np.array(stratified([range(2001)], 0.1)) % 10, minlength=10)
    assert places.sum() == 200 and places.min() >= 10


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200))
def test_every_label_trains_and_validates_if_it_can(labels):
    groups = [[i for i, label in enumerate(labels) if label == each] for each in set(labels)]
    held = stratified(groups, 0.1)
    assert len(set(held)) == len(held)
    for group in groups:
        assert min(1, len(group) - 1) <= len(set(group) & set(held)) < len(group)


@pytest.mark.parametrize("names", [("text", "text_pair"), ("premise", "hypothesis")])
def test_both_texts_of_a_pair_are_read(names, tmp_path):
    rows = [{names[0]: "Is it good?", names[1]: text, "label": label} for text, label in REVIEWS]
    assert examples(save(tmp_path / "a.csv", rows)) == [(("Is it good?", text), n) for text, n in LABELLED]


def test_an_end_token_parts_a_pair_for_a_tokenizer_of_our_own():
    (end,) = (tokenizer := ByteTokenizer()).end_ids
    assert encoder_ids(tokenizer, ("a", "bcd"), 5)[0] == [97, end, 98, 99, end]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_transparent_picture_is_read_as_on_white(mode, tmp_path):
    drawing = Image.new("RGBA", (2, 2), (0, 0, 0, 0))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    drawing.convert(mode).save(path := tmp_path / "a.png")
    assert read_picture(path, 2, {}).tolist() == [[[0] * 3, [255] * 3], [[255] * 3] * 2]
