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
_MALFORMED_PLACES = "must be boxes [x0, y0, x1, y1] or points [x, y], in pixels"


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


def parse_file(cell: Any) -> str | bytes:
    """Return the path that a cell names, or the bytes of the picture that it holds."""
    value = parse_container(cell)
    if isinstance(value, list):
        if len(value) > 1:
            raise UserError(f"lists {len(value)} pictures, and a batch asks about one at a time")
        value = value[0] if value else ""
    if isinstance(value, dict):  # This is how Hugging Face stores a picture.
        value = value.get("bytes") or value.get("path")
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
    value = parse_container(cell)
    items = _wrap_in_list(value)
    if not items:
        return []
    if all(_is_vqa_annotation(item) for item in items):
        items = [item["answer"] for item in items]
    if all(isinstance(item, list) for item in items):
        return [parse_ground_truth_places(items)]
    if any(isinstance(item, dict) for item in items):
        return [json.dumps(value, ensure_ascii=False, default=str)]
    texts = [parse_text(item) for item in items]
    return [text for text in texts if text]


def parse_ground_truth_places(cell: Any) -> str:
    """Return a cell's boxes and points as a JSON list. The cell may hold one, a list of them, or nothing."""
    places = _parse_coordinates(cell)
    places_json = json.dumps(places)
    if parse_places(places_json) is None:
        raise UserError(_MALFORMED_PLACES)
    boxes = [place for place in places if len(place) == 4]
    if any(x1 <= x0 or y1 <= y0 for x0, y0, x1, y1 in boxes):
        raise UserError("has a box that ends before it begins. Give corners, x0, y0, x1, y1, not a width and a height")
    if any(max(box) <= 1 for box in boxes):
        raise UserError("has a box in fractions of the picture. Give pixels")
    return places_json


def parse_conversation(cell: Any) -> list[tuple[str, tuple[str, ...]]]:
    """Return each prompt of a LLaVA conversation with its right answers. The turns go prompt, answer, prompt."""
    try:
        texts = [parse_text(turn["value"]).replace("<image>", "").strip() for turn in parse_container(cell)]
    except (KeyError, TypeError):
        raise UserError('must be a list of turns, each with a "value"') from None
    exchanges: list[tuple[str, tuple[str, ...]]] = []
    for index in range(0, len(texts), 2):
        answer = texts[index + 1] if index + 1 < len(texts) else ""
        expected = (answer,) if answer else ()
        exchanges.append((texts[index], expected))
    return exchanges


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


def _parse_coordinates(cell: Any) -> list[list[float]]:
    """Return the numbers of each box or point in a cell."""
    value = parse_container(cell)
    if not value:
        return []
    if isinstance(value, str):
        value = _COORDINATE_SEPARATOR.split(value.strip("()[] "))
    try:
        places = value if isinstance(value[0], list) else [value]
        return [[float(number) for number in place] for place in places]
    except (ValueError, TypeError, KeyError):
        raise UserError(_MALFORMED_PLACES) from None


def _is_vqa_annotation(item: Any) -> bool:
    """Tell whether this is one annotator's answer, as the VQA benchmark lists them."""
    return isinstance(item, dict) and "answer" in item and "answer_id" in item


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
