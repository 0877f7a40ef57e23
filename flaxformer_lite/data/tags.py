"""Tags such as `B-PER`, and the entities that a sequence of them marks."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_SAME_PREFIX = {"L": "E", "U": "S", "M": "I"}
"""BILOU and BMES are BIOES in other letters."""


class Entity(NamedTuple):
    label: str
    start: int
    stop: int


@functools.lru_cache(2**12)
def split_tag(tag: str) -> tuple[str, str]:
    """Return a tag's prefix, which is one of BIES or empty, and its type."""
    if found := re.fullmatch(r"([BIESLUM]|[bi](?=-))[-_](.+)", tag):
        return _SAME_PREFIX.get(found[1], found[1].upper()), found[2]
    if found := re.fullmatch(r"(?:(.+)[-_])?([BI])", tag):
        return found[2], found[1] or "ENTITY"
    return "", tag


def marks_entities(tags: Collection[str]) -> bool:
    """Say whether a set of tags marks entities, and not each word's class, such as its part of speech."""
    return OUTSIDE in tags or all(split_tag(tag)[0] for tag in tags)


def entities(tags: Sequence[str], *, joins_plain: bool = False) -> list[Entity]:
    """Find the entities as conlleval and seqeval do, so that `I-` may begin one.

    A tag without a prefix marks one word or, with `joins_plain`, a run of them.
    """
    found, is_open = list[Entity](), False
    for place, tag in enumerate(tags):
        prefix, label = split_tag(tag)
        prefix = prefix or ("I" if joins_plain else "S")
        if is_open and prefix in "IE" and found[-1].label == label:
            found[-1] = found[-1]._replace(stop=place + 1)
        elif tag != OUTSIDE:
            found.append(Entity(label, place, place + 1))
        is_open = tag != OUTSIDE and prefix in "BI"
    return found


def in_iob2(tags: Sequence[str], *, joins_plain: bool = False) -> tuple[str, ...]:
    """Begin each entity with `B-`, and continue it with `I-`. Only `joins_plain` changes a plain tag."""
    new = list(tags)
    for label, start, stop in entities(tags, joins_plain=joins_plain):
        if joins_plain or split_tag(tags[start])[0]:
            new[start:stop] = [f"B-{label}", *[f"I-{label}"] * (stop - start - 1)]
    return tuple(new)


def renamed(tag: str, names: Mapping[str, str]) -> str:
    """Rename a whole tag, or else its type. An empty name is no entity."""
    prefix, label = ("", tag) if tag in names else split_tag(tag)
    if label not in names:
        return tag
    new = names[label] or OUTSIDE
    return f"{prefix}-{new}" if prefix and new != OUTSIDE else new
