"""An exchange is one question with one column's answer, and the request that produced that answer."""

import logging
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.answer import Answer, Event, Finished, Started, Token
from vlmdemo.engine.closer import CloserStart, restrict_to_region
from vlmdemo.families.catalog import FAMILIES
from vlmdemo.families.documents.markdown import write_markdown
from vlmdemo.families.documents.parsing import parse_document
from vlmdemo.families.documents.structure import Block, Document
from vlmdemo.families.family import Family
from vlmdemo.families.formats.table import make_grounding
from vlmdemo.families.grounding import Grounding
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Mark
from vlmdemo.families.other import OTHER
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import MissingFile, Picture

log = logging.getLogger(__name__)

# What is wrong with a page whose answer ended for each of these reasons.
_PAGE_PROBLEMS = {
    None: "is not finished yet",
    "length": "is cut off: the answer reached its length limit",
    "context": "is cut off: the model's context is full",
    "time": "is cut off: its time on the GPU ran out",
    "repeat": "is cut off: the model fell into a loop",
    "stopped": "is cut off: it was stopped",
    "error": "is cut off: the answer failed",
}


class _CachedGrounding(NamedTuple):
    """The marks that were parsed from an answer, which stay valid until it grows or finishes."""

    token_count: int
    finish: str | None
    result: GroundedAnswer
    document: Document | None


