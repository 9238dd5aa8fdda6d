"""A schema whose whole answer is one value, and no object."""

import json

import pytest
import torch

from tests.scripted_engine import QWEN
from vlmdemo.chat.extraction import extract_from_text
from vlmdemo.engine.answer import Token
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.engine.local.mask import SchemaMask


@pytest.mark.parametrize(
    ("schema", "value"),
    [({"enum": ["cat", "{dog}"]}, "{dog}"), ({"type": "integer"}, 0), ({"anyOf": [{"type": "boolean"}]}, False)],
)
def test_the_value_is_the_data(schema, value):
    text = json.dumps(value)
    extraction = extract_from_text(text, json.dumps(schema), [Token(1, text, 0, probability=0.5)])
    assert extraction.data == value
    assert extraction.fields[0].confidence == 0.5
    assert not extraction.is_incomplete


@pytest.mark.parametrize(
    ("schema", "text"),
    [({"type": "integer"}, "13"), ({"type": "string"}, '"ca'), ({"type": "string", "maxLength": 20}, f'"{"a" * 20}"')],
)
def test_a_value_that_may_have_been_cut_is_left_out(schema, text):
    extraction = extract_from_text(text, json.dumps(schema), has_ended=False)
    assert extraction.data is None
    assert extraction.is_incomplete


@pytest.mark.parametrize("seed", range(3))
def test_a_local_model_is_held_to_a_choice(seed):
    prompter = load_prompter(resolve(QWEN))
    mask = SchemaMask('{"enum": ["cat", "dog"]}', prompter.tokenizer, prompter.stop_ids, False, False)
    generator = torch.Generator().manual_seed(seed)
    written = []
    for _ in range(20):
        token = int(mask(torch.randn(len(prompter.tokenizer), generator=generator)).argmax())
        if token in prompter.stop_ids:
            break
        mask.accept(token)
        written.append(token)
    assert json.loads(prompter.tokenizer.decode(written)) in ("cat", "dog")
