"""The top of a report, the user's note in it, and what a report must not give away."""

import io
import json
import re
import shutil
from datetime import date
from html import unescape
from pathlib import Path

import pytest

from tests.support import DATA
from vlmdemo.evals.batches.grading import export_file, read_scoreboard, render_current_summary
from vlmdemo.evals.batches.reporting.document import format_date
from vlmdemo.evals.batches.reporting.headline import split_conclusion
from vlmdemo.evals.batches.reporting.report import list_column_specs
from vlmdemo.evals.batches.reporting.significance import MIN_QUESTIONS
from vlmdemo.evals.batches.reporting.verdict import Verdict
from vlmdemo.evals.batches.storage.foreword import FOREWORD_JSON
from vlmdemo.evals.batches.storage.grades import make_answer_id
from vlmdemo.evals.batches.storage.results import ResultsFolder
from vlmdemo.ui.batch.grading import store_changes

FOLDER = ResultsFolder(Path("out"))


def download():
    file = io.BytesIO()
    export_file(FOLDER, "report.html", file)
    return file.getvalue().decode()


def read_text(report, start):
    """Return the text of the first element that begins like this."""
    return unescape(re.search(f"<{start}[^>]*>([^<]*)<", report)[1])


def write_table(*expected):
    rows = "".join(f"{name},Q,{answer}\n" for name, answer in zip(("a.png", "b.png"), expected, strict=True))
    Path("in/t.csv").write_text(f"file,prompt,expected\n{rows}")


def test_the_heading_the_title_and_the_grading_follow_a_grade(batch):
    write_table("cat", "dog")
    batch.say("bird")
    batch.run(source="in/t.csv")
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert report == download()
    assert read_text(report, "h1") == read_text(report, "title")
    assert read_text(report, "h1").startswith("No decision yet")
    byline = f"{format_date(date.today())} · Graded by rule against the expected answers"
    assert read_text(report, 'p class="byline"') == f"{byline} (2 answers)"

    store_changes(FOLDER, {make_answer_id(line): {"right": True} for line in batch.lines()})
    report = download()
    assert read_text(report, "h1") == read_text(report, "title") == "There are too few questions to rely on this score."
    assert read_text(report, 'p class="byline"').endswith("· Graded by hand (2 answers)")


def test_a_quoted_prompt_does_not_end_the_conclusion():
    conclusion, (rest,) = split_conclusion([Verdict("Use Q2.5, prompt “Look. Say.”. It is fast.")])
    assert (conclusion, rest.advice) == ("Use Q2.5, prompt “Look. Say.”.", "It is fast.")


def test_a_note_is_given_by_flag_or_typed_and_outlives_a_rerun(batch):
    batch.run("--title=<b>Ours</b>", "--note=From /srv/data/a")
    batch.run()
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert read_text(report, "title").startswith("<b>Ours</b> · No decision yet")
    assert read_text(report, 'p class="own-note"') == "From /srv/data/a"

    reply = store_changes(FOLDER, {"foreword": {"title": "", "note": "<i>Typed"}})
    assert "foreword" in reply["stored"]
    assert read_text(reply["summary"], 'p class="own-note"') == "<i>Typed"
    assert "limit is 200" in store_changes(FOLDER, {"foreword": {"title": "x" * 201}})["refused"]["foreword"]
    assert read_text(download(), 'p class="own-note"') == "<i>Typed"
    assert read_text(download(), "title").startswith("No decision yet")
    batch.run("--note=")
    assert 'class="own-note"' not in download()


def test_a_stored_note_is_read_and_a_newer_one_is_left_alone(batch):
    batch.run()
    stored = Path(shutil.copy(DATA / "formats/foreword-1/foreword.json", FOLDER.path / FOREWORD_JSON))
    assert read_text(download(), 'p class="own-title"') == "Invoices, second try"
    assert read_text(download(), 'p class="own-note"') == "We ship the cheaper one.\nCheck the totals by hand."
    stored.write_text('{"version": 2}')
    assert batch.run("--note=x") != 0
    assert "newer" in batch.said
    assert stored.read_text() == '{"version": 2}'


def test_a_report_of_the_first_release_gets_todays_top(batch):
    batch.unpack_first_format()
    report = download()
    assert "Batch report" not in report
    assert report.count("<h1") == report.count('<section class="summary">') == 1
    assert '<span class="licence">Apache-2.0</span>' in report


