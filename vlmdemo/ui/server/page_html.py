"""Shape the HTML that Gradio sends for the page: keep it small, and make a link to it preview with our name.

Gradio writes all its configuration into the page, with every script and style, and nothing of that can be cached. So
ours go into one file at a cacheable address. This patches Gradio's templates, so check it when its version is raised.
"""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import gradio as gr
from jinja2 import FunctionLoader
from starlette.middleware.gzip import GZipMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from vlmdemo.core.bundled import ASSETS
from vlmdemo.ui import assets
from vlmdemo.ui.server.static_files import publish
from vlmdemo.ui.widgets import join_widget_scripts

TAGLINE = "Chat with a vision-language model, and see exactly how it cuts up your image or video."

_GRADIO_PREVIEW_TAG = re.compile(r'<meta\s+(?:property="og:|name="twitter:)[^>]*>')
_GRADIO_SCRIPT_START = '<script type="module"'
# A link preview needs an absolute address. Gradio works out `root` from the request and the proxy's headers.
_PREVIEW_TAGS = """<title>vlmdemo</title>
<meta name="description" content="{tagline}">
<meta property="og:type" content="website">
<meta property="og:title" content="vlmdemo">
<meta property="og:description" content="{tagline}">
<meta property="og:image" content="{{{{ config.get('root', '') }}}}/{picture}">
<meta name="twitter:card" content="summary_large_image">
"""
# These describe a component to API clients, which read them from /config. The browser never does.
_API_KEYS = ("api_info", "api_info_as_input", "api_info_as_output", "example_inputs")


def render_head(blocks: gr.Blocks) -> str:
    """Publish the page's scripts, styles and table of events, and return the tag that loads them."""
    # Gradio must still mount the styles itself, since it rewrites their selectors to outrank its own.
    constant_config = {"css": assets.read_page_style(), "dependencies": blocks.get_config_file()["dependencies"]}
    config_script = f"Object.assign(window.gradio_config, {json.dumps(constant_config)});"
    bundle = "\n".join([config_script, assets.read_page_script(), join_widget_scripts()])
    # Deferred scripts and modules run in the order of their tags, so this one runs before Gradio's.
    return f'<script defer src="{publish("page.js", bundle.encode())}"></script>'


@cache  # Gradio's templates are global, so they must be patched only once.
def patch_templates() -> None:
    """Give Gradio's HTML templates our link preview, our scripts and a slimmer configuration."""
    environment = gr.routes.templates.env
    original_loader = environment.loader
    assert original_loader is not None
    picture = publish("preview.jpg", (ASSETS / "preview.jpg").read_bytes())

    def load_template(name: str) -> str:
        html, _path, _is_up_to_date = original_loader.get_source(environment, name)
        return _rewrite_template(html, picture)

    environment.filters["slim"] = _slim_config
    environment.loader = FunctionLoader(load_template)


def _rewrite_template(html: str, picture: str) -> str:
    preview_tags = _PREVIEW_TAGS.format(tagline=TAGLINE, picture=picture)
    # The stopwatch's script recognizes Gradio 6.34's minified code, and the login form needs it too.
    stopwatch = Path(__file__).with_name("stopwatch.js").read_text(encoding="utf-8")
    scripts = "{% raw %}<script>" + stopwatch + "</script>{% endraw %}{{ config.get('head', '') | safe }}"

    html = _GRADIO_PREVIEW_TAG.sub("", html)
    html = html.replace("<style>", preview_tags + "<style>", 1)  # Some sites read only the start of a page.
    html = html.replace("{{ config | toorjson }}", "{{ config | slim | toorjson }}", 1)
    return html.replace(_GRADIO_SCRIPT_START, scripts + _GRADIO_SCRIPT_START, 1)


def _slim_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return Gradio's configuration without what the browser does not use, or has been given already."""
    components = []
    for component in config["components"]:
        components.append({key: value for key, value in component.items() if key not in _API_KEYS})
    return config | {"components": components, "dependencies": [], "head": ""}


class CompressedPage:
    """Middleware that compresses the page's HTML. Gradio compresses only what has a suffix such as `.js`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._compressing_app = GZipMiddleware(app, compresslevel=5)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_page = scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) in ("", "/")
        app = self._compressing_app if is_page else self._app
        await app(scope, receive, send)
