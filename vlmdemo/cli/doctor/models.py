"""Checks that run models on the real device: a tiny random one of each family, and any real ones that were named."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from transformers.utils import logging as transformers_logging

from vlmdemo.chat.exchange import Exchange
from vlmdemo.cli.doctor.check import CheckResult, Finding, run_check
from vlmdemo.cli.doctor.tiny import write_tiny
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.decode.checks import TOLERANCES
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, Release, find_release
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import open_media
from vlmdemo.views.summary import format_precision, list_answer_facts

ReportProgress = Callable[[Progress], None]

_PICTURE_SIZE = 640, 480
_SIGN_TEXT = "FRESH BREAD"
_CIRCLE_BOX = 400, 80, 540, 220  # It is off the middle and off the diagonal, so that no guess hits it.
_FOUR_BIT_TOLERANCE = 0.03  # 4-bit kernels round their inputs to bfloat16, even in a float32 model.


def check_tiny_models(engine: Engine, folder: Path) -> Iterator[CheckResult]:
    """Check the decode steps of each family, in full precision and in 4-bit. `folder` takes temporary files."""
    transformers_logging.disable_progress_bar()
    for model_id in ONE_OF_EACH_FAMILY:
        release = find_release(model_id)
        assert release
        for four_bit in (False, True):
            name = f"{release.family.name}, tiny, {'4-bit' if four_bit else 'full precision'}"
            yield run_check(name, partial(_check_decode_steps, engine, release, four_bit, folder))
    engine.pool.keep_most_recent(0)  # Unload the tiny models.


def check_real_model(
    engine: Engine, model: str, four_bit: bool, folder: Path, report: ReportProgress
) -> Iterator[CheckResult]:
    """Check that the model reads a drawn sign and, if it can point, that it finds a drawn circle."""
    name = short_name(model)
    reading = run_check(f"{name} reads a sign", partial(_check_reading, engine, model, four_bit, folder, report))
    yield reading
    # A model that misread the sign may still point. `_build_request` may have loaded it in either precision.
    has_loaded = reading.ok or engine.is_loaded(model, four_bit=False) or engine.is_loaded(model, four_bit=True)
    if has_loaded and _can_point(model):
        yield run_check(f"{name} points at a shape", partial(_check_pointing, engine, model, four_bit, folder, report))


def _can_point(model: str) -> bool:
    return resolve(model).why_not("point") is None


def _check_decode_steps(engine: Engine, release: Release, four_bit: bool, folder: Path) -> Finding:
    """Have a tiny model answer, and then compare each of its fast decode steps with the plain one.

    The plain step calls transformers' own layers. The lean step is our own forward pass, and the graph step replays
    that as a CUDA graph. A step's deviation is the distance of its logits from the plain step's, over their norm.
    """
    checkpoint_folder = folder / release.family.model_types[0]
    if not checkpoint_folder.exists():
        write_tiny(release, checkpoint_folder)
    question = Turn.from_user("What is this?", tuple(open_media(_draw_sign(folder))))
    request = Request(str(checkpoint_folder), (question,), Options(budget=64, max_new_tokens=8), four_bit)
    _ask(engine, request, lambda progress: None)

    model = engine.pool.models[-1]
    assert model.decoder
    deviations = model.decoder.measure_errors()
    tolerance = TOLERANCES[model.network.model.dtype]
    if four_bit:
        tolerance = max(tolerance, _FOUR_BIT_TOLERANCE)
    expected_steps = {"lean", "graph"} if engine.device.uses_cuda_graphs else {"lean"}
    missing_steps = sorted(expected_steps - deviations.keys())

    facts = [f"the {step} step is {deviation:.2%} off the plain one" for step, deviation in deviations.items()]
    facts += [f"the {step} step cannot be used" for step in missing_steps]
    ok = not missing_steps and all(deviation < tolerance for deviation in deviations.values())
    return Finding(ok, f"{format_precision(model.precision)}: {'; '.join(facts)} (the limit is {tolerance:.1%})")


def _check_reading(engine: Engine, model: str, four_bit: bool, folder: Path, report: ReportProgress) -> Finding:
    question = Turn.from_user("What does the sign say?", tuple(open_media(_draw_sign(folder))))
    answer = _ask(engine, _build_request(engine, model, four_bit, question), report).answer
    answer_words = set(re.findall(r"\w+", answer.text.upper()))
    ok = set(_SIGN_TEXT.split()) <= answer_words
    facts = ", ".join(list_answer_facts(answer)[1:])  # The first is the model's name, which the check's name has.
    return Finding(ok, f"it says {_SIGN_TEXT}, and the answer was {answer.text[:100]!r} ({facts})")


def _check_pointing(engine: Engine, model: str, four_bit: bool, folder: Path, report: ReportProgress) -> Finding:
    question = Turn.from_user("red circle", tuple(open_media(_draw_shapes(folder))), "point")
    exchange = _ask(engine, _build_request(engine, model, four_bit, question), report)
    marks = exchange.grounding_result.marks
    if not marks:
        return Finding(False, f"the answer has no mark: {exchange.answer.text[:100]!r}")
    left, top, right, bottom = marks[0].bounds  # A model may answer with a bounding box, whose centre then counts.
    x = (left + right) / 2
    y = (top + bottom) / 2
    circle_left, circle_top, circle_right, circle_bottom = _CIRCLE_BOX
    is_inside = circle_left <= x <= circle_right and circle_top <= y <= circle_bottom
    where = "inside" if is_inside else "outside"
    return Finding(is_inside, f"it pointed at ({x:.0f}, {y:.0f}), {where} the circle at {_CIRCLE_BOX}")


def _build_request(engine: Engine, model: str, four_bit: bool, question: Turn) -> Request:
    """Return a request for the question, in 4-bit if that was asked for or if the model fits no other way."""
    four_bit = four_bit or not engine.pool.can_fit(resolve(model), four_bit=False)
    return Request(model, (question,), four_bit=four_bit)


def _ask(engine: Engine, request: Request, report: ReportProgress) -> Exchange:
    """Return the answered exchange, or raise its error."""
    exchange = Exchange(request.turns[-1], request=request)
    with closing(exchange.run(engine.answer(request))) as events:
        for event in events:
            if isinstance(event, Progress):
                report(event)
    if exchange.error:
        raise UserError(exchange.error)
    return exchange


def _draw_sign(folder: Path) -> Path:
    image = Image.new("RGB", _PICTURE_SIZE, "lightgrey")
    pen = ImageDraw.Draw(image)
    pen.rectangle((40, 150, 600, 330), fill="white", outline="black", width=6)
    pen.text((320, 240), _SIGN_TEXT, fill="black", font=ImageFont.load_default(72), anchor="mm")
    path = folder / "sign.png"
    image.save(path)
    return path


def _draw_shapes(folder: Path) -> Path:
    image = Image.new("RGB", _PICTURE_SIZE, "white")
    pen = ImageDraw.Draw(image)
    pen.ellipse(_CIRCLE_BOX, fill="red")
    pen.rectangle((80, 280, 220, 420), fill="blue")
    path = folder / "shapes.png"
    image.save(path)
    return path
