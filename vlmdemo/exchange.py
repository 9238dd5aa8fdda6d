"""A question with its answer, and what it takes to draw that answer on the inputs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from vlmdemo.answer import Answer, Event, Finished, Started, Token
from vlmdemo.checkpoints import Checkpoint, resolve
from vlmdemo.conversation import Budget, Request, Turn
from vlmdemo.errors import UserError, first_line
from vlmdemo.families.family import Family
from vlmdemo.families.grounding import Grounding
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan
from vlmdemo.marks import Grounded

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Exchange:
    question: Turn
    answer: Answer = field(default_factory=Answer)
    error: str = ""
    request: Request | None = None  # once it has been sent
    visuals: tuple[Visual, ...] = ()  # all the conversation's inputs, as this answer's model got them
    family: Family | None = None
    _read: tuple[int, Grounded] | None = None  # with the number of tokens that it was read from
    _resumed_at: float | None = None  # the answer's time when it was last continued

    def add(self, event: Event) -> None:
        if self._resumed_at is not None and isinstance(event, Started) and self.answer.started:
            event = replace(self.answer.started, options=event.options)  # the prompt's figures are the first part's
        elif self._resumed_at is not None and isinstance(event, Token):
            event = replace(event, seconds=self._resumed_at + event.seconds)
        self.answer.add(event)
        if isinstance(event, Started) and self.request:
            self.lay_out(resolve(self.request.model))

    @property
    def can_continue(self) -> bool:
        """A server gives no token ids to go on from."""
        return self.answer.finish in ("length", "time", "stopped", "error") and bool(self.answer.token_ids)

    def reopen(self, length: int | None) -> None:
        """Make the request go on from the cut answer, for `length` more tokens, as it would have without the cut."""
        request, started, tokens = self.request, self.answer.started, self.answer.tokens
        assert request and started
        self._resumed_at, had = tokens[-1].seconds, len(tokens)
        # A cut may fall inside a character. Its first bytes are generated again, so that it is decoded whole.
        if tokens[-1].text[-1:] in ("", "\ufffd"):
            tokens.pop()
            while tokens and not tokens[-1].text:
                tokens.pop()
        length = length and length + had - len(tokens)
        budget: Budget = started.budget or "released"
        options = replace(started.options, budget=budget, seed=started.seed, max_new_tokens=length)
        self.request = replace(request, options=options, answer_prefix=tuple(self.answer.token_ids))
        self.answer.finish, self.error, self._read = None, "", None

    def lay_out(self, checkpoint: Checkpoint) -> None:
        request, started = self.request, self.answer.started
        assert request and started
        self.visuals = tuple(plan(checkpoint.geometry, request.media, started.budget, request.options.pruning))
        self.family = checkpoint.family

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Around the work of answering. A failure becomes `error`, and whatever ends it, what came so far stays."""
        try:
            yield
        except UserError as error:
            self.error = str(error)
        except Exception as error:
            log.exception("An answer from %s failed", self.request and self.request.model)
            self.error = f"The answer failed ({first_line(error)}). Retry, or choose another model."
        finally:
            if not self.answer.finish:
                self.answer.add(Finished("error" if self.error else "stopped"))

    @property
    def grounded(self) -> Grounded:
        count = len(self.answer.tokens)
        if self._read is None or self._read[0] != count:
            grounding = self.family.grounding if self.family else Grounding()
            self._read = count, grounding.read(self.answer.text, self.visuals)
        return self._read[1]

    def kept(self, visual: Visual) -> bytes | None:
        """Which of an input's tokens survived pruning, if this answer's model got it cut this way."""
        masks = self.answer.started.kept if self.answer.started else ()
        mask = next((mask for each, mask in zip(self.visuals, masks, strict=False) if each == visual), None)
        return mask if mask and len(mask) == visual.layout.visual_tokens else None


def history(exchanges: Sequence[Exchange]) -> tuple[Turn, ...]:
    """Reasoning stays out, and a question that got no answer stays in."""
    turns = []
    for exchange in exchanges:
        turns.append(exchange.question)
        if exchange.answer.text:
            turns.append(Turn("assistant", exchange.answer.text))
    return tuple(turns)
