"""Turns a LaTeX `tabular`, which is how Qwen's Markdown has its tables, into an HTML table."""

import re
from html import escape

_ARGUMENT = r"\{(?:[^{}]|\{[^{}]*+\})*+\}"  # with at most one more level of braces
_OPTION = r"(?:\[[^\[\]]*+\])?"
_BEGINNING = rf"\\begin\{{tabular\}}{_OPTION}\s*+(?:{_ARGUMENT})?"
_TOKEN = re.compile(rf"(?P<begin>{_BEGINNING})|(?P<end>\\end\{{tabular\}})|\\\\(?:\[\d+\w\w\])?|\\?.", re.DOTALL)
_RULE = re.compile(rf"\\(?:hline|toprule|midrule|bottomrule)|\\(?:cline|cmidrule)(?:\(\w*\))?{_ARGUMENT}")
_MULTICOLUMN = re.compile(rf"\\multicolumn\{{([0-9]{{1,9}})\}}{_ARGUMENT}")
_MULTIROW = re.compile(rf"\\multirow{_OPTION}\{{([0-9]{{1,9}})\}}(?:\*|{_ARGUMENT})")
_FORMULA_OR_MARKUP = re.compile(
    r"""(?P<formula> \$(?:[^$\\]|\\.)++\$ | \\\((?:(?!\\[()]).)++\\\) )
    | \\(?P<escaped>[%&\#_{}$])
    | \\(?:text(?:bf|it|tt|sc|rm)?|emph|underline|makecell|shortstack)(?:\[\w\])?(?=\{) | [{}]""",
    re.VERBOSE,
)
_MAX_SPAN = 100


def convert_tabular(latex: str) -> str:
    """Return the HTML of a `tabular`, followed by any text after it. If it is cut short, the HTML is left open too."""
    rows, rest = _split_cells(latex)
    html = ["<table>"]
    covered_until: dict[int, int] = {}  # For each column, the first row that no cell from above covers.
    for row_index, row in enumerate(rows):
        html.append("<tr>")
        column = 0
        for source in row:
            column_span, source = _take_span(_MULTICOLUMN, source)
            row_span, source = _take_span(_MULTIROW, source)
            text = _FORMULA_OR_MARKUP.sub(_replace_markup, escape(source.strip(), quote=False).replace("&amp;", "&"))
            # LaTeX has an empty cell under a merged one, where HTML has none.
            if text or covered_until.get(column, 0) <= row_index:
                html.append(f'<td rowspan="{row_span}" colspan="{column_span}">{text}</td>')
            if row_span > 1:
                covered_until |= dict.fromkeys(range(column, column + column_span), row_index + row_span)
            column += column_span
    if rest is not None:
        html.append(f"</table>{escape(rest.strip().removeprefix('$$'))}")
    return "".join(html)


def _split_cells(latex: str) -> tuple[list[list[str]], str | None]:
    """Return each row's cells, and the text after the table, which is None if the table never ends."""
    latex = _RULE.sub("", latex)
    rows: list[list[list[str]]] = [[[]]]
    rest = None
    open_tables = open_braces = 0
    for token in _TOKEN.finditer(latex):
        open_tables += bool(token["begin"]) - bool(token["end"])
        open_braces = max(open_braces + (token[0] == "{") - (token[0] == "}"), 0)
        is_break = token[0].startswith("\\\\")
        is_outermost = open_tables == 1 and not open_braces
        if open_tables == 0:
            rest = latex[token.end() :]
            break
        if is_break and is_outermost:
            rows.append([[]])
        elif token[0] == "&" and is_outermost:
            rows[-1].append([])
        else:
            rows[-1][-1].append(" " if is_break or token["begin"] or token["end"] else token[0])
    joined_rows = [["".join(cell).strip() for cell in row] for row in rows]
    return [row for row in joined_rows if row != [""]], rest


def _take_span(command: re.Pattern[str], source: str) -> tuple[int, str]:
    """Return the span that a command gives a cell, and the cell without that command."""
    match = command.search(source)
    if match is None:
        return 1, source
    return min(int(match[1]), _MAX_SPAN), source[: match.start()] + source[match.end() :]


def _replace_markup(match: re.Match[str]) -> str:
    if match["escaped"]:
        return f"&#{ord(match['escaped'])};"
    return match["formula"] or ""