@pytest.mark.parametrize("fails", [False, True])
def test_a_report_holds_no_address_or_local_path(batch, tmp_path, fails):
    Path("in/t.csv").write_text(f"file,prompt\n{tmp_path / 'in/a.png'},Q\nb.png,Q\n{tmp_path / 'gone.png'},Q\n")
    if fails:
        batch.server.replies += [(400, {}, {"error": {"message": f"No {batch.server.url} in /srv/private/x"}})] * 2
    columns = ["far", str(tmp_path / "one" / "final"), str(tmp_path / "two" / "final")]
    batch.run(f"--settings={tmp_path / 'listed.toml'}", source=str(tmp_path / "in/t.csv"), columns=columns)

    for report in (Path("out/report.html").read_text(encoding="utf-8"), download()):
        assert [word for word in (tmp_path.name, "127.0.0.1", "/srv/private") if word in report] == []
        assert "final (2)" in report
    assert read_scoreboard(FOLDER).column_specs == columns


def test_a_column_that_is_named_by_its_server_is_found_again(tmp_path):
    listed = json.dumps(["m on server 1", "idle", "m on server 2,4bit"]).replace('"', "&quot;")
    (tmp_path / "report.html").write_text(f'<meta name="vlmdemo-columns" content="{listed}">\n')
    specs = list_column_specs(tmp_path / "report.html", ["m at b:2,4bit", "m at a:1"])
    assert specs == ["m at a:1", "idle", "m at b:2,4bit"]


def test_a_column_that_lost_its_host_is_found_again_without_the_settings(tmp_path):
    listed = json.dumps(["A model on a server", "idle", "tuned,seed=1"]).replace('"', "&quot;")
    (tmp_path / "report.html").write_text(f'<meta name="vlmdemo-columns" content="{listed}">\n')
    specs = list_column_specs(tmp_path / "report.html", ["tuned_gpubox,seed=1", "gpubox"])
    assert specs == ["gpubox", "idle", "tuned_gpubox,seed=1"]


def test_the_table_has_only_the_figures_that_some_column_has(batch):
    batch.run()
    assert re.findall('<th scope="col">([^<]*)', render_current_summary(FOLDER)) == ["Column", "Time an answer"]
    batch.run(columns=["far", "nobody/nothing"])
    assert '<th scope="col">Failed' in render_current_summary(FOLDER)


def test_an_assumed_box_format_is_said_once(batch):
    batch.say('[{"bbox_2d": [100, 100, 600, 700], "label": "cat"}]')
    batch.run("--task=detect", "--prompt=cat", columns=["far,seed=1", "far,seed=2"])
    (warning,) = re.findall('<p class="warning">([^<]*)', download())
    assert warning.startswith("The box format of every column is assumed to be xyxy/1000.")


def test_plain_answers_are_not_called_fields(batch):
    write_table('"{""a"": 1, ""b"": 2}"', "cat")
    batch.say('{"a": 1, "b": 2}')
    batch.run(source="in/t.csv")
    assert "got 2 of 3 fields and plain answers right" in batch.said


def run_with_one_wrong_answer(batch, question_count):
    rows = "".join(f"a.png,Question {number},cat\n" for number in range(question_count))
    Path("in/t.csv").write_text(f"file,prompt,expected\n{rows}")
    batch.say_in_turn(*["cat"] * (2 * question_count - 1), "dog")
    batch.run(source="in/t.csv", columns=["far,seed=1", "far,seed=2"])


def make_costs_differ(batch):
    costs = {"far,seed=1": {"visual_tokens": 100, "cost": 0.01}, "far,seed=2": {"visual_tokens": 200, "cost": 0.02}}
    FOLDER.rewrite("results.jsonl", [line | costs[line["column"]] for line in batch.lines()])


def read_charts():
    return "".join(re.findall("<svg.*?</svg>", render_current_summary(FOLDER)))


def test_only_a_chart_on_which_the_columns_differ_is_drawn(batch):
    run_with_one_wrong_answer(batch, MIN_QUESTIONS)
    assert "Visual tokens" not in read_charts()

    make_costs_differ(batch)
    assert "Visual tokens" in read_charts()
    assert "Dollars for 1,000 answers" in read_charts()


def test_too_few_questions_for_a_winner_get_no_chart(batch):
    run_with_one_wrong_answer(batch, MIN_QUESTIONS - 1)
    make_costs_differ(batch)
    assert read_charts() == ""
