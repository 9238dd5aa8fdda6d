"""A damaged copy of any of the project's own files gives a result or the user's error, and nothing else."""

import json
import os
import zipfile

import pyarrow
import pytest
from hypothesis import given, settings
from pyarrow import parquet

from tests.damage import COPIES, HARMS, JSON_HARMS, damage
from tests.evals.batches.test_tables import workbook
from tests.support import DATA, EXAMPLES
from vlmdemo.chat import saved
from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import build_grammar
from vlmdemo.core.settings import Settings
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.tables import read_table
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, find_release
from vlmdemo.families.plan import plan
from vlmdemo.media import Clip, open_media

FILES = [path for path in sorted((DATA / "inputs").iterdir()) if path.stat().st_size and path.suffix != ".json"]
FILES += [EXAMPLES / "ball.mp4", EXAMPLES / "rocket.jpg"]
FILES += [
    DATA / "reported" / name for name in ("clean_aperture.mov", "merged_form.pdf", "korean_font_not_embedded.pdf")
]
SETTINGS = Settings(max_megapixels=20, decode_seconds=20)


@pytest.mark.parametrize("source", FILES, ids=lambda path: path.name)
@settings(max_examples=COPIES)
@given(HARMS)
def test_a_result_or_an_error_that_names_the_file(tmp_path_factory, source, harms):
    path = tmp_path_factory.getbasetemp() / f"damaged{source.suffix}"
    path.write_bytes(damage(source.read_bytes(), harms))
    try:
        for item in open_media(path, SETTINGS):
            layouts = [plan(find_release(each).geometry, [item], 256)[0].layout for each in ONE_OF_EACH_FAMILY]
            images = list(item.load_frames(layouts[0].frames)) if isinstance(item, Clip) else [item.load()]
            assert {(image.mode, image.size) for image in images} == {("RGB", item.size)}
    except UserError as error:
        assert str(error).startswith(path.name)


@pytest.mark.parametrize(
    "name", ["multiple_choice.csv", "docvqa_style.json", "inline_pictures.tsv", "a.xlsx", "a.parquet"]
)
@settings(max_examples=COPIES)
@given(HARMS)
def test_a_damaged_table(tmp_path_factory, name, harms):
    path, rows = tmp_path_factory.getbasetemp() / name, [["file", "prompt"], ["a.png", "What?"]]
    if name == "a.xlsx":
        workbook(*rows).save(path)
    elif name == "a.parquet":
        parquet.write_table(pyarrow.table({key: [value] for key, value in zip(*rows, strict=True)}), path)
    path.write_bytes(damage((path if name.startswith("a.") else DATA / "reported" / name).read_bytes(), harms))
    content = path.read_bytes()
    try:
        questions = read_table(path, BatchSpec()).questions
    except UserError as error:
        assert str(error).startswith(name)
    else:
        assert questions
        for question in questions:
            assert question.path or question.picture or question.problem
    assert path.read_bytes() == content


@settings(max_examples=COPIES * 5)
@given(JSON_HARMS)
def test_a_damaged_schema(harms):
    schema = (
        b'{"properties": {"a": {"type": "array", "items": {"enum": [1, "b"]}}, "c": {"$ref": "#"}}, "required": ["a"]}'
    )
    fields = damage(schema, harms).decode(errors="replace")
    try:
        grammar = build_grammar(fields)
    except UserError as error:
        assert str(error).startswith(("The schema ", "The fields "))
    else:
        # The grammar holds an answer to the schema as it was written. Text that is no JSON is a list of names.
        enforced = json.loads(grammar.partition("%json ")[2])
        if fields.lstrip().startswith("{"):
            assert enforced.items() >= json.loads(fields).items()
        else:
            assert enforced["required"] == list(enforced["properties"])


def test_a_saved_file_that_unpacks_to_too_much_is_refused_unread(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.vlmdemo", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("conversation.json", b"[0]," * 15_000_000)
        archive.writestr("padding", os.urandom(10**6))
    with pytest.raises(UserError, match="holds 60 MB of text and figures; the limit is 50 MB"):
        saved.read(path, tmp_path, SETTINGS, lambda model: None)
