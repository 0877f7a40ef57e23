"""Tagging: learning a tag for each word, the spans that `tag` gives, and entity F1."""

import dataclasses
import json
import random

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.inference import tagging
from flaxformer_lite.inference.model import provenance_of
from flaxformer_lite.tokenizing.huggingface import HuggingFaceTokenizer
from flaxformer_lite.tokenizing.words import WordEncoder
from tests.helpers import metrics

PEOPLE, PLACES = ["Ada", "Bo Li", "Jean-Luc", "Zoë"], ["Oslo", "New York", "St. Ives"]
SMALL = {"model.width": 32, "model.heads": 2, "model.encoder_layers": 1, "model.context": 32}
SMALL |= {"train.steps": 150, "train.batch_size": 8, "train.checkpoint_every": 150, "model.dropout": 0.0}
SMALL |= {"parallel.strategy": "single", "optimizer.kind": "adamw", "tokenizer.vocab_size": 400}


def sentences(count, seed=0):
    pick, found = random.Random(seed).choice, []
    for _ in range(count):
        parts = [
            (pick(["so", "then", "and now"]), None),
            (pick(PEOPLE), "PER"),
            (pick(["saw", "left"]), None),
        ]
        parts += [(pick(PLACES), "LOC"), (pick([".", ", too .", "with"]), None)]
        parts += [(pick(PEOPLE), "PER")] * (parts[-1][0] == "with")
        parts = (
            [("东 京 在 下 雨"[:3], "LOC"), ("在 下 雨", None), (pick(PEOPLE), "PER")]
            if pick(range(9)) < 1
            else parts
        )
        pairs = [
            (x, f"{'BI'[n > 0]}-{y}" if y else "O") for text, y in parts for n, x in enumerate(text.split())
        ]
        found.append(dict(zip(("tokens", "tags"), map(list, zip(*pairs, strict=True)), strict=True)))
    return found


@pytest.fixture(scope="module")
def run(once):
    data = sentences(600)
    data += [{name: a[name] + b[name] for name in a} for a, b in zip(data, sentences(300, 1), strict=False)]
    return once("tagger", lambda out: fl.train(SMALL, data=data, out=out, progress=False))


@pytest.fixture(scope="module")
def tagger(run):
    return fl.load(run)


def named(spans):
    return [(span["text"], span["label"]) for span in spans]


def test_a_tagger_learns_from_parted_words_and_tags_text_as_it_is_typed(run, tagger):
    assert metrics(run)[-1]["valid_entity_f1"] > 0.95
    texts = [
        "so  Jean-Luc\tleft New\xa0York, too.",
        "",
        " \n",
        "\ufeffthen Zoë saw St. Ives.",
        "东京在下雨Ada",
    ]
    found = tagger.tag(texts)
    assert list(map(named, found)) == [
        [("Jean-Luc", "PER"), ("New\xa0York", "LOC")], [], [], [("Zoë", "PER"), ("St. Ives", "LOC")],
        [("东京", "LOC"), ("Ada", "PER")],
    ]  # fmt: skip
    for text, spans in zip(texts, found, strict=True):
        assert all(text[x["start"] : x["end"]] == x["text"] and 0.5 < x["score"] <= 1 for x in spans)


def test_a_text_far_longer_than_the_context_loses_no_entity_at_a_windows_edge(tagger):
    (spans,) = tagger.tag([text := "so Bo Li saw New York.\nthen Ada left Oslo, too. " * 25])
    assert named(spans) == [("Bo Li", "PER"), ("New York", "LOC"), ("Ada", "PER"), ("Oslo", "LOC")] * 25
    assert spans[-1]["start"] == text.rindex("Oslo")


def test_a_model_that_learnt_from_sentences_reads_a_page_in_windows_and_so_does_its_export(tagger, tmp_path):
    roomy = dataclasses.replace(tagger, config=dataclasses.replace(tagger.config, context=512))
    fl.export(roomy, out=tmp_path)
    page = "so Bo Li saw New York. " * 30
    first, other = fl.load(tmp_path).tag([page + "then Ada left Oslo.", page + "东京在下雨"])
    assert first[0]["score"] == pytest.approx(other[0]["score"], abs=1e-6)
    whole = dataclasses.replace(
        roomy, tokenizer=roomy.tokenizer.with_files({"generation_config.json": b"{}"})
    )
    assert whole.tag([page + "东京在下雨"])[0][0]["score"] != pytest.approx(other[0]["score"], abs=1e-6)


