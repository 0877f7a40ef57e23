"""The gated delta rule: in place of every key and value, a head keeps one matrix that maps keys to values."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flaxformer_lite.hardware.layout import constrain
from flaxformer_lite.layers.convolution import Segments, filter_spec, short_convolution
from flaxformer_lite.layers.dense import dense, dense_specs, in_float32
from flaxformer_lite.layers.hooks import Tap, no_tap
from flaxformer_lite.layers.norms import norm_specs, rms_norm
from flaxformer_lite.layers.parameters import Param, Params, Specs

FORGET = -1e4
"""Stands in for log 0. Its exponential is exactly zero, and sums of it stay finite."""

Keys = Float[Array, "batch heads time key_dim"]
Values = Float[Array, "batch heads time value_dim"]
Gates = Float[Array, "batch heads time"]
Memory = Float[Array, "batch heads key_dim value_dim"]


def delta_step(
    memory: Float[Array, "key_dim value_dim"],
    query: Float[Array, " key_dim"],
    key: Float[Array, " key_dim"],
    value: Float[Array, " value_dim"],
    strength: Float[Array, ""],
    log_decay: Float[Array, ""],
) -> tuple[Float[Array, "key_dim value_dim"], Float[Array, " value_dim"]]:
    """S ← α S, then S ← S + β kᵀ (v - k S), and the output is q S.

    k S is what the memory S recalls for the key. Merely adding kᵀ v would pile a new value on the old one.
    Writing the error replaces it: with β = 1 and a key of length 1, k S is exactly v afterwards. The decay
    α lets a head also drop what no new key overwrites.
    """
    memory = jnp.exp(log_decay) * memory
    error = value - key @ memory
    memory = memory + strength * jnp.outer(key, error)
    return memory, query @ memory


def delta_rule(
    memory: Memory, queries: Keys, keys: Keys, values: Values, strength: Gates, log_decay: Gates
) -> tuple[Memory, Values]:
    """`delta_step` on one token after another, in every head of every row."""

    def one_head(memory: Array, *tokens: Array) -> tuple[Array, Array]:
        return jax.lax.scan(lambda memory, token: delta_step(memory, *token), memory, tokens)

    return jax.vmap(jax.vmap(one_head))(memory, queries, keys, values, strength, log_decay)


def delta_net_specs(
    width: int, heads: int, *, key_heads: int, key_dim: int, value_dim: int, size: int, bias: bool = False
) -> Specs:
    """Declare the parameters of `delta_net`, whose convolutions see `size` tokens."""
    channels = dict(query=key_heads * key_dim, key=key_heads * key_dim, value=heads * value_dim)
    outputs = channels | dict(gate=heads * value_dim, strength=heads, decay=heads)
    specs = {
        name: dense_specs(width, count, ("width", "heads"), bias=bias) for name, count in outputs.items()
    }
    return specs | {
        **{f"{name}_filter": filter_spec(size, count, "heads") for name, count in channels.items()},
        # The heads start out remembering for different spans, mostly from ten to a few hundred tokens.
        "decay_bias": Param((heads,), ("heads",), mean=-4.5, std=1.5),
        "decay_log_rate": Param((heads,), ("heads",)),
        "head_norm": norm_specs(value_dim),
        "output": dense_specs(heads * value_dim, width, ("heads", "width"), bias=bias),
    }


def delta_net(
    params: Params,
    x: Float[Array, "batch time width"],
    segments: Segments,
    state: dict[str, Array],
    *,
    epsilon: float = 1e-5,
    tap: Tap = no_tap,
    rule: Callable[..., tuple[Array, Array]] = delta_rule,
) -> tuple[Float[Array, "batch time width"], dict[str, Array]]:
    """(norm(delta_rule(q, k, v, β, α)) ⊙ silu(x W_gate)) W_output: Gated DeltaNet, as in Qwen3.5.

    q, k and v are each silu(convolution(x W)), so that a token can be stored under the ones before it.
    Keys have length 1, and so no write can make the memory grow without bound. With fewer key heads than
    heads, neighbouring heads share their queries and keys.

    `state` has the `memory`, and the recent inputs of the convolutions for `query`, `key` and `value`.
    The model passes a `rule` that computes the same in chunks.
    """
    _, heads, key_dim, value_dim = state["memory"].shape
    after = {}

    def in_heads(name: str, size: int) -> Float[Array, "batch _ time _"]:
        projected = dense(params[name], x)
        mixed, after[name] = short_convolution(params[f"{name}_filter"], projected, segments, state[name])
        cut = jax.nn.silu(in_float32(mixed)).reshape(*x.shape[:2], -1, size).swapaxes(1, 2)
        return constrain(cut, "batch", "heads")

    queries = tap("queries", _unit(in_heads("query", key_dim)) * key_dim**-0.5)
    keys = tap("keys", _unit(in_heads("key", key_dim)))
    values = tap("values", in_heads("value", value_dim))
    queries, keys = (jnp.repeat(each, heads // each.shape[1], axis=1) for each in (queries, keys))
    after["memory"], read = rule(state["memory"], queries, keys, values, *_gates(params, x, segments, tap))

    read = rms_norm(params["head_norm"], tap("heads", read).swapaxes(1, 2), epsilon=epsilon)
    gated = read.reshape(*x.shape[:2], -1).astype(x.dtype) * jax.nn.silu(dense(params["gate"], x))
    return dense(params["output"], gated), after


def _gates(
    params: Params, x: Float[Array, "batch time width"], segments: Segments, tap: Tap
) -> tuple[Gates, Gates]:
    """β = sigmoid(x W_strength) and log α = -rate · softplus(x W_decay + b), for each head.

    They also keep texts apart. A new text forgets everything (α = 0), and padding changes nothing (α = 1
    and β = 0).
    """
    strength, decay = (in_float32(dense(params[name], x)).swapaxes(1, 2) for name in ("strength", "decay"))
    bias, log_rate = (in_float32(params[name][None, :, None]) for name in ("decay_bias", "decay_log_rate"))
    strength = tap("strength", jax.nn.sigmoid(strength))
    log_decay = tap("log_decay", -jnp.exp(log_rate) * jax.nn.softplus(decay + bias))

    is_real = (segments > 0)[:, None]
    is_start = (segments != jnp.pad(segments[:, :-1], ((0, 0), (1, 0)), constant_values=1))[:, None]
    log_decay = jnp.where(is_start, FORGET, jnp.maximum(log_decay, FORGET))
    return jnp.where(is_real, strength, 0), jnp.where(is_real, log_decay, 0)


def _unit(x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
    return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
