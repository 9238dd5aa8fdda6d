"""The viewer, the Tiles tab and the views of an answer. Tiny models run, and say what the test wants said."""

import io
import json
import re
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageColor
from playwright.sync_api import expect

from tests.support import CAT, DATA, EXAMPLES, frame_number, numbered_frame, write_clip
from vlmdemo.views.scene import PALETTE

pytestmark = pytest.mark.browser

BLUE, MARK = (0, 0, 255), ImageColor.getrgb(PALETTE[0])


@pytest.fixture
def me(visit, url):
    return visit(url)


@pytest.fixture
def answered(me, script):
    def ask(path, text):
        script.write_text(text, encoding="utf-8")
        me.attach(path)
        me.ask("Where?")
        return me.part("viewers").locator("vlm-viewer")

    return ask


def picture(viewer):
    viewer.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    expect(viewer).to_have_attribute("aria-busy", "false")
    return Image.open(io.BytesIO(viewer.locator(".stage").screenshot())).convert("RGB")


def unfold(scope):
    """Show all the controls of the toolbar in a viewer or a tab, and return that scope."""
    button = scope.get_by_role("button", name="View options")
    if button.get_attribute("aria-expanded") == "false":
        button.click()
    return scope


def extent(image, colour):
    """The middle and the width of all that has this colour, or None."""
    rows, columns = np.nonzero(np.abs(np.asarray(image, int) - colour).max(-1) < 24)
    if not len(rows):
        return None
    return np.array([columns.min() + columns.max(), rows.min() + rows.max()]) / 2, columns.max() - columns.min()


def target(size=(1000, 500)):
    """Blue around (700, 150)."""
    image = Image.new("RGB", size, "grey")
    image.paste(BLUE, (680, 130, 720, 170))
    return image


def on_target(image):
    (blue, width), (mark, _) = extent(image, BLUE), extent(image, MARK)
    assert np.abs(blue - mark).max() <= 1.5
    return blue, width


def test_a_mark_stays_on_its_pixel_through_zoom_and_pan_and_in_the_png(me, answered, tmp_path):
    target().save(tmp_path / "target.png")
    viewer = answered(tmp_path / "target.png", '{"point_2d": [700, 300]}')
    spot, width = on_target(picture(viewer))
    for _ in range(2):
        viewer.locator(".stage").dblclick(position={"x": spot[0], "y": spot[1]})
    zoomed_spot, zoomed_width = on_target(picture(viewer))
    assert zoomed_width == pytest.approx(4 * width, abs=8)
    assert np.abs(zoomed_spot - spot).max() < 5  # it zooms about the pointer
    me.page.mouse.down()
    stage = viewer.locator(".stage").bounding_box()
    me.page.mouse.move(stage["x"] + spot[0] - 100, stage["y"] + spot[1] + 40)
    me.page.mouse.up()
    assert on_target(picture(viewer))[0] - zoomed_spot == pytest.approx([-100, 40], abs=2)

    viewer.get_by_role("button", name="Fit").click()
    with me.page.expect_download() as download:
        unfold(viewer).get_by_role("button", name="Download PNG").click()
    saved = Image.open(download.value.path()).convert("RGB")
    assert on_target(saved.crop((0, 0, 1200, 600)))[0] == pytest.approx([840, 180], abs=1.5)
    viewer.get_by_role("button", name="point").click()
    assert extent(picture(viewer), MARK) is None


@pytest.mark.quick
def test_a_mark_lands_right_on_a_rotated_phone_photo(me, answered, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    target((800, 1000)).rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif, quality=98)
    viewer = answered(tmp_path / "phone.jpg", '{"bbox_2d": [800, 100, 950, 200]}')
    viewer.get_by_label("Zoom in").click()
    viewer.locator(".stage").focus()
    for key in ["ArrowUp"] * 6 + ["ArrowRight"] * 3:
        me.page.keyboard.press(key)
    viewer.locator(".stage").blur()
    on_target(picture(viewer))
    with me.page.expect_download() as download:
        me.show("Marks")
    marks = json.loads(Path(download.value.path()).read_text())
    assert marks["inputs"] == [{"name": "phone.jpg", "width": 800, "height": 1000}]
    assert marks["marks"][0]["points"] == [[640, 100], [760, 200]]


