"""Every family against transformers in float32: tiny random models loaded and exported, then real weights."""

import io
import json

import jax
import numpy as np
import pytest
import sentencepiece
import soundfile
import soxr
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

import flaxformer_lite as fl
from flaxformer_lite.data.sound import log_mel
from flaxformer_lite.inference.model import prompt_ids
from tests.helpers import ids, normal, number_pairs, story
from tests.verify.peers import assert_agrees, loaded, perturbed, picture, speech, tensors, their_pixels

SIZE = dict(vocab_size=50, hidden_size=32, num_attention_heads=4, num_hidden_layers=3, intermediate_size=24)
LLAMA = SIZE | dict(num_key_value_heads=2, max_position_embeddings=64)
YARN = dict(
    rope_type="yarn",
    rope_theta=100.0,
    factor=4.0,
    original_max_position_embeddings=16,
    beta_fast=2.0,
    beta_slow=0.2,
)
LINEAR = dict(rope_type="linear", rope_theta=500.0, factor=3.0)
BOTH = dict(
    vocab_size=50, d_model=16, encoder_layers=2, decoder_layers=1, encoder_ffn_dim=24, decoder_ffn_dim=24
)
BOTH |= dict(
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    pad_token_id=1,
    bos_token_id=0,
    eos_token_id=2,
    decoder_start_token_id=2,
)
MARKS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
MODERN = SIZE | MARKS | dict(cls_token_id=1, sep_token_id=2, norm_eps=0.03, local_attention=7)
MODERN |= dict(global_rope_theta=500.0, local_rope_theta=20.0)
DISTIL = dict(vocab_size=50, dim=16, n_heads=2, n_layers=2, hidden_dim=24)
VIT = dict(
    hidden_size=16,
    num_attention_heads=2,
    num_hidden_layers=2,
    intermediate_size=24,
    image_size=12,
    patch_size=4,
)
CAUSAL, MASKED, LABELS = (
    hf.AutoModelForCausalLM,
    hf.AutoModelForMaskedLM,
    hf.AutoModelForSequenceClassification,
)
TINY = {
    "qwen2": (CAUSAL, hf.Qwen2Config(**LLAMA, tie_word_embeddings=True)),
    "qwen3, yarn": (CAUSAL, hf.Qwen3Config(**LLAMA, head_dim=12, rms_norm_eps=0.03, rope_parameters=YARN)),
    "llama, linear": (CAUSAL, hf.LlamaConfig(**LLAMA, rope_parameters=LINEAR)),
    "gemma3": (CAUSAL, hf.Gemma3TextConfig(
        **LLAMA, head_dim=6, sliding_window=5, query_pre_attn_scalar=11, rms_norm_eps=0.03,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        rope_parameters=dict(
            full_attention=LINEAR, sliding_attention=dict(rope_type="default", rope_theta=50.0)
        ),
    )),
    "gemma4": (CAUSAL, hf.Gemma4TextConfig(
        **LLAMA | dict(num_hidden_layers=6, vocab_size_per_layer_input=50, hidden_size_per_layer_input=6),
        head_dim=6, global_head_dim=16, sliding_window=5, rms_norm_eps=0.03, final_logit_softcapping=1.5,
        layer_types=["sliding_attention", "full_attention"] * 3, num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        rope_parameters=dict(
            full_attention=LINEAR | dict(rope_type="proportional", partial_rotary_factor=0.4),
            sliding_attention=dict(rope_type="default", rope_theta=50.0),
        ),
    )),
    "smollm3, yarn": (CAUSAL, hf.SmolLM3Config(
        **LLAMA, no_rope_layer_interval=2, rope_parameters=YARN, **MARKS
    )),
    "gpt-neox": (CAUSAL, hf.GPTNeoXConfig(**SIZE, rotary_pct=0.5)),
    "neox, in series": (CAUSAL, hf.GPTNeoXConfig(**SIZE, use_parallel_residual=False, rotary_emb_base=77)),
    "mixtral": (CAUSAL, hf.MixtralConfig(**LLAMA, num_local_experts=5, sliding_window=7)),
    "bert": (hf.AutoModel, hf.BertConfig(**SIZE)),
    "bert, masked": (MASKED, hf.BertConfig(**SIZE)),
    "bert, labels": (LABELS, hf.BertConfig(**SIZE, num_labels=3)),
    "roberta, masked": (MASKED, hf.RobertaConfig(**SIZE, type_vocab_size=1)),
    "xlm-r, labels": (LABELS, hf.XLMRobertaConfig(**SIZE)),
    "distilbert, masked": (MASKED, hf.DistilBertConfig(**DISTIL)),
    "distilbert, labels": (LABELS, hf.DistilBertConfig(**DISTIL)),
    "modernbert": (hf.AutoModel, hf.ModernBertConfig(**MODERN, global_attn_every_n_layers=2)),
    "modernbert, masked": (MASKED, hf.ModernBertConfig(**MODERN, tie_word_embeddings=False)),
    "modernbert, labels": (LABELS, hf.ModernBertConfig(
        **MODERN, classifier_pooling="mean", num_labels=3,
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True),
    )),
    "bart": (hf.AutoModelForSeq2SeqLM, hf.BartConfig(**BOTH, max_position_embeddings=40)),
    "marian": (hf.AutoModelForSeq2SeqLM, hf.MarianConfig(
        **BOTH, scale_embedding=True, activation_function="swish"
    )),
    "vit": (hf.AutoModel, hf.ViTConfig(**VIT)),
    "vit, labels": (hf.AutoModelForImageClassification, hf.ViTConfig(**VIT, num_labels=5)),
    "whisper": (hf.AutoModelForSpeechSeq2Seq, hf.WhisperConfig(
        **BOTH, num_mel_bins=5, max_source_positions=6, begin_suppress_tokens=None
    )),
}  # fmt: skip
TEXTS = [
    "A warm, funny and clever film.",
    "dull",
    "The café's naïve owner left; nobody noticed for a week. " * 3,
]


