"""The Export dialog's widget, and the names of its files. The browser's half is export.js."""

import re
from pathlib import Path

import gradio as gr

from vlmdemo.chat.history.item import ItemKind
from vlmdemo.evals.batches.reporting.document import MAX_NOTE_LENGTH, MAX_TITLE_LENGTH
from vlmdemo.ui.widgets import create_widget

_MAX_STEM_BYTES = 120  # File systems limit a name's bytes, not its characters.
_UNFIT_FOR_NAME = re.compile(r'[\x00-\x1f\x7f\\/:*?"<>|·\u202a-\u202e\u2066-\u2069]')


def create_export_dialog(kind: ItemKind) -> gr.HTML:
    """Add the dialog to a tab. It triggers `prepare` when it opens, and `write` when a kind of file is chosen."""
    template = Path(__file__).with_name("export.html")
    return create_widget(
        template, {}, f"{kind}-export", max_title_length=MAX_TITLE_LENGTH, max_note_length=MAX_NOTE_LENGTH
    )


def make_file_stem(title: str, kind: ItemKind) -> str:
    """Return a title without the characters that some system forbids in a file's name."""
    stem = " ".join(_UNFIT_FOR_NAME.sub(" ", title).split())
    stem = stem.encode(errors="ignore")[:_MAX_STEM_BYTES].decode(errors="ignore")
    return stem.strip(" .") or kind
