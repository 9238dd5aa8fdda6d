"""Keeps advice that only a server's owner can follow out of the messages that its guests see.

An error is worded for whoever runs vlmdemo, as in "Shorten it, or raise VLMDEMO_MAX_PROMPT_CHARS." A guest gets
"Shorten it." So name a variable only in a sentence after the first, and put the guest's own remedy before ", or raise".
`ui/server/guests.py` says which work is done for a guest. Commands and the Python API always work for the owner.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_VARIABLE = r"\b(?:(?:VLMDEMO|HF)_[A-Z_]+|CUDA_VISIBLE_DEVICES)\b"
_ALTERNATIVE = re.compile(rf", or raise {_VARIABLE}")
_OWNERS_MATTER = re.compile(rf"{_VARIABLE}|pip install|in the settings file")
_SENTENCE_BREAK = re.compile(r"(?<=\.) (?=[A-Z])")

_is_for_guest = ContextVar("is_for_guest", default=False)


@contextmanager
def wording_for(*, guest: bool) -> Iterator[None]:
    """Word the messages of this block, and of the threads that copy its context, for a guest or for the owner."""
    token = _is_for_guest.set(guest)
    try:
        yield
    finally:
        _is_for_guest.reset(token)


def word_for_visitor(message: str) -> str:
    """Return a message as the sender of the current request should see it."""
    return remove_owner_advice(message) if _is_for_guest.get() else message


def remove_owner_advice(message: str) -> str:
    """Return a message without its advice for the owner. The first sentence stays, since it names the cause."""
    cause, *advice = _SENTENCE_BREAK.split(_ALTERNATIVE.sub("", message))
    guests_advice = [sentence for sentence in advice if not _OWNERS_MATTER.search(sentence)]
    return " ".join([cause, *guests_advice])
