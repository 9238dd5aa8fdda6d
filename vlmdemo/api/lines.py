"""Results as lines: plain dictionaries, each of which `--json` prints on a line of its own.

Their keys are public, and are the same in Python, over HTTP and on the command line.
"""

from typing import Any

from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.conversion import Conversion
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.record import make_answer_record, make_region_record
from vlmdemo.chat.searches import lay_out_search, make_plan_record, make_search_record
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.moments.plan import SearchPlan
from vlmdemo.families.documents.markdown import join_pages
from vlmdemo.families.layout import Visual
from vlmdemo.media import Clip
from vlmdemo.views.detail import compute_scale, compute_stretch, list_detail_warnings

Line = dict[str, Any]

# The keys whose values, for a conversion, are the sums of its pages'.
_SUMMED_KEYS = ("prompt_tokens", "visual_tokens", "reused_tokens", "answer_tokens", "cost")
_JOINED_KEYS = ("token_ids", "probabilities")


def make_layout_line(visual: Visual, checkpoint: Checkpoint, budget: int | None) -> Line:
    """Return how a model resizes and tiles one picture, page or clip.

    A `budget` of None is reported as "released", which is what the model's own processor does.
    """
    media = visual.media
    layout = visual.layout
    is_video = bool(layout.frames)
    width, height = media.whole.size  # Before any region was cut from it.
    line: Line = {
        "page": media.page,
        "model": checkpoint.id,
        "kind": "video" if is_video else "image",
        "width": width,
        "height": height,
        **make_region_record(media),
        "resized": list(layout.resized),
        "crops": len(layout.crops),  # The pieces that the vision tower gets.
        "seen": [round(edge) for edge in visual.seen],  # The part of the original that reaches the model.
        "basis": layout.basis,
        "scale": round(compute_scale(visual), 4),  # The model's pixels for one of the original's.
        "stretch": round(compute_stretch(layout), 4),  # The factor by which the aspect ratio changes.
        "visual_tokens": visual.tokens,
        "released_visual_tokens": visual.released_tokens,
        "budget": budget or "released",
        "notes": [str(note) for note in visual.notes],
        "warnings": [str(warning) for warning in list_detail_warnings(visual)],
    }
    if is_video:
        line["duration"] = round(layout.timeline.duration, 4)
        line["timestamps"] = [round(time_s, 4) for time_s in layout.times]
    return line


def make_plan_line(clip: Clip, plan: SearchPlan, checkpoint: Checkpoint, device_kind: str) -> Line:
    """Return what a search of a clip would take, with the layout of the frames that it would check."""
    visual = lay_out_search(clip, plan)
    line = make_layout_line(visual, checkpoint, checkpoint.resolve_budget(plan.budget, device_kind))
    # The plan says what may fall between two frames, so a warning of that would only repeat it.
    line["warnings"] = [str(warning) for warning in list_detail_warnings(visual) if warning.kind != "gaps"]
    line["search"] = make_plan_record(plan) | {"cost": plan.cost}
    return line


def make_answer_line(exchange: Exchange) -> Line:
    """Return the line of an answer that has ended: its question, text, marks, statistics and tokens."""
    answer = exchange.answer
    start_event = answer.started
    assert start_event is not None
    token_details: Line = {
        "token_ids": answer.token_ids,
        "probabilities": [round(token.probability, 5) for token in answer.tokens],
        "sent": start_event.prompt,  # The whole prompt, with each run of visual tokens collapsed.
    }
    if start_event.is_remote:
        token_details = dict.fromkeys(token_details, None)  # A remote model's server reports none of these.
    elif exchange.question.is_search:
        token_details |= {"token_ids": None, "probabilities": None}  # The model did not write the answer's words.
    return {"prompt": exchange.question.text} | make_answer_record(exchange) | token_details


def make_message_line(conversation: Conversation, turn: int, column: int = 0) -> Line:
    """Return the line of a column's answer to the message at a turn. All the pages of a conversion make one line."""
    model = conversation.columns[column].model
    conversion = conversation.get_conversion(turn, column)
    if conversion:
        return make_conversion_line(conversion, model)
    return make_progress_line(conversation.get_exchange(turn, column), model)


def make_conversion_line(conversion: Conversion, model: str) -> Line:
    """Return the line of a whole document. It has `error` only if a page failed and no page has any text."""
    pages = conversion.pages
    written = {
        "text": "\n\n".join(page.answer.text for page in pages if page.answer.tokens),
        "reasoning": "\n\n".join(filter(None, (page.answer.reasoning for page in pages))),
    }
    if conversion.progress:
        ended_pages = [page for page in pages if page.answer.finish]
        markdown = join_pages([page.markdown for page in ended_pages])
        return {"model": model, **written, "markdown": markdown, "finish": None, "progress": conversion.progress}

    finish = next((page.answer.finish for page in pages if page.answer.finish != "stop"), "stop")
    page_lines = {index: make_answer_line(page) for index, page in enumerate(pages) if page.answer.started}
    if conversion.error:
        return {"model": model, **written, "finish": "error", "error": conversion.error}
    if not page_lines:
        return {"model": model, **written, "markdown": conversion.markdown, "finish": finish, "progress": None}

    lines = list(page_lines.values())
    line = lines[0] | written | {"markdown": conversion.markdown, "finish": finish}
    for key in _SUMMED_KEYS:
        line[key] = None if line[key] is None else sum(page_line[key] or 0 for page_line in lines)
    for key in _JOINED_KEYS:
        line[key] = None if line[key] is None else [value for page_line in lines for value in page_line[key] or ()]
    line["shrunk"] = any(page_line["shrunk"] for page_line in lines)
    line["marks"] = [mark | {"input": index} for index, page_line in page_lines.items() for mark in page_line["marks"]]
    notes = [note for page_line in lines for note in page_line["notes"]]
    notes += [note for page in pages for note in (page.page_problem, page.error) if note]
    line["notes"] = list(dict.fromkeys(notes))
    line["pages"] = [_make_page_line(page) for page in pages]
    return line


def _make_page_line(page: Exchange) -> Line:
    (media,) = page.question.media
    return {"file": media.path.name, "page": media.page, "markdown": page.markdown, "finish": page.answer.finish}


def make_progress_line(exchange: Exchange, model: str) -> Line:
    """Return an answer's full line if it has ended with no error, or else its text so far with its status."""
    answer = exchange.answer
    if answer.finish and answer.started and not exchange.error:
        return make_answer_line(exchange)
    line: Line = {"model": model, "text": answer.text, "reasoning": answer.reasoning, "finish": answer.finish}
    if exchange.question.is_search:
        line |= make_search_record(answer.scan)
    if exchange.error:
        line["error"] = exchange.error
    else:
        line["progress"] = answer.progress.message if answer.progress else None
    return line
