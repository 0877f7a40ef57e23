"""A trained model with its tokenizer: text in, text out."""

import dataclasses
import functools
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from flaxformer_lite.decoding.decoder import Decoder, bucket, pad_rows
from flaxformer_lite.decoding.generate import BURST, generate_tokens
from flaxformer_lite.decoding.sampling import Sampler, make_sampler
from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import Params
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.model.parts import Parts
from flaxformer_lite.runs.scoring import pair_log_probs, text_log_probs
from flaxformer_lite.runs.translation import translate_all
from flaxformer_lite.text.tokenizers import Tokenizer, checked_ids, stream_text

logger = logging.getLogger(__name__)

Prompt = str | Sequence[int]
"""Text, or token ids that are used as they stand."""

ROWS_AT_ONCE = 32


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """`params` and `config` are what `forward` takes; `tokenizer` has `encode` and `decode`."""

    params: Params
    config: ModelConfig
    tokenizer: Tokenizer
    parts: Parts = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        count = sum(array.size for array in jax.tree.leaves(self.params))
        return f"<Model: {count:,} parameters, {self.tokenizer.kind} tokenizer>"

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        chat: bool = False,
    ) -> list[str]:
        """Each prompt's continuation, without the prompt. Temperature 0 is greedy.

        With `chat`, a prompt is a user's message, put into the model's chat template.
        A model with an encoder takes the prompt as its source.
        """
        sampler = make_sampler(temperature, top_k, top_p, repetition_penalty)
        ids = [self._prompt_ids(prompt, chat) for prompt in _listed(prompts, "generate")]
        texts = []
        for first in range(0, len(ids), ROWS_AT_ONCE):
            starts, bursts = self._continue(
                ids[first : first + ROWS_AT_ONCE], first, sampler, max_tokens, seed, BURST
            )
            rows = list(bursts)
            texts += [
                "".join(stream_text(self.tokenizer, start, (new[i] for new in rows)))
                for i, start in enumerate(starts)
            ]
        return texts

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        chat: bool = False,
    ) -> Iterator[str]:
        """What `generate` gives for one prompt, in pieces as it is written."""
        sampler = make_sampler(temperature, top_k, top_p, repetition_penalty)
        starts, bursts = self._continue([self._prompt_ids(prompt, chat)], 0, sampler, max_tokens, seed, 4)
        return stream_text(self.tokenizer, starts[0], (new[0] for new in bursts))

    def translate(
        self,
        sentences: Sequence[str],
        *,
        beam: int = 4,
        length_penalty: float = 1.0,
        max_tokens: int | None = None,
    ) -> list[str]:
        """The best translation of each sentence that beam search finds. A blank one stays blank."""
        found = self.translate_n_best(
            sentences, n=1, beam=beam, length_penalty=length_penalty, max_tokens=max_tokens
        )
        return [best[0][0] for best in found]

    def translate_n_best(
        self,
        sentences: Sequence[str],
        *,
        n: int,
        beam: int = 4,
        length_penalty: float = 1.0,
        max_tokens: int | None = None,
    ) -> list[list[tuple[str, float]]]:
        """Up to `n` (translation, score) for each sentence, best first.

        The score is log-probability / length^length_penalty. Unless `max_tokens` is given, a translation
        may have twice the tokens of its source and 16 more.
        """
        if not self.config.encoder_layers:
            raise UserError("This model has no encoder, so it cannot translate. Use generate.")
        found, warnings = translate_all(
            self._decoder,
            self.tokenizer,
            _listed(sentences, "translate"),
            n,
            beam,
            length_penalty,
            max_tokens,
        )
        for warning in warnings:
            logger.warning(warning)
        return found

    def score(self, texts: Sequence[Prompt], *, sources: Sequence[str] | None = None) -> list[np.ndarray]:
        """The log-probability of each token of each text; the first follows the start token.

        A text longer than the context is scored in windows that do not overlap. A model with an encoder
        needs each text's source.
        """
        ids = [self._ids(text) for text in _listed(texts, "score")]
        if bool(self.config.encoder_layers) != (sources is not None):
            raise UserError("score takes sources= for a model with an encoder, and only then.")
        if sources is None:
            return [
                text_log_probs(self._decoder, np.array(row, np.int32), self.tokenizer.start_id) for row in ids
            ]
        if len(sources := _listed(sources, "score")) != len(ids):
            raise UserError(f"There are {len(ids)} texts and {len(sources)} sources.")
        encoded = map(self.tokenizer.source_ids, sources)
        return [
            pair_log_probs(self._decoder, *pair, self.tokenizer.start_id)
            for pair in zip(encoded, ids, strict=True)
        ]

    @functools.cached_property
    def _decoder(self) -> Decoder:
        masks = self.tokenizer.vocabulary_masks(self.config.vocab_size)
        params, (allowed, is_end) = jax.device_put((self.params, masks))
        # The compiler cannot spread a fused kernel over sharded weights.
        sharded = len(params["embedding"].devices()) > 1
        config = dataclasses.replace(self.config, kernel="plain") if sharded else self.config
        return Decoder(params, allowed, is_end, config, tuple(sorted(self.parts.items())))

    def _ids(self, text: Prompt) -> list[int]:
        return checked_ids(
            self.tokenizer.encode(text) if isinstance(text, str) else text, self.config.vocab_size
        )

    def _prompt_ids(self, prompt: Prompt, chat: bool) -> list[int]:
        if not isinstance(prompt, str):
            ids = self._ids(prompt)
        elif chat:
            ids = self.tokenizer.chat_ids(prompt)
        elif self.config.encoder_layers:
            ids = self.tokenizer.source_ids(prompt)
        else:
            ids = [*self.tokenizer.prefix, *self.tokenizer.encode(prompt)]
        return checked_ids(ids or [self.tokenizer.start_id], self.config.vocab_size)

    def _continue(
        self,
        ids: list[list[int]],
        first: int,
        sampler: Sampler,
        max_tokens: int,
        seed: int | None,
        burst: int,
    ) -> tuple[list[list[int]], Iterator[list[list[int]]]]:
        """What each row's decoder starts from, and the new tokens as they come."""
        if not 0 <= max_tokens < 2**31:
            raise UserError(f"max-tokens is {max_tokens}; it must be 0 or more, and below 2**31.")
        context, longest, source = self.config.context, max(map(len, ids)), None
        if longest > context:
            logger.warning(
                f"A prompt has {longest} tokens; the model sees only the last {context}, its context."
            )
        if self.config.encoder_layers:
            source = pad_rows([row[-context:] for row in ids], bucket(longest, context))
            ids, longest = [[self.tokenizer.start_id] for _ in ids], 1
        if longest <= context < longest + max_tokens - 1:
            logger.warning(
                f"Past its context of {context} tokens, the window slides: the model forgets the start."
            )
        seed = random.getrandbits(32) if seed is None else seed
        numbers = range(first, first + len(ids))
        bursts = generate_tokens(
            self._decoder,
            ids,
            sampler,
            max_tokens=max_tokens,
            seed=seed,
            row_numbers=numbers,
            source=source,
            burst=burst,
        )
        return [[token for token in row if token < self.tokenizer.size] for row in ids], bursts


def _listed(items: Any, method: str) -> list:
    if isinstance(items, str | bytes | Mapping):
        raise UserError(f'{method} takes a list, as in model.{method}(["some text"]).')
    return list(items)
