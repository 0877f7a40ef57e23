"""Replying to a conversation."""

import bisect
import dataclasses
import functools
import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import jax

from flaxformer_lite.data.conversations import read_messages
from flaxformer_lite.data.pictures import with_pictures
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.decoding.decoder import Decoder
from flaxformer_lite.decoding.generate import PrefixCache
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.abilities import require
from flaxformer_lite.inference.generation import Options, make_options, stream_one, truncation
from flaxformer_lite.model.vision import shown_in
from flaxformer_lite.tokenizing.chat import Message, Template, check_variables, render, turn_ends
from flaxformer_lite.tokenizing.dropped import dropped_from_prompt
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, warn_of_loss

logger = logging.getLogger(__name__)


class Chat:
    """Keeps the cache of the last conversation, so that the next turn costs only its new tokens."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer) -> None:
        require(decoder.config, "chat")
        render(tokenizer, [{"role": "user", "content": "a"}], reply=True)  # Without a template, say so now.
        self.decoder, self.tokenizer = ending_at_turns(decoder, tokenizer), tokenizer
        self._idle, self._said = [PrefixCache()], set[str]()

    def options(self, **asked: Any) -> Options:
        """Make the sampling options. Any that is None comes from the model's `generation_config.json`."""
        given = {name: value for name, value in asked.items() if value is not None}
        advice = self.tokenizer.generation
        samples = advice.get("do_sample") or given.keys() & {"top_k", "top_p"}
        theirs = dict(
            max_tokens=advice.get("max_new_tokens", 512),
            temperature=advice.get("temperature", 1.0) if samples else 0.0,
            repetition_penalty=advice.get("repetition_penalty", 1.0),
        )
        given |= truncation(self.tokenizer, asked.get("top_k"), asked.get("top_p"))
        return make_options(**dict(seed=None, stop=()) | theirs | given)

    def reply(
        self,
        messages: Sequence[Message],
        *,
        images: Any = None,
        tools: Any = None,
        variables: Mapping[str, Any] | None = None,
        replace: Mapping[str, Any] | None = None,
        say_cut: Callable[[str], None] = logger.warning,
        **asked: Any,
    ) -> Generator[str]:
        options, context = self.options(**asked), self.decoder.config.context
        checked = checked_messages(
            Record("Argument", 1, "chat", {}), {"messages": messages, "images": images}
        )
        ids = self.prompt(checked, options.max_tokens, tools=tools, variables=variables)
        if (room := context - len(ids) + 1) < options.max_tokens:
            options = dataclasses.replace(options, max_tokens=room)
            why = f"the context of {context:,} is full"
        else:
            why = "that is the limit. Raise it with the option max_tokens (--max-tokens)"
        on_cut = functools.partial(say_cut, f"The reply was cut after {options.max_tokens:,} tokens: {why}.")
        if replace:  # The kept cache holds the turns as they were computed without it.
            yield from stream_one(self.decoder.steered(replace), self.tokenizer, ids, options, None, on_cut)
            return
        prefix = self._idle.pop() if self._idle else PrefixCache()  # Another thread may be using it.
        try:
            yield from stream_one(self.decoder, self.tokenizer, ids, options, prefix, on_cut)
        finally:
            self._idle = [prefix]

    def prompt(
        self,
        messages: Sequence[Message],
        max_tokens: int,
        *,
        tools: Any = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Tokenize the prompt for a reply. The oldest turns are left out, whole, until the rest fit."""
        if variables is not None:
            check_variables(self.tokenizer, variables)
        warn_of_loss(self.tokenizer, [messages[-1]["content"]])
        template, context = Template(self.tokenizer, variables=variables), self.decoder.config.context
        messages, tools = template.prepared(messages, tools)
        lead = next(
            (i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), len(messages)
        )
        starts = [lead, *(i for i, m in enumerate(messages) if m["role"] == "user" and i > lead)]

        def newest(turns: int) -> list[Message]:
            return [*messages[:lead], *messages[starts[-turns] :]]

        @functools.cache
        def ids(turns: int) -> list[int]:
            return template.encode(template.write(newest(turns), tools, reply=True))

        room = context - min(max_tokens, context // 4)
        turns = _most(len(starts), lambda turns: len(ids(turns)) <= room)
        if len(ids(turns)) > context:
            mend = " Pictures take fewer with a smaller model.picture_side." if shown_in(ids(turns)) else ""
            raise UserError(
                f"The last turn, with any system prompt, has {len(ids(turns)):,} tokens; the context "
                f"holds {context:,}.{mend}"
            )
        if dropped := len(starts) - turns:
            logger.warning(f"The context is full, so the model no longer sees the first {dropped} turn(s).")
        lacking = dropped_from_prompt(template, newest(turns), tools)
        if lacking.essential:
            raise UserError(f"{lacking.refusal} Leave that out, or put it into the user's message.")
        for phrase in set(lacking.phrases) - self._said:
            self._said.add(phrase)
            logger.warning(f"In this conversation, {phrase}.")
        return ids(turns)


def checked_messages(record: Record, conversation: Any) -> list[dict[str, Any]]:
    """Read a list of messages, or a dict of `messages` and TRL's `images`. A path may lead anywhere."""
    given = conversation if isinstance(conversation, Mapping) else {"messages": conversation}
    if others := given.keys() - {"messages", "images"}:
        raise UserError(f"{record.place} has {min(map(repr, others))}; only messages and images are read.")
    if isinstance(given["messages"], str):
        raise UserError('messages must be a list like [{"role": "user", "content": "Hi"}].')
    return read_messages(record, with_pictures(given["messages"], given.get("images")), "messages")


def ending_at_turns(decoder: Decoder, tokenizer: Tokenizer) -> Decoder:
    """Make a decoder stop at every token that may end a turn."""
    ends = sorted(token for token in turn_ends(tokenizer) if token < decoder.config.vocab_size)
    allowed, is_end = (
        jax.numpy.asarray(mask).at[jax.numpy.array(ends, int)].set(True)
        for mask in (decoder.allowed, decoder.is_end)
    )
    return decoder.replace(allowed=allowed, is_end=is_end)


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """Find the largest count up to `limit` that fits, or else 1. Doubling tries few that are large."""
    tried = min(16, limit)
    while fits(tried):
        if tried == limit:
            return limit
        tried = min(2 * tried, limit)
    return max(1, bisect.bisect_left(range(1, tried), True, key=lambda count: not fits(count)))
