"""Asks the cells of a batch that have no answer yet.

The models on this machine take turns, and the model on each server runs beside them. Each model works on several
cells at once. On ZeroGPU the local models' cells go one by one instead, packed into few calls.
"""

import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, groupby
from typing import NamedTuple

from vlmdemo.chat.column import Column, group_by_model
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.record import make_answer_record
from vlmdemo.core.errors import ModelUnable, UserError
from vlmdemo.core.options import Budget, Options
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Event, Progress, Token
from vlmdemo.engine.background import merge_streams, merge_with_limit
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.zerogpu.backend import GpuRefused
from vlmdemo.evals.batches.questions import Question
from vlmdemo.evals.batches.running.cells import Cell, Outcome
from vlmdemo.evals.batches.running.progress import ProgressTracker
from vlmdemo.evals.batches.storage.results import Line, has_answer
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Media

_Events = Generator[Progress | Line, None, None]


class _Prefill(NamedTuple):
    """Identifies the work before an answer's first token. A model's cells that agree in all this can share it."""

    media: tuple[Media, ...]
    budget: object
    pruning: float
    trim: bool
    frames: int | None
    prompt: str
    column_texts_digest: str
    # After a closer look, the first token's time includes all the looks. Naming the column here keeps that time from
    # being taken for the uncached time of another column's prefill.
    closer_column: Column | None


class _PrefillTimes:
    """Keeps the timing of one model's columns fair.

    The first cell to need a prefill computes it, and later cells find it cached. Their columns would seem faster for
    no merit of their own, so the time that the cache saved them is added back.
    """

    def __init__(self) -> None:
        self._uncached_times_s: dict[_Prefill, float] = {}

    def measure_cache_saving(self, prefill: _Prefill, first_token_s: float) -> float:
        """Return how many seconds sooner this first token came than for the first cell with the same prefill."""
        uncached_s = self._uncached_times_s.setdefault(prefill, first_token_s)
        return uncached_s - first_token_s


