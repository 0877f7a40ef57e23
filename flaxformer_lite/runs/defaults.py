"""Settings fitted to the data, for whatever the user left unsaid. docs/recipes.md lists the rules."""

import math

from flaxformer_lite.model.presets import preset
from flaxformer_lite.runs.dataset import Text
from flaxformer_lite.runs.recipe import Recipe, Settings, model_settings
from flaxformer_lite.text.batches import Rows
from flaxformer_lite.text.pairs import Pairs

# Up to so many bytes of training text: width, heads, layers, context, target tokens in a batch.
_SIZES = (
    (2e5, 128, 4, 3, 128, 1024),
    (5e5, 128, 4, 3, 128, 2048),
    (5e6, 128, 4, 4, 128, 2048),
    (1e8, 256, 4, 6, 256, 8192),
    (math.inf, 512, 8, 8, 512, 32768),
)

_ORIGINAL_SCHEDULE = {
    "optimizer.kind": "adamw",
    "optimizer.schedule": "inverse_sqrt",
    "optimizer.warmup_steps": 4000,
    "optimizer.learning_rate": (512 * 4000) ** -0.5,
    "optimizer.beta2": 0.98,
    "optimizer.epsilon": 1e-9,
    "optimizer.clip": 0.0,
    "optimizer.weight_decay": 0.0,
    "train.label_smoothing": 0.1,
    "train.batch_tokens": 25_000,
    "train.steps": 100_000,
}


def is_translator(given: Settings, text: Text) -> bool:
    """Pairs get an encoder, unless they are prompts and completions or the recipe says otherwise."""
    return isinstance(text, Pairs) and bool(given.get("model.encoder_layers", not text.prompts))


def fitted_defaults(given: Settings, *, size: int, translator: bool) -> Settings:
    """For a model trained from scratch on `size` bytes."""
    _, width, heads, layers, context, batch_tokens = next(row for row in _SIZES if size <= row[0])
    # About a piece for every 800 bytes: a piece that is rarely seen is never learnt.
    vocab_size = min(max(2 ** round(math.log2(max(size, 1) / 800)), 512), 64 * width)
    settings: Settings = {
        "tokenizer.vocab_size": max(260, given.get("model.vocab_size", vocab_size)),
        "model.vocab_size": vocab_size,
        "train.batch_tokens": batch_tokens,
        "optimizer.weight_decay": 0.1 if size <= 5e6 else 0.01,
    }
    if name := given.get("preset"):
        settings |= model_settings(preset(name)) | (_ORIGINAL_SCHEDULE if name == "original" else {})
    else:
        shape = dict(width=width, heads=heads, layers=layers, context=context, init="zero_output")
        shape |= dict(dropout=0.1 if size <= 1e8 else 0.0)
        if translator:
            layers = max(3, layers - 2) if "model.layers" not in given else given["model.layers"]
            shape |= dict(
                layers=layers, encoder_layers=layers, context=256, tie_output=True, scale_embeddings=True
            )
            shape |= dict(ff_width=2 * given.get("model.width", width), dropout=0.1)
            settings["train.label_smoothing"] = 0.1
        settings |= {f"model.{field}": value for field, value in shape.items()}
    if given.get("optimizer.kind") == "adamw" and name != "original":
        settings["optimizer.learning_rate"] = 0.4 / (settings | given)["model.width"]
    return settings


def fine_tuning_defaults(given: Settings, context: int) -> Settings:
    """Small steps, so that what the model knows is not trained away. Adapters start at zero and can run."""
    return {
        "optimizer.kind": "adamw",
        "optimizer.learning_rate": 2e-3 if given.get("lora.rank") else 1e-4,
        "train.batch_tokens": 1024,
        "train.sequence_length": min(given.get("model.context", context), 256),
    }


def fitted_length(recipe: Recipe, given: Settings, rows: Rows, valid: Rows, parameters: int) -> Settings:
    """How long to train, and what follows from that, once the text has been tokenized."""
    train = recipe.train
    batch_size = train.batch_size or max(
        1, min(round(train.batch_tokens / rows.length), max(rows.count // 4, 1))
    )
    per_epoch = rows.count / batch_size
    if train.steps or train.epochs:
        steps = train.steps or math.ceil((train.epochs or 0) * per_epoch)
    elif recipe.init:
        steps = min(max(math.ceil(3 * per_epoch), 20), 200)
    elif not (recipe.data.train or recipe.data.source):
        steps = math.ceil(4 * per_epoch)  # The demo stays under two minutes on two slow cores.
    elif recipe.model.encoder_layers:
        steps = max(math.ceil(min(max(1600, 6 * per_epoch), 16 * per_epoch)), 100)
    else:
        # Past 20 tokens for each parameter a larger model would do better, so one pass is then enough.
        epochs = min(8, max(1, 20 * parameters / rows.tokens))
        steps = max(math.ceil(epochs * per_epoch), 100)
    # Validating a batch costs a third of a step, so 8 steps for each keep validation to a twenty-fifth.
    apart = max(steps / 8, min(8 * valid.count / batch_size, steps / 2))
    settings = {
        "train.batch_size": batch_size,
        "train.steps": steps,
        "train.checkpoint_every": train.checkpoint_every or min(max(10 * math.ceil(apart / 10), 20), 1000),
    }
    needs_warmup = recipe.optimizer.kind == "adamw" or recipe.model.norm_position == "post"
    if needs_warmup and not recipe.optimizer.warmup_steps and "optimizer.warmup_steps" not in given:
        settings["optimizer.warmup_steps"] = min(steps // 10, 1000)
    return settings
