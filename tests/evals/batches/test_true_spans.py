"""How a table's true spans are read, and how moments are scored against them."""

import csv
import json
import random

import pytest

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.tables import read_table
from vlmdemo.evals.spans import measure_overlap, score_moments


@pytest.fixture
def read(tmp_path):
    (tmp_path / "a.mp4").touch()

    def read(*rows, **spec):
        table = tmp_path / "table.csv"
        with table.open("w", newline="", encoding="utf-8") as file:
            if isinstance(rows[0], dict):
                file.writelines(json.dumps(row) + "\n" for row in rows)
            else:
                csv.writer(file).writerows(rows)
        return read_table(table, BatchSpec(task="when", **spec))

    return read


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *((cell, "12.5 to 15") for cell in ("12.5-15", "12.5 \u2013 15 s", "0:12.5 to 0:15.0.", "12.5,15", "12.5 15")),
        *((cell, "12.5 to 15") for cell in ("[12.5, 15]", "[[12.5, 15]]", "(12.5, 15)", '["0:12.5", "0:15"]')),
        *((cell, "12.5 to 15") for cell in ('[{"start": 12.5, "End": 15}]', "From 12.5s to 15s", "12.5-14; 13-15")),
        *((cell, "0 to 4; 62 to 68") for cell in ("1:02-1:08, 0-4", "0-4 and 62-68", '["0-4", "62-68"]')),
        *((cell, "0 to 4; 62 to 68") for cell in ("[[0, 4], [62, 68]]", "[[ 0  4]\n [62 68]]", "[(0, 4), (62, 68)]")),
        ("1:00:00 to 1:00:01", "3600 to 3601"),
        *((cell, "none") for cell in ("none", "None", "[]", "Not found.")),
    ],
)
def test_spans_as_people_write_them(read, cell, expected):
    (question,) = read(["file", "prompt", "expected"], ["a.mp4", "a cat", cell]).questions
    assert (question.prompt, question.expected, question.region) == ("a cat", (expected,), None)


@pytest.mark.parametrize(
    "cell", ["15-12", "12-12", "12", "-3-5", "1,5-3,5", "1,2,3,4", "yes", "[[1, 2, 3]]", "[[1, null]]", "nan-inf", "{}"]
)
def test_a_bad_span_stops_with_its_row(read, cell):
    with pytest.raises(UserError, match=r"table\.csv, row 3: its expected "):
        read(["file", "prompt", "expected"], ["a.mp4", "a dog", "1-2"], ["a.mp4", "a cat", cell])


def test_the_rows_of_one_question_add_up_and_a_blank_is_not_scored(read):
    rows = [["a.mp4", "a cat", "8-9"], ["a.mp4", "a dog", ""], ["a.mp4", "a cat", "1-2"]]
    questions = read(["file", "prompt", "answer"], *rows).questions
    assert [question.expected for question in questions] == [("1 to 2; 8 to 9",), ()]
    with pytest.raises(UserError, match="row 5: it contradicts"):
        read(["file", "prompt", "answer"], *rows, ["a.mp4", "a cat", "none"])


@pytest.mark.parametrize(
    "rows",
    [
        [["video", "label", "start", "end"], ["a.mp4", "a cat", "0", "0:04"]],
        [["video", "event", "span"], ["a.mp4", "a cat", "0,4"]],
        [["video", "question", "answer", "start_time", "end_time"], ["a.mp4", "a cat", "It sleeps.", "0", "4"]],
        [["video", "prompt", "expected", "span"], ["a.mp4", "a cat", "", "0-4"]],
        [{"qid": 1, "query": "a cat", "vid": "a", "relevant_windows": [[0, 4]], "saliency_scores": [[1, 2, 3]]}],
        [{"video": "a.mp4", "caption": "a cat", "timestamp": [0.0, 4.0]}],
        [{"a": {"duration": 9, "timestamps": [[0, 2], [2, 4]], "sentences": ["a cat", "a cat"]}}],
    ],
)
def test_span_columns_are_the_truth_and_do_not_cut_the_clip(read, rows):
    questions, notes, _ = read(*rows)
    assert [(each.path.name, each.prompt, each.expected, each.region) for each in questions] == [
        ("a.mp4", "a cat", ("0 to 4",), None)
    ]
    assert "the part of the file" not in notes[0]


@pytest.mark.parametrize(("start", "end"), [("3", ""), ("", "3"), ("5", "3"), ("soon", "3"), ("none", "3")])
def test_a_bad_start_or_end_stops_with_its_row(read, start, end):
    with pytest.raises(UserError, match="row 2: it has "):
        read(["file", "prompt", "start", "end"], ["a.mp4", "a cat", start, end])


def test_a_span_beside_the_true_spans_is_the_part_to_search(read):
    (question,) = read(["file", "prompt", "expected", "span"], ["a.mp4", "a cat", "1-9", "5,20"]).questions
    assert question.region.span == (5, 20)
    assert score_moments([[5, 9]], question.expected, question.region.span)["correct"] == 1


def test_a_search_takes_no_metric():
    with pytest.raises(UserError, match="overlap in time"):
        BatchSpec(task="when", metric="anls")


@pytest.mark.parametrize(
    ("moments", "expected", "correct"),
    [([[12, 16]], "12.5 to 15", 0.625), ([], "none", 1), ([[1, 2]], "none", 0), ([], "1 to 2", 0)],
)
def test_the_score(moments, expected, correct):
    assert score_moments(moments, [expected], (0, 60))["correct"] == correct


def test_the_overlap_is_that_of_the_seconds_covered():
    draws = random.Random(0)
    for _ in range(200):
        sides = [[sorted(draws.sample(range(30), 2)) for _ in range(draws.randint(1, 4))] for _ in range(2)]
        found, true = ({second for span in spans for second in range(*span)} for spans in sides)
        assert measure_overlap(*sides).share == round(len(found & true) / len(found | true), 4)
