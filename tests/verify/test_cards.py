"""The lines of every kind of model card are run, and must give the model that was exported."""

import contextlib
import dataclasses
import re
import shlex

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard

import flaxformer_lite as fl
from flaxformer_lite.tokenizing.chat import render, with_template
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import FAMILY_SHAPES, random_params
from tests.verify.peers import assert_agrees
from tests.verify.test_conversations import llama_server, needs_llama_cpp

SHAPES = FAMILY_SHAPES | {
    "embedder": dataclasses.replace(FAMILY_SHAPES["bert"], masked_head=False, output_bias=False),
    "chat": dataclasses.replace(FAMILY_SHAPES["llama"], context=128),
}
LORA = {"lora.rank": 2, "train.steps": 2, "train.batch_size": 2, "parallel.strategy": "single"}
LORA |= {"optimizer.learning_rate": 0.05, "optimizer.warmup_steps": 0}
PAIRS = [{"source": f"a {n}", "target": f"b {n}"} for n in range(40)]


def random_model(shape):
    tokenizer = with_template(ByteTokenizer()) if shape == "chat" else ByteTokenizer()
    return fl.Model(random_params(SHAPES[shape]), SHAPES[shape], tokenizer)


def lines_of(path):
    return re.search(r"```\w+\n(.*?)```", ModelCard.load(path).text, re.DOTALL)[1]


def assert_the_card_loads(model, folder):
    names = {}
    with contextlib.chdir(folder.parent):
        exec(lines_of(folder / "README.md"), names)
    config, theirs, tokens = model.config, names["model"].eval(), np.array([[5, 9, 70, 3]])
    if config.patch_size or config.mel_bins:
        assert "processor" in names
    elif not (config.layers or config.labels or config.masked_head):
        assert_agrees(model.embed(["A cat"]), theirs.encode(["A cat"]))
    else:
        both = config.layers and config.encoder_layers
        more = dict(decoder_input_ids=torch.tensor(tokens), use_cache=False) if both else {}
        ours = fl.forward(model.params, config, tokens, source=tokens if both else None)
        assert_agrees(ours, theirs(input_ids=torch.tensor(tokens), **more).logits)
    return names


@pytest.mark.parametrize(
    "shape", ["llama", "chat", "t5", "bert", "bert, tags", "distilbert", "embedder", "vit", "whisper"]
)
def test_the_lines_of_a_whole_models_card(shape, tmp_path):
    fl.export(model := random_model(shape), out=(out := tmp_path / 'it\'s "ours"'))
    names = assert_the_card_loads(model, out)
    if shape == "chat":
        assert names["inputs"]["input_ids"].tolist() == [
            render(model.tokenizer, names["messages"], reply=True)
        ]


@pytest.mark.parametrize("shape", ["llama", "t5", "embedder"])
def test_the_lines_of_an_adapters_card(shape, tmp_path):
    fl.export(random_model(shape), out=tmp_path / "base")
    task = "contrastive" if shape == "embedder" else None
    fl.train(LORA, init=tmp_path / "base", data=PAIRS, task=task, out=tmp_path / "run", progress=False)
    fl.export(model := fl.load(tmp_path / "run", checkpoint="latest"), out=tmp_path / "out", format="peft")
    names = assert_the_card_loads(model, tmp_path / "out")
    if shape == "llama":  # It learnt to go on from a line's end.
        assert names["inputs"]["input_ids"].tolist() == [[256, *b"Your text\n"]]


@needs_llama_cpp
def test_the_command_of_a_gguf_files_card(tmp_path):
    fl.export(random_model("chat"), out=tmp_path / "it's ours.gguf", format="gguf")
    *command, file = shlex.split(lines_of(tmp_path / "it's ours.README.md"))
    assert command == ["llama-server", "-m"]
    with llama_server(tmp_path / file) as client:
        assert client.post("../tokenize", body={"content": "ab"}, cast_to=object)["tokens"] == [97, 98]
