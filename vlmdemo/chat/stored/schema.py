"""The format of a stored conversation. These classes define it, and must go on reading every released version.

The field names are the keys of the JSON, so they stay as they are even where the running code uses other words.
A field that is added needs a default, which is what older files get.

Version 1 has no top-k, presence penalty, layouts, regions, trimming, closer looks, fields, columns' own prompts or
Undo. Its options never defer to the model's defaults, and its notes are bare text. Version 2 has `replaced` in place of
`earlier`, no removed columns, no `refused`, no box or mark formats, no measured or estimated layouts, and no searches.

A field without a comment is explained in the class that the docstring names, such as `Layout` or `Started`.
The budget "released" means no budget: inputs have the size that the model's maker released it with.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from vlmdemo.chat.conversation import MAX_COLUMNS
from vlmdemo.core.notes import NoteKind
from vlmdemo.core.options import Budget
from vlmdemo.engine.answer import Finish
from vlmdemo.families.layout import Basis

VERSION = 3

_Positive = Annotated[int, Field(gt=0)]
_Index = Annotated[int, Field(ge=0)]
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Probability = Annotated[float, Field(ge=0, le=1)]
_Size = tuple[_Positive, _Positive]
_Box = tuple[float, float, float, float]
_Edges = Annotated[tuple[float, ...], Field(min_length=2)]

# These are stored as JSON arrays, whose items are in the order of the comment.
_Crop = tuple[_Box, _Size, bool, _Box | None]  # The fields of `Crop`: box, pixels, overview, kept
_Grid = tuple[_Edges, _Edges, bool]  # The fields of `Grid`: xs, ys, overview
_RunnerUp = tuple[str, float]  # text, probability
_Token = tuple[_Index | None, str, float, float, tuple[_RunnerUp, ...]]  # id, text, seconds, probability, runners-up
StoredNote = tuple[NoteKind, str]  # kind, text


class StoredRegion(BaseModel):
    box: tuple[int, int, int, int] | None
    span: tuple[float, float] | None


class StoredFile(BaseModel):
    """An attachment. Its content is stored elsewhere, under its SHA-256."""

    name: str
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    page: _Positive | None = None
    region: StoredRegion | None = None


class StoredOptions(BaseModel):
    """An `Options`, as `Options.to_stored` gives it."""

    budget: _Positive | Literal["auto", "released"]
    system: str
    temperature: float | None
    top_p: float | None
    seed: int | None
    max_new_tokens: int | None
    pruning: float
    top_k: int | None = None
    presence_penalty: float | None = None
    trim: bool = False
    closer: bool = False
    fields: str = ""
    wording: str = ""  # `Options.prompt_template`
    box_format: str | None = None
    frames: int | None = None


class StoredVisual(BaseModel):
    """A `Visual`, which is one input as a model got it, with the fields of its `Layout`."""

    canvas: _Size
    resized: _Size
    crops: list[_Crop]
    grids: list[_Grid]
    setting: int  # The value of the processor's size setting.
    tiling: _Size
    frames: tuple[_Index, ...]
    frames_per_group: _Positive
    stills: bool
    notes: list[StoredNote]
    released_tokens: int  # The visual tokens that it would take with no budget.
    pruning: float = Field(ge=0, lt=1)
    region: StoredRegion | None = None  # The part of the file that the model got, which trimming may have narrowed.
    basis: Basis | None = None  # Without it, a layout is exact if it has grids, and otherwise unknown.
    token_count: _Index = 0
    sent: _Size | None = None


class StoredStarted(BaseModel):
    """An answer's `Started` event, which describes how the answer was made."""

    model: str
    source: str | None = None
    revision: str | None
    precision: str
    device: str
    budget: _Positive | Literal["released"]  # The budget that applied, whereas the one in `options` may be "auto".
    seed: int | None
    versions: dict[str, str]
    family: str  # The first of the family's model types.
    weights_bytes: int
    prompt_tokens: int
    visual_tokens: int
    reused_tokens: int
    reasoning_open: bool
    notes: list[StoredNote | str]
    prompt: str
    kept: list[str | None]  # Each input's pruning mask, in base64.
    answer_tokens: int | None = None
    cost: float | None = None
    options: StoredOptions | None = None  # With the defaults filled in.
    # One for each input of the conversation so far. None stands for the same one as in the answer before.
    visuals: list[StoredVisual | None] | None = None
    settings_file: str | None = None
    mark_format: str = ""