def test_predictions_hold_the_entities(tagger, tmp_path, invoke, run):
    data = [dict(tokens=["so", "Ada", "saw", "Oslo"], tags=["O", "B-PER", "O", "O"])]
    fl.evaluate(tagger, data=data, predictions=tmp_path / "found.jsonl")
    record = json.loads((tmp_path / "found.jsonl").read_text())
    assert record["reference"] == [dict(text="Ada", label="PER", start=3, end=6)]
    assert record["entity_f1"] == 2 / 3
    assert named(record["output"]) == named(json.loads(invoke("tag", run, record["input"])))


def test_an_entity_counts_only_if_its_type_and_both_its_ends_are_right(tagger):
    words = ["so", "Bo", "Li", "saw", "New", "York", "."]
    answers = ["O B-PER I-PER O B-LOC I-LOC O", "O I-PER I-PER O S-LOC O O", "O B-LOC E-LOC O O O O"]
    scores = fl.evaluate(tagger, data=[dict(tokens=words, tags=tags.split()) for tags in answers])
    assert (scores["precision"], scores["recall"], scores["entity_f1"]) == (3 / 6, 3 / 5, 6 / 11)
    assert (scores["accuracy"], scores["entities"], scores["examples"]) == (16 / 21, 5, 3)
    assert scores["labels"] == {
        "LOC": dict(precision=1 / 3, recall=1 / 3, f1=1 / 3, examples=3),
        "PER": dict(precision=2 / 3, recall=1, f1=4 / 5, examples=2),
    }


def test_types_under_other_names_are_refused_until_they_are_matched(tagger):
    data = [dict(tokens=["so", "Ada", "saw", "Oslo", "."], tags=["O", "B-person", "O", "B-LOC", "O"])]
    with pytest.raises(fl.UserError, match=r"data\.labels=person=PER"):
        fl.evaluate(tagger, data=data)
    for name, recall in (("PER", 1), ("person", 0.5)):
        assert fl.evaluate(tagger, data=data, overrides={"data.labels": f"person={name}"})["recall"] == recall


def test_renaming_holds_for_a_model_that_has_the_files_own_types(tagger):
    def having(person):
        labels = tuple(tag.replace("PER", person) for tag in tagger.config.labels)
        return dataclasses.replace(tagger, config=dataclasses.replace(tagger.config, labels=labels))

    def scores(model, names, **more):
        data = [dict(tokens=["so", "Ada", "saw", "Oslo", "."], tags=["O", "B-person", "O", "B-LOC", "O"])]
        return fl.evaluate(model, data=data, overrides={"data.labels": names}, **more)

    found = scores(tagger, "person=PER", against=having("person"))["against"]["entity_f1"]
    assert found["score"] == found["other"] == scores(having("person"), "person=O")["precision"] == 1
    with pytest.raises(fl.UserError, match=r"In scoring .* person \(read as PER\).*labels=PERS=PER"):
        scores(tagger, "person=PER", against=having("PERS"))
    assert scores(having("PERS"), "person=PER,PERS=PER")["entity_f1"] == 1
    with pytest.raises(fl.UserError, match="labels=person=TYPE"):
        scores(having("ORG"), "LOC=LOC")


def test_only_a_blank_line_ends_an_entity_and_no_line_break_is_called_lost(tagger, caplog, monkeypatch):
    monkeypatch.setattr(tagger.tokenizer, "may_lose_text", True)
    monkeypatch.setitem(vars(tagger.tokenizer), "_loses", "\n\t".__contains__)
    wrapped, parted = tagger.tag(["so Bo\nLi\tsaw Oslo.", "so Bo\r\n\r\nLi saw Oslo."])
    assert [x["text"] for x in wrapped + parted] == ["Bo\nLi", "Oslo", "Bo", "Li", "Oslo"]
    assert "lost" not in caplog.text


@pytest.mark.slow
def test_a_tuned_taggers_closing_scores_are_all_from_one_sample(tagger, tmp_path, monkeypatch):
    monkeypatch.setattr("flaxformer_lite.runs.before_after.MOST", 12)
    settings = {"train.steps": 1, "train.batch_size": 8, "parallel.strategy": "single", "data.overlap": True}
    tuned = fl.train(settings, init=tagger, data=sentences(40), valid_data=sentences(30, 1), out=tmp_path)
    scores = provenance_of(tuned).scores
    assert all(scores[x].examples == 12 and scores[x].interval for x in ("entity_f1", "precision", "recall"))


def test_without_a_tag_for_outside_each_word_is_a_span_of_its_own(tagger):
    def spans(*labels):
        config = dataclasses.replace(tagger.config, labels=labels)
        return named(dataclasses.replace(tagger, config=config).tag(["so Bo Li saw Oslo"])[0])

    assert spans("O", "LOC", "LOC", "PER", "PER") == [("Bo Li", "PER"), ("Oslo", "LOC")]
    assert spans("X", "N", "N", "N", "N") == list(
        zip(["so", "Bo", "Li", "saw", "Oslo"], "XNNXN", strict=True)
    )


