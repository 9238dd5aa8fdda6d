"""Marks and attention as layers and as HTML."""

import json
import re
from html import unescape

import pytest
from PIL import Image, ImageColor

from tests.support import clip_of, picture_of
from vlmdemo.engine.answer import Attention, Token
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, find_release
from vlmdemo.families.heat import spread_global_view
from vlmdemo.families.marks import GroundedAnswer, Mark
from vlmdemo.families.plan import plan
from vlmdemo.views.answer_html import render_prose, render_token_spans
from vlmdemo.views.mark_layers import build_mark_layers
from vlmdemo.views.painting import paint_scene
from vlmdemo.views.scene import PALETTE, build_scene
from vlmdemo.views.token_layers import build_attention_layers
from vlmdemo.views.viewer_html import render_viewer_tag


def cut(model, media):
    return plan(find_release(model).geometry, [media], None)[0]


@pytest.mark.parametrize("model", ONE_OF_EACH_FAMILY)
def test_a_tokens_attention_lights_its_own_rectangle(model):
    visual = cut(model, picture_of((900, 600)))
    layout, first = visual.layout, 0
    assert sum(map(sum, spread_global_view(layout, [1.0] * layout.visual_tokens))) == pytest.approx(
        layout.visual_tokens
    )
    for grid in layout.grids:
        weights = [0.0] * layout.visual_tokens
        weights[first + 2 * grid.columns + 5] = 1.0
        first += grid.tokens
        view = paint_scene(
            build_scene(visual, build_attention_layers([visual], Attention((weights,)))), Image.new("RGB", (9, 6)), 900
        )
        left, top, right, bottom = view.convert("L").point(lambda value: 255 * (value > 90)).getbbox()
        assert grid.xs[5] <= (left + right) / 2 <= grid.xs[6]
        assert grid.ys[2] <= (top + bottom) / 2 <= grid.ys[3]


def test_a_mark_is_painted_on_its_pixel_and_at_its_time():
    visual = cut(ONE_OF_EACH_FAMILY[1], clip_of((480, 320), 10, 50))
    drawn = build_scene(visual, build_mark_layers([Mark("point", ((120, 200),), "", 0, (2.0,))], 0))
    colours = [paint_scene(drawn, Image.new("RGB", (3, 2)), 960, time).getpixel((240, 400)) for time in (1.0, 2.0, 3.0)]
    assert colours == [(0, 0, 0), ImageColor.getrgb(PALETTE[0]), (0, 0, 0)]


def test_a_track_is_painted_on_no_frame_before_it_begins():
    visual = cut(ONE_OF_EACH_FAMILY[1], clip_of((480, 320), 10, 50))
    track = Mark("track", ((120, 200), (160, 200)), "", 0, (2.0, 2.5))
    scene = build_scene(visual, build_mark_layers([track], 0))
    black = Image.new("RGB", (3, 2))
    assert paint_scene(scene, black, time=1.0).getbbox() is None
    assert paint_scene(scene, black, time=2.0).getbbox() is not None


def test_a_moving_box_has_no_trail_while_it_is_hidden():
    boxes = [Mark("box", ((time, 0), (time + 9, 9)), "cat", 0, (time,)) for time in (1, 2, 3, 9, 10)]
    shapes = build_mark_layers(boxes, 0)[0]["shapes"]
    assert [shape["times"] for shape in shapes if shape["kind"] == "track"] == [[1, 2, 3], [9, 10]]


def test_no_trail_bridges_the_time_that_an_object_is_hidden():
    track = Mark("track", ((0, 0), (1, 1), (5, 5), (6, 6)), "duck", 0, (0.0, 0.5, 3.0, 3.5))
    assert [shape["span"] for shape in build_mark_layers([track], 0)[0]["shapes"]] == [[-0.25, 0.75], [2.75, 3.75]]


def test_a_short_last_gap_does_not_break_a_track():
    times = (*(at / 2 for at in range(13)), 6.1)
    track = Mark("track", tuple((at, at) for at in range(14)), "duck", 0, times)
    ((start, end),) = [shape["span"] for shape in build_mark_layers([track], 0)[0]["shapes"]]
    assert start == -0.25
    assert end == pytest.approx(6.35)


def test_many_labels_share_one_layer():
    marks = [Mark("point", ((at, at),), str(at), 0) for at in range(50)]
    assert [(layer["name"], layer["on"]) for layer in build_mark_layers(marks, 0)] == [
        ("Marks", True),
        ("Labels", False),
    ]


def test_points_are_counted_across_inputs_and_each_track_has_a_colour():
    points = [Mark("point", ((at, at),), "kite", at // 2) for at in range(3)]
    assert [shape["label"] for shape in build_mark_layers(points, 1)[0]["shapes"]] == ["kite 3"]
    tracks = [Mark("track", ((at, at),), "duck", 0, (0.0,)) for at in range(2)]
    assert [shape["colour"] for shape in build_mark_layers(tracks, 0)[0]["shapes"]] == list(PALETTE[:2])


@pytest.mark.parametrize(("before", "after"), [("", ""), ("\ue0000\ue001 **", "**"), ('[a](http://a.invalid "', '")')])
def test_a_label_stays_text_wherever_it_stands(before, after):
    grounded = GroundedAnswer([before])
    grounded.add_mention('"><img src=x> *a*', [Mark("point", ((1, 1),), "", 0)])
    grounded.parts.append(after)
    html = render_prose(grounded)
    assert "<img" not in html
    assert "<em" not in html
    assert html.count('class="mention"') == 1


def test_a_scene_survives_its_tag():
    drawn = {"name": "'\"><b>&amp;"}
    assert (
        json.loads(
            unescape(re.fullmatch(r"<vlm-viewer scene='([^'<]*)' link=\"\"></vlm-viewer>", render_viewer_tag(drawn))[1])
        )
        == drawn
    )


def test_a_word_of_several_tokens_is_chosen_as_one():
    tokens = [
        Token(0, text, 0.0, chance) for text, chance in [("A", 1), (" tab", 1), ("by", 1), ("", 0.2), ("猫", 0.9)]
    ]
    assert re.findall(r'data-word="(\d)".*?--p:([\d.]+)', render_token_spans(tokens)) == [
        ("0", "1.0000"),
        ("1", "1.0000"),
        ("1", "1.0000"),
        ("3", "0.2000"),
    ]
