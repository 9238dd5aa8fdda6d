"""The rules of a blind round: a conversation whose columns are shuffled, and stay nameless until the vote."""

import hashlib
import json
import secrets
from dataclasses import replace

from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.history.item import RoundVote, VoteOutcome
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.defaults import fill_defaults

_UNFINISHED = (None, "stopped", "error")  # The `finish` of an answer that is still running, was stopped, or failed.


def shuffle_columns(conversation: Conversation, device_kind: str) -> None:
    """Put the columns in a random order, or refuse if two of them come to the same model and settings."""
    column_count = len(conversation.columns)
    distinct_keys = {_make_comparison_key(column, conversation.shared, device_kind) for column in conversation.columns}
    if len(distinct_keys) < column_count:
        raise UserError("Two columns are the same, so a vote would say nothing. Change one.")
    new_order = secrets.SystemRandom().sample(range(column_count), column_count)
    conversation.reorder_columns(new_order)


def can_vote(conversation: Conversation) -> bool:
    """Tell whether something was asked, and every column has finished every answer."""
    exchanges = [exchange for thread in conversation.threads for exchange in thread]
    return bool(exchanges) and all(exchange.answer.finish not in _UNFINISHED for exchange in exchanges)


def make_vote(conversation: Conversation, choice: str) -> RoundVote:
    """Return the vote on the answers so far. The choice is "tie", "all_bad" or the better column's position."""
    outcomes: dict[str, VoteOutcome] = {"tie": "tie", "all_bad": "all_bad"}
    for position in range(len(conversation.columns)):
        outcomes[str(position)] = "better"
    if not can_vote(conversation) or choice not in outcomes:
        raise UserError("There is nothing to vote on: every column must have answered.")
    outcome = outcomes[choice]
    return RoundVote(
        outcome=outcome,
        winner=int(choice) if outcome == "better" else None,
        turn_count=len(conversation),
        answers_digest=_digest_answers(conversation, len(conversation)),
    )


def is_vote_current(vote: RoundVote, conversation: Conversation) -> bool:
    """Tell whether the conversation still begins with the answers that the vote was cast on, in the same columns."""
    return vote.answers_digest == _digest_answers(conversation, vote.turn_count)


def _digest_answers(conversation: Conversation, turn_count: int) -> str:
    columns = [[_identify_answer(exchange) for exchange in thread[:turn_count]] for thread in conversation.threads]
    return hashlib.sha256(json.dumps(columns).encode()).hexdigest()


def _identify_answer(exchange: Exchange) -> list[str]:
    model = exchange.request.model if exchange.request else ""
    return [exchange.question.text, model, exchange.answer.text]


def _make_comparison_key(column: Column, shared_options: Options, device_kind: str) -> tuple[object, ...]:
    """Return a value that is equal for two columns that differ only in their seed, or in spelling out a default."""
    checkpoint = resolve(column.model)
    # The turns and the settings affect only the answer length, and cannot make it differ between columns of one model.
    options = fill_defaults(column.merge_options(shared_options), checkpoint, turns=(), settings=Settings())
    budget = checkpoint.resolve_budget(options.budget, device_kind)
    can_budget_rise = options.budget == "auto" and options.frames is not None
    other_options = replace(options, budget="auto", seed=None)  # Fixed values take these two out of the comparison.
    return column.model, column.four_bit, budget, can_budget_rise, other_options
