"""The verdict names a winner, or a cheaper column, only as far as the questions and the unsure answers allow."""

import csv
import io
import json
import random
from pathlib import Path

import pytest

from tests.evals.batches.grading import download, grade
from tests.support import noise
from vlmdemo.api import python
from vlmdemo.evals.batches.reporting.significance import bound_shortfall
from vlmdemo.evals.batches.reporting.standings import QuestionScore, compute_standing
from vlmdemo.evals.batches.reporting.verdict import build_verdict
from vlmdemo.evals.batches.running import cells

FAILED = {"error": "The server is down."}
UNABLE = {"error": "It cannot detect.", "model_failed": True, "correct": 0}
UNSURE_RIGHT = {"correct": 1, "unsure": True}
UNSURE_WRONG = {"correct": 0, "unsure": True}


def column(title, outcomes, seconds=1, **shared):
    """Return a standing. An outcome is a score, or the fields of a line."""
    lines = []
    for index, outcome in enumerate(outcomes):
        line = {"file": f"{index}.png", "asked_page": None, "prompt": "?", "expected": ["a"], **shared}
        line |= outcome if isinstance(outcome, dict) else {"correct": outcome}
        if "error" not in line:
            line |= {"text": "", "seconds": seconds, "visual_tokens": 64, "weights_bytes": 1}
        lines.append(line)
    return compute_standing(title, title.lower(), lines)


def extraction(right, total):
    fields = [{"name": f"field {index}", "right": index < right} for index in range(total)]
    return {"correct": right / total, "field_scores": fields}


def test_fields_are_counted_and_not_each_files_share():
    sparse = column("Sparse", [extraction(1, 1), extraction(1, 1), extraction(2, 6)])
    full = column("Full", [extraction(0, 1), extraction(0, 1), extraction(6, 6)])
    assert sparse.score.mean == 0.5
    assert full.score.mean == 0.75
    assert build_verdict([sparse, full]).evidence.startswith("Full got 6 of 8 fields right")


def test_an_extraction_that_the_model_could_not_do_costs_all_its_fields():
    standing = column("A", [extraction(3, 3), UNABLE], expected=['{"a": 1, "b": 2, "c": 3}'])
    assert standing.score.mean == 0.5


@pytest.mark.parametrize(("count", "winner"), [(3, None), (5, None), (6, "good")])
def test_too_few_questions_give_no_winner(count, winner):
    verdict = build_verdict([column("Bad", [0] * count, 0.1), column("Good", [1] * count)])
    assert verdict.winner == winner
    assert verdict.advice == ("Use Good." if winner else "No decision yet: more questions are needed.")


def test_a_cheaper_column_with_a_wide_bound_is_not_recommended():
    verdict = build_verdict([column("Slow", [1] * 10, 4), column("Fast", [1] * 8 + [0] * 2)])
    assert verdict.winner is None
    assert "point" not in verdict.text
    # 2 wins in 10 become the 6 that are needed.
    assert verdict.advice.startswith("No decision yet: about 18 more questions")


def test_level_columns_are_told_how_many_questions_would_bound_the_gap():
    verdict = build_verdict([column("Slow", [1] * 10, 4), column("Fast", [1] * 10)])
    assert verdict.advice.startswith("No decision yet: about 16 more questions")
    assert verdict.advice.endswith("would show that either will do if the scores hold.")


@pytest.mark.parametrize(
    ("cost", "advice"),
    [
        (0.001, "Use B to save money: it costs 90% less than A, and is at most 5 percentage points worse."),
        (0.01, "Use either A or B: each is at most 5 percentage points worse than the other."),
    ],
)
def test_a_close_tie_starts_with_what_to_use(cost, advice):
    verdict = build_verdict([column("A", [1] * 90 + [0] * 10, cost=0.01), column("B", [1] * 89 + [0] * 11, cost=cost)])
    assert verdict.text.splitlines()[0] == advice
    assert verdict.winner is None


def test_a_tie_still_rules_out_a_column_that_is_clearly_worse():
    verdict = build_verdict([column("A", [1] * 10), column("B", [1] * 9 + [0]), column("C", [0] * 10)])
    assert verdict.evidence.endswith("Clearly worse than A: C.")


