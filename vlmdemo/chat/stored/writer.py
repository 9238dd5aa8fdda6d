"""Write a conversation as JSON."""

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation, Thread
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.record import made_by
from vlmdemo.chat.stored.reader import VERSION, _Conversation
from vlmdemo.engine.answer import Answer
from vlmdemo.families.layout import Visual
from vlmdemo.media import Media


def to_json(conversation: Conversation) -> str:
    turns = [replaced.turn for replaced in conversation.replaced_turns]
    columns = []
    for position, column in enumerate(conversation.columns):
        tails = [replaced.tails[position] for replaced in conversation.replaced_turns]
        columns.append(_dump_column(column, conversation.threads[position], turns, tails))
    removed = [
        _dump_column(gone.column, gone.thread, turns, gone.tails) | {"position": gone.position}
        for gone in conversation.removed_columns
    ]
    content = {
        "version": VERSION,
        "kind": "chat" if len(columns) == 1 else "comparison",
        "shared": conversation.shared.to_stored(),
        "columns": columns,
        "removed": removed,
    }
    without_surrogates = json.dumps(content, ensure_ascii=False).encode(errors="replace")
    return _Conversation.model_validate(json.loads(without_surrogates)).model_dump_json()


def _dump_column(column: Column, thread: Thread, turns: Sequence[int], tails: Sequence[Thread]) -> dict[str, Any]:
    # A column that was removed has no tails for the edits that came after that.
    earlier = [{"turn": turn, "exchanges": _dump_thread(tail)} for turn, tail in zip(turns, tails, strict=False)]
    return asdict(column) | {"exchanges": _dump_thread(thread), "earlier": earlier}


def _dump_thread(thread: Thread) -> list[dict[str, Any]]:
    # A retry that is under way must not cost the earlier answer.
    kept = [each.previous if each.previous and not each.has_succeeded else each for each in thread]
    return [_dump(each, kept[at - 1].visuals if at else ()) for at, each in enumerate(kept)]


def _dump(exchange: Exchange, before: Sequence[Visual]) -> dict[str, Any]:
    question, request, answer, closer = exchange.question, exchange.request, exchange.answer, exchange.answer.closer
    files = [
        {"name": item.path.name, "sha256": item.digest, "page": item.page, "region": _dump_region(item)}
        for item in question.media
    ]
    return _dump_answer(answer, before) | {
        "question": question.text,
        "task": question.task,
        "media": files,
        "asked": request
        and {"model": request.model, "four_bit": request.four_bit, "options": request.options.to_stored()},
        "error": exchange.error,
        "closer": closer and vars(closer) | {"answers": [_dump_answer(each, before) for each in closer.answers]},
    }


def _dump_answer(answer: Answer, before: Sequence[Visual]) -> dict[str, Any]:
    made = None
    if started := answer.started:
        made = vars(started) | made_by(started) | {"options": started.options.to_stored()}
        made["notes"] = list(map(astuple, started.notes))
        made["kept"] = [mask and base64.b64encode(mask).decode() for mask in started.kept]
        made["visuals"] = [
            None if each in before[at : at + 1] else _dump_visual(each) for at, each in enumerate(started.visuals)
        ]
    tokens = [(each.id, each.text, each.seconds, each.probability, each.runners_up) for each in answer.tokens]
    refused = {number: token.refused for number, token in enumerate(answer.tokens) if token.refused}
    return {"made": made, "text": answer.text, "tokens": tokens, "refused": refused, "finish": answer.finish}


def _dump_visual(visual: Visual) -> dict[str, Any]:
    layout = visual.layout
    parts = {name: list(map(astuple, getattr(layout, name))) for name in ("crops", "grids", "notes")}
    own = {"released_tokens": visual.released_tokens, "pruning": visual.pruning, "region": _dump_region(visual.media)}
    return vars(layout) | parts | own | {"timeline": None}


def _dump_region(media: Media) -> dict[str, Any] | None:
    return asdict(media.region) if media.region else None
