"""The attention page in Chromium, which must be on the PATH."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import flaxformer_lite as fl

HOSTILE = "</script><b>$x$ שלום"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert not errors


def test_pointing_at_a_token_shows_its_attention(page, model, tmp_path):
    fl.inspect(model, HOSTILE, out=tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    assert page.text_content("#prompt") == HOSTILE and page.locator("b").count() == 0
    assert page.locator("#grid canvas").count() == model.config.layers * model.config.heads

    page.locator("#grid button").nth(1).click()
    page.locator("#queries .token").nth(4).hover()
    tokens = np.array([[model.tokenizer.start_id, *model.tokenizer.encode(HOSTILE)]])
    expected = fl.probe(model.params, model.config, tokens, capture="*.weights")[1][
        "decoder.0.attention.weights"
    ][0, 1, 4]
    np.testing.assert_allclose(
        [float(key.get_attribute("title")) for key in page.locator("#keys .token").all()],
        expected,
        atol=0.006,
    )
    assert "layer 0, head 1" in page.text_content("#caption")


def test_a_translators_page_works_inside_a_notebooks_frame(page, translator):
    page.set_content(fl.inspect(translator, "trois un cinq")._repr_html_())
    frame = page.frame_locator("iframe")
    frame.get_by_text("Encoder", exact=True).click()
    assert "".join(frame.locator("#queries .token").all_text_contents()) == "trois un cinq⟨end⟩"
    assert (
        "".join(frame.locator("#alignment tr + tr th").all_text_contents())
        == translator.translate(["trois un cinq"])[0] + "⟨end⟩"
    )
