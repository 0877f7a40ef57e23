"""What can be checked without PyTorch or a network. tests/verify compares with transformers."""

import dataclasses
import functools
import json
import shutil
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import flaxformer_lite as fl
from flaxformer_lite.inference.model import prompt_ids
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.tokenizing.sentencepiece import train_sentencepiece, train_words
from tests.helpers import (
    FAMILY_SHAPES,
    assert_identical,
    contents,
    foreign_tokenizer,
    random_params,
    serving,
    story,
)


def exported(folder, config=FAMILY_SHAPES["llama"], tokenizer=None):
    model = fl.Model(random_params(config), config, tokenizer or ByteTokenizer())
    fl.export(model, out=folder)
    return model


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("shape", ["gpt2", "llama", "mistral", "t5", "flan-t5"])
def test_a_model_comes_back_as_it_left(tmp_path, shape):
    model = exported(tmp_path, FAMILY_SHAPES[shape])
    loaded = fl.load(tmp_path)
    assert_identical(loaded.params, model.params)
    assert (
        loaded.score(["é a"], sources=["b"] if "t5" in shape else None)[0].tolist()
        == model.score(["é a"], sources=["b"] if "t5" in shape else None)[0].tolist()
    )


@pytest.mark.parametrize(
    "make",
    [
        ByteTokenizer,
        lambda: train_sentencepiece([story()], 9999, 320),
        lambda: train_words([story()], 320),
        foreign_tokenizer,
    ],
    ids=["bytes", "ours", "words", "unigram"],
)
def test_tokenizers_survive_export(tmp_path, make):
    tokenizer = exported(tmp_path, tokenizer=make()).tokenizer
    loaded, text = fl.load(tmp_path).tokenizer, story(3, lines=20) + "  A\tdog"
    assert loaded.encode(text) == tokenizer.encode(text) and loaded.prefix == tokenizer.prefix
    assert loaded.decode(loaded.encode("A dog sees")) == "A dog sees"


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_sharded_half_precision_files(tmp_path, dtype):
    model = exported(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file(
            {name: tensors[name].astype(dtype) for name in tensors if shards[name] == shard}, tmp_path / shard
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_identical(
        fl.load(tmp_path).params,
        jax.tree.map(lambda x: np.asarray(x).astype(dtype).astype(np.float32), model.params),
    )
    assert fl.load(tmp_path, dtype=jnp.bfloat16).params["embedding"].dtype == jnp.bfloat16
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(fl.UserError, match=r"lacks model-1\.safetensors"):
        fl.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="mamba"), "type 'mamba'"),
        (dict(rope_scaling={"type": "dynamic"}), "'dynamic' is not implemented"),
        (dict(rope_scaling=None, rope_parameters={"rope_type": "longrope"}), "'longrope' is not implemented"),
        (dict(is_causal=False), "is_causal"),
        (dict(hidden_act="mish"), "'mish'"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(attention_bias=True), "mlp_bias"),
        (dict(quantization_config={"bits": 4}), "quantized"),
        (dict(num_hidden_layers=3), r"lacks model\.layers\.2"),
        (dict(num_hidden_layers=1), r"no place for model\.layers\.1"),
        (dict(intermediate_size=8), "has shape"),
        (dict(hidden_size="16"), "valid integer"),
        (dict(num_hidden_layers=2.5), "valid integer"),
        (dict(rms_norm_eps=None), "valid number"),
        (dict(rope_scaling="big"), "Cannot load"),
        (dict(rope_theta="x"), "Cannot load"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, changes, message):
    exported(tmp_path)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(fl.UserError, match=message):
        fl.load(tmp_path)


def test_padding_is_never_written_unless_it_is_an_ordinary_token(tmp_path):
    exported(tmp_path)
    assert fl.load(tmp_path).tokenizer.unused_ids == (257,)
    edit(tmp_path / "generation_config.json", pad_token_id=ord("!"))
    assert fl.load(tmp_path).tokenizer.unused_ids == ()


def test_damaged_or_pickled_weights_are_refused(tmp_path):
    exported(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(fl.UserError, match="damaged or incomplete"):
        fl.load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(fl.UserError, match="Pickled"):
        fl.load(tmp_path)


def test_missing_models_and_extras(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    exported(tmp_path / "mine/poems")
    for name, message in (
        ("mine/peoms", r"no folder mine/peoms\. Did you mean mine/poems"),
        ("./gone", r"no folder \./gone\.$"),
        ("nobody/nothing", "spelling and the network"),
    ):
        with pytest.raises(fl.UserError, match=message):
            fl.load(name)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(fl.UserError, match=r"pip install '\.\[pretrained\]'"):
        fl.load("mine/poems")


@pytest.mark.parametrize("sharded", [False, True])
def test_a_model_loads_from_a_mirror_with_plain_404s_and_then_offline(tmp_path, monkeypatch, sharded):
    model = exported(folder := tmp_path / "mirror/someone/tiny/resolve/main")
    (folder / "generation_config.json").unlink(missing_ok=True)
    if sharded:
        shard = (folder / "model.safetensors").rename(folder / "model-1-of-1.safetensors")
        index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    # The branch moves on after config.json is fetched: the rest exists only under its commit.
    folder.rename(folder.with_name("a" * 40))
    folder.mkdir()
    shutil.copy(folder.with_name("a" * 40) / "config.json", folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with serving(tmp_path / "mirror") as address:
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=address, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        (tmp_path / "someone/tiny-2").mkdir(parents=True)  # A folder of a similar name is no obstacle.
        monkeypatch.chdir(tmp_path)
        assert_identical(fl.load("someone/tiny").params, model.params)
        with pytest.raises(fl.UserError, match="spelling"):
            fl.load("someone/tinny")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_identical(fl.load("someone/tiny").params, model.params)


def test_chat_templates_run_in_a_sandbox(tmp_path):
    model = exported(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
        "{% if tools is none %}{% generation %}>{% endgeneration %}{% endif %}"
    )
    assert prompt_ids(fl.load(tmp_path), ["{{ 1 }}"], chat=True) == [model.tokenizer.encode("[user]{{ 1 }}>")]
    (tmp_path / "chat_template.jinja").unlink()
    edit(
        tmp_path / "tokenizer_config.json",
        chat_template="{{ messages.__class__.__mro__[1].__subclasses__() }}",
    )
    with pytest.raises(fl.UserError, match="unsafe"):
        fl.load(tmp_path).generate(["hi"], chat=True)


def test_export_names_what_does_not_fit_and_overwrites_nothing(tmp_path):
    with pytest.raises(fl.UserError, match=r"Qwen 3, needs .*model\.norm_position=pre \(it is post\)"):
        exported(tmp_path, dataclasses.replace(FAMILY_SHAPES["llama"], qk_norm=True, norm_position="post"))
    exported(tmp_path)
    before = contents(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    with pytest.raises(fl.UserError, match="not empty"):
        exported(tmp_path, FAMILY_SHAPES["gpt2"])
    assert contents(tmp_path) == before
