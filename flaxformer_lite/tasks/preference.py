"""Direct preference optimization (Rafailov et al. 2023): learning which of two replies is better."""

import dataclasses
from typing import Annotated, Any

import jax
from jaxtyping import Array, Float
from pydantic import Field

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Blank, Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.examples import Columns, next_tokens
from flaxformer_lite.decoding.decoder import bucket, equal_batches, pad_rows
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.scoring import TOKENS_AT_ONCE, batch_log_probs
from flaxformer_lite.tasks.chat import Chat
from flaxformer_lite.tasks.facts import Architecture, Examples, Facts, Prediction, RowShape, Scoring, Settings
from flaxformer_lite.tasks.scoring import rows_to_score
from flaxformer_lite.tasks.task import START
from flaxformer_lite.tasks.templated import variables_of
from flaxformer_lite.tokenizing.chat import Template, with_template
from flaxformer_lite.tokenizing.replies import reply_sequences
from flaxformer_lite.training.loss import Batch
from flaxformer_lite.training.network import Network

_SIDES, _COLUMNS = ("chosen", "rejected"), ("tokens", "targets", "weights", "segments")


@dataclasses.dataclass(frozen=True)
class Preference(Chat):
    dpo_beta: Annotated[float, Field(gt=0)] = 0.1

    name, reads, layout = "preference", (kinds.PREFERENCES,), "padded"  # type: ignore[assignment]
    predicts_tokens, evaluation_keys = False, ("variables", "allow_dropped")
    evaluation_options = ("window",)
    passes = sequences = 2

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        return kind is kinds.PREFERENCES

    def suggest(self, facts: Facts) -> Settings:
        # Dropout would make the model differ from its reference before it has learnt anything.
        rate = 2e-4 if facts.has_lora else 1e-5
        quiet = {"model.dropout": 0.0, "model.attention_dropout": 0.0, "optimizer.learning_rate": rate}
        return super().suggest(facts) | (quiet if facts.start else {})

    def _conversations(self, example: Any) -> list[dict[str, Any]]:
        prompt, tools = example["prompt"], example["tools"]
        return [dict(messages=prompt + example[side], tools=tools, first=len(prompt)) for side in _SIDES]

    def _sequences(self, example: Any, template: Template, limit: int) -> Columns:
        columns: dict[str, Any] = {}
        for side, talk in zip(_SIDES, self._conversations(example), strict=True):
            (sequence,) = reply_sequences(template.given(variables_of(example)), **talk, limit=limit)
            columns |= next_tokens(*sequence, prefix=f"{side}_")
        return columns

    def blank_rows(self, shape: RowShape) -> Rows:
        sizes = {f"{side}_{name}": shape.length for side in _SIDES for name in _COLUMNS}
        return Blank(shape.length, sizes | {"weights": 1})

    def frozen(self) -> dict[str, str]:
        return {"reference": START}

    def loss(self, model: Network, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """-log σ(β · (r(chosen) - r(rejected))), where r = log π(reply) - log π_reference(reply)."""

        def log_prob(network: Network, side: Batch) -> Float[Array, " rows"]:
            return (network.log_probs(side, draw=0) * side["weights"]).sum(axis=1)

        sides = [_side(batch, side) for side in _SIDES]
        chosen, rejected = (
            log_prob(model, side) - log_prob(model.frozen("reference"), side) for side in sides
        )
        tokens = sum(side["weights"].sum(axis=1) for side in sides) * batch["weights"][:, 0]
        loss = -jax.nn.log_sigmoid(self.dpo_beta * (chosen - rejected))
        return loss, {"accuracy": chosen > rejected, "tokens": tokens}

    def predict(self, model: Model, examples: Examples) -> list[Prediction | None]:
        """Pick the likelier reply, since there is no reference model here."""
        template, limit = (
            self.template(with_template(model.tokenizer)),
            examples.options.window or model.config.context,
        )
        columns = [self._sequences(example, template, limit) for example in examples]
        longest = [max(len(each[f"{side}_tokens"]) for side in _SIDES) for each in columns]
        fitting, log_probs = [n for n, length in enumerate(longest) if length <= limit], dict[Any, float]()
        length = bucket(max((longest[n] for n in fitting), default=1), limit)
        for batch in equal_batches(
            [(n, side) for n in fitting for side in _SIDES], TOKENS_AT_ONCE // length, None
        ):
            arrays = {
                name: pad_rows([columns[x[0]][f"{x[1]}_{name}"] if x else [] for x in batch], length)[0]
                for name in _COLUMNS[:3]
            }
            log_probs |= dict(zip(batch, batch_log_probs(decoder_of(model), arrays).sum(axis=1), strict=True))

        def prediction(number: int, example: Any) -> Prediction:
            margin = float(log_probs[number, "chosen"] - log_probs[number, "rejected"])
            output, scores = (
                example["chosen" if margin > 0 else "rejected"],
                dict(accuracy=float(margin > 0), margin=margin),
            )
            return Prediction(example["prompt"], example["chosen"], output, scores)

        return [prediction(n, each) if longest[n] <= limit else None for n, each in enumerate(examples)]

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        rows = rows_to_score(self, dataset, shape)
        return {"comparisons": rows.count, "left_out": rows.left_out}


def _side(batch: Batch, side: str) -> Batch:
    return {name: batch[f"{side}_{name}"] for name in _COLUMNS}
