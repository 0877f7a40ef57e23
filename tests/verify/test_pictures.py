"""Pictures in conversations, against transformers and PEFT."""

import copy
import json
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
import transformers as hf
import trl
from PIL import Image, ImageDraw

import flaxformer_lite as fl
from flaxformer_lite.data.pictures import with_pictures
from flaxformer_lite.decoding.pictures import pictures_in
from flaxformer_lite.inference.model import decoder_of, prompt_ids
from flaxformer_lite.model.vision import shown_in
from flaxformer_lite.tokenizing.chat import render
from tests.seeing import FAMILIES, asking, noise, seeing_model, write_settings
from tests.verify.peers import assert_agrees, loaded, perturbed

SEEING = hf.AutoModelForImageTextToText
WIDE, TALL = noise(61, 20), noise(9, 14, seed=1)
REPLY = {"role": "assistant", "content": [{"type": "text", "text": "A dog."}]}
TALK = [asking("See", WIDE, "and this:"), REPLY, asking(TALL, "Which?")]


@pytest.fixture(scope="module", params=FAMILIES)
def base(request, tmp_path_factory):
    config = hf.AutoConfig.for_model(**copy.deepcopy(FAMILIES[request.param]["config"]))
    perturbed(SEEING, config).save_pretrained(folder := tmp_path_factory.mktemp("seeing"))
    (folder / "processor_config.json").write_text(json.dumps(dict(image_seq_len=4)))
    return write_settings(request.param, folder)


class QwenProcessor(hf.Qwen3VLProcessor):
    """Its processor for video needs torchvision, so it goes without."""

    def check_argument_for_proper_class(self, name, argument):
        return None


