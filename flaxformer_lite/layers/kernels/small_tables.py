"""Many lookups in a small table. A TPU gathers them one by one, so there they are compared."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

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
