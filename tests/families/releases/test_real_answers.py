"""Recorded answers of the real models, from the JSON file named in REAL_ANSWERS.

Each has `id`, `family`, `text`, `marks_are_for_size` and `expected_marks`, and may have `images` or `video`.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.engine.test_repetition import ending
from tests.families.test_grounding import ISAAC, MOLMO, QWEN, read
from tests.support import clip_of, picture_of

FILE = os.environ.get("REAL_ANSWERS")
ANSWERS = json.loads(Path(FILE).read_text(encoding="utf-8")) if FILE else []

pytestmark = [pytest.mark.releases, pytest.mark.parametrize("recorded", ANSWERS, ids=[each["id"] for each in ANSWERS])]


def test_it_gives_its_marks(recorded):
    release, size = (
        {"qwen3_vl": QWEN, "molmo2": MOLMO, "isaac": ISAAC}[recorded["family"]],
        recorded["marks_are_for_size"],
    )
    media = (
        [clip_of(tuple(size), 30, 300)]
        if recorded.get("video")
        else [picture_of(tuple(size))] * recorded.get("images", 1)
    )
    grounded = read(release.id, recorded["text"], media)
    assert len(grounded.marks) == len(recorded["expected_marks"])
    assert grounded.note == ""
    for mark, expected in zip(grounded.marks, recorded["expected_marks"], strict=True):
        assert mark.kind == expected["kind"]
        assert mark.input == expected.get("input", 0)
        assert list(mark.times) == expected.get("times", [])
        assert mark.label == expected["label"] if "label" in expected else mark.label or mark.kind == "track"
        np.testing.assert_allclose(mark.points, expected["points"], atol=0.011)


def test_it_is_no_loop(recorded):
    assert ending(recorded.get("reasoning_start", "") + recorded["text"])[0] == "stop"
