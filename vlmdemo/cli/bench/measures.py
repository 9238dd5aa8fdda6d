"""What is measured, on which task, and how two sides' samples become a line."""

import sys
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import psutil

from vlmdemo.core.bundled import FOLDER
from vlmdemo.core.settings import Settings

PHOTO = FOLDER / "chelsea.png"
QUESTION, FOLLOW_UP = "Describe this image in detail.", "What is in the background?"
NEW_TOKENS, TEMPERATURE = 40, 0.7
FEWEST_TIMED = 16  # tokens in an answer, for its speed to count
# With their prompts' tokens. They take a CPU far too long, so there they must be asked for.
LONG = {f"decode_{size}k{how}": 1000 * size for size in (3, 32) for how in ("", "_sampled")}

Samples = dict[str, list[Any]]
Line = dict[str, Any]


class Skipped(NamedTuple):
    reason: str


class Measure(NamedTuple):
    unit: str
    baseline: str  # the baseline's samples that it is held against
    own_baseline: bool = False  # those are the same side's, in easier conditions


MEASURES = {
    "first_token_cold": Measure("s", "first_token_cold"),
    "first_token_prepared": Measure("s", "first_token_cold"),
    "first_token_follow_up": Measure("s", "first_token_follow_up"),
    "decode": Measure("tokens/s", "decode"),
    "decode_4bit": Measure("tokens/s", "decode"),
    "decode_sampled": Measure("tokens/s", "decode_sampled"),
    "decode_8_at_once": Measure("tokens/s", "decode_alone", own_baseline=True),
    "decode_busy": Measure("tokens/s", "decode_idle", own_baseline=True),
    **{name: Measure("tokens/s", name) for name in LONG},
    "peak_memory": Measure("GB", "peak_memory"),
    "video_read": Measure("s", "video_read"),
    "prefill_pruned": Measure("s", "prefill_whole"),
}


@dataclass(frozen=True)
class Case:
    model: str | None  # None: the device's default
    settings: Settings
    runs: int
    measures: tuple[str, ...] = ("first_token_cold", "first_token_follow_up", "decode")
    peer: str | None = None  # an OpenAI-compatible server's address


def line(name: str, ours: Samples, baseline: Samples | Skipped, facts: dict[str, Any]) -> Line:
    unit, against, own_baseline = MEASURES[name]
    baseline = ours if own_baseline else baseline
    mine = _median(ours.get(name, []))
    theirs = None if isinstance(baseline, Skipped) else _median(baseline.get(against, []))
    record: Line = {"measure": name, "ours": mine, "baseline": theirs, "gain": _gain(mine, theirs, unit), "unit": unit}
    if name in LONG and name not in ours:
        record["skipped"] = "The model's context is too short."
    elif mine is None or theirs is None:
        record["skipped"] = baseline.reason if isinstance(baseline, Skipped) else "The answer was too short to time."
    return record | facts


def with_peer(record: Line, peer: Samples) -> Line:
    theirs = _median(peer.get(record["measure"], []))
    about = {f"peer_{name}": next(iter(peer[name]), None) for name in ("model", "prompt_tokens")}
    return record | {"peer": theirs, "peer_gain": _gain(record["ours"], theirs, record["unit"])} | about


def _gain(mine: float | None, theirs: float | None, unit: str) -> float | None:
    if mine is None or theirs is None:
        return None
    return mine / theirs if unit == "tokens/s" else theirs / mine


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
