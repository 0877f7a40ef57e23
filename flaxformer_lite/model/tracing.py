"""Learning what a user's function does by tracing it, with no arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from flaxformer_lite.layers.parameters import Params, Specs


def abstract(specs: Specs) -> Params:
    return jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, jnp.float32), specs)


def multiply_adds(jaxpr: Any) -> int:
    """Count the multiply-adds in a traced function's matrix products. An outer product adds nothing up."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            left = equation.invars[0].aval.shape
            total += (
                equation.outvars[0].aval.size
                * math.prod(left[axis] for axis in contracted)
                * bool(contracted)
            )
        inner = (value for value in equation.params.values() if hasattr(value, "eqns"))
        total += equation.params.get("length", 1) * sum(map(multiply_adds, inner))
    return total
