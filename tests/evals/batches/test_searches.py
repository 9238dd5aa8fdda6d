"""Batches with the task `when`, on a stand-in server."""

import csv
from pathlib import Path

import pytest

from tests.searching import stage_search


@pytest.fixture
def run(batch):
    stage_search(batch.server, Path("clip.mp4"))

    def run(rows, *flags, columns=("far,frames=100",), headings="file,prompt,expected"):
        Path("table.csv").write_text("\n".join([headings, *rows]))
        return batch.run(*flags, source="table.csv", columns=columns)

    return run


def read_csv():
    return list(csv.DictReader(Path("out/results.csv").read_text(encoding="utf-8-sig").splitlines()))


def test_moments_are_scored_by_overlap_and_a_corrected_span_asks_nothing(batch, run):
    assert run(["clip.mp4,a cat,0:04 to 0:08", "clip.mp4,a dog,none"], "--task=when") == 0
    cat, dog = batch.lines()
    assert (cat["moments"], cat["correct"], cat["given"]) == ([[4, 7]], 0.75, "3.0 of 4.0 s found, 0.0 s extra")
    assert (dog["moments"], dog["correct"]) == ([], 1)
    assert [(row["moments"], row["expected"]) for row in read_csv()] == [("4 to 7", "4 to 8"), ("none", "none")]
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert '"expected":"0:04.0 to 0:08.0"' in report
    assert "The model got 100 frames" in report

    asked = batch.asked
    assert run(["clip.mp4,a cat,4-7", "clip.mp4,a dog,1-2"], "--task=when") == 0
    assert ([line["correct"] for line in batch.lines()], batch.asked) == ([1, 0], asked)


def test_agreement_is_the_overlap_and_each_plan_has_its_key(batch, run):
    columns = ["far,frames=100", "far,frames=2", "far"]
    assert (
        run(["clip.mp4,a cat,", "clip.mp4,a dog,"], "--task=when", "--reference=far,frames=100", columns=columns) == 0
    )
    agreements = [line["agreement"] for line in batch.lines()]
    assert agreements == [None, 0, pytest.approx(0.9, abs=0.1), None, 1, 1]
    assert len({line["key"] for line in batch.lines()}) == 6


def test_a_row_that_cannot_be_searched_or_scored_fails_without_being_asked(batch, run):
    assert run(["clip.mp4,a cat,4000-7000", "in/a.png,a cat,none"], "--task=when") == 1
    late, picture = batch.lines()
    assert "lasts only 10.0 s" in late["error"]
    assert "not a video" in picture["error"]
    assert not batch.asked


def test_the_table_of_results_has_the_span_of_every_question(batch, run):
    batch.server.write_reply = None
    rows = ['clip.mp4,,Alone?,"2,4"', 'clip.mp4,in/a.png,With a picture?,"2,4"', 'gone.mp4,,Missing?,"2,4"']
    run(rows, columns=["far"], headings="file1,file2,prompt,span")
    assert [row["span"] for row in read_csv()] == ["2,4"] * 3
