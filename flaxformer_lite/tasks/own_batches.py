"""Training on whatever the user's function gives for each step."""

import dataclasses

from flaxformer_lite.data import kinds
from flaxformer_lite.data.batches import Rows
from flaxformer_lite.data.dataset import Dataset
from flaxformer_lite.data.generated import Batches, Generated
from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.facts import Architecture, Epoch, Facts, RowShape, Settings
from flaxformer_lite.tasks.settings import NO_SETTING
from flaxformer_lite.tasks.task import Task, check_has_decoder


@dataclasses.dataclass(frozen=True)
class OwnBatches(Task):
    has_own_fields: bool = dataclasses.field(default=False, metadata=NO_SETTING)
    """Whether a task of the user's reads the batches, so that they may hold any other arrays too."""

    name, reads = "own batches", (kinds.BATCHES,)
    next_command = "generate {} --prompt TEXT"

    def accepts(self, kind: kinds.Kind | None, model: Architecture) -> bool:
        return kind is kinds.BATCHES

    def rows(self, dataset: Dataset, shape: RowShape) -> Rows:
        assert isinstance(dataset, Batches)
        rows = Generated(dataset.function, shape.config.vocab_size, dataset.first_step, self.has_own_fields)
        if rows.length > shape.length:
            raise UserError(
                f"The batch function's rows have {rows.length} tokens, more than {shape.setting} "
                f"({shape.length})."
            )
        return rows

    def check_model(self, config: ModelConfig, dataset: Dataset) -> None:
        if config.mel_bins or not self.has_own_fields:
            check_has_decoder(config)

    def suggest(self, facts: Facts) -> Settings:
        given = facts.given
        if facts.start:
            return {}
        has_tokenizer = given.get("tokenizer.path") or given.get("tokenizer.kind") == "bytes"
        if not (has_tokenizer or "model.vocab_size" in given):
            raise UserError(
                "With a batch function, set model.vocab_size, or tokenizer.path or tokenizer.kind=bytes."
            )
        quiet = {"model.dropout": 0.0} if facts.is_free else {}
        return quiet | ({} if has_tokenizer else {"tokenizer.kind": "ids"})

    def default_steps(self, epoch: Epoch) -> int:
        return 200 if epoch.is_tuning else 1000
