"""A faithful transcription scores 1, and what any other lost or invented is counted, placed and named."""

import pytest

from tests.pdfs import make_page, show, show_lines
from vlmdemo.evals.documents.comparison import check_document
from vlmdemo.evals.documents.references import make_text_reference, read_text_layer_reference
from vlmdemo.families.documents.parsing import parse_document
from vlmdemo.media import Region, cut_region

PIXELS_PER_POINT = 200 / 72
FIRST = ["The harbour handled more freight than in any year before, and its north-", "ern quay was rebuilt."]
SECOND = ["Two cranes stood idle through the winter while divers inspected the piles", "under the old ferry ramp."]
PROSE = f"{' '.join(FIRST).replace('- ', '')}\n\n{' '.join(SECOND)}"
HEADER = "Annual report of the port 17"
ROWS = [
    ["Quay", "Ships", "Depth (m)", "Fees"],
    ["North", "120", "11.5", "7.25"],
    ["South", "85", "9.5", "11.5"],
    ["East", "64", "8.75", "3.10"],
    ["West", "31", "6.25", "2.40"],
]


def write_table(rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


FAITHFUL = f"{PROSE}\n\n{write_table(ROWS)}"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    # The file has the table first and column by column, which is not how anybody reads the page.
    cells = [show(ROWS[row][column], 72 + 90 * column, 540 - 14 * row) for column in range(4) for row in range(5)]
    content = "".join(cells) + show_lines(SECOND, y=610) + show_lines(FIRST) + show(HEADER, 72, 750)
    return make_page(tmp_path_factory.mktemp("page") / "port.pdf", content)


@pytest.fixture(params=["text layer", "file"])
def check(request, page):
    reference = make_text_reference(FAITHFUL, "file") if request.param == "file" else read_text_layer_reference(page)
    assert reference.kind == request.param
    return lambda text: check_document(parse_document(text), reference, page)


def check_text(text, expected):
    return check_document(parse_document(text), make_text_reference(expected, "expected"))


def check_page(text, page):
    return check_document(parse_document(text), read_text_layer_reference(page), page)


@pytest.mark.parametrize("header", ["", f"{HEADER}\n\n"])
def test_a_faithful_page_scores_one_with_or_without_its_header(check, header):
    result = check(header + FAITHFUL)
    assert result.score == 1
    assert not (result.lost_boxes or result.invented_spans or result.findings)


def test_the_same_page_scores_the_same_in_any_format(check):
    rows = ROWS[:-1]
    html_rows = "".join("<tr>" + "".join(f"<td>{text}</td>" for text in row) + "</tr>" for row in rows)
    otsl_rows = "".join("".join(f"<fcel>{text}" for text in row) + "<nl>" for row in rows)
    answers = [
        f"**{PROSE[:11]}**{PROSE[11:]}\n\n{write_table(rows)}",
        f'<div data-bbox="0 0 9 9"><p>{PROSE}</p></div><table>{html_rows}</table>',
        f"<doctag><page_header>{HEADER}</page_header><text>{PROSE}</text><otsl>{otsl_rows}</otsl></doctag>",
    ]
    (score,) = {check(answer).score for answer in answers}
    assert 0.9 < score < 1


def test_a_lost_column_is_named_and_its_own_occurrence_of_a_number_is_marked(check):
    result = check(f"{PROSE}\n\n{write_table([[*row[:2], row[3]] for row in ROWS])}")
    assert result.findings == ['A table lost its column "Depth (m)": 4 numbers.']
    assert result.lost_numbers == ["11.5", "9.5", "8.75", "6.25"]
    assert [box[0] / PIXELS_PER_POINT for box in result.lost_boxes] == pytest.approx([252] * 5, abs=2)


@pytest.mark.parametrize(
    ("answer", "finding"),
    [
        (f"{PROSE}\n\n{write_table(ROWS[:-1])}", 'A table lost its row "West 31 6.25 2.40": 3 numbers.'),
        (PROSE, "Most or all of a table was lost"),
        (FAITHFUL.replace(" ".join(SECOND), ""), 'A passage was lost, from "Two cranes stood idle through the": 17'),
        (f"{FAITHFUL}\n\nProfits will surely double once our new airport opens next spring.", "A passage was invented"),
        (f"{FAITHFUL}\n\n" + "The harbour handled more freight. " * 3000, "The answer repeats itself"),
    ],
    ids=["row", "table", "paragraph", "invention", "loop"],
)
def test_a_large_fault_is_named_and_costs(check, answer, finding):
    result = check(answer)
    (sentence,) = result.findings
    assert sentence.startswith(finding)
    assert result.score < 0.97


def test_a_loop_in_a_footer_costs(check):
    assert check(f"<doctag><text>{FAITHFUL}</text><page_footer>{'page one ' * 500}</page_footer></doctag>").score < 0.2


def test_the_invented_occurrence_is_marked():
    result = check_text("The red boat passed the red pier at noon.", "The red boat passed the pier at noon.")
    assert [(span.start, span.end) for span in result.invented_spans] == [(24, 27)]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("an efficient office", "an e\ufb03cient of\u00adfice"),
        ('"it\'s" well-known - yes', "\u201cit\u2019s\u201d well\u2010known \u2014 yes"),
        ("- one\n- two", "1. one\n2. two"),
        ("fell by -3.5 in 1990-95", "fell by \u22123.5 in 1990\u201395"),
        ("12,500 and 1,250,000", "12 500 and 1250000"),
        (r"so \(\alpha^{2} \leq \frac{\sin x}{1 0}\)", "so \u03b1² ≤ sin \U0001d465 / 10"),
        (r"about \(10^{-3}\) m", "about 10⁻³ m"),
        ("as in [1, 2]", "as in [1,2]"),
        ("SUMMARY", "S U M M A R Y"),
        ("東京は2024年に", "東 京 は \uff12\uff10\uff12\uff14 年 に"),
        ("حل المشكلات مع Python من", "حل المشكالت مع Pythonمن"),
    ],
)
def test_typesetting_does_not_count(written, expected):
    assert check_text(written, expected).score == 1
    assert check_text(expected, written).score == 1


