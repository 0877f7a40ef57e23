"""Keys that were given, and that the rest of the recipe leaves without effect."""

import dataclasses
import logging
from collections.abc import Iterator

from flaxformer_lite.data.settings import Data
from flaxformer_lite.errors import UserError
from flaxformer_lite.layers.parameters import flatten, role_of
from flaxformer_lite.model.config import ModelConfig
from flaxformer_lite.recipes.schema import KEY_TYPES, make_recipe
from flaxformer_lite.recipes.spec import RunSpec
from flaxformer_lite.tasks import SETTING_TYPES
from flaxformer_lite.tasks.combined import all_settings
from flaxformer_lite.tasks.facts import Settings
from flaxformer_lite.tasks.settings import LOSS_KEYS, loss_keys_of
from flaxformer_lite.training.optimizers import follows_schedule

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Idle:
    section: str
    names: str
    """Spaces separate the names. A name may also be a prefix of several keys."""
    causes: str
    """The keys that make them idle."""
    reason: str
    is_harmless: bool = False
    """Whether the run is still the one that was meant."""

    def holds(self, key: str) -> bool:
        starts = (f"{self.section}.{name}" for name in self.names.split())
        return any(key.startswith(start) if start.endswith("_") else key == start for start in starts)


def check_keys_take_effect(spec: RunSpec) -> None:
    """Refuse them. It is only a warning where the key has a use elsewhere, or cannot be taken back."""
    request, given = spec.request, spec.request.settings
    stored = make_recipe(spec.stored.settings).settings() if spec.stored else {}
    # A stored recipe, given again, spells out every default.
    is_whole = all(key in given for key in KEY_TYPES if key.startswith("optimizer."))
    told = set()
    for idle in _rules(spec):
        for key in [key for key in given if idle.holds(key) and key not in told and not is_whole]:
            if given[key] in (None, []):
                continue
            is_overruled = key not in request.overriding and request.overriding & set(idle.causes.split())
            message = f"{key} has no effect {idle.reason}."
            if not (idle.is_harmless or is_overruled or request.is_trial or stored.get(key) == given[key]):
                raise UserError(f"{message} Leave it out, or change that.")
            logger.warning(message)
            told.add(key)


def check_model_keys(given: Settings, config: ModelConfig) -> None:
    for idle in _of_model(config):
        for key in filter(idle.holds, given):
            raise UserError(f"{key} has no effect {idle.reason}.")


def _rules(spec: RunSpec) -> Iterator[_Idle]:
    yield from _of_training(spec)
    yield from _of_optimizer(spec)
    if not (spec.request.parts or spec.request.task):  # The user's code may read any field.
        yield from _of_model(spec.recipe.model)


def _of_training(spec: RunSpec) -> Iterator[_Idle]:
    recipe, given = spec.recipe, spec.request.settings
    if not recipe.lora.rank:
        yield _Idle("lora", "alpha targets", "lora.rank", "without lora.rank, so every weight would train")
    with_teacher = " with a teacher" if recipe.teacher else ""
    unheeded = {*LOSS_KEYS, *SETTING_TYPES} - {*loss_keys_of(spec.task), *all_settings(spec.task)}
    yield _Idle("train", " ".join(unheeded), "task", f"on the task {recipe.task}{with_teacher}")
    if recipe.train.loss:
        yield _Idle("train", "label_smoothing", "train.loss", "beside a loss of your own")
    if not (recipe.model.layers or recipe.model.masked_head):
        yield _Idle("train", "loss_chunk", "task", "where no tokens are predicted", True)
    if len(recipe.model.labels) == 1:
        yield _Idle("train", "label_smoothing", "model.labels", "on scores")
    if recipe.model.patch_size and not recipe.model.layers:
        yield _Idle("train", "sequence_length", "task", "on pictures", True)
    if given.get("train.steps"):
        yield _Idle("train", "epochs", "train.steps", "beside train.steps, which wins", True)
    if wins := next((key for key in ("train.steps", "train.epochs") if given.get(key)), None):
        yield _Idle("train", "flops", wins, f"on the run's length beside {wins}, which wins", True)
    if given.get("train.batch_size"):
        yield _Idle("train", "batch_tokens", "train.batch_size", "beside train.batch_size, which wins", True)
    if recipe.data.function:
        reading = " ".join(Data.model_fields.keys() - {"function", "valid_function"})
        yield _Idle("data", reading, "data.function", "on a function's batches")
        yield _Idle("train", "batch_tokens", "data.function", "on a function's batches", True)
    if not (recipe.model.encoder_layers and recipe.model.layers) or recipe.model.mel_bins:
        yield _Idle("data", "prefix", "task", "without an encoder of text and a decoder")
    if not recipe.tokenizer.is_learnt or recipe.teacher:
        yield _Idle("tokenizer", "vocab_size", "", "where no tokenizer is learnt", True)
    if not recipe.parallel.coordinator:
        yield _Idle("parallel", "processes process_id", "", "without parallel.coordinator")


