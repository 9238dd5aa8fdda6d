"""A damaged copy of any of the project's own files gives a result or the user's error, and nothing else."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import DATA, EXAMPLES
from vlmdemo.catalog import ONE_OF_EACH_FAMILY, find_release
from vlmdemo.errors import UserError
from vlmdemo.families.plan import plan
from vlmdemo.media import Clip, open_media
from vlmdemo.settings import Settings

FILES = [path for path in sorted((DATA / "inputs").iterdir()) if path.stat().st_size and path.suffix != ".json"]
FILES += [EXAMPLES / "ball.mp4", EXAMPLES / "rocket.jpg"]
SETTINGS = Settings(max_megapixels=20, decode_seconds=20)
PLACES = st.one_of(st.integers(0, 300), st.integers(0, 10**6))  # headers are where damage goes furthest
HARM = st.tuples(st.sampled_from(["write", "insert", "drop", "cut"]), PLACES, st.binary(min_size=1, max_size=8))


def damaged(content, harms):
    for how, at, data in harms:
        at %= len(content) + 1
        tail = {"write": data + content[at + len(data) :], "insert": data + content[at:], "drop": content[at + 37 :]}
        content = content[:at] + tail.get(how, b"")
    return content


@pytest.mark.parametrize("source", FILES, ids=lambda path: path.name)
@settings(max_examples=int(os.environ.get("DAMAGED_COPIES", 20)))
@given(st.lists(HARM, min_size=1, max_size=3))
def test_a_result_or_an_error_that_names_the_file(tmp_path_factory, source, harms):
    path = tmp_path_factory.getbasetemp() / f"damaged{source.suffix}"
    path.write_bytes(damaged(source.read_bytes(), harms))
    try:
        for item in open_media(path, SETTINGS):
            layouts = [plan(find_release(each).geometry, [item], 256)[0].layout for each in ONE_OF_EACH_FAMILY]
            images = list(item.frames(layouts[0].frames)) if isinstance(item, Clip) else [item.load()]
            assert {(image.mode, image.size) for image in images} == {("RGB", item.size)}
    except UserError as error:
        assert str(error).startswith(path.name)
