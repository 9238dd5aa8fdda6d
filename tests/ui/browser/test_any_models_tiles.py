"""Models of no family in the Tiles tab and beside the chat."""

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.serving import SLOW_MS
from tests.support import CAT
from tests.ui.browser.test_viewer import BLUE, extent, picture, unfold

pytestmark = pytest.mark.browser


def add_model(me, model):
    cards = me.page.locator("#lineup article")
    count = cards.count()
    me.page.get_by_label("Hub id or folder to add").fill(model)
    me.press("Add")
    expect(cards.nth(count).locator("vlm-viewer")).to_be_visible(timeout=SLOW_MS)
    return cards.nth(count)


def open_in_tiles(me, path):
    me.open_tab("Tiles")
    expect(me.page.locator("#lineup article")).to_have_count(4)
    with me.page.expect_file_chooser() as chooser:
        me.press("Open a file")
    chooser.value.set_files(path)
    expect(me.page.locator("#lineup")).to_contain_text(f"{path.name} is")


def test_gemma_and_llava_stand_beside_the_four_families(visit, url, settings_only):
    me = visit(url)
    lineup = me.page.locator("#lineup")
    open_in_tiles(me, CAT)
    gemma, llava = add_model(me, settings_only("gemma-3")), add_model(me, settings_only("llava-1.5"))
    expect(lineup.locator(".cost")).to_have_text([f"{count} tokens" for count in (126, 518, 832, 150, 256, 576)])
    expect(lineup.locator(".basis")).to_have_text(["measured"] * 2)
    expect(llava).to_contain_text("Cropped: 33% of the picture never reaches the model.")
    expect(lineup.locator("svg.chart")).to_contain_text("gemma-3")

    original = picture(gemma.locator("vlm-viewer"))
    me.press("As received")
    assert 0 < np.abs(np.asarray(picture(gemma.locator("vlm-viewer")), int) - np.asarray(original, int)).mean() < 6

    me.page.get_by_label("Hub id or folder to add").fill("no such model")
    me.press("Add")
    expect(lineup.locator(".adder .problem")).to_contain_text("no such model is neither a folder")
    me.press("Remove gemma-3")
    me.page.get_by_label("Add a model").select_option(label="Molmo2-8B")
    expect(lineup.locator(".cost")).to_have_text([f"{count} tokens" for count in (126, 518, 832, 150, 576, 518)])
    me.window.set_viewport_size({"width": 360, "height": 740})
    me.page.wait_for_function("document.documentElement.scrollWidth === 360")


def test_a_padded_viewer_zooms_and_chooses_in_the_pictures_own_pixels(visit, url, settings_only, tmp_path):
    image = Image.new("RGB", (840, 420), "grey")
    image.paste(BLUE, (500, 150, 520, 170))
    image.save(tmp_path / "wide.png")
    me = visit(url)
    open_in_tiles(me, tmp_path / "wide.png")
    unpadded = me.page.locator("#lineup vlm-viewer").first
    unfold(me.page.locator("#lineup")).get_by_role("button", name="Tokens").click()
    padded = add_model(me, settings_only("padded-square")).locator("vlm-viewer")
    assert not padded.evaluate("viewer => viewer.isOn(viewer.layers.find((layer) => layer.name === 'Tokens'))")
    (x, y), _ = extent(picture(padded), BLUE)
    padded.locator(".stage").hover(position={"x": x, "y": y})
    expect(padded.locator(".readout")).to_contain_text("Token 173:")  # Row 9 and column 13 of 20.

    for _ in range(3):
        padded.locator(".stage").dblclick(position={"x": x, "y": y})
    assert extent(picture(padded), BLUE)[0] == pytest.approx([x, y], abs=10)
    boxes = [np.reshape(viewer.evaluate("viewer => viewer.inView"), (2, 2)) for viewer in (padded, unpadded)]
    assert boxes[0].mean(axis=0) == pytest.approx(boxes[1].mean(axis=0), abs=2)
    me.press("Region")
    expect(padded.locator(".region output")).to_contain_text("400 visual tokens")


def test_the_chats_model_gets_a_card_in_both_tabs(visit, url, settings_only):
    me = visit(url)
    me.choose(settings_only("tiles-by-aspect"))
    me.attach(CAT)
    expect(me.tiles.locator(".basis")).to_have_text("measured")
    me.tiles.locator("summary").click()
    me.tiles.locator(".beside img").scroll_into_view_if_needed()
    expect(me.tiles.locator(".beside img")).to_have_js_property("naturalWidth", 224)  # The model's own global view.
    me.open_tab("Tiles")
    expect(me.page.locator("#lineup .cost").nth(4)).to_have_text("448 tokens")
