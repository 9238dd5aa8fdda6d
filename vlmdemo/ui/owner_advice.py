"""Keeps advice that only a server's owner can follow out of the messages that its guests see.

The engine words an error for whoever runs it, as in "Shorten it, or raise VLMDEMO_MAX_PROMPT_CHARS." A guest gets
"Shorten it." `model_picker.py` says who is a guest.
"""

import re
from collections.abc import Callable
from weakref import WeakKeyDictionary

import gradio as gr
from gradio.context import LocalContext

_VARIABLE = r"\b(?:VLMDEMO_[A-Z_]+|HF_HOME|HF_TOKEN|CUDA_VISIBLE_DEVICES)\b"
_ALTERNATIVE = re.compile(rf", or raise {_VARIABLE}")
_OWNERS_MATTER = re.compile(rf"{_VARIABLE}|pip install|in the settings file")
_SENTENCE_BREAK = re.compile(r"(?<=\.) (?=[A-Z])")

_owner_checks: WeakKeyDictionary[gr.Blocks, Callable[[], bool]] = WeakKeyDictionary()


def register_owner_check(blocks: gr.Blocks, is_owner: Callable[[], bool]) -> None:
    """Say how to tell whether an event of this page comes from the owner."""
    _owner_checks[blocks] = is_owner


def word_for_visitor(message: str) -> str:
    """Return a message as the sender of the current event should see it."""
    blocks = LocalContext.blocks.get(None)
    is_guest = blocks is not None and blocks in _owner_checks and not _owner_checks[blocks]()
    return remove_owner_advice(message) if is_guest else message


def remove_owner_advice(message: str) -> str:
    """Return a message without its advice for the owner. The first sentence stays, since it names the cause."""
    cause, *advice = _SENTENCE_BREAK.split(_ALTERNATIVE.sub("", message))
    guests_advice = [sentence for sentence in advice if not _OWNERS_MATTER.search(sentence)]
    return " ".join([cause, *guests_advice])
