"""One model's side of a conversation. This, and never what the page displays, is what models are sent."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from vlmdemo.answer import Attention, Progress
from vlmdemo.checkpoints import resolve
from vlmdemo.conversation import Turn
from vlmdemo.engine.defaults import sampling_after_loop
from vlmdemo.errors import UserError
from vlmdemo.exchange import Exchange, history


@dataclass
class Look:
    """The attention for one token of an answer, or how far it is."""

    token: int
    progress: Progress = field(default_factory=lambda: Progress("Starting"))
    attention: Attention | None = None
    error: str = ""


@dataclass(eq=False)
class Entry(Exchange):
    """An exchange, with how the page shows it."""

    view: str = ""  # the prose, or one of `reply.VIEWS`
    look: Look | None = None
    foreign: bool = False  # from a saved file, by a model that is not on offer here
    drawn: tuple[Any, ...] = (None, "")  # its viewers, after what they were drawn from
    compared: tuple[Any, ...] = (None, "")  # likewise, its diff and overlay with other columns
    replaced: list["Entry"] = field(default_factory=list)  # by a retry or an edit; kept until this has an answer

    @classmethod
    def of(cls, exchange: Exchange) -> "Entry":
        return cls(**{each.name: getattr(exchange, each.name) for each in fields(exchange)})


class Thread:
    def __init__(self, exchanges: Iterable[Entry] = ()) -> None:
        self.exchanges = list(exchanges)

    def turns(self) -> tuple[Turn, ...]:
        return history(self.exchanges)

    def ask(self, question: Turn) -> None:
        self.exchanges.append(Entry(_checked(question)))

    def ask_again(self, at: int, text: str | None = None) -> None:
        """Replace an exchange and all that follow it."""
        old = self.entry(at)
        question = old.question if text is None else _checked(replace(old.question, text=text))
        self.exchanges[at:] = [Entry(question, replaced=old.replaced or self.exchanges[at:])]

    def continue_answer(self, length: int | None) -> None:
        last = self.entry(len(self.exchanges) - 1)
        if last.foreign or not last.can_continue:
            raise UserError("That answer cannot be continued. Retry it, or send a new message.")
        last.reopen(length)

    def resample(self, length: int | None) -> None:
        """Ask the last question again as it was asked, but with sampling that may get the model out of its loop."""
        at = len(self.exchanges) - 1
        if self.entry(at).foreign or not (request := self.entry(at).request):
            raise UserError("That answer's model is not on offer here. Choose another, and Retry.")
        sampling = sampling_after_loop(resolve(request.model))
        options = replace(request.options.with_sampling(sampling), seed=None, max_new_tokens=length)
        self.ask_again(at)
        self.exchanges[at].request = replace(request, options=options, answer_prefix=())

    def settle(self) -> None:
        """After an answer has ended. A retry that brought nothing gives the earlier answer back."""
        last = self.exchanges[-1]
        if last.answer.tokens:
            last.replaced = []
        elif len(last.replaced) == 1 and last.replaced[0].question == last.question and last.replaced[0].answer.tokens:
            self.exchanges[-1] = replace(last.replaced[0], error=last.error and f"The retry failed. {last.error}")
        elif last.error and any(each.answer.tokens for each in last.replaced):
            last.error += " Undo brings back what this edit replaced."

    def undo(self, at: int) -> Turn:
        undone = self.entry(at)
        self.exchanges[at:] = undone.replaced if any(each.answer.tokens for each in undone.replaced) else []
        return undone.question

    def entry(self, at: int) -> Entry:
        if not 0 <= at < len(self.exchanges):
            raise UserError("That message is no longer in the conversation.")
        return self.exchanges[at]


def _checked(question: Turn) -> Turn:
    if not question.text.strip() and not question.media and not question.task:
        raise UserError("Type a message or attach a file first.")
    return replace(question, text=question.text.strip())
