"""A conversion in the transcript. The reading view itself is tested in tests/views/test_reading.py."""

import json
from dataclasses import replace

import pytest

from tests.scripted_engine import MOLMO, QWEN, ScriptedEngine
from tests.support import CAT, conversation_of, talk, user
from tests.ui.text_pdf import write_text_pdf
from vlmdemo.chat.history.item import Item
from vlmdemo.ui.compare.transcript import ComparisonTranscript
from vlmdemo.ui.parts.reply import document
from vlmdemo.ui.parts.transcript.transcript import Transcript

LINE = "The harbour handled 4120 ships during the winter"
DOCTAGS = "<doctag><text><loc_40><loc_40><loc_460><loc_80>{}</text></doctag>"


def converting(path):
    return replace(user("", path), task="markdown")


def draw_first_cell(question, text):
    conversation = talk(conversation_of(QWEN), ScriptedEngine(text), question)
    cell = Transcript(Item("chat", "", conversation)).build_update()["turns"]["0"]["cells"][0]
    return cell | {"answer": "".join(cell["answer"])}


def test_a_wrong_number_is_named_and_marked_on_both_sides(tmp_path):
    path = write_text_pdf(tmp_path / "port.pdf", [[LINE]])
    cell = draw_first_cell(converting(path), LINE.replace("4120", "4720"))
    assert "1 number lost</b> (<bdi>4120</bdi>)" in cell["check"]
    assert "1 number invented</b> (<bdi>4720</bdi>)" in cell["check"]
    assert "reading-lost" in cell["answer"]
    assert ">4720</mark>" in cell["answer"]


def test_a_hidden_text_layer_is_called_weaker(tmp_path):
    path = write_text_pdf(tmp_path / "scan.pdf", [[LINE]], is_hidden=True)
    assert "OCR layer, a weaker reference" in draw_first_cell(converting(path), LINE)["check"]


def test_a_picture_says_that_it_is_not_checked():
    assert "Not checked" in draw_first_cell(converting(CAT), "A cat")["check"]


def test_doctags_for_a_typed_prompt_get_the_view_and_copy_as_markdown():
    cell = draw_first_cell(user("Convert this page to docling.", CAT), DOCTAGS.format("A cat"))
    assert '<i data-block="0"' in cell["answer"]
    assert cell["raw"].strip() == "A cat"


@pytest.mark.parametrize(("view", "models"), [(Transcript, [QWEN]), (ComparisonTranscript, [QWEN, MOLMO])])
def test_a_redraw_holds_few_pages_and_each_is_checked_once(view, models, tmp_path, monkeypatch):
    checked, check = [], document.check_document
    monkeypatch.setattr(document, "check_document", lambda *arguments: checked.append(1) or check(*arguments))
    conversation = conversation_of(*models)
    conversation.ask(converting(write_text_pdf(tmp_path / "long.pdf", [[LINE]] * 12)))
    item = Item("chat", "", conversation)
    renderer, shown, turn_counts = view(item), {}, []
    for _ in conversation.run(ScriptedEngine(LINE)):
        update = renderer.build_update(range(12), busy=True)
        shown |= update["turns"]
        turn_counts.append(len(update["turns"]))
    assert max(turn_counts[25:]) <= 5
    assert json.dumps(shown) == json.dumps(view(item).build_update(busy=True)["turns"])
    assert len(checked) == 12 * len(models)


def test_a_blind_round_shows_neither_tags_nor_boxes_nor_early_pages(tmp_path):
    question = converting(write_text_pdf(tmp_path / "port.pdf", [[LINE]] * 2))
    item = Item("comparison", "", talk(conversation_of(QWEN, MOLMO), ScriptedEngine(DOCTAGS.format(LINE)), question))
    item.state.round.secret = True
    assert "harbour" not in json.dumps(ComparisonTranscript(item).build_update(busy=True))
    answer = ComparisonTranscript(item).build_update()["turns"]["1"]["cells"][0]["answer"]
    assert LINE in answer
    assert "loc_" not in answer
    assert "<i " not in answer
