"""Converts a cell of a table to what its column stands for: text, a file, right answers, or boxes and points.

Each error's message lacks a subject. The caller puts one in front, as in "its prompt must be text".
"""

import ast
import base64
import binascii
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.reading.sheets import Number
from vlmdemo.evals.scoring.places import parse_places

# A picture in base64, bare or as a data URL. The four beginnings are those of JPEG, PNG, GIF and WebP.
_BASE64_PICTURE = re.compile(r"(?:data:image/[\w.+-]+;base64,)?((?:/9j/|iVBOR|R0lGO|UklGR)[\w+/=\s]{60,})")
# A string in either kind of quotes. An unclosed one matches up to the end, which keeps the search linear in time.
_QUOTED_STRING = r"""(?:"(?:\\.?|[^"\\])*+"?+|'(?:\\.?|[^'\\])*+'?+)"""
# Strings with no commas between them, as NumPy prints an array: ['red' 'blue']
_NUMPY_STRING_ARRAY = re.compile(rf"\s*\[(?:\s*{_QUOTED_STRING})+\s*]\s*")
# Any text in brackets or braces, which may be a printed list or object.
_BRACKETED = re.compile(r"\s*[\[{].*[]}]\s*", re.DOTALL)
# A flat list without quotes: [red, 4]
_UNQUOTED_LIST = re.compile(r"""\s*\[[^][{'"]+]\s*""")
# What stands between the numbers of "10, 20, 30, 40" or "10 20; 30 40".
_COORDINATE_SEPARATOR = re.compile(r"[\s,;]+")

_EXCEL_CARRIAGE_RETURN = "_x000D_"
_NO_BREAK_SPACE = "\xa0"
_INVISIBLE_CHARACTERS = "\u200b\0"
_MALFORMED_PLACES = "must be boxes [x0, y0, x1, y1] or points [x, y]"


def parse_text(cell: Any) -> str:
    """Return a cell's text, without the stray characters that spreadsheets leave in it. A blank cell gives ""."""
    if isinstance(cell, UserError):  # The sheet's reader found the cell unreadable.
        raise cell
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if not isinstance(cell, str):
        raise UserError("must be text")
    text = cell.encode(errors="replace").decode()  # This replaces lone surrogates.
    text = unicodedata.normalize("NFC", text)
    text = text.replace("\r\n", "\n").replace(_EXCEL_CARRIAGE_RETURN, "").replace(_NO_BREAK_SPACE, " ")
    return text.strip().strip(_INVISIBLE_CHARACTERS).strip()


def parse_texts(cell: Any) -> list[str]:
    """Return the texts in a cell that holds a list, an object or a single text."""
    value = parse_container(cell)
    if isinstance(value, dict):
        value = list(value.values())
    return [parse_text(item) for item in _wrap_in_list(value)]


def split_files(cell: Any) -> list[Any]:
    """Return a cell for each file in a cell that has one, a list of them, or none."""
    return [file for file in _wrap_in_list(parse_container(cell)) if file]


def parse_file(cell: Any) -> str | bytes:
    """Return the path that one file's cell names, or the bytes of the picture that it holds."""
    value = cell
    if isinstance(value, dict):  # This is how Hugging Face and OpenAI store a picture.
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    encoded = _BASE64_PICTURE.fullmatch(value) if isinstance(value, str) else None
    if not encoded:
        return parse_text(value).strip('"').replace("\\", "/")
    try:
        return base64.b64decode(encoded[1] + "==")  # Padding may be missing, and too much does no harm.
    except binascii.Error:
        raise UserError("holds a picture that is cut short") from None
    except ValueError:  # It has a character that is not ASCII.
        raise UserError("holds a picture that is damaged") from None


