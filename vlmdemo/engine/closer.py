"""A closer look: the model's attention chooses regions, and the question is asked again on each.

The idea is from Zhang et al., "MLLMs Know Where to Look" (ICLR 2025).
"""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from vlmdemo.core.notes import Note
from vlmdemo.engine.answer import Answer, Attention, Closer, Event, Finished, Progress, Started
from vlmdemo.engine.best_answer import best_of
from vlmdemo.engine.peaks import most_attended, peak_regions
from vlmdemo.families.request import Request
from vlmdemo.media import Media, Picture

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

_LEAST_TOKENS = 128  # for a region, unless the first look had fewer, which then also gets one look less
_MOST_KEPT_BY_TRIM = 0.5  # of the area, for trimming to be worth one of the looks
_NO_PICTURE = Note("settings", "No closer look was taken: it needs a picture.")


class Start(NamedTuple):
    """What a closer look need not find out for itself."""

    first: Answer
    chosen: tuple[int, Media] | None = None  # an input's number, and the region of it that the user chose


def look_closer(engine: "Engine", request: Request, start: Start | None = None) -> Generator[Event, None, None]:
    """Only progress comes until the answer to keep is known."""
    from vlmdemo.media.trim import trimmed  # only now, as `inspect` imports this module and needs no NumPy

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
        if (content := trimmed(visual.media)).area <= _MOST_KEPT_BY_TRIM * visual.media.area:
            answers += yield from _answers(engine, [on_content := on_region(request, content)], "Without the margins")
            assert answers[-1].started
            attention, seconds = yield from _attention(engine, on_content, answers[-1].started)
            (visual,), searching = answers[-1].started.visuals, searching + seconds
            weights = attention.weights[0], attention.neutral[0]
        looks = 3 if first.visuals[at].tokens <= _LEAST_TOKENS else 4
        regions = peak_regions(visual, *weights, count=looks - len(answers))
    tokens = first.visuals[at].tokens
    smaller = replace(request, options=replace(request.options, budget=max(tokens // 3, min(tokens, _LEAST_TOKENS))))
    answers += yield from _answers(engine, [on_region(smaller, region) for region in regions], "Looking closer")
    chosen = bool(start and start.chosen)
    yield from _events(Closer(tuple(answers), 1 if chosen else best_of(answers), at, chosen), searching)


def _latest_pictures(request: Request) -> list[int]:
    """Return the input numbers of the pictures in the latest message that has any."""
    latest, first_number = list[int](), 0
    for turn in request.turns:
        pictures = [number for number, item in enumerate(turn.media, first_number) if isinstance(item, Picture)]
        latest = pictures or latest
        first_number += len(turn.media)
    return latest


def on_region(request: Request, region: Media) -> Request:
    """With the region as its only input: a small model is misled by the whole picture beside it."""
    *earlier, last = (turn.with_media(()) for turn in request.turns)
    turns = *(turn for turn in earlier if turn.text or turn.task), last.with_media((region,))
    return replace(request, turns=turns, options=replace(request.options, trim=False))


def _answers(engine: "Engine", requests: Sequence[Request], stage: str) -> Generator[Progress, None, list[Answer]]:
    answers = [Answer() for _ in requests]
    with engine.answers(requests) as streams:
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
    with closing(engine.attention(request, (), relative=True)) as events:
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
