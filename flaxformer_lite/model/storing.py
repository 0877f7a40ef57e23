"""The precision in which parameters are held, and putting them on the devices in it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import Layout
from flaxformer_lite.layers.kernels.four_bits import BLOCK, FourBits
from flaxformer_lite.layers.kernels.quantized import Int8, Quantized, quantize
from flaxformer_lite.layers.parameters import (
    FineKernel,
    Own,
    Param,
    Params,
    Specs,
    flatten,
    role_of,
    unflatten,
)
from flaxformer_lite.model.parts import Parts

QUANTIZED = ("int8", "int4")


def is_quantizing(dtype: Any) -> bool:
    return jnp.dtype(dtype).name in QUANTIZED


def held_as(params: Params) -> np.dtype:
    """Return the coarsest precision in which any of these parameters is held."""
    arrays = flatten(params).values()
    forms = set(map(type, arrays))
    if forms & {FourBits, Int8}:
        return jnp.dtype("int4" if FourBits in forms else "int8")
    return min((jnp.dtype("float32"), *(x.dtype for x in arrays)), key=lambda dtype: dtype.itemsize)


def quantized_as(spec: Param, dtype: Any) -> type[Quantized] | None:
    """Choose the form of an array. Only the blocks' matrices and the token tables are large enough to matter.

    Under int4, tables suffer most from rounding and stay in int8, as do a vision tower, experts and matrices
    of odd sizes.
    """
    in_block = role_of(spec) == "matrix" and bool({"heads", "hidden"} & set(spec.axes))
    is_table = role_of(spec) == "table" and spec.axes[0] == "vocab"
    if not (is_quantizing(dtype) and (in_block or is_table)) or isinstance(spec, Own):
        return None
    has_blocks = (
        in_block and len(spec.shape) == 2 and spec.shape[0] % BLOCK == 0 and not isinstance(spec, FineKernel)
    )
    return FourBits if dtype == jnp.int4 and has_blocks else Int8


def check_parts(dtype: Any, parts: Parts) -> None:
    if is_quantizing(dtype) and "feed_forward" in parts:
        raise UserError(
            f"{jnp.dtype(dtype)} weights need the built-in feed_forward: a part would read them as arrays."
        )


def _pieces(spec: Param, form: type[Quantized], rank: int = 0) -> Any:
    """Declare the arrays of a quantized matrix."""
    *copies, m, n = spec.shape

    def piece(*shape: int) -> Param:
        return dataclasses.replace(spec, shape=(*copies, *shape))

    a = Param((*copies, m, rank), (*spec.axes[:-1], "rank"))
    b = Param((*copies, rank, n), (*spec.axes[:-2], "rank", spec.axes[-1]))
    if form is FourBits:
        return FourBits(piece(m // 2, n), piece(m // BLOCK, n), (a, b) if rank else None)
    return Int8(spec, piece(m, 1), piece(1, n), piece(1, n), (a, b) if rank else None)


def _plain_dtype(dtype: Any) -> Any:
    return np.float32 if is_quantizing(dtype) else dtype


def put(layout: Layout, spec: Param, array: Any, dtype: Any) -> Any:
    """Put one array on the devices. One that is quantized in this form already is not rounded again."""
    if (form := quantized_as(spec, dtype)) is None:
        return layout.put(np.asarray(array, _plain_dtype(dtype), order="C"), spec)
    held: Any = array
    if not isinstance(array, form):
        held = (FourBits.of if form is FourBits else quantize)(np.asarray(array))
    return jax.tree.map(
        layout.put, held, _pieces(spec, form, held.adapter[0].shape[-1] if held.adapter else 0)
    )


def abstract_params(
    layout: Layout, specs: Specs, dtype: Any, ranks: Mapping[str, int] | None = None
) -> Params:
    """Return the shapes, dtypes and shardings of what `put` gives.

    `ranks` are those of the adapters on quantized weights.
    """

    def abstract(path: str, spec: Param) -> Any:
        if (form := quantized_as(spec, dtype)) is None:
            return layout.abstract(spec, _plain_dtype(dtype))
        pieces = _pieces(spec, form, (ranks or {}).get(path, 0))
        if form is FourBits:
            return layout.abstract(pieces).replace(codes=layout.abstract(pieces.codes, np.uint8))
        return layout.abstract(pieces).replace(values=layout.abstract(spec, np.int8))

    return unflatten({path: abstract(path, spec) for path, spec in flatten(specs).items()})


def bytes_each(spec: Param, dtype: Any) -> float:
    """Return the bytes that one of an array's values takes, with its share of the scales."""
    if (form := quantized_as(spec, dtype)) is None:
        return float(jnp.dtype(_plain_dtype(dtype)).itemsize)
    return 1 / 2 + 4 / BLOCK if form is FourBits else 1.0


def as_dicts(params: Params) -> Params:
    """Convert parameters for a checkpoint, which holds only dicts, tuples and arrays."""
    flat = flatten(params)
    for path, x in flat.items():
        flat[path] = {n: a for n, a in vars(x).items() if a is not None} if isinstance(x, Quantized) else x
    return unflatten(flat)


def from_dicts(stored: Params, like: Params) -> Params:
    def restore(leaf: Any, x: Any) -> Any:
        return type(leaf)(**x) if isinstance(leaf, Quantized) else x

    return jax.tree.map(restore, like, stored, is_leaf=lambda leaf: isinstance(leaf, Quantized))
