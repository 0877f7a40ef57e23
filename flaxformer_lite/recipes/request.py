"""What the user asked for: a recipe file, overrides and flags, gathered into one set of checked settings."""

import contextlib
import dataclasses
import glob
import importlib
import inspect
import operator
import os
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from flaxformer_lite.addresses import is_remote
from flaxformer_lite.data.files import open_file
from flaxformer_lite.data.locations import RECORDS
from flaxformer_lite.data.readers.in_memory import InMemory
from flaxformer_lite.errors import UserError, argument
from flaxformer_lite.inference.loading import name_in_memory
from flaxformer_lite.inference.model import Model
from flaxformer_lite.layers.parameters import flatten
from flaxformer_lite.model.parts import Parts, checked_parts
from flaxformer_lite.model.presets import PRESETS
from flaxformer_lite.recipes.schema import FUNCTION_KEYS, checked_settings, is_task_key
from flaxformer_lite.storage.functions import names_of
from flaxformer_lite.tasks.facts import Settings
from flaxformer_lite.tasks.settings import setting_types, settings_of
from flaxformer_lite.tasks.task import Task

Location = str | os.PathLike
Locations = Location | Sequence[Location]
Overrides = Mapping[str, Any] | Sequence[str]

TRAINING_FILES = ("data.train", "data.source", "data.target", "data.function")
VALIDATION_FILES = ("data.valid", "data.valid_source", "data.valid_target", "data.valid_function")
_RIVALS = (
    ("train.epochs", "train.steps"), ("train.flops", "train.steps"), ("train.flops", "train.epochs"),
    ("train.batch_tokens", "train.batch_size"),
)  # fmt: skip
MAX_RECIPE_LENGTH = 1_000_000
_DATA_KEYS = {"data": "data.train", "valid_data": "data.valid"}


@dataclasses.dataclass(frozen=True)
class Request:
    """The settings, and the objects that some of them name."""

    settings: Settings
    functions: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The user's functions are held by their recipe keys, such as `parts.norm` or `train.loss`."""
    records: Mapping[str, InMemory] = dataclasses.field(default_factory=dict)
    model: Model | None = None
    """The model to start from, if it has no folder."""
    kept_defaults: Settings = dataclasses.field(default_factory=dict)
    """Defaults of an earlier release, which a sweep keeps so that its trials can be compared."""
    overriding: frozenset[str] = frozenset()
    """The keys that were given beside the recipe, and not in it."""
    is_trial: bool = False
    """A sweep's keys may be meant for its other trials."""
    teacher: Model | None = None
    """If it has no folder."""
    scored_examples: Sequence[int] | None = None
    """How many held-out examples of each source a sweep's first trial scored, as the others then do."""

    @property
    def parts(self) -> Parts:
        named = {
            key.removeprefix("parts."): f for key, f in self.functions.items() if key.startswith("parts.")
        }
        return checked_parts(named)

    @property
    def task(self) -> Task | None:
        """Return the user's own task, if there is one."""
        return self.functions.get("task")

    @property
    def own_settings(self) -> Settings:
        """Return the settings that the user's task has by itself."""
        own = {f"train.{name}": x for name, x in settings_of(self.task).items()} if self.task else {}
        return plain({key: value for key, value in own.items() if is_task_key(key)})

    @property
    def task_defaults(self) -> Settings:
        defaults = parse_overrides(self.task.defaults) if self.task else {}
        return self.own_settings | checked_settings(defaults, _own_types(self.task))

    def rewards(self, names: str | None) -> tuple[Any, ...]:
        """Return the user's reward functions, and the names of built-in ones."""
        return self.functions.get("reward") or tuple(filter(None, (names or "").split(",")))


