"""The showcase fills the tile view of an empty chat: one picture, tiled by each model family.

It is computed once, when the server starts, and needs no weights.
"""

from functools import cache
from html import escape

from PIL import Image

from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.core.units import plural
from vlmdemo.engine.checkpoints import Checkpoint, resolve, short_name
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan
from vlmdemo.media import open_media
from vlmdemo.ui.server.static_files import publish
from vlmdemo.views.images import encode_jpeg
from vlmdemo.views.painting import paint_scene
from vlmdemo.views.scene import build_scene
from vlmdemo.views.summary import describe_layout
from vlmdemo.views.tile_layers import build_tile_layers

SHOWCASE_PICTURE = "coffee.png"
_FIGURE_WIDTH_PX = 560
_JPEG_QUALITY = 82


@cache
def render_showcase() -> str:
    """Publish the showcase's pictures, and return its HTML."""
    (media,) = open_media(EXAMPLES_FOLDER / SHOWCASE_PICTURE)
    image = media.load()
    figures = []
    token_counts = []
    for model in ONE_OF_EACH_FAMILY:
        checkpoint = resolve(model)
        (visual,) = plan(checkpoint.geometry, [media], budget=None)
        figures.append(_render_figure(checkpoint, visual, image))
        token_counts.append(visual.tokens)
    return (
        f"<p>Four model families, one picture, {min(token_counts):,} to {max(token_counts):,} tokens. "
        "How a model cuts your picture decides what it can read, and what you pay.</p>"
        f'<div class="families">{"".join(figures)}</div>'
        '<p class="hint">Each cell is one token, at full detail. Attach a file to see it cut here, or '
        f'<button type="button" class="link" data-tab="tiles" data-picture="{SHOWCASE_PICTURE}">'
        "set all four side by side</button>.</p>"
    )


def _render_figure(checkpoint: Checkpoint, visual: Visual, image: Image.Image) -> str:
    """Return the picture with one model's tiles painted on it, captioned with the family and the token count."""
    scene = build_scene(visual, build_tile_layers(visual.layout))
    painted_image = paint_scene(scene, image, _FIGURE_WIDTH_PX)
    image_url = publish("tiled.jpg", encode_jpeg(painted_image, _JPEG_QUALITY))
    description = escape(f"{short_name(checkpoint.id)}: {describe_layout(visual)['Cut into']}")
    return (
        f'<figure title="{description}"><img src="{image_url}" alt="{description}"><figcaption>'
        f'<b>{checkpoint.family.name}</b><span class="cost">{plural(visual.tokens, "token")}</span>'
        "</figcaption></figure>"
    )
