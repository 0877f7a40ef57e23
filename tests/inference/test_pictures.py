"""Pictures in conversations. tests/verify compares the same models with transformers."""

import base64
import dataclasses
import io
import json
import re

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import flaxformer_lite as fl
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.pictures import Picture, with_pictures
from flaxformer_lite.decoding import pictures
from flaxformer_lite.decoding.generate import Draw, PrefixCache, Shapes, write_draws
from flaxformer_lite.decoding.sampling import make_sampler
from flaxformer_lite.inference.model import decoder_of, prompt_ids
from flaxformer_lite.layers.kernels.four_bits import FourBits
from flaxformer_lite.layers.kernels.quantized import Int8
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.model.storing import quantized_as
from flaxformer_lite.model.vision import PictureToken, shown_in
from flaxformer_lite.tokenizing.chat import render, with_template
from tests.helpers import assert_close, random_params, story, tiny_model
from tests.seeing import FAMILIES, asking, noise, seeing_model

ONE, OTHER = noise(20, 9), noise(20, 9, seed=1)
REPLY = {"role": "assistant", "content": "So"}
GREEDY = dict(temperature=0, max_tokens=4)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: seeing_model(family, tmp_path_factory.mktemp("seeing")) for family in FAMILIES}


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(model, prompt):
    return np.concatenate([x.pixels() for x in shown_in(prompt_ids(model, [prompt])[0])])


def test_every_form_of_a_picture_gives_the_same_prompt(models, tmp_path):
    model, content = models["smolvlm"], saved(ONE)
    (path := tmp_path / "a.png").write_bytes(content)
    code, text = base64.b64encode(content).decode(), {"type": "text", "text": "Hi"}
    parts = [
        {"type": "image", "path": path},
        {"type": "image", "url": str(path)},
        {"type": "image", "image": content, "text": None},
        {"type": "image", "base64": code},
        {"type": "image", "image": {"bytes": content, "path": "gone.png"}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{code}"}},
    ]
    prompts = [[{"role": "user", "content": [part, text]}] for part in parts]
    for content in ("Hi", [{"type": "image"}, text]):
        prompts.append({"messages": [{"role": "user", "content": content}], "images": [str(path)]})
    expected = prompt_ids(model, [[asking(ONE, "Hi")]])[0]
    for prompt in prompts:
        assert list(map(int, prompt_ids(model, [prompt])[0])) == list(map(int, expected))
        assert np.array_equal(pixels(model, prompt), pixels(model, [asking(ONE)]))


def test_windows_line_endings_move_no_picture(models):
    plain, windows = prompt_ids(
        models["smolvlm"], [[asking(f"a{end}b{end}", ONE, "cd")] for end in ("\n", "\r\n")]
    )
    assert plain == windows


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_a_picture_is_turned_upright_before_it_is_measured(kind):
    (exif := Image.Exif())[0x0112] = 6
    stored = saved(
        ONE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, lossless=True, quality=100, subsampling=0
    )
    picture = Picture(TextFile(stored, name="a"))
    assert picture.size == ONE.size
    np.testing.assert_allclose(np.asarray(picture.upright()), np.asarray(ONE), atol=4 * (kind == "JPEG"))


def test_a_picture_is_the_same_in_every_mode(models):
    grey = np.asarray(ONE.convert("L")).copy()
    grey[:3] = 255
    plain, see_through = Image.fromarray(grey), np.stack([grey, np.full_like(grey, 255)], axis=-1)
    see_through[:3] = 0
    others = [plain.convert("P"), Image.fromarray(grey.astype(np.uint16) * 257), Image.fromarray(see_through)]
    for other in [*others, *map(saved, others), saved(plain.convert("CMYK"), "TIFF")]:
        assert np.array_equal(*(pixels(models["smolvlm"], [asking(x)]) for x in (plain, other)))


@pytest.mark.parametrize("family", FAMILIES)
def test_text_that_spells_a_picture_stays_text(models, family):
    model, spelt = models[family], "".join(FAMILIES[family]["markers"][:4]) + "\ufdd21\ufdd2"
    talk = with_pictures(
        [asking(spelt, ONE, spelt), REPLY | {"content": spelt}, asking(spelt) | {"content": spelt}]
    )
    ids = render(model.tokenizer, talk)
    assert [isinstance(token, PictureToken) for token in ids] == [int(token) == 257 for token in ids]
    assert model.tokenizer.decode(ids).count(spelt) == 4
    with pytest.raises(fl.UserError, match="a picture's place"):
        model.generate([spelt])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([asking(b"no.png")], "Picture 1 of message 1 is damaged"),
        ([asking(saved(ONE)[:-200])], "is damaged"),
        ([asking(7)], "must be a path, bytes or a Pillow image"),
        ([asking(None)], "without a picture"),
        ({"messages": [asking(None)], "images": [ONE, ONE]}, "places for 1"),
        ({"messages": [asking("Hi")], "image": ONE}, "only messages and images"),
        ([{"role": "user", "content": [{"type": "image", "path": "no.png"}]}], "There is no file no.png"),
        ([{"role": "user", "content": [{"type": "image", "url": "https://a.invalid/a.png"}]}], "Download it"),
        ([{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}], "type 'video'"),
        ([asking("Hi"), asking(ONE) | {"role": "assistant"}, asking("Hi")], "can write only text"),
        ([asking(*[ONE] * 9)], "smaller model.picture_side"),
    ],
)
def test_a_bad_picture_is_refused(models, prompt, message):
    with pytest.raises(fl.UserError, match=message):
        models["smolvlm"].generate([prompt])


