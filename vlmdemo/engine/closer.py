"""A closer look: the model's attention picks regions of a picture, and the question is asked again on each.

1. The first look answers on the inputs as they are.
2. The model's attention for the question is divided by its attention for a neutral prompt. The peaks of the result
   show where the question draws the model.
3. The question is asked on a few regions around those peaks.
4. The answer with the most support is kept.

The idea is from Zhang et al., "MLLMs Know Where to Look" (ICLR 2025).
"""

import math
import re
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from itertools import pairwise, product
from statistics import fmean, median
from typing import NamedTuple, Protocol

from vlmdemo.core.notes import Note
from vlmdemo.core.options import Budget
from vlmdemo.engine.answer import Answer, Attention, Closer, Event, Finished, Progress, Started
from vlmdemo.families.heat import divide_by_neutral
from vlmdemo.families.layout import Box, Visual
from vlmdemo.families.request import Request
from vlmdemo.media import Media, Picture, Region, Size, cut_region
from vlmdemo.media.items import PixelBox
from vlmdemo.media.regions import round_box_outward

MAX_LOOKS = 4  # The first look is one of them.
_MIN_REGION_TOKENS = 128  # A region gets fewer only if the first look had fewer.
_MAX_TRIMMED_SHARE = 0.5  # Trimming the margins is worth one of the looks if it leaves at most this much of the area.
_NO_PICTURE_NOTE = Note("settings", "No closer look was taken: it needs a picture.")

_NUMBER = re.compile(r"\d+(?:[.,/-]\d+)+|\d{3,}")  # An amount, a date, or a number too long to agree by chance.
_DIGIT_WEIGHT = 4  # Digits are what a model misreads. The words around them come easily, whatever it saw.
_MIN_PROBABILITY = 1e-9  # The logarithm needs more than zero.
_MIN_CELL_WEIGHT = 1e-12  # A weighted mean needs weights that are not all zero.


class Answerer(Protocol):
    """What a closer look needs from the engine. See `Engine` for the methods."""

    def answer(self, request: Request, /) -> Generator[Event, None, None]: ...

    def answer_together(
        self, requests: Sequence[Request], /
    ) -> AbstractContextManager[list[Generator[Event, None, None]]]: ...

    def compute_attention(
        self, request: Request, answer_prefix: Sequence[int], relative: bool
    ) -> Generator[Progress | Attention, None, None]: ...


class ChosenRegion(NamedTuple):
    """A region that the user drew."""

    input_index: int  # Its picture, among all the conversation's inputs.
    region: Media


class CloserStart(NamedTuple):
    """What is already known when the user asks for a closer look at an existing answer."""

    first_answer: Answer
    chosen_region: ChosenRegion | None = None
    earlier_looks: tuple[Answer, ...] = ()  # The answers on other regions of that picture, which stay to compare with.


class _Search(NamedTuple):
    """The outcome of deciding where to look."""

    input_index: int  # The picture, among all the conversation's inputs.
    regions: list[Media]
    trimmed_answer: Answer | None = None  # The answer on the picture without its margins, if it was trimmed.
    attention_s: float = 0.0  # The time spent on computing attention.


class _Shape(NamedTuple):
    """A region's size, in shares of the picture's long side."""

    width: float
    height: float


_WIDE = _Shape(width=1 / 2, height=1 / 4)  # This suits a line of text, whose label is often far to the left.
_SQUARE = _Shape(width=1 / 3, height=1 / 3)


class _Cell(NamedTuple):
    """One visual token: how much attention it has above the median, and its centre in the picture's pixels."""

    attention: float
    x: float
    y: float

    def is_in(self, box: Box) -> bool:
        left, top, right, bottom = box
        return left <= self.x <= right and top <= self.y <= bottom


