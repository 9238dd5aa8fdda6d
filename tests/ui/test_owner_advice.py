"""What a guest is told, of a message that was worded for the server's owner."""

import contextvars

import gradio as gr
import pytest
from gradio.context import LocalContext

from vlmdemo.ui.owner_advice import register_owner_check, remove_owner_advice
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
    blocks = gr.Blocks(analytics_enabled=False)
    register_owner_check(blocks, lambda: is_owner)
    event_context = contextvars.copy_context()
    event_context.run(LocalContext.blocks.set, blocks)
    html = event_context.run(render_problem, "It is too long. Trim it, or raise VLMDEMO_MAX_MINUTES.")
    assert ("VLMDEMO_MAX_MINUTES" in html) == is_owner
