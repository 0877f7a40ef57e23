"""Tokenizers that need no training: bytes, and bare numbers."""

import json
import re
from collections.abc import Sequence

from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, checked_ids

ADDED_BYTES_FILE = "added_to_bytes.json"


class ByteTokenizer(Tokenizer):
    """Each byte of UTF-8 is its own id. 256 starts and ends a text, and 257 is padding."""

    kind = "bytes"
    start_id, end_ids, unused_ids, prefix = 256, (256,), (257,), (256,)

    def __init__(self, added: Sequence[str] = ()) -> None:
        """Number the `added` tokens from 258."""
        self.added, self.size = {name: token for token, name in enumerate(added, 258)}, 258 + len(added)
        self.files = {ADDED_BYTES_FILE: json.dumps(list(added)).encode()} if added else {}
        self._spellings = [bytes([byte]) for byte in range(256)] + [b"", b"", *map(str.encode, added)]
        self._pattern = f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})"

    def _encode(self, text: str) -> list[int]:
        if not self.added:
            return list(text.encode())
        pieces = enumerate(re.split(self._pattern, text))
        return [token for i, piece in pieces for token in ([self.added[piece]] if i % 2 else piece.encode())]

    def _decode(self, ids: list[int]) -> str:
        return b"".join(self._spellings[token] for token in ids).decode(errors="replace")

    def _token_bytes(self, token: int) -> bytes:
        return self._spellings[token]

    def token_named(self, name: str) -> int | None:
        return self.added.get(name)


class IdTokenizer(Tokenizer):
    """For batches of the user's own, whose ids mean nothing to us. Its text is the numbers: "3 1 4"."""

    kind = "ids"
    start_id, end_ids, unused_ids, prefix = 0, (), (), ()

    def __init__(self, size: int) -> None:
        self.size, self.files = size, {"ids.json": json.dumps({"size": size}).encode()}

    def _encode(self, text: str) -> list[int]:
        if not all(word.isdecimal() and len(word) < 10 for word in text.split()):
            raise UserError(
                'This model was trained on bare token ids, so its text is numbers, as in "3 1 4".'
            )
        return checked_ids(map(int, text.split()), self.size)

    def _decode(self, ids: list[int]) -> str:
        return "".join(f" {token}" for token in ids)

    def piece(self, token: int) -> str:
        return str(token)
