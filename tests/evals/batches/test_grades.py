"""A grade is stored or refused. It belongs to one cell, and follows the same answer through a rerun."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.evals.batches.grading import download, grade, grades_in_report
from tests.evals.batches.test_resume import TWINS, store_as_the_first_release_did
from tests.support import DATA
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.storage.results import ResultsFolder

LONGER = "--max-new-tokens=99"


def downloaded_lines():
    return [json.loads(line) for line in download("results.jsonl").splitlines()]


def marks(lines):
    return [line.get("grade", {}).get("right") for line in lines]


def test_a_grade_overrides_the_rule_survives_a_rerun_and_can_be_taken_back(batch):
    Path("in/t.csv").write_text("file,prompt,expected\na.png,A,never said\nb.png,A,")
    batch.run(source="in/t.csv")
    wrong, free = batch.lines()
    assert wrong["correct"] == 0
    assert "correct" not in free
    grade(wrong, right=True)
    assert "100%" in grade(free, right=True, note="</script>").summary
    batch.run(source="in/t.csv")
    assert [(line["correct"], line["grade"]["note"]) for line in batch.lines()] == [(1, ""), (1, "</script>")]
    for line in (wrong, free):
        grade(line, right=None, note="")
    assert downloaded_lines() == [wrong, free]
    assert grades_in_report(download("report.html")) == [None, None]


def test_a_grade_adds_one_line_and_rewrites_nothing(batch):
    batch.run()
    before = batch.files()
    grade(batch.lines()[0], right=True)
    after = batch.files()
    assert after.pop("grades.jsonl").count(b"\n") == 1
    assert after == before


def test_downloads_are_what_the_next_run_writes(batch):
    batch.say('{"animal": "cat"}')
    batch.server.prompt_tokens = 100
    Path("in/t.csv").write_text("file,animal\na.png,dog\nb.png,cat\ngone.png,cat")
    flags = {"source": "in/t.csv", "columns": ("far", "far,seed=1")}
    batch.run("--fields=animal", **flags)
    grade(batch.lines()[0], right=True, note="=Close enough")
    downloads = {name: download(name) for name in ("report.html", "results.csv", "results.jsonl")}
    assert grades_in_report(downloads["report.html"].replace(b'{"error"', b'{"id":"","error"'))[0] is True
    batch.run("--fields=animal", **flags)
    assert downloads == {name: batch.files()[name] for name in downloads}


def test_a_grade_on_a_full_disk_is_refused_and_the_next_is_kept(batch, monkeypatch):
    def fill_the_disk(descriptor):
        os.ftruncate(descriptor, 30)
        raise OSError(errno.ENOSPC, "No space left on device")

    batch.run()
    first, second = batch.lines()
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(os, "fsync", fill_the_disk)
        grade(first, right=True)
    grade(second, right=False)
    assert marks(downloaded_lines()) == [None, False]


def test_a_grade_after_a_torn_line_is_kept(batch):
    batch.run()
    Path("out/grades.jsonl").write_text('{"version": 1, "ke')
    grade(batch.lines()[0], right=True)
    assert marks(downloaded_lines()) == [True, None]


def test_a_grade_is_refused_while_the_batch_runs(batch):
    batch.run()
    with ResultsFolder(Path("out")).lock(), pytest.raises(UserError, match="running"):
        grade(batch.lines()[0], right=True)


def test_a_grade_for_an_answer_that_was_replaced_is_refused(batch):
    batch.run()
    shown = batch.lines()[0]
    batch.server.models = ["other"]
    batch.say("A dog.")
    batch.run()
    assert batch.lines()[0]["key"] == shown["key"]
    receipt = grade(shown, right=True)
    assert marks(downloaded_lines()) == [None, None]
    assert "no longer among the results" in str(receipt.refused)


def test_a_mark_leaves_the_note_that_another_tab_wrote(batch):
    batch.run()
    grade(batch.lines()[0], note="Blurred.")
    grade(batch.lines()[0], right=False)
    assert downloaded_lines()[0]["grade"]["note"] == "Blurred."


@pytest.mark.parametrize("texts", [("One.", "Two.", "Three.", "Four."), ("Same.",) * 4])
def test_columns_with_the_same_settings_keep_their_own_grades(batch, texts):
    batch.say_in_turn(*texts)
    batch.run(columns=TWINS)
    for line, right in zip(batch.lines(), (True, False, None, True), strict=True):
        if right is not None:
            grade(line, right=right)
    assert marks(downloaded_lines()) == [True, False, None, True]
    assert grades_in_report(download("report.html")) == [True, False, None, True]
    batch.run(columns=TWINS)
    assert grades_in_report(batch.files()["report.html"]) == [True, False, None, True]


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(("flags", "column"), [([LONGER], "far"), ([], "far,temperature=0.5"), ([], TWINS[1])])
def test_a_grade_follows_the_same_answer_under_other_settings(batch, flags, column, is_old):
    batch.run()
    if is_old:
        store_as_the_first_release_did(batch)
    grade(batch.lines()[0], right=True)
    batch.run(*flags, columns=[column])
    assert marks(batch.lines()) == [True, None]


def test_the_latest_grade_follows_back_to_the_first_settings(batch):
    batch.run()
    grade(batch.lines()[0], right=True)
    grade(batch.lines()[1], right=True)
    batch.run(LONGER)
    grade(batch.lines()[0], right=False)
    grade(batch.lines()[1], right=None)
    batch.run()
    assert marks(batch.lines()) == [False, None]
    stored = batch.files()["grades.jsonl"]
    batch.run()
    assert batch.files()["grades.jsonl"] == stored


def test_a_grade_follows_through_a_run_that_failed(batch):
    batch.run()
    grade(batch.lines()[0], right=True)
    batch.server.refusal = 400, "Not now"
    assert batch.run(columns=["far,seed=1"]) == 1
    batch.server.refusal = None
    batch.run(columns=["far,seed=1"])
    assert marks(batch.lines()) == [True, None]


def test_a_grade_stays_in_its_column(batch):
    batch.run(columns=["far", "far,seed=1"])
    grade(batch.lines()[0], right=True)
    batch.run(LONGER, columns=["far", "far,seed=1", "far,seed=2"])
    assert marks(batch.lines()) == [True, None, None, None, None, None]
    batch.run(LONGER, columns=["far,seed=1"])
    assert marks(batch.lines()) == [None, None]


def test_a_grade_does_not_go_to_another_answer_and_the_report_says_so(batch):
    batch.run()
    grade(batch.lines()[0], right=True)
    batch.say("A dog.")
    batch.run(LONGER)
    assert marks(batch.lines()) == [None, None]
    assert "1 answer changed after being graded" in batch.said
    assert b"1 answer changed after being graded" in batch.files()["report.html"]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_grade_does_not_go_to_the_same_words_about_another_picture(batch, is_old):
    batch.run()
    if is_old:
        store_as_the_first_release_did(batch)
    grade(batch.lines()[0], right=True)
    shutil.copy("in/b.png", "in/a.png")
    batch.run()
    assert marks(batch.lines()) == [None, None]


def test_a_grade_does_not_go_to_the_same_words_after_another_prompt(batch):
    batch.run(columns=['far,prompt="Which animal is there?"'])
    grade(batch.lines()[0], right=True)
    batch.run(columns=['far,prompt="Which animal is missing?"'])
    assert marks(batch.lines()) == [None, None]


@pytest.mark.parametrize("fragment", [b"", b'{"version": 1, "ke'])
def test_a_stored_grade_is_read_also_behind_a_torn_line(batch, fragment):
    batch.run()
    stored = (DATA / "formats/1/grades.jsonl").read_bytes().replace(b"0" * 24, batch.lines()[0]["key"].encode())
    Path("out/grades.jsonl").write_bytes(fragment + stored)
    batch.run()
    assert marks(batch.lines()) == [True, None]


def test_a_report_of_the_first_release_shows_its_grades_and_takes_more(batch):
    batch.unpack_first_format()
    assert grades_in_report(download("report.html")) == [True, None]
    grade(batch.lines()[1], right=False)
    assert grades_in_report(download("report.html")) == [True, False]


def test_a_column_with_no_answers_yet_still_holds_up_the_verdict(batch, monkeypatch):
    Path("in/t.csv").write_text("file,prompt,expected\na.png,A,cat")
    append = ResultsFolder.append
    with monkeypatch.context() as patch:
        patch.setattr(
            ResultsFolder,
            "append",
            lambda *given: (append(*given), batch.asked == 2 and signal.raise_signal(signal.SIGTERM)),
        )
        batch.run(source="in/t.csv", columns=["far", "far,seed=1", "far,seed=2"])
    assert len(batch.lines()) == 2
    assert download("report.html") == batch.files()["report.html"]
    assert "have not all answered" in grade(batch.lines()[0], right=False).summary
