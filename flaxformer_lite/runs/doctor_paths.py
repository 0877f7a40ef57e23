"""The checks of `doctor --full`: each path that only an accelerator takes, against the plain one."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float

from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.hardware.target import Target, current_target, targeting
from flaxformer_lite.inference.loading import load_model
from flaxformer_lite.inference.model import decoder_of
from flaxformer_lite.inference.translation import Translator
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.precision import compute_dtype
from flaxformer_lite.model.specs import init
from flaxformer_lite.model.transformer import forward
from flaxformer_lite.recipes.request import Request, make_request
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.runs.loop import run_training
from flaxformer_lite.runs.plan import plan_draft, plan_training
from flaxformer_lite.runs.trainer import Trainer
from flaxformer_lite.storage.directory import RunDirectory

Check = Callable[[], dict[str, Any]]

VERSE = "one for sorrow, two for joy, three for a girl, four for a boy, five for silver, six for gold; "
_SMALL: dict[str, Any] = dict(vocab_size=256, width=128, heads=2, layers=1, context=128)
SHAPES: dict[str, dict[str, Any]] = {
    "rows of 200": dict(context=200),
    "heads of 256": dict(head_dim=256),
    "delta rule and convolution": dict(layers=2, mixers=("delta", "convolution")),
    "experts": dict(experts=3, experts_per_token=3),  # All are chosen, so rounding cannot change which.
    "scan and remat": dict(layers=2, scan=True, remat=True, window=50),
    "encoder-decoder": dict(encoder_layers=1),
    "float16": dict(dtype="float16"),
}
_WORDS = [phrase.split() for phrase in VERSE.strip("; ").split(", ")] * 8
TASKS: dict[str, list[dict[str, Any]]] = {
    "translation": [dict(source=words[0], target=words[-1]) for words in _WORDS],
    "classification": [dict(text=" ".join(words), label=len(words) % 2) for words in _WORDS],
    "contrastive": [
        dict(source=f"{n} {words[0]}", target=f"{n} {words[-1]}") for n, words in enumerate(_WORDS)
    ],
    "masked": [dict(text=VERSE * 9)] * 20,
    "spans": [dict(text=VERSE * 9)] * 20,
    "conversations": [
        dict(messages=[dict(role="user", content=words[0]), dict(role="assistant", content=words[-1])])
        for words in _WORDS
    ],
    "preferences": [dict(prompt=words[0], chosen=words[-1], rejected="none") for words in _WORDS],
    "reward": [dict(prompt=words[0]) for words in _WORDS],
    "teacher": [dict(text=VERSE[::-1] * 9)] * 20,
}
_NAMED = ("classification", "contrastive", "masked", "spans")
_NEW = {"tokenizer.kind": "bytes", "model.width": 128, "model.context": 128, "model.dropout": 0.0}
_SHORT: dict[str, Any] = {
    "train.steps": 2,
    "train.batch_size": 8,
    "optimizer.kind": "adamw",
    "optimizer.learning_rate": 1e-4,
}


class FailedError(Exception):
    """A check ran, and its result is wrong."""


def full_checks(run: RunDirectory) -> dict[str, Check]:
    """`run` will hold a model that knows the verse."""
    checks: dict[str, Check] = {
        name: functools.partial(check_gradient, **own) for name, own in SHAPES.items()
    }
    checks |= {task: functools.partial(check_task, task, run) for task in TASKS}
    checks["beam search"] = functools.partial(check_beam, run.path.with_name("translation"))
    checks |= {
        f"sampling in {name}": functools.partial(check_sampling, run, name) for name in ("auto", "int8")
    }
    return checks | {"GPT-2 124M": time_gpt2}


def _within(error: float, tolerance: float) -> dict[str, Any]:
    if not error < tolerance:
        raise FailedError(f"it differs from the plain path by {error:.2g}, where {tolerance:g} is allowed.")
    return {"difference": error}


def _tolerance(config: ModelConfig) -> float:
    return 0.05 if compute_dtype(config).itemsize == 2 else 1e-3


def _not_plain() -> dict[str, Any]:
    """Choose a kernel other than the plain one.

    A CPU takes the plain path by default, and would be compared with itself.
    """
    return dict(kernel="blockwise") if current_target().is_cpu else {}


def check_gradient(**changes: Any) -> dict[str, Any]:
    """On packed rows, against the host's CPU in float32."""
    config = ModelConfig(**_SMALL | _not_plain() | changes)
    params = jax.device_get(jax.jit(init, static_argnums=1)(jax.random.key(0), config))
    tokens = np.random.default_rng(0).integers(256, size=(2, config.context))
    rows = dict(segments=1 + np.tile(np.arange(config.context) // 70, (2, 1)))
    rows |= dict(source=tokens[::-1], source_segments=rows["segments"]) if config.encoder_layers else {}

    def gradient(config: ModelConfig) -> Any:
        def loss(params: Any, rows: Any) -> jax.Array:
            logits = forward(params, config, jnp.asarray(tokens), **rows)
            return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(tokens[::-1])).sum()

        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.jit(jax.grad(loss))(params, rows))])

    found, host = gradient(config), jax.local_devices(backend="cpu")[0]
    with jax.default_device(host), targeting(Target("cpu", "cpu", (host,), 2**32)):
        right = gradient(
            dataclasses.replace(config, dtype="float32", kernel="plain", scan=False, remat=False)
        )
    return _within(float(np.linalg.norm(found - right) / np.linalg.norm(right)), _tolerance(config))


