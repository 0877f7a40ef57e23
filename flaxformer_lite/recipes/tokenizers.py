"""The tokenizer of a model that is trained from scratch."""

import logging
from collections.abc import Sequence
from pathlib import Path

from flaxformer_lite.addresses import is_remote, shown
from flaxformer_lite.data.files import open_file
from flaxformer_lite.data.streams.texts import Stream
from flaxformer_lite.data.text import Text
from flaxformer_lite.errors import UserError
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.pretrained.tokenizer_import import tokenizer_alone
from flaxformer_lite.recipes.schema import TokenizerSettings
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.downloads import local_copy
from flaxformer_lite.storage.remote import RemoteFile
from flaxformer_lite.tasks.data_task import Settings
from flaxformer_lite.tokenizing.plain import ByteTokenizer, IdTokenizer
from flaxformer_lite.tokenizing.sentencepiece import SentencePieceTokenizer, train_sentencepiece, train_words
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def new_tokenizer(settings: TokenizerSettings, vocab_size: int, texts: Sequence[Text]) -> Tokenizer:
    if settings.path:
        if settings.kind != "sentencepiece":
            raise UserError(f"tokenizer.path names a tokenizer, but tokenizer.kind is {settings.kind}.")
        return named_tokenizer(settings.path)
    if not settings.is_learnt:
        return ByteTokenizer() if settings.kind == "bytes" else IdTokenizer(vocab_size)
    return learn_tokenizer(texts, settings.vocab_size or max(260, vocab_size), words=settings.kind == "words")


def learn_tokenizer(texts: Sequence[Text], vocab_size: int, *, words: bool = False) -> Tokenizer:
    size = sum(text.pieces_size for text in texts)
    pieces = (piece for text in texts for piece in text.pieces())
    tokenizer = train_words(pieces, vocab_size) if words else train_sentencepiece(pieces, size, vocab_size)
    logger.info(f"Learnt a vocabulary of {tokenizer.size:,} pieces, fitted to {size:,} bytes of text.")
    return tokenizer


def named_tokenizer(name: str) -> Tokenizer:
    """A SentencePiece file's; or that of a run, a Hugging Face folder or a model on the hub."""
    path = Path(shown(name)).expanduser()
    if path.name == "tokenizer.json" and path.is_file():
        return tokenizer_alone(Repository(str(path.parent)))
    if path.is_file() or (path.suffix == ".model" and not path.is_dir()):
        file = local_copy(RemoteFile(name)) if is_remote(name) else Path(open_file(name).name)
        return SentencePieceTokenizer(file.read_bytes(), shown(name))
    if (run := RunDirectory(name)).is_run:
        return run.read_tokenizer(run.read_config())
    return tokenizer_alone(Repository(name))


def check_ids_have_a_tokenizer(asked: Settings, texts: Sequence[Text]) -> None:
    is_named = asked.get("tokenizer.path") or asked.get("tokenizer.kind") == "bytes"
    if is_named or (
        asked.get("tokenizer.kind") == "ids" and (asked.get("model.vocab_size") or asked.get("preset"))
    ):
        return
    for text in texts:
        if isinstance(text, Stream) and text.source.holds_ids:
            raise UserError(
                f"{text.name} holds token ids, and does not say whose. Name their tokenizer, as in "
                "tokenizer.path=openai-community/gpt2, or set tokenizer.kind=ids and model.vocab_size."
            )
