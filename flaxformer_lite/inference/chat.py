"""Replying to a conversation."""

import dataclasses
import logging
from collections.abc import Generator, Sequence
from typing import Any

import jax

from flaxformer_lite.data.conversations import read_messages
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.decoding.decoder import Decoder
from flaxformer_lite.decoding.generate import PrefixCache
from flaxformer_lite.errors import UserError
from flaxformer_lite.inference.abilities import require
from flaxformer_lite.inference.generation import Options, make_options, stream_one
from flaxformer_lite.tokenizing.chat import Message, render, turn_ends
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, warn_of_loss

logger = logging.getLogger(__name__)


class Chat:
    """Keeps the cache of the last conversation, so that the next turn costs only its new tokens."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer) -> None:
        require(decoder.config, "chat")
        render(tokenizer, [{"role": "user", "content": "a"}], reply=True)  # Without a template, say so now.
        ends = sorted(token for token in turn_ends(tokenizer) if token < decoder.config.vocab_size)
        allowed, is_end = (
            jax.numpy.asarray(mask).at[jax.numpy.array(ends, int)].set(True)
            for mask in (decoder.allowed, decoder.is_end)
        )
        self.decoder, self.tokenizer = decoder.replace(allowed=allowed, is_end=is_end), tokenizer
        self._idle = [PrefixCache()]

    def options(self, **asked: Any) -> Options:
        """Those that are None are taken from the model's `generation_config.json`."""
        given = {name: value for name, value in asked.items() if value is not None}
        advice = self.tokenizer.generation
        theirs = dict(
            max_tokens=advice.get("max_new_tokens", 512),
            temperature=advice.get("temperature", 1.0) if advice.get("do_sample") else 0.0,
            top_k=advice.get("top_k") or None,
            top_p=advice.get("top_p", 1.0),
            repetition_penalty=advice.get("repetition_penalty", 1.0),
        )
        return make_options(**dict(seed=None, stop=()) | theirs | given)

    def reply(self, messages: Sequence[Message], *, tools: Any = None, **asked: Any) -> Generator[str]:
        options = self.options(**asked)
        if isinstance(messages, str):
            raise UserError('messages must be a list like [{"role": "user", "content": "Hi"}].')
        checked = read_messages(Record("Argument", 1, "chat", {}), messages, "messages")
        warn_of_loss(self.tokenizer, [checked[-1]["content"]])
        context = self.decoder.config.context
        ids = self._fitting(checked, tools, context - min(options.max_tokens, context // 4))
        options = dataclasses.replace(options, max_tokens=min(options.max_tokens, context - len(ids) + 1))
        prefix = self._idle.pop() if self._idle else PrefixCache()  # Another thread may be using it.
        try:
            yield from stream_one(self.decoder, self.tokenizer, ids, options, prefix)
        finally:
            self._idle = [prefix]

    def _fitting(self, messages: list[dict[str, Any]], tools: Any, room: int) -> list[int]:
        """Leave out the oldest turns, whole, until the rest fit. The system prompt stays."""
        lead = next(
            (i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), len(messages)
        )
        starts = [lead, *(i for i, m in enumerate(messages) if m["role"] == "user" and i > lead)]
        for dropped, start in enumerate(starts):  # noqa: B007
            ids = render(self.tokenizer, messages[:lead] + messages[start:], tools=tools, reply=True)
            if len(ids) <= room:
                break
        if len(ids) > (context := self.decoder.config.context):
            raise UserError(
                f"The last turn, with any system prompt, has {len(ids):,} tokens; the context "
                f"holds {context:,}."
            )
        if dropped:
            logger.warning(f"The context is full, so the model no longer sees the first {dropped} turn(s).")
        return ids
