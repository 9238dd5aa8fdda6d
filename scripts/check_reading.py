"""How well each precision reads: signs and receipts are drawn with known text, and each answer must contain it.

Usage: python scripts/check_reading.py [ID...]
"""

import random
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Answer
from vlmdemo.engine.engine import Engine
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import open_media

MODELS = ("HuggingFaceTB/SmolVLM-256M-Instruct",)
WORDS = "harbour velvet copper meadow lantern orchard falcon marble thistle quarry saffron glacier walnut ember"
PAGES = 50  # of each kind


def questions(folder: Path) -> Iterator[tuple[Turn, str]]:
    """Each with the words that a right answer holds."""
    draws = random.Random(0)

    def page(lines: list[str], size: int) -> Path:
        image, path = Image.new("RGB", (512, 512), "white"), folder / f"{draws.random()}.png"
        font = ImageFont.load_default(size)
        ImageDraw.Draw(image).text((256, 256), "\n".join(lines), "black", font, "mm", spacing=size // 2)
        image.save(path)
        return path

    for _ in range(PAGES):
        words = [word.upper() for word in draws.sample(WORDS.split(), 2)]
        sign = tuple(open_media(page(words, draws.randint(30, 70))))
        yield Turn.from_user("What does the sign say?", sign), " ".join(words)
        number, total = str(draws.randint(10_000, 99_999)), f"{draws.uniform(10, 900):.2f}"
        code = "".join(draws.choices("ABCDEFHKMNPRTUVWXY", k=3) + draws.choices("23456789", k=3))
        lines = [f"Invoice number: {number}", f"Customer code: {code}", "Due in 30 days", f"Total: ${total}"]
        receipt = tuple(open_media(page(lines, draws.randint(14, 26))))
        for field, value in {"invoice number": number, "customer code": code, "total": total}.items():
            yield Turn.from_user(f"What is the {field}?", receipt), value


def right_answers(model: str, method: str | None, asked: list[tuple[Turn, str]]) -> int:
    engine, right = Engine(Settings(device="cpu", four_bit_method=method or "auto")), 0
    for turn, expected in asked:
        answer = Answer()
        for event in engine.answer(Request(model, (turn,), Options(budget=64, max_new_tokens=24), bool(method))):
            answer.add(event)
        right += all(_letters(word) in _letters(answer.text) for word in expected.split())
    return right


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text).lower()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as pictures:
        every = list(questions(Path(pictures)))
        for name in sys.argv[1:] or MODELS:
            for each in (None, "int4", "nf4"):
                print(f"{name} {each or 'float32'}: {right_answers(name, each, every)} of {len(every)}", flush=True)
