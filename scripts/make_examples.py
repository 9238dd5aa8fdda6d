"""Draw the invoice, the ticket, the chart and the clip in assets/examples."""

import math
from pathlib import Path

import av
from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).parents[1] / "assets" / "examples"
INK, GREY, BLUE = "#1b1f24", "#667085", "#0072b2"


def write(
    draw: ImageDraw.ImageDraw, at: tuple[float, float], text: str, size: int, fill: str = INK, anchor: str = "ls"
) -> None:
    draw.text(at, text, fill=fill, font=ImageFont.load_default(size), anchor=anchor)


def invoice() -> Image.Image:
    image = Image.new("RGB", (1100, 1100), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 1100, 22), fill=BLUE)
    write(draw, (80, 150), "INVOICE", 76)
    write(draw, (1020, 115), "Example Office Supplies", 32, anchor="rs")
    write(draw, (1020, 155), "A sample document", 26, GREY, "rs")
    write(draw, (80, 260), "Invoice number: 20417", 34)
    write(draw, (80, 310), "Due date: 14 March 2026", 34)
    items = [("Desk lamp", 2, 45.0), ("Printer paper", 10, 6.5), ("Office chair", 1, 189.0), ("Notebook", 6, 4.0)]
    rows = [("Item", "Quantity", "Price", "Amount")]
    rows += [(name, str(count), f"${price:.2f}", f"${count * price:.2f}") for name, count, price in items]
    for at, (name, *figures) in enumerate(rows):
        y, fill = 440 + at * 80, INK if at else GREY
        write(draw, (80, y), name, 34, fill)
        for x, figure in zip((600, 810, 1020), figures, strict=True):
            write(draw, (x, y), figure, 34, fill, "rs")
        draw.line((80, y + 28, 1020, y + 28), fill="#d0d5dd", width=2)
    write(draw, (1020, 890), f"Total due: ${sum(count * price for _, count, price in items):.2f}", 50, anchor="rs")
    write(draw, (80, 1040), "Small print: payments made after the due date carry a fee of 2.5 percent.", 15, GREY)
    return image


def ticket() -> Image.Image:
    """Its number is lost when the whole is shrunk to one crop."""
    image = Image.new("RGB", (1800, 1200), "#fdf8ee")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 1800, 520), fill="#14365c")
    draw.circle((1450, 230), 130, fill="#ffd43b")
    draw.polygon([(900, 520), (1230, 220), (1430, 410), (1560, 310), (1800, 520)], fill=BLUE)
    write(draw, (110, 250), "Mountain", 150, "white")
    write(draw, (110, 410), "Railway", 150, "white")
    write(draw, (110, 700), "Valley to Summit", 110)
    write(draw, (110, 810), "One adult, return", 60, GREY)
    for x in range(0, 1800, 40):
        draw.line((x, 920, x + 20, 920), fill=GREY, width=4)
    write(draw, (110, 1080), "A sample document", 44, GREY)
    write(draw, (1690, 1080), "Ticket number: 58306942", 24, anchor="rs")
    return image


def chart() -> Image.Image:
    image = Image.new("RGB", (1000, 700), "white")
    draw = ImageDraw.Draw(image)
    write(draw, (500, 80), "Fruit sold in one week (kg)", 44, anchor="ms")
    for value in range(0, 101, 25):
        y = 600 - value * 4.6
        draw.line((120, y, 940, y), fill="#d0d5dd", width=2)
        write(draw, (100, y), str(value), 28, GREY, "rm")
    for at, (fruit, value) in enumerate({"Apples": 52, "Bananas": 88, "Cherries": 23, "Pears": 41}.items()):
        x = 225 + at * 205
        draw.rectangle((x - 65, 600 - value * 4.6, x + 65, 600), fill=BLUE)
        write(draw, (x, 586 - value * 4.6), str(value), 34, anchor="ms")
        write(draw, (x, 648), fruit, 34, anchor="ms")
    return image


def ball_frame(time: float) -> Image.Image:
    image = Image.new("RGB", (1280, 720), "#cfe8fb")
    draw = ImageDraw.Draw(image)
    draw.circle((1090, 130), 70, fill="#ffd43b")
    draw.rectangle((0, 560, 1280, 720), fill="#4c9f50")
    x, y = 120 + time * 205, 490 - 330 * abs(math.cos(time * 1.9)) * 0.8**time
    draw.circle((x, y), 72, fill="#e03131")
    return image.reduce(2)


def write_clip(path: Path, seconds: int = 5, fps: int = 24) -> None:
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", fps, width=640, height=360, pix_fmt="yuv420p")
        for index in range(seconds * fps):
            container.mux(stream.encode(av.VideoFrame.from_image(ball_frame(index / fps))))
        container.mux(stream.encode())


if __name__ == "__main__":
    invoice().save(FOLDER / "invoice.png", optimize=True)
    ticket().save(FOLDER / "ticket.png", optimize=True)
    chart().save(FOLDER / "chart.png", optimize=True)
    write_clip(FOLDER / "ball.mp4")
