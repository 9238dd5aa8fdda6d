"""When an answer's events are worth a redraw."""

import time
from collections.abc import Callable, Iterable, Iterator

from vlmdemo.chat.conversation import ExchangeEvent
from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.answer import Finished, Progress, Token

# Where the model has every core, whatever the server and a local browser spend on a redraw stalls it.
_PAUSE_S, _CROWDED_PAUSE_S = 0.06, 0.9
_MOST_SHARE = 0.25  # of the time, for redraws
_LONGEST_SILENCE_S = 2  # Gradio finds out that a page has gone only between two redraws
_BRIEF_PREFILL = 32  # tokens; over before a redraw could show it


def pace_redraws(
    steps: Iterable[ExchangeEvent], has_spare_core: bool, should_stop: Callable[[], bool]
) -> Iterator[None]:
    """The pause is timed from the end of a redraw, so that a slow one does not bring on the next."""
    pause = _PAUSE_S if has_spare_core else _CROWDED_PAUSE_S
    due, last_redraw = 0.0, time.monotonic()
    for exchange, event in steps:
        if should_stop():
            return
        began = time.monotonic()
        if isinstance(event, Token) and began >= due:
            yield
            last_redraw = time.monotonic()
            due = last_redraw + max(pause, (last_redraw - began) * (1 / _MOST_SHARE - 1))
        elif isinstance(event, Finished) or (
            isinstance(event, Progress) and (_is_worth_showing(exchange) or began > last_redraw + _LONGEST_SILENCE_S)
        ):
            yield
            last_redraw = time.monotonic()


def _is_worth_showing(exchange: Exchange) -> bool:
    """Return whether an answer's progress may last long enough to be seen."""
    started = exchange.answer.started
    return not started or started.prompt_tokens - started.reused_tokens > _BRIEF_PREFILL
