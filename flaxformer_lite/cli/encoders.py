"""Commands that give a line for each text, picture or sound."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from typer import Argument, Option

import flaxformer_lite as fl
from flaxformer_lite.cli.options import (
    AsJson,
    Checkpoint,
    Dtype,
    Encoding,
    ModelName,
    PartNames,
    input_lines,
    load,
    show,
    typed_text,
)
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.views.terminal import in_blocks

Inputs = Annotated[list[str] | None, Argument(metavar="[INPUT...]", help="Texts, or paths of files.")]
InputFile = Annotated[
    str | None, Option("--input", metavar="FILE", help="One input to a line; without any, standard input.")
]


def _blocks(
    model: "fl.Model", ability: str, inputs: list[str] | None, file: str | None, encoding: str | None
) -> Iterator[tuple[int, Sequence[str]]]:
    from flaxformer_lite.inference.abilities import require

    require(model.config, ability)
    if inputs and file:
        raise UserError(f"Give the inputs as arguments or with {argument('input')}, not both.")
    items = list(map(typed_text, inputs)) if inputs else input_lines(file or "-", encoding)
    if model.config.patch_size or model.config.mel_bins:
        items = [item.strip() for item in items if item.strip()]
    return in_blocks(items, "inputs", first_size=1 if model.config.mel_bins else 32)


def _pooled(
    model: "fl.Model", block: Sequence[Any], first: int, *, labels: bool, prompt: str | None = None
) -> Any:
    from flaxformer_lite.inference.encoding import pooled
    from flaxformer_lite.inference.model import decoder_of

    return pooled(decoder_of(model), model.tokenizer, block, labels=labels, first=first + 1, prompt=prompt)


def _pair(line: str, number: int) -> list[str]:
    if len(texts := line.split("\t")) != 2:
        raise UserError(
            f"Input {number} has {len(texts) - 1} tabs. With --pairs, one stands between two texts."
        )
    return texts


def embed(
    model: ModelName,
    inputs: Inputs = None,
    input_file: InputFile = None,
    prompt: Annotated[
        str | None, Option(metavar="NAME", help="One of the model's prompts, such as query or document.")
    ] = None,
    encoding: Encoding = None,
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    parts: PartNames = None,
) -> None:
    """Print a vector, as a JSON list, for each text or picture."""
    loaded = load(model, checkpoint, dtype, parts)
    for first, block in _blocks(loaded, "embed", inputs, input_file, encoding):
        for vector in _pooled(loaded, block, first, labels=False, prompt=prompt):
            show(json.dumps([float(str(value)) for value in vector]))


def classify(
    model: ModelName,
    inputs: Inputs = None,
    input_file: InputFile = None,
    as_json: AsJson = False,
    pairs: Annotated[
        bool, Option("--pairs", help="Each input is two texts with a tab between them.")
    ] = False,
    encoding: Encoding = None,
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    parts: PartNames = None,
) -> None:
    """Print the likeliest label and its probability for each text or picture; with --json, every label's."""
    from flaxformer_lite.inference.encoding import by_label

    loaded = load(model, checkpoint, dtype, parts)
    for first, block in _blocks(loaded, "classify", inputs, input_file, encoding):
        items = [_pair(line, number) for number, line in enumerate(block, first + 1)] if pairs else block
        for chances in by_label(loaded.config, _pooled(loaded, items, first, labels=True)):
            label, chance = next(iter(chances.items()))
            show(
                json.dumps(chances, ensure_ascii=False)
                if as_json
                else f"{' '.join(label.split())}\t{chance:.4f}"
            )


def tag(
    model: ModelName,
    inputs: Inputs = None,
    input_file: InputFile = None,
    encoding: Encoding = None,
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    parts: PartNames = None,
) -> None:
    """Print, as JSON, the entities in each text: their text, label, start, end and score."""
    loaded = load(model, checkpoint, dtype, parts)
    for _, block in _blocks(loaded, "tag", inputs, input_file, encoding):
        for spans in loaded.tag(block):
            show(json.dumps(spans, ensure_ascii=False))


def unmask(
    model: ModelName,
    inputs: Inputs = None,
    input_file: InputFile = None,
    top_k: Annotated[int, Option(help="Guesses for each mask.")] = 5,
    encoding: Encoding = None,
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    parts: PartNames = None,
) -> None:
    """Print, as JSON, the likeliest tokens for each mask in each text."""
    from flaxformer_lite.inference.encoding import unmask
    from flaxformer_lite.inference.model import decoder_of

    loaded = load(model, checkpoint, dtype, parts)
    for first, block in _blocks(loaded, "unmask", inputs, input_file, encoding):
        for guesses in unmask(decoder_of(loaded), loaded.tokenizer, block, top_k, first + 1):
            show(json.dumps(guesses, ensure_ascii=False))


def transcribe(
    model: ModelName,
    inputs: Inputs = None,
    input_file: InputFile = None,
    language: Annotated[
        str | None, Option(metavar="CODE", help="Such as en or fr; by default it is found.")
    ] = None,
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    parts: PartNames = None,
) -> None:
    """Print the words in each sound file."""
    loaded = load(model, checkpoint, dtype, parts)
    for _, block in _blocks(loaded, "transcribe", inputs, input_file, None):
        for text in loaded.transcribe(block, language=language):
            show(" ".join(text.split()))
