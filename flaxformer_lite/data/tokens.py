"""Token stores: text is tokenized once, as a stream, into a file that is memory-mapped from then on."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Integer

from flaxformer_lite.data.batches import Rows, Windows
from flaxformer_lite.data.corpus import END, Corpus
from flaxformer_lite.data.streams.rows import Streamed
from flaxformer_lite.data.streams.texts import Ids, Stream, checked_ids
from flaxformer_lite.data.text import Examples, Text
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices, cache_folder, cached_array
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, describe_loss

logger = Notices(__name__)

Store = Integer[np.ndarray, " tokens"]

LAST, COUNTED, ID = 2**31, 2**30, 2**30 - 1
"""In a store of examples, the bits that mark a sequence's last token and the tokens that the loss counts."""

Encode = Callable[[Any], Sequence[tuple[Sequence[int], Sequence[bool]]]]
"""An example's sequences, each as its ids and whether each is counted."""


def marks_between(tokenizer: Tokenizer) -> list[int]:
    """What usually stands between two documents."""
    end = tokenizer.end_ids[:1]
    return [*end, *(token for token in tokenizer.prefix if token not in end)]


def windows_of(
    corpus: Corpus, tokenizer: Tokenizer, length: int, between: Sequence[int], *, always_start: bool = False
) -> Rows:
    if isinstance(corpus, Stream):
        return Streamed(corpus.source, tokenizer, length, between, always_start)
    rows = Windows(
        text_store(corpus, tokenizer, between), length, tokenizer.start_id, always_start=always_start
    )
    rows.bytes = corpus.size
    return rows


def text_store(corpus: Corpus, tokenizer: Tokenizer, between: Sequence[int] | None = None) -> Store:
    """The corpus as one run of tokens. By default an end token stands `between` documents."""
    if isinstance(corpus, Ids):
        return checked_ids(corpus.ids, tokenizer, f"In {corpus.name}: ")
    usual = marks_between(tokenizer)
    marks = usual if between is None else list(between)

    def tokens() -> Iterator[Sequence[int]]:
        return (marks if piece is END else tokenizer.encode(piece) for piece in corpus.pieces())

    return _stored(
        corpus,
        "text" if marks == usual else f"text {marks}",
        tokenizer,
        "u2" if tokenizer.size < 2**16 else "u4",
        tokens,
    )


def example_store(examples: Examples, tokenizer: Tokenizer, form: str, encode: Encode) -> Store:
    """The sequences of every example, end to end. `form` names what `encode` does."""

    def marked(number: int, example: Any) -> Iterator[int]:
        try:
            sequences = encode(example)
        except UserError as error:
            raise UserError(f"{examples.name}, {examples.unit} {number}: {error}") from error
        for ids, counted in sequences:
            tokens = [token | COUNTED if count else token for token, count in zip(ids, counted, strict=True)]
            yield from (*tokens[:-1], tokens[-1] | LAST)

    def tokens() -> Iterator[Sequence[int]]:
        every = itertools.chain.from_iterable(itertools.starmap(marked, enumerate(examples, 1)))
        return iter(lambda: list(itertools.islice(every, 2**16)), [])

    return _stored(examples, form, tokenizer, "u4", tokens)


def store_key(text: Text, form: str, tokenizer: Tokenizer) -> str:
    return f"{form} {text.fingerprint} {tokenizer.fingerprint}"


def _stored(
    text: Text, form: str, tokenizer: Tokenizer, dtype: str, tokens: Callable[[], Iterable[Sequence[int]]]
) -> Store:
    def checked() -> Iterator[Sequence[int]]:
        if text.size > 10_000_000:
            logger.info(f"Tokenizing {text.size / 1e6:,.0f} MB, once, into {cache_folder('tokens')}.")
        yield from tokens()
        text.check_unchanged()

    warn_of_lost_text(text, tokenizer)
    return cached_array(store_key(text, form, tokenizer), dtype, checked)


def warn_of_lost_text(text: Text, tokenizer: Tokenizer) -> None:
    def report() -> None:
        lost, pieces = collections.Counter[str](), filter(None, text.pieces())
        while batch := list(itertools.islice(pieces, 256)):
            lost += tokenizer.lost_characters("".join(batch))
        if lost:
            logger.warning(f"In {text.name}, {describe_loss(lost)}")

    if tokenizer.may_lose_text:
        text.remember(f"lost {tokenizer.fingerprint}", report)
