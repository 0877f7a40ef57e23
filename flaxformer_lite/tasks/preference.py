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
from flaxformer_lite.inference.model import Model, decoder_of
from flaxformer_lite.inference.scoring import batch_log_probs, batches_for_scoring
from flaxformer_lite.tasks.chat import Chat
from flaxformer_lite.tasks.facts import Architecture, Facts, RowShape, Scoring, Settings
from flaxformer_lite.tasks.scoring import rows_to_score
from flaxformer_lite.tasks.task import START
from flaxformer_lite.tasks.templated import variables_of
from flaxformer_lite.tokenizing.chat import Template
from flaxformer_lite.tokenizing.replies import reply_sequences
from flaxformer_lite.training.loss import Batch
from flaxformer_lite.training.network import Network

_SIDES, _COLUMNS = ("chosen", "rejected"), ("tokens", "targets", "weights", "segments")


@dataclasses.dataclass(frozen=True)
class Preference(Chat):
    dpo_beta: Annotated[float, Field(gt=0)] = 0.1

    name, reads, layout = "preference", (kinds.PREFERENCES,), "padded"  # type: ignore[assignment]
    predicts_tokens, evaluation_keys = False, ("variables", "allow_dropped")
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

    def evaluate(self, model: Model, dataset: Dataset, shape: RowShape, options: Scoring) -> dict[str, Any]:
        """Count how often the chosen reply is the likelier one, since there is no reference model here."""
        rows, wins = rows_to_score(self, dataset, shape), 0.0
        for batch in batches_for_scoring(rows):
            chosen, rejected = (
                batch_log_probs(decoder_of(model), _side(batch, side)).sum(axis=1) for side in _SIDES
            )
            wins += float(((chosen > rejected) * batch["weights"][:, 0]).sum())
        return {"accuracy": wins / rows.count, "comparisons": rows.count, "left_out": rows.left_out}


def _side(batch: Batch, side: str) -> Batch:
    return {name: batch[f"{side}_{name}"] for name in _COLUMNS}
