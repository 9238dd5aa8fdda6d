"""What a model is asked: frozen, picklable data."""

import math
from dataclasses import dataclass
from typing import Literal

from vlmdemo.errors import UserError
from vlmdemo.media import Media

Budget = int | Literal["auto", "released"]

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


def parse_budget(value: object) -> Budget:
    text = str(value).strip().lower()
    if text == "auto":
        return "auto"
    if text == "released":
        return "released"
    digits = text.replace(",", "")
    if digits.isdecimal() and len(digits) < 10 and int(digits) > 0:
        return int(digits)
    raise UserError(f"The budget is {value!r}; it must be auto, released or a whole number of visual tokens above 0.")


@dataclass(frozen=True)
class Turn:
    role: Literal["user", "assistant"]
    text: str = ""
    media: tuple[Media, ...] = ()
    task: str | None = None  # with one, the text names its object, and each family is asked in its own words


@dataclass(frozen=True)
class Options:
    budget: Budget = "auto"
    system: str = ""
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int | None = None  # None draws one, which the answer records
    max_new_tokens: int = 1024
    pruning: float = 0.0  # the share of a video's tokens to drop, where the model allows

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature is {self.temperature}; it must be 0 (greedy) or more.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"Top-p is {self.top_p}; it must be above 0 and at most 1.")
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise UserError(f"The seed is {self.seed}; it must be a whole number from 0 to 2^63 - 1.")
        if self.max_new_tokens < 1:
            raise UserError(f"The answer length is {self.max_new_tokens}; it must be at least 1 token.")
        if not 0 <= self.pruning < 1:
            raise UserError(f"The pruning rate is {self.pruning}; it must be at least 0 and below 1.")


@dataclass(frozen=True)
class Request:
    """The whole conversation so far, ending with the user's turn."""

    model: str
    turns: tuple[Turn, ...]
    options: Options = Options()
    four_bit: bool = False
    visitor: str = ""  # whose caches it may use
    fleeting: bool = False  # what it caches makes way for the next such request, so that a batch's memory stays flat

    @property
    def media(self) -> list[Media]:
        return [item for turn in self.turns for item in turn.media]
