"""The options of a request, such as its budget, its temperature and its answer length.

`OPTIONS` is the table that declares each option once, with its type, its limit and the words that describe it.
All code that lists options loops over that table: flags, the page's controls, requests to servers, exported scripts,
and what is stored with answers, votes and batches. `Options` holds the values of one request.

To add an option:

1. Give it a row in `OPTIONS` and a field in `Options`. If it steers the choice of tokens, add it to `Sampling`.
2. Name it in the public signatures and the stored formats, which list the options by hand: `api/python.py`,
   `api/completions.py`, `ui/server/endpoints.py`, `chat/column.py` and `chat/stored/schema.py`.
3. Write the code that acts on it.

A new option's default must be None, False or "", in `Sampling` too, so that it stays out of stored data until it is
set. Only those in `_ALWAYS_STORED` may have other defaults.
`tests/test_every_option.py` fails if any of this is missing.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from vlmdemo.core.box_format import BOX_FORMAT_ERROR, BOX_FORMATS, BoxFormat
from vlmdemo.core.errors import UserError

# The most visual tokens for one image or video. "auto" suits the device, and "released" is what the model's own
# processor does.
Budget = int | Literal["auto", "released"]

_MAX_BUDGET_DIGITS = 9


def format_budget(budget: Budget | None) -> str:
    """Return a budget in the words that the page uses. None is how an answer reports "released"."""
    if budget is None or budget == "released":
        return "full detail"
    return str(budget)


def parse_budget(value: object) -> Budget:
    """Return the budget that a person typed. The words of `format_budget` are accepted too."""
    text = str(value).strip().lower()
    if text in ("auto", "fast"):
        return "auto"
    if text.replace("’", "'") in ("released", "default", "model's default", "full detail"):
        return "released"
    digits = text.replace(",", "")
    if digits.isdecimal() and len(digits) <= _MAX_BUDGET_DIGITS and int(digits) > 0:
        return int(digits)
    raise UserError(f"The budget is {value!r}; it must be auto, default or a whole number of visual tokens above 0.")


def _parse_int_with_commas(text: str) -> int:
    return int(text.replace(",", ""))


class Limit(NamedTuple):
    """The values that an option may have."""

    allows: Callable[[Any], bool]
    error: str  # The message for any other value. Its {} is filled with that value.


@dataclass(frozen=True, kw_only=True)
class Option:
    """One row of the table: what is known about an option, apart from its value."""

    name: str  # The name of its field in `Options`.
    value_type: Any  # float, int, bool, str, Budget, or BoxFormat for the text that names one.
    label: str  # Its name in the page.
    hint: str = ""  # The page shows this beside the label.
    help: str = ""  # `--help` shows this beside the flag.
    metavar: str | None = None  # This stands for the value in `--help`.
    limit: Limit | None = None
    parser: Callable[[str], Any] | None = None  # It reads typed text. By default, `value_type` is called.
    neutral: Any = 0  # The value that is as good as unset, besides None and "". For a switch, 0 equals False.
    needs_temperature: bool = False  # Greedy decoding ignores it.
    changes_answer: bool = True  # If not, it only says how the answer is read, and is no part of a batch's keys.
    # Most options are both of the next two, and a column's own value then overrides the shared one.
    is_shared: bool = True  # It can be set for a whole chat, comparison or batch.
    is_per_column: bool = True  # A column can have its own value.
    # The API that has an argument of this name: "openai" is for every server, and "vllm" is one of vLLM's extensions.
    server_api: Literal["openai", "vllm"] | None = None
    is_in_transformers: bool = False  # It is a sampling option that transformers' `generate` takes by this name.

    @property
    def is_number(self) -> bool:
        return self.value_type in (int, float)

    @property
    def is_switch(self) -> bool:
        return self.value_type is bool

    @property
    def is_text(self) -> bool:
        return self.value_type is str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def stored_name(self) -> str:
        """Its key in saved files, in answers' JSON records, and in the keys by which a batch resumes."""
        return _STORED_NAMES.get(self.name, self.name)

    def check(self, value: Any) -> None:
        """Raise UserError if a value is outside the option's limit."""
        if value is not None and self.limit and not self.limit.allows(value):
            raise UserError(self.limit.error.format(value))

    def parse(self, text: str) -> Any:
        """Return the number, budget or box format that a person typed, or None if the text is blank."""
        if not text.strip():
            return None
        parser = self.parser or self.value_type
        try:
            return parser(text)
        except ValueError:
            expected = "a number" if self.value_type is float else "a whole number"
            raise UserError(f"The {self.label.lower()} is {text!r}; it must be {expected}.") from None

    def is_neutral(self, value: Any) -> bool:
        """Tell whether a value is unset, or as good as unset."""
        return value in (None, "", self.neutral)

    def has_effect(self, value: Any, temperature: float | None) -> bool:
        """Tell whether a value changes an answer that is generated at this temperature."""
        if self.needs_temperature and not temperature:
            return False
        return not self.is_neutral(value)


