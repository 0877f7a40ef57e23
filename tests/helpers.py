import contextlib
import functools
import hashlib
import http.server
import io
import json
import logging
import random
import re
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import sentencepiece

import flaxformer_lite as fl
from flaxformer_lite.data.files import TextFile
from flaxformer_lite.data.locations import Listed, Location
from flaxformer_lite.data.settings import PATH_ARGUMENTS, Data
from flaxformer_lite.data.survey.context import Wanted
from flaxformer_lite.data.survey.planning import survey_whole
from flaxformer_lite.decoding.generate import Draw, Shapes, write_draws
from flaxformer_lite.decoding.sampling import Sampler
from flaxformer_lite.hardware.target import Target, targeting
from flaxformer_lite.layers.parameters import flatten, unflatten
from flaxformer_lite.model.specs import model_specs
from flaxformer_lite.recipes.request import make_request
from flaxformer_lite.recipes.resolving import resolve
from flaxformer_lite.runs.plan import plan_draft
from flaxformer_lite.tokenizing.plain import ByteTokenizer
from flaxformer_lite.tokenizing.sentencepiece import SentencePieceTokenizer

ROOT = Path(__file__).parent.parent

TINY = {
    "model.width": 32,
    "model.heads": 2,
    "model.layers": 1,
    "model.context": 32,
    "model.dropout": 0.1,
    "tokenizer.vocab_size": 300,
    "train.batch_size": 8,
    "train.steps": 60,
    "train.log_every": 5,
    "train.checkpoint_every": 20,
    "parallel.strategy": "single",
}
TINY_TRANSLATOR = TINY | {
    "model.dropout": 0.0,
    "tokenizer.vocab_size": 400,
    "train.steps": 400,
    "train.checkpoint_every": 400,
    "train.batch_size": 16,
}

