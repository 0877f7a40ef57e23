"""Running on a mesh of the user's own, under `shard_map` or with explicit sharding."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from flaxformer_lite.hardware.layout import DATA

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def varying_alike(tree: Any) -> Any:
    """Under `shard_map`, mark every array as varying over each axis that any of them varies over.

    A loop's first state, and the inputs of a custom derivative, must have the type of what is made from them.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    # `where` joins its operands' types in every version of JAX, and the compiler removes it.
    flag = functools.reduce(jnp.logical_or, (jnp.ravel(x)[:0].any() for x in jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: jnp.where(flag, x, x), tree)


def is_split_by_compiler() -> bool:
    """Say whether this is traced on a user's mesh, over which a vendor's kernel would have to be split."""
    mesh = jax.sharding.get_abstract_mesh()
    return DATA not in mesh.axis_names and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def with_explicit_sharding(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a function of `(params, config, rows, ...)` take arrays on a mesh with explicit axes.

    The compiler shards what happens inside, and each result's rows are split as the input's are.
    """

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {n: x for n, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}
        meshes = (jax.typeof(x).sharding.mesh for x in arrays.values() if isinstance(x, jax.Array))
        if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
            return function(*args, **kwargs)

        def of_arrays(arrays: dict[int, Any]) -> Any:
            args, kwargs = structure.unflatten([arrays.get(n, x) for n, x in enumerate(leaves)])
            return function(*args, **kwargs)

        rows: Any = args[2] if len(args) > 2 else kwargs.get("tokens", kwargs.get("source"))
        split = jax.typeof(rows).sharding.spec[:1] if isinstance(rows, jax.Array) else ()

        def sharding(result: Any) -> NamedSharding:
            has_rows = split and result.shape[:1] == jnp.shape(rows)[:1]
            return NamedSharding(mesh, PartitionSpec(*split) if has_rows else PartitionSpec())

        @jax.jit
        def automatic(arrays: dict[int, Any]) -> Any:
            with jax.sharding.use_abstract_mesh(mesh):
                auto = functools.partial(jax.sharding.auto_axes, of_arrays, axes=mesh.explicit_axes)
                results = jax.eval_shape(auto(out_sharding=NamedSharding(mesh, PartitionSpec())), arrays)
                return auto(out_sharding=jax.tree.map(sharding, results))(arrays)

        return automatic(arrays)

    return run
