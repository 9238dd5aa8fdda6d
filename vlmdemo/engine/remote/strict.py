"""Tells whether a JSON Schema keeps the rules of OpenAI's strict mode, without which OpenAI does not enforce it.

Only the rules on a schema's shape are checked. Its limits on size vary by model, and `refusals.py` learns of those.
"""

from typing import Any

_UNSUPPORTED_KEYWORDS = {"allOf", "oneOf", "not", "dependentRequired", "dependentSchemas", "if", "then", "else"}
_TYPING_KEYWORDS = {"type", "anyOf", "$ref", "enum", "const"}


def allows_strict_mode(schema: dict[str, Any]) -> bool:
    """Return whether the schema is of one object, in which every object is closed and requires all its properties."""
    if schema.get("type") != "object" or "anyOf" in schema:
        return False
    try:
        return _keeps_rules(schema)
    except (AttributeError, TypeError):  # A keyword has a value of the wrong kind, in a part that nothing refers to.
        return False


def _keeps_rules(schema: object) -> bool:
    if not isinstance(schema, dict) or schema.keys() & _UNSUPPORTED_KEYWORDS or not schema.keys() & _TYPING_KEYWORDS:
        return False
    named_types = schema.get("type")
    types = named_types if isinstance(named_types, list) else [named_types]
    properties = schema.get("properties", {})
    if "object" in types or properties:
        is_closed = schema.get("additionalProperties") is False
        if not is_closed or set(schema.get("required", ())) != set(properties):
            return False

    children = [*properties.values(), *schema.get("anyOf", ())]
    for keyword in ("$defs", "definitions"):
        children += schema.get(keyword, {}).values()
    if "array" in types:
        children.append(schema.get("items"))
    return all(_keeps_rules(child) for child in children)
