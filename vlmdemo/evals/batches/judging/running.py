"""Estimates a judge's calls, and makes those that have no stored judgement."""

import secrets
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.core.units import format_money, plural
from vlmdemo.engine.answer import Event, Progress
from vlmdemo.engine.background import merge_with_limit
from vlmdemo.engine.checkpoints.servers import is_unreachable
from vlmdemo.engine.downloads import look_up_model
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.zerogpu.backend import GpuRefused
from vlmdemo.evals.batches.judging.judge import Judge
from vlmdemo.evals.batches.judging.planning import Call, has_labels, plan_judging
from vlmdemo.evals.batches.judging.prompt import REPLY_SCHEMA, read_reply
from vlmdemo.evals.batches.running.served_model import fetch_served_model
from vlmdemo.evals.batches.storage.judgements import Docket, JudgementStore, read_docket, write_docket
from vlmdemo.evals.batches.storage.results import Line, ResultsFolder
from vlmdemo.families.other.hosted import TOKENS_PER_PRICE
from vlmdemo.families.request import Request
from vlmdemo.media import Media

_BYTES_PER_TOKEN = 4
_REPLY_TOKENS = 80
_ASSUMED_VISUAL_TOKENS = 1000  # For a question's pictures, if nothing tells what they take.
_MAX_FAILURES_AT_START = 12  # A judge whose first calls all fail is not paid for the rest.

_Steps = Generator[Progress, None, None]


class JudgingEstimate(NamedTuple):
    """What a judge has yet to be asked."""

    judge: Column
    calls: int
    stored_calls: int
    cost: float | None  # In dollars. It is known if the judge is on a server with prices.

    @property
    def text(self) -> str:
        stored = f", with {self.stored_calls:,} more already stored" if self.stored_calls else ""
        if not self.calls:
            return f"The judge, {self.judge.title}, needs no calls{stored.replace(' more', '')}."
        if self.cost is not None:
            cost = f"They will cost about {format_money(self.cost)}."
        elif self.judge.server:
            cost = "Their cost is unknown, since its entry has no price_in and price_out."
        else:
            cost = "They run here, and cost only time."
        return f"The judge, {self.judge.title}, needs {plural(self.calls, 'call')}{stored}. {cost}"


@dataclass(frozen=True)
class JudgingNotice(Progress):
    """Progress that is to stay in view, since it tells what the calls that follow will cost."""


def estimate_judging(folder: ResultsFolder, judge_spec: str, criteria: str, lines: Sequence[Line]) -> JudgingEstimate:
    """Return what it would take to judge a batch's whole result lines, or raise a UserError. No model is loaded."""
    with _blame_judge(judge_spec):
        judge = _identify_weights(Judge.from_spec(judge_spec), folder)
    calls = plan_judging(judge, criteria, lines).calls
    return _estimate(judge, calls, JudgementStore(folder), lambda call: call.line["visual_tokens"])


