"""Render a scene as HTML."""

import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

from vlmdemo.views.scene import Scene

STATIC = Path(__file__).parent / "static"
# In load order. viewer.js defines its element as it loads, so all that it uses must come before it.
_SCRIPTS = ("copy.js", "mentions.js", "paint.js", "pictures.js", "player.js", "region.js", "viewer.js")
_STYLES = ("colours.css", "prose.css", "viewer.css")


def render_viewer_tag(scene: Scene, link: str = "", brief: bool = False) -> str:
    """A `brief` one has no line for the token under the pointer."""
    content = json.dumps(scene, separators=(",", ":")).replace("&", "&amp;").replace("'", "&#39;").replace("<", "&lt;")
    return f"<vlm-viewer scene='{content}' link=\"{escape(link)}\"{' brief' if brief else ''}></vlm-viewer>"


def join_files(folder: Path, names: Sequence[str]) -> str:
    """Return the text of these scripts or styles as one, in the order given."""
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


def read_viewer_script() -> str:
    """Return the script that draws scenes and answers, for the page and for a file that is opened offline."""
    return join_files(STATIC, _SCRIPTS)


def read_viewer_style() -> str:
    """Return the style that goes with `viewer_script`."""
    return join_files(STATIC, _STYLES)
