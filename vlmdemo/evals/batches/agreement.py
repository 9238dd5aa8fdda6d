"""Holds each answer against the *reference column's* answer to the same question.

The result is *agreement*, from 0 to 1. It says nothing about which of the two is true, so it never becomes a line's
`correct`. A line keeps it in `agreement`, and how it came about in `compared`.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from vlmdemo.core.json_objects import read_object_data, walk_named_leaves
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.storage.line_marks import has_coordinates
from vlmdemo.evals.batches.storage.results import Line, has_answer, is_conversion, is_cut_in_reasoning, is_incomplete
from vlmdemo.evals.batches.two_replies import asks_for_number, compare_replies
from vlmdemo.evals.documents.comparison import check_document
from vlmdemo.evals.documents.references import make_text_reference
from vlmdemo.evals.scoring.objects import EMPTY_VALUES, score_fields
from vlmdemo.evals.scoring.places import match_marks
from vlmdemo.evals.scoring.scorer import ScoringContext
from vlmdemo.evals.scoring.text import fold, normalize
from vlmdemo.evals.spans import OVERLAP_RULE, measure_overlap
from vlmdemo.families.documents.parsing import parse_document
from vlmdemo.families.marks import Mark
from vlmdemo.media import Size

AGREEMENT_KEYS = ("agreement", "compared")  # What `measure_agreement` returns.
FREE_TEXT = "free text"  # The rule's name where two answers differ, and no rule can tell whether their meanings do.

_DECIMALS = 4
_MAX_LISTED_DIFFERENCES = 12
_MAX_QUOTED_LENGTH = 80
_PLACE_TASKS = ("detect", "point", "outline", "track")
_OBJECT_OPENINGS = ("{", "[", "```")


class Comparison(NamedTuple):
    """How one answer stands to the reference's. An extraction counts once for each of its fields."""

    rule: str
    agreed: float  # From 0 to `total`. Where the rule is unsure, this is its best guess.
    least: float  # What `agreed` would be if all that is unsure differed.
    most: float  # And if it all agreed.
    total: int = 1
    differences: Sequence[str] = ()
    differing_numbers: int = 0  # Counted only in documents.


def measure_agreement(
    line: Line, reference_spec: str, reference: Line | None, context: ScoringContext, sizes: Sequence[Size]
) -> dict[str, Any]:
    """Return the fields to add to a line. `reference` is None if that cell is not done. `sizes` are the inputs'."""
    compared = {"reference": reference_spec}
    is_reference = line["column"] == reference_spec
    comparison = _compare(line, reference, context, sizes) if reference and not is_reference else None
    if comparison is None:
        return {"agreement": None, "compared": compared}
    agreement = None if comparison.rule == FREE_TEXT else round(comparison.agreed / comparison.total, _DECIMALS)
    differences = list(comparison.differences[:_MAX_LISTED_DIFFERENCES])
    if unlisted_count := len(comparison.differences) - len(differences):
        differences.append(f"And {unlisted_count:,} more.")
    return {"agreement": agreement, "compared": compared | comparison._asdict() | {"differences": differences}}


def read_comparison(line: Line) -> Comparison | None:
    """Return a line's comparison with the reference, or None if it does not count."""
    compared = line.get("compared", {})
    return Comparison(*(compared[name] for name in Comparison._fields)) if "rule" in compared else None


def _compare(line: Line, reference: Line, context: ScoringContext, sizes: Sequence[Size]) -> Comparison | None:
    """Return the comparison by the rule that fits, or None if either cell failed through no fault of this column's."""
    if not has_answer(reference) or is_cut_in_reasoning(reference):
        return None
    reference_object = _read_object(reference)
    if is_incomplete(reference) and not reference_object:
        return None
    if not has_answer(line):
        total = len(list(walk_named_leaves(reference_object))) if reference_object else 1
        return Comparison("no answer", 0, 0, 0, total) if line.get("model_failed") else None

    if "moments" in line and "moments" in reference:
        return _compare_moments(line, reference)
    if is_conversion(line) or (context.task == "read" and not reference_object):
        return _compare_documents(line, reference)
    if reference_object:
        return _compare_fields(line, reference_object, is_incomplete(reference), context)
    has_marks = line["marks"] or reference["marks"]
    if context.task in _PLACE_TASKS or (has_marks and not asks_for_number(context)):
        return _compare_marks(line, reference, sizes)
    return _compare_short_answers(line, reference, context)


def _get_text(line: Line) -> str:
    return line.get("final_answer") or line["text"]


def _read_object(line: Line) -> Any:
    """Return the fields of an answer that was asked for some, or that is a JSON object by itself, or else None."""
    if line.get("fields"):
        return line["data"]
    text = _get_text(line).lstrip()
    is_object = not line["marks"] and not line.get("task") and text.startswith(_OBJECT_OPENINGS) and "{" in text
    return read_object_data(text) if is_object else None


