"""What the page offers for an answer that did not reach its end."""

from dataclasses import replace

import pytest

from tests.scripted_engine import MOLMO, QWEN, THINKING, ScriptedEngine
from tests.support import CAT, ask, conversation_of, talk, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Sampling
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.ui.parts.reply.reply import render_reply


def run(conversation, engine, stop_after=None):
    for exchange, _ in (running := conversation.run(engine)):
        if len(exchange.answer.tokens) == stop_after:
            running.close()
    return render_reply(conversation, 0, 0)


def asked(engine, model, question, stop_after=None, **options):
    conversation = conversation_of(model, **options)
    conversation.ask(question)
    return conversation, run(conversation, engine, stop_after)


def set_length(conversation, length):
    conversation.shared = replace(conversation.shared, max_new_tokens=length)
    return conversation


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "idefics3", "isaac", "thinking"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "presence_penalty": 1.5}], ids=["auto", "sampled"])
def test_continue_gives_the_uncut_answer_and_computes_nothing_again(engine, tiny_model, encoder_runs, name, sampling):
    model, question = tiny_model(name), user("What?", CAT)
    chat, _ = asked(engine, model, question, budget=64, max_new_tokens=12, **sampling)
    first, computed = chat.get_exchange(0).answer.started, []
    encoder_runs.clear()
    language_model = engine.pool.models[-1].network.language_model
    hook = language_model.layers[0].register_forward_pre_hook(lambda _, given: computed.append(given[0].shape[1]))
    chat.continue_answer(0)
    run(chat, engine)
    hook.remove()
    assert computed == [1]
    assert encoder_runs == []
    whole = chat.get_exchange(0).answer
    expected = ask(engine, model, question, budget=64, max_new_tokens=len(whole.tokens), seed=first.seed, **sampling)
    assert len(whole.tokens) == 24
    assert [(each.id, each.text) for each in whole.tokens[:-1]] == [
        (each.id, each.text) for each in expected.tokens[:-1]
    ]
    assert whole.started.prompt_tokens == first.prompt_tokens


def test_continue_ends_at_the_owners_limit(tiny_model):
    engine = Engine(Settings(device="cpu", max_answer_tokens=10))
    chat, _ = asked(engine, tiny_model("isaac"), user("Hi"), max_new_tokens=8)
    chat.continue_answer(0)
    run(chat, engine)
    assert len(chat.get_exchange(0).answer.tokens) == 10


def test_a_cut_inside_the_reasoning_is_explained_and_can_be_continued():
    engine = ScriptedEngine("Let me see now. </think> A cat.")
    chat, shown = asked(engine, THINKING, user("Hi"), max_new_tokens=3)
    assert "still reasoning after 3 tokens, so there is no answer yet. Continue goes on" in shown["notes"]
    assert ">Continue<" in shown["next"]
    assert render_reply(talk(chat, engine, user("And?")), 0, 0)["next"] == ""
    chat.undo()
    set_length(chat, None).continue_answer(0)
    shown = run(chat, engine)
    assert shown["raw"] == "A cat."
    assert shown["reasoning"] == "Let me see now."
    assert shown["notes"] == ""
    assert shown["next"] == ""
    with pytest.raises(UserError, match="cannot be continued"):
        set_length(chat, None).continue_answer(0)


def test_a_stopped_answer_can_be_continued():
    engine = ScriptedEngine("One two three four.")
    chat, shown = asked(engine, QWEN, user("Hi"), stop_after=2)
    assert shown["raw"] == "One two"
    assert ">Continue<" in shown["next"]
    set_length(chat, None).continue_answer(0)
    assert run(chat, engine)["raw"] == engine.text


@pytest.mark.parametrize(
    ("model", "label"), [(QWEN, "Retry with the maker’s sampling"), (MOLMO, "Retry with sampling")]
)
def test_a_loop_keeps_its_text_and_offers_sampling(model, label):
    engine = ScriptedEngine("It shows " + "a cat on a mat, " * 200)
    chat, shown = asked(engine, model, user("Hi"), system="Be brief.")
    assert shown["raw"][:24] == "It shows a cat on a mat,"
    assert label in shown["next"]
    assert "it was repeating itself" in shown["facts"]
    engine.text = "A cat."
    set_length(chat, 20).retry_after_loop(0)
    assert run(chat, engine)["raw"] == "A cat."
    assert len(chat) == 1
    options = engine.requests[-1].options
    assert options.sampling == Sampling(0.7, 0.8, 20, 1.5)
    assert options.system == "Be brief."
    assert options.max_new_tokens == 20


def test_a_loop_in_the_reasoning_says_so_and_offers_another_seed():
    _, shown = asked(ScriptedEngine("Wait, let me check that again. " * 100), THINKING, user("Hi"))
    assert "loop while reasoning, so there is no answer" in shown["notes"]
    assert "Retry with another seed" in shown["next"]
