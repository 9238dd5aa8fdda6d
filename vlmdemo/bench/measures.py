"""What is measured, on which task, and how two sides' samples become a line."""

import sys
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import psutil

from vlmdemo.bundled import FOLDER
from vlmdemo.settings import Settings

PHOTO = FOLDER / "chelsea.png"
QUESTION, FOLLOW_UP = "Describe this image in detail.", "What is in the background?"
NEW_TOKENS = 40

Samples = dict[str, list[Any]]
Line = dict[str, Any]


@dataclass(frozen=True)
class Case:
    model: str | None  # None: the device's default
    settings: Settings
    runs: int


class Skipped(NamedTuple):
    reason: str


class Measure(NamedTuple):
    unit: str
    baseline: str  # the baseline's samples that it is held against


MEASURES = {
    "first_token_cold": Measure("s", "first_token_cold"),
    "first_token_prepared": Measure("s", "first_token_cold"),
    "first_token_follow_up": Measure("s", "first_token_follow_up"),
    "decode": Measure("tokens/s", "decode"),
    "decode_4bit": Measure("tokens/s", "decode"),
    "peak_memory": Measure("GB", "peak_memory"),
    "video_read": Measure("s", "video_read"),
    "prefill_pruned": Measure("s", "prefill_whole"),
}


def line(name: str, ours: Samples, baseline: Samples | Skipped, facts: dict[str, Any]) -> Line:
    unit, against = MEASURES[name]
    mine = _median(ours[name])
    theirs = None if isinstance(baseline, Skipped) else _median(baseline[against])
    record: Line = {"measure": name, "ours": mine, "baseline": theirs, "gain": None, "unit": unit}
    if mine is None or theirs is None:
        record["skipped"] = baseline.reason if isinstance(baseline, Skipped) else "The answer was too short to time."
    else:
        record["gain"] = mine / theirs if unit == "tokens/s" else theirs / mine
    return record | facts


def _median(samples: list[float | None]) -> float | None:
    taken = [sample for sample in samples if sample is not None]
    return median(taken) if taken else None


def peak_gb(gpus: tuple[int, ...]) -> float:
    """Of this process since it began: on its GPUs if it has any, or else resident."""
    if gpus:
        import torch

        return sum(map(torch.cuda.max_memory_allocated, gpus)) / 1e9
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
