"""What changes when a run resumes is said, and does not spoil the choice of the best checkpoint."""

import optax
import pytest

import flaxformer_lite as fl
from flaxformer_lite.storage.functions import arguments_fingerprint
from tests.helpers import TINY, assert_identical, metrics, story

SHORT = TINY | {"train.steps": 4, "train.checkpoint_every": 2}


@pytest.mark.slow
def test_after_other_weights_the_best_is_chosen_by_the_new_measure(tmp_path, caplog):
    (tmp_path / "easy.txt").write_text("aaaaaaa\n" * 2000)
    (tmp_path / "hard.txt").write_text(story())
    out, data = tmp_path / "run", [tmp_path / "easy.txt", tmp_path / "hard.txt"]
    fl.train(data=data, out=out, overrides=SHORT | {"data.weights": [20, 1]}, progress=False)
    model = fl.train(out=out, overrides={"train.steps": 10, "data.weights": [1, 20]}, progress=False)
    losses = {row["step"]: row["valid_loss"] for row in metrics(out) if "valid_loss" in row}
    assert min(losses, key=losses.get) == 4 and "after step 4" in caplog.text
    assert_identical(model.params, fl.load(out, checkpoint=min((6, 8, 10), key=losses.get)).params)
    assert (out / "checkpoints/4").exists()  # The best by the old measure is not thrown away.


@pytest.mark.slow
def test_another_optimizer_is_said(text, tmp_path, caplog):
    def resume(optimizer, **arguments):
        caplog.clear()
        fl.train(data=text, out=tmp_path, overrides=SHORT, optimizer=optimizer, progress=False, **arguments)
        return "optimizer.function was" in caplog.text

    assert not resume(optax.adam(0.01))
    assert not resume(optax.adam(0.01), dry_run=True)
    assert resume(optax.adam(1.0), dry_run=True) and resume(optax.lamb(0.01), dry_run=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: optax.adamw(0.1, weight_decay=x),
        lambda x: optax.sgd(optax.cosine_decay_schedule(x, 100)),
        lambda x: optax.chain(optax.clip(x), optax.sgd(0.1)),
        lambda x: optax.partition({"a": optax.sgd(x)}, lambda _: "a"),
        lambda x: optax.inject_hyperparams(optax.sgd)(x),
        lambda x: optax.adam if x < 1 else optax.lamb,
    ],
)
def test_a_librarys_function_is_known_by_its_arguments(make):
    assert (
        arguments_fingerprint(make(0.5))
        == arguments_fingerprint(make(0.5))
        != arguments_fingerprint(make(2.0))
    )
