"""Tables as benchmarks publish them, and what is said about them before any work."""

import base64
import json
import re
import shutil
import zipfile
from datetime import datetime

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from tests.support import DATA
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.sources import read_source, read_uploads
from vlmdemo.evals.batches.storage.outputs import save_embedded_pictures

REPORTED = DATA / "reported"
CASES = json.loads((REPORTED / "expected.json").read_text(encoding="utf-8"))
TILE = (REPORTED / "tile.png").read_bytes()


@pytest.fixture
def read(tmp_path):
    for name in ("tile.png", "disc.png"):
        shutil.copy(REPORTED / name, tmp_path)

    def read(content, name="table.csv", **asking):
        if content is not None:
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return read_source(tmp_path / name, BatchSpec(**asking), tmp_path / "out")

    return read


def rows(plan):
    return [[each.file, each.prompt, list(each.expected)] for each in plan.questions]


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case["kind"] == "table" and "questions" in case]
)
def test_reported_tables(name, tmp_path):
    plan = read_source(REPORTED / name, BatchSpec(), tmp_path)
    assert rows(plan) == CASES[name]["questions"]
    assert all(each.path.is_file() for each in plan.questions)
    assert plan.questions[0].page == (1 if "page" in name else None)


def test_a_table_that_is_not_unicode_shows_how_it_was_read(tmp_path):
    notes = " ".join(read_source(REPORTED / "excel_cp1250.csv", BatchSpec(), tmp_path).notes)
    assert "read as Windows-1250" in notes
    assert "Jaký je účet?" in notes


def test_options_go_into_the_prompt(read, tmp_path):
    first, second = read_source(REPORTED / "multiple_choice.csv", BatchSpec(), tmp_path).questions
    assert first.prompt == "Which word fits?\nA. red\nB. black\nAnswer with the option's letter."
    assert first.expected == ("A",)
    assert second.expected == ("B",)
    assert second.options == ("round", "square")
    row = {"image": "tile.png", "question": "Which?", "choices": ["1", "2"], "answer": 1}
    assert read([row], roles={"index0": "answer"}).questions[0].expected == ("B",)


def test_pictures_inside_a_tsv(read, tmp_path):
    large = TILE + bytes(200_000)
    plan = read(f"index\timage\tquestion\n1\t{base64.b64encode(large).decode()}\tWhat?\n2\t1\tWhy?\n", "a.tsv")
    assert [each.path.read_bytes() for each in save_embedded_pictures(plan.questions, tmp_path)] == [large] * 2
    (inline, *_) = read_source(REPORTED / "inline_pictures.tsv", BatchSpec(), tmp_path).questions
    assert inline.picture.startswith(b"\xff\xd8")


def test_parquet_with_pictures_and_class_names(read, tmp_path):
    table = pyarrow.table({"image": [{"bytes": TILE, "path": None}], "label": [1]})
    about = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    parquet.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)}), tmp_path / "a.parquet")
    (question,) = read(None, "a.parquet", prompts=["What?"]).questions
    assert question.picture == TILE
    assert question.expected == ("dog",)


def test_textvqa_llava_and_an_image_folder(read, tmp_path):
    vqa = {"dataset_name": "textvqa", "data": [{"image_id": "tile", "question": "What?", "answers": ["a"] * 9 + ["b"]}]}
    (question,) = read(vqa, metric="vqa").questions
    assert question.path.name == "tile.png"
    assert len(question.expected) == 10
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A tile."}]
    assert rows(read([{"image": "tile.png", "conversations": turns}])) == [["tile.png", "What?", ["A tile."]]]
    read("file_name,question,answer\ndisc.png,What?,disc", "metadata.csv")
    assert rows(read(None, ".")) == [["disc.png", "What?", ["disc"]]]
    assert len(read(None, ".", prompts=["Why?"]).questions) == 2