@pytest.mark.parametrize("first_stamp", [0, 300])
def test_a_track_plays_at_the_right_time_and_leaves_a_trail(me, answered, tiny_model, tmp_path, first_stamp):
    me.choose(tiny_model("molmo2"))
    clip = write_clip(tmp_path / "clip.mp4", 50, size=(320, 192), stamps=range(first_stamp, first_stamp + 50))
    viewer = answered(clip, '<tracks coords="2.0 1 200 800;2.5 1 400 800;3.0 1 800 800"></tracks>')
    expect(viewer.locator(".player output")).to_have_text("2.00 s")

    def at(time):
        viewer.get_by_label("Time").fill(str(time))
        view = picture(viewer)
        assert frame_number(view) == int(time * 10)
        found = extent(view, MARK)
        return found and [(found[0][0] + side * found[1] / 2) / view.width for side in (-1, 1)]

    assert at(1.25) is None
    assert at(2.25) == pytest.approx([0.2, 0.31], abs=0.015)
    assert at(2.75) == pytest.approx([0.2, 0.61], abs=0.015)
    viewer.get_by_label("Play").click()
    expect(viewer.locator(".player output")).to_have_text("5.00 s")
    assert frame_number(picture(viewer)) == 49


def test_a_clip_that_the_browser_cannot_play_plays_as_pictures(me, tmp_path):
    with av.open(tmp_path / "old.avi", "w") as container:
        stream = container.add_stream("mjpeg", 10, width=160, height=96, pix_fmt="yuvj420p")
        for number in range(20):
            container.mux(stream.encode(av.VideoFrame.from_image(numbered_frame(number))))
    me.attach(tmp_path / "old.avi")
    viewer = me.tiles.locator("vlm-viewer")
    unfold(viewer).get_by_role("button", name="Tokens").click()
    viewer.get_by_role("button", name="As received").click()
    viewer.get_by_label("Play").click()
    expect(viewer.locator(".player output")).to_have_text("2.00 s")
    assert frame_number(picture(viewer)) == 19


def test_a_label_is_text_and_is_linked_to_its_mark(me, answered):
    label = "<img src=x onerror='throw 1'>"
    raw = f"See {json.dumps([{'point_2d': [500, 500], 'label': label}, {'point_2d': [100, 900], 'label': 'b'}])} here."
    viewer = answered(CAT, raw)
    expect(me.part("answer")).to_have_text(f"See {label}, b here.")
    expect(viewer.locator(".legend button").first).to_have_text(label)
    expect(me.exchanges.locator(".reply img")).to_have_count(0)
    viewer.locator(".stage").hover()
    expect(me.part("answer").locator(".lit")).to_have_text(label)
    assert extent(picture(viewer), ImageColor.getrgb(PALETTE[1]))
    me.part("answer").get_by_role("button").first.hover()
    assert not extent(picture(viewer), ImageColor.getrgb(PALETTE[1]))  # the other mark has faded
    me.show("Raw")
    expect(me.part("answer")).to_have_text(raw)


def test_marks_are_drawn_while_the_answer_streams(me, script):
    script.write_text('{"point_2d": [500, 500]} ' + "and so on " * 1500)
    me.setting("Answer length", 16_000)
    me.page.get_by_text("Answer settings").click()  # While they are open, the transcript has no room for a picture.
    me.attach(CAT)
    me.send("Where?")
    assert extent(picture(me.part("viewers").locator("vlm-viewer")), MARK)
    me.stop()
    expect(me.part("facts")).to_contain_text("stopped by you")


def test_a_task_is_sent_in_the_familys_words_or_refused(me, script, tiny_model):
    script.write_text("None.")
    me.attach(CAT)
    me.press("Detect")
    me.choose(tiny_model("molmo2"))
    expect(me.page.locator(".tasks p").first).to_contain_text("molmo2 cannot detect")
    me.box.fill("cats")
    me.box.press("Enter")
    expect(me.page.locator(".toast-wrap")).to_contain_text("Qwen3-VL and Isaac can")
    me.press("Point")
    expect(me.page.get_by_role("button", name="Detect")).to_have_count(0)
    me.ask("cats")
    expect(me.part("task")).to_have_text("Point")
    expect(me.page.locator(".tasks [aria-pressed=true]")).to_have_count(0)
    me.show("Prompt")
    expect(me.part("answer")).to_contain_text(re.compile(r"⟨<im_patch> × 196⟩.*Point to the cats\.", re.DOTALL))


