"""Serve the manual as HTML, from the Markdown files that ship with this copy, so that it needs no other host."""

import re
from functools import cache
from html import escape
from itertools import pairwise
from pathlib import Path
from string import Template

from markdown_it import MarkdownIt
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from vlmdemo.core.bundled import ASSETS, MANUAL
from vlmdemo.views.viewer_html import STATIC

_FIRST_PAGE = MANUAL / "index.md"
_MARKDOWN = MarkdownIt("js-default")
_PAGE_LINK_PATTERN = re.compile(r"\]\(([\w-]+\.md)\)")
# This matches the start of an image, such as `![alt](../assets/families/`. Group 1 is the part before the folder.
_IMAGE_FOLDER_PATTERN = re.compile(r"(!\[[^\]]*\]\()\.\./assets/(?:\w+/)?")
# This matches a link to a file of the repository outside the manual. Group 1 is the link's text.
_OUTSIDE_LINK_PATTERN = re.compile(r"\[([^\]]*)\]\(\.\./[^)]*\)")


def _serve_file(request: Request) -> Response:
    """Respond with a page of the manual, an image or the sample report. The name is never used as a path."""
    name = request.path_params["name"]
    served_paths = [*MANUAL.glob("*.md"), *ASSETS.glob("*.*"), *ASSETS.glob("families/*")]
    for path in served_paths:
        if path.name == name:
            return HTMLResponse(_render_page(path)) if path.suffix == ".md" else FileResponse(path)
    return PlainTextResponse("The manual has no such page.", status_code=404)


ROUTE = Route("/manual/{name}", _serve_file)


@cache
def _render_page(path: Path) -> str:
    """Return a Markdown file as a complete HTML page, with links to all the other pages."""
    template = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    return template.substitute(
        title=_read_escaped_title(path),
        colours=(STATIC / "colours.css").read_text(encoding="utf-8"),
        links=_render_navigation(current_page=path),
        body=_render_body(path.read_text(encoding="utf-8")),
    )


def _render_body(markdown: str) -> str:
    # The images are served beside the pages. The repository's other files are not served, so their links become text.
    markdown = _IMAGE_FOLDER_PATTERN.sub(r"\1", markdown)
    markdown = _OUTSIDE_LINK_PATTERN.sub(r"\1", markdown)
    tokens = _MARKDOWN.parse(markdown)
    for token, next_token in pairwise(tokens):
        if token.type == "heading_open":
            token.attrSet("id", _make_anchor(heading=next_token.content))
    return _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})


def _make_anchor(heading: str) -> str:
    """Return the anchor that GitHub gives a heading, since the links in the manual use those."""
    without_punctuation = re.sub(r"[^\w -]", "", heading.lower())
    return without_punctuation.replace(" ", "-")


def _render_navigation(current_page: Path) -> str:
    """Return links to all pages, under the headings and in the order of the first page's table of contents."""
    _, _, contents = _FIRST_PAGE.read_text(encoding="utf-8").partition("\n## Contents\n")
    entries = [_render_link(_FIRST_PAGE, current_page)]
    for line in contents.splitlines():
        if line.startswith("### "):
            entries.append(f"<b>{escape(line.removeprefix('### '))}</b>")
        for name in _PAGE_LINK_PATTERN.findall(line):
            entries.append(_render_link(MANUAL / name, current_page))
    return "".join(entries)


def _render_link(page: Path, current_page: Path) -> str:
    current_attribute = " aria-current=page" if page == current_page else ""
    return f'<a href="{page.name}"{current_attribute}>{_read_escaped_title(page)}</a>'


def _read_escaped_title(path: Path) -> str:
    first_line = path.read_text(encoding="utf-8").partition("\n")[0]
    return escape(first_line.lstrip("# "))
