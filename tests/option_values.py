"""A value that is not the default for every row of the options table."""

import json

from tests.scripted_engine import QWEN
from vlmdemo.chat.column import COLUMN_OPTIONS, Column
from vlmdemo.core.options import OPTIONS, SHARED_OPTIONS, Options


def _choose_value(option, row):
    """Return a value by the option's type. No two numbers or texts are equal, so a mix-up of two options shows."""
    if option.name == "fields":
        return json.dumps({"type": "object", "properties": {"animal": {"type": "string"}}})
    if option.name == "box_format":
        return "yxyx/100"
    if option.is_switch:
        return True
    if option.is_text:
        return f"Some words for {option.name}."
    if option.value_type is float:
        return (20 + row) / 100
    return 100 + row


OPTION_VALUES = {option.name: _choose_value(option, row) for row, option in enumerate(OPTIONS)}


def make_column(values):
    """Return a column with those of the values that a column can set."""
    own = {name: values[option.name] for name, option in COLUMN_OPTIONS.items() if option.name in values}
    return Column(QWEN, **own)


def make_shared(values):
    """Return options with those of the values that all columns can share."""
    return Options(**{option.name: values[option.name] for option in SHARED_OPTIONS if option.name in values})
