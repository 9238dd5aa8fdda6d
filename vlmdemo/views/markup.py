"""Text and scenes as HTML. Every text that reaches HTML goes through `escape` or `markdown`."""

import base64
import io
import json
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path

from PIL import Image

from vlmdemo.engine.answer import Token
from vlmdemo.families.marks import Grounded, Mention
from vlmdemo.views.mark_layers import mark_colours
from vlmdemo.views.markdown import markdown
from vlmdemo.views.scene import Scene

STATIC = Path(__file__).parent / "static"
# In load order. viewer.js defines its element as it loads, so all that it uses must come before it.
_SCRIPTS = ("copy.js", "mentions.js", "paint.js", "pictures.js", "player.js", "region.js", "viewer.js")
_STYLES = ("colours.css", "prose.css", "viewer.css")

_OPEN, _CLOSE = "\ue000", "\ue001"  # private characters, which hold a mention's place while Markdown is rendered


def prose(grounded: Grounded) -> str:
    """The answer as Markdown, with each mention a button that names its marks."""
    if not grounded.marks:
        return markdown(grounded.prose)
    colours = mark_colours(grounded.marks)
    text = "".join(
        part.replace(_OPEN, "\ufffd") if isinstance(part, str) else f"{_OPEN}{at}{_CLOSE}"
        for at, part in enumerate(grounded.parts)
    )

    def button(found: re.Match[str]) -> str:
        part = grounded.parts[int(found[1])] if found[1] and int(found[1]) < len(grounded.parts) else None
        if not isinstance(part, Mention):
            return found[0]
        count = f"<small>{len(part.marks)}</small>" if len(part.marks) > 1 else ""
        return (
            f'<button type="button" class="mention" data-marks="{" ".join(map(str, part.marks))}" '
            f'style="--paint:{colours[part.marks[0]]}">{escape(part.label)}{count}</button>'
        )

    return re.sub(rf"<[^<>]*>|{_OPEN}(\d{{1,6}}){_CLOSE}", button, markdown(text))  # never inside a tag


def token_spans(tokens: Sequence[Token], chosen: int | None = None) -> str:
    """Each with its probability, its runners-up, and the first token of its word."""
    spans, word, first, before, doubt = [], 0, 0, "", None
    for at, token in enumerate(tokens):
        # A character of several tokens shows once, with the least sure of them.
        doubt = min(doubt or token, token, key=lambda each: each.probability)
        if not token.text:
            continue
        goes_on = re.fullmatch(r"[\w'’]{2}", before[-1:] + token.text[0]) and token.text[0] < "\u2e80"  # not CJK
        word = word if goes_on else first
        odds = json.dumps([[text, round(chance, 4)] for text, chance in doubt.runners_up], ensure_ascii=False)
        spans.append(
            f'<span data-word="{word}" data-odds="{escape(odds)}" style="--p:{doubt.probability:.4f}"'
            f"{' aria-current=true' if word == chosen else ''}>{escape(token.text)}</span>"
        )
        first, before, doubt = at + 1, token.text, None
    return "".join(spans)


def viewer_tag(scene: Scene, link: str = "", brief: bool = False) -> str:
    """A `brief` one has no line for the token under the pointer."""
    content = json.dumps(scene, separators=(",", ":")).replace("&", "&amp;").replace("'", "&#39;").replace("<", "&lt;")
    return f"<vlm-viewer scene='{content}' link=\"{escape(link)}\"{' brief' if brief else ''}></vlm-viewer>"


def jpeg(image: Image.Image, quality: int = 88) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling=0 if quality > 80 else 2)
    return buffer.getvalue()


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, icc_profile=None)
    return buffer.getvalue()


def data_url(image: Image.Image, quality: int = 88) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg(image, quality)).decode()


def shrunk(image: Image.Image, side: int) -> Image.Image:
    """A copy that is at most this long."""
    scale = min(1, side / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=1.5)


def join_files(folder: Path, names: Sequence[str]) -> str:
    """Return the text of these scripts or styles as one, in the order given."""
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


def viewer_script() -> str:
    """Return the script that draws scenes and answers, for the page and for a file that is opened offline."""
    return join_files(STATIC, _SCRIPTS)


def viewer_style() -> str:
    """Return the style that goes with `viewer_script`."""
    return join_files(STATIC, _STYLES)
