"""What the page shows under a viewer."""

from tests.scripted_engine import MOLMO, QWEN, ScriptedEngine
from tests.support import CAT, clip_of, conversation_of, picture_of, talk, user
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.families.request import Turn
from vlmdemo.media import Region, cut_region, open_media
from vlmdemo.ui.chat.tiles_panel import render_tiles_panel
from vlmdemo.ui.parts.viewers import viewers
from vlmdemo.ui.parts.viewers.suggestions import render_clip_suggestion, render_lineup_suggestion
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings, render_remarks
from vlmdemo.ui.server.pages import TabState
from vlmdemo.ui.visitor import Visitor


def test_the_page_calls_the_released_setting_as_its_budget_control_does():
    visual = LayoutSettings(resolve(QWEN), budget=16).plan(open_media(CAT)[0])
    assert "Below the released setting" in visual.notes[0].text
    assert "Below full detail" in render_remarks(visual)


def test_only_the_gravest_warning_is_outside_the_fold():
    visual = LayoutSettings(resolve(MOLMO), budget=324).plan(clip_of((2000, 500), 10, 601))
    shown, folded = render_remarks(visual, render_clip_suggestion(visual)).split("<details")
    assert shown.count('class="warn"') == 1
    assert "without a frame" in shown
    assert 'data-pick="frames 0" value="16"' in shown
    assert "Shrunk" in folded
    assert "Stretched" in folded


def test_squashing_an_ordinary_photo_to_a_square_is_not_remarked_on():
    layout_settings = LayoutSettings(resolve("HuggingFaceTB/SmolVLM-256M-Instruct"), budget=64)
    for size in ((400, 300), (450, 300), (270, 480)):
        assert "distorted" not in render_remarks(layout_settings.plan(picture_of(size)))


def test_a_span_is_quoted_as_it_will_be_sent_beside_the_clip_that_it_is_from(clip_path, monkeypatch):
    previews = []
    monkeypatch.setattr(viewers, "make_json_url", lambda preview, *identity: previews.append(preview) or "")
    engine = ScriptedEngine()
    conversation = talk(conversation_of(MOLMO, budget=5184), engine, user("What?", clip_path))
    first = conversation.get_exchange(0).answer.started
    controls = {"budget": "5184", "pruning": 0, "fields": "", "task": "", "four_bit": False}
    render_tiles_panel(Visitor(), TabState("", controls, MOLMO), conversation, Settings(), engine)
    viewers.render_viewer(first.visuals[0], [], layout_settings=LayoutSettings.from_started(first))

    span = cut_region(first.visuals[0].media, Region(span=(0, 2)))
    talk(conversation, engine, Turn.from_user("And here?", [span]))
    earlier, sent = conversation.get_exchange(1).visuals
    assert len(previews) == 2
    for preview in previews:
        cost = preview({"span": "0,2"})["cost"]
        assert cost.startswith(f"3 stills, {sent.tokens:,} visual tokens")
        assert cost.endswith(f"and {earlier.tokens - first.visual_tokens:,} more for the other inputs")


def test_a_stretched_region_has_its_warning_in_the_fold():
    layout_settings = LayoutSettings(resolve("HuggingFaceTB/SmolVLM-256M-Instruct"), budget=64)
    region = cut_region(open_media(CAT)[0], Region((0, 0, 400, 100)))
    shown, folded = render_remarks(layout_settings.plan(region)).split("<details")
    assert "distorted" not in shown
    assert "distorted" in folded
    assert "distorted" in viewers.render_warning(layout_settings.plan(picture_of((400, 100))))


def test_a_card_among_others_offers_a_budget_unless_it_is_at_full_detail():
    picture = picture_of((4000, 3000))
    for budget, fix in ((324, 'data-pick="budget 0"'), (None, "Choose a region")):
        layout_settings = LayoutSettings(resolve(MOLMO), budget)
        shrunk = picture if budget is None else picture_of((1000, 700))
        assert fix in render_lineup_suggestion(layout_settings, layout_settings.plan(shrunk))
