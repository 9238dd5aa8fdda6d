"""A closer look: the model's attention chooses regions, and the question is asked again on each.

The idea is from Zhang et al., "MLLMs Know Where to Look" (ICLR 2025).
"""

import math
import re
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise, product
from statistics import fmean, median
from typing import TYPE_CHECKING, NamedTuple

from vlmdemo.core.notes import Note
from vlmdemo.engine.answer import Answer, Attention, Closer, Event, Finished, Progress, Started
from vlmdemo.families.heat import divide_by_neutral
from vlmdemo.families.layout import Box, Visual
from vlmdemo.families.request import Request
from vlmdemo.media import Media, Picture, Region, Size, cut_region
from vlmdemo.media.regions import round_box_outward

_FIGURE = re.compile(r"\d+(?:[.,/-]\d+)+|\d{3,}")  # an amount, a date or a number too long to agree by chance
_DIGIT_WEIGHT = 4  # digits are what a model misreads: the words around them come easily whatever it saw


def pick_best_answer(answers: Sequence[Answer]) -> int:
    """The number of the one with most support: its own confidence, and that of the others that share a figure."""
    figures = [{re.sub(r"\D", "", each) for each in _FIGURE.findall(answer.text)} for answer in answers]
    # One that lists many figures has copied the region out, and not chosen among them.
    own = [_confidence(answer) / max(len(found), 1) for answer, found in zip(answers, figures, strict=True)]

    def support(at: int) -> tuple[float, float]:
        return math.fsum(each for other, each in enumerate(own) if other == at or figures[other] & figures[at]), own[at]

    return max(range(len(answers)), key=support)


def _confidence(answer: Answer) -> float:
    """The weighted geometric mean of its tokens' probabilities."""
    if not answer.text:
        return 0.0
    weights = [_DIGIT_WEIGHT if any(map(str.isdigit, token.text)) else 1 for token in answer.tokens]
    return math.exp(fmean([math.log(max(token.probability, 1e-9)) for token in answer.tokens], weights))


# Width and height, in shares of the picture's long side. Print runs in lines, and a label often stands far to the left.
_WIDE, _SQUARE = (1 / 2, 1 / 4), (1 / 3, 1 / 3)


class _Cell(NamedTuple):
    value: float
    x: float
    y: float

    def is_in(self, box: Box) -> bool:
        return box[0] <= self.x <= box[2] and box[1] <= self.y <= box[3]


def most_attended(pictures: Sequence[int], attention: Attention) -> int:
    """Return the one of these inputs' numbers whose attention has the highest peak."""
    return max(pictures, key=lambda at: max(divide_by_neutral(attention.weights[at], attention.neutral[at])))


def find_peak_regions(visual: Visual, weights: Sequence[float], neutral: Sequence[float], count: int) -> list[Media]:
    """Up to three: the highest peak in two shapes, which are seldom misread alike, then the next peak."""
    media, values = visual.media, divide_by_neutral(weights, neutral)
    usual = median(values)
    spans = (span for grid in visual.layout.grids for span in product(pairwise(grid.ys), pairwise(grid.xs)))
    cells = [
        _Cell(max(value - usual, 0), min(fmean(across), media.size[0]), min(fmean(down), media.size[1]))
        for value, (down, across) in zip(values, spans, strict=True)
    ]
    boxes = [_at_peak(cells, shape, media.size) for shape in (_WIDE, _SQUARE)]
    if others := [cell for cell in cells if not cell.is_in(boxes[0])]:
        boxes.append(_at_peak(others, _WIDE, media.size))
    found = (
        round_box_outward(round(at, 6) for at in (*media.map_to_whole(*box[:2]), *media.map_to_whole(*box[2:])))
        for box in boxes
    )
    return [cut_region(media, Region(box)) for box in list(dict.fromkeys(found))[:count]]


def _at_peak(cells: Sequence[_Cell], shape: tuple[float, float], size: Size) -> Box:
    """A token is coarse, and its neighbours tell on which side of it the thing lies."""
    peak = max(cells)
    rough = _around(peak.x, peak.y, shape, size)
    near = [cell for cell in cells if cell is peak or cell.is_in(rough)]
    pull = [cell.value**2 or 1e-12 for cell in near]
    return _around(fmean([cell.x for cell in near], pull), fmean([cell.y for cell in near], pull), shape, size)


def _around(x: float, y: float, shape: tuple[float, float], size: Size) -> Box:
    """Moved back inside where it would reach over an edge."""
    width, height = (min(share * max(size), side) for share, side in zip(shape, size, strict=True))
    left, top = min(max(x - width / 2, 0), size[0] - width), min(max(y - height / 2, 0), size[1] - height)
    return left, top, left + width, top + height


if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

