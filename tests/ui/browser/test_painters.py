"""The browser and Pillow each draw scenes. They must draw the same."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.support import CAT, user
from tests.views.test_badges import (
    PRINT_BOX,
    assert_print_and_lines_show,
    draw_stroke,
    make_page_scene,
    make_tiled_scene,
)
from vlmdemo.families.catalog import find_release
from vlmdemo.families.layout import Crop, Layout, Visual
from vlmdemo.families.marks import Mark
from vlmdemo.families.plan import plan
from vlmdemo.views.mark_layers import build_mark_layers
from vlmdemo.views.painting import paint_scene_at_size
from vlmdemo.views.scene import build_scene
from vlmdemo.views.tile_layers import build_tile_layers
from vlmdemo.views.viewer_html import STATIC

pytestmark = pytest.mark.browser

SIZE, TIME = (960, 640), 0.5
MARKS = [
    Mark("box", ((40, 40), (200, 150)), "", 0),
    Mark("point", ((300, 60),), "", 0),
    Mark("polygon", ((60, 200), (160, 180), (120, 280)), "", 0),
    Mark("track", ((250, 150), (420, 270)), "", 0, (0.0, 1.0)),
]
DRAW = """async ([scene, [width, height], time, source]) => {
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const picture = Object.assign(new Image(), { src: source });
  await picture.decode();
  const { x, y } = Paint.fit(scene, [width, height]);
  const view = { x, y, unit: width / 240, time, group: 0, isOn: (layer) => layer.on, lit: new Set(), bare: true };
  Paint.scene(canvas.getContext("2d"), scene, picture, view);
  return canvas.toDataURL();
}"""


@pytest.mark.parametrize("crop_box", [(0, -75, 451, 376), (-100, 0, 551, 300), (75, 0, 375, 300)])
def test_both_painters_draw_padding_and_what_is_cropped_away_alike(browser, crop_box):
    (media,) = user("", CAT).media
    layout = Layout(media.size, (336, 224), (Crop(crop_box, (336, 336)),), (), setting=0, basis="measured")
    layers = [*build_tile_layers(layout), *build_mark_layers(MARKS[:1], 0)]
    assert_painted_alike(browser, build_scene(Visual(media, layout, released_tokens=0), layers))


@pytest.mark.parametrize("what", ["tiles", *range(len(MARKS))])
def test_both_painters_draw_one_scene_alike(browser, what):
    (visual,) = plan(find_release("allenai/Molmo2-4B").geometry, user("", CAT).media, None)
    drawn = build_scene(
        visual, build_tile_layers(visual.layout) if what == "tiles" else build_mark_layers([MARKS[what]], 0)
    )
    assert_painted_alike(browser, drawn)


def test_the_browser_too_keeps_a_badge_off_print_unless_its_mark_is_lit(browser):
    scene, _ = make_page_scene()
    page = browser.new_page()
    for name in ("badges.js", "paint.js"):
        page.add_script_tag(path=STATIC / name)
    covered = page.evaluate(
        """([scene, [left, top, right, bottom]]) => [[], [0], null].map((lit) => {
          const makeCanvas = () => Object.assign(document.createElement("canvas"), { width: 600, height: 400 });
          const [picture, canvas] = [makeCanvas(), makeCanvas()];
          const [paper, pen] = [picture.getContext("2d"), canvas.getContext("2d")];
          Object.assign(paper, { fillStyle: "white" }).fillRect(0, 0, 600, 400);
          paper.fillStyle = "black";
          const rows = lit ? [0, 400] : [top, bottom];
          for (let x = 0; x < 600; x += 6) paper.fillRect(x, rows[0], 1, rows[1] - rows[0]);
          const written = [];
          pen.fillText = (text, x, y) => written.push(y);
          const view = { ...Paint.fit(scene, [600, 400]), unit: 2, isOn: () => true, lit: new Set(lit) };
          Paint.scene(pen, scene, picture, view);
          return written.map((y) => top < y && y < bottom);
        })""",
        [scene, PRINT_BOX],
    )
    page.close()
    assert covered == [[], [True], [False]]  # Print all over, the same with the mark lit, and print only above it.


@pytest.mark.parametrize(("paper", "ink"), [("white", "black"), ("black", "white")])
def test_the_browser_too_lets_print_show_through_a_crops_line(browser, paper, ink):
    image = draw_stroke(paper, ink)
    assert_print_and_lines_show(paint_in_browser(browser, make_tiled_scene(), image, image.size), paper)


def paint_in_browser(browser, drawn, image, size):
    image.save(file := io.BytesIO(), "PNG")
    source = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    page = browser.new_page()
    for name in ("badges.js", "paint.js"):
        page.add_script_tag(path=STATIC / name)
    painted = page.evaluate(DRAW, [drawn, size, TIME, source])
    page.close()
    return Image.open(io.BytesIO(base64.b64decode(painted.partition(",")[2])))


def assert_painted_alike(browser, drawn):
    for shape in (shape for layer in drawn["layers"] for shape in layer["shapes"]):
        shape["label"] = ""  # fonts differ
    white = Image.new("RGB", (8, 8), "white")
    theirs = paint_in_browser(browser, drawn, white, SIZE)
    ours = paint_scene_at_size(drawn, white, SIZE, TIME)
    # Blurred, since only the browser smooths its edges.
    ours, theirs = (
        255 - np.asarray(each.convert("RGB").filter(ImageFilter.BoxBlur(3)), float) for each in (ours, theirs)
    )
    assert abs(ours - theirs).sum() < 0.25 * theirs.sum()
