"""Conversations, and preferences between two replies."""

import ast
import contextlib
import json
import os
import re
from typing import Any, Self

from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.text import Examples
from flaxformer_lite.errors import UserError
from flaxformer_lite.storage.cache import Notices

logger = Notices(__name__)

Messages = list[dict[str, Any]]

_ROLES = {
    "system": "system", "developer": "developer", "user": "user", "human": "user", "assistant": "assistant",
    "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "tool": "tool", "ipython": "ipython",
}  # fmt: skip
SYSTEMS, CONTEXTS = ("system", "system_prompt"), ("input", "context")
_ROLE_IN_TEXT = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_REPLY = "\n\nAssistant:"


class Conversations(Examples):
    """Each example has `messages` and `tools`."""

    unit = "conversation"

    def texts(self, example: dict[str, Any]) -> list[str]:
        return [message["content"] for message in example["messages"]]

    def usable(self) -> Self:
        def report() -> None:
            if empty := [number for number, example in enumerate(self, 1) if not _teaches(example)]:
                logger.warning(
                    f"{self.name}: left out {len(empty):,} whose replies are all empty or have weight 0 "
                    f"(the first is conversation {empty[0]})."
                )

        self.remember("empty", report)
        return self.where("filled", lambda _, example: _teaches(example))


def _teaches(example: dict[str, Any]) -> bool:
    replies = (m for m in example["messages"][1:] if m["role"] == "assistant" and m.get("weight", 1))
    return any(reply["content"].strip() or reply.keys() - {"role", "content", "weight"} for reply in replies)


class Preferences(Examples):
    """Each example has a `prompt`, and `chosen` and `rejected` replies. All three are lists of messages."""

    unit = "comparison"

    def texts(self, example: dict[str, Any]) -> list[str]:
        return [message["content"] for name in ("prompt", "chosen", "rejected") for message in example[name]]


def conversation(record: Record, field: str) -> dict[str, Any]:
    return _conversation(record, read_messages(record, record.get(field), field))


def exchange(record: Record, asked: str, replied: str) -> dict[str, Any]:
    """A prompt and its reply, each as text or as messages. Replies within the prompt are not learnt."""
    prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in _prompt(record, asked)]
    return _conversation(record, [*_history(record), *prompt, *_side(record, replied, "assistant")])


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
    return {"messages": with_system(record, messages), "tools": read_tools(record)}


def preference(record: Record) -> dict[str, Any]:
    sides = _transcripts(record) or [_side(record, name, "assistant") for name in ("chosen", "rejected")]
    chosen, rejected = (_with_prompt(record, side) for side in sides)
    if chosen[:-1] != rejected[:-1]:
        raise UserError(f"{record.place}: chosen and rejected may differ only in their last message.")
    if {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
        raise UserError(f"{record.place}: chosen and rejected must each end with the assistant's reply.")
    prompt = with_system(record, [*_history(record), *chosen[:-1]])
    return {"prompt": prompt, "chosen": chosen[-1:], "rejected": rejected[-1:], "tools": read_tools(record)}


def _with_prompt(record: Record, side: Messages) -> Messages:
    """The whole conversation. A reply either follows the prompt's field or repeats it."""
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
    """Anthropic's form: each side is one text, in which `Human:` and `Assistant:` begin the turns."""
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
    if holds_messages(value := record.get(field)):
        return read_messages(record, value, field)
    return [_message(role, record.text(field))]


def holds_messages(value: Any) -> bool:
    """A list does, and so does a list written out in a cell. Other JSON is a text like any other."""
    if isinstance(value, str):
        return bool(re.match(r"\s*\[\s*\{", value) and _ROLE_IN_TEXT.search(value))
    return isinstance(value, list | tuple)


def _history(record: Record) -> Messages:
    """Earlier turns: messages, or Alpaca's pairs of a question and its answer."""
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
    """A system message that is there already stays. A field that says something else is left unused."""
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
    """OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""
    value, messages = _unpacked(record, value, field), []
    if not isinstance(value, list | tuple) or not value or not all(isinstance(item, dict) for item in value):
        raise UserError(f'{record.place}: {field} must be a list like [{{"role": "user", "content": "Hi"}}].')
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
        text = record.checked(content, f"the content of message {number}")
        messages.append({"role": _ROLES[str(role).lower()], "content": text, **given})
    return messages


def read_tools(record: Record) -> Any:
    return _unpacked(record, record.get("tools") or None, "tools") if record.has("tools") else None


def _unpacked(record: Record, value: Any, field: str) -> Any:
    """A table's cell holds a list as JSON or, if pandas wrote it, as Python."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    raise UserError(
        f"{record.place}: {field} is text, and not a list or valid JSON. "
        'From pandas, save lists with to_json(path, orient="records", lines=True).'
    )
