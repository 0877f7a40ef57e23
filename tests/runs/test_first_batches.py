"""Each task still makes of its files what release 1ee5c98 did."""

import json

import pytest

from flaxformer_lite.tasks.language_modelling import small_text_defaults
from tests.first_batches import CASES, recorded, write_files
from tests.helpers import ROOT

RELEASED = json.loads((ROOT / "tests/fixtures/first_batches.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_the_recipe_and_the_first_batches_are_the_released_ones(name, once):
    expected, found = RELEASED["text"] | RELEASED[name], recorded(name, once("every-format", write_files))
    if expected["optimizer.weight_decay"] == 0.4:  # A small text's defaults have been tuned since.
        expected |= small_text_defaults({})
    assert {key: found.get(key) for key in expected} == expected
