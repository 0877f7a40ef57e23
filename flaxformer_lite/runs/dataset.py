"""From a recipe's `data` section to text, and from text to rows of tokens."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.runs.recipe import Data
from flaxformer_lite.text.batches import Rows, Windows
from flaxformer_lite.text.corpus import Corpus
from flaxformer_lite.text.downloads import is_address, local_copy
from flaxformer_lite.text.files import TextFile, find_files, open_file
from flaxformer_lite.text.packing import PackedPairs
from flaxformer_lite.text.pairs import Pairs, holds_pairs, pair_files, parallel_files
from flaxformer_lite.text.store import pair_store, separator, text_store
from flaxformer_lite.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

Text = Corpus | Pairs
DownloadBar = Callable[[str], Any]
"""Makes a progress bar, in pooch's protocol, for an address."""


def read_text(
    data: Data, *, validation: bool = False, held_out: Sequence[TextFile] = (), bar: DownloadBar | None = None
) -> Text | None:
    """The training or the validation files, or None if there are none."""
    paths, source, target = (
        (data.valid, data.valid_source, data.valid_target)
        if validation
        else (data.train, data.source, data.target)
    )
    flag = "--valid-" if validation else "--"

    def local(location: str, name: str) -> str:
        try:
            return local_copy(location, flag + name, bar(location) if bar else False)
        except UserError as error:
            raise UserError(f"{error}{_other_downloads(data, location)}") from error

    if (source is None) != (target is None) or (paths and source):
        raise UserError(f"Give {flag}source and {flag}target together, or {flag}data alone.")
    if source is not None and target is not None:
        sides = (
            open_file(local(source, "source"), data.encoding),
            open_file(local(target, "target"), data.encoding),
        )
        return parallel_files(*sides)
    if not paths:
        return None
    files = _without(find_files([local(path, "data") for path in paths], data.encoding), held_out)
    paired = [holds_pairs(file, data.columns) for file in files]
    if all(paired):
        return pair_files(files, data.columns)
    if any(paired):
        raise UserError(
            f"{files[paired.index(True)].name} holds pairs and {files[paired.index(False)].name} holds "
            "running text. A run trains on one kind: name only those files."
        )
    return Corpus(files, str(data.columns[0]) if data.columns else "text")


def read_splits(data: Data, bar: DownloadBar | None = None) -> tuple[Text, Text]:
    """The training text and the validation text."""
    valid = read_text(data, validation=True, bar=bar)
    train = read_text(data, held_out=valid.files if valid else (), bar=bar)
    train = train.without_empty() if isinstance(train, Pairs) else train or _language_reference()
    if valid is None:
        return train.split()
    if type(valid) is not type(train):
        raise UserError("The training and validation files must be of one kind: both text, or both pairs.")
    if train.fingerprint == valid.fingerprint:
        logger.warning("The validation text is the training text, so its loss says nothing about new text.")
    return train, valid.without_empty() if isinstance(valid, Pairs) else valid


def _without(files: list[TextFile], held_out: Sequence[TextFile]) -> list[TextFile]:
    """A validation file may lie in the training folder; it must not be trained on."""
    held = {file.identity for file in held_out}
    return [file for file in files if file.identity not in held] or files


def _other_downloads(data: Data, failed: str) -> str:
    """Flags replace all of a recipe's files, so someone who is offline needs the whole list."""
    flags: dict[str, Sequence[str | None]] = {
        "data": data.train,
        "source": [data.source],
        "target": [data.target],
    }
    flags |= {
        "valid-data": data.valid,
        "valid-source": [data.valid_source],
        "valid-target": [data.valid_target],
    }
    others = [
        f"\n  --{flag} {location.partition('#')[0]}"
        for flag, locations in flags.items()
        for location in locations
        if location and location != failed and is_address(location)
    ]
    return f" With it, pass your copies of:{''.join(others)}" if others else ""


def _language_reference() -> Corpus:
    from pydoc_data.topics import topics

    logger.info("No data was given, so this is the demo: it learns from Python's language reference.")
    # Many topics repeat each other, which would put the validation text into training.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in re.split(r"\n\n+", topics[name]))
    return Corpus(
        [TextFile("\n\n".join(dict.fromkeys(paragraphs)).encode(), name="Python's language reference")]
    )


def make_rows(
    text: Text, tokenizer: Tokenizer, config: ModelConfig, length: int, length_key: str = "model.context"
) -> Rows:
    """Rows of at most `length` tokens. `length_key` is the setting to name if a pair is too long."""
    if isinstance(text, Corpus):
        return Windows(text_store(text, tokenizer), length, tokenizer.start_id)
    joined = not config.encoder_layers
    store = pair_store(text, tokenizer, joined=joined)
    return PackedPairs(
        store,
        separator(tokenizer),
        name=text.name,
        context=length,
        start_id=tokenizer.start_id,
        joined=joined,
        length_key=length_key,
    )
