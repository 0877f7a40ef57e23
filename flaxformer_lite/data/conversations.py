"""Conversations, and preferences between two replies."""

import json
from typing import Any

from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.text import Examples
from flaxformer_lite.errors import UserError

Messages = list[dict[str, Any]]

_ROLES = {
    "system": "system", "developer": "developer", "user": "user", "human": "user", "assistant": "assistant",
    "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "tool": "tool", "ipython": "ipython",
}  # fmt: skip


class Conversations(Examples):
    """Each example has `messages` and `tools`."""

    unit = "conversation"

    def texts(self, example: dict[str, Any]) -> list[str]:
        return [message["content"] for message in example["messages"]]


class Preferences(Examples):
    """Each example has a `prompt`, and `chosen` and `rejected` replies. All three are lists of messages."""

    unit = "comparison"

    def texts(self, example: dict[str, Any]) -> list[str]:
        return [message["content"] for name in ("prompt", "chosen", "rejected") for message in example[name]]


def conversation(record: Record, field: str) -> dict[str, Any]:
    messages = read_messages(record, record.get(field), field)
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise UserError(
            f"{record.place} has no reply from the assistant, so there is nothing in it to learn."
        )
    if record.fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": record.text("system")})
    return {"messages": messages, "tools": _tools(record)}


def preference(record: Record) -> dict[str, Any]:
    def messages(field: str, role: str) -> Messages:
        if isinstance(value := record.get(field), str) and not value.lstrip().startswith('[{"'):
            return [{"role": role, "content": record.text(field)}]
        return read_messages(record, value, field)

    chosen, rejected = messages("chosen", "assistant"), messages("rejected", "assistant")
    # The replies often repeat the whole conversation before them.
    prompt = (
        chosen[:-1]
        if len(chosen) > 1
        else messages("question" if "question" in record.fields else "prompt", "user")
    )
    if len(chosen) > 1 and rejected[:-1] != prompt:
        raise UserError(f"{record.place}: chosen and rejected may differ only in their last message.")
    if {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
        raise UserError(f"{record.place}: chosen and rejected must each end with the assistant's reply.")
    if record.fields.get("system") and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": record.text("system")}, *prompt]
    return {"prompt": prompt, "chosen": chosen[-1:], "rejected": rejected[-1:], "tools": _tools(record)}


def read_messages(record: Record, value: Any, field: str) -> Messages:
    """OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""
    value, messages = _unpacked(record, value, field), []
    if not isinstance(value, list | tuple) or not value or not all(isinstance(item, dict) for item in value):
        raise UserError(f'{record.place}: {field} must be a list like [{{"role": "user", "content": "Hi"}}].')
    for number, item in enumerate(value, 1):
        given = {name: entry for name, entry in item.items() if entry is not None}  # Parquet fills in nulls.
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


def _tools(record: Record) -> Any:
    return _unpacked(record, record.fields.get("tools") or None, "tools")


def _unpacked(record: Record, value: Any, field: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{record.place}: {field} is text, and not a list or valid JSON.") from error
