"""Revisions, and the settings in a checkpoint's small files. tests/verify compares with other libraries."""

import dataclasses
import functools
import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import flaxformer_lite as fl
from flaxformer_lite.inference.whisper_opening import opening_choices
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.pretrained.peft import Adapter, write_adapter
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import FAMILY_SHAPES, assert_close, assert_identical, normal, random_params, serving
from tests.pretrained.test_round_trips import edit, exported

LLAMA = FAMILY_SHAPES["llama"]
BERT = dataclasses.replace(
    FAMILY_SHAPES["gpt2"],
    layers=0,
    encoder_layers=1,
    norm_position="post",
    embedding_norm=True,
    token_types=2,
)
QUERY, UP = "decoder.blocks.0.attention.query.kernel", "decoder.blocks.1.feed_forward.up.kernel"


def adapted(base, out, paths=(QUERY,), rank=2, alpha=3.0):
    """Exports an adapter on `base`, and returns the flat parameters that the two should add up to."""
    model, arrays = fl.load(base), {}
    params = flatten(model.params)
    for path in paths:
        a, b = normal(params[path].shape[0], rank, seed=rank), normal(rank, params[path].shape[1], seed=9)
        arrays |= {f"{path}.a": a, f"{path}.b": b}
        params[path] = params[path] + alpha / rank * a @ b
    write_adapter(Adapter(arrays, alpha, str(base)), model.config, model.tokenizer, out)
    return params


