"""Every figure covers exactly what was scored."""

import functools
import json
import math

import jax
import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.inference.translation import sentences
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests import reference
from tests.helpers import FAMILY_SHAPES, assert_close, foreign_tokenizer, random_params, story, tiny_model


def log_probs(model, tokens):
    logits = reference.logits(jax.device_get(model.params), model.config, np.array(tokens[:-1]))
    return reference.log_softmax(logits)[range(len(tokens) - 1), tokens[1:]]


def test_a_pair_that_is_left_out_counts_in_no_figure(model, caplog):
    records = [{"prompt": "The cat", "completion": " sees bread."}] * 30
    alone = fl.evaluate(model, data=records)
    assert fl.evaluate(model, data=[*records, {"prompt": "A", "completion": story()}]) == alone | {
        "left_out": 1
    }
    assert alone["bits_per_byte"] == pytest.approx(alone["loss"] * alone["tokens"] / math.log(2) / 360)
    assert "left out 1" in caplog.text


def test_overlapping_windows_score_each_token_once_with_more_context(model):
    text = story(5, lines=4)
    tokens = [model.tokenizer.start_id, *model.tokenizer.encode(text)]
    starts = range(0, len(tokens) - 12, 5)
    expected = np.concatenate([log_probs(model, tokens[s : s + 17])[11 if s else 0 :] for s in starts])
    scores = fl.evaluate(model, data=[{"text": text}], window=16, stride=5)
    assert scores["tokens"] == len(expected) == len(tokens) - 1
    assert_close(scores["loss"], -expected.mean())
    for wrong in (dict(window=33), dict(window=8, stride=9), dict(stride=0)):
        with pytest.raises(fl.UserError, match=r"(window|stride)= must be"):
            fl.evaluate(model, data=[{"text": text}], **wrong)


def test_a_model_that_expects_a_start_token_gets_one_in_every_window(tmp_path):
    fl.export(
        fl.Model(random_params(config := FAMILY_SHAPES["mistral"]), config, ByteTokenizer()), out=tmp_path
    )
    model, text = fl.load(tmp_path), story(lines=4)
    ids = model.tokenizer.encode(text)
    expected = np.concatenate([log_probs(model, [256, *ids[s : s + 32]]) for s in range(0, len(ids), 32)])
    assert_close(model.score([text])[0], expected)
    assert_close(fl.evaluate(tmp_path, data=[{"text": text}])["loss"], -expected.mean())
    batch = fl.batches([{"text": story()}], model.tokenizer, batch_size=16, length=32)(3)
    assert (batch["tokens"][:, 0] == 256).all() and (batch["tokens"][:, 1:] == batch["targets"][:, :-1]).all()


def test_bleu_uses_a_tokenizer_that_suits_the_references(monkeypatch):
    def echo(self, sources, first):
        return [[(source, 0.0)] for source in sources]

    def translation_scores(outputs, references, tokenizer=None):
        data = [{"source": a, "target": b} for a, b in zip(outputs, references, strict=True)]
        return fl.evaluate(model, data=data, bleu_tokenizer=tokenizer)

    model = tiny_model(encoder_layers=1)
    monkeypatch.setattr("flaxformer_lite.inference.translation.Translator.__call__", echo)
    second = "两个孩子在公园里玩球。"
    chinese = translation_scores(["一只狗在草地上跑步。", second], ["一只狗在草地上奔跑。", second])
    assert round(chinese["bleu"], 2) == 85.26 and "tok:zh" in chinese["signature"]
    japanese = translation_scores(["犬が公園を走っています。"], ["犬が公園を走っている。"])
    assert japanese["bleu"] > 50 and "tok:char" in japanese["signature"]
    assert "tok:13a" in translation_scores(["a"], ["The sign says 出口 in red."])["signature"]
    assert "tok:intl" in translation_scores(["a"], ["a"], "intl")["signature"]
    with pytest.raises(fl.UserError, match="bleu_tokenizer= must be one of"):
        translation_scores(["a"], ["a"], "klingon")


@pytest.mark.parametrize("exported", [False, True])
def test_text_that_a_tokenizer_cannot_hold_is_counted(tmp_path, caplog, exported):
    model = fl.Model(random_params(config := FAMILY_SHAPES["mistral"]), config, foreign_tokenizer())
    if exported:
        fl.export(model, out=tmp_path / "hf")
        model = fl.load(tmp_path / "hf")
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "The cat", "completion": " {ő} {"}))
    batches = functools.partial(fl.batches, tmp_path / "a.jsonl", model.tokenizer, batch_size=1, length=32)
    for refused in (batches, lambda: fl.evaluate(model, data=tmp_path / "a.jsonl")):
        with pytest.raises(fl.UserError, match=r"That is 31% of it.*data\.max_left_out=0\.31"):
            refused()
    for use in (
        lambda: model.score(["the {ő} {"]),
        lambda: model.generate(["the {ő} {"], max_tokens=0),
        lambda: batches(overrides={"data.max_left_out": 0.31}),
    ):
        caplog.clear()
        use()
        assert "cannot hold 4 characters, which are lost: '{' × 2" in caplog.text and "'ő' × 1" in caplog.text
    caplog.clear()
    model.score(["The cat sees"])
    assert not caplog.text


def test_a_line_is_cut_into_its_sentences():
    parts = ["Dr. Ng paid 3.50 for J. Doe, e.g. today.", '"Why?"', "Il dit « non ! »", "好。", "Last"]
    assert sentences(" ".join(parts)) == parts and sentences("  ") == []


@pytest.mark.slow
def test_translating_sentence_by_sentence_and_with_a_prefix(translator):
    parts = ["Un deux.", "Trois!", "Cinq sept."]
    assert translator.translate([" ".join(parts), ""]) == [" ".join(translator.translate(parts)), ""]
    assert translator.translate(["deux", ""], prefix="un") == [*translator.translate(["un deux"]), ""]
    for lines, options, message in (
        ([None], {}, "Sentence 1 is None"),
        (["un"], dict(beam=2.5), "beam= must be a whole"),
        (["un"], dict(max_tokens=2.5), "max_tokens= must be a whole"),
    ):
        with pytest.raises(fl.UserError, match=message):
            translator.translate(lines, **options)
