"""A conversation as token ids, through the model's own template. Training and talking both come here."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.tokenizing.kinds import make_tokenizer
from flaxformer_lite.tokenizing.tokenizer import TEMPLATE_FILE, Tokenizer

Message = Mapping[str, Any]

DATE_FILE = "chat_date.txt"
"""The day on which a run began, for a template that writes the date."""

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


class Template:
    """A tokenizer's chat template, with its variables. Without a `date`, it reads the clock."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        variables: Mapping[str, Any] | None = None,
        date: datetime.datetime | None = None,
    ) -> None:
        self.tokenizer, self.markers = tokenizer, _any_of(tuple(tokenizer.markers))
        self._variables = {
            "documents": None,
            "strftime_now": lambda form: (date or datetime.datetime.now()).strftime(form),
            **tokenizer.template_variables,
            **self.escaped(variables or {}),
        }

    def prepared(self, messages: Sequence[Message], tools: Any) -> tuple[list[Message], Any]:
        """The messages and the tools, as `write` takes them."""

        def prepare(message: Message) -> Message:
            kept = {name: value for name, value in message.items() if name != "weight"}
            if isinstance(calls := _parsed(kept.get("tool_calls")), list | tuple):
                kept["tool_calls"] = [self._with_arguments(call) for call in calls]
            return kept

        return self.escaped(list(map(prepare, messages))), self.escaped(tools)

    def escaped(self, value: Any) -> Any:
        """Escape the special tokens in every string of `value`, so that users' text cannot spell one."""
        if isinstance(value, str):
            return self.markers.sub(lambda found: _BREAK.join(found[0]), value)
        if isinstance(value, Mapping):
            return {self.escaped(name): self.escaped(item) for name, item in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    def write(self, messages: Sequence[Message], tools: Any = None, *, reply: bool = False) -> str:
        """The text of a conversation. With `reply`, it ends where the assistant's next words begin."""
        source = _source(self.tokenizer, tools)
        try:
            return _compiled(source).render(
                messages=messages, tools=tools, add_generation_prompt=reply, **self._variables
            )
        except Exception as error:  # A template can raise anything.
            raise UserError(f"The model's chat template failed: {error}") from error

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode_marked([piece.replace(_BREAK, "") for piece in self.markers.split(text)])

    @functools.cached_property
    def ends(self) -> set[int]:
        """The tokens that may end an assistant's turn.

        A base model often has its chat model's template, and does not declare the token that ends its turns.
        """
        declared, turns = declared_ends(self.tokenizer), ("Q1", "A1", "Q2")
        talk = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        try:
            texts = self.write(talk[:2]), self.write(talk, reply=True).partition("Q2")[0]
        except UserError:
            return declared
        last, earlier = (
            [self.tokenizer.markers[name] for name in self.markers.findall(text.partition("A1")[2])]
            for text in texts
        )
        is_new = last[:1] == earlier[:1] and not declared.intersection(earlier)
        return declared.union(last[:1]) if is_new else declared

    def _with_arguments(self, call: Any) -> Any:
        """OpenAI's files hold a call's arguments as JSON text, which most templates would encode again."""
        if not isinstance(call, Mapping):
            return call
        if "function" in call:
            return {**call, "function": self._with_arguments(call["function"])}
        if (arguments := call.get("arguments")) is None:
            return call
        if self._encodes_arguments:
            return {**call, "arguments": {} if arguments == "" else _parsed(arguments)}
        as_text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return {**call, "arguments": as_text}

    @functools.cached_property
    def _encodes_arguments(self) -> bool:
        """A few templates want text: given an object, they fail, or print it as Python does."""

        def written(arguments: Any) -> str | None:
            call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}
            with contextlib.suppress(UserError):
                return self.write([{"role": "user", "content": "a"}, reply])
            return None

        text = written({"a": 1})
        return written('{"a": 1}') is None if text is None else "{'a': 1}" not in text


