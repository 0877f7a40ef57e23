"""Tokenizers that need no training: bytes, and bare numbers."""

import json

from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, checked_ids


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
