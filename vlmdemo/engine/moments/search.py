"""Runs a search. Each check is an ordinary request, so it takes its turn with other visitors and uses their caches."""

import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, pairwise

from vlmdemo.core.errors import ModelUnable
from vlmdemo.core.notes import Note
from vlmdemo.core.units import format_clock, plural
from vlmdemo.engine.answer import Answer, Event, Finished, Progress, Scan, Started, Token
from vlmdemo.engine.background import merge_with_limit, run_with_progress
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.engine.defaults import PLAIN_ANSWER_TOKENS
from vlmdemo.engine.moments.frames import Frame, FrameReader
from vlmdemo.engine.moments.plan import (
    EDGE_GAP_S,
    SERVER_CONCURRENCY,
    Hardware,
    SearchPlan,
    find_clip,
    plan_search,
    record_check_time,
)
from vlmdemo.engine.moments.question import YES_AND_NO, read_probability, read_words, write_question
from vlmdemo.engine.reasoning import REASONING_TAGS
from vlmdemo.families.layout import Visual
from vlmdemo.families.plan import plan_without_tokens
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Picture

AnswerRequest = Callable[[Request], Generator[Event, None, None]]

_FRAMES_PER_READ = 16
_MIN_EDGE_CHECKS = 32  # The edges get as many checks as the scan, and at least these.
_MAX_UNREADABLE_AT_START = 4  # A model that begins with this many replies that are neither yes nor no is given up on.
_MAX_QUOTED_CHARS = 80
_MAX_LISTED_TIMES = 5


@dataclass(frozen=True)
class Search:
    """A request for the task `when`, checked and planned. It can be pickled."""

    request: Request
    checkpoint: Checkpoint
    input: int  # The clip's index among the conversation's inputs.
    plan: SearchPlan
    reader: FrameReader
    frames: Mapping[int, Frame] = field(default_factory=dict)  # Any that were read ahead, by their indices.

    @property
    def frame_bytes(self) -> int:
        """The size of the frames that were read ahead."""
        return sum(3 * frame.picture.area for frame in self.frames.values())

    def make_check_request(self, picture: Picture, in_words: bool) -> Request:
        """Return the request that asks about one frame, for a reply in words or for the probability of yes."""
        request = self.request
        options = replace(request.options, budget=self.plan.budget, frames=None, closer=False, trim=False, pruning=0.0)
        if not in_words:
            options = replace(options, max_new_tokens=1)
        return replace(
            request,
            turns=(Turn.from_user(write_question(request.turns[-1].text), [picture]),),
            options=options,
            answer_prefix=(),
            first_words=() if in_words else YES_AND_NO,
            # A local batch cell would drop the frames of other clips from the cache. A server's is asked again if it
            # breaks off, which suits any check.
            is_batch_cell=self.checkpoint.server is not None,
        )


def prepare_search(request: Request, checkpoint: Checkpoint, device: Hardware) -> Search:
    """Find the request's clip, and plan its search."""
    input_index, clip = find_clip(request.turns)
    plan = plan_search(clip, checkpoint, request.options, device)
    keeps_features = checkpoint.runner == "decoder" and not device.zero_gpu
    owner = (request.visitor, checkpoint.id, request.four_bit) if keeps_features else None
    reader = FrameReader(clip, plan.layout.sent_size, owner)
    if reader.has_read(plan.indices):
        plan = plan_search(clip, checkpoint, request.options, device, is_repeat=True)
    return Search(request, checkpoint, input_index, plan, reader)


def run_search(search: Search, answer: AnswerRequest, deadline: float = math.inf) -> Generator[Event, None, None]:
    """Yield `Started`, a `Scan` after each check, the result in words, and `Finished`.

    `answer` answers the request for one frame. At `deadline`, on the monotonic clock, it ends with what it has found.
    """
    return _Run(search, answer, deadline).run()


class _OutOfTime(Exception):
    """The deadline has passed."""


