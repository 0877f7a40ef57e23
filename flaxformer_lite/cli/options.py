"""Arguments that several commands take, and printing results."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

import flaxformer_lite as fl
from flaxformer_lite.views.terminal import printable, say

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A run directory, a Hugging Face folder or a hub name.")
]
Data = Annotated[
    list[str] | None,
    Option(
        metavar="PATH", help="Text, JSON, Parquet or a table: a file, folder, pattern or address. Repeatable."
    ),
]
Source = Annotated[str | None, Option(metavar="FILE", help="Sentences to translate from, one to a line.")]
Target = Annotated[str | None, Option(metavar="FILE", help="Their translations, line for line.")]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe key. Repeatable.")
]
Edits = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Edit the model, as model.picture_side=512. Repeatable."),
]
Columns = Annotated[
    str | None, Option(metavar="A[,B]", help="The text field, or the source and target columns.")
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The files' encoding, if it is not detected.")]
Reward = Annotated[
    list[str] | None, Option(metavar="MODULE:FUNCTION", help="A reward, or the built-in answer. Repeatable.")
]
Images = Annotated[
    list[str] | None, Option("--image", metavar="FILE", help="A picture to show the model. Repeatable.")
]
Checkpoint = Annotated[str, Option(metavar="WHICH", help="best, latest or a step.")]
Dtype = Annotated[
    str | None,
    Option(metavar="NAME", help="float32, bfloat16, float16, int8 or int4; by default it suits the device."),
]
Tensor = Annotated[int | None, Option(metavar="N", help="This many devices share each layer.")]
Prefix = Annotated[str, Option(metavar="TEXT", help="Put before each source, as T5 wants.")]
SplitSentences = Annotated[
    bool | None, Option(help="Translate a line's sentences one by one; by default, unless it summarizes.")
]
Exact = Annotated[bool, Option("--exact", help="Search while any hypothesis can still win.")]
PartNames = Annotated[
    list[str] | None,
    Option("--part", metavar="NAME=MODULE:FUNCTION", help="A part that the run swapped. Repeatable."),
]
Beam = Annotated[int | None, Option(help="Hypotheses kept at each step; by default the model's own, or 4.")]
LengthPenalty = Annotated[
    float | None, Option(help="Scores are divided by length to this power; by default the model's own, or 1.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def imported_parts(names: list[str] | None) -> Any:
    from flaxformer_lite.recipes.request import make_request

    return make_request(overrides=[f"parts.{name}" for name in names or ()]).parts


def typed_text(argument: str) -> str:
    """Decode an argument as UTF-8 if the locale could not."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def load(
    model: str,
    checkpoint: str,
    dtype: str | None,
    parts: list[str] | None,
    tensor: int | None = None,
    sets: list[str] | None = None,
) -> "fl.Model":
    fl.setup()
    return fl.load(
        model,
        checkpoint=checkpoint,
        dtype=dtype or "auto",
        parts=imported_parts(parts),
        tensor=tensor,
        overrides=sets,
    )


def input_lines(name: str, encoding: str | None) -> list[str]:
    """Return a file's lines or, for -, those of standard input."""
    from flaxformer_lite.data.files import TextFile, open_file, warn_of_encoding

    if name == "-" and sys.stdin.isatty():
        say("Type one input to a line, then press Ctrl-D.")
    file = (
        TextFile(sys.stdin.buffer.read(), encoding, name="standard input")
        if name == "-"
        else open_file(name, encoding)
    )
    warn_of_encoding(file)
    return list(file.lines())


def show(text: str, end: str = "\n") -> None:
    """Print a result. A pipe gets it exactly; a terminal gets no control characters."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)
