"""Builds `fields.xlsx`, a spreadsheet of the fields that were extracted.

Its first sheet has a row for each answer and a column for each field, with wrong values shaded. Its second sheet lists
each wrong value beside the expected one.
"""

import io
from collections.abc import Sequence
from typing import Any

from vlmdemo.core.json_objects import format_value, walk_named_leaves
from vlmdemo.evals.batches.storage.results import Line, is_incomplete

_LEADING_HEADINGS = ("file", "page", "prompt", "column", "correct")
_WRONG_VALUE_COLOUR = "FFD9D6"


def build_fields_xlsx(lines: Sequence[Line]) -> bytes | None:
    """Return the file's content, or None if no answer has any fields."""
    from openpyxl import Workbook

    values_by_line = [_collect_field_values(line) for line in lines]
    field_names = list(dict.fromkeys(name for values in values_by_line for name in values))
    any_incomplete = any(is_incomplete(line) for line in lines)
    if not field_names and not any_incomplete:
        return None
    leading_headings = list(_LEADING_HEADINGS)
    if any_incomplete:
        leading_headings.append("incomplete")

    workbook = Workbook(write_only=True)
    all_fields = _SheetWriter(workbook.create_sheet("Fields"), [*leading_headings, *field_names])
    wrong_fields = _SheetWriter(
        workbook.create_sheet("Wrong fields"), [*leading_headings, "field", "given", "expected"]
    )
    for line, values in zip(lines, values_by_line, strict=True):
        leading_values = [line.get(heading) for heading in leading_headings]
        mistakes = {score["name"]: score for score in line.get("field_scores", ()) if not score["right"]}
        field_cells = [all_fields.make_cell(values.get(name), is_wrong=name in mistakes) for name in field_names]
        all_fields.append_row(leading_values, field_cells)
        for name, score in mistakes.items():
            wrong_fields.append_row([*leading_values, name, score["given"], score["expected"]])
    file = io.BytesIO()
    workbook.save(file)
    return file.getvalue()


class _SheetWriter:
    """Appends rows to a write-only worksheet, under a header that stays in view."""

    def __init__(self, worksheet: Any, headings: Sequence[str]) -> None:
        from openpyxl.styles import PatternFill

        self._worksheet = worksheet
        self._wrong_fill = PatternFill("solid", fgColor=_WRONG_VALUE_COLOUR)
        worksheet.freeze_panes = "B2"
        self.append_row(headings)

    def append_row(self, values: Sequence[Any], further_cells: Sequence[Any] = ()) -> None:
        """Append a row of plain values, followed by any cells from `make_cell`."""
        cells = [self.make_cell(value) for value in values]
        self._worksheet.append([*cells, *further_cells])

    def make_cell(self, value: Any, is_wrong: bool = False) -> Any:
        from openpyxl.cell import WriteOnlyCell
        from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

        if isinstance(value, str):
            text = value.encode(errors="replace").decode()  # This replaces lone surrogates.
            cell = WriteOnlyCell(self._worksheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", text))
            cell.data_type = "s"  # Otherwise text that begins with "=" would be stored as a formula.
        else:
            cell = WriteOnlyCell(self._worksheet, value)
        if is_wrong:
            cell.fill = self._wrong_fill
        return cell


def _collect_field_values(line: Line) -> dict[str, Any]:
    """Return an answer's values by names such as `items[2].price`. Numbers stay numbers, and all else is text."""
    extracted = {}
    for name, value in walk_named_leaves(line.get("data") or {}):
        if name:  # An empty object is one leaf with no name.
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            extracted[name] = value if is_number else format_value(value)
    scored = {score["name"]: score["given"] for score in line.get("field_scores", ())}
    if not extracted:
        return scored
    # The scores index a list's items in the expected order, which may not be the answer's. Wrong values are shaded by
    # the scores' names, so a list's values must come from the scores too.
    scored_list_items = {name: value for name, value in scored.items() if "[" in name}
    return extracted | scored_list_items
