"""When an answer's events are worth a redraw."""

import time
from collections.abc import Callable, Iterable, Iterator

from vlmdemo.answer import Finished, Progress, Token
from vlmdemo.chat.conversation import Step

# Where the model has every core, whatever the server and a local browser spend on a redraw stalls it.
_PAUSE_S, _CROWDED_PAUSE_S = 0.06, 0.9
_MOST_SHARE = 0.25  # of the time, for redraws
_BRIEF_PREFILL = 32  # tokens; over before a redraw could show it


def redraws(steps: Iterable[Step], has_spare_core: bool, stopped: Callable[[], bool]) -> Iterator[None]:
    """The pause is timed from the end of a redraw, so that a slow one does not bring on the next."""
    pause, due = _PAUSE_S if has_spare_core else _CROWDED_PAUSE_S, 0.0
    for exchange, event in steps:
        if stopped():
            return
        started, began = exchange.answer.started, time.monotonic()
        if isinstance(event, Token) and began >= due:
            yield
            due = time.monotonic() + max(pause, (time.monotonic() - began) * (1 / _MOST_SHARE - 1))
        elif isinstance(event, Finished) or (
            isinstance(event, Progress)
            and (not started or started.prompt_tokens - started.reused_tokens > _BRIEF_PREFILL)
        ):
            yield
