"""A reference column: the rules for agreement, the verdict, and the batch that has one."""

import csv
import io
import json
import re
import shlex
from html import unescape
from pathlib import Path

import pytest

from tests.support import SMOLVLM
from vlmdemo.api.batches import make_batch
from vlmdemo.chat.column import Column
from vlmdemo.core.options import Options
from vlmdemo.evals.batches.agreement import measure_agreement
from vlmdemo.evals.batches.grading import export_file, render_current_summary
from vlmdemo.evals.batches.reporting.agreement_verdict import build_agreement_verdict, summarize_agreement
from vlmdemo.evals.batches.reporting.standings import compute_standings
from vlmdemo.evals.batches.storage.results import ResultsFolder
from vlmdemo.evals.batches.two_replies import compare_replies
from vlmdemo.evals.scoring.scorer import ScoringContext

CATS = "How many cats are there?"
DESCRIBE = "Describe the picture."
CAPTION = "A grey cat lies on a sofa beside a window. It has 2 green eyes."
OTHER_CAPTION = "A dog runs across a wide lawn in the sun. It has 2 brown ears."
OTHER = "far,seed=1"


def answer(text, column="m/small", **fields):
    line = {"file": "a.png", "prompt": "", "expected": [], "column": column, "text": text, "marks": []}
    return line | {"seconds": 1, "visual_tokens": 64, "weights_bytes": 100} | fields


def extraction(data, **fields):
    return answer(json.dumps(data), fields="any", data=data, **fields)


def boxes(*corners):
    marks = [{"kind": "box", "label": "", "input": 0, "points": [box[:2], box[2:]]} for box in corners]
    return answer("", marks=marks)


def measure(line, reference, question="", task=None):
    reference = reference | {"column": "m/large"}
    return line | measure_agreement(line, "m/large", reference, ScoringContext(question, task=task), [(100, 100)])


def decide(pairs, question=CATS, task=None):
    lines = []
    for own, reference in pairs:
        reference = answer(reference, "m/large", seconds=4, weights_bytes=400, task=task)
        lines += [measure(line, reference, question, task) for line in (reference, answer(own, task=task))]
    standings = compute_standings(lines, [Column("m/large"), Column("m/small")])
    verdict = build_agreement_verdict(summarize_agreement(lines), standings)
    assert verdict.winner is None
    assert not re.search("accura|correct|right", verdict.text, re.IGNORECASE)
    return verdict.text


@pytest.mark.parametrize(
    ("question", "first", "second", "agree"),
    [
        (CATS, "There are 3 cats.", "Three.", True),
        (CATS, "There are 3 cats.", "I can see three cats in the image.", True),
        (CATS, "There are 3 cats.", "There are 4 cats.", False),
        (CATS, "There are no cats.", "0", True),
        (CATS, "There are no cats.", "There are two cats.", False),
        (CATS, "", "3", False),
        ("How many?", "There are 3 cats.", "Three.", True),
        ("How many animals?", "There are 3 cats on the sofa.", "I count three animals in this picture.", True),
        ("Is there a dog?", "Yes, there is a dog in the image.", "Yes.", True),
        ("Is there a dog?", "Yes, it lies on the mat.", "No, there is only a cat here.", False),
        ("What colour is the car?", "The car is red.", "Red", True),
        ("What colour is the car?", "The colour of the car is red.", "It is blue.", False),
        ("What is the capital shown?", "The capital shown is Paris.", "Lyon", False),
        ("What is the date?", "The date is 5 March 2021.", "2021-03-05", True),
        ("What is the total?", "The total is $12.50.", "The total on the receipt is 12.5 dollars.", True),
        ("What is in this picture?", "There are 3 cats.", "There are 3 dogs.", False),
        ("What is in this picture?", "There are 3 cats.", "Three.", True),
        ("What animal is it?", "This picture shows a cat.", "I can see a cat.", True),
        ("What animal is it?", "This picture shows a cat.", "I see a dog in the picture.", False),
        ("How many?", "3-4", "34", False),
        (DESCRIBE, CAPTION, CAPTION, True),
        (DESCRIBE, CAPTION, OTHER_CAPTION, None),
        (DESCRIBE, CAPTION, "A cat.", None),
        (DESCRIBE, "There are 2 cats on a red sofa.", "There are 2 planes in a clear sky.", None),
        (DESCRIBE, "The grey cat is sleeping.", "The old man is sleeping.", None),
    ],
)
def test_two_replies_are_compared_alike_in_either_order(question, first, second, agree):
    for pair in ((first, second), (second, first)):
        check = compare_replies(*pair, ScoringContext(question))
        assert (check and check.is_right) == agree


def test_an_option_may_be_given_by_its_letter_or_its_words():
    context = ScoringContext("Which colour?", options=("red", "blue"))
    assert compare_replies("The colour in the picture is blue.", "B. blue", context).is_right
    assert not compare_replies("The colour in the picture is blue.", "The answer is A.", context).is_right


def test_fields_are_counted_and_two_blanks_agree():
    reference = extraction({"total": "12.50", "tax": None, "tip": "N/A", "shop": "Ada's"})
    line = measure(extraction({"total": 12.5, "tax": "", "tip": None, "shop": "Bo's", "date": "today"}), reference)
    assert line["agreement"] == 3 / 5
    assert line["compared"]["differences"] == ["shop: “Bo's”, against “Ada's”", "date: “today”, against nothing"]
    assert "correct" not in line


def test_fields_that_the_reference_did_not_get_to_do_not_count():
    assert measure(extraction({"a": 1, "b": 2}), extraction({"a": 1}, incomplete=True))["agreement"] == 1


