"""Log-probabilities of given tokens."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from flaxformer_lite.data.batches import Rows, Windows
from flaxformer_lite.data.readers.record import Record
from flaxformer_lite.data.tokens import Store
from flaxformer_lite.decoding.decoder import Decoder, bucket, pad_rows
from flaxformer_lite.decoding.pictures import Seen, pictures_in
from flaxformer_lite.errors import UserError
from flaxformer_lite.hardware.layout import tracing_on
from flaxformer_lite.inference.chat import checked_messages
from flaxformer_lite.tokenizing.chat import Template
from flaxformer_lite.tokenizing.dropped import dropped_in_training
from flaxformer_lite.tokenizing.replies import reply_sequences
from flaxformer_lite.tokenizing.tokenizer import Tokenizer
from flaxformer_lite.training.loss import Batch
from flaxformer_lite.training.network import Network

TOKENS_AT_ONCE = 2048


def on_network(function: Callable[[Network, Batch], Any]) -> Callable[[Decoder, Batch], Any]:
    """Compile a function of a `Network` and a batch, for a model that is not training."""

    def run(decoder: Decoder, batch: Batch) -> Any:
        network = Network(decoder.params, decoder.config, dict(decoder.parts), steering=decoder.steering)
        with tracing_on(decoder.mesh):
            return function(network, batch)

    return jax.jit(run)


_log_probs = on_network(lambda network, batch: network.log_probs(batch) * batch["weights"])


def batch_log_probs(decoder: Decoder, batch: Batch) -> Float[np.ndarray, "rows time"]:
    """Return each target's log-probability, times its weight."""
    return np.asarray(decoder.finite(_log_probs, batch))


def batches_for_scoring(rows: Rows) -> Iterator[Batch]:
    size = bucket(rows.count, max(1, TOKENS_AT_ONCE // rows.length), least=1)
    return rows.all_batches(size, np.arange(size))


def row_log_probs(decoder: Decoder, rows: Rows) -> Iterator[Float[np.ndarray, " targets"]]:
    """Every target's log-probability, once and in order, a batch at a time."""
    return (batch_log_probs(decoder, batch)[batch["weights"] > 0] for batch in batches_for_scoring(rows))


def text_log_probs(decoder: Decoder, tokenizer: Tokenizer, tokens: Store) -> Float[np.ndarray, " tokens"]:
    length = bucket(len(tokens), decoder.config.context)
    windows = Windows(tokens, length, tokenizer.start_id, always_start=tokenizer.starts_every_window)
    return np.concatenate([np.zeros(0, np.float32), *row_log_probs(decoder, windows)])


def conversation_log_probs(
    decoder: Decoder, tokenizer: Tokenizer, conversation: Any, number: int
) -> Float[np.ndarray, " tokens"]:
    """Score each reply and its end token, after the prompt that `chat` would give it."""
    record = Record("Conversation", number, "score", {})
    messages = checked_messages(record, conversation)
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise UserError(
            f"{record.place} has no reply from the assistant, so there is nothing in it to score."
        )
    if (
        decoder.config.visibility == "prefix"
        and sum(message["role"] == "assistant" for message in messages) > 1
    ):
        raise UserError(f"{record.place} has several replies, and a prefix language model is scored on one.")
    if (dropped := dropped_in_training(template := Template(tokenizer), messages)).essential:
        raise UserError(f"{record.place} cannot be scored whole. {dropped.refusal}")
    sequences, seen = reply_sequences(template, messages), Seen()
    return np.concatenate([counted_log_probs(decoder, *each, record.place, seen) for each in sequences])


def counted_log_probs(
    decoder: Decoder, ids: Sequence[int], counted: Sequence[int], place: str, seen: Seen | None = None
) -> Float[np.ndarray, " tokens"]:
    """Score the tokens of one row that are `counted`."""
    if len(ids) - 1 > (context := decoder.config.context):
        raise UserError(f"{place} has {len(ids):,} tokens, more than the context of {context:,}.")
    rows, _ = pad_rows([ids[:-1], ids[1:], counted[1:]], bucket(len(ids) - 1, context))
    batch = dict(tokens=rows[:1], targets=rows[1:2], weights=rows[2:] > 0)
    pictures = pictures_in(decoder, [ids[:-1]], rows.shape[1], {} if seen is None else seen) or {}
    batch |= {f"picture_{name}": x for name, x in pictures.items()}
    return batch_log_probs(decoder, batch)[batch["weights"]]


def pair_log_probs(
    decoder: Decoder, source: Sequence[int], target: Sequence[int], start_id: int
) -> Float[np.ndarray, " tokens"]:
    context, longest = decoder.config.context, max(len(source), len(target))
    if longest > context:
        raise UserError(f"A text or its source has {longest} tokens, more than the context of {context}.")
    ids, real = pad_rows([source, [start_id, *target[:-1]], target], bucket(longest, context))
    segments = real.astype(np.int32)
    batch = dict(source=ids[:1], source_segments=segments[:1], tokens=ids[1:2], segments=segments[1:2])
    return batch_log_probs(decoder, batch | dict(targets=ids[2:], weights=real[2:]))[0, : len(target)]
