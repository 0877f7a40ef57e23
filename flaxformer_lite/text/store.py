"""Token stores: text is tokenized once, as a stream, into a file that is memory-mapped from then on."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Integer

from flaxformer_lite.text.corpus import END, Corpus
from flaxformer_lite.text.pairs import Pairs
from flaxformer_lite.text.storage import atomic_file, cache_folder
from flaxformer_lite.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

Store = Integer[np.ndarray, " tokens"]

_LAYOUT = "1"
"""Part of every store's name. Change it when the same text would give other tokens."""


def text_store(corpus: Corpus, tokenizer: Tokenizer) -> Store:
    """The corpus as one run of tokens, with an end token between documents."""
    end = tokenizer.end_ids[0]
    between = [end, *(token for token in tokenizer.prefix if token != end)]

    def tokens() -> Iterator[Sequence[int]]:
        return (between if piece is END else tokenizer.encode(piece) for piece in corpus.pieces())

    return _stored(corpus, "text", tokenizer, tokens)


def separator(tokenizer: Tokenizer) -> int:
    """The number that follows each side of each pair in a store. It is no token."""
    return tokenizer.size


def pair_store(pairs: Pairs, tokenizer: Tokenizer, *, joined: bool) -> Store:
    """Each pair's source, then its target, each followed by the separator.

    `joined` pairs are for a model without an encoder, where the target continues the source.
    """
    mark, end = separator(tokenizer), tokenizer.end_ids[0]

    def tokens() -> Iterator[Sequence[int]]:
        for source, target in pairs:
            if joined:
                first, second = _continued(tokenizer, source if pairs.prompts else source + "\n", target)
            else:
                first, second = tokenizer.source_ids(source), tokenizer.encode(target)
            yield [*first, mark, *second, end, mark]

    return _stored(pairs, f"pairs {joined} {pairs.prompts}", tokenizer, tokens)


def _continued(tokenizer: Tokenizer, prompt: str, completion: str) -> tuple[list[int], list[int]]:
    """Some tokenizers put a space before every text, so the completion is cut from the whole if it can be."""
    first, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + completion)
    second = whole[len(first) :] if whole[: len(first)] == first else tokenizer.encode(completion)
    return [*tokenizer.prefix, *first], second


def _stored(
    text: Corpus | Pairs, form: str, tokenizer: Tokenizer, tokens: Callable[[], Iterable[Sequence[int]]]
) -> Store:
    identity = f"{_LAYOUT} {form} {text.fingerprint} {tokenizer.fingerprint}"
    path = cache_folder("tokens") / hashlib.sha256(identity.encode()).hexdigest()
    dtype = np.dtype("<u2" if tokenizer.size < 2**16 else "<u4")

    def whole() -> bool:
        """A store ends with its own length, so a truncated one is noticed and made again."""
        size = path.stat().st_size if path.exists() else 0
        return size >= 8 and np.fromfile(path, "<u8", offset=size - 8)[0] == size - 8

    if not whole():
        if text.size > 10_000_000:
            logger.info(f"Tokenizing {text.size / 1e6:,.0f} MB, once, into {path.parent}.")
        with atomic_file(path) as file:
            for ids in tokens():
                file.write(np.array(ids, dtype).tobytes())
            file.write(file.tell().to_bytes(8, "little"))
    return np.memmap(path, dtype, "r")[: -8 // dtype.itemsize]