class CellRunner:
    """Runs the cells that are not done. Use each runner once."""

    def __init__(
        self,
        cells: Sequence[Cell],
        *,
        engine: Engine,
        options: Options,
        budgets: Mapping[Column, Budget],
        served_models: Mapping[Column, str | None],
        show_path: Callable[[Question], str],
        store_outcome: Callable[[Cell, Outcome], Line],
    ) -> None:
        """Prepare to run those of the cells that have no line.

        `budgets` has the budget to ask each column with, and `served_models` the identity of each server's model.
        `store_outcome` writes a finished cell to disk and returns its line, and is called for one cell at a time.
        """
        self._pending = [cell for cell in cells if cell.line is None]
        self._engine = engine
        self._options = options
        self._budgets = budgets
        self._served_models = served_models
        self._show_path = show_path
        self._store_outcome = store_outcome
        self._storing = threading.Lock()
        self._progress = ProgressTracker(len(cells), [cell.column for cell in self._pending])
        self._cache_namespace = secrets.token_hex(8)  # The batch shares the engine's caches with no other user.
        self._gpu_refusal = ""  # What ZeroGPU said when it lent no more.

    def run(self, columns: Sequence[Column]) -> _Events:
        """Yield progress, and each cell's line once it is stored.

        If ZeroGPU refuses a call, the servers still finish their cells, and then this raises a UserError.
        """
        server_streams = []
        cells_by_local_model = []
        for indices in group_by_model(columns, self._engine.is_loaded):
            model_columns = [columns[index] for index in indices]
            cells = [cell for cell in self._pending if cell.column in model_columns]
            if not cells:
                continue
            if model_columns[0].server:
                server_streams.append(self._run_model(cells))
            else:
                cells_by_local_model.append(cells)
        if self._engine.device.zero_gpu:
            local_stream = self._run_packed([cell for cell in self._pending if not cell.column.server])
        else:
            local_stream = self._run_models_in_turn(cells_by_local_model)
        yield from merge_streams([*server_streams, local_stream])
        if self._gpu_refusal:
            unasked_count = sum(cell.line is None for cell in self._pending)
            raise UserError(
                f"The batch has stopped, with {plural(unasked_count, 'cell')} not yet asked. What was done is kept, "
                f"and resuming goes on from there. {self._gpu_refusal}"
            )

    def _run_packed(self, cells: list[Cell]) -> _Events:
        """Run cells on ZeroGPU until it refuses a call. The cells that were not asked by then get no line.

        All models are loaded there, so they take each input together. A run that ends early then still compares them.
        """
        ordered_cells = []
        for _, same_input in groupby(cells, key=lambda cell: cell.media_by_file):
            ordered_cells += sorted(same_input, key=lambda cell: (cell.column.model, self._get_budget_sort_key(cell)))
        requests = {cell: self._make_question_request(cell) for cell in ordered_cells if not cell.problem}
        prefill_times: dict[str, _PrefillTimes] = defaultdict(_PrefillTimes)  # By model.
        with self._engine.answer_packed(list(requests.values())) as streams:
            streams_by_cell = dict(zip(requests, streams, strict=True))
            for cell in ordered_cells:
                start_time = time.monotonic()
                if cell.problem:
                    yield self._store(cell, {"error": cell.problem}, start_time)
                    continue
                try:
                    model_times = prefill_times[cell.column.model]
                    outcome = yield from self._read_answer(cell, requests[cell], streams_by_cell[cell], model_times)
                except GpuRefused as refusal:
                    self._gpu_refusal = str(refusal)
                    return
                yield self._store(cell, outcome, start_time)

    def _run_models_in_turn(self, cells_by_model: list[list[Cell]]) -> _Events:
        for cells in cells_by_model:
            yield from self._run_model(cells)

    def _run_model(self, cells: list[Cell]) -> _Events:
        """Load one model and run its cells, several at a time."""
        load_error = yield from self._load_model(cells)
        # Within one input, the cells with the same budget follow each other, since they can share its encoding.
        cells_by_input = [
            sorted(same_input, key=self._get_budget_sort_key)
            for _, same_input in groupby(cells, key=lambda cell: cell.media_by_file)
        ]
        server = cells[0].column.server
        if server:
            # A server can reuse an input only once it has answered on it, so one input's cells go one by one.
            queues = cells_by_input
            max_concurrent = server.concurrency
        else:
            queues = [[cell] for same_input in cells_by_input for cell in same_input]
            max_concurrent = self._engine.max_concurrent_requests
            if any(cell.column.merge_options(self._options).closer for cell in cells):
                # A closer look uses its picture's cached features again, and starting another cell would evict them.
                max_concurrent = 1
        prefill_times = _PrefillTimes()
        streams = [self._run_queue(queue, load_error, prefill_times) for queue in queues]
        yield from merge_with_limit(streams, max_concurrent)

    def _get_budget_sort_key(self, cell: Cell) -> str:
        """Return the cell's budget as text, since it may be a number or a word such as "auto"."""
        return str(self._budgets[cell.column])

    def _load_model(self, cells: list[Cell]) -> Generator[Progress, None, str]:
        """Load the cells' model, and return why that failed, or "".

        This is a step of its own, so that a model that cannot be loaded is tried once and not for every cell.
        """
        first_askable = next((cell for cell in cells if not cell.problem), None)
        if first_askable is None:
            return ""
        try:
            with closing(self._engine.load(self._make_request(first_askable, Turn.from_user()))) as steps:
                for step in steps:
                    yield self._progress.describe(step.message)
        except UserError as error:
            return str(error)
        return ""

    def _run_queue(self, cells: list[Cell], load_error: str, prefill_times: _PrefillTimes) -> _Events:
        """Answer and store these cells one after another."""
        for cell in cells:
            start_time = time.monotonic()
            error = cell.problem or load_error
            if error:
                outcome: Outcome = {"error": error}
            else:
                request = self._make_question_request(cell)
                outcome = yield from self._read_answer(cell, request, self._engine.answer(request), prefill_times)
            yield self._store(cell, outcome, start_time)

    def _store(self, cell: Cell, outcome: Outcome, start_time: float) -> Line:
        """Write a cell's outcome to disk, count it as done, and return its line."""
        with self._storing:
            line = self._store_outcome(cell, outcome)
            if has_answer(outcome):
                self._progress.record_answer(cell.column, start_time)
            else:
                self._progress.record_failure(cell.column)
        return line

    def _read_answer(
        self, cell: Cell, request: Request, engine_events: Generator[Event, None, None], prefill_times: _PrefillTimes
    ) -> Generator[Progress, None, Outcome]:
        """Return the record of a cell's answer, or its error. Raise GpuRefused if the model was never asked."""
        assert cell.media
        (turn,) = request.turns
        exchange = Exchange(turn, request=request)
        answer = exchange.answer
        activity = f"{cell.media.name} in {cell.column.title}"
        cache_saving_s = 0.0
        with closing(exchange.run(engine_events)) as events:
            for event in events:
                if isinstance(event, Token) and len(answer.tokens) == 1 and answer.started:  # The prefill has ended.
                    prefill = _Prefill(
                        media=turn.media,
                        budget=answer.started.budget,
                        pruning=request.options.pruning,
                        trim=request.options.trim,
                        frames=request.options.frames,
                        prompt=turn.text,
                        column_texts_digest=cell.column.texts_digest,
                        closer_column=cell.column if answer.closer else None,
                    )
                    cache_saving_s = prefill_times.measure_cache_saving(prefill, event.seconds)
                yield self._progress.describe(activity)
        if exchange.error_type is GpuRefused:
            raise GpuRefused(exchange.error)
        if exchange.error:
            is_models_fault = exchange.error_type is ModelUnable  # Only such a failure is scored, as a wrong answer.
            return {"error": exchange.error, "model_failed": is_models_fault}

        outcome = make_answer_record(exchange)
        outcome["seconds"] = round(answer.tokens[-1].seconds + cache_saving_s, 3)
        outcome["command"] = self._make_command(cell, exchange)
        outcome["sha256"] = cell.media.digest
        if cell.more_digests:
            outcome["more_sha256"] = cell.more_digests
        if cell.column.server:
            outcome["served_model"] = self._served_models[cell.column]
        return outcome

    def _make_command(self, cell: Cell, exchange: Exchange) -> str | None:
        """Return the command that repeats a cell, or None if there is none, since `ask` puts all its files first."""
        if exchange.question.leading_media != tuple(chain.from_iterable(cell.media_by_file)):
            return None
        paths = [self._show_path(Question(file.file, file.path, prompt="")) for file in cell.question.files]
        return make_command([exchange], paths)

    def _make_question_request(self, cell: Cell) -> Request:
        return self._make_request(cell, cell.make_turn())

    def _make_request(self, cell: Cell, turn: Turn) -> Request:
        request = cell.column.make_request([turn], self._options, self._cache_namespace)
        options = replace(request.options, budget=self._budgets[cell.column])
        # The engine drops the cell's cache entries when the next cell starts, or they would pile up with every file.
        return replace(request, options=options, is_batch_cell=True)
