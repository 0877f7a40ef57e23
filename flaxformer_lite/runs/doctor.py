"""Trying the machine in hand: its versions, each kernel against the plain one, and a short run."""

import functools
import logging
import platform
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.process import Parallel, start_devices
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.inference.loading import load_model
from flaxformer_lite.layers.kernels.choice import choose_kernel, kernel_attention
from flaxformer_lite.layers.masks import Mask, causal_mask, padding_mask, segment_mask
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.runs.doctor_paths import VERSE, FailedError, full_checks
from flaxformer_lite.runs.events import Event
from flaxformer_lite.runs.log_levels import log_levels
from flaxformer_lite.runs.loop import run_training
from flaxformer_lite.storage.directory import RunDirectory

logger = logging.getLogger(__name__)

TOLERANCES = {"bfloat16": 0.03, "float32": 1e-4}
"""These are relative to the largest value. bfloat16 keeps 8 bits, so a sound kernel is off by about 0.01."""
_PACKAGES = ("flaxformer-lite", "jax", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy", "nvidia-cudnn")
_QUIET = {"": logging.WARNING, ".recipes": logging.ERROR, ".tasks": logging.ERROR}
"""Advice on the trials' own recipes and replies is of no use. Warnings about the machine stay."""
_RUN = {"tokenizer.kind": "bytes", "model.layers": 2, "train.batch_size": 16, "train.checkpoint_every": 40}


def doctor(*, full: bool = False) -> dict[str, Any]:
    """`versions`, `devices`, a list of `checks`, and whether all were `ok`. It holds no path or host name.

    `full` also tries each mixer, precision, task and way of decoding, and times GPT-2 124M.
    """
    target = current_target()
    installed = {
        (found.name or "").lower().replace("_", "-"): found.version for found in metadata.distributions()
    }
    checks = [
        _attempt(f"{kernel} kernel", functools.partial(check_kernel, kernel))
        for kernel in ("blockwise", target.fused_kernel)
        if kernel
    ]
    with tempfile.TemporaryDirectory() as folder:
        trial = _Trial(Path(folder))
        runs = dict(train=trial.train, resume=trial.resume, generate=trial.generate)
        for name, check in (runs | (full_checks(trial.run) if full else {})).items():
            checks.append(_attempt(name, check, folder))
    return {
        "ok": all(check["ok"] for check in checks),
        "versions": {
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.machine()}",
        }
        | {name: installed[name] for name in sorted(installed) if name.startswith(_PACKAGES)},
        "devices": dict(
            platform=target.platform,
            kind=target.kind,
            count=len(target.devices),
            memory=target.memory,
            dtype=target.dtype.name,
        ),
        "checks": checks,
    }


def _attempt(name: str, check: Callable[[], dict[str, Any]], folder: str | None = None) -> dict[str, Any]:
    start = time.perf_counter()
    try:
        with log_levels(_QUIET):
            result = {"ok": True} | check()
    except Exception as error:  # Whatever goes wrong belongs in the report.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        result = {"ok": False, "error": cause.replace(folder or "\0", "TEMP").replace(str(Path.home()), "~")}
    seconds = round(time.perf_counter() - start, 1)
    logger.info(f"Checked in {seconds} s: {name}. {result.get('error', 'It passed.')}")
    return {"name": name, **result, "seconds": seconds}


def check_kernel(kernel: str) -> dict[str, Any]:
    """Compare a kernel's values and gradients, in the target's precision, with the plain one's in float32."""
    length, dtype, generator = 256, current_target().dtype, np.random.default_rng(0)
    arrays = [jnp.asarray(generator.normal(size=(2, heads, length, 64)), dtype) for heads in (4, 4, 2, 2)]
    places = jnp.stack([jnp.arange(length)] * 2)
    masks = {
        "causal": causal_mask(),
        "window": causal_mask(window=50),
        "padding": padding_mask(places < jnp.array([[100], [0]])),
        "segments": causal_mask() & segment_mask(places // 70),
    }
    try:
        choose_kernel(kernel, arrays[1], arrays[2], masks["causal"])
    except UserError as error:  # Training falls back, so the machine still works.
        return {"warning": str(error)}

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def outputs(kernel: str, dtype: Any, mask: Mask, d_out: Array, *heads: Array) -> list[Array]:
        attend = functools.partial(kernel_attention, kernel=kernel, mask=mask)
        out, pull_back = jax.vjp(attend, *(x.astype(dtype) for x in heads))
        return [x.astype(jnp.float32) for x in (out, *pull_back(d_out.astype(dtype)))]

    errors = {}
    for name, mask in masks.items():
        with jax.default_matmul_precision("highest"):
            expected = outputs("plain", jnp.float32, mask, *arrays)
        pairs = zip(*jax.device_get((outputs(kernel, dtype, mask, *arrays), expected)), strict=True)
        errors[name] = float(np.max([abs(found - right).max() / abs(right).max() for found, right in pairs]))
        if not errors[name] < TOLERANCES[dtype.name]:
            raise FailedError(
                f"with the {name} mask it is off by {errors[name]:.2g}. Train with model.kernel=plain."
            )
    return {"largest_error": max(errors.values())}


class _Trial:
    """A small model learns a verse by heart."""

    def __init__(self, folder: Path) -> None:
        self.text, self.run = folder / "verse.txt", RunDirectory(folder / "run")
        self.text.write_text(VERSE * 300)

    def _events(self, steps: int) -> dict[str, Event]:
        """Train, and return the last event of each kind."""
        events: dict[str, Event] = {}
        request = make_request(overrides=_RUN | {"train.steps": steps}, files={"data": self.text})
        run_training(request, self.run, [lambda event: events.update({event.kind: event})])
        if not (loss := events["finish"].metrics["valid_loss"]) < 1:
            raise FailedError(f"the loss is {loss:.3f} after {steps} steps, and should be below 1.")
        return events

    def train(self) -> dict[str, Any]:
        start_devices(Parallel())
        events = self._events(40)
        return {
            "loss": events["finish"].metrics["valid_loss"],
            "tokens_per_second": events["step"].metrics["tokens_per_second"],
        }

    def resume(self) -> dict[str, Any]:
        events = self._events(80)
        if events["start"].step != 40:
            raise FailedError(f"it went on from step {events['start'].step}, not 40.")
        return {"loss": events["finish"].metrics["valid_loss"]}

    def generate(self) -> dict[str, Any]:
        model = load_model(self.run.path, dtype="auto")
        write = functools.partial(model.generate, [VERSE[:28]], max_tokens=64, temperature=0)
        if (text := write()[0]) != VERSE[28:92]:
            raise FailedError(f"it wrote {text!r} for {VERSE[28:92]!r}.")
        start = time.perf_counter()
        write()
        return {"tokens_per_second": 64 / (time.perf_counter() - start)}
