"""Parses the formats that list a page's regions, each with a label, a box and some Markdown.

These are the layout JSON of dots.ocr and others, and DeepSeek-OCR's `<|ref|>label<|/ref|><|det|>box<|/det|>`.
"""

import json
import re
from itertools import pairwise
from typing import Any

import json_repair

from vlmdemo.core.json_objects import format_value
from vlmdemo.families.documents.builder import DocumentBuilder, find_kind, may_begin_label, read_coordinates
from vlmdemo.families.documents.formulas import strip_delimiters
from vlmdemo.families.documents.from_markdown import parse_markdown
from vlmdemo.families.documents.structure import Box

_DEEPSEEK_EXTENT = (999, 999)
_QWEN_EXTENT = (1000, 1000)  # for the key "bbox_2d"
# Any end of it may be missing, where the answer is cut.
_DEEPSEEK_REGION = re.compile(
    r"<\|ref\|>(?P<label>(?:(?!<\|).)*+)(?:<\|/ref\|>)?\s*+(?:<\|det\|>(?P<box>[\[\]\d\s,.]*+)(?P<end><\|/det\|>)?)?"
)
_CUT_DEEPSEEK_TAG = re.compile(r"<(?:\|/?[a-z]{0,3}\|?)?\Z")

_BOX_KEYS = ("bbox", "bbox_2d")
_LABEL_KEYS = ("category", "type", "label")
_ENTRY_START = re.compile(r"""\{\s*+["'](?:bbox|bbox_2d|category|type|label|text|content)["']\s*+:""")
_CUT_ESCAPE = re.compile(r"(?<!\\)((?:\\\\)*+)\\(?:u[0-9a-fA-F]{0,3})?\Z")
_JSON_SYNTAX = re.compile(r'"\w*+(?:"\s*+:|"?\Z)|[\[\]{},]')
_ESCAPE_OR_BOX_KEY = re.compile(r"\\(?:u[0-9a-fA-F]{4}|.)|bbox(?:_2d)?")
_WORD = re.compile(r"[^\W\d_]+")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_REPAIRED_LENGTH = 10_000  # Repairing takes more than linear time.
_DECODER = json.JSONDecoder(strict=False)


def parse_deepseek(text: str, builder: DocumentBuilder) -> None:
    """Add the blocks of DeepSeek-OCR's answer to a document."""
    text, cut_tag_count = _CUT_DEEPSEEK_TAG.subn("", text)
    regions = list(_DEEPSEEK_REGION.finditer(text))
    starts = [*(region.start() for region in regions), len(text)]
    parse_markdown(text[: starts[0]], builder)
    for region, end in zip(regions, starts[1:], strict=True):
        box = builder.map_box(read_coordinates(region["box"] or ""), _DEEPSEEK_EXTENT) if region["end"] else None
        label, content = region["label"], text[region.end() : end]
        is_label = find_kind(label) if region["end"] else may_begin_label(label)
        if not is_label and not content.strip():
            label, content = "text", label  # When it is asked only to read, it puts each line in the label's place.
        if region["end"] or content.strip():
            _add_region(label, content, box, builder)
    if cut_tag_count or (regions and not regions[-1]["end"]):
        builder.mark_cut(len(builder.blocks))


def parse_layout_json(text: str, builder: DocumentBuilder) -> None:
    """Add the blocks of a JSON list of regions to a document. Each is read alone, so a broken one spoils no other."""
    starts = [*(entry.start() for entry in _ENTRY_START.finditer(text)), len(text)]
    _add_stray_text(text[: starts[0]], builder)
    for start, end in pairwise(starts):
        first_block = len(builder.blocks)
        is_last = end == len(text)
        source = text[start:end]
        entry, length = _decode(source)
        if entry is not None:
            _add_entry(entry, builder)
            _add_stray_text(source[length:], builder)
            if is_last and text.lstrip().startswith("[") and "]" not in source[length:]:
                builder.mark_cut(len(builder.blocks))
        elif is_last and not source.rstrip("] \n").endswith("}"):
            _add_broken_entry(source, builder)
            builder.mark_cut(first_block)
        else:
            _add_broken_entry(source, builder)
            if is_last and _close_string(source) is not None:
                builder.mark_cut(first_block)
            else:
                builder.note("Some of the JSON was broken, and was repaired.")


def _decode(source: str) -> tuple[dict[str, Any] | None, int]:
    """Return the object with which a text starts and its length, or None and 0."""
    try:
        return _DECODER.raw_decode(source)
    except (ValueError, RecursionError):
        return None, 0


def _close_string(source: str) -> dict[str, Any] | None:
    """Return the object that is cut short inside a string, or None if that is not what is wrong with it."""
    return _decode(_CUT_ESCAPE.sub(r"\1", source) + '"}')[0]


def _add_broken_entry(source: str, builder: DocumentBuilder) -> None:
    entry = _close_string(source) or _repair(source)
    if entry:
        _add_entry(entry, builder)
    else:
        _add_stray_text(source, builder)


def _repair(source: str) -> dict[str, Any] | None:
    """Return the object that some broken JSON was meant to be, or None if repairing it would lose a word."""
    if len(source) > _MAX_REPAIRED_LENGTH:
        return None
    try:
        entry = json_repair.loads(source.rstrip("], \n"))
        if not isinstance(entry, dict):
            return None
        kept = " ".join(f"{key} {value}" for key, value in entry.items() if key not in _BOX_KEYS)
    except (ValueError, RecursionError):
        return None
    words = _WORD.findall(_ESCAPE_OR_BOX_KEY.sub(" ", _JSON_SYNTAX.sub(" ", source)))
    return entry if all(word in kept for word in words) else None


def _add_stray_text(source: str, builder: DocumentBuilder) -> None:
    """Keep any text that stands outside the regions."""
    if _JSON_SYNTAX.sub("", source).strip():
        builder.note("Some text is not part of a region, and is kept as it was written.")
        builder.add_text("text", source.strip("[], \n"))


def _add_entry(entry: dict[str, Any], builder: DocumentBuilder) -> None:
    label_key = next((key for key in _LABEL_KEYS if key in entry), None)
    label = str(entry[label_key]) if label_key else "text"
    values = {key: value for key, value in entry.items() if key != label_key and key not in _BOX_KEYS}
    # Numbers under other keys, such as a score or a place in the reading order, are not the page's text.
    texts = [value for key, value in values.items() if key in ("text", "content") or not isinstance(value, int | float)]
    content = "\n\n".join(format_value(text) for text in texts)
    box = None
    if "bbox_2d" in entry:
        box = builder.map_box(read_coordinates(str(entry["bbox_2d"])), _QWEN_EXTENT)
    elif builder.visual is not None:
        # These are pixels of the picture that the model got.
        box = builder.map_box(read_coordinates(str(entry.get("bbox"))), builder.visual.layout.resized)
    _add_region(_SURROGATE.sub("\ufffd", label), _SURROGATE.sub("\ufffd", content), box, builder)


def _add_region(label: str, content: str, box: Box | None, builder: DocumentBuilder) -> None:
    kind = find_kind(label)
    if kind is None and content.strip():
        builder.note_unknown(label)
    if kind == "formula" and content.count("$$") <= 2 and content.count("\\[") <= 1:
        builder.add_text(kind, strip_delimiters(content), box)
    elif kind == "code" and "```" not in content:
        builder.add_text(kind, content, box)
    else:
        parse_markdown(content, builder, kind or "text", box)
