"""A model with its own precision, budget, sampling and prompts."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.options import OPTIONS_BY_NAME, Budget, Options, show_budget
from vlmdemo.core.settings import Server
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.engine.checkpoints.registry import find_entry, has_fixed_precision
from vlmdemo.families.request import Request, Turn

SETTINGS = ("budget", "temperature", "top_p", "top_k", "presence_penalty", "seed", "pruning")
SWITCHES = ("trim", "closer")
TEXTS = ("prompt", "system")

_WORD = re.compile(r'(?:^|,)((?:=\s*"(?:\\.|[^"\\])*"|[^,])*)', re.DOTALL)
_SHOWN = 28  # characters of a prompt, in a title


@dataclass(frozen=True)
class Column:
    """What is None is left to the options that all columns share."""

    model: str
    four_bit: bool = False
    budget: Budget | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    pruning: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    trim: bool = False
    closer: bool = False
    prompt: str = ""  # in place of the question, or around it: see `reworded`
    system: str = ""

    def __post_init__(self) -> None:
        self.merge_options(Options())  # which checks the values

    @classmethod
    def parse(cls, spec: str, read: Callable[[str], str] | None = None) -> "Column":
        """From `ID,4bit,budget=N,prompt="Text, in JSON's quotes"`. With `read`, a text may be `@FILE`."""
        model, *words = (word.strip() for word in _WORD.findall(spec))
        column = cls(model)
        try:
            if not model or "=" in model or model.lower() == "4bit":
                raise UserError("It must begin with a model id.")
            for word in filter(None, words):
                name, equals, value = word.lower().replace("-", "_").partition("=")
                if name in ("4bit", "4_bit") and not equals:
                    column = replace(column, four_bit=True)
                elif name in SWITCHES and not equals:
                    column = column.with_switch(name, True)
                elif name.strip() in SETTINGS and value:
                    column = column.with_setting(name.strip(), word.partition("=")[2])
                elif name.strip() in TEXTS and value:
                    column = column.with_text(name.strip(), _unquoted(word.partition("=")[2].strip(), read))
                else:
                    known = ", ".join([*SWITCHES, *(f"{each}=" for each in (*SETTINGS, *TEXTS))])
                    raise UserError(f"{word!r} is neither 4bit nor one of {known}.")
        except UserError as error:
            raise UserError(f"The column {spec!r} cannot be used. {error}") from None
        return column

    def with_setting(self, name: str, text: str) -> "Column":
        """An empty text takes the setting away."""
        return replace(self, **{name: OPTIONS_BY_NAME[name].parse(text)})

    def with_switch(self, name: str, on: Any) -> "Column":
        return replace(self, **{name: on})

    def with_text(self, name: str, text: Any) -> "Column":
        return replace(self, **{name: text.replace("\r\n", "\n").strip()})

    @property
    def texts(self) -> dict[str, str]:
        """Those that are set."""
        return {name: text for name in TEXTS if (text := getattr(self, name))}

    @property
    def texts_digest(self) -> str:
        """Stands for its prompts where their words are not kept."""
        return hashlib.sha256(json.dumps(self.texts).encode()).hexdigest()[:6] if self.texts else ""

    @property
    def switches(self) -> list[str]:
        """Those that are on."""
        return [name for name in SWITCHES if getattr(self, name)]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name in SETTINGS if (value := getattr(self, name)) is not None}

    @property
    def server(self) -> Server | None:
        entry = find_entry(self.model)
        return entry.server if entry else None

    @property
    def spec(self) -> str:
        settings = (f"{name}={value}" for name, value in self.settings.items())
        texts = (f"{name}={json.dumps(text, ensure_ascii=False)}" for name, text in self.texts.items())
        return ",".join([self.model, *(["4bit"] if self.four_bit else []), *settings, *self.switches, *texts])

    @property
    def title(self) -> str:
        settings = (
            show_budget(value) if value == "released" else f"{name.replace('_', '-')} {value}"
            for name, value in self.settings.items()
        )
        texts = (f"{name} “{_opening(text)}”" for name, text in self.texts.items())
        precision = ["4-bit"] if self.four_bit else []
        return ", ".join([short_name(self.model), *precision, *settings, *self.switches, *texts])

    def merge_options(self, shared: Options) -> Options:
        own = {name: getattr(self, name) or getattr(shared, name) for name in (*SWITCHES, "system")}
        return replace(shared, prompt_template=self.prompt, **own, **self.settings)

    def make_request(self, turns: Sequence[Turn], shared: Options, visitor: str) -> Request:
        return Request(self.model, tuple(turns), self.merge_options(shared), self.four_bit, visitor)


def _unquoted(text: str, read: Callable[[str], str] | None) -> str:
    if read and text.startswith("@"):
        return read(text[1:])
    try:
        return json.loads(text, strict=False) if text.startswith('"') else text
    except ValueError:
        raise UserError(f'{text} is not one text in quotation marks. Inside them, write \\" and \\\\.') from None


def _opening(text: str) -> str:
    text = " ".join(text.replace("{prompt}", "…").split())
    return text if len(text) <= _SHOWN else text[:_SHOWN].rstrip() + "…"


def group_by_model(columns: Sequence[Column], is_loaded: Callable[[str, bool], bool]) -> list[list[int]]:
    """The columns' numbers, in groups that need one load each. Those that need none come first."""
    groups: dict[tuple[str, bool], list[int]] = {}
    for at, column in enumerate(columns):
        groups.setdefault((column.model, column.four_bit), []).append(at)
    return [groups[model] for model in sorted(groups, key=lambda model: not is_loaded(*model))]


def assign_lanes(columns: Sequence[Column], is_loaded: Callable[[str, bool], bool]) -> list[list[int]]:
    """The columns' numbers, in lists that can run at once: one for all that need the device, and one for each other."""
    ordered = [at for group in group_by_model(columns, is_loaded) for at in group]
    local = [at for at in ordered if not columns[at].server]
    return [*([at] for at in ordered if columns[at].server), *([local] if local else [])]


def make_titles(columns: Sequence[Column]) -> list[str]:
    """Short, unless two models share a name or two prompts their first words."""
    short = [column.title for column in columns]
    return [
        title if short.count(title) == 1 else f"{title} (column {at})" if each.texts else each.spec
        for at, (title, each) in enumerate(zip(short, columns, strict=True), 1)
    ]


MAX_SWEEP_COLUMNS = 6
_BUDGETS = (64, 320, 1088, 2560, 5120)  # the first three are 1, 5 and 17 of SmolVLM's tiles
_PAGE = (1500, 2000)


def expand_sweep(column: Column) -> list[Column]:
    """The three lowest budgets that the model can keep to."""
    least = resolve(column.model).geometry.lay_out_image(_PAGE, 1).visual_tokens
    budgets = [budget for budget in _BUDGETS if budget >= least][:3] or [least]
    precisions = [False] if has_fixed_precision(column.model) else [False, True]
    return [replace(column, budget=budget, four_bit=four_bit) for budget in budgets for four_bit in precisions]
