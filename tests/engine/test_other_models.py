"""Models of no family, run through their own processor and `generate`."""

import json
import shutil
import threading
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from tests import reference, tiny
from tests.serving import eventually
from tests.support import CAT, COFFEE, SMOLVLM, ask, assistant, collect, conversation_of, request, talk, token_ids, user
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Token
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.run import _answer_with_generate
from vlmdemo.engine.local.sampling import Sampler
from vlmdemo.engine.local.steps import run_alone
from vlmdemo.families.prompt import Prompt

every = pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl", "llava"])


@every
def test_a_follow_up_gives_the_tokens_and_the_text_of_generate(engine, tiny_model, name):
    model, turns = tiny_model(name), (user("What?", CAT), assistant("A cat."), user("And this?", COFFEE))
    answer, inputs = ask(engine, model, *turns, max_new_tokens=12), reference.inputs_of(model, turns)
    wanted, _ = reference.generate(model, inputs, 12)
    assert token_ids(answer) == wanted
    assert answer.started.prompt_tokens == inputs["input_ids"].shape[1]
    assert answer.text == reference.processor_of(model).decode(wanted).removesuffix("<eos>").strip()
    assert 0 < answer.started.visual_tokens < answer.started.prompt_tokens


@every
@pytest.mark.parametrize("method", ["int4", "nf4"])
def test_4bit_shrinks_it_and_the_pool_foresees_that(tiny_model, name, method):
    engine = Engine(Settings(device="cpu", four_bit_method=method))
    full, small = (ask(engine, tiny_model(name), user("What?", CAT), four_bit=each).started for each in (False, True))
    assert small.precision == f"4bit-{method}"
    assert small.weights_bytes < full.weights_bytes
    assert engine.pool.estimate_weights_bytes(resolve(tiny_model(name)), False) == pytest.approx(
        full.weights_bytes, rel=0.02
    )


@every
def test_it_is_held_to_a_schema(engine, tiny_model, name):
    shape = json.dumps({"properties": {"n": {"enum": [1, 2]}}, "required": ["n"]})
    assert json.loads(ask(engine, tiny_model(name), user("What?", CAT), fields=shape, max_new_tokens=30).text)["n"] < 3


def test_two_at_once_stop_and_continue(engine, tiny_model, clip_path):
    asked = [request(tiny_model("qwen2_5_vl"), user("What?", path), max_new_tokens=30) for path in (CAT, clip_path)]
    alone = [token_ids(collect(engine.answer(each))) for each in asked]
    streams = [engine.answer(each) for each in asked]
    for stream in streams:
        next(stream)
    assert [token_ids(collect(stream)) for stream in streams] == alone
    assert token_ids(collect(engine.answer(replace(asked[0], answer_prefix=tuple(alone[0][:3])))))[:27] == alone[0][3:]
    stream = engine.answer(request(tiny_model("qwen2_5_vl"), user("What?", CAT), max_new_tokens=4000))
    next(event for event in stream if isinstance(event, Token))
    stream.close()
    eventually(lambda: all(model.is_idle for model in engine.pool.models))
    eventually(lambda: "vlmdemo-device" not in [thread.name for thread in threading.enumerate()])


def test_a_users_text_stays_text_and_what_it_lacks_is_said(engine, tiny_model):
    assert ask(engine, tiny_model("llava"), user("<image>")).started.visual_tokens == 0
    with pytest.raises(UserError, match="not of the four families"):
        ask(engine, tiny_model("llava"), user("What?", CAT), closer=True)
    assert ask(engine, tiny_model("llava"), user("Hi"), closer=True).tokens  # There is nothing to look closer at.


def test_paligemma_gets_its_makers_prompt_and_its_location_tokens_become_a_box(engine, tiny_model, monkeypatch):
    model = tiny_model("paligemma")
    processor = reference.processor_of(model)
    inputs = processor(images=[Image.open(CAT).convert("RGB")], text=["<image>detect cat"], return_tensors="pt")
    turn = replace(user("cat", CAT), task="detect")
    answer = ask(engine, model, turn, max_new_tokens=8)
    assert answer.started.prompt_tokens == inputs["input_ids"].shape[1]
    assert token_ids(answer) == reference.generate(model, inputs, 8)[0]

    written = processor.tokenizer.encode("<loc0256><loc0000><loc0512><loc0512> cat<eos>", add_special_tokens=False)
    tokens = iter(written)
    monkeypatch.setattr(Sampler, "__call__", lambda self, logits: torch.tensor([next(tokens)]))
    (exchange,) = talk(conversation_of(model), engine, turn).threads[0]
    (mark,) = exchange.marks
    assert mark.bounds == (0, 75, 225.5, 150)


def test_a_type_that_needs_its_own_code_is_refused(tiny_model, tmp_path):
    tiny.edit_json(shutil.copytree(tiny_model("llava"), tmp_path / "a") / "config.json", model_type="internvl_chat")
    with pytest.raises(UserError, match="own code is never run"):
        resolve(str(tmp_path / "a"))


@pytest.mark.weights(SMOLVLM)
def test_real_smolvlm_down_this_path_answers_as_it_does_in_its_family(tmp_path, monkeypatch):
    Image.open(CAT).resize((1024, 200)).save(path := tmp_path / "thin.png")  # five crops at the released setting
    turn = user("What animal is this?", path)
    known = ask(Engine(Settings(device="cpu")), SMOLVLM, turn, budget="released")
    monkeypatch.setattr(import_module("vlmdemo.engine.checkpoints.resolver"), "FAMILIES", ())
    other = ask(Engine(Settings(device="cpu")), SMOLVLM, turn)
    assert other.started.family == "other"
    assert token_ids(other) == token_ids(known)
    assert other.text == known.text


def test_memory_is_checked_for_each_visual_token_once(monkeypatch):
    def refuse(job, pool, prompt_tokens, bidirectional_tokens):
        raise UserError(f"{prompt_tokens} tokens")

    prompt = Prompt([0] * 110, (SimpleNamespace(tokens=100),), slots=list(range(100)), reasoning_open=False)
    monkeypatch.setattr("vlmdemo.engine.local.generic.preprocess", lambda job, model, report: (prompt, None))
    monkeypatch.setattr("vlmdemo.engine.local.admission.check_prompt_fits", refuse)
    with pytest.raises(UserError, match="110 tokens"):
        list(run_alone(_answer_with_generate(SimpleNamespace(answer_prefix=()), model=None, pool=None)))
