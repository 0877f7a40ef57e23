"""A LoRA step on sound and on pictures, beside transformers with PEFT. Both read their files in the step."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from experiments import resistors
from experiments.benchmarks.adapting import RANK, Figures, _figures, _our_times, _report
from experiments.benchmarks.contest import alone
from experiments.benchmarks.inputs import Inputs

WHISPER, SPOKEN, STEPS = "openai/whisper-tiny", "The quick brown fox jumps over the lazy dog.", 5
RECORDINGS, PICTURES = 2, 3
"""So many make a step. Three of these conversations fill one of our rows."""


def _ours(init: str, settings: dict[str, Any], records: list[dict]) -> Figures:
    return _figures(_our_times(init, settings | {"train.steps": STEPS}, records[1:], records[:1]))


def _peft(base: Any, targets: str, loss: Callable[[Any, Sequence[Any]], Any], paths: list[Path]) -> Figures:
    """A bare loop, which neither validates nor saves."""
    import peft
    import torch

    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules=targets)).train()
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer, times = torch.optim.AdamW(trained, fused=True), []
    for batch in np.array_split(np.array(paths), STEPS):
        loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    return _figures(times)


def _their_whisper(paths: list[Path]) -> Figures:
    import soundfile
    import torch
    import transformers as hf

    processor = hf.AutoProcessor.from_pretrained(WHISPER, language="en", task="transcribe")

    def loss(model: Any, batch: Sequence[Path]) -> Any:
        sounds = [soundfile.read(path, dtype="float32")[0] for path in batch]
        features = processor(sounds, sampling_rate=16_000, return_tensors="pt").input_features
        labels = torch.tensor(processor.tokenizer([SPOKEN] * len(batch)).input_ids)[:, 1:].contiguous()
        return model(input_features=features, labels=labels, use_cache=False).loss

    return _peft(hf.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER), "all-linear", loss, paths)


def _their_smolvlm(paths: list[Path]) -> Figures:
    import torch
    import transformers as hf
    from PIL import Image

    processor = hf.AutoProcessor.from_pretrained(resistors.MODEL, size={"longest_edge": 512})
    reply = {"role": "assistant", "content": [{"type": "text", "text": "2"}]}
    text = processor.apply_chat_template([*resistors.asking("a.png"), reply]).rstrip()

    def loss(model: Any, batch: Sequence[Path]) -> Any:
        inputs = processor(
            text=[text] * len(batch), images=[[Image.open(x)] for x in batch], return_tensors="pt"
        )
        assert inputs.pixel_values.shape[1] == 1
        logits = model(**inputs, use_cache=False, logits_to_keep=4).logits  # Only the reply's are made.
        return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), inputs.input_ids[:, -3:])

    base = hf.AutoModelForImageTextToText.from_pretrained(resistors.MODEL, dtype=torch.float32)
    return _peft(base, r".*text_model.*_proj", loss, paths)


def speech(inputs: Inputs) -> None:
    import soundfile

    paths = [inputs.scratch / f"{number}.wav" for number in range(RECORDINGS * STEPS + 1)]
    for number, path in enumerate(paths):
        soundfile.write(path, np.random.default_rng(number).uniform(-0.1, 0.1, 160_000), 16_000)
    settings = {"train.batch_size": RECORDINGS, "train.language": "en"}
    results = {
        "ours, float32": alone(_ours, WHISPER, settings, [{"audio": str(x), "text": SPOKEN} for x in paths]),
        "PEFT, float32": alone(_their_whisper, paths[1:]),
    }
    _report(f"LoRA on Whisper tiny, {RECORDINGS} recordings", results, {})


def pictures(inputs: Inputs) -> None:
    """No picture comes twice, so we gain nothing by keeping the tower's vectors."""
    paths = list(resistors.draw(inputs.scratch, "train", PICTURES * STEPS + 1))
    talks = [{"messages": [*resistors.asking(x), {"role": "assistant", "content": "2"}]} for x in paths]
    settings = resistors.ONE_TILE | {"train.batch_size": 1}
    results = {
        "ours, float32": alone(_ours, resistors.MODEL, settings, talks),
        "PEFT, float32": alone(_their_smolvlm, paths[1:]),
    }
    _report(f"LoRA on SmolVLM-256M, {PICTURES} pictures of one tile", results, {})
