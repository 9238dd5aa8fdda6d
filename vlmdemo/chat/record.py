"""What made an answer, and the command that makes it again."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.extraction import extract_from_answer, extract_from_text
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Answer, Started
from vlmdemo.families.request import apply_template
from vlmdemo.media import Media, find_shared_page_range


def provenance(exchange: Exchange) -> dict[str, Any]:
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
        "wording": started.options.wording,
        "fields": started.options.fields,
        **asdict(started.options.sampling),
        "seed": started.seed,
        "max_new_tokens": started.options.max_new_tokens,
        "versions": dict(started.versions),
    }


def answer_record(exchange: Exchange) -> dict[str, Any]:
    answer, started, first = exchange.answer, exchange.answer.started, exchange.answer.first_look.started
    assert started and first
    notes = (
        *map(str, first.notes),
        exchange.grounding_result.note,
        cut_note(answer, "max_new_tokens (--max-new-tokens)"),
    )
    extraction = extract_from_answer(answer)
    return {
        "text": answer.text,
        "reasoning": answer.reasoning,
        "data": extraction.data,
        "incomplete": extraction.is_incomplete,
        "confidence": {each.name: each.confidence for each in extraction.fields},
        "marks": [mark.to_record() for mark in exchange.marks],
        **region_record(next((visual.media for visual in reversed(first.visuals)), None)),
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
    } | provenance(exchange)


def check_stored_extraction(record: dict[str, Any]) -> dict[str, Any]:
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


def region_record(media: Media | None) -> dict[str, Any]:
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


def cut_note(answer: Answer, length_setting: str, can_continue: bool = False) -> str:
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


def command(thread: Sequence[Exchange], files: Sequence[str] | None = None) -> str | None:
    """For the last answer. None where flags cannot retell its conversation, and only a saved file can.

    The files go by their names, unless their paths are given.
    """
    flags, wording = _flags(thread[-1]), provenance(thread[-1])["wording"]
    first, *later = apply_template([each.question for each in thread], wording)
    for earlier in thread[:-1]:
        if earlier.answer.finish not in ("stop", "length", "repeat") or _flags(earlier) != flags:
            return None
        if provenance(earlier)["wording"] != wording:
            return None
    if any(each.answer.closer and each.answer.closer.chosen for each in thread):
        return None
    if any(each.media or each.task for each in later):
        return None
    media = first.media
    names = list(dict.fromkeys(item.path.name for item in media))
    if len(names) != len({item.path for item in media}):
        return None
    pages = find_shared_page_range(media)
    if pages is None:
        return None
    if pages:
        flags.append(f"--pages={pages}")
    if len(regions := {item.region for item in media}) > 1:
        return None
    for region in filter(None, regions):
        parts = ("region", region.box), ("span", region.span)
        flags += [f"--{name}={','.join(map(str, values))}" for name, values in parts if values]
    flags += [f"--task={first.task}"] if first.task else []
    flags += [f"--then={each.text}" for each in later]
    words = [first.text, *(names if files is None else files)]
    if any(word.startswith("-") for word in words):
        return shlex.join(["vlmdemo", "ask", *flags, "--", *words])
    return shlex.join(["vlmdemo", "ask", *words, *flags])


def _flags(exchange: Exchange) -> list[str]:
    made, request, started = provenance(exchange), exchange.request, exchange.answer.started
    assert request and started
    names = ["model", "budget"]
    # A server may refuse an extraction's long default, and only on Auto is it then asked again without one.
    if request.options.max_new_tokens or not (made["fields"] and started.is_remote):
        names.append("max_new_tokens")
    names += [name for name in ("pruning", "system", "fields", "presence_penalty") if made[name]]
    if made["temperature"]:
        names += ["temperature", "top_p", *(["top_k"] if made["top_k"] else []), "seed"]
    elif request.options.temperature == 0 and (started.reasoning_open or started.is_remote):
        names.append("temperature")  # without it, a Thinking model would sample
    flags = [f"--{name.replace('_', '-')}={made[name]}" for name in names]
    flags += [f"--{name}" for name, on in (("trim", made["trim"]), ("closer", exchange.answer.closer)) if on]
    if started.settings_file:
        flags.append(f"--settings={started.settings_file}")
    if request.four_bit:
        flags.append("--4bit")
        if method := started.four_bit_method:
            flags.append(f"--4bit-method={method}")
    return flags
