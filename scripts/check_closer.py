"""What a closer look gains or loses. An answer is right if it holds an expected text, in any letter case.

Usage: python scripts/check_closer.py [TABLE] [--model ID] [--budget N]...
A table is as for a batch. Without one, it asks about drawn charts and the example photographs.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from PIL import Image, ImageDraw, ImageFont

import vlmdemo
from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.evals.batches.questions import BatchSpec, Question
from vlmdemo.evals.batches.reading.tables import read_table

FRUITS = "Apples Bananas Cherries Pears Plums Grapes Lemons Mangoes Figs Limes Melons Dates"
# Model-labelled, from the pictures.
PHOTOS = {
    "chelsea.png": {
        "What animal is this?": "cat|tabby",
        "What colour are its eyes?": "green|yellow",
        "What colour is its nose?": "pink|red|orange|brown",
        "How many eyes can be seen?": "2|two",
    },
    "coffee.png": {
        "What drink is this?": "coffee|espresso",
        "What lies on the saucer beside the cup?": "spoon",
        "What is the table made of?": "wood",
        "How many cups are there?": "1|one",
    },
    "coins.png": {
        "What are these objects?": "coin",
        "How many coins are there?": "24|twenty-four",
        "How many rows of coins are there?": "4|four",
        "What shape are these objects?": "round|circ",
    },
    "rocket.jpg": {
        "What stands in the middle?": "rocket|falcon",
        "What colour is the rocket?": "white",
        "What colour is the sky?": "blue",
        "How many rockets are there?": "1|one",
    },
}


def photographs() -> Iterator[Question]:
    for name, asked in PHOTOS.items():
        yield from (
            Question(name, EXAMPLES_FOLDER / name, prompt, tuple(right.split("|"))) for prompt, right in asked.items()
        )


def charts(folder: Path) -> dict[str, list[Question]]:
    """Bars with small labels."""
    draws, font, one_bar, all_bars = random.Random(0), ImageFont.load_default(18), [], []
    for number in range(12):
        bars = dict(zip(draws.sample(FRUITS.split(), 8), draws.sample(range(100, 900, 37), 8), strict=True))
        draw = ImageDraw.Draw(image := Image.new("RGB", (1600, 1100), "white"))
        for at, (fruit, value) in enumerate(bars.items()):
            x, top = 170 + at * 180, 1000 - value
            draw.rectangle((x - 55, top, x + 55, 1000), "#0072b2")
            draw.text((x, top - 10), str(value), "black", font, "ms")
            draw.text((x, 1030), fruit, "black", font, "ms")
        image.save(path := folder / f"{number}.png")
        fruit = draws.choice(list(bars))
        one_bar.append(Question(path.name, path, f"What is the value for {fruit}?", (str(bars[fruit]),)))
        all_bars.append(Question(path.name, path, "Which fruit has the highest bar?", (max(bars, key=bars.get),)))
    return {"Charts, one bar's value": one_bar, "Charts, the highest bar": all_bars}


def summary(questions: list[Question], model: str, budget: int) -> str:
    marked, tokens = [], []
    for each in questions:
        answer = vlmdemo.Chat(model, budget=budget, max_new_tokens=32).ask(each.prompt, each.path, closer=True)
        texts = answer["closer"]["first_text"], answer["text"]
        marked.append(tuple(any(right.lower() in text.lower() for right in each.expected) for text in texts))
        tokens.append(answer["closer"]["visual_tokens"])
        print(each.file, each.prompt, each.expected, texts, file=sys.stderr)
    before, after = map(sum, zip(*marked, strict=True))
    return (
        f"{before} then {after} right of {len(marked)}, {marked.count((True, False))} spoilt, "
        f"{fmean(tokens):.0f} visual tokens in all (at most {max(tokens)})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("table", nargs="?", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--budget", action="append", type=int)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as drawn:
        if given.table:
            sets = {given.table.name: read_table(given.table, BatchSpec()).questions}
        else:
            sets = charts(Path(drawn)) | {"Photographs": list(photographs())}
        for budget in given.budget or (64, 320):
            for name, questions in sets.items():
                print(f"{name}, budget {budget}: {summary(questions, given.model, budget)}", flush=True)
