"""Trying the user's parts on a tiny input, because a part that cheats or forgets raises no error itself."""

import dataclasses
import functools
import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import Param, Params
from flaxformer_lite.model.cached import Cache, cached_states, init_cache
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.execution import period_of
from flaxformer_lite.model.parts import Mixer, Parts, any_asks, by_layer, checked_parts, is_unchecked
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.model.transformer import encoder_states, final_states

logger = logging.getLogger(__name__)

LENGTH, TOLERANCE = 12, 2e-3
_FAULTS = {
    "causal": "is not causal: a token's output depends on later ones, so the loss will look too good",
    "packing": "does not keep packed texts apart: a text's output depends on the others in its row",
    "decoding": "does not decode as it trains: token by token it gives other outputs, so generated text will "
    "be wrong. What looks back along time must be a Mixer, and what changes values the part 'values'",
}
_FAST_FORM = "The mixer's `rows` does not compute what its `step` does. Mend it, or leave it out."

States = Float[np.ndarray, "2 time width"]


def check_behaviour(config: ModelConfig, parts: Parts) -> None:
    """Refuse parts that see the future, mix packed texts or decode wrongly, unless they are `unchecked`."""
    if faults := part_faults(config, parts):
        raise UserError(f"{' '.join(faults)} If that is meant, decorate its function with @fl.unchecked.")


def part_faults(config: ModelConfig, parts: Parts) -> list[str]:
    """Return a sentence for each check that the parts fail. A mixer whose two forms disagree is refused."""
    parts = checked_parts(
        {name: [None if is_unchecked(p) else p for p in by_layer(given)] for name, given in parts.items()}
    )
    if not parts or config.context < 4 or config.patch_size or config.mel_bins:
        return []
    found = _Trial(config, parts).faults()
    alone = {name: _Trial(config, {name: parts[name]}).faults() for name in parts if found and len(parts) > 1}
    sentences = []
    for fault in found:
        names = " or ".join(repr(name) for name in [n for n in alone if fault in alone[n]] or parts)
        if fault in _FAULTS:
            sentences.append(f"The part {names} {_FAULTS[fault]}.")
        else:
            logger.warning(f"The part {names} {fault}.")
    return sentences


