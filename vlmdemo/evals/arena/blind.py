"""A blind round: a conversation whose columns are shuffled, and stay nameless until the vote."""

import secrets
from dataclasses import replace

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.defaults import fill_defaults


def shuffle_columns(conversation: Conversation, device_kind: str) -> None:
    def resolved(column: Column) -> tuple[object, ...]:
        checkpoint = resolve(column.model)
        options = fill_defaults(column.merge_options(conversation.shared), checkpoint, (), Settings())
        budget = checkpoint.resolve_budget(options.budget, device_kind)
        return column.model, column.four_bit, budget, replace(options, budget="auto", seed=None)

    count = len(conversation.columns)
    if len(set(map(resolved, conversation.columns))) < count:
        raise UserError("Two columns are the same, so a vote would say nothing. Change one.")
    conversation.reorder_columns(secrets.SystemRandom().sample(range(count), count))


def can_vote(conversation: Conversation) -> bool:
    exchanges = [exchange for thread in conversation.threads for exchange in thread]
    return bool(exchanges) and all(e.answer.finish not in (None, "stopped", "error") for e in exchanges)
