"""Marian's tokenizer: a SentencePiece model for each language, and one vocabulary that numbers both."""

import collections
import json
import re
from collections.abc import Mapping

from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing.sentencepiece import SPACE_MARK, SentencePieceTokenizer
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

FILES = ("source.spm", "target.spm", "vocab.json")


class MarianTokenizer(Tokenizer):
    """`encode` and `decode` are for the target's language; `source_ids` is for the source's."""

    kind, prefix, may_lose_text = "marian", (), True

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self._source, self._target = (
            SentencePieceTokenizer(files[name], name).processor for name in FILES[:2]
        )
        try:
            self._ids: dict[str, int] = dict(json.loads(files["vocab.json"]))
            end, self.unknown_id, padding = (self._ids[name] for name in ("</s>", "<unk>", "<pad>"))
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"vocab.json is damaged, or lacks a special token: {error}") from error
        self._names = {token: name for name, token in self._ids.items()}
        self.size, self.start_id, self.end_ids, self.unused_ids = (
            max(self._names) + 1,
            padding,
            (end,),
            (padding,),
        )

    def _numbered(self, pieces: list[str]) -> list[int]:
        return [self._ids.get(piece, self._ids["<unk>"]) for piece in pieces]

    def _encode(self, text: str) -> list[int]:
        return self._numbered(self._target.encode(text, out_type=str))

    def source_ids(self, text: str) -> list[int]:
        """Encode a source.

        A model with several target languages is told which by a code like `>>fra<<` at the start.
        """
        self.encode(text)  # It checks the text.
        code = re.match(r">>.+?<<", text)
        pieces = self._source.encode(text[code.end() if code else 0 :], out_type=str)
        return [*self._numbered([code[0], *pieces] if code else pieces), *self.end_ids]

    def target_ids(self, text: str) -> list[int]:
        return [*self.encode(text), *self.end_ids]

    def lost_characters(self, text: str) -> collections.Counter[str]:
        """Count what neither language's pieces hold, because the text may be in either."""
        lost = super().lost_characters(text)
        known = set("".join(self._ids)) if lost else set()
        return collections.Counter({character: n for character, n in lost.items() if character not in known})

    def _decode(self, ids: list[int]) -> str:
        silent = (self.unknown_id, *self.end_ids, *self.unused_ids)
        return (
            "".join(self._names.get(token, "") for token in ids if token not in silent)
            .replace(SPACE_MARK, " ")
            .lstrip(" ")
        )
