"""The task through the engine that the page uses. Times run from the call, as a caller sees them."""

import time
from collections import defaultdict
from functools import cache

from vlmdemo.cli.bench.measures import FOLLOW_UP, QUESTION, Case, Samples, peak_gb
from vlmdemo.cli.bench.work import Timing, Work, speeds, speeds_in_company
from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Answer, Token
from vlmdemo.engine.engine import Engine
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import open_media


class _Subject:
    def __init__(self, case: Case, four_bit: bool) -> None:
        self.engine, self._model, self._four_bit = Engine(case.settings), str(case.model), four_bit
        self.samples: Samples = defaultdict(list, device=[self.engine.device.name])
        self._open = cache(open_media)
        # Loads the model. Other devices than the CPU also set their kernels up on first use.
        self.ask(Work(("Hello.",), None) if self.engine.device.kind == "cpu" else Work())
        self.precision = self.engine.pool.models[-1].precision

    def ask(self, work: Work) -> Timing:
        request, answer, times = self._request(work), Answer(), []
        began = time.perf_counter()
        for event in self.engine.answer(request):
            answer.add(event)
            if isinstance(event, Token):
                times.append(time.perf_counter() - began)
        return Timing(times[0], times[-1], len(times), answer.text, answer.token_ids)

    def forget(self) -> None:
        self.engine.pool.trim_caches(0)

    def prepare(self) -> None:
        list(self.engine.prefetch(self._request(Work(("",)))))

    @property
    def step(self) -> str:
        decoder = self.engine.pool.models[-1].decoder
        return decoder.method if decoder else "generate"

    def _request(self, work: Work) -> Request:
        first = Turn.from_user(work.texts[0], tuple(self._open(work.photo)) if work.photo else ())
        later = (Turn(role="user" if at % 2 else "assistant", parts=(text,)) for at, text in enumerate(work.texts[1:]))
        options = Options("released", "", work.temperature, 1.0, work.seed, work.tokens, top_k=0, presence_penalty=0.0)
        return Request(self._model, (first, *later), options, self._four_bit, work.visitor)


def measure(case: Case) -> Samples:
    subject = _Subject(case, four_bit=False)
    samples = subject.samples
    for _ in range(case.runs):
        if "first_token_cold" in case.measures:
            subject.forget()
            samples["first_token_cold"].append(subject.ask(Work()).first_s)
        if "first_token_prepared" in case.measures:
            subject.forget()
        subject.prepare()
        answer = subject.ask(Work())
        samples["first_token_prepared"].append(answer.first_s)
        samples["token_ids"].append(answer.ids)
        samples["first_token_follow_up"].append(subject.ask(Work((QUESTION, answer.text, FOLLOW_UP))).first_s)
        samples["decode"] += [answer.tokens_per_s, *(subject.ask(Work()).tokens_per_s for _ in range(2))]
        samples["step"].append(subject.step)
    samples["peak_memory"].append(peak_gb(subject.engine.device.gpus))  # before the work that the baseline never gets
    others = speeds(subject.ask, case, repeats=3) | speeds_in_company(subject.ask, case)
    return dict(samples | others, precision=[subject.precision])


def measure_4bit(case: Case) -> Samples:
    subject = _Subject(case, four_bit=True)
    subject.prepare()
    rates = [subject.ask(Work()).tokens_per_s for _ in range(3 * case.runs)]
    return dict(subject.samples, decode_4bit=rates, precision_4bit=[subject.precision], step_4bit=[subject.step])
