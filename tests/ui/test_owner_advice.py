"""What a guest is told, of a message that was worded for the server's owner."""

import ast
import re

import pytest

from tests.support import ROOT
from vlmdemo.core.errors import UserError
from vlmdemo.core.owner_advice import remove_owner_advice, wording_for
from vlmdemo.ui.widgets import render_problem


@pytest.mark.parametrize(
    ("message", "for_guest"),
    [
        ("It is too long. Shorten it, or raise VLMDEMO_MAX_PROMPT_CHARS.", "It is too long. Shorten it."),
        ("It overflowed in float16. Set VLMDEMO_DTYPE=float32 and start again.", "It overflowed in float16."),
        ("HF_TOKEN.png is damaged. Export it again.", "HF_TOKEN.png is damaged. Export it again."),
    ],
)
def test_the_cause_and_the_guests_own_remedy_stay(message, for_guest):
    assert remove_owner_advice(message) == for_guest


@pytest.mark.parametrize("is_owner", [True, False])
def test_only_the_owner_is_told_of_a_variable(is_owner):
    message = "It is too long. Trim it, or raise VLMDEMO_MAX_MINUTES."
    error = UserError(message)
    with wording_for(guest=not is_owner):
        assert ("VLMDEMO_MAX_MINUTES" in render_problem(message)) == is_owner
        assert ("VLMDEMO_MAX_MINUTES" in str(error)) == is_owner
    assert str(error) == message


def list_texts(node):
    """Yield each string in a module's code but the docstrings, with an X for each value that is filled in."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "X" for part in node.values)
    elif isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from list_texts(child)


def test_no_message_names_a_variable_where_a_guest_would_still_read_it():
    # These speak only to whoever starts the server, or sets up its proxy.
    for_owner = [ROOT / "vlmdemo" / name for name in ("cli", "core/settings", "ui/server/access.py")]
    paths = [path for path in (ROOT / "vlmdemo").rglob("*.py") if not any(map(path.is_relative_to, for_owner))]
    texts = [text for path in paths for text in list_texts(ast.parse(path.read_text(encoding="utf-8")))]
    variable = re.compile(r"\b(VLMDEMO|HF|CUDA)_[A-Z]")
    messages = [text for text in texts if " " in text and variable.search(text)]
    assert len(messages) > 20
    for_guests = [remove_owner_advice(f"It failed. {text}" if text.startswith("Free ") else text) for text in messages]
    assert [text for text in for_guests if variable.search(text)] == []
