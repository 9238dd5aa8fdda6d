"""The panel beside the chat: each input as the chosen model cuts it."""

from collections.abc import Sequence
from functools import lru_cache
from html import escape

from vlmdemo.checkpoints import resolve, short_name
from vlmdemo.conversation import parse_budget
from vlmdemo.errors import UserError
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan
from vlmdemo.media import Clip, Media
from vlmdemo.settings import Settings
from vlmdemo.ui.session import Session
from vlmdemo.ui.widgets import data_url, preview
from vlmdemo.units import plural
from vlmdemo.views.frames import draw_frames
from vlmdemo.views.summary import layout_facts
from vlmdemo.views.tiles import draw_overview, draw_tiles

_MOST_DRAWN = 12
EMPTY = (
    '<p class="hint">Attach an image or a video. Before anything is sent, this shows how the model will cut it up '
    "and what that costs in tokens.</p>"
)


def tiles_panel(session: Session, files: Sequence[str], budget: str, settings: Settings, device_kind: str) -> str:
    """The files not yet sent, then those of the conversation, latest turn first."""
    problems: list[str] = []
    draft: list[Media] = []
    for file in files:
        try:
            draft += session.open(file, settings)
        except UserError as error:
            problems.append(_problem(error))
    try:
        checkpoint = resolve(session.model)
        resolved = checkpoint.budget(parse_budget(budget), device_kind)
        latest_first = [item for exchange in reversed(session.exchanges) for item in exchange.question.media]
        # Laid out together, since a video is treated differently in company.
        visuals = plan(checkpoint.geometry, draft + latest_first, resolved)
    except UserError as error:
        return "".join([*problems, _problem(error)])
    if not visuals:
        return "".join(problems) or EMPTY
    total, context = sum(visual.layout.visual_tokens for visual in visuals), checkpoint.geometry.context
    if total >= context:
        problems.append(_problem(f"{total:,} visual tokens do not fit this model's {context:,}. Lower the budget."))
    setting = "at its released setting" if resolved is None else f"on a budget of {resolved:,}"
    head = f"<b>{escape(short_name(session.model))}</b> {setting}"
    if len(visuals) > 1:
        head += f": {total:,} visual tokens in all"
    cards = [_card(visual, drawn=at < _MOST_DRAWN) for at, visual in enumerate(visuals)]
    return "".join([*problems, f'<p class="lead">{head}</p>', *cards])


def _problem(message: object) -> str:
    return f'<p class="problem" role="alert">{escape(str(message))}</p>'


def _card(visual: Visual, drawn: bool) -> str:
    try:
        drawing, overview = _drawings(visual) if drawn else ("", "")
    except UserError as error:
        return _problem(error)
    facts = "".join(f"<dt>{name}</dt><dd>{value}</dd>" for name, value in layout_facts(visual).items())
    notes = "".join(f"<li>{escape(note)}</li>" for note in visual.notes)
    return (
        f'<article><header><h3>{escape(visual.media.name)}</h3><span class="cost">'
        f"{plural(visual.layout.visual_tokens, 'visual token')}</span></header>"
        f'{drawing}<div class="details"><dl>{facts}</dl>{overview}</div><ul class="notes">{notes}</ul></article>'
    )


@lru_cache(maxsize=32)
def _drawings(visual: Visual) -> tuple[str, str]:
    if isinstance(visual.media, Clip):
        frames = [
            f'<figure><img src="{data_url(view)}" alt="Sampled frame"><figcaption>{time:.2f} s</figcaption></figure>'
            for time, view in draw_frames(visual)
        ]
        count = len(visual.layout.frames)
        more = f'<p class="hint">Showing {len(frames)} of the {count} frames.</p>' if len(frames) < count else ""
        return f'<div class="frames">{"".join(frames)}</div>{more}', ""
    image = preview(visual.media)
    tiles = f'<img class="crops" src="{data_url(draw_tiles(image, visual))}" alt="The crops and the token grid">'
    if overview := draw_overview(image, visual):
        return tiles, f'<figure><img src="{data_url(overview)}" alt=""><figcaption>Global view</figcaption></figure>'
    return tiles, ""