def assert_same_outputs(ours, theirs):
    config, tokens = ours.config, 3 + ids(2, 30, below=47)
    real = np.arange(30) < np.array([[30], [19]])
    if config.patch_size:
        pixels = np.array(normal(2, 12, 12, 3))
        inputs, options, expected = pixels, {}, tensors(pixel_values=pixels.transpose(0, 3, 1, 2))
    elif config.mel_bins:
        mel = np.array(normal(2, 12, 5))
        inputs, options, expected = (
            tokens,
            dict(source=mel),
            tensors(input_features=mel.swapaxes(1, 2), decoder_input_ids=tokens),
        )
    elif config.layers and config.encoder_layers:
        inputs, options = tokens[:, :9], dict(source=tokens, source_mask=real)
        expected = tensors(input_ids=tokens, attention_mask=real, decoder_input_ids=tokens[:, :9])
    else:
        inputs, options, expected = tokens, dict(mask=real), tensors(input_ids=tokens, attention_mask=real)
    found, seen = jax.jit(lambda params: fl.probe(params, config, inputs, capture="*", **options))(
        ours.params
    )
    wanted, counted = theirs(**expected)[0], real if "mask" in options and not config.labels else ...
    assert_agrees(found[counted], wanted[counted])
    assert seen.keys() == set(fl.tap_names(config))


@pytest.mark.parametrize("variant", TINY)
def test_a_tiny_model_loads_and_exports(variant, tmp_path):
    kind, config = TINY[variant]
    (theirs := perturbed(kind, config)).save_pretrained(tmp_path / "theirs")
    assert_same_outputs(ours := fl.load(tmp_path / "theirs"), theirs)
    assert fl.describe(tmp_path / "theirs")["export"]["needs"] == []
    fl.export(ours, out=tmp_path / "ours")
    assert_same_outputs(ours, again := loaded(kind, tmp_path / "ours"))
    assert again.config.model_type == config.model_type
    if kind is CAUSAL:
        prompt = (3 + ids(1, 9, below=47)).tolist()
        expected = theirs.generate(
            torch.tensor(prompt), max_new_tokens=12, do_sample=False, eos_token_id=None
        )
        logits, _ = jax.jit(
            lambda p: fl.decode(
                p, ours.config, expected.numpy()[:, :-1], fl.init_cache(p, ours.config, batch=1, length=32)
            )
        )(ours.params)
        assert logits[0, 8:].argmax(-1).tolist() == expected[0, 9:].tolist()


def test_the_default_model_exports_as_a_qwen3(model, tmp_path):
    fl.export(model, out=tmp_path)
    theirs, tokenizer = loaded(CAUSAL, tmp_path), hf.AutoTokenizer.from_pretrained(tmp_path)
    tokens = tokenizer("The cat sees the old café", return_tensors="pt").input_ids
    assert theirs.config.model_type == "qwen3" and tokens.tolist() == prompt_ids(
        model, ["The cat sees the old café"]
    )
    assert_agrees(fl.forward(model.params, model.config, tokens.numpy()), theirs(tokens).logits)


