"""What can be done to a conversation, whichever front end does it."""

import pytest

from tests.scripted_engine import ISAAC, MOLMO, QWEN, ScriptedEngine
from tests.support import CAT, ask, assistant, conversation_of, talk, token_ids, user
from vlmdemo.chat.column import Column
from vlmdemo.chat.stored.reader import from_json
from vlmdemo.chat.stored.writer import to_json
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve_if_known
from vlmdemo.engine.engine import Engine


def texts(conversation):
    return [[(each.question.text, each.answer.text) for each in thread] for thread in conversation.threads]


def test_each_column_keeps_its_own_history_when_only_one_fits_and_one_fails(engine, tiny_model):
    models = tiny_model("molmo2"), "not-a-model", tiny_model("qwen3_vl")
    conversation, crowded = conversation_of(*models, max_new_tokens=8), Engine(Settings(device="cpu", memory_gb=0.0024))
    talk(conversation, crowded, user("One", CAT)).ask(user("Two"))
    next(running := conversation.run(crowded))
    assert [bool(thread[1].request) for thread in conversation.threads] == [False, False, True]  # it is loaded
    list(running)
    assert len(crowded.pool.models) == 1
    assert "not-a-model" in conversation.threads[1][1].error
    for model, (first, second) in zip(models[::2], conversation.threads[::2], strict=True):
        alone = ask(engine, model, first.question, assistant(first.answer.text), user("Two"))
        assert token_ids(second.answer) == token_ids(alone)


def test_a_column_added_later_catches_up():
    engine = ScriptedEngine()
    conversation = talk(conversation_of(ISAAC, MOLMO), engine, user("One"))
    conversation.add_column(Column(MOLMO, four_bit=True))
    talk(conversation, engine, user("Two"))
    assert [each.answer.started.precision for each in conversation.threads[2]] == ["4bit-int4"] * 2
    assert engine.requests[-1].turns == (user("One"), assistant("A cat."), user("Two"))


def test_closing_the_run_ends_every_column():
    conversation = conversation_of(ISAAC, MOLMO)
    conversation.ask(user("One", CAT))
    next(running := conversation.run(ScriptedEngine()))
    running.close()
    assert [thread[0].answer.finish for thread in conversation.threads] == ["stopped"] * 2


def test_models_are_sent_answers_without_reasoning_or_markup():
    engine = ScriptedEngine("<think>Hm.</think>**a** < b")
    talk(conversation_of(MOLMO), engine, user("One"), user("Two"))
    assert engine.requests[-1].turns == (user("One"), assistant("**a** < b"), user("Two"))


@pytest.mark.parametrize("models", [[QWEN], [QWEN, MOLMO]])
def test_an_edit_replaces_what_follows_and_undo_brings_that_back(models):
    conversation = talk(conversation_of(*models), ScriptedEngine(), user("One"), user("Two"), user("Three"))
    before = texts(conversation)
    conversation.edit(1, user("Changed"))
    talk(conversation, ScriptedEngine(failing=models))
    assert conversation.undo() == user("Changed")
    assert texts(conversation) == before
    conversation.edit(1, user("Changed"))
    assert texts(talk(conversation, ScriptedEngine("A dog."))) == [[("One", "A cat."), ("Changed", "A dog.")]] * len(
        models
    )
    conversation.undo()
    assert texts(conversation) == before


def test_edits_and_removed_columns_are_undone_in_the_order_made():
    engine = ScriptedEngine()
    conversation = talk(conversation_of(QWEN, MOLMO, ISAAC), engine, user("One"), user("Two"))
    changes = [
        lambda: conversation.edit(1, user("Second")),
        lambda: conversation.remove_column(1),
        lambda: conversation.ask(user("Three")),
        lambda: conversation.edit(0, user("First")),
    ]
    states = []
    for number, change in enumerate(changes):
        states.append((list(conversation.columns), texts(conversation)))
        change()
        talk(conversation, ScriptedEngine(f"Answer {number}."))
    conversation = from_json(to_json(conversation), None, Settings(), resolve_if_known)
    for state in reversed(states):
        conversation.undo()
        assert (conversation.columns, texts(conversation)) == state


@pytest.mark.parametrize("tokens", [0, 1, 3])
def test_a_retry_that_fails_at_any_point_leaves_the_earlier_answer(tokens):
    conversation, engine = talk(conversation_of(QWEN), ScriptedEngine(), user("One")), ScriptedEngine("A dog in a hat.")
    engine.fails_after = tokens
    conversation.retry()
    assert texts(talk(conversation, engine)) == [[("One", "A cat.")]]


def test_a_retry_that_is_stopped_halfway_stays_and_undo_brings_back_the_earlier_answer():
    conversation = talk(conversation_of(QWEN), ScriptedEngine(), user("One"))
    conversation.retry()
    for exchange, _ in (running := conversation.run(ScriptedEngine("A dog in a hat."))):
        if exchange.answer.text == "A dog":
            running.close()
    assert texts(conversation) == [[("One", "A dog")]]
    assert conversation.undo() is None
    assert texts(conversation) == [[("One", "A cat.")]]


def test_a_retry_that_fails_in_one_column_leaves_its_earlier_answer():
    conversation = talk(conversation_of(QWEN, MOLMO), ScriptedEngine(), user("One"))
    conversation.retry()
    assert texts(talk(conversation, ScriptedEngine("A dog.", [QWEN]))) == [[("One", "A cat.")], [("One", "A dog.")]]
    assert conversation.threads[0][0].error.startswith("The retry failed.")


def test_one_column_is_continued_and_the_other_stays():
    engine = ScriptedEngine("word " * 5 + "and " * 7)
    conversation = talk(conversation_of(QWEN, MOLMO, max_new_tokens=8), engine, user("Hi"))
    conversation.continue_answer(1)
    answers = [thread[0].answer for thread in talk(conversation, engine).threads]
    assert [(len(each.tokens), each.finish) for each in answers] == [(8, "length"), (12, "stop")]
    assert len(engine.requests) == 3


def test_an_empty_conversation_refuses_what_needs_a_message():
    conversation = conversation_of(QWEN)
    for action in (conversation.retry, conversation.undo, lambda: conversation.edit(0, user("Hi"))):
        with pytest.raises(UserError, match="no longer in the conversation"):
            action()