def look_closer(engine: Answerer, request: Request, start: CloserStart | None = None) -> Generator[Event, None, None]:
    """Yield progress until the answer to keep is known, and then a `Closer` event and that answer's events."""
    request = replace(request, options=replace(request.options, closer=False))
    picture_indices = find_latest_pictures(request)
    if not picture_indices:
        yield from _answer_without_picture(engine, request)
        return

    if start:
        first_answer = start.first_answer
    else:
        (first_answer,) = yield from _collect_answers(engine, [request], "First look")
    first_started = first_answer.started
    assert first_started
    # The later looks use the options that the first one really ran with.
    budget: Budget = first_started.budget or "released"  # An option spells the model's own default as "released".
    options = replace(first_started.options, budget=budget, seed=first_started.seed)
    request = replace(request, options=options)

    chosen_region = start.chosen_region if start else None
    if chosen_region:
        search = _Search(chosen_region.input_index, [chosen_region.region])
    else:
        search = yield from _search_regions(engine, request, first_started, picture_indices)

    answers = [first_answer, *(start.earlier_looks if start else ())]
    if search.trimmed_answer:
        answers.append(search.trimmed_answer)
    region_budget = _choose_region_budget(first_started.visuals[search.input_index].tokens)
    request = replace(request, options=replace(options, budget=region_budget))
    region_requests = [restrict_to_region(request, region) for region in search.regions]
    answers += yield from _collect_answers(engine, region_requests, "Looking closer")

    # The answer on the user's region is the last, and is always kept.
    kept_index = len(answers) - 1 if chosen_region else pick_best_answer(answers)
    closer = Closer(tuple(answers), kept=kept_index, input=search.input_index, chosen=chosen_region is not None)
    yield from _replay_kept_answer(closer, search.attention_s)


def restrict_to_region(request: Request, region: Media) -> Request:
    """Return the request with the region as its only input. A small model is misled by the whole picture beside it."""
    *history, question = request.turns
    text_history = [turn.with_media(()) for turn in history if turn.text or turn.task]
    turns = (*text_history, question.with_media((region,)))
    return replace(request, turns=turns, options=replace(request.options, trim=False))


def find_latest_pictures(request: Request) -> list[int]:
    """Return the indices, among all the conversation's inputs, of the pictures in the latest turn that has any."""
    latest_indices: list[int] = []
    first_index = 0
    for turn in request.turns:
        indices = [index for index, item in enumerate(turn.media, first_index) if isinstance(item, Picture)]
        if indices:
            latest_indices = indices
        first_index += len(turn.media)
    return latest_indices


def _answer_without_picture(engine: Answerer, request: Request) -> Generator[Event, None, None]:
    """Yield a plain answer, with a note that no closer look was taken."""
    with closing(engine.answer(request)) as events:
        for event in events:
            if isinstance(event, Started):
                event = replace(event, notes=(*event.notes, _NO_PICTURE_NOTE))
            yield event


def _collect_answers(
    engine: Answerer, requests: Sequence[Request], stage: str
) -> Generator[Progress, None, list[Answer]]:
    """Return the complete answers to the requests. Meanwhile, yield progress under the name of this `stage`."""
    answers = [Answer() for _ in requests]
    with engine.answer_together(requests) as streams:
        for number, (answer, stream) in enumerate(zip(answers, streams, strict=True), start=1):
            label = f"{stage}, {number} of {len(requests)}" if len(requests) > 1 else stage
            with closing(stream):
                for event in stream:
                    answer.add(event)
                    progress = answer.progress or Progress("Answering")
                    activity = progress.message[0].lower() + progress.message[1:]
                    yield Progress(label, progress.fraction, detail=activity)
    return answers


