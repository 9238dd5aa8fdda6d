"""Draw the invoice, the report, the ticket, the chart and the two clips in assets/examples."""

import math
from collections.abc import Callable
from pathlib import Path

import av
from PIL import Image, ImageDraw, ImageFont, ImageOps

FOLDER = Path(__file__).parents[1] / "assets" / "examples"
INK = "#1b1f24"
GREY = "#667085"
LIGHT_GREY = "#d0d5dd"
BLUE = "#0072b2"
YELLOW = "#ffd43b"

SLIDES = ("coffee.png", "rocket.jpg", "chelsea.png", "coins.png")
SLIDE_SECONDS = 2


def draw_text(
    draw: ImageDraw.ImageDraw, position: tuple[float, float], text: str, size: int, fill: str = INK, anchor: str = "ls"
) -> None:
    """Draw text. Pillow's anchors "ls", "ms" and "rs" put its left end, middle or right end there, on the baseline."""
    draw.text(position, text, fill=fill, font=ImageFont.load_default(size), anchor=anchor)


def draw_invoice() -> Image.Image:
    image = Image.new("RGB", (1100, 1100), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 1100, 22), fill=BLUE)
    draw_text(draw, (80, 150), "INVOICE", 76)
    draw_text(draw, (1020, 115), "Example Office Supplies", 32, anchor="rs")
    draw_text(draw, (1020, 155), "A sample document", 26, GREY, anchor="rs")
    draw_text(draw, (80, 260), "Invoice number: 20417", 34)
    draw_text(draw, (80, 310), "Due date: 14 March 2026", 34)
    items = [("Desk lamp", 2, 45.0), ("Printer paper", 10, 6.5), ("Office chair", 1, 189.0), ("Notebook", 6, 4.0)]
    rows = [("Item", "Quantity", "Price", "Amount")]
    rows += [(name, str(count), f"${price:.2f}", f"${count * price:.2f}") for name, count, price in items]
    for index, (name, *figures) in enumerate(rows):
        y = 440 + index * 80
        fill = GREY if index == 0 else INK  # The first row holds the headings.
        draw_text(draw, (80, y), name, 34, fill)
        for x, figure in zip((600, 810, 1020), figures, strict=True):
            draw_text(draw, (x, y), figure, 34, fill, anchor="rs")
        draw.line((80, y + 28, 1020, y + 28), fill=LIGHT_GREY, width=2)
    total = sum(count * price for _, count, price in items)
    draw_text(draw, (1020, 890), f"Total due: ${total:.2f}", 50, anchor="rs")
    draw_text(draw, (80, 1040), "Small print: payments made after the due date carry a fee of 2.5 percent.", 15, GREY)
    return image


def draw_report() -> Image.Image:
    """Draw the top of a report: a heading, a paragraph and a table. It is wide, so that it is cut into few crops."""
    image = Image.new("RGB", (1600, 800), "white")
    draw = ImageDraw.Draw(image)
    draw_text(draw, (120, 130), "Harvest report", 60)
    draw_text(draw, (120, 215), "The orchard picked 204 tonnes of fruit this year, which is 12 tonnes more", 36)
    draw_text(draw, (120, 265), "than last year. Pears did best after a warm and dry spring.", 36)
    rows = [
        ("Fruit", "Last year", "This year"),
        ("Apples", "96", "91"),
        ("Pears", "58", "73"),
        ("Plums", "38", "40"),
    ]
    cell_width = 420
    cell_height = 85
    for row_index, row in enumerate(rows):
        top = 350 + row_index * cell_height
        for column_index, text in enumerate(row):
            left = 120 + column_index * cell_width
            fill = LIGHT_GREY if row_index == 0 else None  # The first row holds the headings.
            draw.rectangle((left, top, left + cell_width, top + cell_height), fill=fill, outline=INK, width=2)
            draw_text(draw, (left + 24, top + 56), text, 36)
    return image