def test_a_bound_that_holds_with_any_grades_is_offered_while_the_winner_is_open():
    verdict = build_verdict([column("A", [1] * 100, 3), column("B", [1] * 98 + [UNSURE_RIGHT] * 2)])
    assert verdict.advice.startswith("No decision yet: grading by hand is needed")
    assert "Until then, use B to save time" in verdict.advice
    assert verdict.winner is None


def test_a_cheaper_column_is_recommended_with_its_bound():
    large = column("Large", [1] * 380 + [0] * 20, 4)
    small = column("Small", [1] * 368 + [0] * 32)
    verdict = build_verdict([small, large, column("Poor", [1, 0] * 200, 0.1)])
    assert verdict.winner == "large"
    quote = "\n>\n".join(f"> {paragraph}" for paragraph in verdict.text.splitlines())
    assert quote in (Path(__file__).parents[3] / "docs/scores.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("count", "is_recommended"), [(25, False), (26, True)])
def test_agreeing_on_a_few_questions_does_not_show_two_columns_to_be_equal(count, is_recommended):
    verdict = build_verdict([column("Slow", [1] * count, 4), column("Fast", [1] * count)])
    assert verdict.winner is None
    assert verdict.advice.startswith("Use Fast") == is_recommended


def test_the_bound_covers_the_true_gap():
    generator = random.Random(0)
    right, wrong = (QuestionScore(value, 1, value, value, "rule") for value in (1, 0))
    outcomes = [(right, right), (wrong, right), (right, wrong)]
    misses = 0
    for _ in range(300):
        own, rival = zip(*generator.choices(outcomes, weights=[80, 15, 5], k=40), strict=True)
        misses += bound_shortfall(own, rival) < 0.1
    assert misses <= 15


@pytest.mark.parametrize(
    ("first", "second", "winner", "words"),
    [
        ([1] * 9 + [UNSURE_RIGHT], [0] * 9 + [UNSURE_WRONG], "a", "holds with any grade for the 2 unsure answers"),
        ([1] * 10, [0] * 5 + [UNSURE_WRONG] * 5, None, "5 unsure answers could change the winner"),
        ([UNSURE_RIGHT] * 10, [0] * 10, None, "10 unsure answers could change the winner"),
        ([1] * 10, [1] * 5 + [0] * 4 + [UNSURE_WRONG], None, "1 unsure answer would not give a winner"),
        ([UNSURE_WRONG] * 10, [0] * 10, None, "could change the winner"),
    ],
)
def test_there_is_no_winner_if_unsure_answers_could_change_it(first, second, winner, words):
    verdict = build_verdict([column("A", first), column("B", second)])
    assert verdict.winner == winner
    assert words in verdict.text


@pytest.mark.parametrize(
    ("outcomes", "advice"),
    [
        ([1] * 18 + [0] * 2, "Expect A to score between 70% and 97%"),
        ([1], "There are too few questions"),
        ([UNSURE_RIGHT], "This score is provisional, with 1 unsure answer"),
        ([UNABLE], "No decision yet: no model in this batch can do the task"),
    ],
)
def test_a_lone_column_gets_advice_with_no_empty_range(outcomes, advice):
    text = build_verdict([column("A", outcomes)]).text
    assert text.startswith(advice)
    assert "and 100%" not in text


def test_a_lone_columns_unsure_answers_give_a_range():
    assert "between 50% and 75%" in build_verdict([column("A", [1, 1, 0, UNSURE_RIGHT])]).text


@pytest.mark.parametrize("expected", [["a"], []])
def test_a_failure_that_is_not_the_models_is_not_wrong_and_the_verdict_waits(expected):
    failing = column("A", [1] * 9 + [FAILED], expected=expected)
    assert failing.score.mean == 1
    verdict = build_verdict([failing, column("B", [0] * 10, expected=expected)])
    assert verdict.advice.startswith("No decision yet: the batch needs another run, once what failed is fixed")
    assert verdict.evidence.startswith("1 cell failed")
    assert verdict.winner is None


def test_the_verdict_waits_for_a_column_with_no_answers():
    assert "not all answered" in build_verdict([column("A", [1] * 9), column("B", [])]).text


def test_a_model_that_cannot_be_asked_has_no_score_and_is_left_out():
    unable = column("C", [UNABLE] * 9)
    assert unable.score is None
    verdict = build_verdict([column("A", [1] * 9), column("B", [0] * 9), unable])
    assert verdict.winner == "a"
    assert "C is left out, since it could not be asked: It cannot detect." in verdict.text


def test_stored_answers_for_each_page_keep_their_score_but_give_no_verdict():
    pages = [{"file": "a.pdf", "page": page, "correct": int(page == 2)} for page in (1, 2, 3)]
    assert column("A", pages).score.mean == 1
    assert "asks about the whole document" in build_verdict([column("A", pages), column("B", pages)]).text


def test_pages_that_are_graded_by_hand_each_count():
    pages = [{"file": "a.pdf", "page": page, "correct": int(page == 2)} for page in (1, 2)]
    assert column("A", pages, expected=[]).score.mean == 0.5


def test_python_gets_the_winner(batch, listing, engine, monkeypatch):
    settings = listing(batch.server.entry("served", concurrency=1))
    monkeypatch.setattr(python, "_get_settings", lambda: settings)
    monkeypatch.setattr(python, "_get_engine", lambda: engine)
    Path("in/t.csv").write_text("file,prompt,expected\n" + "".join(f"a.png,Count {at},3\n" for at in range(6)))
    batch.say_in_turn(*["4", "3"] * 6)
    assert python.batch("in/t.csv", out="out", columns=["far", "far,seed=1"])["winner"] == "far,seed=1"
    assert python.batch("in/t.csv", out="out", columns=["far", "far,seed=1"], limit=3)["winner"] is None


def downloaded_line():
    return json.loads(download("results.jsonl"))


def downloaded_row():
    (row,) = csv.DictReader(io.StringIO(download("results.csv").decode("utf-8-sig")))
    return row


def test_a_grade_settles_an_unsure_answer_until_it_is_taken_back(batch, monkeypatch):
    monkeypatch.setattr(cells, "score_answer", lambda *_: UNSURE_WRONG)
    Path("in/t.csv").write_text("file,prompt,expected\na.png,What?,kitten")
    batch.run(source="in/t.csv")
    (line,) = batch.lines()
    assert downloaded_row()["unsure"] == "1"
    assert "1 unsure answer" in batch.said
    assert "unsure" not in grade(line, right=True).summary
    batch.run(source="in/t.csv")
    assert batch.lines()[0]["unsure"] is False
    assert downloaded_row()["unsure"] == "0"
    grade(line, right=None)
    assert downloaded_line() == line


@pytest.mark.parametrize(("right", "correct"), [(True, 0.75), (False, 0.5)])
def test_a_grade_on_an_extraction_is_about_its_unsure_fields(batch, monkeypatch, right, correct):
    fields = [
        {"name": name, "given": "", "expected": "", "right": name in "ab", "unsure": name == "c"} for name in "abcd"
    ]
    monkeypatch.setattr(cells, "score_answer", lambda *_: {"correct": 0.5, "unsure": True, "field_scores": fields})
    Path("in/t.csv").write_text("file,prompt,expected\na.png,What?,kitten")
    batch.run(source="in/t.csv")
    assert "between 50% and 75%" in batch.said
    grade(batch.lines()[0], right=right)
    assert f"{correct:.0%}" in grade(batch.lines()[0], note="Close.").summary
    batch.run("--max-new-tokens=99", source="in/t.csv")
    assert batch.lines()[0]["correct"] == correct
    assert batch.lines()[0]["unsure"] is False


def test_an_own_prompt_may_not_replace_different_questions(batch):
    Path("in/t.csv").write_text("file,prompt,expected\na.png,What?,cat\nb.png,How many?,1")
    assert batch.run(source="in/t.csv", columns=["far,prompt=Be brief."]) == 1
    assert "would replace 2 different questions" in batch.said
    assert batch.asked == 0
    assert batch.run(source="in/t.csv", columns=["far,prompt={prompt} Be brief."]) == 0


def test_a_box_that_cannot_be_read_is_unsure_and_the_cure_is_named(batch):
    noise((400, 200)).save("wide.png")
    Path("t.jsonl").write_text(json.dumps({"file": "wide.png", "prompt": "cat", "boxes": [[0, 100, 100, 200]]}))
    batch.say("Left and top: 0, 100. Right and bottom: 100, 200.")
    batch.run("--task=detect", source="t.jsonl", columns=["far,prompt=Where is the {prompt}?"])
    assert batch.lines()[0]["unsure"]
    assert "numbers could not be read as boxes" in batch.said
