"""LoRA: train W + (alpha / rank) · A B with W frozen, where A and B are thin."""

import fnmatch
import math
from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from pydantic import Field

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.layers.kernels.quantized import Quantized
from flaxformer_lite.layers.parameters import (
    Kernel,
    Param,
    Params,
    Specs,
    as_matrices,
    flatten,
    role_of,
    unflatten,
)

TOWER = "vision."
"""The vision tower's paths begin so. It is frozen unless a setting names it."""
_NOT_ADAPTED = ("head.", "front_end.first.", "front_end.second.")
"""A head trains whole, and Whisper's two convolutions are no linear layers to PEFT."""


class Lora(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The `lora` section of a recipe. With a rank of 0 there are no adapters, and every weight trains."""

    rank: Annotated[int, Field(ge=0, le=2**16)] = 0
    alpha: Annotated[float, Field(gt=0)] = 16.0
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8", "int4"] = "auto"
    """The frozen base is held in this dtype. A run stores what `auto` came to."""
    targets: Annotated[
        tuple[str, ...],
        pydantic.BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
    ] = ()

    @property
    def freezes_base(self) -> bool:
        return self.rank > 0

    @property
    def base_dtype(self) -> np.dtype:
        return jnp.dtype(self.dtype if self.rank and self.dtype != "auto" else "float32")

    def trained(self, specs: Specs) -> Specs:
        """Declare the parameters that the optimizer updates.

        B starts at zero, so training starts from the base. A head trains whole.
        """
        if not self.rank:
            return specs
        adapters = {path: spec for path, spec in flatten(specs).items() if path.startswith("head.")}
        for path, spec in self._adapted(specs).items():
            (*copies, inputs, outputs), axes = as_matrices(spec).shape, as_matrices(spec).axes
            adapters[f"{path}.a"] = Param(
                (*copies, inputs, self.rank), (*axes[:-1], "rank"), std=1 / math.sqrt(inputs)
            )
            adapters[f"{path}.b"] = Param(
                (*copies, self.rank, outputs), (*axes[:-2], "rank", axes[-1]), std=0.0
            )
        return unflatten(adapters)

    def merged(self, params: Params, base: Params) -> Params:
        """Ordinary parameters, from the trained ones and the base."""
        return merge_adapters(base, params, self.alpha) if self.freezes_base else params

    def attached(self, params: Params, base: Params, specs: Specs) -> Params:
        """Parameters that compute the same as `merged`, and are cheaper to differentiate.

        `dense` applies an adapter to the activations, so no gradient of a whole matrix is needed. A part
        of the user's may read its kernels directly, so those are merged.
        """
        if not self.freezes_base:
            return params
        thin, beside = flatten(params), {}
        declared = flatten(specs)
        for path in flatten(base):
            if isinstance(declared[path], Kernel) and f"{path}.a" in thin and thin[f"{path}.a"].ndim == 2:
                layer = path.removesuffix("kernel")
                beside[f"{layer}adapter.a"] = thin.pop(f"{path}.a") * (self.alpha / self.rank)
                beside[f"{layer}adapter.b"] = thin.pop(f"{path}.b")
        return unflatten(flatten(merge_adapters(base, unflatten(thin), self.alpha)) | beside)

    def _adapted(self, specs: Specs) -> dict[str, Param]:
        matrices = {
            path: spec
            for path, spec in flatten(specs).items()
            if role_of(spec) == "matrix" and not path.startswith(_NOT_ADAPTED)
        }
        usual = [path for path in matrices if not path.startswith(TOWER)]
        chosen = set() if self.targets else set(usual)
        for name in map(str.strip, self.targets):
            among = matrices if f"{name}.".startswith(TOWER) else usual
            if not (found := [path for path in among if fnmatch.fnmatchcase(f".{path}.", f"*.{name}.*")]):
                known = dict.fromkeys(path.removesuffix(".kernel").rpartition(".")[2] for path in matrices)
                raise UserError(f"lora.targets names no matrix {name!r}. {suggestion(name, known)}")
            chosen.update(found)
        return {path: spec for path, spec in matrices.items() if path in chosen}


def merge_adapters(base: Params, adapters: Params, alpha: float) -> Params:
    """Ordinary parameters that compute what the base and its adapters do together."""
    merged, thin = flatten(base), flatten(adapters)
    for path, weights in merged.items():
        merged[path] = thin.get(path, weights)
        if f"{path}.a" not in thin:
            continue
        a, b = thin[f"{path}.a"] * (alpha / thin[f"{path}.a"].shape[-1]), thin[f"{path}.b"]
        if isinstance(weights, Quantized):
            merged[path] = weights.plus(a, b)
        else:
            change = jnp.matmul(a, b, precision="highest")
            merged[path] = (weights + change.reshape(weights.shape)).astype(weights.dtype)
    return unflatten(merged)
