"""A trained model with its tokenizer: text in, text out."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.decoding.decoder import Decoder, make_decoder
from flaxformer_lite.errors import UserError, check_whole
from flaxformer_lite.inference import encoding, tagging, transcription
from flaxformer_lite.inference.abilities import require
from flaxformer_lite.inference.chat import Chat, checked_messages, ending_at_turns
from flaxformer_lite.inference.generation import (
    Options,
    Sample,
    make_options,
    sample_all,
    stream_one,
    truncation,
)
from flaxformer_lite.inference.saving import save_model
from flaxformer_lite.inference.scoring import (
    conversation_log_probs,
    counted_log_probs,
    pair_log_probs,
    text_log_probs,
)
from flaxformer_lite.inference.stored import Provenance
from flaxformer_lite.inference.translation import Translator, with_prefix
from flaxformer_lite.inference.weights import Weights
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts, checked_parts
from flaxformer_lite.model.specs import count_parameters, model_specs
from flaxformer_lite.tokenizing.chat import Message, render
from flaxformer_lite.tokenizing.pictures import with_picture_side
from flaxformer_lite.tokenizing.tokenizer import Tokenizer, checked_ids, warn_of_loss

Prompt = str | Sequence[int]
"""Text, or token ids that are used as they stand."""
Conversation = Sequence[Message] | Mapping[str, Any]
"""Messages, or a dict of `messages` and their `images`, as TRL has them."""


class _ParamsField:
    """`Model.params`, kept as `Weights` so that its declared form is made only if it is read."""

    def __set__(self, model: "Model", params: Params | Weights) -> None:
        vars(model)["_weights"] = params if isinstance(params, Weights) else Weights(params, is_shared=True)

    def __get__(self, model: "Model | None", _: type) -> Params:
        if model is None:
            raise AttributeError("params")  # This tells dataclasses that the field has no default.
        return model._weights.declared()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A model with its tokenizer. It is frozen: `dataclasses.replace` makes a changed one.

    `params` and `config` are what `forward` takes. `task_params` are what the task that trained it learnt
    beside it, such as a head of its own.
    """

    params: _ParamsField = _ParamsField()
    config: ModelConfig  # type: ignore[misc]
    tokenizer: Tokenizer  # type: ignore[misc]
    parts: Parts = dataclasses.field(default_factory=dict)
    task_params: Params = dataclasses.field(default_factory=dict, kw_only=True)
    _weights: Weights = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", checked_parts(self.parts))
        object.__setattr__(self, "tokenizer", with_picture_side(self.tokenizer, self.config))

    def __repr__(self) -> str:
        count = count_parameters(model_specs(self.config, self.parts))
        return f"<Model: {count:,} parameters, {self.tokenizer.kind} tokenizer>"

    def save(self, out: str | os.PathLike) -> None:
        """Write a new folder that `load`, `init` and every command open."""
        save_model(
            self.params, self.config, self.tokenizer, self.parts, self.task_params, provenance_of(self), out
        )

    def generate(
        self,
        prompts: Sequence[Prompt | Conversation],
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        chat: bool = False,
        stop: str | Sequence[str] = (),
        replace: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Return each prompt's continuation, without the prompt, up to any of the texts in `stop`.

        Temperature 0 is greedy. With `chat`, a prompt is a user's message, put into the model's chat
        template. A prompt that is a list of messages gets the assistant's reply. A model with an encoder
        takes the prompt as its source. `replace` is `probe`'s, and applies to every token, the prompt's too.
        """
        require(self.config, "generate")
        options = make_options(
            max_tokens,
            seed,
            stop,
            temperature=temperature,
            repetition_penalty=repetition_penalty,
            **truncation(self.tokenizer, top_k, top_p),
        )
        prompts = _listed(prompts, "generate")
        ids = prompt_ids(self, prompts, chat=chat, max_tokens=options.max_tokens)
        are_replies = [chat or _is_conversation(prompt) for prompt in prompts]
        return continuations(self, ids, are_replies, options, replace=replace)

    def sample(
        self,
        prompts: Sequence[Prompt | Conversation],
        *,
        n: int = 1,
        max_tokens: int = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        chat: bool = False,
        stop: str | Sequence[str] = (),
        replace: Mapping[str, Any] | None = None,
    ) -> list[list[Sample]]:
        """`n` samples for each prompt, with their `text`, `ids` and `log_probs`, and whether they `finished`.

        The options are `generate`'s, but by default it draws from the model's own distribution.
        """
        require(self.config, "generate")
        rules = dict(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty)
        options, prompts = make_options(max_tokens, seed, stop, **rules), _listed(prompts, "sample")
        ids = prompt_ids(self, prompts, chat=chat, max_tokens=options.max_tokens)
        n = check_whole("n", n, 1, 2**20)
        are_replies = [chat or _is_conversation(prompt) for prompt in prompts]
        return continuations(self, ids, are_replies, options, n=n, replace=replace)

    def stream(
        self,
        prompt: Prompt | Conversation,
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        chat: bool = False,
        stop: str | Sequence[str] = (),
        replace: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """Yield what `generate` gives for one prompt, in pieces as it is written."""
        require(self.config, "generate")
        options = make_options(
            max_tokens,
            seed,
            stop,
            temperature=temperature,
            repetition_penalty=repetition_penalty,
            **truncation(self.tokenizer, top_k, top_p),
        )
        (ids,) = prompt_ids(self, [prompt], chat=chat, max_tokens=options.max_tokens)
        writer = _writer(self, chat or _is_conversation(prompt)).steered(replace)
        return stream_one(writer, self.tokenizer, ids, options)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        images: Sequence[Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        replace: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the assistant's reply to messages like `{"role": "user", "content": "Hi"}`.

        What is left as None comes from the model's `generation_config.json`. A conversation that continues
        the last one costs only its new tokens. When the context is full, the oldest turns are left out.
        `variables` are the chat template's own, such as `enable_thinking`. A content may be a list of parts,
        such as `{"type": "image", "path": "a.png"}`. `images` are for the parts that name no picture.
        """
        pieces = self._chat.reply(
            messages, tools=tools, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p,
            repetition_penalty=repetition_penalty, seed=seed, variables=variables, replace=replace,
            images=images,
        )  # fmt: skip
        return "".join(pieces)

    def translate(
        self,
        sentences: Sequence[str],
        *,
        beam: int | None = None,
        length_penalty: float | None = None,
        max_tokens: int | None = None,
        prefix: str = "",
        split_sentences: bool | None = None,
        exact: bool = False,
        truncate: bool = False,
    ) -> list[str]:
        """Return the best translation of each line that beam search finds. A blank one stays blank.

        `prefix` is put before each source, as T5 wants. A translator takes a line's sentences one by one,
        and a summarizer takes it whole; `split_sentences` overrules that. A line that still exceeds the
        context is refused, unless `truncate` is set. The search stops once as many hypotheses have ended as
        the beam holds; an `exact` one goes on while any can still win. By default `beam` and
        `length_penalty` are the model's own, as BART and Marian have them, or else 4 and 1.
        """
        found = self.translate_n_best(
            sentences, n=1, beam=beam, length_penalty=length_penalty, max_tokens=max_tokens, prefix=prefix,
            split_sentences=split_sentences, exact=exact, truncate=truncate,
        )  # fmt: skip
        return [best[0][0] for best in found]

    def translate_n_best(
        self,
        sentences: Sequence[str],
        *,
        n: int,
        beam: int | None = None,
        length_penalty: float | None = None,
        max_tokens: int | None = None,
        prefix: str = "",
        split_sentences: bool | None = None,
        exact: bool = False,
        truncate: bool = False,
    ) -> list[list[tuple[str, float]]]:
        """Return up to `n` (translation, score) for each line, best first.

        The score is log-probability / length^length_penalty, averaged over the sentences of a split line.
        """
        translator = Translator(
            self._decoder, self.tokenizer, n, beam, length_penalty, max_tokens, prefix, split_sentences,
            exact, truncate,
        )  # fmt: skip
        return translator(_listed(sentences, "translate"))

    def score(
        self,
        texts: Sequence[Prompt | Conversation],
        *,
        sources: Sequence[str] | None = None,
        replace: Mapping[str, Any] | None = None,
    ) -> list[np.ndarray]:
        """Return the log-probability of each token of each text; the first follows the start token.

        A text longer than the context is scored in windows that do not overlap. A model with an encoder
        needs each text's source, and a prefix language model takes its prompt as that.
        Of a conversation, the assistant's tokens are scored, as tuning counts them.
        """
        require(self.config, "score")
        tokenizer, texts, decoder = self.tokenizer, _listed(texts, "score"), self._decoder.steered(replace)
        if any(map(_is_conversation, texts)) and sources is None:
            require(self.config, "chat")
            return [
                conversation_log_probs(decoder, tokenizer, t, number)
                if _is_conversation(t)
                else self.score([t], replace=replace)[0]
                for number, t in enumerate(texts, 1)
            ]
        ids = [
            checked_ids(_text_ids(tokenizer, t) if isinstance(t, str) else t, self.config.vocab_size)
            for t in texts
        ]
        has_prefix = self.config.visibility == "prefix"
        if bool(self.config.encoder_layers) != (sources is not None) and not has_prefix:
            raise UserError(
                "score needs sources= for a model with an encoder, and takes them for a prefix model."
            )
        warn_of_loss(
            tokenizer, [*texts, *([] if sources is None else (sources := _listed(sources, "score")))]
        )
        if sources is None:
            return [text_log_probs(decoder, tokenizer, np.array(row, np.int32)) for row in ids]
        if len(sources) != len(ids):
            raise UserError(f"There are {len(ids)} texts and {len(sources)} sources.")
        if has_prefix:
            return [
                counted_log_probs(
                    decoder, [*prompt, *row], [0] * len(prompt) + [1] * len(row), f"Text {number}"
                )
                for number, (prompt, row) in enumerate(zip(prompt_ids(self, sources), ids, strict=True), 1)
            ]
        lead = tokenizer.target_ids("")[:-1]  # BART writes a start token of its own.
        pairs = zip(
            (_source_ids(tokenizer, text) for text in sources), ([*lead, *row] for row in ids), strict=True
        )
        return [pair_log_probs(decoder, *pair, tokenizer.start_id)[len(lead) :] for pair in pairs]

    def embed(self, inputs: Sequence[str | os.PathLike], *, prompt: str | None = None) -> np.ndarray:
        """Return a vector for each text or picture file, as an array of [inputs, width].

        `prompt` names one of the model's own prompts, such as "query" or "document".
        """
        require(self.config, "embed")
        return encoding.pooled(self._decoder, self.tokenizer, _listed(inputs, "embed"), prompt=prompt)

    def classify(self, inputs: Sequence[str | tuple[str, str] | os.PathLike]) -> list[dict[str, float]]:
        """Every label's probability, likeliest first, for each text, pair of texts or picture file.

        A model with one output, such as a reranker, gives it as it is: `{"score": 8.6}`.
        """
        require(self.config, "classify")
        return encoding.by_label(
            self.config,
            encoding.pooled(self._decoder, self.tokenizer, _listed(inputs, "classify"), labels=True),
        )

    def tag(self, texts: Sequence[str]) -> list[list[dict[str, Any]]]:
        """Return the entities in each text, however long: `text`, `label`, `start`, `end` and `score`."""
        require(self.config, "tag")
        return tagging.tag(self._decoder, self.tokenizer, _listed(texts, "tag"))

    def unmask(self, texts: Sequence[str], *, top_k: int = 5) -> list[list[dict[str, float]]]:
        """Return the likeliest tokens, with their probabilities, for each mask such as `[MASK]`."""
        require(self.config, "unmask")
        return encoding.unmask(self._decoder, self.tokenizer, _listed(texts, "unmask"), top_k)

    def transcribe(self, paths: Sequence[str | os.PathLike], *, language: str | None = None) -> list[str]:
        """Transcribe each sound file. `language` is a code such as "fr"; without it, the model finds it."""
        require(self.config, "transcribe")
        return transcription.transcribe(self._decoder, self.tokenizer, _listed(paths, "transcribe"), language)

    @property
    def _decoder(self) -> Decoder:
        self._weights.check_unchanged()
        return self._made_decoder

    @functools.cached_property
    def _made_decoder(self) -> Decoder:
        params = self._weights.for_decoding(self.config, self.parts)
        masks = self.tokenizer.vocabulary_masks(self.config.vocab_size)
        return make_decoder(params, self.config, self.parts, *masks)

    @property
    def _chat(self) -> Chat:
        self._weights.check_unchanged()
        return self._made_chat

    @functools.cached_property
    def _made_chat(self) -> Chat:
        return Chat(self._decoder, self.tokenizer)


def decoder_of(model: Model) -> Decoder:
    """Return the model as the decoding loops take it, for the rest of the package."""
    return model._decoder


def provenance_of(model: Model) -> Provenance:
    return model._weights.provenance


def with_labels(model: Model, labels: tuple[str, ...]) -> Model:
    """Give the outputs of a model's head other names. Its weights stay as they are held."""
    config = dataclasses.replace(model.config, labels=labels)
    return dataclasses.replace(model, params=model._weights, config=config)  # type: ignore[arg-type]


def chat_of(model: Model) -> Chat:
    return model._chat


def continuations(
    model: Model,
    rows: list[list[int]],
    are_replies: Sequence[bool],
    options: Options,
    first: int = 0,
    n: int | None = None,
    replace: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Write a text or `n` samples after each row. `first` is the first row's place in a longer list."""
    texts: dict[int, Any] = {}
    for is_reply in set(are_replies):
        chosen = [number for number, each in enumerate(are_replies) if each == is_reply]
        ids, places = [rows[number] for number in chosen], [first + number for number in chosen]
        groups = sample_all(
            _writer(model, is_reply).steered(replace), model.tokenizer, ids, options, places, n
        )
        texts.update(zip(chosen, groups if n else [group[0].text for group in groups], strict=True))
    return [texts[number] for number in range(len(rows))]


def _writer(model: Model, is_reply: bool) -> Decoder:
    return ending_at_turns(model._decoder, model.tokenizer) if is_reply else model._decoder


def _is_conversation(prompt: Any) -> bool:
    if isinstance(prompt, Mapping):
        return "messages" in prompt
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


def prompt_ids(
    model: Model, prompts: Sequence[Prompt | Conversation], *, chat: bool = False, max_tokens: int = 0
) -> list[list[int]]:
    """Return what the model reads for each prompt, special tokens included.

    A conversation that is too long loses its oldest turns, to leave room for a reply of `max_tokens`.
    """
    tokenizer = model.tokenizer

    def ids(number: int, prompt: Any) -> Iterable[int]:
        if isinstance(prompt, Mapping) and not _is_conversation(prompt):
            raise UserError("A conversation is one prompt, a list of messages: model.generate([messages]).")
        if _is_conversation(prompt):
            messages = checked_messages(Record("Prompt", number, "generate", {}), prompt)
            if messages[-1]["role"] == "assistant":
                raise UserError(
                    f"Prompt {number} ends with the assistant's turn. Leave that out for a reply."
                )
            return model._chat.prompt(messages, max_tokens)
        if not isinstance(prompt, str):
            return prompt
        if chat:
            return render(tokenizer, [{"role": "user", "content": prompt}], reply=True)
        if model.config.encoder_layers:
            return _source_ids(tokenizer, prompt)
        return [*tokenizer.prefix, *_text_ids(tokenizer, prompt)]

    rows = [
        checked_ids(ids(*each), model.config.vocab_size) or [tokenizer.start_id]
        for each in enumerate(prompts, 1)
    ]
    # A text can be continued from its end alone, but a source or a question makes sense only whole.
    longest, context = max(map(len, rows), default=0), model.config.context
    if longest > context and (chat or model.config.encoder_layers):
        raise UserError(
            f"A prompt has {longest:,} tokens, and the model's context holds {context:,}. Shorten it"
            + (", or read its beginning with translate --truncate." if model.config.encoder_layers else ".")
        )
    warn_of_loss(tokenizer, prompts)
    return rows


def _text_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode plain text. It may spell special tokens, but not the one that stands for a picture."""
    ids, place = (
        tokenizer.encode(text),
        tokenizer.origin.get("vision", {}).get("ids", {}).get("image_token_id"),
    )
    if place in ids:
        raise UserError(
            f"The text holds {tokenizer.piece(place)}, a picture's place. Give the picture as a part of a "
            "message, or with --image."
        )
    return ids


def _source_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode a source, after the prefix that the model was trained with."""
    prefix = tokenizer.generation.get("prefix", "")
    return tokenizer.source_ids(with_prefix("" if str(text).startswith(prefix) else prefix, text))


def _listed(items: Any, method: str) -> list:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise UserError(f'{method} takes a list, as in model.{method}(["some text"]).')
    return list(items)
