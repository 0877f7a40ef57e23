"""Against transformers in float32: tiny random models of every variant, then real weights."""

import itertools

import jax
import numpy as np
import pytest
import torch
import transformers as hf

import flaxformer_lite as fl
from flaxformer_lite.inference.model import prompt_ids
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.tokenizing.sentencepiece import train_sentencepiece
from tests.helpers import FAMILY_SHAPES, ids, random_params, story

GPT2 = dict(vocab_size=50, n_embd=16, n_head=4, n_layer=2, n_positions=48, bos_token_id=0, eos_token_id=0)
LLAMA = dict(
    vocab_size=50,
    hidden_size=32,
    num_attention_heads=4,
    num_hidden_layers=2,
    intermediate_size=24,
    max_position_embeddings=48,
)
T5 = dict(
    vocab_size=50,
    d_model=16,
    d_kv=6,
    num_heads=2,
    num_layers=2,
    d_ff=24,
    relative_attention_num_buckets=8,
    relative_attention_max_distance=20,
    decoder_start_token_id=0,
)
LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
TINY = {
    "gpt2": hf.GPT2Config(**GPT2),
    "gpt2 untied, unscaled": hf.GPT2Config(
        **GPT2, tie_word_embeddings=False, scale_attn_weights=False, n_inner=20, activation_function="gelu"
    ),
    "llama": hf.LlamaConfig(**LLAMA),
    "llama grouped, tied, biased": hf.LlamaConfig(
        **LLAMA,
        num_key_value_heads=2,
        head_dim=6,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
    ),
    "llama 3": hf.LlamaConfig(**LLAMA, rope_parameters=LLAMA3),
    "mistral": hf.MistralConfig(**LLAMA, num_key_value_heads=1, sliding_window=5),
    "t5": hf.T5Config(**T5),
    "t5 1.1": hf.T5Config(
        **T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False, num_decoder_layers=3
    ),
}
REAL = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "google-t5/t5-small",
    "google/flan-t5-small",
]
PROMPTS = [
    "translate English to German: The house by the river is very old, and nobody lives there.",
    "Once upon a time",
    "Question: why is the café's sky blue? Answer:",
]
SENTENCES = [
    "A man rides a red bicycle down the street.",
    "Two dogs are playing in the snow.",
    "Thank you.",
    "The committee will publish its report on the new railway next spring.",
    "A little girl in a pink dress is climbing the stairs of a wooden house.",
]


def auto_class(config):
    return hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM


def their_model(name):
    return (
        auto_class(hf.AutoConfig.from_pretrained(name))
        .from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
        .eval()
    )


def assert_same_numbers(ours, theirs, tokens, tolerance):
    """Logits, and every layer's attention weights."""
    source = tokens[:, ::-1][:, 2:].copy() if ours.config.encoder_layers else None
    inputs = dict(input_ids=tokens) if source is None else dict(input_ids=source, decoder_input_ids=tokens)
    with torch.no_grad():
        expected = theirs(
            **{name: torch.tensor(x).long() for name, x in inputs.items()}, output_attentions=True
        )
    logits, seen = jax.jit(lambda p: fl.probe(p, ours.config, tokens, source=source, capture="*.weights"))(
        ours.params
    )
    print(f"largest difference in logits: {np.abs(logits - expected.logits.numpy()).max():.1e}")
    np.testing.assert_allclose(logits, expected.logits, atol=tolerance, rtol=0)
    names = {"attentions": "decoder.{}.attention"}
    if source is not None:
        names = {
            "decoder_attentions": "decoder.{}.attention",
            "encoder_attentions": "encoder.{}.attention",
            "cross_attentions": "decoder.{}.cross_attention",
        }
    assert len(seen) == sum(len(expected[key]) for key in names)
    for key, name in names.items():
        attending = (layer for layer in itertools.count() if ours.config.mixer_of(layer) == "attention")
        for layer, weights in zip(attending, expected[key], strict=False):
            np.testing.assert_allclose(seen[name.format(layer) + ".weights"], weights, atol=1e-4)