@dataclass(eq=False)
class Exchange:
    """A question and its answer, which may be waiting, streaming, complete or failed."""

    question: Turn
    answer: Answer = field(default_factory=Answer)
    error: str = ""  # The message to show if the answer failed.
    request: Request | None = None  # Set when it is sent, or in advance if it differs from the column's usual one.
    previous: "Exchange | None" = None  # The exchange that this one retries, until the retry has ended.
    # What `run` last caught: the class of a UserError, or `Exception` for an unexpected error. Callers use it to raise
    # the error again, or to tell whose fault it was.
    error_type: type[Exception] | None = None
    closer_start: CloserStart | None = None  # Set for a closer look at an answer that already exists.
    _cached_grounding: _CachedGrounding | None = None
    _continued_at_s: float | None = None  # The answer's elapsed time when it was last continued.

    def run(self, events: Generator[Event, None, None]) -> Generator[Event, None, None]:
        """Add the engine's events to the answer, and yield them. Every answer in the program goes through this loop.

        A failure is not raised, but stored in `error`. Closing the generator stops the model. In both cases the answer
        keeps what has arrived so far.
        """
        try:
            with closing(events):
                for event in events:
                    self.answer.add(self._merge_continuation(event))
                    yield event
        except UserError as error:
            self.error = str(error)
            self.error_type = type(error)
        except Exception as error:
            log.exception("An answer from %s failed", self.request.model if self.request else None)
            self.error = f"The answer failed ({first_line(error)}). Retry, or choose another model."
            self.error_type = Exception
        finally:
            if not self.answer.finish:
                self.answer.add(Finished("error" if self.error else "stopped"))
        if self.error:
            yield Finished("error")

    def mark_failed(self, error: str) -> None:
        """End the answer with an error message, and keep the text that it has."""
        self.answer.finish = "error"
        self.error = error

    @property
    def has_succeeded(self) -> bool:
        """Return whether the model wrote something, and was neither stopped nor cut off by a failure."""
        return bool(self.answer.tokens) and self.answer.finish not in (None, "stopped", "error")

    @property
    def has_content(self) -> bool:
        """Return whether there is anything to keep: some text, or the frames that a search has checked."""
        return bool(self.answer.tokens or (self.answer.scan and self.answer.scan.checks))

    @property
    def has_missing_files(self) -> bool:
        """Return whether a file that the model was given has since gone missing from the history."""
        return any(isinstance(visual.media, MissingFile) for visual in self.visuals)

    @property
    def visuals(self) -> tuple[Visual, ...]:
        """Return the images and videos that the model received, each with its layout. It is empty until it starts."""
        return self.answer.started.visuals if self.answer.started else ()

    @property
    def family(self) -> Family | None:
        """Return the family of the model that answered, or None if it has none or has not started."""
        started = self.answer.started
        if started is None:
            return None
        model_type = started.family  # Such as "qwen3_vl".
        for family in FAMILIES:
            if model_type in family.model_types:
                return family
        return None

    @property
    def resolved_request(self) -> Request:
        """Return the request with the budget, sampling and seed that the answer actually used.

        Unlike the original, which may leave them to defaults, it means the same on any device. An answer that had no
        budget gets "released", which stands for the image size that the model's maker released it with.
        """
        started = self.answer.first_look.started
        assert self.request and started
        options = replace(
            started.options,
            budget=started.budget or "released",
            seed=started.seed,
            closer=self.answer.closer is not None,
        )
        if self.answer.scan:
            options = replace(options, frames=self.answer.scan.frame_count)
        return replace(self.request, options=options, answer_prefix=())

    @property
    def shown_request(self) -> Request:
        """Return the request that produced the text that the user sees.

        A closer look asks about the whole picture and about each region. This is the request whose answer it kept.
        """
        request = self.resolved_request
        started = self.answer.started
        assert started
        options = replace(request.options, budget=started.budget or "released", closer=False)
        request = replace(request, options=options)
        if self.answer.is_of_region:
            return restrict_to_region(request, started.visuals[0].media)
        return request

    @property
    def can_continue(self) -> bool:
        """Return whether the answer was cut off, and has token ids to continue from. A server gives no token ids."""
        was_cut_off = self.answer.finish in ("length", "time", "stopped", "error")
        return was_cut_off and bool(self.answer.token_ids) and not self.answer.closer

    @property
    def can_look_closer(self) -> bool:
        """Return whether this is a finished answer about a picture, by a local model whose layout is known."""
        started = self.answer.first_look.started
        if not (started and self.answer.text and self.answer.finish):
            return False
        if started.is_remote or self.has_missing_files or self.question.is_conversion or self.question.is_search:
            return False
        # An input whose layout is unknown has no tokens.
        return any(isinstance(visual.media, Picture) and visual.tokens > 0 for visual in started.visuals)

    def reopen(self, max_new_tokens: int | None) -> None:
        """Prepare a cut-off answer to continue for `max_new_tokens` more tokens, as if it had never been cut off."""
        request = self.resolved_request
        self._continued_at_s = self.answer.tokens[-1].seconds
        dropped_count = _drop_incomplete_character(self.answer.tokens)
        if max_new_tokens:
            max_new_tokens += dropped_count  # The dropped tokens are generated again, and do not count as new.
        options = replace(request.options, max_new_tokens=max_new_tokens)
        self.request = replace(request, options=options, answer_prefix=tuple(self.answer.token_ids))
        self.answer.finish = None
        self.error = ""
        self._cached_grounding = None

    def correct_box_format(self, box_format: str | None) -> None:
        """Read the answer's boxes in another format, as if that had been stated when it was asked."""
        if self.request:
            self.request = replace(self.request, options=replace(self.request.options, box_format=box_format))
        looks = self.answer.closer.answers if self.answer.closer else ()
        for answer in (self.answer, *looks):
            if answer.started:
                answer.started = replace(answer.started, options=replace(answer.started.options, box_format=box_format))
        self._cached_grounding = None

    @property
    def grounding(self) -> Grounding:
        """Return what reads the answer's marks. That follows from the answer alone, and needs no model."""
        started = self.answer.started
        if started is None or self.has_missing_files or self.question.is_conversion:
            return Grounding()  # The base class finds no marks, and leaves the text as it is.
        family = self.family or OTHER
        return make_grounding(family, started.mark_format, started.options.box_format, self.question.task)

    @property
    def grounding_result(self) -> GroundedAnswer:
        """Return the answer's text parsed into prose and marks (points, boxes and so on).

        Each mark's `input` is an index into `visuals`.
        """
        return self._parse_answer().result

    @property
    def document(self) -> Document | None:
        """Return the blocks of the page that the answer transcribes, or None unless the task is "markdown"."""
        return self._parse_answer().document if self.question.is_conversion else None

    @property
    def page_problem(self) -> str:
        """Return a sentence that says why a converted page is missing or incomplete, or else an empty string."""
        document = self.document
        if document is None:
            return ""
        name = self.question.media[-1].name if self.question.media else "The page"
        if self.answer.finish == "stop":
            return "" if document.blocks else f"The model found nothing on {name}."
        if not self.answer.tokens:
            return f"{name} was not converted."
        return f"{name} {_PAGE_PROBLEMS[self.answer.finish]}."

    @property
    def markdown(self) -> str:
        """Return a converted page as Markdown, which ends by saying so if the page is incomplete."""
        document = self.document
        if document is None:
            return ""
        if self.page_problem:
            document = replace(document, blocks=(*document.blocks, Block("text", f"[{self.page_problem}]")))
        return write_markdown(document)

    def _parse_answer(self) -> _CachedGrounding:
        token_count = len(self.answer.tokens)
        finish = self.answer.finish
        cached = self._cached_grounding
        if cached and cached.token_count == token_count and cached.finish == finish:
            return cached
        text = self.answer.text
        document = None
        if self.question.is_conversion:
            has_page = self.visuals and not self.has_missing_files
            document = parse_document(text, self.visuals[-1] if has_page else None)
            marks = _mark_blocks(document, input_index=len(self.visuals) - 1)
            result = GroundedAnswer([text], marks, note=" ".join(document.notes))
        else:
            result = self.grounding.parse(text, self.visuals)
        self._cached_grounding = _CachedGrounding(token_count, finish, result, document)
        return self._cached_grounding

    @property
    def marks(self) -> list[Mark]:
        """Return the answer's marks, with each one's `input` as an index into the conversation's inputs.

        That differs from `grounding_result.marks` only after a closer look, when the model saw a single region.
        """
        marks = self.grounding_result.marks
        if self.answer.closer and self.answer.is_of_region:
            return [replace(mark, input=self.answer.closer.input) for mark in marks]
        return marks

    def find_pruning_mask(self, visual: Visual) -> bytes | None:
        """Return a byte for each of an input's tokens, which is 1 if the token survived pruning.

        Return None unless this answer's model received the input in this same layout, and pruned it.
        """
        masks = self.answer.started.kept if self.answer.started else ()
        for received_visual, mask in zip(self.visuals, masks, strict=False):
            if received_visual == visual:
                return mask if mask and len(mask) == visual.layout.visual_tokens else None
        return None

    def _merge_continuation(self, event: Event) -> Event:
        """Adjust an event of a continued answer, to keep the original token counts and to carry on its timing."""
        if self._continued_at_s is None:
            return event
        if isinstance(event, Started) and self.answer.started:
            return replace(self.answer.started, options=event.options)
        if isinstance(event, Token):
            return replace(event, seconds=self._continued_at_s + event.seconds)
        return event


def _mark_blocks(document: Document, input_index: int) -> list[Mark]:
    """Return a box for each block that has one, labelled with the block's kind."""
    return [
        Mark(kind="box", points=(block.box[:2], block.box[2:]), label=block.kind, input=input_index)
        for block in document.blocks
        if block.box
    ]


def _drop_incomplete_character(tokens: list[Token]) -> int:
    """Remove the last tokens if they hold only the first bytes of a character. Return how many were removed.

    An answer can be cut off inside a multi-byte character. Generating those bytes again lets it be decoded whole.
    """
    count_before = len(tokens)
    last_text = tokens[-1].text
    if not last_text or last_text.endswith("\N{REPLACEMENT CHARACTER}"):
        tokens.pop()
        while tokens and not tokens[-1].text:
            tokens.pop()
    return count_before - len(tokens)
