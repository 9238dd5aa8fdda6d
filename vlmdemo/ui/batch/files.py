"""A batch's list of input files: adding to it, removing from it, undoing a removal, and showing it.

The list holds images, documents and videos, and usually one *table* of questions and expected answers.
Every change assigns a new list to `item.files`, and leaves the old list as it was.
"""

import filecmp
import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from vlmdemo.chat.history.item import Item
from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.reading.sources import is_table

_EMPTY_LIST_HTML = (
    '<p class="pitch">Find out which model is good enough for your own files: each model answers them all, and one '
    "report says which did best.</p>"
    '<p class="starts"><a href="manual/sample-report.html" target="_blank">See a sample report (recorded)</a>'
    '<button type="button" class="link" data-pick="example">Use an example with known answers</button></p>'
    '<p class="hint">Drop in images, PDFs or clips. You need no right answers: you can vote blind between the models, '
    "and a PDF’s Markdown is checked against its own text.</p>"
    '<p class="hint">If you have right answers, add a CSV, XLSX, JSON or Parquet table with the columns <b>file</b>, '
    "<b>prompt</b> and <b>expected</b>, or a benchmark as it is published.</p>"
)


class _RemovedFile(NamedTuple):
    position: int  # Its index in the list before the removal.
    path: Path


_Removal = list[_RemovedFile]  # The files that were removed in one step.

# This holds each batch's removals, the latest last. They are not stored, and go when the item leaves the memory.
_undo_stacks = WeakKeyDictionary[Item, list[_Removal]]()


def add_files(item: Item, new_paths: Sequence[Path]) -> None:
    """Add the files that the batch does not have yet. If a table is among them, it replaces any earlier table."""
    files = list(item.files)
    indices_by_name = defaultdict(list)
    for index, path in enumerate(files):
        indices_by_name[path.name].append(index)

    listed_paths = []  # Each new path, or the path of its duplicate if the list has one.
    for path in new_paths:
        same_name_indices = indices_by_name[path.name]
        duplicate_index = next((index for index in same_name_indices if _is_same_file(files[index], path)), None)
        if duplicate_index is None:
            indices_by_name[path.name].append(len(files))
            files.append(path)
            listed_paths.append(path)
            continue
        if not files[duplicate_index].exists():  # The new upload takes the place of a file that was lost.
            files[duplicate_index] = path
        listed_paths.append(files[duplicate_index])
    item.files = files

    if any(is_table(path) for path in listed_paths):
        earlier_tables = {path for path in files if is_table(path) and path not in listed_paths}
        _remove_files(item, earlier_tables)


def remove_file(item: Item, file_id: str) -> None:
    """Remove the file with this id. Unlike an index, an id cannot come to mean another file on a second click."""
    _remove_files(item, {path for path in item.files if _make_file_id(path) == file_id})


def remove_all_files(item: Item) -> None:
    _remove_files(item, set(item.files))


def undo_removal(item: Item) -> None:
    """Put the files that were removed last back in their places. Raise UserError if any of them has expired."""
    undo_stack = _undo_stacks.get(item)
    if not undo_stack:
        raise UserError("There is nothing to bring back.")
    files = list(item.files)
    expired_names = []
    for position, path in undo_stack.pop():
        if not path.exists():
            expired_names.append(path.name)
            continue
        was_added_again = any(listed.name == path.name and _is_same_file(listed, path) for listed in files)
        if not was_added_again:
            files.insert(position, path)
    item.files = files
    if expired_names:
        count = plural(len(expired_names), "file")
        raise UserError(f"The server no longer has {count}. Add again: {', '.join(expired_names)}.")


def render_file_list(item: Item) -> str:
    """Return the list as HTML, with the table first and a button to remove each file."""
    files = item.files
    undo_notice = _render_undo_notice(item)
    if not files:
        return _EMPTY_LIST_HTML + undo_notice
    tables = [path for path in files if is_table(path)]
    other_files = [path for path in files if not is_table(path)]
    summary = plural(len(other_files), "file")
    if tables:
        summary += " and a table"
    entries = "".join(_render_entry(path) for path in [*tables, *other_files])
    clear_button = '<button type="button" class="quiet" data-pick="clear">Remove all</button>'
    return f"<p><b>{summary}</b> {clear_button}</p><ul>{entries}</ul>{undo_notice}"


def _render_entry(path: Path) -> str:
    name = escape(path.name)
    return (
        f'<li>{name}<button type="button" class="quiet" data-pick="drop" value="{_make_file_id(path)}" '
        f'aria-label="Remove {name}">✕</button></li>'
    )


def _render_undo_notice(item: Item) -> str:
    undo_stack = _undo_stacks.get(item)
    if not undo_stack:
        return ""
    last_removal = undo_stack[-1]
    removed = escape(last_removal[0].path.name) if len(last_removal) == 1 else plural(len(last_removal), "file")
    button = '<button type="button" class="link" data-pick="undo">Undo</button>'
    return f'<p class="hint removed" role="status">Removed {removed}. {button}</p>'


def _remove_files(item: Item, paths: set[Path]) -> None:
    """Remove these files from the list, as one step that Undo can reverse."""
    removal = [_RemovedFile(position, path) for position, path in enumerate(item.files) if path in paths]
    if not removal:
        return
    _undo_stacks.setdefault(item, []).append(removal)
    item.files = [path for path in item.files if path not in paths]
    for path in paths:
        # An upload that no item holds expires by the age of its folder. Reset that age, to leave time for Undo.
        with suppress(OSError):
            os.utime(path.parent)


def _is_same_file(listed: Path, new: Path) -> bool:
    """Return whether two files of the same name have the same content. A listed file that is lost matches any.

    Comparing the paths is not enough, since a file that is restored from the history has a new path.
    """
    if not listed.exists():
        return True
    return listed == new or filecmp.cmp(listed, new, shallow=False)


def _make_file_id(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
