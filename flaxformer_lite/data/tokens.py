"""The token store: text is tokenized once, as a stream, into a file that is memory-mapped from then on."""

import collections
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Integer

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Rows, Windows
from flaxformer_lite.data.dataset import END, Dataset
from flaxformer_lite.data.opening import Ids, Stream
from flaxformer_lite.data.streams.rows import Streamed, checked_ids
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import cache_folder, cached_array
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, describe_loss

logger = logging.getLogger(__name__)

Store = Integer[np.ndarray, " tokens"]


def marks_between(tokenizer: Tokenizer) -> list[int]:
    """Return the ids that usually stand between two documents."""
    end = tokenizer.end_ids[:1]
    return [*end, *(token for token in tokenizer.prefix if token not in end)]


def windows_of(
    corpus: Dataset, tokenizer: Tokenizer, length: int, between: Sequence[int], *, always_start: bool = False
) -> Rows:
    if isinstance(corpus, Stream):
        return Streamed(corpus.documents, tokenizer, length, between, always_start)
    rows = Windows(
        text_store(corpus, tokenizer, between), length, tokenizer.start_id, always_start=always_start
    )
    rows.bytes = corpus.size
    return rows


def text_store(corpus: Dataset, tokenizer: Tokenizer, between: Sequence[int] | None = None) -> Store:
    """Return the corpus as one run of tokens. By default an end token stands `between` documents."""
    if isinstance(corpus, Ids):
        return checked_ids(corpus.ids, tokenizer, f"In {corpus.name}: ")
    marks = marks_between(tokenizer) if between is None else list(between)

    def tokens() -> Iterator[Sequence[int]]:
        return (marks if piece is END else tokenizer.encode(piece) for piece in corpus.pieces())

    return stored(corpus, f"text {marks}", tokenizer, "u2" if tokenizer.size < 2**16 else "u4", tokens)


def stored(
    dataset: Dataset, form: str | None, tokenizer: Tokenizer, dtype: str, pieces: Callable[[], Iterable[Any]]
) -> Store:
    """Join the `pieces` that tokenizing a dataset gives. They are cached under `form`, if there is one."""

    def checked() -> Iterator[Any]:
        if form and dataset.size > 10_000_000:
            logger.info(f"Tokenizing {dataset.size / 1e6:,.0f} MB, once, into {cache_folder('tokens')}.")
        yield from pieces()
        dataset.check_unchanged()

    if form is None:
        return np.concatenate([np.asarray(piece, dtype) for piece in checked()])
    return cached_array(f"{form} {dataset.fingerprint} {tokenizer.fingerprint}", dtype, checked)


def check_keeps_text(dataset: Dataset, tokenizer: Tokenizer, most: float) -> None:
    """Say which characters the tokenizer loses, and refuse if they are over the share `most` of the text."""
    if not tokenizer.may_lose_text or dataset.kind in (kinds.IDS, kinds.BATCHES, kinds.PICTURES):
        return

    def count() -> tuple[dict[str, int], int]:
        lost, total, pieces = collections.Counter[str](), 0, filter(None, dataset.pieces())
        while text := "".join(itertools.islice(pieces, 256)):
            lost, total = lost + tokenizer.lost_characters(text), total + len(text)
        return lost, total

    is_stream = isinstance(dataset, Stream)
    lost, total = count() if is_stream else dataset.remember(f"loses {tokenizer.fingerprint}", count)
    if not lost:
        return
    words = (
        f"In {'a sample of ' if is_stream else ''}{dataset.name}, {describe_loss(collections.Counter(lost))}"
    )
    if (share := sum(n for character, n in lost.items() if not character.isspace()) / total) > most:
        raise UserError(
            f"{words}. That is {share:.0%} of it. Use a model or a tokenizer that knows them, add them with "
            f"tokenizer.add, or set data.max_left_out={math.ceil(100 * share) / 100:g}."
        )
    logger.warning(words)
