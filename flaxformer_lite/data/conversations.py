"""Reading conversations, preferences between two replies, and prompts from records."""

import ast
import contextlib
import functools
import json
import os
import re
from collections.abc import Collection
from typing import Any

from flaxformer_lite.data import pictures
from flaxformer_lite.data.media import held, named_by
from flaxformer_lite.data.plan import DataFile
from flaxformer_lite.data.readers.record import Record, normalized
from flaxformer_lite.errors import UserError

Messages = list[dict[str, Any]]

_ROLES = {
    "system": "system", "developer": "developer", "user": "user", "human": "user", "assistant": "assistant",
    "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "tool": "tool", "ipython": "ipython",
}  # fmt: skip
MESSAGES = ("messages", "conversations")
QUESTIONS = ("question", "problem", "instruction", "query")
"""What these fields hold is asked of a model. Other prompts are continued."""
SYSTEMS, CONTEXTS = ("system", "system_prompt"), ("input", "context")
ONLY_CHAT = (
    "Only the task chat takes pictures, in a conversation's messages or beside a question and its answer."
)
_ROLE_IN_TEXT = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_VARIABLES = "chat_template_kwargs"
_REPLY = "\n\nAssistant:"


def teaches_nothing(example: dict[str, Any]) -> bool:
    """Say whether all of a conversation's replies are empty or have weight 0."""
    replies = (m for m in example["messages"][1:] if m["role"] == "assistant" and m.get("weight", 1))
    return not any(m["content"].strip() or m.keys() - {"role", "content", "weight"} for m in replies)


def conversation(record: Record, file: DataFile, field: str) -> dict[str, Any]:
    return _conversation(record, read_with_pictures(record, file, record.get(field), field))


def exchange(record: Record, file: DataFile, asked: str, replied: str) -> dict[str, Any]:
    """Read a prompt and its reply, each as text or as messages. Replies within the prompt are not learnt."""
    given = record.get(asked) if holds_messages(record.fields.get(asked)) else _prompt(record, asked)
    prompt = read_with_pictures(record, file, given, asked)
    prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in prompt]
    return _conversation(record, [*_history(record), *prompt, *_side(record, replied, "assistant")])


def picture_field(record: Record) -> str | None:
    """Name the field that holds a record's pictures: TRL's, or that of a Hugging Face image folder."""

    def holds_pictures(name: str) -> bool:
        if not isinstance(value := record.fields.get(name), str):
            return name != "file_name" and (record.has(name) or name in record.objects)
        # A lone text may be something else, such as the name of a container's image.
        is_picture = (text := value.strip().lower()).endswith(pictures.SUFFIXES)
        is_given = name == "images" or (name == "image" and text.startswith(("data:", "http", "[", "{")))
        return is_picture or (is_given and text not in ("", "[]"))

    return next(filter(holds_pictures, ("images", "image", "file_name")), None)


def pictures_in(messages: Messages) -> list[pictures.Picture]:
    return [picture for message in messages for _, picture in message.get("pictures", ())]


def read_with_pictures(record: Record, file: DataFile, value: Any, field: str) -> Messages:
    """Read messages, with the pictures that they or their record name."""
    value, images = _unpacked(record, value, field), None
    if name := picture_field(record):
        record.used.update(x for x in record.fields if x.partition(".")[0] == name)
        images = record.objects.get(name) or record.get(name)
        is_written = isinstance(images, str) and re.match(r"""\[\s*["'{]""", images)
        images = _unpacked(record, images, name) if is_written else images
    if isinstance(value, list | tuple):
        value = [_in_parts(record, message, has_images=images is not None) for message in value]
    try:
        value = pictures.with_pictures(value, images, locate=functools.partial(named_by, file))
    except UserError as error:
        raise UserError(f"{record.place}: {error.wording}") from error

    def stored(picture: pictures.Picture) -> pictures.Picture:
        if isinstance(content := picture.file.content, bytes):
            return pictures.Picture(held(content, f"{picture.name} ({record.place})"))
        return picture

    return [
        m | {"pictures": tuple((at, stored(x)) for at, x in m["pictures"])} if "pictures" in m else m
        for m in read_messages(record, value, field)
    ]


def _in_parts(record: Record, message: Any, *, has_images: bool) -> Any:
    """Give each of LLaVA's `<image>` marks in a text a part of its own."""
    if not isinstance(message, dict):
        return message
    if key := next((key for key in ("images", "pictures") if message.get(key)), None):
        raise UserError(f"{record.place}: a message has {key!r}. List them in the record's field images.")
    key = "content" if message.get("content") is not None else "value"
    if not (has_images and isinstance(text := message.get(key), str) and "<image>" in text):
        return message
    pieces = filter(None, re.split("(<image>)", text))
    return message | {key: [{"type": "image"} if x == "<image>" else {"text": x} for x in pieces]}


