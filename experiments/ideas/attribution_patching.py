"""Which of GPT-2's heads complete "When Mary and John went to the store, John gave a drink to" with Mary?

Patching a head gives it its output from a prompt with other names, and measures how far the answer's lead
falls. Attribution patching estimates that for all heads with one gradient. The direct effect is the part
that reaches the logits through no later sublayer: that is how Wang et al. (2022) found the name movers.

python -m experiments.ideas.attribution_patching [--all]

On 64 prompts, the largest direct effects are those of the name movers 9.9, 9.6 and 10.0: 2.08, 0.74 and 0.66,
against 2.10, 0.75 and 0.66 by patching each. By total effect, the heads that steer them lead (8.6, 8.10 and
7.9), because later heads make up for a patched name mover.
"""

import functools
import re
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import flaxformer_lite as fl

PROMPT = "When {} and {} went to the {place}, {} gave a {thing} to"
PLACES, THINGS = ("store", "garden", "school", "office"), ("drink", "ring", "book", "bone")
NAMES = re.findall(
    r"\w+",
    """Michael Christopher Jessica Matthew Ashley Jennifer Joshua Amanda Daniel David James Robert John Joseph
    Andrew Ryan Brandon Jason Justin Sarah William Jonathan Stephanie Brian Nicole Nicholas Anthony Heather
    Eric Elizabeth Adam Megan Melissa Kevin Steven Thomas Timothy Christina Kyle Rachel Laura Lauren Mary""",
)
Heads = Float[Array | np.ndarray, "layers heads"]


def patcher(model: fl.Model, count: int, *, direct: bool) -> Callable[[Heads], Float[Array, ""]]:
    """Return the fall in the logit difference, as a function of how much of each head is patched, 0 to 1."""
    config, encode, random = model.config, model.tokenizer.encode, np.random.default_rng(0)
    names = [random.choice(NAMES, 5, replace=False) for _ in range(count)]
    scenes = [dict(place=random.choice(PLACES), thing=random.choice(THINGS)) for _ in names]
    orders = [(0, 1, 1) if number % 2 else (1, 0, 1) for number in range(count)]
    clean, other = (
        np.array(
            [encode(PROMPT.format(*n[[*c]], **s)) for n, c, s in zip(names, chosen, scenes, strict=True)]
        )
        for chosen in (orders, [(2, 3, 4)] * count)
    )
    answers = np.array([[encode(f" {name}")[0] for name in n[:2]] for n in names])

    def lead(logits: Array) -> Array:
        right, wrong = jnp.take_along_axis(logits[:, -1], answers, axis=1).T
        return (right - wrong).mean()

    probe = jax.jit(fl.probe, static_argnames=("config", "capture"))
    logits, inputs = probe(model.params, config, clean, capture="*.input")
    _, heads = probe(model.params, config, other, capture="*.heads")

    @jax.jit
    def fall(params: dict, heads: dict, frozen: dict, shares: Heads) -> Array:
        replace = {
            name: lambda x, name=name, share=share: x + share[None, :, None, None] * (heads[name] - x)
            for name, share in ((f"decoder.{n}.attention.heads", shares[n]) for n in range(config.layers))
        }
        return lead(logits) - lead(fl.probe(params, config, clean, replace=replace | frozen)[0])

    return functools.partial(fall, model.params, heads, inputs if direct else {})


def attributed(fall: Callable[[Heads], Array], config: fl.ModelConfig) -> Heads:
    return np.asarray(jax.grad(fall)(jnp.zeros((config.layers, config.heads))))


def one_by_one(
    fall: Callable[[Heads], Array], config: fl.ModelConfig, heads: list[tuple[int, int]]
) -> list[float]:
    nothing = jnp.zeros((config.layers, config.heads))
    return [float(fall(nothing.at[head].set(1))) for head in heads]


def ranked(effects: Heads) -> list[tuple[int, int]]:
    return sorted(np.ndindex(effects.shape), key=lambda head: -effects[head])


if __name__ == "__main__":
    gpt2 = fl.load("openai-community/gpt2", dtype="float32")
    for is_direct in (True, False):
        patched = patcher(gpt2, 64, direct=is_direct)
        order = ranked(estimates := attributed(patched, gpt2.config))
        heads = order if "--all" in sys.argv else order[:8] + order[-2:]
        exact = one_by_one(patched, gpt2.config, heads)
        agreement = np.corrcoef([estimates[head] for head in heads], exact)[0, 1]
        print(f"{'Direct' if is_direct else 'Total'} effects. Correlation over these heads: {agreement:.3f}")
        for head, effect in zip(heads, exact, strict=True):
            print(f"  {head[0]}.{head[1]}: estimated {estimates[head]:.2f}, patched {effect:.2f}")
