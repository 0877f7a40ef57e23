"""What real checkpoints hold beside their weights, against the libraries that wrote them."""

import dataclasses
import json

import numpy as np
import peft
import pytest
import soundfile
import soxr
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import flaxformer_lite as fl
from flaxformer_lite.data.sound import sound_windows
from flaxformer_lite.inference.model import prompt_ids
from flaxformer_lite.inference.whisper_opening import opening_choices
from flaxformer_lite.tokenizing.huggingface import HuggingFaceTokenizer
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import FAMILY_SHAPES, ids, number_pairs, random_params
from tests.pretrained.test_round_trips import edit
from tests.verify.peers import assert_agrees, loaded, perturbed, speech, tensors
from tests.verify.test_conversations import ADAPTED, FEW, llama_server, needs_llama_cpp
from tests.verify.test_families import BOTH, CAUSAL, LLAMA, TEXTS, marian_files

WHISPER = "openai/whisper-tiny"


@needs_llama_cpp
def test_llama_cpp_reads_and_prints_added_runs_of_marks_as_spaces(tmp_path):
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", "▁", "a", "▁▁", "▁▁▁▁"]
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False)
    description = dict(
        version="1.0",
        added_tokens=[dict(id=i, content=names[i], special=i == 256, **flags) for i in (256, 259, 260)],
        normalizer=dict(type="Replace", pattern={"String": " "}, content="▁"),
        decoder=dict(type="Replace", pattern={"String": "▁"}, content=" "),
        model=dict(
            type="BPE", vocab={name: i for i, name in enumerate(names)}, byte_fallback=True,
            merges=[["▁", "▁"], ["▁▁", "▁▁"]],
        ),
    )  # fmt: skip
    special = dict(bos=256, eos=256, pad=None, decoder_start=None, vocab_size=len(names))
    files = {"tokenizer.json": description, "special_ids.json": special}
    tokenizer = HuggingFaceTokenizer({name: json.dumps(content).encode() for name, content in files.items()})
    config = dataclasses.replace(FAMILY_SHAPES["llama"], vocab_size=len(names))
    fl.export(fl.Model(random_params(config), config, tokenizer), out=tmp_path / "a.gguf", format="gguf")
    text, tokens = "a    a  a a", [258, 260, 258, 259, 258, 257, 258]
    assert tokenizer.encode(text) == tokens
    with llama_server(tmp_path / "a.gguf") as client:
        assert client.post("../tokenize", body={"content": text}, cast_to=object)["tokens"] == tokens
        assert client.post("../detokenize", body={"tokens": tokens}, cast_to=object)["content"] == text


def test_marian_takes_padding_out_before_it_normalizes(tmp_path):
    (tokenizer := marian_files(tmp_path)).save_pretrained(folder := tmp_path / "model")
    pad = tokenizer.pad_token_id
    special = dict(vocab_size=pad + 1, pad_token_id=pad, decoder_start_token_id=pad, eos_token_id=0)
    theirs = perturbed(hf.AutoModelForSeq2SeqLM, hf.MarianConfig(**BOTH | special, init_std=0.5))
    theirs.final_logits_bias[0, pad] = 6
    theirs.generation_config.update(
        num_beams=3, max_length=10, bad_words_ids=[[pad]], early_stopping=True, renormalize_logits=True,
        forced_eos_token_id=0,
    )  # fmt: skip
    theirs.save_pretrained(folder)
    lines = [source for source, _ in number_pairs(count=30)]
    inputs = tokenizer(lines, return_tensors="pt", padding=True)
    expected, without = (
        tokenizer.batch_decode(theirs.generate(**inputs, renormalize_logits=on), skip_special_tokens=True)
        for on in (True, False)
    )
    fl.export(folder, out=tmp_path / "export")
    assert expected != without
    assert fl.load(tmp_path / "export").translate(lines) == [text.strip() for text in expected]


