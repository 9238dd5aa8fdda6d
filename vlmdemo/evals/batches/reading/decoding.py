"""Decodes the bytes of a CSV or JSON table. Each error's message can follow the file's name."""

import json
import re
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.controls import ControlNames

_BYTE_ORDER_MARK = "\ufeff"
_END_PADDING = "\0\x1a"  # Zeros, and the end-of-file mark of DOS.
_MAX_SAMPLE_LENGTH = 200
_MIXED_ENCODING = "UTF-8 with some Windows-1252"
_NOT_A_TABLE = "is not a CSV, XLSX, JSON or Parquet table."

# A line break with a carriage return: "\r", "\r\n", or the "\r\r\n" of a file that was converted twice.
_CARRIAGE_RETURN = re.compile(r"\r\r?\n?")
# Python's "surrogateescape" turns each byte that is not UTF-8 into one of these.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_STRAY_BYTE_IN_FOREIGN_WORD = re.compile("[\udc80-\udcff][^\0-\x7f]|[^\0-\x7f][\udc80-\udcff]")
_VALID_FOREIGN_CHARACTER = re.compile("[^\0-\x7f\udc80-\udcff]")
_CONTROL_CHARACTER = re.compile("[\x01-\x08\x0e-\x1f]")
# What says nothing of a text's language, and would mislead detection: an embedded picture, and £ or € in an amount.
_UNTELLING_BYTES = re.compile(rb"[ -~]{200,}+|(?<![\x80-\xff])[\x80\xa3](?= ?\d)|(?<=\d) ?\x80")
# The line that opens a Markdown code block, after at most a few lines of introduction: ```csv
_OPENING_FENCE = re.compile(r'(?:[^"`\n]*+\n){0,4}?```\w*+ *+\n')


class RowError(UserError):
    """A problem in one row of a table."""

    def __init__(self, row_number: int, problem: str) -> None:
        super().__init__(f"row {row_number}: {problem}")


class DecodedText(NamedTuple):
    text: str  # It has plain line breaks.
    encoding: str | None  # None for Unicode.
    sample_line: str  # A line by which to judge the encoding.
    notes: list[str]


def decode_text(content: bytes, chosen_encoding: str | None, controls: ControlNames) -> DecodedText:
    """Return a file's text. Unless the user chose an encoding, one that is not Unicode is detected."""
    if chosen_encoding:
        text, encoding = _decode_as(content, chosen_encoding, controls)
    else:
        text, encoding = _decode_by_detection(content, controls)
    text = _CARRIAGE_RETURN.sub("\n", text.replace(_BYTE_ORDER_MARK, "").rstrip(_END_PADDING))
    _refuse_null_characters(text)
    notes = []
    sample_line = ""
    if encoding:
        sample_line = _choose_sample_line(text)
        notes.append(
            f"It is not plain Unicode, and was read as {encoding}. One line then reads: {sample_line} "
            f"(if that is wrong, save it as CSV UTF-8, or name its encoding with {controls.encoding})."
        )
    if opening := _OPENING_FENCE.match(text):
        inside = text[opening.end() :].rsplit("\n```", maxsplit=1)[0]
        text = "\n" * opening[0].count("\n") + inside  # The rows keep their numbers.
        notes.append("It is inside a Markdown code fence (```), so only what the fence holds was read.")
    return DecodedText(text, encoding, sample_line, notes)


def decode_prose(content: bytes) -> str:
    """Return the text of a file that is not a table, in whatever encoding it is detected to have."""
    try:
        text, _ = _decode_by_detection(content, ControlNames())
        text = _CARRIAGE_RETURN.sub("\n", text.replace(_BYTE_ORDER_MARK, "").rstrip(_END_PADDING))
        _refuse_null_characters(text)
    except UserError:
        raise UserError("cannot be read as text. Save it as UTF-8.") from None
    return text


def _decode_as(content: bytes, encoding: str, controls: ControlNames) -> tuple[str, str | None]:
    try:
        return content.decode(encoding), None if encoding.lower().startswith("utf") else encoding
    except LookupError:
        raise UserError(f"cannot be read as {encoding!r}, which is no encoding. Name one such as cp1250.") from None
    except UnicodeDecodeError as error:
        row_number = content.count(b"\n", 0, error.start) + 1
        problem = f"the text is not {encoding}. Name another encoding with {controls.encoding}."
        raise RowError(row_number, problem) from None


def _decode_by_detection(content: bytes, controls: ControlNames) -> tuple[str, str | None]:
    """Return the text, and the name of its encoding unless that is Unicode."""
    import chardet

    try:
        return content.decode(json.detect_encoding(content)), None
    except UnicodeDecodeError:
        as_utf8 = content.decode(errors="surrogateescape")
    # Where a character was pasted into a UTF-8 file, no one encoding fits, and any other would garble the rest.
    if _VALID_FOREIGN_CHARACTER.search(as_utf8) and not _STRAY_BYTE_IN_FOREIGN_WORD.search(as_utf8):
        return _STRAY_BYTE.sub(_decode_stray_byte, as_utf8), _MIXED_ENCODING

    # chardet looks only at the start of what it gets, which plain rows could fill.
    header, *lines = content.replace(b"\0", b"").splitlines()
    telling_lines = [line for line in lines if not line.isascii()]
    evidence = b"\n".join(_UNTELLING_BYTES.sub(b" ", line) for line in (header, *telling_lines))
    encoding = chardet.detect(evidence, prefer_superset=True)["encoding"]
    if not encoding:
        raise UserError(_NOT_A_TABLE)
    return _decode_as(content, encoding, controls)


def _decode_stray_byte(match: re.Match[str]) -> str:
    return match[0].encode(errors="surrogateescape").decode("cp1252", errors="replace")


def _refuse_null_characters(text: str) -> None:
    """Raise an error for a binary file, or one that names the row if it is a table with a NUL in a cell."""
    before, null, _ = text.partition("\0")
    if not null:
        return
    if "\n" not in before or _CONTROL_CHARACTER.search(before):
        raise UserError(_NOT_A_TABLE)
    raise RowError(before.count("\n") + 1, "it holds a NUL character (a zero byte), which is no text. Remove it.")


def _choose_sample_line(text: str) -> str:
    """Return the first line that is not ASCII. Of a long one, return the part in which that shows."""
    line = next((line for line in text.splitlines() if not line.isascii()), "")
    first_foreign = next((index for index, character in enumerate(line) if not character.isascii()), 0)
    start = max(0, first_foreign - _MAX_SAMPLE_LENGTH // 2)
    return line[start : start + _MAX_SAMPLE_LENGTH]
