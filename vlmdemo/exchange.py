"""A question with its answer, and what it takes to draw that answer on the inputs."""

from dataclasses import dataclass, field

from vlmdemo.answer import Answer, Event, Started
from vlmdemo.checkpoints import resolve
from vlmdemo.conversation import Request, Turn
from vlmdemo.families.grounding import Grounding
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan
from vlmdemo.marks import Grounded


@dataclass(eq=False)
class Exchange:
    question: Turn
    answer: Answer = field(default_factory=Answer)
    error: str = ""
    request: Request | None = None  # once it has been sent
    visuals: tuple[Visual, ...] = ()  # all the conversation's inputs, as this answer's model got them
    grounding: Grounding = field(default_factory=Grounding)
    _read: tuple[int, Grounded] | None = None  # with the number of tokens that it was read from

    def add(self, event: Event) -> None:
        if isinstance(event, Started) and (request := self.request):
            checkpoint = resolve(request.model)
            self.visuals = tuple(plan(checkpoint.geometry, request.media, event.budget, request.options.pruning))
            self.grounding = checkpoint.family.grounding
        self.answer.add(event)

    @property
    def grounded(self) -> Grounded:
        count = len(self.answer.tokens)
        if self._read is None or self._read[0] != count:
            self._read = count, self.grounding.read(self.answer.text, self.visuals)
        return self._read[1]

    def kept(self, visual: Visual) -> bytes | None:
        """Which of an input's tokens survived pruning, if this answer's model got it cut this way."""
        masks = self.answer.started.kept if self.answer.started else ()
        return next((mask for each, mask in zip(self.visuals, masks, strict=False) if each == visual), None)