def draw_ticket() -> Image.Image:
    """Draw a ticket whose number is too small to read once the whole is shrunk to one crop."""
    image = Image.new("RGB", (1800, 1200), "#fdf8ee")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 1800, 520), fill="#14365c")
    draw.circle((1450, 230), 130, fill=YELLOW)  # The sun.
    draw.polygon([(900, 520), (1230, 220), (1430, 410), (1560, 310), (1800, 520)], fill=BLUE)  # The mountains.
    draw_text(draw, (110, 250), "Mountain", 150, "white")
    draw_text(draw, (110, 410), "Railway", 150, "white")
    draw_text(draw, (110, 700), "Valley to Summit", 110)
    draw_text(draw, (110, 810), "One adult, return", 60, GREY)
    for x in range(0, 1800, 40):  # A dashed line.
        draw.line((x, 920, x + 20, 920), fill=GREY, width=4)
    draw_text(draw, (110, 1080), "A sample document", 44, GREY)
    draw_text(draw, (1690, 1080), "Ticket number: 58306942", 24, anchor="rs")
    return image


def draw_chart() -> Image.Image:
    image = Image.new("RGB", (1000, 700), "white")
    draw = ImageDraw.Draw(image)
    draw_text(draw, (500, 80), "Fruit sold in one week (kg)", 44, anchor="ms")
    axis_y = 600
    pixels_per_kg = 4.6
    for value in range(0, 101, 25):
        y = axis_y - value * pixels_per_kg
        draw.line((120, y, 940, y), fill=LIGHT_GREY, width=2)
        draw_text(draw, (100, y), str(value), 28, GREY, anchor="rm")
    kg_by_fruit = {"Apples": 52, "Bananas": 88, "Cherries": 23, "Pears": 41}
    for index, (fruit, value) in enumerate(kg_by_fruit.items()):
        x = 225 + index * 205
        top = axis_y - value * pixels_per_kg
        draw.rectangle((x - 65, top, x + 65, axis_y), fill=BLUE)
        draw_text(draw, (x, top - 14), str(value), 34, anchor="ms")
        draw_text(draw, (x, axis_y + 48), fruit, 34, anchor="ms")
    return image


def draw_ball_frame(time_s: float) -> Image.Image:
    """Draw a ball that bounces from left to right, ever lower. Drawing at twice the size smooths the edges."""
    image = Image.new("RGB", (1280, 720), "#cfe8fb")
    draw = ImageDraw.Draw(image)
    draw.circle((1090, 130), 70, fill=YELLOW)  # The sun.
    draw.rectangle((0, 560, 1280, 720), fill="#4c9f50")  # The grass.
    bounce_height = 330 * abs(math.cos(time_s * 1.9)) * 0.8**time_s
    x = 120 + time_s * 205
    y = 490 - bounce_height
    draw.circle((x, y), 72, fill="#e03131")
    return image.reduce(2)


def draw_slide_frame(time_s: float) -> Image.Image:
    """Draw a frame of a slide show that zooms slowly into each photograph."""
    index, shown_s = divmod(time_s, SLIDE_SECONDS)
    with Image.open(FOLDER / SLIDES[int(index)]) as photo:
        return ImageOps.fit(photo.convert("RGB"), (640, 360), bleed=0.02 * shown_s)


def write_clip(path: Path, draw_frame: Callable[[float], Image.Image], seconds: int, fps: int = 24) -> None:
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", fps, width=640, height=360, pix_fmt="yuv420p")
        for index in range(seconds * fps):
            frame = av.VideoFrame.from_image(draw_frame(index / fps))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())  # This flushes the encoder.


def main() -> None:
    draw_invoice().save(FOLDER / "invoice.png", optimize=True)
    draw_report().save(FOLDER / "report.png", optimize=True)
    draw_ticket().save(FOLDER / "ticket.png", optimize=True)
    draw_chart().save(FOLDER / "chart.png", optimize=True)
    write_clip(FOLDER / "ball.mp4", draw_ball_frame, seconds=5)
    write_clip(FOLDER / "slides.mp4", draw_slide_frame, seconds=SLIDE_SECONDS * len(SLIDES))


if __name__ == "__main__":
    main()
