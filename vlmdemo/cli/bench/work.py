"""The work that every side of the benchmark is given, and the decode measures that several sides share."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from vlmdemo.cli.bench.measures import LONG_PROMPT_TOKENS, Case, Samples
from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.preprocessing import load_prompter

PHOTO = EXAMPLES_FOLDER / "chelsea.png"
QUESTION = "Describe this image in detail."
FOLLOW_UP = "What is in the background?"
MIN_TIMED_TOKENS = 16  # The speed of a shorter answer does not count.
REPEATS = 3  # How often a decoding speed is taken in each run.

_TEMPERATURE = 0.7
_STORY = "Write a long story about a lighthouse keeper."
_STORY_TOKENS = 128
_CONCURRENT_REQUESTS = 8
_FILLER = "The tide came in at noon, and the boats went out. "
_CONTEXT_MARGIN_TOKENS = 500  # Beside the filler, for the chat template, the question and the answer.
# A program that keeps one core busy until its input closes, so that it cannot outlive the benchmark.
_BUSY_PROGRAM = """
import sys, threading
reader = threading.Thread(target=sys.stdin.read)
reader.start()
while reader.is_alive():
    pass
"""


class Work(NamedTuple):
    """One request. The defaults are the benchmark's plain task."""

    texts: tuple[str, ...] = (QUESTION,)  # The user's and the model's messages in turn.
    photo: Path | None = PHOTO  # It goes with the first message.
    temperature: float = 0.0  # There is never a top-k or a top-p.
    seed: int = 0
    max_tokens: int = 40
    visitor: str = ""  # The engine keeps caches, and a fair share of the device, for each visitor.

    def list_messages(self) -> list[tuple[Literal["user", "assistant"], str]]:
        """Return the role and the text of each message."""
        return [("assistant" if index % 2 else "user", text) for index, text in enumerate(self.texts)]


GREETING = Work(("Hello.",), photo=None)  # The least work that loads a model.


class Timing(NamedTuple):
    """An answer, with the seconds from the call to its first and its last token, as the caller saw them."""

    first_s: float
    last_s: float
    tokens: int
    text: str
    ids: list[int]

    @property
    def tokens_per_s(self) -> float | None:
        if self.tokens < MIN_TIMED_TOKENS or self.last_s <= self.first_s:
            return None
        return (self.tokens - 1) / (self.last_s - self.first_s)


Ask = Callable[[Work], Timing]


def measure_sampled_and_long(ask: Ask, case: Case, repeats: int) -> Samples:
    """Measure decoding with sampling and after long prompts, as far as the case asks for these.

    Each is taken `repeats` times in a run. A side with no cache pays a whole prefill each time, so it repeats less.
    """
    seeds = range(repeats * case.runs)
    works: dict[str, Work] = {}
    if "decode_sampled" in case.measures:
        works["decode_sampled"] = Work(temperature=_TEMPERATURE)
    for name in case.measures:
        prompt = _write_long_prompt(str(case.model), LONG_PROMPT_TOKENS[name]) if name in LONG_PROMPT_TOKENS else None
        if prompt:
            works[name] = Work((prompt,), photo=None, temperature=_TEMPERATURE if name.endswith("_sampled") else 0)
    samples: Samples = {}
    for name, work in works.items():
        timings = [ask(work._replace(seed=seed)) for seed in seeds]
        samples[name] = [timing.tokens_per_s for timing in timings]
    return samples


def _write_long_prompt(model: str, tokens: int) -> str | None:
    """Return a prompt of about so many tokens, or None if the model's context is too short for it."""
    checkpoint = resolve(model)
    if tokens + _CONTEXT_MARGIN_TOKENS >= checkpoint.geometry.context:
        return None
    tokens_per_filler = len(load_prompter(checkpoint).safe_tokenizer.encode(_FILLER * 100)) / 100
    return _FILLER * int(tokens / tokens_per_filler) + _STORY


def measure_under_load(ask: Ask, case: Case) -> Samples:
    """Measure decoding for several requests at once, and beside a busy process, as far as the case asks for these.

    Each alternates with the same work without the load, since a machine's speed drifts.
    """
    samples: Samples = defaultdict(list)
    for _ in range(REPEATS * case.runs):
        if "decode_8_at_once" in case.measures:
            samples["decode_alone"].append(_measure_throughput(ask, 1))
            samples["decode_8_at_once"].append(_measure_throughput(ask, _CONCURRENT_REQUESTS))
        if "decode_busy" in case.measures:
            samples["decode_idle"].append(ask(Work()).tokens_per_s)
            with _keep_a_core_busy():
                samples["decode_busy"].append(ask(Work()).tokens_per_s)
    return samples


def _measure_throughput(ask: Ask, requests: int) -> float:
    """Return the tokens a second of so many requests together, from the first question to the last token."""
    works = [Work((_STORY,), photo=None, max_tokens=_STORY_TOKENS, visitor=str(index)) for index in range(requests)]
    with ThreadPoolExecutor(requests) as threads:
        began = time.perf_counter()
        tokens = sum(timing.tokens for timing in threads.map(ask, works))
        return tokens / (time.perf_counter() - began)


@contextmanager
def _keep_a_core_busy() -> Iterator[None]:
    # The engine fits its number of threads to the free cores. The pauses give it time to do so.
    with subprocess.Popen([sys.executable, "-c", _BUSY_PROGRAM], stdin=subprocess.PIPE):
        time.sleep(1)
        yield
    time.sleep(1)
