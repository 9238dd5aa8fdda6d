"""`fields.xlsx`: the fields of every answer, a row for each."""

import io
from collections.abc import Sequence
from typing import Any

from vlmdemo.core.fields import leaves, shown

_ABOUT = ("file", "page", "prompt", "column", "correct")


def build_fields_xlsx(lines: Sequence[dict[str, Any]]) -> bytes | None:
    """None if no answer has any. A field that was wrong is shaded, with what was expected on the second sheet."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import PatternFill

    values = [_values(line) for line in lines]
    names = list(dict.fromkeys(name for each in values for name in each))
    any_incomplete = any(line.get("incomplete") for line in lines)
    if not (names or any_incomplete):
        return None
    about_names = [*_ABOUT, "incomplete"] if any_incomplete else _ABOUT
    book, shade = Workbook(write_only=True), PatternFill("solid", fgColor="FFD9D6")
    answers, mistakes = book.create_sheet("Fields"), book.create_sheet("Wrong fields")

    def cell(value: Any, wrong: bool = False) -> Any:
        made = WriteOnlyCell(answers, None if isinstance(value, str) else value)
        if isinstance(value, str):
            made.value = ILLEGAL_CHARACTERS_RE.sub("\ufffd", value.encode(errors="replace").decode())
            made.data_type = "s"  # never a formula
        if wrong:
            made.fill = shade
        return made

    for sheet, headings in ((answers, names), (mistakes, ["field", "given", "expected"])):
        sheet.freeze_panes = "B2"
        sheet.append(list(map(cell, [*about_names, *headings])))
    for line, given in zip(lines, values, strict=True):
        about = [line.get(name) for name in about_names]
        wrong = {each["name"]: each for each in line.get("field_scores", ()) if not each["right"]}
        answers.append([*map(cell, about), *(cell(given.get(name), name in wrong) for name in names)])
        for name, each in wrong.items():
            mistakes.append(list(map(cell, [*about, name, each["given"], each["expected"]])))
    book.save(file := io.BytesIO())
    return file.getvalue()


def _values(line: dict[str, Any]) -> dict[str, Any]:
    given = {
        name: value if type(value) in (int, float) else shown(value)
        for name, value in leaves(line.get("data") or {})
        if name
    }
    # A list's items are scored in the order of the expected ones.
    return given | {
        each["name"]: each["given"] for each in line.get("field_scores", ()) if not given or "[" in each["name"]
    }
