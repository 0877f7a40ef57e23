"""What the tasks for an encoder alone share."""

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.tasks.facts import Facts, Settings, of_model


def new_encoder(facts: Facts) -> Settings:
    """Suggest ModernBERT's shape, without its windows, so that a new model exports."""
    given = facts.given
    has_norm = given.get("model.norm_position") == "post" or given.get("model.embedding_norm") is False
    shape = dict(
        layers=0, encoder_layers=facts.layers, norm="layer", embedding_norm=True, first_norm=has_norm,
        activation="gelu", gated=True, ff_width=2 * given.get("model.width", facts.width), qk_norm=False,
        head="normed",
    )  # fmt: skip
    return of_model(**shape) if facts.is_free else {}


def encoder_tuning(facts: Facts) -> Settings:
    if (config := facts.start) is None:
        return {}
    # Wider models want smaller steps: this is BERT's usual 5e-5 at its width of 768.
    rate = 1e-3 if facts.has_lora else 5e-5 * 768 / max(config.width, 192)
    return {
        "optimizer.learning_rate": rate,
        "model.dropout": config.dropout or (0.0 if config.patch_size else 0.1),
    }


def check_reads_text(task: str, config: ModelConfig) -> None:
    if config.layers:
        raise UserError(
            f"The task {task} is for an encoder alone, and this model has {config.layers} decoder layers "
            "(model.layers). Size it with model.encoder_layers, or start from an encoder."
        )
    if config.patch_size or config.mel_bins:
        raise UserError(f"The task {task} is for an encoder of text, and this one reads none.")
