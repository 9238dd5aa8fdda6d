"""Puts result lines into words and figures for a report's grid: their facts, their fields and how they differ."""

from collections.abc import Sequence
from typing import Any

from vlmdemo.core.json_objects import format_value, walk_named_leaves
from vlmdemo.core.units import format_money, plural
from vlmdemo.evals.batches.agreement import FREE_TEXT, read_comparison
from vlmdemo.evals.batches.storage.line_marks import was_answered_on_closer_region
from vlmdemo.evals.batches.storage.results import (
    Line,
    get_visual_tokens,
    has_answer,
    is_cut_in_reasoning,
    is_loop,
    is_unsure,
)
from vlmdemo.evals.scoring.objects import parse_object
from vlmdemo.evals.scoring.places import parse_places
from vlmdemo.evals.scoring.text import normalize

_MAX_FIRST_ANSWER_LENGTH = 200  # How much is shown of an answer that a closer look replaced.
_PROVENANCE_FIELDS = ("revision", "served_model", "precision", "device", "budget", "seed", "box_format")

Json = dict[str, Any]


def show_expected(answer: str) -> str:
    """Return a right answer in words. Boxes and points are only counted, since the picture shows them."""
    places = parse_places(answer)
    if places is not None:
        return plural(len(places), "place")
    expected_object = parse_object(answer)
    if expected_object:
        return "; ".join(f"{name}: {format_value(value)}" for name, value in walk_named_leaves(expected_object))
    return answer


def describe_agreement(line: Line) -> Json:
    """Return a label for how an answer stands to the reference's, the label's style, and what differs."""
    comparison = read_comparison(line)
    if comparison is None:
        is_reference = line["column"] == line["compared"]["reference"]
        label = "The reference" if is_reference else "Not counted: the reference has no answer"
        return {"label": label, "style": "hint", "differences": []}
    is_sure = comparison.least == comparison.most
    style = "unsure"
    if comparison.rule == FREE_TEXT:
        label = "Free text, worded otherwise than the reference"
    elif comparison.agreed == comparison.total:
        label, style = ("Agrees", "hint") if is_sure else ("Probably agrees", "hint")
    elif comparison.rule == "fields":
        label = f"Differs in {comparison.total - comparison.agreed:,.0f} of {plural(comparison.total, 'field')}"
    elif comparison.agreed:
        label = f"Agreement {min(comparison.agreed, 0.99):.0%}"
    else:
        label = "Differs" if is_sure else "Probably differs"
    return {"label": label, "style": style, "differences": comparison.differences}


def list_facts(line: Line) -> list[str]:
    """Return the short facts that stand under an answer: its costs, and anything unusual about it."""
    facts = [f"{line['seconds']:.1f} s"]
    visual_tokens = get_visual_tokens(line)
    if visual_tokens and not line.get("visual_tokens_estimated"):
        facts.append(plural(visual_tokens, "visual token"))
    elif line.get("prompt_tokens"):
        facts.append(plural(line["prompt_tokens"], "prompt token"))
    if line.get("cost") is not None:
        facts.append(format_money(line["cost"]))
    if search := line.get("search"):
        facts.append(f"{plural(search['checked'], 'frame')} checked")
        facts.append(f"catches events of {search['shortest_event_s']:g} s or longer")
    if "judged" in line:
        facts.append("the rule was unsure, so the judge graded it")

    closer = line.get("closer")
    if closer and was_answered_on_closer_region(line):
        facts.append(f"at first: {closer['first_text'][:_MAX_FIRST_ANSWER_LENGTH]}")
    elif closer:
        facts.append("first answer kept")

    if is_cut_in_reasoning(line):
        facts.append("cut off while reasoning: raise the answer length")
    elif is_loop(line):
        facts.append("repeated itself")
    elif line["finish"] != "stop":
        facts.append("cut off")
    return facts


def list_fields(line: Line) -> list[Json]:
    """Return an answer's extracted fields, with their scores if they have any."""
    if line.get("field_scores"):
        return line["field_scores"]
    return [
        {"name": name, "given": format_value(value)}
        for name, value in walk_named_leaves(line.get("data") or {})
        if name
    ]


def describe_provenance(line: Line) -> str:
    """Return the weights, settings and library versions that made an answer, as one text."""
    parts = [f"{name.replace('_', ' ')} {line[name]}" for name in _PROVENANCE_FIELDS if line.get(name)]
    parts += [f"{library} {version}" for library, version in line["versions"].items()]
    return ", ".join(parts)


def count_distinct_answers(lines: Sequence[Line]) -> int:
    """Return how many different answers a row has. If all are right, they count as one however they are worded."""
    answers = [line for line in lines if has_answer(line)]
    if all(line.get("correct") == 1 and not is_unsure(line) for line in answers):
        return 1
    return len({normalize(line["text"]) for line in answers})


def measure_disagreement(lines: Sequence[Line]) -> float:
    """Return how far a row's answers are from the reference's. One that the rule is unsure of counts half."""
    comparisons = [comparison for line in lines if (comparison := read_comparison(line))]
    return sum(1 - (each.least + each.most) / (2 * each.total) for each in comparisons)