def their_inputs(folder, messages, reply=True, template=FAMILIES["qwen3.5"]["template"]):
    if "Qwen" in (folder / "preprocessor_config.json").read_text():
        pictures = hf.Qwen2VLImageProcessorPil.from_pretrained(folder)
        processor = QwenProcessor(pictures, hf.AutoTokenizer.from_pretrained(folder), None, template)
    else:
        processor = hf.AutoProcessor.from_pretrained(folder)
    return processor.apply_chat_template(
        copy.deepcopy(messages),
        add_generation_prompt=reply,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


def our_inputs(model, messages):
    (ids,) = prompt_ids(model, [messages])
    return np.array([ids]), pictures_in(decoder_of(model), [ids], len(ids), {}), shown_in(ids)


def logits(model, tokens, pictures, **options):
    return jax.jit(lambda p: fl.forward(p, model.config, tokens, pictures=pictures, **options))(model.params)


@torch.no_grad()
def their_reply(model, inputs, count):
    return model.generate(**inputs, max_new_tokens=count, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ].tolist()


@pytest.mark.parametrize("side", [None, 12, 29])
def test_resizing_and_tiling_are_the_publishers(base, tmp_path, side):
    """The limit travels in an export, whose processor must then do as we do."""
    fl.export(ours := fl.load(base, overrides={"model.picture_side": side}), out=tmp_path)
    for size in [(1, 1), (12, 12), (13, 12), (36, 35), (150, 2), (3, 170), (100, 67), (25, 74), (9, 15)]:
        messages = [asking(noise(*size), "Hi")]
        theirs = their_inputs(tmp_path if side else base, messages)
        ids = render(ours.tokenizer, with_pictures(messages), reply=True)
        assert list(map(int, ids)) == theirs["input_ids"][0].tolist()
        pixels, expected = shown_in(ids)[0].pixels(), theirs["pixel_values"].numpy()
        if ours.config.vision_kind == "tiles":
            expected = expected.reshape(-1, 3, 2, 6, 2, 6).transpose(0, 2, 4, 3, 5, 1)
        else:
            expected = expected.reshape(-1, 2, 2, 3, 2, 3, 3)[:, :, :, :, 0].transpose(0, 1, 4, 2, 5, 3)
        np.testing.assert_allclose(pixels, expected.reshape(-1, 6, 6, 3), atol=1e-5)


def test_qwens_own_template_takes_pictures(tmp_path):
    template = (Path(trl.__file__).parent / "chat_templates/qwen3_5_nothink.jinja").read_text()
    (tmp_path / "chat_template.jinja").write_text(template)
    ours, short = seeing_model("qwen3.5", tmp_path), [asking(" See ", TALL, TALL), REPLY, asking(TALL, "So?")]
    expected = their_inputs(tmp_path, short, template=template)["input_ids"].tolist()
    assert np.array(prompt_ids(ours, [short])).tolist() == expected


def test_whole_token_by_token_packed_and_exported(base, tmp_path):
    ours, theirs, inputs = fl.load(base), loaded(SEEING, base), their_inputs(base, TALK)
    tokens, pictures, shown = our_inputs(ours, TALK)
    assert_agrees(logits(ours, tokens, pictures), expected := theirs(**inputs).logits.detach())

    decode = jax.jit(lambda x, cache, own: fl.decode(ours.params, ours.config, x, cache, pictures=own))
    cache, pieces, vectors = fl.init_cache(ours.params, ours.config, batch=1), [], pictures["vectors"]
    for token, cell in zip(tokens[0], pictures["cells"][0], strict=True):
        own = dict(cells=cell[None, None], vectors=vectors[:, :1]) if cell.any() else None
        newest, cache = decode(token[None, None], cache, own)
        pieces, vectors = [*pieces, newest], vectors[:, 1:] if own else vectors
    assert_agrees(np.concatenate(pieces, axis=1), expected)

    # Here the tower runs inside, on all of a row's pictures at once, and on some padding.
    first, its_pictures, its_shown = our_inputs(ours, TALK[2:])
    pixels = np.concatenate([*(x.pixels() for x in [*its_shown, *shown]), np.ones((8, 6, 6, 3), np.float32)])
    packed = dict(cells=np.hstack([its_pictures["cells"], pictures["cells"]]), pixels=pixels[None])
    segments = np.repeat([[1, 2]], [first.size, tokens.size], axis=1)
    apart = torch.cat([theirs(**their_inputs(base, TALK[2:])).logits, expected], dim=1)
    assert_agrees(logits(ours, np.hstack([first, tokens]), packed, segments=segments), apart)

    ours.save(tmp_path / "saved")
    fl.export(tmp_path / "saved", out=tmp_path / "out")
    assert_agrees(
        loaded(SEEING, tmp_path / "out")(**their_inputs(tmp_path / "out", TALK)).logits.detach(), expected
    )


def test_replies_and_scores(base):
    ours, theirs = fl.load(base), loaded(SEEING, base)
    talks = [TALK[:1], TALK, [asking("No picture")], [asking("See", TALL, "and this:")]]
    expected = [their_reply(theirs, their_inputs(base, talk), 8) for talk in talks]
    assert [group[0].ids for group in ours.sample(talks, temperature=0, max_tokens=8)] == expected
    assert [ours.chat(talk, max_tokens=8) for talk in talks] == list(
        map(ours.tokenizer.decode_written, expected)
    )

    inputs = their_inputs(base, [*TALK[:1], REPLY], reply=False)
    log_probs = theirs(**inputs).logits.log_softmax(-1)[0, :-1].gather(1, inputs["input_ids"][0, 1:, None])
    assert_agrees(ours.score([TALK[:2]])[0], log_probs[-8:-1, 0])


def test_the_cards_program_sees_a_turned_transparent_picture_as_we_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fl.export(model := seeing_model("smolvlm", tmp_path), out="out")
    picture, exif = WIDE.convert("RGBA"), Image.Exif()
    picture.putalpha(noise(61, 20, seed=2).convert("L"))
    exif[0x0112] = 6
    picture.save("picture.png", exif=exif)
    program = Path("out/README.md").read_text().partition("```python\n")[2].partition("```")[0]
    exec(program, made := {})
    content = [{"type": "image", "path": "picture.png"}, {"type": "text", "text": "Your text"}]
    ours = logits(model, *our_inputs(model, [{"role": "user", "content": content}])[:2])
    assert_agrees(ours, made["model"](**made["inputs"]).logits)


def test_an_adapter_goes_to_peft_and_back(base, tmp_path):
    settings = {"train.steps": 2, "train.batch_size": 2, "lora.rank": 2, "optimizer.learning_rate": 0.03}
    settings |= {"parallel.strategy": "single", "data.overlap": True, "model.picture_side": 24}
    data = [{"messages": [asking("Hi"), REPLY]}] * 9
    tuned = fl.train(settings, init=base, data=data, out=tmp_path / "run")
    fl.export(tmp_path / "run", out=(out := tmp_path / "adapter"), format="peft")
    theirs, inputs = loaded(SEEING, base), their_inputs(out, TALK)
    before, expected = theirs(**inputs).logits, peft.PeftModel.from_pretrained(theirs, out)(**inputs).logits
    assert abs(expected - before).max() > 0.01
    for model in (tuned, fl.load(out)):
        assert_agrees(logits(model, *our_inputs(model, TALK)[:2]), expected)


def test_pefts_adapter_on_the_tower_loads(base, tmp_path):
    targets = ["q_proj", "fc1", "linear_fc1", "qkv", "proj", "patch_embedding"]
    options = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    (theirs := peft.get_peft_model(loaded(SEEING, base), options)).save_pretrained(tmp_path)
    settings = tmp_path / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | dict(init_lora_weights=True)))
    ours = fl.load(tmp_path)
    assert_agrees(logits(ours, *our_inputs(ours, TALK)[:2]), theirs(**their_inputs(base, TALK)).logits)


def drawn(size, colour, shape):
    picture, side = Image.new("RGB", size, "white"), min(size)
    getattr(ImageDraw.Draw(picture), shape)((side // 5, side // 5, 4 * side // 5, 4 * side // 5), fill=colour)
    return picture


CIRCLE, SQUARE = drawn((1500, 340), "red", "ellipse"), drawn((40, 30), "blue", "rectangle")
REAL = {
    "wide": (None, [asking(CIRCLE, "Describe it.")]),
    "small": (1024, [asking(SQUARE, "Describe it.")]),
    "two": (512, [asking(CIRCLE, "What is it?"), REPLY, asking("And what colour is this one?", SQUARE)]),
}


@pytest.mark.large
@pytest.mark.parametrize("case", REAL)
def test_smolvlm_256m(case):
    name, (side, talk) = "HuggingFaceTB/SmolVLM-256M-Instruct", REAL[case]
    ours = fl.load(name, overrides={"model.picture_side": side})
    theirs, processor = loaded(SEEING, name), hf.AutoProcessor.from_pretrained(name)
    processor.image_processor.size = {"longest_edge": side or 2048}
    inputs = processor.apply_chat_template(
        talk, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    tokens, pictures, _ = our_inputs(ours, talk)
    assert tokens.tolist() == inputs["input_ids"].tolist()
    with torch.no_grad():
        assert_agrees(logits(ours, tokens, pictures), theirs(**inputs).logits)
    reply = processor.decode(their_reply(theirs, inputs, 16), skip_special_tokens=True)
    assert ours.chat(talk, max_tokens=16) == reply
