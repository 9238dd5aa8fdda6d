"""A batch replaces only the files that it wrote, and what it leaves is true at every moment."""

import base64
import json
import os
import shutil
import signal
from pathlib import Path

import openpyxl
import pytest

from tests.evals.batches.test_tables import workbook
from tests.support import DATA
from vlmdemo.evals.batches.running import batch as batch_module
from vlmdemo.evals.batches.running import cells
from vlmdemo.evals.batches.storage.results import ResultsFolder

FIELDS = "--fields=animal"
SUMMARIES = ("report.html", "results.csv", "fields.xlsx")


def edit(path):
    if path.suffix == ".xlsx":
        book = openpyxl.load_workbook(path)
        book.active["F2"] = "corrected"
        book.save(path)
    else:
        path.write_bytes(path.read_bytes() + b"Checked on Monday.\n")


def table_with_picture(picture):
    Path("table.tsv").write_text(f"image\tquestion\n{base64.b64encode(Path(picture).read_bytes()).decode()}\tWhat?\n")


@pytest.fixture(autouse=True)
def _answers_with_fields(batch):
    batch.say('{"animal": "cat"}')


@pytest.mark.parametrize("name", ["results.jsonl", "earlier.jsonl"])
@pytest.mark.parametrize("text", [json.dumps({"mine": [{"a": 1}]}, indent=2), "some notes", '{"version": 1, "key": 5}'])
def test_another_programs_results_are_refused(batch, name, text):
    Path("out").mkdir()
    Path("out", name).write_text(text)
    assert batch.run() == 1
    assert name in batch.said
    assert batch.files() == {name: text.encode()}
    assert batch.asked == 0


def test_the_sheet_of_right_values_is_not_replaced_by_the_answers(batch):
    workbook(["file", "animal"], ["in/a.png", "dog"]).save("fields.xlsx")
    before = Path("fields.xlsx").read_bytes()
    assert batch.run(FIELDS, source="fields.xlsx", out=".") == 1
    assert "fields.xlsx" in batch.said
    assert Path("fields.xlsx").read_bytes() == before
    assert batch.asked == 0


def test_an_output_that_is_the_table_of_the_next_run_is_kept(batch):
    batch.run(FIELDS, "--prompt=What?", out="in")
    before = Path("in/results.csv").read_bytes()
    assert batch.run(FIELDS, source="in/results.csv", out="in") == 1
    assert Path("in/results.csv").read_bytes() == before


@pytest.mark.parametrize("name", [*SUMMARIES, "results.jsonl"])
def test_an_output_that_was_edited_is_refused(batch, name):
    batch.run(FIELDS)
    edit(Path("out", name))
    before = batch.files()
    assert batch.run(FIELDS, "--prompt=Another") == 1
    assert name in batch.said
    assert batch.files() == before
    assert batch.asked == 2


def test_a_file_that_appears_during_the_run_is_kept_with_the_table_beside_it(batch, monkeypatch):
    append = ResultsFolder.append

    def append_and_save_a_file(*arguments):
        append(*arguments)
        for name in ("results.csv", "results.new.csv"):
            Path("out", name).write_text("mine")

    monkeypatch.setattr(ResultsFolder, "append", append_and_save_a_file)
    assert batch.run() == 0
    files = batch.files()
    assert files["results.csv"] == b"mine"
    assert files["results.new.csv"] == b"mine"
    assert b"a.png" in files["results.new2.csv"]
    assert "results.new2.csv" in batch.said


def test_a_run_without_fields_removes_its_own_sheet(batch):
    batch.run(FIELDS)
    batch.run()
    assert "fields.xlsx" not in batch.files()


def test_a_run_without_fields_leaves_an_edited_sheet_alone(batch):
    batch.run(FIELDS)
    edit(Path("out/fields.xlsx"))
    before = batch.files()["fields.xlsx"]
    assert batch.run() == 0
    assert batch.files()["fields.xlsx"] == before


def test_the_spare_table_goes_once_the_table_can_be_replaced(batch, monkeypatch):
    replace = Path.replace

    def replace_unless_open(path, target):
        if target.name == "results.csv":
            raise PermissionError(13, "In use")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_open)
        batch.run()
    assert "results.new.csv" in batch.files()
    batch.run()
    assert batch.files().keys() == {"report.html", "results.csv", "results.jsonl"}


def test_its_own_pictures_stay_when_they_are_the_next_runs_input(batch):
    table_with_picture("in/a.png")
    batch.run(source="table.tsv")
    assert batch.run(source="out/pictures") == 0
    assert len(list(Path("out/pictures").iterdir())) == 1


