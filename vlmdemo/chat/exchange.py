"""A question with its answer."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.answer import Answer, Event, Finished, Started, Token
from vlmdemo.engine.closer import CloserStart, restrict_to_region
from vlmdemo.families.catalog import FAMILIES
from vlmdemo.families.family import Family
from vlmdemo.families.grounding import Grounding
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Mark
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import MissingFile, Picture

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Exchange:
    question: Turn
    answer: Answer = field(default_factory=Answer)
    error: str = ""
    request: Request | None = None  # once it has been sent
    previous: "Exchange | None" = None  # what a retry replaces, until the retry has ended
    error_type: type[Exception] | None = None  # what kind of error it was
    closer_start: CloserStart | None = None  # for a closer look at an answer that is already there
    _parsed: tuple[object, GroundedAnswer] | None = None  # with the state of the answer that it was parsed from
    _resumed_at: float | None = None  # the answer's time when it was last continued

    def run(self, events: Generator[Event, None, None]) -> Generator[Event, None, None]:
        """The one answer loop: it adds the request's events to the answer, and passes them on.

        A failure becomes `error`. Closing the generator stops the model. Either way, what has come so far stays.
        """
        try:
            with closing(events):
                for event in events:
                    self.answer.add(self._continued(event))
                    yield event
        except UserError as error:
            self.error, self.error_type = str(error), type(error)
        except Exception as error:
            log.exception("An answer from %s failed", self.request and self.request.model)
            self.error = f"The answer failed ({first_line(error)}). Retry, or choose another model."
            self.error_type = Exception
        finally:
            if not self.answer.finish:
                self.answer.add(Finished("error" if self.error else "stopped"))
        if self.error:
            yield Finished("error")

    @property
    def has_succeeded(self) -> bool:
        """Return whether the model wrote something, and was neither stopped nor cut off by a failure."""
        return bool(self.answer.tokens) and self.answer.finish not in (None, "stopped", "error")

    @property
    def has_missing_files(self) -> bool:
        """Return whether a file that the model was given has gone from the history since."""
        return any(isinstance(visual.media, MissingFile) for visual in self.visuals)

    @property
    def visuals(self) -> tuple[Visual, ...]:
        return self.answer.started.visuals if self.answer.started else ()

    @property
    def family(self) -> Family | None:
        started = self.answer.started
        return next((each for each in FAMILIES if started and started.family in each.model_types), None)

    @property
    def resolved_request(self) -> Request:
        """With the budget, the sampling and the seed that the answer had, so that it means the same on any device."""
        request, started = self.request, self.answer.first_look.started
        assert request and started
        options = replace(started.options, budget=started.budget or "released", seed=started.seed)
        return replace(request, options=replace(options, closer=self.answer.closer is not None), answer_prefix=())

    @property
    def shown_request(self) -> Request:
        """The single request that gave the answer's text: after a closer look, the one that was kept."""
        request, started = self.resolved_request, self.answer.started
        assert started
        request = replace(request, options=replace(request.options, budget=started.budget or "released", closer=False))
        return restrict_to_region(request, started.visuals[0].media) if self.answer.is_of_region else request

    @property
    def can_continue(self) -> bool:
        """A server gives no token ids to go on from."""
        cut = self.answer.finish in ("length", "time", "stopped", "error")
        return cut and bool(self.answer.token_ids) and not self.answer.closer

    @property
    def can_look_closer(self) -> bool:
        started = self.answer.first_look.started
        if not (started and self.answer.text and self.answer.finish) or started.is_remote or self.has_missing_files:
            return False
        return any(isinstance(visual.media, Picture) and visual.tokens for visual in started.visuals)

    def reopen(self, length: int | None) -> None:
        """Make the request go on from the cut answer, for `length` more tokens, as it would have without the cut."""
        request, tokens = self.resolved_request, self.answer.tokens
        self._resumed_at, had = tokens[-1].seconds, len(tokens)
        # A cut may fall inside a character. Its first bytes are generated again, so that it is decoded whole.
        if tokens[-1].text[-1:] in ("", "\ufffd"):
            tokens.pop()
            while tokens and not tokens[-1].text:
                tokens.pop()
        options = replace(request.options, max_new_tokens=length and length + had - len(tokens))
        self.request = replace(request, options=options, answer_prefix=tuple(self.answer.token_ids))
        self.answer.finish, self.error, self._parsed = None, "", None

    @property
    def grounding_result(self) -> GroundedAnswer:
        state = len(self.answer.tokens), self.answer.finish
        if self._parsed is None or self._parsed[0] != state:
            grounding = self.family.grounding if self.family and not self.has_missing_files else Grounding()
            self._parsed = state, grounding.parse(self.answer.text, self.visuals)
        return self._parsed[1]

    @property
    def marks(self) -> list[Mark]:
        """Their inputs are numbered as in the conversation. Those of `grounded` go by `visuals`."""
        if self.answer.closer and self.answer.is_of_region:
            return [replace(mark, input=self.answer.closer.input) for mark in self.grounding_result.marks]
        return self.grounding_result.marks

    def find_pruning_mask(self, visual: Visual) -> bytes | None:
        """Which of an input's tokens survived pruning, if this answer's model got it cut this way."""
        masks = self.answer.started.kept if self.answer.started else ()
        mask = next((mask for each, mask in zip(self.visuals, masks, strict=False) if each == visual), None)
        return mask if mask and len(mask) == visual.layout.visual_tokens else None

    def _continued(self, event: Event) -> Event:
        """A continued answer keeps its first part's figures for the prompt, and its clock runs on."""
        if self._resumed_at is not None and isinstance(event, Started) and self.answer.started:
            return replace(self.answer.started, options=event.options)
        if self._resumed_at is not None and isinstance(event, Token):
            return replace(event, seconds=self._resumed_at + event.seconds)
        return event


def flatten_to_turns(exchanges: Sequence[Exchange]) -> tuple[Turn, ...]:
    """What a model is sent. Reasoning stays out, and a question that got no answer stays in."""
    turns = []
    for exchange in exchanges:
        turns.append(exchange.question)
        if text := exchange.answer.text:
            turns.append(Turn.from_assistant(text))
    return tuple(turns)
