"""Figures that the ablations add to their tables. Each takes a trained model."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

import flaxformer_lite as fl

PASSAGE = "My lord, the king will see you now, and all shall yet be well."
COMMON_WORDS = re.compile(
    r"\b(the|and|that|you|not|with|for|his|her|your|this|have|but|thou|thy|him|will|what|shall|are|all|our)\b"
)


def _tokens(model: fl.Model, text: str) -> Int[np.ndarray, "1 time"]:
    return np.array([model.tokenizer.encode(text)])


def _loss(logits: Float[Array, "1 time vocab"], tokens: Int[np.ndarray, "1 time"]) -> Float[Array, ""]:
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def word_order(model: fl.Model) -> dict[str, float]:
    """Run the trained blocks as an encoder on the same words in two orders, and compare the mean outputs."""
    config = dataclasses.replace(model.config, encoder_layers=model.config.layers, layers=0)
    params = {"embedding": model.params["embedding"], "encoder": model.params["decoder"]}
    tokens = np.concatenate(
        [_tokens(model, "the king slew the duke"), _tokens(model, "the duke slew the king")]
    )
    one, other = np.asarray(jax.jit(fl.encode, static_argnums=1)(params, config, tokens)).mean(axis=1)
    return {"order_distance": float(np.linalg.norm(one - other) / np.linalg.norm(one))}


def layer_gradients(model: fl.Model) -> dict[str, float]:
    """The norm of each block's gradient after training, counted from the input."""
    tokens = _tokens(model, PASSAGE)

    @jax.jit
    def norms(params: Any) -> dict[str, Array]:
        grads = jax.grad(lambda p: _loss(fl.forward(p, model.config, tokens, parts=model.parts), tokens))(
            params
        )
        return {
            f"grad_{layer}": optax.tree.norm(block) for layer, block in grads["decoder"]["blocks"].items()
        }

    return {name: float(norm) for name, norm in norms(model.params).items()}


def attention_entropy(model: fl.Model) -> dict[str, float]:
    """In nats: 0 where each token looks at a single other one."""
    tokens = _tokens(model, PASSAGE)
    seen = jax.jit(lambda params: fl.probe(params, model.config, tokens, capture="*.weights")[1])(
        model.params
    )
    return {"attention_entropy": float(jax.scipy.special.entr(jnp.stack(list(seen.values()))).sum(-1).mean())}


def generation(model: fl.Model) -> dict[str, float]:
    """The loss when tokens arrive one at a time, and the common English words in 1,000 written bytes."""
    tokens, logits = _tokens(model, PASSAGE), []
    step = jax.jit(
        lambda token, cache: fl.decode(model.params, model.config, token, cache, parts=model.parts)
    )
    cache = fl.init_cache(model.params, model.config, batch=1)
    for token in np.split(tokens, tokens.shape[1], axis=1):
        newest, cache = step(token, cache)
        logits.append(newest)
    written = model.generate(["ROMEO:\n"] * 20, max_tokens=50, seed=0)
    return {
        "stepwise_loss": float(_loss(jnp.concatenate(logits, axis=1), tokens)),
        "common_words": len(COMMON_WORDS.findall("\n".join(written).lower())),
    }
