"""The manual, from the docs that ship with this copy, so that it needs no other host."""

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

_PARSER = MarkdownIt("js-default")
_PICTURE = re.compile(r"(!\[[^\]]*\]\()\.\./assets/(?:\w+/)?")
_OUTSIDE = re.compile(r"\[([^\]]*)\]\(\.\./[^)]*\)")  # links to the repository's other files, which are not served


def _respond(request: Request) -> Response:
    files = (*MANUAL.glob("*.md"), *ASSETS.glob("*.png"), *ASSETS.glob("families/*"))
    if (path := next((each for each in files if each.name == request.path_params["name"]), None)) is None:
        return PlainTextResponse("The manual has no such page.", 404)
    return HTMLResponse(_page(path)) if path.suffix == ".md" else FileResponse(path)


ROUTE = Route("/manual/{name}", _respond)


@cache
def _page(path: Path) -> str:
    tokens = _PARSER.parse(_OUTSIDE.sub(r"\1", _PICTURE.sub(r"\1", path.read_text(encoding="utf-8"))))
    for token, inside in pairwise(tokens):
        if token.type == "heading_open":  # the anchors that GitHub gives, which the docs link to
            token.attrSet("id", re.sub(r"[^\w -]", "", inside.content.lower()).replace(" ", "-"))
    links = "".join(
        f'<a href="{each.name}"{" aria-current=page" if each == path else ""}>{_title(each)}</a>'
        for each in sorted(MANUAL.glob("*.md"), key=_title)
    )
    colours = (STATIC / "colours.css").read_text(encoding="utf-8")
    frame = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    body = _PARSER.renderer.render(tokens, _PARSER.options, {})
    return Template(frame).substitute(title=_title(path), colours=colours, links=links, body=body)


def _title(path: Path) -> str:
    return escape(path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# "))