def test_sentence_transformers_limit_prompt_and_size_hold_through_export(tmp_path):
    theirs = SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2", device="cpu", truncate_dim=100,
        prompts={"query": "find a review: ", "document": "review: "}, default_prompt_name="query",
    )  # fmt: skip
    theirs.max_seq_length = 16
    theirs.save(str(folder := tmp_path / "theirs"))
    edit(folder / "config.json", architectures=["BertForMaskedLM"])
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    assert_agrees(fl.load(folder).embed(TEXTS), expected)
    fl.export(folder, out=tmp_path / "ours")
    again = SentenceTransformer(str(tmp_path / "ours"), device="cpu")
    assert_agrees(again.encode(TEXTS), expected)
    assert_agrees(again.encode_document(TEXTS), theirs.encode_document(TEXTS))
    assert_agrees(fl.load(folder).embed(TEXTS, prompt="document"), theirs.encode_document(TEXTS))


def test_autotokenizer_gives_our_ids_for_every_encoder(tmp_path):
    text = "The 12 cats' café:\n\n  ran."
    for name, config in FAMILY_SHAPES.items():
        if config.layers or config.patch_size:  # test_transformers.py has those with a decoder.
            continue
        model = fl.Model(random_params(config), config, ByteTokenizer())
        fl.export(model, out=tmp_path / name)
        theirs = hf.AutoTokenizer.from_pretrained(tmp_path / name)
        assert theirs(text, add_special_tokens=False).input_ids == list(text.encode()), name


def test_a_qwen2_with_qwens_tokenizer_stays_one(tmp_path):
    perturbed(CAUSAL, hf.Qwen2Config(**LLAMA)).save_pretrained(tmp_path / "theirs")
    hf.Qwen2Tokenizer(vocab={"<|endoftext|>": 0, "a": 1}).save_pretrained(tmp_path / "theirs")
    fl.export(tmp_path / "theirs", out=tmp_path / "ours")
    assert hf.AutoConfig.from_pretrained(tmp_path / "ours").model_type == "qwen2"


TOKEN_FORMS = {
    "saved embedding layers": {},
    "LoRA on the tables": dict(target_modules=["q_proj", "embed_tokens", "lm_head"]),
    "LoRA on the embeddings": dict(target_modules=["q_proj", "embed_tokens"]),
    "modules_to_save": dict(modules_to_save=["embed_tokens", "lm_head", "norm"]),
    "modules_to_save, embeddings": dict(modules_to_save=["embed_tokens"]),
    "modules_to_save, head": dict(modules_to_save=["lm_head"]),
    "modules_to_save, kept tied": dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "trainable_token_indices": dict(trainable_token_indices=[49, 3]),
    "indices by table": dict(trainable_token_indices={"embed_tokens": [49, 3], "lm_head": [4]}),
}


def tuned_in_peft(model, out, **options):
    theirs = peft.get_peft_model(model, peft.LoraConfig(**dict(r=3, target_modules=["q_proj"]) | options))
    for tensor in theirs.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor) * tensor.requires_grad
    theirs.save_pretrained(out)
    return theirs.eval()


@pytest.mark.parametrize("form", TOKEN_FORMS)
@pytest.mark.parametrize(("tied", "size"), [(True, 48), (False, 48), (True, 50)])
def test_an_adapter_that_adds_or_trains_tokens_agrees_with_peft(form, tied, size, tmp_path):
    config = hf.LlamaConfig(**LLAMA | dict(vocab_size=size, num_hidden_layers=1), tie_word_embeddings=tied)
    perturbed(CAUSAL, config).save_pretrained(tmp_path / "base")
    (model := loaded(CAUSAL, tmp_path / "base")).resize_token_embeddings(50, mean_resizing=False)
    theirs, tokens = tuned_in_peft(model, tmp_path / "a", **TOKEN_FORMS[form]), np.array([[1, 49, 3, 48, 4]])
    if form == "LoRA on the embeddings" and not tied:  # PEFT does not save the head's new rows.
        with pytest.raises(fl.UserError, match="embeddings for 50 tokens and outputs for 48"):
            fl.load(tmp_path / "a")
        return
    ours = fl.load(tmp_path / "a")
    assert_agrees(fl.forward(ours.params, ours.config, tokens), theirs(**tensors(input_ids=tokens)).logits)


