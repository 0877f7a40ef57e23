"""A run's tokenizer: its own stored one, the starting model's, the teacher's, or a new one."""

import logging
from collections.abc import Sequence
from pathlib import Path

from flaxformer_lite.addresses import is_remote, shown
from flaxformer_lite.data import kinds
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.files import open_file
from flaxformer_lite.errors import UserError
from flaxformer_lite.pretrained.hub import Repository
from flaxformer_lite.pretrained.tokenizer_import import tokenizer_alone
from flaxformer_lite.recipes import teachers
from flaxformer_lite.recipes.resuming import another_run
from flaxformer_lite.recipes.schema import TokenizerSettings
from flaxformer_lite.recipes.spec import Draft
from flaxformer_lite.storage.directory import RunDirectory
from flaxformer_lite.storage.downloads import local_copy
from flaxformer_lite.storage.remote import RemoteFile
from flaxformer_lite.tasks.distillation import TEACHER
from flaxformer_lite.tokenizing.adding import with_tokens
from flaxformer_lite.tokenizing.plain import ByteTokenizer, IdTokenizer
from flaxformer_lite.tokenizing.sentencepiece import SentencePieceTokenizer, train_sentencepiece, train_words
from flaxformer_lite.tokenizing.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def run_tokenizer(draft: Draft) -> Tokenizer:
    settings, task = draft.recipe.tokenizer, draft.task
    teacher = draft.frozen[TEACHER] if draft.recipe.teacher else None

    def with_added(tokenizer: Tokenizer) -> Tokenizer:
        return with_tokens(tokenizer := with_tokens(tokenizer, settings.add), task.special_tokens(tokenizer))

    if draft.run and draft.stored:
        tokenizer, path = draft.run.read_tokenizer(draft.stored), draft.request.settings.get("tokenizer.path")
        # The run has its own copy, so the hub is not asked again.
        if path and not (
            path == draft.stored.settings.get("tokenizer.path") and tokenizer.kind == "huggingface"
        ):
            given = with_added(named_tokenizer(path)).files
            if any(
                given.get(name) != tokenizer.files.get(name) for name in ("tokenizer.model", "tokenizer.json")
            ):
                raise another_run(draft.run, f"its tokenizer is not {path}")
    elif draft.start_from:
        tokenizer = draft.start_from.read_tokenizer()
    elif teacher and settings.kind == "sentencepiece" and not settings.path:
        tokenizer = with_tokens(teacher.read_tokenizer(), settings.add)
    else:
        _check_ids_have_a_tokenizer(draft)
        tokenizer = with_added(new_tokenizer(settings, draft.recipe.model.vocab_size, draft.data.training))
    if teacher:
        teachers.check_vocabularies(tokenizer, teacher.read_tokenizer())
    return task.prepare_tokenizer(tokenizer, draft.recipe.data, () if draft.stored else draft.data.training)


def new_tokenizer(settings: TokenizerSettings, vocab_size: int, datasets: Sequence[Dataset]) -> Tokenizer:
    if settings.path:
        if settings.kind != "sentencepiece":
            raise UserError(f"tokenizer.path names a tokenizer, but tokenizer.kind is {settings.kind}.")
        return named_tokenizer(settings.path)
    if not settings.is_learnt:
        return ByteTokenizer() if settings.kind == "bytes" else IdTokenizer(vocab_size)
    return learn_tokenizer(
        datasets, settings.vocab_size or max(260, vocab_size), words=settings.kind == "words"
    )


def learn_tokenizer(datasets: Sequence[Dataset], vocab_size: int, *, words: bool = False) -> Tokenizer:
    size = sum(dataset.pieces_size for dataset in datasets)
    pieces = (piece for dataset in datasets for piece in dataset.pieces())
    tokenizer = train_words(pieces, vocab_size) if words else train_sentencepiece(pieces, size, vocab_size)
    logger.info(f"Learnt a vocabulary of {tokenizer.size:,} pieces, fitted to {size:,} bytes of text.")
    return tokenizer


def named_tokenizer(name: str) -> Tokenizer:
    """Open a SentencePiece file, or the tokenizer of a run, a Hugging Face folder or a model on the hub."""
    path = Path(shown(name)).expanduser()
    if path.name == "tokenizer.json" and path.is_file():
        return tokenizer_alone(Repository(str(path.parent)))
    if path.is_file() or (path.suffix == ".model" and not path.is_dir()):
        file = local_copy(RemoteFile(name)) if is_remote(name) else Path(open_file(name).name)
        return SentencePieceTokenizer(file.read_bytes(), shown(name))
    if (run := RunDirectory(name)).is_run:
        return run.read_tokenizer(run.read_config())
    return tokenizer_alone(Repository(name))


def _check_ids_have_a_tokenizer(draft: Draft) -> None:
    settings, is_sized = draft.recipe.tokenizer, draft.given & {"model.vocab_size", "preset"}
    if settings.path or settings.kind == "bytes" or (settings.kind == "ids" and is_sized):
        return
    for dataset in draft.data.training:
        if dataset.kind is kinds.IDS:
            raise UserError(
                f"{dataset.name} holds token ids, and does not say whose. Name their tokenizer, as in "
                "tokenizer.path=openai-community/gpt2, or set tokenizer.kind=ids and model.vocab_size."
            )
