"""The precision in which parameters are held, and putting them on the devices in it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.layers.kernels.quantized import Quantized, quantize
from flaxformer_lite.layers.parameters import Own, Param, Params, Specs, flatten, role_of, unflatten
from flaxformer_lite.model.parts import Parts


def is_quantized(spec: Param, dtype: Any) -> bool:
    """int8 is for the blocks' matrices and the token tables. The rest is small, and stays in float32."""
    in_block = role_of(spec) == "matrix" and bool({"heads", "hidden"} & set(spec.axes))
    is_table = role_of(spec) == "table" and spec.axes[0] == "vocab"
    return dtype == np.int8 and (in_block or is_table) and not isinstance(spec, Own)


def check_parts(dtype: Any, parts: Parts) -> None:
    if dtype == np.int8 and "feed_forward" in parts:
        raise UserError("int8 weights need the built-in feed_forward: a part would read them as arrays.")


def _pieces(spec: Param, rank: int = 0) -> Quantized:
    *copies, m, n = spec.shape

    def piece(*shape: int) -> Param:
        return dataclasses.replace(spec, shape=(*copies, *shape))

    a = Param((*copies, m, rank), (*spec.axes[:-1], "rank"))
    b = Param((*copies, rank, n), (*spec.axes[:-2], "rank", spec.axes[-1]))
    return Quantized(spec, piece(m, 1), piece(1, n), piece(1, n), (a, b) if rank else None)


def put(layout: Layout, spec: Param, array: Any, dtype: Any) -> Any:
    """Put one array on the devices. One that is int8 already is not rounded again."""
    if not is_quantized(spec, dtype):
        return layout.put(np.asarray(array, np.float32 if dtype == np.int8 else dtype, order="C"), spec)
    held = array if isinstance(array, Quantized) else quantize(np.asarray(array))
    return jax.tree.map(layout.put, held, _pieces(spec, held.adapter[0].shape[-1] if held.adapter else 0))


def abstract_params(
    layout: Layout, specs: Specs, dtype: Any, ranks: Mapping[str, int] | None = None
) -> Params:
    """Return the shapes, dtypes and shardings of what `put` gives.

    `ranks` are of adapters on int8 weights.
    """

    def abstract(path: str, spec: Param) -> Any:
        if is_quantized(spec, dtype):
            pieces = _pieces(spec, (ranks or {}).get(path, 0))
            return layout.abstract(pieces).replace(values=layout.abstract(spec, dtype))
        return layout.abstract(spec, np.float32 if dtype == np.int8 else dtype)

    return unflatten({path: abstract(path, spec) for path, spec in flatten(specs).items()})


def as_dicts(params: Params) -> Params:
    """Convert parameters for a checkpoint, which holds only dicts, tuples and arrays."""
    flat = flatten(params)
    for path, x in flat.items():
        flat[path] = {n: a for n, a in vars(x).items() if a is not None} if isinstance(x, Quantized) else x
    return unflatten(flat)


def from_dicts(stored: Params, like: Params) -> Params:
    def restore(leaf: Any, x: Any) -> Any:
        return Quantized(**x) if isinstance(leaf, Quantized) else x

    return jax.tree.map(restore, like, stored, is_leaf=lambda leaf: isinstance(leaf, Quantized))
