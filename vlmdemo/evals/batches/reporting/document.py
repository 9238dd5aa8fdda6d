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
    """A model's licence, as far as the catalog knows it."""

    name: str  # As a reader may see it.
    licence: str
    is_non_commercial: bool = False


def find_terms(name: str, model: str, source: str | None = None) -> ModelTerms:
    """Return the terms of a model that is shown as `name`. `source` is what its entry stands for, if it has one."""
    weights = (source or model).partition(", served as ")[0].partition(" at ")[0]
    base, _, adapter = weights.partition(" + ")
    release = find_release(base)
    if release is None:
        return ModelTerms(name, "licence unknown")
    licence = release.licence if release.commercial else f"{release.licence}, non-commercial"
    if adapter:
        licence += "; its adapter's licence is unknown"
    return ModelTerms(name, licence, is_non_commercial=not release.commercial)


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