def _of_optimizer(spec: RunSpec) -> Iterator[_Idle]:
    config, own = spec.recipe.optimizer, spec.request.functions.get("optimizer.function")
    adam, muon = "beta1 beta2 epsilon", "adam_learning_rate momentum"
    roles = {role_of(param) for param in flatten(spec.workload.trained).values()}
    if own is not None:
        reason = "beside an optimizer of your own"
        yield _Idle("optimizer", f"kind weight_decay {adam} {muon}", "optimizer.function", reason)
        if not follows_schedule(own):
            rate = "learning_rate schedule warmup_steps decay_fraction final_fraction"
            yield _Idle("optimizer", rate, "", f"{reason}, unless that is a function of the learning rate")
    elif config.kind == "adamw":
        yield _Idle("optimizer", muon, "optimizer.kind init", "where optimizer.kind is adamw")
    elif roles == {"matrix"}:
        yield _Idle("optimizer", f"{adam} adam_learning_rate", "lora.rank", "where Muon trains everything")
    elif "matrix" not in roles:
        yield _Idle("optimizer", "momentum", "train.only", "where no matrix trains")
    if roles == {"vector"}:
        yield _Idle("optimizer", "weight_decay", "train.only", "on norms and biases, which never decay")
    if config.schedule != "linear":
        yield _Idle(
            "optimizer", "decay_fraction", "optimizer.schedule", "unless optimizer.schedule is linear"
        )
    if config.schedule == "inverse_sqrt" or (config.schedule == "linear" and not config.decay_fraction):
        causes = "optimizer.schedule optimizer.decay_fraction"
        yield _Idle("optimizer", "final_fraction", causes, "on a schedule that does not fall to an end")


def _of_model(config: ModelConfig) -> Iterator[_Idle]:
    mixers = {config.mixer_of(layer) for layer in range(config.layers)}
    rotary, both = "rotary_ window_rotary_base unrotated_every", config.layers and config.encoder_layers
    attention = f"kv_heads qk_ value_norm qkv_bias attention_ window full_ shared_ kernel relative_ {rotary}"
    tower = " ".join(
        f"vision_{x}" for x in ("kind", "width", "heads", "ff_", "patch", "grid", "merge", "frames")
    )
    needs = (
        (attention, "attention" in mixers or config.encoder_layers, "mixers", "attention in model.mixers"),
        ("delta_", "delta" in mixers, "mixers", "delta in model.mixers"),
        ("convolution_size", mixers - {"attention"}, "mixers", "convolution or delta in model.mixers"),
        ("qk_norm_epsilon", config.qk_norm or config.value_norm, "qk_norm", "model.qk_norm"),
        ("experts_per_token balance_weight", config.experts, "experts", "model.experts"),
        (rotary, config.positions == "rotary", "positions", "model.positions=rotary"),
        ("rotary_scaling_kind", config.rotary_scaling, "rotary_scaling", "model.rotary_scaling"),
        ("window_rotary_base", config.window, "window", "model.window"),
        ("position_offset", config.positions == "learned", "positions", "model.positions=learned"),
        ("relative_", config.positions == "relative", "positions", "model.positions=relative"),
        ("share_embeddings", both, "encoder_layers", "an encoder and a decoder"),
        ("source_context patch_size mel_bins", config.encoder_layers, "encoder_layers", "an encoder"),
        (f"{tower} rotary_sections picture_side", config.vision_layers, "vision_layers", "a vision tower"),
        ("tie_output scale_output output_bias", config.layers or config.masked_head, "layers", "a decoder"),
        ("pooling unit_embeddings", not config.layers, "layers", "an encoder alone"),
        ("head", config.labels or config.masked_head, "labels", "labels"),
    )
    for names, is_met, cause, what in needs:
        if not is_met:
            yield _Idle("model", names, f"model.{cause} preset", f"without {what}")
