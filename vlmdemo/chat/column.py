"""A column: a model with its own precision, budget, sampling and prompts.

A chat has one column, and a comparison or a batch has several. A column's spec is the text that stands for it on the
command line and in results, such as `owner/name,4bit,budget=320,trim,prompt="Be brief."`. It holds three kinds of
option: a *setting* such as `budget=320`, a *switch* such as `trim`, and a *text* such as `prompt="Be brief."`.

A *sweep* is a set of columns that try one model at several budgets and precisions.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.options import OPTIONS, Budget, Options, format_budget
from vlmdemo.core.settings import Server
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.engine.checkpoints.registry import find_entry, has_fixed_precision
from vlmdemo.families.request import Request, Turn

IsLoaded = Callable[[str, bool], bool]  # Takes a model and whether it is in 4-bit.
ReadFile = Callable[[str], str]  # Takes a path, and returns the file's text.

_NAMES_IN_COLUMN = {"prompt_template": "prompt"}  # Where a column's name for an option differs from that in `Options`.
# The options that a column can set, by the name that they have in a spec and in `Column`.
COLUMN_OPTIONS = {_NAMES_IN_COLUMN.get(option.name, option.name): option for option in OPTIONS if option.is_per_column}
SWITCHES = tuple(name for name, option in COLUMN_OPTIONS.items() if option.is_switch)
TEXTS = tuple(name for name, option in COLUMN_OPTIONS.items() if option.is_text)
SETTINGS = tuple(name for name in COLUMN_OPTIONS if name not in SWITCHES and name not in TEXTS)

_QUOTED_VALUE = r'=\s*"(?:\\.|[^"\\])*"'  # An equals sign, and a string that may hold backslash escapes.
# One comma-separated part of a spec. A comma inside a quoted value, as in prompt="a, b", does not end the part.
_SPEC_PART = re.compile(rf"(?:^|,)((?:{_QUOTED_VALUE}|[^,])*)", re.DOTALL)
_TITLE_PROMPT_CHARS = 28

_SWEEP_BUDGETS = (64, 320, 1088, 2560, 5120)  # The first three are 1, 5 and 17 of SmolVLM's tiles.
_BUDGETS_PER_SWEEP = 3
_TYPICAL_PAGE_SIZE = (1500, 2000)
MAX_SWEEP_COLUMNS = 2 * _BUDGETS_PER_SWEEP  # Each budget is tried in full precision and in 4-bit.


@dataclass(frozen=True)
class Column:
    """A model and the options that it sets for itself. Those that it leaves unset come from the shared options."""

    model: str
    four_bit: bool = False
    budget: Budget | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    pruning: float | None = None  # The share of a clip's visual tokens to drop.
    top_k: int | None = None
    presence_penalty: float | None = None
    trim: bool = False  # Whether to leave out the blank margins of pictures.
    closer: bool = False  # Whether to take a closer look for every answer.
    # A template in which `{prompt}` stands for each question. A text with no `{prompt}` replaces the first question.
    prompt: str = ""
    system: str = ""
    box_format: str | None = None
    frames: int | None = None

    def __post_init__(self) -> None:
        for name, option in COLUMN_OPTIONS.items():
            option.check(getattr(self, name))

    @classmethod
    def parse(cls, spec: str, read: ReadFile | None = None) -> "Column":
        """Return the column that a spec describes. Only if `read` is given may a text be written `@FILE`."""
        model, *parts = (part.strip() for part in _SPEC_PART.findall(spec))
        try:
            if not model or "=" in model or model.lower() == "4bit":
                raise UserError("It must begin with a model id.")
            column = cls(model)
            for part in parts:
                if part:
                    column = column._with_spec_part(part, read)
        except UserError as error:
            raise UserError(f"The column {spec!r} cannot be used. {error}") from None
        return column

    def _with_spec_part(self, part: str, read: ReadFile | None) -> "Column":
        name, equals_sign, value = part.partition("=")
        name = name.strip().lower().replace("-", "_")
        if name in ("4bit", "4_bit") and not equals_sign:
            return replace(self, four_bit=True)
        if name in SWITCHES and not equals_sign:
            return self.with_values({name: True})
        if name in SETTINGS and value:
            return self.with_parsed_value(name, value)
        if name in TEXTS and value:
            return self.with_parsed_value(name, _parse_text(value.strip(), read))
        raise UserError(f"{part!r} is neither 4bit nor one of {list_spec_parts()}.")

    def with_values(self, values: dict[str, Any]) -> "Column":
        """Return a copy in which these options, given by name, are replaced."""
        return replace(self, **values)

    def with_model(self, model: str) -> "Column":
        """Return a copy for this model. A box format describes one model, so it does not carry over to another."""
        return self if model == self.model else replace(self, model=model, box_format=None)

    def with_parsed_value(self, name: str, text: str) -> "Column":
        """Return a copy with a setting or a text as a person typed it. A blank one unsets it."""
        if name in TEXTS:
            return self.with_values({name: text.replace("\r\n", "\n").strip()})
        return self.with_values({name: COLUMN_OPTIONS[name].parse(text)})

    @property
    def settings(self) -> dict[str, Any]:
        """The budget, the numbers and the box format that the column sets, by name."""
        return {name: getattr(self, name) for name in SETTINGS if getattr(self, name) is not None}

    @property
    def switches(self) -> list[str]:
        """The names of the switches that are on."""
        return [name for name in SWITCHES if getattr(self, name)]

    @property
    def texts(self) -> dict[str, str]:
        """The prompts that the column sets, by name."""
        return {name: getattr(self, name) for name in TEXTS if getattr(self, name)}

    @property
    def texts_digest(self) -> str:
        """A short hash that stands for the prompts where their words are not kept. It is empty if there are none."""
        if not self.texts:
            return ""
        return hashlib.sha256(json.dumps(self.texts).encode()).hexdigest()[:6]

    @property
    def server(self) -> Server | None:
        """The server that runs the model, or None if it runs on this machine."""
        entry = find_entry(self.model)
        return entry.server if entry else None

    @property
    def spec(self) -> str:
        """The text that `parse` turns back into this column."""
        parts = [self.model]
        if self.four_bit:
            parts.append("4bit")
        parts += [f"{name}={value}" for name, value in self.settings.items()]
        parts += self.switches
        parts += [f"{name}={json.dumps(text, ensure_ascii=False)}" for name, text in self.texts.items()]
        return ",".join(parts)

    @property
    def title(self) -> str:
        """A short description for people to read, such as "SmolVLM-256M-Instruct, 4-bit, budget 320"."""
        parts = [short_name(self.model)]
        if self.four_bit:
            parts.append("4-bit")
        for name, value in self.settings.items():
            if value == "released":  # The budget that the model's maker released it with.
                parts.append(format_budget(value))
            else:
                parts.append(f"{name.replace('_', '-')} {value}")
        parts += self.switches
        parts += [f"{name} “{_shorten_prompt(text)}”" for name, text in self.texts.items()]
        return ", ".join(parts)

    def merge_options(self, shared: Options) -> Options:
        """Return the shared options, with the column's own in place of them wherever it sets one."""
        own_values: dict[str, Any] = self.settings | dict.fromkeys(self.switches, True) | self.texts
        changes = {COLUMN_OPTIONS[name].name: value for name, value in own_values.items()}
        changes["prompt_template"] = self.prompt  # Only a column may set this, so the value in `shared` is ignored.
        return replace(shared, **changes)

    def make_request(self, turns: Sequence[Turn], shared: Options, visitor: str) -> Request:
        return Request(self.model, tuple(turns), self.merge_options(shared), self.four_bit, visitor)


