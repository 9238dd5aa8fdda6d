import json
import re
from dataclasses import replace

import pytest

from tests.scripted_engine import ISAAC, MOLMO, QWEN, THINKING, ScriptedEngine
from tests.support import CAT, ask, assistant, token_ids, user
from vlmdemo.compare.column import Column
from vlmdemo.compare.votes import Votes
from vlmdemo.conversation import Options
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings
from vlmdemo.ui.comparison import Comparison
from vlmdemo.ui.side_by_side import side_by_side


def compared(*columns, blind=False):
    comparison = Comparison(list(columns))
    comparison.shared, comparison.blind = Options(max_new_tokens=8), blind
    return comparison


def send(comparison, engine, question):
    """Returns all that the page would have been sent."""
    comparison.ask(question, "cpu")
    views = [side_by_side(comparison, True) for _ in comparison.run(engine, "")]
    return json.dumps([*views, side_by_side(comparison, False)])


def test_each_column_keeps_its_own_history_when_only_one_fits_and_one_fails(engine, tiny_model):
    models = tiny_model("molmo2"), "not-a-model", tiny_model("qwen3_vl")
    comparison, crowded = compared(*map(Column, models)), Engine(Settings(device="cpu", memory_gb=0.0024))
    send(comparison, crowded, user("One", CAT))
    comparison.ask(user("Two"), "cpu")
    next(iter(running := comparison.run(crowded, "")))
    assert [bool(thread.exchanges[1].request) for thread in comparison.threads] == [False, False, True]  # it is loaded
    list(running)
    assert len(crowded.pool.models) == 1
    assert "not-a-model" in comparison.threads[1].exchanges[1].error
    for model, thread in zip(models[::2], comparison.threads[::2], strict=True):
        first, second = thread.exchanges
        assert token_ids(second.answer) == token_ids(
            ask(engine, model, first.question, assistant(first.answer.text), user("Two"))
        )


def test_a_column_added_later_catches_up():
    engine = ScriptedEngine()
    comparison = compared(Column(ISAAC), Column(MOLMO))
    send(comparison, engine, user("One"))
    comparison.edit("add 0", "")
    send(comparison, engine, user("Two"))
    assert [entry.answer.started.precision for entry in comparison.threads[2].exchanges] == ["4bit-int4"] * 2


def test_stop_ends_every_column():
    engine = ScriptedEngine()
    comparison = compared(Column(ISAAC), Column(MOLMO))
    comparison.ask(user("One", CAT), "cpu")
    for _ in comparison.run(engine, ""):
        comparison.stop_asked = True
    assert [thread.exchanges[0].answer.finish for thread in comparison.threads] == ["stopped"] * 2


def test_a_blind_round_gives_nothing_away_until_the_vote(tmp_path):
    said = "<think>Hm</think>I am **Qwen3-VL** by Alibaba Cloud. "
    said += '<points coords="1 1 500 500">cat</points> {"bbox_2d": [0, 0, 9, 9]}'
    engine = ScriptedEngine(said)
    comparison = compared(Column(QWEN, True), Column(MOLMO, budget=500), blind=True)
    comparison.shared = Options(max_new_tokens=200)
    sent = send(comparison, engine, user("Who?", CAT)) + send(comparison, engine, user("And?"))
    assert sent.count("I am [name] by [name].") > 1
    assert not re.findall(
        r"(?i)qwen|molmo|alibaba|float32|4.?bit|budget|tokens/s|crop|coords|bbox|strong|Hm\b|Loading |\"box", sent
    )
    for refused in (comparison.saved, lambda: comparison.edit("budget 0", "64")):
        with pytest.raises(UserError, match="blind round"):
            refused()

    votes, first = Votes(Settings(data_dir=str(tmp_path))), comparison.columns[comparison.order[0]].model
    comparison.vote(votes, "better", 0)
    assert votes.all()[0]["columns"][0]["model"] == comparison.columns[0].model == first
    assert first.split("/")[-1] in side_by_side(comparison, False)["turns"][0]["cells"][0]["head"]
    with pytest.raises(UserError, match="nothing to vote on"):
        comparison.vote(votes, "tie", None)


def test_a_stopped_blind_round_shows_no_text_and_takes_no_vote():
    engine = ScriptedEngine()
    comparison = compared(Column(ISAAC), Column(MOLMO), blind=True)
    comparison.ask(user("One"), "cpu")
    for _ in comparison.run(engine, ""):
        comparison.stop_asked = any(thread.exchanges[0].answer.finish for thread in comparison.threads)
    comparison.stop_asked = False
    send(comparison, engine, user("Two"))
    assert [list(cell) for cell in side_by_side(comparison, False)["turns"][0]["cells"]] == [["head"]] * 2
    assert not comparison.can_vote


def test_a_blind_round_is_shuffled_and_hides_who_failed():
    comparison, orders = compared(Column(ISAAC), Column("allenai/Molmo2-8B"), blind=True), set()
    for _ in range(60):
        comparison.clear()
        comparison.ask(user("Hi"), "cpu")
        orders.add(tuple(comparison.order))
    assert orders == {(0, 1), (1, 0)}
    assert "Molmo" not in send(comparison, ScriptedEngine(failing=["allenai/Molmo2-8B"]), user("Hi"))
    assert not comparison.can_vote


def test_a_blind_round_needs_columns_that_differ_and_can_all_do_the_task():
    isaac = Column(ISAAC)
    with pytest.raises(UserError, match="Two columns are the same"):
        compared(isaac, replace(isaac, budget=256), blind=True).ask(user("Hi"), "cpu")
    with pytest.raises(UserError, match="cannot detect"):
        compared(isaac, Column(MOLMO), blind=True).ask(replace(user("a", CAT), task="detect"), "cpu")


def test_the_makers_settings_are_one_click_for_a_column():
    comparison = compared(Column(QWEN, top_p=0.1), Column(THINKING), Column(MOLMO, temperature=1.0))
    for at in range(3):
        comparison.edit(f"makers {at}", "")
    assert [column.settings for column in comparison.columns] == [
        {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5},
        {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "seed": 0},
        {},
    ]
    for at, model in enumerate((THINKING, MOLMO)):
        comparison.edit(f"model {at}", model)
    assert [column.settings.get("temperature") for column in comparison.columns[:2]] == [0.6, None]


def test_one_column_is_continued_and_the_other_stays():
    engine, comparison = ScriptedEngine("word " * 5 + "and " * 7), compared(Column(QWEN), Column(MOLMO))
    assert send(comparison, engine, user("Hi")).count("Continue") == 2
    comparison.thread(1).continue_answer(None)
    list(comparison.run(engine, ""))
    answers = [thread.exchanges[0].answer for thread in comparison.threads]
    assert ([(len(each.tokens), each.finish) for each in answers], len(engine.requests)) == (
        [(8, "length"), (12, "stop")],
        3,
    )


def test_a_blind_round_says_which_answers_are_cut_or_empty():
    comparison = compared(Column(QWEN), Column(THINKING), blind=True)
    sent = send(comparison, ScriptedEngine("word " * 20), user("Hi"))
    assert (sent.count("This answer was cut off."), sent.count("This column gave no answer.")) == (1, 1)
