"""Model cards, and the check that an export must pass. tests/verify runs the cards' lines."""

import dataclasses
import functools
import json
import os
import shutil

import gguf
import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import ModelCard

import flaxformer_lite as fl
from flaxformer_lite.hardware.target import current_target, targeting
from flaxformer_lite.inference import export_check
from flaxformer_lite.inference.loading import open_model
from flaxformer_lite.pretrained import writing
from flaxformer_lite.pretrained.cards import lineage_of
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.tokenizing.huggingface import HuggingFaceTokenizer
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from tests.helpers import FAMILY_SHAPES, contents, metrics, random_params, serving
from tests.pretrained.test_round_trips import edit, exported

CONFIG = dataclasses.replace(FAMILY_SHAPES["llama"], width=32, layers=1)
LORA = {"lora.rank": 2, "train.steps": 2, "train.batch_size": 2, "parallel.strategy": "single"}
TABLE = "our `facts` | <b>.csv"


@pytest.fixture(scope="module")
def llama():
    return fl.Model(random_params(CONFIG), CONFIG, ByteTokenizer())


@pytest.fixture(scope="module")
def tuned(once):
    """A folder with a base, a table, and a LoRA run on those."""

    def make(folder):
        exported(folder / "base", CONFIG)
        (folder / "base/README.md").write_text("---\nlicense: apache-2.0\n---\n")
        for name, numbers in ((TABLE, range(30)), ("dev.csv", range(30, 37))):
            (folder / name).write_text("source,target\n" + "".join(f"zebra {n},{n % 3}x\n" for n in numbers))
        data = dict(data=folder / TABLE, valid_data=folder / "dev.csv")
        fl.train(LORA, init=folder / "base", out=folder / "run", progress=False, **data)

    return once("tuned-for-cards", make)


@pytest.mark.parametrize("format", ["transformers", "peft", "gguf"])
def test_a_card_says_what_the_run_was_and_nothing_private(tuned, tmp_path, format):
    fl.export(tuned / "run", out=tmp_path / "out", format=format)
    path = tmp_path / ("out.README.md" if format == "gguf" else "out/README.md")
    card, losses = (
        ModelCard.load(path),
        [x["valid_loss"] for x in metrics(tuned / "run") if "valid_loss" in x],
    )
    assert (card.data.license, card.data.library_name, card.data.base_model) == ("apache-2.0", format, None)
    assert {x.metric_type: x.metric_value for x in card.data.eval_results}["loss"] == round(losses[-1], 4)
    for words in (
        "from `base`", "`completion`, with `LoRA of rank 2`",
        f"| `loss` | {losses[0]:.4f} | {losses[-1]:.4f} |",
        r"| `` our `facts` \| <b>.csv `` | pairs | 30 pairs |  |", "| `dev.csv` | pairs |  | 7 pairs |",
    ):  # fmt: skip
        assert words in card.text
    for private in ("zebra", tuned.name, tmp_path.name):
        assert private not in card.content
    if format == "gguf":
        fields = gguf.GGUFReader(tmp_path / "out").fields
        assert fields["general.license"].contents() == "apache-2.0"
        assert fields["general.description"].contents() == path.read_text()


def test_a_card_counts_what_was_held_out_of_a_text(run, text, tmp_path):
    fl.export(run, out=tmp_path)
    (file,) = json.loads((run / "data.json").read_text())["sources"][0]["files"]
    held, card = sum(b - a for a, b in file["held_out"]), (tmp_path / "README.md").read_text()
    assert f"`story.txt` | running text | {text.stat().st_size - held:,} bytes | {held:,} bytes |" in card
    assert "trained from random weights" in card


def test_a_run_that_stored_no_lineage_takes_no_folder_for_a_model_on_the_hub(tuned, tmp_path):
    stored = json.loads((shutil.copytree(tuned / "run", tmp_path / "run") / "config.json").read_text())
    for init, expected in [
        (tuned / "base", ("base", "apache-2.0", 1)),
        (tuned / "run", ("base", "apache-2.0", 2)),
        ("private/gone", ("gone", None, 1)),
    ]:
        edit(tmp_path / "run/config.json", start={}, recipe=stored["recipe"] | {"init": str(init)})
        made = open_model(tmp_path / "run").provenance.lineage()
        assert (made.base, made.license.get("license"), len(made.stages)) == expected and not made.is_on_hub


