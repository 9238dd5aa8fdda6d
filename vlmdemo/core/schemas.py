"""Walks a JSON Schema, compiles it to a grammar, and drops the constraints that no grammar can enforce.

Pydantic and zod write keywords such as `uniqueItems`, and patterns that look ahead. The library llguidance, which
compiles the grammar, is asked what it can enforce, so no list of its abilities is kept here.
"""

import json
import re
from collections import Counter
from copy import deepcopy
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

# The grammar allows only one way to write the whitespace in an object, or a model could write spaces for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# These only narrow a value down. Without one of them, an answer still has its fields and their types.
_CONSTRAINT_KEYWORDS = {
    *("format", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "patternProperties", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("oneOf", "not", "if", "then", "else"),
}
_UNNAMED_CHILD_KEYWORDS = (
    "anyOf",
    "oneOf",
    "allOf",
    "prefixItems",
    "items",
    "additionalItems",
    "additionalProperties",
)
_NO_VALUE: Schema = {"not": {}}  # zod lists this among the alternatives of an optional value.
_MAX_FIELDS_PER_PART = 8  # Shared definitions can be reached by exponentially many paths.


class RelaxedSchema(NamedTuple):
    """A schema without the constraints that cannot be enforced."""

    schema: Schema
    dropped: dict[str, list[str]]  # The keywords, by the field's dotted name. The whole answer's name is "".


class _Constraint(NamedTuple):
    part: Schema  # The part of the schema that has the keyword.
    keyword: str
    fields: list[str]  # The fields that this part describes.


def write_grammar(schema: Schema) -> str:
    """Return the llguidance grammar for a schema, whether or not it compiles."""
    from llguidance import LLMatcher

    body = json.dumps(schema | {"x-guidance": _SPACING})
    # A model may write up to two spaces or line breaks before the object.
    return LLMatcher.grammar_from_lark(f"start: /[ \\n]{{1,2}}/? body\nbody: %json {body}")


def find_problem(schema: Schema) -> str:
    """Return the reason why a schema's grammar does not compile, or "" if it does."""
    from llguidance import LLMatcher

    problem = LLMatcher.validate_grammar(write_grammar(schema))
    # The message begins with a position in our grammar, which would mean nothing to the user.
    return re.sub(r"^at \d+\(\d+\): ", "", problem.partition("\n")[0])


def relax_schema(original: Schema) -> RelaxedSchema:
    """Drop only the constraints that keep a schema from compiling. One that is wrong in itself still will not."""
    if not find_problem(original):
        return RelaxedSchema(original, {})
    schema = deepcopy(original)
    constraints = []
    for part, fields in _list_parts(schema):
        if isinstance(part.get("anyOf"), list):
            part["anyOf"] = [alternative for alternative in part["anyOf"] if alternative != _NO_VALUE]
        constraints += [_Constraint(part, keyword, fields) for keyword in part if keyword in _CONSTRAINT_KEYWORDS]

    removed_values = [_remove(constraint) for constraint in constraints]
    if find_problem(schema):
        return RelaxedSchema(schema, {})
    dropped: dict[str, list[str]] = {}
    for constraint in _restore_enforceable(schema, list(zip(constraints, removed_values, strict=True))):
        for field in constraint.fields:
            keywords = dropped.setdefault(field, [])
            if constraint.keyword not in keywords:
                keywords.append(constraint.keyword)
    return RelaxedSchema(schema, dropped)


def follow_reference(reference: object, root: Schema) -> Any:
    """Return what a reference such as "#/$defs/item" points to, or None."""
    if not isinstance(reference, str):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _list_parts(root: Schema) -> list[tuple[Schema, list[str]]]:
    """Return each part of a schema that describes a value, with the dotted names of the fields that it applies to."""
    parts: dict[int, tuple[Schema, list[str]]] = {}  # by identity
    visits = Counter[int]()
    # Each entry has a part, its field, and the identities of the parts that lead to it, since references may cycle.
    pending: list[tuple[Any, str, frozenset[int]]] = [(root, "", frozenset())]
    while pending:
        part, field, ancestors = pending.pop()
        if not isinstance(part, dict) or id(part) in ancestors or visits[id(part)] >= _MAX_FIELDS_PER_PART:
            continue
        visits[id(part)] += 1
        _, fields = parts.setdefault(id(part), (part, []))
        fields.append(field)
        children = _list_children(part, field, root)
        pending += [(child, name, ancestors | {id(part)}) for child, name in reversed(children)]
    return list(parts.values())


def _list_children(part: Schema, field: str, root: Schema) -> list[tuple[Any, str]]:
    """Return the schemas that a part holds or refers to, each with the name of its field."""
    children = [(follow_reference(part.get("$ref"), root), field)]
    for keyword in _UNNAMED_CHILD_KEYWORDS:
        value = part.get(keyword)
        children += [(child, field) for child in (value if isinstance(value, list) else [value])]
    if isinstance(part.get("patternProperties"), dict):
        children += [(child, field) for child in part["patternProperties"].values()]
    if isinstance(part.get("properties"), dict):
        children += [(child, f"{field}.{name}" if field else name) for name, child in part["properties"].items()]
    return children


def _remove(constraint: _Constraint) -> Schema:
    """Take a constraint out of its part, so that more values fit. Return the keywords and values that were taken."""
    part, keyword, _ = constraint
    removed = {keyword: part.pop(keyword)}
    if keyword == "oneOf":  # The alternatives stay. Only the demand that just one of them fits goes.
        part.setdefault("anyOf", removed[keyword])
    if keyword == "patternProperties" and "additionalProperties" in part:  # It would now apply to the matching keys.
        removed["additionalProperties"] = part.pop("additionalProperties")
    return removed


def _restore_enforceable(schema: Schema, removals: list[tuple[_Constraint, Schema]]) -> list[_Constraint]:
    """Put back the constraints with which the schema still compiles, and return the others.

    They are tried by halves, since a long schema has many constraints, of which few are at fault.
    """
    for (part, keyword, _), removed in removals:
        if keyword == "oneOf" and part["anyOf"] is removed[keyword]:
            del part["anyOf"]
        part.update(removed)
    if not find_problem(schema):
        return []
    for constraint, _ in removals:
        _remove(constraint)
    if len(removals) == 1:
        return [removals[0][0]]
    middle = len(removals) // 2
    return _restore_enforceable(schema, removals[:middle]) + _restore_enforceable(schema, removals[middle:])