def _search_regions(
    engine: Answerer, request: Request, first_started: Started, picture_indices: Sequence[int]
) -> Generator[Progress, None, _Search]:
    """Pick the picture on which the question's attention peaks highest, and the regions of it to ask about."""
    from vlmdemo.media.trim import trim_margins  # `vlmdemo inspect` imports this module, and needs no NumPy.

    attention, attention_s = yield from _measure_attention(engine, request, first_started)
    input_index = _pick_most_attended(picture_indices, attention)
    visual = first_started.visuals[input_index]
    region_count = MAX_LOOKS - 1
    if visual.tokens <= _MIN_REGION_TOKENS:  # Each region then costs as much as the first look, so take one fewer.
        region_count -= 1

    content = trim_margins(visual.media)
    if content.area > _MAX_TRIMMED_SHARE * visual.media.area:
        weights = attention.weights[input_index]
        regions = find_peak_regions(visual, weights, attention.neutral[input_index], region_count)
        return _Search(input_index, regions, attention_s=attention_s)

    # Wide margins leave too few tokens on the content to tell its parts apart, so search again without them.
    trimmed_request = restrict_to_region(request, content)
    (trimmed_answer,) = yield from _collect_answers(engine, [trimmed_request], "Without the margins")
    assert trimmed_answer.started
    attention, trimmed_attention_s = yield from _measure_attention(engine, trimmed_request, trimmed_answer.started)
    (trimmed_visual,) = trimmed_answer.started.visuals
    region_count -= 1  # The trimmed picture has used up one look.
    regions = find_peak_regions(trimmed_visual, attention.weights[0], attention.neutral[0], region_count)
    return _Search(input_index, regions, trimmed_answer, attention_s + trimmed_attention_s)


def _measure_attention(
    engine: Answerer, request: Request, started: Started
) -> Generator[Progress, None, tuple[Attention, float]]:
    """Return the attention at the prompt's last token, and the seconds it took to compute."""
    start_time = time.perf_counter()
    with closing(engine.compute_attention(request, answer_prefix=(), relative=True)) as events:
        for event in events:
            if isinstance(event, Attention):
                attention = event
            else:
                yield Progress("Finding where to look")
    attention.check_matches(started.visuals)
    return attention, time.perf_counter() - start_time


