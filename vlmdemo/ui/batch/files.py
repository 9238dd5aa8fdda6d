"""A batch's list of files: adding to it, removing from it, and bringing back what was removed."""

import filecmp
import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from weakref import WeakKeyDictionary

from vlmdemo.chat.history.item import Item
from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.reading.sources import is_table

_Removal = list[tuple[int, Path]]  # the files that went together, each with its place in the list

_removals = WeakKeyDictionary[Item, list[_Removal]]()  # the latest last


def add_files(item: Item, paths: Sequence[Path]) -> None:
    """Add those that the batch does not have yet. A table takes the place of any earlier table."""
    files = list(item.files)
    places = defaultdict(list)
    for at, path in enumerate(files):
        places[path.name].append(at)
    added = []
    for path in paths:
        same = next((at for at in places[path.name] if _is_same(files[at], path)), None)
        if same is None:
            places[path.name].append(len(files))
            files.append(path)
        elif not files[same].exists():
            files[same] = path
        added.append(path if same is None else files[same])
    item.files = files
    if any(map(is_table, added)):
        _remove(item, {path for path in files if is_table(path) and path not in added})


def remove_file(item: Item, id: str) -> None:
    """Remove the file that a button named. If it has gone already, nothing else goes in its place."""
    _remove(item, {path for path in item.files if _file_id(path) == id})


def remove_all_files(item: Item) -> None:
    _remove(item, set(item.files))


def undo_removal(item: Item) -> None:
    """Put the files that were removed last back in their places."""
    if not _removals.get(item):
        raise UserError("There is nothing to bring back.")
    files, expired = list(item.files), []
    for at, path in _removals[item].pop():
        if not path.exists():
            expired.append(path.name)
        elif not any(other.name == path.name and _is_same(other, path) for other in files):
            files.insert(at, path)
    item.files = files
    if expired:
        raise UserError(f"The server no longer has {plural(len(expired), 'file')}. Add again: {', '.join(expired)}.")


def file_list(item: Item) -> str:
    """Return the list as HTML."""
    files, undo = item.files, _undo_line(item)
    if not files:
        return (
            '<p class="hint">Drop images, documents and videos anywhere on this page. To score the answers, add a CSV, '
            "XLSX, JSON or Parquet table with the columns <b>file</b>, <b>prompt</b> and <b>expected</b>, or a "
            "benchmark as it is published.</p>"
            f'<button type="button" class="link" data-pick="example">Use an example with known answers</button>{undo}'
        )
    tables = sum(map(is_table, files))
    entries = "".join(
        f'<li>{escape(path.name)}<button type="button" class="quiet" data-pick="drop" value="{_file_id(path)}" '
        f'aria-label="Remove {escape(path.name)}">✕</button></li>'
        for path in sorted(files, key=lambda path: not is_table(path))
    )
    return (
        f"<p><b>{plural(len(files) - tables, 'file')}{' and a table' if tables else ''}</b> "
        f'<button type="button" class="quiet" data-pick="clear">Remove all</button></p><ul>{entries}</ul>{undo}'
    )


def _undo_line(item: Item) -> str:
    if not _removals.get(item):
        return ""
    last = _removals[item][-1]
    what = escape(last[0][1].name) if len(last) == 1 else plural(len(last), "file")
    button = '<button type="button" class="link" data-pick="undo">Undo</button>'
    return f'<p class="hint removed" role="status">Removed {what}. {button}</p>'


def _remove(item: Item, paths: set[Path]) -> None:
    removal = [(at, path) for at, path in enumerate(item.files) if path in paths]
    if not removal:
        return
    _removals.setdefault(item, []).append(removal)
    item.files = [path for path in item.files if path not in paths]
    for path in paths:
        # An upload that nothing holds expires by the age of its folder, which must count from now for Undo to work.
        with suppress(OSError):
            os.utime(path.parent)


def _is_same(known: Path, new: Path) -> bool:
    """Compare two files of one name. Their paths say nothing, since a file from the history has another."""
    if not known.exists():
        return True  # The new one takes the place of one that was lost.
    return known == new or filecmp.cmp(known, new, shallow=False)


def _file_id(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