@pytest.mark.parametrize(
    ("written", "expected", "lost", "invented"),
    [
        ("net 4.5", "net \u22124.5", ["\u22124.5"], ["4.5"]),
        ("net 318.20", "net (318.20)", ["(318.20)"], ["318.20"]),
        ("net 45", "net 4.5", ["4.5"], ["45"]),
        ("net 1.250", "net 1,250", ["1,250"], ["1.250"]),
        ("net 12", "net 1 2", ["1", "2"], ["12"]),
        ("got 7 and", "got 7 and 7 and 7", ["7", "7"], []),
        ("see", "see Table 3 and [12] on DB2", [], []),
        ("增长了5.3%", "增长了5.8%", ["5.8"], ["5.3"]),
    ],
)
def test_numbers_are_listed_as_written(written, expected, lost, invented):
    result = check_text(written, expected)
    assert (result.lost_numbers, result.invented_numbers) == (lost, invented)
    assert result.score < 1


def test_a_merged_heading_that_markdown_repeats_counts_once():
    repeated = write_table([["Quay", "Depth 2020", "Depth 2020"], ["Quay", "low", "high"], ["North", "9", "11"]])
    plain = "Quay Depth 2020 low high North 9 11"
    assert check_text(plain, repeated).score == check_text(repeated, plain).score == 1


def test_a_lost_chinese_character_is_marked_alone(tmp_path):
    page = make_page(tmp_path / "a.pdf", show("abcd", 72, 400), characters=dict(zip("abcd", "港口很大", strict=True)))
    assert check_page("港口很大", page).score == 1
    ((left, _, right, _),) = check_page("港口大", page).lost_boxes
    assert (left / PIXELS_PER_POINT, right / PIXELS_PER_POINT) == pytest.approx((83, 88), abs=1)


def test_a_footnotes_mark_is_optional_and_an_exponent_is_not(tmp_path):
    content = (
        show("Tides", 72, 400) + show("4", 96.5, 404, size=6) + show("10", 110, 400) + show("6", 121.2, 404, size=6)
    )
    page = make_page(tmp_path / "a.pdf", content)
    assert check_page("Tides⁴ 10⁶", page).score == check_page("Tides \\(10^6\\)", page).score == 1
    assert check_page("Tides 106", page).invented_numbers == ["106"]