def test_a_model_without_a_tower_refuses_pictures(models):
    model = models["smolvlm"]
    text = {name: branch for name, branch in model.params.items() if name != "vision"}
    blind = dataclasses.replace(model, params=text, config=dataclasses.replace(model.config, vision_layers=0))
    for each in (blind, dataclasses.replace(tiny_model(), tokenizer=with_template(tiny_model().tokenizer))):
        with pytest.raises(fl.UserError, match="takes no pictures"):
            each.chat([asking(ONE, "Hi")])


@pytest.mark.slow
def test_chat_runs_the_tower_once_for_each_picture(models, monkeypatch):
    """A recurrence cannot go back, so each of these turns is read from its beginning."""
    read, run, first = [], pictures.picture_vectors, [asking(ONE, "Hi", ONE)]
    monkeypatch.setattr(pictures, "picture_vectors", lambda *x: read.append(x) or run(*x))
    for talk in (first, [*first, REPLY, asking("No")], [*first, REPLY, asking(OTHER)]):
        models["qwen3.5"].chat(talk, **GREEDY)
    assert len(read) == 2


def test_a_kept_cache_goes_back_over_pictures_and_never_mixes_two_up(models):
    config = dataclasses.replace(models["qwen3.5"].config, mixers=(), layers=1, vision_layers=1)
    model, kept = fl.Model(random_params(config), config, models["qwen3.5"].tokenizer), PrefixCache()

    def log_probs(talk, prefix):
        draw, greedy = (
            Draw(tuple(prompt_ids(model, [talk])[0]), 0, 0),
            make_sampler(temperature=0, top_k=None, top_p=1.0, repetition_penalty=1.0),
        )
        list(write_draws(decoder_of(model), [draw], greedy, 2, Shapes(1, 1, 128, 128), prefix=prefix))
        return draw.log_probs

    for last in (ONE, OTHER, "No"):
        talk = [asking(noise(30, 30)), REPLY, asking(last)]
        assert_close(log_probs(talk, kept), log_probs(talk, None))


@pytest.mark.parametrize("family", FAMILIES)
def test_pictures_of_any_size_compile_few_shapes(models, family, monkeypatch):
    model, shapes = models[family], set()
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, picture_side=90))
    monkeypatch.setattr(
        pictures, "_encoded", lambda *x: shapes.add(x[3].shape) or np.zeros((*x[3].shape[:2], 32))
    )
    for size in np.random.default_rng(0).integers(1, 120, (40, 2)):
        (shown,) = shown_in(render(model.tokenizer, with_pictures([asking(noise(*size))])))
        assert len(pictures.picture_vectors(model.params, model.config, shown)) == shown.count
    assert len(shapes) == (1 if family == "smolvlm" else 5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_smaller_weights_see_nearly_the_same(models, tmp_path, dtype):
    fl.export(model := models["qwen3.5"], out=tmp_path)
    (ids,) = prompt_ids(model, [[asking(ONE)]])
    exact, rounded = (
        pictures.pictures_in(decoder_of(each), [ids], len(ids), {})["vectors"]
        for each in (model, fl.load(tmp_path, dtype=dtype))
    )
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)