def test_a_hub_name_carries_a_revision_into_peft_and_back(tmp_path, monkeypatch):
    files = tmp_path / "mirror/someone/tiny/resolve"
    model = exported(files / "refs/pr/4")
    shutil.copytree(files / "refs/pr/4", files / "main", ignore=shutil.ignore_patterns("*.safetensors"))
    commit = shutil.copytree(files / "main", files / ("a" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # It asks the real hub.
    with serving(tmp_path / "mirror") as address:
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=address, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        with pytest.raises(fl.UserError, match="name that revision: someone/tiny@refs/pr/N"):
            fl.load("someone/tiny")
        shutil.rmtree(files / "main")
        shutil.rmtree(tmp_path / "cache")  # This mirror gives every revision the same commit.
        shutil.copy(files / "refs/pr/4/model.safetensors", commit)
        assert_identical(fl.load("someone/tiny@refs/pr/4").params, model.params)
        with pytest.raises(fl.UserError, match="someone/tiny@refs/pr/5"):
            fl.load("someone/tiny@refs/pr/5")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    expected = adapted("someone/tiny@refs/pr/4", tmp_path / "adapter")
    options = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (options["base_model_name_or_path"], options["revision"]) == ("someone/tiny", "refs/pr/4")
    assert_close(flatten(fl.load(tmp_path / "adapter").params), expected)


def test_an_adapter_on_an_adapter_holds_both_and_opens_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exported(tmp_path / "base@1")
    adapted("base@1", tmp_path / "first", (QUERY, UP))
    expected = adapted("first", tmp_path / "second", rank=3, alpha=7.0)
    shutil.rmtree(tmp_path / "first")
    monkeypatch.chdir(tmp_path / "second")
    assert_close(flatten(fl.load(".").params), expected)
    shutil.rmtree(tmp_path / "base@1")
    with pytest.raises(fl.UserError, match=r"is for .*base@1, as its adapter_config\.json says"):
        fl.load(".")


def test_an_adapters_new_rows_are_loaded_and_keep_it_from_being_the_base_of_another(tmp_path):
    exported(tmp_path / "base", dataclasses.replace(LLAMA, tie_output=True))
    expected, rows = adapted(tmp_path / "base", first := tmp_path / "first"), np.asarray(normal(2, 16))
    name = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"
    with safe_open(weights := first / "adapter_model.safetensors", "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(weights) | {name: rows}, weights, metadata)
    edit(first / "adapter_config.json", trainable_token_indices=[320, 321])
    expected["embedding"] = np.vstack([expected["embedding"], rows])
    assert_close(flatten(fl.load(first).params), expected)
    with pytest.raises(fl.UserError, match="Export the whole model"):
        adapted(first, tmp_path / "second")
    edit(first / "adapter_config.json", trainable_token_indices=[320, 322])
    with pytest.raises(fl.UserError, match="save_embedding_layers"):
        fl.load(first)


def test_a_qwen2_with_another_tokenizer_is_exported_as_a_llama_or_refused(tmp_path):
    model = exported(tmp_path / "a", FAMILY_SHAPES["qwen2"])
    assert json.loads((tmp_path / "a/config.json").read_text())["model_type"] == "llama"
    assert_close(fl.load(tmp_path / "a").score(["a cat"]), model.score(["a cat"]))
    with pytest.raises(fl.UserError, match="AutoTokenizer"):
        exported(tmp_path / "b", dataclasses.replace(model.config, window=3))


def test_an_adapters_own_end_token_and_template_hold_through_training_and_export(tmp_path):
    exported(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text("the base's")
    adapted(tmp_path / "base", first := tmp_path / "first")
    assert fl.load(first).tokenizer.chat_template() == "the base's"
    (first / "tokenizer_config.json").write_text('{"eos_token": "<pad>", "chat_template": "its own"}')
    adapted(first, tmp_path / "second")
    fl.export(first, out=tmp_path / "whole")
    for name in ("first", "second", "whole"):
        tokenizer = fl.load(tmp_path / name).tokenizer
        assert tokenizer.end_ids == (257, 256) and tokenizer.chat_template() == "its own"
        assert tokenizer.template_variables["eos_token"] == "<pad>"
    edit(first / "tokenizer_config.json", eos_token="<|end|>")
    with pytest.raises(fl.UserError, match="a token that its model lacks"):
        fl.load(first)


def test_an_embedders_limit_and_prompts_hold_through_export_and_an_absent_head_is_dropped(tmp_path, invoke):
    fl.export(fl.Model(random_params(BERT), BERT, ByteTokenizer()), out=(folder := tmp_path / "theirs"))
    expected = fl.load(folder).embed(["ask: abcdef"])
    (folder / "sentence_bert_config.json").unlink()
    edit(folder / "tokenizer_config.json", model_max_length=12)
    edit(folder / "config.json", architectures=["BertForMaskedLM"])
    settings = folder / "config_sentence_transformers.json"
    settings.write_text('{"prompts": {"query": "ask: "}, "default_prompt_name": "query"}')
    fl.export(folder, out=tmp_path / "ours")
    for name in ("theirs", "ours"):
        assert_close(fl.load(tmp_path / name).embed(["abcdefghij"]), expected)
    edit(settings, default_prompt_name=None)
    assert_close(np.array([json.loads(invoke("embed", folder, "abcdefghij", "--prompt", "query"))]), expected)
    edit(folder / "1_Pooling/config.json", include_prompt=False)
    with pytest.raises(fl.UserError, match="include_prompt"):
        fl.load(folder).embed(["a"], prompt="query")
    edit(settings, default_prompt_name="query")
    with pytest.raises(fl.UserError, match="include_prompt"):
        fl.load(folder)
    edit(settings, default_prompt_name="passage")
    with pytest.raises(fl.UserError, match="lacks its default prompt, 'passage'"):
        fl.load(folder)


WHISPER = dict(
    lang_to_id={"<|en|>": 1, "<|fr|>": 2},
    task_to_id=dict(translate=3, transcribe=4),
    no_timestamps_token_id=5,
)


@pytest.mark.parametrize(
    ("settings", "language", "expected"),
    [
        (WHISPER | dict(forced_decoder_ids=[[1, None], [2, 3]]), None, [[1, 2], [3], [5]]),
        (WHISPER | dict(forced_decoder_ids=[[1, 2], [2, 3]]), "en", [[1], [4], [5]]),
        (WHISPER | dict(language="French", task="translate"), None, [[2], [3], [5]]),
        (WHISPER | dict(language="<|fr|>"), "en", [[1], [4], [5]]),
        (dict(forced_decoder_ids=[[1, 2], [2, 4], [3, 5]]), None, [[2], [4], [5]]),
        (dict(forced_decoder_ids=[[1, 5]], no_timestamps_token_id=5), "en", [[5]]),
        (dict(forced_decoder_ids=[[1, 2], [2, 4], [3, 5]]), "en", "fixes its language"),
        (WHISPER | dict(language="klingon"), None, "own language, 'klingon'"),
        (WHISPER | dict(task="sing"), None, "own task, 'sing'"),
        (WHISPER | dict(forced_decoder_ids=[[2, 4]]), None, "from place 1 on"),
    ],
)
def test_what_opens_a_transcript(settings, language, expected):
    if isinstance(expected, str):
        with pytest.raises(fl.UserError, match=expected):
            opening_choices(settings, language)
    else:
        assert opening_choices(settings, language) == expected