@pytest.mark.parametrize(("below", "lost"), [("Figure 1: Tonnage", []), ("Figure 1 shows tonnage", ["250"])])
def test_text_in_a_frame_is_optional_only_above_a_figures_caption(tmp_path, below, lost):
    content = show_lines(FIRST) + "72 400 200 150 re S " + show("250 tons", 90, 480) + show(below, 72, 385)
    result = check_page(f"{' '.join(FIRST)}\n\n{below}", make_page(tmp_path / "a.pdf", content))
    assert result.lost_numbers == lost


def test_a_frame_with_a_logo_is_no_figure(tmp_path):
    logo = "q 40 0 0 40 72 400 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 00> EI Q "
    page = make_page(tmp_path / "a.pdf", logo + "72 400 400 200 re S " + show("Amount due 84.50", 200, 500))
    assert check_page("Amount due", page).lost_numbers == ["84.50"]


def test_a_total_at_the_foot_of_a_page_is_no_footer(tmp_path):
    page = make_page(tmp_path / "a.pdf", show_lines(FIRST) + show("Total 84.50", 72, 40))
    assert check_page(" ".join(FIRST), page).lost_numbers == ["84.50"]


def test_a_region_is_checked_against_its_own_words(page):
    assert check_page(" ".join(FIRST), cut_region(page, Region((0, 350, 1700, 450)))).score == 1
    assert read_text_layer_reference(cut_region(page, Region((0, 1500, 900, 1900)))) is None


@pytest.mark.parametrize(
    ("written", "expected", "lost", "invented"),
    [
        ("214", "(214)", ["(214)"], ["214"]),
        ("(455)", "455", ["455"], ["(455)"]),
        ("-214", "(214)", [], []),
        ("2019 and 3", "(2019) and (3)", [], []),
        (r"\(x \tag{12}\)", "x (12)", [], []),
        ("12 £4.50", "12 $4.50", ["$4.50"], ["£4.50"]),
        ("18 €", "18%", ["18%"], ["18 €"]),
        ("5% or $5", "$ 5 or 5 %", [], []),
    ],
)
def test_brackets_and_units_are_part_of_a_figure(written, expected, lost, invented):
    result = check_text(f"It was {written} then", f"It was {expected} then")
    assert (result.lost_numbers, result.invented_numbers) == (lost, invented)


def test_a_finding_quotes_the_page_as_it_is_written(tmp_path):
    lines = ["Q3 highlights: the administ-", "ration sold more ships than in any year before.", *SECOND]
    page = make_page(tmp_path / "quote.pdf", show_lines(lines))
    assert '"Q3 highlights: the administration"' in check_page(" ".join(SECOND), page).findings[0]


def test_a_figure_accounts_for_labels_but_not_for_sentences(tmp_path):
    caption = "Figure 1: Freight by year"
    content = show_lines(FIRST) + "72 400 300 220 re S " + show(caption, 72, 385)
    page = make_page(tmp_path / "figure.pdf", content)
    sentence = check_page(f"{' '.join(FIRST)}\n\nThe board paid $9,500 to 77 owners.\n\n{caption}", page)
    assert sentence.invented_numbers == ["9,500", "77"]
    labels = check_page(f"{' '.join(FIRST)}\n\nTons $9,500 77\n\n{caption}", page)
    assert labels.score == 1
    assert labels.findings[0].endswith("The numbers among them: $9,500, 77.")


def test_justified_prose_is_no_table(tmp_path):
    rows = [["the board", "met twice"], ["and then", "agreed that"], ["all quays", "were sound"], ["for many", "years"]]
    cells = [show(row[column], 72 + 150 * column, 540 - 14 * i) for column in range(2) for i, row in enumerate(rows)]
    page = make_page(tmp_path / "prose.pdf", show_lines(FIRST) + "".join(cells))
    findings = check_page(" ".join([*FIRST, *(row[0] for row in rows)]), page).findings
    assert not any("table" in finding for finding in findings)


def test_a_quote_has_no_spaces_between_chinese_characters():
    assert '"本公司营业收"' in check_text("Sales", "本 公 司 营 业 收 入 增 长").findings[0]
