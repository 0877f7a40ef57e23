"""Gathers and scatters with many indices. A TPU takes those one by one, so there they are compared."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from flaxformer_lite.hardware.target import current_target


def look_up_few(
    table: Float[Array, "rows width"], indices: Int[Array, "*batch"]
) -> Float[Array, "*batch width"]:
    if current_target().platform != "tpu":
        return table[indices]
    return jnp.tensordot(
        jax.nn.one_hot(indices, len(table), dtype=table.dtype), table, 1, precision="highest"
    )


def look_up_ascending(table: Int[np.ndarray, " size"], indices: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
    """Look up whole numbers that ascend from 0. An index beyond the table takes the last."""
    if current_target().platform != "tpu":
        return jnp.asarray(table)[jnp.minimum(indices, len(table) - 1)]
    steps = np.searchsorted(table, np.arange(1, table[-1] + 1))
    return (indices[..., None] >= np.expand_dims(steps, tuple(range(indices.ndim)))).sum(axis=-1)


def put_in_slots(
    old: Shaped[Array, "batch heads size width"],
    new: Shaped[Array, "batch heads time width"],
    slots: Int[Array, "batch time"],
) -> Shaped[Array, "batch heads size width"]:
    """Write each token's vectors into its own slot. A slot beyond the last drops them."""
    batch, heads, size, _ = old.shape
    if current_target().platform == "gpu":
        # XLA would compute one row's keys inside the scatter, each in a single thread.
        new = jax.lax.optimization_barrier(new)
    if current_target().platform != "tpu":
        where = (jnp.arange(batch)[:, None, None], jnp.arange(heads)[None, :, None], slots[:, None])
        return old.at[where].set(new, mode="drop")
    if slots.shape[1] == 1:  # One index for each row costs less than a pass over the whole array.
        return old.at[jnp.arange(batch), :, slots[:, 0]].set(new[:, :, 0], mode="drop")
    chosen = jax.nn.one_hot(slots, size, dtype=old.dtype)
    precision = "highest" if old.dtype == jnp.float32 else None
    moved = jnp.einsum("bts,bhtd->bhsd", chosen, new.astype(old.dtype), precision=precision)
    return jnp.where(chosen.any(axis=1)[:, None, :, None], moved, old)
