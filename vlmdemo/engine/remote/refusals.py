"""Remembers what each served model has refused in a request, and leaves that out of later ones.

OpenAI's reasoning models refuse several parameters, and servers differ in the schemas that they enforce strictly.
"""

import json
import re
from collections import defaultdict
from typing import Any

from vlmdemo.core.notes import Note
from vlmdemo.core.options import OPTIONS
from vlmdemo.core.settings import Server

Json = dict[str, Any]

# The parameters that a request can do without, and the words with which a server says that it does not take one.
_OPTIONAL_PARAMETERS = (
    "max_tokens",
    "stream_options",
    *(option.name for option in OPTIONS if option.server_api == "openai"),
)
_UNSUPPORTED = re.compile("support|unrecognized|unknown|unexpected|not permitted|not allowed|deprecated", re.IGNORECASE)
_ABOUT_SCHEMA = re.compile("strict|schema|response_format", re.IGNORECASE)

_refused_parameters: defaultdict[Server, set[str]] = defaultdict(set)
_refused_strict_schemas: defaultdict[Server, set[str]] = defaultdict(set)  # Each is held as its JSON.


def record_refusal(server: Server, sent_body: Json, message: str) -> bool:
    """Remember what a server's complaint about a request refuses. Return whether a retry would now send less."""
    refused = _find_refused_parameters(sent_body, message)
    if refused:
        _refused_parameters[server] |= refused
        return True
    strict_schema = _dump_strict_schema(sent_body)
    if strict_schema and _ABOUT_SCHEMA.search(message):
        _refused_strict_schemas[server].add(strict_schema)
        return True
    return False


def drop_refused(server: Server, body: Json) -> Json:
    """Return the body without what this server has refused. A refused `max_tokens` gets its newer name."""
    refused = _refused_parameters[server]
    arguments = {name: value for name, value in body.items() if name not in refused}
    if "max_tokens" in body and "max_tokens" in refused:
        arguments["max_completion_tokens"] = body["max_tokens"]
    if _is_strict_refused(server, body):
        json_schema = dict(body["response_format"]["json_schema"])
        del json_schema["strict"]
        arguments["response_format"] = body["response_format"] | {"json_schema": json_schema}
    return arguments


def note_refused(server: Server, body: Json) -> list[Note]:
    """Return a note for each of the user's settings that had to be left out of this body."""
    dropped = _refused_parameters[server] & body.keys()
    dropped -= {"max_tokens", "stream_options"}  # The answer is the same without these.
    texts = [f"This model refuses the setting {name}, so it used its own." for name in sorted(dropped)]
    if _is_strict_refused(server, body):
        texts.append("The server refuses strict mode for these fields, so it may not hold the answer to them.")
    return [Note("settings", text) for text in texts]


def _find_refused_parameters(sent_body: Json, message: str) -> set[str]:
    if not _UNSUPPORTED.search(message):
        return set()
    refused = {name for name in _OPTIONAL_PARAMETERS if name in sent_body and re.search(rf"\b{name}\b", message)}
    # `max_tokens` counts as refused only if the server asks for its newer name, which is then sent in its place.
    if "max_completion_tokens" not in message:
        refused.discard("max_tokens")
    return refused


def _is_strict_refused(server: Server, body: Json) -> bool:
    return _dump_strict_schema(body) in _refused_strict_schemas[server]


def _dump_strict_schema(body: Json) -> str:
    """Return the JSON of the schema that the body asks to have enforced strictly, or "" if there is none."""
    json_schema = body.get("response_format", {}).get("json_schema", {})
    return json.dumps(json_schema["schema"]) if json_schema.get("strict") else ""
