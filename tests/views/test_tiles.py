import pytest
from PIL import Image, ImageColor

from tests.support import SMOLVLM, clip_of, picture_of
from vlmdemo.families.catalog import find_release
from vlmdemo.families.plan import plan
from vlmdemo.media import Region, cut_region
from vlmdemo.views.detail import list_detail_warnings
from vlmdemo.views.painting import paint_scene
from vlmdemo.views.scene import PALETTE, build_scene
from vlmdemo.views.tile_layers import build_tile_layers

GREY = (128, 128, 128)
QWEN, MOLMO = "Qwen/Qwen3-VL-2B-Instruct", "allenai/Molmo2-4B"


def cut(model, media, budget=None):
    return plan(find_release(model).geometry, [media], budget)[0]


def layers(visual):
    return {layer["name"]: layer for layer in build_scene(visual, build_tile_layers(visual.layout))["layers"]}


def drawn(model, size, budget=None, without=""):
    visual = cut(model, picture_of(size), budget)
    shown = [layer for name, layer in layers(visual).items() if name != without]
    return paint_scene(build_scene(visual, shown), Image.new("RGB", size, GREY), 960), layers(visual).get("Global view")


def test_each_tile_is_outlined_where_it_lies():
    view, overview = drawn(SMOLVLM, (480, 320), 320)
    assert view.size == (960, 640)
    colours = [ImageColor.getrgb(colour) for colour in PALETTE[:4]]
    assert [view.getpixel(at) for at in ((478, 150), (481, 150), (478, 500), (481, 500))] == colours
    assert overview["shapes"][0]["first"] == 256


def test_each_crop_discards_its_half_of_the_overlap():
    shown = layers(cut(MOLMO, picture_of((644, 378))))
    assert [shape["label"] for shape in shown["Crops"]["shapes"]] == ["2", "3"]  # the global view is fed first
    margins = [shape["points"] for shape in shown["Discarded margins"]["shapes"]]
    assert margins == [[[322, 0], [378, 378]], [[266, 0], [322, 378]]]


@pytest.mark.parametrize(
    ("model", "media", "budget", "expected"),
    [
        (QWEN, picture_of((640, 480)), None, []),
        (QWEN, picture_of((4800, 3600)), 300, ["Shrunk 7.5 times: small text will be lost."]),
        (SMOLVLM, picture_of((200, 200)), None, ["Enlarged 10.2 times: the extra tokens carry no new detail."]),
        (SMOLVLM, picture_of((512, 256)), 64, ["Stretched 100% taller: shapes are distorted."]),
        (MOLMO, clip_of((378, 378), 10, 601), 324, ["Up to 20.0 s without a frame: anything briefer may be missed."]),
    ],
)
def test_warnings(model, media, budget, expected):
    assert list(map(str, list_detail_warnings(cut(model, media, budget)))) == expected


def test_only_the_overlap_of_crops_is_shaded():
    view, _ = drawn(MOLMO, (644, 378), without="Discarded margins")  # two crops, which share x from 266 to 378
    middles = [view.getpixel((round((14 + 28 * cell) * 960 / 644), 310)) for cell in range(2, 22)]
    assert [cell for cell, colour in enumerate(middles, 2) if colour != GREY and cell not in (9, 13)] == [10, 11, 12]


def test_a_patch_grid_has_a_line_between_every_two_tokens():
    view, overview = drawn(QWEN, (320, 320))
    assert [x for x in range(8, 952) if view.getpixel((x, 48))[0] > 160] == list(range(96, 960, 96))
    assert overview is None


@pytest.mark.parametrize("span", [(0, 10), (40, 50)])
def test_the_pruning_warning_counts_from_the_start_of_a_span(span):
    clip = cut_region(clip_of((320, 240), 10, 600), Region(span=span))
    (visual,) = plan(find_release(QWEN).geometry, [clip], None, pruning=0.99)
    (warning,) = [note for note in list_detail_warnings(visual) if note.kind == "pruning"]
    assert warning.text == "Pruning leaves only the first 0.5 s: lower the rate."
