"""The drawing of a conversation."""

from typing import NamedTuple


class ConversationIds(NamedTuple):
    """The HTML ids of a conversation's components."""

    transcript: str
    tasks: str
    message: str