def _compare_fields(line: Line, reference_object: Any, is_reference_cut: bool, context: ScoringContext) -> Comparison:
    own_object = _read_object(line)
    reply = _get_text(line) if own_object is None else json.dumps(own_object, ensure_ascii=False)
    # A field that the reference did not get to is unknown, and not blank.
    expected = _prepare_fields(reference_object, None if is_reference_cut else own_object)
    scores = score_fields(reply, expected, context.date_order)
    differences = [
        f"{score['name']}: {_quote(score['given'])}, against {_quote(score['expected'])}"
        for score in scores
        if not score["right"]
    ]
    return Comparison(
        "fields",
        agreed=sum(score["right"] for score in scores),
        least=sum(score["right"] and not score.get("unsure") for score in scores),
        most=sum(score["right"] or score.get("unsure", False) for score in scores),
        total=len(scores) or 1,
        differences=differences,
    )


def _prepare_fields(reference: Any, other: Any) -> Any:
    """Return the reference's fields with None for each blank, and for each field that only the other answer has."""
    if isinstance(reference, list):
        return [_prepare_fields(item, None) for item in reference]
    if not isinstance(reference, dict):
        return None if isinstance(reference, str) and normalize(reference) in EMPTY_VALUES else reference
    other_fields = other if isinstance(other, dict) else {}
    other_by_loose_key = {fold(key): value for key, value in other_fields.items()}
    prepared = {key: _prepare_fields(value, other_by_loose_key.get(fold(key))) for key, value in reference.items()}
    loose_keys = {fold(key) for key in reference}
    return prepared | {key: None for key in other_fields if fold(key) not in loose_keys}


def _compare_marks(line: Line, reference: Line, sizes: Sequence[Size]) -> Comparison:
    """Return the F1 of the two answers' boxes and points. Two that mark nothing agree."""
    own_marks = [Mark.from_record(record) for record in line["marks"]]
    reference_marks = [Mark.from_record(record) for record in reference["marks"]]
    matched, own_count, reference_count = match_marks(own_marks, reference_marks, sizes)
    if any(not each["marks"] and has_coordinates(each["text"]) for each in (line, reference)):
        return Comparison("marks", 0, 0, 1, differences=["The numbers of one answer could not be read as places."])
    f1 = 2 * matched / (own_count + reference_count) if own_count or reference_count else 1
    difference = f"It has {matched:,} of the reference's {plural(reference_count, 'mark')}"
    difference += f", and {own_count - matched:,} more." if own_count > matched else "."
    return Comparison("marks", f1, f1, f1, differences=[difference] if f1 < 1 else [])


def _compare_moments(line: Line, reference: Line) -> Comparison:
    """Return the overlap in time of two searches' moments. Two that find nothing agree."""
    overlap = measure_overlap(line["moments"], reference["moments"])
    share = overlap.share
    difference = f"It has {overlap.shared_s:.1f} of the reference's {overlap.true_s:.1f} s"
    difference += f", and {overlap.extra_s:.1f} s more." if overlap.extra_s else "."
    return Comparison(OVERLAP_RULE, share, share, share, differences=[difference] if share < 1 else [])


def _compare_documents(line: Line, reference: Line) -> Comparison:
    """Return the F1 of two transcriptions' words."""
    check = check_document(parse_document(line["text"]), make_text_reference(reference["text"], "expected"))
    sides = {"Numbers only in the reference": check.lost_numbers, "Numbers only here": check.invented_numbers}
    differences = [f"{side}: {_quote('; '.join(numbers))}" for side, numbers in sides.items() if numbers]
    return Comparison(
        "document",
        agreed=check.score,
        least=check.score,
        most=check.score,
        differences=differences + check.findings,
        differing_numbers=max(len(check.lost_numbers), len(check.invented_numbers)),  # A changed one is on both sides.
    )


def _compare_short_answers(line: Line, reference: Line, context: ScoringContext) -> Comparison:
    # A model that counts by pointing may write nothing but coordinates.
    own, other = (str(len(each["marks"])) if each["marks"] else _get_text(each) for each in (line, reference))
    check = compare_replies(own, other, context)
    if check is None:
        return Comparison(FREE_TEXT, agreed=0, least=0, most=1)
    agreed = int(check.is_right)
    least, most = (agreed, agreed) if check.is_sure else (0, 1)
    differences = [] if agreed else [f"{_quote(own)}, against {_quote(other)}"]
    return Comparison("short answer", agreed, least, most, differences=differences)


def _quote(text: str) -> str:
    text = " ".join(text.split())
    if len(text) > _MAX_QUOTED_LENGTH:
        text = text[:_MAX_QUOTED_LENGTH] + "…"
    return f"“{text}”" if text else "nothing"
