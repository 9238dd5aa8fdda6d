"""One input's tile view as a single picture, to be saved."""

from PIL import Image, ImageDraw, ImageFont

from vlmdemo.families.layout import Visual
from vlmdemo.units import plural
from vlmdemo.views.drawing import badge
from vlmdemo.views.frames import draw_frames
from vlmdemo.views.summary import layout_facts
from vlmdemo.views.tiles import draw_overview, draw_tiles

_WIDTH, _GAP, _LINE = 1320, 16, 30


def draw_sheet(visual: Visual, title: str) -> Image.Image:
    facts = "    ".join(f"{name}: {value}" for name, value in layout_facts(visual).items())
    lines = [f"{title}: {plural(visual.layout.visual_tokens, 'visual token')}", facts, *visual.notes]
    left, top, bottom, placed = _GAP, 2 * _GAP + _LINE * len(lines), 0, []
    for view in _views(visual):
        if left + view.width > _WIDTH:
            left, top = _GAP, bottom + _GAP // 2
        placed.append((view, (left, top)))
        left, bottom = left + view.width + _GAP // 2, max(bottom, top + view.height)
    sheet = Image.new("RGB", (_WIDTH, bottom + _GAP), "white")
    draw = ImageDraw.Draw(sheet)
    for at, line in enumerate(lines):
        font = ImageFont.load_default(19 if at else 24)
        draw.text((_GAP, _GAP + at * _LINE), line.replace("×", "x"), fill="black", font=font)  # the font has no ×
    for view, corner in placed:
        sheet.paste(view, corner)
    return sheet


def _views(visual: Visual) -> list[Image.Image]:
    if not visual.layout.frames:
        image = visual.media.load()
        return [view for view in (draw_tiles(image, visual), draw_overview(image, visual)) if view]
    views = []
    for time, view in draw_frames(visual, 316):
        badge(ImageDraw.Draw(view), (0, 0), f"{time:.2f} s", (255, 255, 255), 16)
        views.append(view)
    return views
