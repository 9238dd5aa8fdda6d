"""One visitor's chat. This, and never what the page displays, is what models are sent."""

import threading
from dataclasses import dataclass, field

from vlmdemo.answer import Answer
from vlmdemo.conversation import Turn
from vlmdemo.media import Media, open_media
from vlmdemo.settings import Settings


@dataclass
class Exchange:
    question: Turn
    answer: Answer = field(default_factory=Answer)
    error: str = ""


class Session:
    def __init__(self, model: str) -> None:
        self.model = model
        self.exchanges: list[Exchange] = []
        self.own_models: list[str] = []  # ids that this visitor typed
        self.stop_asked = False
        self.busy = threading.Lock()  # held while an answer is under way
        self._opened: dict[str, list[Media]] = {}

    def __deepcopy__(self, memo: object) -> "Session":
        """Gradio starts each visitor on a copy of the initial state."""
        return Session(self.model)

    def open(self, path: str, settings: Settings) -> list[Media]:
        if path not in self._opened:
            self._opened[path] = open_media(path, settings)
        return self._opened[path]

    def turns(self) -> tuple[Turn, ...]:
        """Reasoning stays out, and a question that got no answer stays in."""
        turns = []
        for exchange in self.exchanges:
            turns.append(exchange.question)
            if exchange.answer.text:
                turns.append(Turn("assistant", exchange.answer.text))
        return tuple(turns)
