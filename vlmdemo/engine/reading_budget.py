"""What the budget Auto comes to when a model has to read: the model's default, as far as there is room for it.

At the smaller budget that suits a slow device, a model that cannot make out the words invents them.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from vlmdemo.core.notes import Note
from vlmdemo.core.options import Budget, Options
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import READING_TASKS, Request, Turn
from vlmdemo.media import Media

_MAX_ANSWER_ROOM_TOKENS = 2048  # The room that is kept for the answer, unless that is over a quarter of all there is.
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


def plan_for_task(
    checkpoint: Checkpoint, media: Media, options: Options, task: str | None, device_kind: str
) -> tuple[Visual, int | None]:
    """Return an input's layout for a task, and the budget that it has. This needs no engine, so memory is no limit."""
    if choose_task_budget(options, [task]) != options.budget:
        request = Request(checkpoint.id, (Turn.from_user("", [media]),), options)
        options = replace(options, budget=fit_reading_budget(checkpoint, request, memory_tokens=None).budget)
    (visual,) = checkpoint.plan([media], options, device_kind)
    return visual, checkpoint.resolve_budget(options.budget, device_kind)


def fit_reading_budget(checkpoint: Checkpoint, request: Request, memory_tokens: int | None) -> ChosenBudget:
    """Return the model's default budget if the request fits with it, or else the largest that does, with a note.

    `memory_tokens` is the length of the longest conversation that the memory holds, if that is known.
    """
    geometry = checkpoint.geometry
    room_tokens = min(geometry.context, memory_tokens or geometry.context)
    answer_tokens = min(_MAX_ANSWER_ROOM_TOKENS, room_tokens // 4)
    texts = [request.options.system, *(turn.text for turn in request.turns)]
    text_tokens = sum(len(text.encode(errors="replace")) for text in texts) // _BYTES_PER_TEXT_TOKEN
    max_input_tokens = room_tokens - answer_tokens - text_tokens

    def plan(budget: Budget) -> list[Visual]:
        return checkpoint.plan(request.media, replace(request.options, budget=budget), device_kind="")

    def count_input_tokens(budget: Budget) -> int:
        return sum(visual.tokens + geometry.estimate_framing_tokens(visual.layout) for visual in plan(budget))

    largest_tokens = max((visual.layout.visual_tokens for visual in plan("released")), default=0)
    if not largest_tokens or count_input_tokens("released") <= max_input_tokens:
        return ChosenBudget("released")
    budget = max(bisect_right(range(1, largest_tokens), max_input_tokens, key=count_input_tokens), 1)
    limit = "the model's context" if room_tokens == geometry.context else "this machine's memory"
    text = f"Auto chose a budget of {budget:,}, since the model's default does not fit {limit}. Small text may be lost."
    return ChosenBudget(budget, (Note("settings", text),))
