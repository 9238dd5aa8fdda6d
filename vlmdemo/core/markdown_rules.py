"""A Markdown parser that loses none of a model's text, and that knows formulas.

Markdown's usual rules drop a row's extra cells, and read the asterisks of 30*20*10 as italics. So this module replaces
several of markdown-it's rules.

The `_parse_*` functions are markdown-it rules. A rule looks at the text at the parser's position, and returns whether
it matches. If so, it adds its tokens and moves the position on. With `silent`, the parser only asks whether it would
match, and no token may be added. A block rule gets a range of lines, and an inline rule reads `state.pos`.
In this module, a *token* is always the parser's and never a model's.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, blockquote, heading, list_block, table
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

MAX_NESTING = 40  # The parser drops what is nested deeper than its own limit, so text this deep must be kept verbatim.
# The parser pads a table's short rows with cells, so a small text could make very many. A table is therefore ended
# once there are more tokens than the base, plus this many for each character so far.
_BASE_PARSER_TOKENS = 3000
_PARSER_TOKENS_PER_CHAR = 4

_CODE_SPAN = re.compile(r"`[^`]+`")
_BARE_PIPE = re.compile(r"(?<!\\)\|")
_BARE_LIST_MARKER = re.compile(r"\d+[.)]|[-+*]")
_COMPARISON = re.compile(r">=|> ?\$?\d(?:[^.)]|\.\d)")  # such as ">= 5", "> $20" or "> 1.5", but not "> 1. Item"

_FORMULA_CLOSINGS = {"\\(": "\\)", "\\[": "\\]", "$$": "$$"}  # by the opening delimiter
_DISPLAY_FORMULA_OPENINGS = ("\\[", "$$")
_DELIMITER_LENGTH = 2
_BETWEEN_SINGLE_DOLLARS = re.compile(
    r"""
    (?<![A-Za-z\d])\$
    (?P<latex>[^\s$](?:[^$\n]*[^\s$\\])?)  # on one line, with no space at either end
    \$(?![A-Za-z\d_{(])                    # A dollar sign that begins a price or a variable closes no formula.
    """,
    re.VERBOSE,
)
# The text between two single dollar signs may be prose between two prices, so it is a formula only if it matches this.
_LOOKS_LIKE_MATH = re.compile(
    r"""
    [\\^_=]                                      # a command, a superscript, a subscript or an equation
    | ^[A-Za-z]$                                 # x
    | ^[A-Za-z]\b[^A-Za-z]                       # f(x) or x + 1
    | ^\d+[a-z]$                                 # 2x
    | ^\d+[a-z]?[ ]?[-+*/<>][ ]?\d*[a-z\d]$      # 2x + 3
    """,
    re.VERBOSE,
)

_EMPHASIS_RUN = re.compile(r"\*+|_+")
_FILE_WILDCARD = re.compile(r"\*\.\w")  # such as *.png
# These match the character before a run of asterisks followed by the one after it, as in 30*20 or (a)**2. Scripts with
# no spaces have their bold words between letters, so around several asterisks only ASCII counts as an operand.
_OPERANDS_IN_ANY_SCRIPT = re.compile(r"([^\W_]|[)\]])([^\W_]|[(\[])")
_OPERANDS_IN_ASCII = re.compile(r"[A-Za-z\d)\]][A-Za-z\d(\[]")


def build_lossless_parser() -> MarkdownIt:
    """Return a parser with this module's rules.

    A "formula" token has its LaTeX as `content`, and `source` and `display` in its `meta`.
    """
    parser = MarkdownIt("js-default", {"html": False, "breaks": True, "maxNesting": 2 * MAX_NESTING})

    # `alt` lists the kinds of block that a rule may interrupt. A table is interrupted by the same rules as a quote.
    block_rules = parser.block.ruler
    block_rules.at("list", _parse_list, {"alt": ["paragraph", "blockquote"]})
    block_rules.at("blockquote", _parse_quote, {"alt": ["paragraph", "blockquote", "list"]})
    block_rules.at("heading", _parse_heading, {"alt": ["paragraph", "blockquote"]})
    block_rules.at("table", _parse_table, {"alt": ["paragraph"]})
    block_rules.before("table", "formula", _parse_formula_block, {"alt": ["paragraph", "blockquote", "list"]})
    block_rules.before("table", "end", _should_end_block, {"alt": ["blockquote"]})

    inline_rules = parser.inline.ruler
    inline_rules.at("emphasis", _parse_emphasis)
    inline_rules.before("escape", "formula", _parse_inline_formula)
    return parser


# Block rules


def _get_line(state: StateBlock, line_index: int) -> str:
    return getLine(state, line_index).strip()


def _parse_list(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a list, unless the line is only a marker. A bare "1995." is an answer, and not an empty list."""
    if _BARE_LIST_MARKER.fullmatch(_get_line(state, start_line)):
        return False
    return list_block(state, start_line, end_line, silent)


def _parse_heading(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a heading, unless its sign means "number", as in "# of items"."""
    if _get_line(state, start_line).startswith("# of "):
        return False
    return heading(state, start_line, end_line, silent)


def _parse_quote(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a quote, unless its sign means "greater than"."""
    if _COMPARISON.match(_get_line(state, start_line) + " "):  # The space lets a last digit match.
        return False
    return blockquote(state, start_line, end_line, silent)


def _parse_table(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a table, and put back the cells that markdown-it drops from a row that is longer than the header."""
    first_new = len(state.tokens)
    is_table = table(state, start_line, end_line, silent)
    tokens: list[Token] = []
    written_cells: list[str] = []
    parsed_cell_count = 0
    column_count = 0
    for token in state.tokens[first_new:]:
        if token.type == "tr_open" and token.map:
            written_cells = _split_body_row(_get_line(state, token.map[0]), column_count)
            parsed_cell_count = 0
        elif token.type == "inline":
            if parsed_cell_count < len(written_cells):
                token.content = written_cells[parsed_cell_count].strip()
            parsed_cell_count += 1
        elif token.type == "tr_close":
            column_count = column_count or parsed_cell_count
            for cell in written_cells[parsed_cell_count:]:
                tokens += _make_cell_tokens(cell)
        tokens.append(token)
    state.tokens[first_new:] = tokens
    return is_table


def _split_body_row(line: str, column_count: int) -> list[str]:
    """Return a row's cells. A pipe inside code divides none, if the row then has as many as the header."""
    cells = _split_row(line)
    if len(cells) <= column_count:
        return cells
    cells_with_code = _split_row(_CODE_SPAN.sub(lambda code: _BARE_PIPE.sub(r"\\|", code[0]), line))
    return cells_with_code if len(cells_with_code) == column_count else cells


def _split_row(line: str) -> list[str]:
    """Return the cells of a table's row, whose first and last pipes are optional."""
    cells = escapedSplit(line)
    start = 0 if cells[0] else 1
    end = len(cells) if cells[-1] else len(cells) - 1
    return cells[start:end]


def _make_cell_tokens(text: str) -> list[Token]:
    return [
        Token("td_open", tag="td", nesting=1),
        Token("inline", tag="", nesting=0, content=text.strip(), children=[]),
        Token("td_close", tag="td", nesting=-1),
    ]


def _should_end_block(state: StateBlock, line_index: int, end_line: int, silent: bool) -> bool:
    """Return whether a quote or a table ends before this line, where going on could take quadratic time.

    This rule parses nothing. The parser tries it, with `silent`, to learn whether a line interrupts the open block.
    A quote ends at a line with no `>`. A table ends once there are far more tokens than the text has characters.
    """
    if not silent:
        return False
    if state.parentType == "table":
        chars_so_far = state.bMarks[line_index]
        return len(state.tokens) > _BASE_PARSER_TOKENS + _PARSER_TOKENS_PER_CHAR * chars_so_far
    return state.parentType == "blockquote"  # In a quote, the parser asks only about the lines with no `>`.


def _parse_formula_block(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a formula of several lines, before other rules can take its lines for lists or headings."""
    last_line = _find_last_formula_line(state, start_line, end_line)
    if last_line is None:
        return False
    if not silent:
        source = "\n".join(_get_line(state, line_index) for line_index in range(start_line, last_line + 1))
        latex = source[_DELIMITER_LENGTH:-_DELIMITER_LENGTH]
        token = state.push("formula", "", 0)
        token.content = latex
        token.meta = {"source": source, "display": True}
        state.line = last_line + 1
    return True


def _find_last_formula_line(state: StateBlock, start_line: int, end_line: int) -> int | None:
    """Return the last line of a display formula of several lines, or None if none begins at `start_line`."""
    first_line = _get_line(state, start_line)
    opening = first_line[:_DELIMITER_LENGTH]
    if opening not in _DISPLAY_FORMULA_OPENINGS:
        return None
    closing = _FORMULA_CLOSINGS[opening]
    if closing in first_line[_DELIMITER_LENGTH:]:
        return None  # The inline rule takes a formula of one line.
    for line_index in range(start_line + 1, end_line):
        line = _get_line(state, line_index)
        if line.endswith(closing):
            return line_index
        if not line or closing in line or line.startswith(opening):
            return None
    return None


# Inline rules


def _parse_inline_formula(state: StateInline, silent: bool) -> bool:
    """Parse a formula within a paragraph, between two-character delimiters or between single dollar signs."""
    latex_start = state.pos + _DELIMITER_LENGTH
    opening = state.src[state.pos : latex_start]
    if opening in _FORMULA_CLOSINGS:
        latex_end = _find_closing(state, _FORMULA_CLOSINGS[opening], latex_start + 1)  # A formula is never empty.
        if latex_end is None:
            return False
        latex = state.src[latex_start:latex_end]
        source_end = latex_end + _DELIMITER_LENGTH
    else:
        match = _BETWEEN_SINGLE_DOLLARS.match(state.src, state.pos, state.posMax)
        if not match or not _LOOKS_LIKE_MATH.search(match["latex"]):
            return False
        latex = match["latex"]
        source_end = match.end()
    if not silent:
        source = state.src[state.pos : source_end]
        token = state.push("formula", "", 0)
        token.content = latex
        token.meta = {"source": source, "display": opening in _DISPLAY_FORMULA_OPENINGS}
    state.pos = source_end
    return True


def _find_closing(state: StateInline, closing: str, start: int) -> int | None:
    """Return where a formula closes, or None. A failure is remembered, so that later openings do not search again."""
    failed_searches = state.env.setdefault("failed_searches", set())
    if (state, closing) in failed_searches:
        return None
    position = state.src.find(closing, start, state.posMax)
    if position < 0:
        failed_searches.add((state, closing))
        return None
    return position


def _parse_emphasis(state: StateInline, silent: bool) -> bool:
    """Parse the signs for bold and italics, but leave as text those that may mean something else."""
    run = _EMPHASIS_RUN.match(state.src, state.pos)
    if silent or not run:
        return False
    if not _is_literal_run(run):
        return emphasis.tokenize(state, silent)
    token = state.push("text", "", 0)
    token.content = run[0]
    state.pos = run.end()
    return True


def _is_literal_run(run: re.Match[str]) -> bool:
    """Return whether these are underscores, as in __init__, or asterisks that may mean times, a power or a wildcard."""
    signs = run[0]
    text = run.string
    if signs.startswith("_") or _FILE_WILDCARD.match(text, run.start()):
        return True
    character_before = text[max(run.start() - 1, 0) : run.start()]
    character_after = text[run.end() : run.end() + 1]
    operands = _OPERANDS_IN_ANY_SCRIPT if signs == "*" else _OPERANDS_IN_ASCII
    return bool(operands.fullmatch(character_before + character_after))
