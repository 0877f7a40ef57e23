"""An encoder on vectors of your own: the patches of noisy 8 × 8 pictures, each with a level or upright bar.

python -m experiments.ideas.patch_encoder
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

import flaxformer_lite as fl

CONFIG = fl.ModelConfig(
    vocab_size=0, layers=0, encoder_layers=1, width=16, heads=2, context=4, positions="learned"
)
OPTIMIZER = optax.adam(0.01)

Pictures = Float[np.ndarray, "batch 8 8"]
Labels = Int[np.ndarray, " batch"]


def pictures(random: np.random.Generator, count: int) -> tuple[Pictures, Labels]:
    images, upright = 0.3 * random.normal(size=(count, 8, 8)), random.integers(2, size=count)
    images[np.arange(count), random.integers(8, size=count)] += 1
    return np.where(upright[:, None, None], images.swapaxes(1, 2), images), upright


@jax.jit
def classify(weights: dict, images: Pictures) -> Float[Array, "batch 2"]:
    patches = images.reshape(-1, 2, 4, 2, 4).swapaxes(2, 3).reshape(-1, 4, 16)
    return fl.encode(weights["blocks"], CONFIG, patches @ weights["patch"]).mean(axis=1) @ weights["head"]


@jax.jit
def learn(weights: dict, state: Any, images: Pictures, labels: Labels) -> tuple[Any, Any]:
    def loss(weights: dict) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(classify(weights, images), labels).mean()

    updates, state = OPTIMIZER.update(jax.grad(loss)(weights), state)
    return optax.apply_updates(weights, updates), state


def accuracy() -> float:
    """Train for 200 steps, and score new pictures."""
    weights = {"blocks": fl.init(jax.random.key(0), CONFIG), "patch": jnp.eye(16), "head": jnp.zeros((16, 2))}
    random, state = np.random.default_rng(0), OPTIMIZER.init(weights)
    for _ in range(200):
        weights, state = learn(weights, state, *pictures(random, 64))
    images, labels = pictures(random, 200)
    return float((classify(weights, images).argmax(-1) == labels).mean())


if __name__ == "__main__":
    print(f"Accuracy: {accuracy():.0%}")