def make_request(
    recipe: Location | Mapping[str, Any] | None = None,
    overrides: Overrides | None = None,
    parts: Parts | None = None,
    *,
    files: Mapping[str, Any] | None = None,
    functions: Mapping[str, Any] | None = None,
    init: Location | Model | None = None,
    task: str | Task | type[Task] | None = None,
    reward: Any = None,
    teacher: Location | Model | None = None,
    folder: Path = Path(),
) -> Request:
    """`recipe` is a TOML file, a preset's name, or settings. Named functions are also looked for in `folder`.

    `files` has `train`'s arguments for data, which may also be records or functions.
    """
    if isinstance(recipe, str) and recipe in PRESETS and not os.path.isfile(recipe):
        recipe = {"preset": recipe}
    if isinstance(recipe, Location):
        folder = Path(recipe).expanduser().parent
        recipe = anchored(read_toml(recipe), folder)
    model = init if isinstance(init, Model) else None
    named, objects, records = _data_arguments(files or {})
    objects |= {
        f"parts.{name}": part
        for name, part in checked_parts({**(model.parts if model else {}), **(parts or {})}).items()
    }
    objects |= {key: function for key, function in (functions or {}).items() if function is not None}
    if task is not None:
        (named if isinstance(task, str) else objects)["task"] = task
    if reward is not None:
        listed = tuple(reward) if isinstance(reward, list | tuple) else (reward,)
        if not listed or not all(isinstance(each, str) or callable(each) for each in listed):
            raise UserError(f"{argument('reward')} takes a function or its name, or a list of them.")
        if all(isinstance(each, str) for each in listed):
            named["reward"] = ",".join(listed)
        else:
            objects["reward"] = _import_rewards(listed, folder)
    named |= {key: names_of(function)[0] for key, function in objects.items()}
    named |= {"init": name_in_memory(model) if model else init} if init else {}
    in_memory = teacher if isinstance(teacher, Model) else None
    named |= {"teacher": name_in_memory(in_memory) if in_memory else teacher} if teacher else {}
    changes = parse_overrides(overrides or {}) | parse_overrides(named)
    settings = override(checked_settings(plain(recipe or {})), changes)
    for key in FUNCTION_KEYS:
        if key not in objects and (name := own_code(key, settings.get(key))):
            objects[key] = _import_named(key, name, folder)
        if key in objects and key.startswith(("train.", "data.")) and not callable(objects[key]):
            raise UserError(f"{key} must be a function, and {settings[key]} is not.")
    if "task" in objects:
        objects["task"] = _checked_task(objects["task"], settings["task"])
    settings |= checked_settings(
        {k: x for k, x in settings.items() if is_task_key(k)}, _own_types(objects.get("task"))
    )
    return Request(settings, objects, records, model, overriding=frozenset(changes), teacher=in_memory)


def _own_types(task: Task | None) -> dict[str, Any]:
    types = {f"train.{name}": kind for name, kind in setting_types(task).items()} if task else {}
    return {key: kind for key, kind in types.items() if is_task_key(key)}


def own_code(key: str, name: str | None) -> str | None:
    """Return the name of the user's code that one of the `FUNCTION_KEYS` holds, if it holds any."""
    return None if key in ("task", "reward") and ":" not in (name or "") else name


def _import_named(key: str, name: str, folder: Path) -> Any:
    if key == "reward":
        return _import_rewards([each.strip() for each in name.split(",")], folder)
    return _import_parts(name, folder) if key.startswith("parts.") else import_function(name, folder)


def _import_rewards(listed: Sequence[Any], folder: Path) -> tuple[Any, ...]:
    """Import the rewards that a recipe names. A name may stand for a list of functions."""
    found = [import_function(x, folder) if isinstance(x, str) and ":" in x else x for x in listed]
    rewards = tuple(each for x in found for each in (x if isinstance(x, list | tuple) else [x]))
    if not all(isinstance(each, str) or callable(each) for each in rewards):
        raise UserError(f"Each reward must be a function, and one of {', '.join(map(str, listed))} is not.")
    return rewards


def _import_parts(names: str, folder: Path) -> Any:
    listed = [name.strip() for name in names.split(",")]
    parts = tuple(None if name.lower() == "none" else import_function(name, folder) for name in listed)
    given = parts if len(parts) > 1 else parts[0]
    return tuple(given) if isinstance(given, list) else given


def _checked_task(task: Any, name: str) -> Task:
    if isinstance(task, type) and issubclass(task, Task):
        try:
            inspect.signature(task).bind()
        except TypeError as error:
            raise UserError(f"The task {name} takes arguments, so name an instance of it.") from error
        task = task()
    if not isinstance(task, Task):
        raise UserError(f"The task must be a built-in one's name or a subclass of Task, not {name}.")
    return task


def _data_arguments(files: Mapping[str, Any]) -> tuple[Settings, dict[str, Any], dict[str, InMemory]]:
    """Sort them into settings, functions by their keys, and records by their names in the settings."""
    settings, functions, records = dict[str, Any](), dict[str, Any](), dict[str, InMemory]()

    def location(value: Any, name: str) -> Any:
        if isinstance(value, Location):
            return value
        if isinstance(value, Mapping) or not isinstance(value, Iterable):
            raise UserError(
                f"{argument(name)} takes paths, a list of records or one split of a dataset, not a "
                f"{type(value).__name__}."
            )
        label = f"{RECORDS} {len(records) + 1}>"
        records[label] = InMemory(value, f"{name}=")
        return label

    for name, value in files.items():
        if value is None:
            continue
        if isinstance(value, Sized) and not len(value):
            raise UserError(f"{argument(name)} names no file.")
        if name not in _DATA_KEYS:
            settings[f"data.{name}"] = value
        elif callable(value):
            functions[f"data.{name.removesuffix('data')}function"] = value
        else:
            several = isinstance(value, list | tuple) and not isinstance(value[0], Mapping)
            settings[_DATA_KEYS[name]] = [location(item, name) for item in (value if several else [value])]
    return settings, functions, records