def test_confidence_and_attention(me, answered):
    viewer = answered(CAT, "A cat sits.")
    me.show("Confidence")
    me.part("answer").locator("span").first.hover()
    expect(me.page.get_by_role("tooltip").locator("tr")).to_have_count(5)
    me.show("Attention")
    me.part("answer").locator(".attention span").nth(3).click()
    expect(me.part("answer").locator("[aria-current]")).to_have_text(["c", "a", "t"])
    expect(me.part("guide")).to_contain_text("does not explain")
    heated = picture(viewer)
    viewer.get_by_role("button", name="Attention for “cat”").click()
    assert np.abs(np.asarray(heated, int) - np.asarray(picture(viewer), int)).mean() > 10


def test_dropped_tokens_are_greyed_out(me, script):
    script.write_text("A ball.")
    me.attach(EXAMPLES / "ball.mp4")
    me.budget("released")
    me.page.locator("#pruning input[type=number]").fill("0.75")
    expect(me.tiles.locator(".cost")).to_have_text("275 visual tokens")
    me.ask("What?")
    expect(me.tiles.get_by_role("button", name="Dropped tokens")).to_be_visible()
    frames = me.tiles.locator(".player canvas")

    def greyness(at):
        shot = Image.open(io.BytesIO(frames.nth(at).screenshot())).convert("RGB")
        return (np.abs(np.asarray(shot, int) - (107, 114, 128)).max(-1) < 24).mean()

    picture(me.tiles.locator("vlm-viewer"))
    assert greyness(1) < 0.2 < 0.7 < greyness(4)


def test_the_tiles_tab_needs_no_model(me):
    fetched = []
    me.page.on("request", lambda request: fetched.append(request.url))
    me.open_tab("Tiles")
    lineup = me.page.locator("#lineup")
    viewers, costs = lineup.locator("vlm-viewer"), lineup.locator(".cost")
    expect(viewers).to_have_count(4)
    with me.page.expect_file_chooser() as chooser:
        me.press("Open a file")
    chooser.value.set_files(CAT)
    expect(costs).to_have_text(["126 tokens", "518 tokens", "832 tokens", "150 tokens"])
    expect(lineup.get_by_role("row", name="Prompt tokens").get_by_text("estimate")).to_have_count(3)
    expect(lineup.locator("pre")).to_contain_text("⟨<|image_pad|> × 126⟩")  # the tiny model has its tokenizer

    viewers.first.locator(".stage").hover(position={"x": 8, "y": 8})
    expect(viewers.locator(".readout")).to_have_text(
        [
            "Token 1: 32.2 × 33.3 ≈ 1,074 pixels",
            re.compile(r"Token 197: 19.6 × 22.2 ≈ 436 pixels\s+Token 1 \(global view\)"),
            re.compile(r"Token 1 \(crop 1\): 14.1 × 12.5 ≈ 176 pixels\s+Token 769 \(global view\)"),
            "Token 1: 30.1 × 30 ≈ 902 pixels",
        ]
    )
    lineup.get_by_role("button", name="Zoom in").click()
    me.budget(64)
    expect(costs).to_have_text(["60 tokens", "392 tokens", "64 tokens", "60 tokens"])
    expect(lineup.locator("vlm-viewer.zoomed")).to_have_count(4)
    expect(lineup).to_contain_text("Shrunk 1.6 times")

    crop = lineup.locator(".gallery img").first
    assert crop.evaluate("image => image.src") not in fetched
    lineup.locator("summary").first.click()
    expect(crop).to_have_js_property("naturalWidth", 320)
    originals = [picture(viewer) for viewer in viewers.all()]
    lineup.get_by_role("button", name="As received").click()
    for viewer, original in zip(viewers.all(), originals, strict=True):
        assert 0 < np.abs(np.asarray(picture(viewer), int) - np.asarray(original, int)).mean() < 6
    expect(viewers.locator(".status")).to_have_text([""] * 4)


def test_the_tiles_tab_has_one_toolbar_for_a_png_and_a_region(me, tmp_path):
    me.open_tab("Tiles")
    lineup = me.page.locator("#lineup")
    expect(lineup.locator("vlm-viewer[aria-busy=false]")).to_have_count(4)
    expect(lineup.locator("vlm-toolbar button:visible")).to_have_text(["As received", "Region", "+", "View"])
    saved = Image.open(me.downloaded(unfold(lineup).get_by_role("button", name="Download PNG"), tmp_path))
    assert saved.width >= 4 * 1200
    lineup.get_by_role("button", name="Region", exact=True).press("Enter")
    expect(lineup.locator(".region output")).to_contain_text(["visual tokens"] * 4)
    me.press("Ask in Chat")
    expect(me.tiles.locator("h3")).to_contain_text("Part of")


