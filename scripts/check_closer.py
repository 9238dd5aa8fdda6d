"""Measure what a closer look gains or loses. An answer is right if it holds an expected text, in any letter case.

Usage: python scripts/check_closer.py [TABLE] [--model ID] [--budget N]...

TABLE is a batch's table of questions. Without one, the questions are about drawn charts and the example photographs.

Each answer may take 32 tokens. The manual's receipts are 24 of ICDAR 2019 SROIE, each asked for its total and its date.
The regions' shapes, the weight of digits and what trimming takes for dust were chosen on them. At each of the two
budgets, a closer look spoilt one of their 48 answers. Half of the charts' questions ask for one bar's value, and half
for the highest bar. Only the first half gained. The photographs' right answers are model-labelled.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

import vlmdemo
from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.evals.batches.questions import BatchSpec, Question
from vlmdemo.evals.batches.reading.tables import read_table

DEFAULT_BUDGETS = (64, 320)
CHART_COUNT = 12
BARS_PER_CHART = 8
FRUITS = "Apples Bananas Cherries Pears Plums Grapes Lemons Mangoes Figs Limes Melons Dates"
# Each question's right answers, with "|" between them. A model wrote them, from the pictures.
PHOTO_QUESTIONS = {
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


class Outcome(NamedTuple):
    """How one question was answered, before and after the closer look."""

    is_right_before: bool
    is_right_after: bool
    visual_tokens: int  # Of all its looks together.


def list_photo_questions() -> list[Question]:
    questions = []
    for name, answers_by_prompt in PHOTO_QUESTIONS.items():
        for prompt, answers in answers_by_prompt.items():
            questions.append(Question(name, EXAMPLES_FOLDER / name, prompt, expected=tuple(answers.split("|"))))
    return questions


def draw_chart(values_by_fruit: dict[str, int]) -> Image.Image:
    """Draw a large bar chart with small labels. A bar's height in pixels is its value."""
    image = Image.new("RGB", (1600, 1100), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(18)
    bottom = 1000
    for index, (fruit, value) in enumerate(values_by_fruit.items()):
        centre = 170 + index * 180
        top = bottom - value
        draw.rectangle((centre - 55, top, centre + 55, bottom), fill="#0072b2")
        draw.text((centre, top - 10), str(value), fill="black", font=font, anchor="ms")
        draw.text((centre, bottom + 30), fruit, fill="black", font=font, anchor="ms")
    return image


def make_chart_questions(folder: Path) -> dict[str, list[Question]]:
    """Draw charts into the folder, and return two sets of questions about them, by title."""
    rng = random.Random(0)
    value_questions = []
    highest_bar_questions = []
    for index in range(CHART_COUNT):
        fruits = rng.sample(FRUITS.split(), BARS_PER_CHART)
        values = rng.sample(range(100, 900, 37), BARS_PER_CHART)
        values_by_fruit = dict(zip(fruits, values, strict=True))
        path = folder / f"{index}.png"
        draw_chart(values_by_fruit).save(path)

        fruit = rng.choice(fruits)
        value = str(values_by_fruit[fruit])
        value_questions.append(Question(path.name, path, f"What is the value for {fruit}?", expected=(value,)))
        highest = fruits[values.index(max(values))]
        highest_bar_questions.append(Question(path.name, path, "Which fruit has the highest bar?", expected=(highest,)))
    return {"Charts, one bar's value": value_questions, "Charts, the highest bar": highest_bar_questions}


def is_right(text: str, question: Question) -> bool:
    return any(expected.lower() in text.lower() for expected in question.expected)


def ask_with_closer_look(question: Question, model: str, budget: int) -> Outcome:
    chat = vlmdemo.Chat(model, budget=budget, max_new_tokens=32)
    answer = chat.ask(question.prompt, question.path, closer=True)
    first_text = answer["closer"]["first_text"]
    kept_text = answer["text"]
    print(question.file, question.prompt, question.expected, (first_text, kept_text), file=sys.stderr)
    return Outcome(
        is_right_before=is_right(first_text, question),
        is_right_after=is_right(kept_text, question),
        visual_tokens=answer["closer"]["visual_tokens"],
    )


def summarize(outcomes: list[Outcome]) -> str:
    right_before = sum(outcome.is_right_before for outcome in outcomes)
    right_after = sum(outcome.is_right_after for outcome in outcomes)
    spoilt = sum(outcome.is_right_before and not outcome.is_right_after for outcome in outcomes)
    token_counts = [outcome.visual_tokens for outcome in outcomes]
    return (
        f"{right_before} then {right_after} right of {len(outcomes)}, {spoilt} spoilt, "
        f"{fmean(token_counts):.0f} visual tokens in all (at most {max(token_counts)})"
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("table", nargs="?", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--budget", action="append", type=int)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as chart_folder:
        if arguments.table:
            question_sets = {arguments.table.name: read_table(arguments.table, BatchSpec()).questions}
        else:
            question_sets = make_chart_questions(Path(chart_folder))
            question_sets["Photographs"] = list_photo_questions()
        for budget in arguments.budget or DEFAULT_BUDGETS:
            for title, questions in question_sets.items():
                outcomes = [ask_with_closer_look(question, arguments.model, budget) for question in questions]
                print(f"{title}, budget {budget}: {summarize(outcomes)}", flush=True)


if __name__ == "__main__":
    main()