class _Trial:
    """The model with random weights and as few layers as show every part, in exact float32."""

    def __init__(self, config: ModelConfig, parts: Parts) -> None:
        depth = 2**16 if "stack" in parts or any_asks(parts, "layer", "earlier") else period_of(config, parts)
        self.parts, self.length = parts, min(LENGTH, config.context, config.encoder_context)
        self.config = dataclasses.replace(
            config,
            layers=min(config.layers, depth),
            encoder_layers=min(config.encoder_layers, depth),
            vocab_size=config.vocab_size if any_asks(parts, "tokens") else 64,
            init="fan_in",  # A block that starts as the identity would hide everything.
            dtype="float32", kernel="plain", remat=False, scan=False,
        )  # fmt: skip
        random = np.random.default_rng(0)

        @functools.cache  # Layers share their arrays, so that a deep model takes the memory of one block.
        def draw(spec: Param) -> Array:
            noise = random.standard_normal(spec.shape, np.float32)
            return jnp.asarray(
                spec.mean + (spec.initial_std or min(0.2, spec.shape[0] ** -0.5 if spec.shape else 1)) * noise
            )

        self.params = jax.tree.map(lambda spec: draw(_hashable(spec)), model_specs(self.config, parts))
        self.tokens, self.others = random.integers(
            self.config.vocab_size, size=(2, 2, self.length), dtype=np.int32
        )
        self.ones = np.ones_like(self.tokens)
        self._run = jax.jit(functools.partial(self._whole, parts))

    def faults(self) -> list[str]:
        checks: dict[str, Callable[[], bool]] = {"packing": self._keeps_texts_apart}
        if self.config.layers and self.config.visibility != "bidirectional":
            checks = {"causal": self._is_causal, **checks, "decoding": self._decodes_as_it_trains}
        self._compare_forms()
        found = []
        for name, passes in checks.items():
            try:
                found += [] if passes() else [name]
            except UserError:
                raise
            except Exception as error:  # A part may be written for one shape, and still train in it.
                cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200].rstrip('.')}"
                found.append(f"cannot be checked for {name} on {self.length} tokens ({cause})")
        return found

    def _is_causal(self) -> bool:
        before = self._states(self.tokens)
        changed = {n: np.hstack([self.tokens[:, :n], self.others[:, n:]]) for n in range(1, self.length)}
        return all(_agree(self._states(tokens)[:, :n], before[:, :n]) for n, tokens in changed.items())

    def _keeps_texts_apart(self) -> bool:
        half = self.length // 2
        segments = self.ones * (1 + (np.arange(self.length) >= half))
        text, rest = self.tokens[:, :half], self.length - half
        first = self._states(np.hstack([text, self.tokens[:, half:]]), segments)
        second = self._states(np.hstack([self.others[:, :rest], text]), segments[:, ::-1])
        return _agree(second[:, rest:], first[:, :half])

    def _decodes_as_it_trains(self) -> bool:
        """Say whether decoding a prompt and then single tokens, with padding, gives training's logits."""
        config, parts, prompt = self.config, self.parts, self.length // 3
        real = np.arange(self.length) != np.array([[-1], [prompt + 1]])

        @jax.jit
        def decode(params: Params, tokens: Array, real: Array) -> Array:
            def read(cache: Cache, piece: tuple[Array, Array], first: bool = False) -> tuple[Cache, Array]:
                states, cache = cached_states(
                    params, config, piece[0], cache, mask=piece[1], parts=parts, first=first
                )
                return cache, states

            source = self.tokens if config.encoder_layers else None
            cache = init_cache(params, config, batch=2, length=self.length, source=source, parts=parts)
            cache, start = read(cache, (tokens[:, :prompt], real[:, :prompt]), first=True)
            _, rest = jax.lax.scan(
                read, cache, (tokens[:, prompt:].T[..., None], real[:, prompt:].T[..., None])
            )
            return jnp.concatenate([start, rest[:, :, 0].swapaxes(0, 1)], axis=1)

        decoded = np.asarray(decode(self.params, self.tokens, real))
        return _agree(decoded[real], self._states(self.tokens, real=real)[real])

    def _compare_forms(self) -> None:
        mixers = by_layer(self.parts.get("mixer"))
        if not any(isinstance(mixer, Mixer) and mixer.rows for mixer in mixers):
            return
        by_step = {**self.parts, "mixer": tuple(m and dataclasses.replace(m, rows=None) for m in mixers)}
        segments, real = self.ones * (1 + np.arange(self.length) // 5), self.ones > 0
        expected = jax.jit(functools.partial(self._whole, by_step))(self.params, self.tokens, segments, real)
        if not _agree(self._states(self.tokens, segments), np.asarray(expected)):
            raise UserError(_FAST_FORM)

    def _states(
        self, tokens: np.ndarray, segments: np.ndarray | None = None, real: np.ndarray | None = None
    ) -> States:
        segments = self.ones if segments is None else segments.astype(np.int32)
        return np.asarray(self._run(self.params, tokens, segments, self.ones > 0 if real is None else real))

    def _whole(self, parts: Parts, params: Params, tokens: Array, segments: Array, real: Array) -> Array:
        if not self.config.layers:
            return encoder_states(params, self.config, tokens, mask=real, segments=segments, parts=parts)
        source: dict = (
            dict(source=self.tokens, source_segments=self.ones) if self.config.encoder_layers else {}
        )
        return final_states(params, self.config, tokens, mask=real, segments=segments, parts=parts, **source)


def _hashable(spec: Param) -> Param:
    return dataclasses.replace(spec, shape=tuple(spec.shape), axes=tuple(spec.axes))


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    if not (np.isfinite(found).all() and np.isfinite(expected).all()):
        raise FloatingPointError("with random weights its output is not finite")
    return bool(np.abs(found - expected).max() <= TOLERANCE * np.abs(expected).max())
