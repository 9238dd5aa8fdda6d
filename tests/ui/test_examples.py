"""Which examples an empty chat offers, and on which model each runs."""

import pytest

from tests.scripted_engine import MOLMO
from tests.support import ROOT, SMOLVLM
from tests.ui.pages import Page, Server
from vlmdemo.core.settings import Settings, load_settings
from vlmdemo.families.catalog import DOCUMENT_MODEL
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.parts.transcript.examples import EXAMPLES, list_chat_examples

QWEN = "Qwen/Qwen3-VL-2B-Instruct"


def list_cards(engine, models, chosen):
    picker = ModelPicker(Settings(host="0.0.0.0", models=tuple(models)), engine.pool)
    return {EXAMPLES[int(index)].title: note for index, note in list_chat_examples(chosen, picker).items()}


def test_the_cpu_space_offers_the_three_strengths(engine):
    models = load_settings(ROOT / "deploy" / "cpu.toml").listed
    assert list_cards(engine, models, SMOLVLM) == {
        "Look closer": "",
        "Page to Markdown": "Switches to granite-docling-258M",
        "Find the moment": "",
    }


def test_a_model_for_documents_hands_the_other_examples_back_to_the_default(engine):
    assert list_cards(engine, [SMOLVLM, DOCUMENT_MODEL], DOCUMENT_MODEL) == {
        "Look closer": "Switches to SmolVLM-256M-Instruct",
        "Page to Markdown": "",
        "Find the moment": "Switches to SmolVLM-256M-Instruct",
    }


@pytest.mark.parametrize(
    ("model", "titles"),
    [
        (SMOLVLM, ["Look closer", "Find the moment", "Chart"]),
        (QWEN, ["Look closer", "Page to Markdown", "Find the moment", "Point", "Draw boxes", "Chart"]),
        (DOCUMENT_MODEL, ["Page to Markdown"]),
    ],
)
def test_a_server_with_one_model_offers_only_what_that_can_do(engine, model, titles):
    assert list_cards(engine, [model], model) == dict.fromkeys(titles, "")


def test_a_new_chat_is_on_the_model_that_an_example_switched_from(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    monkeypatch.setattr("vlmdemo.ui.chat.tab.choose_example_model", lambda *_: MOLMO)
    page = Page(Server().start(tmp_path / "data"))
    page.do("handle_action", do="example", at=len(EXAMPLES) - 1)
    assert page.model == MOLMO
    page.do("start_new_conversation")
    assert page.model == QWEN
