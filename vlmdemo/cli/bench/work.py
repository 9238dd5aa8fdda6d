"""The work behind the decode measures, which each side is given alike and which is timed as its caller sees it."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from vlmdemo.cli.bench.measures import FEWEST_TIMED, LONG, NEW_TOKENS, PHOTO, QUESTION, TEMPERATURE, Case, Samples
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.preprocessing import load_prompter

_STORY, _STORY_TOKENS, _TOGETHER = "Write a long story about a lighthouse keeper.", 128, 8
_FILLER = "The tide came in at noon, and the boats went out. "
_SPIN = """import sys, threading
(reading := threading.Thread(target=sys.stdin.read)).start()
while reading.is_alive(): pass"""


class Work(NamedTuple):
    texts: tuple[str, ...] = (QUESTION,)  # the user's and the model's in turn
    photo: Path | None = PHOTO
    temperature: float = 0.0  # with no top-k or top-p
    seed: int = 0
    tokens: int = NEW_TOKENS
    visitor: str = ""


class Timing(NamedTuple):
    first_s: float
    last_s: float
    tokens: int
    text: str
    ids: list[int]

    @property
    def tokens_per_s(self) -> float | None:
        timed = self.tokens >= FEWEST_TIMED and self.last_s > self.first_s
        return (self.tokens - 1) / (self.last_s - self.first_s) if timed else None


Ask = Callable[[Work], Timing]


def speeds(ask: Ask, case: Case, repeats: int) -> Samples:
    """For those of the case's measures that are more than the plain task. A side with no cache repeats less."""
    samples: Samples = defaultdict(list)
    for number in range(repeats * case.runs):
        if "decode_sampled" in case.measures:
            samples["decode_sampled"].append(ask(Work(temperature=TEMPERATURE, seed=number)).tokens_per_s)
    for name in (name for name in case.measures if name in LONG):
        checkpoint = resolve(str(case.model))
        if LONG[name] + 500 < checkpoint.geometry.context:
            each = len(load_prompter(checkpoint).safe_tokenizer.encode(_FILLER * 100)) / 100
            work = Work((_FILLER * int(LONG[name] / each) + _STORY,), None, TEMPERATURE if "sampled" in name else 0)
            samples[name] = [ask(work._replace(seed=number)).tokens_per_s for number in range(repeats * case.runs)]
    return samples


def speeds_in_company(ask: Ask, case: Case) -> Samples:
    """Each beside the same work in easier conditions, in turn, since a machine's speed drifts."""
    samples: Samples = defaultdict(list)
    for _ in range(3 * case.runs):
        if "decode_8_at_once" in case.measures:
            samples["decode_alone"].append(_all_tokens_per_s(ask, 1))
            samples["decode_8_at_once"].append(_all_tokens_per_s(ask, _TOGETHER))
        if "decode_busy" in case.measures:
            samples["decode_idle"].append(ask(Work()).tokens_per_s)
            with _busy_process():
                samples["decode_busy"].append(ask(Work()).tokens_per_s)
    return samples


def _all_tokens_per_s(ask: Ask, count: int) -> float:
    """From the first question to the last token."""
    works = [Work((_STORY,), None, tokens=_STORY_TOKENS, visitor=str(number)) for number in range(count)]
    with ThreadPoolExecutor(count) as threads:
        began = time.perf_counter()
        return sum(timing.tokens for timing in threads.map(ask, works)) / (time.perf_counter() - began)


@contextmanager
def _busy_process() -> Iterator[None]:
    """It ends when its input closes, so it cannot outlive this one."""
    with subprocess.Popen([sys.executable, "-c", _SPIN], stdin=subprocess.PIPE):
        time.sleep(1)
        yield
    time.sleep(1)
