"""The model, the batch and the rates that suit a budget of FLOPs. docs/scaling-laws.md has the evidence."""

import logging
import math

from flaxformer_lite.tasks.facts import Settings

logger = logging.getLogger(__name__)

WIDTHS = (32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 1792)
TOKENS_PER_PARAMETER = 20


def sized_for(given: Settings, vocab_size: int, text_bytes: int) -> Settings:
    """Whatever is `given` stands, and the rest is fitted around it."""
    flops = given["train.flops"]

    def tokens_and_parameters(width: int) -> tuple[float, float]:
        shape = _shape(width) | given
        layers, table = shape["model.layers"] or _shape(width)["model.layers"], vocab_size * width
        blocks = 12 * layers * width**2
        return flops / (
            6 * (blocks + table) + 12 * layers * width * shape["model.context"]
        ), blocks + 2 * table

    def misfit(width: int) -> float:
        tokens, parameters = tokens_and_parameters(width)
        return abs(math.log(tokens / parameters / TOKENS_PER_PARAMETER))

    # Rotary positions need an even size for each head.
    unit = 1 if given.get("model.head_dim") else 2 * given.get("model.heads", 1)
    widths = [max(1, round(width / unit)) * unit for width in WIDTHS]
    width = given.get("model.width") or min(widths, key=misfit)
    tokens, parameters = tokens_and_parameters(width)
    if "model.width" not in given and width == widths[-1] and tokens > 2 * TOKENS_PER_PARAMETER * parameters:
        logger.warning("train.flops picks at most a billion parameters. For a larger model, set model.width.")
    # The second law is nanochat's. Alone, it would leave a small run only a few dozen steps.
    batch = 2 ** round(
        math.log2(max(256, min(2**11 * (tokens / 1e6) ** 0.7, 2**19 * (tokens / 2.5e9) ** 0.383)))
    )
    batch, passes = given.get("train.batch_tokens", batch), 3 * tokens / text_bytes
    settings = _shape(width) | {"train.batch_tokens": batch, "model.dropout": 0.1 if passes > 4 else 0.0}
    if given.get("optimizer.kind") == "adamw" or given.get("optimizer.function"):
        return settings
    rate = given.get("optimizer.learning_rate", 0.02)
    settings |= {"optimizer.learning_rate": rate, "optimizer.weight_decay": min(0.1, 250 * batch / tokens)}
    return settings | ({"optimizer.adam_learning_rate": rate * (256 / width) ** 0.5} if width > 256 else {})


def _shape(width: int) -> Settings:
    most = width // 64 if width >= 192 else max(2, width // 32)
    heads = next((heads for heads in range(most, 0, -1) if width % (2 * heads) == 0), 1)
    context = min(max(2 ** math.ceil(math.log2(width)), 128), 2048)
    shape = dict(width=width, heads=heads, layers=round(2 + width / 77), context=context)
    return {f"model.{field}": value for field, value in shape.items()}
