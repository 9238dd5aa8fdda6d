"""The options of a request."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from vlmdemo.core.errors import UserError

Budget = int | Literal["auto", "released"]


def show_budget(budget: Budget | None) -> str:
    """As the page words it."""
    return "model’s default" if budget in (None, "released") else str(budget)


def parse_budget(value: object) -> Budget:
    text = str(value).strip().lower()
    if text == "auto":
        return "auto"
    if text.replace("’", "'") in ("released", "default", "model's default"):
        return "released"
    digits = text.replace(",", "")
    if digits.isdecimal() and len(digits) < 10 and int(digits) > 0:
        return int(digits)
    raise UserError(f"The budget is {value!r}; it must be auto, default or a whole number of visual tokens above 0.")


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. The defaults are greedy decoding."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    presence_penalty: float = 0.0


@dataclass(frozen=True)
class Options:
    """What is None is left to the model and the task: see `engine/defaults.py`."""

    budget: Budget = "auto"
    system: str = ""
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    seed: int | None = None
    max_new_tokens: int | None = None
    pruning: float = 0.0  # the share of a video's tokens to drop, where the model allows
    top_k: int | None = None
    presence_penalty: float | None = None
    trim: bool = False  # leave out the blank margins of pictures
    closer: bool = False  # ask again about the regions that the model attends to
    fields: str = ""  # names or a JSON Schema, which the answer is made to fit
    wording: str = ""  # a column's own prompt: see `reworded`

    def __post_init__(self) -> None:
        sampling = self.sampling
        if not 0 <= sampling.temperature < math.inf:
            raise UserError(f"The temperature is {self.temperature}; it must be 0 (greedy) or more.")
        if not 0 < sampling.top_p <= 1:
            raise UserError(f"Top-p is {self.top_p}; it must be above 0 and at most 1.")
        if not 0 <= sampling.top_k < 2**31:
            raise UserError(f"Top-k is {self.top_k}; it must be a number of tokens, or 0 for all of them.")
        if not -2 <= sampling.presence_penalty <= 2:
            raise UserError(f"The presence penalty is {self.presence_penalty}; it must be from -2 to 2.")
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise UserError(f"The seed is {self.seed}; it must be a whole number from 0 to 2^63 - 1.")
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise UserError(f"The answer length is {self.max_new_tokens}; it must be at least 1 token.")
        if not 0 <= self.pruning < 1:
            raise UserError(f"The pruning rate is {self.pruning}; it must be at least 0 and below 1.")

    @property
    def sampling(self) -> Sampling:
        return self.sampling_over(Sampling())

    def sampling_over(self, defaults: Sampling) -> Sampling:
        given = {name: value for name in asdict(defaults) if (value := getattr(self, name)) is not None}
        return replace(defaults, **given)

    def with_sampling(self, sampling: Sampling) -> "Options":
        return replace(self, **asdict(sampling))


_PARSERS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "budget": ("budget", parse_budget),
    "temperature": ("temperature", float),
    "top_p": ("top-p", float),
    "top_k": ("top-k", int),
    "presence_penalty": ("presence penalty", float),
    "seed": ("seed", int),
    "max_new_tokens": ("answer length", lambda text: int(text.replace(",", ""))),
    "pruning": ("pruning", float),
}


def parse_option(name: str, text: str) -> Any:
    """One of the fields of `Options`, as a person typed it. An empty text leaves it unset."""
    label, parse = _PARSERS[name]
    try:
        return parse(text) if text.strip() else None
    except ValueError:
        kind = "a number" if parse is float else "a whole number"
        raise UserError(f"The {label} is {text!r}; it must be {kind}.") from None
