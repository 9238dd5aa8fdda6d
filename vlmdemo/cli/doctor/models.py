"""Answers on the real device: from each family's tiny checkpoint, and from real weights."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from transformers.utils import logging as transformers_logging

from vlmdemo.chat.exchange import Exchange
from vlmdemo.cli.doctor.check import Check, attempt
from vlmdemo.cli.doctor.tiny import write_tiny
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.decode.checks import TOLERANCES
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, find_release
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import open_media
from vlmdemo.views.summary import list_answer_facts, show_precision

Report = Callable[[Progress], None]

SIGN, DISC = "FRESH BREAD", (400, 80, 540, 220)  # off the middle and off the diagonal, so that no guess hits it
_CANVAS = 640, 480
_QUANTIZED_TOLERANCE = 0.03  # 4-bit kernels round their inputs to bfloat16


def tiny_checks(engine: Engine, folder: Path) -> Iterator[Check]:
    transformers_logging.disable_progress_bar()
    for release in filter(None, map(find_release, ONE_OF_EACH_FAMILY)):
        build = cache(partial(write_tiny, release, folder / release.family.model_types[0]))
        for four_bit in (False, True):
            name = f"{release.family.name}, tiny, {'4-bit' if four_bit else 'full precision'}"
            yield attempt(name, partial(_decodes, engine, build, four_bit, folder))
    engine.pool.keep_last(0)


def real_checks(engine: Engine, model: str, four_bit: bool, folder: Path, report: Report) -> Iterator[Check]:
    name = short_name(model)
    reading = attempt(f"{name} reads a sign", partial(_reads, engine, model, four_bit, folder, report))
    yield reading
    runs = reading.ok or engine.is_loaded(model, False) or engine.is_loaded(model, True)
    if runs and resolve(model).why_not("point") is None:
        yield attempt(f"{name} points at a shape", partial(_points, engine, model, four_bit, folder, report))


def _decodes(engine: Engine, build: Callable[[], Path], four_bit: bool, folder: Path) -> tuple[bool, str]:
    question = Turn.from_user("What is this?", tuple(open_media(_sign(folder))))
    _ask(engine, Request(str(build()), (question,), Options(64, max_new_tokens=8), four_bit), lambda progress: None)
    model = engine.pool.models[-1]
    assert model.decoder
    errors = model.decoder.measure_errors()
    most = max(TOLERANCES[model.network.model.dtype], _QUANTIZED_TOLERANCE if four_bit else 0)
    found = [f"the {step} step is {error:.2%} off the plain one" for step, error in errors.items()]
    lacking = {"lean", *(["graph"] if engine.device.graphs else [])} - errors.keys()
    found += [f"the {step} step cannot be used" for step in sorted(lacking)]
    ok = not lacking and all(error < most for error in errors.values())
    return ok, f"{show_precision(model.precision)}: {'; '.join(found)} (the limit is {most:.1%})"


def _reads(engine: Engine, model: str, four_bit: bool, folder: Path, report: Report) -> tuple[bool, str]:
    question = Turn.from_user("What does the sign say?", tuple(open_media(_sign(folder))))
    answer = _ask(engine, _request(engine, model, four_bit, question), report).answer
    read = re.findall(r"\w+", answer.text.upper())
    said = f"it says {SIGN}, and the answer was {answer.text[:100]!r}"
    return set(SIGN.split()) <= set(read), f"{said} ({', '.join(list_answer_facts(answer)[1:])})"


def _points(engine: Engine, model: str, four_bit: bool, folder: Path, report: Report) -> tuple[bool, str]:
    image = Image.new("RGB", _CANVAS, "white")
    ImageDraw.Draw(image).ellipse(DISC, "red")
    ImageDraw.Draw(image).rectangle((80, 280, 220, 420), "blue")
    image.save(folder / "shapes.png")
    question = Turn.from_user("red circle", tuple(open_media(folder / "shapes.png")), "point")
    exchange = _ask(engine, _request(engine, model, four_bit, question), report)
    if not exchange.grounding_result.marks:
        return False, f"the answer has no mark: {exchange.answer.text[:100]!r}"
    left, top, right, bottom = exchange.grounding_result.marks[0].bounds  # a model may answer with a box
    x, y = (left + right) / 2, (top + bottom) / 2
    inside = DISC[0] <= x <= DISC[2] and DISC[1] <= y <= DISC[3]
    return inside, f"it pointed at ({x:.0f}, {y:.0f}), {'inside' if inside else 'outside'} the circle at {DISC}"


def _request(engine: Engine, model: str, four_bit: bool, question: Turn) -> Request:
    return Request(model, (question,), four_bit=four_bit or not engine.pool.can_fit(resolve(model), False))


def _ask(engine: Engine, request: Request, report: Report) -> Exchange:
    exchange = Exchange(request.turns[-1], request=request)
    with closing(exchange.run(engine.answer(request))) as events:
        for event in events:
            if isinstance(event, Progress):
                report(event)
    if exchange.error:
        raise UserError(exchange.error)
    return exchange


def _sign(folder: Path) -> Path:
    image = Image.new("RGB", _CANVAS, "lightgrey")
    pen = ImageDraw.Draw(image)
    pen.rectangle((40, 150, 600, 330), "white", "black", 6)
    pen.text((320, 240), SIGN, "black", ImageFont.load_default(72), "mm")
    image.save(path := folder / "sign.png")
    return path
