"""The menu under an answer that corrects its box format."""

import pytest

from tests.scripted_engine import MOLMO
from tests.support import CAT
from tests.ui.pages import Page, Server


@pytest.fixture(scope="module")
def server():
    return Server()


def test_a_correction_holds_for_its_model_and_for_no_other(server, tmp_path):
    server.engine.text = '[{"bbox_2d": [500, 0, 1000, 1000]}]'
    page = Page(server.start(tmp_path))
    page.ask("Where?", CAT)
    assert 'class="folded"' in page.transcript["turns"]["0"]["cells"][0]["format"]

    page.do("correct_box_format", turn=0, column=0, box_format="yxyx/1000")
    assert len(server.engine.requests) == 1
    assert "<option selected>yxyx/1000" in page.transcript["turns"]["0"]["cells"][0]["format"]
    page.ask("Again")
    boxes = [exchange.marks[0].points for exchange in page.item.conversation.threads[0]]
    assert boxes == [((0, 150), (451, 300))] * 2

    page.model = MOLMO
    page.ask("And you?")
    assert server.engine.requests[-1].options.box_format is None
    assert page.transcript["turns"]["2"]["cells"][0]["format"] == ""
