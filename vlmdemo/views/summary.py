"""Describe a layout, and an answer's figures, in plain text for the page and the terminal.

In a *closer look*, the model is asked about a whole picture and then about regions of it. Each request is a *look*.
An answer's `closer` holds all its looks, and its `started` is the event that gives its model and token counts.
"""

from itertools import pairwise
from textwrap import shorten

from vlmdemo.core.units import format_money, format_size, plural
from vlmdemo.engine.answer import Answer, Closer, Started
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.media import Region

_FINISH_DESCRIPTIONS = {
    "stop": "finished",
    "length": "cut off at the answer length",
    "context": "cut off: the context is full",
    "time": "cut off: its time on the GPU ran out",
    "repeat": "ended: it was repeating itself",
    "stopped": "stopped by you",
    "error": "failed",
}
_UPPER_CASE_METHODS = ("nf4", "fp4", "fp8")
_MAX_EXCERPT_CHARS = 200


def describe_layout(visual: Visual) -> dict[str, str]:
    """Return the facts of how an input is resized and cut, by their headings, in the order in which to show them."""
    media = visual.media
    layout = visual.layout
    facts = {"Original": format_size(media.whole.size)}
    if media.region and media.region.box:
        left, top, right, bottom = media.box
        facts["Region"] = f"{format_size((right - left, bottom - top))} at {left}, {top}"

    if layout.basis in ("estimated", "unknown"):  # All that can be told is what the model is sent.
        facts["Sent"] = format_size(layout.sent_size)
        if layout.frames:
            facts["Sent"] += f", {plural(len(layout.frames), 'still')}"
        facts["Cut into"] = "unknown"
        if layout.basis == "estimated":
            facts["Cost"] = f"an estimated {plural(visual.tokens, 'token')}"
        return facts

    facts["Resized"] = format_size(layout.resized)
    if layout.frames:
        facts["Sampled"] = _describe_sampling(visual)
        frame_group = "frame" if layout.frames_per_group == 1 else f"{layout.frames_per_group} frames"
        if layout.group_tokens:
            facts["Cost"] = f"{plural(layout.group_tokens, 'token')} per {frame_group}"
    else:
        facts["Cut into"] = _describe_crops(layout)
    if layout.basis == "measured":
        facts["Layout"] = "measured from the model’s own processor"
    return facts


def _describe_sampling(visual: Visual) -> str:
    frames = plural(len(visual.layout.frames), "frame")
    region = visual.media.region
    if region and region.span:
        span_only = Region(span=region.span)  # It prints as "2 to 4.5 s".
        frames += f" from {span_only}"
    return f"{frames} of a {visual.layout.timeline.duration:.1f} s clip"


def _describe_crops(layout: Layout) -> str:
    if len(layout.crops) == 1 and layout.grids:
        grid = layout.grids[0]
        return f"one grid of {grid.columns} × {grid.rows} tokens"
    tiles = [crop for crop in layout.crops if not crop.overview] or layout.crops
    rows, columns = layout.tiling
    has_overlap = any(first.box[0] < second.box[0] < first.box[2] - 1 for first, second in pairwise(tiles))
    has_overlap |= len(tiles) > columns and tiles[columns].box[1] < tiles[0].box[3] - 1
    if rows * columns == 1:
        description = "1 crop"
    elif has_overlap:
        description = f"{columns} × {rows} overlapping crops"
    else:
        description = f"{columns} × {rows} crops"

    crop_sizes = {crop.pixels for crop in tiles}
    if len(crop_sizes) == 1:
        width, height = crop_sizes.pop()
        description += f" of {width if width == height else format_size((width, height))} px"
    has_overview = any(crop.overview for crop in layout.crops)
    return f"{description} and a global view" if has_overview else description


def format_precision(precision: str) -> str:
    """Return a precision's name for a reader, such as `4-bit NF4` for `4bit-nf4`. A plain dtype is left as it is."""
    if "bit-" not in precision:
        return precision
    bits, method = precision.split("bit-", maxsplit=1)
    if method in _UPPER_CASE_METHODS:
        method = method.upper()
    return f"{bits}-bit {method}"


def list_answer_facts(answer: Answer) -> list[str]:
    """Return short phrases on an answer's model, tokens, cost, speed and ending, as far as they are known yet."""
    facts = []
    if answer.started:
        facts += _list_request_facts(answer.started, answer.closer)
    if answer.first_token_s is not None:
        decimals = 2 if answer.first_token_s < 1 else 1
        label = "searched in" if answer.scan else "first token"  # A search writes its words once it has ended.
        facts.append(f"{label} {answer.first_token_s:.{decimals}f} s")
    if answer.tokens_per_s is not None:
        facts.append(f"{answer.tokens_per_s:.1f} tokens/s")
    if answer.finish:
        facts.append(_FINISH_DESCRIPTIONS[answer.finish])
    return facts


def _list_request_facts(started: Started, closer: Closer | None) -> list[str]:
    facts = [
        short_name(started.model),
        "on a server" if started.is_remote else format_precision(started.precision),
        _describe_prompt_tokens(started),
    ]
    if closer:
        facts.append(f"{closer.visual_tokens:,} visual in all {len(closer.answers)} looks")
    if started.cost is not None:
        thousand_answers_cost = 1000 * started.cost
        facts.append(f"{format_money(started.cost)}, or {format_money(thousand_answers_cost)} a thousand")
    if started.seed is not None:
        facts.append(f"seed {started.seed}")
    return facts


def _describe_prompt_tokens(started: Started) -> str:
    visual_count_is_unknown = bool(started.visuals) and not started.visual_tokens
    if started.is_estimated:
        counted = plural(started.prompt_tokens, "prompt token") if started.prompt_tokens else "no token count"
        description = f"{counted} ({started.visual_tokens:,} visual by estimate)"
    elif not started.prompt_tokens:
        description = "no token count"
    elif visual_count_is_unknown:
        description = plural(started.prompt_tokens, "prompt token")
    else:
        description = f"{started.visual_tokens:,} visual of {plural(started.prompt_tokens, 'prompt token')}"
    if started.reused_tokens:
        description += f", {started.reused_tokens:,} reused"
    return description


def describe_closer_looks(answer: Answer) -> list[str]:
    """Return a line for each look: its region, its cost, and how its answer begins. Any other answer has no lines."""
    closer = answer.closer
    if closer is None:
        return []
    places = ["First look"]
    places += [f"At {media.region} of {closer.input_name}" for media in closer.regions]
    lines = []
    for index, (place, look) in enumerate(zip(places, closer.answers, strict=True)):
        if not look.started:
            continue
        details = plural(look.started.visual_tokens, "visual token")
        is_final_answer = index == closer.kept
        if is_final_answer:
            details += ", kept"
        excerpt = shorten(look.text, _MAX_EXCERPT_CHARS, placeholder=" …")
        lines.append(f"{place} ({details}): {excerpt}")
    return lines
