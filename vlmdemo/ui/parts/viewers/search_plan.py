"""What a search of a clip will do, as the page says it before the message is sent."""

from collections.abc import Sequence
from html import escape

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.moments.search import prepare_search
from vlmdemo.families.request import Turn
from vlmdemo.media import Media
from vlmdemo.ui.widgets import render_problem


def list_search_turns(conversation: Conversation, draft_media: Sequence[Media]) -> list[Turn]:
    """Return as much of a draft's request as its plan depends on: the earlier questions, and the draft's files."""
    return [*conversation.questions, Turn.from_user("", draft_media, "when")]


def render_search_plan(turns: Sequence[Turn], column: Column, shared: Options, visitor_id: str, engine: Engine) -> str:
    """Return a paragraph on how a column would search the latest clip of these turns, or on why it cannot."""
    try:
        request = column.make_request(turns, shared, visitor_id)
        plan = prepare_search(request, resolve(column.model), engine.device).plan
    except UserError as error:
        return render_problem(error)
    return f'<p class="search-plan"><b>{escape(column.title)}</b>: {escape(plan.describe())}</p>'
