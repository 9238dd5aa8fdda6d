"""What made an answer, and the command that makes it again."""

from dataclasses import asdict, astuple
from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.extraction import extract_from_answer, extract_from_text
from vlmdemo.core.options import OPTIONS, Options, is_stored
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Answer, Started
from vlmdemo.media import Media


def get_provenance(exchange: Exchange) -> dict[str, Any]:
    started = exchange.answer.first_look.started
    assert started
    return made_by(started)


def made_by(started: Started) -> dict[str, Any]:
    return {
        "model": started.model,
        "source": started.source,
        "revision": started.revision,
        "precision": started.precision,
        "device": started.device,
        "budget": started.budget or "released",
        "pruning": started.options.pruning,
        "trim": started.options.trim,
        "system": started.options.system,
        "wording": started.options.prompt_template,
        "fields": started.options.fields,
        **asdict(started.options.sampling),
        "seed": started.seed,
        "max_new_tokens": started.options.max_new_tokens,
        "versions": dict(started.versions),
    }


def make_answer_record(exchange: Exchange) -> dict[str, Any]:
    answer, started, first = exchange.answer, exchange.answer.started, exchange.answer.first_look.started
    assert started and first
    notes = (
        *map(str, first.notes),
        exchange.grounding_result.note,
        explain_cut_answer(answer, "max_new_tokens (--max-new-tokens)"),
    )
    extraction = extract_from_answer(answer)
    return {
        "text": answer.text,
        "reasoning": answer.reasoning,
        "data": extraction.data,
        "incomplete": extraction.is_incomplete,
        "confidence": {each.name: each.confidence for each in extraction.fields},
        "marks": [mark.to_record() for mark in exchange.marks],
        **make_region_record(next((visual.media for visual in reversed(first.visuals)), None)),
        "closer": _closer_record(answer),
        "finish": answer.finish,
        "notes": list(filter(None, notes)),
        "prompt_tokens": started.prompt_tokens,
        "visual_tokens": started.visual_tokens,
        "reused_tokens": started.reused_tokens,
        "answer_tokens": answer.length,
        "first_token_s": answer.first_token_s,
        "tokens_per_s": answer.tokens_per_s,
        "cost": started.cost,
        "weights_bytes": started.weights_bytes,
    } | get_provenance(exchange)


def upgrade_extraction_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record with `incomplete`. One that was stored without it also loses any value that was cut."""
    if "incomplete" in record or "text" not in record:
        return record
    if not record.get("fields"):
        return record | {"incomplete": False}
    extraction = extract_from_text(record["text"], record["fields"])
    return record | {
        "data": extraction.data,
        "incomplete": extraction.is_incomplete,
        "confidence": {each.name: record["confidence"].get(each.name) for each in extraction.fields},
        "notes": list(filter(None, [*record["notes"], extraction.note])),
    }


def make_region_record(media: Media | None) -> dict[str, Any]:
    box, span = astuple(media.region) if media and media.region else (None, None)
    return {"region": box and list(box), "span": span and list(span)}


def _closer_record(answer: Answer) -> dict[str, Any] | None:
    if (closer := answer.closer) is None:
        return None
    return {
        "input": closer.input,
        "name": closer.input_name,
        "regions": [list(media.box) for media in closer.regions],
        "first_text": closer.answers[0].text,
        "texts": [each.text for each in closer.answers[1:]],
        "kept": closer.kept - 1 if closer.kept else None,
        "visual_tokens": closer.visual_tokens,
    }


def explain_cut_answer(answer: Answer, length_setting: str, can_continue: bool = False) -> str:
    """Say that an answer ended in its reasoning or its object. `length_setting` is its name where this is shown."""
    if answer.finish == "repeat" and answer.reasoning and not answer.text:
        return "The model fell into a loop while reasoning, so there is no answer."
    if not answer.is_cut_in_reasoning:
        return _extraction_note(answer, length_setting, can_continue)
    cut = f"The model was still reasoning after {plural(answer.length, 'token')}, so there is no answer yet."
    if answer.finish == "context":
        return f"{cut} Its context is full: lower the budget, or start a new conversation."
    if can_continue:
        return f"{cut} Continue goes on from here. To allow more at once, set {length_setting}."
    if answer.finish == "time":
        return f"{cut} Its time on the GPU ran out: set {length_setting} to ask for more."
    return f"{cut} Raise {length_setting}."


def _extraction_note(answer: Answer, length_setting: str, can_continue: bool) -> str:
    if not answer.finish:
        return ""
    extraction = extract_from_answer(answer)
    if not extraction.is_closed and can_continue:
        return f"{extraction.note} Continue goes on from here."
    if not extraction.is_closed and answer.finish == "length":
        return f"{extraction.note} Raise {length_setting}."
    return extraction.note


def read_recorded_options(record: dict[str, Any]) -> dict[str, Any]:
    """Return the options that a record tells, by their names in `Options`."""
    values = {}
    for option in OPTIONS:
        unset = Options().get(option)
        if option.stored_name in record:
            values[option.name] = record[option.stored_name]
        elif not is_stored(option, unset):
            values[option.name] = unset
    values["closer"] = bool(record.get("closer"))  # The record describes the closer look, or has null.
    return values
