from PIL import Image

from tests.support import SMOLVLM, picture_of
from vlmdemo.catalog import find_release
from vlmdemo.families.plan import plan
from vlmdemo.views.drawing import PALETTE
from vlmdemo.views.tiles import draw_overview, draw_tiles

GREY = (128, 128, 128)


def drawn(model, size, budget=None):
    (visual,) = plan(find_release(model).geometry, [picture_of(size)], budget)
    image = Image.new("RGB", size, GREY)
    return draw_tiles(image, visual, 960), draw_overview(image, visual)


def test_each_tile_is_outlined_where_it_lies():
    view, overview = drawn(SMOLVLM, (480, 320), 320)
    assert view.size == (960, 640)
    assert [view.getpixel(at) for at in ((478, 150), (481, 150), (478, 500), (481, 500))] == list(PALETTE[:4])
    assert overview.width == overview.height


def test_only_the_overlap_of_crops_is_shaded():
    view, _ = drawn("allenai/Molmo2-4B", (644, 378))  # two crops, which share x from 266 to 378
    middles = [view.getpixel((round((14 + 28 * cell) * 960 / 644), 310)) for cell in range(2, 22)]
    assert [cell for cell, colour in enumerate(middles, 2) if colour != GREY and cell not in (9, 13)] == [10, 11, 12]


def test_a_patch_grid_has_a_line_between_every_two_tokens():
    view, overview = drawn("Qwen/Qwen3-VL-2B-Instruct", (320, 320))
    assert [x for x in range(8, 952) if view.getpixel((x, 48))[0] > 160] == list(range(96, 960, 96))
    assert overview is None
