"""Continuing prompts, as text."""

import dataclasses
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from flaxformer_lite.decoding.decoder import Decoder, bucket, group_by_length
from flaxformer_lite.decoding.generate import BURST, Draw, PrefixCache, Shapes, write_draws
from flaxformer_lite.decoding.sampling import Sampler, make_sampler
from flaxformer_lite.errors import UserError, argument, check_whole
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, stream_text

logger = logging.getLogger(__name__)

ROWS_AT_ONCE = 32
HEADROOM = 200
"""A KV cache begins with room for this many new tokens."""
_STOP_BURST = 8
"""How many tokens are written between two looks for a stop string."""
_SEED_STRIDE = 0x9E3779B1
"""The step between the seeds of one prompt's samples. The first is what `generate` writes."""


@dataclasses.dataclass(frozen=True)
class Sample:
    text: str
    ids: list[int]
    """The new tokens, with the one that ended them."""
    log_probs: Float[np.ndarray, " tokens"]
    """Each token's, at the temperature (1 if greedy), and before top-k, top-p and the repetition penalty."""
    finished: bool
    """False if `max_tokens` cut it off."""


@dataclasses.dataclass(frozen=True)
class Options:
    sampler: Sampler
    max_tokens: int
    seed: int
    stop: tuple[str, ...]


def make_options(max_tokens: Any, seed: Any, stop: Any, **sampling: Any) -> Options:
    stops = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(text, str) and text for text in stops):
        raise UserError(f"{argument('stop')} takes text, or a list of texts, and none may be empty.")
    seed = random.getrandbits(32) if seed is None else check_whole("seed", seed, -(2**64), 2**64)
    return Options(make_sampler(**sampling), check_whole("max_tokens", max_tokens, 0), seed, stops)


def truncation(tokenizer: Tokenizer, top_k: int | None, top_p: float | None) -> dict[str, Any]:
    """Fill in `top_k` and `top_p` from the model's `generation_config.json`. A `top_k` of 0 keeps all."""
    advice = tokenizer.generation
    if top_k is None:  # A config that is made for sampling counts on transformers' default.
        top_k = advice.get("top_k", 50 if advice.get("do_sample") or "top_p" in advice else 0)
    return dict(top_k=top_k or None, top_p=advice.get("top_p", 1.0) if top_p is None else top_p)


def sample_all(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    options: Options,
    places: Sequence[int],
    n: int | None = None,
) -> list[list[Sample]]:
    """Write `n` samples of each prompt, or without `n` one that has no log-probabilities.

    `places` are the prompts' places in a longer list. With the seed, they fix the random numbers.
    """
    groups = _draws(decoder, tokenizer, prompts, options, places, n or 1)

    def stops(draw: Draw, count: int | None = None) -> bool:
        return any(stop in text_of(decoder, tokenizer, draw, count) for stop in options.stop)

    def sample(draw: Draw) -> Sample:
        count = len(draw.ids)
        if stops(draw):  # A few tokens more were written before that was seen.
            count = next(n for n in range(max(1, count - _STOP_BURST), count + 1) if stops(draw, n))
        text = "".join(until(options.stop, [text_of(decoder, tokenizer, draw)]))
        return Sample(text, draw.ids[:count], np.array(draw.log_probs[:count], np.float32), draw.finished)

    # Prompts that have one sample each fill the slots once, so that no second cache is held.
    for _, numbers in group_by_length(prompts, lambda least: max(64, 3 * least), None if n else ROWS_AT_ONCE):
        draws = [draw for number in numbers for draw in groups[number]]
        for _ in write_draws(
            decoder, draws, options.sampler, options.max_tokens, _shapes(decoder, draws, options, n or 1),
            scored=bool(n), burst=_STOP_BURST if options.stop else BURST, has_stopped=stops,
        ):  # fmt: skip
            pass
    return [list(map(sample, group)) for group in groups]


def stream_one(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompt: list[int],
    options: Options,
    prefix: PrefixCache | None = None,
    on_cut: Callable[[], None] = lambda: None,
) -> Iterator[str]:
    """Yield one prompt's text in pieces. `on_cut` is called if it reaches `max_tokens` without an end."""
    ((draw,),) = _draws(decoder, tokenizer, [prompt], options, [0], 1)

    def tokens() -> Iterator[list[int]]:
        shapes, seen = _shapes(decoder, [draw], options, 1), 0
        for _ in write_draws(
            decoder, [draw], options.sampler, options.max_tokens, shapes, scored=False, burst=4, prefix=prefix
        ):
            yield draw.ids[seen : -1 if draw.finished else None]
            seen = len(draw.ids)
        if not draw.finished:
            on_cut()

    spelt = [token for token in draw.prompt if token < tokenizer.size]
    return until(options.stop, stream_text(tokenizer, spelt, tokens()))


def _draws(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    options: Options,
    places: Sequence[int],
    n: int,
) -> list[list[Draw]]:
    """Make `n` empty draws for each prompt. A model with an encoder takes the prompt as its source."""
    context, longest = decoder.config.context, max(map(len, prompts))
    if longest > context:
        logger.warning(f"A prompt has {longest} tokens; the model sees only the last {context}, its context.")
    pairs: list[tuple[tuple[int, ...], tuple[int, ...]]] = [(tuple(row), ()) for row in prompts]
    if decoder.config.encoder_layers:
        forced = tokenizer.generation.get("forced_bos_token_id")
        start = (tokenizer.start_id, *([] if forced is None else [forced]))
        pairs, longest = [(start, tuple(row)) for row in prompts], len(start)
    if longest <= context < longest + options.max_tokens - 1:
        logger.warning(
            f"Past its context of {context} tokens, the window slides: the model forgets the start."
        )
    return [
        [Draw(start, (options.seed + j * _SEED_STRIDE) % 2**32, place, source) for j in range(n)]
        for (start, source), place in zip(pairs, places, strict=True)
    ]


def _shapes(decoder: Decoder, draws: Sequence[Draw], options: Options, n: int) -> Shapes:
    slots, longest = bucket(len(draws), ROWS_AT_ONCE, least=1), max(len(draw.prompt) for draw in draws)
    size = bucket(longest + min(options.max_tokens, HEADROOM) - 1, decoder.config.context, least=64)
    return Shapes(slots, -(-slots // n), size)


def text_of(decoder: Decoder, tokenizer: Tokenizer, draw: Draw, count: int | None = None) -> str:
    """Return the text that a draw, or its first `count` tokens, adds to its prompt."""
    ids, spelt = draw.ids[:count], [token for token in draw.prompt[-16:] if token < tokenizer.size]
    has_end = ids and np.asarray(decoder.is_end)[ids[-1]]
    return "".join(stream_text(tokenizer, spelt, [ids[:-1] if has_end else ids]))


def until(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """Yield the text before the first stop. What might be the beginning of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [(held.index(stop) + len(stop), held.index(stop)) for stop in stops if stop in held]:
            held = held[: min(found)[1]]
            break
        keep = max((n for stop in stops for n in range(1, len(stop)) if held.endswith(stop[:n])), default=0)
        if ready := held[: len(held) - keep]:
            yield ready
            held = held[len(ready) :]
    if held:
        yield held
