"""Answers that are held to a shape. Random weights would never write JSON by themselves."""

import json
from dataclasses import replace

import pytest
import torch

from tests.support import CAT, SMOLVLM, ask, collect, request, token_ids, user
from vlmdemo.chat.extraction import extract_fields
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.engine.local.mask import SchemaMask

PROPERTIES = {
    "name": {"type": "string", "maxLength": 5},
    "tags": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2},
}
SHAPE = json.dumps({"properties": PROPERTIES, "required": ["name", "tags"]})
OPTIONS = {"fields": SHAPE, "budget": 64, "max_new_tokens": 80}


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "seed": 1}])
@pytest.mark.parametrize("family", ["qwen3_vl", "molmo2", "idefics3", "isaac"])
def test_every_family_fits_the_schema(engine, tiny_model, family, sampling):
    answer = ask(engine, tiny_model(family), user("What?", CAT), **OPTIONS, **sampling)
    data = json.loads(answer.text)
    assert answer.finish == "stop"
    assert list(data) == ["name", "tags"]
    assert len(data["name"]) <= 5
    assert set(data["tags"]) <= {1, 2}
    assert all(0 < each.confidence <= 1 for each in extract_fields(answer))


def test_a_constraint_that_cannot_be_enforced_is_noted_and_the_rest_holds(engine, tiny_model):
    properties = PROPERTIES | {"tags": PROPERTIES["tags"] | {"uniqueItems": True}}
    fields = json.dumps({"properties": properties, "required": ["name", "tags"]})
    answer = ask(engine, tiny_model("isaac"), user("What?", CAT), **OPTIONS | {"fields": fields})
    assert set(json.loads(answer.text)["tags"]) <= {1, 2}
    assert any("uniqueItems in tags" in str(note) for note in answer.started.notes)


def test_a_cut_object_is_continued_in_its_shape(engine, tiny_model):
    asked = request(tiny_model("isaac"), user("What?", CAT), **OPTIONS)
    whole = token_ids(collect(engine.answer(asked)))
    assert token_ids(collect(engine.answer(replace(asked, answer_prefix=tuple(whole[:6]))))) == whole[6:]


@pytest.mark.parametrize("opened", [True, False])
def test_reasoning_is_free_and_the_object_follows_it(tiny_model, opened):
    prompter = load_prompter(resolve(tiny_model("qwen3_vl")))
    tokenizer, stop = prompter.tokenizer, min(each for each in prompter.stop_ids if each is not None)
    mask, logits = SchemaMask("a", tokenizer, prompter.stop_ids, opened, not opened), torch.zeros(len(tokenizer))
    for token in tokenizer.encode(("" if opened else "<think>") + "Hm.</think>", add_special_tokens=False):
        assert mask(logits)[token] == 0
        assert mask(logits)[stop] == -torch.inf
        mask.accept(token)
    allowed = {tokenizer.decode([token]).strip()[:1] for token in mask(logits).isfinite().nonzero().flatten().tolist()}
    assert allowed - {""} == {"{"}


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ("{oops", "not valid JSON"),
        (",", "name some"),
        ('{"a": 1}', "no fields"),
        ('{"items": {"type": "x"}}', "cannot be used"),
    ],
)
def test_a_bad_schema_is_refused_before_any_work(engine, tiny_model, fields, said):
    with pytest.raises(UserError, match=said):
        next(engine.answer(request(tiny_model("isaac"), user("What?"), fields=fields)))


@pytest.mark.weights(SMOLVLM)
def test_real_weights_fill_named_fields(engine):
    answer = ask(engine, SMOLVLM, user("What is this?", CAT), fields="animal", budget=64, max_new_tokens=80)
    assert "cat" in json.loads(answer.text)["animal"].lower()