def test_boxes_agree_by_overlap_and_count_as_a_number():
    own, reference = boxes([0, 0, 10, 11]), boxes([0, 0, 10, 10], [50, 50, 60, 60])
    assert measure(own, reference, task="detect")["agreement"] == pytest.approx(2 / 3, abs=1e-3)
    assert measure(answer("None."), answer("I see no cat."), task="detect")["agreement"] == 1
    assert measure(answer("Two."), reference, task="count")["agreement"] == 1


def test_only_a_failure_of_the_column_itself_counts_against_it():
    failed = {"column": "m/small", "error": "No."}
    assert measure(answer("3"), failed | {"model_failed": True})["agreement"] is None
    assert measure(failed, answer("3"))["agreement"] is None
    assert measure(failed | {"model_failed": True}, answer("3"))["agreement"] == 0


def test_the_verdict_says_whether_a_column_can_replace_the_reference():
    same, different = ("Three.", "There are 3 cats."), ("4", "3")
    replaces = "small can replace large: its agreement is at least 94%, and it takes 75% less time and 75% less memory"
    assert decide([same] * 99 + [different]).startswith(replaces)
    assert decide([same] * 60 + [different] * 40).startswith("Keep large")
    assert decide([same] * 34).startswith("No decision yet: more questions are needed")
    assert "can replace" in decide([same] * 35)
    assert "may mean the same" in decide([("sofa", "sofa")] * 50 + [("couch", "sofa")] * 50, "What is it?")


def test_free_text_gets_no_figure_even_if_some_is_identical():
    text = decide([(CAPTION, CAPTION)] * 50 + [(CAPTION, OTHER_CAPTION)] * 50, DESCRIBE)
    assert "takes blind votes or a judge" in text
    assert "%" not in text


def test_pages_with_other_numbers_are_no_replacement():
    page = "The harbour office counted the boats in spring and sold permits to most of them. " * 5 + "In all {} came."
    text = decide([(page.format(412), page.format(412))] * 99 + [(page.format(413), page.format(412))], task="markdown")
    assert "some of its numbers differ" in text
    assert "It differs in 1 number." in text


@pytest.mark.parametrize(("reference", "count"), [(f"{SMOLVLM},budget=320", 6), (SMOLVLM, 7)])
def test_the_reference_stays_one_column_in_a_sweep(batch, reference, count):
    unset = "task metric limit encoding map files label_format date_order judge criteria title note"
    arguments = dict.fromkeys(unset.split()) | {"prompts": [CATS], "sweep": True, "reference": reference}
    columns = make_batch(Path("in"), Path("out"), [Column(SMOLVLM)], Options(), arguments).columns
    assert len(columns) == count
    assert columns.count(Column.parse(reference)) == 1


def test_a_reference_is_added_reported_and_dropped_without_asking_again(batch):
    batch.say_in_turn("There are 3 cats.", "Two.")
    assert batch.run(f"--prompt={CATS}") == 0
    assert "--reference COLUMN" in batch.said
    assert "vlmdemo open" not in batch.said  # One column cannot be voted on.

    batch.say("Three.")
    assert batch.run(f"--prompt={CATS}", f"--reference={OTHER}") == 0
    assert [line["agreement"] for line in batch.lines()] == [1, None, 0, None]
    assert not any("correct" in line for line in batch.lines())
    assert "agrees with the reference on 1 of 2 answers" in batch.said
    assert "vlmdemo open out" in batch.said
    rows = list(csv.DictReader(io.StringIO(batch.files()["results.csv"].decode("utf-8-sig"))))
    assert (rows[2]["agreement"], rows[2]["differences"]) == ("0.0", "“Two.”, against “Three.”")

    report = batch.files()["report.html"].decode()
    folder, exported = ResultsFolder(Path("out")), io.BytesIO()
    export_file(folder, "report.html", exported)
    assert exported.getvalue().decode() == report
    assert render_current_summary(folder) in report
    assert re.findall(r'<button[^>]* data-offer="(\w+)"', render_current_summary(folder)) == ["vote", "judge"]
    words = shlex.split(unescape(re.search(r'<pre class="verbatim">(vlmdemo batch.*?)</pre>', report)[1]))
    assert next(word for word in words if word.startswith("--reference")).replace("reference", "column") in words

    assert batch.run(f"--prompt={CATS}", columns=("far", OTHER)) == 0
    assert not any("agreement" in line or "compared" in line for line in batch.lines())
    assert batch.asked == 4


def test_with_labels_the_score_leads_and_agreement_follows(batch):
    Path("table.csv").write_text(f"file,prompt,expected\nin/a.png,{CATS},3\nin/b.png,{CATS},4\n")
    batch.say("Three.")
    assert batch.run(f"--reference={OTHER}", source="table.csv") == 0
    assert [(line["correct"], line["agreement"]) for line in batch.lines()] == [(1, 1), (1, None), (0, 1), (0, None)]
    assert batch.said.index("got 1 of 2 right") < batch.said.index("agrees with the reference on 2 of 2")
    assert "data-offer" not in render_current_summary(ResultsFolder(Path("out")))


def test_criteria_need_a_judge(batch):
    assert batch.run("--prompt=What?", "--criteria=Be brief.") == 1
    assert "--judge" in batch.said
    assert batch.asked == 0


def test_unsure_answers_give_one_range():
    text = decide([("sofa", "couch")] * 42, "What is the cat on?")
    assert "unsure of 42 answers" in text
    assert re.findall(r"\d+%(?:–| and )\d+%", text) == ["0% and 100%"]
