"""The answer length and the sampling that a model and a task get when the user sets none."""

from dataclasses import replace

import pytest

from tests.scripted_engine import ISAAC, MOLMO, QWEN, THINKING
from tests.support import ask, token_ids, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options, Sampling
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.defaults import fill_defaults


def filled(model, task=None, settings=Settings(), **options):
    return fill_defaults(Options(**options), resolve(model), [replace(user("cats"), task=task)], settings)


@pytest.mark.parametrize(
    ("model", "given", "length"),
    [
        (QWEN, {}, 1024),
        (QWEN, {"task": "detect"}, 4096),
        (MOLMO, {"task": "track"}, 4096),
        (THINKING, {}, 16_384),
        (ISAAC, {"system": "<hint>BOX THINK</hint>"}, 16_384),
        (ISAAC, {"system": "THINK hard."}, 1024),
        (THINKING, {"task": "detect", "max_new_tokens": 1024}, 1024),
        (THINKING, {"settings": Settings(max_answer_tokens=500)}, 500),
    ],
)
def test_the_length(model, given, length):
    assert filled(model, **given).max_new_tokens == length


@pytest.mark.parametrize(
    ("model", "given", "sampling", "seed"),
    [
        (QWEN, {}, Sampling(), None),
        (THINKING, {}, Sampling(0.6, 0.95, 20), 0),
        (THINKING, {"seed": 7, "top_k": 5}, Sampling(0.6, 0.95, 5), 7),
        (THINKING, {"temperature": 0}, Sampling(), None),
        (THINKING, {"temperature": 1.0}, Sampling(1.0), None),
    ],
)
def test_the_sampling(model, given, sampling, seed):
    options = filled(model, **given)
    assert options.sampling == sampling
    assert options.seed == seed


def test_a_thinking_fine_tune_is_known_by_its_template_and_its_answers_repeat(engine, tiny_model):
    first, again, greedy = (ask(engine, tiny_model("thinking"), user("Hi"), **o) for o in ({}, {}, {"temperature": 0}))
    assert first.started.options.temperature == 0.6
    assert first.started.seed == 0
    assert greedy.started.seed is None
    assert token_ids(first) == token_ids(again) != token_ids(greedy)
    assert first.is_cut_in_reasoning


@pytest.mark.parametrize("given", [{"top_k": -1}, {"presence_penalty": 2.5}, {"presence_penalty": float("nan")}])
def test_a_value_out_of_range_is_refused(given):
    with pytest.raises(UserError, match="it must be"):
        Options(**given)


def test_top_k_with_no_temperature_gets_a_note(engine, tiny_model):
    notes = [
        ask(engine, tiny_model("isaac"), user("Hi"), top_k=5, temperature=each).started.notes for each in (None, 1)
    ]
    assert "only with a temperature above 0" in str(notes[0])
    assert notes[1] == ()
