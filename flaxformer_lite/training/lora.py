"""LoRA: train W + (alpha / rank) · A B with W frozen, where A and B are thin. The model never knows."""

import math

from flaxformer_lite.layers.parameters import Param, Params, Specs, flatten, unflatten
from flaxformer_lite.training.optimizers import is_linear_map


def adapter_specs(specs: Specs, rank: int) -> Specs:
    """An adapter for each matrix in the blocks. B starts at zero, so training starts from the base."""
    adapters = {}
    for path, spec in flatten(specs).items():
        if is_linear_map(spec):
            inputs, outputs = spec.shape
            adapters[f"{path}.a"] = Param((inputs, rank), (spec.axes[0], "rank"), std=1 / math.sqrt(inputs))
            adapters[f"{path}.b"] = Param((rank, outputs), ("rank", spec.axes[1]))
    return unflatten(adapters)


def merge_adapters(base: Params, adapters: Params, alpha: float) -> Params:
    """Ordinary parameters that compute what the base and its adapters do together."""
    merged, thin = flatten(base), flatten(adapters)
    for path in merged:
        if f"{path}.a" in thin:
            a, b = thin[f"{path}.a"], thin[f"{path}.b"]
            merged[path] = merged[path] + (a * (alpha / len(b))) @ b
    return unflatten(merged)
