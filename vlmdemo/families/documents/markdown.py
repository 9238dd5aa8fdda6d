"""Writes a document as Markdown in which a model's text is only ever text: no live HTML, picture or link."""

import re
from collections.abc import Callable, Iterable
from html import escape

from vlmdemo.families.documents.formulas import INLINE_FORMULA, match_dollar_formula
from vlmdemo.families.documents.structure import Block, Document, Rows, TableCell

_SIGN = re.compile(r"[\\`*$|~]|(?<![^\W_])_|_(?![^\W_])|(?<=\]):")
_ENTITY_START = re.compile(r"&(?=#?\w+;)")
_TAG_START = re.compile(r"<(?!\s)")
# The last character of each is escaped, at the start of a line: a heading, a quote, a list or an underline.
_BLOCK_MARKER = re.compile(r"^(?:[#>]|[-+=](?=[-=\s]|$)|:(?=-)|\d{1,9}[.)](?=\s|$))", re.MULTILINE)
_LIST_NUMBER = re.compile(r"([0-9]{1,9}[.)]) (?!\(?\w+[.)]\s|\[\d+\])")
# A viewer that knows no formulas would read these as a tag or a link. A space after them means nothing in LaTeX.
_LIVE_IN_FORMULA = re.compile(r"<(?=[A-Za-z/!?|]|[^\s<>]*@)|\](?=[(:])")


def write_markdown(document: Document) -> str:
    """Return a document as Markdown.

    Page headers and footers are in comments, so that they stay in the file but do not interrupt its text. A comment
    also stands for each picture, and follows an unfinished block.
    """
    pieces = []
    indents: list[int] = []  # For each open list, the column at which its last item's text starts.
    for block in document.blocks:
        if block.kind == "list_item":
            pieces.append("\n" if indents else "\n\n")
            del indents[block.level :]
            item, text_column = _write_list_item(block.text, indents[-1] if indents else 0)
            indents.append(text_column)
            pieces.append(item)
        else:
            indents = []
            pieces += ["\n\n", _write_block(block)]
        if block.is_unfinished:
            indents = []
            pieces.append("\n\n<!-- unfinished -->")
    return "".join(pieces[1:]) + "\n" if pieces else ""


def join_pages(markdowns: Iterable[str]) -> str:
    """Return several pages' Markdown as one file, with a comment between each page and the next."""
    pages = [markdown.strip("\n") for markdown in markdowns]
    return "\n\n<!-- page break -->\n\n".join(pages) + "\n" if pages else ""


def _write_block(block: Block) -> str:
    match block.kind:
        case "title" | "heading":
            level = 1 if block.kind == "title" else max(block.level, 2)
            text = _write_inline(" ".join(block.text.split()))
            return "#" * level + " " + re.sub(r"#$", r"\\#", text)
        case "table":
            return _write_pipe_table(block.rows) if _fits_pipes(block.rows) else _write_html_table(block.rows)
        case "formula":
            return f"$${_write_latex(block.text)}$$"
        case "code":
            longest_run = max(map(len, re.findall("`+", block.text)), default=0)
            fence = "`" * max(longest_run + 1, 3)
            return f"{fence}text\n{block.text}\n{fence}"
        case "picture" if block.text:
            return f"<!-- picture, described below -->\n\n{_write_paragraph(block.text)}"
        case "picture":
            return "<!-- picture -->"
        case "page_header" | "page_footer":
            text = escape(block.text, quote=False).replace("\n", "&#10;").replace("](", "]&#40;")
            return f"<!-- {block.kind.replace('_', ' ')}: {text} -->"
        case _:
            return _write_paragraph(block.text)


def _write_list_item(text: str, indent: int) -> tuple[str, int]:
    """Return a list item, and the column at which its text starts."""
    number = _LIST_NUMBER.match(text)
    marker = f"{number[1]} " if number else "- "
    text = text[number.end() :] if number else text
    text_column = indent + len(marker)
    # Only a list that starts at 1 may follow a line of text directly.
    gap = "\n" if number and indent and int(number[1][:-1]) != 1 else ""
    return gap + " " * indent + marker + _write_paragraph(text).replace("\n", "\n" + " " * text_column), text_column


def _write_paragraph(text: str) -> str:
    lines = "\n".join(_write_inline(line.strip()) for line in text.splitlines() if line.strip())
    escaped = _BLOCK_MARKER.sub(lambda marker: f"{marker[0][:-1]}\\{marker[0][-1]}", lines)
    return escaped.replace("\n", "  \n")  # Two spaces keep a line break.


def _escape_markdown(text: str) -> str:
    text = _SIGN.sub(r"\\\g<0>", text)
    text = _ENTITY_START.sub("&amp;", text)
    text = _TAG_START.sub("&lt;", text)
    return text.replace("](", "]&#40;")  # With a backslash, the parenthesis would open a formula.


def _escape_html(text: str) -> str:
    return escape(text, quote=False).replace("$", "&#36;").replace("](", "]&#40;")


def _write_inline(line: str, escape_text: Callable[[str], str] = _escape_markdown) -> str:
    """Return a line with its text escaped, and its formulas between dollar signs unless they would read as money."""
    pieces = []
    position = 0
    for formula in INLINE_FORMULA.finditer(line):
        pieces.append(escape_text(line[position : formula.start()]))
        position = formula.end()
        latex = _write_latex(formula["latex"])
        before = line[max(formula.start() - 1, 0) : formula.start()] or " "
        after = line[position : position + 2]
        read_back = match_dollar_formula(f"{before}${latex}${after}", 1)
        has_dollars = read_back is not None and read_back["latex"] == latex and after != "\\("
        pieces.append(f"${latex}$" if has_dollars else f"\\({latex}\\)")
    return "".join(pieces) + escape_text(line[position:])


def _write_latex(latex: str) -> str:
    """Return a formula on one line, so that no part of it can begin a block, and with nothing that could end it."""
    latex = _LIVE_IN_FORMULA.sub(r"\g<0> ", " ".join(latex.split()))
    return re.sub(r"\$(?=\$|\Z)", "$ ", latex)


def _fits_pipes(rows: Rows) -> bool:
    """Return whether a pipe table can hold these rows: it has no merged cells, and all its rows are equally long."""
    cells = [cell for row in rows for cell in row]
    if not cells or any(len(row) != len(rows[0]) for row in rows):
        return False
    if any("|" in formula[0] for cell in cells for formula in INLINE_FORMULA.finditer(cell.text)):
        return False
    return all(cell.row_span == cell.column_span == 1 for cell in cells)


def _write_pipe_table(rows: Rows) -> str:
    lines = [[_write_cell_text(cell, _escape_markdown) for cell in row] for row in rows]
    lines.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _write_html_table(rows: Rows) -> str:
    lines = [f"<tr>{''.join(map(_write_html_cell, row))}</tr>" for row in rows]
    return "\n".join(["<table>", *lines, "</table>"])


def _write_html_cell(cell: TableCell) -> str:
    tag = "th" if cell.is_header else "td"
    spans = {"rowspan": cell.row_span, "colspan": cell.column_span}
    attributes = "".join(f' {name}="{span}"' for name, span in spans.items() if span > 1)
    return f"<{tag}{attributes}>{_write_cell_text(cell, _escape_html)}</{tag}>"


def _write_cell_text(cell: TableCell, escape_text: Callable[[str], str]) -> str:
    return "<br>".join(_write_inline(line, escape_text) for line in cell.text.splitlines())
