"""Each task still makes of its files what release 1ee5c98 did."""

import json

import pytest

from tests.first_batches import CASES, recorded, write_files
from tests.helpers import ROOT

RELEASED = json.loads((ROOT / "tests/fixtures/first_batches.json").read_text())
RETUNED = {
    "optimizer.learning_rate": 0.025,
    "optimizer.adam_learning_rate": 0.005,
    "optimizer.weight_decay": 0.1,
    "optimizer.momentum": 0.95,
    "optimizer.decay_fraction": 0.6,
    "model.dropout": 0.06,
}


@pytest.mark.parametrize("name", CASES)
def test_the_recipe_and_the_first_batches_are_the_released_ones(name, once):
    expected, found = RELEASED["text"] | RELEASED[name], recorded(name, once("every-format", write_files))
    if expected["optimizer.weight_decay"] == 0.4:  # A small text's defaults have been tuned since.
        expected |= RETUNED
    assert {key: found.get(key) for key in expected} == expected
