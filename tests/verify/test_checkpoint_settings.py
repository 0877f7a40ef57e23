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
from tests.helpers import FAMILY_SHAPES, ids, number_pairs, random_params
from tests.pretrained.test_round_trips import edit
from tests.verify.peers import assert_agrees, loaded, perturbed, speech, tensors
from tests.verify.test_conversations import ADAPTED, FEW, llama_server, needs_llama_cpp
from tests.verify.test_families import BOTH, CAUSAL, TEXTS, marian_files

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


def their_adapter(base, out):
    theirs = peft.get_peft_model(loaded(CAUSAL, base), peft.LoraConfig(r=3, target_modules="all-linear"))
    for name, tensor in theirs.named_parameters():
        tensor.data += 0.1 * torch.randn_like(tensor) * ("lora_B" in name)
    theirs.save_pretrained(out)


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