def marian_files(folder):
    vocab = {"</s>": 0, "<unk>": 1, ">>eng<<": 2}
    for name, lines in zip(("source", "target"), zip(*number_pairs(), strict=True), strict=True):
        options = dict(vocab_size=22, hard_vocab_limit=False, minloglevel=2)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=(model := io.BytesIO()), **options
        )
        (folder / f"{name}.spm").write_bytes(model.getvalue())
        pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        for index in range(3, pieces.get_piece_size()):
            vocab.setdefault(pieces.id_to_piece(index), len(vocab))
    (folder / "vocab.json").write_text(json.dumps(vocab | {"<pad>": len(vocab)}))
    return hf.MarianTokenizer(*(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json")))


@pytest.mark.parametrize("beam", [1, 3])
def test_marian_translates_from_raw_text_by_its_own_settings_and_fine_tunes(tmp_path, beam):
    (tokenizer := marian_files(tmp_path)).save_pretrained(folder := tmp_path / "model")
    pad = tokenizer.pad_token_id
    special = dict(
        vocab_size=pad + 1, pad_token_id=pad, decoder_start_token_id=pad, eos_token_id=0, bos_token_id=None
    )
    theirs = perturbed(hf.AutoModelForSeq2SeqLM, hf.MarianConfig(**BOTH | special, init_std=0.5))
    settings = dict(
        num_beams=beam,
        max_length=14,
        min_length=5,
        no_repeat_ngram_size=2,
        forced_bos_token_id=5,
        bad_words_ids=[[pad]],
    )
    theirs.generation_config.update(
        **settings, **(dict(length_penalty=2.0, early_stopping=True) if beam > 1 else {})
    )
    theirs.save_pretrained(folder)
    lines = ["un deux trois", ">>eng<< sept", "cinq cinq quatre zéro"]
    outputs = theirs.generate(**tokenizer(lines, return_tensors="pt", padding=True))
    ours = fl.load(folder)
    assert ours.translate(lines) == [
        text.strip() for text in tokenizer.batch_decode(outputs, skip_special_tokens=True)
    ]
    if beam == 1:
        records, events = [{"source": a, "target": b} for a, b in number_pairs(count=12)], []
        tuned = fl.train(
            {"train.steps": 2, "parallel.strategy": "single", "data.overlap": True},
            init=ours,
            data=records * 2,
            valid_data=records,
            out=tmp_path / "run",
            callbacks=[events.append],
        )
        batch = tokenizer(
            [r["source"] for r in records],
            text_target=[r["target"] for r in records],
            return_tensors="pt",
            padding=True,
        )
        batch["labels"][batch["labels"] == pad] = -100
        assert_agrees(events[1].metrics["valid_loss"], theirs(**batch).loss)
        fl.export(tuned, out=tmp_path / "export")
        assert hf.AutoTokenizer.from_pretrained(tmp_path / "export")(
            lines[0]
        ).input_ids == tuned.tokenizer.source_ids(lines[0])


def test_minilm_embeds_as_sentence_transformers_does(tmp_path, caplog):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "", story(lines=60)]
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    assert_agrees(fl.load(name).embed(texts), expected)
    assert "1 text(s) were cut to this model's 256 tokens; the first is input 5" in caplog.text
    fl.export(name, out=tmp_path)
    assert_agrees(SentenceTransformer(str(tmp_path), device="cpu").encode(texts), expected)


@pytest.mark.large
def test_pythia():
    name, prompt = "EleutherAI/pythia-70m", "The history of the river begins with"
    ours, theirs, tokenizer = fl.load(name), loaded(CAUSAL, name), hf.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    assert_agrees(
        fl.forward(ours.params, ours.config, np.array(prompt_ids(ours, [prompt]))), theirs(tokens).logits
    )
    expected = tokenizer.decode(
        theirs.generate(tokens, max_new_tokens=30, do_sample=False)[0, tokens.shape[1] :]
    )
    assert ours.generate([prompt], max_tokens=30, temperature=0) == [expected]


@pytest.mark.large
def test_distilbert_classifies():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = loaded(LABELS, name)(
        **hf.AutoTokenizer.from_pretrained(name)(TEXTS, return_tensors="pt", padding=True)
    ).logits
    assert_agrees(
        [[found["NEGATIVE"], found["POSITIVE"]] for found in fl.load(name).classify(TEXTS)],
        expected.softmax(-1),
    )


@pytest.mark.large
def test_roberta_predicts_masked_tokens():
    name, text = "FacebookAI/roberta-base", "The capital of France is <mask>."
    ours, inputs = fl.load(name), hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    expected = loaded(MASKED, name)(**inputs).logits
    assert_agrees(fl.forward(ours.params, ours.config, np.array([ours.tokenizer.source_ids(text)])), expected)
    ((guesses,),) = ours.unmask([text])
    assert next(iter(guesses)) == "Paris"
    assert_agrees(list(guesses.values()), expected[0, -3].softmax(-1).topk(5).values)


@pytest.mark.large
def test_modernbert_predicts_masked_tokens_and_embeds_past_its_window(tmp_path):
    name, text = "answerdotai/ModernBERT-base", story(lines=40) + "The capital of France is [MASK]."
    ours, inputs = fl.load(name), hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    # At one token of this repetitive text, transformers in float32 is itself 2e-4 from its float64.
    expected = loaded(MASKED, name).double()(**inputs).logits
    tokens = np.array([ours.tokenizer.source_ids(text)])
    assert tokens.shape[1] > 4 * ours.config.window
    assert_agrees(jax.jit(lambda p: fl.forward(p, ours.config, tokens))(ours.params), expected)
    ((guesses,),) = ours.unmask([text])
    assert next(iter(guesses)) == "Paris"
    assert_agrees(ours.embed([text, *TEXTS]), SentenceTransformer(name, device="cpu").encode([text, *TEXTS]))
    fl.export(ours, out=tmp_path)
    again = hf.AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt")
    assert_agrees(loaded(MASKED, tmp_path).double()(**again).logits.detach(), expected)


@pytest.mark.large
def test_bart_summarizes():
    name = "facebook/bart-large-cnn"
    text = (
        "The town's old bridge will close for two years from March, the council said on Monday. "
        "Engineers found cracks in three of "
        "its piers last autumn. A ferry will carry walkers across, and drivers face a detour of nine miles. "
        "Shopkeepers fear for trade."
    )
    ours, theirs, tokenizer = (
        fl.load(name),
        loaded(hf.AutoModelForSeq2SeqLM, name),
        hf.AutoTokenizer.from_pretrained(name),
    )
    inputs, start = tokenizer(text, return_tensors="pt"), np.array([[2, 0, 133]])
    found = fl.forward(ours.params, ours.config, start, source=np.array([ours.tokenizer.source_ids(text)]))
    assert_agrees(found, theirs(**inputs, decoder_input_ids=torch.tensor(start)).logits)
    for options, theirs_too in (({}, {}), (dict(beam=1), dict(num_beams=1))):
        expected = tokenizer.decode(
            theirs.generate(**inputs, **theirs_too)[0],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        assert ours.translate([text], **options) == [expected.strip()]


@pytest.mark.large
def test_vit_classifies_and_embeds_files(tmp_path):
    name, paths = (
        "google/vit-base-patch16-224",
        [picture(tmp_path / "a.png", size=(400, 300)), picture(tmp_path / "b.jpg", 1)],
    )
    ours, theirs, pixels = (
        fl.load(name),
        loaded(hf.AutoModelForImageClassification, name),
        their_pixels(name, paths),
    )
    assert_agrees(ours.embed(paths), theirs.vit(**pixels).last_hidden_state[:, 0])
    best = theirs(**pixels).logits.softmax(-1).max(-1)
    labels, chances = zip(*(next(iter(found.items())) for found in ours.classify(paths)), strict=True)
    assert list(labels) == [theirs.config.id2label[index] for index in best.indices.tolist()]
    assert_agrees(chances, best.values)


@pytest.mark.large
def test_whisper_transcribes(tmp_path):
    name, words = "openai/whisper-tiny", "The quick brown fox jumps over the lazy dog."
    paths = [
        speech(tmp_path / "en.wav", words),
        speech(tmp_path / "de.wav", "Guten Morgen, wie geht es dir heute?", "de"),
    ]
    ours, theirs, processor = (
        fl.load(name),
        loaded(hf.AutoModelForSpeechSeq2Seq, name),
        hf.AutoProcessor.from_pretrained(name),
    )
    sounds = [soxr.resample(*soundfile.read(path, dtype="float32"), 16_000) for path in paths]
    features, start = (
        processor(sounds, sampling_rate=16_000, return_tensors="pt").input_features,
        np.array([[50258, 50259]] * 2),
    )
    found = fl.forward(
        ours.params, ours.config, start, source=np.stack([log_mel(sound, 3000, 80) for sound in sounds])
    )
    assert_agrees(found, theirs(features, decoder_input_ids=torch.tensor(start)).logits)
    for language in (None, "de"):
        expected = processor.batch_decode(
            theirs.generate(features, language=language), skip_special_tokens=True
        )
        assert ours.transcribe(paths, language=language) == [text.strip() for text in expected]

    stereo = soxr.resample(
        np.tile(np.concatenate([sounds[0], np.zeros(8000, np.float32)])[:, None], (1, 2)), 16_000, 44_100
    )
    other = soxr.resample(
        np.tile(soundfile.read(speech(tmp_path / "b.wav", "Thank you very much."))[0][:, None], (1, 2)),
        22_050,
        44_100,
    )
    soundfile.write(tmp_path / "a.mp3", stereo, 44_100)
    soundfile.write(
        tmp_path / "long.flac", np.concatenate([stereo, np.zeros((44_100 * 40, 2)), other]), 44_100
    )
    mp3, long = ours.transcribe([tmp_path / "a.mp3", tmp_path / "long.flac"])
    assert "quick" in mp3 and "quick" in long and "very much" in long
