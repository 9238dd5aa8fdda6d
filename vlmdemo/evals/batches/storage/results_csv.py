"""`results.csv`: the main fields of every cell."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from vlmdemo.evals.batches.storage.results import Line, is_incomplete

HEADINGS = (
    *("file", "page", "span", "prompt", "column", "answer", "expected", "correct"),
    *("given", "rule", "graded", "note", "error", "incomplete", "asked_region", "finish"),
    *("seconds", "first_token_s", "tokens_per_s", "visual_tokens", "prompt_tokens", "cost"),
    *("model", "revision", "precision", "budget", "seed", "command"),
)
_CURRENCY = "[$¢-¥\u0e3f\u20a0-\u20c0]"
# A sign, alone or before one number and its currency. `views/static/copy.js` has the same rule.
_AMOUNT = re.compile(
    rf"[+-] ?(?:(?:{_CURRENCY} ?|[A-Z]{{1,3}}\$? )?[.,]?[0-9][0-9.,' ]*(?:%|{_CURRENCY}|[A-Za-z]{{1,3}})?)?"
)


def build_results_csv(lines: Iterable[Line], headings: Sequence[str] = HEADINGS) -> bytes:
    """Return the file's content."""
    text = io.StringIO()
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    table.writerow(headings)
    for line in lines:
        grade = line.get("grade", {})
        values = line | {
            "answer": line.get("text"),
            "span": ",".join(f"{seconds:.10g}" for seconds in line.get("span") or ()),
            "graded": {True: "right", False: "wrong"}.get(grade.get("right")),
            "note": grade.get("note"),
            "incomplete": int(is_incomplete(line)),
        }
        table.writerow([_inert(values.get(name)) for name in headings])
    return text.getvalue().encode("utf-8-sig", "replace")  # Excel takes a file with no mark for Windows-1252.


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    value = " | ".join(value) if isinstance(value, list) else value
    formula = isinstance(value, str) and value.lstrip().startswith((*"=+-@", "\uff1d", "\uff0b", "\uff0d", "\uff20"))
    return f"'{value}" if formula and not _AMOUNT.fullmatch(value.strip()) else value
