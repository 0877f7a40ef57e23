import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import sacrebleu

import flaxformer_lite as fl
from tests import reference
from tests.helpers import TINY_TRANSLATOR, assert_close, assert_identical, metrics, number_pairs

SOURCES, TARGETS = zip(*number_pairs(seed=9, count=40), strict=True)


def test_it_learns_and_logs_bleu(translator, translator_run):
    outputs = translator.translate(SOURCES)
    assert np.mean(np.array(outputs) == np.array(TARGETS)) > 0.8
    assert metrics(translator_run)[-1]["valid_bleu"] > 80


def test_a_sentence_translates_the_same_alone_and_blank_stays_blank(translator):
    lines = [*SOURCES[:5], "", "  ", "日本語"]
    outputs = translator.translate(lines)
    assert outputs == [translator.translate([line])[0] for line in lines]
    assert outputs[5:7] == ["", ""]


@pytest.mark.slow
def test_n_best_is_ranked_and_scored_as_the_model_scores(translator):
    (found,) = translator.translate_n_best(["trois un"], n=3, length_penalty=0.0)
    assert len(found) == 3 and found == sorted(found, key=lambda item: -item[1])
    tokenizer = translator.tokenizer
    tokens = [tokenizer.start_id, *tokenizer.source_ids(found[0][0])]
    logits = reference.logits(
        jax.device_get(translator.params), translator.config, tokens[:-1], tokenizer.source_ids("trois un")
    )
    expected = reference.log_softmax(logits)[range(len(tokens) - 1), tokens[1:]]
    assert_close(found[0][1], expected.sum())
    assert_close(translator.score([found[0][0]], sources=["trois un"])[0], expected[:-1])
    assert translator.generate(["trois un"], temperature=0, max_tokens=20) == translator.translate(
        ["trois un"], beam=1
    )


@pytest.mark.parametrize(("tokenized", "name"), [(False, "13a"), (True, "none")])
def test_evaluation_is_sacrebleus(translator, tmp_path, tokenized, name):
    references = [f"{target}." for target in TARGETS]
    (tmp_path / "a.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in zip(SOURCES, references, strict=True)))
    scores, outputs = (
        fl.evaluate(translator, data=tmp_path / "a.tsv", tokenized=tokenized),
        translator.translate(SOURCES),
    )
    assert scores["bleu"] == sacrebleu.corpus_bleu(outputs, [references], tokenize=name).score
    assert scores["chrf"] == sacrebleu.corpus_chrf(outputs, [references]).score
    assert f"tok:{name}" in scores["signature"]


@pytest.mark.slow
def test_the_files_are_not_needed_once_training_has_begun(pairs, translator, tmp_path):
    copies = {name: Path(shutil.copy(path, tmp_path)) for name, path in pairs.items()}

    def remove(event):
        copies["source"].unlink(missing_ok=True)

    options = dict(overrides=TINY_TRANSLATOR, callbacks=[remove], progress=False)
    assert_identical(fl.train(**copies, out=tmp_path / "run", **options).params, translator.params)


def test_the_wrong_kind_of_model_is_named(model, translator, text):
    with pytest.raises(fl.UserError, match="no encoder"):
        model.translate(["un"])
    with pytest.raises(fl.UserError, match="pairs"):
        fl.evaluate(translator, data=text)
