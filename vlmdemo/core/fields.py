"""The `fields` option, which makes an answer a JSON object. Its text is either a list of names or a JSON Schema."""

import json
import re
from functools import lru_cache
from typing import Any

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.json_objects import ValuePath
from vlmdemo.core.schemas import RelaxedSchema, find_problem, follow_reference, relax_schema, write_grammar

_MAX_VALUE_CHARS = 200  # For each field in a list of names, so that a model that rambles still closes the object.
_MAX_SCHEMA_CHARS = 50_000
# A schema has at least one of these. JSON with none of them, such as an example of the answer, would allow anything.
_SHAPE_KEYWORDS = {"type", "properties", "items", "prefixItems", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def list_field_names(fields: str) -> list[str]:
    """Return the keys of the answer's outermost object."""
    return list(collect_field_schemas(fields))


def collect_field_schemas(fields: str) -> dict[str, Any]:
    """Return the schema of each key of the answer's outermost object, which the root may only refer to."""
    if not fields:
        return {}
    root = build_schema(fields)
    schema = root
    if isinstance(root.get("$ref"), str) and "properties" not in root:
        schema = follow_reference(root["$ref"], root)
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def is_schema(fields: str) -> bool:
    """Return whether the option holds JSON, as opposed to names. A JSON list counts, and is later refused."""
    return fields.lstrip().startswith(("{", "["))


@lru_cache(maxsize=64)
def build_schema(fields: str) -> dict[str, Any]:
    """Return the JSON Schema that the option stands for, or raise a UserError if it cannot be read."""
    if len(fields) > _MAX_SCHEMA_CHARS:
        raise UserError(f"The fields take {len(fields):,} characters; the limit is {_MAX_SCHEMA_CHARS:,}.")
    return _parse_schema(fields) if is_schema(fields) else _build_schema_from_names(fields)


def _build_schema_from_names(fields: str) -> dict[str, Any]:
    """Return the schema of an object with a required string for each name."""
    pieces = [piece.strip() for piece in re.split(r"[,;\n]", fields)]
    names = list(dict.fromkeys(piece for piece in pieces if piece))
    if not names:
        raise UserError(f"The fields are {fields!r}; name some, such as: vendor, date, total")
    properties = {name: {"type": "string", "maxLength": _MAX_VALUE_CHARS} for name in names}
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


def _parse_schema(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The schema is not valid JSON ({first_line(error)}).") from None
    if not (isinstance(schema, dict) and schema.keys() & _SHAPE_KEYWORDS):
        raise UserError("The schema describes no fields. Give a JSON Schema with properties, or names such as: a, b")
    if "properties" not in schema:
        return schema
    if not isinstance(schema["properties"], dict):
        raise UserError("The schema's properties must be an object, with a schema for each field.")
    # People often write only "properties". Without these two defaults, any value at all would fit.
    return {"type": "object", "additionalProperties": False} | schema


@lru_cache(maxsize=64)
def _relax(fields: str) -> RelaxedSchema:
    try:
        return relax_schema(build_schema(fields))
    except RecursionError:
        raise UserError("The schema is nested too deeply.") from None


def build_enforced_schema(fields: str) -> dict[str, Any]:
    """Return the schema that an answer is held to, here or by a server. It lacks what no grammar can enforce."""
    return _relax(fields).schema


def explain_dropped_constraints(fields: str) -> str:
    """Return a note that names each field whose constraints are not all enforced, or "" if there is none."""
    dropped = _relax(fields).dropped if is_schema(fields) else {}
    if not dropped:
        return ""
    places = [f"{' and '.join(keywords)} in {name or 'the whole answer'}" for name, keywords in dropped.items()]
    return f"The prompt asks for the whole schema, but this cannot be enforced: {'; '.join(places)}."


@lru_cache(maxsize=64)
def build_grammar(fields: str) -> str:
    """Return the llguidance grammar that constrains an answer, or raise a UserError if the schema is not valid."""
    schema = build_enforced_schema(fields)
    if problem := find_problem(schema):
        raise UserError(f"The schema cannot be used: {problem}")
    return write_grammar(schema)


def write_instruction(fields: str) -> str:
    """Return the sentence that asks for the fields. The grammar alone would not tell the model what is wanted."""
    if is_schema(fields):
        return f"Answer in JSON that fits this schema: {json.dumps(build_schema(fields), ensure_ascii=False)}"
    return f"Answer in JSON with the keys {', '.join(list_field_names(fields))}."


def allows_bare_value(fields: str) -> bool:
    """Return whether the whole answer may be a string, a number, a boolean or null, as with an `enum` at the top."""
    root = build_schema(fields)
    for schema in _expand_schemas([root], root):
        declared = schema.get("type", [])
        types = declared if isinstance(declared, list) else [declared]
        if schema.keys() & {"enum", "const"} or any(name not in ("object", "array") for name in types):
            return True
    return False


def count_max_object_bytes(fields: str) -> int | None:
    """Return the most bytes that an object of named fields can take, or None for a schema."""
    if is_schema(fields):
        return None
    widest_value = "\0" * _MAX_VALUE_CHARS  # JSON spells each of these in six bytes
    return len(json.dumps(dict.fromkeys(list_field_names(fields), widest_value)))


def find_max_length(fields: str, path: ValuePath) -> int | None:
    """Return the maxLength at which the string at `path` may have been cut off.

    Return None if it has no limit, or if the schema prescribes its value or its length, so that it cannot be cut.
    """
    root = build_enforced_schema(fields)
    schemas = _expand_schemas([root], root)
    for step in path:
        schemas = _expand_schemas([_get_child_schema(schema, step) for schema in schemas], root)
    limits = [schema["maxLength"] for schema in schemas if isinstance(schema.get("maxLength"), int)]
    if not limits:
        return None
    limit = max(limits)
    for schema in schemas:
        if schema.keys() & {"const", "enum", "format"} or schema.get("minLength") == limit:
            return None
    return limit


def _get_child_schema(schema: dict[str, Any], step: str | int) -> Any:
    """Return the schema of an object's key or of a list's item, or None if there is none."""
    if isinstance(step, str):
        return schema.get("properties", {}).get(step, schema.get("additionalProperties"))
    if isinstance(schema.get("items"), list):  # This is a tuple in draft 7, which zod writes.
        schema = {"prefixItems": schema["items"], "items": schema.get("additionalItems")}
    first_items = schema.get("prefixItems", ())
    return first_items[step] if step < len(first_items) else schema.get("items")


def _expand_schemas(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the schemas together with all that they refer to or combine."""
    reached: dict[int, dict[str, Any]] = {}  # by identity, since references may form a cycle
    pending = list(schemas)
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in reached:
            reached[id(schema)] = schema
            pending += [part for keyword in ("anyOf", "oneOf", "allOf") for part in schema.get(keyword, ())]
            if "$ref" in schema:
                pending.append(follow_reference(schema["$ref"], root))
    return list(reached.values())
