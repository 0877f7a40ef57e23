"""Talking to a model in a terminal."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from flaxformer_lite.cli.options import (
    Checkpoint,
    Dtype,
    Edits,
    Images,
    ModelName,
    PartNames,
    Tensor,
    load,
    show,
    typed_text,
)
from flaxformer_lite.errors import UserError
from flaxformer_lite.views.terminal import say

_FROM_THE_MODEL = "By default the model's own."


def chat(
    model: ModelName,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")] = None,
    images: Images = None,
    max_tokens: Annotated[int | None, Option(help="The longest reply.")] = None,
    temperature: Annotated[float | None, Option(help=f"0 is greedy. {_FROM_THE_MODEL}")] = None,
    top_k: Annotated[int | None, Option(help=_FROM_THE_MODEL)] = None,
    top_p: Annotated[float | None, Option(help=_FROM_THE_MODEL)] = None,
    repetition_penalty: Annotated[float | None, Option(help=_FROM_THE_MODEL)] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same replies.")] = None,
    variable: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="For the chat template, as enable_thinking=false. Repeatable."),
    ] = None,
    checkpoint: Checkpoint = "best",
    dtype: Dtype = None,
    tensor: Tensor = None,
    parts: PartNames = None,
    sets: Edits = None,
) -> None:
    """Talk to a model, a line for each turn. Ctrl-C stops a reply, and Ctrl-D ends the conversation.

    Pictures go with the first turn.
    """
    from flaxformer_lite.data.pictures import with_pictures
    from flaxformer_lite.inference.model import chat_of
    from flaxformer_lite.tokenizing.chat import check_variables
    from flaxformer_lite.tokenizing.variables import parse_variables

    variables = parse_variables(map(typed_text, variable or ()))
    session = chat_of(load(model, checkpoint, dtype, parts, tensor, sets))
    options: dict[str, Any] = dict(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    session.options(**options)  # A wrong one is refused before anything is typed.
    check_variables(session.tokenizer, variables)
    messages = [] if system is None else [{"role": "system", "content": typed_text(system)}]
    (shown,) = with_pictures([{"role": "user", "content": ""}], images)
    if images:
        session.prompt([shown], 0)  # A picture that the model cannot take is refused now, too.
    for line in _turns():
        turn, pieces = [*messages, shown | {"content": line}], []
        cut: list[str] = []  # Said once the reply's line has ended.
        try:
            with (
                contextlib.closing(
                    session.reply(turn, variables=variables, say_cut=cut.append, **options)
                ) as reply,
                contextlib.suppress(KeyboardInterrupt),
            ):
                for piece in reply:
                    pieces.append(piece)
                    show(piece, end="")
        except UserError as error:
            if not sys.stdin.isatty():
                raise
            say(f"Error: {error.for_command()}")
            continue
        show("")
        for notice in cut:
            say(f"Warning: {notice}")
        messages, shown = [*turn, {"role": "assistant", "content": "".join(pieces)}], {"role": "user"}


def _turns() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        say("Type a message. Ctrl-C stops a reply, and Ctrl-D ends the conversation.")
    while True:
        print("> " if is_typed else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if text := line.decode("utf-8-sig", errors="surrogateescape").strip():
            yield text