def list_spec_parts() -> str:
    """Return the options that a spec may hold, as a list for help and error messages."""
    with_values = [f"{name}=" for name in (*SETTINGS, *TEXTS)]
    return ", ".join([*SWITCHES, *with_values])


def _parse_text(value: str, read: ReadFile | None) -> str:
    """Return the text that a spec gives as `@FILE`, as a JSON string or as bare words."""
    if read and value.startswith("@"):
        return read(value.removeprefix("@"))
    if not value.startswith('"'):
        return value
    try:
        return json.loads(value, strict=False)
    except ValueError:
        raise UserError(f'{value} is not one text in quotation marks. Inside them, write \\" and \\\\.') from None


def _shorten_prompt(prompt: str) -> str:
    one_line = " ".join(prompt.replace("{prompt}", "…").split())
    if len(one_line) <= _TITLE_PROMPT_CHARS:
        return one_line
    return one_line[:_TITLE_PROMPT_CHARS].rstrip() + "…"


def make_titles(columns: Sequence[Column]) -> list[str]:
    """Return a title for each column that tells it from the others.

    Short titles clash when two models share a name, or two prompts share their first words.
    """
    short_titles = [column.title for column in columns]
    titles = []
    for number, (column, title) in enumerate(zip(columns, short_titles, strict=True), start=1):
        if short_titles.count(title) == 1:
            titles.append(title)
        elif column.texts:
            titles.append(f"{title} (column {number})")
        else:
            titles.append(column.spec)
    return titles


def group_by_model(columns: Sequence[Column], is_loaded: IsLoaded) -> list[list[int]]:
    """Return the columns' indices, grouped by the weights that they use. Groups whose weights are loaded come first."""
    groups: dict[tuple[str, bool], list[int]] = {}
    for index, column in enumerate(columns):
        groups.setdefault((column.model, column.four_bit), []).append(index)
    loaded_first = sorted(groups, key=lambda weights: not is_loaded(*weights))
    return [groups[weights] for weights in loaded_first]


def assign_lanes(columns: Sequence[Column], is_loaded: IsLoaded) -> list[list[int]]:
    """Split the columns' indices into lanes. The lanes run in parallel.

    Each column on a server has a lane to itself. All those that need this machine's device share the last lane.
    """
    lanes = []
    local_lane = []
    for group in group_by_model(columns, is_loaded):
        for index in group:
            if columns[index].server:
                lanes.append([index])
            else:
                local_lane.append(index)
    if local_lane:
        lanes.append(local_lane)
    return lanes


def expand_sweep(column: Column) -> list[Column]:
    """Return copies of a column at the three lowest budgets that its model can keep to, in each precision."""
    # No layout fits a budget of one token, so the model falls back on its smallest layout.
    smallest_layout = resolve(column.model).geometry.lay_out_image(_TYPICAL_PAGE_SIZE, 1)
    min_tokens = smallest_layout.visual_tokens
    possible_budgets = [budget for budget in _SWEEP_BUDGETS if budget >= min_tokens]
    budgets = possible_budgets[:_BUDGETS_PER_SWEEP] or [min_tokens]
    four_bit_choices = [False] if has_fixed_precision(column.model) else [False, True]
    return [replace(column, budget=budget, four_bit=four_bit) for budget in budgets for four_bit in four_bit_choices]
