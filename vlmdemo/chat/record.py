"""An answer as a record: the plain dictionary that `--json`, the APIs and a batch's results give.

Part of a record is its provenance, which is the model, the options and the library versions that made the answer.
The keys are public and are stored, so they must not change.
"""

from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.extraction import extract_from_answer, extract_from_text
from vlmdemo.chat.searches import make_search_record
from vlmdemo.core.options import OPTIONS, Options, should_store, sort_options
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Answer, Closer, Started
from vlmdemo.media import Media

Record = dict[str, Any]

# The option `closer` is left out, since the record uses that key for the description of the closer look.
_PROVENANCE_OPTIONS = sort_options(
    [option for option in OPTIONS if option.name != "closer"],
    first=("budget", "pruning", "trim", "system", "prompt_template", "fields"),
    last=("seed", "max_new_tokens"),
)


def get_provenance(exchange: Exchange) -> Record:
    """Return the provenance of an answer that has started. After a closer look, it is that of the first answer."""
    started = exchange.answer.first_look.started
    assert started
    return _make_provenance(started)


def _make_provenance(started: Started) -> Record:
    provenance: Record = {
        "model": started.model,
        "source": started.source,
        "revision": started.revision,
        "precision": started.precision,
        "device": started.device,
    }
    options = started.options.with_sampling(started.options.sampling)  # Unset values become those of greedy decoding.
    for option in _PROVENANCE_OPTIONS:
        if should_store(option, options.get(option)):
            provenance[option.stored_name] = options.get(option)
    # Record the values that were used, since the options may have an "auto" budget and no seed.
    provenance["budget"] = started.budget or "released"  # With no budget, the maker's own image size applied.
    provenance["seed"] = started.seed
    provenance["versions"] = dict(started.versions)
    return provenance


def read_recorded_options(record: Record) -> dict[str, Any]:
    """Return the options that a record holds, by their names in `Options`."""
    defaults = Options()
    values = {}
    for option in OPTIONS:
        if option.stored_name in record:
            values[option.name] = record[option.stored_name]
            continue
        default = defaults.get(option)
        is_omitted_when_unset = not should_store(option, default)
        if is_omitted_when_unset:
            values[option.name] = default
    values["closer"] = bool(record.get("closer"))
    return values


def make_answer_record(exchange: Exchange) -> Record:
    """Return the record of an answer that has started: its text, marks, statistics and provenance."""
    answer = exchange.answer
    started = answer.started
    first_started = answer.first_look.started
    assert started and first_started
    notes = [str(note) for note in first_started.notes]
    notes.append(exchange.grounding_result.note)
    notes.append(exchange.page_problem)
    notes.append(explain_lone_tag(answer))
    notes.append(explain_cut_answer(answer, "max_new_tokens (--max-new-tokens)"))
    input_index = answer.scan.input if answer.scan else -1  # Pictures may follow the clip that was searched.
    media = first_started.visuals[input_index].media if first_started.visuals else None
    extraction = extract_from_answer(answer)
    return {
        "text": answer.text,
        **({"markdown": exchange.markdown} if exchange.question.is_conversion else {}),
        **(make_search_record(answer.scan) if exchange.question.is_search else {}),
        "reasoning": answer.reasoning,
        "final_answer": answer.reply.final_answer or None,
        "data": extraction.data,
        "incomplete": extraction.is_incomplete,
        "confidence": {field.name: field.confidence for field in extraction.fields},
        "marks": [mark.to_record() for mark in exchange.marks],
        **({"mark_format": started.mark_format} if started.mark_format else {}),
        **make_region_record(media),
        "closer": _make_closer_record(answer.closer) if answer.closer else None,
        "finish": answer.finish,
        "notes": [note for note in notes if note],
        "prompt_tokens": started.prompt_tokens,
        "visual_tokens": started.visual_tokens,
        "visual_tokens_estimated": started.is_estimated,
        "shrunk": any(visual.layout.is_sent_smaller for visual in first_started.visuals),
        "reused_tokens": started.reused_tokens,
        "answer_tokens": answer.length,
        "first_token_s": answer.first_token_s,
        "tokens_per_s": answer.tokens_per_s,
        "cost": started.cost,
        "weights_bytes": started.weights_bytes,
        **get_provenance(exchange),
    }


def make_region_record(media: Media | None) -> Record:
    """Return the box and the time span to which a picture or clip was cut. Each is None if it was not."""
    region = media.region if media else None
    return {
        "region": list(region.box) if region and region.box else None,
        "span": list(region.span) if region and region.span else None,
    }


def _make_closer_record(closer: Closer) -> Record:
    first_answer, *region_answers = closer.answers
    # `closer.kept` counts the first answer as 0. The record has an index into `texts`, or None for the first answer.
    kept_region = closer.kept - 1 if closer.kept > 0 else None
    return {
        "input": closer.input,
        "name": closer.input_name,
        "regions": [list(media.box) for media in closer.regions],
        "first_text": first_answer.text,
        "texts": [answer.text for answer in region_answers],
        "kept": kept_region,
        "visual_tokens": closer.visual_tokens,
    }


def upgrade_extraction_record(record: Record) -> Record:
    """Bring up to date a record that a batch stored before records had the key `incomplete`.

    Its fields are extracted from its text again, so that values that were cut off are dropped.
    """
    if "incomplete" in record or "text" not in record:
        return record
    if not record.get("fields"):
        return record | {"incomplete": False}
    extraction = extract_from_text(record["text"], record["fields"])
    notes = [*record["notes"], extraction.note]
    return record | {
        "data": extraction.data,
        "incomplete": extraction.is_incomplete,
        "confidence": {field.name: record["confidence"].get(field.name) for field in extraction.fields},
        "notes": [note for note in notes if note],
    }


def explain_lone_tag(answer: Answer) -> str:
    """Return a note if only a closing tag set the reasoning apart, since a transcription could hold one too."""
    reply = answer.reply
    if not (reply.lone_tag and reply.reasoning):
        return ""
    return f"The model wrote {reply.lone_tag} with no opening tag. What came before it counts as reasoning."


def explain_cut_answer(answer: Answer, length_setting: str, can_continue: bool = False) -> str:
    """Return a note if an answer ended inside its reasoning or its JSON object, or else an empty string.

    `length_setting` is what the answer length is called in the place where the note is shown.
    """
    if answer.finish == "repeat" and answer.reasoning and not answer.text:
        return "The model fell into a loop while reasoning, so there is no answer."
    if not answer.is_cut_in_reasoning:
        return _explain_incomplete_extraction(answer, length_setting, can_continue)
    problem = f"The model was still reasoning after {plural(answer.length, 'token')}, so there is no answer yet."
    if answer.finish == "context":
        return f"{problem} Its context is full: lower the budget, or start a new conversation."
    if can_continue:
        return f"{problem} Continue goes on from here. To allow more at once, set {length_setting}."
    if answer.finish == "time":
        return f"{problem} Its time on the GPU ran out: set {length_setting} to ask for more."
    return f"{problem} Raise {length_setting}."


def _explain_incomplete_extraction(answer: Answer, length_setting: str, can_continue: bool) -> str:
    if not answer.finish:
        return ""
    extraction = extract_from_answer(answer)
    if not extraction.is_closed and can_continue:
        return f"{extraction.note} Continue goes on from here."
    if not extraction.is_closed and answer.finish == "length":
        return f"{extraction.note} Raise {length_setting}."
    return extraction.note
