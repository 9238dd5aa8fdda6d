"""Each family's answers to marks, and each task to the family's words."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import clip_of, picture_of
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, find_release
from vlmdemo.families.marks import Mention
from vlmdemo.families.plan import plan
from vlmdemo.families.request import Turn
from vlmdemo.views.answer_html import render_prose
from vlmdemo.views.mark_layers import build_mark_layers

QWEN, MOLMO, IDEFICS, ISAAC = map(find_release, ONE_OF_EACH_FAMILY)
WIDE, CLIP = picture_of((1280, 720)), clip_of((1280, 720), 30, 300)

# The answer, its inputs, and the marks as (kind, label, input, points, times).
EXAMPLES = {
    QWEN.id: [
        ('[{"bbox_2d": [100, 250, 500, 750], "label": "mug"}]', [WIDE], [("box", "mug", 0, [(128, 180), (640, 540)])]),
        (
            '[{"point_2d": [500, 100], "label": "point_1"}]',
            [picture_of((800, 600))],
            [("point", "point_1", 0, [(400, 60)])],
        ),
        (
            '{"bbox_2d": [0, 0, 1000, 1000], "label": "wall", "color": "grey"}',
            [picture_of((333, 777))],
            [("box", "wall", 0, [(0, 0), (333, 777)])],
        ),
        (
            '[{"time": 2.0, "bbox_2d": [0, 500, 250, 1000], "label": "dog"}]',
            [clip_of((1920, 1080), 30, 300)],
            [("box", "dog", 0, [(0, 540), (480, 1080)], [2.0])],
        ),
        (
            '[{"bbox_2d": [10, 20, 30, 40], "label": "a"}, {"bbox_2d": [50, 6',
            [picture_of((1000, 500))],
            [("box", "a", 0, [(10, 10), (30, 20)])],
        ),
        (
            '```json\n[\n\t{"bbox_2d": ["500", "750", "100", "250"]},\n\t{"bbox_2d": [100, 250, 500, 750]}\n]\n```',
            [WIDE],
            [("box", "", 0, [(128, 180), (640, 540)])],
        ),
        ('[{"bbox_2d": [1, 2, 3]}, {"point_2d": [1200, 5]}, {"bbox_3d": [1, 2, 3, 4]}] []', [WIDE], []),
        ('{"bbox_2d": [-20, 500, 1100, 1000], "label": "a}"}', [WIDE], [("box", "a}", 0, [(0, 360), (1280, 720)])]),
        ('{"time": 99, "point_2d": [1, 2]}', [CLIP], []),
        ('{"time": "00:02.50", "point_2d": [500, 500]}', [CLIP], [("point", "", 0, [(640, 360)], [2.5])]),
        ('{"point_2d": [500, 500], "name_en": "Tea", "name_fr": "Thé"}', [WIDE], [("point", "Tea", 0, [(640, 360)])]),
        (
            '[{"point_2d": [0, 0], "names": {"en": "Tea"}}, { {"point_2d": [500, 500], "names": {"en": "Milk"}}]',
            [WIDE],
            [("point", "Tea", 0, [(0, 0)]), ("point", "Milk", 0, [(640, 360)])],
        ),
        ('{"objects": [{"point_2d": [500, 500], "label": "a"}]}', [WIDE], [("point", "a", 0, [(640, 360)])]),
        ('{"point_2d": [500, 250]}', [picture_of((4000, 10))], [("point", "", 0, [(2000, 5)])]),  # padded to 20
    ],
    MOLMO.id: [
        (
            '<points coords="1 1 250 500 2 075 040">mugs</points>',
            [picture_of((800, 600))],
            [("point", "mugs", 0, [point]) for point in ((200, 300), (60, 24))],
        ),
        (
            'Counting the <points coords="1 1 100 200 2 500 500 3 1000 000">bolts</points> shows a total of 3.',
            [picture_of((1920, 1080))],
            [("point", "bolts", 0, [point]) for point in ((192, 216), (960, 540), (1920, 0))],
        ),
        (
            '<points alt="red van" coords="1 1 400 600">the van</points>',
            [picture_of((500, 500))],
            [("point", "the van", 0, [(200, 300)])],
        ),
        (
            '<points coords="1 1 500 250;3 2 100 900 3 750 125">kites</points>',
            [picture_of((640, 480)), WIDE, picture_of((1000, 2000))],
            [("point", "kites", at, [point]) for at, point in ((0, (320, 120)), (2, (100, 1800)), (2, (750, 250)))],
        ),
        (
            '<points coords="2.5 1 200 300;7.0 2 800 100">jumps</points>',
            [CLIP],
            [("point", "jumps", 0, [(256, 216)], [2.5]), ("point", "jumps", 0, [(1024, 72)], [7.0])],
        ),
        (
            '<tracks coords="0.0 1 100 500;0.5 1 150 500 2 900 250;1.0 2 850 250">ducks</tracks>',
            [CLIP],
            [
                ("track", "ducks", 0, [(128, 360), (192, 360)], [0.0, 0.5]),
                ("track", "ducks", 0, [(1152, 180), (1088, 180)], [0.5, 1.0]),
            ],
        ),
        (
            '<points coords="1 1 1200 300 2 500 500">x</points>',
            [picture_of((800, 600))],
            [("point", "x", 0, [(400, 300)])],
        ),
        ('<tracks coords="0.0 1 100 500;0.5 1 15', [CLIP], [("track", "", 0, [(128, 360)], [0.0])]),
        ('<points alt="a" coords="1 1 500 500\t7 2 1 1"/>', [WIDE], [("point", "a", 0, [(640, 360)])]),
        ("There are none.", [WIDE], []),
        ("No tracks available.", [CLIP], []),
    ],
    ISAAC.id: [
        ('<point mention="door handle"> (250,600) </point>', [WIDE], [("point", "door handle", 0, [(320, 432)])]),
        (
            'A <point_box mention="blue mug"> (120,340) (415,790) </point_box> sits there.',
            [WIDE],
            [("box", "blue mug", 0, [(154, 245), (531, 569)])],
        ),
        (
            '<polygon mention="roof"> (100,500) (500,90) (900,500) </polygon>',
            [WIDE],
            [("polygon", "roof", 0, [(128, 360), (640, 65), (1152, 360)])],
        ),
        (
            '<collection mention="bolt"> <point> (10,20) </point> <point mention="rusty bolt"> (990,1000) </point> '
            "</collection>",
            [WIDE],
            [("point", "bolt", 0, [(13, 14)]), ("point", "rusty bolt", 0, [(1267, 719)])],
        ),
        (
            '<point_box mention="R&amp;D > sign" t=1.5> (800,700) (200,100) </point_box>',
            [CLIP],
            [("box", "R&D > sign", 0, [(256, 72), (1024, 504)], [1.5])],
        ),
        (
            '<collection mention="cat" t=2> <point_box> (0,0) (1000,1000) </point_box> </collection>',
            [CLIP],
            [("box", "cat", 0, [(0, 0), (1279, 719)], [2.0])],
        ),
        ("<point> ( 1000 , 333 ) </point>", [WIDE], [("point", "", 0, [(1279, 240)])]),
        ("<point> (1200,333) </point>", [WIDE], []),
        ("<point_box> (500,500) (1100,1200) </point_box>", [WIDE], [("box", "", 0, [(640, 360), (1279, 719)])]),
        ('<collection mention="egg"> <point> (100,100) </point> <point> (30', [WIDE], [("point", "", 0, [(128, 72)])]),
        ("<point_box> (5,5) </point_box>", [WIDE], []),
        ("<point> (1.5,2) </point>", [WIDE], []),
        ("<POINT mention=a t=3>(500,500)</Point>", [WIDE], [("point", "a", 0, [(640, 360)])]),
    ],
}
CASES = [(model, *example) for model, examples in EXAMPLES.items() for example in examples]


def read(model, text, media):
    release = find_release(model)
    return release.family.grounding.parse(text, plan(release.geometry, media, None))


@pytest.mark.parametrize(("model", "text", "media", "expected"), CASES)
def test_examples(model, text, media, expected):
    found = [
        (mark.kind, mark.label, mark.input, list(mark.points), *([list(mark.times)] if mark.times else []))
        for mark in read(model, text, media).marks
    ]
    assert found == expected


@pytest.mark.parametrize(
    ("release", "text", "expected"),
    [
        (
            QWEN,
            'So: ```json\n[{"point_2d": [1, 2], "label": "a"}, {"point_2d": [3, 4], "label": "b"}]\n```',
            "So: a, b",
        ),
        (MOLMO, 'Counting the <points coords="1 1 100 200">bolts</points> gives 1.', "Counting the bolts gives 1."),
        (ISAAC, 'A <point mention="blue mug"> (120,340) </point> sits there.', "A blue mug sits there."),
        (QWEN, '[{"point_2d": [1, 2], "label": "a", "age": "9"}, {"point_2d": [1200, 4]}]', "a (age: 9)"),
        (QWEN, "```json\n[]\n```", "Nothing found."),
        (IDEFICS, "<point> (1,2) </point>", "<point> (1,2) </point>"),
    ],
)
def test_labels_stand_in_place_of_the_markup(release, text, expected):
    assert read(release.id, text, [WIDE]).prose == expected


def check_every_prefix(model, text, media):
    grounding, visuals = find_release(model).family.grounding, plan(find_release(model).geometry, media, None)
    for end in range(len(text) + 1):
        grounded = grounding.parse(text[:end], visuals)
        mentioned = [at for part in grounded.parts if isinstance(part, Mention) for at in part.marks]
        assert mentioned == list(range(len(grounded.marks)))
        assert render_prose(grounded).count('class="mention"') <= len(grounded.marks)
        for mark in grounded.marks:
            width, height = media[mark.input].size
            assert all(0 <= x <= width and 0 <= y <= height for x, y in mark.points)
            assert build_mark_layers(grounded.marks, mark.input)
        yield grounded.marks


@pytest.mark.parametrize(("model", "text", "media", "expected"), CASES)
def test_a_cut_answer_gives_only_points_of_the_whole(model, text, media, expected):
    whole = {point for mark in expected for point in mark[3]}
    for marks in check_every_prefix(model, text, media):
        assert {point for mark in marks for point in mark.points} <= whole


SLIPS = st.text(max_size=3) | st.sampled_from(
    [*'<>"{}[],;. \\\n', "9" * 30, "-1", "1e999", "NaN", "&#xd800;", "\\ud800"]
)


@settings(max_examples=150)
@given(
    st.sampled_from(CASES),
    st.sampled_from(CASES),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 3), SLIPS), max_size=4),
)
def test_no_prefix_of_a_damaged_answer_raises(case, other, slips):
    text = case[1] + other[1]
    for at, lost, added in slips:
        text = text[:at] + added + text[at + lost :]
    assert len(list(check_every_prefix(case[0], text, other[2]))) == len(text) + 1


@pytest.mark.parametrize(
    ("release", "task", "media", "text", "system"),
    [
        (
            QWEN,
            "detect",
            [WIDE],
            "Locate every instance that belongs to the following categories: 'mugs'. "
            "Report bbox coordinates in JSON format.",
            "",
        ),
        (
            QWEN,
            "point",
            [WIDE],
            "Locate the mugs in this image. Output the point coordinates in JSON format.",
            "",
        ),
        (MOLMO, "point", [WIDE], "Point to the mugs.", ""),
        (MOLMO, "point", [WIDE, WIDE], "Point to the mugs in all images.", ""),
        (MOLMO, "count", [WIDE], "How many mugs are there?", ""),
        (MOLMO, "track", [CLIP], "Track the mugs.", ""),
        (
            ISAAC,
            "detect",
            [WIDE],
            "Find the mugs.",
            "<hint>BOX</hint>\n\nYour goal is to segment out the following categories: mugs",
        ),
    ],
)
def test_each_family_is_asked_in_its_own_words(release, task, media, text, system):
    turns, sent = release.family.grounding.phrase_tasks([Turn.from_user("the mugs", tuple(media), task)], "")
    assert turns[0].text == text
    assert sent == system


@pytest.mark.parametrize(
    ("typed", "asked"),
    [
        ("All Stars sneakers", "the All Stars sneakers"),
        ("Every Day Fresh label", "the Every Day Fresh label"),
        ("The Eiffel Tower", "the Eiffel Tower"),
        ("all the All Stars sneakers", "the All Stars sneakers"),
        ("all Converse sneakers", "the Converse sneakers"),
        ("All mugs.", "the mugs"),
        ("All the mugs", "the mugs"),
        ("ALL THE MUGS", "the MUGS"),
        ("every mug?", "the mug"),
        ("all", "the all"),
    ],
)
def test_a_leading_article_is_dropped_unless_it_is_part_of_a_name(typed, asked):
    turns, _ = ISAAC.family.grounding.phrase_tasks([Turn.from_user(typed, (WIDE,), "detect")], "")
    assert turns[0].text == f"Find {asked}."


def test_isaacs_hints_share_one_tag():
    _, system = ISAAC.family.grounding.phrase_tasks(
        [Turn.from_user("eggs", (WIDE,), "count")], "<hint>THINK</hint> Be brief."
    )
    assert system == "<hint>POINT THINK</hint>\n\nBe brief."


def test_isaac_counts_and_reads_in_perceptrons_words():
    turns, _ = ISAAC.family.grounding.phrase_tasks([Turn.from_user("eggs", (WIDE,), "count")], "")
    _, system = ISAAC.family.grounding.phrase_tasks([Turn.from_user("", (WIDE,), "read")], "")
    assert turns[0].text == "How many eggs are there? Point to each."
    assert system.startswith("You are an OCR (Optical Character Recognition) system.")


def test_qwen_is_shown_the_form_of_a_timed_box():
    turns, _ = QWEN.family.grounding.phrase_tasks([Turn.from_user("dog", (CLIP,), "track")], "")
    assert turns[0].text.startswith('Given the query "dog", for each frame')
    assert '[{"time": 1.0, "bbox_2d": [x_min, y_min, x_max, y_max], "label": ""}, ' in turns[0].text


@pytest.mark.parametrize(
    ("release", "text", "media", "note"),
    [
        (QWEN, '[{"point_2d": [1, 2]}, {"point_2d": [1, 2, 3]}, {"bbox_3d": [1, 2]}]', WIDE, "Left out .*: 2 marks"),
        (QWEN, '[{"bbox_2d": [1, 2, 3]}]', WIDE, "Left out .*: 1 mark"),
        (QWEN, '[{"time": "at the end", "point_2d": [1, 2]}]', CLIP, "no time .*: 1 mark"),
        (QWEN, '[{"time": 99, "point_2d": [1, 2]}]', CLIP, "Left out .*: 1 mark"),
        (MOLMO, '<points coords="1 1 1200 300 2 500 500">x</points>', WIDE, "Left out .*: 1 mark"),
        (MOLMO, '<points coords="4 1 100 300 2 500 500">x</points>', WIDE, "Left out .*: 2 marks"),
        (MOLMO, '<tracks coords="0.0 1 100 500;99.0 1 150 500">x</tracks>', CLIP, "Left out .*: 1 mark"),
        (MOLMO, '<point x="61.5" y="40.4" alt="cup">cup</point>', WIDE, "Left out .*: 1 mark"),
        (ISAAC, "<point_box> (5,5) </point_box> <point> (1,2) </point>", WIDE, "Left out .*: 1 mark"),
        (ISAAC, "<point> (1200,1500) </point> <point> (1,2) </point>", WIDE, "Left out .*: 1 mark"),
        (ISAAC, "<point> (-5,20) </point>", WIDE, "Left out .*: 1 mark"),
        (ISAAC, "<point_box> (1100,0) (1300,500) </point_box>", WIDE, "Left out .*: 1 mark"),
        (ISAAC, "<polygon> (0,1100) (500,1100) (200,1400) </polygon>", WIDE, "Left out .*: 1 mark"),
        (ISAAC, "<point t=soon> (1,2) </point>", CLIP, "no time .*: 1 mark"),
        (MOLMO, '<points coords="1 1 100 300">x</points>', WIDE, "^$"),
    ],
)
def test_what_is_left_out_or_cannot_be_timed_gets_a_note(release, text, media, note):
    assert re.search(note, read(release.id, text, [media]).note)
