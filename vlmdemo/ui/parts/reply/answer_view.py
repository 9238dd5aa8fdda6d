"""Which view of an answer the page shows, and working out its attention."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.answer import Attention, Progress
from vlmdemo.engine.engine import Engine

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class AnswerView:
    name: str = ""  # the prose, or one of `reply.VIEWS`
    token: int | None = None  # whose attention is wanted
    relative: bool = False  # divided by a neutral prompt's
    progress: Progress | None = None
    attention: Attention | None = None
    error: str = ""


_PROSE, _views = AnswerView(), WeakKeyDictionary[Exchange, AnswerView]()


def get_view(exchange: Exchange) -> AnswerView:
    return _views.get(exchange, _PROSE)


def change_view(exchange: Exchange, view: AnswerView, engine: Engine, visitor: str) -> Iterator[None]:
    """Yields for each redraw. With a token, it works out that token's attention."""
    if view.token is not None and not (exchange.answer.started and 0 <= view.token < len(exchange.answer.tokens)):
        view = replace(view, token=None)
    _views[exchange], token = view, view.token
    yield
    if token is None:
        return
    try:
        request = replace(exchange.shown_request, visitor=visitor)
        with closing(engine.compute_attention(request, exchange.answer.token_ids[:token], view.relative)) as events:
            for event in events:
                if get_view(exchange) is not view:  # another word has been chosen since
                    return
                if isinstance(event, Progress):
                    view = _views[exchange] = replace(view, progress=event)
                    yield
                else:
                    event.check_fits(exchange.visuals)
                    view = _views[exchange] = replace(view, attention=event)
    except UserError as error:
        _views[exchange] = replace(view, error=str(error))
    except Exception as error:
        log.exception("Working out attention failed")
        _views[exchange] = replace(view, error=f"The attention could not be worked out ({first_line(error)}).")
    yield
