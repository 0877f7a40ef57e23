"""Tokenizers: text to ids and back. The ones made here lose nothing, whatever the string."""

import abc
import collections
import functools
import hashlib
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sentencepiece
from jaxtyping import Bool

from flaxformer_lite.errors import UserError

SPACE_MARK = "\u2581"
TRAINING_BYTES = 20_000_000
"""A tokenizer learns from an even sample of about this much text."""


class Tokenizer(abc.ABC):
    kind: str
    size: int
    start_id: int
    """What a decoder reads first."""
    end_ids: tuple[int, ...]
    """What ends a text. The first is the one that training writes."""
    unused_ids: tuple[int, ...]
    """Padding and the like, which are never generated."""
    prefix: tuple[int, ...]
    """What stands before a prompt."""
    files: Mapping[str, bytes]
    """All that is needed to make this tokenizer again."""

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, without start or end tokens."""
        if not isinstance(text, str):
            raise UserError(f"A tokenizer takes a string, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"The text is not valid Unicode: character {error.start} is a lone surrogate."
            ) from error
        return self._encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Start, end and padding tokens have none."""
        return self._decode(checked_ids(ids, self.size))

    def source_ids(self, text: str) -> list[int]:
        return [*self.encode(text), self.end_ids[0]]

    def chat_ids(self, message: str) -> list[int]:
        raise UserError(
            "This model has no chat template. Leave out --chat, or use an instruction-tuned model."
        )

    def piece(self, token: int) -> str:
        """A label for one token, in pictures and lists."""
        if token in (self.start_id, *self.end_ids, *self.unused_ids) or token >= self.size:
            return "⟨end⟩" if token in self.end_ids else "⟨start⟩" if token == self.start_id else f"⟨{token}⟩"
        anchor = self.encode("a")  # Some tokenizers drop the space from the first token of a text.
        return self.decode([*anchor, token])[1:]

    def vocabulary_masks(
        self, vocab_size: int
    ) -> tuple[Bool[np.ndarray, " vocab"], Bool[np.ndarray, " vocab"]]:
        """Which ids may be generated, and which end a text."""
        ids = np.arange(vocab_size)
        is_end = np.isin(ids, self.end_ids)
        return is_end | ((ids < self.size) & ~np.isin(ids, self.unused_ids)), is_end

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint_files(self.kind, self.files)


def fingerprint_files(kind: str, files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join([kind.encode(), *(files[name] for name in sorted(files))])).hexdigest()


def checked_ids(ids: Iterable[Any], size: int) -> list[int]:
    listed = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    for token in listed:
        if not isinstance(token, int | np.integer) or not 0 <= token < size:
            raise UserError(
                f"Token id {token!r} is out of range: ids are whole numbers from 0 to {size - 1}."
            )
    return [int(token) for token in listed]


class ByteTokenizer(Tokenizer):
    """Each byte of UTF-8 is its own id. 256 starts and ends a text, and 257 is padding."""

    kind, size = "bytes", 258
    start_id, end_ids, unused_ids, prefix = 256, (256,), (257,), (256,)

    def __init__(self) -> None:
        self.files = {}

    def _encode(self, text: str) -> list[int]:
        return list(text.encode())

    def _decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")


class SentencePieceTokenizer(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, model: bytes, origin: str = "The tokenizer") -> None:
        self.files = {"tokenizer.model": model}
        self.processor = processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(model)
        except (RuntimeError, OSError, ValueError) as error:
            raise UserError(f"{origin} is not a SentencePiece model.") from error
        self._pieces = processor.get_piece_size()
        end = processor.eos_id() if processor.eos_id() >= 0 else self._pieces
        self.size = max(self._pieces, end + 1)
        self.start_id = processor.bos_id() if processor.bos_id() >= 0 else end
        self.end_ids, self.prefix = (end,), (self.start_id,)
        self.unused_ids = tuple(
            i for i in range(self._pieces) if processor.IsControl(i) or processor.IsUnknown(i)
        )
        mark = [processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        lossless = all(map(processor.IsByte, mark)) and processor.normalize("a") == "a"
        self._mark_ids = mark if lossless else None

    def _encode(self, text: str) -> list[int]:
        if self._mark_ids is None or SPACE_MARK not in text:
            return self.processor.encode(text)
        # SentencePiece writes spaces as U+2581, so a real one survives only as its three bytes.
        ids = [
            token
            for part in text.split(SPACE_MARK)
            for token in (*self._mark_ids, *self.processor.encode(part))
        ]
        return ids[len(self._mark_ids) :]

    def _decode(self, ids: list[int]) -> str:
        return self.processor.decode([token for token in ids if token < self._pieces])


def train_sentencepiece(pieces: Iterable[str | None], size: int, vocab_size: int) -> SentencePieceTokenizer:
    """Learn at most `vocab_size` pieces by BPE from `size` bytes of text."""
    # Each character that SentencePiece sees takes a piece, and it fails if there are too many.
    sample = _without_rare(list(_sample(pieces, TRAINING_BYTES / size)), max(1, (vocab_size - 260) * 3 // 4))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type="bpe",  # Unlike unigram, the same on any number of threads.
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=0.9999,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            unk_id=0,
            eos_id=1,
            pad_id=2,
            bos_id=-1,
            num_threads=min(16, os.cpu_count() or 1),
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"Cannot learn a tokenizer of {vocab_size} pieces from this text. "
            "Use more text, raise tokenizer.vocab_size, or set tokenizer.kind=bytes."
        ) from error
    return SentencePieceTokenizer(model.getvalue())


def _without_rare(sample: list[str], characters: int) -> list[str]:
    """Cut out all but the commonest characters, and the space. The rest will be spelt in bytes."""
    counts = collections.Counter(itertools.chain.from_iterable(sample))
    if len(counts) <= characters:
        return sample
    common = re.compile(f"[ {re.escape(''.join(c for c, _ in counts.most_common(characters)))}]+")
    return [run for text in sample for run in common.findall(text)]


def _sample(pieces: Iterable[str | None], share: float) -> Iterator[str]:
    credit = 1.0
    for piece in filter(None, pieces):
        for start in range(0, len(piece), 1000):  # SentencePiece silently drops anything over 4,192 bytes.
            if (credit := credit + share) >= 1:
                credit -= 1
                yield piece[start : start + 1000].replace(SPACE_MARK, " ")


def stream_text(
    tokenizer: Tokenizer, prompt: Sequence[int], bursts: Iterable[Sequence[int]]
) -> Iterator[str]:
    """The text of tokens as they arrive, in pieces that add up to the text of all of them.

    A token's text can depend on the one before (a space) or after (half a character), so a few are
    decoded again each time, and an unfinished character is held back.
    """

    def tail(ids: Sequence[int]) -> list[int]:
        tails = [list(ids[-length:]) for length in range(8, 12)]
        return next((ids for ids in tails if not tokenizer.decode(ids).startswith("\ufffd")), tails[0])

    window = tail(prompt)
    shown, text = len(tokenizer.decode(window)), ""
    for burst in bursts:
        window += burst
        text = tokenizer.decode(window)
        if len(whole := text.rstrip("\ufffd")) > shown:
            yield whole[shown:]
            shown = len(whole)
        if shown == len(text) and len(window) > 64:
            window = tail(window)
            shown, text = len(tokenizer.decode(window)), ""
    if text[shown:]:
        yield text[shown:]
