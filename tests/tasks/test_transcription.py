import csv
import dataclasses
import json
import shutil

import jiwer
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

import flaxformer_lite as fl
from flaxformer_lite.data.sound import RATE, log_mel
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.runs.plan import plan_training
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.tasks.text_scores import speech_errors
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import FAMILY_SHAPES, assert_identical, metrics, random_params, tiny_model

PITCHES = {"lo": 200, "mid (a)": 1500, "hi": 6000}
OPENING = dict(
    lang_to_id={"<|en|>": 258, "<|fr|>": 259}, task_to_id={"translate": 260, "transcribe": 261},
    no_timestamps_token_id=262, forced_decoder_ids=[[1, None], [2, 260]],
    suppress_tokens=[ord("("), ord("[")],
)  # fmt: skip
FRENCH = {"train.language": "French", "parallel.strategy": "single"}


def whisper(**leaning):
    """A random model that hears a tenth of a second. `leaning` has logits to add to the languages'."""
    config = dataclasses.replace(
        FAMILY_SHAPES["whisper"], vocab_size=263, context=16, source_context=5, output_bias=bool(leaning)
    )
    params = random_params(config)
    if leaning:
        params["embedding"] = params["embedding"].at[258:260].set(0)
        params["output_bias"] = np.zeros(263, np.float32)
        params["output_bias"][258:260] = leaning["en"], leaning["fr"]
    tokenizer = ByteTokenizer(
        [f"<|{name}|>" for name in ("en", "fr", "translate", "transcribe", "notimestamps")]
    )
    files = {"generation_config.json": json.dumps(OPENING).encode()}
    return fl.Model(params, config, tokenizer.with_files(files))


def tone(hertz, seconds=0.08):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * RATE)) / RATE)).astype(np.float32)


def write_table(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)


@pytest.fixture
def folder(tmp_path):
    for split, numbers in dict(train=range(8), validation=(2.5, 4.5)).items():
        (path := tmp_path / "tones" / split).mkdir(parents=True)
        rows = [(f"{hertz}-{n}.wav", text, hertz + 5 * n) for text, hertz in PITCHES.items() for n in numbers]
        for name, _, hertz in rows:
            soundfile.write(path / name, tone(hertz), RATE, "FLOAT")
        write_table(path / "metadata.csv", [("file_name", "transcription"), *(row[:2] for row in rows)])
    return tmp_path / "tones"


def plan(data, settings=FRENCH, model=None):
    request = make_request(settings, files={"data": data}, init=model or whisper())
    return plan_training(request, RunDirectory("no-such-run"))


def test_every_form_gives_the_same_batch(folder):
    train = folder / "train"
    rows = list(csv.reader((train / "metadata.csv").open()))[1:]
    sounds = [{"bytes": (train / name).read_bytes(), "path": "gone.wav"} for name, _ in rows]
    table = {"path": ["/gone.wav"] * len(rows), "audio": sounds, "sentence": [text for _, text in rows]}
    pyarrow.parquet.write_table(pyarrow.table(table), folder / "all.parquet")
    write_table(folder / "bare.tsv", [(text, f"train\\{name}") for name, text in rows], delimiter="\t")
    lines = (json.dumps({"audio_filepath": str(train / name), "text": f" {text}\n"}) for name, text in rows)
    (folder / "manifest.jsonl").write_text("\n".join(lines))
    decoded = [
        {"audio": {"array": soundfile.read(train / name)[0], "sampling_rate": RATE}, "text": text}
        for name, text in rows
    ]
    batch = plan(train).batch(0, 0)
    for data in (folder / "all.parquet", folder / "bare.tsv", folder / "manifest.jsonl", decoded):
        assert_identical(plan(data).batch(0, 0), batch)

    mels = {log_mel(soundfile.read(train / name, dtype="float32")[0], 10, 5).tobytes(): x for name, x in rows}
    for place in np.ndindex(batch["rows"].shape):
        text, counted = mels[batch["source"][place].tobytes()], batch["weights"][place] > 0
        assert batch["tokens"][place][1:4].tolist() == [259, 261, 262]
        assert batch["targets"][place][counted].tolist() == [*text.encode(), *whisper().tokenizer.end_ids]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.wav", r"Line 26 of .*no file .*gone\.wav"),
        ("text.wav", r"text\.wav is damaged"),
        ("half.wav", r"half\.wav is cut short"),
        ("empty.wav", r"empty\.wav holds no sound"),
        ("long.wav", r"long\.wav lasts 0\.11 seconds, which is over the 0\.1 "),
        ("../../outside.wav", "lies outside"),
        ("link.wav", "lies outside"),
        ("http://127.0.0.1/a.wav", "is an address"),
    ],
)
def test_a_bad_recording_is_named_before_the_first_step(folder, name, message):
    train = folder / "train"
    (train / "text.wav").write_text("Not sound.")
    (train / "half.wav").write_bytes((train / "200-0.wav").read_bytes()[:2000])
    for path, seconds in (("empty.wav", 0), ("long.wav", 0.11), ("../../outside.wav", 0.05)):
        soundfile.write(train / path, tone(300, seconds), RATE)
    (train / "link.wav").symlink_to(folder.parent / "outside.wav")
    with (train / "metadata.csv").open("a") as file:
        file.write(f"{name},lo\n")
    with pytest.raises(fl.UserError, match=message):
        plan(folder)