def override(settings: Settings, changes: Settings) -> Settings:
    """Other training files replace all of a recipe's files: its validation set belongs to its own data."""
    replaced: list[str] = []
    if changes.keys() & {*TRAINING_FILES, *VALIDATION_FILES}:
        replaced += VALIDATION_FILES
    if changes.keys() & set(TRAINING_FILES):
        replaced += TRAINING_FILES
    for key, rival in _RIVALS:
        replaced += [rival] if changes.get(key) is not None else []
    return {key: value for key, value in settings.items() if key not in replaced} | changes


def parse_overrides(overrides: Overrides) -> Settings:
    """Parse a mapping, or `KEY=VALUE` strings as the command line has them."""
    if isinstance(overrides, Mapping):
        return checked_settings(plain(overrides))
    settings = {}
    for item in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = (part.strip() for part in item.partition("="))
        if not equals:
            raise UserError(f"A setting is written KEY=VALUE, as in train.steps=500, not {item!r}.")
        # Spaces belong to the value, unless one stands before the sign too.
        settings[key] = item.partition("=")[2] if item.startswith(f"{key}=") and text else text
        if text.startswith(("[", '"', "'")):
            with contextlib.suppress(ValueError, RecursionError):
                settings[key] = tomllib.loads(f"value = {text}")["value"]
    return checked_settings(settings)


def plain(settings: Mapping[str, Any]) -> Settings:
    """Dotted keys for nested ones, and strings for paths."""

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(name): convert(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    try:
        return flatten(convert(settings))
    except RecursionError as error:
        raise UserError("These settings are nested too deeply; a key has at most two parts.") from error


def read_toml(path: Location) -> dict[str, Any]:
    text = ""
    for chunk in open_file(os.fspath(path)).chunks():
        if len(text := text + chunk) > MAX_RECIPE_LENGTH:
            raise UserError(
                f"{path} is too long to be a recipe. To train on it, pass it as {argument('data')}."
            )
    try:
        return tomllib.loads(text.rstrip("\x1a"))
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a recipe.") from error
    except ValueError as error:
        hint = ""
        if not os.fspath(path).lower().endswith(".toml"):
            hint = f" To train on this file, pass it as {argument('data')}."
        elif "\\" in text:
            hint = " Write Windows paths in single quotes, or with forward slashes."
        raise UserError(f"{path} is not a valid TOML recipe: {error}.{hint}") from error


def anchored(table: Mapping[str, Any], folder: Path) -> Settings:
    """Return a file's settings, with its relative paths taken from its own folder if they exist there."""

    def matches(path: Path) -> Iterable[str]:
        return glob.iglob(
            re.sub(r"\{\d+\.\.\d+\}", "*", glob.escape(str(path)).replace("[*]", "*")), recursive=True
        )

    def anchor(location: Any) -> Any:
        if not isinstance(location, str) or is_remote(location):
            return [anchor(item) for item in location] if isinstance(location, list) else location
        beside = folder / location.replace("\\", "/")
        return str(beside) if location and (beside.exists() or any(matches(beside))) else location

    located = (*TRAINING_FILES, *VALIDATION_FILES, "tokenizer.path", "init", "teacher")
    return {key: anchor(value) if key in located else value for key, value in plain(table).items()}


def import_function(name: str, folder: Path = Path()) -> Callable[..., Any]:
    """`module:function`, from `folder`, the working directory or the installed packages."""
    module, _, attribute = name.partition(":")
    if not module or not attribute or module.startswith("."):
        raise UserError(f"A function is named as module:function, not {name!r}.")
    before = list(sys.path)
    sys.path[:0] = [str(folder.absolute()), os.getcwd()]
    try:
        return operator.attrgetter(attribute)(_fresh(module))
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UserError(f"Cannot import {name}: {error}.") from error
    finally:
        sys.path[:] = before


_imported: dict[str, bytes] = {}


def _fresh(name: str) -> Any:
    """Import a module, and run it again if it has been edited since it was last imported."""
    importlib.invalidate_caches()
    module = importlib.import_module(name)
    path = Path(getattr(module, "__file__", None) or "")
    source = path.read_bytes() if path.suffix == ".py" and path.is_file() else b""
    if _imported.setdefault(name, source) != source:
        exec(compile(source, path, "exec"), vars(module))  # Not `reload`, which may trust stale bytecode.
        _imported[name] = source
    return module
