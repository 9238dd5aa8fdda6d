"""What the page's own components share. Every text that reaches HTML goes through `escape` or `markdown`."""

import base64
import io
from functools import lru_cache
from pathlib import Path
from typing import Any

import gradio as gr
from markdown_it import MarkdownIt
from PIL import Image

from vlmdemo.media import Media

STATIC = Path(__file__).parent / "static"

# No raw HTML, and no images, which would make the browser fetch whatever a model names.
_MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable(["image", "reference"])


def widget(name: str, value: Any = None) -> gr.HTML:
    """A component with a fixed frame, `name`.html, which `name`.js fills in from its value."""
    frame, script = ((STATIC / f"{name}.{kind}").read_text(encoding="utf-8") for kind in ("html", "js"))
    return gr.HTML(value, html_template=frame, js_on_load=script, elem_id=name, apply_default_css=False)


def fixed(html: str, name: str | None = None) -> gr.HTML:
    """A component with no script."""
    return gr.HTML(html, js_on_load=None, elem_id=name, apply_default_css=False)


def on(event: Any, *arguments: Any, **options: Any) -> Any:
    """Listen as page plumbing: no part of the API, and with no spinner of Gradio's."""
    # Even a hidden spinner has the browser draw sixty frames a second, unless it is shown on nothing.
    return event(*arguments, api_visibility="private", show_progress="hidden", show_progress_on=[], **options)


def markdown(text: str) -> str:
    # Text has its "<" escaped by now, so this finds only links. In a new tab, or a click would lose the chat.
    return _MARKDOWN.render(text).replace("<a href=", '<a target="_blank" rel="noopener noreferrer" href=')


def data_url(image: Image.Image) -> str:
    """Inline, so that no file of one visitor's is left on the server for another."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=86, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


@lru_cache(maxsize=16)
def preview(media: Media) -> Image.Image:
    """Small enough to keep, so that moving the budget never decodes a photo again."""
    image = media.load()
    return image.reduce(max(1, max(image.size) // 1300))


@lru_cache(maxsize=256)
def thumbnail(media: Media) -> str:
    image = preview(media).copy()
    image.thumbnail((360, 280))
    return data_url(image)
