"""No text, from a user or a model, takes time that grows faster than its length.

Each text is one piece repeated. It is long enough that linear work stays far below the limit on processor time,
and quadratic work goes far over it.
"""

import ast
import json
import random
import re
from contextlib import suppress

import pytest

from tests.patterns import find_slow_text, find_uses, pattern_calls, recipes_for, sources, uses_in
from tests.scripted_engine import ISAAC, MOLMO, QWEN
from tests.support import picture_of
from vlmdemo.chat.column import Column
from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.evals.arena.word_diff import diff_words
from vlmdemo.evals.masking import mask_names
from vlmdemo.evals.scoring.metrics import METRICS
from vlmdemo.evals.scoring.scorer import ScoringContext, score_answer
from vlmdemo.families.catalog import find_release
from vlmdemo.families.formats.table import make_grounding
from vlmdemo.families.other import OTHER
from vlmdemo.families.other.layout import UnknownGeometry
from vlmdemo.families.plan import plan
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import parse_pages, parse_region
from vlmdemo.views.answer_html import render_prose
from vlmdemo.views.markdown import render_markdown

pytestmark = pytest.mark.slow

EXEMPT = {"vlmdemo/ui/server/manual.py"}  # Its patterns see only the manual.
PATHS = [path for path, tree in sources().items() if pattern_calls(tree) and path not in EXEMPT]


def slow_patterns(uses):
    rounds = (1000, None), (10_000, 12), (200_000, 2)
    found = ((use, find_slow_text(use.apply, recipes_for(use.pattern), rounds, seconds=2)) for use in uses)
    return [f"line {use.line}: {use.method} of {use.pattern.pattern!r} on {recipe}" for use, recipe in found if recipe]


@pytest.mark.parametrize("path", PATHS)
def test_every_pattern_of_the_package(path):
    assert slow_patterns(uses_in(path)) == []


def test_the_search_finds_a_slow_pattern_in_a_table_and_passes_a_quick_one():
    source = "for pattern, new in TABLE:\n    re.sub(pattern, new, text)"
    uses = find_uses(ast.parse(source), {"re": re, "TABLE": [(r"\s+", " "), (r"\s*<b>", "")]})
    (found,) = slow_patterns(uses)
    assert "<b>" in found


