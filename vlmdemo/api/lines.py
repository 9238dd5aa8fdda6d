"""Results as plain data. Their fields are public, and the same in Python, over HTTP and with `--json`."""

from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.record import make_answer_record, make_region_record
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.families.layout import Visual
from vlmdemo.views.detail import compute_scale, compute_stretch, list_detail_warnings

Line = dict[str, Any]


def make_layout_line(visual: Visual, checkpoint: Checkpoint, budget: int | None) -> Line:
    media, layout = visual.media, visual.layout
    line: Line = {
        "page": media.page,
        "model": checkpoint.id,
        "kind": "video" if layout.frames else "image",
        "width": media.whole.size[0],
        "height": media.whole.size[1],
        **make_region_record(media),
        "resized": list(layout.resized),
        "crops": len(layout.crops),
        "scale": round(compute_scale(visual), 4),
        "stretch": round(compute_stretch(layout), 4),
        "visual_tokens": visual.tokens,
        "released_visual_tokens": visual.released_tokens,
        "budget": budget or "released",
        "notes": list(map(str, visual.notes)),
        "warnings": list(map(str, list_detail_warnings(visual))),
    }
    if layout.frames:
        line |= {"duration": round(layout.timeline.duration, 4), "timestamps": [round(t, 4) for t in layout.times]}
    return line


def make_answer_line(exchange: Exchange) -> Line:
    """Of an answer that has ended."""
    answer, started = exchange.answer, exchange.answer.started
    assert started is not None
    detail = {
        "token_ids": answer.token_ids,
        "probabilities": [round(token.probability, 5) for token in answer.tokens],
        "sent": started.prompt,
    }
    known = dict.fromkeys(detail) if started.is_remote else detail
    return {"prompt": exchange.question.text} | make_answer_record(exchange) | known


def line_so_far(exchange: Exchange, model: str) -> Line:
    """At any moment. `finish` is None until the answer has ended."""
    answer = exchange.answer
    if answer.finish and answer.started and not exchange.error:
        return make_answer_line(exchange)
    line = {"model": model, "text": answer.text, "reasoning": answer.reasoning, "finish": answer.finish}
    return line | (
        {"error": exchange.error} if exchange.error else {"progress": answer.progress and answer.progress.message}
    )
