"""A blind round: a conversation whose columns are shuffled, and stay nameless until the vote."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.defaults import with_defaults
from vlmdemo.evals.arena.names import names_of

# What may follow a name and belongs to it, as in Qwen2.5-VL or Gemma 3n. A longer number, such as a year, does not.
_VERSION = r"(?:[\d-][A-Za-z\d_.-]{0,40}[A-Za-z\d]|\d| \d(?:\.\d)?[a-z]?\b(?![.,]?\d))?"


def shuffle(conversation: Conversation, device_kind: str) -> None:
    def resolved(column: Column) -> tuple[object, ...]:
        checkpoint = resolve(column.model)
        options = with_defaults(column.options(conversation.shared), checkpoint, (), Settings())
        budget = checkpoint.budget(options.budget, device_kind)
        return column.model, column.four_bit, budget, replace(options, budget="auto", seed=None)

    count = len(conversation.columns)
    if len(set(map(resolved, conversation.columns))) < count:
        raise UserError("Two columns are the same, so a vote would say nothing. Change one.")
    conversation.reorder_columns(secrets.SystemRandom().sample(range(count), count))


def can_vote(conversation: Conversation) -> bool:
    exchanges = [exchange for thread in conversation.threads for exchange in thread]
    return bool(exchanges) and all(e.answer.finish not in (None, "stopped", "error") for e in exchanges)


def masked(text: str, rivals: Sequence[Exchange]) -> str:
    """Return the text without the names of the round's models and makers, since models introduce themselves."""
    names = {name for rival in rivals for name in names_of(rival)}
    if not names:
        return text
    longest_first = sorted(names, key=len, reverse=True)
    any_name = "|".join(re.escape(name).replace(r"\ ", "[ -]?") for name in longest_first)
    return re.sub(rf"(?<![A-Za-z])(?:{any_name}){_VERSION}(?![A-Za-z])", "[name]", text, flags=re.IGNORECASE)