_SIZE = dict(vocab_size=320, width=16, heads=4, layers=2, context=32, qk_norm=False)
_GPT2 = dict(positions="learned", norm="layer", activation="gelu_tanh", tie_output=True)
_LLAMA = dict(activation="silu", gated=True, kv_heads=2, head_dim=8)
_T5 = dict(
    encoder_layers=1, positions="relative", attention_scale=1.0, relative_buckets=8, relative_max_distance=20
)
FAMILY_SHAPES = {
    "gpt2": fl.ModelConfig(**_SIZE, **_GPT2, bias=True),
    "nanogpt": fl.ModelConfig(**_SIZE, **_GPT2),
    "llama": fl.ModelConfig(**_SIZE, **_LLAMA, rotary_base=99.0, rotary_scaling=(8.0, 1.0, 4.0, 16)),
    "mistral": fl.ModelConfig(**_SIZE, **_LLAMA, window=3, tie_output=True),
    "t5": fl.ModelConfig(**_SIZE, **_T5, activation="relu", tie_output=True, scale_output=True),
    "flan-t5": fl.ModelConfig(**_SIZE, **_T5, activation="gelu_tanh", gated=True),
}
_QWEN3 = _SIZE | _LLAMA | dict(qk_norm=True, qk_norm_epsilon=0.03, norm_epsilon=0.03)
_OLD = _SIZE | dict(norm="layer", bias=True, activation="gelu", positions="learned", tie_output=True)
_BERT = _OLD | dict(layers=0, encoder_layers=1, norm_position="post", embedding_norm=True, norm_epsilon=1e-12)
_BART = _OLD | dict(layers=1, encoder_layers=1, norm_position="post", output_bias=True)
_MODERNBERT = _BERT | dict(
    encoder_layers=3, norm_position="pre", first_norm=False, positions="rotary", bias=False, gated=True,
    window=3, full_every=2, full_first=True, window_rotary_base=50.0, head="normed",
)  # fmt: skip
_LABELS = dict(labels=("a", "b", "c"), pooling="first")
_TOWER = dict(vision_layers=1, vision_width=8, vision_heads=2, vision_ff_width=8, vision_patch=2)
FAMILY_SHAPES |= {name: fl.ModelConfig(**fields) for name, fields in {
    "smolvlm": _SIZE | _LLAMA | _TOWER,
    "qwen3.5 with vision": _QWEN3 | _TOWER | dict(
        attention_gate=True, vision_kind="native", vision_frames=2, rotary_sections=(2, 1, 1)
    ),
    "qwen2": _SIZE | _LLAMA | dict(
        qkv_bias=True, rotary_scaling=(3.0, 1.0, 2.0, 1), rotary_scaling_kind="linear"
    ),
    "qwen3": _QWEN3 | dict(rotary_base=100.0, rotary_scaling=(4.0, 0.2, 2.0, 16), rotary_scaling_kind="yarn"),
    "qwen3.5": _QWEN3 | dict(
        mixers=("delta", "attention"), attention_gate=True, rotary_fraction=0.5, convolution_size=3,
        delta_heads=4, delta_key_heads=2, delta_key_dim=6, delta_value_dim=5,
    ),
    "lfm2": _QWEN3 | dict(mixers=("convolution", "attention"), tie_output=True),
    "gemma3": _QWEN3 | dict(
        norm_position="both", scale_embeddings=True, window=3, full_every=2, window_rotary_base=50.0,
        attention_scale=0.5, activation="gelu_tanh",
    ),
    "gemma4": _QWEN3 | dict(
        layers=4, norm_position="both", scale_embeddings=True, window=3, full_every=2, attention_scale=1.0,
        activation="gelu_tanh", window_rotary_base=50.0, rotary_base=90.0, rotary_proportion=0.5,
        full_head_dim=12, value_norm=True, shared_kv_layers=2, shared_ff_width=128, layer_embedding_width=6,
        logit_cap=2.0,
    ),
    "smollm3": _SIZE | _LLAMA | dict(
        unrotated_every=2, rotary_scaling=(4.0, 0.2, 2.0, 16), rotary_scaling_kind="yarn", attention_scale=0.5
    ),
    "gpt-neox": _OLD | dict(positions="rotary", heads=2, rotary_fraction=0.5, parallel_residual=True),
    "mixtral": _SIZE | _LLAMA | dict(experts=3, layers=1),
    "bert": _BERT | dict(token_types=2, masked_head=True, output_bias=True),
    "roberta": _BERT | _LABELS | dict(token_types=1, position_offset=2, head="tanh"),
    "distilbert": _BERT | _LABELS | dict(head="relu"),
    "bert, tags": _BERT | dict(token_types=2, labels=("O", "B-X", "I-X"), pooling="none"),
    "modernbert": _MODERNBERT | dict(masked_head=True, output_bias=True),
    "modernbert, labels": _MODERNBERT | dict(labels=("a", "b"), bias=True),
    "bart": _BART | dict(embedding_norm=True, position_offset=2),
    "marian": _BART | dict(positions="sinusoidal_halves", scale_embeddings=True, activation="silu"),
    "vit": _OLD | _LABELS | dict(vocab_size=0, layers=0, encoder_layers=1, patch_size=2, context=5),
    "whisper": _OLD | dict(layers=1, encoder_layers=1, mel_bins=5, source_context=3),
}.items()}  # fmt: skip


def story(seed=0, lines=400):
    pick = random.Random(seed).choice
    who, does = ["The cat", "A dog", "My naïve bird", "The fox"], ["sees", "likes", "follows", "hears"]
    what = ["the moon", "a river", "the old café", "some bread"]
    return "".join(f"{pick(who)} {pick(does)} {pick(what)}.\n" for _ in range(lines))


def number_pairs(seed=0, count=1200):
    words = dict(un="one", deux="two", trois="three", quatre="four", cinq="five", sept="seven")
    chance = random.Random(seed)
    sources = [chance.sample(list(words), chance.randint(1, 5)) for _ in range(count)]
    return [(" ".join(source), " ".join(map(words.get, source))) for source in sources]


def foreign_tokenizer():
    """Made with SentencePiece's own defaults."""
    model, lines = io.BytesIO(), iter(story().splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=40, hard_vocab_limit=False, minloglevel=2
    )
    return SentencePieceTokenizer(model.getvalue())


def random_params(specs, seed=0):
    """Nothing is left at zero or one, where a mistake could hide. Takes a config too."""
    generator = np.random.default_rng(seed)
    flat = flatten(specs if isinstance(specs, dict) else model_specs(specs))
    drawn = {
        path: spec.mean + (spec.std or 0.2) * generator.normal(size=spec.shape) for path, spec in flat.items()
    }
    return jax.device_put(unflatten({path: array.astype(np.float32) for path, array in drawn.items()}))


