"""The menus with which the user corrects how a batch's table is read, and what a choice in one of them changes.

Each column has a menu for its role. Any other menu appears only for a table that can be read in two ways.
"""

import codecs
import json
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path

from vlmdemo.chat.history.item import Item, TableChoices
from vlmdemo.core.box_format import BOX_FORMATS, ORDERS, BoxFormat
from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import list_field_names
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.controls import ControlNames
from vlmdemo.evals.batches.questions import BatchSpec, TableReading
from vlmdemo.evals.batches.reading.headings import CORNERS, FIELD_ROLE_PREFIX, OPTION_LETTERS, ROLE_TITLES
from vlmdemo.evals.batches.reading.sources import is_table
from vlmdemo.families.request import TASKS
from vlmdemo.ui.parts.panel.panel import render_select

# These two set the tab's control of the same name. The other choices are kept with the table.
ENCODING_MENU = "encoding"
TASK_MENU = "task"

_LABEL_FORMAT_LABEL = "True boxes are"
_DATE_ORDER_LABEL = "Dates are"
_MAX_ROLE_MENUS = 60
_MAX_CHOSEN_ROLES = 200
_MAX_CHOICE_CHARS = 2000
_DATE_ORDER_TITLES = {"dmy": "Day first: 09/01 is 9 January", "mdy": "Month first: 09/01 is 1 September"}
_SCALE_TITLES = {"1": "from 0 to 1", "100": "in percent", "1000": "from 0 to 1000", "pixels": "in pixels"}
_ENCODING_TITLES = {
    "utf-8": "Unicode",
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1251": "Cyrillic",
    "cp1253": "Greek",
    "cp1254": "Turkish",
    "cp1255": "Hebrew",
    "cp1256": "Arabic",
    "cp1257": "Baltic",
    "cp1258": "Vietnamese",
    "cp874": "Thai",
    "cp932": "Japanese",
    "gb18030": "Simplified Chinese",
    "cp950": "Traditional Chinese",
    "cp949": "Korean",
    "mac-roman": "Western European, old Mac",
}


class PageControlNames(ControlNames):
    """Names the page's menus and boxes, where a terminal's messages name flags."""

    box_format = "another “Box format” under the column’s Options"
    date_order = f"the menu “{_DATE_ORDER_LABEL}”"
    encoding = "“Encoding” in the settings"  # Its menu appears only for a table that could be decoded.
    place_tasks = f"“{TASKS['detect']}” or “{TASKS['point']}” as the Task"
    system = "the system prompt in the settings"

    def name_role(self, role: str, heading: str | None = None) -> str:
        menu = f"the menu of “{heading}”" if heading else "a column’s menu"
        return f"“{ROLE_TITLES[role]}” in {menu}"

    def name_label_format(self, *formats: object) -> str:
        menu = f"the menu “{_LABEL_FORMAT_LABEL}”"
        return f"{' or '.join(map(str, formats))} in {menu}" if formats else menu

    def name_fields(self, names: Sequence[str]) -> str:
        return f"type “{', '.join(names)}” under Fields"


def find_table(item: Item) -> Path | None:
    """Return the batch's table, if it has one."""
    return next((path for path in item.files if is_table(path)), None)


def get_choices(item: Item) -> TableChoices:
    """Return what the user has chosen for the batch's present table."""
    table = find_table(item)
    return item.state.table_choices.get(table.name, TableChoices()) if table else TableChoices()


def apply_choice(item: Item, menu: str, value: str) -> None:
    """Record the value that the user chose in a menu."""
    table = find_table(item)
    if table is None:
        return
    choices = get_choices(item).model_copy(deep=True)
    if len(menu) + len(value) > _MAX_CHOICE_CHARS or len(choices.roles) > _MAX_CHOSEN_ROLES:
        raise UserError("That is more than can be kept. Give the table shorter headings, or reset the choices.")
    if menu == "reset":
        choices = TableChoices()
    elif menu == "label_format":
        choices.label_format = str(BoxFormat.parse(value)) if value else None
    elif menu == "date_order":
        choices.date_order = "dmy" if value == "dmy" else "mdy" if value == "mdy" else None
    else:
        heading, old_role = _parse_role_menu(menu)
        choices.roles = {role: chosen for role, chosen in choices.roles.items() if chosen != heading}
        if old_role:
            choices.roles.setdefault(old_role, "")  # Or the reader would give that role to the same column again.
        if value:
            choices.roles[value] = heading
    item.state.table_choices = item.state.table_choices | {table.name: choices}


