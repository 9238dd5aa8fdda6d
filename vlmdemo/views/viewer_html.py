"""Put the viewer on a page. It is the `<vlm-viewer>` element, which the scripts in `static/` define to draw a scene."""

import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

from vlmdemo.views.scene import Scene

STATIC = Path(__file__).parent / "static"
# They are in load order. viewer.js defines its element as it loads, so all that it uses must come before it.
_SCRIPTS = (
    "badges.js",
    "copy.js",
    "mentions.js",
    "paint.js",
    "pictures.js",
    "player.js",
    "reading.js",
    "region.js",
    "toolbar.js",
    "viewer.js",
)
_STYLES = ("colours.css", "prose.css", "reading.css", "viewer.css")


def render_viewer_tag(scene: Scene, link: str = "", brief: bool = False) -> str:
    """Return the element that shows a scene.

    `link` names a group of viewers, or is empty for none. Those in a group that show the same input zoom and play
    together. A `brief` viewer lacks the line that describes the token under the pointer.
    """
    scene_json = json.dumps(scene, separators=(",", ":"))
    # The attribute is in single quotes, so that JSON's many double quotes need no escaping.
    scene_attribute = scene_json.replace("&", "&amp;").replace("'", "&#39;").replace("<", "&lt;")
    brief_attribute = " brief" if brief else ""
    return f"<vlm-viewer scene='{scene_attribute}' link=\"{escape(link)}\"{brief_attribute}></vlm-viewer>"


def read_viewer_script() -> str:
    """Return the script that draws scenes and answers, for the page and for a file that is opened offline."""
    return join_files(STATIC, _SCRIPTS)


def read_viewer_style() -> str:
    """Return the CSS that goes with `read_viewer_script`."""
    return join_files(STATIC, _STYLES)


def join_files(folder: Path, names: Sequence[str]) -> str:
    """Return the text of these scripts or styles as one, in the order given."""
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)
