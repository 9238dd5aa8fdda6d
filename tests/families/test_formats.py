"""The box formats of models outside the four families. The answers have the forms that their makers document."""

import ast
import io
import random
from contextlib import redirect_stdout
from dataclasses import replace

import pytest
from PIL import Image

from tests import processors
from tests.scripted_engine import MOLMO, QWEN, ScriptedEngine
from tests.support import CAT, SMOLVLM, conversation_of, picture_of, talk, user
from vlmdemo.chat.export.pieces import write_mark_parser
from vlmdemo.core.box_format import BOX_FORMATS
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Token
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.families.formats.table import FORMATS, choose_format, make_grounding
from vlmdemo.families.other import OTHER
from vlmdemo.families.other.layout import UnknownGeometry
from vlmdemo.families.plan import plan
from vlmdemo.families.request import Turn
from vlmdemo.media import cut_region, open_media, parse_region

SIZE = (2000, 1000)
BOX = ((250, 250), (1000, 750))

# A model's name, and how it writes `BOX` on a picture of `SIZE`.
ANSWERS = [
    ("Qwen3.5-9B", '```json\n[\n\t{"bbox_2d": [125, 250, 500, 750], "label": "mug"}\n]\n```'),
    ("Qwen2.5-VL-7B-Instruct", '[{"bbox_2d": [248.5, 252, 994, 756], "label": "mug"}]'),  # It sees 1988 × 1008.
    ("Qwen2-VL-7B-Instruct", "<|object_ref_start|>mug<|object_ref_end|><|box_start|>(125,250),(500,750)<|box_end|>"),
    ("Qwen2-VL-7B-Instruct", "mug(125,250),(500,750)"),
    ("gemini-2.5-flash", '```json\n[\n  {"box_2d": [250, 125, 750, 500], "label": "mug"}\n]\n```'),
    ("gemma-4-E2B-it", '[{"label": "mug", "box_2d": [250, 125, 750, 500]}]'),
    ("paligemma2-3b-mix-448", "<loc0256><loc0128><loc0768><loc0512> mug"),
    ("InternVL3-8B", "```\n<ref>mug</ref><box>[[125, 250, 500, 750]]</box>\n```"),
    ("InternVL3-8B", "mug[[125, 250, 500, 750]]"),
    ("unheard-of", '[{"bbox": [125, 250, 500, 750], "label": "mug"}]'),
]


def read(name, text, task="detect", box_format=None, size=SIZE, budget=None):
    grounding = make_grounding(OTHER, choose_format(None, [name]), box_format, task)
    return grounding.parse(text, plan(UnknownGeometry(), [picture_of(size)], budget))


@pytest.mark.parametrize(("name", "text"), ANSWERS)
def test_each_format_gives_the_same_box(name, text):
    answer = read(name, text)
    assert [(mark.kind, mark.points, mark.label) for mark in answer.marks] == [("box", BOX, "mug")]
    assert answer.prose.strip() == "mug"
    assert ("assumed to be xyxy/1000" in answer.note) == (name == "unheard-of")


@pytest.mark.parametrize(
    "coordinates",
    ["[[125,250,500,750]]", "[125, 250, 500, 750]", "(125,250,500,750)", "<125,250,500,750>"],
)
@pytest.mark.parametrize("markers", ["{}", "<|begin_of_box|>{}<|end_of_box|>"])
def test_glm_may_use_any_brackets_with_or_without_its_markers(coordinates, markers):
    answer = read("GLM-4.5V", f"The mug is at {markers.format(coordinates)}.")
    assert [mark.points for mark in answer.marks] == [BOX]
    assert answer.prose == "The mug is at box."


def test_several_objects_keep_their_own_labels():
    pali = read("paligemma", "<loc0000><loc0000><loc0512><loc0512> cat ; <loc0512><loc0512><loc1023><loc1023> dog")
    assert pali.prose == "cat, dog"
    intern = read("InternVL3", "cat[[0, 0, 10, 10], [20, 20, 30, 30]]\ndog[[5, 5, 9, 9]]")
    assert [mark.label for mark in intern.marks] == ["cat", "cat", "dog"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemini-2.5-pro", '[{"point": [500, 250], "label": "mug"}]'),
        ("unheard-of", '[{"point_2d": [250, 500], "label": "mug"}]'),
        ("unheard-of", "It is at (250, 500)."),
        ("paligemma", "<loc0256><loc0000><loc0768><loc0512> mug"),
        ("InternVL3", "mug[[0, 250, 500, 750]]"),
    ],
)
def test_point_gives_a_point_even_from_a_model_that_writes_only_boxes(name, text):
    assert [(mark.kind, mark.points) for mark in read(name, text, "point").marks] == [("point", ((500, 500),))]


