"""A task's own settings: its annotated attributes, which are also keys of the recipe's `train` section."""

import copy
import dataclasses
import inspect
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field

from flaxformer_lite.tasks.task import Task, overrides

LOSS_KEYS = ("loss", "label_smoothing", "consistency")
NO_SETTING = {"is_setting": False}
"""As the metadata of a dataclass's field, this keeps it out of the recipe."""

Temperature = Annotated[float, Field(ge=0, le=1e3)]
COLDEST = 1e-3
"""The lowest temperature in training. Below it, `evaluate` is greedy."""
SomeTask = TypeVar("SomeTask", bound=Task)


def setting_types(task: Task) -> dict[str, Any]:
    """Return the type of each of a task's settings, by its name."""
    found = {}
    for kind in reversed(type(task).__mro__):
        for name, annotation in inspect.get_annotations(kind).items():
            field = getattr(task, "__dataclass_fields__", {}).get(name)
            is_hidden = (
                name.startswith("_")
                or hasattr(Task, name)
                or (field and (field.metadata == NO_SETTING or not field.init))
            )
            if (
                is_hidden
                or typing.get_origin(annotation) is ClassVar
                or not _is_plain(value := getattr(task, name, task))
            ):
                continue
            # Under `from __future__ import annotations` it is only text, so the value's type stands in.
            is_text = isinstance(annotation, str)
            found[name] = (float if "float" in annotation else type(value)) if is_text else annotation
            if value is None and not _is_plain_type(found[name]):
                del found[name]
    return found


def settings_of(task: Task) -> dict[str, Any]:
    return {name: getattr(task, name) for name in setting_types(task)}


def with_settings(task: SomeTask, values: Mapping[str, Any]) -> SomeTask:
    """Return the task with those of these values that are its settings. It is copied only if one differs."""
    given = {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}
    if not (
        changes := {name: given[name] for name, x in settings_of(task).items() if given.get(name, x) != x}
    ):
        return task
    if dataclasses.is_dataclass(task) and changes.keys() <= task.__dataclass_fields__.keys():
        return dataclasses.replace(task, **changes)
    task = copy.copy(task)
    vars(task).update(changes)
    return task


def loss_keys_of(task: Task) -> tuple[str, ...]:
    if task.loss_keys is not None:
        return tuple(task.loss_keys)
    return () if overrides(task, "loss") else LOSS_KEYS


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, bool | int | float | str | None) for item in items)


def _is_plain_type(annotation: Any) -> bool:
    """Say whether an attribute that is None can only be given plain values, and not a model or an array."""
    if typing.get_origin(annotation) is Annotated:
        return _is_plain_type(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) is typing.Literal:
        return True
    members = [each for each in typing.get_args(annotation) if each is not type(None)]
    return all(map(_is_plain_type, members)) if members else annotation in (bool, int, float, str)
