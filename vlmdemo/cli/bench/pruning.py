"""The benchmark of video pruning: the prefill of a clip, pruned and whole.

The vision tower runs in full either way, so it is left out of the time.
"""

import time
from collections import defaultdict

from vlmdemo.cli.bench.measures import Case, Samples
from vlmdemo.core.bundled import EXAMPLES_FOLDER
from vlmdemo.core.options import Options
from vlmdemo.engine.answer import Answer
from vlmdemo.engine.engine import Engine
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import open_media

_PRUNING_RATE = 0.75  # The share of the visual tokens that is dropped.


def measure(case: Case) -> Samples:
    """Return the times of both prefills, and under "tokens" the counts of kept and of all visual tokens."""
    engine = Engine(case.settings)
    question = Turn.from_user("What happens in this video?", tuple(open_media(EXAMPLES_FOLDER / "ball.mp4")))

    def time_prefill(rate: float, system: str) -> tuple[float, int]:
        """Return the seconds to the first token, and the number of visual tokens."""
        options = Options(budget="released", system=system, max_new_tokens=1, pruning=rate)
        answer = Answer()
        began = time.perf_counter()
        for event in engine.answer(Request(str(case.model), (question,), options)):
            answer.add(event)
        assert answer.started is not None
        return time.perf_counter() - began, answer.started.visual_tokens

    time_prefill(_PRUNING_RATE, "Warm up.")  # This loads the model and encodes the clip.
    samples: Samples = defaultdict(list, device=[engine.device.name])
    for run in range(case.runs):
        # With a new system prompt each time, the clip's vision features are reused, and its KV cache is not.
        whole_s, all_tokens = time_prefill(0, f"A{run}")
        pruned_s, kept_tokens = time_prefill(_PRUNING_RATE, f"B{run}")
        samples["prefill_whole"].append(whole_s)
        samples["prefill_pruned"].append(pruned_s)
        samples["tokens"].append((kept_tokens, all_tokens))
    return dict(samples)