class JudgeRunner:
    """The judge of one run. Call `prepare` before the cells are asked, and `run` after. The folder must be locked."""

    _judge: Judge

    def __init__(self, spec: str, criteria: str, engine: Engine, folder: ResultsFolder) -> None:
        self._spec = spec
        self._criteria = criteria
        self._engine = engine
        self._folder = folder
        self._store = JudgementStore(folder)
        self._storing = threading.Lock()
        self._cache_namespace = secrets.token_hex(8)
        self._media_by_key: Mapping[str, Sequence[Media]] = {}
        self._call_count = 0
        self._had_judged = False  # Whether an earlier run stored any of the calls.
        self._judged_count = 0
        self._errors: list[str] = []

    def prepare(self) -> _Steps:
        """Find and load the judge, so that a bad one raises a UserError before any cell is paid for."""
        yield Progress("Checking the judge")
        with _blame_judge(self._spec):
            yield from look_up_model(Column.parse(self._spec).model)
            judge = Judge.from_spec(self._spec)
            docket = read_docket(self._folder)
            has_judged = docket is not None and docket.judge == judge.column.spec  # It may have nothing left to do.
            server = judge.column.server
            if server and not has_judged and is_unreachable(server):
                raise UserError("Its server cannot be reached. Check that it is running, and its address.")
            if not server and not (has_judged and judge.weights):
                yield from self._engine.load(judge.make_request("", (), self._cache_namespace))
                judge = Judge.from_spec(self._spec)  # Only now that it is downloaded does it have a revision.
            self._judge = _identify_weights(judge, self._folder)

    def run(
        self, lines: Sequence[Line], media_by_key: Mapping[str, Sequence[Media]], columns: Sequence[Column]
    ) -> _Steps:
        """Yield the estimate, and then progress. `media_by_key` has each cell's pictures, by its line's key.

        Each judgement is on disk as soon as it is made, so closing the generator loses only the calls under way.
        """
        judge = self._judge
        self._media_by_key = media_by_key
        plan = plan_judging(judge, self._criteria, lines)
        docket = Docket(
            judge=judge.column.spec,
            weights=judge.weights,
            criteria=self._criteria,
            has_labels=has_labels(lines),
            columns=tuple(column.spec for column in columns),
            own_columns=tuple(column.spec for column in columns if judge.is_model_of(column)),
            pairs=tuple(plan.pairs),
        )
        write_docket(self._folder, docket)
        yield JudgingNotice(_estimate(judge, plan.calls, self._store, self._count_visual_tokens).text)

        calls = [call for call in plan.calls if call.key not in self._store.by_key]
        self._call_count = len(calls)
        self._had_judged = len(calls) < len(plan.calls)
        try:
            yield from self._ask_all(calls)
        finally:
            if self._errors:
                write_docket(self._folder, replace(docket, error=self._errors[-1]))

    def _ask_all(self, calls: Sequence[Call]) -> _Steps:
        server = self._judge.column.server
        if server:
            yield from merge_with_limit([self._ask_in_turn([call]) for call in calls], server.concurrency)
        elif self._engine.device.zero_gpu:
            yield from self._ask_packed(calls)
        else:
            # The calls about one question go in turn, so that all but the first find its pictures in the cache.
            queues = [list(same) for _, same in groupby(calls, key=lambda call: call.pair.question)]
            streams = [self._ask_in_turn(queue) for queue in queues]
            yield from merge_with_limit(streams, self._engine.max_concurrent_requests)

    def _ask_in_turn(self, calls: Sequence[Call]) -> _Steps:
        for call in calls:
            yield self._describe_progress()  # Until this has yielded, the next stream does not start.
            if not self._has_given_up():
                request = self._make_request(call)
                yield from self._read_judgement(call, request, self._engine.answer(request))

    def _ask_packed(self, calls: Sequence[Call]) -> _Steps:
        if not calls:
            return
        requests = [self._make_request(call) for call in calls]
        with self._engine.answer_packed(requests) as streams:
            for call, request, stream in zip(calls, requests, streams, strict=True):
                if self._has_given_up():
                    return
                yield from self._read_judgement(call, request, stream)

    def _read_judgement(self, call: Call, request: Request, engine_events: Generator[Event, None, None]) -> _Steps:
        """Store the judge's reply to a call, or note why there is none."""
        exchange = Exchange(request.turns[0], request=request)
        with closing(exchange.run(engine_events)) as events:
            for _ in events:
                yield self._describe_progress()
        if exchange.error_type is GpuRefused:
            raise UserError(f"The judge has stopped. What it did is kept, and resuming goes on. {exchange.error}")
        answer = exchange.answer
        if exchange.error or not answer.started:
            self._errors.append(exchange.error)
            return
        try:
            judgement = read_reply(answer.text, answer.started.cost)
        except UserError as error:
            self._errors.append(str(error))
            with self._storing:
                self._store.add_unreadable(call.key, answer.started.cost, self._judge.column.spec, call.pair)
            return
        with self._storing:
            self._store.add(call.key, judgement, self._judge.column.spec, call.pair)
            self._judged_count += 1

    def _has_given_up(self) -> bool:
        """Tell whether the judge has only ever failed. Calls that fail at every rerun must not hold up the others."""
        has_ever_judged = self._judged_count > 0 or self._had_judged
        return not has_ever_judged and len(self._errors) >= _MAX_FAILURES_AT_START

    def _make_request(self, call: Call) -> Request:
        request = self._judge.make_request(call.prompt, self._media_by_key[call.line["key"]], self._cache_namespace)
        return replace(request, is_batch_cell=True)

    def _count_visual_tokens(self, call: Call) -> int:
        options = self._judge.column.merge_options(Options(budget="released"))  # A schema makes Auto come to this.
        try:
            visuals = self._judge.checkpoint.plan(self._media_by_key[call.line["key"]], options, device_kind="cuda")
        except UserError:  # The judge cannot take this input, so the call will fail.
            return 0
        return sum(visual.tokens for visual in visuals)

    def _describe_progress(self) -> Progress:
        done_count = self._judged_count + len(self._errors)
        return Progress("Judging", done_count / self._call_count, f"{done_count:,} of {self._call_count:,} calls")


def _identify_weights(judge: Judge, folder: ResultsFolder) -> Judge:
    """Return the judge with what its server serves. If that is down, it is taken to serve what it did last time."""
    if judge.column.server is None:
        return judge
    served = fetch_served_model(judge.column.server)
    if served:
        return replace(judge, weights=served.identity)
    docket = read_docket(folder)
    return replace(judge, weights=docket.weights if docket and docket.judge == judge.column.spec else None)


def _estimate(
    judge: Judge, calls: Sequence[Call], store: JudgementStore, count_visual_tokens: Callable[[Call], int]
) -> JudgingEstimate:
    new_calls = [call for call in calls if call.key not in store.by_key]
    server = judge.column.server
    cost = None
    if server and server.price_in is not None and server.price_out is not None:
        text_bytes = sum(len((call.prompt + REPLY_SCHEMA).encode(errors="replace")) for call in new_calls)
        visual_tokens = sum(count_visual_tokens(call) or _ASSUMED_VISUAL_TOKENS for call in new_calls)
        prompt_cost = (text_bytes / _BYTES_PER_TOKEN + visual_tokens) * server.price_in
        reply_cost = len(new_calls) * _REPLY_TOKENS * server.price_out
        cost = (prompt_cost + reply_cost) / TOKENS_PER_PRICE
    return JudgingEstimate(judge.column, len(new_calls), len(calls) - len(new_calls), cost)


@contextmanager
def _blame_judge(spec: str) -> Generator[None, None, None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"The judge {spec!r} cannot be used. {error}") from error
