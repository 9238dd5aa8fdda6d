"""An extraction that was cut is counted and marked wherever a batch shows its results."""

import csv
import io
import json
from pathlib import Path

import openpyxl
import pytest

from tests.evals.batches.grading import download
from vlmdemo.api import python

FIELDS = "--fields=vendor,total"
WHOLE, CUT = '{"vendor": "ACME", "total": "1311.56"}', '{"vendor": "ACME", "total": "13'


def store_as_the_first_release_did(batch):
    """It closed an object wherever that was cut, and marked nothing."""
    lines = batch.lines()
    for line in lines:
        line.pop("incomplete", None)
    lines[1]["data"] = {"vendor": "ACME", "total": "13"}
    Path("out/results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def marks_in_table(content):
    return [row["incomplete"] for row in csv.DictReader(io.StringIO(content.decode("utf-8-sig")))]


@pytest.mark.parametrize("is_old", [False, True])
def test_it_is_in_the_summary_the_table_and_the_report(batch, is_old):
    batch.say_in_turn(WHOLE, CUT)
    batch.run(FIELDS)
    if is_old:
        store_as_the_first_release_did(batch)
        batch.run(FIELDS)
    assert batch.asked == 2
    assert "Incomplete 1 of 2" in " ".join(batch.said.split())
    assert batch.lines()[1]["data"] == {"vendor": "ACME"}
    assert marks_in_table(batch.files()["results.csv"]) == ["0", "1"]
    assert b"Incomplete: 1 extraction." in batch.files()["report.html"]
    assert batch.files()["report.html"].count(b'"incomplete":true') == 1


def test_a_download_of_old_results_marks_it_too(batch):
    batch.say_in_turn(WHOLE, CUT)
    batch.run(FIELDS)
    store_as_the_first_release_did(batch)
    assert marks_in_table(download("results.csv")) == ["0", "1"]


def test_python_gets_the_count(batch, listing, engine, monkeypatch):
    settings = listing(batch.server.entry("served", concurrency=1))
    monkeypatch.setattr(python, "_get_settings", lambda: settings)
    monkeypatch.setattr(python, "_get_engine", lambda: engine)
    batch.say_in_turn(WHOLE, CUT)
    done = python.batch("in", out="out", columns=["far"], fields="vendor,total")
    assert done["columns"][0]["incomplete"] == 1
    assert any(note.startswith("Incomplete: 1 extraction.") for note in done["notes"])


def test_a_value_that_a_length_limit_cut_is_neither_scored_nor_in_the_spreadsheet(batch):
    cut = "".join(f"word{number} " for number in range(40))[:200]
    Path("table.csv").write_text("file,vendor\nin/a.png,ACME")
    batch.say_in_turn(json.dumps({"vendor": cut}))
    batch.run("--fields=vendor", source="table.csv")
    (line,) = batch.lines()
    assert line["incomplete"]
    assert line["field_scores"][0]["given"] == ""
    sheets = openpyxl.load_workbook("out/fields.xlsx")
    assert "word0" not in str([list(sheet.values) for sheet in sheets])
