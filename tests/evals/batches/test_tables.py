"""Tables as people and spreadsheets save them."""

import json
import re
from datetime import date, time
from pathlib import Path

import openpyxl
import pytest

from tests.patterns import find_slow_text, recipes_for
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading import xlsx
from vlmdemo.evals.batches.reading.file_lookup import make_upload_finder
from vlmdemo.evals.batches.reading.sources import read_source
from vlmdemo.evals.batches.reading.tables import read_table

CLEAN = 'file,prompt,expected\nscans/größe.png,"Total, in all?",1.50\nb.png,Who?,\n'
MEANT = [("scans/größe.png", "Total, in all?", ("1.50",)), ("b.png", "Who?", ())]
SEMICOLONS = "file;prompt;expected\nscans/größe.png;Total, in all?;1.50\nb.png;Who?;\n"
JSON = [{"File": "scans\\größe.png", "prompt": "Total, in all?", "expected": "X"}, {"file": "b.png", "prompt": "Who?"}]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "scans").mkdir()
    for name, *_ in MEANT:
        (tmp_path / name).touch()

    def read(content, prompts=(), find=None):
        path = tmp_path / "table.csv"
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, BatchSpec(prompts), find).questions

    return read


def workbook(*rows, formats=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, form in dict(formats).items():
        book.active[cell].number_format = form
    return book


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        CLEAN.replace("ö", "o\u0308"),
        CLEAN.replace("file,prompt,expected", " File , PROMPT,Expected,,"),
        "Invoices, March\n\n,,\n" + CLEAN.replace("\nb", "\n,,\n\nb") + "\n\n",
        CLEAN.replace("scans/", ".\\scans\\"),
        CLEAN + CLEAN,
        CLEAN.replace(" ", "\xa0"),
        'Notes,Expected,Prompt,File\nx,1.50,"Total, in all?",scans/größe.png\n,,Who?,b.png',
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, JSON)).replace('"X"', "1.50"),
        json.dumps(JSON, indent=1).replace("X", "1.50"),
        workbook(
            ["Invoices"],
            [],
            ["File", "Prompt", "Expected"],
            ["scans\\größe.png", "Total, in all? ", 1.5],
            [],
            ["b.png", "Who?"],
            formats={"C4": "0.00"},
        ),
    ],
)
def test_each_way_of_saving_gives_the_same(read, tmp_path, content):
    assert [(each.file, each.prompt, each.expected, each.path) for each in read(content)] == [
        (*row, tmp_path / row[0]) for row in MEANT
    ]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "no header row"),
        ("name,prompt\nb.png,Who?", "no header row"),
        ("file,prompt\n", "no rows"),
        ("file,prompt,expected\n\nb.png,Total, in all?,5", "row 3: it has more cells"),
        ('file,prompt\nb.png,"Who?\nb.png,Why?', "row 2: a quotation mark is never closed"),
        ("file,prompt\nb.png,Who?\n,Why?", "row 3: it names no file"),
        ("file,prompt\nb.png,", "row 2: it has no prompt"),
        ("file,prompt,page\nb.png,Who?,two", "row 2: the page is 'two'"),
        ("file,prompt,expceted\nb.png,Who?,a", "has a column 'expceted'"),
        ("file,prompt,Prompt\nb.png,Who?,Why?", "two columns that mean 'prompt'"),
        ('{"file": "b.png", "prompt": "Who?"}\n\n{"file": "b.png",', "row 3: it is not valid JSON"),
        ('{"file": "b.png", "prompt": {"a": 1}}', "row 1: its prompt must be text"),
        (workbook(["file", "prompt", "expected"], ["b.png", "When?", "=1+1"]), "row 2: its expected is a formula"),
        (
            workbook(["file", "prompt", "expected"], ["b.png", "When?", time(9, 30)]),
            "row 2: its expected is a time",
        ),
        (f"file,prompt\n/9j/{'A' * 60}é,Who?", "row 2: its file holds a picture that is damaged"),
        (b"PK\x03\x04 cut short", "cannot be read as XLSX"),
        (b"\x89PNG\0\0\0\rIHDR", "not a CSV, XLSX, JSON or Parquet"),
    ],
)
def test_a_message_names_the_row_and_the_cause(read, content, said):
    with pytest.raises(UserError, match=f"^table.csv.*{said}"):
        read(content)


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (date(2026, 1, 2), "d/m/yy", "2026-01-02"),
        (20417, "General", "20417"),
        (7, "000", "007"),
        (0.025, "0.0%", "2.5%"),
        (1234.5, '"$"#,##0.00_)', "$1,234.50"),
    ],
)
def test_a_number_is_read_as_the_sheet_shows_it(read, value, form, shown):
    book = workbook(["file", "prompt", "expected"], ["b.png", "?", value], formats={"C2": form})
    assert read(book)[0].expected == (shown,)


def test_a_merged_file_cell_serves_all_its_rows(read):
    book = workbook(["file", "prompt"], ["b.png", "Who?"], [None, "Why?"])
    book.active.merge_cells("A2:A3")
    assert [each.file for each in read(book)] == ["b.png", "b.png"]


def test_letter_case_in_paths_and_a_missing_file(read, tmp_path):
    found, missing = read("file\nSCANS\\Größe.PNG\ngone.png", ["Who?"])
    assert found.path == tmp_path / "scans/größe.png"
    assert found.prompt == "Who?"
    assert missing.path is None
    assert missing.problem[:44] == "table.csv, row 3: there is no file gone.png."


def test_an_uploaded_table_can_name_only_files_uploaded_with_it(read, tmp_path):
    upload = Path("uploads/a.png")
    table = f"file\nC:\\scans\\A.png\nb.png\n{tmp_path / 'b.png'}\n../{tmp_path.name}/b.png\nother/a.png"
    questions = read(table, ["Who?"], make_upload_finder([upload]))
    assert [each.path for each in questions] == [upload, None, None, None, None]
    assert "row 3: b.png was not uploaded" in questions[1].problem
    assert "uploads lose their folders" in questions[4].problem


def test_a_folder_is_read_without_its_litter_and_its_results(read, tmp_path):
    for name in (".DS_Store", "Thumbs.db", "notes.txt", "out/tiles.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    asked = [
        (each.file, each.prompt) for each in read_source(tmp_path, BatchSpec(["A", "B"]), tmp_path / "out").questions
    ]
    assert asked == [(name, prompt) for name in ("b.png", "scans/größe.png") for prompt in "AB"]


@pytest.mark.parametrize(
    "name", ["_BLANK_CELLS", "_BLANK_ROW", "_FILLED_ROW", "_MERGED_RANGE", "_HYPERLINK", "_CELL_START"]
)
def test_the_patterns_that_are_made_for_each_sheet_take_linear_time(name):
    pattern = re.compile(getattr(xlsx, name).replace("~", ""))
    assert find_slow_text(pattern.findall, recipes_for(pattern), [(1000, None), (200_000, 4)], seconds=2) is None
