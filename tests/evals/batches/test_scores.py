import pytest

from vlmdemo.chat.column import Column, group_by_model
from vlmdemo.core.errors import UserError
from vlmdemo.evals.arena.word_diff import diff_words
from vlmdemo.evals.batches.reporting.standings import compute_wilson_interval
from vlmdemo.evals.batches.reporting.summary import find_pareto_frontier
from vlmdemo.evals.scoring.places import match_marks
from vlmdemo.evals.scoring.scorer import score_answer
from vlmdemo.families.marks import Mark


@pytest.mark.parametrize(
    ("text", "expected", "scores"),
    [
        (" **Paris.** ", ["paris"], (1, 1, 1)),
        ("The total is $323.00.", ["323.00"], (0, 1, 0)),
        ("15", ["5"], (0, 0, 0)),
        ("5.2", ["5"], (0, 0, 0)),
        ("1,500", ["500"], (0, 0, 0.6)),
        ("-5", ["5"], (0, 0, 0)),
        ("Total: $1,234.50", ["1234.5"], (0, 1, 0)),
        ("It is 47.00 at gate-9.", ["47"], (0, 1, 0)),
        ("It is gate-9.", ["9"], (0, 1, 0)),
        ("12:30", ["30"], (0, 0, 0)),
        ("Agent 7", ["007"], (0, 0, 0)),
        ("concatenate", ["cat"], (0, 0, 0)),
        ("这是一只猫。", ["猫"], (0, 1, 0)),
        ("20418", ["99999", "20417"], (0, 0, 0.8)),
        ("", ["a"], (0, 0, 0)),
    ],
)
def test_exact_match_the_rules_and_anls(text, expected, scores):
    exact, by_rule, anls = scores
    assert score_answer(text, expected, metric="exact")["correct"] == exact
    assert score_answer(text, expected)["correct"] == by_rule
    assert score_answer(text, expected, metric="anls")["correct"] == anls


def test_wilsons_interval():
    assert compute_wilson_interval([1] * 8 + [0] * 2) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert compute_wilson_interval([1] * 3).low == pytest.approx(0.4385, abs=1e-4)


def test_the_frontier_has_what_nothing_cheaper_beats():
    assert find_pareto_frontier([(4, 90), (1, 50), (2, 40), (3, 90), (1, 30)]) == [(1, 50), (3, 90)]


def test_a_word_diff_keeps_text_as_text():
    html, alike = diff_words("A <b> cat sits.", "A <b> dog sits.")
    assert html == "A &lt;b&gt;<del> cat</del><ins> dog</ins> sits."
    assert round(alike, 2) == 0.86


def test_a_word_diff_keeps_removed_and_added_words_apart():
    assert diff_words("Cats sit.", "Dogs sit.")[0] == "<del>Cats</del> <ins>Dogs</ins> sit."
    assert diff_words("The cat sat down.", "cat sat.")[0] == "<del>The</del> cat sat<del> down</del>."


def test_marks_match_once_each_across_kinds():
    def mark(kind, *points, input=0, times=()):
        return Mark(kind, points, "", input, times)

    boxes = [mark("box", (0, 0), (100, 100)), mark("box", (200, 0), (300, 100))]
    cases = {
        (mark("box", (10, 0), (110, 100)), mark("box", (260, 0), (360, 100))): (1, 2, 2),
        (mark("point", (50, 50)), mark("point", (60, 60)), mark("point", (250, 50), input=1)): (1, 2, 3),
    }
    assert {other: match_marks(boxes, other, [(400, 300)] * 2) for other in cases} == cases
    track = mark("track", (0, 0), (99, 99), times=(0.0, 1.0))
    points = [mark("point", (9, 9), times=(0.1,)), mark("point", (99, 99), times=(2.0,))]
    assert match_marks([track], points, [(400, 300)]) == (1, 2, 2)


def test_a_column_reads_back_from_its_spec():
    column = Column.parse("a/b, 4bit, budget=320, top-p=0.5,temperature=1e-1")
    assert column == Column("a/b", True, 320, 0.1, 0.5) == Column.parse(column.spec)


def test_a_columns_prompts_may_hold_anything():
    column = Column("a/b", budget=64, prompt='Say "4bit", or=\\ not.\n{prompt}', system="@Be, brief")
    assert Column.parse(column.spec, read=str.upper) == column
    assert Column.parse('a/b,prompt=A 5" disk?,system=@file,4bit', str.upper) == Column(
        "a/b", True, prompt='A 5" disk?', system="FILE"
    )
    assert Column.parse("a/b,system=@file").system == "@file"  # an endpoint reads no path


@pytest.mark.parametrize("spec", ["", "4bit", "a/b,8bit", "a/b,budget=0", "a/b,seed=x", "a/b,top_p=2", "a/b,budget="])
def test_a_bad_column_is_named(spec):
    with pytest.raises(UserError, match=f"The column '{spec}' cannot be used"):
        Column.parse(spec)


def test_loaded_models_go_first_and_each_model_together():
    columns = [Column("a"), Column("b"), Column("a", budget=64), Column("a", True)]
    assert group_by_model(columns, lambda model, four_bit: model == "b") == [[1], [0, 2], [3]]
