"""A conversation as sequences to learn from. Each reply follows exactly the prompt that talking gives it.

Where the next prompt only adds to the last one and its reply, the two replies share a sequence. Where the
template rewrites earlier turns, as by moving the system prompt, the next reply begins a sequence of its own.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from flaxformer_lite.decoding.decoder import common_length
from flaxformer_lite.errors import UserError
from flaxformer_lite.tokenizing import thoughts
from flaxformer_lite.tokenizing.chat import Message, Template

Counted = tuple[list[int], list[bool]]
"""Ids, and True at those that the loss counts."""

_ANCHOR = "\ufdd1"
"""Reserved, like the code point that breaks markers. It shows where a message ends in the template's text."""
_FEW = 4
"""Up to this many replies, every prompt is written in full."""


class Turn(NamedTuple):
    place: int
    """This is the reply's index among the messages."""
    prompt: str
    """What the prompt adds to the turns before it in the same sequence."""
    reply: str
    end: str
    """The marker that ends the reply."""


def counted_replies(messages: Sequence[Message], first: int = 0) -> list[int]:
    """List the places of the assistant's messages from `first` on, less those whose `weight` is 0."""
    for number, message in enumerate(messages, 1):
        if message.get("weight", 1) not in (0, 1):
            raise UserError(f"message {number} has the weight {message['weight']!r}. It must be 0 or 1.")
    places = range(max(first, 1), len(messages))
    if found := [i for i in places if messages[i]["role"] == "assistant" and messages[i].get("weight", 1)]:
        return found
    raise UserError("no reply has a weight of 1, so there is nothing in it to learn.")


def reply_sequences(
    template: Template, messages: Sequence[Message], *, tools: Any = None, first: int = 0, limit: int = 2**31
) -> list[Counted]:
    """Tokenize a conversation for training, with the replies from the message `first` on counted.

    If the last reply needs more than `limit` places, only its sequence is made, to show how long it is.
    """
    replies, talk = counted_replies(messages, first), Talk(template, *template.prepared(messages, tools))
    last = _encoded(template, [talk.turn(replies[-1])])
    if len(replies) == 1 or len(last[0][0]) - 1 > limit:
        return last
    sequences = []
    for turns in talk.chains(replies):
        found = _encoded(template, turns)
        if len(turns) > 1:
            alone = (
                last if turns[-1].place == replies[-1] else _encoded(template, [talk.turn(turns[-1].place)])
            )
            if found[-1][0] != alone[0][0]:  # This tokenizer reads a text otherwise in pieces than whole.
                found = [each for turn in turns for each in _encoded(template, [talk.turn(turn.place)])]
        sequences += found
    return sequences


