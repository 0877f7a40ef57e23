"""From a request to everything that a run needs: the full recipe, the tokenizer and the rows of tokens."""

import dataclasses
import itertools
import logging
from pathlib import Path
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import Specs
from flaxformer_lite.model.config import EXECUTION_FIELDS
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.model.specs import count_parameters, model_specs
from flaxformer_lite.runs.dataset import DownloadBar, Text, make_rows, read_splits
from flaxformer_lite.runs.defaults import fine_tuning_defaults, fitted_defaults, fitted_length, is_translator
from flaxformer_lite.runs.directory import RunConfig, RunDirectory
from flaxformer_lite.runs.loading import StoredModel, open_model
from flaxformer_lite.runs.placement import choose_microbatches, choose_strategy
from flaxformer_lite.runs.recipe import (
    Data,
    Recipe,
    Settings,
    TokenizerSettings,
    make_recipe,
    model_settings,
    section,
)
from flaxformer_lite.runs.request import Request, override
from flaxformer_lite.text.batches import Rows, Windows
from flaxformer_lite.text.files import open_file
from flaxformer_lite.text.pairs import Pair, Pairs
from flaxformer_lite.text.tokenizers import (
    ByteTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    train_sentencepiece,
)
from flaxformer_lite.training.devices import Single

logger = logging.getLogger(__name__)

BLEU_SENTENCES = 300

_EXECUTION = tuple(f"model.{field}" for field in EXECUTION_FIELDS)
_FIXED = (
    "model.",
    "tokenizer.kind",
    "tokenizer.vocab_size",
    "lora.",
    "parts.",
    "preset",
    "train.seed",
    "optimizer.kind",
)
"""What makes a run the run it is. Anything else may change when it resumes."""
_FINE_TUNABLE = (*_EXECUTION, "model.dropout", "model.attention_dropout", "model.context")


@dataclasses.dataclass(frozen=True)
class Plan:
    recipe: Recipe
    parts: Parts
    specs: Specs
    tokenizer: Tokenizer
    strategy: Single
    microbatches: int
    train_rows: Rows
    valid_rows: Rows
    valid_bytes: int
    bleu_pairs: list[Pair]
    """Kept in memory, so that the user's files are not needed once training has begun."""
    text_record: dict[str, Any]
    start_from: StoredModel | None


def make_plan(request: Request, run: RunDirectory, bar: DownloadBar | None = None) -> Plan:
    """Reads, checks and tokenizes, cheapest first. Writes nothing into the run directory."""
    given, stored = request.settings, run.read_config() if run.has_trained else None
    known = override(_inherited(stored, given, run), given) if stored else given
    train, valid = read_splits(section(Data, known), bar)
    record = {"training": train.fingerprint, "validation": valid.fingerprint}
    start_from = None
    if stored:
        for name, text in (("training", train), ("validation", valid)):
            if record[name] != stored.text[name]:
                raise _another_run(run, f"its {name} text is not the text in {text.name}")
        tokenizer: Tokenizer | None = run.read_tokenizer(stored)
    elif given.get("init"):
        start_from = open_model(given["init"], parts=request.parts)
        known, tokenizer = _fine_tuning(given, start_from), start_from.read_tokenizer()
    else:
        defaults = fitted_defaults(given, size=train.size, translator=is_translator(given, train))
        known, tokenizer = override(defaults, given), None

    recipe = _checked(make_recipe(known), train)
    strategy = choose_strategy(recipe, model_specs(recipe.model, request.parts))
    if tokenizer is None:
        tokenizer = _new_tokenizer(recipe.tokenizer, train)
        known["model.vocab_size"] = given.get("model.vocab_size", tokenizer.size)
        recipe = make_recipe(known)
    if tokenizer.size > recipe.model.vocab_size:
        raise UserError(
            f"model.vocab_size is {recipe.model.vocab_size}, but the tokenizer has {tokenizer.size} tokens."
        )
    if (
        stored
        and (path := given.get("tokenizer.path"))
        and _read_tokenizer(path).fingerprint != tokenizer.fingerprint
    ):
        raise _another_run(run, f"its tokenizer is not {path}")

    length = recipe.train.sequence_length or recipe.model.context
    key = "train.sequence_length" if recipe.train.sequence_length else "model.context"
    train_rows, valid_rows = (make_rows(t, tokenizer, recipe.model, length, key) for t in (train, valid))
    if isinstance(train_rows, Windows) and (train_rows.tokens <= length or not valid_rows.tokens):
        raise UserError(
            f"{train.name} is too short: it gives {train_rows.tokens} tokens to train on, and one row takes "
            f"{length + 1}. Use more text, or lower {key}."
        )
    specs = model_specs(recipe.model, request.parts)
    recipe = make_recipe(
        known | fitted_length(recipe, known, train_rows, valid_rows, count_parameters(specs))
    )
    microbatches = choose_microbatches(recipe, specs, strategy, train_rows.length)
    return Plan(
        recipe,
        request.parts,
        specs,
        tokenizer,
        strategy,
        microbatches,
        train_rows,
        valid_rows,
        valid.predicted_bytes,
        list(itertools.islice(valid, BLEU_SENTENCES)) if isinstance(valid, Pairs) else [],
        record,
        start_from,
    )


