"""Draw the documents in assets/examples/batch, and write the table of questions with their known answers."""

import csv
import random
from pathlib import Path
from typing import NamedTuple

import av
from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).parents[1] / "assets" / "examples" / "batch"
GOODS = ("Desk lamp", "Printer paper", "Office chair", "Notebook", "Stapler", "Monitor arm", "Cable tray", "Whiteboard")
SETTINGS = ("Brightness", "Volume", "Wallpaper", "Language", "Keyboard", "Storage", "Privacy", "Updates", "Sounds")
INVOICE_FONT_SIZES = (44, 36, 30, 26, 22, 19, 16, 14)
SCREENSHOT_HEIGHTS = (1800, 2600, 3400)
CLIP_SIZE = (480, 320)
CLIP_FPS = 5
CLIP_SECONDS = 3


class Line(NamedTuple):
    """A line on a page, with a text at each margin."""

    left: str = ""
    right: str = ""


class Row(NamedTuple):
    """A row of the table of questions. The fields' names are its headings."""

    file: str
    prompt: str
    expected: str


def draw_page(size: tuple[int, int], lines: list[Line], font_size: int, background: str = "white") -> Image.Image:
    """Draw the lines, spread evenly down the page."""
    mode = "L" if background == "white" else "RGB"
    image = Image.new(mode, size, background)
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(font_size)
    line_height = image.height / (len(lines) + 1)
    margin = image.width // 12
    for line_number, line in enumerate(lines, start=1):
        y = line_number * line_height
        draw.text((margin, y), line.left, fill="black", font=font, anchor="lm")
        draw.text((image.width - margin, y), line.right, fill="black", font=font, anchor="rm")
    return image


def write_invoices(rng: random.Random) -> list[Row]:
    """Write invoices with ever smaller print, and return two questions about each."""
    rows = []
    for file_number, font_size in enumerate(INVOICE_FONT_SIZES, start=1):
        invoice_number = str(rng.randint(10_000, 99_999))
        prices = [rng.randint(300, 20_000) / 100 for _ in range(4)]
        goods = rng.sample(GOODS, len(prices))
        total = f"{sum(prices):.2f}"
        lines = [Line("INVOICE", "A sample document"), Line(f"Invoice number: {invoice_number}"), Line()]
        lines += [Line(item, f"${price:.2f}") for item, price in zip(goods, prices, strict=True)]
        lines += [Line(), Line(right=f"Total due: ${total}")]
        name = f"invoice-{file_number}.png"
        draw_page((1000, 1300), lines, font_size).save(FOLDER / name)
        rows.append(Row(name, "What is the invoice number?", invoice_number))
        rows.append(Row(name, "What is the total due?", total))
    return rows


def write_screenshots(rng: random.Random) -> list[Row]:
    """Write tall lists of settings with a code somewhere in each, and return the questions about the codes."""
    rows = []
    for file_number, height in enumerate(SCREENSHOT_HEIGHTS, start=1):
        code = str(rng.randint(1000, 9999))
        line_count = height // 130
        lines = [Line(rng.choice(SETTINGS), rng.choice(("On", "Off", "Auto"))) for _ in range(line_count)]
        lines[rng.randrange(line_count)] = Line(f"Pairing code: {code}")
        name = f"screenshot-{file_number}.png"
        draw_page((720, height), lines, font_size=36).save(FOLDER / name)
        rows.append(Row(name, "What is the pairing code?", code))
    return rows


def write_clip() -> Row:
    """Write a clip of a departure board whose gate appears after a second, and return the question about it."""
    name = "board.mp4"
    width, height = CLIP_SIZE
    with av.open(FOLDER / name, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", CLIP_FPS, width=width, height=height, pix_fmt="yuv420p")
        for index in range(CLIP_SECONDS * CLIP_FPS):
            lines = [Line("Departures")]
            if index >= CLIP_FPS:
                lines.append(Line("Gate 47"))
            image = draw_page(CLIP_SIZE, lines, font_size=56, background="#ffd43b")
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())  # This flushes the encoder.
    return Row(name, "What is the gate number?", "47")


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    rng = random.Random(5)
    rows = [*write_invoices(rng), *write_screenshots(rng), write_clip()]
    with (FOLDER / "questions.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Row._fields)
        writer.writerows(rows)


if __name__ == "__main__":
    main()