@pytest.mark.parametrize("options", [{}, dict(trainable_token_indices=[50, 51])], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_added_tokens_in_other_families(family, options, tmp_path):
    kind, config, module = {
        "gpt2": (CAUSAL, hf.GPT2Config(vocab_size=50, n_embd=8, n_head=2, n_layer=1), "c_attn"),
        "t5": (hf.AutoModelForSeq2SeqLM, hf.T5Config(vocab_size=50, d_model=8, d_ff=8, num_layers=1), "q"),
    }[family]
    perturbed(kind, config).save_pretrained(tmp_path / "base")
    (model := loaded(kind, tmp_path / "base")).resize_token_embeddings(52, mean_resizing=False)
    theirs = tuned_in_peft(model, tmp_path / "a", target_modules=[module], **options)
    ours, tokens = fl.load(tmp_path / "a"), np.array([[1, 51, 3, 50]])
    source, theirs_too = ({"source": tokens}, {"decoder_input_ids": tokens}) if family == "t5" else ({}, {})
    expected = theirs(**tensors(input_ids=tokens, **theirs_too)).logits
    assert_agrees(fl.forward(ours.params, ours.config, tokens, **source), expected)


def test_an_adapters_added_tokens_are_read_and_exported(chatty, tmp_path):
    (tokenizer := hf.AutoTokenizer.from_pretrained(chatty)).add_tokens(["<note>"])
    (model := loaded(CAUSAL, chatty)).resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned_in_peft(model, tmp_path / "a", trainable_token_indices=[49152])
    tokenizer.save_pretrained(tmp_path / "a")
    fl.export(ours := fl.load(tmp_path / "a"), out=tmp_path / "whole")
    again = hf.AutoTokenizer.from_pretrained(tmp_path / "whole")
    assert ours.tokenizer.encode("a<note>") == again("a<note>").input_ids == [81, 49152]


def their_adapter(base, out):
    tuned_in_peft(loaded(CAUSAL, base), out, target_modules="all-linear")


@pytest.mark.parametrize("family", ADAPTED)
def test_peft_opens_the_export_of_a_run_that_began_from_an_adapter(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    perturbed(CAUSAL, ADAPTED[family]).save_pretrained("base")
    their_adapter("base", "first")
    settings = {"lora.rank": 2, "lora.targets": ["query", "down"], "optimizer.learning_rate": 0.03}
    tokens = ids(2, 12)
    tuned = fl.train(FEW | settings, init="first", data=lambda step: tokens, out="run")
    fl.export("run", out="second", format="peft")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("second")
    assert_agrees(fl.forward(tuned.params, tuned.config, tokens), theirs(**tensors(input_ids=tokens)).logits)


def test_an_adapters_tokenizer_is_the_one_that_transformers_reads(chatty, tmp_path):
    their_adapter(chatty, tmp_path)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    hf.AutoTokenizer.from_pretrained(chatty, eos_token="<|endoftext|>").save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    edit(tmp_path / "tokenizer_config.json", chat_template=template)
    ours, theirs = fl.load(tmp_path), hf.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template([{"role": "user", "content": "Hello"}], return_dict=False)
    assert prompt_ids(ours, ["Hello"], chat=True) == [expected]
    assert ours.tokenizer.end_ids == (theirs.eos_token_id, 2)


def test_every_name_of_a_language_has_the_code_that_transformers_gives_it():
    settings = {"lang_to_id": {f"<|{code}|>": code for code in TO_LANGUAGE_CODE.values()}}
    assert {name: opening_choices(settings, name)[0][0] for name in TO_LANGUAGE_CODE} == TO_LANGUAGE_CODE


def spoken(folder, text, voice="en"):
    return soxr.resample(*soundfile.read(speech(folder / "said.wav", text, voice), dtype="float32"), 16_000)


def written(path, samples):
    soundfile.write(path, samples, 16_000, "FLOAT")
    return path


@pytest.fixture(scope="module")
def whisper():
    return fl.load(WHISPER)


@pytest.mark.large
@pytest.mark.parametrize(
    "pinned",
    [
        dict(language="french"),
        dict(language="<|de|>", task="translate"),
        dict(forced_decoder_ids=[[1, 50262], [2, 50359]]),
        dict(forced_decoder_ids=None),
    ],
    ids=str,
)
def test_a_tuned_whisper_keeps_what_it_pinned(pinned, tmp_path):
    fl.export(WHISPER, out=(folder := tmp_path / "model"))
    edit(folder / "generation_config.json", **pinned)
    edit(folder / "config.json", forced_decoder_ids=[[1, 50259], [2, 50359], [3, 50363]])
    sound, processor = (
        spoken(tmp_path, "Guten Morgen, wie geht es dir?", "de"),
        hf.AutoProcessor.from_pretrained(WHISPER),
    )
    features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    tokens = loaded(hf.AutoModelForSpeechSeq2Seq, folder).generate(features, max_new_tokens=40)
    expected = processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()
    assert fl.load(folder).transcribe([written(tmp_path / "a.wav", sound)]) == [expected]


@pytest.mark.large
def test_whisper_writes_nothing_for_noise_and_hears_speech_however_it_is_stored(whisper, tmp_path):
    words, hiss = spoken(tmp_path, "Thank you very much."), np.random.default_rng(0).normal(size=800_000)
    sounds = dict(
        faint=0.001 * hiss[:160_000],
        hum=0.05 * np.sin(2 * np.pi * 50 * np.arange(160_000) / 16_000),
        swelling=0.001 * hiss[:160_000] * np.linspace(0.1, 1, 160_000),
        then_hiss=np.pad(words, (0, len(hiss) - len(words))) + 0.003 * hiss,
        whispered=0.003 * words,
        opposed=np.stack([words, -words], axis=1),
    )
    found = whisper.transcribe([written(tmp_path / f"{name}.wav", x) for name, x in sounds.items()])
    assert found == [""] * 3 + ["Thank you very much."] * 3


@pytest.mark.large
def test_whisper_finds_the_language_once_for_each_file(whisper, tmp_path):
    english, german = (
        spoken(tmp_path, "Thank you very much."),
        spoken(tmp_path, "Guten Morgen, wie geht es dir heute?", "de"),
    )
    both = written(
        tmp_path / "both.wav", np.concatenate([np.pad(english, (0, 478_400 - len(english))), german])
    )
    alone = written(tmp_path / "alone.wav", list(sound_windows(both, 3000))[1])
    as_english, as_found = (whisper.transcribe([alone], language=code)[0] for code in ("en", None))
    assert as_english != as_found
    assert whisper.transcribe([both, alone]) == [f"Thank you very much. {as_english}", as_found]


@pytest.mark.large
def test_whisper_leaves_out_what_it_doubts_and_writes_again_what_repeats(whisper, tmp_path, caplog):
    fragment = written(tmp_path / "fragment.wav", spoken(tmp_path, "The quick brown")[1500:7000])
    backwards = spoken(tmp_path, "Die alte Brücke wird ab März für zwei Jahre geschlossen.")[::-1]
    nothing, text = whisper.transcribe([fragment, written(tmp_path / "backwards.wav", backwards)])
    assert nothing == "" and f"hears no speech in {fragment}" in caplog.text
    assert "written again" in caplog.text and 0 < len(text) < 200
    settings = json.dumps(dict(whisper.tokenizer.generation) | {"no_speech_threshold": 1.0}).encode()
    tokenizer = whisper.tokenizer.with_files({"generation_config.json": settings})
    assert dataclasses.replace(whisper, tokenizer=tokenizer).transcribe([fragment]) != [""]
