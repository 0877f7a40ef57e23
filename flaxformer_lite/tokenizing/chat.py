"""A conversation as token ids, through the model's own template. Training and talking both come here."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from flaxformer_lite.decoding.decoder import common_length
from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing.tokenizer import TEMPLATE_FILE, Tokenizer

Message = Mapping[str, Any]

PLAIN_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + (message.content or '') }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{% if loop.first and tools %}{{ '\\n' }}{{ tools | tojson }}{% endif %}"
    "{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
"""A role counts only after an end token, which no text can spell, so a message cannot pose as another."""

_BREAK = "\ufdd0"
"""A code point that Unicode reserves for a program's own use. It is put inside markers that users wrote."""


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, with the plain template if it has none."""
    if tokenizer.chat_template():
        return tokenizer
    if tokenizer.template_variables.get("eos_token") not in tokenizer.markers:
        raise UserError("This model has no chat template, and no end token from which to make one.")
    return tokenizer.with_files({TEMPLATE_FILE: PLAIN_TEMPLATE.encode()})


def turn_ends(tokenizer: Tokenizer) -> set[int]:
    """The tokens that may end an assistant's turn."""
    named = tokenizer.markers.get(tokenizer.template_variables.get("eos_token", ""))
    return {*tokenizer.end_ids, *([] if named is None else [named])}


def render(
    tokenizer: Tokenizer, messages: Sequence[Message], *, tools: Any = None, reply: bool = False
) -> list[int]:
    """The ids of a conversation. With `reply`, they end where the assistant's next words begin."""
    if not (template := tokenizer.chat_template(tools=bool(tools))):
        raise UserError(
            "This model has no chat template. Use an instruction-tuned model, or tune this one on "
            "conversations."
        )
    markers = _any_of(tuple(tokenizer.markers))

    def defused(value: Any) -> Any:
        if isinstance(value, str):
            return markers.sub(lambda found: _BREAK.join(found[0]), value)
        if isinstance(value, Mapping):
            return {defused(name): defused(item) for name, item in value.items()}
        return list(map(defused, value)) if isinstance(value, list | tuple) else value

    variables = dict(messages=defused(messages), tools=defused(tools), add_generation_prompt=reply)
    try:
        text = _compiled(template).render(**variables, documents=None, **tokenizer.template_variables)
    except Exception as error:  # A template can raise anything.
        raise UserError(f"The model's chat template failed: {error}") from error
    return tokenizer.encode_marked([piece.replace(_BREAK, "") for piece in markers.split(text)])


def render_with_mask(
    tokenizer: Tokenizer, messages: Sequence[Message], *, tools: Any = None, first: int = 0
) -> tuple[list[int], list[bool]]:
    """The ids, and True at the assistant's turns from message `first` on, with their end tokens."""
    ids, ends = render(tokenizer, messages, tools=tools), turn_ends(tokenizer)
    mask = [False] * len(ids)
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index < max(first, 1):
            continue
        prompt = render(tokenizer, messages[:index], tools=tools, reply=True)
        start = common_length(prompt, ids)
        limit = len(render(tokenizer, messages[: index + 1], tools=tools))
        end = next((place for place in range(start, min(limit, len(ids))) if ids[place] in ends), None)
        # A reply's first characters may merge with the prompt's last, but no marker may differ.
        if end is None or ends.intersection(prompt[start:]):
            raise UserError(
                "The model's chat template rewrites earlier turns, or puts no end token after a reply, so "
                "the assistant's words cannot be told from the rest."
            )
        mask[start : end + 1] = [True] * (end + 1 - start)
    return ids, mask


@functools.lru_cache(maxsize=8)
def _any_of(names: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # A template is a program from a stranger.

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Templates are written for transformers, whose `tojson` leaves HTML and accents alone.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= dict(
        raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
    )
    # This tag of transformers' marks the assistant's words, and prints nothing.
    return sandbox.from_string(
        re.sub(r"(\{%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), template)
    )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