@pytest.mark.parametrize("variant", TINY)
def test_tiny_models_load(variant, tmp_path):
    torch.manual_seed(0)
    theirs = auto_class(TINY[variant]).from_config(TINY[variant], attn_implementation="eager").eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    assert_same_numbers(fl.load(tmp_path), theirs, ids(2, 40, below=50), 1e-4)


@pytest.mark.parametrize(
    "shape", [name for name, c in FAMILY_SHAPES.items() if c.layers and not (c.mel_bins or c.vision_layers)]
)
def test_tiny_exports_load_in_transformers(shape, tmp_path):
    tokenizer = ByteTokenizer() if shape in ("gpt2", "t5") else train_sentencepiece([story()], 9999, 320)
    ours = fl.Model(random_params(FAMILY_SHAPES[shape]), FAMILY_SHAPES[shape], tokenizer)
    fl.export(ours, out=tmp_path)
    assert_same_numbers(ours, their_model(tmp_path), ids(2, 30), 1e-4)
    text, theirs = "The cat:\n\n  </s> naïve 日本\t", hf.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(text).input_ids == prompt_ids(ours, [text])[0]
    assert theirs.decode(theirs(text).input_ids, skip_special_tokens=True) == text


def their_text(theirs, name, prompts, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(
        name, padding_side="right" if theirs.config.is_encoder_decoder else "left"
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    out = theirs.generate(**inputs, do_sample=False, **options)
    out = out if theirs.config.is_encoder_decoder else out[:, inputs.input_ids.shape[1] :]
    return tokenizer.batch_decode(out, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("name", [REAL[0], *(pytest.param(n, marks=pytest.mark.large) for n in REAL[1:])])
def test_real_weights(name):
    ours, theirs = fl.load(name), their_model(name)
    assert_same_numbers(ours, theirs, np.array([ours.tokenizer.encode(PROMPTS[0])]), 2e-3)
    expected = their_text(theirs, name, PROMPTS, max_new_tokens=50)
    assert ours.generate(PROMPTS, max_tokens=50, temperature=0) == expected
    assert ours.generate(PROMPTS[1:2], max_tokens=50, temperature=0) == expected[1:2]


@pytest.mark.large
def test_real_t5_beam_translations():
    name, prompts = (
        "google-t5/t5-small",
        [f"translate English to German: {sentence}" for sentence in SENTENCES],
    )
    assert fl.load(name).translate(prompts, beam=4) == their_text(
        their_model(name), name, prompts, num_beams=4, max_new_tokens=60
    )


@pytest.mark.large
def test_real_chat_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, question = fl.load(name), "What is the capital of France?"
    messages = [{"role": "user", "content": question}]
    assert (
        prompt_ids(ours, [question], chat=True)[0]
        == hf.AutoTokenizer.from_pretrained(name).apply_chat_template(messages, add_generation_prompt=True)[
            "input_ids"
        ]
    )
    assert "Paris" in ours.generate([question], chat=True, temperature=0, max_tokens=20)[0]


def test_a_lora_run_of_distilgpt2_exports(text, tmp_path):
    settings = {"lora.rank": 4, "train.steps": 2, "train.batch_size": 2, "train.sequence_length": 32}
    (tmp_path / "valid.txt").write_text(story(1, lines=5), encoding="utf-8")
    tuned = fl.train(
        init=REAL[0], data=text, valid_data=tmp_path / "valid.txt", out=tmp_path / "run", overrides=settings
    )
    fl.export(tuned, out=tmp_path / "export")
    assert_same_numbers(tuned, their_model(tmp_path / "export"), ids(1, 12, below=50_000), 2e-3)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "export")(
        PROMPTS[2]
    ).input_ids == tuned.tokenizer.encode(PROMPTS[2])