# A column's spec lists its options in this order, and batches store specs. So add rows, but never reorder them.
OPTIONS = (
    Option(
        name="budget",
        value_type=Budget,
        label="Budget",
        help="most visual tokens for one image or video (default: auto)",
        metavar="N|auto|released",
        parser=parse_budget,
        neutral="auto",
    ),
    Option(
        name="max_new_tokens",
        value_type=int,
        label="Answer length",
        hint="In tokens",
        help="default: 1024, more for a task or a model that reasons",
        metavar="N",
        limit=Limit(lambda value: value >= 1, "The answer length is {}; it must be at least 1 token."),
        parser=_parse_int_with_commas,
        neutral=None,
        is_per_column=False,
    ),
    Option(
        name="temperature",
        value_type=float,
        label="Temperature",
        hint="0 is greedy",
        help="default: 0, which is greedy; for a Thinking model, its maker's sampling with seed 0",
        metavar="T",
        limit=Limit(lambda value: 0 <= value < math.inf, "The temperature is {}; it must be 0 (greedy) or more."),
        server_api="openai",
        is_in_transformers=True,
    ),
    Option(
        name="top_p",
        value_type=float,
        label="Top-p",
        hint="1 keeps every token",
        help="default: 1",
        metavar="P",
        limit=Limit(lambda value: 0 < value <= 1, "Top-p is {}; it must be above 0 and at most 1."),
        neutral=1,
        needs_temperature=True,
        server_api="openai",
        is_in_transformers=True,
    ),
    Option(
        name="top_k",
        value_type=int,
        label="Top-k",
        hint="0 keeps every token",
        help="sample among the N likeliest tokens (default: 0, all)",
        metavar="N",
        limit=Limit(
            lambda value: 0 <= value < 2**31, "Top-k is {}; it must be a number of tokens, or 0 for all of them."
        ),
        needs_temperature=True,
        server_api="vllm",
        is_in_transformers=True,
    ),
    Option(
        name="presence_penalty",
        value_type=float,
        label="Presence penalty",
        hint="Discourages repeats",
        help="against tokens already used (default: 0)",
        metavar="P",
        limit=Limit(lambda value: -2 <= value <= 2, "The presence penalty is {}; it must be from -2 to 2."),
        server_api="openai",
    ),
    Option(
        name="seed",
        value_type=int,
        label="Seed",
        hint="Repeats an answer",
        help="default: drawn at random, and reported",
        metavar="N",
        limit=Limit(lambda value: 0 <= value < 2**63, "The seed is {}; it must be a whole number from 0 to 2^63 - 1."),
        neutral=None,
        needs_temperature=True,
        server_api="openai",
    ),
    Option(
        name="pruning",
        value_type=float,
        label="Pruning",
        hint="The share of a video's tokens to drop: those that change least from frame to frame",
        help="the share of a video's tokens to drop, where the model allows (default: 0)",
        metavar="RATE",
        limit=Limit(lambda value: 0 <= value < 1, "The pruning rate is {}; it must be at least 0 and below 1."),
    ),
    Option(
        name="trim",
        value_type=bool,
        label="Trim margins",
        hint="Leave out the blank margins of pictures",
        help="leave out the blank margins of pictures",
    ),
    Option(
        name="closer",
        value_type=bool,
        label="Always look closer",
        hint="Ask again about the part that the model attends to",
        help="ask again where the model looked, and keep the surest answer",
    ),
    Option(
        name="prompt_template",
        value_type=str,
        label="Prompt",
        hint="In place of the question. Or write {prompt} where the question goes.",
        is_shared=False,
    ),
    Option(
        name="system",
        value_type=str,
        label="System prompt",
        help="a system prompt",
        metavar="TEXT",
    ),
    Option(
        name="fields",
        value_type=str,
        label="Fields",
        hint="To get each answer as JSON, name its fields or paste a JSON Schema.",
        help="make the answer a JSON object with these fields",
        metavar="A,B,C",
        is_per_column=False,
    ),
    Option(
        name="box_format",
        value_type=BoxFormat,
        label="Box format",
        help="how to read the model's boxes: xyxy, yxyx or xywh, a slash, and 1, 100, 1000 or pixels",
        metavar="FORMAT",
        limit=Limit(lambda value: value in ("", *BOX_FORMATS), BOX_FORMAT_ERROR),
        parser=lambda text: str(BoxFormat.parse(text)),
        changes_answer=False,
    ),
    Option(
        name="frames",
        value_type=int,
        label="Frames",
        hint="Of a video: more frames, less detail",
        help="how many frames of a video to send, or to check with --task when (default: what suits the budget)",
        metavar="N",
        limit=Limit(lambda value: 1 <= value <= 10_000, "The number of frames is {}; it must be from 1 to 10,000."),
        parser=_parse_int_with_commas,
        neutral=None,
    ),
)
OPTIONS_BY_NAME = {option.name: option for option in OPTIONS}
SHARED_OPTIONS = tuple(option for option in OPTIONS if option.is_shared)

