"""vlmdemo's side of the benchmark, through the same engine that the page uses."""

import time
from collections import defaultdict
from functools import cache

from vlmdemo.cli.bench.measures import Case, Samples, measure_peak_gb
from vlmdemo.cli.bench.work import (
    FOLLOW_UP,
    GREETING,
    QUESTION,
    REPEATS,
    Timing,
    Work,
    measure_sampled_and_long,
    measure_under_load,
)
from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Answer, Token
from vlmdemo.engine.engine import Engine
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import open_media


class _TimedEngine:
    """An engine with the case's model loaded, which answers `Work` and times it."""

    def __init__(self, case: Case, four_bit: bool) -> None:
        self._engine = Engine(case.settings)
        self.device = self._engine.device
        self._model = str(case.model)
        self._four_bit = four_bit
        self._open_media = cache(open_media)
        # This loads the model. A GPU also sets up its kernels on first use, so it does the whole task once.
        self.ask(GREETING if self.device.kind == "cpu" else Work())

    @property
    def precision(self) -> str:
        return self._engine.pool.models[-1].precision

    @property
    def step_method(self) -> str:
        """How the latest decode step was taken.

        This is "plain" (transformers' layers), "lean" (our own forward pass), "graph" (that pass as a CUDA graph), or
        "generate" (transformers' own loop).
        """
        decoder = self._engine.pool.models[-1].decoder
        return decoder.method if decoder else "generate"

    def ask(self, work: Work) -> Timing:
        request = self._build_request(work)
        answer = Answer()
        token_times = []
        began = time.perf_counter()
        for event in self._engine.answer(request):
            answer.add(event)
            if isinstance(event, Token):
                token_times.append(time.perf_counter() - began)
        return Timing(token_times[0], token_times[-1], len(token_times), answer.text, answer.token_ids)

    def clear_caches(self) -> None:
        self._engine.pool.trim_caches(0)

    def prefetch_photo(self) -> None:
        """Do what the page does when the photo has been attached, and nothing has been typed yet."""
        list(self._engine.prefetch(self._build_request(Work(texts=("",)))))

    def _build_request(self, work: Work) -> Request:
        media = tuple(self._open_media(work.photo)) if work.photo else ()
        turns = [Turn.from_user(work.texts[0], media)]
        turns += [Turn(role=role, parts=(text,)) for role, text in work.list_messages()[1:]]
        options = Options(
            budget="released",
            temperature=work.temperature,
            top_p=1.0,
            top_k=0,
            presence_penalty=0.0,
            seed=work.seed,
            max_new_tokens=work.max_tokens,
        )
        return Request(self._model, tuple(turns), options, self._four_bit, work.visitor)


def measure(case: Case) -> Samples:
    """Return the samples for the case's measures in full precision."""
    engine = _TimedEngine(case, four_bit=False)
    device = engine.device
    samples: Samples = defaultdict(list, device=[device.name], precision=[engine.precision])
    for _ in range(case.runs):
        if "first_token_cold" in case.measures:
            engine.clear_caches()
            samples["first_token_cold"].append(engine.ask(Work()).first_s)
        if "first_token_prepared" in case.measures:
            engine.clear_caches()  # Otherwise an earlier answer would have cached more than the prefetch does.
        # The rest is always measured, and reported only if it was asked for.
        engine.prefetch_photo()
        answer = engine.ask(Work())
        samples["first_token_prepared"].append(answer.first_s)
        samples["token_ids"].append(answer.ids)
        samples["first_token_follow_up"].append(engine.ask(Work((QUESTION, answer.text, FOLLOW_UP))).first_s)
        samples["decode"].append(answer.tokens_per_s)
        samples["decode"] += [engine.ask(Work()).tokens_per_s for _ in range(REPEATS - 1)]
        samples["step"].append(engine.step_method)
    # As on the baseline's side, the peak is read before the long prompts and the load can raise it.
    samples["peak_memory"].append(measure_peak_gb(device.gpus))
    samples |= measure_sampled_and_long(engine.ask, case, repeats=REPEATS)
    samples |= measure_under_load(engine.ask, case)
    return dict(samples)


def measure_4bit(case: Case) -> Samples:
    """Return the samples for decoding in 4-bit."""
    engine = _TimedEngine(case, four_bit=True)
    engine.prefetch_photo()
    speeds = [engine.ask(Work()).tokens_per_s for _ in range(REPEATS * case.runs)]
    return {
        "device": [engine.device.name],
        "decode_4bit": speeds,
        "precision_4bit": [engine.precision],
        "step_4bit": [engine.step_method],
    }
