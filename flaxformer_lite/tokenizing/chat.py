"""A conversation as token ids, through the model's own template. Training and talking both come here."""

import contextlib
import copy
import datetime
import functools
import itertools
import json
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from flaxformer_lite.errors import UserError, suggestion
from flaxformer_lite.tokenizing import thoughts
from flaxformer_lite.tokenizing.kinds import make_tokenizer
from flaxformer_lite.tokenizing.pictures import MARKERS, Shown, picture_token, takes_pictures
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
_PICTURE = "\ufdd2"
"""This reserved code point stands on both sides of a picture's number, until the text is encoded."""
_PICTURES = re.compile(f"{_PICTURE}([0-9]+){_PICTURE}")
_FILLED_IN = ("messages", "tools", "add_generation_prompt", "strftime_now")
_QUESTION = {"role": "user", "content": "Q"}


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
        self._variants: dict[str, Template] = {}
        self._pictures: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def given(self, variables: Mapping[str, Any] | None) -> "Template":
        """Return this template with one conversation's own variables laid over the others."""
        if not variables:
            return self
        if (key := repr(variables)) not in self._variants:
            variant = copy.copy(self)
            variant._variables, variant._variants = self._variables | self.escaped(variables), {}
            self._variants = dict(list(self._variants.items())[-8:]) | {key: variant}
        return self._variants[key]

    def prepared(self, messages: Sequence[Message], tools: Any) -> tuple[list[Message], Any]:
        """Escape the messages and the tools, and put calls and reasoning in the form that `write` reads."""

        def prepare(message: Message) -> Message:
            kept = {name: value for name, value in message.items() if name != "weight"}
            if isinstance(kept.get("pictures"), tuple):
                return self._with_pictures(kept)
            if isinstance(calls := _parsed(kept.get("tool_calls")), list | tuple):
                kept["tool_calls"] = [self._with_arguments(call) for call in calls]
            if message["role"] != "assistant":
                return self.escaped(kept)
            kept = self._with_reasoning(kept)
            return self.escaped(kept) | {"content": self._escaped_reply(kept.get("content"))}

        return list(map(prepare, messages)), self.escaped(tools)

    def escaped(self, value: Any) -> Any:
        """Escape the special tokens in every string of `value`, so that users' text cannot spell one."""
        if isinstance(value, str):
            return self.markers.sub(lambda found: _BREAK.join(found[0]), _without_pictures(value))
        if isinstance(value, Mapping):
            return {self.escaped(name): self.escaped(item) for name, item in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    def write(self, messages: Sequence[Message], tools: Any = None, *, reply: bool = False) -> str:
        """Render a conversation. With `reply`, the text ends where the assistant's next words begin."""
        keys = [
            key
            for m in messages
            if isinstance(text := m.get("content"), str)
            for key in _PICTURES.findall(text)
        ]
        if keys or self._needs_parts:
            messages = [self._in_parts(message) for message in messages]
        text = self._rendered(messages, tools, reply)
        if not keys:
            return text
        first, *pieces = text.split(self._picture_marker)
        if len(pieces) != len(keys):
            raise UserError(
                f"The model's chat template writes {self._picture_marker} {len(pieces)} time(s) for "
                f"{len(keys)} picture(s). Put the pictures into the user's messages."
            )
        return first + "".join(
            f"{_PICTURE}{key}{_PICTURE}{piece}" for key, piece in zip(keys, pieces, strict=True)
        )

    def _rendered(self, messages: Sequence[Message], tools: Any, reply: bool) -> str:
        source = _source(self.tokenizer, tools)
        try:
            conversation = dict(messages=messages, tools=tools, add_generation_prompt=reply)
            return _compiled(source).render(self._variables | conversation)
        except Exception as error:  # A template can raise anything.
            raise UserError(f"The model's chat template failed: {error}") from error

    def encode(self, text: str) -> list[int]:
        """Tokenize what `write` gave. Each place that a picture fills is a `PictureToken`."""
        pieces = _PICTURES.split(text)
        shown = [Shown(self._pictures[key], self.tokenizer) for key in pieces[1::2]]
        pieces[1::2] = [picture.text(self._picture_marker) for picture in shown]
        marked = self.markers.split("".join(pieces))
        ids = self.tokenizer.encode_marked([piece.replace(_BREAK, "") for piece in marked])
        if not shown:
            return ids
        places, place = (
            [token for picture in shown for token in picture.tokens()],
            picture_token(self.tokenizer),
        )
        if ids.count(place) != len(places):
            raise UserError(f"Beside pictures, the text cannot hold {self._picture_marker}. Take it out.")
        filling = iter(places)
        return [next(filling) if token == place else token for token in ids]

    def _with_pictures(self, message: dict[str, Any]) -> Message:
        """Escape a message, and name its pictures in its text. They last as long as the original."""
        pictures, text = message.pop("pictures"), message["content"]
        picture_token(self.tokenizer)  # A model without a tower refuses here.
        if message["role"] == "assistant":
            raise UserError("A reply of the assistant holds a picture, and a model can write only text.")
        cuts = [0, *(offset for offset, _ in pictures), len(text)]
        content, *pieces = (self.escaped(text[start:end]) for start, end in itertools.pairwise(cuts))
        for (_, picture), piece in zip(pictures, pieces, strict=True):
            self._pictures[str(id(picture))] = picture
            content += f"{_PICTURE}{id(picture)}{_PICTURE}{piece}"
        return self.escaped(message) | {"content": content}

    def _in_parts(self, message: Message) -> Message:
        """Give a message's content the form that transformers' processors hand to a template."""
        if not isinstance(text := message.get("content"), str) or not (_PICTURE in text or self._needs_parts):
            return message
        parts = [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(_PICTURES.split(text))
            if piece or not text
        ]
        return {**message, "content": parts}

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Say whether the template loses a content that is plain text, as some for pictures do."""

        def keeps(content: Any) -> bool:
            with contextlib.suppress(UserError):
                return "(Q)" in self._rendered([{"role": "user", "content": content}], None, True)
            return False

        return not keeps("(Q)") and keeps([{"type": "text", "text": "(Q)"}])

    @functools.cached_property
    def _picture_marker(self) -> str:
        token = picture_token(self.tokenizer)
        return next(name for name, each in self.tokenizer.markers.items() if each == token)

    @functools.cached_property
    def ends(self) -> set[int]:
        """Find the tokens that may end an assistant's turn.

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

    @property
    def reasoning_switch(self) -> str | None:
        """Name the variable that would let the model reason, if the prompt now forbids that."""

        def forbids(template: Template) -> bool:
            return thoughts.is_closed_by(template._probe([_QUESTION], reply=True))

        names = ("enable_thinking", "thinking") if forbids(self) else ()
        return next((name for name in names if not forbids(self.given({name: True}))), None)

    def _probe(self, messages: Sequence[Message], *, reply: bool = False) -> str:
        """Write an invented conversation, or return nothing if the template refuses it."""
        with contextlib.suppress(UserError):
            return self.write(messages, reply=reply)
        return ""

    def _escaped_reply(self, text: Any) -> Any:
        """Escape a reply's special tokens.

        A reply keeps the special tokens of its reasoning and its calls, but cannot begin or end a turn.
        """
        if not isinstance(text, str):
            return self.escaped(text)
        return self.markers.sub(
            lambda m: _BREAK.join(m[0]) if m[0] in self._turn_markers else m[0], _without_pictures(text)
        )

    @functools.cached_property
    def _turn_markers(self) -> set[str]:
        talk = [_QUESTION, {"role": "assistant", "content": "A"}, _QUESTION]
        text = self._probe(talk, reply=True) + self._probe([{"role": "system", "content": "S"}, *talk])
        silent = {*self.ends, self.tokenizer.start_id, *self.tokenizer.unused_ids}
        found = {*self.markers.findall(text), *(n for n, i in self.tokenizer.markers.items() if i in silent)}
        if takes_pictures(self.tokenizer):
            found.update(name for name in self.tokenizer.markers if re.fullmatch(MARKERS, name))
        return found - {*thoughts.TAGS, *thoughts.TAGS.values()}

    @functools.cached_property
    def _reasoning_field(self) -> str | None:
        """Find the key from which the template reads a message's reasoning."""
        reply = {"role": "assistant", "content": "A"} | {name: f"({name})" for name in thoughts.FIELDS}
        text = self._probe([_QUESTION, reply])
        return next((name for name in thoughts.FIELDS if f"({name})" in text), None)

    def _with_reasoning(self, reply: dict[str, Any]) -> dict[str, Any]:
        """Move a reply's reasoning to where this template reads it."""
        if field := next(filter(reply.get, thoughts.FIELDS), None):
            thought = reply[field]
            rest = {n: x for n, x in reply.items() if n not in thoughts.FIELDS or (x and x != thought)}
            read = self._reasoning_field or field
            return rest | {field if read in rest else read: thought}
        text = str(reply.get("content"))
        if any(tag in text and tag in self._misread_tags for tag in thoughts.TAGS.values()):
            thought, answer = thoughts.split_thought(text)
            return reply | {str(self._reasoning_field): thought.strip(), "content": answer.lstrip()}
        return reply

    @functools.cached_property
    def _misread_tags(self) -> set[str]:
        """Find the closing tags of inline reasoning that the template drops, or puts after an empty block."""
        found = set()
        for opening, closing in thoughts.TAGS.items() if self._reasoning_field else ():
            text = self._probe([_QUESTION, {"role": "assistant", "content": f"{opening}(T){closing}A"}])
            if "(T)" not in text or text.rpartition("Q")[2].count(closing) > 1:
                found.add(closing)
        return found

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
        """Say whether the template encodes a call's arguments itself.

        A few templates want text: given an object, they fail, or print it as Python does.
        """

        def written(arguments: Any) -> str:
            call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
            return self._probe([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])

        text = written({"a": 1})
        return "{'a': 1}" not in text if text else not written('{"a": 1}')


def render(
    tokenizer: Tokenizer, messages: Sequence[Message], *, tools: Any = None, reply: bool = False
) -> list[int]:
    """Tokenize a conversation. With `reply`, the ids end where the assistant's next words begin."""
    template = Template(tokenizer)
    return template.encode(template.write(*template.prepared(messages, tools), reply=reply))


def variable_names(tokenizer: Tokenizer) -> set[str]:
    """List the variables that the tokenizer's template reads, and that a user may set."""
    read = (_names_read(tokenizer.chat_template(tools=tools) or "") for tools in (False, True))
    return set().union(*read) - {*_FILLED_IN, *tokenizer.template_variables}


def check_variables(tokenizer: Tokenizer, variables: Any) -> None:
    """Refuse a variable that the template never reads, or that the conversation itself sets."""
    if not isinstance(variables, Mapping):
        raise UserError('variables must be a dict like {"enable_thinking": False}.')
    for name in variables:
        if name in (*_FILLED_IN, *tokenizer.template_variables):
            raise UserError(f"The template's variable {name!r} is filled in for you, and cannot be set.")
        if name not in (read := variable_names(tokenizer)):
            hint = suggestion(str(name), sorted(read)) if read else "It has none to set."
            raise UserError(f"The model's chat template never reads the variable {name!r}. {hint}")


def with_variables(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> Tokenizer:
    """Write the variables into the template as its defaults, so that runs and all exports keep them."""
    check_variables(tokenizer, variables)
    defaults = "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in variables.items()
    )
    if not variables or (source := _source(tokenizer, None)).startswith(defaults):
        return tokenizer
    if (for_tools := _source(tokenizer, True)) != source:  # One file stands for both templates.
        first, second = (text.removesuffix("\n") + "{{ '' }}" for text in (for_tools, source))
        source = f"{{% if tools %}}\n{first}{{% else %}}\n{second}{{% endif %}}"
    return tokenizer.with_files({TEMPLATE_FILE: (defaults + source).encode()})


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """Give a tokenizer the plain template, if it has none."""
    if tokenizer.chat_template():
        return tokenizer
    if tokenizer.template_variables.get("eos_token") not in tokenizer.markers:
        raise UserError("This model has no chat template, and no end token from which to make one.")
    return tokenizer.with_files({TEMPLATE_FILE: PLAIN_TEMPLATE.encode()})


def with_date(tokenizer: Tokenizer) -> Tokenizer:
    """Give a tokenizer today's date, if its template asks for one and it has none yet."""
    sources = (tokenizer.chat_template(tools=tools) or "" for tools in (False, True))
    if DATE_FILE in tokenizer.files or not any("strftime_now" in source for source in sources):
        return tokenizer
    return tokenizer.with_files({DATE_FILE: f"{datetime.datetime.now():%Y-%m-%d}".encode()})


def date_of(tokenizer: Tokenizer) -> datetime.datetime | None:
    stored = tokenizer.files.get(DATE_FILE)
    return datetime.datetime.fromisoformat(stored.decode()) if stored else None


def with_turn_ends(tokenizer: Tokenizer) -> Tokenizer:
    """Declare the token that ends a turn as an end token, so that exports of the model stop there too."""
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
    """Find the tokens that may end an assistant's turn."""
    return Template(tokenizer).ends


def _source(tokenizer: Tokenizer, tools: Any) -> str:
    if not (source := tokenizer.chat_template(tools=bool(tools))):
        raise UserError(
            "This model has no chat template. Use an instruction-tuned model, or tune this one on "
            "conversations."
        )
    return source


def _without_pictures(text: str) -> str:
    """Break up what would pass for the name of a picture."""
    return text.replace(_PICTURE, _PICTURE + _BREAK)


def _parsed(value: Any) -> Any:
    """Parse JSON text. Anything else stays as it is."""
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
