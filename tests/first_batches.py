"""What each task makes of its files: the resolved recipe, and hashes of its first batches.

`python -m tests.first_batches` prints them as fixtures/first_batches.json holds them.
"""

import contextlib
import csv
import gzip
import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet

import flaxformer_lite as fl
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.runs.plan import plan_training
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks.facts import Step
from flaxformer_lite.tasks.scoring import task_batch
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import FAMILY_SHAPES, ids, number_pairs, random_params, story
from tests.servers import write_shards


class Lengths(fl.Task):
    fields = ("source", "target")

    def example(self, record, tokenizer):
        return {"tokens": tokenizer.encode(record["source"]), "length": len(record["target"])}

    def loss(self, model, batch):
        return (model.states(batch)[:, :1, 0] - batch["length"][:, None]) ** 2


NEW = {"tokenizer.kind": "bytes"}
CASES = {
    "text": (NEW, dict(data="story.txt")),
    "folder with splits": (NEW, dict(data="corpus")),
    "pattern": (NEW, dict(data="shards/*.jsonl")),
    "stream": (NEW | {"data.stream": True}, dict(data="shards")),
    "token ids": (NEW, dict(data="train.bin")),
    "mixture": (NEW | {"data.weights": [3, 1]}, dict(data=["story.txt", "chats.jsonl"])),
    "own batches": (NEW, dict(data=lambda step: ids(2, 9, seed=step))),
    "completion": (NEW, dict(data="completions.parquet")),
    "instructions": (NEW, dict(data="instructions.json")),
    "chat": (NEW, dict(data="chats.jsonl")),
    "translation": (NEW, dict(source="numbers.fr", target="numbers.en")),
    "translation from a table": (NEW, dict(data="pairs.tsv")),
    "classification": (NEW, dict(data="labels.csv")),
    "scores": (NEW, dict(data="scores.csv")),
    "pictures": ({}, dict(data="pictures")),
    "contrastive": (NEW, dict(data="pairs.tsv", task="contrastive")),
    "masked": (NEW, dict(data="story.txt", task="masked")),
    "spans": (NEW, dict(data="story.txt", task="spans")),
    "own task": (NEW, dict(data="pairs.tsv", task=Lengths)),
    "lora": ({"lora.rank": 2}, dict(data="chats.jsonl", init="base")),
    "preference": ({"model.context": 96}, dict(data="preferences.jsonl", init="base")),
    "reward": ({}, dict(data="problems.jsonl", init="base", reward="answer")),
    "distillation": ({}, dict(data="story.txt", teacher="base")),
    "on-policy distillation": ({}, dict(data="prompts.jsonl", init="base", teacher="base")),
}


