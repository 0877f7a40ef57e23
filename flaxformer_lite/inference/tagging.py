"""A token classifier on texts of any length: a tag for each word, and the spans that the tags mark."""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from flaxformer_lite.data.tags import entities, marks_entities
from flaxformer_lite.decoding.decoder import Decoder
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.encoding import packed_batches
from flaxformer_lite.inference.scoring import on_network
from flaxformer_lite.model.heads import label_logits
from flaxformer_lite.tokenizing.tokenizer import TAGS_SENTENCES, Tokenizer, warn_of_loss
from flaxformer_lite.tokenizing.words import WordEncoder
from flaxformer_lite.training.loss import Batch
from flaxformer_lite.training.network import Network

WINDOW = 128
"""A text that exceeds the context is read in windows of this many tokens.

So is any longer text, by a model that has learnt only from shorter ones. It would miss much in a whole page.
"""


class TaggedWord(NamedTuple):
    start: int
    end: int
    tag: str
    score: float


def tag(decoder: Decoder, tokenizer: Tokenizer, texts: Sequence[Any]) -> list[list[dict[str, Any]]]:
    """Return each text's entities. A score is the mean probability of its words' tags."""
    if odd := [text for text in texts if not isinstance(text, str)]:
        raise UserError(f"tag takes whole texts, and {str(odd[0])[:80]!r} is not one.")
    warn_of_loss(tokenizer, [re.sub(r"\s", " ", text) for text in texts])  # White space only parts words.
    found, joins_plain = [], marks_entities(decoder.config.labels)
    for text, words in zip(texts, tagged_words(decoder, tokenizer, texts), strict=True):
        found.append(spans := list[dict[str, Any]]())
        for part in _paragraphs(text, words):
            for label, first, stop in entities([word.tag for word in part], joins_plain=joins_plain):
                score = sum(word.score for word in part[first:stop]) / (stop - first)
                spans.append(span(text, label, part[first].start, part[stop - 1].end) | {"score": score})
    return found


def _paragraphs(text: str, words: Sequence[TaggedWord]) -> Iterator[list[TaggedWord]]:
    """Group the words between blank lines. A single line break may just wrap a name."""
    breaks = [found.start() for found in re.finditer(r"\n[^\S\n]*\n|\u2029", text)]
    return (
        list(part) for _, part in itertools.groupby(words, lambda word: bisect.bisect(breaks, word.start))
    )


def span(text: str, label: str, start: int, end: int) -> dict[str, Any]:
    return dict(text=text[start:end], label=label, start=start, end=end)


def tagged_words(decoder: Decoder, tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[TaggedWord]]:
    """Give each word the tag of its first token."""
    config, (before, after) = decoder.config, marks_around(tokenizer)
    encoded, marks = list(map(WordEncoder(tokenizer), texts)), len(before) + len(after)
    window = min(WINDOW, config.context)
    longest, rows, kept = window if tokenizer.generation.get(TAGS_SENTENCES) else config.context, [], []
    for ids, _ in encoded:
        size = len(ids) if len(ids) + marks <= longest else window - marks
        for start, first, stop in _windows(len(ids), max(size, 1)):
            rows.append([*before, *ids[start : start + size], *after])
            kept.append(slice(len(before) + first - start, len(before) + stop - start))
    answers = [np.zeros((0, 2))] * len(rows)
    for members, batch in packed_batches(rows, config.context):
        found = np.stack(decoder.finite(_likeliest, batch), axis=-1)
        for row, segments, indices in zip(found, batch["segments"], members, strict=True):
            for segment, index in enumerate(indices, 1):
                answers[index] = row[segments == segment][kept[index]]
    every, tagged = itertools.chain.from_iterable(each.tolist() for each in answers), []
    for ids, words in encoded:
        own = list(itertools.islice(every, len(ids)))
        tagged.append([TaggedWord(a, b, config.labels[int(own[n][0])], own[n][1]) for a, b, n in words])
    return tagged


def marks_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return what an encoder reads before a text, and after it."""
    whole, bare = tokenizer.source_ids("1"), tokenizer.encode("1")
    start = whole.index(bare[0])
    return whole[:start], whole[start + len(bare) :]


def _windows(count: int, size: int) -> list[tuple[int, int, int]]:
    """Cover `count` tokens with windows that overlap by half.

    Return where each starts, and the range of the tokens that are nearer to its middle than to any other's.
    """
    starts = [*range(0, count - size, max(size // 2, 1)), count - size] if count else []
    cuts = [0, *((a + b + size) // 2 for a, b in itertools.pairwise(starts)), count]
    return list(zip(starts, cuts, cuts[1:], strict=False))


@on_network
def _likeliest(model: Network, batch: Batch) -> tuple[Int[Array, "rows time"], Float[Array, "rows time"]]:
    chances = jax.nn.softmax(label_logits(model.params, model.config, model.states(batch)))
    return chances.argmax(axis=-1), chances.max(axis=-1)