def test_a_long_sentence_is_learnt_whole_in_the_models_own_scheme(tmp_path):
    data = [
        dict(tokens=["a-b", "c", *"x" * 20, str(n)], tags=["B-X", "I-X", *"O" * 20, "B-X"]) for n in range(9)
    ]
    settings = {"model.labels": ["O", "B-X", "I-X", "E-X", "S-X"], "tokenizer.kind": "bytes"}
    found = fl.train(SMALL | settings, data=data, out=tmp_path, dry_run=True)
    assert found["sources"][0]["training"]["targets"] == 8 * 25
    settings["model.context"] = 64
    shown = fl.train(SMALL | settings, data=data, out=tmp_path, dry_run=True)["examples"][0]["tags"]
    assert shown.startswith("a⟦B-X⟧ -⟦I-X⟧ b⟦I-X⟧ ⟦E-X⟧ ⟦O⟧") and shown.endswith("⟦S-X⟧")


def test_words_begin_where_their_tokens_do():
    vocab = {
        word: n for n, word in enumerate(["[UNK]", "1", "2", "ab", "##c", ",", "東", "タ", "##ワー", "##は"])
    }
    description = dict(
        version="1.0", added_tokens=[], pre_tokenizer=dict(type="BertPreTokenizer"),
        normalizer=dict(
            type="BertNormalizer", clean_text=True, handle_chinese_chars=True, strip_accents=False,
            lowercase=True
        ),
        model=dict(
            type="WordPiece", vocab=vocab, unk_token="[UNK]", continuing_subword_prefix="##",
            max_input_chars_per_word=100,
        ),
    )  # fmt: skip
    special = dict.fromkeys(("bos", "eos", "pad", "decoder_start")) | dict(vocab_size=10)
    files = {"tokenizer.json": description, "special_ids.json": special}
    tokenizer = HuggingFaceTokenizer({name: json.dumps(x).encode() for name, x in files.items()})
    ids, words = WordEncoder(tokenizer)(text := "\u200fABc,ไทย,東タワーは  a\xadb😀\u200b")
    assert ids == tokenizer.encode(text)
    assert [(text[word.start : word.end], word.token) for word in words] == [
        ("ABc", 0), (",", 2), ("ไทย", 3), (",", 4), ("東", 5), ("タ", 6), ("ワー", 7), ("は", 8),
        ("a\xadb😀", 9),
    ]  # fmt: skip
    with pytest.raises(fl.UserError, match="character 3 is a lone surrogate"):
        tagging.tag(None, tokenizer, ["ab", "ab \ud83d"])


def test_an_export_tags_as_its_run_does_and_so_does_an_adapter_with_its_head(tagger, tmp_path):
    fl.export(tagger, out=tmp_path / "whole")
    text = ["so Jean-Luc saw New York."]
    assert fl.load(tmp_path / "whole").tag(text) == [list(map(pytest.approx, tagger.tag(text)[0]))]

    config = dataclasses.replace(tagger.config, labels=(), pooling="mean", masked_head=True, output_bias=True)
    fl.export(fl.Model(fl.init(jax.random.key(0), config), config, tagger.tokenizer), out=tmp_path / "base")
    settings = {"lora.rank": 2, "train.steps": 3, "train.batch_size": 8, "parallel.strategy": "single"}
    tuned = fl.train(
        settings, init=tmp_path / "base", data=sentences(40), out=tmp_path / "run", progress=False
    )
    fl.export(tmp_path / "run", out=tmp_path / "adapter", format="peft")
    adapted = fl.load(tmp_path / "adapter")
    assert adapted.config.labels == ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")
    logits = [fl.forward(x.params, x.config, np.array([[5, 300, 9]])) for x in (tuned, adapted)]
    assert logits[0].shape == (1, 3, 5)
    np.testing.assert_allclose(*logits, atol=1e-5)


def test_a_tagger_and_a_classifier_are_not_taken_for_each_other(run, tagger, tmp_path):
    reviews = [dict(text=f"so {n} left", label="ab"[n % 2]) for n in range(20)]
    with pytest.raises(fl.UserError, match="Use tag or embed"):
        tagger.classify(["so"])
    with pytest.raises(fl.UserError, match="Tagging needs a list of words"):
        fl.evaluate(tagger, data=reviews)
    with pytest.raises(fl.UserError, match=r"classification cannot learn from .* holds tagged words"):
        fl.train(data=sentences(20), task="classification", out=tmp_path, dry_run=True)
    with pytest.raises(fl.UserError, match="tagging is for an encoder alone"):
        fl.train({"model.layers": 1}, data=sentences(20), out=tmp_path, dry_run=True)
    assert "label" in fl.train(init=run, data=reviews, out=tmp_path, dry_run=True)["examples"][0]
