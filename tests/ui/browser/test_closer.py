"""Regions, trimming and a closer look in the page. Tiny models run, and say what the test wants said."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.media.test_regions import scan
from tests.support import CAT, EXAMPLES, write_clip
from tests.ui.browser.test_viewer import on_target, picture, target, unfold
from tests.ui.browser.visitor import Comparing

pytestmark = pytest.mark.browser

TO_SCREEN = "(viewer, spot) => viewer.toScreen(spot)"


@pytest.fixture
def me(visit, url):
    return visit(url)


def drag(me, viewer, start, end):
    """Between two pixels of the original. Returns the box that the viewer has made of it."""
    viewer.locator(".stage").scroll_into_view_if_needed()
    picture(viewer)
    stage = viewer.locator(".stage").bounding_box()
    start, end = (
        np.add([stage["x"], stage["y"]], viewer.evaluate(TO_SCREEN, list(map(float, spot)))) for spot in (start, end)
    )
    me.page.mouse.move(*start)
    me.page.mouse.down()
    me.page.mouse.move(*end, steps=4)
    me.page.mouse.up()
    expect(viewer.locator(".region output")).to_contain_text("visual tokens")
    return viewer.evaluate("viewer => viewer.picker.choice.box")


def rotated_photo(folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    target((800, 1000)).rotate(90, expand=True).save(folder / "phone.jpg", exif=exif, quality=98)
    return folder / "phone.jpg"


def pdf(folder):
    target((800, 1000)).save(folder / "page.pdf", resolution=144, quality=98)
    return folder / "page.pdf"


@pytest.mark.parametrize("make", [rotated_photo, pdf])
def test_a_mark_on_a_region_lands_on_the_right_original_pixel(me, script, tmp_path, make):
    me.attach(make(tmp_path))
    viewer = me.tiles.locator("vlm-viewer")
    if make is pdf:  # A page opens fitted to its print, and this box reaches beyond that.
        picture(viewer)
        me.press("Fit")
    scale = viewer.evaluate("viewer => viewer.scene.size[0]") / 800
    box = drag(me, viewer, np.array([500, 60]) * scale, np.array([780, 400]) * scale)
    assert box == pytest.approx(np.array([500, 60, 780, 400]) * scale, abs=4 * scale)
    me.press("Ask about this")
    expect(me.tiles.locator("h3")).to_have_attribute("title", re.compile("region {},{},{},{}".format(*box)))
    spot = np.array([700, 150]) * scale
    told = (1000 * (spot - box[:2]) / np.subtract(box[2:], box[:2])).round().astype(int)
    script.write_text(json.dumps({"point_2d": told.tolist()}))
    me.ask("Where?")
    on_target(picture(me.part("viewers").locator("vlm-viewer")))
    me.page.get_by_role("button", name="More").click()
    marks = json.loads(me.downloaded(me.page.get_by_role("button", name="Marks"), tmp_path).read_text())
    assert marks["marks"][0]["points"][0] == pytest.approx(spot, abs=0.5)
    received = me.tiles.locator("vlm-viewer")
    unfold(received).get_by_role("button", name="Tokens").click()
    on_received = picture(received)
    received.get_by_role("button", name="As received").click()
    assert np.abs(np.asarray(on_received, int) - np.asarray(picture(received), int)).max(-1).mean() < 2


def test_a_region_by_keyboard_survives_a_reload_and_can_be_taken_back(me):
    me.attach(CAT)
    me.tiles.get_by_role("button", name="Region", exact=True).press("Enter")
    for key in ("ArrowRight", "Shift+ArrowDown", "Enter"):
        me.page.keyboard.press(key)
    expect(me.tiles.locator("h3")).to_have_attribute("title", "chelsea.png, region 125,75,350,233")
    me.reload()
    expect(me.tiles.locator("h3")).to_have_text("Part of chelsea.png")
    me.press("Send it whole")
    expect(me.tiles.locator("h3")).to_have_text("chelsea.png")


def test_a_click_on_a_mark_asks_all_columns_about_it(me, script):
    script.write_text('{"bbox_2d": [400, 400, 600, 600]}')
    (comparing := Comparing(me)).ask("Where?", CAT)
    viewer = comparing.cells.first.locator("[data-html=viewers] vlm-viewer")
    picture(viewer)
    viewer.locator(".stage").click()
    me.press("Ask about this")
    expect(me.page.locator("#compare-message").get_by_label("Remove file")).to_have_count(1)
    comparing.ask("What is it?")
    expect(comparing.turns.last).to_contain_text("region 171,111,280,189")


def test_a_span_takes_the_frames(me):
    me.attach(EXAMPLES / "ball.mp4")
    me.press("Region")
    me.tiles.get_by_label("From", exact=True).fill("3")
    times = me.tiles.locator(".player time")
    expect(times.first).to_have_text("3.00 s")
    me.press("Ask about this")
    expect(me.tiles.locator("h3")).to_have_text("ball.mp4, 3 to 5 s")
    expect(times.first).to_have_text("3.00 s")


def test_the_shrink_warning_leads_to_a_trim_and_opens_zoomed(me, tmp_path):
    scan(0)[0].save(tmp_path / "scan.png")
    me.attach(tmp_path / "scan.png")
    expect(me.tiles.locator(".warn")).to_contain_text("Shrunk 4.")
    expect(me.tiles.locator(".cures button")).to_have_text([re.compile(r"Trim the margins \(9.*\d tokens")])
    me.tiles.get_by_role("button", name="Trim the margins").click()
    expect(me.tiles).to_contain_text("Trimmed: blank margins were 9")
    expect(me.tiles.locator(".warn")).to_have_count(0)
    expect(me.tiles.get_by_role("button", name="Fit")).to_be_visible()  # It has opened zoomed in on what is left.
    me.ask("What?")
    me.show("Repeat")
    expect(me.part("answer")).to_contain_text("--trim")
    me.press("Keep the margins")
    expect(me.tiles.locator(".warn")).to_contain_text("Shrunk 4.")
    expect(me.tiles.get_by_role("button", name="Fit")).to_be_hidden()


def test_the_shrink_warning_leads_to_a_budget(me):
    me.attach(CAT)
    me.budget(32)
    me.tiles.get_by_role("button", name="Use a budget of").click()
    expect(me.tiles.locator(".warn")).to_have_count(0)


def test_the_warning_of_gaps_leads_to_more_frames(me, tmp_path):
    me.attach(write_clip(tmp_path / "long.mp4", 600, size=(320, 192)))
    me.budget(16)
    expect(me.tiles.locator(".lead")).to_contain_text("budget of 16")
    expect(me.tiles.locator(".warn")).to_contain_text("without a frame")
    button = me.tiles.locator(".cures button")
    frame_count = int(button.get_attribute("value"))
    assert me.tiles.locator(".player time").count() < frame_count
    button.click()
    expect(me.tiles.locator(".player time")).to_have_count(frame_count)


def test_a_region_is_shown_as_received_while_it_is_chosen(me):
    me.attach(CAT)
    me.budget(8)
    expect(me.tiles.locator(".lead")).to_contain_text("budget of 8")
    viewer = me.tiles.locator("vlm-viewer")
    drag(me, viewer, np.array([30, 30]), np.array([420, 270]))
    received = np.asarray(picture(viewer), int)
    expect(viewer.locator(".status")).to_have_text("")
    me.press("As received")
    assert 1 < np.abs(received - np.asarray(picture(viewer), int)).mean() < 15


def test_a_closer_look_shows_every_answer_and_its_box_can_be_moved(me, script):
    script.write_text("A cat.")
    me.attach(CAT)
    me.ask("What?")
    expect(me.exchanges.locator(".under button:visible")).to_have_text(["Copy", "Retry", "Look closer", "More"])
    script.write_text("An eye.")
    me.press("Look closer")
    looks = me.part("closer").locator(".looks li")
    expect(looks.locator("p")).to_have_text(["A cat.", "An eye."])
    expect(me.part("closer").get_by_alt_text("The enlarged region")).to_be_in_viewport()
    me.wait()
    me.part("closer").get_by_text("Where it looked").first.click()
    expect(me.part("closer").locator(".places li p")).to_have_text(["An eye.", "An eye."])
    viewer = me.part("closer").locator("vlm-viewer")
    left, top, right, bottom = viewer.evaluate(
        "viewer => viewer.scene.layers[0].shapes[1].points.flat()"
    )  # the smaller
    middle = np.array([left + right, top + bottom]) / 2
    box = drag(me, viewer, middle, middle + 0.5 * ((225, 150) - middle) + 8)
    assert box[2] - box[0] == right - left
    assert box[3] - box[1] == bottom - top
    script.write_text("A nose.")
    me.press("Look here")
    expect(looks.locator("p")).to_have_text(["A cat.", "A nose."])
    expect(me.part("answer")).to_have_text("A nose.")
    expect(me.part("closer").locator(".places li p")).to_have_text(["An eye.", "An eye.", "A nose."])


def test_the_first_screen_names_the_families_and_suits_the_model(visit, url, tiny_model):
    me = visit(url)
    expect(me.page.locator("#showcase figcaption b")).to_have_text(
        ["Qwen3-VL", "Molmo2", "Idefics3 and SmolVLM", "Isaac"]
    )
    assert not re.search(r"GB free|\bloaded|released", me.page.locator("body").inner_text())
    examples = me.page.locator("#transcript .examples button:visible")
    expect(examples.nth(4)).to_contain_text("Draw boxes")
    me.choose(tiny_model("idefics3"))
    expect(examples.locator("b")).to_have_text(["Look closer", "Page to Markdown", "Find the moment"])
    phone = visit(url, 360, 740)
    expect(phone.box).to_be_in_viewport(ratio=1)
    expect(phone.page.locator("#showcase img").last).to_be_in_viewport()
    phone.open_tab("Compare")
    expect(phone.page.locator("#compare-message textarea")).to_be_in_viewport()
    phone.open_tab("Tiles")
    phone.page.locator("#lineup vlm-viewer").nth(3).scroll_into_view_if_needed()
    expect(phone.page.locator("#lineup-budget")).to_be_in_viewport(ratio=0.9)
