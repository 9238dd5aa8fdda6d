"""Lay out all the media of a conversation for one model and one budget.

A `Geometry` lays out one input. This module adds what depends on the others and on the server: whether a clip goes
in as a video or as stills, and whether all images must share one size setting. It also writes the notes that tell
the user what was done.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from vlmdemo.core.notes import RELEASED_BUDGET_PHRASE, Note
from vlmdemo.core.units import format_size
from vlmdemo.families.clips import ClipPlanner
from vlmdemo.families.geometry import Geometry, pick_evenly
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.media import Clip, Media

_FILMSTRIP_FRAMES = 8  # The thumbnails shown of a clip when the frames that the model got are not known.
_MAX_ANSWER_ROOM_TOKENS = 2048  # The room that is kept for the answer, unless that is over a quarter of all there is.
_BUDGET_HEADROOMS = (1.1, 1.5)  # The factors by which `find_min_budget` raises its guess.


def plan(
    geometry: Geometry,
    media: Sequence[Media],
    budget: int | None,
    pruning: float = 0.0,
    trim: bool = False,
    frames: int | None = None,
) -> list[Visual]:
    """Return each input with its layout. The budget holds for each input on its own, before any pruning.

    `pruning` is the share of a video's tokens to drop. With `trim`, blank margins are cut off pictures first.
    `frames` is how many frames of each clip to send, as far as the budget and the context allow.
    """
    inputs = _trim_all(media) if trim else media
    planner = _Planner(geometry, inputs, budget, pruning, frames)
    visuals = []
    for item, untrimmed in zip(inputs, media, strict=True):
        trim_notes = [_describe_trim(untrimmed, item)] if trim else []
        visuals.append(planner.plan_input(item, trim_notes))
    return visuals


def find_budget_for_frames(geometry: Geometry, media: Sequence[Media], budget: int, frames: int) -> int:
    """Return the budget, or the smallest above it at which each clip has this many frames at a useful size."""
    planner = _Planner(geometry, media, budget, pruning=0.0, frames=frames)
    return max([budget, *(planner.find_useful_budget(item, frames) for item in media if isinstance(item, Clip))])


def count_input_room(total_tokens: int) -> int:
    """Return how much of a context the prompt may fill, so that there is room for an answer."""
    return total_tokens - min(_MAX_ANSWER_ROOM_TOKENS, total_tokens // 4)


def plan_without_tokens(media: Media) -> Visual:
    """Return an input with no crops and no tokens, on which to draw marks.

    It is for when no single layout is known, or when showing it would give away which model answered.
    """
    layout = Layout(canvas=media.size, resized=media.size, crops=(), grids=(), setting=0, basis="unknown")
    if isinstance(media, Clip):
        frames = pick_evenly(media.indices, _FILMSTRIP_FRAMES)
        layout = replace(layout, frames=tuple(frames), timeline=media.timeline)
    return Visual(media, layout, released_tokens=0)


def find_min_budget(geometry: Geometry, media: Media, scale: float) -> int:
    """Return the smallest budget that keeps `scale` of a picture's own resolution along both axes.

    For a region, that is the resolution of the picture that it was cut from.
    If no budget does, return the tokens of the picture's largest layout. Measuring a layout is slow, so for a model of
    no family only a few budgets are tried, and a slightly smaller one may do too.
    """

    def compute_scale(budget: int | None) -> float:
        layout = geometry.lay_out_image(media.size, budget)
        width_scale = layout.resized[0] / layout.canvas[0]
        height_scale = layout.resized[1] / layout.canvas[1]
        # `zoom` exceeds 1 for a region of a PDF, which is rendered at a higher resolution than its page.
        return min(width_scale, height_scale) * media.zoom

    def is_enough(budget: int) -> bool:
        return compute_scale(budget) >= scale

    max_tokens = geometry.lay_out_image(media.size, None).visual_tokens
    if geometry.is_exact:
        first_enough = bisect_left(range(max_tokens), True, lo=1, key=is_enough)
        return geometry.lay_out_image(media.size, first_enough).visual_tokens

    likely_tokens = max_tokens * (scale / compute_scale(None)) ** 2  # Tokens grow with the area.
    for headroom in _BUDGET_HEADROOMS:
        budget = math.ceil(likely_tokens * headroom)
        if budget < max_tokens and is_enough(budget):
            return geometry.lay_out_image(media.size, budget).visual_tokens
    return max_tokens


class _Planner:
    """Lays out the inputs of one conversation, and holds the decisions that apply to all of them."""

    def __init__(
        self, geometry: Geometry, media: Sequence[Media], budget: int | None, pruning: float, frames: int | None
    ) -> None:
        self._geometry = geometry
        self._budget = budget
        self._pruning = pruning
        self._frames = frames
        self._clip_count = sum(isinstance(item, Clip) for item in media)
        self._no_video_reason = _explain_no_video(geometry, media)
        self._effective_geometry, self._server_note = self._apply_server_limits(media)

    def plan_input(self, item: Media, first_notes: Sequence[str]) -> Visual:
        """Return one input with its layout, whose notes say how it differs from what the user might expect."""
        geometry = self._geometry
        layout = self._lay_out(item, self._effective_geometry, self._budget)
        # The one setting for all inputs depends on the budget, so the released layout is worked out without that.
        # A server that takes no setting is only ever forced to the released setting.
        released_geometry = geometry if geometry.takes_one_setting else self._effective_geometry
        released_tokens = self._lay_out(item, released_geometry, None).visual_tokens
        can_prune = layout.is_video and geometry.can_prune and not geometry.server_api
        visual = Visual(item, layout, released_tokens, pruning=self._pruning if can_prune else 0.0)

        notes = [Note("layout", text) for text in (*first_notes, *self._write_notes(visual))]
        return replace(visual, layout=replace(layout, notes=(*layout.notes, *notes)))

    def find_useful_budget(self, clip: Clip, frames: int) -> int:
        return self._make_clip_planner(clip, self._effective_geometry).find_useful_budget(frames)

    def _apply_server_limits(self, media: Sequence[Media]) -> tuple[Geometry, str]:
        """Return the geometry as far as a server can be made to follow the budget, and a note for when it cannot."""
        geometry = self._geometry
        if not media:
            return geometry, ""
        if geometry.takes_one_setting:
            layouts = [self._lay_out(item, geometry, self._budget) for item in media]
            setting = min((layout.setting for layout in layouts if not layout.is_video), default=None)
            runner = "server" if geometry.server_api else "model’s processor"
            note = f"Cut as coarsely as another input: this {runner} takes one setting for all."
        elif not geometry.server_api or geometry.accepts_presized:
            return geometry, ""
        else:
            setting = geometry.lay_out_image(media[0].size, None).setting
            note = f"Cut at {RELEASED_BUDGET_PHRASE}: this server cannot be told a budget."
        return replace(geometry, forced_setting=setting), note

    def _lay_out(self, item: Media, geometry: Geometry, budget: int | None) -> Layout:
        if not isinstance(item, Clip):
            return geometry.lay_out_image(item.size, budget)
        return self._make_clip_planner(item, geometry).lay_out(budget, self._frames)

    def _make_clip_planner(self, clip: Clip, geometry: Geometry) -> ClipPlanner:
        room_tokens = count_input_room(geometry.context) // self._clip_count
        return ClipPlanner(geometry, clip, self._no_video_reason, room_tokens)

    def _is_changed_by_server(self, visual: Visual) -> bool:
        if not self._server_note:
            return False
        wanted = self._lay_out(visual.media, self._geometry, self._budget)
        return visual.layout.visual_tokens != wanted.visual_tokens

    def _write_notes(self, visual: Visual) -> list[str]:
        layout = visual.layout
        tokens = layout.visual_tokens
        is_changed_by_server = self._is_changed_by_server(visual)
        notes = []
        if is_changed_by_server:
            notes.append(self._server_note)
        if layout.canvas != visual.media.size:
            notes.append(f"Too thin for this model: padded with white to {format_size(layout.canvas)}.")
        if layout.is_sent_smaller:
            notes.append(f"Shrunk from {format_size(layout.canvas)} and sent at {format_size(layout.sent_size)}.")
        if layout.basis == "unknown":
            notes.append("This is what the model is sent. How it then cuts that up is unknown.")
        if tokens < visual.released_tokens:
            notes.append(f"Below {RELEASED_BUDGET_PHRASE}: {tokens:,} of {visual.released_tokens:,} visual tokens.")
        if self._budget is not None and tokens > self._budget and not is_changed_by_server:
            is_fixed = layout.basis != "exact" and tokens == visual.released_tokens
            reason = "a budget cannot change this model's layout" if is_fixed else "this is the model's smallest layout"
            notes.append(f"Over the budget of {self._budget:,}: {reason}.")
        if visual.pruning:
            notes.append(f"Pruned to {visual.tokens:,} of its {tokens:,} visual tokens.")
        elif self._pruning and layout.frames:
            notes.append("Not pruned: this model keeps every token of this clip.")
        return notes


def _trim_all(media: Sequence[Media]) -> list[Media]:
    # This is imported late, as NumPy would double the time that the command `vlmdemo inspect` takes.
    from vlmdemo.media.trim import trim_margins

    return [trim_margins(item) for item in media]


def _describe_trim(before: Media, after: Media) -> str:
    if isinstance(before, Clip):
        return "Not trimmed: only pictures are."
    if after == before:
        return "Not trimmed: it has no blank margins to speak of."
    removed_share = min(1 - after.area / before.area, 0.99)  # It must not be rounded up to 100%.
    return f"Trimmed: blank margins were {removed_share:.0%} of it."


def _explain_no_video(geometry: Geometry, media: Sequence[Media]) -> str:
    """Return why this conversation's clips must be sent as stills, or "" if they can be sent as videos."""
    if not geometry.is_exact:
        return "It is not known whether this model takes video"
    if not geometry.has_video:
        return "This model has no video input"
    if not geometry.can_receive_video:
        return "This model's server takes no video"
    if len(media) > 1 and not geometry.can_mix_media:
        return "This model cannot mix a video with other media"
    clip_count = sum(isinstance(item, Clip) for item in media)
    if geometry.server_api and clip_count > 1:
        return "This model's server takes one video at a time"
    return ""
