"""The defaults for a small text, beside a learning rate of the user's."""

import pytest

import flaxformer_lite as fl


def optimizer(text, out, **given):
    return fl.train({"optimizer": given} if given else {}, data=text, out=out, dry_run=True)["optimizer"]


def test_giving_the_default_rate_changes_nothing(text, tmp_path):
    default = optimizer(text, tmp_path)
    assert optimizer(text, tmp_path, learning_rate=default["learning_rate"]) == default


@pytest.mark.parametrize(
    ("rate", "adam_rate", "decay"), [(0.025, 0.005, 0.1), (0.01, 0.005, 0.25), (1e-4, 1e-4, 0.4)]
)
def test_the_other_rate_and_the_decay_follow_the_rate(text, tmp_path, rate, adam_rate, decay):
    found = optimizer(text, tmp_path, learning_rate=rate)
    assert (found["adam_learning_rate"], found["weight_decay"]) == (adam_rate, decay)


@pytest.mark.parametrize("rate", [0, -1, "fast"])
def test_a_rate_that_is_none_is_refused(text, tmp_path, rate):
    with pytest.raises(fl.UserError, match="learning_rate"):
        optimizer(text, tmp_path, learning_rate=rate)


def test_lowering_the_rate_of_a_run_lowers_both(text, tmp_path):
    small = {"model.width": 16, "model.layers": 1, "parallel.strategy": "single"}
    fl.train(small | {"train.steps": 1}, data=text, out=tmp_path / "run", progress=False)

    def resumed(**given):
        settings = {"train.steps": 9, "optimizer": given}
        return fl.train(settings, data=text, out=tmp_path / "run", dry_run=True)["optimizer"][
            "adam_learning_rate"
        ]

    assert resumed(learning_rate=0.01) == 0.005
    assert resumed(learning_rate=0.001) == 0.001
    assert resumed(learning_rate=0.001, adam_learning_rate=0.002) == 0.002