def test_scores_from_before_rounding_are_not_given_as_the_files_own(tuned, tmp_path, invoke):
    invoke("export", tuned / "run", "--out", tmp_path / "a.gguf", "--format", "gguf", "--bits", 4)
    card = ModelCard.load(tmp_path / "a.README.md")
    assert "rounded to 4 bits afterwards" in card.text and not card.data.eval_results


@pytest.mark.slow
def test_a_card_gives_a_samples_size_and_names_the_current_folders_file(tuned, tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    monkeypatch.chdir(tmp_path / "a")
    shutil.copy(tuned / TABLE, "a.csv")
    fl.train(LORA, init=tuned / "base", data=".", valid_data=tuned / "dev.csv", out=tmp_path / "run")
    fl.export(tmp_path / "run", out=tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    names = {x.metric_type: x.metric_name for x in card.data.eval_results}
    assert (names["exact_match"], names["loss"]) == ("exact_match on 7 examples", None)
    assert "| `a.csv` | pairs |" in card.text


@pytest.mark.slow
def test_a_licence_outlasts_its_base_through_saving_and_more_training(tuned, tmp_path, monkeypatch):
    files = shutil.copytree(tuned / "base", tmp_path / "mirror/someone/tiny/resolve/main")
    (files / "README.md").write_text("---\nlicense: other\nlicense_name: own\nlicense_link: LICENSE\n---\n")
    shutil.copytree(files, files.with_name("a" * 40))
    shutil.copy(tuned / TABLE, tmp_path / "mirror/first.csv")
    with serving(tmp_path / "mirror") as address, monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=address, token=False)
        patch.setattr(huggingface_hub, "hf_hub_download", download)
        data = f"{address}/first.csv?token=hunter2"
        fl.train(LORA, init="someone/tiny", data=data, out=tmp_path / "one").save(tmp_path / "saved")
    records = [{"source": f"a {n}", "target": "b"} for n in range(30)]
    fl.train(LORA, init=fl.load(tmp_path / "saved"), data=records, out=tmp_path / "two")
    for name, stages in (("saved", 1), ("two", 2)):
        fl.export(tmp_path / name, out=tmp_path / f"{name}-hf")
        card = ModelCard.load(tmp_path / f"{name}-hf/README.md")
        assert (card.data.base_model, card.data.license_name) == ("someone/tiny", "own")
        assert card.data.license_link == "https://huggingface.co/someone/tiny/blob/main/LICENSE"
        assert (
            card.text.count("## Training") == stages and "`first.csv`" in card.text and card.data.eval_results
        )
        assert "hunter2" not in card.content and "127.0.0.1" not in card.content


@pytest.mark.parametrize(
    ("content", "licence"),
    [
        ("\ufeff---\r\nlicense: mit\r\n---\r\n# Café".encode(), "mit"),
        ("---\nlicense: mit\n---\n".encode("utf-16"), "mit"),
        (b"---\nlicense:\n- mit\n- cc-by-4.0\nmodel-index: 3\n---\n\xe9", "mit, cc-by-4.0"),
        (b"---\nlicense: [\n---\n", None),
        (b"# Title\n---\nlicense: mit\n---\n", None),
    ],
)
def test_a_bases_card_is_read_however_it_was_saved(tmp_path, content, licence):
    (tmp_path / "README.md").write_bytes(content)
    assert lineage_of(Repository(str(tmp_path))).license.get("license") == licence


def test_a_readme_of_the_users_is_never_replaced(llama, tmp_path):
    (tmp_path / "README.md").write_text("Mine.")
    with pytest.raises(fl.UserError, match=r"holds README\.md"):
        fl.export(llama, out=tmp_path)
    for _ in range(2):  # A card that is as it was written may be replaced.
        fl.export(llama, out=tmp_path / "a.gguf", format="gguf")
        (tmp_path / "a.gguf").unlink()
    card = tmp_path / "a.README.md"
    card.write_text(card.read_text().replace("## Use", "My notes.\n\n## Use"))
    before = contents(tmp_path)
    with pytest.raises(fl.UserError, match=r"would replace .*a\.README\.md"):
        fl.export(llama, out=tmp_path / "a.gguf", format="gguf")
    assert contents(tmp_path) == before and (tmp_path / "README.md").read_text() == "Mine."


def change_weight(folder):
    (path,) = folder.glob("*.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        tensors, metadata = safetensors.numpy.load_file(path), file.metadata()
    tensors[max(tensors) if "adapter" in path.name else "model.embed_tokens.weight"][-1, -1] += 0.1
    safetensors.numpy.save_file(tensors, path, metadata)


@pytest.mark.parametrize(
    ("format", "spoil", "message"),
    [
        ("transformers", change_weight, "its embedding differed"),
        ("transformers", lambda x: os.truncate(x / "model.safetensors", 999), "could not be read"),
        ("transformers", lambda x: edit(x / "config.json", max_position_embeddings=99), "context was 99"),
        ("transformers", lambda x: edit(x / "config.json", hidden_act="relu"), "its outputs differed"),
        ("transformers", lambda x: edit(x / "tokenizer.json", normalizer={"type": "Lowercase"}), "tokens"),
        ("transformers", lambda x: edit(x / "generation_config.json", eos_token_id=3), "its end tokens"),
        ("peft", change_weight, r"value\.kernel differed"),
        ("peft", lambda x: edit(x / "adapter_config.json", lora_alpha=99), "kernel differed"),
    ],
)  # fmt: skip
def test_a_spoilt_export_is_refused_and_leaves_nothing(tuned, tmp_path, monkeypatch, format, spoil, message):
    def spoiling(out, *arguments, **options):
        write(out, *arguments, **options)
        spoil(out)

    write, before = writing.write_folder, contents(tuned / "run")
    for module in ("writing", "peft"):
        monkeypatch.setattr(f"flaxformer_lite.pretrained.{module}.write_folder", spoiling)
    with pytest.raises(fl.UserError, match=f"was not kept.*{message}"):
        fl.export(tuned / "run", out=tmp_path / "new/out", format=format)
    assert os.listdir(tmp_path) == [] and contents(tuned / "run") == before


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_spoilt_gguf_file_is_refused(llama, tmp_path, monkeypatch, bits):
    quantize = gguf.quants.quantize
    with monkeypatch.context() as patch, pytest.raises(fl.UserError, match="was not kept"):
        patch.setattr(gguf.quants, "quantize", lambda x, kind: quantize(x[::-1] if x.ndim > 1 else x, kind))
        fl.export(llama, out=tmp_path / "a.gguf", format="gguf", bits=bits)
    assert os.listdir(tmp_path) == []
    fl.export(llama, out=tmp_path / "a.gguf", format="gguf", bits=bits)


def test_a_tokenizer_that_llama_cpp_would_read_otherwise_is_refused(tmp_path):
    exported(tmp_path / "model", CONFIG)
    edit(tmp_path / "model/tokenizer.json", normalizer={"type": "Lowercase"})
    assert isinstance(fl.load(tmp_path / "model").tokenizer, HuggingFaceTokenizer)
    with pytest.raises(fl.UserError, match=r"its tokens for 'The old.*Export it for transformers"):
        fl.export(tmp_path / "model", out=tmp_path / "a.gguf", format="gguf")


@pytest.mark.parametrize(("format", "memory", "shares"), [
    ("transformers", 2**30, True), ("gguf", 2**30, False), ("gguf", 2**18, True),
])  # fmt: skip
def test_the_check_holds_a_second_model_only_if_it_must_and_can(
    llama, tmp_path, monkeypatch, format, memory, shares
):
    run, seen = export_check._run, []
    monkeypatch.setattr(export_check, "_run", lambda params, *rest: seen.append(params) or run(params, *rest))
    with targeting(dataclasses.replace(current_target(), memory=memory)):
        fl.export(llama, out=tmp_path / "out", format=format)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a is b, *seen))) == shares


def test_a_model_that_diverged_is_not_exported(llama, tmp_path):
    broken = dataclasses.replace(llama, params=llama.params | {"output": llama.params["output"] * np.nan})
    with pytest.raises(fl.UserError, match="output is not finite"):
        fl.export(broken, out=tmp_path / "out")
