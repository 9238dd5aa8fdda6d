"""Choose the frames of a clip, and lay them out as a video or as stills.

Unless a number of frames is asked for, a model gets its own rate of frames, as far as the budget goes. A number that is
asked for comes before detail: the frames shrink where the model allows it, and are cut only once they are its smallest.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vlmdemo.core.notes import Note
from vlmdemo.core.units import plural
from vlmdemo.families.geometry import MIN_TOKENS_PER_FRAME, Geometry, pick_evenly, sample_at_rate
from vlmdemo.families.layout import Layout
from vlmdemo.media import Clip, Timeline

_STILLS_PER_SECOND = 1
# These two are for a model of no family, whose limits we do not know.
_MAX_STILLS_WITHOUT_FAMILY = 16
_STILL_BUDGET_WITHOUT_FAMILY = 900  # About 1280 × 720 pixels.
# The tokens of a group of frames, where the model can shrink it that far.
_MIN_GROUP_TOKENS = 4
_MIN_USEFUL_GROUP_TOKENS = 16  # About 170 × 96 pixels.


class _FrameLimit(NamedTuple):
    frame_count: int
    reason: str  # Why there can be no more.


@dataclass(frozen=True)
class ClipPlanner:
    """Lays out one clip for one model."""

    geometry: Geometry
    clip: Clip
    no_video_reason: str  # Why the clip must be sent as stills, or "" if it need not be.
    room_tokens: int  # The clip's share of the context, which limits a number of frames that is asked for.

    def lay_out(self, budget: int | None, frames: int | None) -> Layout:
        """Return the clip's layout, with `frames` frames if that many are possible, and else with a note on why not."""
        layout = self._lay_out_asked(budget, frames) if frames else self._lay_out_at_own_rate(budget)
        indices = tuple(self.clip.indices.start + index for index in layout.frames)
        return replace(layout, frames=indices, timeline=self.clip.timeline)

    def find_useful_budget(self, frames: int) -> int:
        """Return the smallest budget at which the frames, or as many as are possible, are large enough to be of use."""
        smallest = self._lay_out_smallest(self._limit_frames(frames).frame_count)
        return smallest.group_count * max(smallest.group_tokens, _MIN_USEFUL_GROUP_TOKENS)

    @property
    def _span(self) -> Timeline:
        """A span of a clip is sampled as if it were a clip of its own, but its frames keep their times in the whole."""
        return Timeline(self.clip.timeline.fps, len(self.clip.indices))

    def _lay_out_at_own_rate(self, budget: int | None) -> Layout:
        geometry = self.geometry
        size = self.clip.size
        video = None if self.no_video_reason else geometry.lay_out_video(size, self._span, budget)
        if video:
            return video
        frames = sample_at_rate(self._span, _STILLS_PER_SECOND)
        smallest_tokens = geometry.lay_out_still(size, MIN_TOKENS_PER_FRAME).visual_tokens or MIN_TOKENS_PER_FRAME
        still_limit = len(frames) if geometry.is_exact else min(len(frames), _MAX_STILLS_WITHOUT_FAMILY)
        if not (budget or geometry.is_exact):
            budget = still_limit * max(_STILL_BUDGET_WITHOUT_FAMILY, smallest_tokens)
        # No release has a setting for this. Half the context leaves room for labels, questions and answers.
        total_budget = min(budget or geometry.context, geometry.context // 2)
        max_stills = max(1, total_budget // smallest_tokens)
        frames = pick_evenly(frames, min(max_stills, still_limit))
        return self._lay_out_stills(frames, total_budget, "The clip is too short for this model's video input")

    def _lay_out_asked(self, budget: int | None, asked_count: int) -> Layout:
        count, reason = self._limit_frames(asked_count)
        smallest = self._lay_out_smallest(count)
        group_tokens = smallest.group_tokens or _MIN_GROUP_TOKENS
        needed_budget = smallest.group_count * group_tokens
        if budget is None:
            budget = self._choose_default_budget(smallest)
        affordable_count = max(1, budget // group_tokens) * smallest.frames_per_group
        if affordable_count < count:
            allowed = "them all" if count == asked_count else f"{count:,}, and {reason}"
            reason = f"the budget is {budget:,}. A budget of {needed_budget:,} would allow {allowed}"
            count = affordable_count

        framing_tokens = self.geometry.estimate_framing_tokens(self._lay_out_smallest(count))
        layout = self._lay_out_evenly(count, max(1, min(budget, self.room_tokens - framing_tokens)))
        if count == asked_count:
            return layout
        note = Note("settings", f"The model gets {count:,} of the {asked_count:,} frames asked for, since {reason}.")
        return replace(layout, notes=(*layout.notes, note))

    def _choose_default_budget(self, smallest: Layout) -> int:
        """Return the tokens that the frames of this layout share when no budget is set."""
        if self.geometry.is_exact:  # The released setting is a limit already.
            return max(self.room_tokens, 1)
        usual_budget = min(smallest.group_count, _MAX_STILLS_WITHOUT_FAMILY) * _STILL_BUDGET_WITHOUT_FAMILY
        return max(usual_budget, smallest.group_count * max(smallest.group_tokens, MIN_TOKENS_PER_FRAME))

    def _limit_frames(self, asked_count: int) -> _FrameLimit:
        """Return how many of the frames are possible at any budget."""
        limits = [_FrameLimit(asked_count, ""), _FrameLimit(self._span.count, "the clip has no more")]
        if not self.no_video_reason:
            limits.append(_FrameLimit(self.geometry.video_frame_counts[-1], "its video input takes no more"))
        smallest = self._lay_out_smallest(min(limit.frame_count for limit in limits))
        framing_tokens = self.geometry.estimate_framing_tokens(smallest) / smallest.group_count
        fitting_groups = int(self.room_tokens / ((smallest.group_tokens or _MIN_GROUP_TOKENS) + framing_tokens))
        limits.append(_FrameLimit(max(1, fitting_groups) * smallest.frames_per_group, "its context holds no more"))
        return min(limits, key=lambda limit: limit.frame_count)

    def _lay_out_smallest(self, count: int) -> Layout:
        group_count = self._lay_out_evenly(count, budget=count * _MIN_GROUP_TOKENS).group_count
        return self._lay_out_evenly(count, budget=group_count * _MIN_GROUP_TOKENS)

    def _lay_out_evenly(self, count: int, budget: int) -> Layout:
        """Return the layout of exactly this many frames, each as large as the budget allows."""
        if not self.no_video_reason and count in self.geometry.video_frame_counts:
            return self.geometry.lay_out_frames(self.clip.size, self._span, count, budget)
        frames = pick_evenly(range(self._span.count), count)
        return self._lay_out_stills(frames, budget, "This model's video input needs more frames")

    def _lay_out_stills(self, frames: list[int], budget: int, reason: str) -> Layout:
        """Return the frames as images that share the budget. `reason` says why, if the clip could be a video."""
        layout = self.geometry.lay_out_still(self.clip.size, max(1, budget // len(frames)))
        note = Note("stills", f"{self.no_video_reason or reason}, so it gets {plural(len(frames), 'timed still')}.")
        return replace(layout, frames=tuple(frames), stills=True, notes=(note, *layout.notes))
