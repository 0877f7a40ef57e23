"""Nothing of a paragraph, or of a text longer than the context, is lost without a word."""

import json

import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.decoding.beam import Hypotheses
from flaxformer_lite.inference.model import prompt_ids
from flaxformer_lite.inference.translation import reads_sentences
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.runs.plan import plan_training
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import FAMILY_SHAPES, random_params

T5 = FAMILY_SHAPES["t5"]


def model_with(**generation):
    tokenizer = ByteTokenizer().with_files({"generation_config.json": json.dumps(generation).encode()})
    return fl.Model(random_params(T5), T5, tokenizer)


@pytest.fixture(autouse=True)
def known_translations(monkeypatch):
    """The search puts its source in brackets, and spells out each `#`. A `@` makes it loop."""

    def search(decoder, source, start, limits, penalty, *, length, n_best, **_):
        tokens = np.full((len(limits), n_best, length), -1)
        for row, ids, real, limit in zip(tokens, *source, limits, strict=True):
            text = bytes(ids[real][:-1].tolist()).replace(b"#", b"number").replace(b"@", b"la" * 99)
            written = [*b"[", *text, *b"]", 256][:limit]
            row[:, : len(written)] = written
        return Hypotheses(tokens, -np.arange(1.0, n_best + 1)[None].repeat(len(limits), axis=0))

    monkeypatch.setattr("flaxformer_lite.inference.translation.beam_search", search)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("One two. Three! Four.", "[One two.] [Three!] [Four.]"),
        (">>de<< One. Two.", "[>>de<< One.] [>>de<< Two.]"),
        ("one two three four, five six seven eight", "[one two three four,] [five six seven eight]"),
        ("####", "[numbernumbernumbernumber]"),
        ("the first ## and then ##", "[the first numbernumber] [and then numbernumber]"),
    ],
)
def test_every_part_of_a_line_is_translated(line, expected, caplog):
    (found,) = model_with().translate([line])
    assert not caplog.text
    assert found == expected


def test_the_n_best_of_a_paragraph_combine_those_of_its_sentences():
    (found,) = model_with().translate_n_best(["One. Two."], n=4)
    assert [score for _, score in found] == [-1, -1.5, -1.5, -2]


def test_what_cannot_be_kept_is_refused_or_asked_for(caplog):
    model, long = model_with(split_sentences=False), "One two. " * 4
    assert model.translate(["One. Two."]) == ["[One. Two.]"]
    with pytest.raises(fl.UserError, match=r"Line 2 has 36 tokens.*truncate="):
        model.translate(["a", long])
    model.translate([long, "@"], truncate=True)
    assert "only the first 32" in caplog.text and "Line 2's translation did not end" in caplog.text
    with pytest.raises(fl.UserError, match="48 tokens, and the model's context holds 32"):
        model.generate([f"summarize: {long}"])
    with pytest.raises(fl.UserError, match="bad_words_ids"):
        model_with(bad_words_ids=[list(b"ne")]).translate(["One."])


def test_an_export_keeps_its_prefix_and_a_model_of_unknown_use_must_be_told(tmp_path):
    fl.export(model_with(prefix="say:", split_sentences=True), out=tmp_path / "known")
    known = fl.load(tmp_path / "known")
    assert known.translate(["A! B!"]) == ["[say: A!] [say: B!]"]
    assert prompt_ids(known, ["A", "say: A"]) == [[*b"say: A", 256]] * 2
    fl.export(model_with(), out=tmp_path / "unknown")
    unknown = fl.load(tmp_path / "unknown")
    with pytest.raises(fl.UserError, match="--no-split-sentences"):
        unknown.translate(["A! B!"])
    assert unknown.translate(["A! B!"], prefix="translate:") == ["[translate: A!] [translate: B!]"]
    assert unknown.translate(["A! B!"], prefix="summarize:") == ["[summarize: A! B!]"]


@pytest.mark.parametrize(("source", "splits"), [("One {}.", True), ("One! Two {}.", False)])
def test_a_run_notes_whether_its_sources_are_sentences(source, splits, tmp_path):
    data = [{"source": source.format(n), "target": "a"} for n in range(20)]
    request = make_request({"parallel.strategy": "single"}, files={"data": data}, init=model_with())
    assert reads_sentences(plan_training(request, RunDirectory(tmp_path / "a")).spec.tokenizer) is splits
