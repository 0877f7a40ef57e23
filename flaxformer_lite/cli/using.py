"""Commands that use a trained model."""

import json
from typing import Annotated

from typer import Option

import flaxformer_lite as fl
from flaxformer_lite.cli.options import (
    AsJson,
    Beam,
    Checkpoint,
    Columns,
    Data,
    Dtype,
    Edits,
    Encoding,
    Exact,
    LengthPenalty,
    ModelName,
    PartNames,
    Prefix,
    Reward,
    Source,
    SplitSentences,
    Target,
    Tensor,
    input_lines,
    load,
    show,
    typed_text,
)
from flaxformer_lite.views.terminal import in_blocks


def translate(
    model: ModelName,
    input_file: Annotated[
        str, Option("--input", metavar="FILE", help="One sentence to a line; - is standard input.")
    ] = "-",
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    n_best: Annotated[
        int | None, Option(help="Print this many for each line, as: line, score, text.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest translation; by default what the model allows.")
    ] = None,
    prefix: Prefix = "",
    split_sentences: SplitSentences = None,
    exact: Exact = False,
    truncate: Annotated[
        bool, Option("--truncate", help="Read the beginning of a line that exceeds the context.")
    ] = False,
    encoding: Encoding = None,
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    tensor: Tensor = None,
    parts: PartNames = None,
) -> None:
    """Translate, one line out for each line in."""
    from flaxformer_lite.inference.model import decoder_of
    from flaxformer_lite.inference.translation import Translator

    loaded = load(model, checkpoint, dtype, parts, tensor)
    translator = Translator(
        decoder_of(loaded), loaded.tokenizer, 1 if n_best is None else n_best, beam, length_penalty,
        max_tokens, typed_text(prefix), split_sentences, exact, truncate,
    )  # fmt: skip
    for first, block in in_blocks(input_lines(input_file, encoding), "lines"):
        for number, found in enumerate(translator(block, first + 1), first + 1):
            for text, score in found:
                show(text if n_best is None else f"{number}\t{score:.4f}\t{text}")


def evaluate(
    model: ModelName,
    data: Data = None,
    source: Source = None,
    target: Target = None,
    as_json: AsJson = False,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    tokenized: Annotated[
        bool, Option("--tokenized", help="The text is tokenized already: score it as it stands.")
    ] = False,
    bleu_tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="One of sacreBLEU's; by default what suits the references.")
    ] = None,
    prefix: Prefix = "",
    split_sentences: SplitSentences = None,
    exact: Exact = False,
    window: Annotated[int | None, Option(help="Tokens seen at once; by default the context.")] = None,
    stride: Annotated[int | None, Option(help="Tokens from one window to the next; by default all.")] = None,
    tasks: Annotated[
        list[str] | None,
        Option("--tasks", metavar="NAME,...", help="lm-evaluation-harness's tasks, or their YAML files."),
    ] = None,
    limit: Annotated[int | None, Option(help="Score only the first N examples.")] = None,
    fewshot: Annotated[int | None, Option(help="Solved examples before each of a task's questions.")] = None,
    reward: Reward = None,
    task: Annotated[
        str | None, Option(metavar="NAME", help="Score it as this task does; yours is module:Class.")
    ] = None,
    confusion: Annotated[
        str | None, Option(metavar="PICTURE", help="Draw a classifier's confusion matrix.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest reply; by default twice its reference, and 64 more.")
    ] = None,
    predictions: Annotated[
        str | None,
        Option(metavar="FILE", help="Write each example's result as JSON Lines, and show the worst."),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Score this model too, and give each difference's interval.")
    ] = None,
    sets: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A data key, or a train key of the task's. Repeatable."),
    ] = None,
    columns: Columns = None,
    encoding: Encoding = None,
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    tensor: Tensor = None,
    parts: PartNames = None,
) -> None:
    """Score a model's loss, replies, translations or labels, compare it with another, or run tasks."""
    from flaxformer_lite.storage.directory import RunDirectory
    from flaxformer_lite.views.scores import score_lines

    fl.setup()
    other = None
    if against is not None:  # It gets only the parts that it was trained with.
        keys = run.read_config().settings if (run := RunDirectory(against)).is_run else {}
        other = load(
            against, "best", dtype, [x for x in parts or () if f"parts.{x.partition('=')[0]}" in keys], tensor
        )
    scores = fl.evaluate(
        load(model, checkpoint, dtype, parts, tensor), data=data, source=source, target=target, beam=beam,
        length_penalty=length_penalty, tokenized=tokenized, columns=columns, encoding=encoding,
        overrides=sets, window=window, stride=stride, prefix=typed_text(prefix),
        split_sentences=split_sentences,
        exact=exact, reward=reward or None, task=task, confusion=confusion,
        bleu_tokenizer=bleu_tokenizer, tasks=",".join(tasks) if tasks else None, limit=limit, fewshot=fewshot,
        max_tokens=max_tokens, predictions=predictions, against=other,
    )  # fmt: skip
    if tasks and not as_json:
        scores = {f"{task} {name}": x for task, found in scores.items() for name, x in found.items()}
    show(json.dumps(scores) if as_json else "\n".join(score_lines(scores)))


def inspect(
    model: ModelName,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to look at; for a translator, the source.")],
    out: Annotated[str, Option(metavar="PAGE.html", help="The page to write.")],
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    parts: PartNames = None,
) -> None:
    """Write a page of the model's attention and its guesses, layer by layer."""
    fl.inspect(load(model, checkpoint, dtype, parts), typed_text(prompt), out=out)
    show(out)


def export(
    model: ModelName,
    out: Annotated[str, Option(metavar="PATH", help="A new or empty folder; for gguf, a new file.")],
    format: Annotated[str, Option(metavar="NAME", help="transformers, peft or gguf.")] = "transformers",
    bits: Annotated[int, Option(help="For gguf: 16, 8 or 4.")] = 16,
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    sets: Edits = None,
) -> None:
    """Write a model for transformers or llama.cpp, or its adapter for PEFT, with a model card."""
    fl.export(load(model, checkpoint, dtype or "float32", None, sets=sets), out=out, format=format, bits=bits)
    show(out)