def test_numbers_that_nobody_asked_for_stay_in_the_text():
    text = "Sorted, they are [1, 2, 3, 4], and the vertex is (2, 5)."
    assert read("unheard-of", text, task=None).marks == []
    assert read("GLM-4.5V", text, task=None).prose == text
    assert read("unheard-of", "[]", task=None).prose == "[]"
    assert read("unheard-of", '{"box": "cardboard", "point": "none"}', task=None).note == ""


@pytest.mark.parametrize(
    ("box_format", "numbers"),
    [
        ("xyxy/1", [0.125, 0.25, 0.5, 0.75]),
        ("yxyx/100", [25, 12.5, 75, 50]),
        ("xywh/1000", [125, 250, 375, 500]),
        ("xywh/pixels", [40, 40, 120, 80]),  # The budget shrinks the picture to 320 × 160.
    ],
)
@pytest.mark.parametrize("name", ["unheard-of", "gemini-3-pro", "Qwen2.5-VL-3B"])
def test_a_stated_format_wins(name, box_format, numbers):
    answer = read(name, f'[{{"bbox_2d": {numbers}}}]', box_format=box_format, budget=50)
    assert [mark.points for mark in answer.marks] == [BOX]
    assert answer.note == ""


def test_a_markup_that_fixes_its_numbers_is_not_changed_by_a_stated_format():
    pali = read("paligemma", "<loc0256><loc0128><loc0768><loc0512> mug", box_format="xywh/1")
    assert [mark.points for mark in pali.marks] == [BOX]
    assert resolve(MOLMO).get_grounding("xywh/1") is resolve(MOLMO).family.grounding


def test_qwen25_goes_by_a_measured_layout():
    (visual,) = plan(UnknownGeometry(), [picture_of(SIZE)], None)
    measured = replace(visual, layout=replace(visual.layout, basis="measured", resized=(1120, 560)))
    answer = make_grounding(OTHER, "qwen2.5", None, None).parse('{"bbox_2d": [140, 140, 560, 420]}', [measured])
    assert [mark.points for mark in answer.marks] == [BOX]


@pytest.mark.parametrize("size", [(2000, 1000), (451, 300), (30, 20), (6000, 4000), (350, 42)])
def test_qwen25s_rule_is_that_of_its_processor(size):
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    (visual,) = plan(UnknownGeometry(), [picture_of(size)], None)
    height, width = smart_resize(size[1], size[0], factor=28, min_pixels=3136, max_pixels=12_845_056)
    assert make_grounding(OTHER, "qwen2.5", None, None).measure_extent(visual) == (width, height)


@pytest.mark.parametrize(
    ("model_type", "names", "expected"),
    [
        ("qwen3_5_moe", ["mine"], "qwen3"),
        ("qwen2_5_vl", ["gemini-distilled"], "qwen2.5"),
        ("qwen2_vl", [], "qwen2"),
        ("gemma4", [], "gemini"),
        ("gemma3", [], "gemma3"),
        ("glm4v_moe", [], "glm"),
        ("glm46v", [], "glm"),
        (None, ["mine", "qwen2.5vl:7b"], "qwen2.5"),
        (None, ["qwen3-vl-plus"], "qwen3"),
        (None, ["medgemma-4b-it"], "gemma3"),
        (None, ["GLM-4.1V-9B-Thinking"], "glm"),
        (None, ["InternVL3_5-Qwen3-8B"], "internvl"),
        (None, ["llava-interleave-qwen-7b-hf"], "assumed"),
        ("llava_onevision", ["llava-onevision-qwen2-7b-ov-hf"], "assumed"),
        (None, ["gpt-5"], "assumed"),
    ],
)
def test_the_format_is_chosen_by_type_and_then_by_name(model_type, names, expected):
    assert choose_format(model_type, names) == expected


@pytest.mark.parametrize("name", [*FORMATS, "assumed"])
def test_any_text_cut_anywhere_gives_marks_inside_the_picture(name):
    chance = random.Random(0)
    visuals = plan(UnknownGeometry(), [picture_of(SIZE)], None)
    texts = [text for _, text in ANSWERS]
    for _ in range(300):
        text = "".join(piece[: chance.randint(0, len(piece) + 20)] for piece in chance.sample(texts, 3))
        task = chance.choice([None, "point", "detect"])
        grounding = make_grounding(OTHER, name, chance.choice([None, *BOX_FORMATS]), task)
        for mark in grounding.parse(text, visuals).marks:
            assert all(0 <= x <= SIZE[0] and 0 <= y <= SIZE[1] for x, y in mark.points)


