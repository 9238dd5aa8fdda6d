"""The task through the engine that the page uses. Times run from the call, as a caller sees them."""

import time
from collections import defaultdict
from collections.abc import Iterable

from vlmdemo.answer import Answer, Token
from vlmdemo.bench.measures import FOLLOW_UP, NEW_TOKENS, PHOTO, QUESTION, Case, Samples, peak_gb
from vlmdemo.engine.engine import Engine
from vlmdemo.media import open_media
from vlmdemo.request import Options, Request, Turn

_OPTIONS = Options(budget="released", temperature=0.0, max_new_tokens=NEW_TOKENS)


class _Subject:
    def __init__(self, case: Case, four_bit: bool) -> None:
        self.engine, self._model, self._four_bit = Engine(case.settings), str(case.model), four_bit
        self.samples: Samples = defaultdict(list, device=[self.engine.device.name])
        self.question = Turn("user", QUESTION, tuple(open_media(PHOTO)))
        # Loads the model. Other devices than the CPU also set their kernels up on first use.
        warming, _ = self.ask(Turn("user", "Hello.") if self.engine.device.kind == "cpu" else self.question)
        assert warming.started is not None
        self.precision = warming.started.precision

    def ask(self, *turns: Turn) -> tuple[Answer, float]:
        answer, began, first = Answer(), time.perf_counter(), 0.0
        for event in self.engine.answer(self._request(turns)):
            answer.add(event)
            if isinstance(event, Token) and not first:
                first = time.perf_counter() - began
        return answer, first

    def forget(self) -> None:
        self.engine.pool.trim_caches(0)

    def prepare(self) -> None:
        list(self.engine.prepare(self._request([Turn("user", "", self.question.media)])))

    @property
    def step(self) -> str:
        return self.engine.pool.models[-1].decoder.method

    def _request(self, turns: Iterable[Turn]) -> Request:
        return Request(self._model, tuple(turns), _OPTIONS, self._four_bit)


def measure(case: Case) -> Samples:
    subject = _Subject(case, four_bit=False)
    samples = subject.samples
    for _ in range(case.runs):
        subject.forget()
        answer, seconds = subject.ask(subject.question)
        samples["first_token_cold"].append(seconds)
        samples["token_ids"].append(answer.token_ids)
        subject.forget()
        subject.prepare()
        answer, seconds = subject.ask(subject.question)
        samples["first_token_prepared"].append(seconds)
        samples["decode"].append(answer.tokens_per_s)
        samples["step"].append(subject.step)
        turns = subject.question, Turn("assistant", answer.text), Turn("user", FOLLOW_UP)
        samples["first_token_follow_up"].append(subject.ask(*turns)[1])
        samples["decode"] += [subject.ask(subject.question)[0].tokens_per_s for _ in range(2)]
    return dict(samples, precision=[subject.precision], peak_memory=[peak_gb(subject.engine.device.gpus)])


def measure_4bit(case: Case) -> Samples:
    subject = _Subject(case, four_bit=True)
    subject.prepare()
    speeds = [subject.ask(subject.question)[0].tokens_per_s for _ in range(3 * case.runs)]
    return dict(subject.samples, decode_4bit=speeds, precision_4bit=[subject.precision], step_4bit=[subject.step])
