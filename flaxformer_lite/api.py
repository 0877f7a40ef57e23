"""The calls that join runs to views: what the commands do, from Python."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import jax
import numpy as np

from flaxformer_lite.addresses import shown
from flaxformer_lite.data.settings import Data
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.data.tokens import check_keeps_text
from flaxformer_lite.errors import UserError, argument, check_whole
from flaxformer_lite.hardware.process import Parallel, keep_freed_memory, start_devices, use_every_core
from flaxformer_lite.inference.exporting import check_format, export_model
from flaxformer_lite.inference.loading import load_model
from flaxformer_lite.inference.model import Model
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.recipes.checks import config_after
from flaxformer_lite.recipes.request import (
    Location,
    Locations,
    Overrides,
    Request,
    make_request,
    parse_overrides,
)
from flaxformer_lite.recipes.run_data import read_dataset
from flaxformer_lite.recipes.schema import section
from flaxformer_lite.recipes.tokenizers import learn_tokenizer
from flaxformer_lite.runs import dry_run as dry
from flaxformer_lite.runs.before_after import dtype_after_training
from flaxformer_lite.runs.branches import Branch
from flaxformer_lite.runs.evaluation import evaluate_on
from flaxformer_lite.runs.events import Callback
from flaxformer_lite.runs.harness import run_tasks
from flaxformer_lite.runs.loop import run_training
from flaxformer_lite.runs.sweeps import Sweep
from flaxformer_lite.storage.buckets import destination
from flaxformer_lite.storage.cache import keep_compiled_programs
from flaxformer_lite.storage.checkpoints import best_of_each_scale, folders
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.downloads import showing_downloads
from flaxformer_lite.storage.snapshot import read_progress
from flaxformer_lite.tasks.choosing import detected
from flaxformer_lite.tasks.facts import Architecture, RowShape, Scoring
from flaxformer_lite.tasks.scoring import rows_to_score
from flaxformer_lite.tasks.task import Task
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.training.loss import TokenLoss
from flaxformer_lite.views.confusion import draw_confusion
from flaxformer_lite.views.inspection import Page, inspection_page
from flaxformer_lite.views.plots import picture_format, plot, plot_groups
from flaxformer_lite.views.profile import Profile
from flaxformer_lite.views.progress import ProgressView
from flaxformer_lite.views.scores import show_before_and_after
from flaxformer_lite.views.tensorboard import TensorBoardLog
from flaxformer_lite.views.terminal import download_bar, say, showing_notices, tracker
from flaxformer_lite.views.wandb import WandbLog

DataArgument = Any
"""Paths; any iterable of records; or, for training, a function from a step to a batch."""


def setup(*, cpu_devices: int | None = None) -> None:
    """Tune this process as the command does. Call it before any other JAX work.

    It splits the CPU into `cpu_devices` devices (by default one for each core, up to 8), keeps compiled
    programs on disk, and tells glibc to keep freed memory. JAX settings made already are left alone.
    """
    use_every_core(cpu_devices)
    keep_compiled_programs()
    keep_freed_memory()


@overload
def train(recipe: Any = None, *, dry_run: Literal[True], **arguments: Any) -> dict[str, Any]: ...
@overload
def train(recipe: Any = None, **arguments: Any) -> Model: ...
def train(  # type: ignore[misc]
    recipe: Location | Mapping[str, Any] | None = None,
    *,
    data: DataArgument = None,
    source: Location | None = None,
    target: Location | None = None,
    valid_data: DataArgument = None,
    valid_source: Location | None = None,
    valid_target: Location | None = None,
    init: Location | Model | None = None,
    task: str | Task | type[Task] | None = None,
    reward: Any = None,
    teacher: Location | Model | None = None,
    branch: str | None = None,
    out: Location | None = None,
    overrides: Overrides | None = None,
    parts: Parts | None = None,
    optimizer: Any = None,
    loss: TokenLoss | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    dry_run: bool = False,
) -> Model | dict[str, Any]:
    """Train in the run directory `out`, or resume there, and return the best checkpoint.

    `recipe` is a TOML file, a preset's name or a mapping; `overrides` changes its keys, as in
    `{"train.steps": 500}`. What neither sets is fitted to the data. `optimizer` is any Optax transformation,
    and `loss` takes logits and targets and gives a loss for each position. Callbacks get every `Event`.
    `task` is a built-in task's name or a `Task`; by default it is detected from the data.
    A `reward` is `f(prompts, completions, **columns)`, which gives a number for each completion; or a list
    of such; or "answer". A `teacher` is a model to distil.
    A `branch`, "RUN@STEP", goes on in `out` from that checkpoint, with its optimizer and place in the data.
    A `dry_run` writes no run, and returns what it understood, with two `examples`. It reads no weights,
    unless Whisper must find the language.
    """
    files = dict(
        data=data,
        source=source,
        target=target,
        valid_data=valid_data,
        valid_source=valid_source,
        valid_target=valid_target,
    )
    functions = {"optimizer.function": optimizer, "train.loss": loss}
    request = make_request(
        recipe,
        overrides,
        parts,
        files=files,
        functions=functions,
        init=init,
        task=task,
        reward=reward,
        teacher=teacher,
    )
    if branch is not None and out is None:
        raise UserError(f"{argument('branch')} needs a new folder, as {argument('out')}.")
    out = default_out(recipe, source if data is None else data, init) if out is None else out
    start_devices(section(Parallel, request.settings))
    run = RunDirectory(out, for_training=not dry_run)
    parent = None if branch is None else Branch.named(os.fspath(branch))
    with _showing_progress() if progress else contextlib.nullcontext():
        if dry_run:
            return dry.dry_run(request, run, parent)
        last = [show_before_and_after] if progress else []
        _train_in_view(request, run, callbacks, last, progress=progress, branch=parent)
        if jax.process_index() == 0:
            plot_groups({run.path.name: [run]}, run.path / "loss.png")
            if confusion := read_progress(best_of_each_scale(run, folders(run))[0]).get("confusion"):
                draw_confusion(confusion, run.path / "confusion.png")
            run.store.publish()
        return load_model(run, dtype=dtype_after_training(run), parts=request.parts)


def load(
    model: Location,
    *,
    checkpoint: str | int = "best",
    dtype: Any = None,
    parts: Parts | None = None,
    tensor: int | None = None,
    overrides: Overrides | None = None,
) -> Model:
    """Open a run directory, a Hugging Face folder, or a model on the hub by its name.

    `checkpoint` is "best", "latest" or a step. Weights are float32 unless `dtype` is "bfloat16", "float16",
    "int8", "int4", or "auto" for what the device computes in. `tensor` devices share each layer. A run that
    swapped parts needs them again in `parts`: loading never imports code. Other `parts` edit the model, and
    so do `overrides` of its mixers, context, rotary positions and `tokenizer.add`. What is new starts afresh.
    """
    changes = parse_overrides(overrides or {})
    return load_model(
        model, checkpoint=checkpoint, dtype=dtype, parts=parts, tensor=tensor, track=tracker("Loading"),
        edit=lambda config: config_after(changes, config, os.fspath(model)),
    )  # fmt: skip


def evaluate(
    model: Model | Location,
    *,
    data: DataArgument = None,
    source: Location | None = None,
    target: Location | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    tokenized: bool = False,
    columns: str | Sequence[str | int] | None = None,
    encoding: str | None = None,
    overrides: Overrides | None = None,
    window: int | None = None,
    stride: int | None = None,
    prefix: str = "",
    split_sentences: bool | None = None,
    exact: bool = False,
    bleu_tokenizer: str | None = None,
    tasks: Locations | None = None,
    limit: int | None = None,
    fewshot: int | None = None,
    reward: Any = None,
    task: str | Task | type[Task] | None = None,
    confusion: Location | None = None,
    max_tokens: int | None = None,
    predictions: Location | None = None,
    against: Model | Location | None = None,
) -> dict[str, Any]:
    """Score a model on files or records, by the task that suits them, or by the one that `task` names.

    Text gets a `loss` in nats per token, in windows of `window` tokens that begin `stride` apart. Prompts
    with references also get greedy replies of up to `max_tokens`, with their `exact_match` and `rouge_l`.
    A translator gets `bleu` (of `tokenized` text as it stands), a classifier `accuracy` and a `confusion`
    picture, and prompts with a `reward` its mean. `tasks` are lm-evaluation-harness's.

    `limit` scores only the first examples. Each example's result is written to the JSON Lines file
    `predictions`, and the `worst` are returned. With a second model `against`, the result's `against` has
    each score's `difference`, with its 95% `interval` by the paired bootstrap.
    """
    if tasks is not None:
        for_files = (data, source, target, reward, task, confusion, max_tokens, predictions, against)
        if any(each is not None for each in for_files):
            raise UserError(f"{argument('tasks')} bring their own data. Score files in a call of their own.")
        names = os.fspath(tasks).split(",") if isinstance(tasks, Location) else tasks
        return run_tasks(_loaded(model, "auto"), names, limit=limit, fewshot=fewshot)
    if fewshot is not None:
        raise UserError(f"{argument('fewshot')} is for the harness's {argument('tasks')}. Leave it out.")
    reading = {
        f"data.{name}": value for name, value in dict(columns=columns, encoding=encoding).items() if value
    }
    request = make_request(
        reading, overrides, files=dict(data=data, source=source, target=target), reward=reward, task=task
    )
    scoring = Scoring(
        beam, length_penalty, prefix, split_sentences, exact, tokenized, bleu_tokenizer, window, stride,
        max_tokens,
    )  # fmt: skip
    model = _loaded(model, "auto")
    if confusion is not None and picture_format(confusion) and len(model.config.labels) < 2:
        raise UserError(f"{argument('confusion')} is for a model that chooses among labels.")
    other = None if against is None else _loaded(against, "auto")
    scores = evaluate_on(
        model, request, scoring, limit=limit, against=other, predictions=predictions, report=say
    )
    if confusion is not None and "confusion" in scores:
        draw_confusion(scores["confusion"], confusion)
    return scores


def export(model: Model | Location, *, out: Location, format: str = "transformers", bits: int = 16) -> None:
    """Write a folder for transformers; for "peft", a LoRA run's adapter alone; for "gguf", a file for
    llama.cpp with weights of 16, 8 or 4 `bits`. It gets a model card, and is checked before it is kept."""
    check_format(format, bits)
    export_model(_loaded(model, None), os.fspath(out), format, bits)


def inspect(model: Model | Location, prompt: str, *, out: Location | None = None) -> Page:
    """Return a page that shows what the model does with a prompt, also written to `out`.

    It displays in a notebook, and its text is `.html`. A translator's prompt is the source.
    """
    with contextlib.nullcontext() if out is None else destination(out) as path:
        return inspection_page(_loaded(model, None), prompt, path)


def sweep(
    file: Location,
    *,
    out: Location,
    data: Locations | None = None,
    source: Location | None = None,
    target: Location | None = None,
    overrides: Overrides | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Run, or resume, a sweep. Writes results.md, results.csv and loss.png, and returns a row per variant."""
    files = make_request(files=dict(data=data, source=source, target=target))
    if files.records or files.functions:
        raise UserError(
            f"A sweep's {argument('data')} takes paths. Name a function in its file, as data.function."
        )
    planned = Sweep(file, out, parse_overrides(overrides or {}) | files.settings)
    with _showing_progress() if progress else contextlib.nullcontext():
        rows = planned.run(
            lambda request, run, callbacks: _train_in_view(request, run, callbacks, progress=progress)
        )
    plot(planned.out, out=planned.out / "loss.png")
    return rows


