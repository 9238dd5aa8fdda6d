"""The shape that an answer must have, given as field names or a JSON Schema; and the object in an answer."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import json_repair

from vlmdemo.core.errors import UserError, first_line

_LONGEST_VALUE = 200  # characters of a named field, so that a model that rambles still closes the object
_LONGEST_SCHEMA = 50_000
# One spelling of the gaps, or a model could write spaces for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_OBJECT_START = re.compile(r"(?:\[\s*)?\{|^\s*\[")
# A quote closes a string only where JSON could go on after it, since models forget to escape those in 12" pipe.
_JSON_PART = re.compile(
    r"""
    (?P<quote>["']) (?: \\.? | (?!(?P=quote)[ \t]*(?:[,:}\]\r\n]|//|\Z)) . )*+ (?P<closed>(?P=quote))?
    | (?P<empty> \[\s*\] | \{\s*\} )
    | [\[\]{},:]
    | [^\s\[\]{},:]+
    """,
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {"{": "}", "[": "]"}

Path = tuple[str | int, ...]  # the keys and list positions that lead to a value


class WrittenObject(NamedTuple):
    data: dict[str, Any] | list[Any] | None
    is_closed: bool
    spans: list[tuple[int, int]]  # where in the text each of its leaves starts and ends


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


def longest_object(fields: str) -> int | None:
    """Return the most bytes that an object of named fields can take, or None for a schema."""
    if is_schema(fields):
        return None
    widest_value = "\0" * _LONGEST_VALUE  # JSON spells each of these in six bytes
    return len(json.dumps(dict.fromkeys(field_names(fields), widest_value)))


def length_limit(fields: str, path: Path) -> int | None:
    """Return the maxLength of the string at `path`, or None if it has none or its length is prescribed."""
    root = schema_of(fields)
    schemas = _expand([root], root)
    for step in path:
        schemas = _expand([_child_schema(schema, step) for schema in schemas], root)
    limits = [schema["maxLength"] for schema in schemas if isinstance(schema.get("maxLength"), int)]
    limit = max(limits, default=None)
    for schema in schemas:
        if schema.keys() & {"const", "enum", "format"} or schema.get("minLength") == limit:
            return None
    return limit


def _child_schema(schema: dict[str, Any], step: str | int) -> Any:
    if isinstance(step, str):
        return schema.get("properties", {}).get(step, schema.get("additionalProperties"))
    first_items = schema.get("prefixItems", ())
    return first_items[step] if step < len(first_items) else schema.get("items")


def _expand(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the schemas together with all that they refer to or combine."""
    found: dict[int, dict[str, Any]] = {}  # by identity, since references may form a cycle
    pending = list(schemas)
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [part for keyword in ("anyOf", "oneOf", "allOf") for part in schema.get(keyword, ())]
            if "$ref" in schema:
                pending.append(_follow_reference(schema["$ref"], root))
    return list(found.values())


def _follow_reference(reference: str, root: dict[str, Any]) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def object_in(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the object in a text, also amid prose or in single quotes. A value that was cut short is left out."""
    return read_object(text).data


def read_object(text: str) -> WrittenObject:
    """Find the object in a text. One that never closes is read up to its last whole value."""
    first = _OBJECT_START.search(text)
    if first is None:
        return WrittenObject(None, False, [])
    begin = first.end() - len(first[0].lstrip())
    end, closers, spans = _scan(text, begin)
    # A model may correct itself with a further object.
    while not closers and (start := text.find("{", end)) >= 0:
        next_end, next_closers, next_spans = _scan(text, start)
        if next_closers:
            break
        end = next_end
        spans += next_spans
    try:
        data = json_repair.loads(text[begin:end] + closers)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict | list):
        return WrittenObject(None, False, [])
    return WrittenObject(data, not closers, spans)


def _scan(text: str, start: int) -> tuple[int, str, list[tuple[int, int]]]:
    """Return where an object's last whole value ends, the brackets that it still lacks there, and its leaves' spans."""
    closers: list[str] = []
    spans, previous = [], ""
    end, depth = start + 1, 1
    for part in _JSON_PART.finditer(text, start):
        written = part[0]
        if written in _CLOSERS:
            closers.append(_CLOSERS[written])
        elif written in ("}", "]"):
            closers.pop()
            end, depth = part.end(), len(closers)
        elif written == ",":
            end, depth = part.start(), len(closers)
        elif written != ":" and (previous == ":" or closers[-1:] != ["}"]):
            spans.append(part.span())
            # A number is known to be whole only once something follows it.
            if part["closed"] or part["empty"] or written in ("true", "false", "null"):
                end, depth = part.end(), len(closers)
        if not closers:
            break
        previous = written
    return end, "".join(reversed(closers[:depth])), spans


def leaves_by_path(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the values that hold no others, in the order in which they were written."""
    if isinstance(value, dict | list) and value:
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves_by_path(child, (*path, step))
    else:
        yield path, value


def name_of(path: Path, name: str = "") -> str:
    """Return a name such as items[2].price. `name` is that of the value from which the path starts."""
    for step in path:
        if isinstance(step, int):
            name += f"[{step}]"
        else:
            name += f".{step}" if name else step
    return name


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values that hold no others, each with its name."""
    for path, leaf in leaves_by_path(value):
        yield name_of(path, name), leaf


def shown(value: Any) -> str:
    return value if isinstance(value, str) else "" if value in (None, [], {}) else json.dumps(value, ensure_ascii=False)
