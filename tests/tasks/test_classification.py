"""Encoders: learning labels from texts and pictures, and the commands that use them."""

import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import flaxformer_lite as fl
from tests import reference
from tests.helpers import assert_close, assert_identical, metrics, story

SMALL = {"model.width": 32, "model.heads": 2, "model.encoder_layers": 1, "parallel.strategy": "single"}
SMALL |= {"train.steps": 60, "train.batch_size": 8, "train.checkpoint_every": 60, "optimizer.kind": "adamw"}


def table(path, label):
    rows = "".join(f"{line}\t{label(line)}\n" for line in story().splitlines())
    path.write_text(f"text\tlabel\n{rows}", encoding="utf-8")


def animal(line):
    return "=bird" if "bird" in line else "beast"


@pytest.fixture(scope="module")
def reader(once):
    data = once("animals.tsv", lambda path: table(path, animal))
    settings = SMALL | {"model.context": 32, "tokenizer.vocab_size": 300}
    return once("reader", lambda out: fl.train(settings, data=data, out=out, progress=False))


def draw_folders(folder):
    generator = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green")):
        (folder / name).mkdir(parents=True)
        for number in range(20):
            pixels = generator.integers(0, 100, (20 + number, 30, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{number}.{('png', 'JPG')[number % 2]}")


@pytest.fixture(scope="module")
def pictures(once):
    return once("pictures", draw_folders)


@pytest.fixture(scope="module")
def viewer(once, pictures):
    return once("viewer", lambda out: fl.train(SMALL, data=pictures, out=out, progress=False))


@pytest.mark.slow
def test_texts_are_learnt_from_scratch_and_packing_changes_no_answer(reader, invoke):
    model, texts = fl.load(reader), ["My naïve bird sees a river.", "The fox", "A dog likes the moon."]
    assert model.config.labels == ("=bird", "beast") and metrics(reader)[-1]["valid_accuracy"] == 1
    params = jax.device_get(model.params)
    means = [reference.encode(params, model.config, model.tokenizer.source_ids(t)).mean(0) for t in texts]
    chances = np.exp(reference.log_softmax(reference.linear(params["head"]["labels"], np.stack(means))))
    assert_close(model.embed(texts), np.stack(means))
    assert_close(np.array([[row["=bird"], row["beast"]] for row in model.classify(texts)]), chances)

    lines = invoke("classify", reader, input="\r\n".join(texts)).splitlines()
    assert lines == [f"{animal(text)}\t{row.max():.4f}" for text, row in zip(texts, chances, strict=True)]
    assert_close(np.array(json.loads(invoke("embed", reader, texts[0]))), means[0])
    (flipped := reader.with_name("flipped.csv")).write_text("text,label\nA dog,BEAST\nA dog sees,=bird\n")
    assert json.loads(invoke("evaluate", reader, "--data", flipped, "--json"))["accuracy"] == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_an_encoder_is_tuned_to_new_labels(reader, tmp_path, rank):
    table(data := tmp_path / "a.tsv", lambda line: line.split()[1 + ("naïve" in line)])
    settings = {key: value for key, value in SMALL.items() if not key.startswith("model.")}
    settings |= {"lora.rank": rank, "optimizer.learning_rate": 0.02}
    tuned = fl.train(settings, init=reader, data=data, out=tmp_path / "run", progress=False)
    assert tuned.config.labels == ("bird", "cat", "dog", "fox")
    assert (
        metrics(tmp_path / "run")[0]["valid_accuracy"] < 0.7 < 0.9 < fl.evaluate(tuned, data=data)["accuracy"]
    )
    assert np.array_equal(tuned.params["embedding"], fl.load(reader).params["embedding"]) == bool(rank)


def test_consistency_is_refused_where_it_would_do_nothing(pictures, text, tmp_path):
    for data, dropout, message in (
        (pictures, 0.1, "that predict tokens"),
        (text, 0.0, "needs model.dropout"),
    ):
        with pytest.raises(fl.UserError, match=message):
            fl.train({"train.consistency": 1.0, "model.dropout": dropout}, data=data, out=tmp_path / "run")


@pytest.mark.slow
def test_pictures_are_learnt_from_a_folder_for_each_class(viewer, pictures, invoke, tmp_path):
    model, paths = fl.load(viewer), [pictures / "red/1.JPG", pictures / "green/2.png"]
    assert [next(iter(chances)) for chances in model.classify(paths)] == ["red", "green"]
    assert fl.evaluate(viewer, data=pictures)["accuracy"] == 1 == metrics(viewer)[-1]["valid_accuracy"]
    assert [line.split()[0] for line in invoke("classify", viewer, *paths).splitlines()] == ["red", "green"]

    turned, exif = tmp_path / "turned.png", Image.Exif()
    exif[274] = 6  # As a phone marks a picture that lies on its side.
    Image.open(paths[1]).transpose(Image.Transpose.ROTATE_90).save(turned, exif=exif)
    assert_identical(*model.embed([turned, paths[1]]))


@pytest.mark.slow
def test_the_wrong_input_or_command_is_told_what_the_model_does(
    reader, viewer, pictures, model, text, tmp_path
):
    (cut := tmp_path / "cut.png").write_bytes((pictures / "red/0.png").read_bytes()[:200])
    Image.new("1", (10_000, 9_000)).save(huge := tmp_path / "huge.png")
    (tmp_path / "new.csv").write_text("text,label\nA dog,fish\n")
    texts, sights = fl.load(reader), fl.load(viewer)
    for call, message in (
        (lambda: sights.classify([cut]), "damaged, or is not a picture"),
        (lambda: sights.classify([huge]), "more than 80,000,000 pixels"),
        (lambda: sights.embed(["a cat"]), "encoder of pictures, and there is no file"),
        (lambda: texts.embed([str(cut)]), "is an encoder of text"),
        (lambda: texts.generate(["a"]), "cannot generate: it is an encoder of text. Use classify or embed"),
        (lambda: model.transcribe([cut]), "cannot transcribe: it is a language model"),
        (lambda: fl.evaluate(texts, data=text), "table of texts and labels"),
        (lambda: fl.evaluate(texts, data=tmp_path / "new.csv"), "has the label 'fish'"),
    ):
        with pytest.raises(fl.UserError, match=message):
            call()


def test_cutting_a_long_text_is_reported(reader, caplog):
    fl.load(reader).embed(["A dog", story()])
    assert "1 text(s) were cut to this model's 32 tokens; the first is input 2" in caplog.text


@pytest.mark.slow
def test_a_classifier_resumes(reader, tmp_path):
    out = shutil.copytree(reader, tmp_path / "run")
    fl.train(out=out, overrides={"train.steps": 62, "parallel.strategy": "pmap"}, progress=False)
    assert (metrics(out)[-1]["step"], metrics(out)[-1]["valid_accuracy"]) == (62, 1)


def test_a_stray_label_gets_a_warning(tmp_path, caplog):
    (data := tmp_path / "a.csv").write_text(
        "text,label\nSo so,2\n" + "".join(f"Film {n},{n % 2}\n" for n in range(60))
    )
    (recipe := tmp_path / "a.toml").write_text(f"data.train = '{data}'")
    assert fl.describe(recipe)["config"]["labels"] == ("0", "1", "2")
    assert "1 label(s) have only one example, and may be mistakes: '2'" in caplog.text