class _Run:
    """The state of one search. Frames go by their timeline indices."""

    def __init__(self, search: Search, answer: AnswerRequest, deadline: float) -> None:
        self._search = search
        self._plan = search.plan
        self._clip = search.reader.clip
        self._answer = answer
        self._deadline = deadline
        self._in_words = search.plan.answers_in_words

        self._probabilities: dict[int, float] = {}
        self._unreadable: dict[int, str] = {}  # The replies that were neither yes nor no.
        self._checked: dict[int, Frame] = {}  # The frames that the model was asked about, without their pixels.
        self._first_started: Started | None = None
        self._replies: list[Answer] = []
        self._progress = Progress(search.plan.describe())

    def run(self) -> Generator[Event, None, None]:
        yield self._progress
        is_on_time = True
        try:
            yield from self._scan()
            yield from self._narrow_edges()
        except _OutOfTime:
            is_on_time = False
        if not self._probabilities and not is_on_time:
            raise ModelUnable("The GPU's time ran out before a frame was checked. Choose a smaller model or budget.")
        if len(self._unreadable) > len(self._probabilities):
            raise self._make_unreadable_error()

        scan = self._make_scan(is_complete=is_on_time)
        yield self._make_started(self._write_notes())
        yield scan
        seconds = sum(_measure_reply_s(reply) for reply in self._replies) / self._concurrency
        yield Token(id=None, text=self._write_result(scan), seconds=seconds)
        yield Finished("stop" if is_on_time else "time")

    # Choosing the frames

    def _scan(self) -> Generator[Event, None, None]:
        indices = self._plan.indices
        for start in range(0, len(indices), _FRAMES_PER_READ):
            yield from self._check_frames(indices[start : start + _FRAMES_PER_READ])

    def _narrow_edges(self) -> Generator[Event, None, None]:
        """Halve every edge in turn, so that all are about equally narrow if the checks or the time run out."""
        checks_left = max(self._plan.frame_count, _MIN_EDGE_CHECKS)
        while checks_left > 0:
            middles = [index for index in self._list_edge_middles() if index not in self._unreadable]
            middles = middles[: min(checks_left, _FRAMES_PER_READ)]
            if not middles:
                return
            checks_left -= len(middles)
            yield from self._check_frames(sorted(middles))

    def _list_edge_middles(self) -> list[int]:
        """Return the frame in the middle of each edge that is still too wide, for the widest edge first."""
        max_gap = max(EDGE_GAP_S * self._clip.timeline.fps, 1)
        edges = [
            (earlier, later)
            for earlier, later in pairwise(sorted(self._probabilities))
            if self._is_hit(earlier) != self._is_hit(later) and later - earlier > max_gap
        ]
        edges.sort(key=lambda edge: edge[0] - edge[1])
        return [(earlier + later) // 2 for earlier, later in edges]

    def _is_hit(self, index: int) -> bool:
        return self._probabilities[index] >= Scan.THRESHOLD

    # Checking them

    def _check_frames(self, indices: Sequence[int]) -> Generator[Event, None, None]:
        """Check these ascending frames, and record the results in that order, so that no moment spans unseen frames."""
        frames = yield from self._read_frames(indices)
        source_by_index = {index: self._choose_source(index, frames[index]) for index in indices}
        streams = [self._ask(index, frames[index]) for index in indices if source_by_index[index] == index]
        unrecorded = list(indices)
        replies: dict[int, Answer] = {}

        def record_known() -> Generator[Event, None, None]:
            while unrecorded:
                index = unrecorded[0]
                source = source_by_index[index]
                if source == index and index not in replies:
                    return
                unrecorded.pop(0)
                self._record(index, source, replies.get(index))
                self._search.reader.remember(index, frames[index])
                yield self._make_scan(is_complete=False)

        yield from record_known()
        if streams and time.monotonic() > self._deadline:
            raise _OutOfTime
        with closing(merge_with_limit(streams, self._concurrency)) as events:
            for index, event in events:
                if isinstance(event, Answer):
                    replies[index] = event
                    self._replies.append(event)
                    if event.started and event.started.cost is not None:
                        yield self._make_started()  # A search that is stopped has still cost this much.
                    yield from record_known()
                elif self._first_started:
                    yield self._update_progress()
                elif isinstance(event, Started):
                    self._first_started = event
                    yield self._make_started()
                    yield self._make_scan(is_complete=False)
                elif isinstance(event, Progress):
                    yield event  # The model may be downloading or loading.
                if unrecorded and self._is_out_of_time(event):
                    raise _OutOfTime

    def _is_out_of_time(self, event: Event | Answer) -> bool:
        """Return whether the deadline has passed or, after a whole reply, would pass during one more like it."""
        needed_s = _measure_reply_s(event) if isinstance(event, Answer) else 0
        return time.monotonic() + needed_s > self._deadline

    @property
    def _concurrency(self) -> int:
        return SERVER_CONCURRENCY if self._search.checkpoint.server else 1

    def _read_frames(self, indices: Sequence[int]) -> Generator[Progress, None, Mapping[int, Frame]]:
        if all(index in self._search.frames for index in indices):
            return self._search.frames
        read = partial(self._search.reader.read, indices)
        return (yield from run_with_progress(lambda _report: read(), self._progress))

    def _choose_source(self, index: int, frame: Frame) -> int:
        """Return the frame whose check counts for this one: a checked neighbour if nothing has changed, or itself."""
        before = max((other for other in self._checked if other < index), default=None)
        after = min((other for other in self._checked if other > index), default=None)
        for neighbour in (before, after):
            if neighbour is None or neighbour in self._unreadable:
                continue
            if frame.looks_like(self._checked[neighbour]):
                return neighbour
        self._checked[index] = frame._replace(picture=self._search.reader.make_picture(index))
        return index

    def _ask(self, index: int, frame: Frame) -> Generator[tuple[int, Event | Answer], None, None]:
        """Yield the events of the model's reply about a frame, and then the whole reply, each with the index."""
        reply = Answer()
        with closing(self._answer(self._search.make_check_request(frame.picture, self._in_words))) as events:
            for event in events:
                reply.add(event)
                yield index, event
        if not self._in_words and _wants_to_reason(reply):
            self._in_words = True
            yield from self._ask(index, frame)
            return
        if reply.tokens:
            record_check_time(self._search.checkpoint, self._plan.layout, frame.is_repeat, _measure_reply_s(reply))
        yield index, reply

    def _record(self, index: int, source: int, reply: Answer | None) -> None:
        """Record a frame's probability of yes, from its own reply or else from its source's."""
        if reply is None:
            probability = self._probabilities.get(source)
        elif self._in_words:
            probability = read_words(reply.text)
        else:
            probability = read_probability(reply.tokens[0])

        if probability is not None:
            self._probabilities[index] = probability
            return
        self._unreadable[index] = reply.text if reply else self._unreadable[source]
        if not self._probabilities and len(self._unreadable) >= _MAX_UNREADABLE_AT_START:
            raise self._make_unreadable_error()

    # Reporting

    def _update_progress(self) -> Progress:
        done_count = len(self._probabilities) + len(self._unreadable)
        frame_count = self._plan.frame_count
        stage = f"Searching {self._clip.name}"
        if done_count < frame_count:
            self._progress = Progress(stage, done_count / frame_count, f"frame {done_count + 1} of {frame_count}")
        else:
            self._progress = Progress(stage, detail="finding where each moment begins and ends")
        return self._progress

    def _make_scan(self, is_complete: bool) -> Scan:
        plan = self._plan
        checks = [(self._to_seconds(index), round(value, 4)) for index, value in sorted(self._probabilities.items())]
        return Scan(
            input=self._search.input,
            frame_count=plan.frame_count,
            estimated_s=plan.estimated_s,
            shortest_event_s=plan.shortest_event_s,
            span=plan.span,
            checks=tuple(checks),
            moments=self._list_moments(),
            is_complete=is_complete,
        )

    def _list_moments(self) -> tuple[tuple[float, float], ...]:
        """Join neighbouring hits. A moment begins and ends halfway between a hit and the miss beside it."""
        indices = sorted(self._probabilities)
        previous_by_index = {later: earlier for earlier, later in pairwise(indices)}
        next_by_index = dict(pairwise(indices))
        moments = []
        for is_hit, run in groupby(indices, key=self._is_hit):
            if not is_hit:
                continue
            hits = list(run)
            first, last = hits[0], hits[-1]
            # A frame stays on screen until the next index, so between two adjacent frames the edge is the later one.
            start_s = self._to_seconds((previous_by_index.get(first, first - 1) + first + 1) / 2)
            end_s = self._to_seconds((last + next_by_index.get(last, last + 1) + 1) / 2)
            if first == self._plan.indices[0]:
                start_s = self._plan.span[0]
            if last == self._plan.indices[-1]:
                end_s = self._plan.span[1]
            moments.append((start_s, end_s))
        return tuple(moments)

    def _to_seconds(self, index: float) -> float:
        """Return a frame's time in the whole clip. The span's first frame may have come on screen before the span."""
        start_s, end_s = self._plan.span
        return min(max(round(index / self._clip.timeline.fps, 3), start_s), end_s)

    def _make_started(self, notes: Sequence[Note] = ()) -> Started:
        """Return the first check's event as the whole search's, with the counts and costs of the checks so far."""
        first = self._first_started
        assert first
        request = self._search.request
        layout = replace(
            self._plan.layout,
            frames=self._plan.indices,
            timeline=self._clip.timeline,
            stills=True,
            notes=(),
        )
        visuals = [plan_without_tokens(media) for media in request.media]
        visuals[self._search.input] = Visual(self._clip, layout, released_tokens=layout.visual_tokens)

        checks = [reply.started for reply in self._replies if reply.started] or [first]
        costs = [check.cost for check in checks if check.cost is not None]
        file_notes = [Note("file", f"{self._clip.name}: {text}") for text in self._clip.notes]
        check_notes = [note for check in checks for note in check.notes if note.kind == "settings"]
        options = replace(first.options, budget=request.options.budget, frames=request.options.frames)
        if not self._plan.answers_in_words:  # The user did not ask for the checks' limit of one token.
            options = replace(options, max_new_tokens=request.options.max_new_tokens or PLAIN_ANSWER_TOKENS)
        return replace(
            first,
            prompt_tokens=sum(check.prompt_tokens for check in checks),
            visual_tokens=sum(check.visual_tokens for check in checks),
            reused_tokens=sum(check.reused_tokens for check in checks),
            answer_tokens=sum(check.answer_tokens or 0 for check in checks) or None,
            cost=sum(costs) if costs else None,
            reasoning_open=False,
            notes=tuple(dict.fromkeys([*file_notes, *check_notes, *notes])),
            kept=(None,) * len(visuals),
            options=options,
            visuals=tuple(visuals),
        )

    def _write_notes(self) -> list[Note]:
        texts = []
        if self._unreadable:
            times = [format_clock(self._to_seconds(index)) for index in sorted(self._unreadable)]
            listed_times = ", ".join(times[:_MAX_LISTED_TIMES]) + (" and more" if times[_MAX_LISTED_TIMES:] else "")
            texts.append(f"The model said neither yes nor no at {listed_times}, so what shows there is unknown.")
        if self._list_edge_middles():
            texts.append(
                f"Some edges were not narrowed down, and may be off by up to {self._plan.shortest_event_s:g} s."
            )
        if self._plan.is_cut_to_fit:
            texts.append(f"Only {self._plan.frame_count} frames fit one call of the GPU. Search a span for finer ones.")
        return [Note("settings", text) for text in texts]

    def _write_result(self, scan: Scan) -> str:
        spans = ", ".join(f"{format_clock(start_s)} to {format_clock(end_s)}" for start_s, end_s in scan.moments)
        last_index = max([*self._probabilities, *self._unreadable])
        if last_index < self._plan.indices[-1]:
            return f"{spans or 'Not found'}. Nothing after {format_clock(self._to_seconds(last_index))} was searched."
        if not spans and self._unreadable:
            return f"Not found, but {plural(len(self._unreadable), 'frame')} got no clear answer."
        return spans or "Not found."

    def _make_unreadable_error(self) -> ModelUnable:
        reply = next(iter(self._unreadable.values()))
        quoted = reply[:_MAX_QUOTED_CHARS].rstrip(".!? \n")
        example = f"It replied {quoted!r}" if reply else "Its reply was empty or cut off"
        return ModelUnable(
            f"{short_name(self._search.checkpoint.id)} said neither yes nor no for "
            f"{plural(len(self._unreadable), 'frame')}. {example}. Reword the search, or choose another model."
        )


def _measure_reply_s(reply: Answer) -> float:
    return reply.tokens[-1].seconds if reply.tokens else 0.0


def _wants_to_reason(reply: Answer) -> bool:
    """Return whether a model that was made to begin with yes or no would rather have reasoned first."""
    if reply.started and reply.started.reasoning_open:
        return True
    opening = reply.tokens[0].refused.strip()
    return bool(opening) and any(tag.startswith(opening) for tag in REASONING_TAGS)
