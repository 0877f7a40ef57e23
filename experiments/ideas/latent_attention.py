"""Multi-head latent attention (DeepSeek-V2): a token caches one short vector, and one rotated key.

From the checkout, train with --set parts.attention=experiments.ideas.latent_attention:latent_attention
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import flaxformer_lite as fl
from flaxformer_lite import layers

Stream = Float[Array, "batch time width"]
Positions = Int[Array, "batch time"]
Cached = tuple[Float[Array, "batch keys latent"], Float[Array, "batch keys rotary"]]
ROTARY = 8


def specs(config: fl.ModelConfig) -> dict:
    width, heads, size, latent = config.width, config.heads, config.head_size, config.width // 4
    return {
        "down": layers.Param((width, latent), ("width", "latent")),
        "norm": layers.norm_specs(latent),
        "rotary_key": layers.Param((width, ROTARY), ("width", "rotary")),
        "up": layers.Param((latent, heads * 2 * size), ("latent", "heads")),
        "query": layers.Param((width, heads * (size + ROTARY)), ("width", "heads")),
        "output": layers.Param((heads * size, width), ("heads", "width")),
    }


def compress(params: dict, x: Stream, *, positions: Positions) -> Cached:
    """Rotation would not survive the compression, so a small key, which the heads share, carries it."""
    rotary_key = layers.rotary_positions((x @ params["rotary_key"])[:, None], positions)[:, 0]
    return layers.rms_norm(params["norm"], x @ params["down"]), rotary_key


def attend(
    params: dict,
    x: Stream,
    cached: Cached,
    *,
    mask: layers.Mask,
    positions: Positions,
    config: fl.ModelConfig,
) -> Stream:
    def in_heads(y: Array) -> Array:
        return y.reshape(*y.shape[:2], config.heads, -1).swapaxes(1, 2)

    latent, rotary_key = cached
    keys, values = jnp.split(in_heads(latent @ params["up"]), 2, axis=-1)
    keys = jnp.concatenate([keys, jnp.repeat(rotary_key[:, None], config.heads, axis=1)], axis=-1)
    queries, rotary = jnp.split(in_heads(x @ params["query"]), [config.head_size], axis=-1)
    queries = jnp.concatenate([queries, layers.rotary_positions(rotary, positions)], axis=-1)
    heads = layers.dot_product_attention(queries, keys, values, mask=mask)
    return heads.swapaxes(1, 2).reshape(*x.shape[:2], -1) @ params["output"]


latent_attention = fl.AttentionLayer(attend, specs, cache=compress)
