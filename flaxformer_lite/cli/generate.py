"""Continuing one prompt as it is written, or many in batches."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

import flaxformer_lite as fl
from flaxformer_lite.cli.options import (
    Checkpoint,
    Dtype,
    Edits,
    Encoding,
    Images,
    ModelName,
    PartNames,
    Tensor,
    load,
    show,
    typed_text,
)
from flaxformer_lite.errors import UserError, check_whole
from flaxformer_lite.views.terminal import in_blocks, say

if TYPE_CHECKING:
    from flaxformer_lite.cli.prompts import Asked


def generate(
    context: Context,
    model: ModelName,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    images: Images = None,
    input_file: Annotated[
        str | None,
        Option("--input", metavar="FILE", help="One prompt to a line, JSON or a table; - is standard input."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with ids and log-probabilities.")] = False,
    samples: Annotated[int, Option(metavar="N", help="With --json, this many lines for each prompt.")] = 1,
    max_tokens: Annotated[int, Option(help="Stop after this many tokens.")] = 200,
    temperature: Annotated[float, Option(help="0 is greedy; higher is wilder.")] = 0.8,
    top_k: Annotated[int | None, Option(help="Draw from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from the likeliest tokens up to this share.")] = None,
    repetition_penalty: Annotated[float, Option(help="Above 1, tokens already seen are less likely.")] = 1.0,
    seed: Annotated[int | None, Option(help="The same seed gives the same text.")] = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt into the model's chat template.")] = False,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. Repeatable.")
    ] = None,
    encoding: Encoding = None,
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    tensor: Tensor = None,
    parts: PartNames = None,
    sets: Edits = None,
) -> None:
    """Continue a prompt, printing the text as it is written, or each prompt in a file or a pipe.

    With --image, each prompt is a user's message about those pictures.
    """
    from flaxformer_lite.cli.prompts import Asked, read_prompts

    has_prompt = getattr(context.get_parameter_source("prompt"), "name", "") != "DEFAULT"
    if has_prompt and (input_file is not None or encoding):
        raise UserError("--input and --encoding are for a file of prompts, and cannot go with --prompt.")
    if check_whole("samples", samples, 1, 2**20) > 1 and not as_json:
        raise UserError("--samples goes with --json, which says whose sample each line is.")
    prompt, asked = typed_text(prompt), [] if has_prompt else read_prompts(input_file, encoding)
    loaded = load(model, checkpoint, dtype, parts, tensor, sets)
    options: dict[str, Any] = dict(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p,
        repetition_penalty=repetition_penalty, seed=seed, stop=list(map(typed_text, stop or ())),
    )  # fmt: skip
    if asked or as_json:
        asked = [each.showing(images) for each in asked or [Asked("--prompt", "prompt", prompt)]]
        written = _written(loaded, asked, chat, options, samples if as_json else None)
        (_show_samples if as_json else _show_texts)(asked, written)
        return
    messages = Asked("--prompt", "prompt", prompt).showing(images).messages
    pieces = loaded.stream(messages or prompt, chat=chat, **options)
    if sys.stdout.isatty() and not (chat or messages) and not loaded.config.encoder_layers:
        show(prompt, end="")
    for piece in pieces:
        show(piece, end="")
    show("")


def _written(
    model: "fl.Model", asked: Sequence["Asked"], chat: bool, given: dict[str, Any], n: int | None
) -> Iterator[Any]:
    """Yield what `model.generate` gives, or with `n` what `sample` does, a block of prompts at a time."""
    from flaxformer_lite.inference.abilities import require
    from flaxformer_lite.inference.generation import make_options, truncation
    from flaxformer_lite.inference.model import chat_of, continuations, prompt_ids

    require(model.config, "generate")
    options = make_options(**given | truncation(model.tokenizer, given["top_k"], given["top_p"]))

    def ids(each: "Asked") -> list[int]:
        try:
            if each.messages:
                return chat_of(model).prompt(
                    each.messages, options.max_tokens, tools=each.tools, variables=each.variables
                )
            return prompt_ids(model, [each.value], chat=chat)[0]
        except UserError as error:
            raise UserError(f"{each.place}: {error.wording}") from error

    rows = list(map(ids, asked))  # A bad prompt is refused now, and not after hours of writing.
    for first, block in in_blocks(asked, "prompts"):
        replies = [chat or bool(each.messages) for each in block]
        yield from continuations(model, rows[first : first + len(block)], replies, options, first, n)


def _show_samples(asked: Sequence["Asked"], groups: Iterator[Any]) -> None:
    for each, samples in zip(asked, groups, strict=True):
        for sample in samples:
            fields = {each.field: each.value} | vars(sample) | {"log_probs": sample.log_probs.tolist()}
            line = json.dumps(fields, ensure_ascii=False, default=str)
            # Some readers of lines end one at these three characters too.
            show(line.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}))


def _show_texts(asked: Sequence["Asked"], texts: Iterator[str]) -> None:
    is_unclear = False
    for text in texts:
        if "\n" in text and len(asked) > 1 and not is_unclear:
            is_unclear = True
            say("Warning: Some texts have several lines. Use --json to tell where each one ends.")
        show(text)