def test_true_boxes_from_a_table_or_coco(read):
    boxes = "[[1.0, 2.0, 4.0, 6.0], [5.0, 5.0, 9.0, 9.0]]"
    coco = {
        "images": [{"id": 7, "file_name": "tile.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 7, "category_id": 1, "bbox": box} for box in ([1, 2, 3, 4], [5, 5, 4, 4])],
    }
    plans = [
        read(coco),
        read("filename,class,xmin,ymin,xmax,ymax\ntile.png,cat,1,2,4,6\ntile.png,cat,5,5,9,9", task="detect"),
        read(f'file,prompt,expected\ntile.png,cat,"{boxes}"', task="detect"),
    ]
    assert [(rows(plan), plan.questions[0].task) for plan in plans] == [([["tile.png", "cat", [boxes]]], "detect")] * 3
    with pytest.raises(UserError, match="row 2: its bbox has a box that ends before it begins"):
        read('file,label,bbox\ntile.png,cat,"5,5,4,4"', task="detect")


def test_further_columns_are_the_expected_fields(read):
    plan = read("file,Vendor,total,clerk\ntile.png,ACME,1.50,Kim\ndisc.png,,2,Kim", fields="vendor, total")
    assert [json.loads(each.expected[0]) for each in plan.questions] == [
        {"vendor": "ACME", "total": "1.50"},
        {"total": "2"},
    ]


def test_nothing_is_dropped_unsaid(read):
    assert read("img,query,truth\ntile.png,What?,a\ngone.png,What?,b").notes == [
        "From table.csv, it takes “img” for the file; “query” for the prompt.",
        "Columns not used: truth.",
        "No row names 1 file: disc.png.",
        "1 file cannot be found. The first: table.csv, row 3: there is no file gone.png. "
        "Paths are relative to the table's folder, or to that of --files.",
        "Nothing will be scored: no right answer is given for the 2 questions.",
    ]
    with pytest.raises(UserError, match=r"Its columns are scan, ask\. For the file, it takes file, "):
        read("scan;ask\ntile.png;What?")


def test_a_limit_takes_an_even_sample(read):
    plan = read("file,prompt\n" + "".join(f"tile.png,{at}\n" for at in range(100)), limit=4)
    assert [int(each.prompt) // 25 for each in plan.questions] == [0, 1, 2, 3]
    plan = read("file,prompt\n" + "".join(f"tile.png,{at}\n" for at in range(400)), limit=20)
    assert {int(each.prompt) % 2 for each in plan.questions} == {0, 1}  # POPE's rows alternate between yes and no


def test_two_uploads_of_one_name_are_both_kept_or_refused():
    twins = [REPORTED / "tile.png", REPORTED / "png/tile.png"]
    assert [each.path for each in read_uploads(twins, BatchSpec()).questions] == twins
    with pytest.raises(UserError, match=r"Several files are named tile\.png"):
        read_uploads([*twins, REPORTED / "label_column.csv"], BatchSpec())


SPELLINGS = {
    "usual": lambda xml: xml,
    "prefix": lambda xml: re.sub(r"<(/?)(\w)", r"<\1x:\2", xml).replace("xmlns=", "xmlns:x="),
    "end tags": lambda xml: re.sub(r"<(\w+)([^<>]*)/>", r"<\1\2></\1>", xml),
    "columns by letter": lambda xml: xml.replace("D1:G1048576", "D:G"),
    "single quotes": lambda xml: xml.replace('"', "'"),
    "indented": lambda xml: xml.replace("><c ", ">\n  <c ").replace("></row", ">\n</row").replace("><row", ">\n<row"),
}


def rewrite_sheet(path, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, xml in parts.items():
            archive.writestr(name, change(xml) if "worksheets/" in name else xml)


def with_rows(path, more, spell=SPELLINGS["usual"]):
    book = openpyxl.Workbook()
    book.active.append(["file", "note", "prompt"])
    book.active.append(["tile.png", "", "Who?"])
    book.save(path)
    rewrite_sheet(path, lambda xml: spell(xml.replace("</sheetData>", f"{more}</sheetData>")))


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize(
    "cell", ['<c s="0" r="{}"/>', '<c r="{}"><v/></c>', '<c r="{}" t="inlineStr"><is><t/></is></c>', '<c s="0"/>']
)
def test_blank_cells_do_not_count_however_they_are_written(read, tmp_path, monkeypatch, spell, cell):
    monkeypatch.setattr("vlmdemo.evals.batches.reading.xlsx._MAX_CELLS", 20)
    blanks = (f'<row spans="1:2" r="{at}">{cell.format(f"A{at}")}{cell.format(f"B{at}")}</row>' for at in range(3, 99))
    with_rows(tmp_path / "a.xlsx", "".join(blanks), spell)
    assert rows(read(None, "a.xlsx")) == [["tile.png", "Who?", []]]


def test_a_cell_with_no_address_keeps_its_place_after_a_blank(read, tmp_path):
    text = '<c t="inlineStr"><is><t>{}</t></is></c>'.format
    with_rows(tmp_path / "a.xlsx", f'<row r="3">{text("disc.png")}<c r="B3" s="0"/>{text("Why?")}</row>')
    assert rows(read(None, "a.xlsx"))[1] == ["disc.png", "Why?", []]


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_whole_merged_columns_make_no_cells(read, tmp_path, monkeypatch, spell):
    book = openpyxl.Workbook()
    for row in (["file", "prompt"], ["tile.png", "Who?"], [None, "Why?"]):
        book.active.append(row)
    book.active.merged_cells.add("A2:A1048576")
    book.active.merged_cells.add("D1:G1048576")
    book.save(tmp_path / "a.xlsx")
    rewrite_sheet(tmp_path / "a.xlsx", spell)
    made, merged = [], openpyxl.cell.cell.MergedCell.__init__
    monkeypatch.setattr(
        openpyxl.cell.cell.MergedCell, "__init__", lambda *given, **more: made.append(merged(*given, **more))
    )
    assert [each.file for each in read(None, "a.xlsx").questions] == ["tile.png"] * 2
    assert len(made) < 10


def test_cells_that_could_be_misread(read, tmp_path):
    row = {"image": "tile.png", "question": "Which?"}
    assert read([row | {"label": "[2014, 2016]"}]).questions[0].expected == ("[2014, 2016]",)
    assert read([row | {"options": ["cat", "dog"], "answer": "0"}]).questions[0].expected == ("A",)
    pope = [{"image": "tile.png", "text": text, "label": label} for text, label in (("A?", "yes"), ("B?", "no"))]
    assert rows(read(pope, prompts=["Be brief."])) == [["tile.png", "A?", ["yes"]], ["tile.png", "B?", ["no"]]]
    row |= {"image": "gone.png", "decoded_image": {"bytes": TILE}, "answer": datetime(2024, 3, 3)}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    (question,) = read(None, "a.parquet").questions
    assert question.picture == TILE
    assert question.expected == ("2024-03-03",)


def test_an_image_folder_with_splits_or_captions(read, tmp_path):
    for split in ("test", "train"):
        (tmp_path / "set" / split).mkdir(parents=True)
        shutil.copy(tmp_path / "tile.png", tmp_path / "set" / split)
        read(f"file_name,question,answer\ntile.png,What?,{split}", f"set/{split}/metadata.csv")
    assert rows(read(None, "set")) == [[f"{split}/tile.png", "What?", [split]] for split in ("test", "train")]
    assert rows(read("file_name,text\ntile.png,A tile.", prompts=["What?"])) == [["tile.png", "What?", ["A tile."]]]
    with pytest.raises(UserError, match="has no prompt"):
        read("file_name,text\ntile.png,A tile.")
