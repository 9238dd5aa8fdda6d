import json
import shutil

import pytest

from tests.scripted_engine import MOLMO, QWEN, ScriptedEngine
from tests.support import CAT, conversation_of, tags, talk, user
from vlmdemo.chat.history.item import Item
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Finished, Token
from vlmdemo.ui.chat.tiles_panel import render_tiles_panel
from vlmdemo.ui.compare.transcript import ComparisonTranscript
from vlmdemo.ui.parts.transcript import pacing
from vlmdemo.ui.parts.transcript.transcript import Transcript
from vlmdemo.ui.server.pages import TabState
from vlmdemo.ui.visitor import Visitor


def test_a_file_name_stays_text(tmp_path, engine):
    path = shutil.copy(CAT, tmp_path / '"><marquee>.png')
    conversation = talk(conversation_of(MOLMO), ScriptedEngine(), user("Hi", path))
    item = Item("chat", "", conversation)
    view = TabState(item.id, {"budget": "auto", "pruning": 0, "fields": "", "task": "", "four_bit": False}, MOLMO)
    html = Transcript(item).build_update()["turns"]["0"]["media"] + render_tiles_panel(
        Visitor(), view, conversation, Settings(), engine
    )
    assert "marquee" not in [tag for tag, _ in tags(html)]
    assert tags(html)[1][1]["alt"] == path.name


@pytest.mark.parametrize(("view", "models"), [(Transcript, [MOLMO]), (ComparisonTranscript, [MOLMO, QWEN])])
def test_an_update_for_one_turn_is_the_same_however_many_came_before(view, models):
    sizes = []
    for count in (10, 99):
        conversation = talk(conversation_of(*models), ScriptedEngine(), *[user("Hi")] * count)
        update = view(Item("chat", "", conversation)).build_update([count - 1])
        sizes.append(len(json.dumps(list(update["turns"].values()))))
    assert sizes[0] == sizes[1]


def test_a_slow_redraw_does_not_bring_on_the_next(monkeypatch):
    clock, exchange = [0.0], talk(conversation_of(MOLMO), ScriptedEngine(), user("Hi")).threads[0][0]
    monkeypatch.setattr(pacing, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def steps():
        for _ in range(1000):
            clock[0] += 0.01
            yield exchange, Token(0, "a", 0.0)
        yield exchange, Finished("stop")

    for _ in pacing.pace_redraws(steps(), has_spare_core=True, should_stop=lambda: False):
        clock[0] += 0.2
    assert clock[0] < 10 * 1.4
