"""Feed an engine's events into a session, at the pace the page can show them."""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from vlmdemo.answer import Attention, Event, Progress, Token
from vlmdemo.conversation import Request
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError, first_line
from vlmdemo.ui.session import Session
from vlmdemo.ui.thread import Entry, Look

# Where the model has every core, whatever the server and a local browser spend on a redraw stalls it.
_REDRAW_S, _CROWDED_REDRAW_S = 0.06, 0.9
_TILES_FIRST_S = 0.4  # for the browser to fetch and draw the tile view
_BRIEF_PREFILL = 32  # tokens; over before a redraw could show it

log = logging.getLogger(__name__)


def answer(
    entry: Entry, engine: Engine, events: Generator[Event, None, None], stopped: Callable[[], bool]
) -> Generator[None, None, None]:
    """Fill in an exchange from the events of its request, yielding whenever it is worth redrawing."""
    assert entry.request is not None
    request, drawn = entry.request, 0.0
    pause = _REDRAW_S if engine.device.has_spare_core else _CROWDED_REDRAW_S
    with entry.ending(), closing(events):
        for event in events:
            entry.add(event)
            if stopped():
                break
            if isinstance(event, Progress):
                started = entry.answer.started
                if not started or started.prompt_tokens - started.reused_tokens > _BRIEF_PREFILL:
                    yield
            elif isinstance(event, Token) and time.monotonic() - drawn >= pause:
                drawn = time.monotonic()
                yield
    if any(entry.error.startswith(item.path.name) for item in request.media):
        entry.error += " To go on, undo the message that holds it."


def show(entry: Entry, engine: Engine, view: str, token: int | None) -> Iterator[None]:
    """Change how an answer is shown, yielding for each redraw. With a token, work out its attention."""
    entry.view, entry.look = view, None
    if token is None or entry.request is None or entry.foreign or not 0 <= token < len(entry.answer.tokens):
        yield
        return
    look = entry.look = Look(token)
    yield
    try:
        with closing(engine.attention(entry.request, entry.answer.token_ids[:token])) as events:
            for event in events:
                if entry.look is not look:  # another word has been chosen since
                    return
                if isinstance(event, Attention):
                    look.attention = event
                else:
                    look.progress = event
                    yield
    except UserError as error:
        look.error = str(error)
    except Exception as error:
        log.exception("Attention in %s failed", entry.request.model)
        look.error = f"The attention could not be worked out ({first_line(error)})."
    yield


def readiness(session: Session, engine: Engine, next_request: Callable[[], Request]) -> Iterator[str]:
    """Work ahead, if there are media to work on, and yield how far that is."""
    ready = False
    time.sleep(0 if engine.device.has_spare_core else _TILES_FIRST_S)
    try:
        request = next_request()
        # After Stop, only a new file starts the work again.
        if not session.busy.locked() and (request.turns[-1].media if session.stop_asked else request.media):
            ready = yield from _messages(engine.prepare(request))
        else:
            engine.drop_prepared(session.id)
    except UserError:
        engine.drop_prepared(session.id)  # the tile view or the answer will say what is wrong
    except Exception:
        log.exception("Working ahead for %s failed", session.model)
    yield "Ready for your question" if ready else ""


def _messages(steps: Generator[Progress, None, bool]) -> Generator[str, None, bool]:
    with closing(steps):
        while True:
            try:
                yield next(steps).message
            except StopIteration as end:
                return end.value