def train_tokenizer(data: DataArgument, *, vocab_size: int, overrides: Overrides | None = None) -> Tokenizer:
    """Learn the lossless SentencePiece tokenizer that `train` would, with at most `vocab_size` pieces."""
    dataset = read_dataset(make_request(overrides=overrides, files={"data": data}), Wanted())
    return learn_tokenizer([dataset], check_whole("vocab_size", vocab_size, 260, 2**24))


def batches(
    data: DataArgument,
    tokenizer: Tokenizer,
    *,
    batch_size: int,
    length: int,
    seed: int = 0,
    overrides: Overrides | None = None,
) -> Callable[[int], dict[str, np.ndarray]]:
    """Return a function from a step to its batch, for your own loop: `tokens`, `targets` and `weights`.

    Packed examples add `segments`, and pairs of sentences `source` and `source_segments`, all as `forward`
    takes them.
    """
    request = make_request(overrides=overrides, files={"data": data})
    numbers, seed = np.arange(check_whole("batch_size", batch_size, 1, 2**24)), check_whole("seed", seed, 0)
    config, length = ModelConfig(vocab_size=tokenizer.size), check_whole("length", length, 1, 2**26)
    dataset, settings = read_dataset(request, Wanted()), section(Data, request.settings)
    check_keeps_text(dataset, tokenizer, settings.max_left_out)
    shape = RowShape(tokenizer, config, length, "length", settings)
    rows = rows_to_score(detected(dataset.kind, Architecture(layers=1)), dataset, shape)

    def batch(step: int) -> dict[str, np.ndarray]:
        return rows.draw(seed, step * batch_size + numbers)

    return batch