def test_a_box_with_named_corners_is_not_dropped_unsaid():
    answer = read("gpt-4o", '[{"bbox": {"x1": 1, "y1": 2, "x2": 30, "y2": 40}}, {"box": [125, 250, 500, 750]}]')
    assert [mark.points for mark in answer.marks] == [BOX]
    assert "Left out as malformed or out of range: 1 mark" in answer.note


def test_fractions_under_an_assumed_format_get_a_hint():
    assert "try xyxy/1" in read("unheard-of", '[{"bbox_2d": [0.2, 0.1, 0.4, 0.4]}]').note
    assert "try xyxy/1" not in read("unheard-of", '[{"bbox_2d": [200, 100, 400, 400]}]').note


def test_a_model_that_sees_a_centre_crop_measures_that_crop(listing, fake_server, tmp_path, capsys):
    llava = processors.write_settings_files("llava-1.5", tmp_path)
    engine = Engine(listing(fake_server.entry(llava, box_format="xyxy/1")))
    fake_server.script = [{"content": "[0.0, 0.5, 1.0, 1.0]"}]
    (exchange,) = talk(conversation_of("far"), engine, replace(user("cat", CAT), task="detect")).threads[0]
    assert exchange.marks[0].bounds == pytest.approx((75, 150, 375, 300), abs=0.5)  # The cat is 451 × 300.
    capsys.readouterr()
    exec("import re\n" + write_mark_parser(exchange), {"answer": exchange.answer.text})
    assert ast.literal_eval(capsys.readouterr().out) == list(exchange.marks[0].points)


def test_a_cut_off_box_is_counted_and_not_drawn():
    for name, text in [("paligemma", "<loc0256><loc0128><loc07"), ("gemini", '[{"box_2d": [250, 125, 750, 5')]:
        answer = read(name, text)
        assert answer.marks == []
        assert "1 mark" in answer.note


def test_a_wrong_format_is_refused_with_the_rule(listing):
    with pytest.raises(UserError, match=r"an order .* a slash and a scale"):
        Options(box_format="xyxy")
    with pytest.raises(UserError, match="box_format is 'cxcywh/1'"):
        listing({"id": QWEN, "box_format": "cxcywh/1"})


def test_a_box_format_in_the_settings_lets_a_fine_tune_of_smolvlm_detect(listing):
    listing({"name": "tuned", "id": SMOLVLM, "box_format": "yxyx/100"})
    assert resolve(SMOLVLM).why_not("detect")
    assert resolve("tuned").why_not("detect") is None


@pytest.mark.parametrize("task", ["detect", "point"])
@pytest.mark.parametrize("box_format", [None, "yxyx/1000", "xywh/pixels"])
@pytest.mark.parametrize(("name", "text"), ANSWERS)
def test_an_exported_script_prints_the_same_pixels(listing, fake_server, tmp_path, name, text, box_format, task):
    listing(fake_server.entry(name))
    Image.new("RGB", (1300, 1600)).save(path := tmp_path / "large.png")
    (whole,) = open_media(path, Settings())
    question = Turn.from_user("mug", [cut_region(whole, parse_region("20,10,1220,1510"))], task)
    chat = talk(conversation_of("far", box_format=box_format), ScriptedEngine(text), question)
    exchange = chat.get_exchange(0)
    with redirect_stdout(printed := io.StringIO()):
        exec("import re\n" + write_mark_parser(exchange), {"answer": text})
    assert exchange.marks
    assert ast.literal_eval(printed.getvalue()) == [point for mark in exchange.marks for point in mark.points]


def test_a_local_model_is_asked_and_read_by_its_type(engine, tiny_model):
    question = replace(user("the cat", CAT), task="detect")
    chat = talk(conversation_of(tiny_model("qwen2_5_vl"), budget=50, max_new_tokens=2), engine, question)
    exchange = chat.get_exchange(0)
    assert "Locate every cat in the image" in exchange.answer.started.prompt
    (visual,) = exchange.visuals
    assert visual.layout.basis == "measured"
    width, height = visual.layout.resized
    exchange.answer.tokens[:] = [Token(1, f'[{{"bbox_2d": [0, {height / 2}, {width}, {height}]}}]', 0)]
    assert [mark.points for mark in exchange.marks] == [((0, 150), (451, 300))]
