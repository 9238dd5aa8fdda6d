"""Draw the documents in assets/examples/batch, and write the table of questions with their known answers."""

import csv
import random
from collections.abc import Iterator
from pathlib import Path

import av
from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).parents[1] / "assets" / "examples" / "batch"
GOODS = ("Desk lamp", "Printer paper", "Office chair", "Notebook", "Stapler", "Monitor arm", "Cable tray", "Whiteboard")
SETTINGS = ("Brightness", "Volume", "Wallpaper", "Language", "Keyboard", "Storage", "Privacy", "Updates", "Sounds")
Row = tuple[str, str, str]

draws = random.Random(5)


def page(size: tuple[int, int], lines: list[tuple[str, str]], letters: int, colour: str = "white") -> Image.Image:
    """Each line has a left and a right text."""
    image, font = Image.new("L" if colour == "white" else "RGB", size, colour), ImageFont.load_default(letters)
    draw, step, margin = ImageDraw.Draw(image), size[1] / (len(lines) + 1), size[0] // 12
    for at, (left, right) in enumerate(lines, 1):
        draw.text((margin, at * step), left, "black", font, "lm")
        draw.text((size[0] - margin, at * step), right, "black", font, "rm")
    return image


def invoices() -> Iterator[Row]:
    for at, letters in enumerate((44, 36, 30, 26, 22, 19, 16, 14), 1):
        number, prices = str(draws.randint(10_000, 99_999)), [draws.randint(300, 20_000) / 100 for _ in range(4)]
        total, name = f"{sum(prices):.2f}", f"invoice-{at}.png"
        items = [(item, f"${price:.2f}") for item, price in zip(draws.sample(GOODS, 4), prices, strict=True)]
        head = [("INVOICE", "A sample document"), (f"Invoice number: {number}", ""), ("", "")]
        page((1000, 1300), [*head, *items, ("", ""), ("", f"Total due: ${total}")], letters).save(FOLDER / name)
        yield name, "What is the invoice number?", number
        yield name, "What is the total due?", total


def screenshots() -> Iterator[Row]:
    for at, height in enumerate((1800, 2600, 3400), 1):
        code, name = str(draws.randint(1000, 9999)), f"screenshot-{at}.png"
        lines = [(draws.choice(SETTINGS), draws.choice(("On", "Off", "Auto"))) for _ in range(height // 130)]
        lines[draws.randrange(len(lines))] = f"Pairing code: {code}", ""
        page((720, height), lines, 36).save(FOLDER / name)
        yield name, "What is the pairing code?", code


def clip() -> Iterator[Row]:
    with av.open(FOLDER / "board.mp4", "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", 5, width=480, height=320, pix_fmt="yuv420p")
        for index in range(15):
            lines = [("Departures", "")] if index < 5 else [("Departures", ""), ("Gate 47", "")]
            container.mux(stream.encode(av.VideoFrame.from_image(page((480, 320), lines, 56, "#ffd43b"))))
        container.mux(stream.encode())
    yield "board.mp4", "What is the gate number?", "47"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / "questions.csv").open("w", newline="") as file:
        rows = [("file", "prompt", "expected"), *invoices(), *screenshots(), *clip()]
        csv.writer(file, lineterminator="\n").writerows(rows)
