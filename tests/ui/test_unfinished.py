"""What the page offers for an answer that did not reach its end."""

import pytest

from tests.scripted_engine import MOLMO, QWEN, THINKING, ScriptedEngine
from tests.support import CAT, ask, user
from vlmdemo.conversation import Options, Request, Sampling
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings
from vlmdemo.ui.answering import answer
from vlmdemo.ui.reply import reply
from vlmdemo.ui.thread import Thread


def run(thread, engine, request=None, stop_after=None):
    entry = thread.exchanges[-1]
    entry.request = entry.request or request
    list(answer(entry, engine, engine.answer(entry.request), lambda: len(entry.answer.tokens) == stop_after))
    return reply(thread.exchanges, latest=True)


def asked(engine, model, question, stop_after=None, **options):
    thread = Thread()
    thread.ask(question)
    return thread, run(thread, engine, Request(model, thread.turns(), Options(**options)), stop_after)


@pytest.mark.parametrize("name", ["qwen3_vl", "molmo2", "idefics3", "isaac", "thinking"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "presence_penalty": 1.5}], ids=["auto", "sampled"])
def test_continue_gives_the_uncut_answer_and_computes_nothing_again(engine, tiny_model, encoder_runs, name, sampling):
    model, question = tiny_model(name), user("What?", CAT)
    thread, _ = asked(engine, model, question, budget=64, max_new_tokens=12, **sampling)
    first, computed = thread.exchanges[0].answer.started, []
    encoder_runs.clear()
    language_model = engine.pool.models[-1].network.language_model
    hook = language_model.layers[0].register_forward_pre_hook(lambda _, given: computed.append(given[0].shape[1]))
    thread.continue_answer(12)
    run(thread, engine)
    hook.remove()
    assert (computed, encoder_runs) == ([1], [])
    whole = thread.exchanges[0].answer
    expected = ask(engine, model, question, budget=64, max_new_tokens=len(whole.tokens), seed=first.seed, **sampling)
    assert len(whole.tokens) == 24
    assert [(each.id, each.text) for each in whole.tokens[:-1]] == [
        (each.id, each.text) for each in expected.tokens[:-1]
    ]
    assert whole.started.prompt_tokens == first.prompt_tokens


def test_continue_ends_at_the_owners_limit(tiny_model):
    engine = Engine(Settings(device="cpu", max_answer_tokens=10))
    thread, _ = asked(engine, tiny_model("isaac"), user("Hi"), max_new_tokens=8)
    thread.continue_answer(8)
    run(thread, engine)
    assert len(thread.exchanges[0].answer.tokens) == 10


def test_a_cut_inside_the_reasoning_is_explained_and_can_be_continued():
    engine = ScriptedEngine("Let me see now. </think> A cat.")
    thread, shown = asked(engine, THINKING, user("Hi"), max_new_tokens=3)
    assert "still reasoning after 3 tokens, so there is no answer yet. Continue goes on" in shown["notes"]
    assert ">Continue<" in shown["next"]
    assert reply(thread.exchanges)["next"] == ""  # once another message follows
    thread.continue_answer(None)
    shown = run(thread, engine)
    assert (shown["raw"], shown["reasoning"], shown["notes"], shown["next"]) == ("A cat.", "Let me see now.", "", "")
    with pytest.raises(UserError, match="cannot be continued"):
        thread.continue_answer(None)


def test_a_stopped_answer_can_be_continued():
    engine = ScriptedEngine("One two three four.")
    thread, shown = asked(engine, QWEN, user("Hi"), stop_after=2)
    assert (shown["raw"], ">Continue<" in shown["next"]) == ("One two", True)
    thread.continue_answer(None)
    assert run(thread, engine)["raw"] == engine.text


@pytest.mark.parametrize(
    ("model", "label"), [(QWEN, "Retry with the maker’s sampling"), (MOLMO, "Retry with sampling")]
)
def test_a_loop_keeps_its_text_and_offers_sampling(model, label):
    engine = ScriptedEngine("It shows " + "a cat on a mat, " * 200)
    thread, shown = asked(engine, model, user("Hi"), system="Be brief.")
    assert (shown["raw"][:24], label in shown["next"]) == ("It shows a cat on a mat,", True)
    assert "it was repeating itself" in shown["facts"]
    engine.text = "A cat."
    thread.resample(20)
    assert (run(thread, engine)["raw"], len(thread.exchanges)) == ("A cat.", 1)
    options = engine.requests[-1].options
    assert (options.sampling, options.system, options.max_new_tokens) == (Sampling(0.7, 0.8, 20, 1.5), "Be brief.", 20)


def test_a_loop_in_the_reasoning_says_so_and_offers_another_seed():
    _, shown = asked(ScriptedEngine("Wait, let me check that again. " * 100), THINKING, user("Hi"))
    assert "loop while reasoning, so there is no answer" in shown["notes"]
    assert "Retry with another seed" in shown["next"]
