"""A chat template's own variables, such as `enable_thinking`, as users write them."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import pydantic

from flaxformer_lite.errors import UserError


def parse_variables(settings: Iterable[str]) -> dict[str, Any]:
    """Read each NAME=VALUE. A value is JSON, or else text."""
    variables = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in str(setting).partition("="))
        if not (name and equals):
            raise UserError(f"A variable is written NAME=VALUE, as in enable_thinking=false, not {setting!r}")
        try:  # `False` is no JSON, but as text it would count as true.
            variables[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except (ValueError, RecursionError):
            variables[name] = value
    return variables


def spelt_variables(variables: Mapping[str, Any]) -> tuple[str, ...]:
    """Write each variable as NAME=JSON."""
    return tuple(f"{name}={json.dumps(x, ensure_ascii=False)}" for name, x in sorted(variables.items()))


def _normalized(given: Any) -> Any:
    if isinstance(given, str):
        try:
            given = dict(json.loads(given))
        except (ValueError, TypeError, RecursionError):
            inner = given[1:-1] if given.startswith("{") else given
            given = re.split(r",(?=\s*\w+\s*=)", inner) if inner else ()
    with contextlib.suppress(TypeError):  # pydantic then names the wrong type.
        if isinstance(given, Mapping):
            given = [f"{name}={x if isinstance(x, str) else json.dumps(x)}" for name, x in given.items()]
        return spelt_variables(parse_variables(given))
    return given


Variables = Annotated[tuple[str, ...], pydantic.BeforeValidator(_normalized)]
"""A recipe's value: NAME=JSON for each variable. It may be given as a mapping, or as text with commas."""
