"""Tuning on sound and pictures, against transformers and PEFT."""

import csv
import dataclasses
import json
import subprocess

import numpy as np
import peft
import pytest
import soundfile
import soxr
import torch
import transformers as hf

import flaxformer_lite as fl
from tests.helpers import metrics

WHISPER = "openai/whisper-tiny"
NO_RETRY = {"compression_ratio_threshold": 100}
"""A random model repeats itself, and would then be sampled."""


@pytest.mark.large
@pytest.mark.parametrize("lora", [{}, {"lora.rank": 4}])
def test_a_tuned_whisper_has_the_loss_and_the_words_that_transformers_finds(tmp_path, lora, monkeypatch):
    texts = {"a.wav": "Bonjour, comment allez-vous ?", "b.wav": "Je vais très bien, merci beaucoup."}
    for split, (name, text) in zip(("train", "validation"), texts.items(), strict=True):
        (folder := tmp_path / "data" / split).mkdir(parents=True)
        subprocess.run(["espeak-ng", "-v", "fr", "-w", folder / name, text], check=True)
        with (folder / "metadata.csv").open("w", encoding="utf-8") as file:
            csv.writer(file).writerows([("file_name", "transcription"), (name, text)])
    torch.manual_seed(0)  # Whisper's own tokenizer and settings, around a small model.
    sizes = dict(d_model=12, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8)
    config = hf.AutoConfig.from_pretrained(WHISPER, **sizes, max_target_positions=24, init_std=0.3)
    small, start = hf.WhisperForConditionalGeneration(config), tmp_path / "start"
    small.generation_config = hf.GenerationConfig.from_pretrained(WHISPER, max_length=24)
    for each in (small, hf.AutoProcessor.from_pretrained(WHISPER)):
        each.save_pretrained(start)
    settings = {"train.steps": 2, "train.language": "fr", "optimizer.learning_rate": 0.03} | lora
    settings["parallel.strategy"] = "single"
    model = fl.train(settings, init=start, data=tmp_path / "data", out=tmp_path / "run", progress=False)
    before, after = (row["valid_loss"] for row in metrics(tmp_path / "run") if "valid_loss" in row)
    fl.export(tmp_path / "run", out=tmp_path / "export")

    load = hf.WhisperForConditionalGeneration.from_pretrained
    exported, processor = load(tmp_path / "export"), hf.AutoProcessor.from_pretrained(tmp_path / "export")
    sound = soxr.resample(*soundfile.read(folder / name, dtype="float32"), 16_000)
    features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    processor.tokenizer.set_prefix_tokens("fr", "transcribe")
    ids = torch.tensor([processor.tokenizer(f" {text}").input_ids])
    labels = torch.where(torch.arange(ids.shape[1]) < 4, -100, ids)[:, 1:]
    peers = [(load(start), before), (exported, after)]
    if lora:
        fl.export(tmp_path / "run", out=tmp_path / "adapter", format="peft")
        peers.append((peft.PeftModel.from_pretrained(load(start), tmp_path / "adapter"), after))
        monkeypatch.chdir(tmp_path)
        card = (tmp_path / "adapter/README.md").read_text()
        exec(card.partition("```python\n")[2].partition("```")[0], made := {})
        assert made["model"].generation_config.language == "fr"
        assert fl.load(tmp_path / "adapter").tokenizer.generation["language"] == "fr"
    with torch.no_grad():
        for peer, loss in peers:
            found = peer(input_features=features, decoder_input_ids=ids[:, :-1], labels=labels).loss
            np.testing.assert_allclose(loss, found, rtol=1e-4)
    assert abs(after - before) > 0.01 and exported.generation_config.language == "fr"
    (theirs,) = processor.batch_decode(
        exported.generate(features, max_new_tokens=3), skip_special_tokens=True
    )
    files = {"generation_config.json": json.dumps(model.tokenizer.generation | NO_RETRY).encode()}
    (ours,) = dataclasses.replace(model, tokenizer=model.tokenizer.with_files(files)).transcribe(
        [folder / name]
    )
    assert theirs.strip() and ours.startswith(theirs.strip())
