"""The Compare tab's rounds, blind or open, without a browser."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import gradio as gr
import pytest

from tests.scripted_engine import ISAAC, MOLMO, QWEN, THINKING, ScriptedEngine
from tests.support import CAT, conversation_of, user
from vlmdemo.chat.column import Column
from vlmdemo.chat.history.history import History
from vlmdemo.chat.history.item import Item, Round, State
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.evals.arena.blind import can_vote
from vlmdemo.evals.arena.votes import VoteStore
from vlmdemo.ui.compare.tab import ALLOWED_COLUMN_COUNTS, CompareTab
from vlmdemo.ui.compare.transcript import ComparisonTranscript
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.parts.controls.column_editor import apply_edit
from vlmdemo.ui.services import Services
from vlmdemo.ui.visitor import Visitor, Visitors
from vlmdemo.ui.widgets import create_hidden_field


@pytest.fixture(scope="module")
def tab(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    settings = Settings(data_dir=str(folder), history=False)
    history, picker = History(settings, folder, None, None), ModelPicker(settings, engine.pool)
    with gr.Blocks(), gr.Tab() as tab:
        return CompareTab(
            Services(settings, ScriptedEngine(), picker, history, Visitors(), None), create_hidden_field(), tab
        )


def compared(*columns, blind=False, length=8):
    return Item("comparison", "", conversation_of(*columns, max_new_tokens=length), State(round=Round(blind=blind)))


def send(tab, item, engine, question, until=lambda: False):
    """Returns all that the page would have been sent."""
    tab.admit_question(item, question)
    item.conversation.ask(question)
    views, running = [], item.conversation.run(engine)
    for _ in running:
        views.append(ComparisonTranscript(item).build_update(busy=True))
        if until():
            running.close()
    return json.dumps([*views, ComparisonTranscript(item).build_update()])


def pick(tab, item, name, value):
    call = tab.open_item(Visitor(), "", item)
    call.address.revision, call.data = item.state.revision, SimpleNamespace(name=name, value=value)
    tab.handle_pick(call)


def first_round(item):
    return ComparisonTranscript(item).build_update()["turns"]["0"]


def test_a_blind_round_gives_nothing_away_until_the_vote(tab):
    said = "<think>Hm</think>I am **Qwen3-VL** by Alibaba Cloud. "
    said += '<points coords="1 1 500 500">cat</points> {"bbox_2d": [0, 0, 9, 9]}'
    engine, item = ScriptedEngine(said), compared(Column(QWEN, True), Column(MOLMO, budget=500), blind=True, length=200)
    sent = send(tab, item, engine, user("Who?", CAT)) + send(tab, item, engine, user("And?"))
    assert sent.count("I am [name] by [name].") > 1
    assert not re.findall(
        r"(?i)qwen|molmo|alibaba|float32|4.?bit|budget|tokens/s|crop|coords|bbox|strong|Hm\b|Loading |\"box", sent
    )
    with pytest.raises(UserError, match="blind round"):
        tab.check_exportable(item)
    with pytest.warns(match="blind round"):
        pick(tab, item, "budget 0", "64")

    first = item.conversation.columns[0].model
    for choice in ("0", "tie"):  # the second as from a double click
        pick(tab, item, "vote", choice)
    (vote,) = VoteStore(tab.settings).read_all()
    assert vote["columns"][0]["model"] == first
    assert vote["winner"] == 0
    assert first.split("/")[-1] in first_round(item)["cells"][0]["head"]


def test_names_are_masked_in_any_case(tab):
    item = compared(QWEN, MOLMO, blind=True, length=50)
    send(tab, item, ScriptedEngine("I am QWEN, or molmo2-4b, by ALIBABA CLOUD."), user("Who?"))
    assert "I am [name], or [name], by [name]." in first_round(item)["cells"][0]["answer"]


def test_a_stopped_blind_round_shows_no_text_and_takes_no_vote(tab):
    engine, item = ScriptedEngine(), compared(ISAAC, MOLMO, blind=True)
    send(tab, item, engine, user("One"), lambda: any(thread[0].answer.finish for thread in item.conversation.threads))
    send(tab, item, engine, user("Two"))
    assert [list(cell) for cell in first_round(item)["cells"]] == [["head"]] * 2
    with pytest.warns(match="nothing to vote on"):
        pick(tab, item, "vote", "tie")


def test_a_blind_round_is_shuffled_and_hides_who_failed(tab):
    items = [compared(ISAAC, MOLMO, blind=True) for _ in range(60)]
    for item in items:
        assert "Molmo" not in send(tab, item, ScriptedEngine(failing=[MOLMO]), user("Hi"))
        assert not can_vote(item.conversation)
    assert {item.conversation.columns[0].model for item in items} == {ISAAC, MOLMO}


def test_a_blind_round_needs_columns_that_differ_and_can_all_do_the_task(tab):
    with pytest.raises(UserError, match="Two columns are the same"):
        tab.admit_question(compared(ISAAC, Column(ISAAC, budget=256), blind=True), user("Hi"))
    with pytest.raises(UserError, match="cannot detect"):
        tab.admit_question(compared(ISAAC, MOLMO, blind=True), replace(user("a", CAT), task="detect"))


def test_a_blind_round_says_which_answers_are_cut_or_empty(tab):
    sent = send(tab, compared(QWEN, THINKING, blind=True), ScriptedEngine("word " * 20), user("Hi"))
    assert sent.count("This answer was cut off.") == 1
    assert sent.count("This column gave no answer.") == 1


def test_the_makers_settings_are_one_click_for_a_column():
    conversation = conversation_of(Column(QWEN, top_p=0.1), THINKING, Column(MOLMO, temperature=1.0))
    for at in range(3):
        apply_edit(conversation, f"makers {at}", "", ALLOWED_COLUMN_COUNTS)
    assert [column.settings for column in conversation.columns] == [
        {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5},
        {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "seed": 0},
        {},
    ]
    for at, model in enumerate((THINKING, MOLMO)):
        apply_edit(conversation, f"model {at}", model, ALLOWED_COLUMN_COUNTS)
    assert [column.settings.get("temperature") for column in conversation.columns[:2]] == [0.6, None]


def test_each_cut_column_offers_to_go_on(tab):
    send(tab, item := compared(QWEN, MOLMO), ScriptedEngine("word " * 5 + "and " * 7), user("Hi"))
    assert [">Continue<" in cell["next"] for cell in first_round(item)["cells"]] == [True, True]


def test_the_word_diff_leaves_out_a_failed_column(tab):
    send(tab, item := compared(QWEN, MOLMO, ISAAC), ScriptedEngine(failing=[QWEN]), user("Hi"))
    together = first_round(item)["together"]
    assert re.findall(r"selected>(\w)", together) == ["B", "C"]
    assert ">A<" not in together
    assert "100% of the words are shared" in together


@pytest.mark.parametrize(
    "text",
    [
        '[{"bbox": [1, 2, 300, 400], "label": "cat"}, {"box": [1, 2',
        "<ref>cat</ref><box>[[1, 2, 300, 400]]</box> <ref>cat</ref><box>",
        "<loc0001><loc0002><loc0300><loc0400> cat ; <loc0001><loc00",
    ],
)
def test_a_blind_round_shows_no_box_format(tab, listing, fake_server, text):
    listing(*(fake_server.entry(name, name=name) for name in ("unheard-of", "InternVL3", "paligemma")))
    item = compared("unheard-of", "InternVL3", "paligemma", blind=True, length=50)
    sent = send(tab, item, ScriptedEngine(text), replace(user("cat", CAT), task="detect"))
    assert "vlm-viewer" in sent
    assert not re.search(r"assumed|xyxy|yxyx|box-format|bbox|&lt;(loc|ref|box)", sent)
