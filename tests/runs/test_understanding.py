"""A run says what it understood, and a dry run shows what the model will see."""

import json
import logging

import jax
import pytest
from PIL import Image

import flaxformer_lite as fl
from flaxformer_lite.api import default_out
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.encoding import encoder_ids
from flaxformer_lite.runs.events import Event
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.views.progress import ProgressView
from tests.helpers import TINY, sets

BYTES = {"tokenizer.kind": "bytes"}
REVIEWS = [
    {"id": i, "review": f"Film {i} was {'fine' if i % 4 else 'dull'}.", "label": int(i % 4 > 0)}
    for i in range(40)
]


def dry(data, overrides=BYTES, **arguments):
    return fl.train(data=data, overrides=overrides, dry_run=True, progress=False, **arguments)


@pytest.fixture
def table(tmp_path):
    for name, rows in dict(train=REVIEWS[:32], validation=REVIEWS[32:], test=REVIEWS[:3]).items():
        lines = ["id,review,label", *(",".join(map(str, row.values())) for row in rows)]
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / f"data/{name}.csv").write_text("\n".join(lines))
    return tmp_path / "data"


def test_a_dry_run_names_the_files_fields_splits_and_labels_and_writes_nothing(table, tmp_path, invoke):
    words = ["train", "--data", table, "--out", tmp_path / "run", "--dry-run", *sets(BYTES)]
    found = json.loads(invoke(*words, "--json"))
    train, valid = (found["sources"][0][side] for side in ("training", "validation"))
    assert (found["task"], found["task_is_detected"]) == ("classification", True)
    assert (train["files"], valid["files"]) == ([f"{table}/train.csv"], [f"{table}/validation.csv"])
    assert train["unused_files"] == [f"{table}/test.csv"]
    assert (train["fields"], train["unused_fields"]) == (["review", "label"], ["id"])
    assert (train["labels"], valid["labels"]) == ({"0": 8, "1": 24}, {"0": 2, "1": 6})
    assert len(found["examples"]) == 2
    for example in found["examples"]:
        assert example["label"] == ("⟦1⟧" if "fine" in example["tokens"]["text"] else "⟦0⟧")
    said = invoke(*words)
    assert "'0' 8 + 2, '1' 24 + 6" in said and "Fields not used: 'id'" in said and "Example 2" in said
    assert not (tmp_path / "run").exists()


def test_only_the_counted_tokens_are_marked():
    prompts = [{"prompt": f"Q{i}:", "completion": f" é{i}"} for i in range(10)]
    for example in dry(prompts)["examples"]:
        i, tokens = example["tokens"]["text"].partition("Q")[2][0], example["tokens"]
        assert tokens["text"] == f"</s>Q{i}:⟦ é{i}</s>⟧"
        assert tokens["counted"] == [False] * 4 + [True] * 5
    for example in dry(prompts, task="translation")["examples"]:
        assert example["tokens"]["text"] == f"</s>⟦ é{example['source']['text'][1]}</s>⟧"


def test_a_dry_run_reads_no_weights_and_says_the_step_that_init_takes(run, monkeypatch):
    monkeypatch.setattr(
        "flaxformer_lite.storage.snapshot._reading", lambda *_: pytest.fail("Weights were read.")
    )
    choices = [{"prompt": f"{i}?", "chosen": "y", "rejected": "n"} for i in range(8)]
    found = dry(choices, {"lora.rank": 2, "model.context": 64}, init=run)
    assert found["init"]["step"] == 60
    assert found["trained_parameters"] == 2 * (4 * (32 + 32) + 2 * (32 + 128))
    assert found["examples"][0]["chosen"]["text"].endswith("⟦y</s>⟧")
    assert found["examples"][0]["rejected"]["text"].endswith("⟦n</s>⟧")


def test_a_run_begins_by_saying_the_same(text, tmp_path, caplog):
    def stop(event):
        raise InterruptedError

    with caplog.at_level(logging.INFO, "flaxformer_lite"), pytest.raises(InterruptedError):
        fl.train(data=text, out=tmp_path / "run", overrides=TINY, callbacks=[stop], progress=False)
    assert "Task: language modelling (detected" in caplog.text and f"Training: {text} (" in caplog.text
    assert "Validation: held out" in caplog.text and "all train" in caplog.text


def test_labels_for_a_decoder_are_asked_about(table, run, tmp_path):
    with pytest.raises(UserError, match="holds texts with labels, and this model is a decoder"):
        dry(table, BYTES | {"model.layers": 4})
    assert dry(table, BYTES | {"model.layers": 4}, task="completion")["task"] == "completion"
    for number in range(12):
        (folder := tmp_path / "pictures" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number, 0, 0)).save(folder / f"{number}.png")
    with pytest.raises(UserError, match="A classifier is an encoder alone"):
        dry(tmp_path / "pictures", {}, init=run)
    assert dry(tmp_path / "pictures", {})["examples"][0]["picture"] == "32 × 32 pixels"


def test_numbers_for_named_labels_are_spelt_out(caplog):
    config = fl.ModelConfig(vocab_size=258, width=8, layers=0, encoder_layers=1, labels=("good", "negative"))
    model = fl.Model(fl.init(jax.random.key(0), config), config, ByteTokenizer())
    fl.evaluate(model, data=[{"text": "a", "label": 1}, {"text": "b", "label": 0}])
    assert "0 as 'good', 1 as 'negative'" in caplog.text


@pytest.mark.parametrize(
    ("first", "second", "kept"), [(2, 3, (2, 3)), (9, 2, (6, 2)), (1, 9, (1, 7)), (9, 7, (4, 4))]
)
def test_of_two_texts_the_longer_is_cut_first(first, second, kept):
    ids, was_cut, _ = encoder_ids(ByteTokenizer(), ("a" * first, "b" * second), 10)
    assert ids == [97] * kept[0] + [256] + [98] * kept[1] + [256] and was_cut == (first + second > 8)


def test_the_progress_line_is_one_mean_throughout(capsys, monkeypatch):
    monkeypatch.setattr("flaxformer_lite.views.progress._Lines.seconds", -1)
    view, losses = ProgressView(), [9.0 - step / 2 for step in range(14)]
    view(Event(kind="start", step=0, steps=14, metrics={}))
    for step, loss in enumerate(losses, 1):
        view(Event(kind="step", step=step, steps=14, metrics={"train_loss": loss}))
        if step == 10:
            view(Event(kind="log", step=step, steps=14, metrics={"train_loss": sum(losses[:10]) / 10}))
    shown = [float(line.split()[-1]) for line in capsys.readouterr().err.splitlines()]
    assert shown == [sum(recent := losses[max(0, n - 10) : n]) / len(recent) for n in range(1, 15)]


def test_models_that_differ_after_a_dot_get_their_own_folders():
    names = ["Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-1.5B", "a/opus@refs/pr/4", "a/other@refs/pr/4"]
    assert [default_out(None, "talk.v2.jsonl", name) for name in names] == [
        f"runs/{name}-talk" for name in ("Qwen2_5-0_5B", "Qwen2_5-1_5B", "opus_pr4", "other_pr4")
    ]


def test_an_error_recommends_only_commands_that_exist(model):
    with pytest.raises(UserError, match=r"Use generate or chat\.$"):
        model.embed(["a"])


def test_tuning_a_run_on_its_own_data_gets_a_folder_of_its_own():
    assert default_out(None, "poems.txt", "runs/poems") == "runs/poems-tuned"
