"""The pictures and figures of layouts that are measured, estimated or unknown."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.support import clip_of, picture_of
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.families.layout import Crop, Layout, Visual
from vlmdemo.families.other import OTHER, measuring
from vlmdemo.families.other.layout import UnknownGeometry
from vlmdemo.families.plan import find_min_budget, plan
from vlmdemo.media import Region, cut_region, open_media
from vlmdemo.views.detail import compute_scale, format_cost, list_detail_warnings, render_detail_chart
from vlmdemo.views.painting import paint_scene
from vlmdemo.views.scene import build_scene
from vlmdemo.views.sheet import paint_tiles_sheet
from vlmdemo.views.tile_layers import build_tile_layers

RED = (255, 0, 0)


def cut(model, media, budget=None):
    return plan(resolve(model).geometry, [media], budget)[0]


def scene_of(visual, on=True):
    return build_scene(visual, build_tile_layers(visual.layout, on))


def shapes_of(scene):
    return {layer["name"]: [shape.get("points") for shape in layer["shapes"]] for layer in scene["layers"]}


def test_a_centre_crop_dims_both_sides(settings_only):
    scene = scene_of(cut(settings_only("llava-1.5"), picture_of((960, 480))))
    assert shapes_of(scene)["Cropped away"] == [[[0, 0], [240, 480]], [[720, 0], [960, 480]]]
    view = paint_scene(scene, Image.new("RGB", (8, 4), RED))
    assert [view.getpixel((x, 10))[0] > 200 for x in (5, 235, 250, 710, 725, 955)] == [0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(("size", "picture_box"), [((960, 480), (0, 240, 960, 720)), ((480, 960), (240, 0, 720, 960))])
def test_the_drawing_grows_to_hold_padding_on_any_side(settings_only, size, picture_box):
    scene = scene_of(cut(settings_only("padded-square"), picture_of(size)))
    assert len(shapes_of(scene)["Padding"]) == 2
    pixels = np.asarray(paint_scene(scene, Image.new("RGB", (8, 8), RED)))
    is_red = Image.fromarray((pixels == RED).all(axis=-1))
    assert is_red.size == (960, 960)
    assert is_red.getbbox() == pytest.approx(picture_box, abs=2)


def test_padding_that_is_switched_off_takes_no_room(settings_only):
    scene = scene_of(cut(settings_only("padded-square"), picture_of((960, 480))), on=False)
    assert (scene["canvas"], scene.get("origin")) == ((960, 480), None)


def test_a_regions_padding_lies_around_it_in_the_whole(settings_only):
    region = cut_region(picture_of((1000, 1000)), Region(box=(200, 50, 760, 330)))
    scene = scene_of(cut(settings_only("padded-square"), region))
    assert shapes_of(scene)["Padding"] == [[[200, -90], [760, 50]], [[200, 330], [760, 470]]]
    assert (scene["origin"], scene["canvas"]) == ((0, -90), (1000, 1090))


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("gemma-3", {"Tokens"}),
        ("tiles-by-aspect", {"Tokens", "Global view", "Crops"}),
        ("resampler", set()),
        ("standardized", set()),
    ],
)
def test_only_what_is_known_is_drawn(settings_only, name, layers):
    assert set(shapes_of(scene_of(cut(settings_only(name), picture_of((1001, 667)))))) == layers


def test_a_sheet_shows_a_global_view_that_has_no_grid(tmp_path):
    Image.new("RGB", (400, 100), RED).save(tmp_path / "red.png")
    (media,) = open_media(tmp_path / "red.png")
    tiles = tuple(Crop((left, 0, left + 200, 100), (200, 100)) for left in (0, 200))
    padded_view = Crop((0, -150, 400, 250), (100, 100), overview=True)
    layout = Layout((400, 100), (400, 100), (*tiles, padded_view), (), setting=0, tiling=(1, 2), basis="measured")
    sheet = paint_tiles_sheet(Visual(media, layout, released_tokens=0), "model")
    left, top, right, bottom = Image.fromarray((np.asarray(sheet)[:, 980:] == RED).all(axis=-1)).getbbox()
    assert (right - left, bottom - top) == pytest.approx((288, 72), abs=2)


def test_a_clip_with_unknown_tokens_is_not_said_to_be_pruned():
    (visual,) = plan(UnknownGeometry(), [clip_of((320, 240), 10, 50)], None)
    assert visual.layout.group_count > 1
    assert list_detail_warnings(visual) == []


def test_detail_that_was_lost_before_sending_does_not_come_back():
    layout = Layout((1000, 1000), (896, 896), (), (), setting=0, basis="measured", sent=(250, 250))
    assert compute_scale(Visual(picture_of((1000, 1000)), layout, released_tokens=0)) == 0.25


def test_a_cost_says_how_well_it_is_known():
    (unknown,) = plan(UnknownGeometry(), [picture_of((640, 480))], None)
    estimated = replace(unknown, layout=replace(unknown.layout, basis="estimated", token_count=258))
    assert [format_cost(unknown), format_cost(estimated)] == ["tokens unknown", "about 258 tokens"]


def test_the_chart_leaves_out_what_is_unknown_and_counts_what_is_cropped_away(settings_only):
    media = picture_of((1344, 336))
    checkpoints = [
        Checkpoint(id="hosted", family=OTHER, geometry=UnknownGeometry()),
        resolve(settings_only("llava-1.5")),
    ]
    plans = [(checkpoint, plan(checkpoint.geometry, [media], None)[0]) for checkpoint in checkpoints]
    assert render_detail_chart(plans[:1]) == ""
    assert "hosted" not in render_detail_chart(plans)
    assert "llava-1.5: 576, 50%" in render_detail_chart(plans)  # A quarter of the pixels is half of each side.


def test_the_chart_and_the_suggested_budget_measure_few_layouts(settings_only):
    checkpoint, media = resolve(settings_only("merged-patches")), picture_of((802, 601))
    before = measuring.find_crops.cache_info().misses
    render_detail_chart([(checkpoint, plan(checkpoint.geometry, [media], None)[0])])
    budget = find_min_budget(checkpoint.geometry, media, scale=0.6)
    assert measuring.find_crops.cache_info().misses - before <= 8
    assert 0.6 <= compute_scale(plan(checkpoint.geometry, [media], budget)[0]) < 0.7
