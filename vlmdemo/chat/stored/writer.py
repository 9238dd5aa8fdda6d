"""Write a conversation as JSON, in the format that `schema.py` defines."""

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

from vlmdemo.chat.column import COLUMN_OPTIONS, Column
from vlmdemo.chat.conversation import Conversation, Thread
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.stored.schema import VERSION, StoredConversation
from vlmdemo.core.options import should_store
from vlmdemo.engine.answer import Answer, Closer, Started
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import Request
from vlmdemo.media import Media

Json = dict[str, Any]


def to_json(conversation: Conversation) -> str:
    """Return the conversation as JSON, with all that Undo can bring back. Attachments are named, but not included."""
    edited_turns = [replaced.turn for replaced in conversation.replaced_turns]
    columns = []
    for position, column in enumerate(conversation.columns):
        tails = [replaced.tails[position] for replaced in conversation.replaced_turns]
        columns.append(_dump_column(column, conversation.threads[position], edited_turns, tails))
    removed_columns = [
        _dump_column(removed.column, removed.thread, edited_turns, removed.tails) | {"position": removed.position}
        for removed in conversation.removed_columns
    ]
    content = {
        "version": VERSION,
        "kind": "chat" if len(columns) == 1 else "comparison",
        "shared": conversation.shared.to_stored(),
        "columns": columns,
        "removed": removed_columns,
    }
    # A text may hold a lone surrogate, which UTF-8 cannot encode. This replaces each with a question mark.
    encoded = json.dumps(content, ensure_ascii=False).encode(errors="replace")
    stored = StoredConversation.model_validate(json.loads(encoded))
    return stored.model_dump_json(exclude_unset=True)  # An option that was left out above stays out.


def _dump_column(column: Column, thread: Thread, edited_turns: Sequence[int], tails: Sequence[Thread]) -> Json:
    content: Json = {"model": column.model, "four_bit": column.four_bit}
    for name, option in COLUMN_OPTIONS.items():
        value = getattr(column, name)
        if should_store(option, value):
            content[name] = value
    content["exchanges"] = _dump_thread(thread)
    # The lengths may differ: a column that was removed has no tails for the edits that came after that.
    content["earlier"] = [
        {"turn": turn, "exchanges": _dump_thread(tail)} for turn, tail in zip(edited_turns, tails, strict=False)
    ]
    return content


def _dump_thread(thread: Thread) -> list[Json]:
    exchanges = []
    previous_visuals: Sequence[Visual] = ()
    for exchange in thread:
        if exchange.previous and not exchange.has_succeeded:
            exchange = exchange.previous  # A retry that is under way must not cost the earlier answer.
        exchanges.append(_dump_exchange(exchange, previous_visuals))
        previous_visuals = exchange.visuals
    return exchanges


def _dump_exchange(exchange: Exchange, previous_visuals: Sequence[Visual]) -> Json:
    question = exchange.question
    closer = exchange.answer.closer
    return {
        **_dump_answer(exchange.answer, previous_visuals),
        "question": question.text,
        "task": question.task,
        **({"page_index": question.page_index} if question.page_index else {}),
        "media": [_dump_file(media) for media in question.media],
        "asked": _dump_request(exchange.request) if exchange.request else None,
        "error": exchange.error,
        "closer": _dump_closer(closer, previous_visuals) if closer else None,
        **({"scan": asdict(exchange.answer.scan)} if exchange.answer.scan else {}),
    }


def _dump_file(media: Media) -> Json:
    return {"name": media.path.name, "sha256": media.digest, "page": media.page, "region": _dump_region(media)}


def _dump_region(media: Media) -> Json | None:
    if not media.region:
        return None
    return {"box": media.region.box, "span": media.region.span}


def _dump_request(request: Request) -> Json:
    return {"model": request.model, "four_bit": request.four_bit, "options": request.options.to_stored()}


def _dump_closer(closer: Closer, previous_visuals: Sequence[Visual]) -> Json:
    return {
        "answers": [_dump_answer(answer, previous_visuals) for answer in closer.answers],
        "kept": closer.kept,
        "input": closer.input,
        "chosen": closer.chosen,
    }


def _dump_answer(answer: Answer, previous_visuals: Sequence[Visual]) -> Json:
    tokens = answer.tokens
    return {
        "made": _dump_started(answer.started, previous_visuals) if answer.started else None,
        "refused": {index: token.refused for index, token in enumerate(tokens) if token.refused},
        "text": answer.text,
        "tokens": [(token.id, token.text, token.seconds, token.probability, token.runners_up) for token in tokens],
        "finish": answer.finish,
    }


def _dump_started(started: Started, previous_visuals: Sequence[Visual]) -> Json:
    """Return the event's JSON. An input that is the same as in the previous answer is not written again."""
    visuals = []
    for index, visual in enumerate(started.visuals):
        is_unchanged = index < len(previous_visuals) and visual == previous_visuals[index]
        visuals.append(None if is_unchanged else _dump_visual(visual))
    return {
        "model": started.model,
        "source": started.source,
        "revision": started.revision,
        "precision": started.precision,
        "device": started.device,
        "budget": started.budget or "released",
        "seed": started.seed,
        "versions": dict(started.versions),
        "family": started.family,
        "weights_bytes": started.weights_bytes,
        "prompt_tokens": started.prompt_tokens,
        "visual_tokens": started.visual_tokens,
        "reused_tokens": started.reused_tokens,
        "reasoning_open": started.reasoning_open,
        "notes": [astuple(note) for note in started.notes],
        "prompt": started.prompt,
        "kept": [base64.b64encode(mask).decode() if mask else None for mask in started.kept],
        "answer_tokens": started.answer_tokens,
        "cost": started.cost,
        "options": started.options.to_stored(),
        "visuals": visuals,
        "settings_file": started.settings_file,
        "mark_format": started.mark_format,
    }


def _dump_visual(visual: Visual) -> Json:
    layout = visual.layout
    return {
        "canvas": layout.canvas,
        "resized": layout.resized,
        "crops": [astuple(crop) for crop in layout.crops],
        "grids": [astuple(grid) for grid in layout.grids],
        "setting": layout.setting,
        "tiling": layout.tiling,
        "frames": layout.frames,
        "frames_per_group": layout.frames_per_group,
        "stills": layout.stills,
        "notes": [astuple(note) for note in layout.notes],
        "basis": layout.basis,
        "token_count": layout.token_count,
        "sent": layout.sent,
        "released_tokens": visual.released_tokens,
        "pruning": visual.pruning,
        "region": _dump_region(visual.media),
    }
