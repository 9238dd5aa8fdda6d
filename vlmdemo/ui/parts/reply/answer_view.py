"""Which view of an answer the page shows, such as its prose, its raw text or its attention.

The chosen view is kept in memory beside its exchange, and is never stored. The attention view also holds the attention
map, which is computed only when the visitor chooses a token.
"""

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
    """One way to show an answer. Views compare by identity, so each new one causes a redraw."""

    name: str = ""  # one of `buttons.VIEW_BUTTONS`, or "" for the prose

    # The rest is for the attention view.
    token_index: int | None = None  # the token of the answer whose attention is wanted
    is_relative: bool = False  # whether the attention is divided by that for a neutral prompt
    progress: Progress | None = None  # while the attention is being computed
    attention: Attention | None = None
    error: str = ""


PROSE_VIEW = AnswerView()

_views: WeakKeyDictionary[Exchange, AnswerView] = WeakKeyDictionary()


def get_view(exchange: Exchange) -> AnswerView:
    return _views.get(exchange, PROSE_VIEW)


def change_view(exchange: Exchange, view: AnswerView, engine: Engine, visitor_id: str) -> Iterator[None]:
    """Switch an answer to a view, and compute the attention if it names a token. Yield whenever a redraw is due."""
    answer = exchange.answer
    if view.token_index is not None:
        has_token = answer.started is not None and 0 <= view.token_index < len(answer.tokens)
        if not has_token:
            view = replace(view, token_index=None)
    _views[exchange] = view
    yield
    if view.token_index is None:
        return

    try:
        # After a closer look, the text on show may answer a request about one region, and not `exchange.request`.
        request = replace(exchange.shown_request, visitor=visitor_id)
        preceding_token_ids = exchange.answer.token_ids[: view.token_index]
        with closing(engine.compute_attention(request, preceding_token_ids, view.is_relative)) as events:
            for event in events:
                if get_view(exchange) is not view:  # the visitor has chosen another token or view since
                    return
                if isinstance(event, Progress):
                    view = replace(view, progress=event)
                    _views[exchange] = view
                    yield
                else:
                    event.check_matches(exchange.visuals)
                    view = replace(view, attention=event)
                    _views[exchange] = view
    except UserError as error:
        _views[exchange] = replace(view, error=str(error))
    except Exception as error:
        log.exception("Working out attention failed")
        _views[exchange] = replace(view, error=f"The attention could not be worked out ({first_line(error)}).")
    yield
