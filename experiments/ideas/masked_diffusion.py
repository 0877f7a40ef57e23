"""A masked diffusion model (Sahoo et al. 2024) learns to fill in bytes, and writes by filling in all of them.

python -m experiments.ideas.masked_diffusion tinyshakespeare.txt runs/diffusion

That reaches a bound of 2.02 nats per byte, and writes lines in a play's form, with many made-up words.
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import flaxformer_lite as fl

MASK = 0
"""No text holds this byte."""
RECIPE = {"model.visibility": "bidirectional", "tokenizer.kind": "bytes", "model.dropout": 0.0}
SIZE = {"model.layers": 4, "model.context": 64, "train.batch_size": 32, "train.steps": 3000}


class Denoising(fl.Task):
    """Hide a random share t of each row. Divided by t, the loss on those bytes bounds the text's own loss."""

    def batch(self, batch: dict[str, np.ndarray], step: Any) -> dict[str, np.ndarray]:
        text = batch["targets"]
        draws = [np.random.default_rng([step.seed, step.number, row]) for row in batch["rows"]]
        counts = np.array([[draw.integers(text.shape[1]) + 1] for draw in draws])
        hidden = np.stack([draw.permutation(text.shape[1]) for draw in draws]) < counts
        scale = (hidden * text.shape[1] / counts).astype(np.float32)
        return batch | {"tokens": np.where(hidden, MASK, text), "scale": scale}

    def loss(self, model: Any, batch: dict[str, Array]) -> Float[Array, "rows time"]:
        return -model.log_probs(batch) * batch["scale"]


def write(model: fl.Model, prompt: str = "", *, temperature: float = 0.7, seed: int = 0) -> str:
    """Fill the context after the prompt one byte at a time, in a random order."""
    known, length = model.tokenizer.encode(prompt), model.config.context
    forward = functools.partial(fl.forward, config=model.config)

    @jax.jit
    def fill(params: Any, row: Int[Array, " time"], place: int, key: Array) -> Int[Array, " time"]:
        logits = forward(params, tokens=row[None])[0, place, :256].at[MASK].set(-jnp.inf)
        return row.at[place].set(jax.random.categorical(key, logits / temperature))

    row = jnp.array(known + [MASK] * (length - len(known)))
    places = np.random.default_rng(seed).permutation(np.arange(len(known), length))
    for place, key in zip(places, jax.random.split(jax.random.key(seed), len(places)), strict=True):
        row = fill(model.params, row, place, key)
    return model.tokenizer.decode(row.tolist())


if __name__ == "__main__":
    fl.setup()
    trained = fl.train(RECIPE | SIZE, data=sys.argv[1], out=sys.argv[2], task=Denoising)
    print(*(write(trained, seed=seed) for seed in range(3)), sep="\n\n---\n\n")
