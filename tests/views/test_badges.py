"""Labels are painted only where they cover no print, and a layout's lines let it show through."""

import numpy as np
import pytest
from PIL import Image, ImageColor, ImageDraw

from tests.support import picture_of
from vlmdemo.families.layout import Crop, Layout, Visual
from vlmdemo.families.marks import Mark
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.views.mark_layers import build_mark_layers
from vlmdemo.views.painting import paint_scene
from vlmdemo.views.scene import PALETTE, build_scene
from vlmdemo.views.tile_layers import build_tile_layers

SIZE = (600, 400)
PRINT_BOX = (0, 100, 600, 196)  # It ends just above the mark, where a label would go first.


def make_page_scene(print_box=PRINT_BOX):
    """Return a scene with one labelled box, and its page, on which thin strokes stand for print."""
    image = Image.new("RGB", SIZE, "white")
    left, top, right, bottom = print_box
    for x in range(left, right, 6):
        ImageDraw.Draw(image).line((x, top, x, bottom), fill="black")
    marks = [Mark("box", ((200, 200), (400, 260)), "total", 0)]
    return build_scene(plan_without_tokens(picture_of(SIZE)), build_mark_layers(marks, 0)), image


def find_coloured_rows(scene, image):
    pixels = np.asarray(paint_scene(scene, image, SIZE[0]))
    rows = np.flatnonzero((pixels == ImageColor.getrgb(PALETTE[0])).all(axis=2).any(axis=1))
    return rows.min(), rows.max()


def test_a_label_goes_above_its_box_on_blank_paper():
    top, bottom = find_coloured_rows(*make_page_scene(print_box=(0, 0, 0, 0)))
    assert top < 190
    assert bottom < 265


def test_a_label_moves_away_from_print():
    scene, image = make_page_scene()
    top, _ = find_coloured_rows(scene, image)
    assert top > PRINT_BOX[3]
    assert paint_scene(scene, image, SIZE[0]).getpixel((412, 200)) == ImageColor.getrgb(PALETTE[0])  # On the right.


def test_a_label_is_left_out_where_all_is_print():
    top, bottom = find_coloured_rows(*make_page_scene(print_box=(0, 0, *SIZE)))
    assert top > 195
    assert bottom < 265


def make_tiled_scene():
    """Return a scene of two crops side by side, whose lines run down the middle."""
    crops = (Crop((0, 0, 300, 400), (300, 400)), Crop((300, 0, 600, 400), (300, 400)))
    layout = Layout(SIZE, SIZE, crops, (), setting=0, basis="measured")
    return build_scene(Visual(picture_of(SIZE), layout, released_tokens=0), build_tile_layers(layout))


def draw_stroke(paper, ink):
    """Return a picture with one stroke of print, which crosses the lines of `make_tiled_scene`."""
    image = Image.new("RGB", SIZE, paper)
    ImageDraw.Draw(image).rectangle((0, 198, 600, 202), fill=ink)
    return image


def assert_print_and_lines_show(painted, paper):
    levels = np.asarray(painted.convert("L"), int)
    assert abs(levels[200] - levels[196]).min() > 170  # The print differs from its paper, under the lines too.
    change = abs(np.asarray(painted.convert("RGB"), int)[100, 295:305] - ImageColor.getrgb(paper))
    assert change.max() > 200


@pytest.mark.parametrize(("paper", "ink"), [("white", "black"), ("black", "white")])
def test_print_shows_through_a_crops_line(paper, ink):
    assert_print_and_lines_show(paint_scene(make_tiled_scene(), draw_stroke(paper, ink), SIZE[0]), paper)