def tiny_model(**changes):
    """A random model that reads bytes."""
    config = fl.ModelConfig(**dict(vocab_size=258, width=16, heads=2, layers=1, context=96) | changes)
    return fl.Model(random_params(config), config, ByteTokenizer())


def normal(*shape, seed=0):
    return jax.device_put(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def ids(*shape, below=23, seed=0):
    return np.random.default_rng(seed).integers(0, below, shape, dtype=np.int32)


def assert_close(actual, expected, tolerance=1e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(left, right, atol=tolerance, rtol=tolerance, equal_nan=False)


def assert_identical(actual, expected):
    assert_close(actual, expected, 0)


def assert_matches_reference(ours, reference, *inputs):
    """Values agree, and so does the gradient of every input array, by float64 central differences."""
    wide = jax.tree.map(lambda x: np.asarray(x, np.float64), inputs)
    expected = reference(*wide)
    generator = np.random.default_rng(1)
    weights = generator.normal(size=expected.shape)

    @jax.jit
    def value_and_gradients(*arrays):
        value, pull_back = jax.vjp(ours, *arrays)
        return value, pull_back(weights.astype(np.float32))

    value, gradients = value_and_gradients(*inputs)
    assert_close(value, expected, 2e-4)
    leaves, structure = jax.tree.flatten(wide)
    for index, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):
        step = 1e-7 * generator.normal(size=gradient.shape)
        moved = (
            structure.unflatten([*leaves[:index], leaves[index] + s, *leaves[index + 1 :]])
            for s in (step, -step)
        )
        up, down = ((reference(*arrays) * weights).sum() for arrays in moved)
        slope = (np.asarray(gradient) * step).sum() / 1e-7
        np.testing.assert_allclose(slope, (up - down) / 2e-7, rtol=2e-3, atol=2e-3, err_msg=str(path))


def greedy_reply(decoder, prompt, max_tokens, **options):
    """The sampling loop's tokens, without the end token."""
    draw, shapes = Draw(tuple(prompt), 0, 0), Shapes(1, 1, min(64, decoder.config.context))
    list(write_draws(decoder, [draw], Sampler(), max_tokens, shapes, scored=False, **options))
    return draw.ids[:-1] if draw.finished else draw.ids


def sets(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def command(*arguments):
    return [sys.executable, "-m", "flaxformer_lite", *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, encoding="utf-8", timeout=600, **options)


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class _Mirror(http.server.SimpleHTTPRequestHandler):
    def end_headers(self):
        if (path := Path(self.translate_path(self.path))).is_file():
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(path.read_bytes()).hexdigest())
        super().end_headers()


@contextlib.contextmanager
def serving(folder):
    """The address of a server on loopback, with the headers that the hub's client needs."""
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(_Mirror, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def listing_of(*sources):
    """Sources are `TextFile`s, or (name, content)."""
    files = [s if isinstance(s, TextFile) else TextFile(_bytes(s[1]), name=s[0]) for s in sources]
    listed = [Listed([Location(str(number), file.name, file)]) for number, file in enumerate(files)]
    return dict.fromkeys(PATH_ARGUMENTS, ()) | {"train": listed}


def read_text(*sources, **settings):
    dataset, plan = survey_whole(Data(**settings), listing_of(*sources), Wanted(), ["train"])
    for note in plan.notes:
        logging.getLogger("flaxformer_lite").warning(note.text)
    return dataset


def _bytes(content):
    return content.encode() if isinstance(content, str) else content


def spread(strategy, params, config, parts=None):
    """Parameters where a strategy's compiled functions want them."""
    return strategy.spread(
        jax.tree.map(strategy.layout.put, jax.device_get(params), model_specs(config, parts))
    )


def plan_for(settings, **options):
    """A plan for blank rows, on the current target."""
    return plan_draft(resolve(make_request(settings, **options), read_data=False))


def pretending(platform, capability=0.0, memory=2**34):
    """Trace an accelerator's branches on the simulated devices, as if every kernel compiled."""

    class Pretended(Target):
        def compile_failure(self, *_):
            return None

    return targeting(Pretended(platform, f"pretended {platform}", tuple(jax.devices()), memory, capability))