def test_no_recording_is_both_trained_and_validated_on(folder):
    shutil.copy(folder / "validation/200-2.5.wav", folder / "train/200-0.wav")
    assert plan(folder).spec.train_rows.examples == 23
    rows = [("file_name", "text"), ("train/200-1.wav", "lo"), ("validation/200-4.5.wav", "lo")]
    write_table(folder / "both.csv", rows)
    with pytest.raises(fl.UserError, match="in the folders train and validation"):
        plan(folder / "both.csv")


def test_the_language_is_found_or_asked_for(folder):
    found = fl.train(data=folder, init=whisper(en=0, fr=30), out=folder.parent / "run", dry_run=True)
    assert found["method"]["Language"].startswith("fr")
    assert not found["sources"][0]["training"]["unused_files"]
    with pytest.raises(fl.UserError, match=r"unsure of the language .* 50%"):
        plan(folder, {}, whisper(en=0, fr=0))
    with pytest.raises(fl.UserError, match=r"train\.language must be one of this model's codes: en, fr"):
        plan(folder, {"train.language": "de"})


def test_the_model_and_the_data_must_both_be_for_speech(folder, text):
    with pytest.raises(fl.UserError, match="hears none"):
        plan(folder, {}, tiny_model())
    with pytest.raises(fl.UserError, match="holds running text"):
        plan(text)


@pytest.mark.parametrize(
    ("output", "reference", "wer", "cer"),
    [
        ("Seven.", "seven", 0, 0),
        ("“Well—it’s fine!”", "well it's fine", 0, 0),
        ("7", "seven", 1, 1),
        ("35 or 5 or 5", "3.5 or -5 or 5%", 3 / 5, 3 / 15),
        ("were", "we're", 1, 1 / 5),
        ("कल", "काल", 1, 1 / 3),
        ("今天 天汽好。", "今天天气好", 1 / 5, 1 / 5),
        ("", "a b", 1, 1),
    ],
)
def test_only_case_and_punctuation_are_forgiven(output, reference, wer, cer):
    found = speech_errors(output, reference)
    assert (found["wer"], found["cer"]) == pytest.approx((wer, cer))


@pytest.mark.slow
def test_it_learns_resumes_and_keeps_its_language(folder):
    settings = FRENCH | {"optimizer.learning_rate": 0.02, "train.steps": 60, "train.checkpoint_every": 50}
    out, again = folder.parent / "run", folder.parent / "again"
    model = fl.train(settings, data=folder, init=whisper(), out=out, progress=False)
    errors = [row["valid_wer"] for row in metrics(out) if "valid_wer" in row]
    assert errors[0] >= 1 and errors[-1] == 0
    assert model.tokenizer.generation["language"] == "fr"
    assert model.tokenizer.generation["suppress_tokens"] == [ord("[")]

    files, texts = [f"{hertz}-2.5.wav" for hertz in PITCHES.values()], ["lo lo lo", "mid a", "ho"]
    outputs = model.transcribe([folder / "validation" / name for name in files])
    assert outputs == list(PITCHES)
    write_table(other := folder / "validation/other.csv", [("path", "text"), *zip(files, texts, strict=True)])
    scores, plain = fl.evaluate(model, data=other), ["lo", "mid a", "hi"]
    assert (scores["wer"], scores["cer"]) == pytest.approx((jiwer.wer(texts, plain), jiwer.cer(texts, plain)))
    assert scores["language"] == "fr"
    other.unlink()

    shutil.copytree(out, again)
    shutil.rmtree(again / "checkpoints/60")
    fl.train(settings, out=again, data=folder, progress=False)
    assert_identical(*(fl.load(run, checkpoint=60).params for run in (out, again)))
    soundfile.write(folder / "train/200-0.wav", tone(201), RATE, "FLOAT")
    with pytest.raises(fl.UserError, match="its training text is not"):
        fl.train({"train.steps": 130}, out=out, data=folder, progress=False)
