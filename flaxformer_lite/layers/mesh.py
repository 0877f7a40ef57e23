"""What a layer needs to know when it runs on a mesh of devices: that rows are split along one axis."""

from collections.abc import Callable

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

AXIS = "flaxformer_lite_devices"


def _on_our_mesh() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().auto_axes


def rows_per_device(rows: int) -> int:
    return -(-rows // jax.sharding.get_abstract_mesh().shape[AXIS]) if _on_our_mesh() else rows


def keep_rows_split(x: Shaped[Array, "batch *rest"]) -> Shaped[Array, "batch *rest"]:
    """Make the compiler bring the weights to the rows, and not the rows to the weights."""
    if not _on_our_mesh():
        return x
    rows = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec(AXIS))
    return jax.lax.with_sharding_constraint(x, rows)


def on_local_rows(function: Callable[..., Array]) -> Callable[..., Array]:
    """Run a kernel that the compiler cannot partition on each device's own rows."""
    if not _on_our_mesh():
        return function
    rows = PartitionSpec(AXIS)
    return jax.shard_map(function, in_specs=rows, out_specs=rows, check_vma=False)
