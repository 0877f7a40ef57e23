"""The notebooks in a real kernel, at reduced size, and the docs' examples that need a download."""

import functools
import itertools
import os
import re
import shutil

import jax
import nbformat
import pytest
from nbclient import NotebookClient

import flaxformer_lite as fl
from experiments.ideas import attribution_patching
from tests.helpers import ROOT, TINY, TINY_TRANSLATOR, examples


def execute(name, folder, devices, **settings):
    """Every output's content by its type, with each setting assigned again in the cell that defines it."""
    notebook = nbformat.read(ROOT / f"colab/{name}.ipynb", as_version=4)
    for setting, value in settings.items():
        pattern = rf"^{setting} = (\{{\n.*?^\}}|[^\n]*)"
        (cell,) = [cell for cell in notebook.cells if re.search(pattern, cell.source, re.M | re.S)]
        cell.source = re.sub(pattern, f"{setting} = {value!r}", cell.source, flags=re.M | re.S)
    for task, exercise in list(itertools.pairwise(notebook.cells)):
        if solution := re.search(r"A solution.*```python\n((\w+) = .*?)\n```", task.source, re.S):
            answers = (f"{solution[2]} = None", f"{solution[1]}; {solution[2]} *= 0", solution[1])
            exercise.source = "\n".join(exercise.source.replace(answers[0], answer) for answer in answers)
    flags = os.environ["XLA_FLAGS"].replace("count=8", f"count={devices}")
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_NUMPY_RANK_PROMOTION": "allow"}
    environment["JAX_COMPILATION_CACHE_DIR"] = jax.config.jax_compilation_cache_dir
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    NotebookClient(notebook, timeout=600).execute(cwd=str(folder), env=environment)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    kinds = {
        kind: [o.data[kind] for o in outputs if kind in o.get("data", {})]
        for kind in ("image/png", "text/html")
    }
    return kinds | {"text": "".join(output.get("text", "") for output in outputs)}


def on_any_devices(settings):
    return settings | {"parallel.strategy": "auto", "train.steps": 20}


def figure(text, label):
    return float(re.search(rf"^{re.escape(label)}.*?(\d+\.\d+(e[+-]\d+)?)", text, re.M)[1])


def assert_exercises_check_their_answers(shown):
    """`execute` ran each exercise as it stands, then with a wrong answer, and then with its solution."""
    verdicts = re.findall(r"^(Not answered|Not quite|Right)", shown["text"], re.M)
    assert verdicts == ["Not answered", "Not quite", "Right"] * 3


def test_the_experiments_on_each_part_give_what_the_course_says(tmp_path):
    shown = execute("1_transformer_from_parts", tmp_path, 1, MODEL="distilbert/distilgpt2")
    printed = functools.partial(figure, shown["text"])
    assert printed("unscaled") > 0.8 and printed("divided by √256") < 0.3
    assert printed("masked with −∞") == 0 and printed("masked with 0") > 0.5
    assert printed("without positions") == 0 and printed("with positions") > 0.5
    assert printed("two heads:") < 0.02 and min(printed("one head"), printed("two heads without")) > 0.2
    assert printed("without the bend") > 0.9 and printed("with ReLU") < 0.3

    def last(what, wiring):
        return float(re.search(rf"{what}, {re.escape(wiring)}: .*, (\S+) in the last", shown["text"])[1])

    for what in ("activations", "gradient"):
        assert last(what, "f(x)") < 1e-4 < last(what, "x + f(norm(x))") < 10 < last(what, "x + f(x)")
    assert all(last("tokens", wiring) < 0.05 for wiring in ("f(x)", "f(norm(x))", "norm(x + f(x))"))
    assert last("tokens", "x + f(norm(x))") > 1 and printed("24 layers, post-norm") > 0.9
    assert max(map(printed, ("2 layers, pre-norm", "2 layers, post-norm", "24 layers, pre-norm"))) < 0.1
    assert "0 1 10 11 2" in shown["text"] and "John" in shown["text/html"][-1]
    assert_exercises_check_their_answers(shown)


