"""The slots and cards of the Tiles tab, and the Chat tab's panel, for models of no family."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from tests.scripted_engine import QWEN
from tests.support import CAT, DATA, conversation_of, picture_of, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY
from vlmdemo.families.other import OTHER
from vlmdemo.families.other.hosted import EstimatedGeometry, find_token_rule
from vlmdemo.families.other.layout import UnknownGeometry
from vlmdemo.media import open_media
from vlmdemo.ui.chat.tiles_panel import render_tiles_panel
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.parts.viewers.suggestions import render_suggestions
from vlmdemo.ui.parts.viewers.viewers import LayoutSettings
from vlmdemo.ui.tiles.cards import LineupModel, render_lineup
from vlmdemo.ui.tiles.slots import MAX_SLOTS, Slots
from vlmdemo.ui.tiles.tab import TilesTab
from vlmdemo.ui.visitor import Visitor

GUEST = {"x-forwarded-for": "192.0.2.1"}
HOSTED = Checkpoint(id="hosted", family=OTHER, geometry=UnknownGeometry())


@pytest.fixture(scope="module")
def picker():
    settings = Settings(device="cpu", models=(QWEN,))
    return ModelPicker(settings, Engine(settings).pool)


def draw(*resolvers):
    models = [LineupModel(each, "", "") for each in resolvers]
    return render_lineup(models, "", open_media(CAT)[0], "released", "cpu", "What?")


def read_row(html, name):
    cells = re.search(f'<th scope="row">{name}</th>(.*?)</tr>', html)[1]
    return re.findall("<td>([^<]*)", cells)


def test_the_chats_model_takes_its_familys_slot_or_one_more(picker, settings_only):
    slots, gemma, llava = Slots(), settings_only("gemma-3"), settings_only("llava-1.5")
    slots.follow_chat("allenai/Molmo2-8B", picker)
    slots.follow_chat(gemma, picker)
    slots.follow_chat(llava, picker)
    assert slots.models == [ONE_OF_EACH_FAMILY[0], "allenai/Molmo2-8B", *ONE_OF_EACH_FAMILY[2:], llava]
    slots.apply_pick("remove 5", "", picker)
    slots.follow_chat(llava, picker)
    assert llava not in slots.models


def test_a_slot_that_the_visitor_filled_is_kept(picker, settings_only):
    slots = Slots()
    slots.apply_pick("model 2", settings_only("gemma-3"), picker)
    slots.follow_chat("allenai/Molmo2-8B", picker)
    assert (slots.models[1], slots.models[4]) == (settings_only("gemma-3"), "allenai/Molmo2-8B")


def test_there_are_from_one_to_eight_slots(picker):
    slots = Slots()
    for model in picker.list_models_to_inspect(Visitor()):
        slots.apply_pick("add", model, picker)
    assert len(set(slots.models)) == len(slots.models) == MAX_SLOTS
    for key in ["1", *slots.by_key]:
        slots.apply_pick(f"remove {key}", "", picker)
    assert len(slots.models) == 1


def test_a_name_that_cannot_be_added_stays_text_with_its_reason(picker):
    slots = Slots()
    slots.apply_pick("add", '"><b>', picker)
    html = slots.render_adder([], can_type=True)
    assert len(slots.models) == 4
    assert "is neither a folder here nor a hub id" in html
    assert "<b>" not in html


def test_the_owner_is_told_what_to_do_about_a_served_model(picker, fake_server, listing):
    slots = Slots()
    slots.apply_pick("add", fake_server.url, picker)
    assert "model selector in Chat" in slots.render_adder([], can_type=True)
    assert "<code>like</code>" not in slots.render_adder([], can_type=True)
    listing(fake_server.entry("unheard-of", name="far"))
    slots.apply_pick("add", "far", picker)
    assert "The tiles of far are unknown" in slots.render_adder([], can_type=True)
    assert "unknown" not in slots.render_adder([], can_type=False)


def test_a_guest_sees_the_catalog_and_the_listed_models_only(picker, settings_only):
    slots, folder, visitor = Slots(), settings_only("gemma-3"), Visitor()
    visitor.typed_models.append(folder)
    assert folder in picker.list_models_to_inspect(visitor)
    with picker.use_menu_for(GUEST):
        assert folder not in picker.list_models_to_inspect(visitor)
        slots.apply_pick("add", "allenai/Molmo2-8B", picker)
        slots.apply_pick("add", folder, picker)
        slots.follow_chat(folder, picker)
        assert slots.models == [*ONE_OF_EACH_FAMILY, "allenai/Molmo2-8B"]
        with pytest.raises(UserError, match="offers only the models in the list"):
            picker.resolve_to_inspect(folder)


def test_an_error_stays_in_its_card(tmp_path):
    html = draw(partial(resolve, str(tmp_path)), partial(resolve, QWEN))
    broken, whole = re.findall("<article.*?</article>", html, re.DOTALL)
    assert "has no config.json" in broken
    assert "126 tokens" in whole
    assert read_row(html, "Visual tokens") == ["126"]
    assert "<table" not in draw(partial(resolve, str(tmp_path)))


def test_the_table_states_only_what_is_known(settings_only):
    html = draw(partial(resolve, settings_only("llava-1.5")), lambda: HOSTED)
    assert read_row(html, "Visual tokens") == ["576", "unknown"]
    assert read_row(html, "Cropped away") == ["33%", "unknown"]
    for row in ("Resized", "Scale", "Crops", "Prompt tokens", "Share of the context"):
        assert [cell == "unknown" for cell in read_row(html, row)] == [False, True]
    assert re.findall('class="basis"[^>]*>([^<]*)', html) == ["measured", "unknown"]
    assert "Too little is known to show hosted." in html


def test_an_estimate_is_marked_and_draws_no_crops():
    geometry = EstimatedGeometry(rule=find_token_rule("gemini-3-pro"), server_api="openai")
    html = draw(lambda: replace(HOSTED, geometry=geometry))
    assert ">about 1,120 tokens<" in html
    assert "<td>1,120<small>estimate</small>" in html
    assert read_row(html, "Crops") == read_row(html, "Share of the context") == ["unknown"]
    assert re.findall('"name":"([^"]*)","swatch"', html) == ["As sent"]


@pytest.mark.parametrize(
    ("name", "heading"),
    [
        ("gemma-3", "which a budget cannot change"),
        ("merged-patches", "on a budget of 2,000"),
        ("standardized", "at most 2 megapixels"),
    ],
)
def test_the_chats_panel_says_what_a_budget_does(settings_only, engine, name, heading):
    assert heading in draw_chats_panel(engine, settings_only(name), budget="2000")


def test_the_chats_panel_shows_what_auto_comes_to_for_reading(engine):
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    assert "on a budget of 320" in draw_chats_panel(engine, model)
    for control in ({"task": "markdown"}, {"task": "read"}, {"fields": "total"}):
        assert "</b> at full detail" in draw_chats_panel(engine, model, **control)


def draw_chats_panel(engine, model, **controls):
    controls = {"budget": "auto", "pruning": 0, "fields": "", "task": "", "four_bit": False} | controls
    tab_state = SimpleNamespace(model=model, controls=controls, draft=SimpleNamespace(attachments=[]))
    conversation = conversation_of(model)
    conversation.ask(user("", CAT))
    return render_tiles_panel(Visitor(), tab_state, conversation, Settings(), engine)


def test_a_region_is_suggested_at_the_size_that_a_centre_crop_keeps(settings_only):
    layout_settings = LayoutSettings(resolve(settings_only("llava-1.5")), budget=None)
    html = render_suggestions(layout_settings, layout_settings.plan(picture_of((672, 336))), can_trim=False)
    assert "576 tokens, sharp up to 336 × 336 px" in html
    assert "budget" not in html


def test_a_document_over_the_page_limit_opens_with_its_first_pages():
    tab = SimpleNamespace(_settings=Settings(max_pages=1))
    pages, note = TilesTab._open_first_pages(tab, Visitor(), DATA / "inputs/two_pages.pdf")
    assert [page.page for page in pages] == [1]
    assert "Choose later ones in Chat" in note


def test_a_prompt_is_promised_only_for_a_model_that_the_visitor_may_run():
    checkpoint = replace(resolve(QWEN), has_tokenizer=False)
    for can_run in (True, False):
        models = [LineupModel(lambda: checkpoint, "", "", can_run)]
        html = render_lineup(models, "", open_media(CAT)[0], "released", "cpu", "What?")
        assert ("first answer" in html) == ("Prompts" in html) == can_run
