"""A schema whose whole answer is one value, and no object."""

import json

import pytest

from vlmdemo.chat.extraction import extract_from_text
from vlmdemo.engine.answer import Token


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