def test_patterns_are_made_only_where_the_search_looks():
    imports = [node for tree in sources().values() for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert [node.names[0].name for node in imports if node.module in ("re", "regex")] == []


def recipes(pieces, starts=("",), ends=("", " x"), mixed=40):
    """Return a recipe for each piece after each start, and some seeded ones that mix the pieces."""
    draws = random.Random(0)
    single = [(start, piece, draws.choice(ends)) for start in starts for piece in pieces]
    mixtures = ("".join(draws.choices(pieces, k=draws.randint(2, 3))) for _ in range(mixed))
    return single + [(draws.choice(starts), piece, draws.choice(ends)) for piece in mixtures]


def assert_linear(function, recipes, length=50_000):
    def call(text):
        with suppress(UserError):
            function(text)

    rounds = (length // 50, None), (length // 8, 5), (length, 2)
    assert find_slow_text(call, recipes, rounds, seconds=5) is None


@pytest.mark.parametrize("parse", [parse_pages, parse_region, Column.parse], ids=lambda parse: parse.__qualname__)
def test_what_is_typed_into_a_setting(parse):
    pieces = " ", "1", "1,", "1-,", ",", "=", '="', '\\"', ",trim", "[", ";"
    assert_linear(parse, recipes(pieces, starts=("", "5-", 'a/b,prompt="')), length=150_000)


WORDS = " ", "\n", "A ", "B, ", "not 1 ", "1 ", "2 in ", "one ", "million ", "1/2/2020 ", "answer: ", "answer is x "
MARKUP = "\\boxed{", "**", "<a ", "a:", "|", "-", ".", "(", "Wait. ", "So no. ", "\u0315\u0300"


@pytest.mark.parametrize("expected", ["B", "yes", "3", "12 March 2018", "[red, 4]", '{"total": "3", "to": ["Ann"]}'])
def test_scoring_a_reply(expected):
    context = ScoringContext("How many were there in 2020?", options=["red", "5 cm"])
    texts = recipes(WORDS + MARKUP, mixed=15) + recipes((" ", ".", "- "), starts=("1",), ends=("jan 2020",), mixed=0)
    assert_linear(lambda text: score_answer(text, [expected], context), texts, length=30_000)


def test_scoring_a_reply_that_counts():
    def score(text):
        score_answer(" ".join(map(str, range(len(text) // 5))), ["3"])

    assert_linear(score, [("", " ", "")], length=30_000)


def test_scoring_against_a_long_right_answer():
    assert_linear(
        lambda text: score_answer("3", [text]),
        recipes((*WORDS, ",", "[", "9"), starts=("", "["), mixed=0),
        length=30_000,
    )


@pytest.mark.parametrize("metric", METRICS)
def test_a_benchmarks_score(metric):
    assert_linear(lambda text: score_answer(text, ["red"] * 4, metric=metric), recipes(WORDS + MARKUP, mixed=0))


def test_an_expected_box_with_a_huge_number_is_only_text():
    assert score_answer("", [json.dumps([[0, 0, 10**400, 5]])])["rule"] == "text"


MARKS = {
    QWEN: (
        ("", '{"point_2d": [1, 2], "label": ', '{"point_2d": [1'),
        ("{", '{\\"', '"', "a", " ", "a:", "[", "```", '{"point_2d": [1, 2]}', '{"point_2d": [1, 2], "a": "b"} x'),
        ("", "x]}"),
    ),
    MOLMO: (
        ("", '<points coords="', '<tracks coords="1 1 1 1">'),
        ("<points ", '"', "1 ", " ", ";", "</", 'x1="1', '<points coords="1 1 5 5">a</points>'),
        ("", 'x">a</points>'),
    ),
    ISAAC: (
        ("", "<point ", '<point t="1', "<collection>"),
        ("<point ", "'", '"', "a", " ", "a=", "(1,", "<collection>", "<point>(1,2)</point>"),
        ("", 'x">(1,2)</point>', ">(1,2)</point></collection>"),
    ),
}


@pytest.mark.parametrize("model", MARKS)
def test_reading_marks(model):
    release, (starts, pieces, ends) = find_release(model), MARKS[model]
    visuals = plan(release.geometry, [picture_of((640, 480))], None)
    texts = [(start, piece, end) for start in starts for piece in pieces for end in ends]
    assert_linear(lambda text: release.family.grounding.parse(text, visuals), texts, length=150_000)
    assert_linear(lambda text: render_prose(release.family.grounding.parse(text, visuals)), recipes(pieces, mixed=0))


@pytest.mark.parametrize("name", ["assumed", "paligemma"])
def test_reading_other_models_marks(name):
    grounding = make_grounding(OTHER, name, None, "detect")
    visuals = plan(UnknownGeometry(), [picture_of((640, 480))], None)
    pieces = "[", "(1,2),", "a[1,2,3,4]", "<ref>", "<box>", " ", "1", "a ", '{"box": [', "<loc0001>", "<seg001>", "```"
    texts = [(start, piece, "") for start in ("", "[[1,2", "<loc0001>" * 4) for piece in pieces]
    assert_linear(lambda text: grounding.parse(text, visuals), texts)


INLINE = "\\(", "\\[ ", "$", "$a ", "*a ", "a* ", "_a", "~~a ", "`", "``a`", "<", "](http://a", " ", "|"
LINES = "\\[\n", "$$a\n", "a\n", "\n", "> ", "> a\n", "> # a\nb\n", "- ", "- a\n", "1. a\n ", "a|b\n", "-|-\n", "```\n"


def test_markdown():
    assert_linear(render_markdown, recipes(INLINE + LINES, mixed=60))


@pytest.mark.parametrize(
    "piece", ["\\[\n", "\\(a", "> # a\nb\n", "|a" * 200 + "\n" + "|-" * 200 + "\na" * 300 + "\n\n"]
)
def test_markdown_that_is_left_open(piece):
    assert_linear(render_markdown, [("", piece, "")])


def test_a_formula_that_defines_commands():
    names = ["\\" + "x" * length for length in range(1, 10)]
    bodies = ["a", *(("{" + name + "}") * 9 for name in names[:-1])]
    definitions = "".join(f"\\newcommand{{{name}}}{{{body}}}" for name, body in zip(names, bodies, strict=True))
    source = f"$${definitions}{names[-1]}$$"
    assert_linear(render_markdown, [("", source, "")], length=50 * len(source))


def test_masking_names():
    question = Turn.from_user("Who?")
    rivals = [Exchange(question, request=Request(model, (question,), Options())) for model in (QWEN, "gemma3:4b")]
    pieces = "Qwen", "Qwen-", "Qwen2.", "-", ".", "1", " ", "gemma 3"
    assert_linear(lambda text: mask_names(text, rivals), recipes(pieces, starts=("", "Qwen-")), length=150_000)


def test_comparing_two_answers():
    assert_linear(lambda text: diff_words("a " * 1500, text), recipes((" ", "a ", "a b ", "a."), mixed=0))