def write_files(folder):
    pairs = number_pairs(count=120)

    def lines(name, make):
        (folder / name).write_text("".join(json.dumps(make(*pair)) + "\n" for pair in pairs))

    def table(name, header, make, **dialect):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file, **dialect).writerows([header, *(make(*pair) for pair in pairs)])

    (folder / "corpus").mkdir(parents=True)
    (folder / "story.txt").write_text(story(), encoding="utf-8")
    (folder / "corpus/train.txt.gz").write_bytes(gzip.compress(story(1).encode()))
    (folder / "corpus/valid.txt").write_text(story(2, 40), encoding="utf-8")
    (folder / "corpus/test.txt").write_text(story(3, 40), encoding="utf-8")
    write_shards(folder / "shards", 20)
    ids(9000, below=256).astype("<u2").tofile(folder / "train.bin")
    for side, name in enumerate(("numbers.fr", "numbers.en")):
        (folder / name).write_text("".join(pair[side] + "\n" for pair in pairs))
    roles = "user", "assistant"
    lines(
        "chats.jsonl",
        lambda *pair: {"messages": [dict(role=r, content=c) for r, c in zip(roles, pair, strict=True)]},
    )
    lines("preferences.jsonl", lambda a, b: dict(prompt=a, chosen=b, rejected=a))
    lines("problems.jsonl", lambda a, b: dict(prompt=a[:9], answer=len(b)))
    lines("prompts.jsonl", lambda a, _: dict(prompt=a[:9]))
    (folder / "instructions.json").write_text(json.dumps([dict(instruction=a, output=b) for a, b in pairs]))
    records = pyarrow.Table.from_pylist([dict(prompt=a, completion=b) for a, b in pairs])
    pyarrow.parquet.write_table(records, folder / "completions.parquet")
    table("pairs.tsv", ("source", "target"), lambda a, b: (a, b), delimiter="\t")
    table("labels.csv", ("text", "label"), lambda a, b: (a, ("even", "odd")[len(b) % 2]))
    table("scores.csv", ("sentence1", "sentence2", "score"), lambda a, b: (a, b, len(a) / 7))
    for number in range(40):
        (place := folder / "pictures" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(ids(32, 32, 3, below=256, seed=number).astype(np.uint8)).save(
            place / f"{number}.png"
        )
    fl.Model(random_params(config := FAMILY_SHAPES["llama"]), config, ByteTokenizer()).save(folder / "base")


def recorded(name, folder):
    settings, given = CASES[name]
    files = {key: value for key, value in given.items() if key in ("data", "source", "target")}
    with contextlib.chdir(folder):
        others = {key: value for key, value in given.items() if key not in files}
        # The release let equal inputs fall on both sides.
        overlap = {} if callable(given.get("data")) else {"data.overlap": True}
        request = make_request(settings, {"parallel.strategy": "single"} | overlap, files=files, **others)
        plan = plan_training(request, RunDirectory("run"))
        batches = {
            f"step {step}": (plan.batch(step, step * plan.batch_size), step, True) for step in range(2)
        }
        for number, (_, rows) in enumerate(plan.spec.validation):
            batches[f"validation {number}"] = (
                next(iter(rows.all_batches(plan.batch_size, plan.local_rows))),
                0,
                False,
            )
        hashes = {
            key: _hashes(
                _as_released(
                    task_batch(plan.spec.task, batch, Step(step, 0, is_training)),
                    plan.spec.data.splits[0][not is_training],
                )
            )
            for key, (batch, step, is_training) in batches.items()
        }
    recipe = plan.spec.recipe.settings()
    recipe |= {key: Path(recipe[key]).name for key in ("init", "teacher") if recipe[key]}
    recipe |= {
        key: recipe[key].partition(":")[2] for key in ("task", "data.function") if ":" in (recipe[key] or "")
    }
    return recipe | hashes


def _as_released(batch, dataset):
    """Labels travelled as a last token, and a contrastive batch knew only which negatives were there."""
    if "_texts" in batch:
        del batch["_matches"]
        batch["_has_negative"] = batch.pop("_texts")[..., 2] > 0
    if "scores" in batch:  # The token was the score's place among all in its split.
        known = np.array(list(map(float, dataset.label_counts)), np.float32)
        batch["labels"] = (batch["scores"][..., None] == known[None, None, None, None]).argmax(axis=-1)
        is_last = (np.diff(batch["segments"], append=0) != 0) & (batch["segments"] > 0)
        batch["scores"] = np.where(is_last, batch["scores"], known[0])
    if "pixels" in batch:
        batch["targets"] = batch.pop("labels")
    elif "labels" in batch:
        is_last = (np.diff(batch["segments"], append=0) != 0) & (batch["segments"] > 0)
        following = np.roll(batch["tokens"], -1, axis=-1) * (batch["segments"] > 0)
        batch["targets"] = np.where(is_last, batch.pop("labels"), following)
    return batch


def _hashes(batch):
    return " ".join(
        f"{name}{list(x.shape)}={hashlib.sha256(np.asarray(x, np.float32).tobytes()).hexdigest()[:8]}"
        for name, x in sorted(batch.items())
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        every = {name: recorded(name, folder) for name in CASES}
    # The first case is written whole, and each other as far as it differs.
    first = every["text"]
    short = {
        name: {key: x for key, x in one.items() if one is first or first.get(key) != x}
        for name, one in every.items()
    }
    print(json.dumps(short, indent=1))
