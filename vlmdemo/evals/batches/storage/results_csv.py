"""Builds `results.csv`, which has a row with the main fields of each result line."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from vlmdemo.evals.batches.storage.results import Line, is_conversion, is_incomplete, is_search, is_unsure
from vlmdemo.evals.spans import encode_spans

_LEADING_HEADINGS = ("file", "page", "span", "prompt", "column", "answer", "expected", "correct")
_DETAIL_HEADINGS = (
    "unsure",
    "given",
    "rule",
    "graded",
    "note",
    "error",
    "incomplete",
    "asked_region",
    "files",
    "finish",
)
_COST_HEADINGS = ("seconds", "first_token_s", "tokens_per_s", "visual_tokens", "prompt_tokens", "cost")
_SETTING_HEADINGS = ("model", "revision", "precision", "budget", "seed", "command")
HEADINGS = _LEADING_HEADINGS + _DETAIL_HEADINGS + _COST_HEADINGS + _SETTING_HEADINGS
# These follow the leading headings if pages were converted to Markdown.
_DOCUMENT_HEADINGS = ("table_score", "lost_numbers", "invented_numbers", "reference", "findings")
_AGREEMENT_HEADINGS = ("agreement", "differences")  # And these if there is a reference column.

_GRADE_WORDS = {True: "right", False: "wrong"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # The last four are their wide forms.
_CURRENCY_SYMBOL = "[$¢-¥\u0e3f\u20a0-\u20c0]"
# A sign, alone or before one number and its currency: "-", "-$45.00", "+3%", "-USD 12" or "-7 kg".
# `views/static/copy.js` has the same rule.
_SIGNED_AMOUNT = re.compile(
    r"[+-] ?(?:"
    rf"(?:{_CURRENCY_SYMBOL} ?|[A-Z]{{1,3}}\$? )?"
    r"[.,]?[0-9][0-9.,' ]*"
    rf"(?:%|{_CURRENCY_SYMBOL}|[A-Za-z]{{1,3}})?"
    r")?"
)


def build_results_csv(lines: Iterable[Line], headings: Sequence[str] | None = None) -> bytes:
    """Return the file's content. Any field of a line may serve as a heading."""
    lines = list(lines)
    headings = headings or _choose_headings(lines)
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(headings)
    for line in lines:
        values = line | _derive_values(line)
        writer.writerow([_format_cell(values.get(heading)) for heading in headings])
    # Without a byte order mark, Excel would take the file for Windows-1252.
    return text.getvalue().encode("utf-8-sig", "replace")


def _choose_headings(lines: Sequence[Line]) -> Sequence[str]:
    headings = list(_LEADING_HEADINGS)
    if any(is_search(line) for line in lines):
        headings.append("moments")
    if any("judged" in line for line in lines):
        headings.append("judged_by")
    if any("compared" in line for line in lines):
        headings += _AGREEMENT_HEADINGS
    if any(is_conversion(line) for line in lines):
        headings += _DOCUMENT_HEADINGS
    return [*headings, *HEADINGS[len(_LEADING_HEADINGS) :]]


def _derive_values(line: Line) -> dict[str, Any]:
    """Return the values that a line has under another name, or in another form."""
    grade = line.get("grade", {})
    span = line.get("span") or ()
    return {
        "answer": line.get("markdown", line.get("text")),
        "span": ",".join(f"{seconds:.10g}" for seconds in span),  # This is how `--span` and a table take it.
        "moments": encode_spans(line["moments"]) if "moments" in line else None,  # As a table gives true spans.
        "graded": _GRADE_WORDS.get(grade.get("right")),
        "judged_by": line.get("judged", {}).get("judge") if grade.get("right") is None else None,
        "note": grade.get("note"),
        "unsure": int(is_unsure(line)) if "correct" in line else None,
        "differences": line.get("compared", {}).get("differences"),
        "incomplete": int(is_incomplete(line)),
    }


def _format_cell(value: Any) -> Any:
    """Join a list, and put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, list):
        value = " | ".join(value)
    if isinstance(value, str) and _looks_like_formula(value.strip()):
        return f"'{value}"
    return value


def _looks_like_formula(text: str) -> bool:
    return text.startswith(_FORMULA_STARTS) and not _SIGNED_AMOUNT.fullmatch(text)