def parse_answers(cell: Any) -> list[str]:
    """Return the right answers in a cell. An object, or a list of boxes, is one answer, and is returned as JSON."""
    if isinstance(cell, str) and _UNQUOTED_LIST.fullmatch(cell):
        return [parse_text(cell)]  # It is one answer of several parts. A printed list of answers would have quotes.
    value = _unwrap_donut(parse_container(cell))
    items = _wrap_in_list(value)
    if not items:
        return []
    if all(_is_vqa_annotation(item) for item in items):
        items = [item["answer"] for item in items]
    if all(isinstance(item, list) for item in items):
        places = parse_coordinates(items)
        check_corners(places)
        return [json.dumps(places)]
    if any(isinstance(item, dict) for item in items):
        return [json.dumps(value, ensure_ascii=False, default=str)]
    # MM-Vet joins the answers that are each right with <OR>, and the parts of one answer with <AND>.
    texts = [text.strip() for item in items for text in parse_text(item).split("<OR>")]
    return [f"[{text.replace('<AND>', ', ')}]" if "<AND>" in text else text for text in texts if text]


def parse_phrases(cell: Any) -> list[str]:
    """Return the phrases that name an object. RefCOCO lists several, as texts or as objects."""
    items = _wrap_in_list(parse_container(cell))
    return [parse_text(item.get("sent", item.get("raw")) if isinstance(item, dict) else item) for item in items]


def parse_seconds(cell: Any) -> float | None:
    """Return a time such as 75.5 or 1:15.5 in seconds, or None for a blank cell."""
    text = parse_text(cell)
    if not text:
        return None
    try:
        parts = [float(part) for part in text.split(":", maxsplit=2)]
    except ValueError:
        raise UserError("must be a time, such as 75.5 or 1:15.5") from None
    return sum(part * 60**position for position, part in enumerate(reversed(parts)))


def parse_coordinates(cell: Any) -> list[list[float]]:
    """Return the numbers of each box or point in a cell. The cell may hold one, a list of them, or nothing."""
    value = parse_container(cell)
    if not value:
        return []
    if isinstance(value, str):
        value = _COORDINATE_SEPARATOR.split(value.strip("()[] "))
    try:
        listed = value if isinstance(value[0], list) else [value]
        places = [[float(number) for number in place] for place in listed]
    except (ValueError, TypeError, KeyError):
        raise UserError(_MALFORMED_PLACES) from None
    if parse_places(json.dumps(places)) is None:
        raise UserError(_MALFORMED_PLACES)
    return places


def check_corners(places: list[list[float]], may_be_small: bool = False) -> None:
    """Raise an error if a box cannot be two corners. Unless it `may_be_small`, it must be larger than a pixel."""
    boxes = [place for place in places if len(place) == 4]
    if not may_be_small and any(max(box) <= 1 for box in boxes):
        raise UserError("has a box in fractions of the picture")
    if any(x1 <= x0 or y1 <= y0 for x0, y0, x1, y1 in boxes):
        raise UserError("has a box that ends before it begins")


def parse_container(cell: Any) -> Any:
    """Return the list or object that a text cell spells out. Any other cell is returned as it is.

    The text may be JSON, or be written as Python, pandas and NumPy print such values.
    """
    if not (isinstance(cell, str) and _BRACKETED.fullmatch(cell)):
        return cell
    if _NUMPY_STRING_ARRAY.fullmatch(cell):  # Without commas, Python would join the strings into one.
        strings = re.findall(_QUOTED_STRING, cell)
        cell = f"[{', '.join(strings)}]"
    with suppress(ValueError, RecursionError):
        return json.loads(cell, parse_float=Number, parse_int=Number)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        as_json = json.dumps(ast.literal_eval(cell.strip()))
        return json.loads(as_json, parse_float=Number, parse_int=Number)
    return cell


def _unwrap_donut(value: Any) -> Any:
    """Return the fields that Donut's and CORD's ground truth has under `gt_parse`. Any other value is kept."""
    return value["gt_parse"] if isinstance(value, dict) and "gt_parse" in value else value


def _is_vqa_annotation(item: Any) -> bool:
    """Tell whether this is one annotator's answer, as the VQA benchmark lists them."""
    return isinstance(item, dict) and "answer" in item and "answer_id" in item


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
