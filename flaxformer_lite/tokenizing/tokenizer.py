"""What every tokenizer does: text to ids and back."""

import abc
import collections
import copy
import functools
import hashlib
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.vision import PictureToken

logger = logging.getLogger(__name__)

TEMPLATE_FILE, GENERATION_FILE = "chat_template.jinja", "generation_config.json"
PREPROCESSING_FILE = "preprocessor_config.json"
MASK = "<mask>"
TAGS_SENTENCES = "tags_sentences"
"""Among the `generation` settings, this says that a tagger has learnt only from short texts."""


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
    """The tokenizer can be made again from these files."""
    unknown_id: int | None = None
    """What stands for text that the vocabulary cannot spell."""
    may_lose_text = False
    starts_every_window = False
    """Whether its model has only ever seen rows that begin with the start token, as Llama has."""

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, without start or end tokens."""
        if not isinstance(text, str):
            raise UserError(f"A tokenizer takes a string, not {type(text).__name__}.")
        return self._encode(checked_unicode(text))

    def encode_batch(self, texts: list[str]) -> Sequence[Sequence[int] | np.ndarray]:
        """Encode texts that are known to be valid, on every core."""
        return [self._encode(text) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`. Start, end and padding tokens have none."""
        return self._decode(checked_ids(ids, self.size))

    def decode_written(self, ids: Iterable[int]) -> str:
        """Decode what a model wrote. A chat model's special tokens for reasoning and calls are kept."""
        return self.decode(ids)

    def source_ids(self, text: str) -> list[int]:
        """Return what an encoder reads."""
        return [*self.encode(text), *self.end_ids[:1]]

    @property
    def pair_marks(self) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        """Return what an encoder reads before, between and after two texts."""
        return (), self.end_ids[:1], self.end_ids[:1]

    def token_named(self, name: str) -> int | None:
        """Return the id of a token of the vocabulary's own, such as `<extra_id_0>`."""
        return None

    @property
    def mask_id(self) -> int | None:
        return self.token_named(self.template_variables.get("mask_token", MASK))

    def target_ids(self, text: str) -> list[int]:
        """Return what a translator writes, after the start token."""
        return self.source_ids(text)

    def lost_characters(self, text: str) -> collections.Counter[str]:
        """Return the characters of `text` that do not survive being encoded."""
        if not self.may_lose_text:
            return collections.Counter()
        for name in (
            self.markers if self.kind == "huggingface" else ()
        ):  # Each is one token, whatever it holds.
            text = text.replace(name, " ")
        text = unicodedata.normalize("NFC", text)
        return collections.Counter({c: text.count(c) for c in set(text) if self._loses(c)})

    @functools.cached_property
    def _loses(self) -> Any:
        @functools.cache
        def loses(character: str) -> bool:
            ids = self._encode(f"a{character}a")
            unknown, text = self.unknown_id in ids, self._decode(ids)
            return unknown or (character not in text if character in "\n\t" else text == "aa")

        return loses

    @property
    def markers(self) -> Mapping[str, int]:
        """Return the special tokens, by the names that a chat template writes."""
        return {"<s>": self.start_id} | dict(zip(["</s>"], self.end_ids, strict=False))

    @property
    def template_variables(self) -> Mapping[str, str]:
        return {"bos_token": "</s>" if self.start_id in self.end_ids else "<s>", "eos_token": "</s>"}

    def chat_template(self, *, tools: bool = False) -> str | None:
        return self.files[TEMPLATE_FILE].decode() if TEMPLATE_FILE in self.files else None

    @property
    def generation(self) -> Mapping[str, Any]:
        """Return how its model's makers advise decoding, in the words of generation_config.json."""
        return json.loads(self.files.get(GENERATION_FILE, b"{}"))

    @property
    def preprocessing(self) -> Mapping[str, Any]:
        """Return how its model wants pictures or sound prepared."""
        return json.loads(self.files.get(PREPROCESSING_FILE, b"{}"))

    @property
    def origin(self) -> Mapping[str, Any]:
        """Return what a Hugging Face model's other files say about it."""
        return json.loads(self.files.get("special_ids.json", b"{}"))

    @property
    def max_length(self) -> int | None:
        return self.origin.get("max_length")

    def with_files(self, files: Mapping[str, bytes]) -> "Tokenizer":
        """Return a copy with more files, such as a chat template or generation settings."""
        changed = copy.copy(self)
        changed.files = {**self.files, **files}
        vars(changed).pop("fingerprint", None)
        return changed

    def encode_marked(self, pieces: Sequence[str]) -> list[int]:
        """Text and the names of markers, in turns. A marker's name within the text stays text."""
        each = ([self.markers[piece]] if i % 2 else self.encode(piece) for i, piece in enumerate(pieces))
        return [token for ids in each for token in ids]

    def piece(self, token: int) -> str:
        """Return a label for one token, in pictures and lists."""
        if token in (self.start_id, *self.end_ids, *self.unused_ids) or token >= self.size:
            return "⟨end⟩" if token in self.end_ids else "⟨start⟩" if token == self.start_id else f"⟨{token}⟩"
        anchor = self.encode("a")  # Some tokenizers drop the space from the first token of a text.
        text = self.decode([*anchor, token])[1:]
        part = self._token_bytes(token) if "\ufffd" in text else None
        return part.decode(errors="backslashreplace") if part else text

    def _token_bytes(self, token: int) -> bytes | None:
        """Return the bytes of a token that holds part of a character."""
        return None

    def vocabulary_masks(
        self, vocab_size: int
    ) -> tuple[Bool[np.ndarray, " vocab"], Bool[np.ndarray, " vocab"]]:
        """Return a mask of the ids that may be generated, and one of those that end a text."""
        ids = np.arange(vocab_size)
        is_end = np.isin(ids, self.end_ids)
        return is_end | ((ids < self.size) & ~np.isin(ids, self.unused_ids)), is_end

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint_files(self.kind, self.files)


