"""What the benchmark measures, and how the samples of its sides become a line of results."""

import sys
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import psutil

from vlmdemo.core.settings import Settings

# The measures that decode after a long prompt, with the prompt's length in tokens. A CPU would take far too long for
# them, so there they run only if they are asked for.
LONG_PROMPT_TOKENS = {"decode_3k": 3000, "decode_3k_sampled": 3000, "decode_32k": 32_000, "decode_32k_sampled": 32_000}

# All the values that one side took, by name. Besides measures, it holds facts such as "device" and "token_ids".
Samples = dict[str, list[Any]]
Line = dict[str, Any]  # One line of `bench --json`.


class Skipped(NamedTuple):
    """Stands in for the samples of a side that could not run."""

    reason: str


class Measure(NamedTuple):
    unit: str
    baseline_name: str  # The name of the samples with which it is compared.
    own_baseline: bool = False  # Whether those are vlmdemo's own samples in easier conditions, and not `generate`'s.


MEASURES = {
    "first_token_cold": Measure("s", "first_token_cold"),  # The model is loaded, and its caches are empty.
    "first_token_prepared": Measure("s", "first_token_cold"),  # The photo was prefilled before the question.
    "first_token_follow_up": Measure("s", "first_token_follow_up"),  # A second question about the photo.
    "decode": Measure("tokens/s", "decode"),
    "decode_4bit": Measure("tokens/s", "decode"),  # The baseline stays in full precision.
    "decode_sampled": Measure("tokens/s", "decode_sampled"),
    "decode_8_at_once": Measure("tokens/s", "decode_alone", own_baseline=True),  # The total of eight requests.
    "decode_busy": Measure("tokens/s", "decode_idle", own_baseline=True),  # Another process keeps a core busy.
    **{name: Measure("tokens/s", name) for name in LONG_PROMPT_TOKENS},
    "peak_memory": Measure("GB", "peak_memory"),
    "video_read": Measure("s", "video_read"),
    "prefill_pruned": Measure("s", "prefill_whole"),  # A clip with most of its visual tokens dropped.
}


@dataclass(frozen=True)
class Case:
    """One model to benchmark, and what to measure on it."""

    model: str | None  # None stands for the device's default model.
    settings: Settings
    runs: int
    measures: tuple[str, ...] = ("first_token_cold", "first_token_follow_up", "decode")  # in the order of MEASURES
    peer: str | None = None  # The address of an OpenAI-compatible server.


def make_line(name: str, ours: Samples, baseline: Samples | Skipped, facts: dict[str, Any]) -> Line:
    """Return the result of one measure: both sides' medians and the gain, or why it was skipped, and then `facts`."""
    measure = MEASURES[name]
    if measure.own_baseline:
        baseline = ours
    our_value = _take_median(ours, name)
    baseline_value = None if isinstance(baseline, Skipped) else _take_median(baseline, measure.baseline_name)
    line: Line = {
        "measure": name,
        "ours": our_value,
        "baseline": baseline_value,
        "gain": _compute_gain(our_value, baseline_value, measure.unit),
        "unit": measure.unit,
    }
    if name in LONG_PROMPT_TOKENS and name not in ours:
        line["skipped"] = "The model's context is too short."
    elif isinstance(baseline, Skipped):
        line["skipped"] = baseline.reason
    elif our_value is None or baseline_value is None:
        line["skipped"] = "The answer was too short to time."
    return line | facts


def add_peer(line: Line, peer: Samples) -> Line:
    """Return the line with the server's figure for the same measure."""
    peer_value = _take_median(peer, line["measure"])
    return line | {
        "peer": peer_value,
        "peer_gain": _compute_gain(line["ours"], peer_value, line["unit"]),
        "peer_model": peer["model"][0],
        "peer_prompt_tokens": peer["prompt_tokens"][0] if peer["prompt_tokens"] else None,
    }


def _compute_gain(ours: float | None, theirs: float | None, unit: str) -> float | None:
    """Return the ratio that is above 1 where vlmdemo is the better."""
    if ours is None or theirs is None:
        return None
    return ours / theirs if unit == "tokens/s" else theirs / ours


def _take_median(samples: Samples, name: str) -> float | None:
    values = [value for value in samples.get(name, []) if value is not None]
    return median(values) if values else None


def measure_peak_gb(gpus: tuple[int, ...]) -> float:
    """Return the most memory that this process has used: on these GPUs, or with none, resident in RAM."""
    if gpus:
        import torch

        return sum(torch.cuda.max_memory_allocated(gpu) for gpu in gpus) / 1e9
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9
