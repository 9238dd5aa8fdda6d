"""The prefill of a clip, pruned against whole. The vision tower runs in full either way, so it is left out."""

import time
from collections import defaultdict

from vlmdemo.cli.bench.measures import Case, Samples
from vlmdemo.core.bundled import FOLDER
from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Answer
from vlmdemo.engine.engine import Engine
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import open_media

RATE = 0.75


def measure(case: Case) -> Samples:
    engine, samples = Engine(case.settings), defaultdict[str, list](list)
    question = Turn.from_user("What happens in this video?", tuple(open_media(FOLDER / "ball.mp4")))

    def ask(rate: float, system: str) -> tuple[float, int]:
        answer, began = Answer(), time.perf_counter()
        options = Options("released", system, max_new_tokens=1, pruning=rate)
        for event in engine.answer(Request(str(case.model), (question,), options)):
            answer.add(event)
        assert answer.started is not None
        return time.perf_counter() - began, answer.started.visual_tokens

    ask(RATE, "Warm up.")  # loads the model and encodes the clip
    for run in range(case.runs):
        # A new system prompt each time, so that the clip's features are reused and its prefix is not.
        (whole, every), (pruned, kept) = ask(0, f"A{run}"), ask(RATE, f"B{run}")
        samples["prefill_whole"].append(whole)
        samples["prefill_pruned"].append(pruned)
    return dict(samples, device=[engine.device.name], tokens=[(kept, every)])
