import pytest

from tests import reference
from tests.support import CAT, COFFEE, EXAMPLES, SMOLVLM, SMOLVLM2, SMOLVLM_500M, ask, assistant, token_ids, user
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine

pytestmark = pytest.mark.weights


@pytest.fixture
def engine():
    return Engine(Settings(device="cpu"))


@pytest.mark.parametrize(("budget", "edge"), [pytest.param(64, 512, marks=pytest.mark.quick), ("auto", 1024)])
@pytest.mark.weights(SMOLVLM)
def test_smolvlm_names_the_cat_with_the_tokens_of_generate(engine, budget, edge):
    turns = [user("What animal is this?", CAT)]
    answer = ask(engine, SMOLVLM, *turns, budget=budget, max_new_tokens=24)
    inputs = reference.inputs_of(SMOLVLM, turns, size={"longest_edge": edge})
    assert token_ids(answer) == reference.generate(SMOLVLM, inputs, 24)[0]
    assert "cat" in answer.text.lower()
    assert answer.finish == "stop"


def test_smolvlm_over_several_turns_with_a_system_prompt(engine):
    turns = [user("What is this?", CAT), assistant("A cat."), user("And what is in this one? Größe 写真", COFFEE)]
    answer = ask(engine, SMOLVLM, *turns, budget=64, system="Be brief.", max_new_tokens=16)
    inputs = reference.inputs_of(SMOLVLM, turns, "Be brief.", size={"longest_edge": 512})
    assert answer.started.prompt_tokens == inputs["input_ids"].shape[1]
    assert token_ids(answer) == reference.generate(SMOLVLM, inputs, 16)[0]


def test_smolvlm2_watches_a_clip_with_the_tokens_of_generate(engine):
    turns = [user("What colour is the ball?", EXAMPLES / "ball.mp4")]
    answer = ask(engine, SMOLVLM2, *turns, budget="released", max_new_tokens=16)
    assert token_ids(answer) == reference.generate(SMOLVLM2, reference.inputs_of(SMOLVLM2, turns), 16)[0]
    assert "red" in answer.text.lower()


def test_the_500m_reads_an_invoice_in_4bit(engine):
    turn = user("What is the total due?", EXAMPLES / "invoice.png")
    assert "368" in ask(engine, SMOLVLM_500M, turn, budget=320, four_bit=True, max_new_tokens=16).text
