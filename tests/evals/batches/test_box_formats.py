"""A served model's boxes are scored, and a corrected box format scores them again without asking."""

import json
from pathlib import Path

import pytest

from tests.support import noise, write_settings

Y_FIRST = '[{"bbox_2d": [500, 0, 1000, 250], "label": "cat"}]'


@pytest.fixture
def detect(batch):
    noise((400, 200)).save("wide.png")
    Path("table.jsonl").write_text(json.dumps({"file": "wide.png", "prompt": "cat", "boxes": [[0, 100, 100, 200]]}))
    batch.say(Y_FIRST)

    def run(*flags, **others):
        assert batch.run("--task=detect", *flags, source="table.jsonl", **others) == 0
        (line,) = batch.lines()
        return line

    return run


def test_an_assumed_format_is_named_in_the_line_the_terminal_and_the_report(batch, detect):
    line = detect()
    assert line["correct"] == 0
    assert "assumed to be xyxy/1000" in line["notes"][-1]
    assert "assumed to be xyxy/1000" in batch.said
    assert "box format assumed: xyxy/1000" in Path("out/report.html").read_text()


@pytest.mark.parametrize("place", ["flag", "column", "settings"])
def test_a_correction_scores_the_stored_answer_again(batch, detect, place):
    first = detect()
    if place == "settings":
        write_settings(Path("listed.toml"), batch.server.entry("served", box_format="yxyx/1000"))
    flags = ["--box-format=yxyx/1000"] if place == "flag" else []
    corrected = detect(*flags, columns=["far,box_format=yxyx/1000" if place == "column" else "far"])
    assert batch.asked == 1
    assert corrected["key"] == first["key"]
    assert corrected["correct"] == 1
    assert corrected["marks"][0]["points"] == [[0, 100], [100, 200]]
    assert corrected["box_format"] == "yxyx/1000"
    assert "--box-format=yxyx/1000" in corrected["command"]
    assert "assumed" not in " ".join(corrected["notes"]) + batch.said


def test_taking_a_correction_back_gives_the_first_line_again(batch, detect):
    first = detect()
    detect("--box-format=yxyx/1000")
    assert detect() == first
    assert batch.asked == 1


def test_pixels_are_those_of_the_shrunk_picture_when_scored_again(batch, detect):
    noise((640, 320)).save("wide.png")
    batch.say('[{"bbox_2d": [0, 50, 50, 100]}]')
    detect("--budget=50")  # The picture is sent at half its size.
    assert detect("--budget=50", "--box-format=xyxy/pixels")["marks"][0]["points"] == [[0, 100], [100, 200]]
    assert batch.asked == 1
