"""What the page shows under a viewer."""

from tests.scripted_engine import QWEN
from tests.support import CAT
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.media import open_media
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, render_remarks


def test_the_page_calls_the_released_setting_as_its_budget_control_does():
    visual = LayoutSettings(resolve(QWEN), budget=16).plan(open_media(CAT)[0])
    assert "Below the released setting" in visual.notes[0].text
    assert "Below the model’s default" in render_remarks(visual)