def test_under_int4_the_tower_stays_in_int8():
    specs = flatten(model_specs(fl.ModelConfig(vocab_size=9, vision_layers=1)))
    paths = (f"{stack}.blocks.0.feed_forward.up.kernel" for stack in ("decoder", "vision.encoder"))
    assert [quantized_as(specs[path], jnp.int4) for path in paths] == [FourBits, Int8]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_devices_that_share_each_layer_give_the_same(models, tmp_path, family):
    models[family].save(tmp_path)
    model, talk = fl.load(tmp_path, tensor=2), [asking(ONE, "Hi"), REPLY]
    assert_close(model.score([talk])[0], models[family].score([talk])[0])


@pytest.mark.slow
def test_the_commands_take_pictures(models, tmp_path, invoke):
    (model := models["smolvlm"]).save(folder := tmp_path / "model")
    ONE.save(path := tmp_path / "a.png")
    small = fl.load(folder, overrides={"model.picture_side": 12})
    reply, whole = (each.chat([asking(ONE, "Hi")], **GREEDY) for each in (small, model))
    options = [folder, "--temperature", 0, "--max-tokens", 4, "--set", "model.picture_side=12"]
    assert invoke("generate", *options, "--image", path, "--prompt", "Hi") == f"{reply}\n" != f"{whole}\n"
    second = small.chat([asking(ONE, "Hi"), REPLY | {"content": reply}, asking("So?")], **GREEDY)
    assert invoke("chat", *options, "--image", path, input="Hi\nSo?\n") == f"{reply}\n{second}\n"
    records = [{"prompt": "Hi", "images": ["a.png"]}, {"messages": [asking(None, "Hi")], "images": ["a.png"]}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert invoke("generate", *options, "--input", tmp_path / "a.jsonl") == f"{reply}\n" * 2

    invoke("export", folder, "--set", "model.vision_layers=0", "--out", tmp_path / "text")
    assert json.loads((tmp_path / "text/config.json").read_text())["model_type"] == "llama"


@pytest.mark.slow
def test_a_run_from_before_the_tower_was_read_resumes_and_exports_its_adapter(models, tmp_path):
    fl.export(models["qwen3.5"], out=(base := tmp_path / "base"))
    (data := tmp_path / "a.txt").write_text(story())
    settings = {"train.steps": 1, "train.batch_size": 2, "model.context": 16, "lora.rank": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flaxformer_lite.pretrained.reading.Pretrained._lacks_tower", lambda self: True)
        fl.train(
            settings | {"parallel.strategy": "single"}, init=base, data=data, out=(run := tmp_path / "run")
        )
    stored = (run / "config.json").read_text()
    older = re.sub(r'\s*"(model\.)?(vision_\w+|rotary_sections|picture_side)": [^,]*,', "", stored)
    assert "vision_layers" in stored and "vision_layers" not in older
    (run / "config.json").write_text(older)
    assert "vision" not in fl.train(out=run, overrides={"train.steps": 2}).params
    fl.export(run, out=tmp_path / "adapter", format="peft")


@pytest.mark.parametrize("family", FAMILIES)
def test_gguf_holds_the_text_model(models, family, tmp_path, caplog):
    config = dataclasses.replace(models[family].config, delta_key_dim=None, delta_value_dim=None)
    fl.export(
        fl.Model(random_params(config), config, models[family].tokenizer),
        out=tmp_path / "a.gguf",
        format="gguf",
    )
    names = [tensor.name for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors]
    assert "token_embd.weight" in names and not any("vis" in name for name in names)
    assert "take no pictures" in caplog.text


@pytest.mark.slow
def test_gguf_is_refused_after_tuning_on_pictures(models, tmp_path):
    data = [{"messages": [asking(noise(9, 9, seed), "Hi"), REPLY]} for seed in range(10)]
    settings = {"train.steps": 1, "parallel.strategy": "single"}
    tuned = fl.train(settings, init=models["smolvlm"], data=data, out=tmp_path / "run", progress=False)
    with pytest.raises(fl.UserError, match="tuned on pictures"):
        fl.export(tuned, out=tmp_path / "a.gguf", format="gguf")