def _choose_region_budget(first_look_tokens: int) -> int:
    budget = max(first_look_tokens // 3, _MIN_REGION_TOKENS)
    return min(budget, first_look_tokens)  # A region never costs more than the first look.


def _replay_kept_answer(closer: Closer, attention_s: float) -> Iterator[Event]:
    """Yield the kept answer's events. All the other work is counted as the wait for its first token."""
    kept = closer.answers[closer.kept]
    assert kept.started and kept.finish
    # Before the user chose a region, the other regions had been looked at already.
    looks_taken = closer.answers[:1] if closer.chosen else closer.answers
    others = [answer for answer in looks_taken if answer is not kept and answer.tokens]
    wait_s = attention_s + sum(answer.tokens[-1].seconds for answer in others)
    yield closer
    yield kept.started
    for token in kept.tokens:
        yield replace(token, seconds=token.seconds + wait_s)
    yield Finished(kept.finish)


# Finding the regions


def _pick_most_attended(picture_indices: Sequence[int], attention: Attention) -> int:
    """Return the index of the picture whose attention, relative to the neutral prompt's, has the highest peak."""

    def measure_peak(index: int) -> float:
        return max(divide_by_neutral(attention.weights[index], attention.neutral[index]))

    return max(picture_indices, key=measure_peak)


def find_peak_regions(visual: Visual, weights: Sequence[float], neutral: Sequence[float], count: int) -> list[Media]:
    """Return up to `count` regions of a picture, from its attention for the question and for a neutral prompt.

    There are at most three. The first two show the highest peak in two shapes, which are seldom misread in the same
    way. The third shows the highest peak outside the first.
    """
    media = visual.media
    cells = _make_cells(visual, divide_by_neutral(weights, neutral))
    wide_box = _place_box_at_peak(cells, _WIDE, media.size)
    boxes = [wide_box, _place_box_at_peak(cells, _SQUARE, media.size)]
    cells_outside = [cell for cell in cells if not cell.is_in(wide_box)]
    if cells_outside:
        boxes.append(_place_box_at_peak(cells_outside, _WIDE, media.size))
    pixel_boxes = [_map_box_to_whole(box, media) for box in boxes]
    distinct_boxes = list(dict.fromkeys(pixel_boxes))
    return [cut_region(media, Region(box)) for box in distinct_boxes[:count]]


def _make_cells(visual: Visual, token_attention: Sequence[float]) -> list[_Cell]:
    """Return a cell for each visual token. A centre that lies in the padding is moved to the picture's edge."""
    width, height = visual.media.size
    centres = []
    for grid in visual.layout.grids:
        for y_range, x_range in product(pairwise(grid.ys), pairwise(grid.xs)):
            centres.append((min(fmean(x_range), width), min(fmean(y_range), height)))
    baseline = median(token_attention)
    return [
        _Cell(max(attention - baseline, 0), x, y) for attention, (x, y) in zip(token_attention, centres, strict=True)
    ]


def _place_box_at_peak(cells: Sequence[_Cell], shape: _Shape, picture_size: Size) -> Box:
    """Return a box of this shape around the cell with the most attention.

    A token is coarse, and its neighbours tell on which side of it the object lies. So the box is centred on the
    weighted mean of the cells near the peak.
    """
    peak = max(cells, key=lambda cell: (cell.attention, cell.x, cell.y))
    rough_box = _centre_box(peak.x, peak.y, shape, picture_size)
    nearby_cells = [cell for cell in cells if cell is peak or cell.is_in(rough_box)]
    weights = [cell.attention**2 or _MIN_CELL_WEIGHT for cell in nearby_cells]
    x = fmean([cell.x for cell in nearby_cells], weights)
    y = fmean([cell.y for cell in nearby_cells], weights)
    return _centre_box(x, y, shape, picture_size)


def _centre_box(x: float, y: float, shape: _Shape, picture_size: Size) -> Box:
    """Return a box of this shape around a point, moved back inside the picture if it would reach over an edge."""
    picture_width, picture_height = picture_size
    long_side = max(picture_size)
    width = min(shape.width * long_side, picture_width)
    height = min(shape.height * long_side, picture_height)
    left = min(max(x - width / 2, 0), picture_width - width)
    top = min(max(y - height / 2, 0), picture_height - height)
    return left, top, left + width, top + height


def _map_box_to_whole(box: Box, media: Media) -> PixelBox:
    """Convert a box on `media`, which may itself be a region, to integer pixels of the whole picture."""
    left, top, right, bottom = box
    coordinates = (*media.map_to_whole(left, top), *media.map_to_whole(right, bottom))
    # Without the first rounding, a floating-point error could grow the box by a pixel.
    return round_box_outward(round(coordinate, 6) for coordinate in coordinates)


# Choosing the answer


def pick_best_answer(answers: Sequence[Answer]) -> int:
    """Return the index of the answer with the most support.

    An answer's support is its own score plus the scores of the answers that share a number with it. Its own score
    breaks a tie. One that ZeroGPU's time cut off is picked only if all were, since an answer's opening words are
    its most confident.
    """
    numbers = [_extract_numbers(answer.text) for answer in answers]
    scores = []
    for answer, answer_numbers in zip(answers, numbers, strict=True):
        # An answer that lists many numbers has copied out its region, and has not chosen among them.
        scores.append(_compute_confidence(answer) / max(len(answer_numbers), 1))

    def rank(index: int) -> tuple[bool, float, float]:
        supporters = [other for other in range(len(answers)) if other == index or numbers[other] & numbers[index]]
        support = math.fsum(scores[supporter] for supporter in supporters)
        return answers[index].finish != "time", support, scores[index]

    return max(range(len(answers)), key=rank)


def _extract_numbers(text: str) -> set[str]:
    """Return the digits of each number in the text, so that 1.50 and 1,50 are the same."""
    return {re.sub(r"\D", "", number) for number in _NUMBER.findall(text)}


def _compute_confidence(answer: Answer) -> float:
    """Return the geometric mean of the answer's token probabilities, in which tokens with digits weigh more."""
    if not answer.text:
        return 0.0
    log_probabilities = []
    weights = []
    for token in answer.tokens:
        log_probabilities.append(math.log(max(token.probability, _MIN_PROBABILITY)))
        has_digit = any(character.isdigit() for character in token.text)
        weights.append(_DIGIT_WEIGHT if has_digit else 1)
    return math.exp(fmean(log_probabilities, weights))
