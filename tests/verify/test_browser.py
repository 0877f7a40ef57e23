"""The inspection page in Chromium, which must be on the PATH. What it shows is compared with `probe`."""

import dataclasses
import io
import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import flaxformer_lite as fl
from flaxformer_lite.inference.encoding import picture_array
from flaxformer_lite.tokenizing.plain import ByteTokenizer, IdTokenizer
from tests.helpers import FAMILY_SHAPES, assert_close, random_params
from tests.verify.peers import picture

HOSTILE = "</script><b>$x$ שלום"
SMALL = fl.ModelConfig(vocab_size=258, width=32, heads=4, kv_heads=2, layers=2, context=32)
IN_SIGHT = """node => {
    const box = node.getBoundingClientRect();
    return node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def show(browser):
    errors = []

    def opened(html, **options):
        page = browser.new_page(**options)
        page.set_default_timeout(10_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.set_content(html)
        return page

    yield opened
    assert not errors


def random_model(parts=None, **changes):
    config = dataclasses.replace(SMALL, **changes)
    tokenizer = ByteTokenizer() if config.vocab_size else IdTokenizer(0)
    return fl.Model(random_params(config), config, tokenizer, parts or {})


def probed(model, text):
    tokens = np.array([[model.tokenizer.start_id, *model.tokenizer.encode(text)]])
    return jax.device_get(fl.probe(model.params, model.config, tokens, capture="*", parts=model.parts))


def numbers(locator):
    text = " ".join(locator.all_text_contents()).replace("−", "-")
    return np.array(re.findall(r"-?\d+\.?\d*", text), float)


def assert_shows(page, step, name, vector, index=0):
    line = page.locator(f"[data-step^='{step}'] [data-name='{name}']").nth(index)
    assert_close(
        numbers(line.locator(".values, .note")), np.array([*vector[:3], np.linalg.norm(vector)]), 0.006
    )


def test_every_number_of_the_walk_is_the_models(show):
    model = random_model()
    page, (logits, seen) = show(fl.inspect(model, HOSTILE).html), probed(model, HOSTILE)
    assert page.text_content("#prompt") == HOSTILE and page.locator("b").count() == 0
    page.get_by_role("button", name="layer 1, head 3").click()
    page.locator("#queries button").nth(6).click()
    block = {name.removeprefix("decoder.1."): array[0] for name, array in seen.items()}
    weights, query = block["attention.weights"][3, 6], block["attention.queries"][3, 6]

    cells = page.locator("#map tr.chosen td[data-weight]")
    assert_close(np.array([float(cell.get_attribute("data-weight")) for cell in cells.all()]), weights[:7])
    assert_close(numbers(page.locator("#map tr.chosen td")), (100 * weights[weights >= 0.045]).round())
    column = page.locator("[data-step^=Scores] tr").locator
    scores = block["attention.keys"][1] @ query
    assert_close(numbers(column("td:nth-child(2)")), scores, 0.006)
    assert_close(numbers(column("td:nth-child(3)")), scores / 8**0.5, 0.006)
    assert column("td:nth-child(4)").all_text_contents() == ["0"] * 7 + ["−∞"] * (len(scores) - 7)
    assert_close(numbers(column("td:nth-child(5)")) / 100, weights, 0.0051)
    for step, name, vector, index in (
        ("Embedding", "x", block["decoder.embeddings"][6], 0),
        ("Norm", "h", block["attention.input"][6], 0),
        ("Query", "q", query, 0),
        ("Weighted", "head", weights @ block["attention.values"][1], 0),
        ("The heads", "update", block["attention.output"][6], 0),
        ("Residual", "x", block["decoder.0.residual"][6] + block["attention.output"][6], 0),
        ("Norm", "h", block["feed_forward.input"][6], 1),
        ("Feed", "update", block["feed_forward.output"][6], 0),
        ("Residual", "x", block["residual"][6], 1),
    ):
        assert_shows(page, step, name, vector, index)
    best = page.locator("[data-step='The next token'] tr:last-child td").nth(1).text_content()
    assert_close(float(best.split()[-1][:-1]) / 100, float(jax.nn.softmax(logits[0, 6]).max()), 0.0051)


def test_keyboard_touch_and_a_narrow_dark_window(show):
    html = fl.inspect(random_model(), "abcdefghijklmnopqrstuvwxyz").html
    page = show(html, viewport={"width": 360, "height": 700}, has_touch=True, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(30, 33, 38)"
    page.get_by_role("button", name="layer 0, head 1").tap()
    page.keyboard.press("ArrowDown")
    assert page.text_content("#title").startswith("Layer 1, head 1")
    page.locator("#map tbody tr").nth(4).locator("td").nth(2).tap()
    assert page.text_content("#readout").startswith("“d” gives “b”")
    page.focus("#map")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowRight")
    assert page.text_content("#readout").startswith("“e” gives “c”")
    page.get_by_label("Hide the first token").check()
    assert page.locator("#map thead .token").first.text_content() == "a"


def test_a_translators_rows_are_the_words_being_written_inside_colabs_dark_frame(show, translator):
    page = show(
        "<html theme=dark>" + fl.inspect(translator, "trois un cinq")._repr_html_(), color_scheme="null"
    )
    frame, tokenizer = page.frame_locator("iframe"), translator.tokenizer
    frame.locator("#map tbody tr").first.wait_for()
    assert frame.locator("body").evaluate("b => getComputedStyle(b).color") == "rgb(230, 233, 238)"
    written = tokenizer.target_ids(translator.translate(["trois un cinq"])[0])
    assert frame.locator("#map tbody th").all_text_contents() == list(map(tokenizer.piece, written))
    assert frame.locator("#queries button").all_text_contents() == list(map(tokenizer.piece, written))

    tokens, source = np.array([[tokenizer.start_id, *written[:-1]]]), [tokenizer.source_ids("trois un cinq")]
    name = "decoder.0.cross_attention.weights"
    seen = fl.probe(translator.params, translator.config, tokens, source=np.array(source), capture=name)[1]
    shown = [float(cell.get_attribute("data-weight")) for cell in frame.locator("#map td").all()]
    assert_close(np.array(shown), np.mean(seen[name][0], axis=0).ravel())
    frame.locator("#queries button").nth(1).click()
    walked = numbers(frame.locator("[data-step^='The mean'] td:last-child")) / 100
    assert_close(walked, np.mean(seen[name][0], axis=0)[1], 0.0051)  # The walk agrees with the map.
    assert frame.locator("[data-step^=Scores]").count() == 0
    chosen, pinned = frame.locator("#queries [aria-pressed=true]"), tokenizer.piece(written[1])
    frame.get_by_role("button", name="Decoder").click()
    assert chosen.text_content() == pinned
    frame.get_by_role("button", name="layer 0, head 1").click()
    frame.get_by_role("button", name="Encoder").click()
    assert "".join(frame.locator("#queries button").all_text_contents()) == "trois un cinq⟨end⟩"
    frame.get_by_role("button", name="Decoder").click()
    assert chosen.text_content() == pinned and frame.locator("#title").text_content().startswith(
        "Layer 0, head 1"
    )


def test_the_experts_that_each_token_chose(show):
    model = random_model(experts=5, layers=1)
    page, (_, seen) = show(fl.inspect(model, "abc").html), probed(model, "abc")
    chosen = np.argsort(-seen["decoder.0.feed_forward.router"][0])[:, :2]
    assert numbers(page.locator("#experts td")).tolist() == chosen.ravel().tolist()
    used = seen["decoder.0.feed_forward.router"][0, -1, chosen[-1]]
    assert_close(numbers(page.locator("[data-step^=Feed] td:last-child")) / 100, used / used.sum(), 0.0051)


def test_a_part_that_taps_nothing(show):
    @fl.unchecked
    def mean_of_values(queries, keys, values, **_):
        return queries + values.mean()

    model = random_model(
        {"attention": mean_of_values, "feed_forward": lambda params, x, **_: 2 * x}, context=4
    )
    page, (_, seen) = show(fl.inspect(model, "abc").html), probed(model, "abc")
    assert page.text_content("#title") == "No attention weights"
    assert_shows(page, "Feed", "update", 2 * seen["decoder.0.feed_forward.input"][0, -1])


def test_a_layer_that_is_not_attention_is_shown_for_what_it_is(show):
    model = random_model(
        layers=3, mixers=("delta", "convolution", "attention"), delta_heads=6, delta_key_heads=2
    )
    page, (_, seen) = show(fl.inspect(model, "abc").html), probed(model, "abc")
    assert page.text_content("#title").startswith("Layer 2") and page.locator("#grid canvas").count() == 4
    page.get_by_role("button", name="layer 1, convolution").click()
    assert page.text_content("#title") == "A short convolution" and page.locator("#map td").count() == 0
    assert "rotate" not in page.text_content("#walk") and page.text_content("#readout") == ""
    assert_shows(page, "Gated", "hidden", seen["decoder.1.attention.hidden"][0, -1])
    page.keyboard.press("ArrowUp")
    page.select_option("#head", "5")
    delta = {name.removeprefix("decoder.0.attention."): array[0] for name, array in seen.items()}
    gates = np.stack([np.exp(delta["log_decay"][5]), delta["strength"][5]], axis=1)
    assert_close(numbers(page.locator("[data-step^=How] td:not(:first-child)")) / 100, gates.ravel(), 0.0051)
    assert "rotate" not in page.text_content("#walk")
    assert_shows(page, "Query", "k", delta["keys"][1, -1])
    assert_shows(page, "Forget", "head", delta["heads"][5, -1])
    assert_shows(page, "The heads", "update", delta["output"][-1])

    page = show(fl.inspect(random_model(mixers=("delta",)), "abc").html)
    assert page.text_content("#title") == "The delta rule"


@pytest.mark.parametrize(("family", "layer", "scale"), [("gemma4", 3, 1.0), ("modernbert", 0, 0.5)])
def test_the_walk_follows_what_differs_between_layers(show, family, layer, scale):
    model = fl.Model(random_params(FAMILY_SHAPES[family]), FAMILY_SHAPES[family], ByteTokenizer())
    page = show(fl.inspect(model, "abcdef").html)
    page.get_by_role("button", name=f"layer {layer}, head 1").click()
    page.locator("#queries button").last.click()
    column, walk = page.locator("[data-step^=Scores] tr").locator, page.text_content("#walk")
    assert column("td:nth-child(4)").all_text_contents() == ["0"] * 7  # It has no window.
    shares = jax.nn.softmax(scale * numbers(column("td:nth-child(2)")))
    assert_close(numbers(column("td:nth-child(5)")) / 100, np.asarray(shares), 0.01)
    assert ("k = layer 1's keys" if family == "gemma4" else "q = rotate(x W_query)") in walk
    page.select_option("#layer", "2" if family == "gemma4" else "1")
    assert column("td:nth-child(4)").all_text_contents() == ["−∞"] * 4 + ["0"] * 3


def test_an_encoder_of_text_and_one_of_pictures(show, tmp_path):
    encoder = dict(layers=0, encoder_layers=1, labels=("<i>", "dog"))
    model = random_model(**encoder, norm_position="post")
    page = show(fl.inspect(model, "abc").html)
    assert page.locator("#map td.unseen").count() == 0 and page.locator("#map td").count() == 16
    label, chance = next(iter(model.classify(["abc"])[0].items()))
    assert f"{label} {chance:.0%}" in page.text_content("[data-step='The labels']")

    model = random_model(**encoder, vocab_size=0, patch_size=4, context=17, positions="learned")
    page = show(fl.inspect(model, picture(tmp_path / "a.png")).html)
    side = page.locator("#picture").bounding_box()["width"]
    page.click("#picture", position={"x": 0.6 * side, "y": 0.3 * side})
    assert "Follow “1,2”" in page.text_content("#walk-title")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_patch_has_the_legends_colour_and_can_be_read_by_mouse_keys_or_finger(show, tmp_path, theme):
    pixels = np.full((16, 16, 3), 255, np.uint8)
    pixels[4:12, 4:12] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    model = random_model(
        layers=0, encoder_layers=1, vocab_size=0, patch_size=4, context=17, positions="learned"
    )
    page = show(fl.inspect(model, tmp_path / "a.png").html, color_scheme=theme, has_touch=True)
    inputs = picture_array(model.config, model.tokenizer, [tmp_path / "a.png"])
    (weights,) = jax.device_get(fl.probe(model.params, model.config, inputs, capture="*.weights")[1]).values()
    head, query = max(np.ndindex(4, 17), key=lambda place: weights[0][place][0])
    weights = weights[0, head, query]
    assert weights.argmax() == 0
    page.get_by_role("button", name=f"layer 0, head {head}").click()
    page.locator("#queries button").nth(query).click()

    def colours(selector):
        return np.array(Image.open(io.BytesIO(page.locator(selector).screenshot())), float)[..., :3]

    scale = colours("#scale")[6, 2:-2]
    for first in (1, 0):
        page.get_by_label("Hide the first token").set_checked(bool(first))
        shares, patches = weights[1:] / weights[first:].max(), colours("#picture")[56::112, 56::112]
        wanted = (scale[0] + shares[:, None] * (scale[-1] - scale[0])).reshape(4, 4, 3)
        assert np.ptp(patches - wanted, axis=-1).max() < 8  # They differ only by the picture's grey.
        assert abs(patches - wanted)[(pixels[::4, ::4] > 0) == (theme == "light")].max() < 8
        assert_close(
            numbers(page.locator("#most, #first")), 100 * weights[[first + weights[first:].argmax(), 0]], 0.51
        )
        assert ("left out" in page.text_content("#first")) == bool(first)

    def assert_reads(row, column):
        shown = numbers(page.locator("#readout"))[-3:]
        np.testing.assert_allclose(shown, [row, column, 100 * weights[1 + 4 * row + column]], atol=0.5)

    page.hover("#picture", position={"x": 170, "y": 170})
    assert_reads(1, 1)
    page.mouse.move(0, 0)
    page.tap("#picture", position={"x": 400, "y": 280})
    assert_reads(2, 3)
    for key in ("ArrowRight", "ArrowUp", "ArrowLeft"):
        page.press("#picture", key)
    assert_reads(1, 2)
    page.press("#picture", "Enter")
    assert page.text_content("#pinned") == "Following “1,2”"


def test_labels_read_the_right_way_in_any_script(show):
    class Named(ByteTokenizer):
        def piece(self, token):
            return {97: "上", 98: "سب\\xd8", 99: "\\x80שם"}.get(ord(super().piece(token)[0]), "-")

    model = random_model(layers=1)
    page = show(fl.inspect(fl.Model(model.params, model.config, Named()), "abc").html)
    page.locator("#queries button").nth(2).click()
    places = """nodes => nodes.filter(node => node.textContent.includes("\\\\x")).map(node => {
        const range = new Range(), start = node.textContent.indexOf("\\\\x");
        return [0, 1, 2, 3].map(i => {
            range.setStart(node.firstChild, start + i);
            range.setEnd(node.firstChild, start + i + 1);
            return range.getBoundingClientRect().x + range.getBoundingClientRect().y;
        });
    })"""
    for labels in ("#queries button", "#map .token", "#readout", "#walk-title", "#walk td", ".vector span"):
        found = page.eval_on_selector_all(labels, places)
        assert found and (np.diff(found) > 0).all(), labels

    def ink(selector):
        """The picture of a label, without its margins."""
        dark = np.array(Image.open(io.BytesIO(page.locator(selector).nth(1).screenshot())).convert("L")) < 170
        rows, columns = np.nonzero(dark[1:-1, 1:-1])
        return np.array([rows.mean() - rows.min(), columns.mean() - columns.min()])

    assert abs(ink("#map thead .token") - ink("#map tbody .token")).max() < 1


def test_labels_the_pinned_token_and_the_readout_stay_in_sight_and_true(browser, tmp_path):
    model, text = random_model(context=256, layers=1, experts=3), "abcdefghijklmnopqrstuvwxyz" * 9
    fl.inspect(model, text, out=tmp_path / "a.html")
    page = browser.new_page(viewport={"width": 400, "height": 700})
    page.goto((tmp_path / "a.html").as_uri())
    page.locator("#queries button").nth(120).click()
    page.reload()

    def settled():
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def in_sight(*parts):
        settled()
        return [part for part in parts if page.eval_on_selector(part, IN_SIGHT)] == list(parts)

    bar = ("#queries [aria-pressed=true]", "#pinned", "#readout")
    assert page.text_content("#pinned") == "Following “p”" and in_sight(*bar)
    page.evaluate("scrollBy(0, $('window').getBoundingClientRect().top - $('top').offsetHeight + 100)")
    key = int(page.get_attribute("#map .cursor", "data-key"))
    assert in_sight(*bar, f"#map thead th:nth-child({key + 2})", "#map .chosen th")

    page.mouse.move(200, 400)
    for scroll in ("$('window').scrollBy(-60, -140)", "scrollBy(0, 45)"):
        page.evaluate(scroll)
        settled()
        under = "(n => [n.parentNode.sectionRowIndex, +n.dataset.key])(document.elementFromPoint(200, 400))"
        query, key = page.evaluate(under)
        assert page.text_content("#readout").startswith(f"“{text[query - 1]}” gives “{text[key - 1]}”")
    before = page.evaluate("$('window').scrollTop")
    page.set_viewport_size({"width": 400, "height": 740})  # A phone's address bar slides away.
    assert in_sight(*bar) and page.evaluate("$('window').scrollTop") == before

    page.evaluate("$('experts').scrollIntoView({block: 'center'}); $('experts').parentNode.scrollBy(900, 0)")
    assert in_sight(*bar, "#experts tr:last-child th") and page.text_content("#readout").startswith(
        "“p” gives"
    )


def test_tokens_show_their_bytes_and_pointing_leaves_the_choice(show):
    page = show(fl.inspect(random_model(), "a 😀ب").html)
    assert page.locator("#queries button").all_text_contents()[1:5] == ["a", "␣", "\\xf0", "\\x9f"]
    page.get_by_role("button", name="space", exact=True).click()
    page.locator("#map tbody tr").nth(4).locator("td").nth(1).hover()
    assert page.text_content("#readout").startswith("“\\x9f” gives “a”")
    assert page.text_content("#walk-title").startswith("Follow “␣”")
    page.mouse.move(0, 0)
    assert page.text_content("#readout").startswith("“␣” gives")
    assert page.evaluate("quoted('سلام')") == "“\u2068سلام\u2069”"


@pytest.mark.parametrize("family", ["gpt2", "gemma4", "lfm2", "bert"])
def test_every_symbol_is_defined_and_every_number_is_readable(show, family):
    config = FAMILY_SHAPES[family]
    page = show(fl.inspect(fl.Model(random_params(config), config, ByteTokenizer()), "abc").html)
    for layer in range(config.layers or config.encoder_layers):
        page.select_option("#layer", str(layer))
        known = {"token", "position", "layer", "s", "keys", "values", "exp"}
        for item in page.locator("#walk > li").all():
            known |= set(item.locator("dt").all_text_contents())
            formula = re.sub(r"\b([Wb])_\w+", r"\1", " ".join(item.locator("code").all_text_contents()))
            assert set(re.findall(r"[A-Za-z_]+|[⊙Σαβε]", formula)) <= known
    assert (page.locator("[data-step='The final norm']").count() == 1) == (family != "bert")
    styles = "cells => cells.map(getComputedStyle).map(s => [s.fontSize, s.color, s.backgroundColor])"
    for size, *colours in page.eval_on_selector_all("td[style]", styles):
        if all(colour.startswith("rgb(") for colour in colours):
            channels = np.array([re.findall(r"\d+", colour) for colour in colours], float) / 255
            light = ((channels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05
            assert float(size[:-2]) >= 12 and light.max() / light.min() > 4.4


def test_a_long_prompt_in_a_narrow_window(show):
    def previous(queries, keys, values, *, mask, tap, **_):
        tap("weights", jax.numpy.broadcast_to(np.eye(256, k=-1, dtype=np.float32), (1, 4, 256, 256)))
        return queries

    model = random_model({"attention": previous}, context=256, layers=1)
    page = show(fl.inspect(model, "abcdefghij" * 24).html, viewport={"width": 400, "height": 700})
    drawn = "c => [...c.getContext('2d').getImageData(0, 0, 28, 28).data]"
    assert (
        np.reshape(page.eval_on_selector("#grid canvas", drawn), (28, 28, 4))[..., 3].diagonal().min() == 255
    )
    page.locator("#queries button").nth(120).click()
    page.focus("#map")
    for key in ["ArrowDown"] * 30 + ["ArrowLeft"] * 20:
        page.keyboard.press(key)
    assert page.text_content("#readout") == "“j” gives “i” 0%" and page.locator("#map td").count() < 4000
    for part in (".cursor", ".chosen th", "thead th:nth-child(101)"):
        assert page.eval_on_selector(f"#map {part}", IN_SIGHT), part

    model = random_model(context=64, layers=1)
    page = show(fl.inspect(model, "abcdefghij" * 5).html)
    shares = page.locator("[data-step^=Scores] td:last-child")
    assert shares.count() == 17 and abs(numbers(shares).sum() - 100) < 1


def test_the_page_names_its_model_and_keeps_its_state_in_the_address(browser, run, tmp_path):
    fl.inspect(run, "The cat sees the cat", out=tmp_path / "a.html")
    page = browser.new_page()
    page.goto((tmp_path / "a.html").as_uri() + "#layer=9&query=x")
    assert page.title() == f"Inside {run.name}" and str(run.parent) not in page.content()
    page.get_by_role("button", name="layer 0, head 1").click()
    page.locator("#queries button").nth(2).click()
    page.get_by_label("Hide the first token").check()
    other = browser.new_page()
    other.goto(page.url)
    assert other.inner_text("body") == page.inner_text("body") and "head=1" in page.url


@pytest.mark.large
def test_t5_shows_what_it_wrote_and_gpt2_says_where_its_figures_come_from(show, caplog):
    page = show(fl.inspect("google-t5/t5-small", "The <extra_id_0> walks in <extra_id_1> park").html)
    assert (
        page.locator("#queries button").first.text_content() == "<extra_id_0>" and "lost" not in caplog.text
    )
    page = show(fl.inspect("openai-community/gpt2", "No word 😀 comes twice").html)
    page.get_by_role("button", name="layer 5, head 5").click()
    assert "gives it no such place; on a test of random tokens" in page.text_content("#about")
    assert page.locator("#queries button").all_text_contents()[2:4] == [" \\xf0\\x9f\\x98", "\\x80"]


@pytest.mark.large
def test_gpt2s_known_heads_are_marked_on_a_page_under_5_mb(show):
    html = fl.inspect("openai-community/gpt2", " one two three" * 10).html
    page = show(html)
    assert len(html.encode()) < 5e6 and page.locator("#queries button").count() == 30
    for name in ("4, head 11, a previous-token", "5, head 5, an induction", "6, head 9, an induction"):
        assert page.get_by_role("button", name=f"layer {name} head").count() == 1
