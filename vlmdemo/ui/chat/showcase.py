"""For the empty page: one picture as each family cuts it. It is worked out at start, with no weights."""

from functools import cache
from html import escape

from vlmdemo.core.bundled import FOLDER
from vlmdemo.core.units import plural
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY
from vlmdemo.families.plan import plan
from vlmdemo.media import open_media
from vlmdemo.views.images import encode_data_url
from vlmdemo.views.painting import paint_scene
from vlmdemo.views.scene import build_scene
from vlmdemo.views.summary import describe_layout
from vlmdemo.views.tile_layers import build_tile_layers

_PICTURE, _WIDTH = "coffee.png", 560


@cache
def showcase() -> str:
    (media,), figures, costs = open_media(FOLDER / _PICTURE), [], []
    image = media.load()
    for checkpoint in map(resolve, ONE_OF_EACH_FAMILY):
        (visual,) = plan(checkpoint.geometry, [media], None)
        painted = paint_scene(build_scene(visual, build_tile_layers(visual.layout)), image, _WIDTH)
        how = escape(f"{short_name(checkpoint.id)}: {describe_layout(visual)['Cut into']}")
        costs.append(visual.tokens)
        figures.append(
            f'<figure title="{how}"><img src="{encode_data_url(painted, 82)}" alt="{how}"><figcaption>'
            f'<b>{checkpoint.family.name}</b><span class="cost">{plural(visual.tokens, "token")}</span>'
            "</figcaption></figure>"
        )
    return (
        f"<p>Four model families, one picture, {min(costs):,} to {max(costs):,} tokens. "
        "How a model cuts your picture decides what it can read, and what you pay.</p>"
        f'<div class="families">{"".join(figures)}</div>'
        '<p class="hint">Each cell is one token, at the model’s default. Attach a file to see it cut here, or '
        '<button type="button" class="link" data-tab="tiles">set all four side by side</button>.</p>'
    )