def _parse_role_menu(menu: str) -> tuple[str, str]:
    """Return the heading that a role's menu is for, and the role that it showed."""
    try:
        heading, role = json.loads(menu)
    except (ValueError, TypeError, RecursionError):
        raise UserError("This page is out of date. Reload it.") from None
    return str(heading), str(role)


def render_role_menus(table: TableReading, spec: BatchSpec) -> str:
    """Return a menu for each column."""
    titles = {"": "Not used"} | ROLE_TITLES
    titles |= {FIELD_ROLE_PREFIX + name: f"Field: {name}" for name in list_field_names(spec.fields)}
    titles |= {corner: f"True box: {corner}" for corner in CORNERS}
    titles |= {letter: f"Option {letter}" for letter in OPTION_LETTERS}
    roles_by_heading = {heading: role for role, heading in table.roles.items()}

    headings = [heading for heading in dict.fromkeys(table.headings) if heading]
    shown = [heading for at, heading in enumerate(headings) if at < _MAX_ROLE_MENUS or heading in roles_by_heading]
    menus = []
    for heading in shown:
        role = roles_by_heading.get(heading, "")
        options = titles if role in titles else titles | {role: role.replace("file", "File ")}
        select = render_select(json.dumps([heading, role]), f"Role of {heading}", options, role, opens_first=True)
        menus.append(_add_label(heading, select, "" if role else "unused"))
    if len(shown) < len(headings):
        menus.append(f'<p class="hint">Not shown: {plural(len(headings) - len(shown), "unused column")}.</p>')
    return f'<div class="menus">{"".join(menus)}</div>'


def render_other_menus(table: TableReading | None, spec: BatchSpec) -> str:
    """Return the menus for what the table leaves open, and for the choices that were already made."""
    menus = []
    if spec.label_format or (table and "label_format" in table.open_choices):
        titles = {name: _describe_box_format(BoxFormat.parse(name)) for name in BOX_FORMATS}
        menus.append(_render_menu("label_format", _LABEL_FORMAT_LABEL, titles, spec.label_format))
    if spec.date_order or (table and "date_order" in table.open_choices):
        menus.append(_render_menu("date_order", _DATE_ORDER_LABEL, _DATE_ORDER_TITLES, spec.date_order))
    if encoding := spec.encoding or (table and table.encoding):
        menus.append(_render_encoding_menu(encoding))
    if table and table.sample_line:
        menus.append(f'<p class="sample">A line as read: <samp>{escape(table.sample_line)}</samp></p>')
    return f'<div class="menus choices">{"".join(menus)}</div>'


def _render_encoding_menu(encoding: str) -> str:
    with suppress(LookupError, ValueError):  # A name that is no codec's is shown as it is.
        encoding = codecs.lookup(encoding).name
    titles = {"": "Detect it"} | {name: f"{title} ({name})" for name, title in _ENCODING_TITLES.items()}
    titles.setdefault(encoding, encoding)
    return _render_menu(ENCODING_MENU, "Text is read as", titles, encoding)


def render_reset_button(item: Item) -> str:
    """Return a button that forgets the choices for the table, if there are any."""
    if get_choices(item) == TableChoices():
        return ""
    return '<p><button type="button" class="link" data-pick="reset">Reset these choices</button></p>'


def _render_menu(name: str, label: str, titles: dict[str, str], chosen: str | None) -> str:
    options = titles if chosen else {"": "Choose…"} | titles
    return _add_label(label, render_select(name, label, options, chosen or ""))


def _add_label(text: str, select: str, css_class: str = "") -> str:
    return f'<label class="{css_class}"><span title="{escape(text)}">{escape(text)}</span>{select}</label>'


def _describe_box_format(box_format: BoxFormat) -> str:
    return f"{box_format}: {ORDERS[box_format.order]}, {_SCALE_TITLES[box_format.scale]}"