def test_an_arrow_key_opens_the_menu_of_models_to_add_and_adds_none(me):
    me.open_tab("Tiles")
    menu = me.page.get_by_label("Add a model")
    menu.press("ArrowDown")
    expect(me.page.locator("#lineup select:open")).to_have_count(1)
    assert menu.input_value() == ""


def test_a_mark_named_tokens_has_a_switch_of_its_own(answered):
    viewer = unfold(answered(CAT, '{"point_2d": [500, 500], "label": "Tokens"}'))
    viewer.locator(".switches").get_by_role("button", name="Tokens").click()
    viewer.locator(".legend").get_by_role("button", name="Tokens").click()
    expect(viewer.get_by_role("button", name="Tokens", pressed=True)).to_have_count(1)


def test_the_tiles_tab_shows_frame_pairs_and_names_a_bad_file(visit, url):
    me = visit(url, 360, 740)
    me.open_tab("Tiles")
    me.page.get_by_label("Input", exact=True).select_option(label="bunny.mp4")
    strips = me.page.locator("#lineup .player ol")
    expect(strips.first.locator("li").first).to_have_text("0.00 s0.60 s220 tokens")
    expect(strips.last.locator("time")).to_have_text(
        [f"{time} s" for time in ("0.00", "1.00", "2.00", "3.00", "4.00", "5.00", "5.24")]
    )
    me.page.get_by_role("tabpanel").locator("input[type=file]").set_input_files(DATA / "inputs" / "login_page.jpg")
    expect(me.page.locator("#lineup .problem")).to_contain_text("login_page.jpg is a web page")
    expect(strips).to_have_count(4)
    assert me.page.evaluate("document.documentElement.scrollWidth") == 360


def test_as_received_shows_the_frame_that_was_sent_with_its_own_time(me, tmp_path):
    me.attach(write_clip(tmp_path / "clip.mp4", 50, size=(320, 192)))
    me.budget(64)
    viewer = me.tiles.locator("vlm-viewer")
    expect(me.tiles.locator(".lead")).to_contain_text("64")
    unfold(viewer).get_by_role("button", name="Tokens").click()
    if (received := viewer.get_by_role("button", name="As received")).get_attribute("aria-pressed") == "false":
        received.click()
    sent = viewer.locator("time").nth(1).inner_text()
    viewer.get_by_label("Time").fill(str(round(float(sent[:-2]) + 0.2, 2)))
    expect(viewer.locator(".player output")).to_have_text(sent)
    assert frame_number(picture(viewer)) == round(10 * float(sent[:-2]))
    assert sent in me.downloaded(unfold(viewer).get_by_role("button", name="Download PNG"), tmp_path).name


def test_double_clicks_zoom_in_on_their_spot_in_a_portrait_picture(me, tmp_path):
    image = Image.new("RGB", (300, 1200), "grey")
    image.paste(BLUE, (236, 956, 244, 964))
    image.save(tmp_path / "tall.png")
    me.attach(tmp_path / "tall.png")
    viewer = me.tiles.locator("vlm-viewer")
    unfold(viewer).get_by_role("button", name="Tokens").click()
    (x, y), _ = extent(picture(viewer), BLUE)
    for _ in range(3):
        viewer.locator(".stage").dblclick(position={"x": x, "y": y})
    assert extent(picture(viewer), BLUE)[0] == pytest.approx([x, y], abs=10)


def test_play_in_the_tiles_tab_moves_every_viewer(me):
    me.open_tab("Tiles")
    me.page.get_by_label("Input", exact=True).select_option(label="bunny.mp4")
    me.page.locator("#lineup").get_by_label("Play").first.click()
    expect(me.page.locator("#lineup .player output")).to_have_text(["5.28 s"] * 4)


def test_the_budget_slider_tells_its_tokens(me):
    me.budget(512)
    expect(me.page.get_by_label("Budget slider").first).to_have_attribute("aria-valuetext", "512 visual tokens")


def test_a_pngs_legend_has_each_tracks_colour(me, answered, tiny_model, tmp_path):
    me.choose(tiny_model("molmo2"))
    clip = write_clip(tmp_path / "clip.mp4", 50, size=(320, 192))
    viewer = answered(clip, '<tracks coords="2.0 1 200 800 2 600 200;2.5 1 400 800 2 700 200">ducks</tracks>')
    saved = Image.open(me.downloaded(unfold(viewer).get_by_role("button", name="Download PNG"), tmp_path)).convert(
        "RGB"
    )
    legend = saved.crop((0, 720, saved.width, saved.height))
    assert all(extent(legend, ImageColor.getrgb(colour)) for colour in PALETTE[:2])
