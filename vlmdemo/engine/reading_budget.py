"""What the budget Auto comes to when the usual one for the device is too small, as far as there is room for more.

A model that has to read gets its default, since it invents the words that it cannot make out. A number of frames that
is asked for gets the budget that it needs.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from vlmdemo.core.notes import Note
from vlmdemo.core.options import Budget, Options
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.families.grounding import has_clip
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import count_input_room, find_budget_for_frames
from vlmdemo.families.request import READING_TASKS, Request, Turn
from vlmdemo.media import Media

_BYTES_PER_TEXT_TOKEN = 3


class ChosenBudget(NamedTuple):
    budget: Budget
    notes: tuple[Note, ...] = ()


def choose_task_budget(options: Options, tasks: Iterable[str | None]) -> Budget:
    """Return the options' budget, with "released" in place of "auto" if there are fields or a task that reads.

    `tasks` are those of all the turns that are sent, so that a follow-up sees a page as the task did.
    """
    must_read = bool(options.fields) or any(task in READING_TASKS for task in tasks)
    return "released" if options.budget == "auto" and must_read else options.budget


def may_change_auto(request: Request) -> bool:
    """Tell whether the request's budget is Auto, and may have to be other than the device's usual one."""
    return _must_read(request) or _wants_frames(request)


def fit_auto_budget(
    checkpoint: Checkpoint, request: Request, device_kind: str, memory_tokens: int | None
) -> ChosenBudget:
    """Return the budget that a request is answered with, and a note if the user would not expect it.

    `memory_tokens` is the length of the longest conversation that the memory holds, if that is known.
    """
    if _must_read(request):
        return _fit_reading_budget(_Room(checkpoint, request, memory_tokens))
    if _wants_frames(request):
        return _fit_frames_budget(_Room(checkpoint, request, memory_tokens), device_kind)
    return ChosenBudget(request.options.budget)


def plan_for_task(
    checkpoint: Checkpoint, media: Media, options: Options, task: str | None, device_kind: str
) -> tuple[Visual, int | None]:
    """Return an input's layout for a task, and the budget that it has. This needs no engine, so memory is no limit."""
    request = Request(checkpoint.id, (Turn.from_user("", [media], task),), options)
    budget = fit_auto_budget(checkpoint, request, device_kind, memory_tokens=None).budget
    options = replace(options, budget=budget, frames=get_frames_to_send(request))
    (visual,) = checkpoint.plan([media], options, device_kind)
    return visual, checkpoint.resolve_budget(options.budget, device_kind)


def get_frames_to_send(request: Request) -> int | None:
    """Return the option `frames`, unless the request is a search, for which it counts the frames to check."""
    return None if request.turns[-1].is_search else request.options.frames


def _must_read(request: Request) -> bool:
    return choose_task_budget(request.options, (turn.task for turn in request.turns)) != request.options.budget


def _wants_frames(request: Request) -> bool:
    return request.options.budget == "auto" and has_clip(request.media) and get_frames_to_send(request) is not None


class _Room:
    """The room that the context and the memory leave for a request's inputs."""

    def __init__(self, checkpoint: Checkpoint, request: Request, memory_tokens: int | None) -> None:
        self.checkpoint = checkpoint
        self.request = request
        context = checkpoint.geometry.context
        total_tokens = min(context, memory_tokens or context)
        self.limit = "the model's context" if total_tokens == context else "this machine's memory"
        texts = [request.options.system, *(turn.text for turn in request.turns)]
        text_tokens = sum(len(text.encode(errors="replace")) for text in texts) // _BYTES_PER_TEXT_TOKEN
        self._max_input_tokens = count_input_room(total_tokens) - text_tokens

    def plan(self, budget: Budget) -> list[Visual]:
        return self.checkpoint.plan(self.request.media, replace(self.request.options, budget=budget), device_kind="")

    def fits(self, budget: Budget) -> bool:
        geometry = self.checkpoint.geometry
        tokens = sum(visual.tokens + geometry.estimate_framing_tokens(visual.layout) for visual in self.plan(budget))
        return tokens <= self._max_input_tokens

    def find_largest_budget(self, lowest: int, too_large: int) -> int:
        """Return the largest budget below `too_large` that fits, or `lowest` if none above that does."""
        return lowest + bisect_left(range(lowest + 1, too_large), True, key=lambda budget: not self.fits(budget))


def _fit_reading_budget(room: _Room) -> ChosenBudget:
    """Return the model's default budget if the request fits with it, or else the largest that does, with a note."""
    largest_tokens = max((visual.layout.visual_tokens for visual in room.plan("released")), default=0)
    if not largest_tokens or room.fits("released"):
        return ChosenBudget("released")
    budget = room.find_largest_budget(1, largest_tokens)
    text = f"The budget is {budget:,}, since full detail does not fit {room.limit}."
    return ChosenBudget(budget, (Note("settings", f"{text} Small text may be lost."),))


def _fit_frames_budget(room: _Room, device_kind: str) -> ChosenBudget:
    """Return Auto if the frames fit its usual budget, or else what they need as far as there is room, with a note."""
    request = room.request
    usual_budget = room.checkpoint.resolve_budget("auto", device_kind)
    if usual_budget is None or request.options.frames is None:
        return ChosenBudget("auto")
    budget = find_budget_for_frames(room.checkpoint.geometry, request.media, usual_budget, request.options.frames)
    if budget == usual_budget:
        return ChosenBudget("auto")
    if room.fits(budget):
        text = f"Auto raised the budget from {usual_budget:,} to {budget:,}, to fit the frames."
    else:
        budget = room.find_largest_budget(usual_budget, budget)
        text = f"The budget is {budget:,} for the frames, since more does not fit {room.limit}."
    return ChosenBudget(budget, (Note("settings", text),))
