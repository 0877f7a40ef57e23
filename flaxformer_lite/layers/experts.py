"""A mixture of experts: many feed-forward networks, of which each token passes through only a few."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flaxformer_lite.hardware.layout import on_shards
from flaxformer_lite.layers.dense import dense, dense_specs, in_float32
from flaxformer_lite.layers.feed_forward import ACTIVATIONS, feed_forward_specs
from flaxformer_lite.layers.kernels.grouped import grouped_matmul
from flaxformer_lite.layers.kernels.quantized import Int8
from flaxformer_lite.layers.parameters import Params, Specs


def experts_specs(width: int, hidden: int, experts: int, *, gated: bool, bias: bool) -> Specs:
    """Declare a router, and the parameters of `feed_forward` once for each expert."""
    stacked = jax.tree.map(
        lambda spec: dataclasses.replace(spec, shape=(experts, *spec.shape), axes=("experts", *spec.axes)),
        feed_forward_specs(width, hidden, gated=gated, bias=bias),
    )
    return stacked | {"router": dense_specs(width, experts, ("width", "experts"), bias=False)}


def routing_probabilities(
    params: Params, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time experts"]:
    """softmax(x W_router), in float32, because rounding would change which experts are chosen."""
    with jax.default_matmul_precision("highest"):
        return jax.nn.softmax(dense(params["router"], in_float32(x)))


def mix_experts(
    params: Params,
    x: Float[Array, "batch time width"],
    chosen: Int[Array, "batch time k"],
    weights: Float[Array, "batch time k"],
    *,
    activation: str,
) -> Float[Array, "batch time width"]:
    """Σ weightᵢ · expertᵢ(x) over each token's chosen experts.

    Tokens are sorted by expert, so that each expert multiplies only its own, and none is dropped. Devices
    that share a layer each compute some of every expert's hidden units, so none waits for a busy expert.
    """

    def outputs(x: Array, chosen: Array, networks: Params) -> Array:
        order = jnp.argsort(chosen.ravel())
        experts = chosen.ravel()[order]
        sizes = jnp.bincount(experts, length=networks["up"]["kernel"].shape[0])

        def linear(name: str, h: Array) -> Array:
            y = grouped_matmul(h, networks[name]["kernel"], sizes)
            return y + networks[name]["bias"][experts].astype(y.dtype) if "bias" in networks[name] else y

        tokens, activate = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]], ACTIVATIONS[activation]
        up = linear("up", tokens)
        hidden = activate(linear("gate", tokens)) * up if "gate" in networks else activate(up)
        return linear("down", hidden)[jnp.argsort(order)].reshape(*chosen.shape, -1)

    networks = {name: jax.tree.map(jnp.asarray, params[name]) for name in params if name != "router"}
    bias = networks["down"].pop("bias", None)  # It is added once, not by each device.
    axes = {name: {key: _axes(name, array) for key, array in own.items()} for name, own in networks.items()}
    each = on_shards(outputs, (x, ("batch",)), (chosen, ("batch",)), (networks, axes), summed_over="hidden")
    each = each if bias is None else each + bias[chosen].astype(each.dtype)
    return (weights[..., None] * each).sum(axis=2).astype(x.dtype)


def _axes(name: str, array: Array | Int8) -> Any:
    """Name the axes of one of the experts' arrays, to say where its hidden units lie."""
    inputs, outputs = (("experts", "hidden"), ()) if name == "down" else ((), ("experts", "width", "hidden"))
    if isinstance(array, Int8):
        return Int8(inputs or outputs, inputs, outputs, outputs, array.adapter and (inputs, outputs))
    return ("experts", "hidden") if array.ndim == 2 else inputs or outputs


def balancing_loss(
    probabilities: Float[Array, "batch time experts"],
    load: Float[Array, "batch time experts"],
    real: Bool[Array, "batch time"],
) -> Float[Array, "batch time"]:
    """experts · Σ fᵢ pᵢ, where fᵢ is expert i's share of a row's choices. Even routing gives 1.

    It lowers the probability of busy experts, or a few would take all the tokens and the rest never learn.
    Shares are taken within each row, so that the way a batch is split over devices changes nothing.
    """
    counted = real[..., None].astype(load.dtype)
    shares = (load * counted).sum(axis=1, keepdims=True) / jnp.maximum(counted.sum(axis=1, keepdims=True), 1)
    return probabilities.shape[-1] * (shares * probabilities).sum(axis=-1)