def _conversation(record: Record, messages: Messages) -> dict[str, Any]:
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise UserError(
            f"{record.place} has no reply from the assistant, so there is nothing in it to learn."
        )
    for number, message in enumerate(messages, 1):
        if "weight" in message:
            if (weight := str(message["weight"]).lower()) not in _WEIGHTS:
                raise UserError(
                    f"{record.place}: the weight of message {number} must be 0 or 1, not {weight[:20]}."
                )
            message["weight"] = _WEIGHTS[weight]
    return {"messages": with_system(record, messages), "tools": read_tools(record)} | read_variables(record)


def preference(record: Record) -> dict[str, Any]:
    sides = _transcripts(record) or [_side(record, name, "assistant") for name in ("chosen", "rejected")]
    chosen, rejected = (_with_prompt(record, side) for side in sides)
    if chosen[:-1] != rejected[:-1]:
        raise UserError(f"{record.place}: chosen and rejected may differ only in their last message.")
    if {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
        raise UserError(f"{record.place}: chosen and rejected must each end with the assistant's reply.")
    prompt = with_system(record, [*_history(record), *chosen[:-1]])
    example = dict(prompt=prompt, chosen=chosen[-1:], rejected=rejected[-1:], tools=read_tools(record))
    return example | read_variables(record)


def prompt(record: Record, field: str, extra_fields: Collection[str] | None) -> dict[str, Any]:
    """Read the `prompt` as it was given, whether it `asks`, and the extra fields as `columns`.

    A prompt that must go through a chat template also has `messages`, with any system prompt, and `tools`.
    """
    given: Any = record.get(field)
    messages = tools = None
    if field in MESSAGES or holds_messages(given):
        given = read_messages(record, given, field)
        if len(given) > 1 and given[-1]["role"] == "assistant":  # As a field, it is reported as unused.
            record.fields[f"the last reply in {field}"] = given.pop()
    elif not (given := instruction(record, field) if field == "instruction" else record.text(field)).strip():
        raise UserError(f"{record.place}: the prompt, {field!r}, is empty.")
    if not isinstance(given, str) or any(map(record.has, SYSTEMS)):
        messages = with_system(record, [_message("user", given)] if isinstance(given, str) else given)
        tools = read_tools(record)
    columns = {
        str(name): value
        for name, value in (record.given or record.fields).items()
        if extra_fields is None or normalized(name) in extra_fields
    }
    taken = set(map(normalized, columns))
    record.used |= {name for name in record.fields if name in taken or name.partition(".")[0] in taken}
    example = dict(prompt=given, messages=messages, tools=tools, asks=field in QUESTIONS, columns=columns)
    return example | read_variables(record)


def _with_prompt(record: Record, side: Messages) -> Messages:
    """Return one side's whole conversation. A reply either follows the prompt's field or repeats it."""
    field = next((name for name in ("question", "prompt", "instruction", "input") if record.has(name)), None)
    has_question = len(side) > 1 and side[0]["role"] in ("system", "developer", "user")
    if field is None and has_question:
        return side
    if field is None and "prompt" not in record.fields and "question" not in record.fields:
        raise UserError(
            f"{record.place} has no prompt. Give it that field, "
            "or make both chosen and rejected whole conversations."
        )
    # A copy is read, so that a prompt which is left out after all is reported as unused.
    copy = Record(record.unit, record.number, record.origin, record.fields)
    prompt = _prompt(copy, field or ("prompt" if "prompt" in record.fields else "question"))
    follows = not has_question or (prompt[-1]["role"] != "user" and prompt[0] != side[0])
    said = [message["content"].strip() for message in side[:-1]]
    if follows or all(message["content"].strip() in said for message in prompt):
        record.used |= copy.used
    return prompt + side if follows else side


def _transcripts(record: Record) -> list[Messages] | None:
    """Read Anthropic's form, where each side is one text whose turns begin `Human:` or `Assistant:`."""
    values = [record.get(name) for name in ("chosen", "rejected")]
    if not all(
        isinstance(x, str) and x.lstrip().startswith("Human:") and _REPLY in x.replace("\r", "")
        for x in values
    ):
        return None
    texts = [record.text(name).lstrip() for name in ("chosen", "rejected")]
    # A reply may itself hold such words, so the prompt ends within what the two have in common.
    if (cut := os.path.commonprefix(texts).rfind(_REPLY)) < 0:  # noqa: RUF071
        raise UserError(f"{record.place}: chosen and rejected may differ only in their last message.")
    turns = _SPEAKER.split(texts[0][:cut])[1:]
    prompt = [
        _message(_ROLES[who.lower()], text.strip()) for who, text in zip(turns[::2], turns[1::2], strict=True)
    ]
    return [[*prompt, _message("assistant", text[cut + len(_REPLY) :].strip())] for text in texts]


def instruction(record: Record, field: str) -> str:
    """Return a record's instruction, with the input that it is about if there is one."""
    names = [field, *(name for name in CONTEXTS if name != field and record.has(name))]
    return "\n\n".join(filter(None, (record.text(name).strip() for name in names)))


def _prompt(record: Record, field: str) -> Messages:
    is_instruction = field == "instruction" or any(record.has(name) for name in CONTEXTS if name != field)
    if is_instruction and not holds_messages(record.get(field)):
        return [_message("user", instruction(record, field))]
    return _side(record, field, "user")


def _side(record: Record, field: str, role: str) -> Messages:
    if holds_messages(record.fields.get(field)):
        return read_messages(record, record.get(field), field)
    return [_message(role, record.answer(field) if role == "assistant" else record.text(field))]


def holds_messages(value: Any) -> bool:
    """Say whether a value is a list of messages, or one written out in a cell. Other JSON is text."""
    if isinstance(value, str):
        return bool(re.match(r"\s*\[\s*\{", value) and _ROLE_IN_TEXT.search(value))
    return isinstance(value, list | tuple)


def _history(record: Record) -> Messages:
    """Read the earlier turns: messages, or Alpaca's pairs of a question and its answer."""
    if not record.has("history") or not (turns := _unpacked(record, record.get("history"), "history")):
        return []
    if not isinstance(turns, list | tuple) or not isinstance(turns[0], dict):
        if not isinstance(turns, list | tuple) or not all(
            isinstance(t, list | tuple) and len(t) == 2 for t in turns
        ):
            raise UserError(f'{record.place}: history must be a list like [["Hi", "Hello"]].')
        turns = [_message(*each) for turn in turns for each in zip(("user", "assistant"), turn, strict=True)]
    return read_messages(record, turns, "history")


def with_system(record: Record, messages: Messages) -> Messages:
    """Put the record's system prompt first, unless the messages begin with one of their own."""
    if (field := next(filter(record.has, SYSTEMS), None)) is None:
        return messages
    if messages[0]["role"] != "system":
        return [_message("system", record.text(field)), *messages]
    if record.fields[field] == messages[0]["content"]:
        record.used.add(field)
    return messages


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def read_messages(record: Record, value: Any, field: str) -> Messages:
    """Read messages with OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""
    value, messages = _unpacked(record, value, field), []
    if not isinstance(value, list | tuple) or not value or not all(isinstance(item, dict) for item in value):
        raise UserError(
            f'{record.place}: {field} must be a list like [{{"role": "user", "content": "Hi"}}]. If the '
            "model is to write another list, save its JSON text there."
        )
    for number, item in enumerate(value, 1):
        given = {name: entry for name, entry in item.items() if entry is not None}  # Parquet fills in nulls.
        if "content" in given and "value" in given:  # As a field of its own, it is reported as unused.
            record.fields[f"{field}.value"] = given["value"]
        role, content = (
            given.pop("role", None) or given.pop("from", None),
            given.pop("content", given.pop("value", None)),
        )
        if str(role).lower() not in _ROLES:
            raise UserError(
                f"{record.place}: message {number} has the role {role!r}, not system, user, "
                "assistant or tool."
            )
        if content is None and "tool_calls" not in given:
            raise UserError(f"{record.place}: message {number} has no content.")
        if isinstance(content, list) and all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if isinstance(content, list) and any(
            isinstance(p, dict) and "image" in str(p.get("type")) for p in content
        ):
            raise UserError(f"{record.place}: message {number} holds a picture. {ONLY_CHAT}")
        text = record.checked(content, f"the content of message {number}")
        messages.append({"role": _ROLES[str(role).lower()], "content": text, **given})
    return messages


def read_tools(record: Record) -> Any:
    return _unpacked(record, record.get("tools") or None, "tools") if record.has("tools") else None


def read_variables(record: Record) -> dict[str, Any]:
    """Read a record's own variables for the chat template, from TRL's field, as `variables` if it has any."""
    names = [name for name in record.fields if name.partition(".")[0] == _VARIABLES and record.has(name)]
    if not names:
        return {}
    record.used.update(names)
    given = next(x for name, x in (record.given or record.fields).items() if normalized(name) == _VARIABLES)
    if not isinstance(given := _unpacked(record, given, _VARIABLES), dict):
        raise UserError(f'{record.place}: {_VARIABLES} must be like {{"enable_thinking": true}}.')
    return {"variables": {name: x for name, x in given.items() if x is not None}}  # Parquet fills in nulls.


def _unpacked(record: Record, value: Any, field: str) -> Any:
    """Parse a table's cell that holds a list as JSON or, if pandas wrote it, as Python."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    raise UserError(
        f"{record.place}: {field} is text, and not a list or valid JSON. "
        'From pandas, save lists with to_json(path, orient="records", lines=True).'
    )
