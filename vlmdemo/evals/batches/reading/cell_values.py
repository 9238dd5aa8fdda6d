"""A table's cell as what its column stands for. A message follows the words "its prompt", or the like."""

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
from vlmdemo.evals.scoring.places import as_marks

_BASE64 = re.compile(r"(?:data:image/[\w.+-]+;base64,)?((?:/9j/|iVBOR|R0lGO|UklGR)[\w+/=\s]{60,})")
# A text that is never closed runs to the end, so that a search does not begin again inside it.
_QUOTED = r"""(?:"(?:\\.?|[^"\\])*+"?+|'(?:\\.?|[^'\\])*+'?+)"""


def as_text(cell: Any) -> str:
    if isinstance(cell, UserError):
        raise cell
    if not isinstance(cell, str | bool | None):
        raise UserError("must be text")
    text = json.dumps(cell) if isinstance(cell, bool) else cell or ""
    text = unicodedata.normalize("NFC", text.encode(errors="replace").decode())
    text = text.replace("\r\n", "\n").replace("_x000D_", "").replace("\xa0", " ")
    return text.strip().strip("\u200b\0").strip()


def as_file(cell: Any) -> str | bytes:
    """A name, or the picture itself."""
    if isinstance(cell := unpacked(cell), list):
        if len(cell) > 1:
            raise UserError(f"lists {len(cell)} pictures, and a batch asks about one at a time")
        cell = next(iter(cell), "")
    if isinstance(cell, dict):  # as Hugging Face stores a picture
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, str) and (found := _BASE64.fullmatch(cell)):
        try:
            return base64.b64decode(found[1] + "==")
        except binascii.Error:
            raise UserError("holds a picture that is cut short") from None
    return as_text(cell).strip('"').replace("\\", "/")


def as_texts(cell: Any) -> list[str]:
    cell = unpacked(cell)
    return list(map(as_text, cell.values() if isinstance(cell, dict) else cell if isinstance(cell, list) else [cell]))


def as_answers(cell: Any) -> list[str]:
    """The right answers. An object, or a list of boxes, is one answer, in JSON."""
    if isinstance(cell, str) and re.fullmatch(r"""\s*\[[^][{'"]+]\s*""", cell):
        return [as_text(cell)]  # one answer of several parts. A list of answers that was printed has quotes.
    items = cell if isinstance(cell := unpacked(cell), list) else [cell]
    if items and all(isinstance(each, dict) and {"answer", "answer_id"} <= each.keys() for each in items):
        items = [each["answer"] for each in items]  # as VQA lists its annotators'
    if items and all(isinstance(each, list) for each in items):
        return [as_places(items)]
    if any(isinstance(each, dict) for each in items):
        return [json.dumps(cell, ensure_ascii=False, default=str)]
    return list(filter(None, map(as_text, items)))


def as_places(cell: Any) -> str:
    """One box or point or a list of them, as JSON. A blank cell says that there are none."""
    cell = unpacked(cell) or []
    if isinstance(cell, str):
        cell = re.split(r"[\s,;]+", cell.strip("()[] "))
    try:
        places = [list(map(float, each)) for each in (cell if not cell or isinstance(cell[0], list) else [cell])]
    except (ValueError, TypeError, KeyError):
        places = [[]]
    if as_marks(text := json.dumps(places)) is None:
        raise UserError("must be boxes [x0, y0, x1, y1] or points [x, y], in pixels")
    if any(each[2:] and (each[2] <= each[0] or each[3] <= each[1]) for each in places):
        raise UserError("has a box that ends before it begins. Give corners, x0, y0, x1, y1, not a width and a height")
    if any(each[2:] and max(each) <= 1 for each in places):
        raise UserError("has a box in fractions of the picture. Give pixels")
    return text


def unpacked(cell: Any) -> Any:
    """A list or an object that was written into a text cell: as JSON, or as Python, pandas and NumPy print them."""
    if not (isinstance(cell, str) and re.fullmatch(r"\s*[\[{].*[]}]\s*", cell, re.DOTALL)):
        return cell
    if re.fullmatch(rf"\s*\[(?:\s*{_QUOTED})+\s*]\s*", cell):  # Python would join these
        cell = f"[{', '.join(re.findall(_QUOTED, cell))}]"
    with suppress(ValueError, RecursionError):
        return json.loads(cell, parse_float=Number, parse_int=Number)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(cell.strip())), parse_float=Number, parse_int=Number)
    return cell