class StoredRequest(BaseModel):
    """A `Request` without its turns, which follow from the exchanges before it."""

    model: str
    four_bit: bool
    options: StoredOptions


class StoredAnswer(BaseModel):
    """An `Answer`."""

    made: StoredStarted | None  # `Answer.started`
    refused: dict[int, str] = {}  # `Token.refused`, by the token's index.
    text: str  # This is for other programs that read the file. vlmdemo takes the text from the tokens.
    tokens: list[_Token]
    finish: Finish | None  # None if the answer was under way, or not yet asked for.


class StoredCloser(BaseModel):
    """A `Closer`, which is the result of a closer look: the first answer, and then one for each region."""

    answers: list[StoredAnswer] = Field(min_length=2)
    kept: _Index  # Which of `answers` counts as the answer.
    input: _Index  # Which of the conversation's inputs the regions are cut from.
    chosen: bool  # Whether the user chose the region.


class StoredScan(BaseModel):
    """A `Scan`, which is all that a search has checked and found."""

    input: _Index
    frame_count: _Positive
    estimated_s: _Seconds
    shortest_event_s: _Seconds
    span: tuple[_Seconds, _Seconds]
    checks: tuple[tuple[_Seconds, _Probability], ...]
    moments: tuple[tuple[_Seconds, _Seconds], ...]
    is_complete: bool

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        start_s, end_s = self.span
        check_times = [time_s for time_s, _ in self.checks]
        moment_edges = [edge_s for moment in self.moments for edge_s in moment]
        for times in ([start_s, *check_times, end_s], [start_s, *moment_edges, end_s]):
            if start_s >= end_s or times != sorted(times):
                raise ValueError("the times of a search are out of order, or outside its span")
        return self


class StoredExchange(StoredAnswer):
    """An answer together with its question."""

    question: str
    task: str | None
    page_index: _Index = 0  # `Turn.page_index`
    media: list[StoredFile]
    asked: StoredRequest | None  # `Exchange.request`
    error: str
    closer: StoredCloser | None = None
    scan: StoredScan | None = None


class StoredTail(BaseModel):
    """The exchanges of one column that an edit replaced, from the edited turn on."""

    turn: _Index
    exchanges: list[StoredExchange] = Field(min_length=1)


class StoredColumn(BaseModel):
    """A `Column` and its exchanges."""

    model: str
    four_bit: bool
    budget: Budget | None
    temperature: float | None
    top_p: float | None
    seed: int | None
    pruning: float | None
    top_k: int | None = None
    presence_penalty: float | None = None
    trim: bool = False
    closer: bool = False
    prompt: str = ""
    system: str = ""
    box_format: str | None = None
    frames: int | None = None
    exchanges: list[StoredExchange]
    earlier: list[StoredTail] = []  # What Undo brings back, the latest last.

    @model_validator(mode="before")
    @classmethod
    def _upgrade_version_2(cls, column: Any) -> Any:
        """Turn version 2's `replaced`, which has each tail under the number of its turn, into `earlier`."""
        if not (isinstance(column, dict) and isinstance(column.get("replaced"), dict)):
            return column
        replaced = column["replaced"]
        tails = [{"turn": turn, "exchanges": replaced[turn]} for turn in sorted(replaced, key=int)]
        return column | {"earlier": tails}


class StoredRemovedColumn(StoredColumn):
    """A column that was removed, and that Undo puts back at `position`."""

    position: _Index


class StoredConversation(BaseModel):
    version: int
    kind: Literal["chat", "comparison"]  # It follows from the number of columns, and the reader ignores it.
    shared: StoredOptions
    columns: list[StoredColumn] = Field(min_length=1, max_length=MAX_COLUMNS)
    removed: list[StoredRemovedColumn] = []  # The latest is last.
