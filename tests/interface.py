"""The public interface as lines of text. `python -m tests.interface` writes fixtures/interface.txt."""

import inspect
from pathlib import Path

import typer

import flaxformer_lite as fl
from flaxformer_lite.cli.main import app
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.recipes.schema import KEY_TYPES

FILE = Path(__file__).parent / "fixtures/interface.txt"


def callables():
    found = {name: getattr(fl, name) for name in fl.__all__ if name != "layers"}
    found |= {f"layers.{name}": getattr(fl.layers, name) for name in fl.layers.__all__}
    return found | methods(fl.Model)


def methods(kind):
    public = {name: value for name, value in vars(kind).items() if name[0] != "_"}
    return {f"{kind.__name__}.{name}": value for name, value in public.items() if inspect.isfunction(value)}


def parameters(function):
    if function is fl.UserError:
        return []
    listed = inspect.signature(function.__init__ if function is fl.NNXTransformer else function).parameters
    flax_adds = ("parent", "name") if function is fl.LinenTransformer else ()
    return [parameter for name, parameter in listed.items() if name not in ("self", *flax_adds)]


def flags():
    commands = typer.main.get_command(app).commands
    return {name: {p.opts[0]: p.default for p in command.params} for name, command in commands.items()}


def lines():
    """Yield a line for each documented name, argument, flag, key, tap and parameter path."""
    for name, value in vars(fl.Task).items():
        if name[0] != "_" and not inspect.isfunction(value):
            yield f"attribute Task.{name}"
    for name, function in (callables() | methods(fl.Task) | methods(fl.Event)).items():
        yield f"name {name}"
        for index, parameter in enumerate(parameters(function)):
            place = index if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else "keyword"
            default = getattr(parameter.default, "__name__", repr(parameter.default))
            yield f"argument {name} {place} {parameter.name}={default}".removesuffix("=_empty")
    for command, options in flags().items():
        yield from (f"flag {command} {option}={default!r}" for option, default in options.items())
    yield from (f"key {key}" for key in KEY_TYPES)
    config = fl.ModelConfig(vocab_size=9, layers=1, encoder_layers=1, gated=True, share_embeddings=False)
    yield from (f"tap {name}" for name in fl.tap_names(config))
    yield from (f"parameter {path}" for path in flatten(model_specs(config)))


def text():
    return "".join(f"{line}\n" for line in sorted(lines()))


if __name__ == "__main__":
    FILE.write_text(text())
