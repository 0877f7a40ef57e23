"""What the user asked for: a recipe file, overrides and flags, gathered into one set of checked settings."""

import contextlib
import dataclasses
import importlib
import os
import sys
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.parts import Parts, checked_parts
from flaxformer_lite.model.presets import PRESETS
from flaxformer_lite.runs.recipe import Settings, checked_settings
from flaxformer_lite.text.downloads import is_address
from flaxformer_lite.text.files import open_file

Location = str | os.PathLike
Locations = Location | Sequence[Location]
Overrides = Mapping[str, Any] | Sequence[str]

TRAINING_FILES = ("data.train", "data.source", "data.target")
VALIDATION_FILES = ("data.valid", "data.valid_source", "data.valid_target")
MAX_RECIPE_LENGTH = 1_000_000


@dataclasses.dataclass(frozen=True)
class Request:
    settings: Settings
    parts: Parts


def make_request(
    recipe: Location | Mapping[str, Any] | None = None,
    overrides: Overrides | None = None,
    parts: Parts | None = None,
    *,
    folder: Path = Path(),
) -> Request:
    """`recipe` is a TOML file, a preset's name, or settings. Parts are also looked for in `folder`."""
    if isinstance(recipe, str) and recipe in PRESETS and not os.path.isfile(recipe):
        recipe = {"preset": recipe}
    if isinstance(recipe, Location):
        folder = Path(recipe).expanduser().parent
        recipe = anchored(read_toml(recipe), folder)
    settings = override(checked_settings(plain(recipe or {})), parse_overrides(overrides or {}))

    given = checked_parts(parts)
    named = {key.removeprefix("parts."): name for key, name in settings.items() if key.startswith("parts.")}
    functions = {
        part: import_function(name, folder) for part, name in named.items() if part not in given
    } | given
    settings |= {f"parts.{part}": _name_of(function) for part, function in given.items()}
    return Request(settings, checked_parts(functions))


def override(settings: Settings, changes: Settings) -> Settings:
    """Other training files replace all of a recipe's files: its validation set belongs to its own data."""
    replaced: list[str] = []
    if changes.keys() & {*TRAINING_FILES, *VALIDATION_FILES}:
        replaced += VALIDATION_FILES
    if changes.keys() & set(TRAINING_FILES):
        replaced += TRAINING_FILES
    for key, rival in (("train.epochs", "train.steps"), ("train.batch_tokens", "train.batch_size")):
        replaced += [rival] if key in changes else []
    return {key: value for key, value in settings.items() if key not in replaced} | changes


def parse_overrides(overrides: Overrides) -> Settings:
    """A mapping, or `KEY=VALUE` strings as the command line has them."""
    if isinstance(overrides, Mapping):
        return checked_settings(plain(overrides))
    settings = {}
    for item in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = (part.strip() for part in item.partition("="))
        if not equals:
            raise UserError(f"A setting is written KEY=VALUE, as in train.steps=500, not {item!r}.")
        settings[key] = text
        if text.startswith(("[", '"', "'")):
            with contextlib.suppress(tomllib.TOMLDecodeError, RecursionError):
                settings[key] = tomllib.loads(f"value = {text}")["value"]
    return checked_settings(settings)


def plain(settings: Mapping[str, Any]) -> Settings:
    """Dotted keys for nested ones, and strings for paths."""

    def convert(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    try:
        return {key: convert(value) for key, value in flatten(settings).items()}
    except RecursionError as error:
        raise UserError("These settings are nested too deeply; a key has at most two parts.") from error


def read_toml(path: Location) -> dict[str, Any]:
    text = ""
    for chunk in open_file(os.fspath(path)).chunks():
        if len(text := text + chunk) > MAX_RECIPE_LENGTH:
            raise UserError(f"{path} is too long to be a recipe. To train on it, pass it with --data.")
    try:
        return tomllib.loads(text.rstrip("\x1a"))
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a recipe.") from error
    except tomllib.TOMLDecodeError as error:
        hint = ""
        if not os.fspath(path).lower().endswith(".toml"):
            hint = " To train on this file, pass it with --data."
        elif "\\" in text:
            hint = " Write Windows paths in single quotes, or with forward slashes."
        raise UserError(f"{path} is not a valid TOML recipe: {error}.{hint}") from error


def anchored(table: Mapping[str, Any], folder: Path) -> Settings:
    """A file's settings, with its relative paths taken from its own folder if they exist there."""

    def anchor(location: Any) -> Any:
        if not isinstance(location, str) or is_address(location):
            return [anchor(item) for item in location] if isinstance(location, list) else location
        beside = folder / location.replace("\\", "/")
        return str(beside) if location and beside.exists() else location

    located = (*TRAINING_FILES, *VALIDATION_FILES, "tokenizer.path", "init")
    return {key: anchor(value) if key in located else value for key, value in plain(table).items()}


def import_function(name: str, folder: Path = Path()) -> Callable[..., Any]:
    """`module:function`, from `folder`, the working directory or the installed packages."""
    module, _, attribute = name.partition(":")
    if not module or not attribute or module.startswith("."):
        raise UserError(f"A function is named as module:function, not {name!r}.")
    before = list(sys.path)
    sys.path[:0] = [str(folder.absolute()), os.getcwd()]
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UserError(f"Cannot import {name}: {error}.") from error
    finally:
        sys.path[:] = before


def _name_of(function: Any) -> str:
    function = getattr(function, "apply", getattr(function, "func", function))
    return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"