_LEAST_TOKENS = 128  # for a region, unless the first look had fewer, which then also gets one look less
_MOST_KEPT_BY_TRIM = 0.5  # of the area, for trimming to be worth one of the looks
_NO_PICTURE = Note("settings", "No closer look was taken: it needs a picture.")


class CloserStart(NamedTuple):
    """What a closer look need not find out for itself."""

    first: Answer
    chosen: tuple[int, Media] | None = None  # an input's number, and the region of it that the user chose


def look_closer(engine: "Engine", request: Request, start: CloserStart | None = None) -> Generator[Event, None, None]:
    """Only progress comes until the answer to keep is known."""
    from vlmdemo.media.trim import trim_margins  # only now, as `inspect` imports this module and needs no NumPy

    request = replace(request, options=replace(request.options, closer=False))
    pictures = _latest_pictures(request)
    if not pictures:
        with closing(engine.answer(request)) as events:
            for event in events:
                yield replace(event, notes=(*event.notes, _NO_PICTURE)) if isinstance(event, Started) else event
        return
    answers = [start.first] if start else (yield from _answers(engine, [request], "First look"))
    first, searching = answers[0].started, 0.0
    assert first
    request = replace(request, options=replace(first.options, budget=first.budget or "released", seed=first.seed))
    if start and start.chosen:
        at, regions = start.chosen[0], [start.chosen[1]]
    else:
        attention, searching = yield from _attention(engine, request, first)
        at = most_attended(pictures, attention)
        visual = first.visuals[at]
        weights = attention.weights[at], attention.neutral[at]
        # Wide margins leave too few tokens on the content to tell its parts apart.
        if (content := trim_margins(visual.media)).area <= _MOST_KEPT_BY_TRIM * visual.media.area:
            answers += yield from _answers(
                engine, [on_content := restrict_to_region(request, content)], "Without the margins"
            )
            assert answers[-1].started
            attention, seconds = yield from _attention(engine, on_content, answers[-1].started)
            (visual,), searching = answers[-1].started.visuals, searching + seconds
            weights = attention.weights[0], attention.neutral[0]
        looks = 3 if first.visuals[at].tokens <= _LEAST_TOKENS else 4
        regions = find_peak_regions(visual, *weights, count=looks - len(answers))
    tokens = first.visuals[at].tokens
    smaller = replace(request, options=replace(request.options, budget=max(tokens // 3, min(tokens, _LEAST_TOKENS))))
    answers += yield from _answers(
        engine, [restrict_to_region(smaller, region) for region in regions], "Looking closer"
    )
    chosen = bool(start and start.chosen)
    yield from _events(Closer(tuple(answers), 1 if chosen else pick_best_answer(answers), at, chosen), searching)


def _latest_pictures(request: Request) -> list[int]:
    """Return the input numbers of the pictures in the latest message that has any."""
    latest, first_number = list[int](), 0
    for turn in request.turns:
        pictures = [number for number, item in enumerate(turn.media, first_number) if isinstance(item, Picture)]
        latest = pictures or latest
        first_number += len(turn.media)
    return latest


def restrict_to_region(request: Request, region: Media) -> Request:
    """With the region as its only input: a small model is misled by the whole picture beside it."""
    *earlier, last = (turn.with_media(()) for turn in request.turns)
    turns = *(turn for turn in earlier if turn.text or turn.task), last.with_media((region,))
    return replace(request, turns=turns, options=replace(request.options, trim=False))


def _answers(engine: "Engine", requests: Sequence[Request], stage: str) -> Generator[Progress, None, list[Answer]]:
    answers = [Answer() for _ in requests]
    with engine.answer_together(requests) as streams:
        for number, (answer, stream) in enumerate(zip(answers, streams, strict=True), 1):
            name = f"{stage}, {number} of {len(requests)}" if len(requests) > 1 else stage
            with closing(stream):
                for event in stream:
                    answer.add(event)
                    step = answer.progress or Progress("Answering")
                    yield replace(step, message=f"{name}: {step.message[0].lower()}{step.message[1:]}")
    return answers


def _attention(
    engine: "Engine", request: Request, started: Started
) -> Generator[Progress, None, tuple[Attention, float]]:
    """With the seconds that it took."""
    began = time.perf_counter()
    with closing(engine.compute_attention(request, (), relative=True)) as events:
        for event in events:
            if isinstance(event, Attention):
                attention = event
            else:
                yield Progress("Finding where to look")
    attention.check_fits(started.visuals)
    return attention, time.perf_counter() - began


def _events(closer: Closer, searching: float) -> Iterator[Event]:
    """The kept answer's, with all the other work counted as the wait for its first token."""
    kept = closer.answers[closer.kept]
    wait = searching + sum(each.tokens[-1].seconds for each in closer.answers if each is not kept and each.tokens)
    assert kept.started and kept.finish
    yield from (closer, kept.started)
    yield from (replace(token, seconds=token.seconds + wait) for token in kept.tokens)
    yield Finished(kept.finish)
