"""A blind round: a conversation whose columns are shuffled, and stay nameless until the vote."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.exchange import Exchange
from vlmdemo.checkpoints import resolve, short_name
from vlmdemo.engine.defaults import with_defaults
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings


def shuffle(conversation: Conversation, device_kind: str) -> None:
    def resolved(column: Column) -> tuple[object, ...]:
        checkpoint = resolve(column.model)
        options = with_defaults(column.options(conversation.shared), checkpoint, (), Settings())
        budget = checkpoint.budget(options.budget, device_kind)
        return column.model, column.four_bit, budget, replace(options, budget="auto", seed=None)

    count = len(conversation.columns)
    if len(set(map(resolved, conversation.columns))) < count:
        raise UserError("Two columns are the same, so a vote would say nothing. Change one.")
    conversation.keep_columns(secrets.SystemRandom().sample(range(count), count))


def can_vote(conversation: Conversation) -> bool:
    exchanges = [exchange for thread in conversation.threads for exchange in thread]
    return bool(exchanges) and all(e.answer.finish not in (None, "stopped", "error") and not e.error for e in exchanges)


def masked(text: str, rivals: Sequence[Exchange]) -> str:
    """Models introduce themselves, so the names of the round's models and makers are taken out."""
    names = [re.escape(short_name(each.request.model)) for each in rivals if each.request]
    names += [rf"{name}(?:[\d-][\w.-]*\w|\d)?" for each in rivals if each.family for name in each.family.aliases]
    return re.sub(rf"(?<![A-Za-z])(?:{'|'.join(names)})(?![A-Za-z])", "[name]", text, flags=re.IGNORECASE)
