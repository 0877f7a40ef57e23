"""The reasoning that a model writes before its answer, and the tags around it."""

import re

TAGS = {"<think>": "</think>", "<|channel>": "<channel|>", "[THINK]": "[/THINK]"}
"""The closing tag for each opening one."""
FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The keys under which a message may hold its reasoning."""

_OPEN, _CLOSE = ("|".join(map(re.escape, tags)) for tags in (TAGS, TAGS.values()))


def split_thought(text: str) -> tuple[str, str]:
    """Split a reply into its reasoning and its answer. The prompt may have held the opening tag."""
    *thoughts, answer = re.split(_CLOSE, text)
    answer, *unfinished = re.split(_OPEN, answer)
    return re.sub(rf"({_OPEN})((?<=<\|channel>)thought\n)?", "", "".join(thoughts + unfinished)), answer


def opened_by(prompt: str) -> str:
    """Return the opening tag with which a prompt ends, if it does."""
    end = prompt.rstrip().removesuffix("thought")
    return next(filter(end.endswith, TAGS), "")


def is_closed_by(prompt: str) -> bool:
    """Say whether a prompt ends with a closing tag, which is how templates switch reasoning off."""
    return prompt.rstrip().endswith(tuple(TAGS.values()))
