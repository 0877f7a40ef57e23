"""The delta rule a chunk of tokens at a time, so that its work is in matrix products.

Let S be the memory before a chunk, and uₜ = βₜ (vₜ - kₜ αₜ Sₜ₋₁) what token t writes. Of token j's write, the
share Dₜⱼ = αⱼ₊₁ ⋯ αₜ is left at token t, and of S the share cₜ = α₁ ⋯ αₜ. So

    Sₜ = cₜ S + Σⱼ Dₜⱼ kⱼᵀ uⱼ,  over j ≤ t.

Putting that into uₜ gives a triangular system for all of a chunk's writes, and then its outputs:

    (I + β ⊙ D ⊙ K Kᵀ below the diagonal) U = β ⊙ (V - c ⊙ K S)
    O = c ⊙ Q S + (D ⊙ Q Kᵀ) U
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from flaxformer_lite.hardware.meshes import varying_alike
from flaxformer_lite.hardware.target import current_target
from flaxformer_lite.layers.delta import Gates, Keys, Memory, Values, delta_rule

Square = Float[Array, "*heads chunk chunk"]

_exact_product = functools.partial(jnp.matmul, precision="highest")
_INVERSE = "delta_inverse"


def chunked_delta_rule(
    memory: Memory, queries: Keys, keys: Keys, values: Values, strength: Gates, log_decay: Gates
) -> tuple[Memory, Values]:
    """Compute `delta_rule` in chunks. The backward pass keeps one memory for each chunk, not each token."""
    rule = delta_rule if queries.shape[2] == 1 else _in_chunks
    # A TPU would round the float32 memory to bfloat16 in every product.
    is_tpu = current_target().platform == "tpu"
    with jax.default_matmul_precision("highest") if is_tpu else contextlib.nullcontext():
        return rule(*varying_alike((memory, queries, keys, values, strength, log_decay)))


def _in_chunks(
    memory: Memory, queries: Keys, keys: Keys, values: Values, strength: Gates, log_decay: Gates
) -> tuple[Memory, Values]:
    time = queries.shape[2]
    # Longer chunks cost more arithmetic for each token. An accelerator would rather have fewer steps.
    size = min(time, 32 if current_target().is_cpu else 64)

    def in_chunks(x: Array) -> Array:
        # Zeros neither write nor decay.
        x = jnp.pad(x, [(0, -time % size if axis == 2 else 0) for axis in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, *x.shape[3:]), 2, 0)

    keep_inverse = jax.checkpoint_policies.save_only_these_names(_INVERSE)
    step = jax.checkpoint(
        lambda memory, chunk: _chunk(memory, *chunk), prevent_cse=False, policy=keep_inverse
    )
    chunks = tuple(map(in_chunks, (queries, keys, values, strength, log_decay)))
    memory, read = jax.lax.scan(step, memory, chunks)
    return memory, jnp.moveaxis(read, 0, 2).reshape(*values.shape[:2], -1, values.shape[3])[:, :, :time]


def _chunk(
    memory: Memory, queries: Keys, keys: Keys, values: Values, strength: Gates, log_decay: Gates
) -> tuple[Memory, Values]:
    of_writes, beta = _decays(log_decay), strength[..., None]
    of_memory = (of_writes[..., 0] * jnp.exp(log_decay[..., :1]))[..., None]
    overlaps = jnp.tril(beta * of_writes * (keys @ keys.mT), -1)
    writes = _inverse(overlaps) @ (beta * (values - of_memory * (keys @ memory)))
    read = of_memory * (queries @ memory) + (of_writes * (queries @ keys.mT)) @ writes
    return of_memory[..., -1:, :] * memory + (of_writes[..., -1, :, None] * keys).mT @ writes, read


def _decays(log_decay: Float[Array, "*heads chunk"]) -> Square:
    """D, with each entry from a sum of its own.

    Differences of one running sum would be cheaper, but after a strong decay, such as the restart at a new
    text, rounding would swallow the weak ones.
    """
    size = log_decay.shape[-1]
    between, reader, writer = np.ogrid[:size, :size, :size]
    spans = ((writer < between) & (between <= reader)).astype(log_decay.dtype).reshape(size, -1)
    sums = _exact_product(log_decay.reshape(-1, size), spans)
    return jnp.tril(jnp.exp(sums.reshape(*log_decay.shape, size)))


@jax.custom_jvp
def _inverse(lower: Square) -> Square:
    """(I + L)⁻¹ for a strictly lower triangular L, from diagonal blocks that double in size.

    Blocks with the inverses A and B, and C below their corner, join into one that has -B C A there. The
    series I - L + L² - ... needs as many products, but its terms grow huge where a token repeats.
    """
    size = lower.shape[-1]
    apart = np.bitwise_xor(*np.ogrid[:size, :size]).reshape((1,) * (lower.ndim - 2) + (size, size))
    inverse = jnp.where(apart == 0, 1, jnp.where(apart == 1, -lower, 0))
    for level in range(1, (size - 1).bit_length()):
        corners = jnp.where(apart >> level == 1, lower, 0)
        inverse -= _exact_product(_exact_product(inverse, corners), inverse)
    return inverse


@_inverse.defjvp
def _inverse_derivative(inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = checkpoint_name(_inverse(*inputs), _INVERSE)
    return inverse, -_exact_product(_exact_product(inverse, tangents[0]), inverse)
