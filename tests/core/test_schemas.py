"""Schemas as Pydantic and zod write them are taken, without the constraints that no grammar can enforce."""

import json
from datetime import date
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import UUID4, BaseModel, Field, SecretStr, create_model

from tests.support import DATA
from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import (
    build_enforced_schema,
    build_grammar,
    build_schema,
    explain_dropped_constraints,
    find_max_length,
    write_instruction,
)

TEXT = {"type": "string"}


class Cat(BaseModel):
    kind: Literal["cat"]
    toys: set[str]


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    tags: set[str]
    branches: list["Tree"] = []


def fits(fields, value):
    """Tell whether the grammar lets a model write this value, byte by byte."""
    matcher = LLMatcher(LLTokenizer("byte"), build_grammar(fields), log_level=0)
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


def list_dropped(fields):
    return explain_dropped_constraints(fields).partition("enforced: ")[2].removesuffix(".")


def with_field(schema):
    return json.dumps({"type": "object", "properties": {"x": schema}, "required": ["x"]})


@pytest.mark.parametrize(
    ("name", "right", "dropped"),
    [
        ("schema_lookahead.json", {"contact": "desk@example.org"}, "pattern in contact"),
        ("schema_unique.json", {"tags": ["tea", "jam"]}, "uniqueItems in tags"),
        ("schema_record.json", {"extras": {"aisle": "4"}}, "propertyNames in extras"),
    ],
)
def test_a_schema_is_taken_with_a_note_that_names_the_field(name, right, dropped):
    fields = (DATA / "schemas" / name).read_text()
    assert fits(fields, right)
    assert not fits(fields, dict.fromkeys(right, "plain words"))
    assert list_dropped(fields) == dropped
    assert json.loads(write_instruction(fields).partition(": ")[2]) == json.loads(fields)


@pytest.mark.parametrize(
    ("annotation", "right", "wrong", "dropped"),
    [
        (set[int], [1, 2], ["a"], "uniqueItems in x"),
        (dict[Literal["a", "b"], int], {"a": 1}, {"a": "b"}, "propertyNames in x"),
        (UUID4, "0f8fad5b-d9cb-469f-a165-70867728950e", 1, "format in x"),
        (SecretStr | None, None, 1, "format in x"),
        (list[Path], ["a/b"], [1], "format in x"),
        (Fraction, "1/2", [], "format in x"),
        (Annotated[float, Field(ge=0, le=1e300)], 1.5, -1.5, "maximum in x"),
        (Annotated[str, Field(pattern=r"\bno\b", max_length=3)], "no", "no no", "pattern in x"),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}, {"kind": "ox"}, "uniqueItems in x.toys"),
        (Tree, {"tags": [], "branches": [{"tags": ["a"]}]}, {"tags": [1]}, "uniqueItems in x.tags"),
        (date, "2024-02-03", "soon", ""),
    ],
)
def test_what_pydantic_writes(annotation, right, wrong, dropped):
    fields = json.dumps(create_model("Form", x=(annotation, ...)).model_json_schema())
    assert fits(fields, {"x": right})
    assert not fits(fields, {"x": wrong})
    assert list_dropped(fields) == dropped


@pytest.mark.parametrize(
    ("schema", "right", "wrong", "dropped"),
    [
        ({"anyOf": [{"anyOf": [{"not": {}}, TEXT]}, {"type": "null"}]}, "a", 1, ""),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, "a", "oneOf in x"),
        (TEXT | {"format": "starts_with", "pattern": "^a.*"}, "ab", "b", "format in x"),
        ({"type": "array", "items": [TEXT | {"format": "cuid"}]}, ["a"], [1], "format in x"),
        (
            {"type": "object", "patternProperties": {"^(?!_)": TEXT}, "additionalProperties": False},
            {"a": "b"},
            1,
            "patternProperties in x",
        ),
    ],
)
def test_other_forms(schema, right, wrong, dropped):
    fields = with_field(schema)
    assert fits(fields, {"x": right})
    assert not fits(fields, {"x": wrong})
    assert list_dropped(fields) == dropped


def test_each_field_that_shares_a_definition_is_named():
    fields = json.dumps(create_model("Pets", mine=(Cat, ...), yours=(Cat, ...)).model_json_schema())
    assert list_dropped(fields) == "uniqueItems in mine.toys; uniqueItems in yours.toys"


def test_a_field_that_is_named_like_a_keyword_stays():
    fields = json.dumps({"properties": {"format": TEXT | {"format": "path"}, "pattern": TEXT}})
    assert build_enforced_schema(fields)["properties"] == {"format": TEXT, "pattern": TEXT}


def test_a_schema_that_can_be_enforced_is_left_as_it_is():
    fields = with_field({"oneOf": [TEXT | {"format": "date"}, {"type": "integer", "minimum": 1}]})
    assert json.dumps(build_enforced_schema(fields)) == json.dumps(build_schema(fields))
    assert explain_dropped_constraints(fields) == ""


def test_a_string_whose_format_is_dropped_can_be_cut():
    assert find_max_length(with_field(TEXT | {"format": "path", "maxLength": 30}), ("x",)) == 30


def test_a_string_in_a_tuple_of_draft_7_can_be_cut():
    assert find_max_length(with_field({"type": "array", "items": [TEXT | {"maxLength": 30}]}), ("x", 0)) == 30


def test_a_mistake_is_named_and_not_what_would_be_dropped():
    with pytest.raises(UserError, match="Invalid type: strng"):
        build_grammar(with_field({"type": "array", "uniqueItems": True, "items": {"type": "strng"}}))
