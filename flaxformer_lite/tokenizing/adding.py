"""Adding tokens to a vocabulary. They follow all that it has, so no id changes."""

import json
from collections.abc import Sequence

from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing.huggingface import HuggingFaceTokenizer
from flaxformer_lite.tokenizing.kinds import make_tokenizer
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.tokenizing.sentencepiece import SPACE_MARK, SentencePieceTokenizer
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

ADDED_FILE = "added_ids.json"


def added_tokens(tokenizer: Tokenizer) -> tuple[int, int]:
    """Return the first id of those that were added here, and their number. LoRA trains their rows."""
    first, count = json.loads(tokenizer.files.get(ADDED_FILE, b"[0, 0]"))
    return first, count


def with_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    """Add tokens. Each becomes one token wherever it stands in a text, and decodes to itself."""
    if not tokens:
        return tokenizer
    for number, token in enumerate(tokens):
        if not token.strip() or token in tokens[:number]:
            raise UserError(f"tokenizer.add has {token!r}, which is blank or is listed twice.")
    if isinstance(tokenizer, HuggingFaceTokenizer) and "tokenizer.json" in tokenizer.files:
        files = _into_description(tokenizer, tokens)
    elif isinstance(tokenizer, SentencePieceTokenizer):
        files = _into_sentencepiece(tokenizer, tokens)
    elif isinstance(tokenizer, ByteTokenizer):
        _refuse_known(tokens, {*tokenizer.added, *map(chr, range(128))})
        files = dict(ByteTokenizer([*tokenizer.added, *tokens]).files)
    else:
        raise UserError(
            f"The token {tokens[0]!r} cannot be added to this kind of tokenizer ({tokenizer.kind})."
        )
    first = added_tokens(tokenizer)[0] or tokenizer.size
    files[ADDED_FILE] = json.dumps([first, tokenizer.size + len(tokens) - first]).encode()
    grown = make_tokenizer(tokenizer.kind, {**tokenizer.files, **files})
    for new, token in enumerate(tokens, tokenizer.size):
        if new not in grown.encode(token) or grown.decode([new]).strip() != token.strip():
            raise UserError(f"This tokenizer changes {token!r} as it reads or writes, so it cannot be added.")
    return grown


def _refuse_known(tokens: Sequence[str], known: set[str]) -> None:
    if old := [token for token in tokens if token in known]:
        raise UserError(f"tokenizer.add has {old[0]!r}, which is a token already. Leave it out.")


def _into_description(tokenizer: HuggingFaceTokenizer, tokens: Sequence[str]) -> dict[str, bytes]:
    description, special = json.loads(tokenizer.files["tokenizer.json"]), dict(tokenizer.origin)
    # A token that the model never got a row for, as Gemma 3's last, gives way.
    added = [token for token in description.get("added_tokens") or () if token["id"] < tokenizer.size]
    _refuse_known(tokens, {token for token in tokens if tokenizer.token_named(token) is not None})
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=False)
    added += [dict(id=new, content=token, **flags) for new, token in enumerate(tokens, tokenizer.size)]
    special["vocab_size"] = max(special["vocab_size"], tokenizer.size + len(tokens))
    files = {"tokenizer.json": description | {"added_tokens": added}, "special_ids.json": special}
    options = json.loads(tokenizer.files.get("tokenizer_config.json", b"{}"))
    if "added_tokens_decoder" in options:  # Where it has this list, transformers reads no other.
        listed = {str(token["id"]): {key: token[key] for key in token if key != "id"} for token in added}
        files["tokenizer_config.json"] = options | {"added_tokens_decoder": listed}
    return {name: json.dumps(content).encode() for name, content in files.items()}


def _into_sentencepiece(tokenizer: SentencePieceTokenizer, tokens: Sequence[str]) -> dict[str, bytes]:
    proto = tokenizer.proto()
    if len(proto.pieces) != tokenizer.size:
        raise UserError("This SentencePiece model has no end token of its own, so it cannot take others.")
    pieces = [token.replace(" ", SPACE_MARK) for token in tokens]
    _refuse_known(pieces, {piece.piece for piece in proto.pieces})
    for piece in pieces:
        proto.pieces.add(piece=piece, score=0, type=proto.SentencePiece.USER_DEFINED)
    return {"tokenizer.model": proto.SerializeToString()}
