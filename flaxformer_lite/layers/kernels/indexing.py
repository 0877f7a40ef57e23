"""Gathers and scatters with many indices. A TPU takes those one by one, so there they are compared."""

from functools import partial
from typing import Any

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


def copy_slots(
    entries: Any, origins: Int[Array, " rows"], first: Int[Array, " rows"], last: Int[Array, " rows"]
) -> Any:
    """Copy slots `first[i]` to `last[i]`, and perhaps their neighbours, from row `origins[i]` into row i.

    The arrays are [rows, heads, slots, width]. An origin of -1 leaves a row alone, as each origin's must be.
    """
    moving, together = jnp.argsort(origins < 0), 4

    def copy_row(index: Array, arrays: Any) -> Any:
        row = moving[index]

        def copy_piece(piece: Array, x: Array) -> Array:
            slot, zero = first[row] + piece * together, jnp.zeros_like(row)
            shape = (1, x.shape[1], min(together, x.shape[2]), x.shape[3])
            taken = jax.lax.dynamic_slice(x, (origins[row], zero, slot, zero), shape)
            return jax.lax.dynamic_update_slice(x, taken, (row, zero, slot, zero))

        pieces = (last[row] - first[row]) // together + 1
        return jax.lax.fori_loop(0, pieces, lambda n, xs: jax.tree.map(partial(copy_piece, n), xs), arrays)

    # On a CPU, writing into a bfloat16 array converts all of it.
    bits = jax.tree.map(lambda x: x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x, entries)
    bits = jax.lax.fori_loop(0, (origins >= 0).sum(), copy_row, bits)
    return jax.tree.map(lambda new, old: new.view(old.dtype), bits, entries)