class Talk:
    """The text of a conversation's prompts and replies. The messages and the tools are already prepared."""

    def __init__(self, template: Template, messages: Sequence[Message], tools: Any) -> None:
        self.template, self.messages, self.tools = template, list(messages), tools

    def turn(self, place: int) -> Turn:
        """Return a reply with its whole prompt."""
        prompt = self._prompt(self.messages[:place])
        return Turn(place, prompt, *self._reply(self.messages[: place + 1], prompt))

    def chains(self, replies: Sequence[int]) -> list[list[Turn]]:
        """Group the turns into sequences.

        To write every prompt in full takes quadratic time. So what each turn adds is found in an excerpt, and
        the sum is checked against the last prompt in full. Only if that fails is each one written in full.
        """
        if len(replies) > _FEW:
            try:
                chains = self._chains(replies, excerpts=True)
                if all(map(self._adds_up, chains)):
                    return chains
            except UserError:  # The template may refuse an excerpt, and still take the whole.
                pass
        return self._chains(replies, excerpts=False)

    def _chains(self, replies: Sequence[int], *, excerpts: bool) -> list[list[Turn]]:
        messages, chains = self.messages, [[self.turn(replies[0])]]
        asked = list(itertools.accumulate((i * (m["role"] == "user") for i, m in enumerate(messages)), max))
        opening = list(itertools.takewhile(lambda m: m["role"] in ("system", "developer"), messages))
        for place in replies[1:]:
            last = chains[-1][-1]
            before = [*opening, messages[asked[last.place]]] if excerpts else messages[: last.place]
            said = self._prompt(before) + last.reply + last.end
            shown = before + messages[last.place : place + 1]
            if (prompt := self._prompt(shown[:-1])).startswith(said):
                chains[-1].append(Turn(place, prompt[len(said) :], *self._reply(shown, prompt)))
            else:
                chains.append([self.turn(place)])
        return chains

    def _adds_up(self, turns: list[Turn]) -> bool:
        *earlier, last = turns
        prompt = "".join(turn.prompt + turn.reply + turn.end for turn in earlier) + last.prompt
        return not earlier or self.turn(last.place) == last._replace(prompt=prompt)

    def _prompt(self, messages: list[Message]) -> str:
        return self.template.write(messages, self.tools, reply=True)

    def _reply(self, messages: list[Message], prompt: str) -> tuple[str, str]:
        """Return the last message as the model must write it after `prompt`, and the marker that ends it."""
        *earlier, last = messages
        inline, answer = thoughts.split_thought(last["content"])
        if thoughts.is_closed_by(prompt):  # No reasoning can follow, so it counts as dropped.
            last = {name: x for name, x in last.items() if name not in thoughts.FIELDS}
            last["content"] = answer.lstrip() if answer != last["content"] else answer
        reply, end = self._rendered_reply([*earlier, last], prompt)
        if tag := thoughts.opened_by(prompt):
            reply = reply.lstrip().removeprefix(tag).lstrip() if reply.lstrip().startswith(tag) else reply
            if (closing := thoughts.TAGS[tag]) not in reply:
                # The template writes no reasoning in this reply, and the model must still close the block.
                thought = inline if closing in last["content"] else ""
                thought = next(filter(None, map(last.get, thoughts.FIELDS)), thought)
                reply = str(thought).lstrip() + closing + reply
        return reply, end

    def _rendered_reply(self, messages: list[Message], prompt: str) -> tuple[str, str]:
        if (whole := self.template.write(messages, self.tools)).startswith(prompt):
            return self._until_end(whole[len(prompt) :])
        # The template has rewritten something, so compare only what follows the message before the reply.
        *earlier, previous, last = messages
        earlier.append({**previous, "content": previous["content"] + _ANCHOR})
        texts = self._prompt(earlier), self.template.write([*earlier, last], self.tools)
        if not all(_ANCHOR in text for text in texts):
            raise UserError(
                f"The model's chat template rewrites earlier turns and does not write a {previous['role']} "
                "message, so the reply that follows one cannot be found."
            )
        prompt, whole = (text.rpartition(_ANCHOR)[2] for text in texts)
        if whole.startswith(prompt):
            return self._until_end(whole[len(prompt) :])
        asked, written = (re.findall(r"<[^<>]*>|\w+|.", text, re.DOTALL) for text in (prompt, whole))
        return self._until_end("".join(written[common_length(asked, written) :]))

    def _until_end(self, text: str) -> tuple[str, str]:
        ids = self.template.tokenizer.markers
        for found in self.template.markers.finditer(text):
            if ids[found[0]] in self.template.ends:
                return text[: found.start()], found[0]
        raise UserError(
            "The model's chat template puts no end token after a reply, so the model could not learn to stop."
        )


def _encoded(template: Template, turns: Sequence[Turn]) -> list[Counted]:
    """Encode turns as sequences.

    A tokenizer splits text at markers, so each turn is encoded with only the marker before it.
    """
    sequences: list[Counted] = []
    ids: list[int] = []
    counted: list[bool] = []
    end, learnt = "", 0
    for turn in turns:
        prompt, whole = (
            template.encode(end + turn.prompt + more)[bool(end) :] for more in ("", turn.reply + turn.end)
        )
        if is_prefix := whole[: len(prompt)] == prompt:
            learnt = len(ids) + len(whole)
        else:  # The reply's first characters merge with the prompt's last, as they cannot while talking.
            reply = _continuation(template, turn.reply + turn.end)
            sequences.append((ids + prompt + reply, [False] * (len(ids) + len(prompt)) + [True] * len(reply)))
        ids += whole
        counted += [is_prefix and place >= len(prompt) for place in range(len(whole))]
        end = turn.end
    if learnt:
        sequences.insert(len(sequences) if learnt == len(ids) else 0, (ids[:learnt], counted[:learnt]))
    return sequences


def _continuation(template: Template, text: str) -> list[int]:
    """Encode text that follows other text. Alone, some tokenizers would put a space before it."""
    for before in "\n0.a":
        lead, whole = template.encode(before), template.encode(before + text)
        if lead and whole[: len(lead)] == lead:
            return whole[len(lead) :]
    return template.encode(text)
