"""A transcribed page in each format to one structure, and that structure to Markdown."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.support import picture_of
from vlmdemo.families.documents.markdown import join_pages, write_markdown
from vlmdemo.families.documents.parsing import parse_document
from vlmdemo.families.documents.structure import Block, Document, TableCell
from vlmdemo.families.layout import Layout, Visual

# A page of 1000 x 2000 pixels, which the model gets at 250 x 500.
PAGE = Visual(picture_of((1000, 2000)), Layout.from_unknown_cutting((1000, 2000), (250, 500)), released_tokens=0)
BOX = "<loc_50><loc_100><loc_250><loc_200>"
TABLE = (
    '<table><tr><td rowspan="2">Zone</td><td colspan="2">Zsales</td></tr><tr><td>Zmay</td><td>Zjune</td></tr></table>'
)
ROWS = ((TableCell("Zone", 2, 1), TableCell("Zsales", 1, 2)), (TableCell("Zmay"), TableCell("Zjune")))
SENTENCE = r"Zif a < b, <name> Zpays $5 or $10 for \(x^2\) Zapples."

# One page in each format. Its words start with Z, which no markup does.
ANSWERS = {
    "doctags": (
        f"<doctag><section_header_level_1>{BOX}Zreport</section_header_level_1>\n<text>{BOX}{SENTENCE}</text>\n"
        f"<otsl>{BOX}<fcel>Zone<fcel>Zsales<lcel><nl><ucel><fcel>Zmay<fcel>Zjune<nl></otsl>\n"
        f"<ordered_list><list_item>{BOX}Zfirst</list_item></ordered_list><formula>{BOX}Ze = m</formula></doctag>"
    ),
    "chandra": (
        '<div data-bbox="100 200 500 400" data-label="Section-Header"><h2>Zreport</h2></div>\n'
        "<div><p>Zif a < b, <name> <b>Zpays</b> $5 or $10 for <math>x^2</math> Zapples.</p></div>\n"
        f'<div data-bbox="100 200 500 400" data-label="Table">{TABLE}</div><ol><li>Zfirst</li></ol>'
        '<div data-label="Equation-Block"><math display="block">Ze = m</math></div>'
    ),
    "qwen html": (
        f'```html\n<html><body><h2 data-bbox="100 200 500 400">Zreport</h2><p>{SENTENCE}</p>'
        f'<div class="table" data-bbox="100 200 500 400">{TABLE}</div><ol><li>Zfirst</li></ol>'
        '<div class="formula"><img/><div>$$Ze = m$$</div></div></body></html>\n```'
    ),
    "qwen markdown": (
        "```markdown\n## Zreport\n\nZif a < b, <name> *Zpays* $5 or $10 for $x^2$ Zapples.\n\n"
        "<!-- Table (100, 200, 500, 400) -->\n\\begin{tabular}{|l|p{2cm}|c|}\n\\hline\n"
        "\\multirow{2}{*}{Zone} & \\multicolumn{2}{c}{\\textbf{Zsales}} \\\\ \\cline{2-3}\n & Zmay & Zjune \\\\\n"
        "\\end{tabular}\n\n1. Zfirst\n\n$$\nZe = m\n$$\n```"
    ),
    "deepseek": "".join(
        f"<|ref|>{label}<|/ref|><|det|>[[99.9, 199.8, 499.5, 399.6]]<|/det|>\n{text}\n\n"
        for label, text in [
            ("sub_title", "## Zreport"),
            ("text", SENTENCE),
            ("table", TABLE),
            ("text", "1. Zfirst"),
            ("equation", r"\[Ze = m\]"),
        ]
    ),
    "dots": json.dumps(
        [
            {"bbox": [25, 100, 125, 200], "category": label, "text": text}
            for label, text in [
                ("Section-header", "## Zreport"),
                ("Text", SENTENCE),
                ("Table", TABLE),
                ("List-item", "1. Zfirst"),
                ("Formula", "$$Ze = m$$"),
            ]
        ]
    ),
}


def list_texts(document):
    return [text for block in document.blocks for text in (block.text, *(c.text for r in block.rows for c in r))]


def summarize(answer):
    return [(block.kind, block.text) for block in parse_document(answer).blocks]


@pytest.mark.parametrize("name", ANSWERS)
def test_every_format_gives_the_same_page(name):
    document = parse_document(ANSWERS[name])
    assert document == Document(
        (
            Block("heading", "Zreport", level=2),
            Block("text", SENTENCE),
            Block("table", rows=ROWS),
            Block("list_item", "1. Zfirst"),
            Block("formula", "Ze = m"),
        )
    )
    assert parse_document(write_markdown(document)) == document
    assert parse_document(ANSWERS[name], PAGE).blocks[2].box == (100, 400, 500, 800)


@pytest.mark.parametrize("name", ANSWERS)
def test_an_answer_cut_at_any_length_loses_no_word(name):
    for length in range(len(ANSWERS[name])):
        answer = ANSWERS[name][:length]
        kept = " ".join(list_texts(parse_document(answer, PAGE)))
        assert re.findall(r"Z[a-z]*", kept) == re.findall(r"Z[a-z]*", answer), answer


@pytest.mark.parametrize("name", ANSWERS)
def test_a_cut_table_is_kept_and_flagged_in_the_file_too(name):
    document = parse_document(ANSWERS[name].partition("june")[0])
    assert [block.is_unfinished for block in document.blocks] == [False, False, True]
    assert document.notes == ("The answer ends in an unfinished table block.",)
    assert parse_document(write_markdown(document)) == document


@pytest.mark.parametrize(
    ("answer", "blocks"),
    [
        (f"<picture>{BOX}<table><caption>{BOX}Fig. 1</caption></picture>", [("picture", ""), ("caption", "Fig. 1")]),
        (f"<chart>{BOX}<bar_chart><ched>Year<nl></chart>", [("picture", ""), ("table", "")]),
        (f"<otsl>{BOX}<fcel>1<nl><caption>{BOX}Table 1</caption></otsl>", [("table", ""), ("caption", "Table 1")]),
        (f"<code>{BOX}<_HTML_><title>A</title>\n  <br></code>", [("code", "<title>A</title>\n  <br>")]),
        (f"<checkbox_selected>{BOX}Yes</checkbox_selected>", [("text", "☑ Yes")]),
        (f"<footnote>{BOX}See <td> and <form>.</footnote>", [("footnote", "See <td> and <form>.")]),
        (
            f"<key_value_region>{BOX}<key_0>{BOX}Name<link_1></key_0><value_1>{BOX}Total</value_1></key_value_region>",
            [("text", "Name"), ("text", "Total")],
        ),
        (f"<inline><text>{BOX}Let</text><formula>{BOX}x</formula></inline>", [("text", r"Let \(x\)")]),
        (f"{BOX}One\n{BOX}Two", [("text", "One"), ("text", "Two")]),  # from a server that drops special tokens
        ('<p data-bbox="1 2 3 4"><input type="checkbox" checked/> 10<sup>3</sup></p>', [("text", r"☑ 10\(^{3}\)")]),
        ('<div data-bbox="1 2 3 4" data-label="Image"><img alt="A cat"/></div>', [("picture", "A cat")]),
        ('<div data-bbox="1 2 3 4" data-label="Page-Footer"><p>7</p></div>', [("page_footer", "7")]),
        ("<!-- Image (1, 2, 3, 4) -->\n\n![A dog](dog.png)", [("picture", ""), ("picture", "A dog")]),
        ("<|ref|>image<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>", [("picture", "")]),
        ("<|ref|>Exit only<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>", [("text", "Exit only")]),
        ('[{"bbox": [1, 2, 3, 4], "category": "Picture"}]', [("picture", "")]),
        ("[{'bbox': [1, 2, 3, 4], 'category': 'Title', 'text': 'Hello'}]", [("title", "Hello")]),
        ("Here it is:\n```markdown\n# A\n```\nDone.", [("text", "Here it is:"), ("title", "A"), ("text", "Done.")]),
        ("```\n# a comment\nx = 1\n```", [("code", "# a comment\nx = 1")]),
        ("7. Seven\n9. Nine", [("list_item", "7. Seven"), ("list_item", "9. Nine")]),
        ("H$_2$O and $ \\alpha $ and $n$", [("text", r"H\(_2\)O and \(\alpha\) and \(n\)")]),
    ],
)
def test_blocks(answer, blocks):
    assert summarize(answer) == blocks


@pytest.mark.parametrize(
    "text",
    [
        "From $5-$10, or US$3 and 4$.",
        "It costs $5 (in $) a day, and $HOME/$USER is a path.",
        "Price ($) and tax ($)",
        "$1,200 + $300 = $1,500",
        "If a <b and c> d, write to <name> about <table> and <td>.",
        "30*20*10 and __init__ and a[i](x) and R&D",
        "[1]: Smith",
        "<table> starts a table.",
    ],
)
def test_text_that_looks_like_markup_stays_text(text):
    assert summarize(text) == [("text", text)]


@pytest.mark.parametrize(
    "answer",
    [
        f"<doctag><stamp>{BOX}Paid</stamp></doctag>",
        "<stamp>Paid</stamp>",
        '<div data-bbox="1 2 3 4" data-label="stamp">Paid</div>',
        '[{"bbox": [1, 2, 3, 4], "category": "stamp", "text": "Paid"}]',
    ],
)
def test_unknown_markup_keeps_its_text_and_is_named(answer):
    assert parse_document(answer) == Document(
        (Block("text", "Paid"),), ('The markup "stamp" is not known. Its text was kept.',)
    )


def test_otsl_merges_a_rectangle_and_keeps_a_cell_that_joins_nothing():
    [table] = parse_document("<otsl><ched>A<lcel><fcel>B<nl><ucel><xcel><ecel><nl><lcel><ucel>C<nl></otsl>").blocks
    assert table.rows == (
        (TableCell("A", 2, 2, is_header=True), TableCell("B")),
        (TableCell(""),),
        (TableCell(""), TableCell("C")),
    )


def test_broken_json_keeps_its_words_and_spoils_no_other_region():
    document = parse_document('[{"bbox": [1, 2, 3, 4], "text": "A 12" pipe"}, {"bbox": [1, 2, 3, 4], "text": "Next"}]')
    assert [re.findall(r"\w+", text) for text in list_texts(document)] == [["A", "12", "pipe"], ["Next"]]
    assert document.notes == ("Some of the JSON was broken, and was repaired.",)


def test_a_pipe_table_keeps_the_extra_cells_of_a_row():
    assert list_texts(parse_document("| a |\n|---|\n| 1 | 2 |")) == ["", "a", "1", "2"]


def test_huge_spans_and_deep_nesting_stay_bounded():
    document = parse_document('<table><tr><td colspan="999999999" rowspan="999999999">x</td></tr></table>')
    assert document.blocks[0].rows == ((TableCell("x"),),)
    assert document.notes == ("A merged cell was too large, and is shown as a single cell.",)
    for opening in ("<ul><li>", "> ", f"<unordered_list><list_item>{BOX}", '{"bbox":', "<table><tr><td>"):
        document = parse_document(opening * 2000 + "Zdeep")
        assert "Zdeep" in " ".join(list_texts(document))
        assert max(block.level for block in document.blocks) <= 8


def test_the_file_is_plain_markdown():
    document = Document(
        (
            Block("page_header", "Annual report"),
            Block("title", "Sales", level=1),
            Block("list_item", "1. North"),
            Block("list_item", r"Up by \(x^2\)", level=1),
            Block("table", rows=((TableCell("Item", is_header=True),), (TableCell("a|b"),))),
            Block("picture"),
        )
    )
    markdown = write_markdown(document)
    assert markdown == (
        "<!-- page header: Annual report -->\n\n# Sales\n\n1. North\n   - Up by $x^2$\n\n"
        "| Item |\n| --- |\n| a\\|b |\n\n<!-- picture -->\n"
    )
    assert parse_document(join_pages([markdown, "", markdown])) == replace(document, blocks=document.blocks * 2)


SIGNS = [*"#*_-+=>|~`$\\<&[]()!:.{}\"' \n", "a", "1", "1. ", "```", "$$", "-->", "<!--", "&lt;", "---", "<b>", "</b>"]
LIVE = ["<script>", "<img src=x>", "![a](http://a.test/b.png)", "[a](javascript:b)", "<http://a.test>", "[a]: /b"]
MARKUP = ["<doctag>", "<text>", "</text>", BOX, "<fcel>", "<nl>", "<lcel>", "<inline>", "<table>", "</table>", "<td>"]
MARKUP += ["<li>", "<math>", "</math>", "<sup>", "<html>", "<|ref|>", '[{"bbox":', "\\begin{tabular}", "\\(", "\\)"]
KINDS = ["text", "heading", "list_item", "code", "picture", "page_footer"]


def join_pieces(pieces):
    return st.lists(st.sampled_from(pieces), max_size=12).map("".join)


def make_document(kind, text):
    if kind == "pipes":
        return Document((Block("table", rows=((TableCell(text), TableCell("b")),)),))
    if kind == "merged":
        return Document((Block("table", rows=((TableCell(text, column_span=2),),)),))
    return Document((Block(kind, text),))


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from([*KINDS, "pipes", "merged"]), join_pieces([*SIGNS, *LIVE, r"\(x_1\)", r"\(a<b\)"]))
def test_writing_then_parsing_gives_the_same_text(kind, text):
    assume(text.strip())  # No parser makes an empty block.
    document = make_document(kind, text)
    parsed = parse_document(write_markdown(document))
    assert "".join("".join(list_texts(parsed)).split()) == "".join("".join(list_texts(document)).split())


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from([*KINDS, "formula", "pipes", "merged"]), join_pieces([*SIGNS, *LIVE, "\\(", "\\)"]))
def test_a_models_text_is_never_live_in_the_file(kind, text):
    viewer = MarkdownIt("commonmark").enable("table")
    viewer.validateLink = lambda url: True
    html = viewer.render(write_markdown(make_document(kind, text)))
    ours = {"p", "h2", "ul", "ol", "li", "pre", "code", "br", "table", "thead", "tr", "th", "td", "em", "strong"}
    assert set(re.findall(r"<([a-zA-Z]\w*)", html)) <= ours


@settings(derandomize=True, deadline=None, max_examples=400)
@given(join_pieces([*SIGNS, *MARKUP]))
def test_a_word_after_any_markup_is_kept(markup):
    assert "Zword" in " ".join(list_texts(parse_document(f"{markup} Zword.", PAGE)))