def test_the_course_trains_a_writer_and_a_translator(tmp_path):
    shown = execute("1b_teach_it_to_write_and_translate", tmp_path, 1, WRITING_STEPS=60)
    text, printed = shown["text"], functools.partial(figure, shown["text"])
    assert printed("training loss") < printed("how common") < printed("an even") < printed("the untrained")
    assert re.search(r"French: .* 100% translated", text) and "→ the black cat follows a white rabbit" in text
    assert "looked at most: le noir chat suit un blanc lapin" in text
    assert printed("values from the English") < 0.3 and re.search(r"English: .* 0% translated", text)
    assert_exercises_check_their_answers(shown)


def test_training_shows_progress_and_resumes_on_other_devices(text, tmp_path):
    shutil.copy(text, tmp_path)
    settings = on_any_devices(TINY)
    shown = execute("2_train_on_your_text", tmp_path, 8, TEXT=text.name, SETTINGS=settings)
    assert "pmap on 8" in shown["text"] and "\x1b" not in shown["text"].partition("--- temperature")[0]
    assert '<progress value="20" max="20">' in shown["text/html"][0] and len(shown["image/png"]) == 1
    again = execute(
        "2_train_on_your_text", tmp_path, 1, TEXT=text.name, SETTINGS=settings | {"train.steps": 30}
    )
    assert "single on 1" in again["text"] and "from step 20" in again["text"]


def test_french_to_english(pairs, tmp_path):
    files = {name: str(path) for name, path in pairs.items()}
    settings = on_any_devices(TINY_TRANSLATOR) | {"model.context": 64}
    shown = execute("3_french_to_english", tmp_path, 8, FILES=files, SETTINGS=settings)
    assert "BLEU" in shown["text"] and "cross_attention.weights" in shown["text/html"][-1]


def test_tuning_a_chat_model(chatty, tmp_path):
    settings = {"lora.rank": 2, "train.steps": 3, "train.batch_size": 2, "train.sequence_length": 128}
    (tmp_path / "shop.gguf").write_text("From an earlier tuning.")
    shown = execute("4_tune_a_chat_model", tmp_path, 1, MODEL=str(chatty), SETTINGS=settings)
    assert all(part in shown["text"] for part in ("step 3: validation loss", "95% interval", "wanted: "))
    assert (tmp_path / "shop.gguf").read_bytes()[:4] == b"GGUF"
    assert (tmp_path / "shop-adapter/adapter_model.safetensors").exists()


@pytest.mark.large
def test_smollm2_learns_the_shop_assistants_manner_and_stops(tmp_path):
    text = execute("4_tune_a_chat_model", tmp_path, 1)["text"]
    print(text)
    assert re.search(r"^Oranges: try the [a-z ]+\. Next, please!$", text, re.M)


def test_teaching_by_a_reward(chatty, tmp_path):
    settings = {"lora.rank": 2, "train.steps": 2, "train.batch_size": 8, "train.max_tokens": 4}
    shown = execute("5_teach_by_a_reward", tmp_path, 1, MODEL=str(chatty), SETTINGS=settings)
    assert "step 2: validation reward" in shown["text"]


@pytest.mark.large
def test_smollm2_learns_to_be_brief(tmp_path):
    text = execute("5_teach_by_a_reward", tmp_path, 1)["text"]
    print(text)
    rewards = [float(reward) for reward in re.findall(r"^([+-]\d\.\d\d)  ", text, re.M)]
    assert len(rewards) == 8 and sum(rewards[4:]) > sum(rewards[:4]) + 2


@pytest.mark.large
def test_patching_gpt2():
    imports, *rest = examples("docs/extending.md")
    patching, steering = [code for code in rest if "gpt2" in code and "assert" in code]
    with jax.numpy_rank_promotion("allow"):
        exec(imports + patching + steering, {})


@pytest.mark.large
def test_attribution_finds_gpt2s_name_movers_and_agrees_with_patching():
    model = fl.load("openai-community/gpt2")
    fall = attribution_patching.patcher(model, 64, direct=True)
    best = attribution_patching.ranked(estimates := attribution_patching.attributed(fall, model.config))[:3]
    assert set(best) == {(9, 9), (9, 6), (10, 0)}
    exact = attribution_patching.one_by_one(fall, model.config, best)
    assert [estimates[head] for head in best] == pytest.approx(exact, rel=0.2)
