"""An answer is shown as the model wrote it."""

import json
import re
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import DATA, tags
from vlmdemo.views.markdown import render_markdown

REPORTED = [json.loads(line) for path in DATA.glob("answers/*.jsonl") for line in path.read_text("utf-8").splitlines()]
SIGNS = r"* ** _ __ ~~ ` ``` ~~~ | |---|---| :- === --- \ [ ] ( ) ![ < > <b> <!-- --> &amp; &#65; ^ { } % $ $$"
WORDS = r"\( \) \[ \] \frac http://a.invalid/x 1995. 30 x Word é 猫 ملف"
SPACED = "\n", "\n", "\n\n", " ", "  ", "    ", "\t", "\r", '"', "# ", "> ", "- ", "+ ", "]: ", "1. ", "7) ", "007. "
PIECES = *SIGNS.split(), *WORDS.split(), *SPACED


def shown(text):
    """As a reader sees it, with a typeset formula standing for its source."""
    html = re.sub(r"<math.*?<annotation[^>]*>", "", render_markdown(text), flags=re.DOTALL)
    return unescape(re.sub(r"<[^>]*>", "", html))


def letters(text):
    return "".join(filter(str.isalnum, text))


@settings(max_examples=2000)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_no_letter_or_digit_is_lost_changed_or_moved(text):
    assert letters(shown(text)) == letters(text)


@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from(["1", "a b", "", "`x|y`", "\\|", "$2"]), min_size=1, max_size=4), max_size=4))
def test_a_ragged_table_keeps_every_cell(rows):
    text = "| A | B |\n|---|---|\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)
    assert "<table" in render_markdown(text)
    assert letters(shown(text)) == letters(text)


@pytest.mark.parametrize("case", REPORTED, ids=range(len(REPORTED)))
def test_reported_answers(case):
    assert [each for each in case["shows"] if each not in shown(case["text"])] == []


@pytest.mark.parametrize(
    "text",
    ["1995.", "30*20*10 cm", "2**3**2", "__init__ and a_b_c", "-", "> 50", ">= 3", "~5 or ~6", "&lt;i&gt; &amp;",
     r"C:\_a\*", "It costs $5 or $10.", "$5-$10", "<b>a</b>", "30厘米*20厘米*10厘米", "30 см*20 см*10 см", "1½*2½*3",
     "*.png, not a*.jpg", "# of items: 3", "PATH=$PATH:$HOME/bin", "=SUM($A$1:$B$9)", "$A_DIR/$B_DIR", "$x=1;$y=2",
     "> 1.5", "> $2.50", "> 0.05 mg"],
)  # fmt: skip
def test_signs_that_are_no_markup_stay(text):
    assert shown(text).strip() == text
    assert "<math" not in render_markdown(text)


@pytest.mark.parametrize("name", ["aligned", "align*", "split", "gathered", "cases", None])
def test_the_rows_of_a_formula_stay_apart(name):
    rows = r"x &= 12 \\ 3y &= 4"
    html = render_markdown("$$" + (rf"\begin{{{name}}} {rows} \end{{{name}}}" if name else rows) + "$$")
    assert html.count("<mtr") == 2
    assert "&amp;" not in html.partition("<annotation")[0]


def test_answers_are_markdown():
    found = [tag for tag, _ in tags(render_markdown("# A\n**Two**:\n\n- *a*\n- `b`")) if tag != "div"]
    assert found == ["h1", "p", "strong", "ul", "li", "em", "li", "code"]


@pytest.mark.parametrize(
    "raw",
    ["<script>1</script>", "<img src=x>", "![a](http://example.invalid/a.png)", "[a](javascript:alert(1))",
     r"$\href{javascript:1}{a}$", r"$\text{<img src=x>}$", r"$\style{background:url(x)}{a}$"],
)  # fmt: skip
def test_an_answer_can_neither_run_nor_fetch_anything(raw):
    for tag, attributes in tags(render_markdown(raw)):
        assert tag in ("p", "a", "code", "semantics", "annotation") or tag.startswith("m")
        assert not attributes.keys() & {"src", "style"}
        assert attributes.get("href", "http").startswith("http")


@pytest.mark.parametrize(
    ("text", "tag"),
    [(r"\( \pi r^2 \)", "msup"), (r"$\frac{1}{2}$", "mfrac"), ("\\[\n1 + \\sqrt{x}\n- 2\n\\]", "msqrt"),
     (r"$$\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}$$", "mtable"), (r"\(\boxed{12}\)", "menclose"),
     ("$2 + 2$", "math"), ("$3x$", "math"), ("设$x$为", "math"), (r"$\sin x$", "mspace"),
     ("这是**重点**内容", "strong")],
)  # fmt: skip
def test_latex_is_typeset(text, tag):
    assert f"<{tag}" in render_markdown(text)


@pytest.mark.parametrize("text", [r"$\frac{1$", r"$\nosuch{x}$", r"\(\phantom{12}\)", r"\(5 % 3\)", r"\(100 % 10\)"])
def test_a_formula_that_would_lose_something_is_shown_as_its_source(text):
    assert "<math" not in render_markdown(text)
    assert shown(text).strip() == text


def test_a_quote_ends_at_a_line_without_its_sign():
    quote, _, after = render_markdown("> Quoted\n> too\nMy own words").partition("</blockquote>")
    assert "too" in quote
    assert "My own words" in after


def test_a_long_table_stays_one_table():
    html = render_markdown("|a|b|c|\n|-|-|-|\n" + "|1|||\n" * 1500)
    assert html.count("<tr>") == 1501


def test_a_pipe_inside_code_stays_in_its_cell():
    html = render_markdown("| Command | Use |\n|---|---|\n| `ls | wc` | count |")
    assert html.count("<td") == 2
    assert "<code>ls | wc</code>" in html
