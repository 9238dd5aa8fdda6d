"""Whether a model has a layout is independent of who writes its prompt and of what runs it."""

import pytest

from tests import processors
from tests.support import CAT, ask, user
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine


@pytest.fixture
def measured_model(tmp_path):
    """The folder of a model that belongs to no family, but has a layout."""
    folder = processors.write_settings_files("squashed", tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")  # It cannot be loaded, so any attempt to build the prompt fails.
    return folder


def test_a_layout_does_not_move_a_model_to_our_decoder(measured_model):
    checkpoint = resolve(measured_model)
    assert checkpoint.geometry.lay_out_image((640, 480), None).basis == "measured"
    assert checkpoint.runner == "generate"
    assert checkpoint.why_no_attention


def test_a_model_on_a_server_can_have_a_layout_without_our_prompt(measured_model, fake_server, listing):
    engine = Engine(listing(fake_server.entry(measured_model)))
    answer = ask(engine, "far", user("What?", CAT))
    assert resolve("far").runner == "server"
    assert answer.text == "A cat."
    assert answer.started.visual_tokens == 64
