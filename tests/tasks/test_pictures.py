import io
import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import flaxformer_lite as fl
from flaxformer_lite.data.media import MediaError
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.tasks import pictures
from tests.helpers import assert_identical, metrics, tiny_model
from tests.seeing import noise, seeing_model
from tests.tasks.test_transcription import plan, write_table

SINGLE = {"parallel.strategy": "single"}
COUNT = 12


def reply(text):
    return {"role": "assistant", "content": text}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def showing(*parts):
    """A user's message. A text that ends as a picture's name does is one."""
    content = [
        {"type": "image", "path": x} if x.endswith((".png", ".jpg")) else {"type": "text", "text": x}
        for x in parts
    ]
    return {"role": "user", "content": content}


def talk(picture, number):
    return {"messages": [showing(picture, "What?"), reply(f"n{number}")]}


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return seeing_model("smolvlm", tmp_path_factory.mktemp("smol"))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").joinpath("images").mkdir(parents=True)
    for number in range(COUNT):
        noise(30, 8 + 12 * (number % 2), number).save(folder / f"images/{number}.png")
    write_lines(folder / "talks.jsonl", [talk(f"images/{n}.png", n) for n in range(COUNT)])
    return folder


def test_every_form_gives_the_same_batch(folder, smol):
    names, settings = [f"images/{n}.png" for n in range(COUNT)], SINGLE | {"train.only": "*"}
    batch = plan(folder, settings, smol).batch(0, 0)
    assert batch["picture_pixels"].any()

    def turns(n):
        parts = [{"type": "image", "text": None}, {"type": "text", "text": "What?"}]
        return [{"role": "user", "content": parts}, reply([{"type": "text", "text": f"n{n}"}])]

    trl = [{"messages": turns(n), "images": [name]} for n, name in enumerate(names)]
    held = [x | {"images": [{"bytes": (folder / x["images"][0]).read_bytes(), "path": "gone"}]} for x in trl]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(held), folder / "held.parquet")
    rows = [(name, "What?", f"n{n}") for n, name in enumerate(names)]
    write_table(folder / "metadata.csv", [("file_name", "question", "answer"), *rows])
    llava = [
        {
            "image": x,
            "conversations": [{"from": "human", "value": f"<image>{q}"}, {"from": "gpt", "value": a}],
        }
        for x, q, a in rows
    ]
    exchanges = [{"prompt": turns(n)[:1], "completion": f"n{n}", "images": [x]} for n, x in enumerate(names)]
    forms = [write_lines(folder / f"{n}.jsonl", each) for n, each in enumerate((trl, llava, exchanges))]
    opened = [{"messages": turns(n), "image": Image.open(folder / name)} for n, name in enumerate(names)]
    for data in (*forms, folder / "held.parquet", folder / "metadata.csv", opened):
        assert_identical(plan(data, settings, smol).batch(0, 0), batch)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.png", r"Line 13 of .*no file .*gone\.png"),
        ("half.jpg", r"half\.jpg is damaged"),
        ("../outside.png", "lies outside"),
        ("file://{}/outside.png", "lies outside"),
        ("http://127.0.0.1/a.png", "Download it"),
    ],
)
def test_a_bad_picture_is_named_before_the_first_step(folder, smol, name, message):
    noise(9, 9).save(folder.parent / "outside.png")
    noise(90, 90).save(whole := io.BytesIO(), "JPEG")
    (folder / "half.jpg").write_bytes(whole.getvalue()[:2000])
    with (folder / "talks.jsonl").open("a") as file:
        json.dump(talk(name.format(folder.parent), 0), file)
    with pytest.raises(fl.UserError, match=message):
        plan(folder / "talks.jsonl", SINGLE, smol)


def test_pictures_are_refused_where_they_would_be_dropped(folder, smol):
    def refused(message, data, **options):
        with pytest.raises(fl.UserError, match=message):
            fl.train(data=data, out=folder.parent / "run", dry_run=True, **{"init": smol} | options)

    def records(**fields):
        plain = [{name: f"{text}{n}" for name, text in fields.items()} for n in range(30)]
        return write_lines(folder / "other.jsonl", [*plain, plain[0] | {"images": ["images/0.png"]}])

    talks, only = folder / "talks.jsonl", "Only the task chat takes pictures"
    refused("no vision tower", talks, init=tiny_model())
    refused("no vision tower", records(question="q", answer="a"), init=tiny_model())
    refused("a teacher is not shown", talks, teacher=smol)
    refused(only, talks, reward=lambda completions: [0.0])
    refused(only, records(prompt="q", completion="a"), task="completion")
    refused(only, records(prompt="q", chosen="a", rejected="b"))
    refused(only, records(prompt="q", answer="1"), reward="answer")
    refused(only, records(text="a"))
    containers = [{"messages": [showing(f"q{n}"), reply("a")], "image": "debian:13"} for n in range(4)]
    assert plan(containers, SINGLE, tiny_model()).spec.train_rows.examples == 3


def test_a_dry_run_shows_where_the_picture_stands(folder, smol):
    found = fl.train(data=folder, init=smol, out=folder.parent / "run", dry_run=True)
    assert "<global-img><image>×4<fake_token_around_image>What?" in found["examples"][0]["tokens"]["text"]
    assert not found["sources"][0]["training"]["unused_files"]


