"""The shape that an answer must have, given as field names or a JSON Schema; and the object in an answer."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import json_repair

from vlmdemo.errors import UserError, first_line

_LONGEST_VALUE = 200  # characters of a named field, so that a model that rambles still closes the object
_LONGEST_SCHEMA = 50_000
# One spelling of the gaps, or a model could write spaces for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def field_names(fields: str) -> list[str]:
    """Those at the top of the object."""
    return list(schema_of(fields).get("properties", ())) if fields else []


def is_schema(fields: str) -> bool:
    return fields.lstrip().startswith(("{", "["))


@lru_cache(maxsize=64)
def schema_of(fields: str) -> dict[str, Any]:
    if len(fields) > _LONGEST_SCHEMA:
        raise UserError(f"The fields take {len(fields):,} characters; the limit is {_LONGEST_SCHEMA:,}.")
    if not is_schema(fields):
        names = list(dict.fromkeys(filter(None, map(str.strip, re.split(r"[,;\n]", fields)))))
        if not names:
            raise UserError(f"The fields are {fields!r}; name some, such as: vendor, date, total")
        properties = {name: {"type": "string", "maxLength": _LONGEST_VALUE} for name in names}
        return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}
    try:
        schema = json.loads(fields)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The schema is not valid JSON ({first_line(error)}).") from None
    if not (isinstance(schema, dict) and schema.keys() & {"properties", "items", "$ref", "anyOf", "oneOf", "allOf"}):
        raise UserError("The schema describes no fields. Give a JSON Schema with properties, or names such as: a, b")
    if not isinstance(schema.get("properties", {}), dict):
        raise UserError("The schema's properties must be an object, with a schema for each field.")
    # People leave these out beside properties, which would let any value pass.
    return ({"type": "object", "additionalProperties": False} if "properties" in schema else {}) | schema


@lru_cache(maxsize=64)
def grammar_of(fields: str) -> str:
    """For llguidance. A schema that it cannot hold an answer to is refused."""
    from llguidance import LLMatcher

    body = json.dumps(schema_of(fields) | {"x-guidance": _SPACING})
    grammar = LLMatcher.grammar_from_lark(f"start: /[ \\n]{{1,2}}/? body\nbody: %json {body}")
    if problem := LLMatcher.validate_grammar(grammar):
        cause = re.sub(r"^at \d+\(\d+\): ", "", problem.splitlines()[0])
        raise UserError(f"The schema cannot be used: {cause}")
    return grammar


def instruction(fields: str) -> str:
    """A model that is only masked would not know what it is being asked for."""
    if is_schema(fields):
        return f"Answer in JSON that fits this schema: {json.dumps(schema_of(fields), ensure_ascii=False)}"
    return f"Answer in JSON with the keys {', '.join(field_names(fields))}."


def object_in(text: str) -> dict[str, Any] | list[Any] | None:
    """Also amid prose, in single quotes or cut short."""
    start = re.search(r"(?:\[\s*)?\{|^\s*\[", text)
    try:
        found = start and json_repair.loads(text[start.start() :])
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict | list) else None


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """In the order in which they were written, with names such as items[2].price."""
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from leaves(each, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and value:
        for at, each in enumerate(value):
            yield from leaves(each, f"{name}[{at}]")
    else:
        yield name, value


def shown(value: Any) -> str:
    return value if isinstance(value, str) else "" if value in (None, [], {}) else json.dumps(value, ensure_ascii=False)
