"""A layout and an answer's figures in words."""

from textwrap import shorten

from vlmdemo.core.units import plural, show_money, show_size
from vlmdemo.engine.answer import Answer
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.media import Region

_ENDINGS = {
    "stop": "finished",
    "length": "cut off at the answer length",
    "context": "cut off: the context is full",
    "time": "cut off: its time on the GPU ran out",
    "repeat": "ended: it was repeating itself",
    "stopped": "stopped by you",
    "error": "failed",
}


def describe_layout(visual: Visual) -> dict[str, str]:
    layout, timeline = visual.layout, visual.layout.timeline
    media, facts = visual.media, {"Original": show_size(visual.media.whole.size)}
    if media.region and media.region.box:
        left, top, right, bottom = media.box
        facts["Region"] = f"{show_size((right - left, bottom - top))} at {left}, {top}"
    facts["Resized"] = show_size(layout.resized)
    if not layout.grids:
        facts["Sent"] = facts.pop("Resized") + (f", {plural(len(layout.frames), 'still')}" if layout.frames else "")
        return facts | {"Cut into": "unknown"}
    if not layout.frames:
        return facts | {"Cut into": _cut(layout)}
    group = "frame" if layout.frames_per_group == 1 else f"{layout.frames_per_group} frames"
    span = f" from {Region(span=media.region.span)}" if media.region and media.region.span else ""
    return facts | {
        "Sampled": f"{plural(len(layout.frames), 'frame')}{span} of a {timeline.duration:.1f} s clip",
        "Cost": f"{plural(layout.group_tokens, 'token')} per {group}",
    }


def _cut(layout: Layout) -> str:
    if len(layout.crops) == 1:
        return f"one grid of {layout.grids[0].columns} × {layout.grids[0].rows} tokens"
    rows, columns = layout.tiling
    crop = layout.crops[0].pixels[0]
    overlapping = " overlapping" if columns * crop > layout.resized[0] or rows * crop > layout.resized[1] else ""
    crops = "1 crop" if rows * columns == 1 else f"{columns} × {rows}{overlapping} crops"
    return f"{crops} of {crop} px and a global view"


def show_precision(precision: str) -> str:
    bits, dash, method = precision.partition("bit-")
    return f"{bits}-bit {method.upper() if method in ('nf4', 'fp4', 'fp8') else method}" if dash else precision


def list_answer_facts(answer: Answer) -> list[str]:
    facts = []
    if started := answer.started:
        facts += [short_name(started.model), "on a server" if started.is_remote else show_precision(started.precision)]
        visual = "" if started.visuals and not started.visual_tokens else f"{started.visual_tokens:,} visual of "
        facts.append(
            visual + plural(started.prompt_tokens, "prompt token") if started.prompt_tokens else "no token count"
        )
        if started.reused_tokens:
            facts[-1] += f", {started.reused_tokens:,} reused"
        if answer.closer:
            facts.append(f"{answer.closer.visual_tokens:,} visual in all {len(answer.closer.answers)} looks")
        if started.cost is not None:
            facts.append(f"{show_money(started.cost)}, or {show_money(1000 * started.cost)} a thousand")
        if started.seed is not None:
            facts.append(f"seed {started.seed}")
    if answer.first_token_s is not None:
        facts.append(f"first token {answer.first_token_s:.{2 if answer.first_token_s < 1 else 1}f} s")
    if answer.tokens_per_s is not None:
        facts.append(f"{answer.tokens_per_s:.1f} tokens/s")
    return facts + ([_ENDINGS[answer.finish]] if answer.finish else [])


def describe_closer_looks(answer: Answer) -> list[str]:
    """One for each look."""
    if (closer := answer.closer) is None:
        return []
    places = ["First look", *(f"At {media.region} of {closer.input_name}" for media in closer.regions)]
    return [
        f"{place} ({plural(each.started.visual_tokens, 'visual token')}{', kept' if at == closer.kept else ''}): "
        + shorten(each.text, 200, placeholder=" …")
        for at, (place, each) in enumerate(zip(places, closer.answers, strict=True))
        if each.started
    ]
