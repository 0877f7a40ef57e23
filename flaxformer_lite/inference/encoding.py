"""An encoder alone, on texts or pictures: a vector for each, its labels, or its masked tokens."""

import collections
import functools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flaxformer_lite.data.batches import Arrays
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.packing import pack
from flaxformer_lite.data.pictures import SUFFIXES, read_picture
from flaxformer_lite.decoding.decoder import Decoder, bucket, equal_batches, group_by_length, pad_rows
from flaxformer_lite.errors import UserError, argument, check_whole
from flaxformer_lite.hardware.layout import tracing_on
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.heads import label_logits, pool, to_logits
from flaxformer_lite.model.transformer import encoder_states
from flaxformer_lite.tokenizing.pictures import normalized
from flaxformer_lite.tokenizing.tokenizer import MASK, Tokenizer, warn_of_loss

logger = logging.getLogger(__name__)

TOKENS_AT_ONCE = 1024
ROW = 64
"""Short texts are packed into rows of this many tokens, so that hardly any work goes into padding."""


class Encoded(NamedTuple):
    ids: list[int]
    was_cut: bool
    first: int
    """How many of the ids belong to the first text, with its marks. Any others have the token type 1."""


def encoder_ids(tokenizer: Tokenizer, text: str | Sequence[str], limit: int) -> Encoded:
    """Encode a text or a pair of texts. If a pair is too long, the longer text is truncated first."""
    if isinstance(text, str):
        ids = tokenizer.source_ids(text)
        return Encoded(ids if len(ids) <= limit else ids[: limit - 1] + ids[-1:], len(ids) > limit, limit)
    (before, between, after), (first, second) = tokenizer.pair_marks, map(tokenizer.encode, text)
    if (room := limit - len(before) - len(between) - len(after)) < 2:
        raise UserError(f"{limit} tokens leave no room for two texts and their marks.")
    kept = min(len(first), max(room - len(second), (room + (len(first) > len(second))) // 2))
    opening = [*before, *first[:kept], *between]
    return Encoded([*opening, *second[: room - kept], *after], len(first) + len(second) > room, len(opening))


def length_limit(tokenizer: Tokenizer, length: int) -> int:
    return min(length, tokenizer.max_length or length)


def as_embedded(tokenizer: Tokenizer, text: str, prompt: str | None = None) -> str:
    """Apply the named prompt, or else the default, and the lower-casing of sentence-transformers' files."""
    settings = tokenizer.origin.get("embedding", {})
    prompts = settings.get("prompts", {})
    if prompt is not None and prompt not in prompts:
        known = f"It has {', '.join(prompts)}." if prompts else "It has none."
        raise UserError(f"{argument('prompt')} must name one of the model's prompts, not {prompt!r}. {known}")
    if prompts.get(prompt) and "include_prompt" in settings:
        raise UserError(
            f"This model leaves its prompt {prompt!r} out of the pooling, which is not implemented. To pool "
            "over the prompt too, set include_prompt to true in a copy of its 1_Pooling/config.json."
        )
    text = (prompts.get(prompt or settings.get("default_prompt_name"), "") + text).strip()
    return text.lower() if "do_lower_case" in settings else text


def retrieval_prompts(tokenizer: Tokenizer) -> tuple[str | None, str | None]:
    """Name the model's prompts for a query and for a document, where it has them."""
    prompts = tokenizer.origin.get("embedding", {}).get("prompts", {})
    query, document = (
        next((name for name in names if prompts.get(name)), None)
        for names in (("query",), ("document", "passage", "corpus"))
    )
    return query, document


def encoded_texts(
    config: ModelConfig,
    tokenizer: Tokenizer,
    texts: Sequence[Any],
    first: int = 1,
    prepared: Callable[[str], str] = str.strip,
) -> list[Encoded]:
    """Return what the encoder reads for each text or pair, cut to the model's length."""
    limit, rows = length_limit(tokenizer, config.context), []
    for number, text in enumerate(texts, first):
        is_file = (
            isinstance(text, str)
            and text.lower().endswith((*SUFFIXES, ".wav", ".flac", ".mp3"))
            and os.path.isfile(text)
        )
        is_pair = isinstance(text, tuple | list) and [isinstance(side, str) for side in text] == [True] * 2
        if not (isinstance(text, str) or is_pair) or is_file:
            raise UserError(
                f"Input {number}, {str(text)[:80]!r}, is not text. This model is an encoder of text."
            )
        rows.append(
            encoder_ids(tokenizer, (prepared(text[0]), text[1].strip()) if is_pair else prepared(text), limit)
        )
    if cut := [number for number, row in enumerate(rows, first) if row.was_cut]:
        logger.warning(
            f"{len(cut):,} text(s) were cut to this model's {limit} tokens; the first is input {cut[0]}."
        )
    warn_of_loss(tokenizer, [side for text in texts for side in ([text] if isinstance(text, str) else text)])
    return rows


def picture_array(
    config: ModelConfig, tokenizer: Tokenizer, paths: Sequence[Any]
) -> Float[np.ndarray, "pictures side side 3"]:
    for path in (path for path in paths if not isinstance(path, TextFile)):
        if not isinstance(path, str | os.PathLike) or not os.path.exists(os.path.expanduser(path)):
            raise UserError(
                f"This model is an encoder of pictures, and there is no file {str(path)[:200]!r}."
            )
    pixels = [read_picture(path, config.picture_size, tokenizer.preprocessing) for path in paths]
    return normalized(np.stack(pixels), tokenizer.preprocessing)


def pooled(
    decoder: Decoder,
    tokenizer: Tokenizer,
    inputs: Sequence[Any],
    *,
    labels: bool = False,
    first: int = 1,
    prompt: str | None = None,
) -> Float[np.ndarray, "inputs size"]:
    """Return each input's embedding or, with `labels`, its labels' probabilities or its score."""
    config = decoder.config
    out = np.zeros((len(inputs), len(config.labels) if labels else config.width), np.float32)
    if config.patch_size:
        size = bucket(len(inputs), 8, least=1)
        for start in range(0, len(inputs), size):
            pictures = picture_array(config, tokenizer, inputs[start : start + size])
            padded = np.pad(pictures, [(0, size - len(pictures)), (0, 0), (0, 0), (0, 0)])
            out[start : start + size] = np.asarray(decoder.finite(_pooled, padded, None, labels))[
                : len(pictures), 0
            ]
        return out

    prepared = str.strip if labels else functools.partial(as_embedded, tokenizer, prompt=prompt)
    encoded = encoded_texts(config, tokenizer, inputs, first, prepared)
    for members, batch in packed_batches([each.ids for each in encoded], config.context):
        tokens, types = batch["tokens"], None
        if config.token_types > 1:
            each = [
                [p >= encoded[n].first for n in row for p in range(len(encoded[n].ids))] for row in members
            ]
            types, _ = pad_rows(each, tokens.shape[1])
        found = decoder.finite(_pooled, tokens, batch["segments"], labels, types)
        for row, vectors in zip(members, np.asarray(found), strict=True):
            out[row] = vectors[: len(row)]
    return out[:, : None if labels else tokenizer.origin.get("embedding", {}).get("truncate_dim")]


def packed_batches(ids: Sequence[list[int]], context: int) -> Iterator[tuple[list[list[int]], Arrays]]:
    """Pack sequences into batches of `tokens` and `segments`, each after the indices in each of its rows."""
    for length, indices in group_by_length(ids, lambda least: bucket(least, context, least=ROW)):
        sizes = np.array([[len(ids[index])] * 2 for index in indices])
        rows = [[indices[member] for member in row] for row in pack(sizes, (length, length))]
        for batch in equal_batches(rows, TOKENS_AT_ONCE // length, []):
            tokens = [[token for index in row for token in ids[index]] for row in batch]
            segments = [[n for n, index in enumerate(row, 1) for _ in ids[index]] for row in batch]
            yield batch, dict(tokens=pad_rows(tokens, length)[0], segments=pad_rows(segments, length)[0])


@functools.partial(jax.jit, static_argnames="labels")
def _pooled(
    decoder: Decoder, source: Array, segments: Array | None, labels: bool, types: Array | None = None
) -> Float[Array, "rows inputs size"]:
    with tracing_on(decoder.mesh):
        states = encoder_states(
            decoder.params,
            decoder.config,
            source,
            segments=segments,
            parts=dict(decoder.parts),
            token_types=types,
        )
        ids, count = (
            (jnp.ones(states.shape[:2], int), 1) if segments is None else (segments, segments.shape[1])
        )
        vectors = pool(decoder.config, states, ids, count)
        if not labels:
            return vectors
        logits = label_logits(decoder.params, decoder.config, vectors)
        return jax.nn.softmax(logits) if len(decoder.config.labels) > 1 else logits


def unmask(
    decoder: Decoder, tokenizer: Tokenizer, texts: Sequence[Any], top_k: int, first: int = 1
) -> list[list[dict[str, float]]]:
    name = tokenizer.template_variables.get("mask_token", MASK)
    if (mask := tokenizer.mask_id) is None:
        raise UserError("This model's tokenizer has no mask token.")
    top_k, found = check_whole("top_k", top_k, 1, decoder.config.vocab_size), []

    def prepared(text: str) -> str:
        """Remove the space before a mask token.

        A mask stands for a whole piece, with its space. Other tokenizers see to that themselves.
        """
        return (
            re.sub(rf"\s+{MASK}", MASK, text.strip()) if tokenizer.kind == "sentencepiece" else text.strip()
        )

    for number, (ids, was_cut, _) in enumerate(
        encoded_texts(decoder.config, tokenizer, texts, first, prepared), first
    ):
        if was_cut and str(texts[number - first]).count(name) > ids.count(mask):
            raise UserError(f"Input {number} has a {name} past the model's {len(ids)} tokens. Shorten it.")
        if not (places := [place for place, token in enumerate(ids) if token == mask]):
            raise UserError(f"Input {number} has no {name}, which marks a token to predict.")
        row = pad_rows([ids], bucket(len(ids), decoder.config.context))
        chances, tokens = jax.device_get(decoder.finite(_likeliest, *row, np.array(places), top_k))
        guesses: list[dict[str, float]] = [{} for _ in places]
        for guess, row_chances, row_tokens in zip(guesses, chances.tolist(), tokens.tolist(), strict=True):
            for chance, token in zip(row_chances, row_tokens, strict=True):
                guess.setdefault(tokenizer.piece(token).strip(), chance)
        found.append(guesses)
    return found


@functools.partial(jax.jit, static_argnames="top_k")
def _likeliest(
    decoder: Decoder, tokens: Array, real: Array, places: Array, top_k: int
) -> tuple[Array, Array]:
    with tracing_on(decoder.mesh):
        states = encoder_states(decoder.params, decoder.config, tokens, mask=real, parts=dict(decoder.parts))
        return jax.lax.top_k(
            jax.nn.softmax(to_logits(decoder.params, decoder.config, states[0, places])), top_k
        )


def by_label(
    config: ModelConfig, probabilities: Float[np.ndarray, "inputs labels"]
) -> list[dict[str, float]]:
    """Likeliest first. Classes that share a name, as ImageNet's two cranes do, are added up."""
    found = []
    for row in probabilities.tolist():
        chances = collections.defaultdict[str, float](float)
        for label, chance in zip(config.labels, row, strict=True):
            chances[label] += chance
        found.append(dict(sorted(chances.items(), key=lambda item: -item[1])))
    return found
