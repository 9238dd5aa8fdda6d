"""The events that make up an answer, and the answer they add up to. All of it is picklable."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from vlmdemo.core.errors import UserError
from vlmdemo.core.notes import Note
from vlmdemo.core.options import Options
from vlmdemo.families.layout import Visual
from vlmdemo.media import Media

Finish = Literal["stop", "length", "context", "time", "repeat", "stopped", "error"]

REMOTE = "remote"  # in place of a precision, which a server does not tell
OPEN_REASONING, CLOSE_REASONING = "<think>", "</think>"


@dataclass(frozen=True)
class Progress:
    message: str
    fraction: float | None = None


@dataclass(frozen=True)
class Started:
    """What is known once the model is loaded and the prompt is built."""

    model: str
    precision: str
    weights_bytes: int
    prompt_tokens: int
    visual_tokens: int
    budget: int | None  # None: the released setting
    seed: int | None  # None: greedy
    reasoning_open: bool  # the prompt ends inside a reasoning block
    notes: tuple[Note, ...] = ()
    reused_tokens: int = 0
    prompt: str = ""  # as sent, with runs of visual tokens collapsed
    kept: tuple[bytes | None, ...] = ()  # for each input that was pruned, a byte for each token: 1 if it stayed
    revision: str | None = None
    source: str | None = None  # what a name in the settings file stood for
    device: str = ""
    versions: tuple[tuple[str, str], ...] = ()  # of the libraries, by name
    answer_tokens: int | None = None  # a server's count, with which it sends this event again at the end
    cost: float | None = None  # in dollars, where a server has prices and has counted
    options: Options = field(default_factory=Options)  # with the model's and the task's defaults filled in
    visuals: tuple[Visual, ...] = ()  # all the conversation's inputs, as this model got them
    family: str = ""  # by its first model type
    settings_file: str | None = None  # the one that lists the model

    @property
    def is_remote(self) -> bool:
        return self.precision == REMOTE

    @property
    def four_bit_method(self) -> str | None:
        """As the setting of that name would give it again."""
        return {"4bit-int4": "int4", "4bit-nf4": "nf4"}.get(self.precision)


@dataclass(frozen=True)
class Token:
    id: int | None  # None from a server, which sends pieces of text
    text: str  # empty while a character that spans several tokens is incomplete
    seconds: float  # since the request began, waiting and loading excluded
    probability: float = 1.0  # as the model gave it, before any temperature
    runners_up: tuple[tuple[str, float], ...] = ()
    refused: str = ""  # text with which the model would have gone on in a field's string, had the shape allowed it


@dataclass(frozen=True)
class Finished:
    reason: Finish


@dataclass(frozen=True)
class Attention:
    """The share of one position's attention on each visual token of each input. The rest is on text."""

    weights: tuple[tuple[float, ...], ...]
    neutral: tuple[tuple[float, ...], ...] = ()  # the same for a neutral prompt, where that was asked for

    def check_fits(self, visuals: Sequence[Visual]) -> None:
        """A saved answer may be from other weights or settings than those that are here."""
        if list(map(len, self.weights)) != [visual.layout.visual_tokens for visual in visuals]:
            raise UserError("The model here cuts the input differently from the one that answered. Retry first.")


@dataclass(frozen=True)
class Closer:
    """A closer look: the first answer, then one on each region. The events that follow are those of the kept one."""

    answers: tuple["Answer", ...]
    kept: int
    input: int  # which of the conversation's pictures the regions are of, from 0
    chosen: bool = False  # the user chose the region

    @property
    def input_name(self) -> str:
        """The name of the picture or page that the regions are of."""
        return self.regions[0].whole.name

    @property
    def regions(self) -> list[Media]:
        return [each.started.visuals[0].media for each in self.answers[1:] if each.started]

    @property
    def visual_tokens(self) -> int:
        return sum(each.started.visual_tokens for each in self.answers if each.started)


Event = Progress | Closer | Started | Token | Finished


@dataclass
class Answer:
    """The sum of the events so far, so that an answer stopped halfway still has its text and figures."""

    progress: Progress | None = None
    started: Started | None = None
    tokens: list[Token] = field(default_factory=list)
    finish: Finish | None = None
    closer: Closer | None = None

    def add(self, event: Event) -> None:
        self.progress = event if isinstance(event, Progress) else None
        match event:
            case Closer():
                self.closer = event
            case Started():
                self.started = event
            case Token():
                self.tokens.append(event)
            case Finished():
                self.finish = event.reason

    @property
    def first_look(self) -> "Answer":
        """The answer on the inputs as they were asked about."""
        return self.closer.answers[0] if self.closer else self

    @property
    def is_of_region(self) -> bool:
        """Whether it is a closer look's answer, for which the model got one region in place of all inputs."""
        return bool(self.closer and self.closer.kept)

    @property
    def reasoning(self) -> str:
        return self._split()[0]

    @property
    def text(self) -> str:
        return self._split()[1]

    @property
    def is_cut_in_reasoning(self) -> bool:
        return self.finish in ("length", "context", "time") and bool(self.reasoning) and not self.text

    @property
    def length(self) -> int:
        return (self.started and self.started.answer_tokens) or len(self.tokens)

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens if token.id is not None]

    @property
    def first_token_s(self) -> float | None:
        return self.tokens[0].seconds if self.tokens else None

    @property
    def tokens_per_s(self) -> float | None:
        """Decoding speed after the first token."""
        if len(self.tokens) < 2 or self.tokens[-1].seconds <= self.tokens[0].seconds:
            return None
        return (self.length - 1) / (self.tokens[-1].seconds - self.tokens[0].seconds)

    def _split(self) -> tuple[str, str]:
        raw = "".join(token.text for token in self.tokens).strip()
        if not self.finish and OPEN_REASONING.startswith(raw):  # a server may send the tag in pieces
            return "", ""
        reasoning, closed, text = raw.removeprefix(OPEN_REASONING).partition(CLOSE_REASONING)
        # A server may keep the reasoning to itself, and send the final text alone.
        opened = self.started and self.started.reasoning_open and (closed or self.finish != "stop")
        return (reasoning.strip(), text.strip()) if opened or raw.startswith(OPEN_REASONING) else ("", raw)
