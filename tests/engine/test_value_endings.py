"""A value ends where the model ends it, whatever follows it in the object."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from vlmdemo.engine.local.mask import SchemaMask

WORDS = ['",', '"}', '"]', '"},', '"\n', '%"', '%",', ' "', ' "",', "},"]
TEXT, NUMBER = {"type": "string"}, {"type": "number"}


@pytest.fixture(scope="module")
def tokenizer():
    """Single bytes, and tokens that join a closing quote to what follows it, as every real vocabulary has."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spellings = [*sorted(byte_level.alphabet()), *(byte_level.pre_tokenize_str(word)[0][0] for word in WORDS)]
    ids = {spelling: number for number, spelling in enumerate(spellings)}
    backend = Tokenizer(models.BPE(ids, merges=[("Ġ", '"')]))
    backend.pre_tokenizer, backend.decoder = byte_level, decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def next_text(tokenizer, schema, written, *preferred):
    """Return the greedy choice after `written`, for a model that likes these tokens best, in this order."""
    mask = SchemaMask(json.dumps(schema), tokenizer, [tokenizer.eos_token_id], False, False)
    for token in tokenizer.encode(written):
        mask.accept(token)
    ids = {tokenizer.decode([token]): token for token in range(len(tokenizer))}
    logits = torch.zeros(len(tokenizer))
    for rank, text in enumerate(preferred):
        logits[ids[text]] = 10 - rank / 4
    return tokenizer.decode([int(mask(logits).argmax())])


@pytest.mark.parametrize(
    ("schema", "written", "wanted", "chosen"),
    [
        (object_of(a=TEXT), '{"a": "31.00', '",', '"'),
        (object_of(a=TEXT), '{"a": "31.00', '"\n', '"'),
        (object_of(a=TEXT), '{"a": "31.00', '"},', '"}'),
        (object_of(a=TEXT), '{"a": "31', '%",', '%"'),
        (object_of(a=TEXT, b=TEXT), '{"a": "31.00', '"}', '"'),
        (object_of(a=object_of(b=TEXT), c=TEXT), '{"a": {"b": "31.00', '",', '"'),
        ({"items": object_of(a=TEXT)}, '[{"a": "31.00', '",', '"'),
        ({"items": TEXT, "maxItems": 1}, '["31.00', '",', '"'),
        (object_of(a=NUMBER), '{"a": 31.00', ",", "}"),
        (object_of(a=NUMBER), '{"a": 31.00', "\n", "}"),
        (object_of(a=NUMBER, b=TEXT), '{"a": 31.00', "}", ","),
        (object_of(a=TEXT, b=object_of(c=NUMBER)), '{"a": "5\\" \\\\", "b": {"c": 31', ",", "}"),
        ({"items": NUMBER, "maxItems": 1}, "[31", ",", "]"),
        ({"items": NUMBER}, "[31", "\n", "]"),
    ],
)
def test_an_ending_that_the_shape_forbids_still_ends_the_value(tokenizer, schema, written, wanted, chosen):
    assert next_text(tokenizer, schema, written, wanted, "0") == chosen


@pytest.mark.parametrize(
    ("schema", "written", "preferred", "chosen"),
    [
        (object_of(a=TEXT), '{"a": "31.0', ["0", '",'], "0"),
        (object_of(a=NUMBER), '{"a": 31.0', ["0", ","], "0"),
        (object_of(a=TEXT), '{"a": "31', ["\n", "0"], "0"),
        (object_of(a=TEXT), '{"a": "31', [",", "0"], ","),
        ({"items": NUMBER}, "[", ["\n", "3"], "3"),
    ],
)
def test_a_value_that_the_model_has_not_ended_goes_on(tokenizer, schema, written, preferred, chosen):
    assert next_text(tokenizer, schema, written, *preferred) == chosen


def test_the_ways_to_end_a_value_count_together(tokenizer):
    assert next_text(tokenizer, object_of(a=TEXT), '{"a": "31.00', "0", '",', '"\n') == '"'


@pytest.mark.parametrize(
    ("shape", "chosen"),
    [(TEXT, ' "'), ({"type": ["string", "null"]}, ' "'), (NUMBER, " "), ({"type": ["string", "number"]}, " ")],
)
def test_a_model_that_begins_a_number_where_only_text_fits_opens_the_string(tokenizer, shape, chosen):
    assert next_text(tokenizer, object_of(a=shape), '{"a":', " ") == chosen
