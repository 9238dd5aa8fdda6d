"""Decides when a streaming answer is worth a redraw, since drawing every token would slow the model down."""

import time
from collections.abc import Callable, Iterable, Iterator

from vlmdemo.chat.conversation import ExchangeEvent
from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.answer import Finished, Progress, Scan, Token

_MIN_PAUSE_S = 0.06  # between two redraws for tokens, or for a search's checks
# Where the model uses every core, whatever the server and a local browser spend on a redraw stalls it.
_MIN_PAUSE_WITHOUT_SPARE_CORE_S = 0.9
_PAUSE_TO_REDRAW_RATIO = 3  # so that redraws take at most a quarter of the time
_MAX_SILENCE_S = 2  # Gradio finds out that a page has closed only between two redraws
_BRIEF_PREFILL_TOKENS = 32  # a prefill this short is over before a redraw could show its progress


def pace_redraws(
    events: Iterable[ExchangeEvent], has_spare_core: bool, should_stop: Callable[[], bool]
) -> Iterator[None]:
    """Consume the answers' events, and yield whenever the caller should redraw.

    The pause is timed from the end of a redraw, so that a slow redraw is not followed at once by the next.
    """
    min_pause_s = _MIN_PAUSE_S if has_spare_core else _MIN_PAUSE_WITHOUT_SPARE_CORE_S
    next_token_redraw_at = 0.0
    last_redraw_at = time.monotonic()
    for exchange, event in events:
        if should_stop():
            return
        now = time.monotonic()
        # A search reports progress several times for each frame, so that is paced as its checks are.
        is_paced = isinstance(event, Token | Scan) or (isinstance(event, Progress) and exchange.answer.scan is not None)
        if is_paced:
            should_redraw = now >= next_token_redraw_at
        elif isinstance(event, Progress):
            should_redraw = _is_progress_worth_showing(exchange) or now > last_redraw_at + _MAX_SILENCE_S
        else:
            should_redraw = isinstance(event, Finished)
        if not should_redraw:
            continue

        yield
        last_redraw_at = time.monotonic()
        if is_paced:
            redraw_s = last_redraw_at - now
            next_token_redraw_at = last_redraw_at + max(min_pause_s, redraw_s * _PAUSE_TO_REDRAW_RATIO)


def _is_progress_worth_showing(exchange: Exchange) -> bool:
    """Return whether the step that an answer is waiting for may last long enough to be seen."""
    started = exchange.answer.started
    if started is None:
        return True
    prefill_tokens = started.prompt_tokens - started.reused_tokens
    return prefill_tokens > _BRIEF_PREFILL_TOKENS
