"""What a model is asked: frozen, picklable data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from vlmdemo.core.options import Options
from vlmdemo.media import Media

TASKS = {
    "describe": "Describe",
    "read": "Read text",
    "point": "Point",
    "detect": "Detect",
    "outline": "Outline",
    "count": "Count",
    "track": "Track",
}
TASKS_WITH_OBJECT = ("point", "detect", "outline", "count", "track")
_SLOT = "{prompt}"


@dataclass(frozen=True)
class Turn:
    role: Literal["user", "assistant"]
    text: str = ""
    media: tuple[Media, ...] = ()
    task: str | None = None  # with one, the text names its object, and each family is asked in its own words


def apply_template(turns: Sequence[Turn], wording: str) -> tuple[Turn, ...]:
    """A wording that holds `{prompt}` goes around each question. Any other takes the place of the first."""

    def own(at: int, turn: Turn) -> Turn:
        if not wording or turn.role != "user" or (at and _SLOT not in wording):
            return turn
        keeps_task = _SLOT in wording and turn.task not in TASKS_WITH_OBJECT
        return replace(turn, text=wording.replace(_SLOT, turn.text).strip(), task=turn.task if keeps_task else None)

    return tuple(own(at, turn) for at, turn in enumerate(turns))


@dataclass(frozen=True)
class Request:
    """The whole conversation so far, ending with the user's turn."""

    model: str
    turns: tuple[Turn, ...]
    options: Options = Options()
    four_bit: bool = False
    visitor: str = ""  # whose caches it may use
    evict_after: bool = False  # a batch's cell, whose cache entries are dropped when the next cell starts
    answer_prefix: tuple[int, ...] = ()  # the tokens of a cut answer, to go on from
    client: str = ""  # who takes turns on the device, where several share a visitor's caches

    @property
    def media(self) -> list[Media]:
        return [item for turn in self.turns for item in turn.media]
