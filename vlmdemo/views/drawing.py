"""What the drawn views share."""

from PIL import ImageDraw, ImageFont

from vlmdemo.media import Size

Colour = tuple[int, int, int]

# The lighter of Okabe and Ito's colours: told apart with any colour vision, and legible under black text.
PALETTE: tuple[Colour, ...] = ((230, 159, 0), (86, 180, 233), (240, 228, 66), (0, 178, 130), (214, 131, 177))


def fit(size: Size, room: Size) -> Size:
    """Scale to fill the room. A sliver is thickened, so that there is something to see."""
    scale = min(room[0] / size[0], room[1] / size[1])
    thinnest = max(1, min(room) // 30)
    return max(thinnest, round(size[0] * scale)), max(thinnest, round(size[1] * scale))


def badge(draw: ImageDraw.ImageDraw, corner: tuple[float, ...], text: str, colour: Colour, height: int) -> None:
    font, (left, top) = ImageFont.load_default(height), corner
    width, tall = font.getlength(text) + height * 0.7, height * 1.35
    draw.rectangle((left, top, left + width, top + tall), fill=colour)
    draw.text((left + width / 2, top + tall / 2), text, fill="black", font=font, anchor="mm")
