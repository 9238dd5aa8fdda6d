"""The shell of an HTML file that opens offline and can be sent to anyone: a batch's report, or an exported chat.

A document is `render_start`, a `render_header`, its own content, and `render_end`. Whatever of the content vlmdemo
wrote itself, such as errors and commands, must go through a `Redactor` first.
"""

from collections.abc import Mapping, Sequence
from datetime import date
from html import escape
from pathlib import Path
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import hub, short_name
from vlmdemo.engine.checkpoints.licence import Licence, read_card_licence
from vlmdemo.engine.checkpoints.registry import find_entry
from vlmdemo.families.catalog import find_release
from vlmdemo.views.viewer_html import join_files, read_viewer_script, read_viewer_style

STATIC = Path(__file__).parent / "static"
MAX_TITLE_LENGTH = 200
MAX_NOTE_LENGTH = 5000

# The file can fetch nothing and send nothing, whatever a model wrote into it.
_POLICY = "default-src 'none'; img-src data: blob:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


class Foreword(NamedTuple):
    """The user's own title and note, either of which may be empty."""

    title: str = ""
    note: str = ""

    @classmethod
    def from_typed(cls, title: str, note: str) -> "Foreword":
        """Return the texts without stray white space, or raise a UserError if one is too long."""
        for name, text, limit in (("title", title, MAX_TITLE_LENGTH), ("note", note, MAX_NOTE_LENGTH)):
            if len(text) > limit:
                raise UserError(f"The {name} has {len(text):,} characters; the limit is {limit:,}.")
        return cls(" ".join(title.split()), note.replace("\r\n", "\n").strip())


class ModelTerms(NamedTuple):
    """A model's licence, as far as the catalog or its card tells it."""

    name: str  # As a reader may see it.
    licence: str
    is_non_commercial: bool = False


def find_terms(name: str, model: str, source: str | None = None) -> ModelTerms:
    """Return the terms of a model that is shown as `name`. `source` is what its entry stands for, if it has one."""
    base, _, adapter = source.partition(", served as ")[0].partition(" + ") if source else (model, "", "")
    licence = _find_licence(base, model)
    if licence is None:
        return ModelTerms(name, "licence unknown")
    terms = f"{licence.terms}; its adapter's licence is unknown" if adapter else licence.terms
    return ModelTerms(name, terms, is_non_commercial=licence.commercial is False)


def _find_licence(weights: str, model: str) -> Licence | None:
    """Return the licence of the weights that a model's name stood for when it answered."""
    if release := find_release(weights.partition(" at ")[0]):
        return Licence.from_release(release)
    # Only the entry has the revision and a folder's whole path, but its name may since have gone to other weights.
    entry = find_entry(model)
    if entry and weights in (entry.id, short_name(entry.id)):
        return read_card_licence(hub.Repo(entry.id, entry.revision))
    is_bare_folder_name = weights != model and "/" not in weights
    return None if is_bare_folder_name else read_card_licence(hub.Repo(weights))


def format_date(day: date) -> str:
    return f"{day.day} {day:%B %Y}"


def render_start(title: str, style: str = "", meta: Mapping[str, str] | None = None) -> str:
    """Return all up to the opening of the body. Each `meta` tag has a line to itself, near the top."""
    lines = ["<!doctype html>", '<html lang="en">', "<head>", '<meta charset="utf-8">']
    tags = {"viewport": "width=device-width, initial-scale=1", **(meta or {})}
    lines += [f'<meta name="{name}" content="{escape(content)}">' for name, content in tags.items()]
    lines += [
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{escape(title)}</title>",
        f"<style>{read_viewer_style()}\n{join_files(STATIC, ['document.css'])}\n{style}</style>",
        "</head>",
        '<body class="report">',
    ]
    return "\n".join(lines) + "\n"


def render_header(heading: str, byline: str, note: str = "") -> str:
    """Return the heading, a line for the date and the like, and the user's note."""
    header = f'<header><h1 dir="auto">{escape(heading)}</h1><p class="byline">{escape(byline)}</p></header>'
    return header + render_note(note)


def render_note(note: str) -> str:
    return f'<p class="own-note" dir="auto">{escape(note)}</p>' if note else ""


def render_models(models: Sequence[ModelTerms]) -> str:
    """Return a list with each distinct model and its licence."""
    items = ""
    for model in dict.fromkeys(models):
        css_class = "licence non-commercial" if model.is_non_commercial else "licence"
        items += f'<li>{escape(model.name)} <span class="{css_class}">{escape(model.licence)}</span></li>'
    return f'<ul class="models" aria-label="Models and their licences">{items}</ul>'


def render_end(script: str = "") -> str:
    """Return the viewer's script, the document's own after it, and the tags that end the file."""
    scripts = f"{join_files(STATIC, ['theme.js'])}\n{read_viewer_script()}\n{script}"
    return f"<script>{scripts}</script></body></html>\n"
