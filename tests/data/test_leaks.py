"""However rows repeat and files are named, no validation input is trained on, and no example goes missing."""

import collections
import random
import re

import numpy as np
import pytest

import flaxformer_lite as fl
from flaxformer_lite.recipes.completing import complete
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.resolving import resolve
from tests.data.inputs import assistant, halves, save, text_of, user
from tests.helpers import tiny_model


class Lengths(fl.Task):
    fields = ("word", "length")

    def example(self, record, tokenizer):
        return {"tokens": tokenizer.encode(record["word"]), "length": len(record["length"])}


def length(completions, **_):
    return [len(each) for each in completions]


# Each makes a record from an input and an output.
TASKS = {
    "completion": (lambda x, y: dict(prompt=x, completion=y), {}),
    "chat": (lambda x, y: dict(messages=[user(x), assistant(y)]), {}),
    "instructions": (lambda x, y: dict(instruction=x, output=y), {}),
    "preference": (lambda x, y: dict(prompt=x, chosen=y, rejected="no"), dict(init=tiny_model)),
    "translation": (lambda x, y: dict(source=x, target=y), {}),
    "classification": (lambda x, y: dict(text=x, label=y[0]), {}),
    "contrastive": (lambda x, y: dict(anchor=x, positive=y), dict(task="contrastive")),
    "reward": (lambda x, y: dict(prompt=x), dict(init=tiny_model, reward=length)),
    "own": (lambda x, y: dict(word=x, length=y[0]), dict(task=Lengths)),
}
SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")
# The files, and how they are given.
LAYOUTS = (
    (["all"], lambda root, files: dict(data=files[0])),
    (["a", "b", "c"], lambda root, files: dict(data=root)),
    (["part-0", "part-1"], lambda root, files: dict(data=f"{root}/part-*")),
    (["train", "validation"], lambda root, files: dict(data=root)),
    (["x/train-0", "x/train-1", "x/dev-0"], lambda root, files: dict(data=f"{root}/x/*")),
    (["a", "b"], lambda root, files: dict(data=root, valid_data=files[1])),
    (["a", "b"], lambda root, files: dict(data=files[0], valid_data=files[1])),
)


def spec_of(settings=None, *, init=None, task=None, reward=None, **files):
    request = make_request(
        {"tokenizer.kind": "bytes"} | (settings or {}) if not init else settings,
        files={key: str(x) for key, x in files.items()}, init=init and init(), task=task, reward=reward,
    )  # fmt: skip
    return complete(resolve(request))


def inputs_in(rows, task=None):
    """Count the inputs in the very ids that the model is given."""
    if prompts := getattr(task, "prompts", None):
        return collections.Counter(
            re.findall(rb"item \d+ here", bytes(x % 256 for n in rows.numbers for x in prompts.every[n].ids))
        )
    batch = rows.take(np.arange(rows.count))
    arrays = [
        x for name, x in batch.items() if name in ("source", "tokens", "chosen_tokens", "anchor_tokens")
    ]
    text = b" ".join(x.clip(0, 255).astype(np.uint8).tobytes() for x in arrays)
    return collections.Counter(re.findall(rb"item \d+ here", text))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("seed", range(len(LAYOUTS)))
def test_no_validation_input_is_trained_on_and_every_example_is_accounted_for(task, seed, tmp_path, caplog):
    chance, (record, options), (names, given) = random.Random(f"{task}{seed}"), TASKS[task], LAYOUTS[seed]
    suffix, written, files = chance.choice(SUFFIXES), collections.Counter(), []
    for name in names:
        inputs = [f"item {chance.randrange(80)} here" for _ in range(chance.randint(30, 60))]
        written.update(map(str.encode, inputs))
        records = [record(x, chance.choice(["yes it is", "maybe so"])) for x in inputs]
        files.append(save(tmp_path / f"{name}{suffix}", records))
    spec = spec_of(**options, **given(tmp_path, files))
    (_, valid), rows = spec.validation[0], spec.train_rows
    trained, held = inputs_in(rows, spec.task), inputs_in(valid, spec.task)
    assert trained and held and not trained.keys() & held.keys()
    missing = written - trained - held
    assert trained + held + missing == written and missing.keys() <= held.keys()
    assert missing.total() == sum(int(n) for n in re.findall(r"left out (\d+)", caplog.text))


@pytest.mark.parametrize("seed", range(len(LAYOUTS)))
def test_no_validation_document_is_trained_on(seed, tmp_path):
    chance, (names, given) = random.Random(seed), LAYOUTS[seed]
    suffix, written, files = chance.choice(SUFFIXES), set(), []
    for name in names:
        texts = [f"item {chance.randrange(100, 180)} here" for _ in range(50)]
        written.update(texts)
        files.append(save(tmp_path / f"{name}{suffix}", [{"text": text} for text in texts]))
    paths = given(tmp_path, files)
    sides = [text_of(side) for side in halves(paths["data"], paths.get("valid_data"))]
    trained, held = (written.intersection(side.split("|")) for side in sides)
    # The last tenth may begin within one document.
    assert trained and held and not trained & held and len(written - trained - held) <= 1


@pytest.mark.parametrize("task", ["completion", "chat", "translation", "own"])
@pytest.mark.parametrize("long", [2, 20])
def test_at_most_a_twentieth_is_left_out(task, long, tmp_path):
    record, options = TASKS[task]
    pairs = [(f"item {n} here", "so" * (40 if n < long else 1)) for n in range(100)]
    records = [record(x + y, y) if task == "own" else record(x, y) for x, y in pairs]
    data = save(tmp_path / "a.jsonl", records)
    if long > 5:
        with pytest.raises(fl.UserError, match=r"20 of 100 examples do not fit.*data.max_left_out=0\.2"):
            spec_of({"model.context": 64}, data=data, **options)
    for settings, left_out in (({}, 0), ({"model.context": 64, "data.max_left_out": long / 100}, long)):
        spec = spec_of(settings, data=data, **options)
        each = spec.train_rows, spec.validation[0][1]
        assert sum(rows.left_out for rows in each) == left_out
        assert sum(inputs_in(rows).total() for rows in each) == 100 - left_out


def test_training_data_that_is_all_validation_data_is_refused(tmp_path):
    path = save(tmp_path / "a.csv", [dict(text=f"item {n}", label=n % 2) for n in range(20)])
    with pytest.raises(fl.UserError, match=r"All of .* is in the validation data.*data.overlap=true"):
        halves(path, path)
    assert [side.count for side in halves(path, path, overlap=True)] == [20, 20]


@pytest.mark.parametrize("given", ["{}", "{}/*", "{}/*.txt"])
def test_a_test_file_beside_a_corpus_is_left_out_of_a_folder_and_a_pattern_alike(given, tmp_path):
    (tmp_path / "corpus.txt").write_text(corpus := "".join(f"Line {n}.\n" for n in range(700)))
    (tmp_path / "test.txt").write_text("Not for training.\n")
    assert "".join(map(text_of, halves(given.format(tmp_path)))) == corpus
