"""Lay out all the media of a conversation for one model and one budget."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from vlmdemo.core.notes import RELEASED_SETTING, Note
from vlmdemo.core.units import plural, show_size
from vlmdemo.families.geometry import FRAME_TOKENS_FLOOR, Geometry, pick_evenly, sample_at_rate
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.media import Clip, Media, Size, Timeline

_UNCUT_FRAMES = 8  # in the filmstrip
_UNKNOWN_STILLS, _UNKNOWN_STILL_BUDGET = 16, 900  # for a model whose limits are unknown: about 1280 × 720 each


def plan(
    geometry: Geometry, media: Sequence[Media], budget: int | None, pruning: float = 0.0, trim: bool = False
) -> list[Visual]:
    """The budget holds for each image or video on its own, before any pruning."""
    given = media
    if trim:
        from vlmdemo.media.trim import trim_margins  # only now, as NumPy would double the time that `inspect` takes

        media = list(map(trim_margins, given))
    no_video, prunes = _why_no_video(geometry, media), geometry.can_prune and not geometry.server_api
    (forced, why_forced), visuals = _for_server(geometry, media, budget, no_video), []
    for item, untrimmed in zip(media, given, strict=True):
        layout = _layout(forced, item, budget, no_video)
        released = _layout(geometry if geometry.server_api == "vllm" else forced, item, None, no_video).visual_tokens
        notes = [_trim_note(untrimmed, item)] if trim else []
        recut = why_forced and layout.visual_tokens != _layout(geometry, item, budget, no_video).visual_tokens
        if recut:
            notes.append(why_forced)
        if layout.canvas != item.size:
            notes.append(f"Too thin for this model: padded with white to {show_size(layout.canvas)}.")
        if not geometry.has_layout:
            notes.append("This is what the model is sent. How it then cuts that up is unknown.")
        if layout.visual_tokens < released:
            notes.append(f"Below {RELEASED_SETTING}: {layout.visual_tokens:,} of {released:,} visual tokens.")
        if budget is not None and layout.visual_tokens > budget and not recut:
            notes.append(f"Over the budget of {budget:,}: this is the model's smallest layout.")
        visual = Visual(item, layout, released, pruning if layout.is_video and prunes else 0.0)
        if visual.pruning:
            notes.append(f"Pruned to {visual.tokens:,} of its {layout.visual_tokens:,} visual tokens.")
        elif pruning and layout.frames:
            notes.append("Not pruned: this model keeps every token of this clip.")
        noted = replace(layout, notes=(*layout.notes, *(Note("layout", text) for text in notes)))
        visuals.append(replace(visual, layout=noted))
    return visuals


def plan_without_tokens(media: Media) -> Visual:
    """With no crops and no tokens, for drawing marks where the model's layout is unknown or secret."""
    layout = Layout(media.size, media.size, (), (), 0)
    if isinstance(media, Clip):
        layout = replace(layout, frames=tuple(pick_evenly(media.indices, _UNCUT_FRAMES)), timeline=media.timeline)
    return Visual(media, layout, 0)


def find_min_budget(geometry: Geometry, media: Media, scale: float) -> int:
    """The smallest that keeps `scale` of a picture's own pixels each way, or else that of its largest layout."""

    def keeps(budget: int) -> bool:
        layout = geometry.lay_out_image(media.size, budget)
        return min(new / old for new, old in zip(layout.resized, layout.canvas, strict=True)) * media.zoom >= scale

    most = geometry.lay_out_image(media.size, None).visual_tokens
    return geometry.lay_out_image(media.size, bisect_left(range(most), True, lo=1, key=keeps)).visual_tokens


def _trim_note(before: Media, after: Media) -> str:
    if isinstance(before, Clip):
        return "Not trimmed: only pictures are."
    if after == before:
        return "Not trimmed: it has no blank margins to speak of."
    return f"Trimmed: blank margins were {min(1 - after.area / before.area, 0.99):.0%} of it."


def _for_server(geometry: Geometry, media: Sequence[Media], budget: int | None, no_video: str) -> tuple[Geometry, str]:
    """As far as a server can be made to follow the budget, with the reason if that falls short."""
    if not geometry.server_api or geometry.accepts_presized or not media:
        return geometry, ""
    if geometry.server_api == "vllm":
        layouts = [_layout(geometry, item, budget, no_video) for item in media]
        setting = min((each.setting for each in layouts if not each.is_video), default=None)
        why = "Cut as coarsely as another input: this server takes one setting for all."
    else:
        setting = geometry.lay_out_image(media[0].size, None).setting
        why = f"Cut at {RELEASED_SETTING}: this server cannot be told a budget."
    return replace(geometry, forced_setting=setting), why


def _why_no_video(geometry: Geometry, media: Sequence[Media]) -> str:
    if not geometry.has_layout:
        return "It is not known whether this model takes video"
    if not geometry.has_video:
        return "This model has no video input"
    if not geometry.can_receive_video:
        return "This model's server takes no video"
    if len(media) > 1 and not geometry.can_mix_media:
        return "This model cannot mix a video with other media"
    if geometry.server_api and sum(isinstance(item, Clip) for item in media) > 1:
        return "This model's server takes one video at a time"
    return ""


def _layout(geometry: Geometry, item: Media, budget: int | None, no_video: str) -> Layout:
    if not isinstance(item, Clip):
        return geometry.lay_out_image(item.size, budget)
    # A span is sampled as if it were a clip, and its frames keep their times in the whole.
    span = Timeline(item.timeline.fps, len(item.indices))
    layout = None if no_video else geometry.lay_out_video(item.size, span, budget)
    reason = no_video or "The clip is too short for this model's video input"
    layout = layout or _stills(geometry, item.size, span, budget, reason)
    return replace(layout, frames=tuple(item.indices.start + at for at in layout.frames), timeline=item.timeline)


def _stills(geometry: Geometry, size: Size, timeline: Timeline, budget: int | None, reason: str) -> Layout:
    # No release has a setting for this. Half the context leaves room for labels, questions and answers.
    room = min(budget or geometry.context, geometry.context // 2)
    frames = sample_at_rate(timeline, 1)
    if geometry.has_layout:
        most = max(1, room // geometry.lay_out_still(size, FRAME_TOKENS_FLOOR).visual_tokens)
    else:
        room = budget or _UNKNOWN_STILL_BUDGET * min(len(frames), _UNKNOWN_STILLS)
        most = min(max(1, room // FRAME_TOKENS_FLOOR), _UNKNOWN_STILLS)
    frames = pick_evenly(frames, most)
    layout = geometry.lay_out_still(size, room // len(frames))
    note = f"{reason}, so it gets {plural(len(frames), 'timed still')}."
    return replace(layout, frames=tuple(frames), stills=True, notes=(Note("stills", note),))
