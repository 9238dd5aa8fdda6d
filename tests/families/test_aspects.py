"""Whether a model has a layout is independent of who writes its prompt and of what runs it."""

import json
from dataclasses import dataclass

import pytest

from tests.support import CAT, ask, user
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.families.layout import Layout
from vlmdemo.families.other.layout import UnknownGeometry


@dataclass(frozen=True, kw_only=True)
class MeasuredGeometry(UnknownGeometry):
    """Stands for a layout that was measured from a processor: any picture becomes 8 × 8 tokens."""

    has_layout = True

    def lay_out_image(self, size, budget):
        return Layout.from_single_crop(size, (256, 256), token_side=32, setting=0)


@pytest.fixture
def measured_model(tmp_path, monkeypatch):
    """The folder of a model that belongs to no family, but has a layout."""
    monkeypatch.setattr(UnknownGeometry, "from_files", lambda files: MeasuredGeometry())
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llava"}))
    (folder / "tokenizer.json").write_text("{}")  # It cannot be loaded, so any attempt to build the prompt fails.
    return str(folder)


def test_a_layout_does_not_move_a_model_to_our_decoder(measured_model):
    checkpoint = resolve(measured_model)
    assert checkpoint.geometry.has_layout
    assert checkpoint.runner == "generate"
    assert checkpoint.why_no_attention


def test_a_model_on_a_server_can_have_a_layout_without_our_prompt(measured_model, fake_server, listing):
    engine = Engine(listing(fake_server.entry(measured_model)))
    answer = ask(engine, "far", user("What?", CAT))
    assert resolve("far").runner == "server"
    assert answer.text == "A cat."
    assert answer.started.visual_tokens == 64
