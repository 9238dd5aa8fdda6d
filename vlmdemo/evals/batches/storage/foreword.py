"""Keeps the user's own title and note with a batch, in a file that no run removes."""

import json
import os

from vlmdemo.evals.batches.reporting.document import Foreword
from vlmdemo.evals.batches.storage.results import (
    ResultsFolder,
    commit_draft,
    make_newer_version_error,
    make_overwrite_error,
)

VERSION = 1  # The version of the file's format.
FOREWORD_JSON = ".vlmdemo-foreword.json"


def read_foreword(folder: ResultsFolder) -> Foreword:
    """Return the batch's title and note, which are empty if it has none."""
    path = folder.path / FOREWORD_JSON
    if not os.path.lexists(path):
        return Foreword()
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > VERSION:
            raise make_newer_version_error(path, stored["version"])
        return Foreword(str(stored["title"]), str(stored["note"]))
    except (ValueError, LookupError, TypeError):
        raise make_overwrite_error(path) from None


def change_foreword(folder: ResultsFolder, title: str | None, note: str | None) -> None:
    """Store a title and a note in a folder that is locked. None keeps what is there, and "" removes it."""
    present = read_foreword(folder)
    changed = Foreword.from_typed(present.title if title is None else title, present.note if note is None else note)
    if changed == present:
        return
    with folder.reserve_draft("foreword") as draft:
        draft.write_text(json.dumps({"version": VERSION, **changed._asdict()}), encoding="utf-8")
        commit_draft(draft, folder.path / FOREWORD_JSON)
