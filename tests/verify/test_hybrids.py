"""Qwen3.5, LFM2, Gemma 4 and SmolLM3 against transformers, PEFT and llama.cpp."""

import copy
import dataclasses
import json

import jax
import numpy as np
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

import flaxformer_lite as fl
from flaxformer_lite.pretrained.tokenizer_export import tokenizer_files
from flaxformer_lite.tokenizing.chat import render, with_template
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import ids, random_params
from tests.pretrained.test_hybrids import LFM2, QWEN3_5
from tests.verify.peers import assert_agrees, loaded, perturbed
from tests.verify.test_conversations import TALK, llama_server, needs_llama_cpp
from tests.verify.test_families import CAUSAL, TINY

TOKENS = 3 + ids(2, 70, below=47)
TOWER = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=32, patch_size=2)


def logits(model, **options):
    return np.asarray(jax.jit(lambda p: fl.forward(p, model.config, TOKENS, **options))(model.params))


def their_logits(model, tokens=TOKENS):
    return model(torch.tensor(tokens)).logits.detach()


@pytest.fixture(scope="module", params=["qwen3.5", "lfm2", "gemma4", "smollm3, yarn"])
def base(request, tmp_path_factory):
    """A checkpoint laid out as the published ones are, and not as transformers would save it."""
    folder = tmp_path_factory.mktemp("hybrid")
    if request.param == "lfm2":
        perturbed(CAUSAL, hf.Lfm2Config(**(settings := LFM2))).save_pretrained(folder)
    elif request.param in TINY:
        sizes = dict(vocab_size=320, max_position_embeddings=128, eos_token_id=256)
        settings = TINY[request.param][1].to_dict() | sizes
        if request.param == "gemma4":
            text = settings | dict(vocab_size_per_layer_input=320)
            settings = dict(model_type="gemma4", text_config=text, vision_config=None, audio_config=None)
        perturbed(CAUSAL, hf.AutoConfig.for_model(**copy.deepcopy(settings))).save_pretrained(folder)
    else:
        settings = QWEN3_5 | dict(vision_config=TOWER)
        perturbed(hf.AutoModelForImageTextToText, hf.Qwen3_5Config(**settings)).save_pretrained(folder)
        weights = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(32, 64)}
        assert "model.language_model.layers.0.linear_attn.A_log" in weights
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").unlink()
    for name, content in tokenizer_files(with_template(ByteTokenizer()), for_encoder=False).items():
        (folder / name).write_bytes(content)
    return folder


def test_whole_token_by_token_packed_and_exported(base, tmp_path):
    ours, theirs = fl.load(base), loaded(CAUSAL, base)
    assert_agrees(logits(ours), expected := their_logits(theirs))

    decode = jax.jit(lambda tokens, cache: fl.decode(ours.params, ours.config, tokens, cache))
    cache, pieces = fl.init_cache(ours.params, ours.config, batch=2), []
    for token in np.split(TOKENS, 70, axis=1):
        newest, cache = decode(token, cache)
        pieces.append(newest)
    assert_agrees(np.concatenate(pieces, axis=1), expected)

    apart = torch.cat([their_logits(theirs, text) for text in np.split(TOKENS, [9, 11], axis=1)], dim=1)
    assert_agrees(logits(ours, segments=np.repeat([[1, 2, 3]] * 2, [9, 2, 59], axis=1)), apart)

    fl.export(ours, out=tmp_path)
    assert_agrees(their_logits(loaded(CAUSAL, tmp_path)), expected)


def test_adapters_learn_conversations_and_go_to_peft_and_back(base, tmp_path):
    settings = {"train.steps": 2, "train.batch_size": 2, "lora.rank": 2, "optimizer.learning_rate": 0.03}
    settings |= {"parallel.strategy": "single", "data.overlap": True}
    tuned = fl.train(settings, init=base, data=[{"messages": TALK[:2]}] * 9, out=tmp_path / "run")
    fl.export(tmp_path / "run", out=tmp_path / "adapter", format="peft")
    before = their_logits(theirs := loaded(CAUSAL, base))
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    assert abs(their_logits(theirs) - before).max() > 0.01
    assert_agrees(logits(tuned), their_logits(theirs))
    assert_agrees(logits(fl.load(tmp_path / "adapter")), their_logits(theirs))

    prompt = torch.tensor([render(tuned.tokenizer, TALK[:3], reply=True)])
    unspelt = list(range(258, 320))
    reply = theirs.generate(
        prompt, max_new_tokens=6, do_sample=False, suppress_tokens=unspelt, eos_token_id=256
    )
    expected = tuned.tokenizer.decode_written(reply[0, prompt.shape[1] :].tolist())
    assert tuned.chat(TALK[:3], max_tokens=6) == expected


WIDE = fl.ModelConfig(
    vocab_size=258, width=64, heads=2, kv_heads=1, layers=3, context=64, activation="silu", gated=True
)
FOR_GGUF = {
    "qwen3.5": dict(
        mixers=("delta", "attention"), attention_gate=True, rotary_fraction=0.5,
        delta_heads=6, delta_key_heads=2,
    ),
    "lfm2": dict(mixers=("convolution", "attention"), convolution_size=3),
}  # fmt: skip


@needs_llama_cpp
@pytest.mark.parametrize("family", FOR_GGUF)
def test_llama_cpp_gives_our_probabilities(family, tmp_path):
    config, tokens = dataclasses.replace(WIDE, **FOR_GGUF[family]), ids(1, 21, below=128)
    params = random_params(config)
    params["output"] = params["output"].at[128:].set(0)  # The server holds back half a character.
    fl.export(fl.Model(params, config, ByteTokenizer()), out=tmp_path / "a.gguf", format="gguf")
    with llama_server(tmp_path / "a.gguf") as client:
        asked = dict(prompt=tokens[0].tolist(), n_predict=3, n_probs=5, temperature=0)
        written = client.post("../completion", body=asked, cast_to=object)["completion_probabilities"]
    tokens = np.hstack([tokens, [[token["id"] for token in written[:2]]]])
    expected = jax.nn.log_softmax(jax.jit(fl.forward, static_argnums=1)(params, config, tokens))[0, -3:]
    for token, ours in zip(written, np.asarray(expected), strict=True):
        best = token["top_logprobs"]
        np.testing.assert_allclose([x["logprob"] for x in best], ours[[x["id"] for x in best]], atol=0.02)


@needs_llama_cpp
def test_llama_cpp_splits_words_as_qwen3_5_does(tmp_path):
    """It keeps a combining mark with its letter, where Qwen 3 does not."""
    vocab = {
        name: number for number, name in enumerate([*sorted(ByteLevel.alphabet()), "qÌ", "<|endoftext|>"])
    }
    config, text = dataclasses.replace(WIDE, **FOR_GGUF["qwen3.5"]), "a q\u0301 12"
    fl.export(fl.Model(random_params(config), config, ByteTokenizer()), out=tmp_path)
    (theirs := hf.Qwen3_5Tokenizer(vocab=vocab, merges=[("q", "Ì")])).save_pretrained(tmp_path)
    fl.export(tmp_path, out=tmp_path / "a.gguf", format="gguf")
    with llama_server(tmp_path / "a.gguf") as client:
        found = client.post("../tokenize", body={"content": text}, cast_to=object)["tokens"]
    assert found == theirs.encode(text) and vocab["qÌ"] in found