def _by_turns(completions: list[str], **_: Any) -> list[float]:
    """Reward replies by turns, so that no group ties."""
    return [float(number % 2) for number in range(len(completions))]


def check_task(task: str, base: RunDirectory, **changes: Any) -> dict[str, Any]:
    """Train for two steps, and compare one batch's gradient with the plain kernel's in float32.

    Both get the same batch, because rounding can change which replies are sampled.
    """
    options: dict[str, Any] = dict(task=task) if task in _NAMED else {}
    options |= {
        name: given for name, given in dict(reward=_by_turns, teacher=base.path).items() if name == task
    }
    # At a lower temperature all replies would be the verse, and their gradients would cancel.
    settings = _SHORT | ({"train.max_tokens": 8, "train.temperature": 3.0} if task == "reward" else {})
    if task in ("preferences", "reward", "teacher"):
        options["init"], settings["lora.rank"], settings["model.dropout"] = base.path, 2, 0.0
    else:
        settings |= _NEW | ({"model.layers": 1} if task in ("translation", "spans", "conversations") else {})
        settings |= {"model.encoder_layers": 1} if task != "conversations" else {}

    def request(model: dict[str, Any]) -> Request:
        own = {f"model.{name}": value for name, value in model.items()}
        return make_request(overrides=settings | own, files={"data": TASKS[task]}, **options)

    tried, plain = request(_not_plain() | changes), request(dict(dtype="float32", kernel="plain"))
    unwritten = RunDirectory(base.path.with_name("unwritten"))
    trainers = [Trainer(plan_training(each, unwritten), None, Path()) for each in (tried, plain)]
    batch = trainers[0].batch(0, 0)
    found, right = (_first_gradient(trainer, batch) for trainer in trainers)
    run_training(tried, RunDirectory(base.path.with_name(task)))
    error = float(np.linalg.norm(found - right) / np.linalg.norm(right))
    return _within(error, _tolerance(trainers[0].plan.objective.config))


def _first_gradient(trainer: Trainer, batch: Arrays) -> Float[np.ndarray, " parameters"]:
    """After one step, Adam's first moment points along the gradient."""
    length = trainer.read(trainer.update(0, batch))["grad_norm"]
    moments = [np.ravel(x) for name, x in trainer.arrays()["optimizer"].items() if ".mu." in name]
    return length * (direction := np.concatenate(moments)) / np.linalg.norm(direction)


def check_beam(translator: Path) -> dict[str, Any]:
    """Compare a beam of one with greedy decoding, and a wider beam's scores with those of whole texts."""
    exact, lines = load_model(translator, dtype="float32"), VERSE.split()[:16]
    if exact.translate(lines, beam=1, max_tokens=8) != exact.generate(lines, temperature=0, max_tokens=8):
        raise FailedError("a beam of one differs from greedy decoding.")
    model = load_model(translator, dtype="auto")
    search = Translator(decoder_of(model), model.tokenizer, 4, 4, 1.0, max_tokens=8, quiet=True)
    errors = [
        abs(score - exact.score([ids.tolist()], sources=[line])[0].mean())
        for line, found in zip(lines, search.written(list(enumerate(lines, 1))), strict=True)
        for ids, score in found
    ]
    return _within(float(np.max(errors)), _tolerance(model.config))


def check_sampling(run: RunDirectory, dtype: str) -> dict[str, Any]:
    """Compare the sampling loop's log-probabilities with those from reading its samples whole in float32."""
    exact, prompt = load_model(run.path, dtype="float32"), VERSE[:28]
    (samples,) = load_model(run.path, dtype=dtype).sample([prompt], n=2, max_tokens=16, seed=0)
    ids = np.array([[exact.tokenizer.start_id, *exact.tokenizer.encode(prompt), *samples[0].ids]])
    config, count = dataclasses.replace(exact.config, kernel="plain"), len(samples[0].ids)
    chances = jax.nn.softmax(jax.jit(forward, static_argnums=1)(exact.params, config, ids[:, :-1]))[
        0, -count:
    ]
    right = np.asarray(chances)[np.arange(count), ids[0, -count:]]
    return _within(float(np.abs(np.exp(samples[0].log_probs) - right).max()), 0.1)


def time_gpt2() -> dict[str, Any]:
    """Time the step that `train` would choose for GPT-2, with AdamW, on rows of 1,024 tokens."""
    target = current_target()
    rows, steps = (1, 2) if target.is_cpu else (16 * len(target.devices), 10)
    request = make_request("gpt2", {"optimizer.kind": "adamw", "train.batch_size": rows, "train.steps": 1000})
    plan = plan_draft(resolve(request, read_data=False))
    trainer = Trainer(plan, None, Path())
    trainer.read(trainer.step(0, 0))
    start = time.perf_counter()
    jax.block_until_ready([trainer.step(step, 0) for step in range(1, steps + 1)])
    speed = steps * rows * 1024 / (time.perf_counter() - start)
    return dict(
        tokens_per_second=speed, dtype=compute_dtype(plan.objective.config).name, strategy=plan.strategy.name
    )
