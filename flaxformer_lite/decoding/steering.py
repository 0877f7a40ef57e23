"""Replacing activations inside the compiled decoding loops, with no new program for each new vector."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun
from jaxtyping import Array, Float

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.model.taps import Taps
from flaxformer_lite.model.tracing import abstract
from flaxformer_lite.model.transformer import final_states

Shape = tuple[int, ...]

TRIAL = 2**22
"""The most values in a row of the activation on which a function is tried."""


@dataclasses.dataclass(frozen=True)
class _Program:
    """A function of (numbers, activation). It equals another that lowers to the same text."""

    text: str
    function: Callable[..., Any] = dataclasses.field(compare=False)


class Replacement(struct.PyTreeNode):
    """This is the user's function of one token's activation, with the numbers in it as arguments."""

    numbers: list[Array]
    program: _Program = struct.field(pytree_node=False)
    time_axis: int = struct.field(pytree_node=False)

    def __call__(self, activation: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        def of_token(x: Array) -> Array:
            alone = jnp.expand_dims(x.astype(jnp.float32), (0, self.time_axis))
            return self.program.function(self.numbers, alone).reshape(x.shape)

        return jax.vmap(jax.vmap(of_token, self.time_axis - 1, self.time_axis - 1))(activation)


def replacements(replace: Any, config: ModelConfig, parts: Parts) -> dict[str, Replacement]:
    """Check `probe`'s `replace` for use in decoding, and return a replacement for each matching name."""
    if not isinstance(replace, Mapping):
        raise UserError('replace must be a dict such as {"decoder.6.residual": lambda x: x + vector}.')
    shapes, found = _shapes(config, tuple(sorted(parts.items()))), {}
    Taps(replace=replace, offered=list(shapes)).check_used(config)
    for pattern, new in replace.items():
        made: dict[tuple[Shape, Shape], Replacement] = {}
        for name in fnmatch.filter(shapes, pattern):
            found[name] = made[shapes[name]] = made.get(shapes[name]) or _replacement(
                name, new, *shapes[name], config.context
            )
    return found


@functools.lru_cache(maxsize=8)
def _shapes(config: ModelConfig, parts: tuple) -> dict[str, tuple[Shape, Shape]]:
    """Return each activation's shape for two rows of one token, and for two rows of three."""

    def seen(params: Any, tokens: Array) -> dict[str, Array]:
        taps, source = Taps(("*",)), tokens if config.encoder_layers else None
        plain = dataclasses.replace(config, kernel="plain")
        final_states(params, plain, tokens, source=source, parts=dict(parts), taps=taps)
        return taps.seen

    params = abstract(model_specs(config, dict(parts)))
    one, three = (jax.eval_shape(seen, params, jax.ShapeDtypeStruct((2, n), "int32")) for n in (1, 3))
    return {name: (one[name].shape, three[name].shape) for name in one}


def _replacement(name: str, new: Any, of_one: Shape, of_three: Shape, context: int) -> Replacement:
    axes = [axis for axis, (a, b) in enumerate(zip(of_one, of_three, strict=True)) if a != b]
    if len(axes) != 1 or not axes[0] or of_one[0] != 2:
        raise UserError(
            f"{name} has no part of its own for each token, so it cannot be replaced while decoding. For "
            "attention's weights, replace the heads."
        )

    def replaced(x: Array) -> Array:
        return jnp.broadcast_to(jnp.asarray(new(x) if callable(new) else new, jnp.float32), x.shape)

    token = jax.ShapeDtypeStruct((1, *of_one[1:]), jnp.float32)
    # A whole row shows a function that changes only later places.
    few = np.random.default_rng(0).standard_normal(of_three, np.float32)
    trial = jnp.asarray(few.take(np.arange(max(3, min(context, TRIAL // token.size))) % 3, axes[0]))
    advice = (
        "It must be an array, or a JAX function of the activation, that treats every row and token alike: "
        "decoding regroups rows and reads tokens in pieces. To change only some, use fl.probe or fl.decode."
    )
    try:
        with jax.default_matmul_precision("highest"):  # Or an accelerator's rounding would fail the trial.
            whole, (function, numbers) = replaced(trial), _without_numbers(replaced, token)
    except (TypeError, ValueError, IndexError) as error:
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise UserError(
            f"The replacement of {name} fails on an activation of shape {token.shape} or {trial.shape} "
            f"({cause}). {advice}"
        ) from error
    text = jax.jit(function).lower(numbers, token).as_text()
    replacement = Replacement(numbers, _Program(text, function), axes[0])
    if not np.allclose(
        _applied(replacement, trial), whole, rtol=1e-3, atol=1e-4 * abs(whole).max(), equal_nan=True
    ):
        raise UserError(f"The replacement of {name} depends on a token's place or on other tokens. {advice}")
    return replacement


_applied = jax.jit(lambda replacement, x: replacement(x))


def _without_numbers(
    function: Callable[[Array], Array], like: Any
) -> tuple[Callable[..., Array], list[Array]]:
    """Trace a function, and turn the arrays and scalars that it has closed over into a first argument."""
    traced = jax.make_jaxpr(function)(like)
    variables, numbers = list(traced.jaxpr.constvars), list(traced.consts)

    def as_variable(atom: Any) -> Any:
        if isinstance(atom, Literal):
            kind: Any = atom.aval
            variables.append(Var(kind))
            numbers.append(np.asarray(atom.val, kind.dtype))
            return variables[-1]
        return atom

    equations = [each.replace(invars=list(map(as_variable, each.invars))) for each in traced.jaxpr.eqns]
    jaxpr = traced.jaxpr.replace(constvars=variables, eqns=equations)
    # Through the host, so that they belong to no device.
    return lambda numbers, x: jaxpr_as_fun(ClosedJaxpr(jaxpr, numbers))(x)[0], jax.device_put(
        jax.device_get(numbers)
    )
