"""Tables in the layouts of benchmarks, fine-tuning files and labelling tools, from `tests/data/tables`."""

import json
import re

import pytest

from tests.support import DATA
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.sources import read_source
from vlmdemo.evals.scoring.scorer import ScoringContext, score_answer

TABLES = DATA / "tables"
CASES = json.loads((TABLES / "expected.json").read_text(encoding="utf-8"))
# These stop, and name the option with which they can be read.
LABEL_FORMATS = {"box_in_thousandths.jsonl": "xyxy/1000"}


def read(name, **choices):
    arguments = CASES[name].get("args", {}) | choices
    fields = arguments.pop("fields", [])
    fields = json.dumps(fields) if isinstance(fields, dict) else ", ".join(fields)
    return read_source(TABLES / name, BatchSpec(fields=fields, **arguments), TABLES / "out")


def cases_with(key):
    return [name for name, case in CASES.items() if key in case]


@pytest.mark.parametrize("name", cases_with("questions"))
def test_the_questions_are_those_that_the_author_meant(name):
    questions = read(name, label_format=LABEL_FORMATS.get(name)).questions
    for question, (file, prompt, answers, *options) in zip(questions, CASES[name]["questions"], strict=True):
        assert question.picture or question.path.is_file()
        assert file in (None, question.file)
        assert question.prompt.splitlines()[0] == prompt
        assert [list(question.options)] == (options or [[]])
        if question.task:
            assert json.loads(question.expected[0]) == [pytest.approx(place, abs=0.1) for place in answers[0]]
        else:
            assert list(question.expected) == answers


@pytest.mark.parametrize("name", cases_with("count"))
def test_the_number_of_questions(name):
    assert len(read(name).questions) == CASES[name]["count"]


@pytest.mark.parametrize("name", cases_with("right_replies"))
def test_right_replies_score_as_right(name):
    for question, reply in zip(read(name).questions, CASES[name]["right_replies"], strict=True):
        assert score_answer(reply, question.expected, ScoringContext(question.prompt))["correct"] == 1


@pytest.mark.parametrize("name", LABEL_FORMATS)
def test_boxes_that_cannot_be_corners_in_pixels_stop_the_batch(name):
    with pytest.raises(UserError, match=f"row 1: its bbox.*{CASES[name].get('says', '')}.*--label-format"):
        read(name)


def test_thousandths_are_converted_to_pixels():
    (question,) = read("box_in_thousandths.jsonl", label_format="xyxy/1000").questions
    assert json.loads(question.expected[0])[0] == pytest.approx([200, 160, 260, 200], abs=0.2)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("addresses.csv", "is a web address.*Download"),
        ("box_in_thousandths.jsonl", "outside pictures/two.png, which is 320x240"),
        ("coco_other_size.json", "640x480.*320x240"),
        ("labelled", "Not used.*one.xml, two.xml"),
        ("referring_sized.jsonl", "left, top, width, height"),
        ("studio/result.json", "found by their names, such as images/one.png"),
        ("system_turn.json", "system turns are not sent"),
    ],
)
def test_a_note_says_what_was_done(name, said):
    label_format = "xyxy/pixels" if name in LABEL_FORMATS else None
    assert re.search(said, " ".join(read(name, label_format=label_format).notes))


def test_several_pictures_take_their_places_in_the_text():
    single, double = read("numbered_pictures.jsonl").questions
    assert not single.more_files
    assert single.prompt.startswith("What colour is the block?")
    assert double.arrange_parts([file.path for file in double.files]) == [
        "Which has the larger block?\nA. ",
        TABLES / "pictures/one.png",
        "\nB. ",
        TABLES / "pictures/two.png",
        "\nAnswer with the option's letter.",
    ]


def test_a_start_and_an_end_keep_questions_about_one_clip_apart():
    spans = [question.region.span for question in read("clips_candidates.json").questions]
    assert spans == [(0, 1.5), (2.2, 3.7)]
