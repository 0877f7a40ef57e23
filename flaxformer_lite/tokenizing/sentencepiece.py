"""SentencePiece: using a model, and learning one that loses nothing, whatever the string."""

import collections
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sentencepiece

from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, fallback_byte

SPACE_MARK = "\u2581"
TRAINING_BYTES = 20_000_000
"""A tokenizer learns from an even sample of about this much text."""
_WORD = re.compile(rf" ?(?:[^\s\0{SPACE_MARK}]{{1,100}}|\n)")  # SentencePiece refuses very long pieces.
_RESERVED = re.compile("<unk>|</s>|<pad>|<0x[0-9A-F]{2}>")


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
        self.unknown_id, self.may_lose_text = processor.unk_id(), not all(map(processor.IsByte, mark))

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

    def encode_batch(self, texts: list[str]) -> Sequence[Sequence[int]]:
        encoded = zip(texts, self.processor.encode(texts, num_threads=os.cpu_count()), strict=True)
        return [self._encode(text) if SPACE_MARK in text else ids for text, ids in encoded]

    def _token_bytes(self, token: int) -> bytes | None:
        return fallback_byte(self.processor.id_to_piece(token))

    def token_named(self, name: str) -> int | None:
        token = self.processor.piece_to_id(name)
        return token if self.processor.id_to_piece(token) == name else None

    def _decode(self, ids: list[int]) -> str:
        return self.processor.decode([token for token in ids if token < self._pieces])

    def proto(self) -> Any:
        """Return a copy of the model's description, to read or to edit."""
        schema = import_extra("sentencepiece.sentencepiece_model_pb2", "pretrained")
        return schema.ModelProto.FromString(self.files["tokenizer.model"])

    def whole_pieces(self) -> dict[str, int]:
        """Return the pieces that are cut out of a text before any merge: words, and added tokens."""
        return {p.piece: token for token, p in enumerate(self.proto().pieces) if p.type == p.USER_DEFINED}


def train_sentencepiece(pieces: Iterable[str | None], size: int, vocab_size: int) -> SentencePieceTokenizer:
    """Learn at most `vocab_size` pieces by BPE from `size` bytes of text."""
    # Each character that SentencePiece sees takes a piece, and it fails if there are too many.
    sample = _without_rare(list(_sample(pieces, TRAINING_BYTES / size)), max(1, (vocab_size - 260) * 3 // 4))
    return _train(sample, vocab_size)


def train_words(pieces: Iterable[str | None], vocab_size: int) -> SentencePieceTokenizer:
    """Learn a piece for each of the commonest words, with the space before it. Bytes spell the rest."""
    counts = collections.Counter(word for piece in pieces if piece for word in _WORD.findall(piece))
    words = [word for word, _ in counts.most_common() if not _RESERVED.fullmatch(word)][: vocab_size - 260]
    return _train([" "], vocab_size, [word.replace(" ", SPACE_MARK) for word in words])


def _train(sample: list[str], vocab_size: int, whole: Sequence[str] = ()) -> SentencePieceTokenizer:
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
            user_defined_symbols=list(whole),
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
