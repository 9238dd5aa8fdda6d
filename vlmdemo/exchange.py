"""A question with its answer, and what it takes to draw that answer on the inputs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from vlmdemo.answer import Answer, Event, Finished, Started
from vlmdemo.checkpoints import Checkpoint, resolve
from vlmdemo.conversation import Request, Turn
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

    def add(self, event: Event) -> None:
        self.answer.add(event)
        if isinstance(event, Started) and self.request:
            self.lay_out(resolve(self.request.model))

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