def test_pictures_of_an_earlier_table_go_and_the_users_own_stay(batch):
    table_with_picture("in/a.png")
    batch.run(source="table.tsv")
    shutil.copy("in/a.png", "out/pictures/mine.png")
    table_with_picture("in/b.png")
    batch.run(source="table.tsv")
    (line,) = batch.lines()
    assert {path.name for path in Path("out/pictures").iterdir()} == {"mine.png", Path(line["file"]).name}


def test_a_picture_that_was_replaced_is_refused(batch):
    table_with_picture("in/a.png")
    batch.run(source="table.tsv")
    (picture,) = Path("out/pictures").iterdir()
    picture.write_bytes(b"retouched")
    assert batch.run(source="table.tsv") == 1
    assert picture.name in batch.said
    assert picture.read_bytes() == b"retouched"


def test_a_folder_of_the_first_release_resumes_whole(batch):
    batch.unpack_first_format()
    assert batch.resume_first_format() == 0
    assert "2 of them from an earlier run" in batch.said
    assert [line.get("grade", {}).get("note") for line in batch.lines()] == ["A tabby.", None]


def test_a_folder_that_the_first_release_left_with_an_old_table_resumes(batch):
    batch.unpack_first_format()
    Path("out/results.jsonl").write_text(Path("out/results.jsonl").read_text().replace("A tabby.", "Written later."))
    os.utime("out/results.csv", (0, 0))
    assert batch.resume_first_format() == 0


@pytest.mark.parametrize("name", SUMMARIES)
def test_an_output_of_the_first_release_that_was_edited_is_refused(batch, name):
    batch.unpack_first_format()
    edit(Path("out", name))
    before = batch.files()
    assert batch.resume_first_format() == 1
    assert name in batch.said
    assert batch.files() == before


def test_outputs_of_the_first_release_go_when_they_are_stale(batch):
    batch.unpack_first_format()
    assert batch.run() == 0
    assert "fields.xlsx" not in batch.files()
    assert not list(Path("out").glob("pictures/*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_waits_for_the_report(batch, monkeypatch, number):
    batch.run("--prompt=First")
    write_report = batch_module.write_report

    def interrupt_and_write(*arguments):
        signal.raise_signal(number)
        write_report(*arguments)

    monkeypatch.setattr(batch_module, "write_report", interrupt_and_write)
    assert batch.run("--prompt=Second") == 130
    assert b"Second" in batch.files()["report.html"]
    assert b"Second" in batch.files()["results.csv"]


def test_a_kill_at_any_moment_leaves_a_true_folder_that_resumes(batch, monkeypatch):
    """A copy of the folder, taken just before and after each file is put in place, is what a kill would leave."""
    batch.run(FIELDS, "--prompt=First")
    replace, copies = Path.replace, []

    def replace_between_copies(path, target):
        copies.append(shutil.copytree("out", f"copy-{len(copies)}"))
        replace(path, target)
        copies.append(shutil.copytree("out", f"copy-{len(copies)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_between_copies)
        batch.run("--prompt=Second")
    finished = {path.name for path in Path("out").iterdir()}
    assert copies
    for copy in copies:
        shutil.rmtree("out")
        shutil.copytree(copy, "out")
        files = batch.files()
        prompts = {line["prompt"] for line in batch.lines()}
        for name in files.keys() & {"report.html", "results.csv"}:
            assert {prompt for prompt in ("First", "Second") if f'"{prompt}"'.encode() in files[name]} == prompts
        assert batch.run("--prompt=Second") == 0
        assert {path.name for path in Path("out").iterdir()} == finished
        assert len(batch.lines("earlier.jsonl")) == 2


def test_a_stop_before_any_work_says_so_and_changes_nothing(batch, monkeypatch):
    batch.run()
    before = batch.files()
    monkeypatch.setattr(cells, "open_media", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert batch.run() == 130
    assert "Stopped before any work" in batch.said
    assert batch.files() == before


def test_a_stored_manifest_is_read_and_a_newer_one_is_refused(batch):
    Path("out").mkdir()
    Path("out/results.csv").write_text("Written by an earlier run.")
    manifest = json.loads((DATA / "formats/1/batch-manifest.json").read_text())
    Path("out/.vlmdemo-files.json").write_text(json.dumps(manifest | {"version": 99}))
    assert batch.run() == 1
    assert "newer vlmdemo" in batch.said
    Path("out/.vlmdemo-files.json").write_text(json.dumps(manifest))
    assert batch.run() == 0
    assert b"a.png" in batch.files()["results.csv"]


def test_a_table_of_the_first_release_is_known_though_it_escaped_amounts(batch):
    batch.unpack_first_format()
    results, table = Path("out/results.jsonl"), Path("out/results.csv")
    results.write_bytes(results.read_bytes().replace(b"A tabby.", b"-5"))
    table.write_bytes(table.read_bytes().replace(b"A tabby.", b"'-5"))
    assert batch.resume_first_format() == 0