def fallback_byte(name: str) -> bytes | None:
    """SentencePiece names the tokens for single bytes like <0xF0>."""
    return bytes.fromhex(name[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", name) else None


def fingerprint_files(kind: str, files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join([kind.encode(), *(files[name] for name in sorted(files))])).hexdigest()


def describe_loss(lost: collections.Counter[str]) -> str:
    listed = ", ".join(f"{character!r} × {count:,}" for character, count in lost.most_common(8))
    listed += ", ..." if len(lost) > 8 else ""
    return f"this tokenizer cannot hold {lost.total():,} characters, which are lost: {listed}"


def warn_of_loss(tokenizer: Tokenizer, texts: Iterable[Any]) -> None:
    if lost := tokenizer.lost_characters("".join(checked_unicode(x) for x in texts if isinstance(x, str))):
        logger.warning(f"In this text, {describe_loss(lost)}")


def checked_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"The text is not valid Unicode: character {error.start} is a lone surrogate."
        ) from error
    return text


def checked_ids(ids: Iterable[Any], size: int) -> list[int]:
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(listed, Iterable):
        raise UserError(f"This must be text or a list of token ids, not {listed!r}.")
    listed = list(listed)
    for token in listed:
        if not isinstance(token, int | np.integer) or not 0 <= token < size:
            raise UserError(
                f"Token id {token!r} is out of range: ids are whole numbers from 0 to {size - 1}."
            )
    return [token if isinstance(token, PictureToken) else int(token) for token in listed]


def stream_text(
    tokenizer: Tokenizer, prompt: Sequence[int], bursts: Iterable[Sequence[int]]
) -> Iterator[str]:
    """Yield the text of tokens as they arrive, in pieces that add up to the text of all of them.

    A token's text can depend on the one before (a space) or after (half a character), so a few are
    decoded again each time, and an unfinished character is held back.
    """
    decode = tokenizer.decode_written

    def tail(ids: Sequence[int]) -> list[int]:
        tails = [list(ids[-length:]) for length in range(8, 12)]
        return next((ids for ids in tails if not decode(ids).startswith("\ufffd")), tails[0])

    window = tail(prompt)
    shown, text = len(decode(window)), ""
    for burst in bursts:
        window += burst
        text = decode(window)
        if len(whole := text.rstrip("\ufffd")) > shown:
            yield whole[shown:]
            shown = len(whole)
        if shown == len(text) and len(window) > 64:
            window = tail(window)
            shown, text = len(decode(window)), ""
    if text[shown:]:
        yield text[shown:]
