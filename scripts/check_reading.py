"""Measure how well each precision reads, on signs and receipts that are drawn with known text.

Usage: python scripts/check_reading.py [ID...]

It asks 200 questions at one crop, and an answer is right if it holds every expected word. The questions guided which
layers int4 keeps in int8, so int4's figure is not from unseen data.

The manual's figure for `bfloat16_tower` is from a CPU without such instructions, on which each product's inputs and
output were rounded. That gave the numbers of torch's bfloat16 kernel in over 99.9% of the places compared.
"""

import random
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Answer
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.linear import bfloat16
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Media, open_media

DEFAULT_MODELS = ("HuggingFaceTB/SmolVLM-256M-Instruct",)
PRECISIONS = {
    "float32": Settings(device="cpu"),
    "bfloat16 tower": Settings(device="cpu", bfloat16_tower=True),
    "int4": Settings(device="cpu", four_bit_method="int4"),
    "nf4": Settings(device="cpu", four_bit_method="nf4"),
}
WORDS = "harbour velvet copper meadow lantern orchard falcon marble thistle quarry saffron glacier walnut ember"
PAGES_OF_EACH_KIND = 50


class Question(NamedTuple):
    turn: Turn
    expected: str  # A right answer holds every one of these words.


def draw_page(lines: list[str], font_size: int, folder: Path, rng: random.Random) -> tuple[Media, ...]:
    """Draw the lines in the middle of a new picture in the folder, and return it opened."""
    image = Image.new("RGB", (512, 512), "white")
    font = ImageFont.load_default(font_size)
    draw = ImageDraw.Draw(image)
    draw.text((256, 256), "\n".join(lines), fill="black", font=font, anchor="mm", spacing=font_size // 2)
    path = folder / f"{rng.random()}.png"
    image.save(path)
    return tuple(open_media(path))


def make_sign_question(folder: Path, rng: random.Random) -> Question:
    words = [word.upper() for word in rng.sample(WORDS.split(), 2)]
    font_size = rng.randint(30, 70)
    sign = draw_page(words, font_size, folder, rng)
    return Question(Turn.from_user("What does the sign say?", sign), expected=" ".join(words))


def make_receipt_questions(folder: Path, rng: random.Random) -> list[Question]:
    number = str(rng.randint(10_000, 99_999))
    total = f"{rng.uniform(10, 900):.2f}"
    code = "".join(rng.choices("ABCDEFHKMNPRTUVWXY", k=3) + rng.choices("23456789", k=3))
    lines = [f"Invoice number: {number}", f"Customer code: {code}", "Due in 30 days", f"Total: ${total}"]
    font_size = rng.randint(14, 26)
    receipt = draw_page(lines, font_size, folder, rng)
    fields = {"invoice number": number, "customer code": code, "total": total}
    return [Question(Turn.from_user(f"What is the {name}?", receipt), value) for name, value in fields.items()]


def make_questions(folder: Path) -> list[Question]:
    """Draw signs and receipts into the folder, and return the questions about them. Every run gets the same ones."""
    rng = random.Random(0)
    questions = []
    for _ in range(PAGES_OF_EACH_KIND):
        questions.append(make_sign_question(folder, rng))
        questions.extend(make_receipt_questions(folder, rng))
    return questions


def normalize(text: str) -> str:
    """Return the text in lower case, without spaces and punctuation."""
    return re.sub(r"\W", "", text).lower()


def count_right_answers(model: str, precision: str, questions: list[Question]) -> int:
    engine = Engine(PRECISIONS[precision])
    options = Options(budget=64, max_new_tokens=24)
    right_count = 0
    for question in questions:
        request = Request(model, (question.turn,), options, four_bit=precision in ("int4", "nf4"))
        answer = Answer()
        for event in engine.answer(request):
            answer.add(event)
        text = normalize(answer.text)
        if all(normalize(word) in text for word in question.expected.split()):
            right_count += 1
    return right_count


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        questions = make_questions(Path(folder))
        for model in sys.argv[1:] or DEFAULT_MODELS:
            for precision in PRECISIONS:
                if PRECISIONS[precision].bfloat16_tower and not bfloat16.is_faster():
                    continue
                right_count = count_right_answers(model, precision, questions)
                print(f"{model} {precision}: {right_count} of {len(questions)}", flush=True)


if __name__ == "__main__":
    main()
