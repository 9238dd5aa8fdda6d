"""What `results.jsonl` and `results.csv` hold, and that each stored version of them still resumes."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest

from tests.evals.batches.grading import download
from tests.support import DATA, EXAMPLES, SMOLVLM
from vlmdemo.api import python

LEADING_HEADINGS = ["file", "page", "span", "prompt", "column", "answer", "expected", "correct"]


def read_rows(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def copy_sample(version):
    """Copy a version's results and their CSV to `out`, with no manifest, and write the table that they answer."""
    Path("out").mkdir()
    for name in ("results.jsonl", "results.csv"):
        shutil.copy(DATA / f"formats/{version}/{name}", "out")
    shutil.copy(EXAMPLES / "batch/invoice-1.png", ".")
    Path("table.csv").write_text("file,prompt,expected\ninvoice-1.png,What is the invoice number?,91644")


def resume_sample(batch):
    return batch.run("--budget=64", source="table.csv", columns=[SMOLVLM])


def test_a_line_has_one_score_and_exact_match_is_a_metric(batch):
    Path("in/t.csv").write_text("file,prompt,expected\na.png,What?,cat\nb.png,What?,a CAT")
    batch.run(source="in/t.csv")
    assert [line["correct"] for line in batch.lines()] == [1, 1]
    assert not batch.lines()[0].keys() & {"exact", "contains", "anls"}
    batch.run("--metric=exact", source="in/t.csv")
    assert [line["correct"] for line in batch.lines()] == [0, 1]
    assert "Exact match" in batch.said
    assert batch.asked == 2


def test_a_mended_expected_is_scored_again_though_the_metric_is_the_same(batch):
    for expected, correct in (("dog", 0), ("cat", 1)):
        Path("in/t.csv").write_text(f"file,prompt,expected\na.png,What?,{expected}")
        batch.run(source="in/t.csv")
        assert [line["correct"] for line in batch.lines()] == [correct]
    assert batch.asked == 1


def test_exact_match_from_python(batch, listing, engine, monkeypatch):
    settings = listing(batch.server.entry("served", concurrency=1))
    monkeypatch.setattr(python, "_get_settings", lambda: settings)
    monkeypatch.setattr(python, "_get_engine", lambda: engine)
    Path("in/t.csv").write_text("file,prompt,expected\na.png,What?,cat\nb.png,What?,a CAT")
    done = python.batch("in/t.csv", out="out", columns=["far"], metric="exact")
    assert done["columns"][0]["correct"] == 0.5


def test_the_csv_leads_with_the_question_the_answer_and_its_score(batch):
    shutil.copy(EXAMPLES / "batch/board.mp4", "in")
    Path("in/t.csv").write_text('file,span,expected\na.png,,cat\nboard.mp4,"0.5,2",dog\ngone.mp4,"1,3",cat')
    batch.run("--prompt=What?", source="in/t.csv")
    rows = read_rows(batch.files()["results.csv"])
    assert list(rows[0])[:8] == LEADING_HEADINGS
    assert [list(row.values())[:8] for row in rows] == [
        ["a.png", "", "", "What?", "far", "A cat.", "cat", "1"],
        ["board.mp4", "", "0.5,2", "What?", "far", "A cat.", "dog", "0"],
        ["gone.mp4", "", "1,3", "What?", "far", "", "cat", ""],
    ]


@pytest.mark.parametrize("version", [1, 2])
def test_stored_results_resume_and_their_csv_is_replaced(batch, version):
    copy_sample(version)
    assert resume_sample(batch) == 0
    assert "1 of them from an earlier run" in batch.said
    assert batch.lines() == [json.loads((DATA / "formats/2/results.jsonl").read_text()) | {"unsure": False}]
    assert list(read_rows(batch.files()["results.csv"])[0])[:8] == LEADING_HEADINGS


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_csv_that_was_edited_is_refused(batch, version):
    copy_sample(version)
    table = Path("out/results.csv")
    table.write_bytes(table.read_bytes().replace(b"91644.", b"91645."))
    assert resume_sample(batch) == 1
    assert "results.csv was not written by vlmdemo" in batch.said


def test_a_download_of_version_1_has_the_present_headings(batch):
    batch.unpack_first_format()
    rows = read_rows(download("results.csv"))
    assert list(rows[0])[:8] == LEADING_HEADINGS
    assert [row["answer"] for row in rows] == [line["text"] for line in batch.lines()]
