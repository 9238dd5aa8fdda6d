"""What can be done to a conversation, whichever front end does it."""

import pytest

from tests.scripted_engine import ISAAC, MOLMO, QWEN, ScriptedEngine
from tests.support import CAT, ask, assistant, conversation_of, talk, token_ids, user
from vlmdemo.chat.column import Column
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings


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
def test_an_edit_replaces_what_follows_and_undo_brings_that_back_if_the_edit_failed(models):
    conversation = talk(conversation_of(*models), ScriptedEngine(), user("One"), user("Two"), user("Three"))
    before = texts(conversation)
    conversation.edit(1, user("Changed"))
    talk(conversation, ScriptedEngine(failing=models))
    assert (conversation.undo(), texts(conversation)) == (user("Changed"), before)
    conversation.edit(1, user("Changed"))
    assert texts(talk(conversation, ScriptedEngine("A dog."))) == [[("One", "A cat."), ("Changed", "A dog.")]] * len(
        models
    )
    conversation.undo()
    assert texts(conversation) == [[("One", "A cat.")]] * len(models)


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
