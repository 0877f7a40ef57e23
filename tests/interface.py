"""The public interface as lines of text. `python -m tests.interface` prints them."""

import inspect

import typer

import flaxformer_lite as fl
from flaxformer_lite.cli.main import app
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.recipes.schema import KEY_TYPES


def callables():
    found = {name: getattr(fl, name) for name in fl.__all__ if name != "layers"}
    found |= {f"layers.{name}": getattr(fl.layers, name) for name in fl.layers.__all__}
    methods = {name: value for name, value in vars(fl.Model).items() if inspect.isfunction(value)}
    return found | {f"Model.{name}": value for name, value in methods.items() if name[0] != "_"}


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
    """A line for each promise, so that an addition changes no line that was there."""
    for name, function in callables().items():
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


if __name__ == "__main__":
    print(*lines(), sep="\n")
