"""The choices of one page are handled one after another, and never wait for those of another page."""

import threading

import gradio as gr
import pytest

from tests.serving import eventually, free_port
from vlmdemo.ui.server.gradio_patches import patch_gradio, take_turns_within_page


@pytest.fixture
def choices():
    """A page whose handler notes each choice as it starts, and holds the choice "slow" until `release` is set."""
    started, release = [], threading.Event()

    def choose(choice: str) -> str:
        started.append(choice)
        if choice == "slow":
            release.wait()
        return choice

    with gr.Blocks(analytics_enabled=False) as blocks:
        gr.api(choose, api_name="choose", **take_turns_within_page("choices"))
    blocks.queue(default_concurrency_limit=None)
    patch_gradio(blocks)
    blocks.launch(
        server_name="127.0.0.1", server_port=free_port(), prevent_thread_lock=True, quiet=True, ssr_mode=False
    )
    yield blocks, started, release
    release.set()
    blocks.close(verbose=False)


def test_a_slow_choice_holds_up_its_own_page_and_no_other(choices, connect):
    blocks, started, release = choices
    me, other = connect(blocks.local_url), connect(blocks.local_url)
    me.submit("slow", api_name="/choose")
    eventually(lambda: started)
    my_next = me.submit("my next", api_name="/choose")
    eventually(lambda: len(blocks._queue) == 1)

    assert other.submit("another's", api_name="/choose").result(timeout=30) == "another's"
    assert started == ["slow", "another's"]

    release.set()
    assert my_next.result(timeout=30) == "my next"
