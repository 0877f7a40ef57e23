"""What a model can do, so that asking for anything else gets an answer that helps."""

from flaxformer_lite.errors import UserError
from flaxformer_lite.model.config import ModelConfig

NO_NEXT_TOKEN = {
    "bidirectional": "sees both ways, so it does not predict the next token. Call fl.forward, or evaluate it "
    "with the task that trained it",
    "custom": "was trained with masks of a task's own. Pass them to fl.forward or fl.decode as visible=, or "
    'say what they were, as in fl.load(run, overrides={"model.visibility": "prefix"})',
}


def abilities(config: ModelConfig) -> tuple[str, list[str]]:
    """Return what the model is, and the methods of `Model` that it has a use for."""
    if config.mel_bins:
        return "turns speech into text", ["transcribe"]
    if config.layers and not config.predicts_next_token:
        return NO_NEXT_TOKEN[config.visibility], []
    if config.layers and config.encoder_layers:
        return "has an encoder and a decoder", ["translate", "generate", "score"]
    if config.layers:
        return "is a language model, with no encoder", ["generate", "chat", "score"]
    heads = ["tag" if config.tags_tokens else "classify"] * bool(config.labels) + [
        "unmask"
    ] * config.masked_head
    what = f"is an encoder of {'pictures' if config.patch_size else 'text'}"
    return what + ("" if config.labels else ", with no labels until it is trained on some"), [*heads, "embed"]


def require(config: ModelConfig, ability: str) -> None:
    what, able = abilities(config)
    if not able:
        raise UserError(f"This model cannot {ability}: it {what}.")
    if ability not in able:
        both = [name for name in able if name != "score"]  # The others are commands as well as methods.
        raise UserError(f"This model cannot {ability}: it {what}. Use {' or '.join(both)}.")
