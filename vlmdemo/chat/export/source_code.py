"""Format values, calls and whole scripts as Python source.

A user's text must never run as code. So it goes through `format_value`, which quotes it, or into a comment with its
line breaks removed.
"""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

_LINE_WIDTH = 110
_ROOM_FOR_PREFIX = 12  # For what comes before a value on its line, such as "messages = ".
_INDENT = 4
_STANDARD_MODULES = ("base64", "io", "os", "pathlib", "re", "typing")  # Those that the scripts use.


class Code(str):
    """A piece of source code, which `format_value` writes as it is, and not as a string literal."""


def format_value(value: Any, indent: int = 0) -> str:
    """Return a literal for the value. `indent` is the indentation of the line on which it begins."""
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        return _format_string(value)
    if isinstance(value, dict):
        entries = [f"{format_value(key)}: {format_value(item, indent + _INDENT)}" for key, item in value.items()]
        return _format_in_brackets("{", entries, "}", indent)
    if isinstance(value, list | tuple):
        items = [format_value(item, indent + _INDENT) for item in value]
        return _format_in_brackets("[", items, "]", indent)
    return repr(value)


def _format_string(text: str) -> str:
    """Return a string literal, in double quotes unless the text has some of its own."""
    literal = repr(text)
    if '"' in text:
        return literal
    return f'"{literal[1:-1]}"'


def format_call(function: str, *positional: Any, **keywords: Any) -> str:
    arguments = [format_value(value, _INDENT) for value in positional]
    arguments += [f"{name}={format_value(value, _INDENT)}" for name, value in keywords.items()]
    return _format_in_brackets(f"{function}(", arguments, ")", indent=0)


def _format_in_brackets(opening: str, items: list[str], closing: str, indent: int) -> str:
    """Return the items on one line if they fit, or else one to a line. A list of integers is wrapped like text."""
    one_line = opening + ", ".join(items) + closing
    if "\n" not in one_line and indent + len(one_line) < _LINE_WIDTH - _ROOM_FOR_PREFIX:
        return one_line
    rows = items
    if all(item.isdigit() for item in items):
        wrapped = textwrap.wrap(", ".join(items), _LINE_WIDTH - indent - _INDENT)
        rows = [row.rstrip(",") for row in wrapped]
    body = "".join(" " * (indent + _INDENT) + f"{row},\n" for row in rows)
    return opening + "\n" + body + " " * indent + closing


def format_comment(text: str) -> str:
    """Return the text as wrapped comment lines. Its own line breaks become spaces, so none can end the comment."""
    return textwrap.fill(
        " ".join(text.split()),
        _LINE_WIDTH,
        initial_indent="# ",
        subsequent_indent="# ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def assemble_script(
    *,
    differences: Sequence[str],
    setup_comment: str,
    imports: Iterable[str],
    helpers: Sequence[str],
    steps: Sequence[str],
    mark_parser: str,
) -> str:
    """Return a whole script. Its parts come in the order of the arguments, and empty ones are left out.

    `differences` are the reasons why it may give another answer, `helpers` are function definitions, and `steps` are
    the paragraphs of its main code. `mark_parser` is the code that prints the answer's marks.
    """
    header = []
    if differences:
        header.append(format_comment(f"This may not give the same tokens: {'; '.join(differences)}."))
    header.append(setup_comment)
    if mark_parser:
        imports = [*imports, "import re"]
    header.append(_format_imports(imports))
    main_code = "\n\n".join(step for step in steps if step)
    sections = ["\n".join(header), *helpers, main_code, mark_parser]
    return "\n\n\n".join(section for section in sections if section) + "\n"


def _format_imports(imports: Iterable[str]) -> str:
    """Return the import lines in two paragraphs: the standard library's, and then the others."""
    lines = sorted(set(imports), key=lambda line: (line.startswith("from"), line))
    standard = [line for line in lines if line.split()[1] in _STANDARD_MODULES]
    third_party = [line for line in lines if line not in standard]
    return "\n\n".join("\n".join(group) for group in (standard, third_party) if group)
