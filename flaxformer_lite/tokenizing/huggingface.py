"""A Hugging Face model's own tokenizer."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, checked_ids, fallback_byte

_UNSEEN = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
_BYTES = {chr(256 + _UNSEEN.index(byte) if byte in _UNSEEN else byte): byte for byte in range(256)}
"""GPT-2's letter for each byte: its own in Latin-1 if that is visible, and otherwise one from 256 on."""


class HuggingFaceTokenizer(Tokenizer):
    """This wraps a tokenizer.json. Without one the model still works on token ids, and text is an error."""

    kind = "huggingface"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files, special = files, json.loads(files["special_ids.json"])
        self._options = json.loads(files.get("tokenizer_config.json", b"{}"))
        self._description = _parsed(files["tokenizer.json"]) if "tokenizer.json" in files else {}
        self._compiled = compile_tokenizer(self._description) if "tokenizer.json" in files else None
        # Some tokenizers have a last token or two that their model never got a row for.
        self._compiled_size = self._compiled.get_vocab_size() if self._compiled else 2**31
        self.size = min(self._compiled_size, special["vocab_size"])
        ends = special["eos"] if isinstance(special["eos"], list) else [special["eos"]]
        if self._compiled and (named := self._named("eos_token")):
            ends = [*ends, self._compiled.token_to_id(named)] if ends == [None] else ends
        self.end_ids = tuple(token for token in ends if token is not None)
        starts = [special["decoder_start"], special["bos"], special["pad"], *self.end_ids, 0]
        self.start_id = next(token for token in starts if token is not None)
        pad = special["pad"]
        # Some models pad with an ordinary token, which they must still be able to write.
        is_text = pad is not None and self._compiled and 0 <= pad < self.size and self._decode([pad])
        self.unused_ids = () if is_text or pad in (None, *self.end_ids) else (pad,)
        self.prefix, self._suffix = (), self.end_ids[:1]
        if self._compiled and (bare := self._compiled.encode("a", add_special_tokens=False).ids):
            marked = list(self._compiled.encode("a").ids)
            self.prefix = tuple(marked[: marked.index(bare[0])])
            self._suffix = tuple(marked[len(self.prefix) + len(bare) :]) or self._suffix
        self.starts_every_window = self.prefix == (self.start_id,)
        if self._compiled:
            model = self._description["model"]
            unknown = model.get("unk_token") and self._compiled.token_to_id(model["unk_token"])
            self.unknown_id, self.may_lose_text = model.get("unk_id", unknown), True

    def _encode(self, text: str) -> list[int]:
        ids = list(self._ready().encode(text, add_special_tokens=False).ids)
        if ids and max(ids) >= self.size:
            raise UserError(
                f"The text holds {self._ready().decode([max(ids)], False)!r}, a token that this model lacks."
            )
        return ids

    def encode_batch(self, texts: list[str]) -> Sequence[Sequence[int] | np.ndarray]:
        encode = getattr(
            self._ready(), "encode_batch_fast", self._ready().encode_batch
        )  # Before version 1.0.
        encoded = [
            np.from_dlpack(each.ids_dlpack) if hasattr(each, "ids_dlpack") else np.array(each.ids, np.uint32)
            for each in encode(texts, add_special_tokens=False)
        ]
        if self.size == self._compiled_size:
            return encoded
        return [
            self._encode(t) if ids.max(initial=0) >= self.size else ids
            for t, ids in zip(texts, encoded, strict=True)
        ]

    def source_ids(self, text: str) -> list[int]:
        return [*self.prefix, *self.encode(text), *self._suffix]

    @functools.cached_property
    def pair_marks(self) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        """BERT has one [SEP] between the two, and RoBERTa two marks."""
        whole = self._description.get("post_processor") or {}
        for step in whole.get("processors", [whole]):
            if step.get("type") in ("BertProcessing", "RobertaProcessing"):
                return (
                    step["cls"][1:],
                    step["sep"][1:] * (1 + (step["type"] != "BertProcessing")),
                    step["sep"][1:],
                )
            marks: list[list[int]] = [[]]
            for item in step.get("pair", ()):
                if "Sequence" in item:
                    marks.append([])
                else:
                    marks[-1] += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
            if len(marks) == 3 and marks[1]:
                return marks[0], marks[1], marks[2] or self._suffix
        return self.prefix, self._suffix, self._suffix

    def piece(self, token: int) -> str:
        """Special tokens, and the later pieces of a word, go by their own names."""
        name = self._compiled.id_to_token(token) if self._compiled and token < self.size else None
        return name if name and (name in self.markers or name.startswith("##")) else super().piece(token)

    def _token_bytes(self, token: int) -> bytes | None:
        name = self._ready().id_to_token(token)
        is_in_bytes = set(name) <= _BYTES.keys()
        return fallback_byte(name) or (bytes(_BYTES[letter] for letter in name) if is_in_bytes else None)

    def token_named(self, name: str) -> int | None:
        token = self._ready().token_to_id(name)
        return token if token is not None and token < self.size else None

    def _decode(self, ids: list[int]) -> str:
        return self._ready().decode(ids, skip_special_tokens=True)

    def decode_written(self, ids: Iterable[int]) -> str:
        if not self.chat_template():
            return self.decode(ids)
        silent = {self.start_id, *self.end_ids, *self.unused_ids}
        kept = [
            token for token in checked_ids(ids, self.size) if token not in silent or self._decode([token])
        ]
        return self._ready().decode(kept, skip_special_tokens=False)

    @functools.cached_property
    def markers(self) -> Mapping[str, int]:
        return {t["content"]: t["id"] for t in self._description.get("added_tokens", ()) if t.get("special")}

    @property
    def template_variables(self) -> Mapping[str, str]:
        by_id = {token: name for name, token in self.markers.items()}
        known = {"bos_token": by_id.get(self.start_id), "eos_token": by_id.get(next(iter(self.end_ids), -1))}
        known["mask_token"] = next((name for name in ("[MASK]", "<mask>") if name in self.markers), None)
        names = [f"{kind}_token" for kind in ("bos", "eos", "pad", "unk", "sep", "cls", "mask")]
        return {
            name: text
            for name in names
            if (text := self._named(name) or (name not in self._options and known.get(name)))
        }

    def chat_template(self, *, tools: bool = False) -> str | None:
        template = super().chat_template() or self._options.get("chat_template")
        if isinstance(template, list):
            named = {entry["name"]: entry["template"] for entry in template}
            return named.get("tool_use" if tools and "tool_use" in named else "default")
        return template

    def encode_marked(self, pieces: Sequence[str]) -> list[int]:
        if not any(name in text for text in pieces[::2] for name in self.markers):
            return self.encode(
                "".join(pieces)
            )  # As a whole, because a marker may absorb the spaces beside it.
        each = (
            [self.markers[piece]]
            if i % 2
            else self._without_markers.encode(piece, add_special_tokens=False).ids
            for i, piece in enumerate(pieces)
        )
        return [token for ids in each for token in ids]

    @functools.cached_property
    def _without_markers(self) -> Any:
        """Return a copy of the tokenizer whose special tokens have names that no text holds."""
        hidden = {name: f"\uffff{token}\uffff" for name, token in self.markers.items()}
        model = dict(self._description["model"])
        if isinstance(vocab := model["vocab"], dict):
            model["vocab"] = {hidden.get(name, name): token for name, token in vocab.items()}
        else:
            model["vocab"] = [[hidden.get(name, name), score] for name, score in vocab]
        if unknown := model.get("unk_token"):
            model["unk_token"] = hidden.get(unknown, unknown)
        added = [
            t | {"content": hidden.get(t["content"], t["content"])} for t in self._description["added_tokens"]
        ]
        return compile_tokenizer(
            self._description | {"model": model, "added_tokens": added, "post_processor": None}
        )

    def _named(self, name: str) -> str:
        token = self._options.get(name) or ""
        return token["content"] if isinstance(token, dict) else token

    def _ready(self) -> Any:
        if self._compiled is None:
            raise UserError("This model came without a tokenizer.json, so it cannot read or write text.")
        return self._compiled


def _parsed(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"tokenizer.json cannot be read: {error}") from error


def compile_tokenizer(description: dict[str, Any]) -> Any:
    tokenizers = import_extra("tokenizers", "pretrained")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(
            json.dumps(description | {"padding": None, "truncation": None})
        )
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From tokenizers 1.0.
    except Exception as error:
        raise UserError(f"tokenizer.json cannot be read: {error}") from error
