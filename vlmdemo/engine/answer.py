"""The events that the engine yields while it answers, and the `Answer` that they add up to.

A stream has `Started`, a `Token` for each token, and `Finished`, with `Progress` events before and between them. After
a closer look, a `Closer` comes just before `Started`. A search has a `Scan` for each frame, before its tokens. All of
these can be pickled. A saved conversation stores the fields of `Started`, `Closer` and `Scan` under their names, so
renaming one changes that format.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from vlmdemo.core.errors import UserError
from vlmdemo.core.notes import Note
from vlmdemo.core.options import Options
from vlmdemo.engine.reasoning import REASONING_TAGS, Reply, split_reply
from vlmdemo.families.layout import Visual
from vlmdemo.families.other import OTHER
from vlmdemo.media import Media

# Why an answer ended.
Finish = Literal[
    "stop",  # The model ended it.
    "length",  # It reached `max_new_tokens`.
    "context",  # It filled the model's context window.
    "time",  # It used up the time of a ZeroGPU call.
    "repeat",  # It fell into a loop.
    "stopped",  # The user stopped it.
    "error",
]

REMOTE = "remote"  # The `precision` of an answer from a server, which does not tell its real one.


@dataclass(frozen=True)
class Progress:
    """What the engine is busy with."""

    stage: str  # Such as "Looking at cat.png".
    fraction: float | None = None  # How much of the stage is done, from 0 to 1, if that is known.
    detail: str = ""  # What changes within the stage, such as "crop 5 of 13".

    @property
    def message(self) -> str:
        return f"{self.stage}: {self.detail}" if self.detail else self.stage


@dataclass(frozen=True)
class Started:
    """How an answer is being made, as known once the model is loaded and the prompt is built.

    For a server this event comes a second time before `Finished`, with the server's own token counts.
    """

    model: str
    precision: str  # Such as bfloat16 or 4bit-nf4, or `REMOTE`.
    weights_bytes: int
    prompt_tokens: int
    visual_tokens: int
    budget: int | None  # The most visual tokens for one input, or None for the model's own default.
    seed: int | None  # None for greedy decoding.
    reasoning_open: bool  # Whether the prompt ends inside a reasoning block.
    notes: tuple[Note, ...] = ()
    reused_tokens: int = 0  # The prompt tokens that came from the KV cache.
    prompt: str = ""  # The prompt as it was sent, with each run of visual tokens collapsed.
    # A mask for each input, with a byte for each visual token: 1 if pruning kept it. None if the input was not pruned.
    kept: tuple[bytes | None, ...] = ()
    revision: str | None = None  # See `Checkpoint.revision`.
    source: str | None = None  # What the model's name stood for, if the name is from the settings file.
    device: str = ""
    versions: tuple[tuple[str, str], ...] = ()  # The name and version of each library that was involved.
    answer_tokens: int | None = None  # The answer's length as a server counted it.
    cost: float | None = None  # In dollars. It is known if a server has prices and reported its token counts.
    options: Options = field(default_factory=Options)  # The model's and the task's defaults are filled in.
    visuals: tuple[Visual, ...] = ()  # All the conversation's inputs, as this model got them.
    family: str = ""  # The first of the family's model types, such as qwen3_vl.
    settings_file: str | None = None  # The settings file that lists the model.
    mark_format: str = ""  # See `Checkpoint.mark_format`.

    @property
    def is_remote(self) -> bool:
        return self.precision == REMOTE

    @property
    def is_estimated(self) -> bool:
        """Whether `visual_tokens` is an estimate, by a rule that a hosted model's maker has published."""
        return any(visual.layout.basis == "estimated" for visual in self.visuals)

    @property
    def four_bit_method(self) -> str | None:
        """The value of the setting `four_bit_method` that gives this precision, if there is one."""
        return {"4bit-int4": "int4", "4bit-nf4": "nf4"}.get(self.precision)


@dataclass(frozen=True)
class Token:
    """One token of an answer, or one piece of text from a server."""

    id: int | None  # None from a server.
    text: str  # Empty while a character that spans several tokens is incomplete.
    seconds: float  # The time since the request began, not counting waiting and loading.
    probability: float = 1.0  # The model's own, before any temperature is applied.
    runners_up: tuple[tuple[str, float], ...] = ()  # The text and probability of the likeliest other tokens.
    # The text that the model wanted to add to a JSON string here, but that the answer's schema forbade. It shows
    # that a length limit may have cut the value short.
    refused: str = ""


@dataclass(frozen=True)
class Finished:
    reason: Finish


@dataclass(frozen=True)
class Attention:
    """The share of one position's attention that is on each visual token. The rest of it is on text."""

    weights: tuple[tuple[float, ...], ...]  # Indexed by input, and then by visual token.
    neutral: tuple[tuple[float, ...], ...] = ()  # The same for a neutral prompt, if asked for: see `Job.relative`.

    def check_matches(self, visuals: Sequence[Visual]) -> None:
        """Raise a UserError unless there is one weight for each visual token of these inputs.

        A saved answer may come from other weights or settings than those on this machine.
        """
        weight_counts = [len(input_weights) for input_weights in self.weights]
        token_counts = [visual.layout.visual_tokens for visual in visuals]
        if weight_counts != token_counts:
            raise UserError("The model here cuts the input differently from the one that answered. Retry first.")


