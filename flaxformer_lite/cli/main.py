"""The entry point: the list of commands, and how a mistake ends."""

import atexit
import gc
import io
import logging
import os
import sys
from typing import Any

import typer
import typer.core

from flaxformer_lite.addresses import redacted_text
from flaxformer_lite.cli import chat, encoders, generate, hardware, training, using
from flaxformer_lite.errors import UserError, is_out_of_memory
from flaxformer_lite.views.terminal import say, showing_notices


class _Commands(typer.core.TyperGroup):
    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):  # A usage error quotes its arguments.
                vars(error)["message"] = redacted_text(message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="Train, run and look inside transformers. Start with: flaxformer-lite train",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    training.train,
    generate.generate,
    chat.chat,
    using.translate,
    encoders.embed,
    encoders.classify,
    encoders.tag,
    encoders.unmask,
    encoders.transcribe,
    using.evaluate,
    using.inspect,
    training.sweep,
    training.plot,
    hardware.describe,
    hardware.doctor,
    using.export,
):
    app.command()(command)


def _print_unraisable(report: "sys.UnraisableHookArgs") -> None:
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # Whatever the locale says.
    # A failed save is reported once. Each of Orbax's other writes would add a traceback, by these two routes.
    sys.unraisablehook = _print_unraisable
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    # Importing JAX makes a great many objects that stay. Searching them for garbage costs a second or so.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        with showing_notices():
            app(prog_name="flaxformer-lite")
    except BrokenPipeError:
        os._exit(1)  # The reader has what it wanted, and flushing would only fail again.
    except UserError as error:
        say(f"Error: {error.for_command()}")
        sys.exit(1)
    except OSError as error:
        say(f"Error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}.")
        sys.exit(1)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        say("Error: The device ran out of memory. Try --dtype int8, a smaller beam, or less text.")
        sys.exit(1)