def _inherited(stored: RunConfig, given: Settings, run: RunDirectory) -> Settings:
    """A run resumes with its own settings, so that new defaults in a later release cannot change it."""
    before = stored.recipe.settings()
    # Parts are never imported from a run directory, so they must be given again.
    asked = {key: None for key in before if key.startswith("parts.")} | given
    if "init" in given and not _same_model(Path(given["init"] or ""), Path(before["init"] or "")):
        raise _another_run(run, f"init is {before['init']} there and {given['init']} here")
    changed = [key for key, value in asked.items() if value != before.get(key)]
    if refused := [key for key in changed if key.startswith(_FIXED) and key not in _EXECUTION]:
        raise _another_run(
            run, "; ".join(f"{key} is {before.get(key)} there and {asked[key]} here" for key in refused[:4])
        )
    for key in changed:
        if key.startswith(("train.", "optimizer.")):
            effect = (
                ", and the learning rate follows the new total"
                if key in ("train.steps", "train.epochs")
                else ""
            )
            logger.warning(f"{key} was {before[key]} in this run; from here on it is {given[key]}{effect}.")
    return before


def _same_model(given: Path, stored: Path) -> bool:
    """The same name or folder, or a folder of that name which has been moved."""
    if given.exists() and not stored.exists():
        return given.name == stored.name
    return given.resolve() == stored.resolve()


def _another_run(run: RunDirectory, difference: str) -> UserError:
    return UserError(f"{run.name} holds a different run: {difference}. Choose another --out.")


def _fine_tuning(given: Settings, base: StoredModel) -> Settings:
    inherited = model_settings(base.config)
    for key, value in given.items():
        if (
            key.startswith(("model.", "tokenizer.", "preset"))
            and key not in _FINE_TUNABLE
            and value != inherited.get(key)
        ):
            raise UserError(
                f"{key} cannot be set with --init: the model and its tokenizer come from {given['init']}."
            )
    if base.config.positions == "learned" and given.get("model.context", 0) > base.config.context:
        raise UserError(
            f"model.context cannot grow: {given['init']} has learnt {base.config.context} positions."
        )
    return override(inherited | fine_tuning_defaults(given, base.config.context), given)


def _checked(recipe: Recipe, text: Text) -> Recipe:
    if recipe.lora.rank and not recipe.init:
        raise UserError("lora.rank adapts a trained model, so it needs --init MODEL.")
    if not recipe.model.layers:
        raise UserError("Training needs a decoder: model.layers must be at least 1.")
    if recipe.model.encoder_layers and not isinstance(text, Pairs):
        raise UserError(
            f"A model with an encoder trains on pairs, and {text.name} is running text. "
            "Use --source and --target."
        )
    if (recipe.train.sequence_length or 0) > recipe.model.context:
        raise UserError(f"train.sequence_length is more than model.context ({recipe.model.context}).")
    return recipe


def _new_tokenizer(settings: TokenizerSettings, text: Text) -> Tokenizer:
    if settings.kind == "bytes":
        if settings.path:
            raise UserError("tokenizer.path names a SentencePiece model, but tokenizer.kind is bytes.")
        return ByteTokenizer()
    if settings.path:
        return _read_tokenizer(settings.path)
    assert settings.vocab_size is not None
    tokenizer = train_sentencepiece(text.pieces(), text.size, settings.vocab_size)
    logger.info(f"Learnt a vocabulary of {tokenizer.size:,} pieces, fitted to {text.size:,} bytes of text.")
    return tokenizer


def _read_tokenizer(path: str) -> Tokenizer:
    return SentencePieceTokenizer(Path(open_file(path).name).read_bytes(), path)
