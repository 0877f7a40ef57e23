"""Every key that is given takes effect, or is refused."""

import functools
import hashlib
import re

import hypothesis
import hypothesis.strategies as st
import jax
import optax
import pytest

import flaxformer_lite as fl
from flaxformer_lite.errors import UserError
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.schema import FUNCTION_KEYS, KEY_TYPES
from flaxformer_lite.runs.plan import plan_training
from flaxformer_lite.storage.directory import RunDirectory
from tests.helpers import TINY, number_pairs, story

OTHER = dict(
    model=dict(
        vocab_size=400, width=48, heads=4, layers=3, context=48, encoder_layers=3, mixers=["convolution"],
        visibility="prefix",
        convolution_size=3, delta_heads=4, delta_key_heads=1, delta_key_dim=4, delta_value_dim=4, kv_heads=1,
        head_dim=4, qk_norm=False, qk_norm_epsilon=0.1, qkv_bias=True, attention_scale=3.0, window=3,
        full_every=2, ff_width=8, activation="silu", gated=True, experts=3, experts_per_token=1,
        balance_weight=0.5, norm="layer", norm_position="both", norm_epsilon=0.1, embedding_norm=True,
        parallel_residual=True, positions="sinusoidal", rotary_base=50.0, rotary_scaling=[4, 1, 4, 16],
        rotary_scaling_kind="linear", rotary_fraction=0.5, window_rotary_base=50.0, position_offset=2,
        token_types=2, relative_buckets=8, relative_max_distance=40, bias=True, tie_output=True,
        share_embeddings=False, scale_embeddings=True, scale_output=True, init="gpt2", dropout=0.3,
        attention_dropout=0.3, source_context=40, output_bias=True, masked_head=True, labels=["0", "1", "2"],
        head="tanh", pooling="max", unit_embeddings=True, dtype="bfloat16", kernel="blockwise", remat=True,
        scan=True, patch_size=2, mel_bins=4, value_norm=True, attention_gate=True, full_first=True,
        full_head_dim=4, shared_kv_layers=1, shared_ff_width=8, first_norm=False, rotary_proportion=0.5,
        unrotated_every=2, logit_cap=3.0, layer_embedding_width=4,
    ),
    train=dict(
        steps=7, epochs=2.0, seed=1, batch_size=4, batch_tokens=64, sequence_length=16, microbatches=2,
        label_smoothing=0.3, consistency=0.5, loss_chunk=4, dpo_beta=0.7, only=["*norm"],
        temperature=0.5, max_tokens=3, chat=True, group_size=2, kl=0.3, reward_weights=[2.0],
        teacher_weight=0.9, teacher_dtype="int8", mask_rate=0.4, span_length=1.0,
        variables="enable_thinking=true",
    ),
    optimizer=dict(
        kind="adamw", learning_rate=0.3, adam_learning_rate=0.2, momentum=0.5, beta1=0.5, beta2=0.5,
        epsilon=0.1, weight_decay=0.7, clip=0.3, schedule="cosine", warmup_steps=3, decay_fraction=0.2,
        final_fraction=0.5,
    ),
    lora=dict(rank=3, alpha=3.0, dtype="int8", targets=["query"]),
    tokenizer=dict(kind="bytes", vocab_size=270, add=["The cat"]),
    parallel=dict(strategy="pmap", tensor=2, processes=2, process_id=1),
)  # fmt: skip
OTHER = {f"{section}.{name}": value for section, values in OTHER.items() for name, value in values.items()}
# These name files and code, or act around the step. Tests of their own show their effect, or the data's.
ELSEWHERE = ("data.", "init", "teacher", "preset", "tokenizer.path", "train.flops", "train.keep_every")
ELSEWHERE += ("train.log_every", "train.checkpoint_every", "train.tensorboard", "train.wandb")
ELSEWHERE += ("train.language",)
ELSEWHERE += ("train.allow_dropped", "model.vision_", "model.rotary_sections", "model.picture_side")
ELSEWHERE += ("train.profile", "parallel.cpu_devices", "parallel.distributed", "parallel.coordinator")