_STORED_NAMES = {"prompt_template": "wording"}  # Existing files use this key, so it cannot change.

# Stored data holds these options even when they are unset. Never add to this list, even if it looks like a list of all
# options: a new one is stored only when it is set, so the files of people who do not use it stay the same.
_ALWAYS_STORED = (
    "budget", "max_new_tokens", "temperature", "top_p", "top_k", "presence_penalty", "seed", "pruning", "trim",
    "closer", "prompt_template", "system", "fields",
)  # fmt: skip


def should_store(option: Option, value: Any) -> bool:
    """Tell whether saved files and records hold an option that has this value."""
    is_unset = value is None or value is False or value == ""
    return option.name in _ALWAYS_STORED or not is_unset


def sort_options(options: Iterable[Option], first: Sequence[str], last: Sequence[str] = ()) -> list[Option]:
    """Return the options with those named in `first` at the start and those in `last` at the end, in that order."""
    by_name = {option.name: option for option in options}
    others = [name for name in by_name if name not in first and name not in last]
    return [by_name[name] for name in (*first, *others, *last)]


@dataclass(frozen=True)
class Sampling:
    """The options that decide how the next token is chosen. The defaults give greedy decoding."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    presence_penalty: float = 0.0


SAMPLING_OPTIONS = tuple(OPTIONS_BY_NAME[field.name] for field in fields(Sampling))


@dataclass(frozen=True)
class Options:
    """The option values of one request. None leaves the choice to the model and the task: see `engine/defaults.py`."""

    budget: Budget = "auto"
    system: str = ""
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    max_new_tokens: int | None = None
    pruning: float = 0.0
    top_k: int | None = None
    presence_penalty: float | None = None
    trim: bool = False
    closer: bool = False
    fields: str = ""  # Names or a JSON Schema, which the answer is made to fit.
    prompt_template: str = ""  # A column's own prompt: see `apply_template` in families/request.py.
    box_format: str | None = None  # Such as "yxyx/1000". It is never sent to the model.
    frames: int | None = None  # How many frames of a clip are sent, or are checked by a search.

    def __post_init__(self) -> None:
        for option in OPTIONS:
            option.check(self.get(option))

    def get(self, option: Option) -> Any:
        """Return the value of one option of the table."""
        return getattr(self, option.name)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Options":
        """Return the options that `to_stored` wrote. Other keys are ignored, and missing ones take their defaults."""
        return cls(**{option.name: stored[option.stored_name] for option in OPTIONS if option.stored_name in stored})

    def to_stored(self) -> dict[str, Any]:
        """Return the values under the keys that saved files and records use."""
        return {option.stored_name: self.get(option) for option in OPTIONS if should_store(option, self.get(option))}

    @property
    def sampling(self) -> Sampling:
        """The sampling options, with greedy decoding's values in place of those that are unset."""
        return self.merge_sampling(Sampling())

    def merge_sampling(self, defaults: Sampling) -> Sampling:
        """Return the sampling options, with the values of `defaults` in place of those that are unset."""
        chosen = {option.name: self.get(option) for option in SAMPLING_OPTIONS if self.get(option) is not None}
        return replace(defaults, **chosen)

    def with_sampling(self, sampling: Sampling) -> "Options":
        """Return a copy in which every sampling option is replaced."""
        return replace(self, **asdict(sampling))


def explain_ignored_sampling(options: Options) -> str:
    """Return a note if the answer is greedy although options for random sampling are set, or else an empty string."""
    random_only = [option for option in SAMPLING_OPTIONS if option.needs_temperature]
    if options.temperature or all(option.is_neutral(options.get(option)) for option in random_only):
        return ""
    # The note is saved with its answer. So an option that is added later must stay out of it until it is set.
    named_options = [option for option in random_only if should_store(option, options.get(option))]
    *labels, last_label = sorted(option.label.lower() for option in named_options)
    return f"This answer is greedy: {', '.join(labels)} and {last_label} apply only with a temperature above 0."
