"""Makes the README's picture: python -m experiments.screenshot. It needs the extra `verify` and Chromium."""

import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import flaxformer_lite as fl

PROMPT = "The axolotl met a capybara. Later, the capybara wrote to the ax"
PICTURE = Path(__file__).parent.parent / "docs/inspect.png"


def main() -> None:
    html = fl.inspect("openai-community/gpt2", PROMPT).html
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1200, "height": 900})
        page.set_content(html)
        page.get_by_role("button", name="layer 5, head 5, an induction head").click()
        page.get_by_label("Hide the first token").check()
        page.mouse.move(0, 0)
        page.screenshot(path=PICTURE, clip={"x": 0, "y": 0, "width": 1200, "height": 850})
    Image.open(PICTURE).convert("RGB").quantize(128).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