@dataclass(frozen=True)
class Closer:
    """The result of a closer look (see `closer.py`). The events that follow it are those of the kept answer."""

    answers: tuple["Answer", ...]  # The first look's answer, and then one for each region.
    kept: int  # The index in `answers` of the one that counts as the answer.
    input: int  # The index, among all the conversation's inputs, of the picture that the regions are cut from.
    chosen: bool = False  # Whether the user chose the last region.

    @property
    def input_name(self) -> str:
        """The name of the picture or page that the regions are cut from."""
        return self.regions[0].whole.name

    @property
    def regions(self) -> list[Media]:
        region_answers = self.answers[1:]
        return [answer.started.visuals[0].media for answer in region_answers if answer.started]

    @property
    def visual_tokens(self) -> int:
        """The visual tokens of all the looks together."""
        return sum(answer.started.visual_tokens for answer in self.answers if answer.started)


@dataclass(frozen=True)
class Scan:
    """All that a search of a clip has found so far (see `moments/`). Its times are the whole clip's, in seconds."""

    THRESHOLD: ClassVar[float] = 0.5  # A frame is a hit if its probability of yes is at least this.

    input: int  # The clip's index among all the conversation's inputs.
    frame_count: int  # This and the next two are from the `SearchPlan`.
    estimated_s: float
    shortest_event_s: float
    span: tuple[float, float]  # The part of the clip that is searched.
    checks: tuple[tuple[float, float], ...] = ()  # Each frame's time and its probability of yes, in order of time.
    moments: tuple[tuple[float, float], ...] = ()  # The start and end of each.
    is_complete: bool = False


Event = Progress | Closer | Started | Scan | Token | Finished


@dataclass
class Answer:
    """The sum of the events so far, so that an answer that was stopped halfway still has its text and figures."""

    progress: Progress | None = None  # Set only while the latest event is a `Progress`.
    started: Started | None = None
    tokens: list[Token] = field(default_factory=list)
    finish: Finish | None = None
    closer: Closer | None = None
    scan: Scan | None = None  # The latest, if the task is `when`.

    def add(self, event: Event) -> None:
        self.progress = event if isinstance(event, Progress) else None
        match event:
            case Closer():
                self.closer = event
            case Started():
                self.started = event
            case Scan():
                self.scan = event
            case Token():
                self.tokens.append(event)
            case Finished():
                self.finish = event.reason

    @property
    def first_look(self) -> "Answer":
        """The answer on the inputs as the user gave them. Without a closer look, that is this answer."""
        return self.closer.answers[0] if self.closer else self

    @property
    def is_of_region(self) -> bool:
        """Whether a closer look kept the answer on a region, and not the first answer."""
        return self.closer is not None and self.closer.kept != 0

    @property
    def reasoning(self) -> str:
        """What the model wrote inside its reasoning block."""
        return self.reply.reasoning

    @property
    def text(self) -> str:
        """The answer's text without the reasoning. To follow it token by token, use `AnswerReader`."""
        return self.reply.text

    @property
    def is_cut_in_reasoning(self) -> bool:
        """Whether a limit ended the answer while the model was still reasoning."""
        return self.finish in ("length", "context", "time") and bool(self.reasoning) and not self.text

    @property
    def length(self) -> int:
        """The number of tokens. A server's own count is preferred, since its pieces of text need not be tokens."""
        if self.started and self.started.answer_tokens:
            return self.started.answer_tokens
        return len(self.tokens)

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens if token.id is not None]

    @property
    def first_token_s(self) -> float | None:
        return self.tokens[0].seconds if self.tokens else None

    @property
    def tokens_per_s(self) -> float | None:
        """The decoding speed after the first token, or None if it cannot be measured."""
        if len(self.tokens) < 2:
            return None
        decode_s = self.tokens[-1].seconds - self.tokens[0].seconds
        if decode_s <= 0:
            return None
        return (self.length - 1) / decode_s

    @property
    def may_wrap_answer(self) -> bool:
        """Whether `<answer>` may be the model's own markup. The four families write it only when they are asked to."""
        return self.started is not None and self.started.family in OTHER.model_types

    @property
    def written(self) -> str:
        """All that the model wrote, with its reasoning and its tags."""
        return "".join(token.text for token in self.tokens)

    @property
    def reply(self) -> Reply:
        """What the model wrote, divided into its parts."""
        written = self.written
        opening = written.strip()
        if not self.finish and any(tag.startswith(opening) for tag in REASONING_TAGS):  # A tag may come in pieces.
            return Reply(reasoning="", text="")
        is_opened_by_prompt = self.started is not None and self.started.reasoning_open
        return split_reply(written, is_opened_by_prompt, self.finish == "stop", self.may_wrap_answer)