def test_a_picture_is_part_of_the_input_and_is_known_by_its_content(folder, smol):
    def counts(made):
        return [dataset.count for dataset in made.spec.data.splits[0]]

    assert counts(plan(folder, SINGLE, smol)) == [11, 1]  # They all ask the same question.
    noise(30, 8, 99).save(folder / "new.png")
    write_lines(folder / "valid.jsonl", [talk("new.png", 0)])
    (folder / "talks.jsonl").rename(folder / "train.jsonl")
    first = plan(folder, SINGLE | {"train.only": "*"}, smol)
    assert counts(first) == [12, 1]
    shutil.copy(folder / "images/3.png", folder / "new.png")
    assert counts(plan(folder, SINGLE, smol)) == [11, 1]
    with pytest.raises(MediaError, match=r"new\.png has changed"):
        first.spec.validation[0][1].take(np.zeros(1, int))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "trains_tower"),
    [
        ("smolvlm", {"parallel.strategy": "pmap", "data.weights": [3, 1]}, False),
        ("qwen3.5", {"lora.rank": 2, "lora.targets": "vision,decoder"}, True),
        ("smolvlm", {"lora.rank": 2, "lora.dtype": "int8"}, False),
    ],
)
def test_a_run_scores_as_score_does_and_resumes(folder, family, settings, trains_tower, monkeypatch):
    (start := folder.parent / "start").mkdir()
    model, out, again = seeing_model(family, start), folder.parent / "run", folder.parent / "again"
    paths = [str(folder / f"images/{n}.png") for n in range(3)]
    talks = [
        [showing(paths[0], "and", paths[1]), reply("a"), showing("Now", paths[0]), reply("bc")],
        [showing("No picture."), reply("d")],
        [showing(paths[2], paths[2]), reply("ef")],
    ]
    valid = write_lines(folder / "valid.jsonl", [{"messages": each} for each in talks])
    files = dict(data=[folder / "talks.jsonl"], valid_data=[valid])
    if "data.weights" in settings:
        files = {
            name: [*x, [{"messages": [showing(f"{name}{n}"), reply("x")]} for n in range(4)]]
            for name, x in files.items()
        }
    settings = SINGLE | {"train.steps": 12, "train.checkpoint_every": 10, "train.batch_size": 2} | settings
    seen, run_tower = [], pictures.picture_vectors
    monkeypatch.setattr(pictures, "picture_vectors", lambda *x: seen.append(1) or run_tower(*x))
    fl.train(settings, init=model, out=out, progress=False, **files)
    assert len(seen) == (0 if trains_tower else COUNT)

    tuned = fl.load(out, checkpoint=12, dtype=settings.get("lora.dtype"))
    last, loss = metrics(out)[-1], -np.concatenate(tuned.score(talks)).mean()
    tolerance = 0.02 if "lora.dtype" in settings else 1e-4
    assert last.get("valid_loss.talks", last["valid_loss"]) == pytest.approx(loss, tolerance)
    if "lora.dtype" not in settings:
        before, after = flatten(model.params), flatten(tuned.params)
        moved = {path.partition(".")[0] for path in before if (before[path] != after[path]).any()}
        assert "decoder" in moved and ("vision" in moved) == trains_tower
        return

    scores = fl.evaluate(tuned, data=valid, predictions=folder.parent / "replies.jsonl", max_tokens=4)
    assert scores["loss"] == pytest.approx(loss, tolerance)
    written = json.loads((folder.parent / "replies.jsonl").read_text().splitlines()[2])
    assert written["input"][0]["pictures"] == [paths[2]] * 2
    assert [written["output"]] == tuned.generate([talks[2][:1]], max_tokens=4, temperature=0)

    shutil.copytree(out, again)
    shutil.rmtree(again / "checkpoints/12")
    fl.train(settings, out=again, progress=False, **files)
    assert_identical(*(fl.load(run, checkpoint=12).params for run in (out, again)))


def test_no_picture_is_both_trained_and_validated_on(folder, smol):
    def asked(question, *numbers):
        return {"messages": [showing(*(f"images/{n}.png" for n in numbers), question), reply("So")]}

    def sides(**files):
        (split,) = resolve(make_request(init=smol, files=files)).data.splits
        return [{file.digest for file in dataset.media()} for dataset in split]

    records = [asked(question, n) for n in range(COUNT) for question in ("What?", "Why?", "Who?")]
    pairs = [asked("Same?", n, n + 1) for n in range(0, COUNT, 2)]
    for each in (records, records + pairs):
        trained, validated = sides(data=write_lines(folder / "questions.jsonl", each))
        assert validated and len(trained) + len(validated) == COUNT and not trained & validated
    valid = write_lines(folder / "valid.jsonl", [asked("In other words?", 3)])
    trained, validated = sides(data=folder / "questions.jsonl", valid_data=valid)
    assert len(trained) == COUNT - 1 and not trained & validated


@pytest.mark.parametrize(
    ("content", "images", "message"),
    [
        ("<image>\nWhat?", None, "mark <image>, and no picture"),
        ([{"type": "image", "index": n} for n in (1, 0)], ["images/0.png", "images/1.png"], "index 1"),
    ],
)
def test_a_place_that_would_not_get_its_picture_is_refused(folder, smol, content, images, message):
    record = {"messages": [{"role": "user", "content": content}, reply("So")], "images": images}
    with (folder / "talks.jsonl").open("a") as file:
        json.dump(record, file)
    with pytest.raises(fl.UserError, match=message):
        plan(folder / "talks.jsonl", SINGLE, smol)
