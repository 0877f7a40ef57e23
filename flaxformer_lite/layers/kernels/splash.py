"""The TPU's splash attention. On a CPU it runs in Pallas's interpreter, which is slow and meant for tests."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array

from flaxformer_lite.layers.attention import Keys, Queries
from flaxformer_lite.layers.masks import Mask

TILE, LARGEST_BLOCK = 128, 768


def splash_attention(queries: Queries, keys: Keys, values: Keys, *, mask: Mask, scale: float) -> Queries:
    """Rows are padded to whole blocks, with keys that no real query sees."""
    length = queries.shape[2]
    if not (extra := -length % _block_size(length)):
        return _in_whole_blocks(queries, keys, values, mask, scale)
    if mask.key_real is None and not mask.causal:
        mask = dataclasses.replace(mask, key_real=jnp.ones((1, length), bool))
    mask = jax.tree.map(lambda rule: jnp.pad(rule, ((0, 0), (0, extra))), mask)
    queries, keys, values = (
        jnp.pad(x, ((0, 0), (0, 0), (0, extra), (0, 0))) for x in (queries, keys, values)
    )
    return _in_whole_blocks(queries, keys, values, mask, scale)[:, :, :length]


def _block_size(length: int) -> int:
    """Choose the size of the fewest equal blocks that cover a row, because small blocks are slow."""
    return TILE * math.ceil(length / (TILE * math.ceil(length / LARGEST_BLOCK)))


def _in_whole_blocks(queries: Queries, keys: Keys, values: Keys, mask: Mask, scale: float) -> Queries:
    batch, heads, length, _ = queries.shape

    def run(interpret: bool, *arrays: Array) -> Array:
        kernel = _kernel(heads, length, mask.causal, mask.window, interpret)
        if len(arrays) == 3:
            return jax.vmap(kernel)(*arrays)
        return jax.vmap(kernel)(*arrays[:3], splash.SegmentIds(*arrays[3:]))

    def attend(*arrays: Array) -> Array:
        compiled, interpreted = functools.partial(run, False), functools.partial(run, True)
        return jax.lax.platform_dependent(*arrays, tpu=compiled, default=interpreted)

    if mask.key_real is None and mask.key_segments is None:
        return attend(queries * scale, keys, values)
    # Splash knows segments only, so padding becomes a segment that no query belongs to.
    query_ids, key_ids = (
        jnp.broadcast_to(0 if ids is None else ids, (batch, length)).astype(jnp.int32)
        for ids in (mask.query_segments, mask.key_segments)
    )
    if mask.key_real is not None:
        key_ids = jnp.where(mask.key_real, key_ids, jnp.iinfo(jnp.int32).min)
    out = attend(queries * scale, keys, values, query_ids, key_ids)
    # Splash gives the mean of the values to a query that sees nothing.
    return jnp.where(mask.dense(length, length).any(-1)[:, None, :, None], out, 0)


@functools.lru_cache(maxsize=32)
def _kernel(heads: int, length: int, causal: bool, window: int | None, interpret: bool) -> Any:
    shape = (length, length)
    pattern: Any = splash.CausalMask(shape) if causal else splash.FullMask(shape)
    if window is not None:
        pattern = splash.LocalMask(shape, (window - 1, 0 if causal else window - 1), offset=0)
    # The fused backward pass holds the queries' gradient once for each block of keys.
    is_fused = length <= 4 * (block := _block_size(length))
    names = (
        "q",
        "kv",
        "kv_compute",
        "q_dkv",
        "kv_dkv",
        "kv_dkv_compute",
        *(() if is_fused else ("q_dq", "kv_dq")),
    )
    sizes: dict[str, Any] = {f"block_{name}": block for name in names} | {"use_fused_bwd_kernel": is_fused}
    # The kernel holds arrays. They must not be tracers, or belong to one mesh, if it is to be kept.
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([pattern] * heads),
            block_sizes=splash.BlockSizes(**sizes),
            interpret=interpret,
        )
        return jax.device_get(kernel)
