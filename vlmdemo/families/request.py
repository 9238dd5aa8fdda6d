"""What a model is asked, as frozen data that can be pickled.

A request holds a whole conversation as turns. A turn is a sequence of parts, each a text or a media item (a picture
or a clip). A turn may also name a task, such as "point", which each family phrases in the words it was trained on.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal, Self

from vlmdemo.core.options import Options
from vlmdemo.media import Media

# Each task's name, with its label in the web interface.
TASKS = {
    "describe": "Describe",
    "read": "Read text",
    "markdown": "To Markdown",
    "point": "Point",
    "detect": "Detect",
    "outline": "Outline",
    "count": "Count",
    "track": "Track",
    "when": "Find the moment",
}
# For these tasks the user's text is not a question. It names the object to look for, such as "red cars".
TASKS_WITH_OBJECT = ("point", "detect", "outline", "count", "track", "when")
READING_TASKS = ("read", "markdown")  # These need enough detail to make out small text.

PROMPT_SLOT = "{prompt}"

TurnPart = str | Media


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One message of a conversation: texts and media, in the order in which the model gets them.

    Most turns are some media followed by one text, and `from_user` builds those. In `parts`, empty texts are dropped
    and neighbouring texts are joined. A special token therefore cannot escape notice by being split over two parts.
    """

    role: Literal["user", "assistant"]
    parts: tuple[TurnPart, ...] = ()
    task: str | None = None  # a key of `TASKS`
    page_index: int = 0  # The position of this turn's page among those of its conversion. See chat/conversion.py.

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", _join_neighbouring_texts(self.parts))

    @classmethod
    def from_user(cls, text: str = "", media: Iterable[Media] = (), task: str | None = None) -> Self:
        """Return a user's turn in the usual order: the media first, and then the text."""
        return cls(role="user", parts=(*media, text), task=task)

    @classmethod
    def from_assistant(cls, text: str) -> Self:
        return cls(role="assistant", parts=(text,))

    @property
    def is_conversion(self) -> bool:
        """Whether it asks for pages as Markdown."""
        return self.task == "markdown"

    @property
    def is_search(self) -> bool:
        """Whether it asks for the moments of a clip in which something shows."""
        return self.task == "when"

    @property
    def text(self) -> str:
        """All of the turn's text, with a line break wherever media stand between two texts."""
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> tuple[Media, ...]:
        return tuple(part for part in self.parts if not isinstance(part, str))

    @property
    def leading_media(self) -> tuple[Media, ...]:
        """The media that come before any text."""
        leading_parts = list(takewhile(lambda part: not isinstance(part, str), self.parts))
        return self.media[: len(leading_parts)]

    def with_text(self, text: str) -> Self:
        """Return a copy that has this turn's media and then `text`, in place of all its own text."""
        return replace(self, parts=(*self.media, text))

    def with_media(self, media: Iterable[Media]) -> Self:
        """Return a copy that has `media` in place of this turn's own, and then all its text."""
        return replace(self, parts=(*media, self.text))

    def map_texts(self, change: Callable[[str], str]) -> Self:
        """Return a copy in which `change` has been applied to each text. The order of the parts is kept."""
        parts = tuple(change(part) if isinstance(part, str) else part for part in self.parts)
        return replace(self, parts=parts)

    def wrap_text(self, before: str = "", after: str = "") -> Self:
        """Return a copy with `before` ahead of the first text, and `after` at the very end.

        Leading media stay in front. Whitespace is stripped from the two ends of what follows them.
        """
        leading_media = self.leading_media
        rest = self.parts[len(leading_media) :]
        wrapped = list(_join_neighbouring_texts((before, *rest, after)))
        if wrapped and isinstance(wrapped[0], str):
            wrapped[0] = wrapped[0].lstrip()
        if wrapped and isinstance(wrapped[-1], str):
            wrapped[-1] = wrapped[-1].rstrip()
        return replace(self, parts=(*leading_media, *wrapped))


def _join_neighbouring_texts(parts: Iterable[TurnPart]) -> tuple[TurnPart, ...]:
    """Return the parts with each run of texts joined into one, and without empty texts."""
    joined: list[TurnPart] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part != "":
            joined.append(part)
    return tuple(joined)


def apply_template(turns: Sequence[Turn], template: str) -> tuple[Turn, ...]:
    """Return the conversation with `Options.prompt_template` (not a chat template) applied to the user's turns.

    A template that holds `{prompt}` goes around each question. Any other takes the place of the first question.
    """
    if not template:
        return tuple(turns)
    templated = []
    for index, turn in enumerate(turns):
        if turn.role == "user" and PROMPT_SLOT in template:
            turn = _wrap_in_template(turn, template)
        elif turn.role == "user" and index == 0:
            turn = replace(turn.with_text(template.strip()), task=None)
        templated.append(turn)
    return tuple(templated)


def _wrap_in_template(turn: Turn, template: str) -> Turn:
    before, _, after = template.partition(PROMPT_SLOT)
    after = after.replace(PROMPT_SLOT, turn.text)  # A further slot repeats the text, but not the media.
    wrapped = turn.wrap_text(before, after)
    if turn.task in TASKS_WITH_OBJECT:
        return replace(wrapped, task=None)  # The text is now a whole prompt, and no longer the name of an object.
    return wrapped


@dataclass(frozen=True)
class Request:
    """A model, its options, and the whole conversation so far, which ends with the user's turn."""

    model: str
    turns: tuple[Turn, ...]
    options: Options = Options()
    four_bit: bool = False
    visitor: str = ""  # The id of the user who asks. One user's private cache entries are never reused for another.
    # In a batch run, a cell is one prompt on one input for one model. Its cache entries go when the next cell starts.
    is_batch_cell: bool = False
    answer_prefix: tuple[int, ...] = ()  # The tokens of an answer that was cut off and is to be continued.
    # Whose fair share of the device this uses, such as one chat of the Python API. It defaults to `visitor`.
    client: str = ""
    # If given, a local model's answer is one token that begins one of these words, with its probability among them.
    first_words: tuple[str, ...] = ()
    is_transient: bool = False  # No cache keeps anything of it once it has ended, as a frame of Live mode requires.

    @property
    def media(self) -> list[Media]:
        """The media of all turns, in order."""
        return [item for turn in self.turns for item in turn.media]