SHAPE = TINY | {"model.layers": 2, "model.tie_output": False, "model.scale_embeddings": False}
TUNING = {key: value for key, value in TINY.items() if key.startswith(("train.", "parallel."))}
TEXT = [{"text": story(lines=60)}]
PAIRS = [{"source": source, "target": target} for source, target in number_pairs(count=60)]
LABELS = [{"sentence": source, "label": len(source) % 2} for source, _ in number_pairs(count=60)]
CHOICES = [{"prompt": str(i), "chosen": "y", "rejected": "n"} for i in range(40)]
SETUPS = {
    "language": (SHAPE, dict(data=TEXT), {}),
    "adamw": (SHAPE | {"optimizer.kind": "adamw", "optimizer.schedule": "inverse_sqrt"}, dict(data=TEXT), {}),
    "own optimizer": (SHAPE, dict(data=TEXT), {"optimizer.function": optax.sgd(0.1)}),
    "own with a rate": (SHAPE, dict(data=TEXT), {"optimizer.function": optax.sgd}),
    "translator": (SHAPE | {"model.positions": "relative"}, dict(data=PAIRS), {}),
    "classifier": (TINY | {"model.layers": 0, "model.positions": "learned"}, dict(data=LABELS), {}),
    "lora": (TUNING | {"lora.rank": 2, "optimizer.kind": "muon"}, dict(data=TEXT), {}),
    "preference": (TUNING | {"model.context": 64}, dict(data=CHOICES), {}),
}


def test_every_key_has_a_value_to_try():
    assert not [
        key for key in KEY_TYPES if key not in OTHER and not key.startswith(ELSEWHERE + FUNCTION_KEYS)
    ]


@functools.cache
def effect(setup, key, run):
    """All that decides what is learnt: the first weights, the data, and the step with its constants."""
    settings, files, functions = SETUPS[setup]
    init = run if setup in ("lora", "preference") else None
    settings = settings | ({key: OTHER[key]} if key else {})
    request = make_request(settings, files=files, functions=functions, init=init)
    plan = plan_training(request, RunDirectory(run.parent / "never-made"))
    batch = jax.tree.map(lambda x: x.tobytes(), plan.batch(0, 0))
    step = re.sub(r"0x[0-9a-f]{8,}", "", plan.lower().as_text())
    made = plan.spec.workload.specs, plan.spec.recipe.model.context
    return hashlib.sha256(repr((made, plan.steps, batch, step)).encode()).hexdigest()


def check(setup, key, run, caplog):
    before = effect(setup, None, run)
    caplog.clear()
    try:
        after = effect.__wrapped__(setup, key, run)
    except UserError:
        return
    assert after != before or key in caplog.text or SETUPS[setup][0].get(key) == OTHER[key]


@pytest.mark.slow
@hypothesis.settings(max_examples=20, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(setup=st.sampled_from(list(SETUPS)), key=st.sampled_from(list(OTHER)))
def test_a_key_changes_the_run_or_is_named(setup, key, run, caplog):
    check(setup, key, run, caplog)


@pytest.mark.parametrize(
    ("given", "arguments", "reason"),
    [
        ({"lora.targets": "query"}, {}, "without lora.rank"),
        ({"lora.alpha": 16}, {}, "without lora.rank"),
        (
            {"optimizer.learning_rate": 0.01},
            {"optimizer": optax.adam(0.1)},
            "beside an optimizer of your own",
        ),
        ({"optimizer.weight_decay": 0.1}, {"optimizer": optax.adam}, "beside an optimizer of your own"),
        ({"train.dpo_beta": 0.2}, {}, "on the task language modelling"),
        ({"model.experts_per_token": 1}, {}, "without model.experts"),
    ],
)
def test_an_idle_key_is_refused_with_its_cause(given, arguments, reason):
    with pytest.raises(UserError, match=f"{next(iter(given))} has no effect {reason}"):
        fl.train(data=TEXT, overrides=TINY | given, dry_run=True, **arguments)


def test_a_recipes_key_that_an_override_idles_is_only_named(caplog):
    recipe = TINY | {"optimizer.momentum": 0.8}
    fl.train(recipe, data=TEXT, overrides={"optimizer.kind": "adamw"}, dry_run=True, progress=False)
    assert "optimizer.momentum has no effect" in caplog.text


def test_a_stored_recipe_can_be_given_again(run, tmp_path):
    recipe = RunDirectory(run).read_config().recipe
    assert fl.train(recipe, out=tmp_path / "again", dry_run=True, progress=False)["steps"] == 60
