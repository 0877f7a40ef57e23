"""Folders that name their splits, and what each side says that it holds."""

from pathlib import Path

import pytest

import flaxformer_lite as fl
from flaxformer_lite.data.survey.planning import unused_files
from tests.data.inputs import REVIEWS, draw, halves, opened, save, whole


def fill(root, *names):
    for name in names:
        save(root / name, [{"text": f"{name} says {number}."} for number in range(10)])
    return root


def listed(root, dataset):
    return [Path(part.file.name).relative_to(root).as_posix() for part in dataset.parts]


def unused(root, *paths):
    data = opened(*paths)
    return [
        Path(name).relative_to(root).as_posix() for name in unused_files(data.plan.sources[0], data.locations)
    ]


@pytest.mark.parametrize(
    ("train", "valid", "left"),
    [
        (["train.jsonl"], ["validation.jsonl"], ["test.jsonl"]),
        (["a_train.csv"], ["a_dev.csv"], ["a_test.csv", "sample_submission.csv"]),
        (["train-0.parquet", "train-1.parquet"], ["val-0.parquet"], ["unsupervised-0.parquet"]),
        (["train/a.txt", "train/the_test.txt"], ["eval/a.txt"], ["test/train.txt"]),
        (["trainset.csv"], ["devset.csv"], ["testset.csv"]),
        (["myTrainData.txt"], ["myValData.txt"], ["myTestData.txt"]),
        (["part-0.jsonl", "part-1.jsonl"], ["valid.jsonl"], []),
    ],
)
def test_a_folder_of_splits(train, valid, left, tmp_path, caplog):
    learnt, held = halves(fill(tmp_path, *train, *valid, *left))
    assert (listed(tmp_path, learnt), listed(tmp_path, held)) == (train, valid)
    assert unused(tmp_path, tmp_path) == left and all(name in caplog.text for name in left)
    text = "".join(filter(None, learnt.pieces()))
    assert [name for name in train + valid + left if f"{name} says 9" in text] == train


def test_validation_data_that_is_named_replaces_the_folders_own(tmp_path):
    fill(tmp_path, "train.jsonl", "dev.jsonl", "test.jsonl")
    _, valid = halves(tmp_path, tmp_path / "test.jsonl")
    assert (listed(tmp_path, valid), unused(tmp_path, tmp_path, tmp_path / "test.jsonl")) == (
        ["test.jsonl"],
        ["dev.jsonl"],
    )
    assert listed(tmp_path, halves(tmp_path, tmp_path)[1]) == ["dev.jsonl"]


def test_books_with_such_words_in_their_names_are_no_splits(tmp_path, caplog):
    caplog.set_level("INFO")
    names = ["a.txt", "b.txt", "c.txt", "night_train.txt", "the_test.txt"]
    assert listed(tmp_path, whole(fill(tmp_path, *names))) == names
    assert "the_test.txt is named like held-out data" in caplog.text


def test_several_configurations_are_a_question(tmp_path):
    fill(tmp_path, "cola/train-0.parquet", "cola/test-0.parquet", "sst2/train-0.parquet")
    with pytest.raises(fl.UserError, match=r"2 data sets or configurations.*cola, sst2"):
        halves(tmp_path)
    assert listed(tmp_path, halves(tmp_path / "cola")[0]) == ["cola/train-0.parquet"]


def test_each_side_says_what_it_holds(tmp_path):
    for name, rows in (("train", REVIEWS[:16]), ("validation", REVIEWS[16:19]), ("test", REVIEWS[20:])):
        save(tmp_path / f"{name}.jsonl", [{"text": text, "label": n, f"{name}_id": 1} for text, n in rows])
    found = fl.train({"tokenizer.kind": "bytes"}, data=tmp_path, dry_run=True, progress=False)
    train, valid = (found["sources"][0][side] for side in ("training", "validation"))
    assert train == dict(
        name=str(tmp_path / "train.jsonl"), files=[str(tmp_path / "train.jsonl")],
        unused_files=[str(tmp_path / "test.jsonl")], fields=["text", "label"], unused_fields=["train_id"],
        read_as=["labelled texts, format json, utf-8, text from 'text', label from 'label'"],
        examples=16, labels={"0": 8, "1": 8}, targets=16, left_out=0,
    )  # fmt: skip
    assert (valid["examples"], valid["labels"], valid["unused_fields"]) == (
        3,
        {"0": 2, "1": 1},
        ["validation_id"],
    )


def test_the_last_tenth_of_running_text_names_only_its_files(tmp_path):
    train, valid = halves(fill(tmp_path, "a.jsonl", "b.jsonl"))
    assert (listed(tmp_path, train), listed(tmp_path, valid)) == (["a.jsonl", "b.jsonl"], ["b.jsonl"])
    assert (train.size, valid.size) == (270, 30)


@pytest.mark.parametrize(
    "layout", ["{split}/{label}", "{label}/{split}", "pets/seg_{split}/seg_{split}/{label}"]
)
def test_pictures_in_splits_are_labelled_by_their_classes(layout, tmp_path):
    def folders(*splits):
        return [layout.format(split=split, label=label) for split in splits for label in ("cat", "dog")]

    train, valid = halves(draw(tmp_path, *folders("train", "val", "test")))
    assert train.label_counts == valid.label_counts == {"cat": 3, "dog": 3}
    names = listed(tmp_path, train), listed(tmp_path, valid), unused(tmp_path, tmp_path)
    for found, split in zip(names, ("train", "val", "test"), strict=True):
        assert {name.rpartition("/")[0] for name in found} == set(folders(split))


def test_a_class_may_be_called_train(tmp_path):
    train, valid = halves(draw(tmp_path, "car", "test_tube", "train"))
    assert train.label_counts == {"car": 2, "test_tube": 2, "train": 2} and len(listed(tmp_path, valid)) == 3


def test_a_validation_folder_among_the_classes_is_no_class(tmp_path):
    train, valid = halves(draw(tmp_path, "cat", "dog", "held/cat", "held/dog"), tmp_path / "held")
    assert train.label_counts == valid.label_counts == {"cat": 3, "dog": 3}


def test_splits_of_pictures_without_classes_are_refused(tmp_path):
    with pytest.raises(fl.UserError, match="a folder of them for each class"):
        halves(draw(tmp_path, "train", "test"))
