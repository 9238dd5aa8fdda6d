"""What a column's card and its answers' headings say about it."""

import re
from types import SimpleNamespace

import gradio as gr
import pytest

from tests.scripted_engine import ISAAC, MOLMO, QWEN, ScriptedEngine
from tests.support import conversation_of, user
from vlmdemo.chat.column import Column
from vlmdemo.chat.history.history import History
from vlmdemo.chat.history.item import Item, Round, State
from vlmdemo.core.settings import Settings
from vlmdemo.engine.offers import ModelInfo
from vlmdemo.ui.compare.tab import ALLOWED_COLUMN_COUNTS, CompareTab
from vlmdemo.ui.compare.transcript import ComparisonTranscript
from vlmdemo.ui.parts.controls.column_editor import apply_edit, render_editor
from vlmdemo.ui.services import Services
from vlmdemo.ui.visitor import Visitor, Visitors
from vlmdemo.ui.widgets import create_hidden_field

FACTS = {
    "download_bytes": 4 * 10**9, "memory_bytes": 5 * 10**9, "memory_4bit_bytes": 2 * 10**9, "fits": True,
    "fits_4bit": True, "downloaded": False, "licence": "Apache-2.0", "commercial": True, "video": True,
    "default": False, "remote": False, "fixed_precision": None,
}  # fmt: skip
OFFERS = [ModelInfo(QWEN, "Qwen3-VL", **FACTS), ModelInfo(MOLMO, "Molmo2", **FACTS)]


def make_tab(tmp_path, page_tab):
    settings = Settings(data_dir=str(tmp_path), history=False)
    picker = SimpleNamespace(is_allowed=lambda model: True, list_models=lambda own: OFFERS, is_menu_open=False)
    services = Services(settings, ScriptedEngine(), picker, History(settings, tmp_path, None, None), Visitors(), None)
    return CompareTab(services, create_hidden_field(), page_tab)


@pytest.fixture
def tab(tmp_path):
    with gr.Blocks(), gr.Tab() as page_tab:
        return make_tab(tmp_path, page_tab)


def answered(*columns, turns=1, secret=False):
    conversation = conversation_of(*columns, max_new_tokens=8)
    for _ in range(turns):
        conversation.ask(user("Hi"))
        list(conversation.run(ScriptedEngine()))
    return Item("comparison", "", conversation, State(round=Round(secret=secret)))


def list_cells(item):
    return [cell for turn in ComparisonTranscript(item).build_update()["turns"].values() for cell in turn["cells"]]


def pick(tab, item, name, value):
    """Returns the redrawn editor."""
    event = tab.open_item(Visitor(), "", item)
    event.address.revision, event.data = item.state.revision, SimpleNamespace(name=name, value=value)
    return tab.handle_pick(event)[tab._column_editor]


def test_a_folded_card_shows_its_model_and_what_is_not_the_default():
    columns = [QWEN, Column(MOLMO, True, 64, prompt="Say {prompt}"), Column(QWEN, budget="released")]
    html = render_editor(conversation_of(*columns), OFFERS, ALLOWED_COLUMN_COUNTS, locked=False, lettered=True)
    assert re.findall(r'class="changes">(.*?)<', html) == ["", "4-bit, budget 64, own prompt", "full detail"]
    folded = re.sub(r"</summary>.*?</details></div>", "", html)
    assert set(re.findall(r'data-pick="(\w+)', folded)) == {"model", "remove", "add"}


def test_the_menu_says_what_a_model_is_good_for_and_gives_only_the_owner_its_size():
    def render(shows_sizes):
        return render_editor(conversation_of(QWEN), OFFERS, ALLOWED_COLUMN_COUNTS, False, True, shows_sizes)

    assert re.search(r">Molmo2-4B · [a-z, ]*pointing[a-z, ]* · 4.0 GB to download<", render(shows_sizes=True))
    assert "GB" not in render(shows_sizes=False)


def test_a_columns_budget_is_fast_full_detail_or_a_number():
    conversation, budgets = conversation_of(Column(QWEN, budget=64)), []
    for choice in ("custom", "released", "custom", "auto"):
        apply_edit(conversation, "budget_choice 0", choice, ALLOWED_COLUMN_COUNTS)
        budgets.append(conversation.columns[0].budget)
    assert budgets == [64, "released", 512, None]


def test_an_answer_names_its_model_once_and_only_where_no_card_above_it_does():
    item = answered(QWEN, MOLMO, turns=2)
    item.conversation.columns[1] = Column(ISAAC)
    cells = list_cells(item)
    assert ["on-card" in cell["head"] for cell in cells] == [True, False, False, False]
    assert "Molmo" in cells[1]["head"]
    assert "tokens" in cells[1]["facts"]
    assert "Molmo" not in cells[1]["facts"]


def test_headings_quote_prompts_where_they_differ():
    start = "Look at the picture with great care, and then answer: {prompt} Be"
    item = answered(Column(QWEN, prompt=f"{start} brief."), Column(QWEN, prompt=f"{start} <i>kind."), QWEN)
    first, second, third = (cell["head"] for cell in list_cells(item))
    assert "prompt “…Be brief.”" in first
    assert "prompt “…Be &lt;i&gt;kind.”" in second
    assert "prompt" not in third


def test_a_vote_brings_the_leaderboard_and_keeps_the_name_of_its_winner(tab):
    item = answered(QWEN, MOLMO, secret=True)
    assert "data-has-votes" not in pick(tab, item, "blind", True)
    assert "data-has-votes" in pick(tab, item, "vote", "1")
    pick(tab, item, "model 1", ISAAC)
    assert item.conversation.columns[1].model == ISAAC
    for shown in (list_cells(item)[1]["head"], ComparisonTranscript(item).build_update()["vote"]):
        assert "Molmo2-4B" in shown
        assert "Isaac" not in shown


def test_the_redraw_on_opening_the_tab_takes_turns_with_the_editors_changes(tmp_path):
    with gr.Blocks() as blocks, gr.Tab() as page_tab:
        editor = make_tab(tmp_path, page_tab)._column_editor
    triggers = {(page_tab._id, "select"), (editor._id, "pick")}
    opening, change = (listener for listener in blocks.fns.values() if triggers & set(listener.targets))
    assert opening.concurrency_id == change.concurrency_id
    assert opening.concurrency_limit == change.concurrency_limit == 1