def render(
    tokenizer: Tokenizer, messages: Sequence[Message], *, tools: Any = None, reply: bool = False
) -> list[int]:
    """The ids of a conversation. With `reply`, they end where the assistant's next words begin."""
    template = Template(tokenizer)
    return template.encode(template.write(*template.prepared(messages, tools), reply=reply))


def check_variables(tokenizer: Tokenizer, variables: Any, tools: Any = None) -> None:
    """Refuse a variable that the template never reads, or that the conversation itself sets."""
    if not isinstance(variables, Mapping):
        raise UserError('variables must be a dict like {"enable_thinking": False}.')
    ours = {"messages", "tools", "add_generation_prompt", "strftime_now", *tokenizer.template_variables}
    read = _names_read(_source(tokenizer, tools)) - ours if variables else set()
    for name in variables:
        if name in ours:
            raise UserError(f"The template's variable {name!r} is filled in for you, and cannot be set.")
        if name not in read:
            hint = suggestion(str(name), sorted(read)) if read else "It has none to set."
            raise UserError(f"The model's chat template never reads the variable {name!r}. {hint}")


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, with the plain template if it has none."""
    if tokenizer.chat_template():
        return tokenizer
    if tokenizer.template_variables.get("eos_token") not in tokenizer.markers:
        raise UserError("This model has no chat template, and no end token from which to make one.")
    return tokenizer.with_files({TEMPLATE_FILE: PLAIN_TEMPLATE.encode()})


def with_date(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, with today's date if its template asks for one and it has none yet."""
    sources = (tokenizer.chat_template(tools=tools) or "" for tools in (False, True))
    if DATE_FILE in tokenizer.files or not any("strftime_now" in source for source in sources):
        return tokenizer
    return tokenizer.with_files({DATE_FILE: f"{datetime.datetime.now():%Y-%m-%d}".encode()})


def date_of(tokenizer: Tokenizer) -> datetime.datetime | None:
    stored = tokenizer.files.get(DATE_FILE)
    return datetime.datetime.fromisoformat(stored.decode()) if stored else None


def with_turn_ends(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, declaring the token that ends a turn, so that exports of the model stop there too."""
    if not (new := undeclared_ends(tokenizer)) or not tokenizer.origin:
        return tokenizer
    special = {**tokenizer.origin, "eos": [*tokenizer.end_ids, *sorted(new)], "added_ends": sorted(new)}
    return make_tokenizer(
        tokenizer.kind, {**tokenizer.files, "special_ids.json": json.dumps(special).encode()}
    )


def declared_ends(tokenizer: Tokenizer) -> set[int]:
    named = tokenizer.markers.get(tokenizer.template_variables.get("eos_token", ""))
    return {*tokenizer.end_ids, *([] if named is None else [named])}


def undeclared_ends(tokenizer: Tokenizer) -> set[int]:
    return turn_ends(tokenizer) - declared_ends(tokenizer)


def turn_ends(tokenizer: Tokenizer) -> set[int]:
    """The tokens that may end an assistant's turn."""
    return Template(tokenizer).ends


def _source(tokenizer: Tokenizer, tools: Any) -> str:
    if not (source := tokenizer.chat_template(tools=bool(tools))):
        raise UserError(
            "This model has no chat template. Use an instruction-tuned model, or tune this one on "
            "conversations."
        )
    return source


def _parsed(value: Any) -> Any:
    """What JSON text holds. Anything else stays as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


@functools.lru_cache(maxsize=8)
def _any_of(names: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    return _sandbox().from_string(_plain_jinja(source))


@functools.lru_cache(maxsize=8)
def _names_read(source: str) -> set[str]:
    from jinja2 import TemplateError, meta

    try:
        return meta.find_undeclared_variables(_sandbox().parse(_plain_jinja(source)))
    except TemplateError as error:
        raise UserError(f"The model's chat template failed: {error}") from error


def _plain_jinja(source: str) -> str:
    """transformers has a tag that marks the assistant's words, and prints nothing."""
    return re.sub(r"(\{%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), source)


def _sandbox() -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # A template is a program from a stranger.

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Templates are written for transformers, whose `tojson` leaves HTML and accents alone.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _refuse
    return sandbox


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