def default_out(recipe: Any, data: Any, init: Any) -> str:
    """Name a run's folder after the starting model, the recipe and the first file."""
    out, with_query = _folder_for(recipe, data, init, shown), _folder_for(recipe, data, init, str)
    if with_query != out and os.path.isdir(with_query):
        raise UserError(
            f"A folder in runs/ was named after this address's query, which may be secret. Rename it to "
            f"{out}, and the same command resumes it."
        )
    return (
        f"{out}-tuned" if isinstance(init, Location) and Path(init).resolve() == Path(out).resolve() else out
    )


def _folder_for(recipe: Any, data: Any, init: Any, spell: Callable[[str], str]) -> str:
    first = data[0] if isinstance(data, list | tuple) and data else data
    # A model's name may hold dots, as Qwen2.5-0.5B does, and end in a revision.
    names = [spell(os.fspath(init)).replace("@refs/pr/", "@pr")] if isinstance(init, Location) else []
    files = [spell(os.fspath(name)) for name in (recipe, first) if isinstance(name, Location)]
    names += [Path(name).absolute().name.partition(".")[0] for name in files]
    named = [Path(name).absolute().name for name in names if name]
    unnamed = "demo" if data is None else "run"
    return os.path.join(
        "runs", re.sub(r"[^\w-]+", "_", "-".join(dict.fromkeys(filter(None, named)))) or unnamed
    )


@contextlib.contextmanager
def _showing_progress() -> Iterator[None]:
    with showing_notices(), showing_downloads(download_bar):
        yield


def _loaded(model: Model | Location, dtype: str | None) -> Model:
    return model if isinstance(model, Model) else load(model, dtype=dtype)


def _train_in_view(
    request: Request,
    run: RunDirectory,
    callbacks: Sequence[Callback],
    last_views: Sequence[Callback] = (),
    *,
    progress: bool,
    branch: Branch | None = None,
) -> None:
    views: list[Any] = [ProgressView()] if progress else []
    known = [RunDirectory(run.name), *([branch.parent] if branch else [])]
    settings = next((each.read_config().settings for each in known if each.is_run), {}) | request.settings
    if settings.get("train.tensorboard"):
        views.append(TensorBoardLog(run.path / "tensorboard"))
    if settings.get("train.wandb"):
        views.append(WandbLog(run, settings["train.wandb"]))
    if settings.get("train.profile"):
        views.append(Profile(run.path / "profile", settings["train.profile"]))
    with contextlib.ExitStack() as stack:
        for view in views:
            stack.callback(view.close)
        run_training(request, run, callbacks, [*views, *last_views], branch)
